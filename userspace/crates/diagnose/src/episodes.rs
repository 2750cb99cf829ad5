//! Searches a long period for the times at which workloads were held back. It judges one window after
//! another, and keeps only the verdicts, so its memory does not grow with the period.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cgmeter_model::{Interval, Key, Period, Row, WallClock, Workload};
use foldhash::HashMap;

use super::evidence::harm_ns;
use super::query::WorkloadQuery;
use super::{
    Candidate, Cause, Coverage, Diagnosis, Evidence, NoDiagnosis, Searched, Verdict, parties,
};

/// An episode goes on across this many windows of calm.
const CALM_WINDOWS: u64 = 3;

/// Past twice these, only the worst are kept.
const MOST_SUBJECTS: usize = 2000;
const MOST_EPISODES: usize = 50;

/// The most workloads of which to remember whether the query means them.
const MOST_REMEMBERED: usize = 20_000;

/// An incident is an episode that costs this share of the time, or a kill.
const INCIDENT_SHARE: f64 = 0.1;

pub struct EpisodeFinder {
    /// `None` asks about the whole host.
    query: Option<WorkloadQuery>,
    window_ns: u64,
    /// The rows of each are in the order of their keys.
    window: Vec<Interval>,
    subjects: Vec<Subject>,
    /// Positions in `subjects`.
    by_id: HashMap<String, usize>,
    by_workload: HashMap<Arc<Workload>, Option<usize>>,
    coverage: Option<Coverage>,
    busiest: Vec<Arc<Workload>>,
    /// Whether the mildest subjects or episodes have had to go.
    pub has_forgotten: bool,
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

struct Subject {
    candidate: Candidate,
    worst: WorstWindow,
    episodes: Vec<Episode>,
    /// Its last window that was part of an incident, and the verdict then.
    incident: Option<(Period, &'static str)>,
}

#[derive(Default)]
struct WorstWindow {
    /// Whether it had a kill, whether anything held it back, and its harm for each second.
    rank: (bool, bool, u64),
    period: Period,
    clock: WallClock,
    reported_unix_ns: u64,
    /// Only for the whole host, where it would take too long to go back to each.
    diagnosis: Option<Box<Diagnosis>>,
}

impl EpisodeFinder {
    pub fn new(query: Option<&str>, window: Duration) -> Self {
        let (query, window_ns) = (query.map(WorkloadQuery::new), window.as_nanos() as u64);
        let (window, subjects, by_id, by_workload, coverage, busiest, has_forgotten, onset) =
            Default::default();
        Self {
            query,
            window_ns,
            window,
            subjects,
            by_id,
            by_workload,
            coverage,
            busiest,
            has_forgotten,
            onset,
        }
    }

    pub fn add_interval(&mut self, mut interval: Interval) {
        Coverage::extend(&mut self.coverage, &interval);
        if self.subjects.is_empty()
            && let Some(busiest) = super::busiest(&interval)
        {
            self.busiest = busiest;
        }
        for late in std::mem::take(&mut interval.late_rows) {
            if self
                .window
                .first()
                .is_some_and(|first| first.span.start_mono_ns <= late.span.start_mono_ns)
            {
                super::spread(&late, &mut self.window, interval.span.start_mono_ns);
            } else {
                let Interval { clock, schema, .. } = &interval;
                let mut alone = Interval {
                    span: late.span,
                    clock: *clock,
                    schema: schema.clone(),
                    ..Interval::default()
                };
                (alone.rows, alone.health.measures_stalls) =
                    (vec![late], interval.health.measures_stalls);
                self.judge(&[alone], interval.end_unix_ns());
            }
        }
        let length_ns = self.window.iter().map(|it| it.span.ns()).sum::<u64>();
        let follows =
            |last: &Interval| last.has_schema_of(&interval) && last.clock == interval.clock;
        if length_ns + interval.span.ns() / 2 > self.window_ns
            || !self.window.last().is_some_and(follows)
        {
            self.end_window();
        }
        interval.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
        self.window.push(interval);
    }

    /// Judges the intervals that have not been. It must be called after the last.
    pub fn end_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        window.last().into_iter().for_each(|last| self.judge(&window, last.end_unix_ns()));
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

