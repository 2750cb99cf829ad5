//! The full path through a switch, and the flush. Both charge the running task, and end the slice
//! in progress if need be. Counters are read only when the CPU's owner or the weight changes.

use cgmeter_abi::{CgroupId, Run, SHORT_WAIT_NS, Skew, Slice};

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Task, now_mono_ns};
use crate::rows::{self, ChargeTarget, RowRef};
use crate::timeline::{Timeline, tick};
use crate::verifier::ReturnsNothing;
use crate::{arrivals, budget, counters, moves, processes, stalls, sweeps, tasks};

/// If another owner had less than one part in this many of a slice, its counts are still used.
const NEGLIGIBLE_PART: u64 = 64;

/// One moment, by the monotonic clock and by the run queue's.
#[derive(Clone, Copy)]
struct Now {
    mono_ns: u64,
    rq_ns: u64,
}

/// Charges `prev`, and notes the arrival of `next`.
///
/// This function is in the same section as the `#[cold]` ones, because aya tells called functions
/// apart by their offsets alone.
#[inline(never)]
#[unsafe(link_section = ".text.unlikely.")]
pub fn switch(mut cpu: ThisCpu, prev: Task, next: Task) {
    let _end = ReturnsNothing;
    // Zero if this switch is not one of those that are timed.
    let began_mono_ns = if budget::is_timed(&cpu.state.budget) { now_mono_ns() } else { 0 };
    let rq_ns = prev.cfs_rq().map_or_else(now_mono_ns, |cfs_rq| cfs_rq.rq().clock_ns());
    let is_moved = cpu.state.has_move != 0;
    let was_behind = catch_up(&mut cpu, prev, rq_ns);
    // If `prev` has changed cgroup while it ran, what is left to charge is the stored owner's.
    let Some(target) = slice_target(&cpu) else { return };
    charge_run(&mut cpu, prev, prev.runtime_ns(), target, rq_ns);
    if prev.is_dead() {
        arrivals::forget(prev);
        processes::note_exit(prev);
    } else if is_moved && !prev.is_idle() {
        // Its next arrival would do this too, unless the kernel skips that switch.
        moves::follow(prev, cpu.number);
    }

    let weight = budget::next_weight(&mut cpu.state.budget, rq_ns);
    let (owner, needs_full_path) = switch_in(&mut cpu, prev, next, rq_ns);
    let is_observed = weight != 0 || needs_full_path;
    // The slice goes on only while one owner is observed without a break, at one weight.
    if owner != target.cgroup || weight != cpu.state.slice.weight || was_behind || !is_observed {
        let mono_ns = if began_mono_ns != 0 { began_mono_ns } else { now_mono_ns() };
        cpu.state.skew = Skew::between(mono_ns, rq_ns);
        end_slice(&mut cpu, target.row, Now { mono_ns, rq_ns }, owner, weight);
    }
    cpu.state.is_observed = is_observed.into();
    let timed_ns =
        if began_mono_ns != 0 { Some(now_mono_ns().wrapping_sub(began_mono_ns)) } else { None };
    cpu.state.slice.overhead_ns += budget::spend_switch(&mut cpu.state.budget, timed_ns);
}

/// Charges all that has happened up to now. `current` may have changed cgroup as it ran.
#[inline(always)]
pub fn flush(cpu: &mut ThisCpu, current: Task) {
    let mono_ns = now_mono_ns();
    let mut now = Now { mono_ns, rq_ns: mono_ns };
    if let Some(cfs_rq) = current.cfs_rq() {
        // The run queue's clock stands still between the scheduler's updates, so its present value
        // is worked out from the monotonic clock.
        let known = if cpu.state.skew.is_set() { cpu.state.skew } else { sweeps::skew() };
        cpu.state.skew = known.or_fresher(Skew::between(mono_ns, cfs_rq.rq().clock_ns()));
        now.rq_ns = cpu.state.skew.rq_ns(mono_ns);
        cpu.state.rq = cfs_rq.rq().address();
    }
    // The time that the kernel has yet to add to a moved task is not its former cgroup's.
    let is_moved = cpu.state.has_move != 0;
    let runtime_ns =
        if is_moved { current.runtime_ns() } else { current.running_time_ns(now.rq_ns) };
    catch_up(cpu, current, now.rq_ns);
    let Some(target) = slice_target(cpu) else { return };
    charge_run(cpu, current, runtime_ns, target, now.rq_ns);
    if !current.is_idle() {
        moves::follow(current, cpu.number);
        arrivals::record(current, current.run_delay_ns(), cpu.number);
    }
    cpu.state.run.css_set = 0;
    cpu.state.run.runtime_ns = runtime_ns;
    let weight = budget::next_weight(&mut cpu.state.budget, now.rq_ns);
    end_slice(cpu, target.row, now, current.owner(), weight);
    cpu.state.is_observed = 1;
}

