//! A stretch that is too long, or has too many workloads, to keep interval by interval. It is summed
//! into one interval, in bounded memory, and that is diagnosed.

use std::cmp::Reverse;

use cgmeter_model::{Field, Interval, IntervalTotal, Key, LEADERS, Period, Pinned, Row};

use super::query::WorkloadQuery;
use super::{Diagnoser, MatchQuality, Searched, has_run, is_troubled};

pub struct LongStretch {
    query: Option<WorkloadQuery>,
    /// The stretch is the run of intervals around this time that can be added up, within the period.
    unix_ns: u64,
    period: Period,
    pinned: Pinned,
    sum: FavouringTotal,
    /// Whether that run has ended.
    is_complete: bool,
    /// What the intervals had rows for. The sum folds rows too, but only after they were tried.
    searched: Searched,
}

/// A sum of intervals in which the workloads that a query means keep their own rows.
#[derive(Default)]
pub struct FavouringTotal {
    pub total: IntervalTotal,
    matches: Matches,
}

#[derive(Default)]
struct Matches {
    best: Option<MatchQuality>,
    /// The first workloads in which a process matched. A sum may no longer name that process.
    by_process: Vec<Key>,
    /// The time of the last interval.
    seen: Period,
}

impl LongStretch {
    /// Takes over the question of a diagnoser that [is full](Diagnoser::is_full). The intervals must
    /// be added from the start.
    pub fn new(full: Diagnoser, unix_ns: u64, period: Period) -> Self {
        Self {
            query: full.query,
            unix_ns,
            period,
            pinned: Pinned::default(),
            sum: FavouringTotal::default(),
            is_complete: false,
            searched: Searched::Active,
        }
    }

    pub fn add_interval(&mut self, interval: Interval) {
        let own = interval.period();
        if !self.period.contains(own.middle_unix_ns()) && !own.contains(self.unix_ns) {
            return;
        }
        let joins = self.sum.total.last().is_none_or(|last| {
            let runs_forward =
                last.clock == interval.clock || last.end_unix_ns() <= own.start_unix_ns;
            last.has_schema_of(&interval) && runs_forward
        });
        if !joins || self.is_complete {
            if own.start_unix_ns > self.unix_ns {
                self.is_complete = true;
                return;
            }
            self.clear();
        }
        if super::has_overflow(&interval) {
            self.searched = Searched::OutsideOverflow;
        }
        self.sum.add(interval, self.query.as_ref());
    }

    /// If a workload that matters was folded early on, it empties itself and returns true. The same
    /// intervals must then be added again.
    pub fn start_again(&mut self) -> bool {
        let Some(leaders) = self.sum.total.leaders_to_sum_again() else { return false };
        self.pinned = leaders;
        self.clear();
        true
    }

    /// How many workloads have no row of their own.
    pub fn folded_count(&self) -> u64 {
        self.sum.total.folded_count()
    }

    pub fn into_diagnoser(self) -> Diagnoser {
        let mut diagnoser = Diagnoser { query: self.query, ..Diagnoser::new(None) };
        if let Some(query) = &mut diagnoser.query {
            query.process_workloads.extend(self.sum.matches.by_process);
        }
        let Some(sum) = self.sum.total.finish() else { return diagnoser };
        // A brief workload loses only a tiny share of a long stretch, so it is picked by its rank.
        let loss = |Row { usage, .. }: &Row| {
            (usage.or_zero(Field::OomKills), usage.wait_ns().saturating_add(usage.stall_ns()))
        };
        let mut ranked =
            Vec::from_iter(sum.rows.iter().filter(|row| row.workload.path().is_some()));
        ranked.sort_by_cached_key(|row| Reverse(loss(row)));
        let most_delayed = ranked.iter().take(LEADERS).map(|row| row.workload.key.clone());
        let most_delayed = foldhash::HashSet::from_iter(most_delayed);
        let is_subject = |row: &Row| {
            most_delayed.contains(&row.workload.key) || (!row.ended && is_troubled(row))
        };
        diagnoser.add_judging(sum, &is_subject);
        diagnoser.searched = self.searched;
        diagnoser
    }

    fn clear(&mut self) {
        let total = IntervalTotal::keeping(self.pinned.clone());
        self.sum = FavouringTotal { total, ..FavouringTotal::default() };
        self.is_complete = false;
    }
}

impl FavouringTotal {
    pub fn add(&mut self, interval: Interval, query: Option<&WorkloadQuery>) {
        self.matches.seen = interval.period();
        self.total.add_favouring(interval, |row| self.matches.is_best(row, query));
    }

    /// The row must have happened within the intervals that have been added.
    pub fn add_late_row(&mut self, late: Row, query: Option<&WorkloadQuery>) {
        let is_favoured = self.matches.is_best(&late, query);
        self.total.add_late_row(late, is_favoured);
    }
}

impl Matches {
    /// Whether the query means this row, and no earlier one better.
    fn is_best(&mut self, row: &Row, query: Option<&WorkloadQuery>) -> bool {
        let Some(query) = query else { return false };
        let Row { workload, details, .. } = row;
        let Some(found) = query.try_on(workload, has_run(row), &details.processes, self.seen)
        else {
            return false;
        };
        let has_process = details.processes.iter().any(|process| process.is_called(&query.text));
        if has_process
            && self.by_process.len() < LEADERS
            && !self.by_process.contains(&workload.key)
        {
            self.by_process.push(workload.key.clone());
        }
        self.best = self.best.max(Some(found.quality));
        self.best == Some(found.quality)
    }
}
