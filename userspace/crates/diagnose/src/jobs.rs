//! Gathers the brief jobs below one cgroup into one workload, `PARENT/*`.
//!
//! Each of a hundred half-second jobs is too small to blame, and is gone before anyone could act on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, Culprit, Field, Interval, Key, Row, Workload, rescale};
use foldhash::{HashMap, HashSet};

use super::thresholds::{BRIEF_JOB_NS, CULPRIT_SHARE, MANY, MOST};

/// The [`Workload::kind`] of gathered jobs.
pub const JOBS: &str = "jobs";

/// Rewrites the window. The workloads that `is_asked_about` picks stay as they are.
pub fn gather(window: &mut [Interval], is_asked_about: impl Fn(&Row) -> bool) {
    let groups = find_groups(window, is_asked_about);
    if groups.is_empty() {
        return;
    }
    for interval in window {
        let cpu_ns = CpuTimes::of(&interval.rows, &groups);
        for row in &mut interval.rows {
            rename_parties(row, &groups, &cpu_ns);
            if let Some(group) = groups.get(&row.workload.key) {
                row.workload = group.clone();
                row.ended = false;
            }
        }
        interval.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
    }
}

/// The workload that each job becomes a part of.
type Groups = HashMap<Key, Arc<Workload>>;

fn find_groups(window: &[Interval], is_asked_about: impl Fn(&Row) -> bool) -> Groups {
    let rows = || window.iter().flat_map(|interval| &interval.rows);
    let mut ended_by_parent = HashMap::<CgroupPath, HashSet<&Key>>::default();
    for row in rows().filter(|row| row.ended && is_young(row)) {
        if let Some(parent) = parent_of(&row.workload) {
            ended_by_parent.entry(parent).or_default().insert(&row.workload.key);
        }
    }
    ended_by_parent.retain(|_, ended| ended.len() >= MANY);
    if ended_by_parent.is_empty() {
        return Groups::default();
    }

    // A job that still runs is known by being named like those that have ended.
    let ended = ended_by_parent.values().flatten().copied();
    let patterns = HashSet::from_iter(ended.map(pattern_of));
    let is_running_job =
        |row: &Row| is_young(row) && patterns.contains(&pattern_of(&row.workload.key));
    let mut rows_by_parent = HashMap::<CgroupPath, Vec<&Row>>::default();
    for row in rows() {
        if let Some(parent) = parent_of(&row.workload)
            && let Some(ended) = ended_by_parent.get(&parent)
            && (ended.contains(&row.workload.key) || is_running_job(row))
        {
            rows_by_parent.entry(parent).or_default().push(row);
        }
    }

    let mut groups = Groups::default();
    for (parent, rows) in rows_by_parent {
        let group = Arc::new(workload_of(&parent, &rows));
        let mut cpu_ns_by_job = HashMap::<&Key, u64>::default();
        for row in &rows {
            *cpu_ns_by_job.entry(&row.workload.key).or_default() += row.usage.cpu_ns();
        }
        // One that stands out is worth its own name.
        let most_ns = CULPRIT_SHARE * cpu_ns_by_job.values().sum::<u64>() as f64;
        cpu_ns_by_job.retain(|_, cpu_ns| *cpu_ns as f64 <= most_ns);
        for row in rows.iter().filter(|row| is_asked_about(row)) {
            cpu_ns_by_job.remove(&row.workload.key);
        }
        groups.extend(cpu_ns_by_job.into_keys().map(|key| (key.clone(), group.clone())));
    }
    groups
}

fn is_young(row: &Row) -> bool {
    let born_mono_ns = row.details.setup.as_ref().and_then(|setup| setup.born_mono_ns);
    born_mono_ns.is_some_and(|born| row.span.end_mono_ns.saturating_sub(born) <= BRIEF_JOB_NS)
}

/// A container's pod is as brief as the container, so its parent is that of the pod.
fn parent_of(workload: &Workload) -> Option<CgroupPath> {
    let is_in_a_pod =
        workload.kind == "container" && workload.attribute("cgmeter.pod.qos").is_some();
    let mut ancestors = workload.path()?.ancestors();
    Some(ancestors.nth(1 + usize::from(is_in_a_pod)).unwrap_or_else(CgroupPath::root))
}

