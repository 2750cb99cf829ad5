//! Finds each task's last [`Arrival`] on a CPU. The short path needs its `run_delay` to tell a long
//! wait. `last_queued` would not do, as a migration restarts it.
//!
//! Most arrivals are in a cache, indexed by PID, which spares the short path a lookup in task
//! storage. An entry stays with the first task that takes it, until that task exits. Any other task
//! with that index keeps its arrival in its own storage, so no number of tasks can push one out.

use crate::kernel::{Task, TaskAt};
use crate::task_state::{Arrival, TaskState};
use crate::totals::Totals;
use crate::verifier::ReturnsNothing;

const ENTRIES: usize = 1 << 15;

/// How many entries lie between consecutive PIDs. The threads of a pool have PIDs in a row, and
/// must not share cache lines. It is odd, so that every entry is used.
const STRIDE: usize = 5;

/// The cache is a global, because that takes half the instructions of a lookup in an array map.
// SAFETY: `Entry` is plain integers.
#[unsafe(no_mangle)]
static mut ARRIVALS: [Entry; ENTRIES] = unsafe { core::mem::zeroed() };

/// Its size is padded to a power of two, so that indexing is a shift.
#[repr(C, align(32))]
struct Entry {
    /// The address of the task that has the entry, or zero.
    task: u64,
    arrival: Arrival,
}

/// The task's last arrival, if it is in the cache.
#[inline(always)]
pub fn cached(task: Task) -> Option<&'static mut Arrival> {
    let entry = entry(task);
    if entry.task == task.address() { Some(&mut entry.arrival) } else { None }
}

/// The task's last arrival, if it is in the task's storage.
#[cold]
#[inline(never)]
pub fn stored(task: Task) -> Option<&'static mut Arrival> {
    let arrival = &mut TaskState::of(task)?.arrival;
    if arrival.is_known() { Some(arrival) } else { None }
}

#[inline(always)]
pub fn last_of(task: Task) -> Option<&'static mut Arrival> {
    cached(task).or_else(|| stored(task))
}

#[cold]
#[inline(never)]
pub fn record(task: Task, run_delay_ns: u64, cpu: u32) {
    let _end = ReturnsNothing;
    let arrival = Arrival { css_set: task.css_set().address() as u32, cpu, run_delay_ns };
    let entry = entry(task);
    if entry.task != task.address() {
        let Some(state) = TaskState::of(task) else { return };
        if !is_free(entry, task) {
            state.arrival = arrival;
            return;
        }
        state.arrival.css_set = Arrival::UNKNOWN;
        entry.task = task.address();
    }
    entry.arrival = arrival;
}

/// Makes the task's next arrival take the full path, and frees its entry.
#[cold]
#[inline(never)]
pub fn forget(task: Task) {
    let _end = ReturnsNothing;
    let entry = entry(task);
    if entry.task == task.address() {
        entry.task = 0;
    } else if let Some(arrival) = stored(task) {
        arrival.css_set = Arrival::UNKNOWN;
    }
}

/// The task's `run_delay`, without the part of a wait in progress that a migration has put in it.
#[inline(always)]
pub fn finished_waits_ns(state: &TaskState, task: Task) -> u64 {
    let last = cached(task).map_or(&state.arrival, |cached| &*cached);
    if last.is_known() {
        last.run_delay_ns.min(task.run_delay_ns()).max(state.charged_run_delay_ns())
    } else if task.waits() == state.by_scheduler.waits + state.by_agent.waits {
        state.charged_run_delay_ns()
    } else {
        task.run_delay_ns()
    }
}

/// The task's totals, without any wait in progress.
#[inline(always)]
pub fn finished_totals(state: &TaskState, task: Task) -> Totals {
    Totals { run_delay_ns: finished_waits_ns(state, task), ..Totals::of(task) }
}

/// Whether `task` may take its entry. The holder has not freed it if the kernel skipped its last
/// switch, or if an `exec` has changed its PID.
#[inline(always)]
fn is_free(entry: &Entry, task: Task) -> bool {
    let holder = TaskAt(entry.task);
    entry.task == 0 || holder.is_dead() || index(holder.pid()) != index(task.pid())
}

#[inline(always)]
fn entry(task: Task) -> &'static mut Entry {
    // SAFETY: it is plain integers. If two tasks take one entry at once, a switch takes the wrong
    // path, and the totals stay right.
    unsafe { &mut *(&raw mut ARRIVALS).cast::<Entry>().add(index(task.pid())) }
}

#[inline(always)]
fn index(pid: u32) -> usize {
    pid as usize * STRIDE % ENTRIES
}
