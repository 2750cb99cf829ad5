//! Picks one of the CPUs that a task may use.

use crate::config::{CONFIG, load};
use crate::kernel::Task;

/// Enough for 2,048 CPUs.
const MOST_WORDS: u64 = 32;

/// `rank` counts from zero. If there is no such CPU, the result is no CPU's number.
#[cold]
#[inline(never)]
pub fn nth_allowed_cpu(task: Task, mut rank: u64) -> u32 {
    for index in 0..u64::from(load(&CONFIG.cpu_mask_words)).min(MOST_WORDS) {
        let word = task.allowed_cpus_word(index);
        match rank.checked_sub(word.count_ones().into()) {
            Some(rest) => rank = rest,
            None => return (64 * index + nth_set_bit(word, rank)) as u32,
        }
    }
    u32::MAX
}

/// A binary search, with no branches for the verifier to try.
#[inline(always)]
fn nth_set_bit(word: u64, rank: u64) -> u64 {
    let set_up_to = |bit: usize| u64::from((word << (63 - bit)).count_ones());
    crate::arithmetic::count_below::<64>(rank + 1, set_up_to) as u64
}
