//! What the opt-in programs share: their constants, and the totals that they add to.
//!
//! The agent loads them only when asked, and apart from the others. None runs under a
//! run-queue lock, so they may allocate.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::{CountAndTime, ProfileConfig, SourceTotals};

// SAFETY: `ProfileConfig` is plain integers.
#[unsafe(no_mangle)]
pub static PROFILE: ProfileConfig = unsafe { core::mem::zeroed() };

#[map]
static USAGE: HashMap<CgroupId, SourceTotals> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

// SAFETY: `SourceTotals` is plain integers.
#[unsafe(no_mangle)]
static NO_USAGE: SourceTotals = unsafe { core::mem::zeroed() };

/// Creates a cgroup's totals unless it has them. If the map is full, [`of`] gives the unattributed
/// totals instead.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would crowd the stack")]
pub fn create(cgroup: CgroupId) {
    if USAGE.get_ptr(cgroup).is_none() {
        let _ = USAGE.insert(cgroup, &NO_USAGE, BPF_NOEXIST.into());
    }
}

/// A cgroup's totals, or else the unattributed ones. Change them only through [`add`].
#[inline(always)]
pub fn of(cgroup: CgroupId) -> Option<&'static mut SourceTotals> {
    let usage = USAGE.get_ptr_mut(cgroup).or_else(|| USAGE.get_ptr_mut(CgroupId::UNATTRIBUTED))?;
    // SAFETY: a map value outlives the program's run, and every write is atomic.
    Some(unsafe { &mut *usage })
}

#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    if amount != 0 {
        // SAFETY: a reference is valid and aligned.
        unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(total, amount) };
    }
}

/// Counts one operation that took `ns`.
#[inline(always)]
pub fn add_one(total: &mut CountAndTime, ns: u64) {
    add(&mut total.count, 1);
    add(&mut total.ns, ns);
}
