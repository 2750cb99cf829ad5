//! Times uninterruptible sleep and direct reclaim.
//!
//! A stall lasts from the switch at which a task leaves the CPU in uninterruptible sleep until its
//! wakeup. The wakeup needs no hook of its own: its time is that of the task's next arrival, less
//! the wait before that arrival.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::stalls::SumKey;
use cgmeter_abi::{Budget, CpuState, SHORT_WAIT_NS};

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Task, now_mono_ns};
use crate::task_state::{Arrival, Stall};
use crate::verifier::ReturnsNothing;
use crate::{arrivals, budget, sums};

/// No direct reclaim uses this much CPU time. One that seems to has had its end missed.
const LONGEST_RECLAIM_NS: u64 = 1_000_000_000;

/// What the two hooks on one direct reclaim cost, in map lookups.
const RECLAIM_LOOKUPS: u64 = 6;

/// Begins `prev`'s stall and ends `next`'s, if they have any. `last` is `next`'s last arrival.
#[inline(always)]
pub fn note_switch(
    cpu: &mut CpuState,
    prev: Task,
    next: Task,
    last: Option<&mut Arrival>,
    is_preempted: bool,
    now_rq_ns: u64,
) {
    if prev.address() != cpu.task {
        end_at_missed_arrival(prev);
    }
    let budget = &mut cpu.budget;
    // A task that is preempted on its way to sleep is in the uninterruptible state too, but is not
    // stalled yet.
    if prev.is_stalled()
        && !is_preempted
        && let Some(stall) = Stall::of(prev)
    {
        stall.begin(prev, now_rq_ns);
        if let Some(last) = arrivals::last_of(prev) {
            last.mark_stalled();
        }
        budget::spend_on_lookups(budget, 1);
    }
    if next.is_idle() {
        return;
    }
    let wait_ns = match last {
        Some(last) if !last.is_stalled() => return,
        Some(last) => {
            last.clear_stalled();
            gap(last.run_delay_ns, next.run_delay_on_arrival_ns(now_rq_ns))
        }
        None => next.queued_for_ns(now_rq_ns),
    };
    let woken_rq_ns = gap(wait_ns, now_rq_ns);
    end(budget, next, woken_rq_ns);
}

/// Charges the rest of a stall. A long one is always counted, and a brief one may be sampled.
#[inline(always)]
fn end(budget: &mut Budget, task: Task, woken_rq_ns: u64) {
    let Some(stall) = Stall::of(task) else { return };
    if !stall.is_of_latest_sleep(task) {
        return;
    }
    stall.nvcsw = 0;
    let stalled_ns = stall.advance(woken_rq_ns);
    let weight = if stalled_ns > SHORT_WAIT_NS { 1 } else { budget::sample_weight(budget) };
    if weight * stalled_ns != 0 {
        sums::add_stall(task.owner(), stall.kind(), weight * stalled_ns, weight);
    }
    budget::spend_on_lookups(budget, 1 + u64::from(weight != 0));
}

/// Ends the stall of a running task whose arrival the kernel did not show us. The task is taken not
/// to have waited after its wakeup.
#[cold]
#[inline(never)]
pub fn end_at_missed_arrival(task: Task) {
    let _end = ReturnsNothing;
    // The task's `nvcsw` may be one ahead of the stall's, if it is now leaving to sleep again.
    if let Some(stall) = Stall::of(task)
        && stall.nvcsw != 0
        && stall.since_rq_ns <= task.arrived_rq_ns()
        && (task.voluntary_switches() as u32).wrapping_sub(core::mem::take(&mut stall.nvcsw)) <= 1
    {
        let stalled_ns = stall.advance(task.arrived_rq_ns());
        sums::add_stall(task.owner(), stall.kind(), stalled_ns, 1);
    }
}

/// Charges a stall that is in progress, from any CPU. Should the task get a CPU within these few
/// instructions, that part is charged twice.
#[inline(always)]
pub fn charge_ongoing(stall: &mut Stall, task: Task, has_run: bool, now_rq_ns: u64) {
    if !task.is_stalled() {
        return;
    }
    if !stall.is_of_latest_sleep(task) {
        // Either the stall began before the agent did, or the task has yet to leave its CPU.
        if !has_run {
            stall.begin(task, now_rq_ns);
        }
        return;
    }
    let stalled_ns = stall.advance(now_rq_ns);
    if stalled_ns != 0 {
        sums::add_stall(task.owner(), stall.kind(), stalled_ns, 0);
    }
}

/// Defines a pair of hooks for each kind of direct reclaim: for the whole host, and for a cgroup's
/// limit.
macro_rules! reclaim_hooks {
    ($($begin:ident $end:ident)*) => {$(
        #[btf_tracepoint]
        pub fn $begin(_: BtfTracePointContext) {
            begin_reclaim(Task::current());
        }

        #[btf_tracepoint]
        pub fn $end(_: BtfTracePointContext) {
            end_reclaim(Task::current());
        }
    )*};
}
reclaim_hooks! {
    mm_vmscan_direct_reclaim_begin mm_vmscan_direct_reclaim_end
    mm_vmscan_memcg_reclaim_begin mm_vmscan_memcg_reclaim_end
}

#[inline(always)]
fn begin_reclaim(task: Task) {
    if let Some(stall) = Stall::of(task)
        && !task.is_kernel_thread()
    {
        stall.reclaim_since_ns = reclaim_clock_ns(stall, task);
    }
}

#[inline(always)]
fn end_reclaim(task: Task) {
    let Some(stall) = Stall::of(task) else { return };
    if stall.reclaim_since_ns == 0 {
        return;
    }
    let stalled_ns =
        gap(core::mem::take(&mut stall.reclaim_since_ns), reclaim_clock_ns(stall, task));
    if stalled_ns < LONGEST_RECLAIM_NS {
        sums::add_stall(task.owner(), SumKey::RECLAIM, stalled_ns, 0);
    }
    if let Some(cpu) = ThisCpu::running(task) {
        budget::spend_on_lookups(&mut cpu.state.budget, RECLAIM_LOOKUPS);
    }
}

/// A clock that stands still while the task waits or is stalled. `sum_exec_runtime` would do, but
/// it moves only with the tick.
#[inline(always)]
fn reclaim_clock_ns(stall: &Stall, task: Task) -> u64 {
    now_mono_ns().wrapping_sub(task.run_delay_ns()).wrapping_sub(stall.total_ns)
}
