//! Owns the map of the samples of blame: how large it is, how often it is emptied, and what it loses.
//!
//! A hash map keeps a free list for each CPU, and a deleted element goes to that of the CPU that
//! deletes it. The agent deletes them all, so an insertion soon has to search the other CPUs' lists,
//! under the run-queue lock. An LRU map with `BPF_F_NO_COMMON_LRU` gives each element back to its own
//! CPU, so a large host gets one of those. It never refuses an insertion, and evicts a pair instead.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use cgmeter_abi::{BlamePair, CgroupId};

use super::sys::RawMap;

/// The most samples that one CPU takes in a second.
const SAMPLES_PER_SECOND: u32 = 4_096;

/// Up to this many CPUs get room for a second's samples, at 88 bytes each. More share that room.
const FEW_CPUS: u32 = 16;
const SHARED_PAIRS: u32 = FEW_CPUS * SAMPLES_PER_SECOND;

/// A CPU's own list holds at least an eighth of a second's samples.
const LEAST_OWN_PAIRS: u32 = SAMPLES_PER_SECOND / 8;

/// Every possible CPU gets a list. With more of them than this for each that is online, too much
/// memory would lie unused.
const MOST_POSSIBLE_PER_ONLINE: u32 = 4;

/// How many pairs there is room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairRoom {
    Shared(u32),
    PerCpu { each: u32, cpus: u32 },
}

/// For each cgroup that waited, the cgroups that held its CPU, each with a weight in nanoseconds.
pub type Samples = HashMap<CgroupId, Vec<(CgroupId, u64)>>;

pub struct Pairs {
    map: RawMap<BlamePair>,
    pub room: PairRoom,
    /// How many pairs have been taken since the start, and how many were evicted instead.
    taken: u64,
    pub evicted: u64,
}

impl Pairs {
    pub fn new(map: RawMap<BlamePair>, room: PairRoom) -> Self {
        Self { map, room, taken: 0, evicted: 0 }
    }

    /// Empties the map into `samples`. `inserted` is how many pairs it had ever had before this call.
    pub fn take(&mut self, inserted: u64, samples: &mut Samples) -> io::Result<()> {
        self.map.drain(|BlamePair { waiter, holder }, weight_ns| {
            self.taken += 1;
            samples.entry(waiter).or_default().push((holder, weight_ns[0]));
        })?;
        // Some of those taken can be newer than the count, which only puts off noticing a loss.
        self.evicted = self.evicted.max(inserted.saturating_sub(self.taken));
        Ok(())
    }
}

impl PairRoom {
    pub fn for_cpus(online: u32, possible: u32) -> Self {
        if online <= FEW_CPUS || possible > MOST_POSSIBLE_PER_ONLINE * online {
            Self::Shared((online * SAMPLES_PER_SECOND).min(SHARED_PAIRS))
        } else {
            Self::PerCpu { each: (SHARED_PAIRS / possible).max(LEAST_OWN_PAIRS), cpus: possible }
        }
    }

    pub fn capacity(self) -> u32 {
        match self {
            Self::Shared(pairs) => pairs,
            Self::PerCpu { each, cpus } => each * cpus,
        }
    }

    /// How often to take the samples so that none is lost, even if each is of a pair of its own.
    pub fn sample_period(self, online: u32) -> Duration {
        let second = Duration::from_secs(1);
        match self {
            Self::Shared(pairs) => {
                second.min(second * pairs / (online.max(1) * SAMPLES_PER_SECOND))
            }
            // Half is kept spare, since a reading of a large host can hold up the next taking.
            Self::PerCpu { each, .. } => second * each / SAMPLES_PER_SECOND / 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_of_cpus_can_fill_the_pairs_between_two_takings() {
        let hosts = [(2, 2, 2), (16, 16, 16), (40, 40, 40), (256, 256, 256), (2, 64, 64)];
        for (at_start, now, possible) in hosts {
            let room = PairRoom::for_cpus(at_start, possible);
            let samples = room.sample_period(now) * now * SAMPLES_PER_SECOND;
            assert!(samples <= Duration::from_secs(room.capacity().into()), "{room:?} on {now}");
        }
        assert_eq!(PairRoom::for_cpus(256, 256).sample_period(256).as_millis(), 62);
    }

    #[test]
    fn many_cpus_get_lists_of_their_own_unless_most_are_only_possible() {
        assert_eq!(PairRoom::for_cpus(16, 16), PairRoom::Shared(65_536));
        assert_eq!(PairRoom::for_cpus(64, 64), PairRoom::PerCpu { each: 1_024, cpus: 64 });
        assert_eq!(PairRoom::for_cpus(64, 240), PairRoom::PerCpu { each: 512, cpus: 240 });
        assert_eq!(PairRoom::for_cpus(32, 8_192), PairRoom::Shared(65_536));
    }
}
