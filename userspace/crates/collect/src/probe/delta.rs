//! From two readings of a kernel row to the [`Usage`] between them.

use cgmeter_abi::stalls::{SpilledStalls, SumKey};
use cgmeter_abi::{CgroupId, EventSums, SHORT_WAIT_NS, SamplingTotals, SchedTotals, WAIT_BUCKETS};
use cgmeter_model::{EventCount, Field, Usage, rescale};

use super::sums::Sum;

/// [`SamplingTotals`] as an array, since all its fields are summed alike.
type SamplingWords = [u64; size_of::<SamplingTotals>() / size_of::<u64>()];

/// A cgroup's charges, with what the short path skipped still apart from the samples. The two can
/// be in different shards.
#[derive(Default)]
pub struct RowDelta {
    usage: Usage,
    sampling: SamplingTotals,
    /// The part of the wait that had been reported while it was in progress.
    early_wait_ns: u64,
}

impl RowDelta {
    /// Adds the difference between two readings of a row. Every sum in the kernel wraps, so each
    /// difference does too.
    pub fn add(&mut self, before: &[u64], after: &[u64]) {
        let (sched_before, events_before) = split(before);
        let (sched_after, events_after) = split(after);
        let fields = fields(sched_before).into_iter().zip(fields(sched_after));
        let mut usage: Usage = fields
            .map(|((field, before), (_, after))| (field, after.wrapping_sub(before)))
            .collect();
        usage.charged_ns = sched_after.held_ns.wrapping_sub(sched_before.held_ns);
        let new_waits =
            |bucket: usize| sched_after.waits[bucket].wrapping_sub(sched_before.waits[bucket]);
        let last_used = (0..WAIT_BUCKETS).rfind(|&bucket| new_waits(bucket) != 0);
        let buckets = 0..last_used.map_or(0, |last| last + 1);
        usage.waits = buckets.map(|bucket| new_waits(bucket).into()).collect();
        let event = |(before, after): (&EventSums, &EventSums)| EventCount {
            count: after.totals.count.wrapping_sub(before.totals.count),
            counted_ns: after.totals.counted_ns.wrapping_sub(before.totals.counted_ns),
            imputed_ns: after.imputed_ns.wrapping_sub(before.imputed_ns),
        };
        usage.events = events_before.iter().zip(events_after).map(event).collect();
        self.usage.absorb(usage);
        self.early_wait_ns += sched_after.early_wait_ns.wrapping_sub(sched_before.early_wait_ns);

        let words = |totals: &SchedTotals| bytemuck::cast::<_, SamplingWords>(totals.sampling);
        let sums = bytemuck::cast_mut::<_, SamplingWords>(&mut self.sampling);
        let pairs = words(sched_before).into_iter().zip(words(sched_after));
        for (sum, (before, after)) in sums.iter_mut().zip(pairs) {
            *sum += after.wrapping_sub(before);
        }
    }

    /// A reading can catch the early part of a wait in the row, and not yet the wait. This takes
    /// out such a part, for the next reading.
    pub fn take_premature(&mut self) -> Option<Self> {
        let early_wait_ns = self.early_wait_ns.saturating_sub(self.usage.wait_ns());
        self.early_wait_ns -= early_wait_ns;
        (early_wait_ns != 0).then(|| Self { early_wait_ns, ..Self::default() })
    }

    /// Fits the samples to the exact totals, and leaves out what was reported early. `bounds_ns` are those of the buckets.
    pub fn into_usage(self, bounds_ns: &[u64]) -> Usage {
        let Self { mut usage, sampling, early_wait_ns } = self;
        if early_wait_ns != 0 {
            shorten_wait(&mut usage, early_wait_ns);
        }
        let skipped_held_ns = match sampling.imputed_cpu_ns {
            0 => sampling.skipped_cpu_ns,
            imputed_ns => rescale(sampling.skipped_cpu_ns, sampling.imputed_held_ns, imputed_ns),
        };
        let held_ns = usage.charged_ns + skipped_held_ns;
        convert_to_cpu_time(&mut usage, held_ns);
        if sampling.skipped_waits != 0 || sampling.imputed_waits != 0 {
            place_skipped_waits(&mut usage.waits, &sampling, bounds_ns);
            let skipped_waits = (sampling.skipped_waits != 0).then_some(sampling.skipped_waits);
            usage.set(Field::SkippedWaits, skipped_waits);
        }
        usage
    }
}

