//! Which workloads a user's word may mean.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use cgmeter_model::{Interval, Key, Period, Process, Row, Workload};

use super::pod_name::PodName;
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
    /// What it shares with the other candidates that the query means just as much, such as its
    /// replicas. It is empty if there is no query.
    family: String,
}

/// From the loosest. Only the candidates that match best count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatchQuality {
    /// The query is a path above it.
    Descendant,
    /// The query is a path that rolls up to it, which is this long.
    Ancestor(usize),
    /// Its name is the query and a part that may or may not be generated, such as a number.
    PossibleOwner,
    /// The start of its container's id, or the id or the name of one of its processes. `812` and `dd`
    /// can be either.
    IdOrProcess,
    /// What it is named after, such as a Deployment, a StatefulSet, a workflow or a Swarm service.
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

    /// The candidate that `workload` belongs to, as yet with no members. `seen` is when it ran.
    pub fn try_on(
        &self,
        workload: &Arc<Workload>,
        has_run: bool,
        processes: &[Process],
        seen: Period,
    ) -> Option<Candidate> {
        let (query, path) = (self.text.as_str(), workload.path()?.to_string());
        let candidate = |id, title, kind: &str, quality, family| {
            let (workload, members) = (workload.clone(), BTreeSet::new());
            Some(Candidate { id, title, kind: kind.to_owned(), quality, workload, members, family })
        };
        let has = |key| workload.attribute(key).is_some_and(|value| value == query);
        let pod = workload.attribute("k8s.namespace.name").zip(workload.attribute("k8s.pod.name"));
        let pod = pod.map(|(namespace, name)| format!("{namespace}/{name}"));
        if let Some(pod) = pod.clone().filter(|pod| pod == query || has("k8s.pod.name")) {
            return candidate(pod.clone(), pod.clone(), "pod", MatchQuality::Name, pod);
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
        let by_owner =
            self.try_as_owner(workload, seen).filter(|(owner, _)| quality < Some(*owner));
        match (by_owner, pod) {
            (Some((quality, family)), Some(pod)) => {
                candidate(pod.clone(), pod, "pod", quality, family)
            }
            (Some((quality, family)), None) => {
                candidate(path, workload.title(), &workload.kind, quality, family)
            }
            (None, _) => {
                let quality = quality?;
                let family = stable_name::of_replicas(workload, seen);
                candidate(path, workload.title(), &workload.kind, quality, family)
            }
        }
    }

    /// How well the query names what made `workload`, and the workload's [`Candidate::family`] then.
    fn try_as_owner(&self, workload: &Workload, seen: Period) -> Option<(MatchQuality, String)> {
        let Some(namespace) = workload.attribute("k8s.namespace.name") else {
            return self.try_as_owner_outside_a_pod(workload);
        };
        let name = match self.text.split_once('/') {
            Some((asked, name)) if asked == namespace => name,
            Some(_) => return None,
            None => &self.text,
        };
        let pod = workload.attribute("k8s.pod.name")?;
        // The first word is never generated, and comparing it spares reading most names.
        if pod.split('-').next() != name.split('-').next() {
            return None;
        }
        let container = workload.attribute("k8s.container.name");
        let pod = PodName::new(&pod, container.as_deref(), seen);
        if pod.is_owned_by(name) {
            Some((MatchQuality::Owner, format!("{namespace}/{name}")))
        } else if pod.may_be_owned_by(name) {
            Some((MatchQuality::PossibleOwner, stable_name::of_pod_replicas(workload, seen)?))
        } else {
            None
        }
    }

    fn try_as_owner_outside_a_pod(&self, workload: &Workload) -> Option<(MatchQuality, String)> {
        let stable = stable_name::outside_a_pod(workload);
        if !stable.starts_with('/') {
            return (stable == self.text).then_some((MatchQuality::Owner, stable));
        }
        // A systemd template is asked for as `getty`, `getty@` or `getty@.service`.
        let unit = stable.rsplit('/').next()?;
        let (template, instance) = unit.strip_suffix(".service")?.split_once('@')?;
        let ending = self.text.strip_prefix(template)?;
        // Only the instance of a connection is missing from a stable name. Others may be unalike.
        let quality =
            if instance.is_empty() { MatchQuality::Owner } else { MatchQuality::PossibleOwner };
        ["", "@", "@.service"].contains(&ending).then_some((quality, stable))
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
            family: String::new(),
        }
    }

    /// Whether they are all replicas, restarts or parts of one thing, so that the worst can stand for them.
    pub fn are_one_family<'a>(candidates: impl IntoIterator<Item = &'a Self>) -> bool {
        let mut families = candidates.into_iter().map(|candidate| &candidate.family);
        let first = families.next();
        families.all(|family| Some(family) == first)
    }

    /// The titles of `candidates` that differ from its own, in order and each once.
    pub fn other_titles<'a>(&self, candidates: impl IntoIterator<Item = &'a Self>) -> Vec<String> {
        let titles: BTreeSet<_> = candidates.into_iter().map(|other| &other.title).collect();
        titles.into_iter().filter(|title| **title != self.title).cloned().collect()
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
