//! The short path through a switch: a few loads and stores, and a draw at the end of each window.
//!
//! It charges nothing. The kernel goes on summing each task's run time, waits and switches, and
//! the task's next full switch, or the agent's next reading, charges the difference. It only makes
//! sure that nothing is happening that the sums could not tell later.

use cgmeter_abi::SHORT_WAIT_NS;

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Queue, Rq, Task};
use crate::timeline::{Timeline, tick};
use crate::{arrivals, budget, stalls};

/// Returns false, with the switch still to be handled, if it may begin or end a stall, or needs the
/// full path.
#[inline(always)]
pub fn try_switch(cpu: &mut ThisCpu, rq: Rq, prev: Task, next: Task) -> bool {
    !prev.is_dead_or_uninterruptible() && skip(cpu, rq, prev, next)
}

/// Notes any stall, which is no reason for the full path. Returns false if there is another.
#[cold]
#[inline(never)]
pub fn try_after_stalls(mut cpu: ThisCpu, prev: Task, next: Task, is_preempted: bool) -> bool {
    let Some(rq) = prev.queue().map(Queue::rq) else { return false };
    stalls::note_switch(cpu.state, prev, next, is_preempted, rq.clock_ns());
    // The first try may have opened a sample.
    cpu.state.budget.weight == 0 && !prev.is_dead() && skip(&mut cpu, rq, prev, next)
}

#[inline(always)]
fn skip(cpu: &mut ThisCpu, rq: Rq, prev: Task, next: Task) -> bool {
    let state = &mut *cpu.state;
    if state.is_observed != 0 || prev.address() != state.task {
        return false;
    }
    let now_rq_ns = rq.clock_ns();
    if budget::opens_sample(&mut state.budget, now_rq_ns) {
        return false;
    }
    let tgid = next.tgid();
    if tgid != 0 {
        let Some(last) = arrivals::last_of(next) else { return false };
        let run_delay_ns = next.run_delay_on_arrival_ns(now_rq_ns);
        let wait_ns = run_delay_ns.wrapping_sub(last.run_delay_ns);
        if wait_ns > SHORT_WAIT_NS || last.css_set != next.css_set().address() {
            return false;
        }
        (last.run_delay_ns, last.cpu) = (run_delay_ns, cpu.number.into());
    }
    if state.tgid == 0 {
        state.skipped_idle_ns += gap(state.switched_rq_ns, now_rq_ns);
    }
    (state.task, state.tgid, state.switched_rq_ns) = (next.address(), tgid.into(), now_rq_ns);
    state.budget.spent.short_switches += 1;
    // A long wait that ends later is blamed by the timeline, so that must have no holes.
    if tick(now_rq_ns) > state.sampler.recorded_tick {
        state.sampler.recorded_tick = tick(now_rq_ns);
        if let Some(timeline) = Timeline::of(cpu.number) {
            timeline.push(prev.owner(), tick(now_rq_ns));
        }
    }
    true
}
