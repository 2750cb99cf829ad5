//! The source `resctrl`: last-level cache occupancy and memory traffic.
//!
//! resctrl groups threads and knows nothing of cgroups. A group counts for a workload if
//! all its threads are that workload's.

mod own;
mod tree;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cgmeter_model::Field::{LlcBytes, LocalMemoryBytes, RemoteMemoryBytes};

use self::own::OwnGroups;
use self::tree::ResctrlGroup;
use super::SourceSettings;
use super::status::ReadOutcome;
use super::subtrees::{Subtree, Subtrees};
use crate::workload::ROOT;

const OUT_OF_IDS: &str = "the CPU has no monitoring id left for some workloads; narrow --include";

const NO_GROUPS: &str = "no group holds the threads of just one workload; pass --resctrl-create";

pub struct Resctrl {
    root: PathBuf,
    /// `None` unless we may make groups.
    own: Option<OwnGroups>,
    /// Each group's traffic when it could last be read in full.
    last: HashMap<PathBuf, Traffic>,
}

/// A group's running totals of memory traffic.
#[derive(Clone, Copy)]
struct Traffic {
    local_bytes: u64,
    total_bytes: Option<u64>,
}

/// The threads of a group of somebody else's, and that group.
type Foreign = (Vec<u32>, ResctrlGroup);

impl Resctrl {
    pub fn new(settings: &SourceSettings) -> Self {
        let root = settings.resctrl_root.clone();
        let own =
            settings.resctrl_create.then(|| OwnGroups::after_sweeping(&root, &settings.proc_root));
        Self { root, own, last: HashMap::new() }
    }

    pub fn read(&mut self, subtrees: &mut Subtrees) -> ReadOutcome {
        let ids = tree::monitoring_ids(&self.root).ok_or_else(|| {
            format!(
                "{} has no L3 monitoring; on a CPU with Intel RDT, AMD PQoS or Arm MPAM, `mount -t \
                 resctrl resctrl /sys/fs/resctrl`",
                self.root.display()
            )
        })?;
        let mut groups = tree::groups(&self.root);
        groups.retain(|group| !self.own.as_ref().is_some_and(|own| own.contains(group)));
        let foreign: Vec<Foreign> =
            groups.into_iter().map(|group| (group.tasks(), group)).collect();
        let mut measured = exclusive_groups(&foreign, subtrees);

        let mut lack = None;
        if let Some(own) = &mut self.own {
            let room = (ids as usize).saturating_sub(1 + foreign.len());
            lack = provide(own, &self.root, &foreign, subtrees, &measured, room);
            for (position, subtree) in subtrees.list.iter().enumerate() {
                if let Some(dir) = own.of(subtree.id) {
                    measured.push((position, dir.to_owned()));
                }
            }
        }

        let mut before = std::mem::take(&mut self.last);
        measured.sort_unstable();
        for of_one_subtree in measured.chunk_by(|(a, _), (b, _)| a == b) {
            let parts = of_one_subtree.iter().map(|(_, dir)| self.measure(dir, before.remove(dir)));
            // A sum is absent if any of its parts is.
            let add = |sum: [Option<u64>; 3], part: [Option<u64>; 3]| {
                std::array::from_fn(|column| Some(sum[column]? + part[column]?))
            };
            let values = parts.reduce(add).unwrap_or_default();
            let (position, _) = of_one_subtree[0];
            for (field, value) in
                [LlcBytes, LocalMemoryBytes, RemoteMemoryBytes].into_iter().zip(values)
            {
                subtrees.list[position].usage.set(field, value);
            }
        }
        if measured.is_empty() && self.own.is_none() {
            return Ok(Some(NO_GROUPS.to_owned()));
        }
        Ok(lack)
    }

    /// Returns a group's occupancy, and its local and remote traffic since `before`.
    fn measure(&mut self, dir: &Path, before: Option<Traffic>) -> [Option<u64>; 3] {
        // In this order, traffic between the two reads cannot make the remote part negative.
        let events = ["llc_occupancy", "mbm_local_bytes", "mbm_total_bytes"];
        let [occupancy, local_bytes, total_bytes] = tree::measure(dir, events);
        let has_lost_total =
            total_bytes.is_none() && before.is_some_and(|before| before.total_bytes.is_some());
        let now = match local_bytes {
            Some(local_bytes) if !has_lost_total => Some(Traffic { local_bytes, total_bytes }),
            _ => None,
        };
        if let Some(latest) = now.or(before) {
            self.last.insert(dir.to_owned(), latest);
        }
        let Some((before, now)) = before.zip(now) else { return [occupancy, None, None] };
        let local = now.local_bytes.checked_sub(before.local_bytes);
        let total = now
            .total_bytes
            .zip(before.total_bytes)
            .and_then(|(now, before)| now.checked_sub(before));
        [occupancy, local, total.zip(local).map(|(total, local)| total.saturating_sub(local))]
    }
}

