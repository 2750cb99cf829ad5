//! The options that say what a workload is, and where its names come from.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cgmeter_collect::workload::{GroupBy, HostRoot, NameSource, Naming};
use clap::Args;

use super::values;

/// The most sources of names, counting the kubelet's log folder and each runtime's socket.
const MAX_NAME_SOURCES: usize = 64;

#[derive(Args)]
pub struct NamingArgs {
    /// Whether a row is a container, VM or service with all below it, one cgroup, or a whole pod
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "workload", ignore_case = true)]
    pub group_by: GroupBy,

    /// Make each cgroup whose path matches a workload of its own, even below a service or container
    #[arg(long, value_name = "GLOB", value_parser = values::split_glob)]
    pub split: Vec<globset::Glob>,

    /// Ask this Docker or Podman socket for names, images and labels
    #[arg(long, value_name = "PATH", value_parser = socket)]
    docker_socket: Vec<PathBuf>,

    /// Ask this CRI socket, of containerd or CRI-O, for the same
    #[arg(long, value_name = "PATH", value_parser = socket)]
    cri_socket: Vec<PathBuf>,

    /// The labels of containers and pods to report as attributes
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    container_label: Vec<String>,

    /// How long a new container's figures may wait for its names
    #[arg(long, value_name = "D", default_value = "3s", value_parser = values::duration)]
    name_wait: Duration,

    /// Where the host's /var/log, /var/lib and /run are mounted
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = directory)]
    host_root: PathBuf,
}

impl NamingArgs {
    pub fn naming(&self) -> Result<Naming> {
        let mut sources = vec![NameSource::Kubelet(self.on_host("/var/log".as_ref()))];
        sources
            .extend(self.docker_socket.iter().map(|path| NameSource::Docker(self.on_host(path))));
        sources.extend(self.cri_socket.iter().map(|path| NameSource::Cri(self.on_host(path))));
        ensure!(
            sources.len() <= MAX_NAME_SOURCES,
            "--docker-socket and --cri-socket take at most 63 sockets"
        );

        let mut labels: Vec<_> = self.container_label.iter().map(|key| key.trim().into()).collect();
        labels.retain(|key: &String| !key.is_empty());
        labels.sort_unstable();
        labels.dedup();
        ensure!(
            labels.is_empty() || sources.len() > 1,
            "--container-label needs a runtime to ask; add --docker-socket or --cri-socket"
        );
        Ok(Naming { sources, labels, wait: self.name_wait, host_root: self.host_root() })
    }

    pub fn host_root(&self) -> HostRoot {
        HostRoot(self.host_root.clone())
    }

    /// Where we can reach what the host has at `path`.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        if self.host_root == Path::new("/") || path.starts_with(&self.host_root) {
            return path.to_owned();
        }
        // `/var/run` is a link to `/run`, which would lead out of the host's root.
        let prefixes = [
            ("/var/run", "run"),
            ("/run", "run"),
            ("/var/log", "var/log"),
            ("/var/lib", "var/lib"),
        ];
        for (prefix, below_root) in prefixes {
            if let Ok(rest) = path.strip_prefix(prefix) {
                return self.host_root.join(below_root).join(rest);
            }
        }
        path.to_owned()
    }
}

/// A path, or the URL that `DOCKER_HOST` and crictl have for it. The socket need not
/// exist yet, as the runtime may start after us.
fn socket(text: &str) -> Result<PathBuf> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    ensure!(!path.is_empty() && !path.contains("://"), "expected the path of a Unix socket");
    Ok(path.into())
}

pub(super) fn directory(text: &str) -> Result<PathBuf> {
    let path = Path::new(text).canonicalize().ok().filter(|path| path.is_dir());
    path.with_context(|| format!("`{text}` is not a directory"))
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    fn parse(args: &str) -> Result<Naming> {
        let command = NamingArgs::augment_args(Command::new("test").no_binary_name(true));
        NamingArgs::from_arg_matches(&command.try_get_matches_from(args.split(' '))?)?.naming()
    }

    #[test]
    fn the_host_root_prefixes_only_the_hosts_own_places() {
        let args = "--host-root /usr --docker-socket unix:///var/run/d.sock \
                    --cri-socket /run/c.sock --cri-socket /mnt/c.sock";
        let paths = parse(args).unwrap().sources.into_iter().map(|source| {
            let (NameSource::Kubelet(path) | NameSource::Docker(path) | NameSource::Cri(path)) =
                source;
            path
        });
        let expected = ["/usr/var/log", "/usr/run/d.sock", "/usr/run/c.sock", "/mnt/c.sock"];
        assert_eq!(paths.collect::<Vec<_>>(), expected.map(Path::new));
    }

    #[test]
    fn settings_that_could_give_no_name_are_refused() {
        for (args, cause) in [
            ("--docker-socket tcp://localhost:2375", "Unix socket"),
            ("--host-root /dev/null", "not a directory"),
            ("--container-label team", "needs a runtime"),
        ] {
            assert!(parse(args).is_err_and(|err| err.to_string().contains(cause)), "{args}");
        }
    }
}
