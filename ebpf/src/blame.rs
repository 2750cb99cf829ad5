//! Says why a task waited: for a quota, or for whoever held the CPU.
//!
//! Time under a quota is summed exactly. For the rest, instants are drawn evenly from all of a
//! CPU's waiting and looked up in its timeline, so each holder is named in proportion to time. The
//! instants are drawn less densely as the queue grows, which keeps them to a few thousand a second
//! on any CPU. An instant before a migration is looked up in the timeline of the CPU on which the
//! task last ran.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::num::NonZeroU64;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use cgmeter_abi::{BlamePair, CgroupId, OngoingWait, Run, WAIT_SAMPLES, WaitSampler};

use crate::affinity::UsableCpus;
use crate::arithmetic::gap;
use crate::cpu::{self, ThisCpu};
use crate::kernel::Task;
use crate::losses;
use crate::quota::{self, ThrottledTime};
use crate::timeline::{TICK_NS, Timeline, tick};
use crate::verifier::ReturnsNothing;
use crate::wait::Wait;

/// The mean time to leave between samples on one CPU: half a millisecond.
const SPACING_TICKS: u64 = 16;

/// Limits on the waiting that one sample stands for: 131 µs and 268 ms.
const MIN_PERIOD_TICKS: u64 = 4;
const MAX_PERIOD_TICKS: u64 = 8192;

/// How far back to look for the holders of a wait that is still in progress.
const RECENT_NS: u64 = 1_000_000_000;

/// The weight of the samples for each waiter and holder. The map is preallocated, so that
/// `sched_switch` can insert. The agent empties it every second. On a large host, the agent makes it
/// an LRU map with a list for each CPU.
#[map]
static PAIRS: HashMap<BlamePair, u64> = HashMap::with_max_entries(1, 0);

/// The ticks of a wait, with those of a throttling cut out.
struct Ticks {
    first: u64,
    /// How many there are, without the throttled ones.
    count: u64,
    first_throttled: u64,
    throttled_count: u64,
    /// The first tick that the task spent waiting for this CPU.
    first_here: u64,
}

/// Divides a finished wait between a quota and the holders of the CPU. `seen` is the throttled time
/// as of the task's previous wait, and is brought up to date.
#[inline(always)]
pub fn explain(cpu: &mut ThisCpu, wait: &Wait, seen: &mut ThrottledTime) {
    let now = ThrottledTime::of(wait.cfs_rq);
    // On a CPU that switches fast, most waits contain no tick, migration or throttling, and so need
    // no more work.
    let began_rq_ns = wait.end_rq_ns.wrapping_sub(wait.ns);
    if tick(began_rq_ns) == tick(wait.end_rq_ns)
        && began_rq_ns >= cpu.state.run.queued_rq_ns
        && now.is_zero()
    {
        *seen = now;
    } else {
        explain_in_full(cpu.reborrow(), *wait, seen);
    }
}

#[cold]
#[inline(never)]
fn explain_in_full(mut cpu: ThisCpu, wait: Wait, seen: &mut ThrottledTime) {
    let _end = ReturnsNothing;
    // This is the wait for this CPU alone. A migration restarts `last_queued`, but leaves the
    // earlier wait in `run_delay`.
    let local_ns = wait.ns.min(gap(cpu.state.run.queued_rq_ns, wait.end_rq_ns));
    let now = ThrottledTime::of(wait.cfs_rq);
    let throttling = quota::within(cpu.number, &wait, local_ns, seen, now);
    // The part of the wait whose time and CPU are known, so that it can be looked up in a timeline.
    let mut placed_ns = local_ns;
    if local_ns != wait.ns {
        // The earlier wait may have been under a quota: idle CPUs pull the tasks that have piled up
        // on a `cfs_rq` as soon as it is unthrottled.
        let elsewhere_ns = wait.ns - local_ns;
        let throttled_ns = quota::since(seen).saturating_sub(throttling.ns);
        if throttled_ns != 0 {
            wait.target.row.add_throttled(wait.weight * throttled_ns.min(elsewhere_ns));
        }
        // Nothing says when such a throttling was, so the earlier wait is placed only if it had
        // none.
        if throttled_ns == 0 && cpu.state.run.former_cpu != Run::UNKNOWN_CPU {
            placed_ns = wait.ns;
        } else {
            wait.target.row.add_unplaced(wait.weight * elsewhere_ns.saturating_sub(throttled_ns));
        }
    }
    *seen = now;
    let tick_before = tick(wait.end_rq_ns - placed_ns);
    let first_here = tick(wait.end_rq_ns - local_ns) + 1;
    let count = tick(wait.end_rq_ns) - tick_before;
    let mut ticks =
        Ticks { first: tick_before + 1, count, first_throttled: 0, throttled_count: 0, first_here };
    if throttling.ns != 0 {
        wait.target.row.add_throttled(wait.weight * throttling.ns);
        ticks.first_throttled = tick(throttling.end_rq_ns - throttling.ns) + 1;
        ticks.throttled_count = tick(throttling.end_rq_ns) + 1 - ticks.first_throttled;
        ticks.count -= ticks.throttled_count;
    }
    let sampler = &mut cpu.state.sampler;
    match sampler.countdown_ticks.checked_sub(ticks.count) {
        Some(left) => sampler.countdown_ticks = left,
        None => sample(&mut cpu, &wait, &ticks),
    }
}

