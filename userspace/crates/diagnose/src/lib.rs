//! From intervals to verdicts, with their evidence. Nothing here does I/O or has any wording:
//! `view::why` has that.

#![forbid(unsafe_code)]

mod attribution;
mod changes;
mod coverage;
mod episodes;
mod error;
mod evidence;
mod group;
mod long_stretch;
mod parties;
mod pod_name;
mod query;
mod side;
mod stable_name;
mod subject;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_churn;
#[cfg(test)]
mod tests_of_names;
#[cfg(test)]
mod tests_of_the_past;
pub mod thresholds;
mod timeline;
mod verdict;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cgmeter_model::{Field, Interval, Key, METER, Period, Process, Row, Workload};

pub use self::attribution::attribute;
pub use self::changes::{Change, Comparison, Figure, WorkloadChanges};
pub use self::coverage::Coverage;
pub use self::episodes::{Episode, EpisodeFinder, Onset};
pub use self::error::{NoDiagnosis, Searched};
pub use self::evidence::{Evidence, State};
pub use self::group::Instances;
pub use self::long_stretch::LongStretch;
pub use self::parties::Victim;
use self::query::WorkloadQuery;
pub use self::query::{Candidate, MatchQuality};
pub use self::side::Side;
pub use self::timeline::{PARTS, TimelinePart, Timelines, WAIT_BOUNDS_NS};
pub use self::verdict::{Cause, Verdict};

/// How many workloads to suggest if none matches.
const SUGGESTED: usize = 6;

/// With no query, a workload is judged once it has lost one part in this many of an interval.
const LEAST_LOSS: u64 = 200;

/// Past this, a stretch of the past is judged as a [`LongStretch`].
const MOST_KEPT_BYTES: usize = 32 << 20;

/// About what a workload takes by the time that it has been diagnosed and printed, besides the
/// several copies of its path.
const DIAGNOSIS_BYTES: usize = 4096;
const PATH_COPIES: usize = 6;

/// Keeps, of each interval, only what bears on the workloads that the query may mean.
pub struct Diagnoser {
    /// `None` asks about the whole host.
    query: Option<WorkloadQuery>,
    candidates: BTreeMap<String, Candidate>,
    /// Those, their culprits and their victims.
    kept: HashMap<Key, Arc<Workload>>,
    /// The rows of each are in the order of their keys.
    intervals: Vec<Interval>,
    /// The busiest workloads of the last interval that had any.
    busiest: Vec<Arc<Workload>>,
    searched: Searched,
    /// The time of the workloads that are being considered.
    seen: Period,
    /// About how much memory the intervals take, and the diagnoses will.
    bytes: usize,
}

/// Which of the intervals to judge.
#[derive(Clone, Copy)]
pub enum Stretch {
    All,
    /// The one that has this time, and those next to it that are mostly within the period.
    Around(u64, Period),
    /// Of those that overlap the period, the run of about this length in which the subject was held back most.
    Worst(Duration, Period),
}

#[derive(Debug)]
pub struct Diagnosis {
    pub subject: Candidate,
    /// The titles of the others that the query means, such as its replicas. They fared no worse.
    pub other_matches: Vec<String>,
    /// What held it back, the worst first. With none it is all clear.
    pub causes: Vec<Cause>,
    pub evidence: Evidence,
    /// Those of each cause's culprit.
    culprit_processes: HashMap<Key, Vec<Process>>,
    /// If those are withheld, the share of each culprit's CPU time that was real-time.
    withheld_real_time_shares: HashMap<Key, f64>,
    pub victims: Vec<Victim>,
    /// A workload that it mostly sleeps on, and that is not held back but has a CPU's worth to do.
    pub busy_waker: Option<Arc<Workload>>,
    /// A wait that would have been a cause, had it not been mostly behind cgmeter itself.
    pub behind_the_meter_ns: Option<u64>,
    /// If a period was searched, each time in it that the subject was held back, the worst first.
    pub episodes: Vec<Episode>,
    pub coverage: Coverage,
}

impl Diagnoser {
    pub fn new(query: Option<&str>) -> Self {
        let (candidates, kept, intervals, busiest) = Default::default();
        let query = query.map(WorkloadQuery::new);
        Self {
            query,
            candidates,
            kept,
            intervals,
            busiest,
            searched: Searched::Active,
            bytes: 0,
            seen: Period::default(),
        }
    }

    /// About a subject that a search has settled on.
    pub fn of_subject(subject: &Candidate) -> Self {
        let mut diagnoser = Self::new(Some(&subject.id));
        diagnoser.set_process_workloads(subject.members.iter().cloned().collect());
        diagnoser
    }

