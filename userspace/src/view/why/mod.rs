//! Verdicts with their evidence, for people and for scripts.

mod advice;
mod bar;
mod cpus;
mod evidence;
mod findings;
mod host;
mod inspect;
mod interference;
mod json;
mod notes;
mod replies;
mod settings;
mod states;
#[cfg(test)]
mod tests;
mod words;

use cgmeter_diagnose::{Answer, Cause, Coverage, Diagnosis, Incident};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Period, Workload};

pub use self::bar::state_words;
pub use self::host::IncidentLines;
pub use self::notes::{no_progress_note, what_was_covered};
use super::namesakes::Namesakes;

/// The report on one workload.
pub struct Report<'a> {
    pub diagnosis: &'a Diagnosis,
    most_culprits: usize,
    gaps: Option<&'a [Period]>,
    namesakes: &'a Namesakes,
}

/// The reports of one run, in which no two workloads go by one name.
pub struct Reports {
    diagnoses: Vec<Diagnosis>,
    incidents: Vec<Incident>,
    pub coverage: Coverage,
    /// The most culprits to list.
    most_culprits: usize,
    /// If the reports are about the past, the stretches of which nothing could be read.
    pub gaps: Option<Vec<Period>>,
    /// What could not be read or judged. Even the one line about a healthy host is followed by these.
    caveats: Vec<String>,
    namesakes: Namesakes,
}

impl Reports {
    pub fn new(answer: Answer, caveats: Vec<String>, most_culprits: usize) -> Self {
        let Answer { mut diagnoses, incidents, mut coverage } = answer;
        coverage.notes.splice(0..0, caveats.iter().cloned());
        for diagnosis in &mut diagnoses {
            diagnosis.coverage.notes.clone_from(&coverage.notes);
        }
        let namesakes = Namesakes::among(diagnoses.iter().flat_map(mentioned_workloads));
        Self { diagnoses, incidents, coverage, most_culprits, gaps: None, caveats, namesakes }
    }

    pub fn iter(&self) -> impl Iterator<Item = Report<'_>> {
        self.diagnoses.iter().map(|diagnosis| self.report(diagnosis))
    }

    /// The text about the workload that was named. A healthy one gets a line, unless `in_detail`.
    pub fn of_the_workload(&self, in_detail: bool) -> String {
        let text = |report: Report<'_>| {
            if in_detail || report.cause().is_some() || report.is_mainly_a_culprit() {
                return report.to_string();
            }
            let mut lines = vec![report.all_clear_line()];
            let notes = self.caveats.iter().cloned().chain(report.caveats());
            let notes = notes.chain(notes::dropped_note(&self.coverage));
            lines.extend(notes.map(|note| format!("Note: {note}")));
            lines.iter().map(|line| format!("{}\n", escape_controls(line))).collect()
        };
        self.iter().map(text).collect()
    }

    fn report<'a>(&'a self, diagnosis: &'a Diagnosis) -> Report<'a> {
        let Self { most_culprits, gaps, namesakes, .. } = self;
        Report { diagnosis, most_culprits: *most_culprits, gaps: gaps.as_deref(), namesakes }
    }
}

impl Report<'_> {
    pub fn name(&self) -> String {
        let subject = &self.diagnosis.subject;
        if subject.id.starts_with('/') {
            self.title(&subject.workload)
        } else {
            subject.title.clone()
        }
    }

    fn title(&self, workload: &Workload) -> String {
        self.namesakes.title(workload)
    }

    /// The report on the workload at the end of the chain, if this one waits for another.
    fn root(&self) -> Option<Report<'_>> {
        Some(Report { diagnosis: self.diagnosis.root.as_ref()?, ..*self })
    }

    /// The report on its worst victim. There is none if something else holds the subject back, since
    /// the victim may suffer from the same.
    fn first_victim(&self) -> Option<Report<'_>> {
        let diagnosis = self.diagnosis.first_victim.as_ref()?;
        self.cause().is_none_or(Cause::is_own_doing).then_some(Report { diagnosis, ..*self })
    }

    /// The worst cause, which gives the verdict.
    fn cause(&self) -> Option<&Cause> {
        self.diagnosis.causes.first()
    }
}

/// Every workload that a diagnosis can name.
fn mentioned_workloads(diagnosis: &Diagnosis) -> impl Iterator<Item = &Workload> {
    let Diagnosis { subject, evidence, victims, episodes, .. } = diagnosis;
    let details = &evidence.total.details;
    let culprits = evidence.total.culprits.iter().map(|culprit| &*culprit.workload);
    culprits
        .chain(details.relations.iter().map(|relation| &*relation.workload))
        .chain(details.slowdowns().map(|slowdown| &*slowdown.workload))
        .chain(details.awaited_workloads().map(|(peer, _)| &**peer))
        .chain(victims.iter().map(|victim| &*victim.workload))
        .chain(episodes.iter().filter_map(|episode| episode.cause.culprit.as_deref()))
        .chain([&*subject.workload])
}

/// What `why --format json` would print for one workload.
#[cfg(test)]
pub fn json_of(diagnoser: cgmeter_diagnose::Diagnoser) -> serde_json::Value {
    let answer = diagnoser.conclude(&cgmeter_diagnose::Usual::default()).unwrap();
    Reports::new(answer, Vec::new(), 5).iter().next().unwrap().to_json()
}
