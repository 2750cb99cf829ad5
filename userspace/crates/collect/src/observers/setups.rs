//! Follows what share of the CPUs each workload is set up to get.
//!
//! One thread stands for a workload. Every listing has a hash of each thread's setup, so the kernel is
//! asked for more only when that changes.

use std::sync::Arc;

use cgmeter_abi::stalls::ActiveTask;
use cgmeter_abi::states::GroupRef;
use cgmeter_model::{CgroupPath, Confinement, CpuGroup, Key, Row, Setup};
use foldhash::{HashMap, HashSet};

use super::included;
use crate::probe::{Group, GroupKind, Inspect};
use crate::workload::Tree;

/// A thread counts as delayed once it waits for one part in this many of the time. Among shorter
/// waits, chance would pick another thread at every reading.
const LEAST_DELAYED_PART: u64 = 1000;

/// The kernel keeps `cpu.shares` times this.
const SHARES_SCALE: u64 = 1024;
/// The defaults of `cpu.shares` and `cpu.weight`, which mean the same.
const DEFAULT_SHARES: u64 = 1024;
const DEFAULT_WEIGHT: u64 = 100;

pub struct Setups {
    is_cpu_on_v1: bool,
    known: HashMap<Key, Known>,
}

struct Known {
    hash: u64,
    setup: Arc<Setup>,
}

impl Setups {
    pub fn new(is_cpu_on_v1: bool) -> Self {
        Self { is_cpu_on_v1, known: HashMap::default() }
    }

    /// Takes in the tasks that were listed after `elapsed_ns`.
    pub fn observe(
        &mut self,
        kernel: &mut impl Inspect,
        tree: &Tree,
        tasks: &[ActiveTask],
        elapsed_ns: u64,
    ) {
        let rank = |task: &ActiveTask| {
            // The kernel's threads are mostly bound to one CPU, which says nothing of the workload.
            let is_its_own = task.is_kernel_thread == 0 && task.is_agent == 0;
            let is_delayed = task.wait_ns >= elapsed_ns / LEAST_DELAYED_PART;
            (is_its_own, if is_delayed { task.wait_ns } else { 0 }, task.cpu_ns)
        };
        let mut chosen = HashMap::default();
        for task in tasks {
            let Some(cgroup) = included(tree, task.cgroup) else { continue };
            let best = chosen.entry(cgroup.owner).or_insert(task);
            if rank(task) > rank(best) {
                *best = task;
            }
        }
        // Thousands of workloads have the same groups above them, and can share those paths.
        let mut paths = HashSet::default();
        for task in chosen.into_values() {
            let Some((_, owner)) = tree.owner(task.cgroup) else { continue };
            let key = owner.key();
            let is_current = |known: &Known| {
                known.hash == task.setup_hash && known.setup.born_mono_ns == owner.made_mono_ns
            };
            if self.known.get(&key).is_some_and(is_current) {
                continue;
            }
            paths.insert(owner.path.clone());
            let Some(mut setup) = self.describe(kernel, task, &mut paths) else { continue };
            setup.born_mono_ns = owner.made_mono_ns;
            let setup = match self.known.remove(&key) {
                Some(known) if *known.setup == setup => known.setup,
                _ => Arc::new(setup),
            };
            self.known.insert(key, Known { hash: task.setup_hash, setup });
        }
    }

    /// Completes the setups of the rows, which come with only the time of birth.
    pub fn add_to_rows<'a>(&mut self, tree: &Tree, rows: impl Iterator<Item = &'a mut Row>) {
        for row in rows {
            if let Some(setup) = &mut row.details.setup
                && let Some(known) = self.known.get(&row.workload.key)
                // Otherwise it is that of an earlier cgroup with this path.
                && known.setup.born_mono_ns == setup.born_mono_ns
            {
                *setup = known.setup.clone();
            }
        }
        self.known.retain(|key, _| matches!(key, Key::Cgroup(path) if tree.has_path(path)));
    }

    fn describe(
        &self,
        kernel: &mut impl Inspect,
        task: &ActiveTask,
        paths: &mut HashSet<CgroupPath>,
    ) -> Option<Setup> {
        let thread = kernel.thread_setup(task)?;
        let cpu_group = |Group { path, settings }| {
            paths.insert(CgroupPath::clone(&path));
            CpuGroup {
                cgroup: paths.get(&path).cloned().unwrap_or(path),
                weight: self.weight(settings.scaled_shares / SHARES_SCALE),
                is_idle: settings.is_idle != 0,
            }
        };
        let groups = kernel.groups_down_to(GroupKind::Cpu, thread.cpu_group);
        let cpu_groups = groups.map(|groups| groups.into_iter().map(cpu_group).collect());
        let confinement = thread.cpus.map(|cpus| Confinement {
            cpuset: confining_cpuset(kernel, thread.cpuset, cpus.len()),
            cpus,
        });
        Some(Setup { born_mono_ns: None, cpu_groups, confinement, nice: Some(thread.nice) })
    }

    /// The number in the group's file.
    fn weight(&self, shares: u64) -> u64 {
        if self.is_cpu_on_v1 {
            return shares;
        }
        ((shares * DEFAULT_WEIGHT + DEFAULT_SHARES / 2) / DEFAULT_SHARES).max(1)
    }
}

