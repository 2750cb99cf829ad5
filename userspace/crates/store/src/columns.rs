//! An interval's rows, turned into columns so that like values lie together and compress well.

mod public;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgmeter_model::{
    Culprit, EventCount, Field, Findings, Interference, Loss, Party, Process, Relation,
    ResourceUse, Row, Setup, Span, TaskSummary, Usage, Workload,
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::numbers::{Lists, Numbers};

/// The kernel keeps 15 bytes of a name. Each may have become a replacement character, which takes three.
const MOST_COMM_BYTES: usize = 15 * 3;

#[derive(Default, Serialize, Deserialize)]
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
    /// The interval's, which go with its `rows`.
    pub resources: Vec<ResourceUse<u64>>,
}

#[derive(Default, Serialize, Deserialize)]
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
    losses: Vec<(usize, Loss)>,
    setups: Vec<(usize, Arc<Setup>)>,
    tasks: Vec<(usize, Box<TaskSummary>)>,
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
            resources: _,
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
            losses: _,
            setups: _,
            tasks: _,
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

    /// The numbers of the workloads that the rows refer to, some of them more than once.
    pub fn workload_numbers(&self) -> Vec<u64> {
        let mut numbers = self.workloads.to_vec();
        numbers.extend(self.culprits.items().to_vec());
        numbers.extend(self.details.relations.iter().map(|(_, relation)| relation.workload));
        for (_, interference) in &self.details.interference {
            numbers.extend(interference.slowdowns.iter().map(|slowdown| slowdown.workload));
            numbers.extend(interference.undecided.iter().map(|(_, number)| number));
        }
        for user in self.resources.iter().flat_map(|resource| &resource.users) {
            if let Party::Workload(number) = user.party {
                numbers.push(number);
            }
        }
        numbers
    }

    /// `number_of` gives the number by which the stream knows a workload.
    pub fn of(rows: &[Row], number_of: &mut impl FnMut(&Arc<Workload>) -> u64) -> Self {
        let column = |cell: fn(&Row) -> u64| rows.iter().map(cell).collect();
        let present: BTreeSet<_> =
            rows.iter().flat_map(|row| row.usage.iter()).map(|(field, _)| field).collect();
        let field_column = |field: Field| {
            (field.name().to_owned(), Lists::of_options(rows, |row| row.usage.get(field)))
        };
        Self {
            workloads: rows.iter().map(|row| number_of(&row.workload)).collect(),
            start_mono_ns: column(|row| row.span.start_mono_ns),
            end_mono_ns: column(|row| row.span.end_mono_ns),
            ended: column(|row| row.ended.into()),
            folded: column(|row| row.folded.into()),
            fields: present.into_iter().map(field_column).collect(),
            gauges_mono_ns: column(|row| row.usage.gauges_mono_ns),
            charged_ns: column(|row| row.usage.charged_ns),
            event_counts: Lists::of(rows, |row, at| Some(row.usage.events.get(at)?.count)),
            event_counted_ns: Lists::of(rows, |row, at| Some(row.usage.events.get(at)?.counted_ns)),
            waits: Lists::of(rows, |row, at| row.usage.waits.get(at).copied()),
            culprits: Lists::of(rows, |row, at| Some(number_of(&row.culprits.get(at)?.workload))),
            culprit_waits_ns: Lists::of(rows, |row, at| Some(row.culprits.get(at)?.wait_ns)),
            details: DetailColumns::of(rows, number_of),
            resources: Vec::new(),
        }
    }

    /// `None` if a column is short, or a workload is unknown.
    pub fn rows(&self, workloads: &HashMap<u64, Arc<Workload>>) -> Option<Vec<Row>> {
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
                culprits.push(Culprit { workload: workloads.get(number)?.clone(), wait_ns });
            }
            let workload = workloads.get(&self.workloads.get(at)?)?.clone();
            rows.push(Row {
                culprits,
                ended: self.ended.get(at)? != 0,
                folded: self.folded.get(at)? != 0,
                ..Row::new(workload, span, usage)
            });
        }
        self.details.fill(&mut rows, workloads)?;
        Some(rows)
    }
}

impl DetailColumns {
    fn of(rows: &[Row], number_of: &mut impl FnMut(&Arc<Workload>) -> u64) -> Self {
        let processes = rows.iter().flat_map(|row| &row.details.processes);
        let distinct_comms = BTreeSet::from_iter(processes.map(|process| &process.comm));
        let comms = Vec::from_iter(distinct_comms.into_iter().cloned());
        let of_processes = |cell: &dyn Fn(&Process) -> u64| {
            Lists::of(rows, |row, at| row.details.processes.get(at).map(cell))
        };
        let comm_position =
            |process: &Process| comms.partition_point(|comm| *comm < process.comm) as u64;

        let mut relations = Vec::new();
        let mut interference = Vec::new();
        let mut findings = Vec::new();
        let mut losses = Vec::new();
        let mut setups = Vec::new();
        let mut tasks = Vec::new();
        for (at, Row { details, .. }) in rows.iter().enumerate() {
            losses.extend(details.losses.iter().map(|loss| (at, loss.clone())));
            setups.extend(details.setup.clone().map(|setup| (at, setup)));
            tasks.extend(details.tasks.clone().map(|summary| (at, summary)));
            for relation in &details.relations {
                relations.push((at, relation.with(number_of(&relation.workload))));
            }
            if let Some(own) = &details.interference
                && let Some(numbered) = own.with(|workload| Some(number_of(workload)))
            {
                interference.push((at, numbered));
            }
            if let Some(own) = &details.findings {
                findings.push((at, own.clone()));
            }
        }
        Self {
            longest_waits_ns: Lists::of_options(rows, |row| row.details.longest_wait_ns),
            pids: of_processes(&|process| process.pid.unwrap_or(0).into()),
            process_names: of_processes(&comm_position),
            process_cpu_ns: of_processes(&|process| process.cpu_ns),
            process_waits_ns: of_processes(&|process| process.wait_ns),
            process_real_time_ns: of_processes(&|process| process.real_time_ns),
            comms,
            relations,
            findings,
            interference,
            losses,
            setups,
            tasks,
        }
    }

    /// Gives each row its details. `None` if a column is short, or a workload is unknown.
    fn fill(&self, rows: &mut [Row], workloads: &HashMap<u64, Arc<Workload>>) -> Option<()> {
        let longest_waits_ns = self.longest_waits_ns.by_row()?;
        for (at, processes) in self.processes()?.into_iter().enumerate() {
            let details = &mut rows.get_mut(at)?.details;
            details.longest_wait_ns = longest_waits_ns.item(at, 0);
            details.processes = processes;
        }
        for (at, relation) in &self.relations {
            let workload = workloads.get(&relation.workload)?.clone();
            rows.get_mut(*at)?.details.relations.push(relation.with(workload));
        }
        for (at, numbered) in &self.interference {
            let interference = numbered.with(|number| workloads.get(number).cloned())?;
            rows.get_mut(*at)?.details.interference = Some(Box::new(interference));
        }
        for (at, loss) in &self.losses {
            rows.get_mut(*at)?.details.losses.push(loss.clone());
        }
        for (at, setup) in &self.setups {
            rows.get_mut(*at)?.details.setup = Some(setup.clone());
        }
        for (at, summary) in &self.tasks {
            rows.get_mut(*at)?.details.tasks = Some(summary.clone());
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
