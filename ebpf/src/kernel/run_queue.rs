//! The views of a `cfs_rq` and an `rq`.

use aya_ebpf::helpers::bpf_probe_read_kernel;

use super::TaskAt;
use super::object::{OFFSETS, Object, offset, read};
use crate::config::load;

/// A `cfs_rq`: where the tasks of one group wait for one CPU.
#[derive(Clone, Copy)]
pub struct CfsRq(pub(super) Object);

impl CfsRq {
    /// The address tells one `cfs_rq` from another.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    #[inline(always)]
    pub fn rq(self) -> Rq {
        Rq(self.0.follow(offset!(cfs_rq_rq)))
    }

    /// The time spent under the group's quota or an ancestor's. It grows as each
    /// throttling ends.
    #[inline(always)]
    pub fn throttled_ns(self) -> u64 {
        if has_quotas() { self.0.field(offset!(cfs_rq_throttled_time)) } else { 0 }
    }

    /// The throttled time of the `cfs_rq` that was once at `address`, or `u64::MAX` while it is
    /// throttled. It can have been freed since only if the task has moved to another cgroup, and
    /// then the answer is meaningless but harmless.
    #[inline(always)]
    pub fn throttled_ns_at(address: u64) -> u64 {
        if !has_quotas() {
            return 0;
        }
        let field_address = |offset| address.wrapping_add(load::<u32>(offset).into());
        let count = field_address(&OFFSETS.cfs_rq_throttle_count);
        let time = field_address(&OFFSETS.cfs_rq_throttled_time);
        // SAFETY: the helper survives any address.
        match unsafe { bpf_probe_read_kernel(count as *const u32) } {
            Ok(1..) => u64::MAX,
            // SAFETY: as above.
            _ => unsafe { bpf_probe_read_kernel(time as *const u64) }.unwrap_or(0),
        }
    }

    #[inline(always)]
    pub fn is_throttled(self) -> bool {
        has_quotas() && self.0.field::<u32>(offset!(cfs_rq_throttle_count)) != 0
    }
}

/// An `rq`: one CPU's run queue.
#[derive(Clone, Copy)]
pub struct Rq(Object);

impl Rq {
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    /// The task that the run queue at `address` is running, or a null one if there is no such queue.
    #[inline(always)]
    pub fn curr_at(address: u64) -> TaskAt {
        TaskAt(read(address, &OFFSETS.rq_curr))
    }

    #[inline(always)]
    pub fn cpu(self) -> u32 {
        self.0.field(offset!(rq_cpu))
    }

    /// The run queue's clock, which is fresh only under its lock.
    #[inline(always)]
    pub fn clock_ns(self) -> u64 {
        self.0.field(offset!(rq_clock))
    }

    /// The clock that run time is measured by. It can leave out interrupts and steal.
    #[inline(always)]
    pub fn clock_task_ns(self) -> u64 {
        self.0.field(offset!(rq_clock_task))
    }
}

#[inline(always)]
fn has_quotas() -> bool {
    load(&OFFSETS.cfs_rq_throttled_time) != 0
}
