//! Turns the totals that the kernel keeps per task into charges.
//!
//! The scheduler already sums each task's run time, waits and switches. We remember how much of
//! each has been charged, and charge the rest when the task leaves its CPU by the full path, or
//! else when the agent settles.

use cgmeter_abi::stalls::NOTABLE_WAIT_NS;
use cgmeter_abi::{CgroupId, Run};

use crate::arithmetic::gap;
use crate::cpu::{self, ThisCpu};
use crate::kernel::{Task, TaskIter};
use crate::quota::ThrottledTime;
use crate::rows::{self, ChargeTarget, RowRef};
use crate::task_state::{Reported, TaskState};
use crate::totals::Totals;
use crate::verifier::ReturnsNothing;
use crate::wait::Wait;
use crate::{arrivals, blame, losses, sleepers, sums, sweeps};

/// Charges the task that has the CPU with its run, the wait before that, and all that the short
/// path has skipped. Returns `None` if its storage is missing or busy.
#[inline(always)]
pub fn charge_running(
    cpu: &mut ThisCpu,
    task: Task,
    runtime_ns: u64,
    target: ChargeTarget,
) -> Option<()> {
    let state = TaskState::of(task)?;
    let uncharged = state.uncharged(Totals { runtime_ns, ..Totals::of(task) });
    note_early_wait(state, &uncharged, target.row);
    state.by_scheduler = state.by_scheduler.plus(uncharged);
    state.owner = target.cgroup;
    if cpu.state.is_observed == 0 {
        target.row.add_skipped(&uncharged);
        return Some(());
    }
    let run_ns = gap(cpu.state.run.runtime_ns, runtime_ns).min(uncharged.runtime_ns);
    cpu.state.slice.cpu_ns += run_ns;
    target.row.add_cpu_time(uncharged.runtime_ns, run_ns);
    target.row.add_switches(&uncharged);

    // The wait just before this run. Any others ended on the short path.
    let wait_ns = match uncharged.waits {
        0 => 0,
        1 => uncharged.run_delay_ns,
        waits if cpu.state.run.wait_ns == Run::UNKNOWN_WAIT => uncharged.run_delay_ns / waits,
        _ => cpu.state.run.wait_ns.min(uncharged.run_delay_ns),
    };
    if uncharged.waits != 1 {
        let earlier_waits = gap(1, uncharged.waits);
        target.row.add_skipped_waits(earlier_waits, uncharged.run_delay_ns - wait_ns);
    }
    if uncharged.waits != 0 {
        let weight = target.row.add_wait(wait_ns, cpu.state.slice.weight);
        if wait_ns >= NOTABLE_WAIT_NS {
            sums::keep_longest_wait(target.cgroup, wait_ns);
        }
        if let Some(cfs_rq) = task.cfs_rq()
            && weight != 0
        {
            let end_rq_ns = task.arrived_rq_ns();
            let wait = Wait { task, target, cfs_rq, ns: wait_ns, end_rq_ns, weight };
            blame::explain(cpu, &wait, &mut state.quota);
        }
    }
    Some(())
}

/// Tells `row` how much of the waits that it is about to be charged sweeps have reported. It must
/// come before they are marked as charged.
#[inline(always)]
fn note_early_wait(state: &TaskState, uncharged: &Totals, row: RowRef) {
    let charged_ns = state.charged_run_delay_ns();
    if state.swept_run_delay_ns > charged_ns {
        row.add_early_wait((state.swept_run_delay_ns - charged_ns).min(uncharged.run_delay_ns));
    }
}

/// Handles a switch at which the task's storage could not be found. Usually nothing is lost.
///
/// Before Linux 6.2 a lookup fails while a task that was preempted on this CPU is in the middle of
/// another lookup. The task is then charged at a later switch. A task that started after the agent
/// and has no storage is also charged later, once a sweep has found it or it has died.
#[cold]
#[inline(never)]
pub fn charge_without_storage(task: Task, row: RowRef, elapsed_ns: u64, run: &mut Run) {
    let _end = ReturnsNothing;
    if !sweeps::has_begun() {
        return;
    }
    if task.has_storage() {
        if task.is_dead() {
            losses::count(|lost| &mut lost.last_switches);
            row.add_cpu_time(elapsed_ns, elapsed_ns);
        }
        return;
    }
    if sweeps::started_after_agent(task) {
        if task.is_dead() {
            let totals = Totals::of(task);
            row.add_cpu_time(totals.runtime_ns, elapsed_ns);
            row.add_switches(&totals);
            row.add_skipped_waits(totals.waits, totals.run_delay_ns);
        }
        return;
    }
    row.add_cpu_time(elapsed_ns, elapsed_ns);
    if !task.is_exiting() {
        losses::count(|lost| &mut lost.untracked_switches);
    } else if run.wait_ns != Run::UNKNOWN_WAIT {
        // No iterator finds a task that has been reaped. Its parent may have preempted it to do
        // so, and on a busy CPU it then waits long for its last few microseconds.
        let wait_ns = core::mem::replace(&mut run.wait_ns, Run::UNKNOWN_WAIT);
        row.add_skipped_waits(1, wait_ns.min(sweeps::age_of_first_ns()));
    }
}

/// The cgroup to charge for the running task, when its arrival was not observed.
#[inline(always)]
pub fn charged_owner(task: Task) -> CgroupId {
    let state = if task.is_idle() { None } else { TaskState::of(task) };
    match state {
        Some(state) => state.owner,
        None => task.owner(),
    }
}

