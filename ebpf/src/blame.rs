//! Says why a task waited: a quota, or whoever held the CPU.
//!
//! The first is summed exactly. For the second, instants are drawn evenly from all
//! of a CPU's waiting and looked up in its timeline, so each holder is named in
//! proportion to time. They are drawn less densely as the queue grows, which keeps them to a few
//! thousand a second on any CPU. An instant before a migration is looked up in the timeline of the
//! CPU on which the task last ran.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::num::NonZeroU64;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use cgmeter_abi::{BlamePair, CgroupId, OngoingWait, Run, WAIT_SAMPLES, WaitSampler};

use crate::arithmetic::gap;
use crate::cpu::{self, ThisCpu};
use crate::kernel::{Queue, Task};
use crate::quota::{self, Throttling};
use crate::tasks::ChargeTarget;
use crate::timeline::{TICK_NS, Timeline, tick};
use crate::verifier::ReturnsNothing;
use crate::{affinity, losses};

/// The mean time to leave between samples on one CPU: half a millisecond.
const SPACING_TICKS: u64 = 16;

/// Limits on the waiting that one sample stands for: 131 µs and 268 ms.
const LEAST_PERIOD_TICKS: u64 = 4;
const MOST_PERIOD_TICKS: u64 = 8192;

/// How far back to look for the holders of a wait that is still in progress.
const RECENT_NS: u64 = 1_000_000_000;

/// Preallocated, so that `sched_switch` can insert. The agent empties it every second.
#[map]
static PAIRS: HashMap<BlamePair, u64> = HashMap::with_max_entries(1, 0);

/// A wait that has ended on this CPU.
#[derive(Clone, Copy)]
pub struct Wait {
    pub task: Task,
    pub target: ChargeTarget,
    pub queue: Queue,
    pub ns: u64,
    pub end_rq_ns: u64,
    /// How many waits it stands for.
    pub weight: u64,
}

/// The ticks of a wait, with those of a throttling cut out.
struct Ticks {
    first: u64,
    count: u64,
    gap_at: u64,
    gap: u64,
    /// The first that passed on this CPU.
    first_here: u64,
}

#[inline(always)]
pub fn explain(cpu: &mut ThisCpu, wait: &Wait, seen: &mut quota::ThrottledTime) {
    let now = quota::ThrottledTime::of(wait.queue);
    // On a CPU that switches fast, most waits hold no tick, migration or throttling.
    let began_rq_ns = wait.end_rq_ns.wrapping_sub(wait.ns);
    if tick(began_rq_ns) == tick(wait.end_rq_ns)
        && began_rq_ns >= cpu.state.run.queued_rq_ns
        && now.is_nil()
    {
        *seen = now;
    } else {
        explain_in_full(cpu.reborrow(), *wait, seen);
    }
}

#[cold]
#[inline(never)]
fn explain_in_full(mut cpu: ThisCpu, wait: Wait, seen: &mut quota::ThrottledTime) {
    let _end = ReturnsNothing;
    // A migration restarts `last_queued`, and leaves the earlier wait in the sum.
    let local_ns = wait.ns.min(gap(cpu.state.run.queued_rq_ns, wait.end_rq_ns));
    let now = quota::ThrottledTime::of(wait.queue);
    let Throttling { ns, end_rq_ns } = quota::within(&wait, local_ns, seen, now);
    let mut placed_ns = local_ns;
    if local_ns != wait.ns {
        // Idle CPUs pull the tasks that have piled up on a queue as soon as it is unthrottled.
        let elsewhere_ns = wait.ns - local_ns;
        let throttled_ns = quota::since(seen).saturating_sub(ns);
        if throttled_ns != 0 {
            wait.target.row.add_throttled(wait.weight * throttled_ns.min(elsewhere_ns));
        }
        // Nothing says when that throttling was.
        if throttled_ns == 0 && cpu.state.run.former_cpu != Run::UNKNOWN_CPU {
            placed_ns = wait.ns;
        } else {
            wait.target.row.add_unplaced(wait.weight * elsewhere_ns.saturating_sub(throttled_ns));
        }
    }
    *seen = now;
    let (before, first_here) =
        (tick(wait.end_rq_ns - placed_ns), tick(wait.end_rq_ns - local_ns) + 1);
    let count = tick(wait.end_rq_ns) - before;
    let mut ticks = Ticks { first: before + 1, count, gap_at: 0, gap: 0, first_here };
    if ns != 0 {
        wait.target.row.add_throttled(wait.weight * ns);
        ticks.gap_at = tick(end_rq_ns - ns) + 1;
        ticks.gap = tick(end_rq_ns) + 1 - ticks.gap_at;
        ticks.count -= ticks.gap;
    }
    let sampler = &mut cpu.state.sampler;
    match sampler.countdown_ticks.checked_sub(ticks.count) {
        Some(left) => sampler.countdown_ticks = left,
        None => sample(&mut cpu, &wait, &ticks),
    }
}

