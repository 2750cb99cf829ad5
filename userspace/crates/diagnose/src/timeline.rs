//! Each workload's time by state, and its waits by length, over equal parts of an axis of time.

use std::ops::RangeInclusive;

use cgmeter_model::{Interval, Key, Period, Pinned, Row, Shortlist, TimeAxis};
use foldhash::HashSet;

use super::State;
use super::evidence::blocked_ns;
use super::judge::may_be_held_back;

pub const PARTS: usize = 120;

/// One more group has the waits above the last.
pub const WAIT_BOUNDS_NS: [u64; 6] =
    [10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

/// The room for the timelines of workloads that have stopped. It holds some 30,000 brief ones.
const ROOM_BYTES: usize = 8 << 20;

pub struct Timelines {
    pub axis: TimeAxis,
    /// The length of the intervals that each part stands for.
    covered_ns: [u64; PARTS],
    /// Only the parts in which a workload did something, as most on a busy host live briefly.
    /// They are in the order of their positions.
    workloads: Shortlist<Key, Vec<(usize, TimelinePart)>>,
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
        Self {
            axis: axis.into(),
            covered_ns: [0; PARTS],
            workloads: Shortlist::new(ROOM_BYTES, Pinned::default()),
        }
    }

    pub fn add_interval(&mut self, interval: &Interval) {
        self.workloads.start_interval();
        let parts = self.parts_of(interval.period());
        self.covered_ns[parts].iter_mut().for_each(|ns| *ns += interval.span.ns());
        for row @ Row { usage, span, .. } in
            interval.all_rows().filter(|it| it.workload.path().is_some())
        {
            if !may_be_held_back(row) && self.workloads.drop_at_once(&row.workload.key, row) {
                continue;
            }
            let blocked_ns = blocked_ns(row, interval);
            let waits = interval.schema.buckets.regroup(&usage.waits, &WAIT_BOUNDS_NS);
            let parts =
                self.parts_of(Period::before(interval.clock.unix_ns(span.end_mono_ns), span.ns()));
            let entry = self.workloads.entry_for(&row.workload.key, row, Vec::new);
            for part in parts {
                // Only a late row can be longer than what a part covers.
                let weight = row.share(self.covered_ns[part]).min(1.0) as f32;
                let sums = sums_at(&mut entry.value, part);
                for (sum, state) in sums.seconds.iter_mut().zip(State::all()) {
                    *sum += weight * state.time_in(usage, blocked_ns) as f32 / 1e9;
                }
                sums.waits
                    .iter_mut()
                    .zip(&waits)
                    .for_each(|(sum, count)| *sum += weight * *count as f32);
            }
            let parts_bytes = entry.value.capacity() * size_of::<(usize, TimelinePart)>();
            entry.bytes = parts_bytes + row.workload.path_bytes();
        }
    }

    /// Forgets some timelines if there are too many. Those that `may_be_shown` gives are the last to go.
    pub fn make_room<'a, Keys: Iterator<Item = &'a Key>>(
        &mut self,
        may_be_shown: impl FnOnce() -> Keys,
    ) {
        if self.workloads.is_full() {
            let favoured = HashSet::from_iter(may_be_shown());
            for (key, entry) in self.workloads.entries_mut() {
                entry.is_favoured = favoured.contains(key);
            }
            self.workloads.drop_lightest();
        }
    }

    /// If a part of one of these timelines has been forgotten, it empties itself and returns true.
    /// They are whole once the same intervals have been added again.
    pub fn start_again_for(&mut self, shown: &[&Key]) -> bool {
        let is_lacking = shown.iter().any(|key| !self.workloads.is_whole(key));
        if is_lacking {
            self.covered_ns = [0; PARTS];
            self.workloads = Shortlist::new(ROOM_BYTES, Pinned::of(shown));
        }
        is_lacking
    }

    /// `None` for a part of which nothing is known.
    pub fn of(&self, key: &Key) -> [Option<TimelinePart>; PARTS] {
        let known = self.workloads.get(key).map_or(&[][..], Vec::as_slice);
        std::array::from_fn(|part| {
            let covered_s =
                Some(self.covered_ns[part] as f32 / 1e9).filter(|seconds| *seconds > 0.0)?;
            let found = known.binary_search_by_key(&part, |(position, _)| *position);
            let TimelinePart { seconds, waits } = found.map(|at| known[at].1).unwrap_or_default();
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

fn sums_at(parts: &mut Vec<(usize, TimelinePart)>, position: usize) -> &mut TimelinePart {
    let at =
        parts.binary_search_by_key(&position, |(position, _)| *position).unwrap_or_else(|at| {
            // Most workloads have one part, and a vector would start with room for four.
            if parts.is_empty() {
                parts.reserve_exact(1);
            }
            parts.insert(at, (position, TimelinePart::default()));
            at
        });
    &mut parts[at].1
}
