//! Turns the totals that the kernel keeps per task into charges.
//!
//! The scheduler already sums each task's run time, waits and switches. We remember how much of
//! each has been charged, and charge the rest when the task leaves its CPU by the full path, or
//! else when the agent settles.

use aya_ebpf::macros::btf_map;
use cgmeter_abi::stalls::NOTABLE_WAIT_NS;
use cgmeter_abi::{CgroupId, OngoingWait, Run};

use crate::arithmetic::gap;
use crate::blame::{self, Wait};
use crate::cpu::{self, ThisCpu};
use crate::kernel::Task;
use crate::processes::Listed;
use crate::rows::{self, RowRef};
use crate::stalls::Stall;
use crate::storage::TaskStorage;
use crate::totals::Totals;
use crate::verifier::ReturnsNothing;
use crate::{arrivals, losses, quota, sleepers, sums, sweeps};

#[btf_map]
static TASKS: TaskStorage<Charged> = TaskStorage::new();

/// How much of a task's totals is accounted for.
///
/// It is in two parts with one writer each, as arm64 has no compare-and-swap for BPF before Linux
/// 5.18. Should both charge the same thing at once, the task's next charges are that much less.
#[repr(C)]
struct Charged {
    /// Written on the task's own CPU, or under its run queue's lock, as are `owner` and `quota`.
    by_scheduler: Totals,
    /// Written by [`settle`].
    by_agent: Totals,
    /// Whose the rest is. That is not the task's cgroup if it has been moved since.
    owner: CgroupId,
    quota: quota::ThrottledTime,
    stall: Stall,
    listed: Listed,
}

/// The owner of a CPU, and the row that its task is charged to.
#[derive(Clone, Copy)]
pub struct ChargeTarget {
    pub cgroup: CgroupId,
    pub row: RowRef,
}

impl Charged {
    /// A new task's totals start from zero.
    #[inline(always)]
    fn nothing(task: Task) -> Self {
        let (zero, quota) = (Totals::default(), quota::ThrottledTime::default());
        let (stall, listed) = (Stall::NONE, Listed { runtime_ns: 0, run_delay_ns: 0 });
        Self { by_scheduler: zero, by_agent: zero, owner: task.owner(), quota, stall, listed }
    }

    #[inline(always)]
    fn rest_of(&self, totals: Totals) -> Totals {
        totals.since(self.by_scheduler.plus(self.by_agent))
    }

    #[inline(always)]
    fn run_delay_ns(&self) -> u64 {
        self.by_scheduler.run_delay_ns + self.by_agent.run_delay_ns
    }

    /// `run_delay` without the part of a wait in progress that a migration has put in it.
    #[inline(always)]
    fn finished_waits_ns(&self, task: Task) -> u64 {
        match arrivals::last_of(task) {
            Some(last) => last.run_delay_ns.min(task.run_delay_ns()).max(self.run_delay_ns()),
            None if task.waits() == self.by_scheduler.waits + self.by_agent.waits => {
                self.run_delay_ns()
            }
            None => task.run_delay_ns(),
        }
    }

    #[inline(always)]
    fn finished(&self, task: Task) -> Totals {
        Totals { run_delay_ns: self.finished_waits_ns(task), ..Totals::of(task) }
    }

    /// Only under the task's run-queue lock, or on its own CPU.
    #[inline(always)]
    fn charge_skipped(&mut self, task: Task, cpu: u32) {
        let skipped = self.rest_of(self.finished(task));
        if !skipped.is_nil()
            && let Some(row) = rows::find(self.owner, cpu)
        {
            self.by_scheduler = self.by_scheduler.plus(skipped);
            row.add_skipped(&skipped);
        }
    }
}

