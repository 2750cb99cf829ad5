//! A map from fields to their values. Every figure is read from such a map, so a lookup counts
//! bits and does not search.

use std::fmt;

use super::Field;

const WORD_BITS: usize = u64::BITS as usize;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct FieldValues {
    /// A bit for each of [`Field::ALL`], which is set if that field has a value.
    present: [u64; Field::ALL.len().div_ceil(WORD_BITS)],
    /// A value for each bit that is set, in the order of the bits.
    values: Vec<u64>,
}

impl FieldValues {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Makes room for this many fields in all, and no more.
    pub fn reserve_for(&mut self, fields: usize) {
        self.values.reserve_exact(fields.saturating_sub(self.len()));
    }

    pub fn get(&self, field: Field) -> Option<u64> {
        self.contains(field).then(|| self.values[self.position(field)])
    }

    /// Makes the field present, as zero if it was absent.
    pub fn entry(&mut self, field: Field) -> &mut u64 {
        let at = self.position(field);
        if !self.contains(field) {
            let (word, bit) = word_and_bit(field);
            self.present[word] |= bit;
            self.values.insert(at, 0);
        }
        &mut self.values[at]
    }

    pub fn remove(&mut self, field: Field) {
        if self.contains(field) {
            let (word, bit) = word_and_bit(field);
            self.values.remove(self.position(field));
            self.present[word] &= !bit;
        }
    }

    /// Adds each of `other`'s values to that of its field here. Sums saturate.
    pub fn add(&mut self, other: &Self) {
        if self.values.is_empty() {
            self.clone_from(other);
        } else if self.present == other.present {
            for (sum, more) in self.values.iter_mut().zip(&other.values) {
                *sum = sum.saturating_add(*more);
            }
        } else {
            self.reserve_for(other.len());
            for (field, more) in other.iter() {
                let sum = self.entry(field);
                *sum = sum.saturating_add(more);
            }
        }
    }

    /// The fields that are present, in order. The iterator borrows nothing,
    /// so the map can be changed meanwhile.
    pub fn fields(&self) -> impl Iterator<Item = Field> + use<> {
        let mut left = self.present;
        std::iter::from_fn(move || {
            let word = left.iter().position(|bits| *bits != 0)?;
            let lowest = left[word].trailing_zeros() as usize;
            left[word] &= !(1 << lowest);
            Some(Field::ALL[word * WORD_BITS + lowest])
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Field, u64)> {
        self.fields().zip(self.values.iter().copied())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Field, &mut u64)> {
        self.fields().zip(&mut self.values)
    }

    fn contains(&self, field: Field) -> bool {
        let (word, bit) = word_and_bit(field);
        self.present[word] & bit != 0
    }

    /// How many of the fields before this one have a value.
    fn position(&self, field: Field) -> usize {
        let (word, bit) = word_and_bit(field);
        let in_earlier_words: u32 = self.present[..word].iter().map(|bits| bits.count_ones()).sum();
        (in_earlier_words + (self.present[word] & (bit - 1)).count_ones()) as usize
    }
}

impl fmt::Debug for FieldValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

fn word_and_bit(field: Field) -> (usize, u64) {
    (field as usize / WORD_BITS, 1 << (field as usize % WORD_BITS))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::{collection, option, sample};

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_an_ordered_map(
            changes in collection::vec((sample::select(Field::ALL), option::of(any::<u64>())), 0..400)
        ) {
            let mut ours = FieldValues::default();
            let mut expected = BTreeMap::new();
            for (field, value) in changes {
                if let Some(value) = value {
                    *ours.entry(field) ^= value;
                    *expected.entry(field).or_insert(0) ^= value;
                } else {
                    ours.remove(field);
                    expected.remove(&field);
                }
            }
            for field in Field::ALL {
                prop_assert_eq!(ours.get(*field), expected.get(field).copied());
            }
            prop_assert_eq!(Vec::from_iter(ours.iter()), Vec::from_iter(expected));
        }
    }
}