/// Charges what the short path has skipped of a task. The caller must hold the task's run-queue
/// lock, or be on its CPU.
#[inline(always)]
pub fn charge_skipped(state: &mut TaskState, task: Task, cpu: u32) {
    let skipped = state.uncharged(arrivals::finished_totals(state, task));
    if !skipped.is_zero()
        && let Some(row) = rows::find(state.owner, cpu)
    {
        note_early_wait(state, &skipped, row);
        state.by_scheduler = state.by_scheduler.plus(skipped);
        row.add_skipped(&skipped);
    }
}

/// Charges what the short path has skipped of a task, from any CPU. If the full path saw the task
/// arrive and it is still running, it is left to its own CPU, which knows more about the run.
#[inline(always)]
pub fn settle(task: Task) -> Option<()> {
    let state = TaskState::of(task)?;
    // The totals are read before the CPU's state. Thus an observed run that is in the totals is
    // either still going on, or has been charged.
    let mut totals = arrivals::finished_totals(state, task);
    let its_cpu = task.cfs_rq().and_then(|cfs_rq| cpu::state_of(cfs_rq.rq().cpu()));
    if let Some(moved) = cpu::pending_move_of(task) {
        totals.runtime_ns = moved.first_runtime_ns;
    }
    let is_observed = its_cpu.is_some_and(|cpu| cpu.task == task.address() && cpu.is_observed != 0);
    // If the task's CPU is not known, any runnable task may be in an observed run.
    if is_observed || state.uncharged(totals).is_zero() || (its_cpu.is_none() && task.is_runnable())
    {
        return None;
    }
    let row = rows::find(state.owner, 0)?;
    // This is worked out again after the lookup, so that the task's own CPU has only a few
    // instructions in which it could charge the same amounts.
    let skipped = state.uncharged(totals);
    note_early_wait(state, &skipped, row);
    state.by_agent = state.by_agent.plus(skipped);
    row.add_skipped(&skipped);
    Some(())
}

/// At a wakeup, marks as charged whatever sleep the kernel has added to `run_delay`, or is about to
/// add. [`sleepers`] explains how that happens. A correct `last_queued` is set by this very wakeup,
/// so it equals the run queue's clock, and an earlier one means that sleep is being counted.
#[inline(always)]
pub fn wake(task: Task) {
    let Some(cfs_rq) = task.cfs_rq() else { return };
    let slept_ns = task.queued_for_ns(cfs_rq.rq().clock_ns());
    sleepers::note_wakeup(task, slept_ns != 0);
    if slept_ns != 0
        && let Some(state) = TaskState::of(task)
    {
        // The skipped waits are charged first. The kernel adds the sleep only when the task runs,
        // so marking the sleep as charged would hide them.
        charge_skipped(state, task, cfs_rq.rq().cpu());
        let run_delay_ns = task.run_delay_ns() + slept_ns;
        let sleep_ns = gap(arrivals::finished_waits_ns(state, task), run_delay_ns);
        state.by_scheduler.run_delay_ns += sleep_ns;
        state.reported.run_delay_ns += sleep_ns;
        if let Some(last) = arrivals::last_of(task) {
            last.run_delay_ns = run_delay_ns;
        }
    }
}

/// Gives a new task its storage, and returns whether there was memory for that.
#[inline(always)]
pub fn track_new_task(task: Task) -> bool {
    TaskState::get_or_create(task, &mut TaskState::new(task)).is_some()
}

/// Gives storage to a task that has none, or reports the part of a wait in progress that is new.
///
/// The task's storage keeps how much has been reported, so that follows the task to any cgroup.
/// Should the task be charged within the few instructions before that is written, the new part is
/// counted twice.
#[inline(always)]
pub fn sweep(iter: &TaskIter, task: Task) -> Option<()> {
    // The agent sleeps briefly just before it sweeps, so its own arrival tells the time by the run
    // queues' clock. That time can be a little early, but never late.
    let now_rq_ns = Task::current().arrived_rq_ns();
    // Should the task get a CPU meanwhile, this order of loads misses its wait until
    // the next reading. Any other order could see the wait twice.
    let finished_ns = task.run_delay_ns();
    let is_runnable = task.is_runnable();
    let queued_ns = if is_runnable { task.queued_for_ns(now_rq_ns) } else { 0 };
    if !is_runnable && task.queued_rq_ns() != 0 {
        sleepers::note_stamped_sleeper();
    }
    // Most tasks are asleep. They are skipped, since being preempted during a lookup can make a
    // switch's lookup fail. A task that no sweep has visited is not skipped, as its storage may be
    // another map's.
    if !is_runnable && task.has_storage() && sweeps::has_visited(task) {
        return None;
    }
    let run_delay_ns = finished_ns + queued_ns;
    let mut baseline = TaskState::new(task);
    if !sweeps::started_after_agent(task) {
        baseline.by_scheduler = Totals { run_delay_ns, ..Totals::of(task) };
        baseline.reported = Reported { runtime_ns: task.runtime_ns(), run_delay_ns };
        baseline.quota = task.cfs_rq().map(ThrottledTime::of).unwrap_or_default();
    }
    let state = TaskState::get_or_create(task, &mut baseline)?;
    let charged_ns = state.charged_run_delay_ns();
    let swept_ns = state.swept_run_delay_ns;
    let new_ns = gap(charged_ns.max(swept_ns), run_delay_ns);
    if !is_runnable || new_ns == 0 {
        return None;
    }
    state.swept_run_delay_ns = run_delay_ns;
    // A task that has just got its CPU is no longer queued, and not yet charged.
    let end_rq_ns = if queued_ns != 0 { now_rq_ns } else { task.arrived_rq_ns() };
    let wait_ns = run_delay_ns - charged_ns;
    // The kernel calls the program again for a record that did not fit.
    if !iter.write(&blame::explain_so_far(task, wait_ns, new_ns, end_rq_ns, &state.quota)) {
        state.swept_run_delay_ns = swept_ns;
    }
    Some(())
}
