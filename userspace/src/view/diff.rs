//! What changed between two periods, for people and for scripts.

use std::fmt;

use cgmeter_diagnose::{Change, Comparison, Figure, Instances, State, WorkloadChanges};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Basis, LossKind, UsualEvent, seconds};
use cgmeter_store::Continuity;
use serde_json::{Value, json};

use super::continuity;
use super::figures::{period_json, plural, quantile};
use super::folded;
use super::json::merge;
use super::namesakes::Namesakes;
use super::why::{Reports, state_words};

/// The most workloads in the table. JSON has all of them.
const MOST_WORKLOADS: usize = 20;

/// A value below this would be shown as `0.000`.
const LEAST_VALUE: f64 = 0.0005;

/// A value below this needs a third decimal to have two digits.
const SMALL_VALUE: f64 = 0.1;

/// From this factor up, "3 times" is easier to read than "+200%".
const LEAST_FACTOR: f64 = 3.0;

/// A larger factor says only that the earlier value was next to nothing.
const MOST_FACTOR: f64 = 100.0;

pub struct DiffReport {
    comparison: Comparison,
    /// They have the incidents of the time after.
    after: Reports,
    /// What was read before and after, each with the name of its source.
    sides: [(String, Continuity); 2],
    namesakes: Namesakes,
}

impl DiffReport {
    pub fn new(comparison: Comparison, after: Reports, sides: [(String, Continuity); 2]) -> Self {
        let namesakes = Namesakes::among(comparison.workloads.values().map(AsRef::as_ref));
        Self { comparison, after, sides, namesakes }
    }

    pub fn to_json(&self) -> Value {
        let [before, after] = self.sides.each_ref().map(|(source, continuity)| {
            let mut side = period_json(continuity.read.unwrap_or_default());
            let covered_s = seconds(continuity.covered_ns);
            merge(&mut side, json!({ "covered_s": covered_s, "source": source }));
            side
        });
        let workloads = self.comparison.changed.iter().map(|workload| {
            let changes = workload.changes.iter().map(|change| self.change_json(change));
            let [before, after] = &workload.instances;
            let mut object = json!({
                "name": self.title(&workload.name),
                "cgroups_before": before.ids,
                "cgroups_after": after.ids,
                "changes": Value::from_iter(changes),
            });
            if before.unlisted != 0 || after.unlisted != 0 {
                object["unlisted_before"] = before.unlisted.into();
                object["unlisted_after"] = after.unlisted.into();
            }
            object
        });
        json!({
            "before": before,
            "after": after,
            "workloads": Value::from_iter(workloads),
            "incidents": self.after.incidents_json(),
            "unchanged": self.comparison.unchanged,
            "notes": self.notes(),
        })
    }

    fn change_json(&self, Change { figure, before, after, is_guess, .. }: &Change) -> Value {
        let culprit = match figure {
            Figure::Culprit(name, _) => Some(self.title(name)),
            _ => None,
        };
        let resource = match figure {
            Figure::Stall(resource) | Figure::Culprit(_, LossKind::Stall(resource)) => {
                Some(resource.name())
            }
            Figure::Culprit(_, LossKind::Quota) => Some("quota"),
            Figure::Culprit(_, LossKind::Lock) => Some("lock"),
            Figure::Culprit(_, LossKind::Reply) => Some("reply"),
            Figure::Culprit(..) => Some("cpu"),
            _ => None,
        };
        let basis = match figure {
            Figure::Culprit(..) if *is_guess => Some(Basis::Inferred),
            Figure::Culprit(_, LossKind::Quota) => Some(Basis::Exact),
            Figure::Culprit(..) => Some(Basis::Sampled),
            _ => None,
        };
        json!({
            "figure": json_name(figure),
            "resource": resource,
            "culprit": culprit,
            "before": before,
            "after": after,
            "basis": basis,
        })
    }

    /// A stable name that is only a path is replaced by the workload's usual title.
    fn title(&self, stable_name: &str) -> String {
        match self.comparison.workloads.get(stable_name) {
            Some(workload) if stable_name == workload.id() => self.namesakes.title(workload),
            _ => stable_name.to_owned(),
        }
    }

    fn notes(&self) -> Vec<String> {
        let not_compared =
            |what: &str| format!("{what} were not measured on both sides, and are not compared.");
        let mut notes = Vec::new();
        for (_, side) in &self.sides {
            notes.extend(continuity::notes(side));
        }
        if let [Some(before), Some(after)] = self.sides.each_ref().map(|(_, side)| &side.host)
            && before != after
        {
            notes.push(format!("This compares two hosts: {before} before, and {after} after."));
        }
        if !self.comparison.has_counters {
            notes.push(not_compared("IPC and cache misses"));
        }
        if !self.comparison.has_stalls {
            notes.push(not_compared("Stalls"));
        }
        if self.comparison.folded_counts != [0; 2] {
            notes.push(folded::diff_note(self.comparison.folded_counts));
        }
        notes.dedup();
        notes
    }

