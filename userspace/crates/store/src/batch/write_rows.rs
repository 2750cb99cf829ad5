//! Turns an interval's rows into columns. `read_rows` is the reverse.

use std::collections::BTreeSet;

use cgmeter_model::fields::Origin;
use cgmeter_model::{Field, Process, Row, Span};

use super::arithmetic::{difference, split, split_part, unblamed_ns};
use super::names::*;
use super::sections::Packer;
use super::table_writer::TableWriter;
use crate::definition::Numbering;
use crate::limits::{Limits, TooLarge};

struct RowWriter<'a> {
    rows: &'a [&'a Row],
    table: TableWriter,
    limits: Limits,
}

/// Packs every section of columns, and returns the names of the processes. `span` is the interval's.
pub fn write<'a>(
    rows: &'a [&'a Row],
    span: Span,
    numbering: &mut impl Numbering,
    packer: &mut Packer,
) -> Result<Vec<&'a str>, TooLarge> {
    let workloads = rows.iter().map(|row| numbering.workload(&row.workload)).collect();
    let mut writer = RowWriter { rows, table: TableWriter::new(workloads), limits: packer.limits };
    let mut is_present = [false; Field::ALL.len()];
    for (field, _) in rows.iter().flat_map(|row| row.usage.iter()) {
        is_present[field as usize] = true;
    }
    let present = Field::ALL.iter().copied().filter(|field| is_present[*field as usize]);
    let (of_sources, own): (Vec<_>, Vec<_>) =
        present.partition(|field| field.origin() == Origin::OptInSource);

    writer.fields(&own);
    writer.figures(span, numbering);
    writer.table.end_section(FIGURES, packer)?;
    writer.fields(&of_sources);
    writer.column(GAUGES_TIME, |row| row.usage.gauges_mono_ns);
    writer.table.end_section(SOURCES, packer)?;
    writer.culprits(numbering)?;
    writer.table.end_section(CULPRITS, packer)?;
    writer.waits()?;
    writer.table.end_section(WAITS, packer)?;
    writer.events()?;
    writer.table.end_section(EVENTS, packer)?;
    let comms = writer.processes()?;
    writer.table.end_section(PROCESSES, packer)?;
    Ok(comms)
}

impl<'a> RowWriter<'a> {
    fn fields(&mut self, fields: &[Field]) {
        for &field in fields {
            self.column(value_of(field), |row| row.usage.or_zero(field));
            self.column(presence_of(field), |row| row.usage.get(field).is_some().into());
        }
    }

    fn figures(&mut self, span: Span, numbering: &mut impl Numbering) {
        self.column(SETUP, |row| row.details.setup.as_ref().map_or(0, |own| numbering.setup(own)));
        self.column(START, |row| difference(row.span.start_mono_ns, span.start_mono_ns));
        self.column(END, |row| difference(row.span.end_mono_ns, span.end_mono_ns));
        self.column(ENDED, |row| row.ended.into());
        self.column(FOLDED, |row| row.folded.into());
        self.column(CHARGED, |row| row.usage.charged_ns);
        self.column(HAS_LONGEST_WAIT, |row| row.details.longest_wait_ns.is_some().into());
        self.column(LONGEST_WAIT, |row| row.details.longest_wait_ns.unwrap_or(0));
    }

    fn culprits(&mut self, numbering: &mut impl Numbering) -> Result<(), TooLarge> {
        let longest = self.lengths(CULPRITS_LENGTH, |row| row.culprits.len())?;
        self.list(CULPRIT_WORKLOAD, longest, |row, at| {
            Some(numbering.workload(&row.culprits.get(at)?.workload))
        });
        self.column(FIRST_CULPRIT_WAIT, |row| match row.culprits.split_first() {
            Some((first, later)) => difference(first.wait_ns, unblamed_ns(&row.usage, later)),
            None => 0,
        });
        let split_of_later = |row: &Row, at: usize| match at {
            0 => Some((0, 0)),
            _ => Some(split(row.culprits.get(at)?.wait_ns)),
        };
        self.list(CULPRIT_WAIT_STEP, longest, |row, at| {
            let (step_before, _) = split_of_later(row, at.checked_sub(1)?)?;
            Some(difference(split_of_later(row, at)?.0, step_before))
        });
        self.list(CULPRIT_WAIT_REST, longest, |row, at| Some(split_of_later(row, at)?.1));
        Ok(())
    }

    fn waits(&mut self) -> Result<(), TooLarge> {
        let longest = self.lengths(WAITS_LENGTH, |row| row.usage.waits.len())?;
        self.list(WAIT_COUNT, longest, |row, at| row.usage.waits.get(at).copied());
        Ok(())
    }

    fn events(&mut self) -> Result<(), TooLarge> {
        let longest = self.lengths(EVENTS_LENGTH, |row| row.usage.events.len())?;
        self.list(EVENT_COUNTED, longest, |row, at| Some(row.usage.events.get(at)?.counted_ns));
        self.list(EVENT_COUNT, longest, |row, at| Some(row.usage.events.get(at)?.count));
        Ok(())
    }

    fn processes(&mut self) -> Result<Vec<&'a str>, TooLarge> {
        let longest = self.lengths(PROCESSES_LENGTH, |row| row.details.processes.len())?;
        let processes = self.rows.iter().flat_map(|row| &row.details.processes);
        let comms = Vec::from_iter(BTreeSet::from_iter(processes.map(|process| &*process.comm)));
        let mut list = |name, cell: &dyn Fn(&Row, &Process) -> u64| {
            self.list(name, longest, |row, at| Some(cell(row, row.details.processes.get(at)?)));
        };
        let cpu = |row: &Row, process: &Process| split_part(process.cpu_ns, row.usage.cpu_ns());
        let wait = |row: &Row, process: &Process| split_part(process.wait_ns, row.usage.wait_ns());
        list(PROCESS_PID, &|_, process| process.pid.unwrap_or(0).into());
        list(PROCESS_COMM, &|_, process| {
            comms.partition_point(|comm| *comm < &*process.comm) as u64
        });
        list(PROCESS_CPU_STEP, &|row, process| cpu(row, process).0);
        list(PROCESS_CPU_REST, &|row, process| cpu(row, process).1);
        list(PROCESS_WAIT_STEP, &|row, process| wait(row, process).0);
        list(PROCESS_WAIT_REST, &|row, process| wait(row, process).1);
        list(PROCESS_REAL_TIME, &|_, process| process.real_time_ns);
        Ok(comms)
    }

    fn column(&mut self, id: ColumnId, mut cell: impl FnMut(&Row) -> u64) {
        self.table.add(id, self.rows.iter().map(|row| cell(row)).collect());
    }

    /// Adds the lengths of a list, and returns the longest.
    fn lengths(&mut self, id: ColumnId, length: fn(&Row) -> usize) -> Result<u16, TooLarge> {
        let lengths = Vec::from_iter(self.rows.iter().map(|row| length(row) as u64));
        let longest = self.limits.check_lists(&lengths)?;
        self.table.add(id, lengths);
        Ok(longest)
    }

    /// Adds a column for each position in a list. A row whose list is shorter has a zero there.
    fn list(
        &mut self,
        name: &'static str,
        longest: u16,
        mut item: impl FnMut(&Row, usize) -> Option<u64>,
    ) {
        for at in 0..longest {
            self.column((name.into(), at), |row| item(row, at.into()).unwrap_or(0));
        }
    }
}
