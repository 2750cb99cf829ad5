//! The whole host: its incidents in order of time, each with its root cause once and its victims under
//! it, and then its standing problems.

use std::cmp::Reverse;

use cgmeter_diagnose::thresholds::MOST;
use cgmeter_diagnose::{Cause, Incident, IncidentVictim, JOBS, Verdict};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Period, Resource, seconds};
use serde_json::{Value, json};

use super::json::named;
use super::words::{NO_PAST, probably};
use super::{Report, Reports, notes};
use crate::view::figures::{duration, period_json, plural};
use crate::view::json::merge;
use crate::view::times::{self, moment};

const COLUMNS: usize = 100;

// These limits keep the text short. JSON has every workload.
const MOST_INCIDENTS: usize = 20;
const MOST_STANDING: usize = 10;
const MOST_VICTIMS: usize = 6;

/// One incident in words.
pub struct IncidentLines {
    pub when: String,
    pub root_cause: String,
    pub victims: Vec<String>,
    pub next_step: String,
}

impl Reports {
    /// A healthy host gets a line, unless `in_detail`.
    pub fn of_the_host(&self, in_detail: bool) -> String {
        let mut text = wrapped(&self.host_summary(), "", "");
        let (incidents, hidden_incidents) = self.incident_lines(false);
        let (standing, hidden_standing) = self.incident_lines(true);
        for lines in &incidents {
            text += &format!("\n{}{}", wrapped(&lines.when, "", ""), lines.body());
        }
        if !standing.is_empty() {
            text += "\nStanding problems\n";
        }
        for lines in &standing {
            text += &format!("\n{}{}", wrapped(&lines.when, "", ""), lines.body());
        }

        let mut notes = Vec::new();
        let hidden = hidden_incidents + hidden_standing;
        if hidden != 0 {
            notes.push(format!(
                "{hidden} milder ones are not shown; --format json has every workload."
            ));
        }
        let coverage = &self.coverage;
        if in_detail || !coverage.measures_stalls {
            notes.push(notes::what_was_covered(coverage, coverage.looked_ns));
        }
        if in_detail {
            notes.extend(notes::no_progress_note(coverage));
            notes.extend_from_slice(&coverage.notes);
        } else {
            notes.extend_from_slice(&self.caveats);
            notes.extend(notes::dropped_note(coverage));
        }
        if coverage.has_overflow {
            notes.push(
                "Workloads that were summed as `overflow` are not judged; see --max-workloads."
                    .to_owned(),
            );
        }
        if !self.incidents.is_empty() {
            notes.extend(notes::no_past_note(coverage).map(str::to_owned));
            notes.push(
                "Times are summed over threads or callers. `cgmeter why NAME` has the evidence."
                    .to_owned(),
            );
            text.push('\n');
        }
        text.extend(notes.iter().map(|note| wrapped(note, "Note: ", "      ")));
        text
    }

    fn host_summary(&self) -> String {
        let coverage = &self.coverage;
        let standing = self.incidents.iter().filter(|incident| incident.is_standing).count();
        let counted = |count: usize, noun| format!("{count} {noun}{}", plural(count as u64));
        let summary = match (self.incidents.len() - standing, standing) {
            (0, 0) => "No incident".to_owned(),
            (new, 0) => counted(new, "incident"),
            (0, _) => counted(standing, "standing problem"),
            (new, _) => format!(
                "{} and {}",
                counted(new, "incident"),
                counted(standing, "standing problem")
            ),
        };
        let lacks_past = self.incidents.is_empty() && notes::no_past_note(coverage).is_some();
        let past = if lacks_past { NO_PAST } else { "" };
        format!(
            "{summary} in the {} up to {}{past}.",
            duration(coverage.length_ns),
            moment(coverage.end_unix_ns)
        )
    }

    /// The worst incidents or standing problems, in order of time, and how many more there are.
    pub fn incident_lines(&self, are_standing: bool) -> (Vec<IncidentLines>, usize) {
        let of_kind = self.incidents.iter().filter(|incident| incident.is_standing == are_standing);
        let mut shown = Vec::from_iter(of_kind);
        let most = if are_standing { MOST_STANDING } else { MOST_INCIDENTS };
        let hidden = shown.len().saturating_sub(most);
        shown.sort_by_key(|incident| Reverse(incident.rank()));
        shown.truncate(most);
        shown.sort_by_key(|incident| incident.period.start_unix_ns);
        (shown.into_iter().map(|incident| self.lines_of(incident)).collect(), hidden)
    }