    fn lines(&self) -> Vec<String> {
        let changed = &self.comparison.changed;
        let mut lines = vec![self.summary(), String::new()];
        let has_two_sources = self.sides[0].0 != self.sides[1].0;
        for (heading, (source, continuity)) in ["Before", "After"].into_iter().zip(&self.sides) {
            let period = continuity::when(continuity);
            let source = if has_two_sources { format!(", in {source}") } else { String::new() };
            lines.push(format!("  {heading:<6}  {period}{source}"));
        }
        let (incidents, _) = self.after.incident_lines(false);
        for (index, incident) in incidents.iter().enumerate() {
            if index == 0 {
                lines.extend([String::new(), "Incidents after".to_owned()]);
            }
            lines.push(format!("  {}: {}", incident.when, incident.root_cause));
            lines.extend(incident.victims.iter().map(|victim| format!("    {victim}")));
        }
        for WorkloadChanges { name, instances, changes } in changed.iter().take(MOST_WORKLOADS) {
            lines.push(String::new());
            lines.push(self.title(name) + &instances_remark(instances));
            lines.extend(changes.iter().map(|change| self.change_line(change)));
        }
        lines.push(String::new());
        if changed.len() > MOST_WORKLOADS {
            let hidden = changed.len() - MOST_WORKLOADS;
            lines.push(format!("Note: {hidden} more are not shown; --format json has all."));
        }
        if !changed.is_empty() {
            lines.push("Note: s/s is seconds lost in each second, summed over threads.".to_owned());
        }
        lines.extend(self.notes().iter().map(|note| format!("Note: {note}")));
        lines
    }

    fn summary(&self) -> String {
        let workloads = |count: usize| format!("{count} workload{}", plural(count as u64));
        let unchanged = self.comparison.unchanged;
        match self.comparison.changed.len() {
            0 => {
                format!("Nothing changed beyond its usual variation, in {}.", workloads(unchanged))
            }
            changed => format!(
                "{} changed, and {unchanged} did not. The largest changes come first.",
                workloads(changed)
            ),
        }
    }

    fn change_line(&self, Change { figure, before, after, is_guess, .. }: &Change) -> String {
        let (label, unit) = label_and_unit(figure);
        let from = format_value(figure, *before);
        let to = format_value(figure, *after);
        let factor = after / before;
        let remark = if let Figure::Culprit(name, _) = figure {
            if *is_guess { format!("probably {}", self.title(name)) } else { self.title(name) }
        } else if [&from, &to].iter().any(|value| *value == "0" || value.starts_with(['<', '>'])) {
            String::new()
        } else if factor >= MOST_FACTOR {
            format!("over {MOST_FACTOR} times")
        } else if factor >= LEAST_FACTOR {
            format!("{factor:.0} times")
        } else {
            format!("{:+.0}%", 100.0 * (factor - 1.0))
        };
        format!("  {label:<24} {from:>7} → {:<12} {remark}", to + unit).trim_end().to_owned()
    }
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.lines() {
            writeln!(f, "{}", escape_controls(&line))?;
        }
        Ok(())
    }
}

/// What follows a workload's name if its instances are not the same on both sides.
fn instances_remark([before, after]: &[Instances; 2]) -> String {
    if before.count() == 0 {
        " (new)".to_owned()
    } else if after.count() == 0 {
        " (gone)".to_owned()
    } else if before.count() != after.count() {
        format!(" ({} → {} instances)", before.count(), after.count())
    } else if before != after {
        " (restarted)".to_owned()
    } else {
        String::new()
    }
}

fn label_and_unit(figure: &Figure) -> (String, &'static str) {
    match figure {
        Figure::Cpu => ("running".to_owned(), " CPUs"),
        Figure::Wait => (state_words(State::Waiting).to_owned(), " s/s"),
        Figure::WaitP99 => ("p99 of its waits".to_owned(), ""),
        Figure::Throttled => ("throttled".to_owned(), " s/s"),
        Figure::Stall(resource) => (state_words(State::Stalled(*resource)).to_owned(), " s/s"),
        Figure::OomKills => ("killed for memory".to_owned(), ""),
        Figure::RepliesOwed => ("callers waiting".to_owned(), ""),
        Figure::RepliesAwaited => ("waiting for replies".to_owned(), " s/s"),
        Figure::Ipc => ("IPC".to_owned(), ""),
        Figure::Misses(event) => (event.to_string(), " per 1,000 instructions"),
        Figure::Culprit(_, loss) => {
            let wanted = match loss {
                LossKind::Stall(resource) => resource.name(),
                LossKind::Quota => "its quota",
                LossKind::Lock => "a file lock",
                LossKind::Reply => "replies",
                LossKind::Wait | LossKind::Interference => "a CPU",
            };
            (format!("new culprit, for {wanted}"), " s/s")
        }
    }
}

fn format_value(figure: &Figure, value: f64) -> String {
    match figure {
        Figure::WaitP99 => quantile((value * 1e9).round() as u64),
        Figure::OomKills => value.to_string(),
        _ if value < LEAST_VALUE => "0".to_owned(),
        _ if value < SMALL_VALUE => format!("{value:.3}"),
        _ => format!("{value:.2}"),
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
        Figure::RepliesOwed => "replies_owed",
        Figure::RepliesAwaited => "replies_awaited",
        Figure::Ipc => "ipc",
        Figure::Misses(UsualEvent::LlcMisses) => "llc_mpki",
        Figure::Misses(_) => "mpki",
        Figure::Culprit(..) => "culprit",
    }
}
