//! Finds the part of a wait that passed under a CPU quota.
//!
//! Each `cfs_rq` sums the time for which it was throttled, but does not say when. A throttling ends
//! no later than the moment at which the first of its tasks gets the CPU again, so that task's
//! arrival is taken as its end.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

use crate::kernel::CfsRq;
use crate::wait::Wait;

/// The address of a `cfs_rq`, and its total throttled time at some moment.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ThrottledTime {
    cfs_rq: u64,
    throttled_ns: u64,
}

/// One period for which a `cfs_rq` was throttled: its length and its end.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Throttling {
    pub ns: u64,
    pub end_rq_ns: u64,
}

/// The latest throttling of one `cfs_rq` of this CPU.
#[repr(C)]
struct LatestThrottling {
    seen: ThrottledTime,
    throttling: Throttling,
}

const CACHE_BITS: u32 = 8;

/// 2^64 divided by the golden ratio, which spreads nearby ids over the cache.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Each CPU has a cache, indexed by a hash of the cgroup. It serves tasks that come from another
/// CPU, and so have no earlier reading of this `cfs_rq`. It also tells the tasks that slept through
/// a throttling from those that waited through it. A per-CPU map would have one for every CPU that
/// is merely possible.
#[map]
static LATEST: Array<[LatestThrottling; 1 << CACHE_BITS]> = Array::with_max_entries(1, 0);

impl ThrottledTime {
    #[inline(always)]
    pub fn of(cfs_rq: CfsRq) -> Self {
        Self { cfs_rq: cfs_rq.address(), throttled_ns: cfs_rq.throttled_ns() }
    }

    #[inline(always)]
    pub fn is_zero(self) -> bool {
        self.throttled_ns == 0
    }

    /// The throttled time since `earlier`, or `otherwise` if that is of another `cfs_rq`. It does
    /// not use an `Option`, because the compiler loads a `None`'s payload, and Linux 6.1 then finds
    /// an "invalid read from stack".
    #[inline(always)]
    pub fn since_or(self, earlier: &Self, otherwise: u64) -> u64 {
        if self.cfs_rq == earlier.cfs_rq {
            self.throttled_ns.saturating_sub(earlier.throttled_ns)
        } else {
            otherwise
        }
    }
}

/// How long the `cfs_rq` that a task last ran from has been throttled since `before`. While it is
/// still throttled, the result is longer than any wait.
#[inline(always)]
pub fn since(before: &ThrottledTime) -> u64 {
    CfsRq::throttled_ns_at(before.cfs_rq).saturating_sub(before.throttled_ns)
}

/// The throttling within the last `local_ns` of a wait. `before` was read at the end of the task's
/// previous wait, and `now` at the end of this one.
#[inline(always)]
pub fn within(
    this_cpu: u32,
    wait: &Wait,
    local_ns: u64,
    before: &ThrottledTime,
    now: ThrottledTime,
) -> Throttling {
    if now.is_zero() {
        return Throttling::default();
    }
    let hash = wait.target.cgroup.0.wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - CACHE_BITS);
    let Some(cache) = LATEST.get_ptr_mut(this_cpu) else { return Throttling::default() };
    // SAFETY: the value is this CPU's, and no two callers interleave on one CPU.
    let latest = unsafe { &mut (*cache)[hash as usize] };
    if now != latest.seen {
        let ns = now.since_or(&latest.seen, now.since_or(before, 0));
        *latest = LatestThrottling {
            seen: now,
            throttling: Throttling { ns, end_rq_ns: wait.end_rq_ns },
        };
    }
    let end_rq_ns = latest.throttling.end_rq_ns.min(wait.end_rq_ns);
    let overlap_ns = end_rq_ns.saturating_sub(wait.end_rq_ns - local_ns);
    let ns = now.since_or(before, latest.throttling.ns).min(overlap_ns);
    Throttling { ns, end_rq_ns }
}