    /// Makes known the workloads that have a process with the query for its id or name. It must come
    /// before any workload does.
    pub fn set_process_workloads(&mut self, keys: Vec<Key>) {
        self.query.iter_mut().for_each(|query| query.process_workloads.clone_from(&keys));
    }

    /// Makes all of the host's workloads known, as some may be in no interval.
    pub fn add_workloads(
        &mut self,
        workloads: impl Iterator<Item = Arc<Workload>>,
        now_unix_ns: u64,
    ) {
        self.searched = Searched::All;
        self.seen = Period::new(now_unix_ns, now_unix_ns);
        for workload in workloads {
            self.consider(&workload, false, &[]);
        }
    }

    pub fn add_interval(&mut self, interval: Interval) {
        self.add_judging(interval, &is_troubled);
    }

    /// Whether it holds too much to take more intervals.
    pub fn is_full(&self) -> bool {
        self.bytes > MOST_KEPT_BYTES && self.intervals.len() > 1
    }

    /// With no query, `is_subject` picks the rows whose workloads are diagnosed.
    fn add_judging(&mut self, mut interval: Interval, is_subject: &dyn Fn(&Row) -> bool) {
        self.seen = interval.period();
        self.busiest = busiest(&interval).unwrap_or_else(|| std::mem::take(&mut self.busiest));

        if matches!(self.searched, Searched::Active) && has_overflow(&interval) {
            self.searched = Searched::OutsideOverflow;
        }

        // Late usage goes back to the intervals in which it happened, as far as we have those.
        for late in std::mem::take(&mut interval.late_rows) {
            if late.workload.key == Key::Overflow || self.consider_row(&late, is_subject) {
                self.bytes += spread(&late, &mut self.intervals, interval.span.start_mono_ns);
            }
        }
        interval.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
        let subjects = interval.rows.iter().filter(|row| self.consider_row(row, is_subject));
        let subjects = Vec::from_iter(subjects);
        parties::keep_related(&mut self.kept, subjects, &interval);
        let is_kept = |key: &Key| *key == Key::Overflow || self.kept.contains_key(key);
        interval.rows =
            Vec::from_iter(interval.rows.iter().filter(|row| is_kept(&row.workload.key)).cloned());
        self.bytes += interval.footprint_bytes();
        self.intervals.push(interval);
    }

    /// Fails if the query matches several unrelated workloads equally well, and at `least` so well.
    pub fn check_unambiguous(&self, least: MatchQuality) -> Result<(), NoDiagnosis> {
        let candidates: Vec<_> = self.best().cloned().collect();
        match &self.query {
            Some(query)
                if !Candidate::are_one_family(&candidates) && candidates[0].quality >= least =>
            {
                Err(NoDiagnosis::Ambiguous { query: query.text.clone(), candidates })
            }
            _ => Ok(()),
        }
    }

    /// The workloads that the query means so far.
    pub fn subjects(&self) -> Vec<Key> {
        self.best().flat_map(|candidate| candidate.members.iter().cloned()).collect()
    }

    /// Fails if the query matches nothing so far.
    pub fn check_found(&self) -> Result<(), NoDiagnosis> {
        let Some(query) = self.query.as_ref().filter(|_| self.candidates.is_empty()) else {
            return Ok(());
        };
        let (query, busiest) = (query.text.clone(), self.busiest.clone());
        Err(NoDiagnosis::NotFound { query, searched: self.searched, busiest })
    }

    /// The diagnosis of the query's workload, or of the worst if it means several replicas. With no
    /// query, those of all that are held back, the worst first.
    pub fn conclude(&self, stretch: Stretch) -> Result<Vec<Diagnosis>, NoDiagnosis> {
        let coverage = self.coverage(stretch)?;
        self.check_unambiguous(MatchQuality::Descendant)?;
        self.check_found()?;
        let mut all =
            Vec::from_iter(self.best().filter_map(|it| self.diagnose(it, stretch, &coverage)));
        if self.query.is_none() {
            all.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
            return Ok(all);
        }
        // If none is held back, the busiest says most.
        let cpu_ns = |diagnosis: &Diagnosis| diagnosis.evidence.total.usage.cpu_ns();
        let worst = all
            .into_iter()
            .max_by(|a, b| a.severity().total_cmp(&b.severity()).then(cpu_ns(a).cmp(&cpu_ns(b))));
        let Some(mut worst) = worst else { return Ok(Vec::new()) };
        // Only here are victims listed. On the whole host each has a diagnosis of its own.
        let judged = self.judged(&worst.subject, stretch);
        worst.victims = parties::victims(&worst.subject, self.kept.values(), judged);
        worst.other_matches = worst.subject.other_titles(self.best());
        Ok(vec![worst])
    }

