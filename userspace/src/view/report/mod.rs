//! One HTML page for someone who has never heard of cgmeter. It has no script, and fetches nothing.
//!
//! Users' text reaches it only through the template, which escapes. The charts have none.

mod charts;

use std::cmp::Reverse;

use anyhow::Result;
use cgmeter_diagnose::{Coverage, State, Timelines};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Interval, RelationKind, Resource, Row};
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::figures::{duration, percent};
use super::namesakes::Namesakes;
use super::times;
use super::why::{Report, Reports, mark_and_words, of_progress, what_was_covered};

/// How many workloads the summary has, and how many of them are open at first.
const SUMMARISED: usize = 10;
const OPEN: usize = 3;

/// A chart takes some 10 kB, so the mildest of a great many get only their words.
const CHARTED: usize = 500;

const MOST_DELAYS: usize = 15;
const MOST_CHIEF_CULPRITS: usize = 3;
const MOST_EPISODES: usize = 10;

pub struct HtmlReport<'a> {
    /// Each workload's worst stretch, the worst first.
    pub reports: &'a Reports,
    pub coverage: &'a Coverage,
    pub timelines: &'a Timelines,
    /// All of the period as one interval.
    pub total: &'a Interval,
}

impl HtmlReport<'_> {
    pub fn render(&self) -> Result<String> {
        let Self { coverage, timelines, total, .. } = self;
        let namesakes = Namesakes::among(total.all_rows().map(|row| &*row.workload));
        let affected =
            self.reports.iter().enumerate().map(|(at, report)| self.workload(at, &report));
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        // Its name turns escaping on.
        environment.add_template("report.html", include_str!("report.html"))?;
        let covered = what_was_covered(coverage, coverage.looked_ns);
        Ok(environment.get_template("report.html")?.render(context! {
            style => Value::from_safe_string(include_str!("report.css").to_owned()),
            host => text(total.schema.node_name.as_deref().unwrap_or("this host")),
            period => times::period(timelines.period),
            covered => duration(coverage.length_ns),
            cpus => total.health.cpus,
            workloads => total.rows.iter().filter(|row| row.workload.path().is_some()).count(),
            affected => affected.collect::<Result<Vec<_>>>()?,
            summarised => SUMMARISED,
            chief_culprits => self.chief_culprits(&namesakes),
            delays => self.delays(&namesakes),
            states => Vec::from_iter(State::all().zip(charts::STATE_COLOURS).map(|(state, colour)| {
                context! { words => mark_and_words(state).1, meaning => meaning(state), colour => charts::css(colour) }
            })),
            notes => Vec::from_iter(coverage.notes.iter().chain([&covered]).chain(&of_progress(coverage)).map(|note| text(note))),
            version => env!("CARGO_PKG_VERSION"),
        })?)
    }

    fn workload(&self, at: usize, report: &Report<'_>) -> Result<Value> {
        let diagnosis = report.diagnosis;
        let (parts, period) =
            (self.timelines.of(&diagnosis.subject.workload.key), self.timelines.period);
        let chart = |svg: Result<String>| svg.map(Value::from_safe_string);
        let is_shown = |at: &usize| parts.iter().flatten().any(|part| part.seconds[*at] > 0.001);
        let facts = report.sections().into_iter().filter(|(_, lines)| !lines.is_empty()).map(
            |(heading, lines)| {
                context! { heading, lines => Vec::from_iter(lines.iter().map(|line| text(line))) }
            },
        );
        Ok(context! {
            name => text(&report.name()),
            summary => text(&report.summary()),
            next_step => text(&report.next_step()),
            worst => times::moment(diagnosis.evidence.end_unix_ns),
            lost => duration(diagnosis.episodes.iter().map(|it| it.lost_ns).sum()),
            episodes => Vec::from_iter(report.episodes(MOST_EPISODES).iter().map(|line| text(line))),
            facts => Vec::from_iter(facts),
            states => Vec::from_iter((0..State::COUNT).filter(is_shown)),
            timeline => (at < CHARTED).then(|| chart(charts::timeline(&parts, period))).transpose()?,
            heat_map => (at < CHARTED).then(|| chart(charts::heat_map(&parts, period))).transpose()?,
            has_gaps => parts.iter().any(Option::is_none),
            is_open => at < OPEN,
        })
    }

    /// Those with several victims, the most first.
    fn chief_culprits(&self, namesakes: &Namesakes) -> Value {
        let groups = self.reports.by_culprit().into_iter();
        let mut culprits =
            Vec::from_iter(groups.filter_map(|(culprit, victims)| Some((culprit?, victims.len()))));
        culprits.sort_by_key(|(_, victims)| Reverse(*victims));
        let chief = culprits.into_iter().filter(|(_, victims)| *victims > 1);
        chief
            .take(MOST_CHIEF_CULPRITS)
            .map(|(culprit, victims)| context! { name => text(&namesakes.title(culprit)), victims })
            .collect()
    }

    /// Who delayed whom, the longest first.
    fn delays(&self, namesakes: &Namesakes) -> Value {
        let mut delays = Vec::new();
        for row @ Row { culprits, details, .. } in
            self.total.rows.iter().filter(|row| row.workload.path().is_some())
        {
            delays.extend(
                culprits.iter().map(|it| (it.wait_ns, &it.workload, row, "took the CPU from")),
            );
            delays.extend(
                details
                    .relations
                    .iter()
                    .filter_map(|it| Some((it.ns, &it.workload, row, deed(it.kind)?))),
            );
            delays.extend(
                details
                    .slowdowns()
                    .map(|it| (it.ns, &it.workload, row, "shared a core or a cache with")),
            );
        }
        delays.sort_by_key(|(ns, ..)| Reverse(*ns));
        let longest_ns = delays.first().map_or(0, |(ns, ..)| *ns);
        // What would be an empty bar is noise.
        delays.retain(|(ns, ..)| *ns > (longest_ns / 200).max(self.total.span.ns() / 1000));
        let listed = delays.iter().take(MOST_DELAYS).map(|(ns, culprit, row, deed)| {
            context! {
                culprit => text(&namesakes.title(culprit)),
                deed => *deed,
                victim => text(&namesakes.title(&row.workload)),
                lost => duration(*ns),
                width => percent(*ns as f64 / longest_ns as f64),
            }
        });
        context! { listed => Vec::from_iter(listed), more => delays.len().saturating_sub(MOST_DELAYS) }
    }
}

