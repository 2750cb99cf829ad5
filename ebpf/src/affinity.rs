//! Counts, picks from and copies the online CPUs that a task may use.
//!
//! The loops that a switch or a listing runs are global functions, which the verifier checks once and not at every
//! call. Their length is known only at run time, so its work is the same on every host.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::{CPU_MASK_WORDS, OnlineCpus};

use crate::arithmetic::{count_below, mix};
use crate::kernel::{Task, copy};

/// No CPU has this number.
const NO_CPU: u32 = u32::MAX;

/// The agent keeps this up to date. A task's own mask may have every possible CPU, and a VM can
/// declare hundreds that are never online. Nearly every sample would then be wasted on those.
#[map]
static ONLINE: Array<OnlineCpus> = Array::with_max_entries(1, 0);

/// The online CPUs on which a task may run.
#[derive(Clone, Copy)]
pub struct UsableCpus {
    mask_address: u64,
}

impl UsableCpus {
    #[inline(always)]
    pub fn of(task: Task) -> Self {
        Self { mask_address: task.allowed_cpus_address() }
    }

    /// The online CPUs among those in any mask.
    #[inline(always)]
    pub fn at(mask_address: u64) -> Self {
        Self { mask_address }
    }

    /// A hash of them, and of which CPUs are online.
    #[inline(always)]
    pub fn hash(self) -> u64 {
        hash_usable_cpus(self.mask_address)
    }

    /// Writes the words up to the last that has an online CPU.
    #[inline(always)]
    pub fn copy_to(self, words: &mut [u64; CPU_MASK_WORDS]) {
        let Some(online) = ONLINE.get(0) else { return };
        for (index, copied) in words.iter_mut().enumerate() {
            let Some(word) = usable_word(self.mask_address, online, index) else { break };
            *copied = word;
        }
    }

    #[inline(always)]
    pub fn count(self) -> u64 {
        count_usable_cpus(self.mask_address)
    }

    /// The CPU of this rank, counting from zero, or [`NO_CPU`] if the mask has just lost it.
    #[inline(always)]
    pub fn nth(self, rank: u64) -> u32 {
        nth_usable_cpu(self.mask_address, rank)
    }
}

#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn count_usable_cpus(mask_address: u64) -> u64 {
    let Some(online) = ONLINE.get(0) else { return 0 };
    let mut count = 0;
    for index in 0..CPU_MASK_WORDS {
        let Some(word) = usable_word(mask_address, online, index) else { break };
        count += u64::from(word.count_ones());
    }
    count
}

#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn hash_usable_cpus(mask_address: u64) -> u64 {
    let Some(online) = ONLINE.get(0) else { return 0 };
    let mut hash = 0;
    for index in 0..CPU_MASK_WORDS {
        let Some(word) = usable_word(mask_address, online, index) else { break };
        hash = mix(mix(hash, word), online.words[index]);
    }
    hash
}

#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn nth_usable_cpu(mask_address: u64, mut rank: u64) -> u32 {
    let Some(online) = ONLINE.get(0) else { return NO_CPU };
    for index in 0..CPU_MASK_WORDS {
        let Some(word) = usable_word(mask_address, online, index) else { break };
        match rank.checked_sub(word.count_ones().into()) {
            Some(rest) => rank = rest,
            None => return (64 * index as u64 + nth_set_bit(word, rank)) as u32,
        }
    }
    NO_CPU
}

/// One word of the CPUs that are both allowed and online, or `None` past the last that is online.
#[inline(always)]
fn usable_word(mask_address: u64, online: &OnlineCpus, index: usize) -> Option<u64> {
    // Without `volatile` the compiler may merge this bound with the loop's constant one, and only
    // the constant shows the verifier that the loop ends.
    // SAFETY: a reference is valid for reads.
    if index as u64 >= unsafe { core::ptr::read_volatile(&online.used_words) } {
        return None;
    }
    Some(copy::<u64>(mask_address, 8 * index as u64) & online.words[index])
}

/// The position of the set bit of this rank. It is a binary search with no branches for the
/// verifier to try.
#[inline(always)]
fn nth_set_bit(word: u64, rank: u64) -> u64 {
    let set_up_to = |bit: usize| u64::from((word << (63 - bit)).count_ones());
    count_below::<64>(rank + 1, set_up_to) as u64
}