    pub fn coverage(&self, stretch: Stretch) -> Result<Coverage, NoDiagnosis> {
        let mut coverage = None;
        self.within(stretch).iter().for_each(|interval| Coverage::extend(&mut coverage, interval));
        coverage.ok_or(NoDiagnosis::NoIntervals)
    }

    fn diagnose(
        &self,
        subject: &Candidate,
        stretch: Stretch,
        coverage: &Coverage,
    ) -> Option<Diagnosis> {
        let judged = self.judged(subject, stretch);
        let evidence = Evidence::gather(subject, judged);
        let causes = parties::causes(subject, &evidence, judged);
        if self.query.is_none() && (causes.is_empty() || evidence.is_of_the_meter()) {
            return None;
        }
        Some(Diagnosis::new(subject, evidence, causes, judged, coverage))
    }

    fn judged(&self, subject: &Candidate, stretch: Stretch) -> &[Interval] {
        let all = self.within(stretch);
        match stretch {
            Stretch::Worst(length, period) => worst(all, subject, length, period),
            _ => all,
        }
    }

    fn consider_row(&mut self, row: &Row, is_subject: &dyn Fn(&Row) -> bool) -> bool {
        let Row { workload, details, .. } = row;
        let known_count = self.candidates.len();
        let is_meant = if self.query.is_some() {
            is_present(row) && self.consider(workload, has_run(row), &details.processes)
        } else {
            is_subject(row)
        };
        if is_meant && self.query.is_none() {
            self.kept.insert(workload.key.clone(), workload.clone());
            self.candidates.insert(workload.id(), Candidate::of(workload));
        }
        if self.candidates.len() > known_count {
            self.bytes += DIAGNOSIS_BYTES + PATH_COPIES * workload.path_bytes();
        }
        is_meant
    }

    /// Returns whether the query may mean this workload.
    fn consider(&mut self, workload: &Arc<Workload>, has_run: bool, processes: &[Process]) -> bool {
        let found = self
            .query
            .as_ref()
            .and_then(|query| query.try_on(workload, has_run, processes, self.seen));
        let Some(found) = found else { return false };
        let quality = found.quality;
        let known = self.candidates.entry(found.id.clone()).or_insert(found);
        known.quality = known.quality.max(quality);
        known.members.insert(workload.key.clone());
        self.kept.insert(workload.key.clone(), workload.clone());
        true
    }

    fn best(&self) -> impl Iterator<Item = &Candidate> {
        let best = self.candidates.values().map(|candidate| candidate.quality).max();
        self.candidates.values().filter(move |candidate| Some(candidate.quality) == best)
    }

    /// Figures add up only within one schema, and times only while the clock runs forward.
    fn within(&self, stretch: Stretch) -> &[Interval] {
        let (unix_ns, wanted) = match stretch {
            Stretch::All => return &self.intervals,
            Stretch::Around(unix_ns, period) => (unix_ns, period),
            Stretch::Worst(_, period) => (period.middle_unix_ns(), Period::ALL),
        };
        let distance_ns = |it: &Interval| {
            Period::new(unix_ns, unix_ns).union(it.period()).ns() - it.period().ns()
        };
        let least_ns = self.intervals.iter().map(distance_ns).min();
        let Some(nearest) = self.intervals.iter().rposition(|it| Some(distance_ns(it)) == least_ns)
        else {
            return &[];
        };
        let joins = |at: usize, other: usize| {
            let (earlier, later) = (&self.intervals[at.min(other)], &self.intervals[at.max(other)]);
            wanted.contains(self.intervals[at].period().middle_unix_ns())
                && earlier.has_schema_of(later)
                && (earlier.clock == later.clock
                    || earlier.end_unix_ns() <= later.period().start_unix_ns)
        };
        let before = (0..nearest).rev().take_while(|at| joins(*at, at + 1)).count();
        let after = (nearest + 1..self.intervals.len()).take_while(|at| joins(*at, at - 1)).count();
        &self.intervals[nearest - before..=nearest + after]
    }
}

