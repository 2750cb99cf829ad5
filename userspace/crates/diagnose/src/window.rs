//! The intervals that are judged together. They are kept apart while they fit in memory, and are
//! summed into one after that.

use cgmeter_model::{Interval, IntervalTotal, Key, LEADERS, Period, Pinned, Row, Span};

use super::query::WorkloadQuery;
use super::{MatchQuality, has_run, jobs};

/// This holds some 16,000 rows.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Window {
    /// The rows of each are in the order of their keys. This is empty once there is a sum.
    intervals: Vec<Interval>,
    sum: Option<IntervalTotal>,
    /// The workloads that are sure to keep their rows in the sum.
    pinned: Pinned,
    matches: Matches,
    start_mono_ns: Option<u64>,
    length_ns: u64,
    bytes: usize,
}

/// What the query has matched among the rows that were summed.
#[derive(Default)]
struct Matches {
    best: Option<MatchQuality>,
    /// The first workloads in which a process matched. A sum may no longer name that process.
    by_process: Vec<Key>,
    /// The time of the last interval.
    seen: Period,
}

impl Window {
    pub fn keeping(pinned: Pinned) -> Self {
        Self { pinned, ..Self::default() }
    }

    pub fn length_ns(&self) -> u64 {
        self.length_ns
    }

    pub fn is_summed(&self) -> bool {
        self.sum.is_some()
    }

    /// How many of the lightest workloads have been folded into one row.
    pub fn folded_count(&self) -> u64 {
        self.sum.as_ref().map_or(0, IntervalTotal::folded_count)
    }

    /// The workloads that must be kept, if one that matters was folded early on.
    pub fn leaders_to_sum_again(&self) -> Option<Pinned> {
        self.sum.as_ref()?.leaders_to_sum_again()
    }

    /// The summed workloads that had a process with the query for its id or name.
    pub fn matched_by_process(&self) -> &[Key] {
        &self.matches.by_process
    }

    /// There are none once the intervals have been summed.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.intervals.iter().flat_map(|interval| &interval.rows)
    }

    pub fn last(&self) -> Option<&Interval> {
        match &self.sum {
            Some(sum) => sum.last(),
            None => self.intervals.last(),
        }
    }

    /// The part of a late row that is from before the window.
    pub fn part_before(&self, late: Row) -> Option<Row> {
        match self.start_mono_ns {
            Some(end_mono_ns) if end_mono_ns < late.span.end_mono_ns => {
                let is_earlier = late.span.start_mono_ns < end_mono_ns;
                let part = is_earlier.then(|| late.within(Span { end_mono_ns, ..late.span }))??;
                Some(Row { ended: false, ..part })
            }
            _ => Some(late),
        }
    }

    /// Puts a late row back into the time in which it happened, as far as the window has that. It came
    /// with an interval of the span `next`.
    pub fn add_late_row(&mut self, late: &Row, next: Span, query: Option<&WorkloadQuery>) {
        let Some(start_mono_ns) = self.start_mono_ns else { return };
        let Some(sum) = &mut self.sum else {
            self.bytes += spread(late, &mut self.intervals, next.start_mono_ns);
            return;
        };
        let start_mono_ns = start_mono_ns.max(late.span.start_mono_ns);
        if let Some(part) = late.within(Span { start_mono_ns, ..late.span }) {
            sum.add_late_row(Row { ended: late.ended, ..part }, self.matches.is_best(late, query));
        }
    }

    /// Its late rows must have been taken out.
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
        let sum = self.sum.get_or_insert_with(|| IntervalTotal::keeping(self.pinned.clone()));
        for interval in self.intervals.drain(..).chain([interval]) {
            self.matches.seen = interval.period();
            sum.add_favouring(interval, |row| self.matches.is_best(row, query));
        }
    }

    /// The intervals to judge, with their brief jobs gathered.
    pub fn finish(self, query: Option<&WorkloadQuery>) -> Vec<Interval> {
        let mut intervals = match self.sum {
            Some(sum) => Vec::from_iter(sum.finish()),
            None => self.intervals,
        };
        let seen = intervals.last().map(Interval::period).unwrap_or_default();
        let is_asked_about =
            |row: &Row| query.is_some_and(|query| try_on(query, row, seen).is_some());
        jobs::gather(&mut intervals, is_asked_about);
        intervals
    }
}

impl Matches {
    /// Whether the query means this row, and no earlier one better.
    fn is_best(&mut self, row: &Row, query: Option<&WorkloadQuery>) -> bool {
        let Some(query) = query else { return false };
        let Some(quality) = try_on(query, row, self.seen) else { return false };
        let key = &row.workload.key;
        let has_process =
            row.details.processes.iter().any(|process| process.is_called(&query.text));
        if has_process && self.by_process.len() < LEADERS && !self.by_process.contains(key) {
            self.by_process.push(key.clone());
        }
        self.best = self.best.max(Some(quality));
        self.best == Some(quality)
    }
}

fn try_on(query: &WorkloadQuery, row: &Row, seen: Period) -> Option<MatchQuality> {
    let found = query.try_on(&row.workload, has_run(row), &row.details.processes, seen)?;
    Some(found.quality)
}

/// Puts late usage back into the intervals in which it happened. It came with one that began at
/// `next_mono_ns`, and those of an earlier boot have another clock. Returns about how much memory
/// the new rows take.
fn spread(late: &Row, intervals: &mut [Interval], mut next_mono_ns: u64) -> usize {
    let mut bytes = late.workload.path_bytes();
    for Interval { rows, span, .. } in intervals.iter_mut().rev() {
        if span.end_mono_ns > next_mono_ns || span.end_mono_ns <= late.span.start_mono_ns {
            break;
        }
        let at = rows.partition_point(|row| row.workload.key <= late.workload.key);
        let ends_here = late.ended && late.span.end_mono_ns <= span.end_mono_ns;
        rows.splice(at..at, late.within(*span).map(|part| Row { ended: ends_here, ..part }));
        next_mono_ns = span.start_mono_ns;
        bytes += late.footprint_bytes();
    }
    bytes
}
