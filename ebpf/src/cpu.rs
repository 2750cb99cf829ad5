//! The full path through a switch, and the flush. Counters are read only when the CPU's owner or
//! the weight changes.

use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::{CgroupId, CpuState, InstalledGroup, Run, SHORT_WAIT_NS, Skew, Slice};

use crate::arithmetic::gap;
use crate::kernel::{Task, now_ns};
use crate::rows::{self, RowRef};
use crate::tasks::{self, ChargeTarget};
use crate::timeline::{Timeline, tick};
use crate::verifier::ReturnsNothing;
use crate::{arrivals, budget, counters, processes, stalls, sweeps};

const CALIBRATION_PERIOD_NS: u64 = 200_000_000;

/// If another owner had less than one part in this many of a slice, its counts are still used.
const NEGLIGIBLE_PART: u64 = 64;

/// Indexed by CPU. It is not a per-CPU map, so that the agent can clear the entry
/// of one offline CPU without touching the others.
#[map]
static CPUS: Array<CpuState> = Array::with_max_entries(1, 0);

/// Who holds a CPU. For another one it may be out of date at once.
#[inline(always)]
pub fn holder_of(number: u32) -> CgroupId {
    match state_of(number) {
        Some(state) if state.is_observed != 0 => state.slice.owner,
        Some(state) if state.task != 0 && state.tgid == 0 => CgroupId::IDLE,
        Some(state) if state.task != 0 => Task::owner_at(state.task),
        _ => CgroupId::UNATTRIBUTED,
    }
}

/// The state of some other CPU. It may be out of date at once.
#[inline(always)]
pub fn state_of(number: u32) -> Option<&'static CpuState> {
    CPUS.get(number)
}

pub struct ThisCpu<'a> {
    pub state: &'a mut CpuState,
    pub number: u32,
}

/// One moment, by both clocks.
#[derive(Clone, Copy)]
struct Now {
    mono_ns: u64,
    rq_ns: u64,
}

