//! One HTML page for someone who has never heard of cgmeter. It has no script, and fetches nothing.
//!
//! Text from the host, such as a workload's name, reaches the page only through the template, which
//! escapes it. The charts contain no such text.

mod charts;

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;
use cgmeter_diagnose::{State, Timelines};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Interval, LossKind, RelationKind, Resource, Workload};
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::figures::{duration, percent};
use super::namesakes::Namesakes;
use super::times;
use super::why::{IncidentLines, Report, Reports, no_progress_note, state_words, what_was_covered};

/// How many workloads have their details unfolded when the page loads.
const MOST_OPEN: usize = 3;

/// A chart takes some 10 kB, so the workloads after this many get only their words.
pub const MOST_CHARTED: usize = 500;

// These limits keep each list short enough to read.
const MOST_DELAYS: usize = 15;
const MOST_EPISODES: usize = 10;

/// A delay shorter than the longest by this factor would have an empty bar.
const MOST_DELAY_RATIO: u64 = 200;

/// A delay shorter than the whole period by this factor is noise.
const MOST_PERIOD_RATIO: u64 = 1000;

/// A state is in a chart's legend once it takes this many seconds a second in some part.
const LEAST_IN_LEGEND: f32 = 0.001;

/// Time that one workload lost to another.
struct Delay<'a> {
    culprit: &'a Workload,
    action: &'static str,
    victim: &'a Workload,
    ns: u64,
}

pub struct HtmlReport<'a> {
    /// A report on each workload's worst stretch, the worst first.
    pub reports: &'a Reports,
    /// About how many more workloads were held back than there are reports.
    pub unlisted_count: u64,
    pub timelines: &'a Timelines,
    /// The whole period, summed into one interval.
    pub total: &'a Interval,
    /// How many workloads have no row of their own in that sum.
    pub folded_count: u64,
}