/// The words of its path that have no digit.
fn pattern_of(key: &Key) -> Vec<&[u8]> {
    let Key::Cgroup(path) = key else { return Vec::new() };
    let words = path.as_bytes().split(|byte| !byte.is_ascii_alphanumeric());
    words.filter(|word| !word.iter().any(u8::is_ascii_digit)).collect()
}

/// It is named after the command that took most of the jobs' CPU time, if there is one.
fn workload_of(parent: &CgroupPath, rows: &[&Row]) -> Workload {
    let mut cpu_ns_by_command = BTreeMap::<&str, u64>::new();
    for process in rows.iter().flat_map(|row| &row.details.processes) {
        *cpu_ns_by_command.entry(&process.comm).or_default() += process.cpu_ns;
    }
    let all_ns: u64 = cpu_ns_by_command.values().sum();
    let command = cpu_ns_by_command.iter().find(|(_, ns)| **ns as f64 > MOST * all_ns as f64);
    let name = match command {
        Some((command, _)) => format!("brief {command} jobs in {}", parent.name()),
        None => format!("brief jobs in {}", parent.name()),
    };
    Workload { kind: JOBS.into(), name, ..Workload::new(Key::Cgroup(parent.join(b"*"))) }
}

/// The CPU time in one interval.
struct CpuTimes {
    all_ns: u64,
    /// Of each workload, and of each group.
    by_key_ns: HashMap<Key, u64>,
}

impl CpuTimes {
    fn of(rows: &[Row], groups: &Groups) -> Self {
        let mut times = Self { all_ns: 0, by_key_ns: HashMap::default() };
        for Row { workload, usage, .. } in rows.iter().filter(|row| !row.workload.is_host()) {
            times.all_ns = times.all_ns.saturating_add(usage.cpu_ns());
            for party in [workload].into_iter().chain(groups.get(&workload.key)) {
                *times.by_key_ns.entry(party.key.clone()).or_default() += usage.cpu_ns();
            }
        }
        times
    }

    fn of_one(&self, workload: &Workload) -> u64 {
        self.by_key_ns.get(&workload.key).copied().unwrap_or(0)
    }
}

/// A row names only its chief culprits, so most jobs are among its other workloads. A group that it
/// names gets the part of those which the group's unnamed jobs have of all unnamed CPU time.
fn rename_parties(row: &mut Row, groups: &Groups, cpu_ns: &CpuTimes) {
    let mut unnamed_cpu_ns = cpu_ns.all_ns.saturating_sub(cpu_ns.of_one(&row.workload));
    let mut named_groups = BTreeMap::<&Key, (&Arc<Workload>, u64, u64)>::new();
    row.culprits.retain(|Culprit { workload, wait_ns }| {
        unnamed_cpu_ns = unnamed_cpu_ns.saturating_sub(cpu_ns.of_one(workload));
        let Some(group) = groups.get(&workload.key) else { return true };
        let (_, group_wait_ns, unnamed_jobs_ns) =
            named_groups.entry(&group.key).or_insert((group, 0, cpu_ns.of_one(group)));
        *group_wait_ns += wait_ns;
        *unnamed_jobs_ns = unnamed_jobs_ns.saturating_sub(cpu_ns.of_one(workload));
        false
    });
    let others_ns = row.usage.or_zero(Field::BlameOthersNs);
    for (group, wait_ns, unnamed_jobs_ns) in named_groups.into_values() {
        let left_ns = row.usage.or_zero(Field::BlameOthersNs);
        let part_ns = rescale(others_ns, unnamed_jobs_ns, unnamed_cpu_ns).min(left_ns);
        row.usage.set(Field::BlameOthersNs, left_ns - part_ns);
        row.culprits.push(Culprit { workload: group.clone(), wait_ns: wait_ns + part_ns });
    }
    if let Some(replies) = row.details.replies.take() {
        let renamed = replies.naming(|peer| Some(groups.get(&peer.key).unwrap_or(peer).clone()));
        // Adding them up merges the jobs of one group.
        row.details.replies.insert(Box::default()).add(&renamed);
    }
    for mut relation in std::mem::take(&mut row.details.relations) {
        if let Some(group) = groups.get(&relation.workload.key) {
            relation.workload = group.clone();
        }
        row.details.relate(relation);
    }
}
