//! What is wrong on the whole host, the worst first, with the victims of one culprit together.

use std::fmt;

use cgmeter_diagnose::{Coverage, Verdict};
use cgmeter_model::Workload;
use cgmeter_model::text::escape_controls;

use super::{Report, Reports, notes};
use crate::view::figures::duration;
use crate::view::times::moment;

// These limits keep the text short. JSON has everything.
const MOST_GROUPS: usize = 10;
const MOST_VICTIMS_IN_GROUP: usize = 10;
const MOST_EPISODES: usize = 3;

pub struct HostReport<'a> {
    pub reports: &'a Reports,
    pub coverage: &'a Coverage,
}

/// The victims of one culprit. A workload that has no culprit is a group by itself.
pub struct VictimGroup<'a> {
    pub culprit: Option<&'a Workload>,
    /// There is at least one.
    pub victims: Vec<Report<'a>>,
}

impl fmt::Display for HostReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.lines() {
            writeln!(f, "{}", escape_controls(&line))?;
        }
        Ok(())
    }
}

impl HostReport<'_> {
    fn lines(&self) -> Vec<String> {
        let groups = self.reports.by_culprit();
        let mut lines = vec![self.summary()];
        for group in groups.iter().take(MOST_GROUPS) {
            lines.push(String::new());
            lines.extend(self.group_lines(group));
        }
        lines.push(String::new());
        let hidden = groups.iter().skip(MOST_GROUPS).map(|group| group.victims.len()).sum();
        lines.extend(self.notes(hidden).iter().map(|note| format!("Note: {note}")));
        if let Some(worst) = groups.first() {
            let id = &worst.victims[0].diagnosis.subject.id;
            lines
                .push(format!("Next: ask about the first, {id}, for the evidence and the remedy."));
        }
        lines
    }

    fn summary(&self) -> String {
        let length = duration(self.coverage.length_ns);
        let end = moment(self.coverage.end_unix_ns);
        match self.reports.diagnoses.len() {
            0 => format!("No workload was held back in the {length} up to {end}."),
            1 => format!("1 workload was held back in the {length} up to {end}."),
            count => format!(
                "{count} workloads were held back in the {length} up to {end}. The worst come first."
            ),
        }
    }

    fn group_lines(&self, VictimGroup { culprit, victims }: &VictimGroup<'_>) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(culprit) = culprit {
            lines.push(self.culprit_heading(culprit, victims));
        }
        let indent = if culprit.is_some() { "  " } else { "" };
        for victim in victims.iter().take(MOST_VICTIMS_IN_GROUP) {
            lines.push(format!("{indent}{}", self.victim_line(victim)));
            if victim.diagnosis.episodes.len() > 1 {
                for episode in victim.episodes(MOST_EPISODES) {
                    lines.push(format!("    {episode}"));
                }
            }
        }
        if victims.len() > MOST_VICTIMS_IN_GROUP {
            lines.push(format!("  and {} more", victims.len() - MOST_VICTIMS_IN_GROUP));
        }
        lines
    }

    fn culprit_heading(&self, culprit: &Workload, victims: &[Report<'_>]) -> String {
        let title = self.reports.namesakes.title(culprit);
        let id = culprit.id();
        // Only the diagnosis of a direct victim has the culprit's processes.
        let direct_victim = victims.iter().find(|victim| {
            let blamed = victim.cause().and_then(|cause| cause.culprit.as_ref());
            blamed.is_some_and(|blamed| blamed.key == culprit.key)
        });
        match direct_victim.and_then(|victim| victim.diagnosis.processes_of(culprit).first()) {
            Some(busiest) => {
                format!("Because of {title} ({id}, where {} is busiest):", busiest.comm)
            }
            None => format!("Because of {title} ({id}):"),
        }
    }

    fn victim_line(&self, report: &Report<'_>) -> String {
        let evidence = &report.diagnosis.evidence;
        let mut line = report.summary();
        let lost_ns = report.cause().map_or(0, |cause| cause.lost_ns);
        if lost_ns != 0 {
            let ran = duration(evidence.total.usage.cpu_ns());
            line += &format!(" It lost {}, and ran for {ran}.", duration(lost_ns));
        }
        if self.coverage.is_searched {
            let length = duration(evidence.total.span.ns());
            line += &format!(" That was in the {length} up to {}.", moment(evidence.end_unix_ns));
        }
        line
    }

    fn notes(&self, hidden_victims: usize) -> Vec<String> {
        let mut notes = Vec::new();
        if hidden_victims != 0 {
            notes.push(format!("{hidden_victims} more are not shown; --format json has all."));
        }
        notes.push(notes::what_was_covered(self.coverage, self.coverage.looked_ns));
        notes.extend(notes::no_progress_note(self.coverage));
        notes.extend_from_slice(&self.coverage.notes);
        notes
    }
}

impl Reports {
    pub fn by_culprit(&self) -> Vec<VictimGroup<'_>> {
        let mut groups = Vec::<VictimGroup<'_>>::new();
        for report in self.iter() {
            let cause = report.diagnosis.causes.first();
            let culprit = cause.and_then(|cause| cause.first_culprit()).map(|culprit| &**culprit);
            let same_group = groups.iter_mut().find(|group| match (group.culprit, culprit) {
                (Some(known), Some(culprit)) => known.key == culprit.key,
                _ => false,
            });
            match same_group {
                Some(group) => group.victims.push(report),
                None => groups.push(VictimGroup { culprit, victims: vec![report] }),
            }
        }
        for group in &mut groups {
            // A victim that only waits for another victim comes after it.
            group.victims.sort_by_key(|victim| {
                victim.cause().is_some_and(|cause| matches!(cause.verdict, Verdict::Dependency(_)))
            });
        }
        groups
    }
}
