//! The columns of integers of version 1. Nothing here knows what the integers mean.

use std::ops::Range;

use serde::Deserialize;
use serde_bytes::ByteBuf;

/// A number for each row. It is stored as the lowest byte of every number, then the next byte of each,
/// and so on up to the highest that is in use. Parquet calls this a byte stream split.
#[derive(Default, Deserialize)]
pub struct Numbers(Vec<ByteBuf>);

/// A list of numbers for each row.
#[derive(Default, Deserialize)]
pub struct Lists {
    lengths: Numbers,
    /// The first item of every list that has one, then the second, and so on.
    items: Numbers,
}

/// [`Lists`] in the order for reading, with each row's items together.
pub struct ListsByRow {
    /// For each row, where its list is in `items`.
    ranges: Vec<Range<usize>>,
    items: Vec<u64>,
}

impl Numbers {
    pub fn get(&self, row: usize) -> Option<u64> {
        if self.0.is_empty() {
            return None;
        }
        let mut number = 0;
        for stream in self.0.iter().rev() {
            number = number << 8 | u64::from(*stream.get(row)?);
        }
        Some(number)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|stream| stream.len()).min().unwrap_or(0)
    }

    pub fn to_vec(&self) -> Vec<u64> {
        let mut numbers = vec![0; self.len()];
        for (stream, shift) in self.0.iter().zip((0..u64::BITS).step_by(8)) {
            for (number, byte) in numbers.iter_mut().zip(stream.iter()) {
                *number |= u64::from(*byte) << shift;
            }
        }
        numbers
    }
}

impl Lists {
    pub fn rows(&self) -> usize {
        self.lengths.len()
    }

    pub fn items(&self) -> &Numbers {
        &self.items
    }

    /// `None` if there are too few items.
    pub fn by_row(&self) -> Option<ListsByRow> {
        let stored = self.items.to_vec();
        let mut ranges = Vec::new();
        let mut end = 0_usize;
        for length in self.lengths.to_vec() {
            let start = end;
            end = start.checked_add(length.try_into().ok()?)?;
            if end > stored.len() {
                return None;
            }
            ranges.push(start..end);
        }
        let mut items = vec![0; end];
        let mut stored = stored.into_iter();
        let mut unfinished = ranges.clone();
        // Each pass gives one more item to every list that is not yet full.
        while !unfinished.is_empty() {
            unfinished.retain_mut(|range| {
                let Some(at) = range.next() else { return false };
                items[at] = stored.next().unwrap_or_default();
                true
            });
        }
        Some(ListsByRow { ranges, items })
    }
}

impl ListsByRow {
    pub fn get(&self, row: usize) -> Option<&[u64]> {
        self.items.get(self.ranges.get(row)?.clone())
    }

    pub fn item(&self, row: usize, index: usize) -> Option<u64> {
        self.get(row)?.get(index).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u64]> {
        self.ranges.iter().map(|range| &self.items[range.clone()])
    }
}
