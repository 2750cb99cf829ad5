//! Searches a long period for the times at which workloads were held back. It judges one window after
//! another, and keeps only the verdicts, so its memory does not grow with the period.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cgmeter_model::{Interval, Key, LEADERS, Period, Row, WallClock, Workload};
use foldhash::HashMap;

use super::evidence::harm_ns;
use super::query::WorkloadQuery;
use super::subject::{Subject, WorstWindow, worst_first};
use super::window::Window;
use super::{
    Candidate, Cause, Coverage, Diagnosis, Evidence, NoDiagnosis, Searched, Verdict, parties,
};

/// An episode goes on across this many windows of calm.
const CALM_WINDOWS: u64 = 3;

/// Past twice this, only the worst subjects are kept.
const MOST_SUBJECTS: usize = 2000;

/// A subject counts as one more for each this many bytes of its path, which it holds several times.
const PATH_BYTES_PER_SUBJECT: usize = 512;

/// The most workloads of which to remember whether the query means them. They count as subjects do.
const MOST_REMEMBERED: usize = 20_000;

#[derive(Default)]
pub struct EpisodeFinder {
    /// `None` asks about the whole host.
    query: Option<WorkloadQuery>,
    window_ns: u64,
    window: Window,
    /// The number of the last window that was judged.
    window_number: u64,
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
    /// Whether the mildest subjects or episodes have had to go.
    pub has_forgotten: bool,
    /// How many of those subjects had been held back. One that returns can count again.
    pub forgotten_count: u64,
    /// Whether a window had so many workloads that the lightest were not judged.
    pub has_folded: bool,
    /// The latest start of an incident.
    pub onset: Option<Onset>,
}

/// A time in which one workload was held back in one way.
#[derive(Clone, Debug)]
pub struct Episode {
    pub period: Period,
    pub workload: Arc<Workload>,
    /// The first cause of its worst window.
    pub cause: Cause,
    pub lost_ns: u64,
    pub oom_kills: u64,
    /// Whether some of its windows had another culprit.
    pub has_other_culprits: bool,
}

#[derive(Clone)]
pub struct Onset {
    pub period: Period,
    pub workload: Key,
}

/// What a search for one workload has come to.
pub struct Found {
    pub subject: Candidate,
    /// The titles of the others that the query means, which fared no worse.
    pub other_matches: Vec<String>,
    pub worst: Period,
    /// It tells that window from another, if the clock was set back.
    pub clock: WallClock,
    /// The end of the interval that reported it, which for a late row is after it.
    pub reported_unix_ns: u64,
    pub episodes: Vec<Episode>,
}

impl EpisodeFinder {
    pub fn new(query: Option<&str>, window: Duration) -> Self {
        let query = query.map(WorkloadQuery::new);
        Self { query, window_ns: window.as_nanos() as u64, ..Self::default() }
    }

    pub fn add_interval(&mut self, mut interval: Interval) {
        Coverage::extend(&mut self.coverage, &interval);
        if self.subjects.is_empty()
            && let Some(busiest) = super::busiest(&interval)
        {
            self.busiest = busiest;
        }
        for late in std::mem::take(&mut interval.late_rows) {
            if let Some(earlier) =
                self.window.take_late_row(late, interval.span, self.query.as_ref())
            {
                self.judge_alone(earlier, &interval);
            }
        }
        let is_full = self.window.length_ns() + interval.span.ns() / 2 > self.window_ns;
        if is_full || !self.window.is_followed_by(&interval) {
            self.end_window();
        }
        self.window.push(interval, self.query.as_ref());
    }

