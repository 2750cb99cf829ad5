//! What a read of the past covered, and what it did not.

use std::collections::BTreeSet;

use cgmeter_model::Period;

/// A shorter gap or overlap is not reported: an agent restarts in less.
const LEAST_GAP_NS: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Continuity {
    pub asked: Period,
    /// From the earliest interval that was read to the latest.
    pub read: Option<Period>,
    /// The sum of the lengths of those intervals.
    pub covered_ns: u64,
    /// The stretches for which nothing was stored.
    pub gaps: Vec<Period>,
    /// The stretches that were skipped because their records are damaged.
    pub damaged: Vec<Period>,
    /// Times that occur twice, because the clock was set back.
    pub repeated: Vec<Period>,
    /// Why a file could not be read, in whole or in part.
    pub unreadable: BTreeSet<String>,
    /// The period of the last interval or damaged record that was met.
    pub last: Option<Period>,
}

impl Continuity {
    pub(super) fn new(asked: Period) -> Self {
        Self { asked, ..Self::default() }
    }

    pub(super) fn add_interval(&mut self, period: Period) {
        self.advance(period);
        self.read = Some(self.read.map_or(period, |read| read.union(period)));
        self.covered_ns = self.covered_ns.saturating_add(period.ns());
    }

    pub(super) fn add_damage(&mut self, period: Period) {
        self.advance(period);
        match self.damaged.last_mut() {
            Some(last) if last.end_unix_ns == period.start_unix_ns => *last = last.union(period),
            _ => self.damaged.push(period),
        }
    }

    /// Notes the gap between the last interval and the end that was asked for, if there is one.
    pub(super) fn finish(&mut self) {
        let Some(last) = self.last else { return };
        let is_open_ended = self.asked.end_unix_ns >= Period::ALL.end_unix_ns;
        if is_open_ended {
            return;
        }
        let end_unix_ns = self.read.map_or(0, |read| read.end_unix_ns).max(last.end_unix_ns);
        let rest = Period::new(end_unix_ns, self.asked.end_unix_ns);
        // The interval in progress is no gap, even if it runs half as long again as the last.
        let in_progress_ns = last.ns() * 3 / 2;
        if rest.ns() > LEAST_GAP_NS + in_progress_ns {
            self.gaps.push(rest);
        }
    }

    /// Notes any gap or overlap between the last period and `next`.
    fn advance(&mut self, next: Period) {
        let expected_start_unix_ns = match self.last.replace(next) {
            Some(last) => {
                let overlap = Period::new(next.start_unix_ns, last.end_unix_ns);
                if overlap.ns() > LEAST_GAP_NS {
                    self.repeated.push(overlap);
                }
                last.end_unix_ns
            }
            // No start was asked for, so nothing is missing before the first interval.
            None if self.asked.start_unix_ns == 0 => return,
            None => self.asked.start_unix_ns,
        };
        let gap = Period::new(expected_start_unix_ns, next.start_unix_ns);
        if gap.ns() > LEAST_GAP_NS {
            self.gaps.push(gap);
        }
    }
}
