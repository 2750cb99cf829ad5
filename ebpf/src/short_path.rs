//! The short path through a switch: a few loads and stores, and a random draw at the end of each
//! window.
//!
//! It charges nothing. The kernel goes on summing each task's run time, waits and switches, and the
//! task's next full switch, or the agent's next reading, charges the difference. The short path
//! only checks for what those sums could not tell later: a long wait, a move to another cgroup, a
//! stall or an exit.

use cgmeter_abi::SHORT_WAIT_NS;

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{CfsRq, Rq, Task};
use crate::task_state::Arrival;
use crate::timeline::{Timeline, tick};
use crate::{arrivals, budget, stalls};

/// Handles the switch and returns true, unless it may begin or end a stall, `next` is not in the
/// cache of arrivals, or it needs the full path.
#[inline(always)]
pub fn try_switch(cpu: &mut ThisCpu, rq: Rq, prev: Task, next: Task) -> bool {
    !prev.is_dead_or_uninterruptible() && try_skip(cpu, rq, prev, next, || arrivals::cached(next))
}

/// Notes any stall that begins or ends at this switch, and tries the short path again, since
/// neither a stall nor an arrival outside the cache needs the full path. Returns whether the switch
/// has been handled.
#[cold]
#[inline(never)]
pub fn try_after_stalls(mut cpu: ThisCpu, prev: Task, next: Task, is_preempted: bool) -> bool {
    let Some(rq) = prev.cfs_rq().map(CfsRq::rq) else { return false };
    let mut last = arrivals::cached(next);
    if last.is_none() && !next.is_idle() {
        last = arrivals::stored(next);
        budget::spend_on_lookups(&mut cpu.state.budget, 1);
    }
    stalls::note_switch(cpu.state, prev, next, last.as_deref_mut(), is_preempted, rq.clock_ns());
    // The first try may have started a window that is to take the full path.
    cpu.state.budget.weight == 0 && !prev.is_dead() && try_skip(&mut cpu, rq, prev, next, || last)
}

/// Notes the switch without charging it. Returns false if it needs the full path.
#[inline(always)]
fn try_skip(
    cpu: &mut ThisCpu,
    rq: Rq,
    prev: Task,
    next: Task,
    last_arrival_of_next: impl FnOnce() -> Option<&'static mut Arrival>,
) -> bool {
    if !cpu.is_unmoved_and(false) || prev.address() != cpu.state.task {
        return false;
    }
    let state = &mut *cpu.state;
    let now_rq_ns = rq.clock_ns();
    if budget::opens_sample(&mut state.budget, now_rq_ns) {
        return false;
    }
    let tgid = next.tgid();
    let is_next_idle = tgid == 0;
    if !is_next_idle {
        let Some(last) = last_arrival_of_next() else { return false };
        let run_delay_ns = next.run_delay_on_arrival_ns(now_rq_ns);
        let wait_ns = run_delay_ns.wrapping_sub(last.run_delay_ns);
        if wait_ns > SHORT_WAIT_NS || !last.is_current(next.css_set()) {
            return false;
        }
        last.run_delay_ns = run_delay_ns;
        last.cpu = cpu.number;
    }
    if state.tgid == 0 {
        state.skipped_idle_ns += gap(state.switched_rq_ns, now_rq_ns);
    }
    state.task = next.address();
    state.tgid = tgid.into();
    state.switched_rq_ns = now_rq_ns;
    state.budget.spent.short_switches += 1;
    // The timeline must have no holes, as a long wait that ends later is looked up in it.
    if tick(now_rq_ns) > state.sampler.recorded_tick {
        state.sampler.recorded_tick = tick(now_rq_ns);
        if let Some(timeline) = Timeline::of(cpu.number) {
            timeline.push(prev.owner(), tick(now_rq_ns));
        }
    }
    true
}
