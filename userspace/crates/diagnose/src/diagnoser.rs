//! Answers a question about one stretch of time, live or stored.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use cgmeter_model::{Interval, Key, Period, Pinned, Process, Row, Workload};

use super::incidents::Incidents;
use super::judge::Judge;
use super::query::WorkloadQuery;
use super::window::Window;
use super::{
    Answer, Candidate, Coverage, MatchQuality, NoDiagnosis, Searched, Severity, Usual, busiest,
    has_overflow, has_run, is_present,
};

pub struct Diagnoser {
    /// `None` asks about the whole host.
    query: Option<WorkloadQuery>,
    /// The stretch is the run of intervals around this time that can be added up, within the period.
    around: Option<(u64, Period)>,
    /// Whether that run has ended.
    is_complete: bool,
    pinned: Pinned,
    window: Window,
    coverage: Option<Coverage>,
    candidates: BTreeMap<String, Candidate>,
    /// The busiest workloads of the last interval that had any.
    busiest: Vec<Arc<Workload>>,
    searched: Searched,
}

impl Diagnoser {
    /// It judges all the intervals that it is given.
    pub fn new(query: Option<&str>) -> Self {
        Self {
            query: query.map(WorkloadQuery::new),
            around: None,
            is_complete: false,
            pinned: Pinned::default(),
            window: Window::default(),
            coverage: None,
            candidates: BTreeMap::new(),
            busiest: Vec::new(),
            searched: Searched::Active,
        }
    }

    /// It judges the interval that has this time, and those next to it that are mostly within the period.
    pub fn around(query: Option<&str>, unix_ns: u64, period: Period) -> Self {
        Self { around: Some((unix_ns, period)), ..Self::new(query) }
    }

    /// Makes known the workloads that have a process with the query for its id or name. It must come
    /// before any workload does.
    pub fn set_process_workloads(&mut self, keys: Vec<Key>) {
        if let Some(query) = &mut self.query {
            query.process_workloads = keys;
        }
    }

    /// Makes all of the host's workloads known, as some may be in no interval.
    pub fn add_workloads(
        &mut self,
        workloads: impl Iterator<Item = Arc<Workload>>,
        now_unix_ns: u64,
    ) {
        self.searched = Searched::All;
        for workload in workloads {
            self.consider(&workload, false, &[], Period::before(now_unix_ns, 0));
        }
    }

    pub fn add_interval(&mut self, mut interval: Interval) {
        for late in std::mem::take(&mut interval.late_rows) {
            self.window.add_late_row(&late, interval.span, self.query.as_ref());
        }
        if !self.takes(&interval) {
            return;
        }
        if let Some(busiest) = busiest(&interval) {
            self.busiest = busiest;
        }
        if matches!(self.searched, Searched::Active) && has_overflow(&interval) {
            self.searched = Searched::OutsideOverflow;
        }
        // The rest are matched at the end, by when a window of countless jobs has dropped most of them.
        if self.candidates.is_empty() {
            self.consider_rows(&interval);
        }
        Coverage::extend(&mut self.coverage, &interval);
        self.window.push(interval, self.query.as_ref());
    }

    /// If a workload that matters was folded early on, it empties itself and returns true. The same
    /// intervals must then be added again.
    pub fn start_again(&mut self) -> bool {
        let Some(leaders) = self.window.leaders_to_sum_again() else { return false };
        self.pinned = leaders;
        self.clear();
        true
    }

    /// If the stretch has had to be summed, how many workloads have no row of their own in the sum.
    pub fn folded_count(&self) -> Option<u64> {
        self.window.is_summed().then(|| self.window.folded_count())
    }

    /// The time of the intervals that are judged.
    pub fn period(&self) -> Option<Period> {
        Some(Period::before(self.window.last()?.end_unix_ns(), self.window.length_ns()))
    }

