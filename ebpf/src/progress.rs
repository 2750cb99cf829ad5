//! Samples each task's progress, at every switch and every tick of a timer. The agent attaches
//! these programs only for a turn, and they read the counters that are installed anyway.
//!
//! Both run with interrupts off, so they cannot interleave. Each CPU has a ring of its own: a
//! `BPF_MAP_TYPE_RINGBUF` has one lock for all, which on older real-time kernels can sleep.

use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::{btf_tracepoint, map, perf_event};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::{BtfTracePointContext, PerfEventContext};
use cgmeter_abi::progress::{ProgressControl, ProgressRing, ProgressSample, RING_SAMPLES};

use crate::arithmetic::gap;
use crate::kernel::{Task, now_mono_ns};
use crate::{counters, cpu};

/// What the agent asks of each CPU, indexed by CPU.
#[map]
static SAMPLING: Array<ProgressControl> = Array::with_max_entries(1, 0);

/// The rings of samples, indexed by CPU.
#[map]
static PROGRESS: Array<ProgressRing> = Array::with_max_entries(1, 0);

#[btf_tracepoint(function = "sched_switch")]
pub fn progress_at_switch(ctx: BtfTracePointContext) {
    sample(Task::arg(&ctx, 1), Some(Task::arg(&ctx, 2)));
}

/// Returning zero tells perf to record nothing.
#[perf_event]
pub fn progress_at_tick(_: PerfEventContext) -> u32 {
    sample(Task::current(), None);
    0
}

/// Ends `task`'s sample, and starts the next one. That is of `next` at a switch, and of `task`
/// again at a tick.
#[inline(always)]
fn sample(task: Task, next: Option<Task>) -> Option<()> {
    // SAFETY: the helper has no preconditions.
    let number = unsafe { bpf_get_smp_processor_id() };
    let control = SAMPLING.get(number).filter(|control| control.turn != 0)?;
    // SAFETY: only this CPU writes the entry, and its callers cannot interleave.
    let ProgressRing { written, state, samples } = unsafe { &mut *PROGRESS.get_ptr_mut(number)? };
    let mono_ns = now_mono_ns();
    if mono_ns >= state.period_end_mono_ns {
        let ProgressControl { period_ns, switches, .. } = *control;
        state.period_end_mono_ns = mono_ns + period_ns;
        state.switches_left = switches;
    }
    if next.is_some() {
        if state.switches_left == 0 {
            state.task = 0;
            return None;
        }
        state.switches_left -= 1;
    }

    let group = &cpu::state_of(number)?.group;
    let events = u64::from_ne_bytes(group.events);
    let off_pmu_ns = counters::off_pmu_ns(group);
    let [before, after] = &mut state.readings;
    counters::read_columns(group, &control.columns, after);
    if state.turn == control.turn && !task.is_idle() {
        // The counts are good only if one task ran throughout, and the same group stayed on the
        // PMU.
        let is_counted =
            state.task == task.address() && state.group == events && state.off_pmu_ns == off_pmu_ns;
        let count = |event: usize| {
            let is_read = is_counted && !counters::is_missing(before[event] | after[event]);
            let count = if is_read { after[event].wrapping_sub(before[event]) } else { u64::MAX };
            count.min(ProgressSample::UNCOUNTED.into()) as u32
        };
        // If several tasks ran, the one that runs now stands for them.
        samples[*written as usize % RING_SAMPLES] = ProgressSample {
            cgroup: task.owner(),
            start_mono_ns: state.since_mono_ns,
            ns: gap(state.since_mono_ns, mono_ns).min(u32::MAX.into()) as u32,
            pid: task.pid(),
            is_first: state.is_first as u32,
            counts: [count(0), count(1), count(2)],
        };
        *written += 1;
    }
    (before[0], before[1], before[2]) = (after[0], after[1], after[2]);
    state.turn = control.turn;
    state.since_mono_ns = mono_ns;
    state.group = events;
    state.off_pmu_ns = off_pmu_ns;
    state.task = next.unwrap_or(task).address();
    state.is_first = next.is_some().into();
    Some(())
}
