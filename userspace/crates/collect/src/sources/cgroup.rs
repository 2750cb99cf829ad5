//! The source `cgroup`: memory, paging, block requests and pressure, from cgroup files.
//!
//! A cgroup's files include its descendants. To count nothing twice, subtract each child workload's
//! delta from its nearest ancestor that has the file. What a cgroup did between its last reading
//! and its removal is never subtracted, and so counts for that ancestor.

use std::collections::HashMap;
use std::path::Path;

use cgmeter_abi::CgroupId;
use cgmeter_model::Field::{self, *};
use cgmeter_model::{CgroupPath, Usage};

use super::cgroupfs::CgroupFs;
use super::disks::Disks;
use super::subtrees::{Subtree, Subtrees};
use crate::workload::{ROOT, Tree};

/// The block programs count these too. Their counts are used where no file has any. They are also
/// used for a subtree with others inside it, since some of those may have no file to subtract.
const REQUESTS: [Field; 4] = [Reads, ReadBytes, Writes, WriteBytes];

pub struct CgroupSource {
    cgroupfs: CgroupFs,
    disks: Disks,
    states: HashMap<CgroupId, SubtreeState>,
    has_baseline: bool,
}

#[derive(Default)]
struct SubtreeState {
    /// The files' figures when each was last read.
    last: Usage,
    /// What subtrees below have reported, and this one's files have yet to show.
    to_subtract: Usage,
    /// Whether there has ever been another subtree inside it.
    has_had_children: bool,
    /// The block programs' last counts for parts of it that have gone since the last reading.
    from_removed: Usage,
}

impl CgroupSource {
    pub fn new(cgroupfs: CgroupFs, sysfs_root: &Path) -> Self {
        Self {
            cgroupfs,
            disks: Disks::new(sysfs_root),
            states: HashMap::new(),
            has_baseline: false,
        }
    }

    /// Adds to each subtree's usage, and returns what the host lacks. `has_counts` is whether the block programs run.
    pub fn read(&mut self, subtrees: &mut Subtrees, has_counts: bool) -> Option<String> {
        // Files move while we read. Taking a parent's baseline after its children's, and
        // later its readings before theirs, never shows it work that was theirs.
        let is_baseline = !std::mem::replace(&mut self.has_baseline, true);
        let mut deltas = vec![Usage::default(); subtrees.list.len()];
        let mut order: Vec<_> = (0..deltas.len()).collect();
        if is_baseline {
            order.reverse();
        }
        for position in order {
            let subtree = &subtrees.list[position];
            // What is excluded is read only to be subtracted from what encloses it.
            if !subtree.is_removed && (subtree.included || subtree.parent.is_some()) {
                deltas[position] = self.deltas(subtree, has_counts);
            }
        }

        let mut rss_below = vec![0_u64; deltas.len()];
        for position in (0..deltas.len()).rev() {
            for (field, amount) in deltas[position].iter() {
                let parent_of = |child: &usize| subtrees.list[*child].parent;
                let mut ancestors = std::iter::successors(parent_of(&position), parent_of);
                let has_field = |ancestor: &usize| deltas[*ancestor].get(field).is_some();
                let Some(ancestor) = ancestors.find(has_field) else { continue };
                if field == RssBytes {
                    rss_below[ancestor] += amount;
                } else {
                    self.state(&subtrees.list[ancestor]).to_subtract.increase(field, amount);
                }
            }
            self.fill_usage(&mut subtrees.list[position], &deltas[position], rss_below[position]);
        }
        self.lacks()
    }

