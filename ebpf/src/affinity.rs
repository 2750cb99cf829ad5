//! Picks one of the CPUs that a task may use.

use crate::arithmetic::count_below;
use crate::config::{CONFIG, load};
use crate::kernel::Task;

/// The most 64-bit words of a CPU mask that are read, which is enough for 2,048 CPUs.
const MAX_WORDS: u64 = 32;

/// The task's allowed CPU of this rank, counting from zero. If there is none, the result is
/// `u32::MAX`, which is no CPU's number.
#[cold]
#[inline(never)]
pub fn nth_allowed_cpu(task: Task, mut rank: u64) -> u32 {
    for index in 0..u64::from(load(&CONFIG.cpu_mask_words)).min(MAX_WORDS) {
        let word = task.allowed_cpus_word(index);
        match rank.checked_sub(word.count_ones().into()) {
            Some(rest) => rank = rest,
            None => return (64 * index + nth_set_bit(word, rank)) as u32,
        }
    }
    u32::MAX
}

/// The position of the set bit of this rank. It is a binary search with no branches for the
/// verifier to try.
#[inline(always)]
fn nth_set_bit(word: u64, rank: u64) -> u64 {
    let set_up_to = |bit: usize| u64::from((word << (63 - bit)).count_ones());
    count_below::<64>(rank + 1, set_up_to) as u64
}