impl Diagnosis {
    /// With no more than the subject's own rows and its culprit's can tell.
    fn new(
        subject: &Candidate,
        evidence: Evidence,
        causes: Vec<Cause>,
        judged: &[Interval],
        coverage: &Coverage,
    ) -> Self {
        let culprits = causes.iter().filter_map(|cause| cause.culprit.as_ref());
        let by_the_meter = Cause::all(&evidence)
            .into_iter()
            .find(|it| parties::is_by_the_meter(it, &evidence, judged));
        Self {
            subject: subject.clone(),
            other_matches: Vec::new(),
            withheld_real_time_shares: culprits
                .clone()
                .map(|it| (it.key.clone(), parties::withheld_real_time_share(it, judged)))
                .collect(),
            culprit_processes: culprits
                .map(|it| (it.key.clone(), parties::processes(it, judged)))
                .collect(),
            victims: Vec::new(),
            busy_waker: parties::busy_waker(&evidence, judged),
            behind_the_meter_ns: by_the_meter.map(|it| it.lost_ns),
            episodes: Vec::new(),
            coverage: coverage.clone(),
            causes,
            evidence,
        }
    }

    /// The busiest first. There are none unless the workload is the culprit of one of the causes.
    pub fn processes_of(&self, culprit: &Workload) -> &[Process] {
        self.culprit_processes.get(&culprit.key).map_or(&[], Vec::as_slice)
    }

    /// The share of the CPU time of a culprit's withheld processes that was real-time.
    pub fn withheld_real_time_share_of(&self, culprit: &Workload) -> f64 {
        self.withheld_real_time_shares.get(&culprit.key).copied().unwrap_or(0.0)
    }

    /// From 0 to 1 by the share of its time that it lost, and less if that was little. A kill is worse.
    pub fn severity(&self) -> f64 {
        let (Evidence { total, .. }, lost_ns) =
            (&self.evidence, self.causes.iter().map(|it| it.lost_ns).sum::<u64>());
        let share =
            lost_ns as f64 / (lost_ns + self.evidence.time_in(State::Running)).max(1) as f64;
        share * (10.0 * total.share(lost_ns)).min(1.0) + f64::from(self.evidence.oom_kills() != 0)
    }
}

fn worst<'a>(
    all: &'a [Interval],
    subject: &Candidate,
    length: Duration,
    period: Period,
) -> &'a [Interval] {
    let is_within = |interval: &Interval| interval.period().overlaps(period);
    let all = all
        .iter()
        .position(is_within)
        .zip(all.iter().rposition(is_within))
        .map_or(all, |it| &all[it.0..=it.1]);
    // As many as come nearest to the length.
    let mean_ns = all.iter().map(|it| it.span.ns() as f64).sum::<f64>() / all.len() as f64;
    let len = ((length.as_nanos() as f64 / mean_ns).round() as usize).min(all.len()).max(1);
    let harm_ns =
        Vec::from_iter(all.iter().map(|it| subject.rows(it).map(evidence::harm_ns).sum::<u64>()));
    let runs = harm_ns.windows(len).zip(all.windows(len));
    runs.max_by_key(|(harm_ns, _)| harm_ns.iter().sum::<u64>()).map_or(&[], |(_, run)| run)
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
        rows.splice(at..at, late.within(*span));
        next_mono_ns = span.start_mono_ns;
        bytes += late.footprint_bytes();
    }
    bytes
}

/// `None` if no workload did anything.
fn busiest(interval: &Interval) -> Option<Vec<Arc<Workload>>> {
    let is_busy = |row: &&Row| row.activity_ns() != 0 && row.workload.path().is_some();
    let mut rows = Vec::from_iter(interval.all_rows().filter(is_busy));
    rows.sort_by_cached_key(|row| Reverse(row.activity_ns()));
    (!rows.is_empty()).then(|| rows.iter().take(SUGGESTED).map(|it| it.workload.clone()).collect())
}

/// Whether a workload with no row in the interval may still have been active.
fn has_overflow(interval: &Interval) -> bool {
    interval.all_rows().any(|row| row.workload.key == Key::Overflow)
}

fn is_present(row: &Row) -> bool {
    row.usage.is_active() || row.activity_ns() != 0
}

fn has_run(Row { usage, .. }: &Row) -> bool {
    usage.cpu_ns() != 0 || usage.wait_ns() != 0
}

/// Whether a question about the whole host should judge it.
fn is_troubled(Row { workload, usage, details, span, .. }: &Row) -> bool {
    workload.path().is_some()
        && (usage.wait_ns() + usage.stall_ns() > span.ns() / LEAST_LOSS
            || usage.get(Field::OomKills).is_some()
            || details.findings.as_ref().is_some_and(|findings| !findings.are_only_process_sums())
            || details.slowdowns().next().is_some()
            || !details.relations.is_empty())
}
