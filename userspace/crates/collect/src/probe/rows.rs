//! Owns the kernel's per-cgroup rows: makes them, shards them, and reads their deltas.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use cgmeter_abi::{CgroupId, RowKey, ShardMasks, WAIT_BUCKETS};
use cgmeter_model::Usage;

use super::delta::{RowDelta, sums_between};
use super::sizes::Sharding;
use super::sums::Sum;
use super::sys::RawMap;

/// A cgroup with this many switches a second gets a row per shard, so
/// that CPUs do not contend for its cache lines.
const BUSY_SWITCHES: u64 = 5_000;

/// The most rows to spend on shards.
const SHARD_BUDGET: usize = 8_192;

/// How often to try an insert again for lack of memory, and how long to pause before each try.
const INSERT_RETRIES: u32 = 100;
const INSERT_PAUSE: Duration = Duration::from_millis(1);

/// The rows that belong to no cgroup, and are never freed.
const PERMANENT: [CgroupId; 2] = [CgroupId::UNATTRIBUTED, CgroupId::IDLE];

pub struct Rows {
    map: RawMap<RowKey>,
    shards: u8,
    capacity: usize,
    /// Each row's words at the last reading. A row that was all zeros is left out.
    last: HashMap<RowKey, Box<[u64]>>,
    zeros: Box<[u64]>,
    /// What has been found since the last whole reading, or what that one could not use yet.
    unreported: HashMap<CgroupId, RowDelta>,
    /// The longest waits and spilled stalls that have been found, and not yet taken.
    pub sums: Vec<Sum>,
    wait_bounds_ns: [u64; WAIT_BUCKETS],
    read_at: Instant,
    sharded: HashSet<CgroupId>,
    /// The programs' hashed form of `sharded`. A cgroup that is in it by mistake costs a lookup.
    digest: RawMap<u32>,
    /// Live cgroups for which the kernel had no room or no memory.
    rowless: HashSet<CgroupId>,
    /// Whether the map has been full since [`take_was_full`](Self::take_was_full).
    was_full: bool,
}

impl Rows {
    pub fn new(
        map: RawMap<RowKey>,
        digest: RawMap<u32>,
        sharding: Sharding,
        max_cgroups: u32,
        wait_bounds_ns: [u64; WAIT_BUCKETS],
    ) -> Result<Self> {
        let mut rows = Self {
            zeros: vec![0; map.value_words()].into(),
            map,
            digest,
            shards: sharding.shards,
            capacity: max_cgroups as usize,
            last: HashMap::new(),
            unreported: HashMap::new(),
            sums: Vec::new(),
            wait_bounds_ns,
            read_at: Instant::now(),
            sharded: HashSet::new(),
            rowless: HashSet::new(),
            was_full: false,
        };
        for id in PERMANENT {
            rows.shard(id).context("allocating the first rows")?;
        }
        Ok(rows)
    }

    /// Makes sure that a cgroup has a row. Until it does, its work is unattributed.
    pub fn track(&mut self, id: CgroupId) {
        if let Err(err) = self.insert(id, 0) {
            self.was_full |= err.raw_os_error() == Some(libc::E2BIG);
            self.rowless.insert(id);
        }
    }

    /// Whether a cgroup has been without a row for lack of room, since the last call.
    pub fn take_was_full(&mut self) -> bool {
        let is_still_full = self.was_full && !self.rowless.is_empty();
        std::mem::replace(&mut self.was_full, is_still_full)
    }

    /// Gives rows to the cgroups that lack one, as far as there is room now.
    pub fn retry_rowless(&mut self) {
        while let Some(&id) = self.rowless.iter().next()
            && self.insert(id, 0).is_ok()
        {
            self.rowless.remove(&id);
        }
    }

    /// The row that the programs charge a cgroup's work to.
    pub fn row_charged_for(&self, id: CgroupId) -> CgroupId {
        if self.map.contains(RowKey::new(id, 0)) { id } else { CgroupId::UNATTRIBUTED }
    }

    pub fn cgroups(&self) -> Result<Vec<CgroupId>> {
        let mut ids = Vec::new();
        self.map.for_each(|key, _| ids.push(key.cgroup()))?;
        ids.retain(|id| !PERMANENT.contains(id));
        Ok(ids)
    }

