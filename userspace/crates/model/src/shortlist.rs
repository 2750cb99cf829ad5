//! Keeps a sum for each workload in bounded memory, however many workloads come and go.
//!
//! Once those that have stopped take too much room, the lightest are handed back to the caller, who
//! must account for them. One that was dropped can return, and its sum is then only partial. If that
//! happens to a leader, the caller reads the intervals again with the leaders [`Pinned`].

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::key_sets::{Pinned, SeenKeys, fingerprint};
use super::{Field, Row};

/// The leaders are this many of the busiest workloads, and as many of the most delayed. They are never dropped.
pub const LEADERS: usize = 500;

/// A kill ranks above a week of waiting.
const KILL_NS: u64 = 1 << 50;

/// About what it takes for one sum to name another workload, as a victim's names its culprit.
pub const MENTION_BYTES: usize = 96;

/// The entries are measured once the lookups reach this fraction of their number. That costs a fixed
/// amount for each lookup, and lets them outgrow the limit by that fraction at most.
const MEASURING_RATIO: usize = 8;

/// The workloads that keep returning share this many records of their weight, which take 1 MiB.
const WEIGHT_SLOTS: usize = 1 << 16;

pub struct Shortlist<K, V> {
    /// The entries are boxed, since a table has more free slots than full ones after it has grown.
    entries: HashMap<K, Box<Entry<V>>>,
    /// The room for the workloads that have stopped. Those that run are bounded by the size of an interval.
    room_bytes: usize,
    /// The size at which it is full. It is more than the room if the leaders alone take most of that.
    full_bytes: usize,
    pinned: Pinned,
    /// The number of the interval that is being added.
    interval: u64,
    /// How many entries have been made.
    arrivals: u64,
    lookups_since_measuring: usize,
    /// What the last of the leaders weighed, when the lightest were last dropped.
    least_leader: Option<Weight>,
    dropped: SeenKeys,
    dropped_count: u64,
    /// For each slot, the most that a workload weighed when it was dropped a second time or later. It
    /// starts from there when it returns, so a job that runs briefly and often can become a leader.
    dropped_weights: Vec<Weight>,
}

pub struct Entry<V> {
    pub value: V,
    /// The memory that the value takes. The caller keeps it up to date.
    pub bytes: usize,
    /// How many other values name this workload. It is charged for them, since dropping it frees them.
    pub mentions: usize,
    /// Whether the user asked about it. Such workloads have leaders of their own.
    pub is_favoured: bool,
    pub is_pinned: bool,
    is_partial: bool,
    has_rows: bool,
    weight: Weight,
    /// It breaks ties, so that the same intervals always give the same result.
    arrival: u64,
    /// The last interval that had a row of it, or `None` if that row was its last.
    running_in: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    /// Its CPU time, and what others lost to it.
    busy_ns: u64,
    lost_ns: u64,
}

impl<K: Clone + Eq + Hash, V> Shortlist<K, V> {
    pub fn new(room_bytes: usize, pinned: Pinned) -> Self {
        Self {
            entries: HashMap::default(),
            room_bytes,
            full_bytes: room_bytes,
            pinned,
            interval: 0,
            arrivals: 0,
            lookups_since_measuring: 0,
            least_leader: None,
            dropped: SeenKeys::default(),
            dropped_count: 0,
            dropped_weights: Vec::new(),
        }
    }

    /// Call this before the rows of each interval.
    pub fn start_interval(&mut self) {
        self.interval += 1;
    }

    /// Drops a workload at once, and returns true, if `row` is both its first and its last, and it would
    /// only be dropped later. That is known once the room has been full, and in a second reading.
    pub fn drop_at_once(&mut self, key: &K, row: &Row) -> bool {
        let is_light = |least: Weight| {
            let Weight { busy_ns, lost_ns } = Weight::of(row);
            let caused_ns = row.usage.or_zero(Field::CausedNs);
            busy_ns.saturating_add(caused_ns) <= least.busy_ns && lost_ns <= least.lost_ns
        };
        let is_dropped = row.ended
            && (self.is_second_reading() || self.least_leader.is_some_and(is_light))
            && !self.entries.contains_key(key)
            && !self.pinned.contains(key)
            && self.dropped.insert(key);
        self.dropped_count += u64::from(is_dropped);
        is_dropped
    }