    /// `usage` are the block programs' last counts for a cgroup that has gone. If its
    /// workload lives on, that one's files have them too, so they wait for its next reading.
    pub fn retire(&mut self, tree: &Tree, id: CgroupId, usage: &mut Usage) {
        if let Some(state) = self.states.remove(&id) {
            usage.add(&state.from_removed);
        }
        let Some(cgroup) = tree.get(id) else { return };
        let ancestor = if cgroup.owner == id { cgroup.parent } else { Some(cgroup.owner) };
        let Some((ancestor, ancestor_cgroup)) = ancestor.and_then(|ancestor| tree.owner(ancestor))
        else {
            return;
        };
        let state = self
            .states
            .entry(ancestor)
            .or_insert_with(|| SubtreeState::new(ancestor_cgroup.made_mono_ns.is_some()));
        if cgroup.owner == id || !cgroup.included {
            state.has_had_children = true;
            return;
        }
        state
            .from_removed
            .add(&usage.iter().filter(|(field, _)| REQUESTS.contains(field)).collect());
        for field in REQUESTS {
            usage.set(field, None);
        }
    }

    /// The deltas of a subtree's files since the last reading, and their gauges.
    fn deltas(&mut self, subtree: &Subtree, has_counts: bool) -> Usage {
        let mut totals = Usage::default();
        self.cgroupfs.memory.read_totals(&subtree.path, &mut totals);
        let has_had_children = subtree.has_children
            || self.states.get(&subtree.id).is_some_and(|state| state.has_had_children);
        // The root's `io.stat` is the disks' own account, in other units than the rest.
        if subtree.id != ROOT && !(has_had_children && has_counts) {
            self.cgroupfs.io.read_totals(
                &subtree.path,
                |device| self.disks.is_bottom(device),
                &mut totals,
            );
        }
        // Stalls overlap, so a parent's own cannot be told from its children's.
        let may_stall = subtree.has_tasks || subtree.usage.has_advanced();
        if !subtree.has_children && (may_stall || !self.states.contains_key(&subtree.id)) {
            self.cgroupfs.pressure.read_totals(&subtree.path, &mut totals);
        }

        let state = self.state(subtree);
        state.has_had_children = has_had_children;
        if subtree.has_children {
            for field in Field::PRESSURE.iter() {
                state.last.set(*field, None);
            }
        }
        let mut deltas = Usage::default();
        for (field, total) in totals.iter() {
            let before = if field.is_gauge() { Some(0) } else { state.last.get(field) };
            // A total falls when a disk goes away.
            deltas.set(field, before.map(|before| total.saturating_sub(before)));
            state.last.set(field, total);
        }
        deltas
    }

    fn fill_usage(&mut self, subtree: &mut Subtree, deltas: &Usage, rss_below: u64) {
        let SubtreeState { to_subtract, from_removed, .. } = self.state(subtree);
        subtree.usage.add(&std::mem::take(from_removed));
        for (field, delta) in deltas.iter().filter(|(field, _)| !field.is_gauge()) {
            let subtracted = to_subtract.get(field).unwrap_or(0);
            to_subtract.set(field, subtracted.checked_sub(delta));
            subtree.usage.set(field, delta.saturating_sub(subtracted));
        }
        if subtree.has_tasks && !subtree.is_removed {
            subtree
                .usage
                .set(RssBytes, deltas.get(RssBytes).map(|rss| rss.saturating_sub(rss_below)));
            // A limit on an emulator says nothing of its guest's memory.
            if subtree.kind != "vm" {
                self.add_memory_limit(subtree);
            }
        }
    }

    /// Reports the memory limit, and what is left of it, in the fields of a VM's balloon.
    fn add_memory_limit(&self, subtree: &mut Subtree) {
        let Some(limit_bytes) = self.cgroupfs.memory.hard_limit_bytes(&subtree.path) else {
            return;
        };
        subtree.usage.set(ActualBytes, limit_bytes);
        subtree.usage.set(AvailableBytes, limit_bytes);
        if let Some(used_bytes) = self.cgroupfs.memory.used_bytes(&subtree.path) {
            subtree.usage.set(UnusedBytes, limit_bytes.saturating_sub(used_bytes));
        }
    }

    fn state(&mut self, subtree: &Subtree) -> &mut SubtreeState {
        self.states.entry(subtree.id).or_insert_with(|| SubtreeState::new(subtree.is_new))
    }

