//! Which workloads a user's word may mean.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use cgmeter_model::{Interval, Key, Process, Row, Workload};

use super::stable_name;

pub struct WorkloadQuery {
    pub text: String,
    /// Those that are known to have a process with this id or name.
    pub process_workloads: Vec<Key>,
}

/// A workload that the query may mean, or a pod with all of its containers.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The path, or `namespace/pod`.
    pub id: String,
    pub title: String,
    pub kind: String,
    pub quality: MatchQuality,
    /// The first of the `members`.
    pub workload: Arc<Workload>,
    pub members: BTreeSet<Key>,
}

/// From the loosest. Only the candidates that match best count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatchQuality {
    /// The query is a path above it.
    Descendant,
    /// The query is a path that rolls up to it, which is this long.
    Ancestor(usize),
    /// The start of its container's id, or the id or the name of one of its processes. `812` and `dd`
    /// can be either.
    IdOrProcess,
    /// The Deployment, DaemonSet or Job that its pod is named after.
    Owner,
    /// Such as `shop.slice/web`, with or without the last part's suffix.
    EndOfPath,
    /// A name that many share, such as that of a container in a pod.
    Alias,
    Name,
    Path,
}

impl WorkloadQuery {
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let mounts = ["/sys/fs/cgroup/unified/", "/sys/fs/cgroup/"];
        let inside = mounts.iter().find_map(|mount| text.strip_prefix(mount));
        let text = inside.map_or(text.to_owned(), |rest| format!("/{rest}"));
        let text = text.strip_suffix('/').filter(|it| !it.is_empty()).unwrap_or(&text).into();
        Self { text, process_workloads: Vec::new() }
    }

    /// The candidate that `workload` belongs to, as yet with no members.
    pub fn try_on(
        &self,
        workload: &Arc<Workload>,
        has_run: bool,
        processes: &[Process],
    ) -> Option<Candidate> {
        let (query, path) = (self.text.as_str(), workload.path()?.to_string());
        let candidate = |id, title, kind: &str, quality| {
            let (workload, members) = (workload.clone(), BTreeSet::new());
            Some(Candidate { id, title, kind: kind.to_owned(), quality, workload, members })
        };
        let has = |key| workload.attribute(key).is_some_and(|value| value == query);
        let pod = workload.attribute("k8s.namespace.name").zip(workload.attribute("k8s.pod.name"));
        let pod = pod.map(|(namespace, name)| format!("{namespace}/{name}"));
        if let Some(pod) = pod.clone().filter(|pod| pod == query || has("k8s.pod.name")) {
            return candidate(pod.clone(), pod, "pod", MatchQuality::Name);
        }
        let rolls_up = !["root", "slice", "pod", "other"].contains(&&*workload.kind);
        let aliases = ["k8s.container.name", "container.name", "cgmeter.systemd.unit"];
        let id = workload.attribute("container.id").unwrap_or_default();
        let is_meant = |it: &Process| it.is_called(query);
        let has_process =
            self.process_workloads.contains(&workload.key) || processes.iter().any(is_meant);
        let as_path = Path::new(&path);
        let ends = [
            as_path.to_owned(),
            as_path.with_extension(""),
            as_path.with_file_name(&workload.name),
        ];
        let matches = [
            // A cgroup that only holds others is of no more interest than they are.
            (path == query && (rolls_up || has_run), MatchQuality::Path),
            (workload.name == query || workload.title() == query, MatchQuality::Name),
            (aliases.into_iter().any(has), MatchQuality::Alias),
            (
                !query.starts_with('/') && ends.iter().any(|it| it.ends_with(query)),
                MatchQuality::EndOfPath,
            ),
            (id.starts_with(query) || has_process, MatchQuality::IdOrProcess),
            (rolls_up && Path::new(query).starts_with(&path), MatchQuality::Ancestor(path.len())),
            (as_path.starts_with(query), MatchQuality::Descendant),
        ];
        let quality =
            matches.into_iter().find(|(holds, _)| *holds && !query.is_empty()).map(|it| it.1);
        let is_meant = |owner: &String| {
            owner == query || owner.split_once('/').is_some_and(|(_, name)| name == query)
        };
        match pod.filter(|_| {
            quality < Some(MatchQuality::Owner)
                && stable_name::of_pod(workload).as_ref().is_some_and(is_meant)
        }) {
            Some(pod) => candidate(pod.clone(), pod, "pod", MatchQuality::Owner),
            None => candidate(path, workload.title(), &workload.kind, quality?),
        }
    }
}

impl Candidate {
    pub fn of(workload: &Arc<Workload>) -> Self {
        Self {
            id: workload.id(),
            title: workload.title(),
            kind: workload.kind.to_string(),
            quality: MatchQuality::Path,
            workload: workload.clone(),
            members: [workload.key.clone()].into(),
        }
    }

    /// What it has in common with its replicas, and with itself before a restart.
    pub fn stable_name(&self) -> String {
        let pod = stable_name::of_pod(&self.workload).filter(|_| !self.id.starts_with('/'));
        pod.unwrap_or_else(|| stable_name::of(&self.workload))
    }

    pub fn rows<'a>(&'a self, interval: &'a Interval) -> impl Iterator<Item = &'a Row> {
        self.members.iter().flat_map(|key| rows_of(key, interval))
    }
}

/// The interval's rows must be in the order of their keys.
pub fn rows_of<'a>(key: &'a Key, interval: &'a Interval) -> impl Iterator<Item = &'a Row> {
    let from = interval.rows.partition_point(|row| row.workload.key < *key);
    interval.rows[from..].iter().take_while(move |row| row.workload.key == *key)
}