/// Charges the task that has the CPU: its run, the wait before that, and all that was skipped.
/// `None` if its storage is missing or busy.
#[inline(always)]
pub fn charge_running(
    cpu: &mut ThisCpu,
    task: Task,
    runtime_ns: u64,
    target: ChargeTarget,
) -> Option<()> {
    let charged = TASKS.get(task, None)?;
    let rest = charged.rest_of(Totals { runtime_ns, ..Totals::of(task) });
    (charged.by_scheduler, charged.owner) = (charged.by_scheduler.plus(rest), target.cgroup);
    if cpu.state.is_observed == 0 {
        target.row.add_skipped(&rest);
        return Some(());
    }
    let run_ns = gap(cpu.state.run.runtime_ns, runtime_ns).min(rest.runtime_ns);
    cpu.state.slice.cpu_ns += run_ns;
    target.row.add_cpu_time(rest.runtime_ns, run_ns);
    target.row.add_switches(&rest);

    let wait_ns = match rest.waits {
        0 => 0,
        1 => rest.run_delay_ns,
        waits if cpu.state.run.wait_ns == Run::UNKNOWN_WAIT => rest.run_delay_ns / waits,
        _ => cpu.state.run.wait_ns.min(rest.run_delay_ns),
    };
    if rest.waits != 1 {
        target.row.add_skipped_waits(gap(1, rest.waits), rest.run_delay_ns - wait_ns);
    }
    if rest.waits != 0 {
        let weight = target.row.add_wait(wait_ns, cpu.state.slice.weight);
        if wait_ns >= NOTABLE_WAIT_NS {
            sums::keep_longest_wait(target.cgroup, wait_ns);
        }
        if let Some(queue) = task.queue().filter(|_| weight != 0) {
            let end_rq_ns = task.arrived_rq_ns();
            let wait = Wait { task, target, queue, ns: wait_ns, end_rq_ns, weight };
            blame::explain(cpu, &wait, &mut charged.quota);
        }
    }
    Some(())
}

/// Most failed lookups lose nothing. Before Linux 6.2 one fails while a task that was preempted on
/// this CPU is in the middle of another, and the task is charged later. So is one that started
/// after the agent, once a sweep has found it. Any other has only `elapsed_ns` to go by.
#[cold]
#[inline(never)]
pub fn charge_without_storage(task: Task, row: RowRef, elapsed_ns: u64) {
    let _end = ReturnsNothing;
    if !sweeps::has_begun() {
        return;
    }
    let is_new = sweeps::started_after_agent(task);
    if !task.has_storage() {
        arrivals::forget(task);
        if task.is_dead() || !is_new {
            losses::count(|lost| &mut lost.untracked_switches);
            row.add_cpu_time(if is_new { task.runtime_ns() } else { elapsed_ns }, elapsed_ns);
        }
    } else if task.is_dead() {
        losses::count(|lost| &mut lost.last_switches);
        row.add_cpu_time(elapsed_ns, elapsed_ns);
    }
}

#[inline(always)]
pub fn stall_of(task: Task) -> Option<&'static mut Stall> {
    Some(&mut TASKS.get(task, None)?.stall)
}

#[inline(always)]
pub fn stall_and_listed_of(task: Task) -> Option<(&'static mut Stall, &'static mut Listed)> {
    TASKS.get(task, None).map(|charged| (&mut charged.stall, &mut charged.listed))
}

/// Whom the running task is to be charged to, when its arrival was not observed.
#[inline(always)]
pub fn charged_owner(task: Task) -> CgroupId {
    let charged = if task.is_idle() { None } else { TASKS.get(task, None) };
    charged.map_or_else(|| task.owner(), |charged| charged.owner)
}

/// If the task has changed cgroup, charges the old one with what was skipped.
#[cold]
#[inline(never)]
pub fn follow_move(task: Task, cpu: u32) {
    let _end = ReturnsNothing;
    if let Some(charged) = TASKS.get(task, None)
        && charged.owner != task.owner()
    {
        charged.charge_skipped(task, cpu);
        charged.owner = task.owner();
    }
}

