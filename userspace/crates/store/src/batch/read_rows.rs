//! Builds rows from a batch's columns. `write_rows` is the reverse.

use std::ops::Range;

use cgmeter_model::{Culprit, Details, EventCount, Field, Process, Row, Span, Usage};

use super::arithmetic::{add_difference, join, join_part, unblamed_ns};
use super::names::*;
use super::table::{Cells, Table, ZEROS};
use crate::definition::Lookup;
use crate::limits::{Limits, MOST_COMM_BYTES, TooLarge};

/// How many numbers are unpacked at a time, so that they stay in the processor's cache.
const CELLS_AT_A_TIME: usize = 16 << 10;

/// The indexes of a table's columns, which are looked up once for all of its rows.
pub struct RowReader {
    /// Each field with its presence and its value, in order. A field of a later release is skipped.
    fields: Vec<(Field, usize, usize)>,
    workload: usize,
    setup: usize,
    start: usize,
    end: usize,
    ended: usize,
    folded: usize,
    charged: usize,
    gauges_time: usize,
    has_longest_wait: usize,
    longest_wait: usize,
    culprits_length: usize,
    culprit_workload: List,
    first_culprit_wait: usize,
    culprit_wait_step: List,
    culprit_wait_rest: List,
    waits_length: usize,
    wait_count: List,
    events_length: usize,
    event_count: List,
    event_counted: List,
    processes_length: usize,
    process_pid: List,
    process_comm: List,
    process_cpu_step: List,
    process_cpu_rest: List,
    process_wait_step: List,
    process_wait_rest: List,
    process_real_time: List,
}

/// The index of the column for each position in a list.
struct List(Vec<usize>);

/// The numbers of one row.
#[derive(Clone, Copy)]
struct RowCells<'a> {
    cells: &'a Cells,
    row: usize,
}

impl RowReader {
    pub fn new(table: &Table) -> Self {
        let field_of = |((name, position), presence): (&ColumnId, usize)| {
            let is_presence = *position == 1;
            let field: Field = is_presence.then(|| name.parse().ok())??;
            Some((field, presence, table.index(&value_of(field))))
        };
        let mut fields = Vec::from_iter(table.ids().filter_map(field_of));
        fields.sort_unstable();
        Self {
            fields,
            workload: table.index(&WORKLOAD),
            setup: table.index(&SETUP),
            start: table.index(&START),
            end: table.index(&END),
            ended: table.index(&ENDED),
            folded: table.index(&FOLDED),
            charged: table.index(&CHARGED),
            gauges_time: table.index(&GAUGES_TIME),
            has_longest_wait: table.index(&HAS_LONGEST_WAIT),
            longest_wait: table.index(&LONGEST_WAIT),
            culprits_length: table.index(&CULPRITS_LENGTH),
            culprit_workload: List::of(table, CULPRIT_WORKLOAD),
            first_culprit_wait: table.index(&FIRST_CULPRIT_WAIT),
            culprit_wait_step: List::of(table, CULPRIT_WAIT_STEP),
            culprit_wait_rest: List::of(table, CULPRIT_WAIT_REST),
            waits_length: table.index(&WAITS_LENGTH),
            wait_count: List::of(table, WAIT_COUNT),
            events_length: table.index(&EVENTS_LENGTH),
            event_count: List::of(table, EVENT_COUNT),
            event_counted: List::of(table, EVENT_COUNTED),
            processes_length: table.index(&PROCESSES_LENGTH),
            process_pid: List::of(table, PROCESS_PID),
            process_comm: List::of(table, PROCESS_COMM),
            process_cpu_step: List::of(table, PROCESS_CPU_STEP),
            process_cpu_rest: List::of(table, PROCESS_CPU_REST),
            process_wait_step: List::of(table, PROCESS_WAIT_STEP),
            process_wait_rest: List::of(table, PROCESS_WAIT_REST),
            process_real_time: List::of(table, PROCESS_REAL_TIME),
        }
    }

    /// This must pass before the rows are read, since their lengths decide what is allocated.
    pub fn check_lengths(
        &self,
        table: &Table,
        range: Range<usize>,
        limits: Limits,
    ) -> Result<(), TooLarge> {
        for lengths in
            [self.culprits_length, self.waits_length, self.events_length, self.processes_length]
        {
            limits.check_lists(&table.numbers(lengths, range.clone()))?;
        }
        Ok(())
    }

    /// `span` and `comms` are the interval's. `None` if a row refers to what is not known.
    pub fn read(
        &self,
        table: &Table,
        range: Range<usize>,
        span: Span,
        comms: &[String],
        lookup: &mut impl Lookup,
    ) -> Option<Vec<Row>> {
        let mut rows = Vec::with_capacity(range.len());
        let rows_at_a_time = CELLS_AT_A_TIME.div_ceil(table.width());
        for start in range.clone().step_by(rows_at_a_time) {
            let run = start..range.end.min(start + rows_at_a_time);
            let cells = table.cells(run.clone());
            for row in 0..run.len() {
                rows.push(self.row(RowCells { cells: &cells, row }, span, comms, lookup)?);
            }
        }
        Some(rows)
    }

