//! Each workload's time by state, and its waits by length, over equal parts of an axis of time.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use cgmeter_model::{Interval, Key, Period, Row, TimeAxis, rescale};
use foldhash::HashMap;

use super::State;

pub const PARTS: usize = 120;

/// One more group has the waits above the last.
pub const WAIT_BOUNDS_NS: [u64; 6] =
    [10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

pub struct Timelines {
    pub axis: TimeAxis,
    /// The length of the intervals that each part stands for.
    covered_ns: [u64; PARTS],
    /// Only the parts in which a workload did something, as most on a busy host live briefly.
    workloads: HashMap<Key, BTreeMap<usize, TimelinePart>>,
}

/// Sums while they are gathered, and then amounts a second.
#[derive(Clone, Copy, Default)]
pub struct TimelinePart {
    /// In the order of [`State::all`].
    pub seconds: [f32; State::COUNT],
    pub waits: [f32; WAIT_BOUNDS_NS.len() + 1],
}

impl Timelines {
    pub fn new(axis: impl Into<TimeAxis>) -> Self {
        Self { axis: axis.into(), covered_ns: [0; PARTS], workloads: HashMap::default() }
    }

    pub fn add_interval(&mut self, interval: &Interval) {
        let parts = self.parts_of(interval.period());
        self.covered_ns[parts].iter_mut().for_each(|ns| *ns += interval.span.ns());
        for row @ Row { usage, details, span, .. } in
            interval.all_rows().filter(|it| it.workload.path().is_some())
        {
            let blocked_ns = details.findings.as_ref().map_or(0, |it| it.blocked_ns);
            let blocked_ns = rescale(blocked_ns, span.ns(), interval.health.looked_ns);
            let waits = interval.schema.buckets.regroup(&usage.waits, &WAIT_BOUNDS_NS);
            let parts =
                self.parts_of(Period::before(interval.clock.unix_ns(span.end_mono_ns), span.ns()));
            let sums = self.workloads.entry(row.workload.key.clone()).or_default();
            for part in parts {
                // Only a late row can be longer than what a part covers.
                let (weight, sums) = (
                    row.share(self.covered_ns[part]).min(1.0) as f32,
                    sums.entry(part).or_default(),
                );
                for (sum, state) in sums.seconds.iter_mut().zip(State::all()) {
                    *sum += weight * state.time_in(usage, blocked_ns) as f32 / 1e9;
                }
                sums.waits
                    .iter_mut()
                    .zip(&waits)
                    .for_each(|(sum, count)| *sum += weight * *count as f32);
            }
        }
    }

    /// `None` for a part of which nothing is known.
    pub fn of(&self, key: &Key) -> [Option<TimelinePart>; PARTS] {
        std::array::from_fn(|part| {
            let covered_s =
                Some(self.covered_ns[part] as f32 / 1e9).filter(|seconds| *seconds > 0.0)?;
            let TimelinePart { seconds, waits } =
                self.workloads.get(key).and_then(|it| it.get(&part)).copied().unwrap_or_default();
            Some(TimelinePart {
                seconds: seconds.map(|it| it / covered_s),
                waits: waits.map(|it| it / covered_s),
            })
        })
    }

    /// A period that is longer than a part stands for each whose middle it holds.
    fn parts_of(&self, period: Period) -> RangeInclusive<usize> {
        let part = |unix_ns| self.axis.part_with(unix_ns, PARTS);
        let half_ns = self.axis.ns() / PARTS as u64 / 2;
        let middle = part(period.middle_unix_ns());
        part(period.start_unix_ns + half_ns).min(middle)
            ..=part(period.end_unix_ns.saturating_sub(half_ns)).max(middle)
    }
}
