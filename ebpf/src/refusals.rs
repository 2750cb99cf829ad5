//! Passes on the kernel's counts of the forks that a `pids.max` has refused.
//!
//! There is no tracepoint for a refusal. But whoever was refused has run, so it is either in the next
//! listing or has exited, and its group's count is read at both. A refusal itself costs nothing.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use cgmeter_abi::CgroupId;
use cgmeter_abi::states::RefusalKey;

use crate::kernel::Task;
use crate::losses;
use crate::verifier::ReturnsNothing;

/// It is preallocated, so that `sched_switch` can insert. The agent empties it every second.
#[map]
static REFUSALS: HashMap<RefusalKey, u64> = HashMap::with_max_entries(1, 0);

/// Notes the count of a task that has run.
#[inline(always)]
pub fn note_run(task: Task) {
    note(task, task.owner());
}

/// Notes the count of a task that may have come from another group. A group that was empty when the
/// agent started can have refusals from before that.
#[inline(always)]
pub fn note_arrival(task: Task) {
    note(task, RefusalKey::ARRIVAL);
}

#[cold]
#[inline(never)]
fn note(task: Task, cgroup: CgroupId) {
    let _end = ReturnsNothing;
    let Some(group) = task.pids_group() else { return };
    let refusals = group.refusals();
    if refusals == 0 {
        return;
    }
    let key = RefusalKey { group: group.reference(), cgroup };
    match REFUSALS.get_ptr_mut(key) {
        // Of the counts at arrivals, it is the first that matters.
        Some(_) if cgroup == RefusalKey::ARRIVAL => {}
        // SAFETY: a preallocated map's values are never freed.
        Some(count) => unsafe { count.write_volatile(refusals) },
        None => {
            if REFUSALS.insert(key, refusals, 0).is_err() {
                losses::count(|lost| &mut lost.details);
            }
        }
    }
}
