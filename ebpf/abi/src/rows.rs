//! The running totals of each cgroup, and their keys.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::{CgroupId, SHARD_BITS};
use crate::stalls::{LongestWaits, SpilledStalls};

/// How many events can take turns in the slots.
pub const MAX_EVENTS: usize = 256;

/// Buckets in the wait histogram: a power of two, for the binary search.
pub const WAIT_BUCKETS: usize = 128;

/// A cgroup and a shard in one word, which the kernel hashes faster than two.
/// Ids count up from 1, so their top byte is free for 2^55 cgroups.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RowKey(u64);

impl RowKey {
    pub const fn new(cgroup: CgroupId, shard: u8) -> Self {
        Self((cgroup.0 << SHARD_BITS) | shard as u64)
    }

    pub const fn cgroup(self) -> CgroupId {
        CgroupId(self.0 >> SHARD_BITS)
    }
}

/// Says which cgroups may have more than shard 0. It is a hash table in which many ids share each
/// cell.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShardMasks([u8; 1024]);

impl ShardMasks {
    /// Notes that a cgroup has `shards` shards. That is a power of two, and the same for every
    /// cgroup.
    pub fn insert(&mut self, cgroup: CgroupId, shards: u8) {
        self.0[Self::cell(cgroup)] = shards - 1;
    }

    /// The mask to apply to a shard's number. It keeps all the bits for a cgroup that was inserted,
    /// and is zero for most others.
    pub const fn mask(&self, cgroup: CgroupId) -> u8 {
        self.0[Self::cell(cgroup)]
    }

    /// Ids step by the number of files in a cgroup, so their low bits alone may not vary. Higher
    /// bits are therefore mixed in.
    const fn cell(cgroup: CgroupId) -> usize {
        (cgroup.0 ^ (cgroup.0 >> 7)) as usize % size_of::<Self>()
    }
}

/// One cgroup's running totals, on the CPUs of one shard.
///
/// The agent shortens the map's values to the events in use, so only the first
/// [`Config::events`](crate::Config::events) elements of `events` exist.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct KernelRow {
    pub sched: SchedTotals,
    pub events: [EventSums; MAX_EVENTS],
}

impl KernelRow {
    /// The size of a row that has this many events.
    pub const fn size_with(events: usize) -> usize {
        size_of::<SchedTotals>() + events * size_of::<EventSums>()
    }
}

/// What the scheduler did to a cgroup. Every field wraps. A reader may see one
/// field a switch ahead of another.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SchedTotals {
    pub wait_ns: u64,
    /// The sum of its tasks' `sum_exec_runtime`.
    pub cpu_ns: u64,
    /// How long the cgroup's observed slices lasted, from switch to switch. Its events are counted
    /// in this time.
    pub held_ns: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    /// The part of `wait_ns` that passed under a CPU quota.
    pub throttled_ns: u64,
    /// The part of `wait_ns` that cannot be placed in time, and so is in no
    /// [`BlamePair`](crate::BlamePair).
    pub unplaced_ns: u64,
    /// The part of `wait_ns` that had been reported as an [`OngoingWait`](crate::OngoingWait),
    /// under whichever cgroup the task was in then. It grows before `wait_ns` does.
    pub early_wait_ns: u64,
    pub sampling: SamplingTotals,
    /// Finished waits, by the bucket of [`Config::wait_bounds_ns`](crate::Config::wait_bounds_ns)
    /// that each fell in. The histogram comes late so that the sums above lie beside the key, which
    /// a lookup has just brought into the cache.
    pub waits: [u32; WAIT_BUCKETS],
    /// This and the next are written only in shard 0.
    pub longest_waits: LongestWaits,
    pub spilled: SpilledStalls,
}

/// What the short path skipped, and what the samples put in its place. A sample of weight `n`
/// stands for itself and for `n - 1` imputed copies. Every field is zero while the CPU is within
/// its budget.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct SamplingTotals {
    /// How many waits are in no bucket.
    pub skipped_waits: u64,
    /// The part of `wait_ns` that belongs to those waits.
    pub skipped_wait_ns: u64,
    /// How many of the waits in the buckets are imputed copies.
    pub imputed_waits: u64,
    /// The part of `cpu_ns` that is in no observed slice.
    pub skipped_cpu_ns: u64,
    /// The CPU time of the imputed copies of slices.
    pub imputed_cpu_ns: u64,
    /// Their time from switch to switch.
    pub imputed_held_ns: u64,
}

/// One event in a row. When the overhead budget has a CPU count only one slice in
/// `n`, that slice goes into the count `n` times.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct EventSums {
    pub totals: EventTotals,
    /// The time that the extra `n - 1` copies stand for.
    pub imputed_ns: u64,
}

/// One event's count, and the time during which it was really counted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct EventTotals {
    pub count: u64,
    pub counted_ns: u64,
}
