//! For `doctor`: where each row of the profile comes from on this host, or why it is missing.

use cgmeter_collect::probe::Uncountable;
use cgmeter_model::Field::{self, *};
use cgmeter_model::{Interval, Source, SourceState, SourceStatus, UsualEvent};

use super::columns::{self, Calc, ProfileColumn};

/// A trial measurement.
pub struct TrialMeasurement<'a> {
    pub interval: &'a Interval,
    pub uncountable: &'a [Option<Uncountable>],
}

impl TrialMeasurement<'_> {
    /// Each enabled source and then, if `with_rows`, each row: what was checked, whether it
    /// works, and the words for it.
    pub fn findings(&self, with_rows: bool) -> Vec<(String, bool, String)> {
        let source = |status: &SourceStatus| {
            let SourceStatus { source, state, detail, .. } = status;
            ("source".to_owned(), *state == SourceState::Up, format!("{source}: {detail}"))
        };
        let row = |(number, column): (u32, ProfileColumn)| {
            let (check, ProfileColumn { name, source, formula, .. }) =
                (format!("row {number}"), &column);
            match self.why_missing(&column) {
                None => (check, true, format!("{name} = {formula} [{source}]")),
                Some(why) => (check, false, format!("{name} is missing: {why}")),
            }
        };
        let columns = if with_rows { columns::profile(&self.interval.schema) } else { Vec::new() };
        self.interval.health.sources.iter().map(source).chain((1..).zip(columns).map(row)).collect()
    }

    fn why_missing(&self, column: &ProfileColumn) -> Option<String> {
        let mut rows = self.interval.all_rows();
        let silent = "its counters opened but did not count";
        match column.calc {
            Calc::Scheduler(_) => None,
            // A mean of nothing is empty too, but not for want of a source.
            Calc::Field(field, _) | Calc::Mean(field, _) => {
                rows.all(|row| row.usage.get(field).is_none()).then(|| self.why_absent(field))
            }
            Calc::Event(Some(index), _) | Calc::Coverage(Some(index)) => {
                let why = self.uncountable[index].as_ref().map(ToString::to_string);
                why.or((!self.interval.health.counting[index]).then(|| silent.to_owned()))
            }
            Calc::Metric(Some(index)) => {
                let has_value = |row| column.value(self.interval, row).is_some();
                let why = self.interval.schema.metrics[index].unavailable.clone();
                why.or((!rows.any(has_value)).then(|| {
                    let cycles = self.interval.schema.position(UsualEvent::Cycles);
                    let why = cycles.and_then(|index| self.uncountable[index].as_ref());
                    why.map_or(
                        "its formula's events were not all counted".into(),
                        ToString::to_string,
                    )
                }))
            }
            Calc::Event(None, _) | Calc::Coverage(None) | Calc::Metric(None) => {
                Some("it is not among the events".to_owned())
            }
        }
    }

    fn why_absent(&self, field: Field) -> String {
        let (source, otherwise) = origin(field);
        let status = self.interval.health.sources.iter().find(|status| status.source == source);
        let Some(status) = status else { return format!("`{source}` is not in --source") };
        match (status.state, source) {
            (SourceState::Down, _) | (SourceState::Limited, Source::Tasks | Source::Resctrl) => {
                status.detail.clone()
            }
            _ => otherwise.to_owned(),
        }
    }
}

/// A field's main source, and why that may lack it while it works.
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
