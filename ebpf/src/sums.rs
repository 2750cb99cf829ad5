//! Sums that few cgroups have at any time. The maps are preallocated, so that `sched_switch` can
//! insert, and the agent empties them every second. That is far cheaper than reading every row.
//!
//! What all cgroups can have at once also has room in their rows: stalls, and a longest wait.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;

use crate::verifier::ReturnsNothing;
use crate::{losses, rows};

type Sums = HashMap<SumKey, [u64; 2]>;

#[map]
static STALLS: Sums = HashMap::with_max_entries(1, 0);

/// Exits have a map of their own, so that a crowd of them leaves room for everything else.
#[map]
static EXITS: Sums = HashMap::with_max_entries(1, 0);

/// What a closer look finds, and the limits at which processes were killed.
#[map]
static DETAILS: Sums = HashMap::with_max_entries(1, 0);

/// Nonzero if stalls have gone into the rows since the agent last looked for them there.
#[map]
static SPILLED: Array<u64> = Array::with_max_entries(1, 0);

/// The round of [`LongestWaits`](cgmeter_abi::stalls::LongestWaits), which the agent sets.
#[map]
static ROUND: Array<u64> = Array::with_max_entries(1, 0);

#[cold]
#[inline(never)]
pub fn add_stall(cgroup: CgroupId, kind: u32, amount: u64, count: u64) {
    let _end = ReturnsNothing;
    let Some(has_spilled) = SPILLED.get_ptr_mut(0) else { return };
    // An insertion into a full map searches every CPU's free list, so it is not tried again.
    // SAFETY: a map value outlives the program's run.
    let may_have_room = unsafe { has_spilled.read_volatile() } == 0;
    if may_have_room && add(&STALLS, &SumKey::new(cgroup, kind), [amount, count]).is_some() {
        return;
    }
    let Some(row) = rows::first(cgroup) else {
        return losses::count(|lost| &mut lost.stalls);
    };
    row.add_spilled_stall(kind, amount, count);
    // SAFETY: as above.
    unsafe { has_spilled.write_volatile(1) };
}

/// Adds to the two sums of a key. [`SumKey`] says what they mean for each kind.
#[cold]
#[inline(never)]
pub fn add_detail(key: &SumKey, first: u64, second: u64) {
    let _end = ReturnsNothing;
    let map = if key.kind == SumKey::EXITED { &EXITS } else { &DETAILS };
    if add(map, key, [first, second]).is_none() {
        losses::count(|lost| &mut lost.details);
    }
}

/// The second sum of a closer look's key, since the agent last took it.
#[inline(always)]
pub fn count_of_detail(key: &SumKey) -> u64 {
    // SAFETY: a preallocated map's values are never freed.
    unsafe { DETAILS.get(key) }.map_or(0, |[_, count]| *count)
}

/// Records a wait if it is the cgroup's longest.
#[cold]
#[inline(never)]
pub fn keep_longest_wait(cgroup: CgroupId, wait_ns: u64) {
    let _end = ReturnsNothing;
    if let Some(&round) = ROUND.get(0)
        && let Some(row) = rows::first(cgroup)
    {
        row.keep_longest_wait(round, wait_ns);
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
