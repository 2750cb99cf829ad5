//! An interval's rows as version 1 stored them, in columns.

use std::collections::BTreeMap;

use cgmeter_model::{
    Culprit, EventCount, Field, Findings, Interference, Process, Relation, Row, Span, Usage,
};
use serde::Deserialize;

use super::numbers::{Lists, Numbers};
use crate::definition::Lookup;
use crate::limits::MOST_COMM_BYTES;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Columns {
    /// The number by which the stream knows each row's workload.
    workloads: Numbers,
    start_mono_ns: Numbers,
    end_mono_ns: Numbers,
    ended: Numbers,
    folded: Numbers,
    /// By [`Field::name`]. A row's list is empty if the field is absent from it.
    fields: BTreeMap<String, Lists>,
    gauges_mono_ns: Numbers,
    charged_ns: Numbers,
    event_counts: Lists,
    event_counted_ns: Lists,
    waits: Lists,
    culprits: Lists,
    culprit_waits_ns: Lists,
    details: DetailColumns,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DetailColumns {
    longest_waits_ns: Lists,
    /// Zero for a process that has exited.
    pids: Lists,
    /// Positions in `comms`.
    process_names: Lists,
    comms: Vec<String>,
    process_cpu_ns: Lists,
    process_waits_ns: Lists,
    process_real_time_ns: Lists,
    /// Few rows have these, so each comes with its row's position.
    relations: Vec<(usize, Relation<u64>)>,
    findings: Vec<(usize, Box<Findings>)>,
    interference: Vec<(usize, Interference<u64>)>,
}

impl Columns {
    pub fn len(&self) -> usize {
        self.workloads.len()
    }

    /// Every column of lists. Each is named, so that a new one cannot escape the limits.
    pub fn lists(&self) -> impl Iterator<Item = &Lists> {
        let Self {
            workloads: _,
            start_mono_ns: _,
            end_mono_ns: _,
            ended: _,
            folded: _,
            gauges_mono_ns: _,
            charged_ns: _,
            fields,
            event_counts,
            event_counted_ns,
            waits,
            culprits,
            culprit_waits_ns,
            details,
        } = self;
        let DetailColumns {
            comms: _,
            relations: _,
            findings: _,
            interference: _,
            longest_waits_ns,
            pids,
            process_names,
            process_cpu_ns,
            process_waits_ns,
            process_real_time_ns,
        } = details;
        let of_rows =
            [event_counts, event_counted_ns, waits, culprits, culprit_waits_ns, longest_waits_ns];
        let of_processes =
            [pids, process_names, process_cpu_ns, process_waits_ns, process_real_time_ns];
        fields.values().chain(of_rows).chain(of_processes)
    }

    /// `None` if a column is short, or a workload is unknown.
    pub fn rows(&self, lookup: &mut impl Lookup) -> Option<Vec<Row>> {
        let mut fields = Vec::new();
        for (name, values) in &self.fields {
            // A field of a later release is skipped.
            if let Ok(field) = name.parse::<Field>() {
                fields.push((field, values.by_row()?));
            }
        }
        fields.sort_by_key(|(field, _)| *field);
        let counts = self.event_counts.by_row()?;
        let counted_ns = self.event_counted_ns.by_row()?;
        let waits = self.waits.by_row()?;
        let culprit_numbers = self.culprits.by_row()?;
        let culprit_waits_ns = self.culprit_waits_ns.by_row()?;

        let mut rows = Vec::new();
        for at in 0..self.len() {
            let mut usage = Usage::with_room_for(fields.len());
            for (field, values) in &fields {
                usage.set(*field, values.get(at)?.first().copied());
            }
            let events = counts.get(at)?.iter().zip(counted_ns.get(at)?);
            usage.events = events.map(|(count, ns)| EventCount::new(*count, *ns)).collect();
            usage.gauges_mono_ns = self.gauges_mono_ns.get(at)?;
            usage.charged_ns = self.charged_ns.get(at)?;
            usage.waits = waits.get(at)?.to_vec();
            let span = Span {
                start_mono_ns: self.start_mono_ns.get(at)?,
                end_mono_ns: self.end_mono_ns.get(at)?,
            };
            let numbers = culprit_numbers.get(at)?;
            let mut culprits = Vec::with_capacity(numbers.len());
            for (number, &wait_ns) in numbers.iter().zip(culprit_waits_ns.get(at)?) {
                culprits.push(Culprit { workload: lookup.workload(*number)?, wait_ns });
            }
            let workload = lookup.workload(self.workloads.get(at)?)?;
            rows.push(Row {
                culprits,
                ended: self.ended.get(at)? != 0,
                folded: self.folded.get(at)? != 0,
                ..Row::new(workload, span, usage)
            });
        }
        self.details.fill(&mut rows, lookup)?;
        Some(rows)
    }
}

impl DetailColumns {
    /// Gives each row its details. `None` if a column is short, or a workload is unknown.
    fn fill(&self, rows: &mut [Row], lookup: &mut impl Lookup) -> Option<()> {
        let longest_waits_ns = self.longest_waits_ns.by_row()?;
        for (at, processes) in self.processes()?.into_iter().enumerate() {
            let details = &mut rows.get_mut(at)?.details;
            details.longest_wait_ns = longest_waits_ns.item(at, 0);
            details.processes = processes;
        }
        for (at, relation) in &self.relations {
            let workload = lookup.workload(relation.workload)?;
            rows.get_mut(*at)?.details.relations.push(relation.with(workload));
        }
        for (at, numbered) in &self.interference {
            let interference = numbered.with(|number| lookup.workload(*number))?;
            rows.get_mut(*at)?.details.interference = Some(Box::new(interference));
        }
        for (at, findings) in &self.findings {
            rows.get_mut(*at)?.details.findings = Some(findings.clone());
        }
        Some(())
    }

    /// The processes of each row. `None` if a column is short.
    fn processes(&self) -> Option<Vec<Vec<Process>>> {
        let pids = self.pids.by_row()?;
        let comm_positions = self.process_names.by_row()?;
        let cpu_ns = self.process_cpu_ns.by_row()?;
        let waits_ns = self.process_waits_ns.by_row()?;
        let real_time_ns = self.process_real_time_ns.by_row()?;
        let mut by_row = Vec::new();
        for (at, row_pids) in pids.iter().enumerate() {
            let mut processes = Vec::new();
            for (index, &pid) in row_pids.iter().enumerate() {
                let comm = self.comms.get(comm_positions.item(at, index)? as usize)?;
                if comm.len() > MOST_COMM_BYTES {
                    return None;
                }
                processes.push(Process {
                    pid: u32::try_from(pid).ok().filter(|pid| *pid != 0),
                    comm: comm.clone(),
                    cpu_ns: cpu_ns.item(at, index)?,
                    wait_ns: waits_ns.item(at, index)?,
                    real_time_ns: real_time_ns.item(at, index).unwrap_or(0),
                });
            }
            by_row.push(processes);
        }
        Some(by_row)
    }
}
