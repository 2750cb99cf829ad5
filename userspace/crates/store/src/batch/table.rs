//! Reads columns of integers. Nothing here knows what they mean, except which column has the workload.
//!
//! A column is stored as planes: the lowest byte of every number, then the next byte of each, and so
//! on. So any run of rows can be read without the others. The numbers may be differences from another
//! column, from a base that each workload has for the whole batch, or from the sum of the two.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::arithmetic::add_difference;
use super::names::{ColumnId, WORKLOAD};
use super::sections::entry_at;
use crate::limits::check_bytes;

/// The most that the heads of a section's columns may take. That is enough for 10,000 events.
pub const MOST_HEADS_BYTES: usize = 1 << 20;

/// A column that is not stored has only zeros. It has this index.
pub const ZEROS: usize = 0;

/// A column's id, the column that it differs from, and how many planes its bases and its numbers have.
#[derive(Serialize, Deserialize)]
pub struct ColumnHead(pub ColumnId, pub Option<ColumnId>, pub u8, pub u8);

pub struct Table {
    rows: usize,
    series: Series,
    /// Each section's name and its bytes.
    sections: Vec<(&'static str, Vec<u8>)>,
    /// The first has the index 1.
    columns: Vec<Column>,
    indexes: HashMap<ColumnId, usize>,
}

/// The rows of one workload make a series. They are numbered in the order of their first rows.
#[derive(Default)]
pub struct Series {
    pub of_row: Vec<u32>,
    pub count: usize,
}

struct Column {
    id: ColumnId,
    section: usize,
    /// The index of the column that it differs from. That one differs from no other.
    like: Option<usize>,
    /// For each series, if it has any.
    bases: Vec<u64>,
    planes: Range<usize>,
}

/// The numbers of all columns for a run of rows.
pub struct Cells {
    rows: usize,
    by_column: Vec<u64>,
}

impl Table {
    pub fn new(rows: usize) -> Self {
        Self {
            rows,
            series: Series::default(),
            sections: Vec::new(),
            columns: Vec::new(),
            indexes: HashMap::default(),
        }
    }

    pub fn add_section(&mut self, name: &'static str, bytes: Vec<u8>) -> Result<()> {
        let heads = entry_at(&bytes, 0)?;
        check_bytes(heads.len(), MOST_HEADS_BYTES)?;
        let mut end = heads.end;
        let heads: Vec<ColumnHead> = ciborium::from_reader(&bytes[heads])?;
        let section = self.sections.len();
        self.sections.push((name, bytes));
        for ColumnHead(id, like, base_planes, planes) in heads {
            // A column without planes would cost a crafted file nothing, and its reader much.
            let most_planes = size_of::<u64>() as u8;
            ensure!((1..=most_planes).contains(&planes) && base_planes <= most_planes);
            ensure!(base_planes == 0 || self.series.count != 0, "a column has bases too early");
            ensure!(!self.indexes.contains_key(&id), "a column is there twice");
            let bytes = &self.sections[section].1;
            let bases_range = end..end + usize::from(base_planes) * self.series.count;
            let planes = bases_range.end..bases_range.end + usize::from(planes) * self.rows;
            end = planes.end;
            ensure!(self.rows != 0 && end <= bytes.len(), "a column is short");

            let mut bases = Vec::new();
            if base_planes != 0 {
                bases.resize(self.series.count, 0);
                gather(&bytes[bases_range], self.series.count, 0, &mut bases);
                bases.iter_mut().for_each(|base| *base = add_difference(0, *base));
            }
            let like = like.map(|like| self.plain_index(&like)).transpose()?;
            self.columns.push(Column { id: id.clone(), section, like, bases, planes });
            self.indexes.insert(id.clone(), self.columns.len());
            if id == WORKLOAD {
                self.series = Series::of(&self.column(&id));
            }
        }
        Ok(())
    }

    /// The index of a column that differs from no other.
    fn plain_index(&self, id: &ColumnId) -> Result<usize> {
        let index = self.indexes.get(id).filter(|index| self.columns[**index - 1].like.is_none());
        index.copied().context("a column differs from one that it may not")
    }

    pub fn index(&self, id: &ColumnId) -> usize {
        self.indexes.get(id).copied().unwrap_or(ZEROS)
    }

    /// Each stored column's id and index.
    pub fn ids(&self) -> impl Iterator<Item = (&ColumnId, usize)> {
        self.columns.iter().map(|column| &column.id).zip(1..)
    }

    pub fn ids_in(&self, section: &'static str) -> impl Iterator<Item = &ColumnId> {
        let is_in = move |column: &&Column| self.sections[column.section].0 == section;
        self.columns.iter().filter(is_in).map(|column| &column.id)
    }

    pub fn width(&self) -> usize {
        self.columns.len() + 1
    }

    pub fn column(&self, id: &ColumnId) -> Vec<u64> {
        self.numbers(self.index(id), 0..self.rows)
    }

    pub fn numbers(&self, index: usize, rows: Range<usize>) -> Vec<u64> {
        let mut numbers = vec![0; rows.len()];
        if index != ZEROS {
            let column = &self.columns[index - 1];
            let like = column.like.map(|like| self.numbers(like, rows.clone()));
            self.read(column, rows.start, like.as_deref(), &mut numbers);
        }
        numbers
    }

    pub fn cells(&self, rows: Range<usize>) -> Cells {
        let count = rows.len();
        let mut by_column = vec![0; self.width() * count];
        for (column, index) in self.columns.iter().zip(1..) {
            let (earlier, rest) = by_column.split_at_mut(index * count);
            let like = column.like.map(|like| &earlier[like * count..][..count]);
            self.read(column, rows.start, like, &mut rest[..count]);
        }
        Cells { rows: count, by_column }
    }

    /// Fills `numbers`, which must be zeros, from `first_row` on.
    fn read(&self, column: &Column, first_row: usize, like: Option<&[u64]>, numbers: &mut [u64]) {
        let (_, bytes) = &self.sections[column.section];
        gather(&bytes[column.planes.clone()], self.rows, first_row, numbers);
        if !column.bases.is_empty() {
            for (number, series) in numbers.iter_mut().zip(&self.series.of_row[first_row..]) {
                *number = add_difference(column.bases[*series as usize], *number);
            }
        } else if like.is_some() {
            numbers.iter_mut().for_each(|number| *number = add_difference(0, *number));
        }
        for (number, like) in numbers.iter_mut().zip(like.unwrap_or_default()) {
            *number = number.wrapping_add(*like);
        }
    }
}

impl Series {
    pub fn of(workloads: &[u64]) -> Self {
        let mut known = HashMap::default();
        let series_of = |workload: &u64| {
            let next = known.len() as u32;
            *known.entry(*workload).or_insert(next)
        };
        let of_row = workloads.iter().map(series_of).collect();
        Self { of_row, count: known.len() }
    }
}

impl Cells {
    /// `row` counts from the first of the run.
    #[inline]
    pub fn get(&self, index: usize, row: usize) -> u64 {
        self.by_column[index * self.rows + row]
    }
}

/// Puts together the numbers from `first` on, out of planes that each have `plane_bytes`.
fn gather(planes: &[u8], plane_bytes: usize, first: usize, numbers: &mut [u64]) {
    for (plane, shift) in planes.chunks(plane_bytes).zip((0..u64::BITS).step_by(8)) {
        for (number, byte) in numbers.iter_mut().zip(&plane[first..]) {
            *number |= u64::from(*byte) << shift;
        }
    }
}
