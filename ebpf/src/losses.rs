//! Counts of what the programs had to drop.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use cgmeter_abi::Losses;

#[map]
static LOSSES: PerCpuArray<Losses> = PerCpuArray::with_max_entries(1, 0);

/// Adds one to the count that `which` picks.
#[inline(always)]
pub fn count(which: impl FnOnce(&mut Losses) -> &mut u64) {
    if let Some(losses) = LOSSES.get_ptr_mut(0) {
        // SAFETY: the value is this CPU's, and no two callers interleave on one CPU.
        *which(unsafe { &mut *losses }) += 1;
    }
}