/// Looks up who held the CPU at up to [`WAIT_SAMPLES`] instants of a wait, and restarts the
/// countdown.
#[inline(always)]
fn sample(cpu: &mut ThisCpu, wait: &Wait, ticks: &Ticks) {
    let sampler = &mut cpu.state.sampler;
    // The sample is weighted by all the waiting that the countdown skipped, and by the rest of this
    // wait.
    let period = sampler.period_ticks.max(MIN_PERIOD_TICKS);
    let weight = period + ticks.count - sampler.countdown_ticks - 1;
    let Some(samples) = NonZeroU64::new((weight / period).min(WAIT_SAMPLES as u64)) else { return };
    let weight_ns = wait.weight * weight * TICK_NS / samples;

    // The next period is the one that would have put `SPACING_TICKS` between the last two samples,
    // but at most twice this one.
    let now = tick(wait.end_rq_ns);
    let elapsed = now.wrapping_sub(core::mem::replace(&mut sampler.sampled_tick, now)).max(1);
    let next_period = (weight * SPACING_TICKS / elapsed).min(2 * period);
    sampler.period_ticks = next_period.clamp(MIN_PERIOD_TICKS, MAX_PERIOD_TICKS);
    sampler.countdown_ticks = random_below(2 * sampler.period_ticks);

    let offset = random_below(ticks.count);
    let waiter = wait.target.cgroup;
    // The last instant at which the waiter's own cgroup held the CPU, and the weight of all such.
    let mut own_ns = 0;
    let mut own_tick = 0;
    for index in (0..WAIT_SAMPLES as u64).take_while(|index| *index < samples.get()) {
        let instant = ticks.first + (offset + index * ticks.count) / samples;
        let instant =
            instant + if instant >= ticks.first_throttled { ticks.throttled_count } else { 0 };
        let awaited_cpu =
            if instant < ticks.first_here { cpu.state.run.former_cpu as u32 } else { cpu.number };
        let holder = CgroupId(holder_at(awaited_cpu, instant));
        // An idle CPU during a throttled wait only shows that the throttling is placed a little
        // early or late.
        let is_misplaced = holder == CgroupId::IDLE && ticks.throttled_count != 0;
        if !is_misplaced && add_pair(waiter.0, holder.0, weight_ns) == 0 {
            wait.target.row.add_unplaced(weight_ns);
        } else if holder == waiter {
            own_tick = instant;
            own_ns += weight_ns;
        }
    }
    if own_ns != 0 {
        // A cgroup that waits behind itself may have been crowded off its other CPUs, so one of the
        // task's allowed CPUs is sampled too.
        let (holder, cpus) = if wait.task.allowed_cpus() == 1 {
            (waiter.0, 1)
        } else {
            let usable = UsableCpus::of(wait.task);
            let cpus = usable.count();
            (holder_at(usable.nth(random_below(cpus)), own_tick), cpus)
        };
        add_pair(waiter.0, holder | BlamePair::ALLOWED_CPU, own_ns * cpus);
    }
}

/// The id of the cgroup that held a CPU at a tick.
///
/// This and [`add_pair`] are global functions, which the verifier checks once and not at every
/// call.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn holder_at(cpu: u32, tick: u64) -> u64 {
    let Some(timeline) = Timeline::of(cpu) else { return CgroupId::UNATTRIBUTED.0 };
    timeline.holder_at(tick).unwrap_or_else(|| cpu::holder_of(cpu)).0
}

/// Goes back to dense sampling. Otherwise a CPU that was once crowded could go for a long time
/// without a sample.
#[inline(always)]
pub fn reset_sample_period(sampler: &mut WaitSampler) {
    sampler.period_ticks = MIN_PERIOD_TICKS;
    sampler.countdown_ticks = sampler.countdown_ticks.min(2 * MIN_PERIOD_TICKS);
}

/// Explains a wait that has not been charged. It writes nothing, so it can run on any CPU.
#[inline(always)]
pub fn explain_so_far(
    task: Task,
    wait_ns: u64,
    new_ns: u64,
    end_rq_ns: u64,
    seen: &ThrottledTime,
) -> OngoingWait {
    let holders = [CgroupId::UNATTRIBUTED; WAIT_SAMPLES];
    let mut ongoing =
        OngoingWait { cgroup: task.owner(), wait_ns, new_ns, throttled_ns: 0, holders };
    let Some(cfs_rq) = task.cfs_rq() else { return ongoing };
    let ended_ns = ThrottledTime::of(cfs_rq).since_or(seen, 0);
    ongoing.throttled_ns = if cfs_rq.is_throttled() { wait_ns } else { ended_ns.min(wait_ns) };
    let span_ticks = tick((wait_ns - ongoing.throttled_ns).min(RECENT_NS));
    let offset = random_below(span_ticks);
    for (index, holder) in (0..).zip(&mut ongoing.holders) {
        let ticks_ago = (offset + index * span_ticks) / WAIT_SAMPLES as u64;
        *holder = CgroupId(holder_at(cfs_rq.rq().cpu(), tick(end_rq_ns).wrapping_sub(ticks_ago)));
    }
    ongoing
}

/// Adds a sample to [`PAIRS`], and returns zero if there was no room. Should the agent take the
/// pair at this very moment, one sample is lost or misplaced.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn add_pair(waiter: u64, holder: u64, weight_ns: u64) -> u32 {
    let pair = BlamePair { waiter: CgroupId(waiter), holder: CgroupId(holder) };
    let sum = PAIRS.get_ptr_mut(pair).or_else(|| {
        // The insertion also fails if another CPU has just made it, so a failure is no loss yet.
        if PAIRS.insert(pair, 0, BPF_NOEXIST.into()).is_ok() {
            losses::count(|lost| &mut lost.inserted_pairs);
        }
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