    fn row(
        &self,
        cells: RowCells<'_>,
        span: Span,
        comms: &[String],
        lookup: &mut impl Lookup,
    ) -> Option<Row> {
        let usage = self.usage(cells);
        let details = Details {
            longest_wait_ns: cells
                .is_set(self.has_longest_wait)
                .then(|| cells.get(self.longest_wait)),
            processes: self.processes(cells, &usage, comms)?,
            setup: match cells.get(self.setup) {
                0 => None,
                number => Some(lookup.setup(number)?),
            },
            ..Details::default()
        };
        Some(Row {
            workload: lookup.workload(cells.get(self.workload))?,
            span: Span {
                start_mono_ns: add_difference(span.start_mono_ns, cells.get(self.start)),
                end_mono_ns: add_difference(span.end_mono_ns, cells.get(self.end)),
            },
            culprits: self.culprits(cells, &usage, lookup)?,
            usage,
            details,
            ended: cells.is_set(self.ended),
            folded: cells.is_set(self.folded),
        })
    }

    fn usage(&self, cells: RowCells<'_>) -> Usage {
        let mut usage = Usage::with_room_for(self.fields.len());
        for (field, presence, value) in &self.fields {
            if cells.is_set(*presence) {
                usage.set(*field, cells.get(*value));
            }
        }
        usage.charged_ns = cells.get(self.charged);
        usage.gauges_mono_ns = cells.get(self.gauges_time);
        let wait_count = |at| cells.item(&self.wait_count, at);
        usage.waits = cells.positions(self.waits_length).map(wait_count).collect();
        let event = |at| {
            EventCount::new(cells.item(&self.event_count, at), cells.item(&self.event_counted, at))
        };
        usage.events = cells.positions(self.events_length).map(event).collect();
        usage
    }

    fn culprits(
        &self,
        cells: RowCells<'_>,
        usage: &Usage,
        lookup: &mut impl Lookup,
    ) -> Option<Vec<Culprit>> {
        let positions = cells.positions(self.culprits_length);
        let mut culprits = Vec::with_capacity(positions.len());
        let mut step = 0;
        for at in positions {
            step = add_difference(step, cells.item(&self.culprit_wait_step, at));
            culprits.push(Culprit {
                workload: lookup.workload(cells.item(&self.culprit_workload, at))?,
                wait_ns: join(step, cells.item(&self.culprit_wait_rest, at)),
            });
        }
        if let Some((first, later)) = culprits.split_first_mut() {
            first.wait_ns =
                add_difference(unblamed_ns(usage, later), cells.get(self.first_culprit_wait));
        }
        Some(culprits)
    }

    fn processes(
        &self,
        cells: RowCells<'_>,
        usage: &Usage,
        comms: &[String],
    ) -> Option<Vec<Process>> {
        let positions = cells.positions(self.processes_length);
        let mut processes = Vec::with_capacity(positions.len());
        for at in positions {
            let item = |list| cells.item(list, at);
            let comm = comms.get(item(&self.process_comm) as usize)?;
            if comm.len() > MOST_COMM_BYTES {
                return None;
            }
            let part = |step, rest, whole_ns| join_part(item(step), item(rest), whole_ns);
            processes.push(Process {
                pid: u32::try_from(item(&self.process_pid)).ok().filter(|pid| *pid != 0),
                comm: comm.clone(),
                cpu_ns: part(&self.process_cpu_step, &self.process_cpu_rest, usage.cpu_ns()),
                wait_ns: part(&self.process_wait_step, &self.process_wait_rest, usage.wait_ns()),
                real_time_ns: item(&self.process_real_time),
            });
        }
        Some(processes)
    }
}

impl List {
    fn of(table: &Table, name: &str) -> Self {
        let mut indexes = Vec::new();
        for ((_, position), index) in table.ids().filter(|((own, _), _)| own == name) {
            let position = usize::from(*position);
            indexes.resize(indexes.len().max(position + 1), ZEROS);
            indexes[position] = index;
        }
        Self(indexes)
    }
}

impl RowCells<'_> {
    #[inline]
    fn get(self, index: usize) -> u64 {
        self.cells.get(index, self.row)
    }

    #[inline]
    fn is_set(self, index: usize) -> bool {
        self.get(index) != 0
    }

    #[inline]
    fn item(self, list: &List, position: usize) -> u64 {
        list.0.get(position).map_or(0, |index| self.get(*index))
    }

    /// The positions in the list whose length is in the column `length`.
    fn positions(self, length: usize) -> Range<usize> {
        0..self.get(length) as usize
    }
}
