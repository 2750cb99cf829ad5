//! Remembers each task's `run_delay`, `css_set` and CPU as of its last arrival on a CPU. It serves
//! the short path, which cannot afford a lookup in task storage.
//!
//! The short path needs `run_delay` to tell a long wait. `last_queued` would not do, as a migration
//! restarts it. This is a cache, indexed by PID. A task that does not find its own entry takes the
//! full path.

use crate::kernel::Task;

const ENTRIES: usize = 1 << 15;

/// How many entries lie between consecutive PIDs. The threads of a pool have PIDs in a row, and
/// must not share cache lines. It is odd, so that every entry is used.
const STRIDE: usize = 5;

/// The cache is a global, because that takes half the instructions of a lookup in an array map.
// SAFETY: `Arrival` is plain integers.
#[unsafe(no_mangle)]
static mut ARRIVALS: [Arrival; ENTRIES] = unsafe { core::mem::zeroed() };

#[repr(C)]
pub struct Arrival {
    /// The address of the task that the entry is for.
    task: u64,
    /// The address of the task's `css_set`. If the task now has another, it has been moved. The
    /// lowest bit is set during a stall, so that one comparison finds either a move or a stall.
    pub css_set: u64,
    /// The task's `run_delay`, including the wait that ended with this arrival.
    pub run_delay_ns: u64,
    pub cpu: u64,
}

/// The bit of [`Arrival::css_set`] that marks a stall.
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

/// The task's last arrival, unless another task has taken its entry.
#[inline(always)]
pub fn last_of(task: Task) -> Option<&'static mut Arrival> {
    let entry = entry(task);
    if entry.task == task.address() { Some(entry) } else { None }
}

#[inline(always)]
pub fn record(task: Task, run_delay_ns: u64, cpu: u32) {
    let entry = entry(task);
    let css_set = task.css_set();
    entry.task = task.address();
    entry.css_set = css_set.address();
    entry.run_delay_ns = run_delay_ns;
    entry.cpu = cpu.into();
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
    let index = task.pid() as usize * STRIDE % ENTRIES;
    // SAFETY: it is plain integers. If two tasks write
    // one entry at once, a switch takes the wrong path, and the totals stay right.
    unsafe { &mut *(&raw mut ARRIVALS).cast::<Arrival>().add(index) }
}
