//! An interval's rows, turned into columns so that like values lie together. That, and splitting each
//! number into its bytes, is what lets a general compressor get near their entropy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use cgmeter_model::{
    Culprit, Details, EventCount, Field, Findings, Interference, Process, Relation, Row, Span,
    Usage, Workload,
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A byte of a column can become many in memory, so the size of a record is not limit enough.
pub const MOST_ROWS: usize = 1 << 18;
const MOST_ITEMS: usize = 1 << 23;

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
}

/// The lowest byte of every number, then the next byte of each, and so on up to the highest that is
/// in use. Parquet calls this a byte stream split.
#[derive(Default, Serialize, Deserialize)]
struct Numbers(Vec<ByteBuf>);

/// A list for each row.
#[derive(Default, Serialize, Deserialize)]
struct Lists {
    lengths: Numbers,
    /// The first item of every list that has one, then the second, and so on.
    items: Numbers,
}

/// The same, with each row's items together.
struct SplitLists {
    ranges: Vec<Range<usize>>,
    items: Vec<u64>,
}

impl Columns {
    pub fn len(&self) -> usize {
        self.workloads.len()
    }

    /// `number` gives the number by which the stream knows a workload.
    pub fn of(rows: &[Row], number: &mut impl FnMut(&Arc<Workload>) -> u64) -> Self {
        let column = |cell: fn(&Row) -> u64| rows.iter().map(cell).collect();
        let present: BTreeSet<_> =
            rows.iter().flat_map(|row| row.usage.iter()).map(|it| it.0).collect();
        let field = |field: Field| {
            let values = Lists::of(rows, |row, at| row.usage.get(field).filter(|_| at == 0));
            (field.name().to_owned(), values)
        };
        Self {
            workloads: rows.iter().map(|row| number(&row.workload)).collect(),
            start_mono_ns: column(|row| row.span.start_mono_ns),
            end_mono_ns: column(|row| row.span.end_mono_ns),
            ended: column(|row| row.ended.into()),
            folded: column(|row| row.folded.into()),
            fields: present.into_iter().map(field).collect(),
            gauges_mono_ns: column(|row| row.usage.gauges_mono_ns),
            charged_ns: column(|row| row.usage.charged_ns),
            event_counts: Lists::of(rows, |row, at| Some(row.usage.events.get(at)?.count)),
            event_counted_ns: Lists::of(rows, |row, at| Some(row.usage.events.get(at)?.counted_ns)),
            waits: Lists::of(rows, |row, at| row.usage.waits.get(at).copied()),
            culprits: Lists::of(rows, |row, at| Some(number(&row.culprits.get(at)?.workload))),
            culprit_waits_ns: Lists::of(rows, |row, at| Some(row.culprits.get(at)?.wait_ns)),
            details: DetailColumns::of(rows, number),
        }
    }

    /// `None` if a column is short, or a workload is unknown.
    pub fn rows(&self, workloads: &HashMap<u64, Arc<Workload>>) -> Option<Vec<Row>> {
        let mut fields = Vec::new();
        for (name, values) in &self.fields {
            // A field of a later release is skipped.
            if let Ok(field) = name.parse::<Field>() {
                fields.push((field, values.split()?));
            }
        }
        fields.sort_by_key(|(field, _)| *field);
        let (counts, counted_ns) = (self.event_counts.split()?, self.event_counted_ns.split()?);
        let (culprits, waits_ns) = (self.culprits.split()?, self.culprit_waits_ns.split()?);
        let waits = self.waits.split()?;
        let row = |at: usize| {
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
            let mut named = Vec::with_capacity(culprits.get(at)?.len());
            for (number, &wait_ns) in culprits.get(at)?.iter().zip(waits_ns.get(at)?) {
                named.push(Culprit { workload: workloads.get(number)?.clone(), wait_ns });
            }
            Some(Row {
                culprits: named,
                ended: self.ended.get(at)? != 0,
                folded: self.folded.get(at)? != 0,
                ..Row::new(workloads.get(&self.workloads.get(at)?)?.clone(), span, usage)
            })
        };
        let mut rows: Vec<_> = (0..self.len()).map(row).collect::<Option<_>>()?;
        self.details.fill(&mut rows, workloads)?;
        Some(rows)
    }
}

impl DetailColumns {
    fn of(rows: &[Row], number: &mut impl FnMut(&Arc<Workload>) -> u64) -> Self {
        let processes = rows.iter().flat_map(|row| &row.details.processes);
        let comms =
            Vec::from_iter(BTreeSet::from_iter(processes.map(|it| &it.comm)).into_iter().cloned());
        let of_processes = |cell: &dyn Fn(&Process) -> u64| {
            Lists::of(rows, |row, at| row.details.processes.get(at).map(cell))
        };
        let details = || rows.iter().map(|row| &row.details).enumerate();
        let relations = details().flat_map(|(at, it)| it.relations.iter().map(move |it| (at, it)));
        Self {
            longest_waits_ns: Lists::of(rows, |row, at| {
                row.details.longest_wait_ns.filter(|_| at == 0)
            }),
            pids: of_processes(&|it| it.pid.unwrap_or(0).into()),
            process_names: of_processes(&|it| comms.partition_point(|comm| *comm < it.comm) as u64),
            process_cpu_ns: of_processes(&|it| it.cpu_ns),
            process_waits_ns: of_processes(&|it| it.wait_ns),
            process_real_time_ns: of_processes(&|it| it.real_time_ns),
            comms,
            relations: relations.map(|(at, it)| (at, it.with(number(&it.workload)))).collect(),
            interference: details()
                .filter_map(|(at, it)| {
                    Some((at, it.interference.as_ref()?.with(|it| Some(number(it)))?))
                })
                .collect(),
            findings: details().filter_map(|(at, it)| Some((at, it.findings.clone()?))).collect(),
        }
    }

