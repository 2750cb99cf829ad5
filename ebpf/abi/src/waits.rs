//! The types that say who held a CPU while a task waited for it.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// The longest wait that the short path may skip. It is 2^-10 s, the last bound of a bucket
/// below 1 ms.
pub const SHORT_WAIT_NS: u64 = 976_562;

/// The most instants of one wait at which to ask who held the CPU.
pub const WAIT_SAMPLES: usize = 8;

/// Who waited, and who held the CPU meanwhile. It is the key of a map whose values are weights in
/// nanoseconds.
///
/// A cgroup that waits behind itself may have been crowded off its other CPUs. So each such sample
/// comes with a second one, of who held an online CPU that the task may use, picked at random. That
/// sample's weight is multiplied by the number of such CPUs, and its `holder` has
/// [`ALLOWED_CPU`](Self::ALLOWED_CPU) set.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlamePair {
    pub waiter: CgroupId,
    pub holder: CgroupId,
}

impl BlamePair {
    pub const ALLOWED_CPU: u64 = 1 << 63;
}

/// What the `sweep` iterator reports for a task that has waited and is not yet charged for it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OngoingWait {
    pub cgroup: CgroupId,
    pub wait_ns: u64,
    /// The part of `wait_ns` that no earlier sweep has reported.
    pub new_ns: u64,
    pub throttled_ns: u64,
    /// Who held the task's CPU, at instants spread over the part of the wait that was not
    /// throttled.
    pub holders: [CgroupId; WAIT_SAMPLES],
}