/// A wakeup by itself delays nobody.
fn deed(kind: RelationKind) -> Option<&'static str> {
    Some(match kind {
        RelationKind::Stall(Resource::Disk) => "filled the disk's queue for",
        RelationKind::Stall(Resource::Memory) => "took memory from",
        RelationKind::Stall(_) | RelationKind::Lock => "held a lock against",
        RelationKind::Quota => "used up the CPU limit of",
        RelationKind::Wakeup => return None,
    })
}

fn meaning(state: State) -> &'static str {
    match state {
        State::Running => "It had a CPU, and was at work.",
        State::Waiting => "It was ready to work, but every CPU that it may use was taken.",
        State::Throttled => "It had used up its CPU limit, and was made to pause.",
        State::Stalled(Resource::Disk) => "It waited for a disk to read or write.",
        State::Stalled(Resource::Memory) => {
            "Memory was short, so it had to free some, or to read back what had been pushed out."
        }
        State::Stalled(Resource::Kernel) => {
            "It waited for something else in the operating system, such as a lock."
        }
        State::Stalled(Resource::Interrupts) => {
            "Its CPU was busy with the hardware's work, such as network packets."
        }
        State::Stalled(Resource::Steal) => {
            "This is a virtual machine, and its CPU was given to another."
        }
    }
}

/// HTML's escapes do not stop a name from reversing the text around it.
fn text(text: &str) -> String {
    escape_controls(text).into_owned()
}
