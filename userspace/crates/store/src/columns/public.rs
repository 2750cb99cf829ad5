//! Takes the processes and the stacks out of an interval's columns. It makes no rows, which would
//! take several times as long. A new column does not compile until it has been classified here.

use std::collections::BTreeMap;
use std::mem::take;

use cgmeter_model::{Field, ProcessSums};

use super::{Columns, DetailColumns};
use crate::numbers::Lists;

impl Columns {
    /// `None` if a column is short.
    pub fn make_public(&mut self) -> Option<()> {
        let Self {
            details,
            fields,
            workloads: _,
            start_mono_ns: _,
            end_mono_ns: _,
            ended: _,
            folded: _,
            resources: _,
            gauges_mono_ns: _,
            charged_ns: _,
            event_counts: _,
            event_counted_ns: _,
            waits: _,
            culprits: _,
            culprit_waits_ns: _,
        } = self;
        // Every field that this release knows is a metric. That of a later release may not be.
        fields.retain(|name, _| name.parse::<Field>().is_ok());
        details.make_public()
    }
}

impl DetailColumns {
    fn make_public(&mut self) -> Option<()> {
        let processes_by_row = self.processes()?;
        let Self {
            pids,
            process_names,
            comms,
            process_cpu_ns,
            process_waits_ns,
            process_real_time_ns,
            findings,
            longest_waits_ns: _,
            relations: _,
            interference: _,
            losses: _,
            setups: _,
            tasks: _,
        } = self;
        comms.clear();
        for column in [pids, process_names, process_cpu_ns, process_waits_ns, process_real_time_ns]
        {
            *column = Lists::of(&processes_by_row, |_, _| None);
        }

        let mut findings_by_row = BTreeMap::from_iter(take(findings));
        for own in findings_by_row.values_mut() {
            own.make_public();
        }
        for (at, processes) in processes_by_row.iter().enumerate() {
            let sums = ProcessSums::of(processes);
            if !sums.is_zero() {
                findings_by_row.entry(at).or_default().withheld_processes = sums;
            }
        }
        findings.extend(findings_by_row);
        Some(())
    }
}