/// The longest wait and the spilled stalls between two readings of a row, in the form of the other sums.
pub fn sums_between(id: CgroupId, before: &[u64], after: &[u64]) -> Vec<Sum> {
    let (before, _) = split(before);
    let (after, _) = split(after);
    let mut sums = Vec::new();
    if let Some(wait_ns) = after.longest_waits.since(before.longest_waits) {
        sums.push((SumKey::new(id, SumKey::LONGEST_WAIT), [wait_ns, 0]));
    }
    // Only the number of all sleeps is used, so it can go with the first kind that has any.
    let mut ended = after.spilled.ended.wrapping_sub(before.spilled.ended);
    let amounts = before.spilled.amounts.into_iter().zip(after.spilled.amounts);
    for (kind, (before, after)) in (SpilledStalls::FIRST_KIND..).zip(amounts) {
        if after != before {
            let amounts = [after.wrapping_sub(before), std::mem::take(&mut ended)];
            sums.push((SumKey::new(id, kind), amounts));
        }
    }
    sums
}

/// Takes `less_ns` off the wait, and off its parts in proportion.
fn shorten_wait(usage: &mut Usage, less_ns: u64) {
    let wait_ns = usage.wait_ns();
    let rest_ns = wait_ns.saturating_sub(less_ns);
    for field in [Field::WaitNs, Field::BlameThrottledNs, Field::BlameUnknownNs] {
        usage.set(field, usage.get(field).map(|ns| rescale(ns, rest_ns, wait_ns)));
    }
}

/// Events are counted from switch to switch, for `held_ns` in all, but the kernel starts a task's
/// clock sooner and stops it for steal. So that no count is scaled by that difference, the time for
/// which each was counted becomes the same share of the CPU time.
fn convert_to_cpu_time(usage: &mut Usage, held_ns: u64) {
    // A reading can catch a slice in one field and not yet in the other.
    usage.charged_ns = if usage.cpu_ns() == 0 { held_ns } else { usage.cpu_ns() };
    if held_ns == 0 {
        return;
    }
    for event in &mut usage.events {
        event.counted_ns = rescale(event.counted_ns, usage.charged_ns, held_ns);
        event.imputed_ns = rescale(event.imputed_ns, usage.charged_ns, held_ns);
    }
}

/// Makes the buckets of the short waits add up to their exact number.
fn place_skipped_waits(waits: &mut Vec<u64>, sampling: &SamplingTotals, bounds_ns: &[u64]) {
    let bucket_of = |ns: u64| bounds_ns.partition_point(|bound_ns| *bound_ns < ns);
    let short_buckets = bucket_of(SHORT_WAIT_NS) + 1;
    waits.resize(waits.len().max(short_buckets), 0);
    let short = &mut waits[..short_buckets];
    let mut rest_weight: u64 = short.iter().sum();
    if sampling.imputed_waits == 0 || rest_weight == 0 {
        // With no sample, only their mean is known.
        let mean_ns = sampling.skipped_wait_ns / sampling.skipped_waits.max(1);
        short[bucket_of(mean_ns.min(SHORT_WAIT_NS))] += sampling.skipped_waits;
    } else {
        let mut rest =
            (rest_weight + sampling.skipped_waits).saturating_sub(sampling.imputed_waits);
        for count in short {
            let weight = *count;
            *count = rescale(rest, weight, rest_weight);
            rest -= *count;
            rest_weight -= weight;
        }
    }
    waits.truncate(waits.iter().rposition(|count| *count != 0).map_or(0, |last| last + 1));
}

