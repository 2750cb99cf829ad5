//! Takes in samples of where in the kernel tasks sleep.

use std::cell::LazyCell;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::{SampledTask, SumKey};
use cgmeter_model::{Key, Resource, rescale};

use super::circumstances::SHOWN_FRAMES;
use super::{Look, Window};
use crate::accounting::Accounts;
use crate::accounting::stalls::Blocked;
use crate::observers::included;
use crate::sources::cgroupfs::CgroupFs;
use crate::sources::procfs::{self, WantedLock};
use crate::workload::Tree;

/// The time between passes over all tasks. Most tasks are asleep, so such a pass costs far more than
/// one over the stalled tasks.
const ALL_TASKS_PERIOD_NS: u64 = 300_000_000;
const BRIEF_ALL_TASKS_PERIOD_NS: u64 = 100_000_000;

/// Requests that wait at a limit are not in flight. A wait for asynchronous I/O is measured as a
/// stall all the same while this share of a limit is in use.
const BUSY_LIMIT: f64 = 0.5;

/// The [`SampledTask::stall`] of a task that is not in an uninterruptible sleep.
const NOT_STALLED: u32 = 0;

/// One pass over the tasks' stacks.
#[derive(Clone, Copy)]
pub struct StackPass {
    pub mono_ns: u64,
    /// Whether it samples every task, and not only the stalled ones.
    pub includes_all_tasks: bool,
    /// The time since the last pass over all tasks, for which each interruptible sleep found counts.
    stands_for_ns: u64,
}

impl Look {
    /// Decides which tasks to sample now. Returns `None` if no look that samples stacks is in progress.
    pub fn plan_stack_pass(&mut self, now_ns: u64) -> Option<StackPass> {
        let window = self.current.as_mut().filter(|window| !window.gaps.stacks)?;
        let stands_for_ns = now_ns - window.sampled_all_mono_ns;
        let is_last_pass = now_ns >= window.ends_mono_ns();
        let period_ns =
            if window.is_brief { BRIEF_ALL_TASKS_PERIOD_NS } else { ALL_TASKS_PERIOD_NS };
        let includes_all_tasks = stands_for_ns >= period_ns || is_last_pass;
        if includes_all_tasks {
            window.sampled_all_mono_ns = now_ns;
        }
        Some(StackPass { mono_ns: now_ns, includes_all_tasks, stands_for_ns })
    }

    /// Takes in the tasks that a pass found. `function_at` names the kernel function at an address.
    /// Returns the disk stalls that waits for asynchronous I/O come to, to be charged like the kernel's sums.
    pub fn observe_stacks(
        &mut self,
        pass: StackPass,
        tasks: &[SampledTask],
        mut function_at: impl FnMut(u64) -> Result<String>,
        tree: &Tree,
        accounts: &mut Accounts,
    ) -> Result<Vec<(SumKey, [u64; 2])>> {
        let Some(window) = &mut self.current else { return Ok(Vec::new()) };
        // A host's tasks sleep in a few dozen places, so each stack is resolved only once.
        let mut resolved = HashMap::new();
        let mut in_async_io = HashSet::new();
        let cgroups_by_pid = LazyCell::new(|| {
            tasks.iter().map(|task| (task.tgid, task.cgroup)).collect::<HashMap<_, _>>()
        });
        for task in tasks {
            let Some(cgroup) = included(tree, task.cgroup) else { continue };
            let (blocked, stack) = match resolved.entry(task.frames) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let addresses = task.frames.into_iter().take_while(|address| *address != 0);
                    let stack = addresses.map(&mut function_at).collect::<Result<Vec<_>>>()?;
                    entry.insert((Blocked::of(&stack), stack))
                }
            };
            match (task.stall, *blocked) {
                (SumKey::DISK_STALL | SumKey::KERNEL_STALL, _) if !stack.is_empty() => {
                    let is_iowait = task.stall == SumKey::DISK_STALL;
                    let measured = if is_iowait { Resource::Disk } else { Resource::Kernel };
                    let counts = window.observed.stacks.entry(cgroup.key()).or_default();
                    *counts.entry((measured, stack.clone())).or_default() += 1;
                }
                (NOT_STALLED, Some(Blocked::AsyncIo)) => {
                    in_async_io.insert(cgroup.owner);
                }
                (NOT_STALLED, Some(blocked)) => {
                    let sleeps = self.sleeps.of(cgroup.key());
                    sleeps.blocked_ns += pass.stands_for_ns;
                    sleeps.stack = stack.iter().take(SHOWN_FRAMES).cloned().collect();
                    // A workload that only sleeps would otherwise have no row.
                    accounts.keep_row(tree, cgroup.owner, pass.stands_for_ns, pass.mono_ns);
                    if blocked == Blocked::Fuse {
                        self.blocked.add_on_fuse(cgroup.key(), pass.stands_for_ns);
                        continue;
                    }
                    let lock = window.lock_wanted_by(task.tgid);
                    let holder_id = lock.and_then(|lock| cgroups_by_pid.get(&lock.holder_pid?));
                    let holder = holder_id.and_then(|id| included(tree, *id));
                    self.blocked.add_on_lock(
                        cgroup.key(),
                        lock.map_or("", |lock| &lock.file),
                        holder.map(|holder| &holder.pending),
                        pass.stands_for_ns,
                    );
                }
                _ => {}
            }
        }
        let mut stalls = Vec::new();
        for id in in_async_io {
            let stalled_ns = window.async_io_stall_ns(tree, id, pass, &self.cgroupfs);
            if stalled_ns != 0 {
                stalls.push((SumKey::new(id, SumKey::DISK_STALL), [stalled_ns, 0]));
            }
        }
        Ok(stalls)
    }
}

impl Window {
    fn lock_wanted_by(&mut self, waiter_pid: u32) -> Option<&WantedLock> {
        let locks =
            self.wanted_locks.get_or_insert_with(|| procfs::wanted_locks().into_iter().collect());
        locks.get(&waiter_pid)
    }

    /// How much of a pass counts as a disk stall for a workload that was found waiting for asynchronous
    /// I/O. An idle server waits there too, so it counts only while a request is in flight or at a limit.
    fn async_io_stall_ns(
        &mut self,
        tree: &Tree,
        id: CgroupId,
        pass: StackPass,
        cgroupfs: &CgroupFs,
    ) -> u64 {
        let Some(cgroup) = tree.get(id) else { return 0 };
        let path = &cgroup.pending.path;
        let key = Key::Cgroup(path.clone());
        self.take_baseline(key.clone(), cgroupfs);
        let baseline = self.baselines.get(&key);
        let limits = baseline.map(|baseline| baseline.disk_limit_uses(path, cgroupfs));
        if limits.iter().flatten().any(|limit| limit.share() >= BUSY_LIMIT) {
            return pass.stands_for_ns;
        }
        let looked_ns = pass.mono_ns - self.began_mono_ns;
        let in_flight_ns = rescale(pass.stands_for_ns, self.observed.request_ns(&key), looked_ns);
        in_flight_ns.min(pass.stands_for_ns)
    }
}
