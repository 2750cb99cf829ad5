//! Where the collector is in time: when the interval began, and when the totals were last read.

use std::time::{SystemTime, UNIX_EPOCH};

use cgmeter_model::WallClock;

use crate::probe::mono_ns;

pub struct Timeline {
    pub interval_start_mono_ns: u64,
    pub last_read_mono_ns: u64,
    /// How many intervals have ended.
    intervals: u64,
    clock: WallClock,
}

impl Timeline {
    pub fn new() -> Self {
        Self { interval_start_mono_ns: 0, last_read_mono_ns: 0, intervals: 0, clock: wall_clock() }
    }

    /// Begins the first interval at the time of the baseline reading.
    pub fn begin(&mut self, baseline_mono_ns: u64) {
        self.interval_start_mono_ns = baseline_mono_ns;
        self.last_read_mono_ns = baseline_mono_ns;
    }

    /// Begins the next interval. Returns the number of the one that ended, and its wall clock.
    pub fn end_interval(&mut self, end_mono_ns: u64) -> (u64, WallClock) {
        self.interval_start_mono_ns = end_mono_ns;
        self.clock = self.clock.follow(wall_clock());
        self.intervals += 1;
        (self.intervals, self.clock)
    }
}

fn wall_clock() -> WallClock {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    WallClock::new(mono_ns(), unix.as_nanos() as u64)
}
