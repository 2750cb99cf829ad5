//! Sets that hold only the hashes of their keys, since a cgroup's path can take kilobytes.

use std::hash::{BuildHasher, Hash};

use fastbloom::BloomFilter;
use foldhash::HashSet;
use foldhash::quality::FixedState;

/// With 8 MiB, the filter errs once in 200,000 times after two million keys.
const FILTER_BITS: usize = 1 << 26;
const FILTER_HASHES: u32 = 8;

/// The keys that are kept from the start.
#[derive(Clone, Default)]
pub struct Pinned(HashSet<u64>);

/// Remembers any number of keys in a fixed space. Very rarely, it takes a new key for a known one.
#[derive(Default)]
pub struct SeenKeys(Option<BloomFilter>);

impl Pinned {
    pub fn of<'a, K: Hash + 'a>(keys: impl IntoIterator<Item = &'a K>) -> Self {
        Self(keys.into_iter().map(fingerprint).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, key: &impl Hash) -> bool {
        !self.0.is_empty() && self.0.contains(&fingerprint(key))
    }
}

impl SeenKeys {
    /// Returns whether the key is new.
    pub fn insert(&mut self, key: &impl Hash) -> bool {
        let empty = || BloomFilter::with_num_bits(FILTER_BITS).hashes(FILTER_HASHES);
        !self.0.get_or_insert_with(empty).insert_hash(fingerprint(key))
    }

    pub(super) fn contains(&self, key: &impl Hash) -> bool {
        self.0.as_ref().is_some_and(|filter| filter.contains_hash(fingerprint(key)))
    }
}

pub fn fingerprint(key: &impl Hash) -> u64 {
    FixedState::default().hash_one(key)
}