#[inline(always)]
fn sample(cpu: &mut ThisCpu, wait: &Wait, ticks: &Ticks) {
    let sampler = &mut cpu.state.sampler;
    // The sample is weighted by all the waiting that the countdown skipped, and by the rest of this
    // wait.
    let period = sampler.period_ticks.max(LEAST_PERIOD_TICKS);
    let weight = period + ticks.count - sampler.countdown_ticks - 1;
    let Some(samples) = NonZeroU64::new((weight / period).min(WAIT_SAMPLES as u64)) else { return };
    let weight_ns = wait.weight * weight * TICK_NS / samples;

    let now = tick(wait.end_rq_ns);
    let elapsed = now.wrapping_sub(core::mem::replace(&mut sampler.sampled_tick, now)).max(1);
    let fitting = (weight * SPACING_TICKS / elapsed).min(2 * period);
    sampler.period_ticks = fitting.clamp(LEAST_PERIOD_TICKS, MOST_PERIOD_TICKS);
    sampler.countdown_ticks = random_below(2 * sampler.period_ticks);

    let (offset, waiter) = (random_below(ticks.count), wait.target.cgroup);
    let mut own = (0, 0);
    for index in (0..WAIT_SAMPLES as u64).take_while(|index| *index < samples.get()) {
        let at = ticks.first + (offset + index * ticks.count) / samples;
        let at = at + if at >= ticks.gap_at { ticks.gap } else { 0 };
        let number =
            if at < ticks.first_here { cpu.state.run.former_cpu as u32 } else { cpu.number };
        let holder = CgroupId(holder_at(number, at));
        // An idle CPU in a throttled wait only shows that the gap is a little out of place.
        let misplaced = holder == CgroupId::IDLE && ticks.gap != 0;
        if !misplaced && add_pair(waiter.0, holder.0, weight_ns) == 0 {
            wait.target.row.add_unplaced(weight_ns);
        } else if holder == waiter {
            own = (at, own.1 + weight_ns);
        }
    }
    if let (at, own_ns @ 1..) = own {
        let allowed = u64::from(wait.task.allowed_cpus());
        let holder = match allowed {
            1 => waiter.0,
            _ => holder_at(affinity::nth_allowed_cpu(wait.task, random_below(allowed)), at),
        };
        add_pair(waiter.0, holder | BlamePair::ALLOWED_CPU, own_ns * allowed);
    }
}

/// This and [`add_pair`] are global functions, which the verifier checks once and not at every call.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn holder_at(cpu: u32, tick: u64) -> u64 {
    let Some(timeline) = Timeline::of(cpu) else { return CgroupId::UNATTRIBUTED.0 };
    timeline.holder_at(tick).unwrap_or_else(|| cpu::holder_of(cpu)).0
}

/// Goes back to dense sampling, or a CPU that was once crowded could go long without any.
#[inline(always)]
pub fn reset_sample_period(sampler: &mut WaitSampler) {
    sampler.period_ticks = LEAST_PERIOD_TICKS;
    sampler.countdown_ticks = sampler.countdown_ticks.min(2 * LEAST_PERIOD_TICKS);
}

/// Explains a wait that has not been charged, from any CPU and without writing.
#[inline(always)]
pub fn explain_so_far(
    task: Task,
    wait_ns: u64,
    end_rq_ns: u64,
    seen: &quota::ThrottledTime,
) -> OngoingWait {
    let holders = [CgroupId::UNATTRIBUTED; WAIT_SAMPLES];
    let mut waiting = OngoingWait { cgroup: task.owner(), wait_ns, throttled_ns: 0, holders };
    let Some(queue) = task.queue() else { return waiting };
    let ended_ns = quota::ThrottledTime::of(queue).since_or(seen, 0);
    waiting.throttled_ns = if queue.is_throttled() { wait_ns } else { ended_ns.min(wait_ns) };
    let span = tick((wait_ns - waiting.throttled_ns).min(RECENT_NS));
    let offset = random_below(span);
    for (index, holder) in (0..).zip(&mut waiting.holders) {
        let ago = (offset + index * span) / WAIT_SAMPLES as u64;
        *holder = CgroupId(holder_at(queue.rq().cpu(), tick(end_rq_ns).wrapping_sub(ago)));
    }
    waiting
}

/// Returns zero if there was no room. Should the agent take the pair at this very moment, one sample is
/// lost or misplaced.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn add_pair(waiter: u64, holder: u64, weight_ns: u64) -> u32 {
    let pair = BlamePair { waiter: CgroupId(waiter), holder: CgroupId(holder) };
    let sum = PAIRS.get_ptr_mut(pair).or_else(|| {
        // It also fails if another CPU has just inserted it.
        let _ = PAIRS.insert(pair, 0, BPF_NOEXIST.into());
        PAIRS.get_ptr_mut(pair)
    });
    match sum {
        Some(sum) => {
            // SAFETY: a preallocated map's values are never freed.
            _ = unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(sum, weight_ns) }
        }
        None => losses::count(|lost| &mut lost.pairs),
    }
    sum.is_some().into()
}

#[inline(always)]
fn random_below(limit: u64) -> u64 {
    // SAFETY: the helper has no preconditions.
    u64::from(unsafe { bpf_get_prandom_u32() }).wrapping_mul(limit) >> 32
}