    /// Fails if the query matches several unrelated workloads equally well, and at `least` so well.
    pub fn check_unambiguous(&self, least: MatchQuality) -> Result<(), NoDiagnosis> {
        let is_close = self.best().next().is_some_and(|best| best.quality >= least);
        match &self.query {
            Some(query) if is_close && !Candidate::are_one_family(self.best()) => {
                let candidates = self.best().cloned().collect();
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
        let busiest = self.busiest.clone();
        Err(NoDiagnosis::NotFound { query: query.text.clone(), searched: self.searched, busiest })
    }

    pub fn conclude(mut self, usual: &Usual) -> Result<Answer, NoDiagnosis> {
        let mut coverage = self.coverage.take().ok_or(NoDiagnosis::NoIntervals)?;
        coverage.has_past = usual.since_unix_ns().is_some();
        if let Some(query) = &mut self.query {
            query.process_workloads.extend_from_slice(self.window.matched_by_process());
        }
        let window = std::mem::take(&mut self.window).finish(self.query.as_ref());
        let judge = Judge::new(&window, usual, 0);
        if self.query.is_none() {
            let held_back = judge.host();
            let mut incidents = Incidents::default();
            incidents.add_window(&judge, &held_back, &coverage);
            let diagnoses = held_back.iter().map(|judged| judge.diagnose(judged, &coverage));
            let mut diagnoses = Vec::from_iter(diagnoses);
            diagnoses.sort_by_key(|diagnosis| Reverse(diagnosis.severity()));
            return Ok(Answer { diagnoses, incidents: incidents.finish(), coverage });
        }

        for interval in &window {
            self.consider_rows(interval);
        }
        self.check_unambiguous(MatchQuality::Descendant)?;
        self.check_found()?;
        // Of several replicas the worst is explained. If none is held back, the busiest says most.
        let judged = self.best().map(|candidate| judge.subject(candidate.clone()));
        let worst = judged.max_by_key(|judged| {
            (Severity::of(&judged.causes, &judged.evidence), judged.evidence.total.usage.cpu_ns())
        });
        let diagnoses = Vec::from_iter(worst.map(|worst| {
            let mut diagnosis = judge.diagnose(&worst, &coverage);
            judge.add_victims(&mut diagnosis);
            diagnosis.other_matches = worst.subject.other_titles(self.best());
            diagnosis
        }));
        Ok(Answer { diagnoses, incidents: Vec::new(), coverage })
    }

    /// Whether the interval belongs to the stretch. One that begins a run nearer to the time that was
    /// asked about replaces those before it.
    fn takes(&mut self, interval: &Interval) -> bool {
        let Some((unix_ns, period)) = self.around else { return true };
        let own = interval.period();
        let has_the_time = own.start_unix_ns < unix_ns && unix_ns <= own.end_unix_ns;
        if !period.contains(own.middle_unix_ns()) && !has_the_time {
            return false;
        }
        // Figures add up only within one schema, and times only while the clock runs forward.
        let joins = self.window.last().is_none_or(|last| {
            let runs_forward =
                last.clock == interval.clock || last.end_unix_ns() <= own.start_unix_ns;
            last.has_schema_of(interval) && runs_forward
        });
        if !joins || self.is_complete {
            if own.start_unix_ns >= unix_ns {
                self.is_complete = true;
                return false;
            }
            self.clear();
        }
        true
    }

    fn clear(&mut self) {
        self.window = Window::keeping(self.pinned.clone());
        self.coverage = None;
        self.candidates.clear();
        self.is_complete = false;
    }

    fn consider_rows(&mut self, interval: &Interval) {
        for row @ Row { workload, details, .. } in
            interval.rows.iter().filter(|row| is_present(row))
        {
            self.consider(workload, has_run(row), &details.processes, interval.period());
        }
    }

    fn consider(
        &mut self,
        workload: &Arc<Workload>,
        has_run: bool,
        processes: &[Process],
        seen: Period,
    ) {
        let Some(query) = &self.query else { return };
        let Some(found) = query.try_on(workload, has_run, processes, seen) else { return };
        let quality = found.quality;
        let known = self.candidates.entry(found.id.clone()).or_insert(found);
        known.quality = known.quality.max(quality);
        known.members.insert(workload.key.clone());
    }

    fn best(&self) -> impl Iterator<Item = &Candidate> {
        let best = self.candidates.values().map(|candidate| candidate.quality).max();
        self.candidates.values().filter(move |candidate| Some(candidate.quality) == best)
    }
}
