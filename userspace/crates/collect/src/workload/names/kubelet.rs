//! Names from the kubelet's log directories. Listing them takes no socket and no API
//! server, and no log is ever opened. A Kubernetes name cannot contain `_`.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use anyhow::{Result, anyhow};

use crate::workload::HostRoot;
use crate::workload::identity::{CONTAINER_ID_DIGITS, Identity, Kind};
use crate::workload::pending::{Names, Reply};

/// The kubelet cuts a link's name to this many bytes, `.log` included.
const LONGEST_NAME: usize = 255;

pub fn look_up(root: &HostRoot, logs: &Path, wanted: &[&Identity]) -> Result<Vec<Reply>> {
    let [pods_dir, links_dir] = ["pods", "containers"].map(|name| root.resolve(&logs.join(name)));
    let pod_dirs = list(&pods_dir)?;
    let links = list(&links_dir)?;
    if pod_dirs.is_none() && links.is_none() {
        // No kubelet logs here, so there is nothing to wait for.
        return Ok(wanted.iter().map(|_| Reply::Final(Names::default())).collect());
    }
    let mut pod_dirs = pod_dirs.unwrap_or_default();
    let links = links.unwrap_or_default();
    let is_listed = |uid: &String| pod_dirs.iter().any(|dir| dir.ends_with(uid));
    if !wanted.iter().filter_map(|identity| identity.pod.as_ref()).all(|pod| is_listed(&pod.uid)) {
        // The kubelet may have a `podLogsDir` of its own. Its links stay here, and lead to
        // NAMESPACE_POD_UID/CONTAINER/N.log in that.
        let targets = links.iter().flat_map(|link| fs::read_link(links_dir.join(link)));
        pod_dirs.extend(
            targets.filter_map(|target| Some(target.iter().nth_back(2)?.to_str()?.to_owned())),
        );
    }

    // A pod's directory is named NAMESPACE_POD_UID.
    let pods: HashMap<_, _> = pod_dirs
        .iter()
        .filter_map(|dir| fields(dir))
        .map(|[namespace, pod, uid]| (uid, (namespace, pod)))
        .collect();
    // A container's link is named POD_NAMESPACE_CONTAINER-ID.log.
    let mut containers = HashMap::<_, Vec<_>>::new();
    for link in &links {
        let Some([pod, namespace, rest]) = link.strip_suffix(".log").and_then(fields) else {
            continue;
        };
        let Some((name, id)) = rest.rsplit_once('-') else { continue };
        let is_cut_short = link.len() == LONGEST_NAME && !id.is_empty();
        if id.len() == CONTAINER_ID_DIGITS || is_cut_short {
            containers.entry((namespace, pod)).or_default().push((name, id));
        }
    }

    let reply = |identity: &&Identity| {
        let Some(&(namespace, pod)) = identity.pod.as_ref().and_then(|pod| pods.get(&*pod.uid))
        else {
            return Reply::SoFar(Names::default());
        };
        let names = Names { pod: Some((namespace.into(), pod.into())), ..Names::default() };
        let (Kind::Container, Some(id)) = (identity.kind, &identity.container_id) else {
            return Reply::Final(names);
        };
        let in_pod = containers.get(&(namespace, pod)).into_iter().flatten();
        let mut fits = in_pod.filter(|(_, id_start)| id.starts_with(id_start));
        match fits.next() {
            Some((name, _)) if fits.all(|(other, _)| other == name) => {
                Reply::Final(Names { pod_container: Some((*name).to_owned()), ..names })
            }
            // The link is made once the container has started, and a sandbox gets none.
            _ => Reply::SoFar(names),
        }
    };
    Ok(wanted.iter().map(reply).collect())
}

fn fields(name: &str) -> Option<[&str; 3]> {
    name.split('_').collect::<Vec<_>>().try_into().ok()
}

fn list(dir: &Path) -> Result<Option<Vec<String>>> {
    match fs::read_dir(dir) {
        Ok(entries) => {
            Ok(Some(entries.flatten().flat_map(|entry| entry.file_name().into_string()).collect()))
        }
        Err(err) if err.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(err) => Err(anyhow!("cannot list {}: {err}", dir.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reply about a container of the pod `shop/POD`, given these links in `containers`.
    fn check(pod: &str, links: &[&str], expected: Option<&str>) {
        let logs = tempfile::tempdir().unwrap();
        let identity = Identity::of("/kubepods/podUID/ID");
        let uid = &identity.pod.as_ref().unwrap().uid;
        let id = identity.container_id.as_ref();
        fs::create_dir_all(logs.path().join(format!("pods/shop_{pod}_{uid}"))).unwrap();
        for link in links {
            let mut link = format!("{pod}_{}", link.replace("ID", id.unwrap()));
            link.truncate(LONGEST_NAME - ".log".len());
            fs::create_dir_all(logs.path().join(format!("containers/{link}.log"))).unwrap();
        }
        let pod = Some(("shop".into(), pod.into()));
        let pod_container = expected.map(str::to_owned);
        let reply = if expected.is_some() { Reply::Final } else { Reply::SoFar };
        let expected = reply(Names { pod, pod_container, ..Names::default() });
        assert_eq!(look_up(&HostRoot::default(), logs.path(), &[&identity]).unwrap(), [expected]);
    }

    #[test]
    fn a_container_is_found_by_its_id_within_its_pod() {
        check("web-0", &["shop_side-car-ID", "shop_junk", "shop_short-0123"], Some("side-car"));
        check("web-0", &["other_app-ID"], None);
        check("web-0", &[], None);
    }

    #[test]
    fn an_id_that_was_cut_counts_unless_it_is_ambiguous() {
        let long = "p".repeat(200);
        check(&long, &["shop_app-ID", "shop_proxy-fID"], Some("app"));
        check(&long, &["shop_app-ID", "shop_proxy-ID"], None);
    }

    #[test]
    fn a_pod_whose_logs_are_elsewhere_is_found_through_its_links() {
        let logs = tempfile::tempdir().unwrap();
        let identity = Identity::of("/kubepods/podUID/ID");
        let uid = &identity.pod.as_ref().unwrap().uid;
        let id = identity.container_id.as_ref();
        let link = logs.path().join(format!("containers/db-1_bank_pg-{}.log", id.unwrap()));
        fs::create_dir(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(format!("/not/mounted/bank_db-1_{uid}/pg/0.log"), link).unwrap();
        let pod = Some(("bank".into(), "db-1".into()));
        let pod_container = Some("pg".into());
        let replies = look_up(&HostRoot::default(), logs.path(), &[&identity]).unwrap();
        assert_eq!(replies, [Reply::Final(Names { pod, pod_container, ..Names::default() })]);
    }

    #[test]
    fn a_host_without_a_kubelet_is_not_waited_for() {
        let logs = tempfile::tempdir().unwrap();
        let wanted = Identity::of("/kubepods/podUID");
        let replies = look_up(&HostRoot::default(), logs.path(), &[&wanted]).unwrap();
        assert_eq!(replies, [Reply::Final(Names::default())]);
    }
}
