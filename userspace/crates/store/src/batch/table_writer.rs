//! Writes the columns that a [`Table`](super::table::Table) reads, and chooses what each is stored as
//! a difference from. Those choices are stored, so better ones need no new format.

use super::arithmetic::difference;
use super::names::{ColumnId, FIGURES, WORKLOAD};
use super::sections::{Packer, entry_of};
use super::table::{ColumnHead, MOST_HEADS_BYTES, Series};
use crate::limits::{TooLarge, check_bytes};

/// A column of smaller numbers has too little to gain from another.
const LEAST_LIKENED: u64 = 1 << 16;

/// How many columns are kept for later ones to differ from, which bounds the writer's memory.
const MOST_CANDIDATES: usize = 12;

/// Two columns are compared on about this many rows.
const SAMPLED_ROWS: usize = 24;

/// With fewer rows for each workload, its base takes about as much as it saves.
const LEAST_ROWS_PER_BASE: usize = 4;

pub struct TableWriter {
    series: Series,
    /// The rows of each series. It is empty if they are too few to have bases.
    rows_by_series: Vec<Vec<u32>>,
    /// The columns that a later one may differ from: those of [`FIGURES`], and of the present section.
    candidates: Vec<(ColumnId, Vec<u64>)>,
    shared_candidates: usize,
    heads: Vec<ColumnHead>,
    planes: Vec<Vec<u8>>,
}

impl TableWriter {
    /// Starts the section [`FIGURES`], with the number of each row's workload.
    pub fn new(workloads: Vec<u64>) -> Self {
        let mut writer = Self {
            series: Series::of(&workloads),
            rows_by_series: Vec::new(),
            candidates: Vec::new(),
            shared_candidates: 0,
            heads: Vec::new(),
            planes: Vec::new(),
        };
        let has_bases = workloads.len() >= LEAST_ROWS_PER_BASE * writer.series.count;
        writer.add(WORKLOAD, workloads);
        if has_bases {
            writer.rows_by_series = vec![Vec::new(); writer.series.count];
            for (series, row) in writer.series.of_row.iter().zip(0..) {
                writer.rows_by_series[*series as usize].push(row);
            }
        }
        writer
    }

    pub fn add(&mut self, id: ColumnId, numbers: Vec<u64>) {
        let all_bits = union_of_bits(&numbers);
        if all_bits == 0 {
            return;
        }
        let is_wide = all_bits >= LEAST_LIKENED;
        let like = if is_wide { self.most_like(&numbers) } else { None };
        let like_id = like.map(|(id, _)| id.clone());
        let less_like: Option<Vec<u64>> = like.map(|(_, like)| {
            numbers.iter().zip(like).map(|(number, like)| number.wrapping_sub(*like)).collect()
        });
        let signed = |numbers: &[u64]| Vec::from_iter(numbers.iter().map(|n| difference(*n, 0)));
        let without_bases = less_like.as_deref().map(signed);
        let without_bases = without_bases.as_deref().unwrap_or(&numbers);

        let with_bases = self.less_bases(less_like.as_deref().unwrap_or(&numbers));
        // The count of bits overrates what bases save, so they must save half a bit in each row.
        let is_worth_it = |(bases, rest): &(Vec<u64>, Vec<u64>)| {
            total_bits(bases) + total_bits(rest) + rest.len() / 2 < total_bits(without_bases)
        };
        let (base_planes, planes) = match with_bases.filter(is_worth_it) {
            Some((bases, rest)) => (self.add_planes(&bases), self.add_planes(&rest)),
            None => (0, self.add_planes(without_bases)),
        };
        if is_wide && like_id.is_none() && self.candidates.len() < MOST_CANDIDATES {
            self.candidates.push((id.clone(), numbers));
        }
        self.heads.push(ColumnHead(id, like_id, base_planes, planes));
    }

    /// Packs the columns that were added since the last section ended.
    pub fn end_section(&mut self, section: &str, packer: &mut Packer) -> Result<(), TooLarge> {
        if section == FIGURES {
            self.shared_candidates = self.candidates.len();
        }
        self.candidates.truncate(self.shared_candidates);
        if self.heads.is_empty() {
            return Ok(());
        }
        let heads = entry_of(&std::mem::take(&mut self.heads));
        check_bytes(heads.len(), MOST_HEADS_BYTES)?;
        let planes = std::mem::take(&mut self.planes);
        let pieces = [&heads].into_iter().chain(&planes).map(Vec::as_slice);
        packer.add(section, &Vec::from_iter(pieces))
    }

    /// The column from which these numbers differ least, if that leaves at most two thirds of their bits.
    fn most_like(&self, numbers: &[u64]) -> Option<&(ColumnId, Vec<u64>)> {
        let sample = || (0..numbers.len()).step_by(numbers.len() / SAMPLED_ROWS + 1);
        let own_bits: usize = sample().map(|row| bits(numbers[row])).sum();
        let bits_left = |(_, like): &&(ColumnId, Vec<u64>)| -> usize {
            sample().map(|row| bits(difference(numbers[row], like[row]))).sum()
        };
        let best = self.candidates.iter().min_by_key(bits_left)?;
        (3 * bits_left(&best) < 2 * own_bits).then_some(best)
    }

    /// The median of each series, and each number's difference from that of its own.
    fn less_bases(&self, numbers: &[u64]) -> Option<(Vec<u64>, Vec<u64>)> {
        if self.rows_by_series.is_empty() {
            return None;
        }
        let mut own = Vec::new();
        let median = |rows: &Vec<u32>| {
            own.clear();
            own.extend(rows.iter().map(|row| numbers[*row as usize].cast_signed()));
            own.select_nth_unstable(rows.len() / 2).1.cast_unsigned()
        };
        let medians = Vec::from_iter(self.rows_by_series.iter().map(median));
        let pairs = numbers.iter().zip(&self.series.of_row);
        let rest = pairs.map(|(number, series)| difference(*number, medians[*series as usize]));
        Some((medians.iter().map(|median| difference(*median, 0)).collect(), rest.collect()))
    }

    /// Returns how many planes the numbers need, which is at least one.
    fn add_planes(&mut self, numbers: &[u64]) -> u8 {
        let count = bits(union_of_bits(numbers)).div_ceil(8).max(1);
        for plane in 0..count {
            self.planes.push(numbers.iter().map(|number| (number >> (8 * plane)) as u8).collect());
        }
        count as u8
    }
}

fn union_of_bits(numbers: &[u64]) -> u64 {
    numbers.iter().fold(0, |union, number| union | number)
}

fn bits(number: u64) -> usize {
    (u64::BITS - number.leading_zeros()) as usize
}

fn total_bits(numbers: &[u64]) -> usize {
    numbers.iter().map(|number| bits(*number)).sum()
}