/// The owner of the slice in progress, and its row.
#[inline(always)]
fn slice_target(cpu: &ThisCpu) -> Option<ChargeTarget> {
    let cgroup = cpu.state.slice.owner;
    Some(ChargeTarget { cgroup, row: rows::find(cgroup, cpu.number)? })
}

/// Makes sure that the CPU's state describes `task`, the one running. If it did not, this returns
/// true, and the caller must end the slice so that counting starts afresh.
#[inline(always)]
fn catch_up(cpu: &mut ThisCpu, task: Task, now_rq_ns: u64) -> bool {
    let is_behind = !cpu.is_unmoved_and(true) || task.address() != cpu.state.task;
    if is_behind {
        resume(cpu.reborrow(), task, now_rq_ns);
    }
    is_behind
}

/// Restores the CPU's state after switches that took the short path or were missed, and after a
/// move of its task.
#[cold]
#[inline(never)]
fn resume(mut cpu: ThisCpu, task: Task, rq_ns: u64) {
    let _end = ReturnsNothing;
    let owner = tasks::charged_owner(task);
    if cpu.state.is_observed == 0 {
        cpu.state.slice.since_mono_ns = 0;
        cpu.state.slice.weight = 0;
    }
    if task.address() != cpu.state.task {
        recover_missed_switch(&mut cpu, task, owner, Now { mono_ns: now_mono_ns(), rq_ns });
    }
    cpu.state.slice.owner = owner;
    cpu.state.run.css_set = 0;
    if cpu.state.has_move != 0 {
        moves::divide_run(cpu.reborrow(), task);
    }
    if cpu.state.skipped_idle_ns != 0
        && let Some(idle) = rows::find(CgroupId::IDLE, cpu.number)
    {
        idle.add_cpu_time(core::mem::take(&mut cpu.state.skipped_idle_ns), 0);
    }
}

/// Some kernels skip the tracepoint now and then. The slice is cut where the missed task
/// arrived. The task before it is charged as if it had left by the short path.
#[inline(always)]
fn recover_missed_switch(cpu: &mut ThisCpu, task: Task, owner: CgroupId, now: Now) {
    let state = &mut *cpu.state;
    let since_rq_ns = if state.task == 0 { now.rq_ns } else { state.switched_rq_ns };
    // The time is clamped because the idle task keeps no record of its arrival.
    let arrived_rq_ns = task.arrived_rq_ns().max(since_rq_ns).min(now.rq_ns);
    let former_ran_ns = gap(since_rq_ns, arrived_rq_ns);
    let ran_ns = gap(arrived_rq_ns, now.rq_ns);
    let was_idle = state.tgid == 0;
    if was_idle {
        state.skipped_idle_ns += former_ran_ns;
    }
    let former_owner = if was_idle { CgroupId::IDLE } else { state.slice.owner };
    let tgid = task.tgid();
    state.task = task.address();
    state.tgid = tgid.into();
    state.switched_rq_ns = arrived_rq_ns;
    // The task's `last_queued` is gone, so all of its wait is taken to have been on this CPU.
    state.run = Run {
        css_set: 0,
        runtime_ns: 0,
        wait_ns: Run::UNKNOWN_WAIT,
        queued_rq_ns: 0,
        former_cpu: Run::UNKNOWN_CPU,
    };
    state.missed_switches += 1;
    arrivals::forget(task);
    stalls::end_at_missed_arrival(task);
    if state.slice.since_mono_ns != 0 && owner != former_owner {
        state.slice.since_mono_ns = now.mono_ns - ran_ns;
        // Nothing says how the counts divide between the two owners. Unless the former's part is
        // negligible, they are dropped.
        if former_ran_ns > ran_ns / NEGLIGIBLE_PART {
            counters::forget(state);
        }
        add_to_timeline(cpu, former_owner, tick(arrived_rq_ns));
    }
}

