//! What each task had when it last got a CPU, for the short path, which cannot afford task storage.
//!
//! `last_queued` would not do to tell a long wait, as a migration restarts it. This is a cache by
//! PID. A task that does not find its own entry takes the full path.

use crate::kernel::Task;

const ENTRIES: usize = 1 << 15;

/// A global, as that is half the instructions of a lookup in an array map.
// SAFETY: `Arrival` is plain integers.
#[unsafe(no_mangle)]
static mut ARRIVALS: [Arrival; ENTRIES] = unsafe { core::mem::zeroed() };

#[repr(C)]
pub struct Arrival {
    task: u64,
    /// The address of its `css_set`. With another one, the task has been moved. Its lowest bit is
    /// set during a stall, so that one comparison finds either.
    pub css_set: u64,
    /// With the wait that ended then.
    pub run_delay_ns: u64,
    pub cpu: u64,
}

const STALLED: u64 = 1;

impl Arrival {
    #[inline(always)]
    pub fn is_stalled(&self) -> bool {
        self.css_set & STALLED != 0
    }

    #[inline(always)]
    pub fn clear_stalled(&mut self) {
        self.css_set &= !STALLED;
    }
}

#[inline(always)]
pub fn mark_stalled(task: Task) {
    if let Some(last) = last_of(task) {
        last.css_set |= STALLED;
    }
}

#[inline(always)]
pub fn last_of(task: Task) -> Option<&'static mut Arrival> {
    Some(entry(task)).filter(|entry| entry.task == task.address())
}

#[inline(always)]
pub fn record(task: Task, run_delay_ns: u64, cpu: u32) {
    let entry = entry(task);
    (entry.task, entry.css_set) = (task.address(), task.css_set().address());
    (entry.run_delay_ns, entry.cpu) = (run_delay_ns, cpu.into());
}

/// Makes the task's next arrival take the full path.
#[inline(always)]
pub fn forget(task: Task) {
    if let Some(last) = last_of(task) {
        last.task = 0;
    }
}

#[inline(always)]
fn entry(task: Task) -> &'static mut Arrival {
    // The threads of a pool have PIDs in a row, and must not share cache lines.
    let index = task.pid() as usize * 5 % ENTRIES;
    // SAFETY: it is plain integers. If two tasks write
    // one entry at once, a switch takes the wrong path, and the totals stay right.
    unsafe { &mut *(&raw mut ARRIVALS).cast::<Arrival>().add(index) }
}