impl ThisCpu<'_> {
    /// The CPU that is running `task`.
    #[inline(always)]
    pub fn running(task: Task) -> Option<Self> {
        Self::numbered(match task.queue() {
            Some(queue) => queue.rq().cpu(),
            // SAFETY: the helper has no preconditions.
            None => unsafe { bpf_get_smp_processor_id() },
        })
    }

    /// `number` must be this CPU's.
    #[inline(always)]
    pub fn numbered(number: u32) -> Option<Self> {
        // SAFETY: only this CPU writes the entry, and its callers cannot interleave.
        let state = unsafe { &mut *CPUS.get_ptr_mut(number)? };
        Some(Self { state, number })
    }

    /// A copy for a function that is not inlined, so that the original can stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> ThisCpu<'_> {
        ThisCpu { state: self.state, number: self.number }
    }

    /// It is in the section of the `#[cold]` functions, because aya tells called functions apart by
    /// their offsets alone.
    #[inline(never)]
    #[unsafe(link_section = ".text.unlikely.")]
    pub fn switch(mut self, prev: Task, next: Task) {
        let _end = ReturnsNothing;
        let began_ns = if budget::is_timed(&self.state.budget) { now_ns() } else { 0 };
        let rq_ns = prev.queue().map_or_else(now_ns, |queue| queue.rq().clock_ns());
        let is_interrupted = self.catch_up(prev, rq_ns);
        // The stored owner is charged, even if `prev` has changed cgroup while it ran.
        let Some(target) = self.target() else { return };
        self.charge_run(prev, prev.runtime_ns(), target, rq_ns);
        if prev.is_dead() {
            arrivals::forget(prev);
            processes::note_exit(prev);
        }

        let weight = budget::next_weight(&mut self.state.budget, rq_ns);
        let (owner, is_notable) = self.switch_in(prev, next, rq_ns);
        let is_observed = weight != 0 || is_notable;
        if owner != target.cgroup
            || weight != self.state.slice.weight
            || is_interrupted
            || !is_observed
        {
            let mono_ns = if began_ns != 0 { began_ns } else { now_ns() };
            self.state.skew = Skew::between(mono_ns, rq_ns);
            self.end_slice(target.row, Now { mono_ns, rq_ns }, owner, weight);
        }
        self.state.is_observed = is_observed.into();
        let timed_ns = (began_ns != 0).then(|| now_ns().wrapping_sub(began_ns));
        self.state.slice.overhead_ns += budget::spend_switch(&mut self.state.budget, timed_ns);
    }

    /// Charges all that has happened up to now. `current` may have changed cgroup as it ran.
    #[inline(always)]
    pub fn flush(&mut self, current: Task) {
        let mono_ns = now_ns();
        let mut now = Now { mono_ns, rq_ns: mono_ns };
        if let Some(queue) = current.queue() {
            // The queue's clock stands still between the scheduler's updates.
            let known = if self.state.skew.is_set() { self.state.skew } else { sweeps::skew() };
            self.state.skew = known.or_fresher(Skew::between(mono_ns, queue.rq().clock_ns()));
            now.rq_ns = self.state.skew.rq_ns(mono_ns);
        }
        self.catch_up(current, now.rq_ns);
        let Some(target) = self.target() else { return };
        let runtime_ns = current.running_time_ns(now.rq_ns);
        self.charge_run(current, runtime_ns, target, now.rq_ns);
        if !current.is_idle() {
            tasks::follow_move(current, self.number);
            arrivals::record(current, current.run_delay_ns(), self.number);
        }
        (self.state.run.css_set, self.state.run.runtime_ns) = (0, runtime_ns);
        let weight = budget::next_weight(&mut self.state.budget, now.rq_ns);
        self.end_slice(target.row, now, current.owner(), weight);
        self.state.is_observed = 1;
    }

    /// Changes the counter group, just after a [`flush`](Self::flush).
    #[inline(always)]
    pub fn install(&mut self, group: InstalledGroup) {
        self.state.group = group;
        self.state.calibrated_ns = 0;
        counters::restart(self.state);
    }

    /// Flushes can come hundreds of times a second, and this need not.
    #[inline(always)]
    pub fn calibrate_if_due(&mut self) {
        let now_ns = self.state.slice.since_mono_ns;
        if now_ns.wrapping_sub(self.state.calibrated_ns) >= CALIBRATION_PERIOD_NS {
            self.state.calibrated_ns = now_ns;
            counters::calibrate(self.state);
        }
    }

    #[inline(always)]
    fn target(&self) -> Option<ChargeTarget> {
        let cgroup = self.state.slice.owner;
        Some(ChargeTarget { cgroup, row: rows::find(cgroup, self.number)? })
    }

    /// Makes sure that the state is that of `task`, the one running. If it was not, this returns
    /// true, and the caller must end the slice so that counting starts afresh.
    #[inline(always)]
    fn catch_up(&mut self, task: Task, now_rq_ns: u64) -> bool {
        let is_behind = self.state.is_observed == 0 || task.address() != self.state.task;
        if is_behind {
            self.reborrow().resume(task, now_rq_ns);
        }
        is_behind
    }

    #[cold]
    #[inline(never)]
    fn resume(mut self, task: Task, rq_ns: u64) {
        let _end = ReturnsNothing;
        let owner = tasks::charged_owner(task);
        if self.state.is_observed == 0 {
            (self.state.slice.since_mono_ns, self.state.slice.weight) = (0, 0);
        }
        if task.address() != self.state.task {
            self.recover_missed_switch(task, owner, Now { mono_ns: now_ns(), rq_ns });
        }
        (self.state.slice.owner, self.state.run.css_set) = (owner, 0);
        if self.state.skipped_idle_ns != 0
            && let Some(idle) = rows::find(CgroupId::IDLE, self.number)
        {
            idle.add_cpu_time(core::mem::take(&mut self.state.skipped_idle_ns), 0);
        }
    }

    /// Some kernels skip the tracepoint now and then. The slice is cut where the missed task
    /// arrived. The task before it is charged as if it had left by the short path.
    #[inline(always)]
    fn recover_missed_switch(&mut self, task: Task, owner: CgroupId, now: Now) {
        let state = &mut *self.state;
        let since_rq_ns = if state.task == 0 { now.rq_ns } else { state.switched_rq_ns };
        // The idle task keeps no record of its arrival.
        let arrived_rq_ns = task.arrived_rq_ns().max(since_rq_ns).min(now.rq_ns);
        let (former_ns, ran_ns) = (gap(since_rq_ns, arrived_rq_ns), gap(arrived_rq_ns, now.rq_ns));
        if state.tgid == 0 {
            state.skipped_idle_ns += former_ns;
        }
        let former = if state.tgid == 0 { CgroupId::IDLE } else { state.slice.owner };
        (state.task, state.tgid, state.switched_rq_ns) =
            (task.address(), task.tgid().into(), arrived_rq_ns);
        // Its `last_queued` is gone, so all of its wait is taken to have been on this CPU.
        let (wait_ns, former_cpu) = (Run::UNKNOWN_WAIT, Run::UNKNOWN_CPU);
        state.run = Run { css_set: 0, runtime_ns: 0, wait_ns, queued_rq_ns: 0, former_cpu };
        state.missed_switches += 1;
        arrivals::forget(task);
        stalls::end_at_missed_arrival(task);
        if state.slice.since_mono_ns != 0 && owner != former {
            state.slice.since_mono_ns = now.mono_ns - ran_ns;
            // Nothing says how the counts divide, so a slice that is really shared has none.
            if former_ns > ran_ns / NEGLIGIBLE_PART {
                counters::forget(state);
            }
            self.record(former, tick(arrived_rq_ns));
        }
    }

    /// Charges the running task, whose `sum_exec_runtime` is or will be `runtime_ns`.
    #[inline(always)]
    fn charge_run(&mut self, task: Task, runtime_ns: u64, target: ChargeTarget, now_rq_ns: u64) {
        let since_rq_ns = core::mem::replace(&mut self.state.switched_rq_ns, now_rq_ns);
        let elapsed_ns = gap(since_rq_ns, now_rq_ns);
        if target.cgroup == CgroupId::IDLE {
            let observed_ns = if self.state.is_observed != 0 { elapsed_ns } else { 0 };
            target.row.add_cpu_time(elapsed_ns, observed_ns);
            self.state.slice.cpu_ns += observed_ns;
        } else if tasks::charge_running(self, task, runtime_ns, target).is_none() {
            self.state.missed_switches += 1;
            tasks::charge_without_storage(task, target.row, elapsed_ns);
        }
    }

    /// Notes that `next` is about to run. Returns its owner, and whether its leaving must take the
    /// full path whatever the budget says.
    #[inline(always)]
    fn switch_in(&mut self, prev: Task, next: Task, now_rq_ns: u64) -> (CgroupId, bool) {
        (self.state.task, self.state.tgid) = (next.address(), next.tgid().into());
        let has_no_short_path = next.queue().is_none();
        if next.is_idle() {
            self.state.run.css_set = 0;
            return (CgroupId::IDLE, has_no_short_path);
        }
        let (set, run_delay_ns) = (next.css_set(), next.run_delay_on_arrival_ns(now_rq_ns));
        let last = arrivals::last_of(next).filter(|last| last.css_set == set.address());
        let is_new = last.is_none();
        let (before_ns, former_cpu) = match last {
            Some(last) => (
                core::mem::replace(&mut last.run_delay_ns, run_delay_ns),
                core::mem::replace(&mut last.cpu, self.number.into()),
            ),
            None => {
                tasks::follow_move(next, self.number);
                arrivals::record(next, run_delay_ns, self.number);
                (next.run_delay_ns(), Run::UNKNOWN_CPU)
            }
        };
        // The owner is three loads away, unless `next` has the set that `prev` has had all along.
        let is_known =
            self.state.run.css_set == set.address() && prev.css_set().address() == set.address();
        let wait_ns = gap(before_ns, run_delay_ns);
        self.state.run = Run {
            css_set: set.address(),
            runtime_ns: next.runtime_ns(),
            wait_ns,
            // The kernel clears this just after the tracepoint.
            queued_rq_ns: next.queued_rq_ns(),
            former_cpu,
        };
        let owner = if is_known { self.state.slice.owner } else { set.owner() };
        (owner, is_new || wait_ns > SHORT_WAIT_NS || has_no_short_path)
    }

    /// Charges the slice that ends now to `row`, and starts one of `owner`.
    #[inline(always)]
    fn end_slice(&mut self, row: RowRef, now: Now, owner: CgroupId, weight: u64) {
        let next = Slice { owner, since_mono_ns: now.mono_ns, weight, cpu_ns: 0, overhead_ns: 0 };
        let slice = core::mem::replace(&mut self.state.slice, next);
        self.record(slice.owner, tick(now.rq_ns));
        let held_ns =
            if slice.since_mono_ns == 0 { 0 } else { gap(slice.since_mono_ns, now.mono_ns) };
        row.add_slice(&slice, held_ns);
        if self.state.group.len != 0 && slice.weight | weight != 0 {
            counters::charge(self.state, row, &slice, held_ns);
        }
    }

    /// A slice too short to hold a tick is left out of the timeline.
    #[inline(always)]
    fn record(&mut self, holder: CgroupId, tick: u64) {
        if tick > self.state.sampler.recorded_tick
            && let Some(timeline) = Timeline::of(self.number)
        {
            self.state.sampler.recorded_tick = tick;
            timeline.push(holder, tick);
        }
    }
}
