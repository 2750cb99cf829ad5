//! Passes the BPF programs' log on to ours. A fault can make them warn at every `fork` or `mkdir`,
//! so only a few warnings a minute get through.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use log::{Level, Log, Metadata, Record, warn};

/// How many warnings are passed on in each [`PERIOD`].
const BURST: u64 = 5;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct BpfLog(Mutex<RateLimit>);

#[derive(Default)]
struct RateLimit {
    period_end: Option<Instant>,
    in_period: u64,
}

impl BpfLog {
    /// The most verbose of the programs' levels that the user wants. It is a constant to the
    /// verifier, so logging that is off is not even loaded.
    pub fn level() -> u8 {
        let levels = [(Level::Debug, aya_log::Level::Debug), (Level::Warn, aya_log::Level::Warn)];
        let wanted = levels.into_iter().find(|(ours, _)| log::log_enabled!(*ours));
        wanted.map_or(0, |(_, theirs)| theirs as u8)
    }
}

impl Log for BpfLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        log::logger().enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        let is_limited = record.level() <= Level::Warn && !log::log_enabled!(Level::Debug);
        let count = match self.0.lock() {
            Ok(mut limit) if is_limited => limit.count(Instant::now()),
            _ => 1,
        };
        match count {
            ..=BURST => log::logger().log(record),
            count if count == BURST + 1 => warn!(
                "leaving out the BPF programs' warnings for a minute; `cgmeter.agent.drops` counts \
                 what is lost"
            ),
            _ => {}
        }
    }

    fn flush(&self) {}
}

impl RateLimit {
    /// Counts a warning, and returns how many there have been in this period.
    fn count(&mut self, now: Instant) -> u64 {
        if self.period_end.is_none_or(|end| now >= end) {
            *self = Self { period_end: Some(now + PERIOD), in_period: 0 };
        }
        self.in_period += 1;
        self.in_period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_starts_again_a_minute_after_its_first_warning() {
        let mut limit = RateLimit::default();
        let start = Instant::now();
        let counts =
            [0, 1, 59, 60, 119, 120].map(|at| limit.count(start + Duration::from_secs(at)));
        assert_eq!(counts, [1, 2, 3, 1, 2, 1]);
    }
}
