//! What is wrong on the whole host, the worst first, with the victims of one culprit together.

use std::fmt;

use cgmeter_diagnose::{Cause, Coverage, Verdict};
use cgmeter_model::Workload;
use cgmeter_model::text::escape_controls;

use super::{Report, Reports, notes};
use crate::view::figures::duration;
use crate::view::times::moment;

/// The most groups to show, and victims in each. JSON has all.
const SHOWN: usize = 10;
const SHOWN_EPISODES: usize = 3;

pub struct HostReport<'a> {
    pub reports: &'a Reports,
    pub coverage: &'a Coverage,
}

impl fmt::Display for HostReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |text: String| writeln!(f, "{}", escape_controls(&text));
        let (length, end) = (duration(self.coverage.length_ns), moment(self.coverage.end_unix_ns));
        let groups = self.reports.by_culprit();
        line(match self.reports.diagnoses.len() {
            0 => format!("No workload was held back in the {length} up to {end}."),
            1 => format!("1 workload was held back in the {length} up to {end}."),
            count => format!(
                "{count} workloads were held back in the {length} up to {end}. The worst come first."
            ),
        })?;
        for (culprit, victims) in groups.iter().take(SHOWN) {
            line(String::new())?;
            if let Some(culprit) = culprit {
                let is_direct =
                    |it: &Cause| it.culprit.as_ref().is_some_and(|it| it.key == culprit.key);
                let busiest = victims.iter().find(|it| it.cause().is_some_and(is_direct));
                let busiest = busiest.and_then(|it| it.diagnosis.processes_of(culprit).first());
                let busiest =
                    busiest.map(|it| format!(", where {} is busiest", it.comm)).unwrap_or_default();
                line(format!(
                    "Because of {} ({}{busiest}):",
                    victims[0].title(culprit),
                    culprit.id()
                ))?;
            }
            for victim in victims.iter().take(SHOWN) {
                line(format!(
                    "{}{}",
                    if culprit.is_some() { "  " } else { "" },
                    self.entry(victim)
                ))?;
                let episodes = victim
                    .episodes(SHOWN_EPISODES)
                    .into_iter()
                    .filter(|_| victim.diagnosis.episodes.len() > 1);
                episodes.map(|episode| format!("    {episode}")).try_for_each(&mut line)?;
            }
            if victims.len() > SHOWN {
                line(format!("  and {} more", victims.len() - SHOWN))?;
            }
        }
        line(String::new())?;
        let hidden = groups.iter().skip(SHOWN).map(|(_, victims)| victims.len()).sum::<usize>();
        let hidden =
            (hidden != 0).then(|| format!("{hidden} more are not shown; --format json has all."));
        let covered = notes::what_was_covered(self.coverage, self.coverage.looked_ns);
        let notes = hidden
            .into_iter()
            .chain([covered])
            .chain(notes::of_progress(self.coverage))
            .chain(self.coverage.notes.clone());
        notes.map(|note| format!("Note: {note}")).try_for_each(&mut line)?;
        match groups.first() {
            Some((_, victims)) => line(format!(
                "Next: ask about the first, {}, for the evidence and the remedy.",
                victims[0].diagnosis.subject.id
            )),
            None => Ok(()),
        }
    }
}

impl Reports {
    /// A workload that has no culprit is a group by itself.
    pub fn by_culprit(&self) -> Vec<(Option<&Workload>, Vec<Report<'_>>)> {
        let mut groups = Vec::<(Option<&Workload>, Vec<_>)>::new();
        for report in self.iter() {
            let culprit =
                report.diagnosis.causes.first().and_then(|cause| Some(&**cause.first_culprit()?));
            let is_same =
                |other: Option<&Workload>| other.zip(culprit).is_some_and(|(a, b)| a.key == b.key);
            match groups.iter_mut().find(|(other, _)| is_same(*other)) {
                Some((_, victims)) => victims.push(report),
                None => groups.push((culprit, vec![report])),
            }
        }
        for (_, victims) in &mut groups {
            // Those that only wait for another victim come after it.
            victims.sort_by_key(|it| {
                it.cause().is_some_and(|it| matches!(it.verdict, Verdict::Dependency(_)))
            });
        }
        groups
    }
}

impl HostReport<'_> {
    fn entry(&self, report: &Report<'_>) -> String {
        let evidence = &report.diagnosis.evidence;
        let lost_ns = report.cause().map_or(0, |cause| cause.lost_ns);
        let lost = (lost_ns != 0).then(|| {
            format!(
                " It lost {}, and ran for {}.",
                duration(lost_ns),
                duration(evidence.total.usage.cpu_ns())
            )
        });
        let when = self.coverage.is_searched.then(|| {
            format!(
                " That was in the {} up to {}.",
                duration(evidence.total.span.ns()),
                moment(evidence.end_unix_ns)
            )
        });
        [Some(report.summary()), lost, when].into_iter().flatten().collect()
    }
}