/// Charges the running task, whose `sum_exec_runtime` is or will be `runtime_ns`.
#[inline(always)]
fn charge_run(
    cpu: &mut ThisCpu,
    task: Task,
    runtime_ns: u64,
    target: ChargeTarget,
    now_rq_ns: u64,
) {
    let since_rq_ns = core::mem::replace(&mut cpu.state.switched_rq_ns, now_rq_ns);
    let elapsed_ns = gap(since_rq_ns, now_rq_ns);
    if target.cgroup == CgroupId::IDLE {
        let observed_ns = if cpu.state.is_observed != 0 { elapsed_ns } else { 0 };
        target.row.add_cpu_time(elapsed_ns, observed_ns);
        cpu.state.slice.cpu_ns += observed_ns;
    } else if tasks::charge_running(cpu, task, runtime_ns, target).is_none() {
        cpu.state.missed_switches += 1;
        tasks::charge_without_storage(task, target.row, elapsed_ns, &mut cpu.state.run);
    }
}

/// Notes that `next` is about to run. Returns its owner, and whether the switch at which it leaves
/// must take the full path whatever the budget says.
#[inline(always)]
fn switch_in(cpu: &mut ThisCpu, prev: Task, next: Task, now_rq_ns: u64) -> (CgroupId, bool) {
    let tgid = next.tgid();
    cpu.state.task = next.address();
    cpu.state.tgid = tgid.into();
    let has_no_short_path = next.cfs_rq().is_none();
    if next.is_idle() {
        cpu.state.run.css_set = 0;
        return (CgroupId::IDLE, has_no_short_path);
    }
    let css_set = next.css_set();
    let run_delay_ns = next.run_delay_on_arrival_ns(now_rq_ns);
    let last = arrivals::last_of(next).filter(|last| last.is_current(css_set));
    let is_new_or_moved = last.is_none();
    let (former_run_delay_ns, former_cpu) = match last {
        Some(last) => (
            core::mem::replace(&mut last.run_delay_ns, run_delay_ns),
            core::mem::replace(&mut last.cpu, cpu.number).into(),
        ),
        None => {
            moves::follow(next, cpu.number);
            arrivals::record(next, run_delay_ns, cpu.number);
            (next.run_delay_ns(), Run::UNKNOWN_CPU)
        }
    };
    // Finding the owner takes three loads. They are saved if `next` has the `css_set` that `prev`
    // has had throughout its run.
    let has_same_owner =
        cpu.state.run.css_set == css_set.address() && prev.css_set().address() == css_set.address();
    let wait_ns = gap(former_run_delay_ns, run_delay_ns);
    cpu.state.run = Run {
        css_set: css_set.address(),
        runtime_ns: next.runtime_ns(),
        wait_ns,
        // The kernel clears this just after the tracepoint.
        queued_rq_ns: next.queued_rq_ns(),
        former_cpu,
    };
    let owner = if has_same_owner { cpu.state.slice.owner } else { css_set.owner() };
    (owner, is_new_or_moved || wait_ns > SHORT_WAIT_NS || has_no_short_path)
}

/// Charges the slice that ends now to `row`, and starts a slice of `owner` with this weight.
#[inline(always)]
fn end_slice(cpu: &mut ThisCpu, row: RowRef, now: Now, owner: CgroupId, weight: u64) {
    let next = Slice { owner, since_mono_ns: now.mono_ns, weight, cpu_ns: 0, overhead_ns: 0 };
    let ended = core::mem::replace(&mut cpu.state.slice, next);
    add_to_timeline(cpu, ended.owner, tick(now.rq_ns));
    let held_ns = if ended.since_mono_ns == 0 { 0 } else { gap(ended.since_mono_ns, now.mono_ns) };
    row.add_slice(&ended, held_ns);
    // The counters are read at both ends of a sampled slice.
    if cpu.state.group.len != 0 && (ended.weight | weight) != 0 {
        counters::charge(cpu.state, row, &ended, held_ns);
    }
}

/// Records that `holder` had the CPU up to `tick`. A slice in which no tick falls is left out.
#[inline(always)]
fn add_to_timeline(cpu: &mut ThisCpu, holder: CgroupId, tick: u64) {
    if tick > cpu.state.sampler.recorded_tick
        && let Some(timeline) = Timeline::of(cpu.number)
    {
        cpu.state.sampler.recorded_tick = tick;
        timeline.push(holder, tick);
    }
}
