//! Takes the kernel's sums of stalls, exits and findings: from their own maps, and from the rows.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cgmeter_abi::stalls::SumKey;

use super::programs::Programs;
use super::rows::Rows;
use super::sys::RawMap;

/// Between readings, the rows are searched for spilled stalls at most this often. Episodes are
/// checked every second, and each check should find some.
const SEARCH_PERIOD: Duration = Duration::from_millis(500);

/// A key, and the two amounts that its kind describes.
pub type Sum = (SumKey, [u64; 2]);

pub struct Sums {
    maps: [RawMap<SumKey>; 3],
    /// The programs set this when a stall goes into a row, as its map is full.
    has_spilled: RawMap<u32>,
    next_search: Instant,
    /// The round of [`LongestWaits`](cgmeter_abi::stalls::LongestWaits), and the programs' copy of it.
    round: u64,
    round_map: RawMap<u32>,
}

impl Sums {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self {
            maps: [
                programs.take_raw_map("STALLS")?,
                programs.take_raw_map("EXITS")?,
                programs.take_raw_map("DETAILS")?,
            ],
            has_spilled: programs.take_raw_map("SPILLED")?,
            next_search: Instant::now(),
            round: 0,
            round_map: programs.take_raw_map("ROUND")?,
        })
    }

    /// It must come before the rows are read.
    pub fn begin_reading(&mut self) -> Result<()> {
        // A reading charges the stalls in progress after it has read the rows.
        self.next_search = Instant::now();
        self.round += 1;
        self.round_map.set(0, &self.round.to_ne_bytes()).context("starting on the longest waits")
    }

    /// Adds all that is new to `sums`. Whatever a failure leaves behind comes with a later call.
    pub fn take(&mut self, rows: &mut Rows, sums: &mut Vec<Sum>) -> Result<()> {
        sums.append(&mut rows.sums);
        for map in &self.maps {
            map.drain(|key, words| sums.push((key, [words[0], words[1]])))?;
        }
        if Instant::now() >= self.next_search && self.has_spilled.get::<u64>(0)? != 0 {
            // It is cleared first, so that a stall which the search misses sets it again.
            self.has_spilled.set(0, &0_u64.to_ne_bytes())?;
            rows.find_changes()?;
            sums.append(&mut rows.sums);
            self.next_search = Instant::now() + SEARCH_PERIOD;
        }
        Ok(())
    }
}
