//! What changed between two periods, for people and for scripts.

use std::fmt;

use cgmeter_diagnose::{Change, Comparison, Figure, State, WorkloadChanges};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{UsualEvent, seconds};
use cgmeter_store::Continuity;
use serde_json::{Value, json};

use super::figures::{duration, period_json};
use super::json::merge;
use super::namesakes::Namesakes;
use super::{continuity, times};
use crate::view::why::mark_and_words;

/// The most workloads in the table. JSON has all.
const SHOWN: usize = 20;

pub struct DiffReport {
    comparison: Comparison,
    /// Before and after, each with the name of its source.
    sides: [(String, Continuity); 2],
    namesakes: Namesakes,
}

impl DiffReport {
    pub fn new(comparison: Comparison, sides: [(String, Continuity); 2]) -> Self {
        let namesakes = Namesakes::among(comparison.workloads.values().map(|it| &**it));
        Self { comparison, sides, namesakes }
    }

    pub fn to_json(&self) -> Value {
        let [before, after] = self.sides.each_ref().map(|(source, read)| {
            let mut side = period_json(read.read.unwrap_or_default());
            merge(&mut side, json!({ "covered_s": seconds(read.covered_ns), "source": source }));
            side
        });
        let change = |Change { figure, before, after, .. }: &Change| {
            let culprit =
                if let Figure::Culprit(name, _) = figure { Some(self.title(name)) } else { None };
            let resource = match figure {
                Figure::Stall(resource) | Figure::Culprit(_, Some(resource)) => {
                    Some(resource.name())
                }
                Figure::Culprit(_, None) => Some("cpu"),
                _ => None,
            };
            json!({ "figure": json_name(figure), "resource": resource, "culprit": culprit, "before": before, "after": after })
        };
        let workloads =
            self.comparison.changed.iter().map(|WorkloadChanges { name, instances, changes }| {
                json!({
                    "name": self.title(name),
                    "cgroups_before": instances[0],
                    "cgroups_after": instances[1],
                    "changes": Value::from_iter(changes.iter().map(change)),
                })
            });
        json!({
            "before": before,
            "after": after,
            "workloads": Value::from_iter(workloads),
            "unchanged": self.comparison.unchanged,
            "notes": self.notes(),
        })
    }

    /// A stable name that is only a path gives way to the workload's usual title.
    fn title(&self, name: &str) -> String {
        let workload = self.comparison.workloads.get(name).filter(|_| name.starts_with('/'));
        workload.map_or(name.to_owned(), |it| self.namesakes.title(it))
    }

    fn notes(&self) -> Vec<String> {
        let Comparison { has_counters, has_stalls, .. } = self.comparison;
        let lacks = [(has_counters, "IPC and cache misses"), (has_stalls, "Stalls")]
            .into_iter()
            .filter(|it| !it.0);
        let lacks = lacks.map(|(_, what)| {
            format!("{what} were not measured on both sides, and are not compared.")
        });
        let mut notes = Vec::from_iter(
            self.sides.iter().flat_map(|(_, read)| continuity::notes(read)).chain(lacks),
        );
        notes.dedup();
        notes
    }

    fn line(&self, Change { figure, before, after, .. }: &Change) -> String {
        let (label, unit) = match figure {
            Figure::Cpu => ("running".to_owned(), " CPUs"),
            Figure::Wait => (mark_and_words(State::Waiting).1.to_owned(), " s/s"),
            Figure::WaitP99 => ("p99 of its waits".to_owned(), ""),
            Figure::Throttled => ("throttled".to_owned(), " s/s"),
            Figure::Stall(resource) => {
                (mark_and_words(State::Stalled(*resource)).1.to_owned(), " s/s")
            }
            Figure::OomKills => ("killed for memory".to_owned(), ""),
            Figure::Ipc => ("IPC".to_owned(), ""),
            Figure::Misses(event) => (event.to_string(), " per 1,000 instructions"),
            Figure::Culprit(_, resource) => {
                (format!("new culprit, for {}", resource.map_or("a CPU", |it| it.name())), " s/s")
            }
        };
        let [from, to] = [*before, *after].map(|value| match figure {
            Figure::WaitP99 => duration((value * 1e9) as u64),
            Figure::OomKills => value.to_string(),
            _ if value < 0.0005 => "0".to_owned(),
            _ => format!("{value:.*}", if value < 0.1 { 3 } else { 2 }),
        });
        let remark = match (figure, after / before) {
            (Figure::Culprit(name, _), _) => self.title(name),
            _ if from == "0" || to == "0" => String::new(),
            (_, 100.0..) => "over 100 times".to_owned(),
            (_, factor @ 3.0..) => format!("{factor:.0} times"),
            (_, factor) => format!("{:+.0}%", 100.0 * (factor - 1.0)),
        };
        format!("  {label:<24} {from:>7} → {:<12} {remark}", to + unit).trim_end().to_owned()
    }
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |text: String| writeln!(f, "{}", escape_controls(&text));
        let Comparison { changed, unchanged, .. } = &self.comparison;
        let plural = |count: usize| {
            if count == 1 { "1 workload".to_owned() } else { format!("{count} workloads") }
        };
        line(match changed.len() {
            0 => format!("Nothing changed beyond its usual variation, in {}.", plural(*unchanged)),
            count => format!(
                "{} changed, and {unchanged} did not. The largest changes come first.",
                plural(count)
            ),
        })?;
        line(String::new())?;
        let has_two_sources = self.sides[0].0 != self.sides[1].0;
        for (heading, (source, read)) in ["Before", "After"].into_iter().zip(&self.sides) {
            let source = if has_two_sources { format!(", in {source}") } else { String::new() };
            line(format!(
                "  {heading:<6}  {}{source}",
                times::period(read.read.unwrap_or_default())
            ))?;
        }
        for WorkloadChanges { name, instances: [before, after], changes } in
            changed.iter().take(SHOWN)
        {
            let remark = match (before.len(), after.len()) {
                (0, _) => " (new)".to_owned(),
                (_, 0) => " (gone)".to_owned(),
                (before, after) if before != after => format!(" ({before} → {after} instances)"),
                _ if before != after => " (restarted)".to_owned(),
                _ => String::new(),
            };
            line(String::new())?;
            line(self.title(name) + &remark)?;
            changes.iter().try_for_each(|change| line(self.line(change)))?;
        }
        line(String::new())?;
        let hidden = (changed.len() > SHOWN).then(|| {
            format!("{} more are not shown; --format json has all.", changed.len() - SHOWN)
        });
        let unit = (!changed.is_empty())
            .then(|| "s/s is seconds lost in each second, summed over threads.".to_owned());
        hidden
            .into_iter()
            .chain(unit)
            .chain(self.notes())
            .try_for_each(|note| line(format!("Note: {note}")))
    }
}

fn json_name(figure: &Figure) -> &'static str {
    match figure {
        Figure::Cpu => "cpu",
        Figure::Wait => "wait",
        Figure::WaitP99 => "wait_p99_s",
        Figure::Throttled => "throttled",
        Figure::Stall(_) => "stall",
        Figure::OomKills => "oom_kills",
        Figure::Ipc => "ipc",
        Figure::Misses(UsualEvent::LlcMisses) => "llc_mpki",
        Figure::Misses(_) => "mpki",
        Figure::Culprit(..) => "culprit",
    }
}
