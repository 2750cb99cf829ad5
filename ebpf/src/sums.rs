//! Sums that few cgroups have at any time. The maps are preallocated, so that `sched_switch` can
//! insert, and the agent empties them every second.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;

use crate::losses;
use crate::verifier::ReturnsNothing;

type Sums = HashMap<SumKey, [u64; 2]>;

#[map]
static STALLS: Sums = HashMap::with_max_entries(1, 0);

/// All the sums but stalls. They have a map of their own, so that neither a crowd of processes nor
/// a closer look can leave a stall without room.
#[map]
static DETAILS: Sums = HashMap::with_max_entries(1, 0);

#[cold]
#[inline(never)]
pub fn add_stall(cgroup: CgroupId, kind: u32, amount: u64, count: u64) {
    let _end = ReturnsNothing;
    if add(&STALLS, &SumKey::new(cgroup, kind), [amount, count]).is_none() {
        losses::count(|lost| &mut lost.stalls);
    }
}

/// Adds to the two sums of a key. [`SumKey`] says what they mean for each kind.
#[cold]
#[inline(never)]
pub fn add_detail(key: &SumKey, first: u64, second: u64) {
    let _end = ReturnsNothing;
    if add(&DETAILS, key, [first, second]).is_none() {
        losses::count(|lost| &mut lost.details);
    }
}

/// Records a wait if it is the cgroup's longest. If two CPUs do this at once, the shorter wait may
/// be the one that is kept. If the map is full, the wait is known only by its bucket in the
/// histogram.
#[cold]
#[inline(never)]
pub fn keep_longest_wait(cgroup: CgroupId, wait_ns: u64) {
    let _end = ReturnsNothing;
    if let Some(sums) = entry(&DETAILS, &SumKey::new(cgroup, SumKey::LONGEST_WAIT)) {
        // SAFETY: a preallocated map's values are never freed.
        unsafe { (*sums)[0] = (*sums)[0].max(wait_ns) };
    }
}

/// Returns `None` if the map is full. Should the agent take the entry at this very moment, the
/// amounts are lost or misplaced.
#[inline(always)]
fn add(map: &Sums, key: &SumKey, amounts: [u64; 2]) -> Option<()> {
    let sums = entry(map, key)?.cast::<u64>();
    for (index, amount) in amounts.into_iter().enumerate().filter(|(_, amount)| *amount != 0) {
        // SAFETY: a preallocated map's values are never freed.
        unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(sums.add(index), amount) };
    }
    Some(())
}

#[inline(always)]
fn entry(map: &Sums, key: &SumKey) -> Option<*mut [u64; 2]> {
    map.get_ptr_mut(key).or_else(|| {
        // The insertion also fails if another CPU has just made it, so the result is ignored.
        let _ = map.insert(key, [0; 2], BPF_NOEXIST.into());
        map.get_ptr_mut(key)
    })
}