    /// Takes the usage that [`find_changes`](Self::find_changes) has found since the last reading.
    /// `rows` is what that last returned.
    pub fn take_changes(&mut self, rows: usize) -> HashMap<CgroupId, Usage> {
        let mut deltas = HashMap::with_capacity(self.unreported.len());
        for (id, mut delta) in std::mem::take(&mut self.unreported) {
            self.unreported.extend(delta.take_premature().map(|premature| (id, premature)));
            deltas.insert(id, delta.into_usage(&self.wait_bounds_ns));
        }

        self.shard_busiest(&deltas, rows);
        deltas
    }

    /// Visits every row, and returns how many there are. The usage that it finds is kept for the next
    /// reading.
    pub fn find_changes(&mut self) -> Result<usize> {
        let mut rows = 0;
        let visit = |key: RowKey, words: &[u64]| {
            rows += 1;
            let last = self.last.get_mut(&key);
            let before = last.as_deref().unwrap_or(&self.zeros);
            if **before != *words {
                self.unreported.entry(key.cgroup()).or_default().add(before, words);
                self.sums.extend(sums_between(key.cgroup(), before, words));
                match last {
                    Some(last) => last.copy_from_slice(words),
                    None => {
                        self.last.insert(key, words.into());
                    }
                }
            }
        };
        self.map.for_each(visit).context("reading the kernel's totals")?;
        Ok(rows)
    }

    /// Shards the cgroups that switch most often, as far as there is room beside the `rows` in use.
    fn shard_busiest(&mut self, deltas: &HashMap<CgroupId, Usage>, rows: usize) {
        // Shards are only for speed, and must leave most of the map to new cgroups.
        let shards = usize::from(self.shards);
        let budget = SHARD_BUDGET.saturating_sub(self.sharded.len() * shards);
        let mut room = budget.min((self.capacity / 4).saturating_sub(rows));
        let elapsed = std::mem::replace(&mut self.read_at, Instant::now()).elapsed();
        let least = BUSY_SWITCHES * elapsed.as_secs().max(1);
        let switches = deltas.iter().map(|(id, usage)| (usage.switches(), *id));
        let mut busy: Vec<_> = switches.filter(|(switches, _)| *switches >= least).collect();
        busy.sort_unstable();
        for (_, id) in busy.into_iter().rev() {
            if room >= shards && !self.sharded.contains(&id) {
                room -= shards;
                // A shard that could not be made falls back on shard 0.
                let _ = self.shard(id);
            }
        }
    }

    /// Frees a cgroup's rows, and returns their usage since the last reading.
    pub fn retire(&mut self, id: CgroupId) -> Usage {
        self.rowless.remove(&id);
        let shards = if self.sharded.remove(&id) { self.shards } else { 1 };
        let mut delta = self.unreported.remove(&id).unwrap_or_default();
        for key in (0..shards).rev().map(|shard| RowKey::new(id, shard)) {
            let before = self.last.remove(&key);
            if let Ok(words) = self.map.take(key) {
                let before = before.as_ref().unwrap_or(&self.zeros);
                delta.add(before, &words);
                self.sums.extend(sums_between(id, before, &words));
            }
        }
        delta.into_usage(&self.wait_bounds_ns)
    }

    fn shard(&mut self, id: CgroupId) -> io::Result<()> {
        self.sharded.insert(id);
        let mut digest = ShardMasks::zeroed();
        for &sharded in &self.sharded {
            digest.insert(sharded, self.shards);
        }
        self.digest.set(0, bytemuck::bytes_of(&digest))?;
        for shard in 0..self.shards {
            self.insert(id, shard)?;
        }
        Ok(())
    }

    /// Inserts a row of zeros. The kernel's allocator caches a row or two for each CPU and refills
    /// from an interrupt, so a run of inserts can empty it, and it is worth trying again. If an
    /// earlier cgroup got no row even so, memory is really short.
    fn insert(&self, id: CgroupId, shard: u8) -> io::Result<()> {
        let mut retries_left = if self.rowless.is_empty() { INSERT_RETRIES } else { 0 };
        loop {
            match self.map.insert_zeroed(RowKey::new(id, shard)) {
                Err(err) if err.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
                Err(err) if err.kind() == io::ErrorKind::OutOfMemory && retries_left > 0 => {
                    retries_left -= 1;
                    std::thread::sleep(INSERT_PAUSE);
                }
                result => return result,
            }
        }
    }
}
