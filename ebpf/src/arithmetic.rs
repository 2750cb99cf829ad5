//! Arithmetic with few branches for the CPU to mispredict, or for the verifier to try. No argument
//! may be over `i64::MAX`.

use core::arch::asm;

/// How far `to` is above `from`, or zero. It replaces `to.saturating_sub(from)`, for which the
/// compiler emits seven instructions and two jumps.
#[inline(always)]
pub fn gap(from: u64, to: u64) -> u64 {
    to.wrapping_sub(from).cast_signed().max(0).cast_unsigned()
}

/// Adds any word to a hash that only has to show a change.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    (hash ^ word).wrapping_mul(ODD_MULTIPLIER).rotate_left(32)
}

/// How many of `N` ascending values are below `limit`, up to `N - 1`, by a binary search. `N` is a
/// power of two.
#[inline(always)]
pub fn count_below<const N: usize>(limit: u64, value: impl Fn(usize) -> u64) -> usize {
    let mut count = 0_usize;
    for bit in (0..N.ilog2()).rev() {
        // The sign of the difference is the step.
        let step = (value((count + (1 << bit) - 1) % N).wrapping_sub(limit) >> 63) << bit;
        // Left to itself the compiler would add with `|` and drop the masks, after which
        // Linux 6.1 finds a "register with unbounded min value".
        // SAFETY: it is one addition.
        unsafe { asm!("{} += {}", inout(reg) count, in(reg) step, options(pure, nomem, nostack)) };
    }
    count % N
}