    fn lacks(&self) -> Option<String> {
        let root = CgroupPath::root();
        let mut totals = Usage::default();
        let mut lacks = Vec::new();
        if self.cgroupfs.memory.read_totals(&root, &mut totals).is_none() {
            lacks.push(
                "there is no memory controller; mount it, and boot without `cgroup_disable=memory`",
            );
        }
        if self.cgroupfs.pressure.read_totals(&root, &mut totals).is_none() {
            lacks.push(
                "pressure stall times need cgroup2, CONFIG_PSI=y and, on some kernels, booting \
                 with `psi=1`",
            );
        }
        if lacks.is_empty() { None } else { Some(lacks.join("; ")) }
    }
}

impl SubtreeState {
    /// The files of a cgroup that was made after we started count from zero.
    fn new(is_new: bool) -> Self {
        let zeros =
            Field::ALL.iter().filter(|field| is_new && !field.is_gauge()).map(|field| (*field, 0));
        Self { last: zeros.collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::{files, subtrees};

    struct FakeCgroupfs {
        dir: tempfile::TempDir,
        tree: Tree,
        source: CgroupSource,
    }

    impl FakeCgroupfs {
        fn new(is_v1: bool, paths: &[&str], made_mono_ns: Option<u64>) -> Self {
            let dir = tempfile::tempdir().unwrap();
            let source = CgroupSource::new(CgroupFs::at(dir.path(), is_v1), dir.path());
            Self { dir, tree: subtrees::tree(paths, made_mono_ns), source }
        }

        /// Each subtree's usage, the root's first. `counted` is what the block programs saw.
        fn read(&mut self, written: &[(&str, &str)], counted: &[(usize, u64)]) -> Vec<Usage> {
            files::write(self.dir.path(), written);
            let mut subtrees = Subtrees::of(&self.tree);
            for &(position, reads) in counted {
                subtrees.list[position].usage.set(Reads, reads);
            }
            self.source.read(&mut subtrees, !counted.is_empty());
            subtrees.list.into_iter().map(|subtree| subtree.usage).collect()
        }
    }

    fn column(usage: &[Usage], field: Field) -> Vec<Option<u64>> {
        usage.iter().map(|usage| usage.get(field)).collect()
    }

    #[test]
    fn version_2_is_read_and_stacked_disks_count_once() {
        let stat =
            "anon 700\nfile 9\nfile_mapped 50\npswpin 2\npswpout 3\npgfault 100\npgmajfault 8\n";
        let io = "253:0 rbytes=4096 wbytes=512 rios=1 wios=2 dbytes=0 dios=0\n8:16 \n\
                  8:0 rbytes=4096 wbytes=512 rios=1 wios=2 dbytes=7 dios=7 cost.usage=5\n";
        let stalls = "some avg10=0.00 avg60=0.00 avg300=0.00 total=5\nfull avg10=0.00 total=4\n";
        let written = [
            ("a/memory.stat", stat),
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "800\n"),
            ("a/io.stat", io),
            ("a/cpu.pressure", stalls),
            ("dev/block/253:0/slaves/sda", ""),
        ];
        let page = rustix::param::page_size() as u64;
        let expected = [
            [(RssBytes, 750), (MajorFaults, 8), (MinorFaults, 92), (SwapInBytes, 2 * page)],
            [(SwapOutBytes, 3 * page), (ActualBytes, 1000), (AvailableBytes, 1000), (Reads, 1)],
            [(UnusedBytes, 200), (ReadBytes, 4096), (Writes, 2), (WriteBytes, 512)],
        ];
        let expected = expected.concat().into_iter().chain([(CpuSomeNs, 5000), (CpuFullNs, 4000)]);
        assert_eq!(
            FakeCgroupfs::new(false, &["/a"], Some(0)).read(&written, &[])[1],
            expected.collect()
        );
    }

    #[test]
    fn version_1_is_read_and_what_it_lacks_is_absent() {
        let stat =
            "rss 1\ntotal_rss 700\ntotal_mapped_file 50\ntotal_pgfault 9\ntotal_pgmajfault 8\n";
        let requests = "8:0 Read 3\n8:0 Write 4\n8:0 Sync 7\n8:0 Total 7\nTotal 7\n";
        let written = [
            ("a/memory.stat", stat),
            ("a/memory.limit_in_bytes", "9223372036854771712\n"),
            ("a/memory.usage_in_bytes", "800\n"),
            ("a/blkio.throttle.io_serviced_recursive", requests),
            (
                "a/blkio.throttle.io_service_bytes_recursive",
                "8:0 Read 30\n8:0 Write 40\nTotal 70\n",
            ),
            ("b/blkio.throttle.io_serviced_recursive", "8:0 Read 0\n8:0 Write 0\nTotal 0\n"),
        ];
        let usage = FakeCgroupfs::new(true, &["/a", "/b"], Some(0)).read(&written, &[]);
        let memory = [(RssBytes, 750), (MajorFaults, 8), (MinorFaults, 1)].into_iter();
        let io = [(Reads, 3), (Writes, 4), (ReadBytes, 30), (WriteBytes, 40)];
        assert_eq!(usage[1..], [memory.chain(io).collect(), Usage::default()]);
    }

    #[test]
    fn a_parent_never_counts_its_children_again_even_when_its_file_lags() {
        let mut host = FakeCgroupfs::new(false, &["/a", "/a/no-files", "/a/no-files/b"], None);
        let mut faults = |parent: u64, child: u64| {
            let stat = |n| format!("anon {n}\nfile_mapped 0\npgfault {n}\npgmajfault 0\n");
            let (parent, child) = (stat(parent), stat(child));
            let written = [("a/memory.stat", &*parent), ("a/no-files/b/memory.stat", &*child)];
            let usage = host.read(&written, &[]);
            [1, 3].map(|position| {
                (usage[position].get(MinorFaults), usage[position].get(RssBytes).unwrap())
            })
        };
        assert_eq!(faults(1000, 900), [(None, 100), (None, 900)]);
        assert_eq!(faults(1050, 970), [(Some(0), 80), (Some(70), 970)]);
        assert_eq!(faults(1075, 970), [(Some(5), 105), (Some(0), 970)]);
    }

    #[test]
    fn requests_are_counted_once_by_the_files_or_else_by_the_block_programs() {
        let paths = ["/a", "/a/no-io", "/b.service", "/b.service/part"];
        let mut host = FakeCgroupfs::new(false, &paths, Some(0));
        let mut part = [(Reads, 5), (ReadNs, 50)].into_iter().collect();
        host.source.retire(&host.tree, CgroupId(5), &mut part);
        assert_eq!(part, [(ReadNs, 50)].into_iter().collect());
        let written = [("a/io.stat", "8:0 rios=10"), ("b.service/io.stat", "8:0 rios=8")];
        let usage = host.read(&written, &[(1, 2), (2, 7), (3, 1)]);
        assert_eq!(column(&usage, Reads), [None, Some(2), Some(7), Some(8)]);

        // Its files went before they could be read again.
        let mut last = Usage::default();
        host.source.retire(&host.tree, CgroupId(5), &mut [(Reads, 4)].into_iter().collect());
        host.source.retire(&host.tree, CgroupId(4), &mut last);
        assert_eq!(last.get(Reads), Some(4));
    }

    #[test]
    fn a_workload_with_others_inside_it_has_no_pressure() {
        let written = [("a/cpu.pressure", "some total=5"), ("a/b/cpu.pressure", "some total=4")];
        let usage = FakeCgroupfs::new(false, &["/a", "/a/b"], Some(0)).read(&written, &[]);
        assert_eq!(column(&usage, CpuSomeNs), [None, None, Some(4000)]);
    }
}
