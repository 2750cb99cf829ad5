//! What a read of the past covered, and what it did not.

use std::collections::BTreeSet;

use cgmeter_model::{Interval, Period};

use super::HostExtent;

/// A shorter gap or overlap is not reported: an agent restarts in less.
pub const LEAST_GAP_NS: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Continuity {
    pub asked: Period,
    /// From the earliest interval that was read to the latest.
    pub read: Option<Period>,
    /// The sum of the lengths of those intervals.
    pub covered_ns: u64,
    /// Each run of intervals and damaged records that followed each other by the clock.
    pub stretches: Vec<Period>,
    /// The stretches for which nothing was stored.
    pub gaps: Vec<Period>,
    /// The stretches that were skipped because their records are damaged.
    pub damaged: Vec<Period>,
    /// Times that occur twice, because the clock was set back.
    pub repeated: Vec<Period>,
    /// The steps that the clock took while an agent ran.
    pub steps: Vec<ClockStep>,
    /// Why a file could not be read, in whole or in part.
    pub unreadable: BTreeSet<String>,
    /// The host that the intervals are from.
    pub host: Option<String>,
    /// The archive's other hosts, whose intervals were left out.
    pub other_hosts: Vec<HostExtent>,
    /// The period of the last interval or damaged record that was met.
    pub last: Option<Period>,
    /// Where that ended on the monotonic clock, if it was an interval.
    pub last_end_mono_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockStep {
    pub from_unix_ns: u64,
    pub to_unix_ns: u64,
}

impl Continuity {
    pub(super) fn new(asked: Period) -> Self {
        Self { asked, ..Self::default() }
    }

    pub(super) fn add_interval(&mut self, interval: &Interval) {
        let period = interval.period();
        if let Some(last) = self.last
            && self.last_end_mono_ns == Some(interval.span.start_mono_ns)
            && !follows(last, period)
        {
            let step =
                ClockStep { from_unix_ns: last.end_unix_ns, to_unix_ns: period.start_unix_ns };
            self.steps.push(step);
        }
        self.advance(period);
        self.last_end_mono_ns = Some(interval.span.end_mono_ns);
        self.read = Some(self.read.map_or(period, |read| read.union(period)));
        self.covered_ns = self.covered_ns.saturating_add(period.ns());
    }

    pub(super) fn add_damage(&mut self, period: Period) {
        self.advance(period);
        self.last_end_mono_ns = None;
        match self.damaged.last_mut() {
            Some(last) if last.end_unix_ns == period.start_unix_ns => *last = last.union(period),
            _ => self.damaged.push(period),
        }
    }

    /// Finds the gaps and the repeated times. That must wait for the end, as a clock that is set back
    /// can fill a gap.
    pub(super) fn finish(&mut self) {
        let Some(last) = self.last else { return };
        self.stretches.sort_by_key(|stretch| stretch.start_unix_ns);
        let mut reached_unix_ns = self.asked.start_unix_ns;
        for (index, stretch) in self.stretches.iter().enumerate() {
            let gap = Period::new(reached_unix_ns, stretch.start_unix_ns);
            // If no start was asked for, nothing is missing before the first interval.
            if gap.ns() > LEAST_GAP_NS && reached_unix_ns != 0 {
                self.gaps.push(gap);
            }
            let overlap = stretch.intersection(Period::new(0, reached_unix_ns));
            if overlap.ns() > LEAST_GAP_NS && index != 0 {
                self.repeated.push(overlap);
            }
            reached_unix_ns = reached_unix_ns.max(stretch.end_unix_ns);
        }
        let is_open_ended = self.asked.end_unix_ns >= Period::ALL.end_unix_ns;
        let rest = Period::new(reached_unix_ns, self.asked.end_unix_ns);
        // The interval in progress is no gap, even if it runs half as long again as the last.
        let in_progress_ns = last.ns() * 3 / 2;
        if !is_open_ended && rest.ns() > LEAST_GAP_NS + in_progress_ns {
            self.gaps.push(rest);
        }
    }

    fn advance(&mut self, next: Period) {
        self.last = Some(next);
        match self.stretches.last_mut() {
            Some(stretch) if follows(*stretch, next) => *stretch = stretch.union(next),
            _ => self.stretches.push(next),
        }
    }
}

fn follows(earlier: Period, later: Period) -> bool {
    earlier.end_unix_ns.abs_diff(later.start_unix_ns) <= LEAST_GAP_NS
}
