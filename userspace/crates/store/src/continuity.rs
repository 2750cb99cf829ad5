//! What a read of the past covered, and what it did not.

use std::collections::BTreeSet;

use cgmeter_model::Period;

/// A shorter gap or overlap is not reported: an agent restarts in less.
const LEAST_GAP_NS: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Continuity {
    pub asked: Period,
    /// From the earliest interval that was read to the latest, and the sum of their lengths.
    pub read: Option<Period>,
    pub covered_ns: u64,
    /// Stretches of which there is nothing, and those that were skipped for damage.
    pub gaps: Vec<Period>,
    pub damaged: Vec<Period>,
    /// Times that occur twice, because the clock was set back.
    pub repeated: Vec<Period>,
    /// Why a file could not be read, in whole or in part.
    pub unreadable: BTreeSet<String>,
    /// The last interval, or damaged record.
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
        match self.damaged.last_mut().filter(|last| last.end_unix_ns == period.start_unix_ns) {
            Some(last) => *last = last.union(period),
            None => self.damaged.push(period),
        }
    }

    pub(super) fn finish(&mut self) {
        let Some(last) = self.last.filter(|_| self.asked.end_unix_ns < Period::ALL.end_unix_ns)
        else {
            return;
        };
        let end_unix_ns = self.read.map_or(0, |read| read.end_unix_ns).max(last.end_unix_ns);
        let rest = Period::new(end_unix_ns, self.asked.end_unix_ns);
        // The interval in progress is no gap.
        self.gaps.extend((rest.ns() > LEAST_GAP_NS + last.ns() * 3 / 2).then_some(rest));
    }

    fn advance(&mut self, next: Period) {
        let asked_start = Some(self.asked.start_unix_ns).filter(|start| *start != 0);
        let last_end = self.last.replace(next).map(|last| last.end_unix_ns);
        if let Some(end) = last_end.or(asked_start) {
            let gap = Period::new(end, next.start_unix_ns);
            self.gaps.extend((gap.ns() > LEAST_GAP_NS).then_some(gap));
        }
        if let Some(end) = last_end {
            let repeated = Period::new(next.start_unix_ns, end);
            self.repeated.extend((repeated.ns() > LEAST_GAP_NS).then_some(repeated));
        }
    }
}
