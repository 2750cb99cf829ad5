//! How intervals are laid out in bytes. A batch has one interval as it ends, or a run of them once that
//! has been sealed. `docs/recording.md` describes the layout.
//!
//! A batch is made of sections, each compressed by itself, so a reader may leave out any but
//! [`INTERVALS`] and [`FIGURES`]. What a missing section would have held is absent.

mod arithmetic;
mod names;
mod rare;
mod read_rows;
mod sections;
mod table;
mod table_writer;
#[cfg(test)]
mod tests;
mod write_rows;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cgmeter_model::{Health, Interval, Schema, Span, WallClock};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use self::names::{
    COMMS, DETAILS, FIGURES, HEALTH, INTERVALS, LIST_SECTIONS, TABLE_SECTIONS, WORKLOAD,
};
use self::rare::Rare;
use self::read_rows::RowReader;
use self::sections::{Entries, Packer};
use self::table::Table;
use self::table_writer::TableWriter;
use crate::definition::{Lookup, Numbering};
use crate::limits::{Limits, TooLarge};

/// The most intervals in one batch.
pub const MOST_INTERVALS: usize = 60;

/// A batch as it is stored: a zstd frame for each section, by the section's name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PackedBatch(BTreeMap<String, ByteBuf>);

/// What a batch takes once it is unpacked.
#[derive(Clone, Copy, Default)]
pub struct BatchSize {
    pub rows: usize,
    pub bytes: usize,
}

/// A batch that is decompressed. Its intervals are built only when they are asked for.
pub struct Batch {
    limits: Limits,
    /// Each interval's head, and where its rows are in the table.
    heads: Vec<(Head, Range<usize>)>,
    lists: BTreeMap<&'static str, Entries>,
    table: Table,
    row_reader: RowReader,
}

/// An interval's entry in the section [`INTERVALS`].
#[derive(Serialize, Deserialize)]
struct Head {
    number: u64,
    span: Span,
    clock: WallClock,
    #[serde(default)]
    is_attributed: bool,
    /// How many rows it has. The late rows follow the others in the table.
    rows: u32,
    late_rows: u32,
}

impl PackedBatch {
    pub fn of(
        interval: &Interval,
        numbering: &mut impl Numbering,
        limits: Limits,
    ) -> Result<(Self, BatchSize), TooLarge> {
        // A new member of an interval does not compile until it is stored.
        let Interval {
            number,
            span,
            clock,
            is_attributed,
            rows,
            late_rows,
            resources,
            health,
            schema: _,
        } = interval;
        let all_rows = Vec::from_iter(rows.iter().chain(late_rows));
        limits.check_rows(all_rows.len())?;
        let head = Head {
            number: *number,
            span: *span,
            clock: *clock,
            is_attributed: *is_attributed,
            rows: rows.len() as u32,
            late_rows: late_rows.len() as u32,
        };
        let mut packer = Packer::new(limits);
        let comms = write_rows::write(&all_rows, *span, numbering, &mut packer)?;
        packer.add_entry(INTERVALS, &head)?;
        packer.add_entry(HEALTH, health)?;
        packer.add_entry(COMMS, &comms)?;
        packer.add_entry(DETAILS, &Rare::of(&all_rows, resources, numbering))?;
        Ok(packer.finish(all_rows.len()))
    }

    /// One batch with the intervals of all. No row is built, so this takes little time and memory.
    pub fn joined(batches: &[Batch], limits: Limits) -> Result<Self, TooLarge> {
        let joined_column = |id: &_| {
            let columns = Vec::from_iter(batches.iter().map(|batch| batch.table.column(id)));
            columns.concat()
        };
        let workloads = joined_column(&WORKLOAD);
        let rows = workloads.len();
        limits.check_rows(rows)?;
        let mut packer = Packer::new(limits);
        let mut table = TableWriter::new(workloads);
        let mut written = HashSet::default();
        for section in TABLE_SECTIONS {
            for id in batches.iter().flat_map(|batch| batch.table.ids_in(section)) {
                if *id != WORKLOAD && written.insert(id) {
                    table.add(id.clone(), joined_column(id));
                }
            }
            table.end_section(section, &mut packer)?;
        }
        for section in LIST_SECTIONS {
            let lists = batches.iter().filter_map(|batch| batch.lists.get(section));
            packer.add(section, &[&Vec::from_iter(lists.map(Entries::bytes)).concat()])?;
        }
        Ok(packer.finish(rows).0)
    }

    /// A section that this release does not know is skipped.
    pub fn unpack(&self, limits: Limits) -> Result<Batch> {
        let mut unpacked_bytes = 0;
        let mut unpack = |section: &str| {
            let frame = self.0.get(section)?;
            Some(sections::decompress(frame, &mut unpacked_bytes, limits))
        };
        let mut lists = BTreeMap::new();
        for section in LIST_SECTIONS {
            if let Some(bytes) = unpack(section).transpose()? {
                lists.insert(section, Entries::new(bytes)?);
            }
        }
        let intervals = lists.get(INTERVALS).context("the batch has no intervals")?;
        let mut heads = Vec::new();
        let mut rows = 0;
        for position in 0..intervals.len() {
            let head: Head = intervals.get(position)?;
            let start = rows;
            rows += head.rows as usize + head.late_rows as usize;
            heads.push((head, start..rows));
        }
        limits.check_rows(rows)?;
        ensure!(rows == 0 || self.0.contains_key(FIGURES), "the batch has no figures");
        let mut table = Table::new(rows);
        for section in TABLE_SECTIONS {
            if let Some(bytes) = unpack(section).transpose()? {
                table.add_section(section, bytes)?;
            }
        }
        Ok(Batch { limits, heads, lists, row_reader: RowReader::new(&table), table })
    }
}

impl Batch {
    pub fn len(&self) -> usize {
        self.heads.len()
    }

    /// Builds the interval at `position`. It fails if that refers to what `lookup` does not have.
    pub fn interval(
        &self,
        position: usize,
        schema: &Arc<Schema>,
        lookup: &mut impl Lookup,
    ) -> Result<Interval> {
        let (head, range) = self.heads.get(position).context("the batch has too few intervals")?;
        self.row_reader.check_lengths(&self.table, range.clone(), self.limits)?;
        let comms: Vec<String> = self.entry(COMMS, position)?;
        let rows = self.row_reader.read(&self.table, range.clone(), head.span, &comms, lookup);
        let mut rows = rows.context("a row is incomplete")?;
        let rare: Rare = self.entry(DETAILS, position)?;
        let resources =
            rare.restore(&mut rows, lookup).context("a row's details are incomplete")?;
        Ok(Interval {
            number: head.number,
            span: head.span,
            clock: head.clock,
            schema: schema.clone(),
            late_rows: rows.split_off(head.rows as usize),
            rows,
            resources,
            is_attributed: head.is_attributed,
            health: self.entry::<Health>(HEALTH, position)?,
        })
    }

    fn entry<T>(&self, section: &str, position: usize) -> Result<T>
    where
        T: Default + serde::de::DeserializeOwned,
    {
        match self.lists.get(section) {
            Some(entries) => entries.get(position),
            None => Ok(T::default()),
        }
    }
}
