//! Ways to turn a figure into smaller numbers. Each can be undone exactly, for any figure.

use cgmeter_model::{Culprit, Field, Usage};

/// A step keeps this many of a figure's highest bits. The collector rounds its estimates to no more,
/// so they leave no rest.
const STEP_BITS: u32 = 8;

/// How many steps there are from one power of two to the next.
const STEPS_PER_DOUBLING: u64 = 1 << (STEP_BITS - 1);

/// `value - base` in zigzag form: 0, -1, 1, -2 become 0, 1, 2, 3.
pub fn difference(value: u64, base: u64) -> u64 {
    let signed = value.wrapping_sub(base).cast_signed();
    ((signed << 1) ^ (signed >> 63)).cast_unsigned()
}

/// The reverse of [`difference`].
pub fn add_difference(base: u64, difference: u64) -> u64 {
    base.wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg())
}

/// Splits a figure into its step on a logarithmic scale, and the rest above that step.
pub fn split(value: u64) -> (u64, u64) {
    let shift = (u64::BITS - value.leading_zeros()).saturating_sub(STEP_BITS);
    let step = u64::from(shift) * STEPS_PER_DOUBLING + (value >> shift);
    (step, value & ((1 << shift) - 1))
}

/// The reverse of [`split`].
pub fn join(step: u64, rest: u64) -> u64 {
    let shift = (step / STEPS_PER_DOUBLING).saturating_sub(1);
    (step - shift * STEPS_PER_DOUBLING).wrapping_shl(shift as u32) | rest
}

/// Like [`split`], for a part that is often all of `whole`, or that rounded. The step is zero if it is
/// all, and otherwise one more than its difference from the step of `whole`.
pub fn split_part(part: u64, whole: u64) -> (u64, u64) {
    if part == whole {
        return (0, 0);
    }
    let (step, rest) = split(part);
    (difference(step, split(whole).0) + 1, rest)
}

/// The reverse of [`split_part`].
pub fn join_part(step: u64, rest: u64, whole: u64) -> u64 {
    match step.checked_sub(1) {
        Some(difference) => join(add_difference(split(whole).0, difference), rest),
        None => whole,
    }
}

/// The wait that is blamed neither on a cause nor on any of `culprits`. The parts of a wait add up to
/// it, so for all culprits but one this is the wait behind that one.
pub fn unblamed_ns(usage: &Usage, culprits: &[Culprit]) -> u64 {
    let causes_ns = Field::BLAME.map(|cause| usage.or_zero(cause));
    let culprits_ns = culprits.iter().map(|culprit| culprit.wait_ns);
    causes_ns.into_iter().chain(culprits_ns).fold(usage.wait_ns(), u64::wrapping_sub)
}
