//! Converts times between a run queue's clock and the monotonic clock.

use bytemuck::{Pod, Zeroable};

/// The monotonic clock less a run queue's, at one moment.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Skew(i64);

impl Skew {
    #[inline(always)]
    pub const fn between(mono_ns: u64, rq_ns: u64) -> Self {
        Self(mono_ns.wrapping_sub(rq_ns).cast_signed())
    }

    /// The more accurate of two skews, which is the smaller. A run queue's clock stands still
    /// between updates, which can only make the skew seem larger.
    #[inline(always)]
    pub fn or_fresher(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    #[inline(always)]
    pub const fn rq_ns(self, mono_ns: u64) -> u64 {
        mono_ns.wrapping_sub(self.0.cast_unsigned())
    }

    #[inline(always)]
    pub const fn mono_ns(self, rq_ns: u64) -> u64 {
        rq_ns.wrapping_add(self.0.cast_unsigned())
    }

    #[inline(always)]
    pub const fn is_set(self) -> bool {
        self.0 != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The run queue's clock is 1,000 ns ahead. At the stale moment it has stood still for 4 ns.
    #[test]
    fn the_fresher_of_two_moments_tells_the_time() {
        let fresh = Skew::between(100, 1100);
        let stale = Skew::between(200, 1196);
        for skew in [fresh.or_fresher(stale), stale.or_fresher(fresh)] {
            assert_eq!((skew.rq_ns(300), skew.mono_ns(1300)), (1300, 300));
        }
    }
}
