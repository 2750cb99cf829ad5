//! Tells from a scan of the sleeping tasks' stacks whether any is blocked. Such a sleep is
//! interruptible, so no stall announces it. One sample cannot measure it either, so a look follows.

use anyhow::Result;
use cgmeter_abi::stalls::SampledTask;
use foldhash::HashSet;

use crate::accounting::stalls::{Blocked, Episodes};
use crate::observers::included;
use crate::workload::Tree;

/// A wait or a stall that has lasted this long is worth a reading. It is a fifth of a quota's usual period.
const LONG_HELD_NS: u64 = 20_000_000;

/// A stall that has lasted this long is enough for an episode by itself.
const STUCK_NS: u64 = 200_000_000;

/// Whether a task is in the middle of a long wait or stall. Only a reading charges those.
pub fn is_any_held(tasks: &[SampledTask], tree: &Tree) -> bool {
    tasks.iter().any(|task| task.held_ns >= LONG_HELD_NS && included(tree, task.cgroup).is_some())
}

/// Whether a task is stuck in a stall that no reading has shown yet. It would stay unexplained until
/// the next round, since the kernel reports a stall only when it ends.
pub fn is_any_newly_stuck(tasks: &[SampledTask], tree: &Tree, episodes: &Episodes) -> bool {
    let stuck = tasks.iter().filter(|task| task.stall != 0 && task.held_ns >= STUCK_NS);
    stuck
        .filter_map(|task| included(tree, task.cgroup))
        .any(|cgroup| !episodes.is_going_on(&cgroup.key()))
}

/// `function_at` names the kernel function at an address.
pub fn is_any_blocked(
    tasks: &[SampledTask],
    mut function_at: impl FnMut(u64) -> Result<String>,
    tree: &Tree,
) -> Result<bool> {
    let of_workloads = tasks.iter().filter(|task| included(tree, task.cgroup).is_some());
    for frames in of_workloads.map(|task| task.frames).collect::<HashSet<_>>() {
        let addresses = frames.into_iter().take_while(|address| *address != 0);
        let stack = addresses.map(&mut function_at).collect::<Result<Vec<_>>>()?;
        if Blocked::of(&stack).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