    fn judge(&mut self, window: &[Interval], reported_unix_ns: u64) {
        let Some(period) = window.iter().map(Interval::period).reduce(Period::union) else {
            return;
        };
        self.forget_the_mildest();
        let rows = window.iter().flat_map(|interval| &interval.rows);
        let due = BTreeSet::from_iter(rows.filter_map(|row| self.subject_of(row, period)));
        let (calm_ns, mut onset_ns) = (CALM_WINDOWS * period.ns().max(self.window_ns), None);
        for at in due {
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
            self.by_workload.insert(workload.clone(), at);
        }
        at
    }

    fn register(&mut self, candidate: Candidate, member: &Key) -> usize {
        let quality = candidate.quality;
        let at = *self.by_id.entry(candidate.id.clone()).or_insert_with(|| {
            self.subjects.push(Subject {
                candidate,
                worst: WorstWindow::default(),
                episodes: Vec::new(),
                incident: None,
            });
            self.subjects.len() - 1
        });
        let known = &mut self.subjects[at].candidate;
        known.quality = known.quality.max(quality);
        known.members.insert(member.clone());
        at
    }

    fn forget_the_mildest(&mut self) {
        if self.subjects.len() > 2 * MOST_SUBJECTS {
            self.subjects.sort_by_key(|it| Reverse((it.candidate.quality, it.worst.rank)));
            self.has_forgotten |= self.subjects.drain(MOST_SUBJECTS..).any(|it| it.worst.rank.1);
            self.by_id = self.subjects.iter().map(|it| it.candidate.id.clone()).zip(0..).collect();
            self.by_workload.clear();
        }
        if self.by_workload.len() > MOST_REMEMBERED {
            self.by_workload.clear();
        }
    }
}

impl Subject {
    /// Returns whether earlier episodes had to make room.
    fn add_episode(
        &mut self,
        period: Period,
        cause: &Cause,
        evidence: &Evidence,
        calm_ns: u64,
    ) -> bool {
        let (lost_ns, oom_kills) = (cause.lost_ns, evidence.oom_kills());
        // A database's own I/O and a neighbour's are two things. Among neighbours, one may or may not stand out.
        let kind = |it: &Cause| {
            (
                it.verdict.name(),
                it.culprit.is_some() || matches!(it.verdict, Verdict::Neighbour { .. }),
            )
        };
        let goes_on = |last: &&mut Episode| {
            kind(&last.cause) == kind(cause) && is_soon_after(last.period, period, calm_ns)
        };
        if let Some(last) = self.episodes.last_mut().filter(goes_on) {
            let culprits = last.cause.culprit.as_ref().zip(cause.culprit.as_ref());
            last.has_other_culprits |= culprits.is_some_and(|(a, b)| a.key != b.key);
            (last.period, last.lost_ns, last.oom_kills) =
                (last.period.union(period), last.lost_ns + lost_ns, last.oom_kills + oom_kills);
            if lost_ns > last.cause.lost_ns {
                last.cause = cause.clone();
            }
            return false;
        }
        let is_full = self.episodes.len() >= 2 * MOST_EPISODES;
        if is_full {
            self.episodes = worst_first(std::mem::take(&mut self.episodes));
            self.episodes.truncate(MOST_EPISODES);
        }
        let (workload, cause) = (self.candidate.workload.clone(), cause.clone());
        self.episodes.push(Episode {
            period,
            workload,
            cause,
            lost_ns,
            oom_kills,
            has_other_culprits: false,
        });
        is_full
    }

    fn starts_an_incident(
        &mut self,
        period: Period,
        cause: &Cause,
        evidence: &Evidence,
        calm_ns: u64,
    ) -> bool {
        if evidence.total.share(cause.lost_ns) < INCIDENT_SHARE && evidence.oom_kills() == 0 {
            return false;
        }
        let last = self.incident.replace((period, cause.verdict.name()));
        last.is_none_or(|(last, verdict)| {
            verdict != cause.verdict.name() || !is_soon_after(last, period, calm_ns)
        })
    }
}

fn is_soon_after(earlier: Period, later: Period, calm_ns: u64) -> bool {
    later.end_unix_ns > earlier.end_unix_ns
        && later.start_unix_ns <= earlier.end_unix_ns.saturating_add(calm_ns)
}

fn worst_first(mut episodes: Vec<Episode>) -> Vec<Episode> {
    episodes.sort_by_key(|it| Reverse((it.oom_kills, it.lost_ns)));
    episodes
}
