//! For `doctor`: where each row of the profile comes from on this host, or why it is missing.

use cgmeter_collect::probe::Uncountable;
use cgmeter_model::Field::{self, *};
use cgmeter_model::{Interval, Source, SourceState, SourceStatus, UsualEvent};

use super::columns::{self, Calc, ProfileColumn};

/// One interval that `doctor` measured, to see what works.
pub struct TrialMeasurement<'a> {
    pub interval: &'a Interval,
    /// For each event of the schema, why it cannot be counted, if it cannot.
    pub uncountable: &'a [Option<Uncountable>],
}

impl TrialMeasurement<'_> {
    /// A finding for each enabled source and then, if `with_rows`, for each row of the profile.
    /// A finding has what was checked, whether it works, and the words for it.
    pub fn findings(&self, with_rows: bool) -> Vec<(String, bool, String)> {
        let mut findings = Vec::new();
        for SourceStatus { source, state, detail, .. } in &self.interval.health.sources {
            let works = *state == SourceState::Up;
            findings.push(("source".to_owned(), works, format!("{source}: {detail}")));
        }
        if !with_rows {
            return findings;
        }
        for (index, column) in columns::profile(&self.interval.schema).iter().enumerate() {
            let check = format!("row {}", index + 1);
            let ProfileColumn { name, source, formula, .. } = column;
            findings.push(match self.why_missing(column) {
                None => (check, true, format!("{name} = {formula} [{source}]")),
                Some(why) => (check, false, format!("{name} is missing: {why}")),
            });
        }
        findings
    }

    fn why_missing(&self, column: &ProfileColumn) -> Option<String> {
        match column.calc {
            Calc::Scheduler(_) => None,
            // A mean goes by its total, since a mean of nothing is empty even if its source works.
            Calc::Field(field, _) | Calc::Mean(field, _) => self.why_field_is_missing(field),
            Calc::Event(Some(index), _) | Calc::Coverage(Some(index)) => {
                self.why_event_is_missing(index)
            }
            Calc::Metric(Some(index)) => self.why_metric_is_missing(column, index),
            Calc::Event(None, _) | Calc::Coverage(None) | Calc::Metric(None) => {
                Some("it is not among the events".to_owned())
            }
        }
    }

    fn why_field_is_missing(&self, field: Field) -> Option<String> {
        if self.interval.all_rows().any(|row| row.usage.get(field).is_some()) {
            return None;
        }
        let (source, usual_reason) = origin(field);
        let status = self.interval.health.sources.iter().find(|status| status.source == source);
        let Some(status) = status else { return Some(format!("`{source}` is not in --source")) };
        Some(match (status.state, source) {
            (SourceState::Down, _) | (SourceState::Limited, Source::Tasks | Source::Resctrl) => {
                status.detail.clone()
            }
            _ => usual_reason.to_owned(),
        })
    }

    fn why_event_is_missing(&self, index: usize) -> Option<String> {
        if let Some(why) = &self.uncountable[index] {
            Some(why.to_string())
        } else if !self.interval.health.counting[index] {
            Some("its counters opened but did not count".to_owned())
        } else {
            None
        }
    }

    fn why_metric_is_missing(&self, column: &ProfileColumn, index: usize) -> Option<String> {
        let schema = &self.interval.schema;
        if let Some(why) = &schema.metrics[index].unavailable {
            return Some(why.clone());
        }
        if self.interval.all_rows().any(|row| column.value(self.interval, row).is_some()) {
            return None;
        }
        // What stops the counting of cycles usually stops every hardware event.
        let cycles = schema.position(UsualEvent::Cycles);
        Some(match cycles.and_then(|index| self.uncountable[index].as_ref()) {
            Some(why) => why.to_string(),
            None => "its formula's events were not all counted".to_owned(),
        })
    }
}

/// A field's main source, and the usual reason for the field to be absent while that source works.
fn origin(field: Field) -> (Source, &'static str) {
    match field {
        Runs | RealNs | VirtualNs => (Source::Tasks, "no task is in sight"),
        IoDelays | IoDelayNs | SwapDelays | SwapDelayNs | ReclaimDelays | ReclaimDelayNs => {
            (Source::Tasks, "every task began before kernel.task_delayacct was set")
        }
        LlcBytes | LocalMemoryBytes | RemoteMemoryBytes => {
            (Source::Resctrl, "the CPU lacks this event, or says that it is unavailable")
        }
        ActualBytes | AvailableBytes | UnusedBytes => (
            Source::Cgroup,
            "no workload has a memory limit, and no libvirt VM has a balloon with <stats period='1'/>",
        ),
        SwapInBytes | SwapOutBytes => (
            Source::Cgroup,
            "it needs cgroup v2's memory controller on Linux 6.13 or later, or a libvirt VM's balloon",
        ),
        _ if Field::NETWORK.contains(&field) => {
            (Source::Network, "no workload has a tap device or a network namespace of its own")
        }
        _ if Field::DISK.contains(&field) => (Source::Block, "no workload has tasks"),
        _ => (Source::Cgroup, "no workload has the memory controller"),
    }
}
