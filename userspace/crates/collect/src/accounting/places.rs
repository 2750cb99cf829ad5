//! Decides which workloads have rows of their own, when there are more than `--max-workloads`.
//!
//! Each workload has a weight: a fading sum of the time that it has run, lost, or made others lose.
//! Places are given out as an interval ends, so a newcomer can have one for all of its first interval.
//! Every change of place ends some series and starts others, so a newcomer must win clearly.

use std::cmp::Reverse;

use cgmeter_model::Key;
use foldhash::{HashMap, HashSet};

use super::unreported::Unreported;

/// Lost time weighs this many times as much as CPU time, since it is what people ask about.
const DELAY_FACTOR: u64 = 4;

/// A process that is killed for memory, or crashes, weighs as much as this delay.
const KILL_NS: u64 = 10_000_000_000;

/// A weight halves in this time. It is over a minute, so that jobs which run every minute do not
/// displace each other.
const HALF_LIFE_NS: f64 = 90e9;

/// To take a place, a workload must weigh this many times as much as its holder, and [`LEAST_LEAD_NS`]
/// more. The lead keeps chance from deciding among workloads that do next to nothing.
const MARGIN: u64 = 2;
const LEAST_LEAD_NS: u64 = 100_000_000;

pub struct Places {
    capacity: usize,
    standings: HashMap<Key, Standing>,
    /// The workloads that the user has asked about, which outweigh all others.
    pub subjects: HashSet<Key>,
    /// The workloads that have got a place after a time in `overflow`.
    pub promoted: Vec<Key>,
}

#[derive(Default)]
struct Standing {
    weight_ns: u64,
    /// `None` until the end of its first interval.
    has_place: Option<bool>,
}

impl Places {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            standings: HashMap::default(),
            subjects: HashSet::default(),
            promoted: Vec::new(),
        }
    }

    /// Adds usage to the weight of its workload, and of those that it waited behind.
    pub fn weigh(&mut self, key: &Key, more: &Unreported) {
        let late = more.late.as_deref().map(|(_, delta)| delta);
        for delta in late.into_iter().chain([&more.current]) {
            let usage = &delta.usage;
            let kills_ns = usage.failures().saturating_mul(KILL_NS);
            let lost_ns = usage.lost_ns().saturating_add(kills_ns);
            self.add_weight(key, usage.cpu_ns());
            self.weigh_delay(key, lost_ns);
            for (culprit, caused_ns) in delta.samples.culprits() {
                self.weigh_delay(culprit, caused_ns);
            }
        }
    }

    /// Adds time that a workload has lost, or has made another lose.
    pub fn weigh_delay(&mut self, key: &Key, ns: u64) {
        self.add_weight(key, ns.saturating_mul(DELAY_FACTOR));
    }

    pub fn has_place(&self, key: &Key) -> bool {
        self.standings.get(key).is_some_and(|standing| standing.has_place == Some(true))
    }

    /// Gives out the places. `contenders` must include every workload that has one.
    pub fn allot<'a>(&mut self, contenders: impl Iterator<Item = &'a Key>) {
        let (mut holders, mut newcomers): (Vec<_>, Vec<_>) =
            contenders.partition(|key| self.has_place(key));
        let free = self.capacity.saturating_sub(holders.len());
        if newcomers.len() > free {
            self.sort_heaviest_first(&mut newcomers);
            self.sort_heaviest_first(&mut holders);
        }
        for (rank, newcomer) in newcomers.into_iter().enumerate() {
            let mut has_place = rank < free;
            if !has_place
                && let Some(lightest) = holders.pop_if(|holder| self.outweighs(newcomer, holder))
            {
                self.set_place(lightest, false);
                has_place = true;
            }
            self.set_place(newcomer, has_place);
        }
    }

    /// Of workloads that have no place and can gain no more weight, those that cannot win one.
    pub fn hopeless(&self, mut keys: Vec<&Key>) -> Vec<Key> {
        self.sort_heaviest_first(&mut keys);
        keys.into_iter().skip(self.capacity).cloned().collect()
    }

    /// Forgets the workloads that no longer exist.
    pub fn retain(&mut self, exists: impl Fn(&Key) -> bool) {
        self.standings.retain(|key, _| exists(key));
    }

    pub fn fade(&mut self, elapsed_ns: u64) {
        let left = (-(elapsed_ns as f64) / HALF_LIFE_NS).exp2();
        for standing in self.standings.values_mut() {
            standing.weight_ns = (standing.weight_ns as f64 * left) as u64;
        }
    }

    fn add_weight(&mut self, key: &Key, ns: u64) {
        if ns != 0 {
            let standing = self.standings.entry(key.clone()).or_default();
            standing.weight_ns = standing.weight_ns.saturating_add(ns);
        }
    }

    fn set_place(&mut self, key: &Key, has_place: bool) {
        let standing = self.standings.entry(key.clone()).or_default();
        let was_in_overflow = standing.has_place.replace(has_place) == Some(false);
        if has_place && was_in_overflow {
            self.promoted.push(key.clone());
        }
    }

    fn weight_ns(&self, key: &Key) -> u64 {
        if self.subjects.contains(key) {
            return u64::MAX;
        }
        self.standings.get(key).map_or(0, |standing| standing.weight_ns)
    }

    fn outweighs(&self, newcomer: &Key, holder: &Key) -> bool {
        let needed_ns = self.weight_ns(holder).saturating_mul(MARGIN).saturating_add(LEAST_LEAD_NS);
        self.weight_ns(newcomer) > needed_ns
    }

    fn sort_heaviest_first(&self, keys: &mut [&Key]) {
        keys.sort_by_cached_key(|key| (Reverse(self.weight_ns(key)), *key));
    }
}