/// The field that each of the kernel's sums goes into.
fn fields(totals: &SchedTotals) -> impl IntoIterator<Item = (Field, u64)> {
    [
        (Field::CpuNs, totals.cpu_ns),
        (Field::FinishedWaitNs, totals.wait_ns),
        (Field::WaitNs, totals.wait_ns),
        (Field::VoluntarySwitches, totals.voluntary_switches),
        (Field::InvoluntarySwitches, totals.involuntary_switches),
        (Field::BlameThrottledNs, totals.throttled_ns),
        (Field::BlameUnknownNs, totals.unplaced_ns),
    ]
}

fn split(words: &[u64]) -> (&SchedTotals, &[EventSums]) {
    let (sched, events) = bytemuck::cast_slice(words).split_at(size_of::<SchedTotals>());
    (bytemuck::from_bytes(sched), bytemuck::cast_slice::<u8, _>(events))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_abi::KernelRow;
    use proptest::prelude::*;

    use super::*;

    fn words(row: &KernelRow) -> &[u64] {
        bytemuck::cast_slice(&bytemuck::bytes_of(row)[..KernelRow::size_with(1)])
    }

    /// The first three buckets are short.
    const BOUNDS_NS: [u64; 4] = [1_000, 10_000, SHORT_WAIT_NS, 10_000_000];

    fn between(before: &KernelRow, after: &KernelRow) -> Usage {
        let mut delta = RowDelta::default();
        delta.add(words(before), words(after));
        delta.into_usage(&BOUNDS_NS)
    }

    fn waits_after(buckets: [u32; 4], sampling: SamplingTotals) -> Vec<u64> {
        let mut row = KernelRow::zeroed();
        row.sched.waits[..4].copy_from_slice(&buckets);
        row.sched.sampling = sampling;
        let usage = between(&KernelRow::zeroed(), &row);
        assert_eq!(usage.or_zero(Field::SkippedWaits), sampling.skipped_waits);
        usage.waits
    }

    #[test]
    fn skipped_waits_take_the_shape_of_the_samples_and_leave_the_long_ones_alone() {
        // Four samples that each stand for ten.
        let sampling =
            SamplingTotals { skipped_waits: 96, imputed_waits: 36, ..Default::default() };
        assert_eq!(waits_after([30, 0, 10, 7], sampling), [75, 0, 25, 7]);
        let sampling = SamplingTotals { skipped_waits: 0, ..sampling };
        assert_eq!(waits_after([30, 0, 10, 0], sampling), [3, 0, 1]);
    }

    #[test]
    fn what_was_reported_early_comes_off_the_wait_and_its_causes_but_not_the_histograms_sum() {
        let mut row = KernelRow::zeroed();
        row.sched.wait_ns = 8000;
        row.sched.throttled_ns = 2000;
        row.sched.early_wait_ns = 6000;
        let usage = between(&KernelRow::zeroed(), &row);
        let fields = [Field::WaitNs, Field::BlameThrottledNs, Field::FinishedWaitNs];
        assert_eq!(fields.map(|field| usage.or_zero(field)), [2000, 500, 8000]);
    }

    #[test]
    fn an_early_part_that_is_read_before_its_wait_is_kept_for_it() {
        let mut halfway = KernelRow::zeroed();
        halfway.sched.wait_ns = 100;
        halfway.sched.early_wait_ns = 6000;
        let mut after = halfway;
        after.sched.wait_ns += 8000;

        let mut first = RowDelta::default();
        first.add(words(&KernelRow::zeroed()), words(&halfway));
        let mut second = first.take_premature().unwrap();
        second.add(words(&halfway), words(&after));
        let waits_ns = [first, second].map(|delta| delta.into_usage(&BOUNDS_NS).wait_ns());
        assert_eq!(waits_ns, [0, 2100]);
    }

    #[test]
    fn with_no_sample_they_share_the_bucket_of_their_mean() {
        let sampling =
            SamplingTotals { skipped_waits: 5, skipped_wait_ns: 25_000, ..Default::default() };
        assert_eq!(waits_after([1, 0, 0, 2], sampling), [1, 5, 0, 2]);
    }

    #[test]
    fn events_are_scaled_to_the_time_between_switches_and_not_to_the_cpu_time() {
        let mut row = KernelRow::zeroed();
        row.sched.cpu_ns = 1_000;
        row.sched.held_ns = 50;
        row.events[0].totals.counted_ns = 50;
        let coverage = |row: &KernelRow| {
            let usage = between(&KernelRow::zeroed(), row);
            usage.coverage(usage.events[0])
        };
        assert_eq!(coverage(&row), 1.0);
        row.sched.sampling.skipped_cpu_ns = 950;
        assert_eq!(coverage(&row), 0.05);
        // The samples were on the CPU for half of their CPU time.
        row.sched.sampling.imputed_cpu_ns = 950;
        row.sched.sampling.imputed_held_ns = 450;
        assert_eq!(coverage(&row), 0.1);
    }

    fn sums(before: &KernelRow, after: &KernelRow) -> Vec<(u32, [u64; 2])> {
        let sums = sums_between(CgroupId(2), words(before), words(after));
        sums.into_iter().map(|(key, amounts)| (key.kind, amounts)).collect()
    }

    #[test]
    fn each_reading_has_the_longest_wait_since_the_last_even_if_it_is_shorter() {
        let mut row = KernelRow::zeroed();
        // The round and the length of each wait before a reading, and the longest that it finds.
        let readings: [(&[(u64, u64)], _); 5] = [
            (&[(0, 5), (0, 9), (0, 7)], Some(9)),
            // A wait comes between the start of the next round and the reading.
            (&[(1, 4), (2, 3)], Some(4)),
            (&[], None),
            (&[(3, 4)], Some(4)),
            (&[((1 << 16) + 1, 2)], Some(2)),
        ];
        for (waits, longest) in readings {
            let before = row;
            for &(round, wait_ns) in waits {
                row.sched.longest_waits.keep(round, wait_ns);
            }
            let expected = longest.map(|wait_ns| (SumKey::LONGEST_WAIT, [wait_ns, 0]));
            assert_eq!(sums(&before, &row), Vec::from_iter(expected));
        }
    }

    #[test]
    fn spilled_stalls_keep_their_kinds() {
        let mut before = KernelRow::zeroed();
        before.sched.spilled = SpilledStalls { amounts: [5, 5, u64::MAX, 5, 5], ended: 1 };
        let mut after = before;
        after.sched.spilled = SpilledStalls { amounts: [5, 5, 6, 5, 6], ended: 3 };
        let expected = [(SumKey::KERNEL_STALL, [7, 2]), (SumKey::OOM_KILLS, [1, 0])];
        assert_eq!(sums(&before, &after), expected);
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        /// The rows start within reach of their limits, so most cases wrap.
        #[test]
        fn readings_add_up_to_what_was_charged_even_across_a_wrap(
            headroom in 0..1_u32 << 30,
            charges in prop::collection::vec((0..1_u32 << 30, 0..WAIT_BUCKETS), 1..20),
        ) {
            let mut row = KernelRow::zeroed();
            row.sched.waits.fill(u32::MAX - headroom);
            row.sched.cpu_ns = u64::MAX - u64::from(headroom);
            row.events[0].totals.count = u64::MAX - u64::from(headroom);
            let mut total = Usage::default();
            let mut waits = vec![0; WAIT_BUCKETS];
            for &(amount, bucket) in &charges {
                let before = row;
                row.sched.waits[bucket] = row.sched.waits[bucket].wrapping_add(amount);
                row.sched.cpu_ns = row.sched.cpu_ns.wrapping_add(amount.into());
                row.events[0].totals.count = row.events[0].totals.count.wrapping_add(amount.into());
                waits[bucket] += u64::from(amount);
                total.add(&between(&before, &row));
            }
            let charged: u64 = waits.iter().sum();
            prop_assert_eq!((total.cpu_ns(), total.events[0].count), (charged, charged));
            total.waits.resize(WAIT_BUCKETS, 0);
            prop_assert_eq!(total.waits, waits);
        }
    }
}