impl HtmlReport<'_> {
    pub fn render(&self) -> Result<String> {
        let Self { timelines, total, .. } = self;
        let coverage = &self.reports.coverage;
        let namesakes = Namesakes::among(total.all_rows().map(|row| &*row.workload));
        let mut affected = Vec::new();
        for (rank, report) in self.reports.iter().enumerate() {
            affected.push(self.workload(rank, &report)?);
        }
        let states = State::all().zip(charts::STATE_COLOURS).map(|(state, colour)| {
            context! {
                words => state_words(state),
                meaning => meaning(state),
                colour => charts::css(colour),
            }
        });
        let mut notes = coverage.notes.clone();
        notes.push(what_was_covered(coverage, coverage.looked_ns));
        notes.extend(no_progress_note(coverage));
        let with_rows = total.rows.iter().filter(|row| row.workload.path().is_some()).count();
        let workloads = with_rows as u64 + self.folded_count;
        let held_back = workloads.min(affected.len() as u64 + self.unlisted_count);

        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        // The `.html` in the template's name turns escaping on.
        environment.add_template("report.html", include_str!("report.html"))?;
        Ok(environment.get_template("report.html")?.render(context! {
                   style => Value::from_safe_string(include_str!("report.css").to_owned()),
                   host => safe_text(total.schema.node_name.as_deref().unwrap_or("this host")),
                   period => times::axis(&timelines.axis),
                   covered => duration(coverage.length_ns),
                   cpus => total.health.cpus,
                   workloads,
                   held_back,
                   affected,
                   incidents => self.incidents(false),
        standing => self.incidents(true),
                   delays => self.delay_table(&namesakes),
                   states => Vec::from_iter(states),
                   notes => safe_lines(&notes),
                   version => env!("CARGO_PKG_VERSION"),
               })?)
    }

    /// What the template shows of one workload. The worst has `rank` 0.
    fn workload(&self, rank: usize, report: &Report<'_>) -> Result<Value> {
        let diagnosis = report.diagnosis;
        let parts = self.timelines.of(&diagnosis.subject.workload.key);
        let axis = &self.timelines.axis;
        let mut timeline = None;
        let mut heat_map = None;
        if rank < MOST_CHARTED {
            timeline = Some(Value::from_safe_string(charts::timeline(&parts, axis)?));
            heat_map = Some(Value::from_safe_string(charts::heat_map(&parts, axis)?));
        }
        let is_in_legend = |state: &usize| {
            parts.iter().flatten().any(|part| part.seconds[*state] > LEAST_IN_LEGEND)
        };
        let mut facts = Vec::new();
        for (heading, lines) in report.sections() {
            if !lines.is_empty() {
                facts.push(context! { heading, lines => safe_lines(&lines) });
            }
        }
        Ok(context! {
            name => safe_text(&report.name()),
            summary => safe_text(&report.summary()),
            next_step => safe_text(&report.next_step()),
            episodes => safe_lines(&report.episodes(MOST_EPISODES)),
            facts,
            states => Vec::from_iter((0..State::COUNT).filter(is_in_legend)),
            timeline,
            heat_map,
            has_gaps => parts.iter().any(Option::is_none),
            is_open => rank < MOST_OPEN,
        })
    }

    /// The incidents, or the standing problems, in order of time.
    fn incidents(&self, are_standing: bool) -> Value {
        let (incidents, more) = self.reports.incident_lines(are_standing);
        let listed =
            incidents.iter().map(|IncidentLines { when, root_cause, victims, next_step }| {
                context! {
                    when,
                    root_cause => safe_text(root_cause),
                    victims => safe_lines(victims),
                    next_step => safe_text(next_step),
                }
            });
        context! { listed => Vec::from_iter(listed), more }
    }

    /// Who delayed whom, the longest delay first.
    fn delay_table(&self, namesakes: &Namesakes) -> Value {
        let mut delays = self.all_delays();
        delays.sort_by_key(|delay| Reverse(delay.ns));
        let longest_ns = delays.first().map_or(0, |delay| delay.ns);
        let noise_ns =
            (longest_ns / MOST_DELAY_RATIO).max(self.total.span.ns() / MOST_PERIOD_RATIO);
        delays.retain(|delay| delay.ns > noise_ns);
        let listed = delays.iter().take(MOST_DELAYS).map(|delay| {
            context! {
                culprit => safe_text(&namesakes.title(delay.culprit)),
                action => delay.action,
                victim => safe_text(&namesakes.title(delay.victim)),
                lost => duration(delay.ns),
                width => percent(delay.ns as f64 / longest_ns as f64),
            }
        });
        let more = delays.len().saturating_sub(MOST_DELAYS);
        context! { listed => Vec::from_iter(listed), more }
    }

    fn all_delays(&self) -> Vec<Delay<'_>> {
        let mut delays = Vec::new();
        // A hog waits behind its victims too, but that is no delay of their making.
        let held_back = HashSet::<_>::from_iter(
            self.reports.iter().map(|report| &report.diagnosis.subject.workload.key),
        );
        for row in self.total.rows.iter().filter(|row| held_back.contains(&row.workload.key)) {
            let victim = &*row.workload;
            let mut add = |culprit, action, ns| delays.push(Delay { culprit, action, victim, ns });
            for culprit in &row.culprits {
                add(&*culprit.workload, "took the CPU from", culprit.wait_ns);
            }
            for relation in &row.details.relations {
                if let Some(action) = action(relation.kind) {
                    add(&*relation.workload, action, relation.ns);
                }
            }
            for (server, ns) in row.culprits_of(LossKind::Reply) {
                add(&**server, "owed replies to", ns);
            }
            for slowdown in row.details.slowdowns() {
                add(&*slowdown.workload, "shared a core or a cache with", slowdown.ns);
            }
        }
        delays
    }
}

/// What a culprit did to its victim. A wakeup by itself delays nobody.
fn action(kind: RelationKind) -> Option<&'static str> {
    Some(match kind {
        RelationKind::Stall(Resource::Disk) => "filled the disk's queue for",
        RelationKind::Stall(Resource::Memory) => "took memory from",
        RelationKind::Stall(_) | RelationKind::Lock => "held a lock against",
        RelationKind::Quota => "used up the CPU limit of",
        RelationKind::Wakeup | RelationKind::Call | RelationKind::Pids => return None,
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

/// HTML's escapes leave in the control characters with which a name could reverse the text around it.
fn safe_text(text: &str) -> String {
    escape_controls(text).into_owned()
}

fn safe_lines(lines: &[String]) -> Vec<String> {
    lines.iter().map(|line| safe_text(line)).collect()
}
