//! Decides which counts to believe, and scales those to the whole interval.

use cgmeter_events::{Encoding, Event};
use cgmeter_model::{EventCount, Usage, rescale};

/// Below one part in this many of the CPU time, a sample is too small to scale without spikes.
const LEAST_COVERAGE: u64 = 200;

/// The overhead budget's samples are spread evenly, so this much of them will do in any case.
const ENOUGH_SAMPLED_NS: u64 = 500_000;

/// A busy CPU, even an emulated one, has a hundred times more cycles and instructions
/// than this. A virtual PMU that only claims to run gives a few thousand a second.
const LEAST_PER_BUSY_SECOND: u128 = 1_000_000;

/// Turns each raw count into the estimate for all of the CPU time charged, and makes
/// absent those that are `withheld` or were barely counted.
pub fn scale(usage: &mut Usage, withheld: &[bool]) {
    let cpu_ns = usage.charged_ns;
    for (event, &withheld) in usage.events.iter_mut().zip(withheld) {
        let stands_for_ns = event.counted_ns.saturating_add(std::mem::take(&mut event.imputed_ns));
        let is_enough = event.counted_ns >= ENOUGH_SAMPLED_NS;
        let covered_ns = if is_enough { stands_for_ns } else { event.counted_ns };
        if withheld || covered_ns <= cpu_ns / LEAST_COVERAGE {
            *event = EventCount::default();
        } else {
            // A reading can catch a slice in one field and not yet in the other. Scaling
            // down as readily as up lets the next interval undo that.
            event.count = rescale(event.count, cpu_ns, stands_for_ns);
        }
    }
}

/// Which events claim to run but do not count. `interval` and `lifetime` are raw sums
/// over everything but idle.
pub fn frozen_events(events: &[Event], interval: &Usage, lifetime: &Usage) -> Vec<bool> {
    let is_too_slow = |(index, event): (usize, &Event)| {
        [Encoding::CYCLES, Encoding::INSTRUCTIONS].map(Some).contains(&event.generic)
            && interval.event(index).is_some_and(|EventCount { count, counted_ns, .. }| {
                u128::from(count) * 1_000_000_000 < u128::from(counted_ns) * LEAST_PER_BUSY_SECOND
            })
    };
    let is_pmu_frozen = events.iter().enumerate().any(is_too_slow);
    let is_frozen = |(index, event): (usize, &Event)| {
        let has_never_counted = lifetime.event(index).is_some_and(|totals| totals.count == 0);
        (is_pmu_frozen && event.is_on_the_core_pmu()) || (has_never_counted && event.always_occurs)
    };
    events.iter().enumerate().map(is_frozen).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn usage(cpu_ns: u64, events: &[(u64, u64)]) -> Usage {
        let events = events.iter().map(|&(count, counted_ns)| EventCount::new(count, counted_ns));
        let mut usage = Usage::of(cpu_ns, 0);
        usage.events = events.collect();
        usage
    }

    fn estimate(cpu_ns: u64, count: u64, counted_ns: u64) -> Option<u64> {
        let mut usage = usage(cpu_ns, &[(count, counted_ns)]);
        scale(&mut usage, &[false]);
        usage.event(0).map(|event| event.count)
    }

    #[test]
    fn what_was_not_or_barely_counted_is_absent() {
        assert_eq!(estimate(SECOND, 0, 0), None);
        assert_eq!(estimate(0, 0, 0), None);
        assert_eq!(estimate(SECOND, 900, SECOND / 1000), None);
        assert_eq!(estimate(SECOND, 0, SECOND), Some(0));
    }

    #[test]
    fn a_thin_sample_of_the_budget_is_used_once_it_is_long_enough() {
        let estimate = |counted_ns| {
            let mut usage = usage(SECOND, &[(900, counted_ns)]);
            usage.events[0].imputed_ns = SECOND / 2 - counted_ns;
            scale(&mut usage, &[false]);
            usage.event(0).map(|event| event.count)
        };
        assert_eq!([estimate(499_999), estimate(500_000)], [None, Some(1800)]);
    }

    #[test]
    fn the_counts_of_a_long_slice_on_a_quiet_cpu_arrive_whole() {
        let mut last = usage(SECOND, &[(6000, 60 * SECOND)]);
        last.charged_ns = 60 * SECOND;
        scale(&mut last, &[false]);
        assert_eq!(last.events[0].count, 6000);
    }

    /// The counts of one busy second, and which of the events that makes frozen.
    fn check_frozen(counts: [u64; 4], expected: [bool; 4]) {
        let events = cgmeter_testing::select(&["instructions,cache-misses,node-loads,cs".into()]);
        let second = usage(SECOND, &counts.map(|count| (count, SECOND)));
        assert_eq!(frozen_events(&events.unwrap().events, &second, &second), expected);
    }

    #[test]
    fn a_pmu_that_only_claims_to_run_is_not_believed() {
        check_frozen([SECOND, 7, 0, 0], [false; 4]);
        check_frozen([4_000, 7, 7, 7], [true, true, true, false]);
        check_frozen([SECOND, 0, 0, 0], [false, true, false, false]);
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn full_coverage_changes_nothing(cpu_ns in 1..u64::MAX, count: u64) {
            prop_assert_eq!(estimate(cpu_ns, count, cpu_ns), Some(count));
        }

        #[test]
        fn a_steady_rate_is_recovered_from_any_sample(
            cpu_ns in 1_000..1_000 * SECOND,
            percent in 1..=100_u64,
            per_ns in 0..20_u64,
        ) {
            let counted_ns = cpu_ns * percent / 100;
            prop_assert_eq!(estimate(cpu_ns, counted_ns * per_ns, counted_ns), Some(cpu_ns * per_ns));
        }

        #[test]
        fn scaling_never_shrinks_a_sample_or_blows_it_up(cpu_ns: u64, count: u64, part in 0.0..1.0) {
            let counted_ns = cpu_ns.min((cpu_ns as f64 * part * part) as u64);
            if let Some(estimate) = estimate(cpu_ns, count, counted_ns) {
                prop_assert!((count..=count.saturating_mul(LEAST_COVERAGE)).contains(&estimate));
            }
        }
    }
}