/// Charges what the short path has skipped of a task, from any CPU. An observed run is left to
/// its own CPU, which knows more of it.
#[inline(always)]
pub fn settle(task: Task) -> Option<()> {
    let charged = TASKS.get(task, None)?;
    // In this order, an observed run that is in the totals is either still going on or charged.
    let totals = charged.finished(task);
    let state = task.queue().and_then(|queue| cpu::state_of(queue.rq().cpu()));
    let is_observed = state.is_some_and(|it| it.task == task.address() && it.is_observed != 0);
    if is_observed || charged.rest_of(totals).is_nil() || (state.is_none() && task.is_runnable()) {
        return None;
    }
    let row = rows::find(charged.owner, 0)?;
    // Afresh, to leave the task's own CPU only a few instructions in which to charge it too.
    let skipped = charged.rest_of(totals);
    charged.by_agent = charged.by_agent.plus(skipped);
    row.add_skipped(&skipped);
    Some(())
}

/// Skips whatever was added to `run_delay`, or is about to be, while the task slept; [`sleepers`]
/// tells how it can. A correct `last_queued` is set by this very wakeup, at the queue's present
/// time.
#[inline(always)]
pub fn wake(task: Task) {
    let Some(queue) = task.queue() else { return };
    let slept_ns = task.queued_for_ns(queue.rq().clock_ns());
    sleepers::note_wakeup(task, slept_ns != 0);
    if slept_ns != 0
        && let Some(charged) = TASKS.get(task, None)
    {
        // First, as the kernel adds the sleep only when the task runs, and it would hide these.
        charged.charge_skipped(task, queue.rq().cpu());
        let run_delay_ns = task.run_delay_ns() + slept_ns;
        let sleep_ns = gap(charged.finished_waits_ns(task), run_delay_ns);
        charged.by_scheduler.run_delay_ns += sleep_ns;
        charged.listed.run_delay_ns += sleep_ns;
        if let Some(last) = arrivals::last_of(task) {
            last.run_delay_ns = run_delay_ns;
        }
    }
}

/// Returns whether there was memory for it.
#[inline(always)]
pub fn track_new_task(task: Task) -> bool {
    TASKS.get(task, Some(&mut Charged::nothing(task))).is_some()
}

/// Gives storage to a task that has none, or reports the wait that it has not been charged for.
/// This writes to no existing storage, so it cannot race with a switch.
#[inline(always)]
pub fn sweep(task: Task) -> Option<OngoingWait> {
    // The agent sleeps briefly just before it sweeps, so its own arrival tells the time by the run
    // queues' clock: a little early, never late.
    let now_rq_ns = Task::current().arrived_rq_ns();
    // Should the task get a CPU meanwhile, this order of loads misses its wait until
    // the next reading. Any other order could see the wait twice.
    let finished_ns = task.run_delay_ns();
    let runnable = task.is_runnable();
    let queued_ns = if runnable { task.queued_for_ns(now_rq_ns) } else { 0 };
    if !runnable && task.queued_rq_ns() != 0 {
        sleepers::note_stamped_sleeper();
    }
    // Most tasks are asleep, and each lookup is a chance to be preempted in one. The storage of a
    // task that no sweep has visited may be another map's.
    if !runnable && task.has_storage() && sweeps::has_visited(task) {
        return None;
    }
    let run_delay_ns = finished_ns + queued_ns;
    let mut baseline = Charged::nothing(task);
    if !sweeps::started_after_agent(task) {
        baseline.by_scheduler = Totals { run_delay_ns, ..Totals::of(task) };
        baseline.listed = Listed { runtime_ns: task.runtime_ns(), run_delay_ns };
        baseline.quota = task.queue().map(quota::ThrottledTime::of).unwrap_or_default();
    }
    let charged = TASKS.get(task, Some(&mut baseline))?;
    let wait_ns = run_delay_ns.saturating_sub(charged.run_delay_ns());
    if !runnable || wait_ns == 0 {
        return None;
    }
    // A task that has just got its CPU is no longer queued, and not yet charged.
    let end_rq_ns = if queued_ns != 0 { now_rq_ns } else { task.arrived_rq_ns() };
    Some(blame::explain_so_far(task, wait_ns, end_rq_ns, &charged.quota))
}