    pub fn incidents_json(&self) -> Value {
        let object = |incident: &Incident| {
            let report = self.report(&incident.worst);
            let victims = incident.victims.iter().map(|victim| {
                named(&victim.workload, json!({ "seconds": seconds(victim.lost_ns) }))
            });
            let mut object = period_json(incident.period);
            let rest = json!({
                "standing": incident.is_standing,
                "root": report.root_json(),
                "summary": report.root_cause_of(incident),
                "victims": Value::from_iter(victims),
            });
            merge(&mut object, rest);
            object
        };
        self.incidents.iter().map(object).collect()
    }

    fn lines_of(&self, incident: &Incident) -> IncidentLines {
        let report = self.report(&incident.worst);
        let mut victims = Vec::from_iter(
            incident.victims.iter().take(MOST_VICTIMS).map(|victim| report.victim_line(victim)),
        );
        let unlisted = incident.victims.len() - victims.len();
        if unlisted != 0 {
            let at_least = if incident.has_more_victims { "over " } else { "" };
            victims.push(format!("and {at_least}{unlisted} more"));
        }
        // A kill or a crash of the one victim is all in the root cause.
        if matches!(incident.victims[..], [IncidentVictim { lost_ns: 0, .. }]) {
            victims.clear();
        }
        IncidentLines {
            when: when(incident.period, incident.occurrences),
            root_cause: report.root_cause_of(incident),
            victims,
            next_step: report.next_step_with_paths(false),
        }
    }
}

impl IncidentLines {
    fn body(&self) -> String {
        let mut text = wrapped(&self.root_cause, "  ", "  ");
        text.extend(self.victims.iter().map(|victim| wrapped(victim, "    ", "      ")));
        text + &wrapped(&self.next_step, "  Next: ", "        ")
    }
}

impl Report<'_> {
    fn root_cause_of(&self, incident: &Incident) -> String {
        if incident.is_crowding() && incident.victims.len() > 1 {
            "The CPUs are wanted by more work than they can do, and no one workload is the cause."
                .to_owned()
        } else {
            self.root_cause()
        }
    }

    /// A sentence that begins with the culprit, if the trouble is its doing.
    fn root_cause(&self) -> String {
        if let Some(root) = self.root() {
            return root.root_cause();
        }
        let Some((cause, culprit)) =
            self.cause().and_then(|cause| Some((cause, cause.culprit.as_ref()?)))
        else {
            return self.summary();
        };
        let action = match (&cause.verdict, &self.diagnosis.evidence.findings.disk) {
            (Verdict::Neighbour { .. }, _) if self.setup_to_blame().is_some() => {
                return self.summary();
            }
            (Verdict::Neighbour { first_share, .. }, _) if *first_share < MOST => {
                return self.summary();
            }
            (Verdict::Neighbour { .. }, _) if culprit.kind == JOBS => "take the CPUs".to_owned(),
            (Verdict::Neighbour { .. }, _) => "takes the CPUs".to_owned(),
            (Verdict::Stall(Resource::Disk), Some(disk))
                if self.diagnosis.evidence.findings.disk_limit.is_none() =>
            {
                format!("keeps the disk {} busy", disk.name)
            }
            (Verdict::Stall(Resource::Kernel), _) => "holds a file lock".to_owned(),
            _ => return self.summary(),
        };
        let busiest = self.diagnosis.processes_of(culprit).first().filter(|_| culprit.kind != JOBS);
        let busiest = busiest.map(|process| format!(", where {} is busiest,", process.comm));
        format!(
            "{}{} {}{action}.",
            self.title(culprit),
            busiest.unwrap_or_default(),
            probably(cause)
        )
    }

    fn victim_line(&self, victim: &IncidentVictim) -> String {
        let name = self.title(&victim.workload);
        let lost = duration(victim.lost_ns);
        match &victim.waits_for {
            Some(callee) => format!("{name} waited {lost} for {}", self.title(callee)),
            None if victim.lost_ns == 0 => name,
            None if victim.is_of_replies => match self.cause().and_then(Cause::peer) {
                Some(peer) => format!("{name} waited {lost} for {peer}"),
                None => format!("{name} kept callers waiting for {lost}"),
            },
            None => format!("{name} lost {lost}, and ran for {}", duration(victim.ran_ns)),
        }
    }
}

fn when(period: Period, occurrences: usize) -> String {
    let length = match occurrences {
        1 => duration(period.ns()),
        times => format!("{times} times"),
    };
    format!("{} ({length})", times::period(period))
}

fn wrapped(text: &str, first_indent: &str, later_indent: &str) -> String {
    let options = textwrap::Options::new(COLUMNS)
        .initial_indent(first_indent)
        .subsequent_indent(later_indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&escape_controls(text), options) + "\n"
}
