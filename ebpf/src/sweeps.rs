//! Remembers when the agent has swept the tasks, which tells the other programs which tasks it has
//! seen.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::Skew;

use crate::kernel::{Task, now_mono_ns};

#[map]
static SWEEPS: Array<Sweeps> = Array::with_max_entries(1, 0);

#[repr(C)]
struct Sweeps {
    /// When the first sweep, the one before the last, and the last one ended.
    first_mono_ns: u64,
    before_last_mono_ns: u64,
    last_mono_ns: u64,
    skew: Skew,
}

/// Notes the skew between the two clocks. The agent has just got its CPU, so that run queue's clock
/// is fresh.
#[inline(always)]
pub fn begin() {
    if let (Some(sweeps), Some(cfs_rq)) = (get(), Task::current().cfs_rq()) {
        sweeps.skew = Skew::between(now_mono_ns(), cfs_rq.rq().clock_ns());
    }
}

#[inline(always)]
pub fn end() {
    if let Some(sweeps) = get() {
        sweeps.before_last_mono_ns = core::mem::replace(&mut sweeps.last_mono_ns, now_mono_ns());
        if sweeps.first_mono_ns == 0 {
            sweeps.first_mono_ns = sweeps.last_mono_ns;
        }
    }
}

/// The skew as of the last sweep, for a CPU that has yet to switch and so has none of its own.
#[inline(always)]
pub fn skew() -> Skew {
    get().map_or(Skew::between(0, 0), |sweeps| sweeps.skew)
}

/// Whether measuring has begun, which it does with the end of the first sweep.
#[inline(always)]
pub fn has_begun() -> bool {
    get().is_some_and(|sweeps| sweeps.first_mono_ns != 0)
}

#[inline(always)]
pub fn started_after_agent(task: Task) -> bool {
    // The range starts at 1 because the time is zero until the first sweep has ended.
    get().is_some_and(|sweeps| (1..task.start_mono_ns()).contains(&sweeps.first_mono_ns))
}

/// How long ago measuring began.
#[inline(always)]
pub fn age_of_first_ns() -> u64 {
    now_mono_ns() - get().map_or(0, |sweeps| sweeps.first_mono_ns)
}

/// How long ago the sweep before the last one ended. A task that has not run for longer than this
/// has been through a whole listing since.
#[inline(always)]
pub fn age_of_one_before_last_ns() -> u64 {
    now_mono_ns() - get().map_or(0, |sweeps| sweeps.before_last_mono_ns)
}

/// Whether a whole sweep has passed since the task started.
#[inline(always)]
pub fn has_visited(task: Task) -> bool {
    get().is_some_and(|sweeps| task.start_mono_ns() < sweeps.before_last_mono_ns)
}

#[inline(always)]
fn get() -> Option<&'static mut Sweeps> {
    // SAFETY: a map value outlives the program's run, and it is plain integers. Only sweeps write
    // it, and the agent runs one at a time.
    SWEEPS.get_ptr_mut(0).map(|sweeps| unsafe { &mut *sweeps })
}
