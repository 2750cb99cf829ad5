//! The intervals that a search judges together. They are kept apart while they fit in memory, and
//! are summed into one after that.

use cgmeter_model::{Interval, Row, Span};

use super::long_stretch::FavouringTotal;
use super::query::WorkloadQuery;

/// This holds some 16,000 rows.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Window {
    /// The rows of each are in the order of their keys. This is empty once there is a sum.
    intervals: Vec<Interval>,
    sum: Option<FavouringTotal>,
    start_mono_ns: Option<u64>,
    length_ns: u64,
    bytes: usize,
}

impl Window {
    pub fn length_ns(&self) -> u64 {
        self.length_ns
    }

    pub fn is_followed_by(&self, next: &Interval) -> bool {
        self.last().is_some_and(|last| last.has_schema_of(next) && last.clock == next.clock)
    }

    /// Whether the lightest workloads have been folded into one row.
    pub fn has_folded(&self) -> bool {
        self.sum.as_ref().is_some_and(|sum| sum.total.folded_count() != 0)
    }

    /// There are none once the intervals have been summed.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.intervals.iter().flat_map(|interval| &interval.rows)
    }

    /// Puts a late row back into the time in which it happened. It came with an interval of the span
    /// `next`. The row is returned if it began before the window.
    pub fn take_late_row(
        &mut self,
        late: Row,
        next: Span,
        query: Option<&WorkloadQuery>,
    ) -> Option<Row> {
        if self.start_mono_ns.is_none_or(|start_mono_ns| late.span.start_mono_ns < start_mono_ns) {
            return Some(late);
        }
        match &mut self.sum {
            Some(sum) => sum.add_late_row(late, query),
            None => {
                self.bytes += super::spread(&late, &mut self.intervals, next.start_mono_ns);
            }
        }
        None
    }

    pub fn push(&mut self, mut interval: Interval, query: Option<&WorkloadQuery>) {
        self.start_mono_ns.get_or_insert(interval.span.start_mono_ns);
        self.length_ns += interval.span.ns();
        self.bytes += interval.footprint_bytes();
        let fits = self.bytes <= MOST_BYTES || self.intervals.is_empty();
        if fits && self.sum.is_none() {
            interval.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
            self.intervals.push(interval);
            return;
        }
        let sum = self.sum.get_or_insert_default();
        for interval in self.intervals.drain(..).chain([interval]) {
            sum.add(interval, query);
        }
    }

    pub fn finish(self) -> Vec<Interval> {
        match self.sum {
            Some(sum) => Vec::from_iter(sum.total.finish()),
            None => self.intervals,
        }
    }

    fn last(&self) -> Option<&Interval> {
        match &self.sum {
            Some(sum) => sum.total.last(),
            None => self.intervals.last(),
        }
    }
}
