//! Keeps all work but the short path within a share of this CPU.
//!
//! Switches are grouped into short windows. While there is credit, every window takes the full
//! path. Once the credit runs out, a window does so with a chance of one in `n`, and then counts
//! `n` times: `n` is its weight. `n` is fixed before the window begins, so the sums have no bias
//! however the workload changes.

use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use cgmeter_abi::Budget;

use crate::arithmetic::gap;
use crate::config::{CONFIG, load};

/// A window ends after this many switches or this much time, whichever comes first. The rule is the
/// same on either path.
const WINDOW_SWITCHES: u64 = 32;
const WINDOW_NS: u64 = 2_000_000;

/// About how many windows the rate of switches is taken over.
const RECENT_WINDOWS: u64 = 32;

/// The most credit that can build up, so that a burst after a quiet time is observed in full.
const BURST_NS: i64 = 200_000_000;

/// The credit never falls below minus this, or coverage would stay low long after its cause was
/// gone.
const MAX_DEFICIT_NS: i64 = 10 * BURST_NS;

/// Within the budget, one switch in this many is timed. It is a prime, so as not to fall into step
/// with a workload.
const TIMED_EVERY: u64 = 7;

/// A switch that seems to take this much longer than its reading of the counters was held up by a
/// hypervisor. The excess is not our cost.
const LONGEST_SWITCH_NS: u64 = 50_000;

/// With no credit left, work that is not tied to a window is measured one time in this many.
const SAMPLED_EVERY: u64 = 16;

/// The moving average of the full path's time gives each new timing one part in this many.
const AVERAGED_SWITCHES: u64 = 8;

/// The most time that one window adds to the recent rate, so that one long idle spell cannot hide
/// a high rate of switches.
const LONGEST_COUNTED_WINDOW_NS: u64 = 4 * WINDOW_NS;

/// For the short path: starts a new window if one is due, and returns whether that is to take the
/// full path.
#[inline(always)]
pub fn opens_sample(budget: &mut Budget, now_rq_ns: u64) -> bool {
    let is_over =
        budget.spent.short_switches >= budget.short_limit || has_timed_out(budget, now_rq_ns);
    is_over && start_window(budget, now_rq_ns) != 0
}

/// For the full path: starts a new window if one is due, and returns the weight of the window that
/// follows this switch.
#[inline(always)]
pub fn next_weight(budget: &mut Budget, now_rq_ns: u64) -> u64 {
    if load(&CONFIG.budget_parts) == 0 {
        // There is no budget, so every switch takes the full path. The exception is when the agent
        // sets a limit in order to time the short path.
        budget.weight = u64::from(budget.short_limit == 0);
    } else if budget.spent.full_switches >= budget.full_limit || has_timed_out(budget, now_rq_ns) {
        start_window(budget, now_rq_ns);
    }
    budget.weight
}

/// Whether to time the switch that is taking the full path.
#[inline(always)]
pub fn is_timed(budget: &Budget) -> bool {
    budget.weight != 1 || budget.spent.full_switches.is_multiple_of(TIMED_EVERY)
}

/// Pays for a switch that took the full path, and returns its time. One that was not timed is taken
/// to be like those before it.
#[inline(always)]
pub fn spend_switch(budget: &mut Budget, timed_ns: Option<u64>) -> u64 {
    let mut ns = budget.each_full_ns;
    if let Some(timed_ns) = timed_ns {
        ns = timed_ns.min(LONGEST_SWITCH_NS + 2 * budget.read_ns) + budget.clock_ns;
        // No counter is read outside the sampled windows, so those switches would lower the
        // average.
        if budget.weight != 0 {
            budget.each_full_ns =
                ((AVERAGED_SWITCHES - 1) * budget.each_full_ns + ns) / AVERAGED_SWITCHES;
        }
    }
    budget.spent.full_switches += 1;
    budget.spent.full_ns += ns;
    spend(budget, ns);
    ns
}

/// How many times to count a brief stall, or an event of a closer look. Zero skips it.
#[inline(always)]
pub fn sample_weight(budget: &Budget) -> u64 {
    if budget.credit_ns > 0 || load(&CONFIG.budget_parts) == 0 {
        return 1;
    }
    // SAFETY: the helper has no preconditions.
    let is_drawn = u64::from(unsafe { bpf_get_prandom_u32() }).is_multiple_of(SAMPLED_EVERY);
    if is_drawn { SAMPLED_EVERY } else { 0 }
}

