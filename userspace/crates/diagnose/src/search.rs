//! Searches a long period for the times at which workloads were held back. It judges one window after
//! another, and keeps only the verdicts, so its memory does not grow with the period.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cgmeter_model::{Field, Interval, Key, LEADERS, Period, Row, Workload};
use foldhash::HashMap;

use super::evidence::harm_ns;
use super::incidents::{Incidents, Onset};
use super::judge::{Judge, Judged, may_be_held_back};
use super::query::WorkloadQuery;
use super::subject::{Subject, worst_first};
use super::window::Window;
use super::{Answer, Candidate, Coverage, NoDiagnosis, Searched, Severity, Usual};

/// Past twice this, only the worst subjects are kept.
const MOST_SUBJECTS: usize = 2000;

/// A subject counts as one more for each this many bytes of its path, which it holds several times.
const PATH_BYTES_PER_SUBJECT: usize = 512;

/// The most workloads of which to remember whether the query means them. They count as subjects do.
const MOST_REMEMBERED: usize = 20_000;

#[derive(Default)]
pub struct Search {
    /// `None` asks about the whole host.
    query: Option<WorkloadQuery>,
    window_ns: u64,
    window: Window,
    /// The number of the last window that was judged.
    window_number: u64,
    usual: Usual,
    incidents: Incidents,
    subjects: Vec<Subject>,
    /// The size of `subjects` by [`size_of_subject`], now and after some were last forgotten.
    subjects_size: usize,
    subjects_size_kept: usize,
    /// Positions in `subjects`.
    by_id: HashMap<String, usize>,
    by_workload: HashMap<Arc<Workload>, Option<usize>>,
    by_workload_size: usize,
    coverage: Option<Coverage>,
    busiest: Vec<Arc<Workload>>,
    /// Whether the mildest subjects, episodes or incidents have had to go.
    pub has_forgotten: bool,
    /// How many of those subjects had been held back. One that returns can count again.
    pub forgotten_count: u64,
    /// Whether a window had so many workloads that the lightest were not judged.
    pub has_folded: bool,
    /// The latest start of an incident.
    pub onset: Option<Onset>,
}

impl Search {
    /// `usual` is that at the start of the period. The search goes on learning.
    pub fn new(query: Option<&str>, window: Duration, usual: Usual) -> Self {
        let query = query.map(WorkloadQuery::new);
        Self { query, window_ns: window.as_nanos() as u64, usual, ..Self::default() }
    }

    pub fn add_interval(&mut self, mut interval: Interval) {
        Coverage::extend(&mut self.coverage, &interval);
        if self.subjects.is_empty()
            && let Some(busiest) = super::busiest(&interval)
        {
            self.busiest = busiest;
        }
        for late in std::mem::take(&mut interval.late_rows) {
            self.window.add_late_row(&late, interval.span, self.query.as_ref());
            if let Some(earlier) = self.window.part_before(late) {
                self.judge_alone(earlier, &interval);
            }
        }
        let is_full = self.window.length_ns() + interval.span.ns() / 2 > self.window_ns;
        let follows =
            |last: &Interval| last.has_schema_of(&interval) && last.clock == interval.clock;
        if is_full || !self.window.last().is_some_and(follows) {
            self.end_window();
        }
        self.window.push(interval, self.query.as_ref());
    }

