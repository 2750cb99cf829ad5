//! Follows the threads that are frozen or stopped.
//!
//! They are found in each listing, and are taken to have been paused since they last ran.

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::ActiveTask;
use cgmeter_abi::states::paused_by;
use cgmeter_model::{CgroupPath, Pause, PausedBy};
use foldhash::HashMap;

use super::included;
use crate::probe::Inspect;
use crate::sources::cgroupfs::FreezerFiles;
use crate::workload::Tree;

/// While the same threads stay paused, the CPU time of the others is summed again this often. That
/// takes a pass over all tasks, and many hosts have a stopped job for weeks.
const RECOUNT_PERIOD_NS: u64 = 10_000_000_000;

/// A share is rounded to this many steps, so that it repeats from row to row.
const SHARE_STEPS: f64 = 1024.0;

pub struct Pauses {
    freezer: FreezerFiles,
    /// For each workload with paused threads, by its topmost cgroup.
    counted: HashMap<CgroupId, Counted>,
    counted_at_mono_ns: u64,
}

/// What is too costly to find out at every reading.
struct Counted {
    /// All the CPU time that a workload's paused threads have used, and that all its living ones have.
    paused_ns: u64,
    all_ns: u64,
    frozen_cgroup: Option<CgroupPath>,
}

impl Pauses {
    pub fn new(freezer: FreezerFiles) -> Self {
        Self { freezer, counted: HashMap::default(), counted_at_mono_ns: 0 }
    }

    /// Takes in the tasks that were listed after `elapsed_ns`. Returns a pause for each workload that
    /// has one, by its topmost cgroup.
    pub fn observe(
        &mut self,
        kernel: &mut impl Inspect,
        tree: &Tree,
        tasks: &[ActiveTask],
        elapsed_ns: u64,
        now_ns: u64,
    ) -> Vec<(CgroupId, Pause)> {
        let mut paused = HashMap::<_, Vec<_>>::default();
        for task in tasks.iter().filter(|task| task.paused_by != paused_by::NOTHING) {
            if let Some(cgroup) = included(tree, task.cgroup) {
                paused.entry(cgroup.owner).or_default().push(task);
            }
        }
        let is_counted = |(owner, threads): (&CgroupId, &Vec<&ActiveTask>)| {
            self.counted.get(owner).is_some_and(|known| known.paused_ns == runtime_ns(threads))
        };
        if paused.is_empty() {
            self.counted.clear();
        } else if !paused.iter().all(is_counted)
            || now_ns >= self.counted_at_mono_ns + RECOUNT_PERIOD_NS
        {
            self.count(kernel, tree, &paused);
            self.counted_at_mono_ns = now_ns;
        }
        let pause = |(owner, threads): (CgroupId, Vec<&ActiveTask>)| {
            let Counted { paused_ns, all_ns, ref frozen_cgroup } = self.counted[&owner];
            let share = if paused_ns >= all_ns { 1.0 } else { paused_ns as f64 / all_ns as f64 };
            let (by, ns) = cause_and_time(&threads)?;
            let pause = Pause {
                by,
                frozen_cgroup: frozen_cgroup.clone(),
                ns: ns.min(elapsed_ns),
                threads: threads.len() as u32,
                cpu_share: (share * SHARE_STEPS).round() / SHARE_STEPS,
            };
            Some((owner, pause))
        };
        paused.into_iter().filter_map(pause).collect()
    }

    fn count(
        &mut self,
        kernel: &mut impl Inspect,
        tree: &Tree,
        paused: &HashMap<CgroupId, Vec<&ActiveTask>>,
    ) {
        self.counted.clear();
        for (owner, threads) in paused {
            let frozen_cgroup = busiest(threads).and_then(|thread| {
                self.freezer.frozen_cgroup(&tree.get(thread.cgroup)?.path, cause_of(thread))
            });
            let counted = Counted { paused_ns: runtime_ns(threads), all_ns: 0, frozen_cgroup };
            self.counted.insert(*owner, counted);
        }
        for task in kernel.all_tasks() {
            if let Some(cgroup) = included(tree, task.cgroup)
                && let Some(counted) = self.counted.get_mut(&cgroup.owner)
            {
                counted.all_ns += task.runtime_ns;
            }
        }
    }
}

fn runtime_ns(threads: &[&ActiveTask]) -> u64 {
    threads.iter().map(|thread| thread.runtime_ns).sum()
}

/// The one that has run most stands for them all.
fn busiest<'a>(threads: &[&'a ActiveTask]) -> Option<&'a ActiveTask> {
    threads.iter().copied().max_by_key(|thread| thread.runtime_ns)
}

fn cause_of(thread: &ActiveTask) -> PausedBy {
    match thread.paused_by {
        paused_by::FREEZER_V1 => PausedBy::FreezerV1,
        paused_by::FREEZER_V2 => PausedBy::FreezerV2,
        paused_by::SIGSTOP => PausedBy::Sigstop,
        paused_by::JOB_CONTROL => PausedBy::JobControl,
        _ => PausedBy::Tracer,
    }
}

/// What has paused the busiest thread, and for how long the threads that it holds have been.
fn cause_and_time(threads: &[&ActiveTask]) -> Option<(PausedBy, u64)> {
    let by = cause_of(busiest(threads)?);
    let alike = threads.iter().filter(|thread| cause_of(thread) == by);
    let off_cpu_ns = alike.map(|thread| thread.off_cpu_ns);
    // v1's freezer does not wake a sleeping thread, so only the one that ran last tells when it began.
    let ns = if by == PausedBy::FreezerV1 { off_cpu_ns.min() } else { off_cpu_ns.max() };
    Some((by, ns?))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_abi::states::CountedTask;

    use super::*;
    use crate::observers::fake_kernel::FakeKernel;
    use crate::sources::fake_tree;

    /// The pause of two threads that have used 100 ns each, of 800, in a reading of 1,000 ns.
    fn pause(paused_by: u8, off_cpu_ns: [u64; 2]) -> Option<(PausedBy, u64, u32, f64)> {
        let cgroup = CgroupId(2);
        let mut kernel = FakeKernel::default();
        let counted = |runtime_ns| CountedTask { cgroup, runtime_ns, ..Zeroable::zeroed() };
        kernel.tasks = [100, 100, 600].map(counted).into();
        let tasks = off_cpu_ns.map(|off_cpu_ns| ActiveTask {
            cgroup,
            paused_by,
            off_cpu_ns,
            runtime_ns: 100,
            ..Zeroable::zeroed()
        });
        let tree = fake_tree(&["/a"], None);
        let mut pauses = Pauses::new(FreezerFiles::default());
        let (_, pause) = pauses.observe(&mut kernel, &tree, &tasks, 1000, 0).pop()?;
        Some((pause.by, pause.ns, pause.threads, pause.cpu_share))
    }

    #[test]
    fn a_pause_goes_back_to_the_last_run_but_not_past_the_last_reading() {
        assert_eq!(pause(paused_by::SIGSTOP, [30, 40]), Some((PausedBy::Sigstop, 40, 2, 0.25)));
        assert_eq!(pause(paused_by::TRACER, [30, 9000]), Some((PausedBy::Tracer, 1000, 2, 0.25)));
        let in_place = pause(paused_by::FREEZER_V1, [30, 9000]);
        assert_eq!(in_place, Some((PausedBy::FreezerV1, 30, 2, 0.25)));
        assert_eq!(pause(paused_by::NOTHING, [30, 40]), None);
    }
}
