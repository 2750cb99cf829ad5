//! Finds the part of a wait that passed under a CPU quota.
//!
//! Each queue sums the time for which it was throttled, but does not say when. A
//! throttling ends no later than the first of the queue's tasks gets the CPU after it,
//! so that task's arrival is taken as its end.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;

use crate::blame::Wait;
use crate::kernel::Queue;

/// A queue's throttled time, as of some earlier moment.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ThrottledTime {
    queue: u64,
    throttled_ns: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Throttling {
    pub ns: u64,
    pub end_rq_ns: u64,
}

/// The latest throttling of one of this CPU's queues.
#[repr(C)]
struct LatestThrottling {
    seen: ThrottledTime,
    throttling: Throttling,
}

const CACHE_BITS: u32 = 8;

/// A cache, by a hash of the cgroup. It serves tasks that come from another CPU, and
/// tells those that slept through a throttling from those that waited through it.
#[map]
static LATEST: PerCpuArray<LatestThrottling> = PerCpuArray::with_max_entries(1 << CACHE_BITS, 0);

impl ThrottledTime {
    #[inline(always)]
    pub fn of(queue: Queue) -> Self {
        Self { queue: queue.address(), throttled_ns: queue.throttled_ns() }
    }

    #[inline(always)]
    pub fn is_nil(self) -> bool {
        self.throttled_ns == 0
    }

    /// The delta, or `otherwise` if the two are of different queues. Given an `Option`, the
    /// compiler loads a `None`'s payload, and Linux 6.1 finds an "invalid read from stack".
    #[inline(always)]
    pub fn since_or(self, earlier: &Self, otherwise: u64) -> u64 {
        if self.queue == earlier.queue {
            self.throttled_ns.saturating_sub(earlier.throttled_ns)
        } else {
            otherwise
        }
    }
}

/// How long the queue that a task last ran from has been throttled since. While it still
/// is, that is longer than any wait.
#[inline(always)]
pub fn since(before: &ThrottledTime) -> u64 {
    Queue::throttled_ns_at(before.queue).saturating_sub(before.throttled_ns)
}

/// The throttling within the last `local_ns` of a wait. The task saw `before` at the end of
/// its previous wait.
#[inline(always)]
pub fn within(
    wait: &Wait,
    local_ns: u64,
    before: &ThrottledTime,
    now: ThrottledTime,
) -> Throttling {
    if now.is_nil() {
        return Throttling::default();
    }
    let hash = wait.target.cgroup.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS);
    let Some(latest) = LATEST.get_ptr_mut(hash as u32) else { return Throttling::default() };
    // SAFETY: the value is this CPU's, and no two callers interleave on one CPU.
    let latest = unsafe { &mut *latest };
    if now != latest.seen {
        let ns = now.since_or(&latest.seen, now.since_or(before, 0));
        *latest = LatestThrottling {
            seen: now,
            throttling: Throttling { ns, end_rq_ns: wait.end_rq_ns },
        };
    }
    let end_rq_ns = latest.throttling.end_rq_ns.min(wait.end_rq_ns);
    let room_ns = end_rq_ns.saturating_sub(wait.end_rq_ns - local_ns);
    let ns = now.since_or(before, latest.throttling.ns).min(room_ns);
    Throttling { ns, end_rq_ns }
}
