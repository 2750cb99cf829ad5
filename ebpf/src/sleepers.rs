//! Finds out whether this kernel takes sleep for a wait.
//!
//! From Linux 6.12 a sleeping task can stay on its run queue for a while. If it is migrated
//! then, the kernel may set its `last_queued`, and add the rest of its sleep to `run_delay`. Only a
//! hook on every wakeup can take that off again. The agent attaches one when the first such task is
//! seen, and keeps it if the tasks followed here show that it is needed.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::MigratedSleepers;

use crate::kernel::Task;
use crate::notices;

#[map]
static SLEEPERS: Array<MigratedSleepers> = Array::with_max_entries(1, 0);

/// If the task is being migrated as it sleeps, follows it to its wakeup. Only the latest such task
/// is followed.
#[inline(always)]
pub fn note_migration(task: Task) {
    if task.is_dequeue_delayed()
        && let Some(sleepers) = get()
    {
        let voluntary_switches = task.voluntary_switches();
        sleepers.task = task.address();
        sleepers.voluntary_switches = voluntary_switches;
        if core::mem::replace(&mut sleepers.seen, 1) == 0 {
            notices::send_migrated_sleeper();
        }
    }
}

/// Notes that a sleeping task has its `last_queued` set. A sweep finds such tasks if they were
/// migrated before the agent started.
#[inline(always)]
pub fn note_stamped_sleeper() {
    if let Some(sleepers) = get() {
        sleepers.seen = 1;
    }
}

/// If this is the task being followed, counts whether its sleep was taken for a wait.
#[inline(always)]
pub fn note_wakeup(task: Task, is_overcounted: bool) {
    if let Some(sleepers) = get()
        && sleepers.task == task.address()
        && sleepers.voluntary_switches == task.voluntary_switches()
    {
        sleepers.task = 0;
        sleepers.overcounted += u64::from(is_overcounted);
        sleepers.exact += u64::from(!is_overcounted);
    }
}

#[inline(always)]
fn get() -> Option<&'static mut MigratedSleepers> {
    // SAFETY: a map value outlives the program's run, and it is plain integers. A race between
    // CPUs costs one observation.
    SLEEPERS.get_ptr_mut(0).map(|sleepers| unsafe { &mut *sleepers })
}