    /// Judges the intervals that have not been. It must be called after the last.
    pub fn end_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        self.has_folded |= window.folded_count() != 0;
        let intervals = window.finish(self.query.as_ref());
        let Some(last) = intervals.last() else { return };
        let judged = self.judge(&intervals);
        self.window_number += 1;
        for at in judged {
            let subject = &mut self.subjects[at];
            if subject.candidate.rows(last).any(|row| !row.ended) {
                subject.running_in = Some(self.window_number);
            }
        }
        for interval in &intervals {
            self.usual.learn(interval);
        }
    }

    /// The workloads that may yet be among the diagnoses.
    pub fn followed(&self) -> impl Iterator<Item = &Key> {
        let unjudged = self.window.rows().filter(|row| may_be_held_back(row));
        let workloads = self.subjects.iter().map(|subject| &subject.candidate.workload);
        workloads.chain(unjudged.map(|row| &row.workload)).map(|workload| &workload.key)
    }

    /// Each workload is diagnosed in its worst window. With a query that is only the one that it means,
    /// and of its restarts and replicas the one that fared worst.
    pub fn conclude(self) -> Result<Answer, NoDiagnosis> {
        let mut coverage = self.coverage.ok_or(NoDiagnosis::NoIntervals)?;
        coverage.is_searched = true;
        let mut subjects = self.subjects;
        let mut other_matches = Vec::new();
        if let Some(WorkloadQuery { text: query, .. }) = self.query {
            let best = subjects.iter().map(|subject| subject.candidate.quality).max();
            subjects.retain(|subject| Some(subject.candidate.quality) == best);
            if !Candidate::are_one_family(subjects.iter().map(|subject| &subject.candidate)) {
                let candidates = subjects.into_iter().map(|subject| subject.candidate).collect();
                return Err(NoDiagnosis::Ambiguous { query, candidates });
            }
            subjects.sort_by_key(|subject| subject.worst_rank);
            let Some(mut worst) = subjects.pop() else {
                let searched = if coverage.has_overflow {
                    Searched::OutsideOverflow
                } else {
                    Searched::Active
                };
                return Err(NoDiagnosis::NotFound { query, searched, busiest: self.busiest });
            };
            other_matches =
                worst.candidate.other_titles(subjects.iter().map(|other| &other.candidate));
            worst.episodes.extend(subjects.into_iter().flat_map(|other| other.episodes));
            subjects = vec![worst];
        }
        let mut diagnoses = Vec::new();
        for Subject { worst, episodes, .. } in subjects {
            let Some(mut diagnosis) = worst else { continue };
            diagnosis.episodes = worst_first(episodes);
            diagnosis.other_matches.clone_from(&other_matches);
            diagnosis.coverage = coverage.clone();
            diagnoses.push(*diagnosis);
        }
        diagnoses.sort_by_key(|diagnosis| Reverse(diagnosis.severity()));
        Ok(Answer { diagnoses, incidents: self.incidents.finish(), coverage })
    }

    /// Judges a late row from before the window, which came with `interval`.
    fn judge_alone(&mut self, late: Row, interval: &Interval) {
        let mut alone = Interval {
            span: late.span,
            clock: interval.clock,
            schema: interval.schema.clone(),
            rows: vec![late],
            ..Interval::default()
        };
        alone.health.measures_stalls = interval.health.measures_stalls;
        alone.health.cpus = interval.health.cpus;
        self.judge(&[alone]);
    }

    /// Returns the positions of the subjects that it judged.
    fn judge(&mut self, window: &[Interval]) -> Vec<usize> {
        let Some(coverage) = self.coverage.clone() else { return Vec::new() };
        self.forget_the_mildest();
        let usual = std::mem::take(&mut self.usual);
        let judge = Judge::new(window, &usual, self.window_ns);
        let mut positions = Vec::new();
        if self.query.is_some() {
            let period = judge.period();
            let rows = window.iter().flat_map(|interval| &interval.rows);
            positions
                .extend(BTreeSet::from_iter(rows.filter_map(|row| self.match_of(row, period))));
            for &at in &positions {
                let judged = judge.subject(self.subjects[at].candidate.clone());
                self.add_verdict(at, &judge, &judged, &coverage);
            }
        } else {
            let held_back = judge.host();
            let onset = self.incidents.add_window(&judge, &held_back, &coverage);
            self.onset = onset.or(self.onset.take());
            self.has_forgotten |= self.incidents.has_forgotten;
            for judged in &held_back {
                let at = self.register(judged.subject.clone(), &judged.subject.workload.key);
                self.add_verdict(at, &judge, judged, &coverage);
                positions.push(at);
            }
        }
        self.usual = usual;
        positions
    }

    fn add_verdict(&mut self, at: usize, judge: &Judge<'_>, judged: &Judged, coverage: &Coverage) {
        let Judged { evidence, causes, .. } = judged;
        let subject = &mut self.subjects[at];
        let period = judge.period();
        if let Some(cause) = causes.first() {
            self.has_forgotten |= subject.add_episode(period, cause, evidence.oom_kills());
        }
        // For a healthy workload, the window of interest is the one in which it came nearest to trouble.
        let trouble_ns =
            harm_ns(&evidence.total).saturating_add(evidence.total.usage.or_zero(Field::CausedNs));
        // A window that a restart cut short must not win by a moment's luck.
        let length_ns = period.ns().max(self.window_ns).max(1);
        let severity = Severity::of(causes, evidence)
            .regardless_of_the_past()
            .scaled(period.ns() as f64 / length_ns as f64);
        let rank = (severity, (1e9 * trouble_ns as f64 / length_ns as f64) as u64);
        if subject.worst.is_none() || rank > subject.worst_rank {
            let mut diagnosis = judge.diagnose(judged, coverage);
            if self.query.is_some() {
                judge.add_victims(&mut diagnosis);
            }
            subject.worst = Some(diagnosis.into());
            subject.worst_rank = rank;
        }
    }

    /// The position of the subject that the row belongs to, if the query may mean it.
    fn match_of(
        &mut self,
        row @ Row { workload, details, .. }: &Row,
        seen: Period,
    ) -> Option<usize> {
        let query = self.query.as_ref().filter(|_| super::is_present(row))?;
        let has_run = super::has_run(row);
        let has_process = details.processes.iter().any(|process| process.is_called(&query.text));
        if has_run
            && !has_process
            && let Some(known) = self.by_workload.get(workload)
        {
            return *known;
        }
        let candidate = query.try_on(workload, has_run, &details.processes, seen);
        let at = candidate.map(|candidate| self.register(candidate, &workload.key));
        // A match can get better once it has run.
        if has_run {
            self.remember(workload, at);
        }
        at
    }

    fn remember(&mut self, workload: &Arc<Workload>, at: Option<usize>) {
        if self.by_workload_size > MOST_REMEMBERED {
            self.forget_the_matches();
        }
        if self.by_workload.insert(workload.clone(), at).is_none() {
            self.by_workload_size += size_of_subject(workload);
        }
    }

    fn forget_the_matches(&mut self) {
        self.by_workload.clear();
        self.by_workload_size = 0;
    }

    fn register(&mut self, candidate: Candidate, member: &Key) -> usize {
        let quality = candidate.quality;
        let at = *self.by_id.entry(candidate.id.clone()).or_insert_with(|| {
            self.subjects_size += size_of_subject(&candidate.workload);
            self.subjects.push(Subject::new(candidate));
            self.subjects.len() - 1
        });
        let known = &mut self.subjects[at].candidate;
        known.quality = known.quality.max(quality);
        known.members.insert(member.clone());
        at
    }

    /// Keeps the subjects with the worst windows, then those that have lost most in all, and any that
    /// still runs, as its losses may yet add up.
    fn forget_the_mildest(&mut self) {
        let full_size = (2 * MOST_SUBJECTS).max(self.subjects_size_kept + MOST_SUBJECTS / 2);
        if self.subjects_size <= full_size {
            return;
        }
        let mut rest = std::mem::take(&mut self.subjects);
        self.subjects_size = 0;
        rest.sort_by_cached_key(|subject| Reverse((subject.candidate.quality, subject.worst_rank)));
        self.keep_up_to(MOST_SUBJECTS, &mut rest);
        rest.sort_by_cached_key(|subject| Reverse((subject.candidate.quality, subject.lost_ns())));
        self.keep_up_to(MOST_SUBJECTS + LEADERS, &mut rest);
        for subject in rest {
            if subject.running_in == Some(self.window_number) {
                self.keep(subject);
            } else if subject.worst_rank.0.is_held_back() {
                self.has_forgotten = true;
                self.forgotten_count += 1;
            }
        }
        self.subjects_size_kept = self.subjects_size;
        self.by_id =
            self.subjects.iter().map(|subject| subject.candidate.id.clone()).zip(0..).collect();
        self.forget_the_matches();
    }

    /// Keeps the first of `ranked`, until the subjects have this size.
    fn keep_up_to(&mut self, size: usize, ranked: &mut Vec<Subject>) {
        let mut ranked_subjects = std::mem::take(ranked).into_iter();
        while self.subjects_size < size
            && let Some(subject) = ranked_subjects.next()
        {
            self.keep(subject);
        }
        ranked.extend(ranked_subjects);
    }

    fn keep(&mut self, subject: Subject) {
        self.subjects_size += size_of_subject(&subject.candidate.workload);
        self.subjects.push(subject);
    }
}

fn size_of_subject(workload: &Workload) -> usize {
    1 + workload.path_bytes() / PATH_BYTES_PER_SUBJECT
}