    fn fill(&self, rows: &mut [Row], workloads: &HashMap<u64, Arc<Workload>>) -> Option<()> {
        let (names, cpu_ns) = (self.process_names.split()?, self.process_cpu_ns.split()?);
        let (waits_ns, longest_ns) =
            (self.process_waits_ns.split()?, self.longest_waits_ns.split()?);
        let (pids, real_time_ns) = (self.pids.split()?, self.process_real_time_ns.split()?);
        for (at, pids) in (0..).map_while(|at| pids.get(at)).enumerate() {
            let cell = |lists: &SplitLists, index: usize| lists.get(at)?.get(index).copied();
            let process = |(index, pid): (usize, u64)| {
                Some(Process {
                    pid: u32::try_from(pid).ok().filter(|pid| *pid != 0),
                    // The kernel's has 15 bytes, each of which may have become a replacement character.
                    comm: self
                        .comms
                        .get(cell(&names, index)? as usize)
                        .filter(|it| it.len() <= 45)?
                        .clone(),
                    cpu_ns: cell(&cpu_ns, index)?,
                    wait_ns: cell(&waits_ns, index)?,
                    real_time_ns: cell(&real_time_ns, index).unwrap_or(0),
                })
            };
            rows.get_mut(at)?.details = Details {
                longest_wait_ns: cell(&longest_ns, 0),
                processes: pids.iter().copied().enumerate().map(process).collect::<Option<_>>()?,
                ..Details::default()
            };
        }
        for (at, relation) in &self.relations {
            let workload = workloads.get(&relation.workload)?.clone();
            rows.get_mut(*at)?.details.relations.push(relation.with(workload));
        }
        for (at, interference) in &self.interference {
            rows.get_mut(*at)?.details.interference =
                Some(interference.with(|it| workloads.get(it).cloned())?.into());
        }
        for (at, findings) in &self.findings {
            rows.get_mut(*at)?.details.findings = Some(findings.clone());
        }
        Some(())
    }
}

impl Numbers {
    fn get(&self, at: usize) -> Option<u64> {
        let mut bytes = self.0.iter().rev().map(|stream| stream.get(at).copied().map(u64::from));
        let highest = bytes.next()??;
        bytes.try_fold(highest, |number, byte| Some(number << 8 | byte?))
    }

    fn len(&self) -> usize {
        self.0.iter().map(|stream| stream.len()).min().unwrap_or(0)
    }

    fn to_vec(&self) -> Vec<u64> {
        let mut numbers = vec![0; self.len()];
        for (stream, shift) in self.0.iter().zip((0..u64::BITS).step_by(8)) {
            let pairs = numbers.iter_mut().zip(stream.iter());
            pairs.for_each(|(number, byte)| *number |= u64::from(*byte) << shift);
        }
        numbers
    }
}

impl FromIterator<u64> for Numbers {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        let numbers = Vec::from_iter(numbers);
        let highest_bit = numbers.iter().fold(1, |bits, number| bits | number).ilog2();
        let stream =
            |shift| Vec::from_iter(numbers.iter().map(|number| (number >> shift) as u8)).into();
        Self((0..=highest_bit).step_by(8).map(stream).collect())
    }
}

impl Lists {
    /// `item` gives what a row's list has at a position, until that list ends.
    fn of(rows: &[Row], mut item: impl FnMut(&Row, usize) -> Option<u64>) -> Self {
        let (mut lengths, mut items) = (vec![0; rows.len()], Vec::new());
        let mut unfinished = Vec::from_iter(rows.iter().zip(&mut lengths));
        while !unfinished.is_empty() {
            unfinished.retain_mut(|(row, length)| {
                let Some(next) = item(row, **length) else { return false };
                items.push(next);
                **length += 1;
                true
            });
        }
        let lengths = lengths.into_iter().map(|length| length as u64).collect();
        Self { lengths, items: items.into_iter().collect() }
    }

    /// `None` if there are too few items, or more than any agent has.
    fn split(&self) -> Option<SplitLists> {
        if self.lengths.len() > MOST_ROWS || self.items.len() > MOST_ITEMS {
            return None;
        }
        let (stored, mut ranges, mut end) = (self.items.to_vec(), Vec::new(), 0_usize);
        for length in self.lengths.to_vec() {
            let start = end;
            end = start.checked_add(length.try_into().ok()?).filter(|end| *end <= stored.len())?;
            ranges.push(start..end);
        }
        let (mut items, mut stored, mut unfinished) =
            (vec![0; end], stored.into_iter(), ranges.clone());
        while !unfinished.is_empty() {
            unfinished.retain_mut(|range| {
                let Some(at) = range.next() else { return false };
                items[at] = stored.next().unwrap_or_default();
                true
            });
        }
        Some(SplitLists { ranges, items })
    }
}

impl SplitLists {
    fn get(&self, row: usize) -> Option<&[u64]> {
        self.items.get(self.ranges.get(row)?.clone())
    }
}