/// The groups that belong to one subtree each, with its position. None is inside another.
fn exclusive_groups(foreign: &[Foreign], subtrees: &Subtrees) -> Vec<(usize, PathBuf)> {
    if foreign.is_empty() {
        return Vec::new();
    }
    let subtree_by_tid: HashMap<_, _> =
        subtrees.tasks().map(|(position, task)| (task.tid, position)).collect();
    let mut found: Vec<(usize, PathBuf)> = Vec::new();
    for (tids, group) in foreign {
        let owners: HashSet<_> = tids.iter().filter_map(|tid| subtree_by_tid.get(tid)).collect();
        if owners.len() == 1 && !found.iter().any(|(_, dir)| *dir == group.control) {
            found.extend(owners.into_iter().map(|position| (*position, group.dir.clone())));
        }
    }
    found
}

/// Gives a group to each workload that has none, while there is `room`. Returns why some have none.
fn provide(
    own: &mut OwnGroups,
    root: &Path,
    foreign: &[Foreign],
    subtrees: &Subtrees,
    measured: &[(usize, PathBuf)],
    room: usize,
) -> Option<String> {
    // Monitoring groups come after their control group, and so win.
    let held: HashMap<_, _> = foreign
        .iter()
        .flat_map(|(tids, group)| tids.iter().map(move |tid| (*tid, group)))
        .collect();
    // A thread can be in only one monitoring group, and we take none from another's.
    let is_free = |subtree: &Subtree| {
        subtree.tasks.iter().all(|task| held.get(&task.tid).is_none_or(|group| group.is_control()))
    };
    let wants = |(position, subtree): &(usize, &Subtree)| {
        let has_one = measured.iter().any(|(owner, _)| owner == position);
        subtree.included && subtree.has_tasks && subtree.id != ROOT && !has_one && is_free(subtree)
    };
    let mut wanting: Vec<_> =
        subtrees.list.iter().enumerate().filter(wants).map(|(_, subtree)| subtree).collect();
    wanting.sort_by_key(|subtree| (!subtree.is_container_or_vm(), own.of(subtree.id).is_none()));
    let mut lack = if wanting.len() > room { Some(OUT_OF_IDS.to_owned()) } else { None };
    wanting.truncate(room);
    let kept: HashSet<_> = wanting.iter().map(|subtree| subtree.id).collect();
    own.retain(|id| kept.contains(&id));

    for subtree in wanting {
        // A monitoring group cannot span control groups, and moving threads between those
        // would change their share of the cache.
        let control_of = |tid| held.get(&tid).map_or(root, |group| &group.control);
        let tids = subtree.tasks.iter().map(|task| task.tid);
        let Some(control) = tids.clone().next().map(control_of) else { continue };
        let tids = tids.filter(|tid| control_of(*tid) == control).collect();
        lack = match own.gather(subtree, control, tids) {
            Ok(()) => lack,
            // A freed id is busy until the cache has evicted its lines.
            Err(err) if [ErrorKind::StorageFull, ErrorKind::ResourceBusy].contains(&err.kind()) => {
                Some(OUT_OF_IDS.to_owned())
            }
            Err(err) => Some(format!("cannot make a group in {}: {err}", control.display())),
        };
    }
    lack
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::{files, subtrees};

    struct FakeResctrl {
        dir: tempfile::TempDir,
        source: Resctrl,
    }

    impl FakeResctrl {
        fn new(resctrl_create: bool, written: &[(&str, &str)]) -> Self {
            let dir = tempfile::tempdir().unwrap();
            files::write(dir.path(), &[("info/L3_MON/num_rmids", "5\n"), ("tasks", "1\n")]);
            std::fs::create_dir(dir.path().join("mon_groups")).unwrap();
            files::write(dir.path(), written);
            let settings = SourceSettings {
                resctrl_root: dir.path().to_owned(),
                resctrl_create,
                proc_root: "/proc".into(),
                ..SourceSettings::default()
            };
            Self { dir, source: Resctrl::new(&settings) }
        }

        /// Gives one cache's occupancy, local bytes and total bytes.
        fn count(&self, group: &str, cache: u32, values: [&str; 3]) {
            let events = ["llc_occupancy", "mbm_local_bytes", "mbm_total_bytes"];
            for (event, value) in events.into_iter().zip(values) {
                let name = format!("{group}/mon_data/mon_L3_{cache:02}/{event}");
                files::write(self.dir.path(), &[(&name, value)]);
            }
        }

        /// The thread 20 is in the cgroup 2, and so on. Returns the cgroups' figures.
        fn read(&mut self, tids: &[u32]) -> (Vec<[Option<u64>; 3]>, ReadOutcome) {
            let mut subtrees = Subtrees::of(&subtrees::tree(&["/a", "/b", "/c", "/d"], None));
            subtrees.add_tasks(
                tids.iter().map(|&tid| subtrees::listed_task((tid / 10).into(), tid, 1)).collect(),
            );
            let outcome = self.source.read(&mut subtrees);
            let fields = [LlcBytes, LocalMemoryBytes, RemoteMemoryBytes];
            let figures = |subtree: &Subtree| fields.map(|field| subtree.usage.get(field));
            (subtrees.list[1..].iter().map(figures).collect(), outcome)
        }

        /// Each group as `path: threads`, without our process id.
        fn groups(&self) -> Vec<String> {
            let describe = |group: ResctrlGroup| {
                let path = group.dir.strip_prefix(self.dir.path()).unwrap();
                let mut tids = group.tasks();
                tids.sort_unstable();
                format!("{}: {tids:?}", path.display())
                    .replace(&format!("-{}-", std::process::id()), "-")
            };
            let mut groups: Vec<_> =
                tree::groups(self.dir.path()).into_iter().map(describe).collect();
            groups.sort();
            groups
        }
    }

    #[test]
    fn caches_add_up_and_an_unavailable_one_leaves_a_gap_but_loses_nothing() {
        let mut host = FakeResctrl::new(false, &[("mon_groups/a/tasks", "20\n21\n")]);
        host.count("mon_groups/a", 0, ["1", "100", "150"]);
        let mut check = |values, expected| {
            host.count("mon_groups/a", 1, values);
            assert_eq!(host.read(&[20, 21]).0[0], expected);
        };
        check(["2", "10", "20"], [Some(3), None, None]);
        check(["4", "15", "32"], [Some(5), Some(5), Some(7)]);
        check(["Unavailable", "16", "Unavailable"], [None, None, None]);
        check(["6", "18", "39"], [Some(7), Some(3), Some(4)]);
    }

    #[test]
    fn a_shared_group_counts_for_nobody_and_a_nested_one_only_once() {
        let groups = [
            ("gold/tasks", "20\n21\n"),
            ("gold/mon_groups/vcpu/tasks", "21\n"),
            ("shared/tasks", "30\n31\n40\n"),
            ("shared/mon_groups/one/tasks", "30\n"),
            ("shared/mon_groups/two/tasks", "31\n"),
        ];
        let mut host = FakeResctrl::new(false, &groups);
        for ((tasks, _), occupancy) in groups.into_iter().zip(["1", "2", "4", "8", "16"]) {
            host.count(tasks.strip_suffix("/tasks").unwrap(), 0, [occupancy, "0", "0"]);
        }
        let before = host.groups();
        let (figures, _) = host.read(&[20, 21, 30, 31, 40, 50]);
        assert_eq!(
            figures.iter().map(|[occupancy, ..]| *occupancy).collect::<Vec<_>>(),
            [Some(1), Some(24), None, None]
        );
        assert_eq!(host.groups(), before);
    }

    #[test]
    fn our_groups_take_no_thread_of_another_and_wait_for_a_free_id() {
        let others = ["shared/mon_groups/theirs: [20, 60]", "shared: [20, 30, 60]"];
        let written = [
            ("shared/tasks", "20\n30\n60\n"),
            ("shared/mon_groups/theirs/tasks", "20\n60\n"),
            ("mon_groups/cgmeter-4294967295-9/tasks", "40\n"),
        ];
        let mut host = FakeResctrl::new(true, &written);
        assert_eq!(host.read(&[20, 30, 31, 40, 50]).1, Ok(Some(OUT_OF_IDS.into())));
        let ours = ["mon_groups/cgmeter-4: [40]", "shared/mon_groups/cgmeter-3: [30]"];
        assert_eq!(host.groups(), [ours, others].concat());

        assert_eq!(host.read(&[20, 30, 50, 51]).1, Ok(None));
        assert_eq!(host.groups()[0], "mon_groups/cgmeter-5: [50, 51]");
        host.source.own = None;
        assert_eq!(host.groups(), others);
    }
}