    /// Judges the intervals that have not been. It must be called after the last.
    pub fn end_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        self.has_folded |= window.has_folded();
        let intervals = window.finish();
        let Some(last) = intervals.last() else { return };
        let judged = self.judge(&intervals, last.end_unix_ns());
        self.window_number += 1;
        for at in judged {
            let subject = &mut self.subjects[at];
            if subject.candidate.rows(last).any(|row| !row.ended) {
                subject.running_in = Some(self.window_number);
            }
        }
    }

    /// The workloads that may yet be among the diagnoses.
    pub fn followed(&self) -> impl Iterator<Item = &Key> {
        let held_back = self.subjects.iter().filter(|subject| subject.worst.diagnosis.is_some());
        let unjudged = self.window.rows().filter(|row| super::is_troubled(row));
        let workloads = held_back.map(|subject| &subject.candidate.workload);
        workloads.chain(unjudged.map(|row| &row.workload)).map(|workload| &workload.key)
    }

    pub fn coverage(&self) -> Result<Coverage, NoDiagnosis> {
        Ok(Coverage { is_searched: true, ..self.coverage.clone().ok_or(NoDiagnosis::NoIntervals)? })
    }

    /// With no query: the worst window of each workload that was held back, the worst first.
    pub fn into_diagnoses(self) -> Result<Vec<Diagnosis>, NoDiagnosis> {
        let coverage = self.coverage()?;
        let diagnosis = |Subject { worst, episodes, .. }| {
            Some(Diagnosis {
                episodes: worst_first(episodes),
                coverage: coverage.clone(),
                ..*worst.diagnosis?
            })
        };
        let mut all = Vec::from_iter(self.subjects.into_iter().filter_map(diagnosis));
        all.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
        Ok(all)
    }

    /// With a query: the workload that it means. Of its restarts and replicas, the one that fared worst.
    pub fn into_found(self) -> Result<Found, NoDiagnosis> {
        let query = self.query.map(|query| query.text).unwrap_or_default();
        let (best, mut subjects) =
            (self.subjects.iter().map(|it| it.candidate.quality).max(), self.subjects);
        subjects.retain(|it| Some(it.candidate.quality) == best);
        if !Candidate::are_one_family(subjects.iter().map(|subject| &subject.candidate)) {
            let candidates = subjects.into_iter().map(|it| it.candidate).collect();
            return Err(NoDiagnosis::Ambiguous { query, candidates });
        }
        let episodes =
            worst_first(subjects.iter_mut().flat_map(|it| it.episodes.drain(..)).collect());
        let Some(Subject { candidate, worst, .. }) = subjects.iter().max_by_key(|it| it.worst.rank)
        else {
            let has_overflow = self.coverage.is_some_and(|coverage| coverage.has_overflow);
            return Err(NoDiagnosis::NotFound {
                query,
                searched: if has_overflow { Searched::OutsideOverflow } else { Searched::Active },
                busiest: self.busiest,
            });
        };
        Ok(Found {
            subject: candidate.clone(),
            other_matches: candidate.other_titles(subjects.iter().map(|other| &other.candidate)),
            worst: worst.period,
            clock: worst.clock,
            reported_unix_ns: worst.reported_unix_ns,
            episodes,
        })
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
        self.judge(&[alone], interval.end_unix_ns());
    }

    /// Returns the positions of the subjects that it judged.
    fn judge(&mut self, window: &[Interval], reported_unix_ns: u64) -> BTreeSet<usize> {
        let Some(period) = window.iter().map(Interval::period).reduce(Period::union) else {
            return BTreeSet::new();
        };
        self.forget_the_mildest();
        let rows = window.iter().flat_map(|interval| &interval.rows);
        let due = BTreeSet::from_iter(rows.filter_map(|row| self.subject_of(row, period)));
        let (calm_ns, mut onset_ns) = (CALM_WINDOWS * period.ns().max(self.window_ns), None);
        for &at in &due {
            let subject = &mut self.subjects[at];
            let evidence = Evidence::gather(&subject.candidate, window);
            let causes = parties::causes(&subject.candidate, &evidence, window);
            if self.query.is_none() && (causes.is_empty() || evidence.is_of_the_meter()) {
                continue;
            }
            if let Some(cause) = causes.first() {
                self.has_forgotten |= subject.add_episode(period, cause, &evidence, calm_ns);
                if subject.starts_an_incident(period, cause, &evidence, calm_ns)
                    && Some(cause.lost_ns) > onset_ns
                {
                    self.onset =
                        Some(Onset { period, workload: subject.candidate.workload.key.clone() });
                    onset_ns = Some(cause.lost_ns);
                }
            }
            let rows = window.iter().flat_map(|interval| subject.candidate.rows(interval));
            let slept_ns = causes
                .iter()
                .filter(|it| matches!(it.verdict, Verdict::Dependency(_)))
                .map(|it| it.lost_ns);
            let harm_ns = rows.map(harm_ns).chain(slept_ns).sum::<u64>();
            // A window that a restart cut short must not win by a moment's luck.
            let harm = 1e9 * harm_ns as f64 / period.ns().max(self.window_ns).max(1) as f64;
            let rank = (evidence.oom_kills() != 0, !causes.is_empty(), harm as u64);
            if rank > subject.worst.rank || subject.worst.period.ns() == 0 {
                let coverage = self.coverage.as_ref().filter(|_| self.query.is_none());
                let diagnosis = coverage.map(|it| {
                    Diagnosis::new(&subject.candidate, evidence, causes, window, it).into()
                });
                subject.worst = WorstWindow {
                    rank,
                    period,
                    clock: window[0].clock,
                    reported_unix_ns,
                    diagnosis,
                };
            }
        }
        due
    }

    fn subject_of(
        &mut self,
        row @ Row { workload, details, .. }: &Row,
        seen: Period,
    ) -> Option<usize> {
        let (is_wanted, is_usual) = match &self.query {
            None => (super::is_troubled(row), true),
            Some(query) => {
                let has_process = details.processes.iter().any(|it| it.is_called(&query.text));
                (super::is_present(row), super::has_run(row) && !has_process)
            }
        };
        if !is_wanted {
            return None;
        }
        if is_usual && let Some(known) = self.by_workload.get(workload) {
            return *known;
        }
        let candidate = match &self.query {
            None => Some(Candidate::of(workload)),
            Some(query) => query.try_on(workload, super::has_run(row), &details.processes, seen),
        };
        let at = candidate.map(|candidate| self.register(candidate, &workload.key));
        // A match can get better once it has run.
        if super::has_run(row) {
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
            self.subjects.push(Subject {
                candidate,
                worst: WorstWindow::default(),
                episodes: Vec::new(),
                incident: None,
                running_in: None,
            });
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
        rest.sort_by_cached_key(|subject| Reverse((subject.candidate.quality, subject.worst.rank)));
        self.keep_up_to(MOST_SUBJECTS, &mut rest);
        rest.sort_by_cached_key(|subject| Reverse((subject.candidate.quality, subject.lost_ns())));
        self.keep_up_to(MOST_SUBJECTS + LEADERS, &mut rest);
        for subject in rest {
            if subject.running_in == Some(self.window_number) {
                self.keep(subject);
            } else if let (_, true, _) = subject.worst.rank {
                self.has_forgotten = true;
                self.forgotten_count += 1;
            }
        }
        self.subjects_size_kept = self.subjects_size;
        self.by_id = self.subjects.iter().map(|it| it.candidate.id.clone()).zip(0..).collect();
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