    /// If this is false, so is [`Self::drop_at_once`] for any row.
    pub fn may_drop_at_once(&self) -> bool {
        self.is_second_reading() || self.least_leader.is_some()
    }

    /// The entry to which `row` is about to be added.
    pub fn entry_for(&mut self, key: &K, row: &Row, make: impl FnOnce() -> V) -> &mut Entry<V> {
        let now = Some(self.interval);
        let entry = self.entry(key, make);
        let more = Weight::of(row);
        entry.weight.lost_ns = entry.weight.lost_ns.saturating_add(more.lost_ns);
        entry.add_busy_ns(more.busy_ns);
        entry.has_rows = true;
        if !row.ended {
            entry.running_in = now;
        } else if entry.running_in != now {
            entry.running_in = None;
        }
        entry
    }

    pub fn entry(&mut self, key: &K, make: impl FnOnce() -> V) -> &mut Entry<V> {
        self.lookups_since_measuring += 1;
        self.entries.entry(key.clone()).or_insert_with(|| {
            let is_pinned = self.pinned.contains(key);
            let is_partial = !is_pinned && self.dropped.contains(key);
            let earlier = if is_partial { self.dropped_weights.get(slot(key)) } else { None };
            self.arrivals += 1;
            Box::new(Entry {
                value: make(),
                bytes: 0,
                mentions: 0,
                is_favoured: false,
                is_pinned,
                is_partial,
                has_rows: false,
                weight: earlier.copied().unwrap_or_default(),
                arrival: self.arrivals,
                running_in: None,
            })
        })
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = (&K, &mut Entry<V>)> {
        self.entries.iter_mut().map(|(key, entry)| (key, &mut **entry))
    }

    pub fn into_entries(self) -> impl Iterator<Item = Entry<V>> {
        self.entries.into_values().map(|entry| *entry)
    }

    /// How many different workloads have been dropped.
    pub fn dropped_count(&self) -> u64 {
        self.dropped_count
    }

    /// Whether nothing of this workload has been dropped. That includes one that never came.
    pub fn is_whole(&self, key: &K) -> bool {
        match self.entries.get(key) {
            Some(entry) => !entry.is_partial,
            None => self.pinned.contains(key) || !self.dropped.contains(key),
        }
    }

    /// Whether it is time for [`Self::drop_lightest`]. Ask after the rows of each interval.
    pub fn is_full(&mut self) -> bool {
        if self.lookups_since_measuring * MEASURING_RATIO < self.entries.len() {
            return false;
        }
        self.lookups_since_measuring = 0;
        let stopped = self.entries.values().filter(|entry| !self.must_stay(entry));
        stopped.map(|entry| self.bytes_of(entry)).sum::<usize>() > self.full_bytes
    }

    /// Frees half of the room. The other half goes in turn to the busiest, to the most delayed, and
    /// to those that have not ended and so may run again.
    pub fn drop_lightest(&mut self) -> Vec<Box<Entry<V>>> {
        let mut rankings = self.rankings();
        let last_leader = |ranking: usize| {
            rankings[ranking].get(LEADERS - 1).map(|(_, entry)| entry.weight).unwrap_or_default()
        };
        let least_leader =
            Weight { busy_ns: last_leader(0).busy_ns, lost_ns: last_leader(1).lost_ns };
        rankings.push(self.ranked_by(|entry| entry.running_in.unwrap_or(0)));
        let half_bytes = self.room_bytes / 2;
        let mut kept = HashSet::default();
        let mut kept_bytes = 0;
        for place in 0..self.entries.len() {
            if place >= LEADERS && kept_bytes >= half_bytes {
                break;
            }
            for (_, entry) in rankings.iter().filter_map(|ranking| ranking.get(place)) {
                if !self.must_stay(entry) && kept.insert(entry.arrival) {
                    kept_bytes += self.bytes_of(entry);
                }
            }
        }
        self.full_bytes = self.room_bytes.max(kept_bytes + half_bytes);
        self.least_leader = Some(least_leader);
        let interval = self.interval;
        self.drop_if(|entry| !entry.must_stay(interval) && !kept.contains(&entry.arrival))
    }

    /// Drops the partial sums, which would pass for whole ones. A leader's stays, unless this is
    /// already the second reading.
    pub fn drop_partial(&mut self) -> Vec<Box<Entry<V>>> {
        let mut spared = HashSet::default();
        if !self.is_second_reading() {
            spared.extend(self.leaders().map(|key| self.entries[key].arrival));
        }
        self.drop_if(|entry| entry.is_partial && !spared.contains(&entry.arrival))
    }

    /// A workload comes once for each ranking that it leads.
    pub fn leaders(&self) -> impl Iterator<Item = &K> {
        let rankings = self.rankings().into_iter();
        rankings.flat_map(|ranking| ranking.into_iter().take(LEADERS)).map(|(key, _)| key)
    }

    fn is_second_reading(&self) -> bool {
        !self.pinned.is_empty()
    }

    /// The busiest and the most delayed, and then the same among the favoured.
    fn rankings(&self) -> Vec<Vec<(&K, &Entry<V>)>> {
        let favoured = |entry: &Entry<V>, ns: u64| u64::from(entry.is_favoured) * ns.max(1);
        vec![
            self.ranked_by(|entry| entry.weight.busy_ns),
            self.ranked_by(|entry| entry.weight.lost_ns),
            self.ranked_by(|entry| favoured(entry, entry.weight.busy_ns)),
            self.ranked_by(|entry| favoured(entry, entry.weight.lost_ns)),
        ]
    }

    /// The entries whose score is not zero, the highest first.
    fn ranked_by(&self, score: impl Fn(&Entry<V>) -> u64) -> Vec<(&K, &Entry<V>)> {
        let entries = self.entries.iter().map(|(key, entry)| (key, &**entry));
        let mut ranking = Vec::from_iter(entries.filter(|(_, entry)| score(entry) != 0));
        ranking.sort_by_cached_key(|(_, entry)| (Reverse(score(entry)), entry.arrival));
        ranking
    }

    fn drop_if(&mut self, must_go: impl Fn(&Entry<V>) -> bool) -> Vec<Box<Entry<V>>> {
        let mut dropped = Vec::from_iter(self.entries.extract_if(|_, entry| must_go(entry)));
        dropped.sort_by_cached_key(|(_, entry)| entry.arrival);
        for (key, entry) in &dropped {
            if entry.is_partial {
                self.dropped_weights.resize(WEIGHT_SLOTS, Weight::default());
                let most = &mut self.dropped_weights[slot(key)];
                most.busy_ns = most.busy_ns.max(entry.weight.busy_ns);
                most.lost_ns = most.lost_ns.max(entry.weight.lost_ns);
            } else {
                self.dropped.insert(key);
                self.dropped_count += u64::from(entry.has_rows);
            }
        }
        dropped.into_iter().map(|(_, entry)| entry).collect()
    }

    fn must_stay(&self, entry: &Entry<V>) -> bool {
        entry.must_stay(self.interval)
    }

    fn bytes_of(&self, entry: &Entry<V>) -> usize {
        // The count of mentions does not fall when a value that made one is dropped.
        let mentions = entry.mentions.min(self.entries.len());
        size_of::<(K, Entry<V>)>() + entry.bytes + mentions * MENTION_BYTES
    }
}

impl<V> Entry<V> {
    pub fn add_busy_ns(&mut self, ns: u64) {
        self.weight.busy_ns = self.weight.busy_ns.saturating_add(ns);
    }

    /// Whether an earlier sum of this workload was dropped.
    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// It is false for a workload that has only been named as a culprit.
    pub fn has_rows(&self) -> bool {
        self.has_rows
    }

    fn must_stay(&self, interval: u64) -> bool {
        self.is_pinned || self.running_in == Some(interval)
    }
}

impl Weight {
    fn of(Row { usage, details, .. }: &Row) -> Self {
        let kills_ns = usage.failures().saturating_mul(KILL_NS);
        let slowed_ns = details.slowdowns().map(|slowdown| slowdown.ns);
        let losses_ns = [usage.lost_ns(), kills_ns].into_iter().chain(slowed_ns);
        Self { busy_ns: usage.cpu_ns(), lost_ns: losses_ns.fold(0, u64::saturating_add) }
    }
}

fn slot(key: &impl Hash) -> usize {
    fingerprint(key) as usize % WEIGHT_SLOTS
}
