//! Times uninterruptible sleep and direct reclaim.
//!
//! A stall lasts from the switch at which a task leaves in that state until its wakeup. That needs no
//! hook of its own, as it is the task's next arrival less the wait before it.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::stalls::SumKey;
use cgmeter_abi::{Budget, CpuState, SHORT_WAIT_NS};

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Task, now_ns};
use crate::verifier::ReturnsNothing;
use crate::{arrivals, budget, sums, tasks};

/// One task's.
#[repr(C)]
pub struct Stall {
    /// The task's `nvcsw` in that sleep, which tells it from any other. Zero once it is over.
    sleep: u64,
    /// How far it has been charged.
    since_rq_ns: u64,
    /// The sum of all that have been.
    total_ns: u64,
    /// Its [`SumKey::kind`].
    kind: u64,
    /// Within direct reclaim, its [`reclaim_clock_ns`] at the start. Otherwise zero.
    reclaim_since_ns: u64,
}

impl Stall {
    pub const NONE: Self = Self {
        sleep: 0,
        since_rq_ns: 0,
        total_ns: 0,
        kind: SumKey::KERNEL_STALL as u64,
        reclaim_since_ns: 0,
    };

    #[inline(always)]
    fn is_of_latest_sleep(&self, task: Task) -> bool {
        self.sleep != 0 && self.sleep == task.voluntary_switches()
    }

    #[inline(always)]
    pub fn kind(&self) -> u32 {
        self.kind as u32
    }

    #[inline(always)]
    fn begin(&mut self, task: Task, now_rq_ns: u64) {
        (self.sleep, self.since_rq_ns) = (task.voluntary_switches(), now_rq_ns);
        // `in_memstall` is never set with PSI off.
        self.kind = u64::from(if task.is_in_memstall() || self.reclaim_since_ns != 0 {
            SumKey::MEMORY_STALL
        } else if task.is_in_iowait() {
            SumKey::DISK_STALL
        } else {
            SumKey::KERNEL_STALL
        });
    }

    /// Returns the time that is to be charged.
    #[inline(always)]
    fn advance(&mut self, until_rq_ns: u64) -> u64 {
        let ns = gap(self.since_rq_ns, until_rq_ns);
        (self.since_rq_ns, self.total_ns) = (self.since_rq_ns + ns, self.total_ns + ns);
        ns
    }
}

/// Begins `prev`'s stall and ends `next`'s, if they have any.
#[inline(always)]
pub fn note_switch(cpu: &mut CpuState, prev: Task, next: Task, is_preempted: bool, now_rq_ns: u64) {
    if prev.address() != cpu.task {
        end_at_missed_arrival(prev);
    }
    let budget = &mut cpu.budget;
    // A task that is preempted on its way to sleep has the state too.
    if prev.is_stalled()
        && !is_preempted
        && let Some(stall) = tasks::stall_of(prev)
    {
        stall.begin(prev, now_rq_ns);
        arrivals::mark_stalled(prev);
        budget::spend_on_lookups(budget, 1);
    }
    if next.is_idle() {
        return;
    }
    let wait_ns = match arrivals::last_of(next) {
        Some(last) if !last.is_stalled() => return,
        Some(last) => {
            last.clear_stalled();
            gap(last.run_delay_ns, next.run_delay_on_arrival_ns(now_rq_ns))
        }
        None => next.queued_for_ns(now_rq_ns),
    };
    end(budget, next, gap(wait_ns, now_rq_ns));
}

#[inline(always)]
fn end(budget: &mut Budget, task: Task, woken_rq_ns: u64) {
    let Some(stall) = tasks::stall_of(task).filter(|it| it.is_of_latest_sleep(task)) else {
        return;
    };
    stall.sleep = 0;
    let ns = stall.advance(woken_rq_ns);
    let weight = if ns > SHORT_WAIT_NS { 1 } else { budget::sample_weight(budget) };
    if weight * ns != 0 {
        sums::add_stall(task.owner(), stall.kind(), weight * ns, weight);
    }
    budget::spend_on_lookups(budget, 1 + u64::from(weight != 0));
}

/// For a running task whose arrival the kernel did not show us. Its wait is taken to have been nil.
#[cold]
#[inline(never)]
pub fn end_at_missed_arrival(task: Task) {
    let _end = ReturnsNothing;
    if let Some(stall) = tasks::stall_of(task)
        && stall.sleep != 0
        && stall.since_rq_ns <= task.arrived_rq_ns()
        && gap(core::mem::take(&mut stall.sleep), task.voluntary_switches()) <= 1
    {
        let ns = stall.advance(task.arrived_rq_ns());
        sums::add_stall(task.owner(), stall.kind(), ns, 1);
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
        // Either it began before the agent did, or the task has yet to leave its CPU.
        if !has_run {
            stall.begin(task, now_rq_ns);
        }
        return;
    }
    let ns = stall.advance(now_rq_ns);
    if ns != 0 {
        sums::add_stall(task.owner(), stall.kind(), ns, 0);
    }
}

/// Direct reclaim is for the whole host, or for a cgroup's limit.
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
    if let Some(stall) = tasks::stall_of(task).filter(|_| !task.is_kernel_thread()) {
        stall.reclaim_since_ns = reclaim_clock_ns(stall, task);
    }
}

#[inline(always)]
fn end_reclaim(task: Task) {
    let Some(stall) = tasks::stall_of(task).filter(|it| it.reclaim_since_ns != 0) else { return };
    let ns = gap(core::mem::take(&mut stall.reclaim_since_ns), reclaim_clock_ns(stall, task));
    // The end of an earlier reclaim may have been missed, but none runs for this long.
    if ns < 1_000_000_000 {
        sums::add_stall(task.owner(), SumKey::RECLAIM, ns, 0);
    }
    if let Some(cpu) = ThisCpu::running(task) {
        budget::spend_on_lookups(&mut cpu.state.budget, 6);
    }
}

/// A clock that stands still while the task waits or is stalled. `sum_exec_runtime` would do, but
/// it moves only with the tick.
#[inline(always)]
fn reclaim_clock_ns(stall: &Stall, task: Task) -> u64 {
    now_ns().wrapping_sub(task.run_delay_ns()).wrapping_sub(stall.total_ns)
}
