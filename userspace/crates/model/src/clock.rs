//! Intervals are measured on the monotonic clock; the wall clock only labels them.

use serde::{Deserialize, Serialize};

/// NTP slews both clocks alike, so if their offset changes by more than this, the wall clock has been
/// set or the host was suspended.
const STEP_NS: u64 = 1_000_000_000;

/// Turns monotonic time into Unix time. It changes only when the wall clock steps,
/// so timestamps have no jitter and differ by exactly the time that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WallClock {
    offset_ns: u64,
}

impl WallClock {
    pub fn new(mono_ns: u64, unix_ns: u64) -> Self {
        Self { offset_ns: unix_ns.wrapping_sub(mono_ns) }
    }

    /// This clock, or `latest` if the wall clock has stepped between the two.
    pub fn follow(self, latest: Self) -> Self {
        let step_ns = latest.offset_ns.wrapping_sub(self.offset_ns).cast_signed().unsigned_abs();
        if step_ns > STEP_NS { latest } else { self }
    }

    /// Times before 1970 become 1970.
    pub fn unix_ns(self, mono_ns: u64) -> u64 {
        mono_ns.wrapping_add(self.offset_ns).cast_signed().max(0).cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_is_ignored_and_steps_are_followed() {
        const NOON: u64 = 50 * STEP_NS;
        let clock = WallClock::new(0, NOON);
        let after = |unix_ns| clock.follow(WallClock::new(7, unix_ns)).unix_ns(7);
        assert_eq!(after(NOON + 9_000), NOON + 7);
        assert_eq!(after(NOON + 2 * STEP_NS), NOON + 2 * STEP_NS);
        assert_eq!(after(NOON - 2 * STEP_NS), NOON - 2 * STEP_NS);
    }
}