/// The outermost of a thread's cpusets that has no more CPUs than the thread may use. A cpuset's CPUs
/// are among its parent's, so it is enough to count them.
fn confining_cpuset(kernel: &mut impl Inspect, own: GroupRef, cpus: usize) -> Option<CgroupPath> {
    let cpusets = kernel.groups_down_to(GroupKind::Cpuset, own)?;
    let confining = cpusets.into_iter().find(|cpuset| cpuset.settings.cpus == cpus as u64);
    confining.map(|cpuset| cpuset.path)
}

#[cfg(test)]
mod tests {
    use cgmeter_abi::CgroupId;
    use cgmeter_abi::states::GroupSettings;
    use cgmeter_testing::sample;

    use super::*;
    use crate::observers::fake_kernel::FakeKernel;
    use crate::sources::fake_tree;

    const MS: u64 = 1_000_000;

    /// Reads threads of `/a`, each with a hash, a CPU time and a wait. A thread's nice value is its hash.
    fn read(setups: &mut Setups, kernel: &mut FakeKernel, threads: &[[u64; 3]]) -> Arc<Setup> {
        let task = |&[setup_hash, cpu_ns, wait_ns]: &[u64; 3]| ActiveTask {
            cgroup: CgroupId(2),
            setup_hash,
            cpu_ns,
            wait_ns,
            ..bytemuck::Zeroable::zeroed()
        };
        let tree = fake_tree(&["/a"], None);
        setups.observe(kernel, &tree, &Vec::from_iter(threads.iter().map(task)), 1000 * MS);
        let mut row = sample::row(sample::cgroup("/a"), &[]);
        let born_mono_ns = tree.get(CgroupId(2)).unwrap().made_mono_ns;
        row.details.setup = Some(Setup { born_mono_ns, ..Setup::default() }.into());
        setups.add_to_rows(&tree, [&mut row].into_iter());
        row.details.setup.unwrap()
    }

    #[test]
    fn the_most_delayed_thread_or_else_the_busiest_stands_for_its_workload() {
        let nice =
            |threads| read(&mut Setups::new(false), &mut FakeKernel::default(), threads).nice;
        assert_eq!(nice(&[[1, 900 * MS, 0], [2, MS, 50 * MS]]), Some(2));
        assert_eq!(nice(&[[1, 900 * MS, 0], [2, MS, MS / 10]]), Some(1));
    }

    #[test]
    fn the_kernel_is_asked_again_only_after_a_change() {
        let mut kernel = FakeKernel::default();
        let shares =
            |shares: u64| GroupSettings { scaled_shares: shares << 10, ..Default::default() };
        kernel.add_groups(0, &[("/pod", shares(2)), ("/pod/a", shares(2560))]);
        let mut setups = Setups::new(false);
        let first = read(&mut setups, &mut kernel, &[[1, MS, 0]]);
        let weights = first.cpu_groups.iter().flatten().map(|group| group.weight);
        assert_eq!(Vec::from_iter(weights), [1, 250]);

        kernel.add_groups(0, &[]);
        assert!(Arc::ptr_eq(&first, &read(&mut setups, &mut kernel, &[[1, MS, 0]])));
        assert!(Arc::ptr_eq(&first, &read(&mut setups, &mut kernel, &[])));
        assert_eq!(read(&mut setups, &mut kernel, &[[2, MS, 0]]).cpu_groups, Some(Vec::new()));
    }
}