/// Pays for work that is too brief to time. A lookup in a map, or the kernel's call of a program,
/// is taken to cost as much as reading the clock.
#[inline(always)]
pub fn spend_on_lookups(budget: &mut Budget, lookups: u64) {
    budget.spent.untimed_ns += lookups * budget.clock_ns;
    spend(budget, lookups * budget.clock_ns);
}

/// Counts readings of the counter group. Their time is paid for with the switch, interrupt or move
/// that they are part of.
#[inline(always)]
pub fn count_reads(budget: &mut Budget, reads: u64) {
    budget.spent.reads += reads;
    budget.spent.read_ns += reads * budget.read_ns;
}

#[inline(always)]
pub fn spend(budget: &mut Budget, ns: u64) {
    budget.credit_ns -= price(ns).cast_signed();
}

#[inline(always)]
fn has_timed_out(budget: &Budget, now_rq_ns: u64) -> bool {
    now_rq_ns >= budget.window_start_rq_ns + WINDOW_NS
}

/// Starts the next window, and returns its weight.
#[cold]
#[inline(never)]
fn start_window(budget: &mut Budget, now_rq_ns: u64) -> u64 {
    let short = budget.spent.short_switches;
    let full = budget.spent.full_switches;
    // The switches in the window that ends. Each limit was set `WINDOW_SWITCHES` above its count.
    let switches = gap(budget.short_limit + budget.full_limit, short + full + 2 * WINDOW_SWITCHES);
    let elapsed_ns = gap(budget.window_start_rq_ns, now_rq_ns);
    budget.short_limit = short + WINDOW_SWITCHES;
    budget.full_limit = full + WINDOW_SWITCHES;
    budget.window_start_rq_ns = now_rq_ns;

    // The hook on wakeups cannot be sampled, so its cost comes off the top. It may take at most
    // half, or a storm of wakeups would have no counts at all.
    let available_ns = elapsed_ns - price(switches * budget.wakeup_ns).min(elapsed_ns / 2);
    // `excess` is how many times over the budget the full path would have been, lately or in the
    // last window, whichever is less. Going by the last window alone, a burst would seldom be
    // sampled at all. Going by the recent ones alone, a long run after a burst would be sampled as
    // seldom, and then count for too much.
    let decayed = |sum: u64| sum - sum / RECENT_WINDOWS;
    budget.recent_switches = decayed(budget.recent_switches) + RECENT_WINDOWS * (switches + 1);
    budget.recent_ns =
        decayed(budget.recent_ns) + RECENT_WINDOWS * available_ns.min(LONGEST_COUNTED_WINDOW_NS);
    let times_over = |switches: u64, ns: u64| price(switches * budget.each_full_ns) / ns.max(1) + 1;
    let excess = times_over(budget.recent_switches, budget.recent_ns)
        .min(times_over(switches + 1, available_ns));
    let divisor = if budget.credit_ns > 0 { 1 } else { excess.min(Budget::LARGEST_DIVISOR) };
    let earned_ns = available_ns.checked_div(divisor).unwrap_or(0).cast_signed();
    budget.credit_ns = (budget.credit_ns + earned_ns).clamp(-MAX_DEFICIT_NS, BURST_NS);
    budget.weight = 1;
    if budget.credit_ns <= 0 {
        // Sampling one window in `break_even` would keep the credit level, if the next windows were
        // like the recent ones. The further the credit is below zero, the fewer are sampled.
        let break_even = excess * divisor;
        let one_in =
            break_even + break_even * budget.credit_ns.unsigned_abs() / BURST_NS.cast_unsigned();
        // SAFETY: the helper has no preconditions.
        let is_drawn = u64::from(unsafe { bpf_get_prandom_u32() }).is_multiple_of(one_in.max(1));
        budget.weight = if is_drawn { one_in } else { 0 };
    }
    budget.weight
}

/// The credit that this much work takes.
#[inline(always)]
fn price(ns: u64) -> u64 {
    ns * u64::from(load(&CONFIG.budget_parts))
}
