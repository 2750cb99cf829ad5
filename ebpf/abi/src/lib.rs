//! The types that cross the boundary between the kernel programs and the agent.
//!
//! Everything here is plain integers with no hidden padding. Names, ratios and
//! policy belong to the agent.

#![no_std]
#![forbid(unsafe_code)]

mod cpu;
pub mod profile;
pub mod progress;
mod skew;
pub mod stalls;

use bytemuck::{Pod, Zeroable};

pub use crate::cpu::{Budget, CpuState, ProgramCost, Run, Slice, WaitSampler};
pub use crate::skew::Skew;

/// How many counters one context switch can read. Each slot is a perf event array.
pub const SLOTS: usize = 8;

/// How many events can take turns in the slots.
pub const MAX_EVENTS: usize = 256;

/// Buckets in the wait histogram: a power of two, for the binary search.
pub const WAIT_BUCKETS: usize = 128;

/// Room for a cgroup's name. cgroupfs ignores `NAME_MAX`, so this is `PATH_MAX`.
pub const NAME_BYTES: usize = 4096;

/// Waits up to 65 µs, which are most of those on a CPU that switches fast, find their
/// bucket in a table with a cell for every 64 ns.
pub const TABLE_CELLS: usize = 1024;
pub const TABLE_CELL_NS: u64 = 64;

/// The longest wait that the short path may skip. It is 2^-10 s, the last bound of a bucket
/// below 1 ms.
pub const SHORT_WAIT_NS: u64 = 976_562;

/// The most instants of one wait at which to ask who held the CPU.
pub const WAIT_SAMPLES: usize = 8;

/// A cgroup's kernfs id, which is also its directory's inode number. Unlike a
/// path, it is never reused.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct CgroupId(pub u64);

impl CgroupId {
    /// Takes the charges of cgroups that have no row.
    pub const UNATTRIBUTED: Self = Self(0);
    /// Owns a CPU that has nothing to run.
    pub const IDLE: Self = Self(u64::MAX >> RowKey::SHARD_BITS);
}

/// A cgroup and a shard in one word, which the kernel hashes faster than two.
/// Ids count up from 1, so their top byte is free for 2^55 cgroups.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RowKey(u64);

impl RowKey {
    const SHARD_BITS: u32 = 8;

    pub const fn new(cgroup: CgroupId, shard: u8) -> Self {
        Self(cgroup.0 << Self::SHARD_BITS | shard as u64)
    }

    pub const fn cgroup(self) -> CgroupId {
        CgroupId(self.0 >> Self::SHARD_BITS)
    }
}

/// Which cgroups may have more than shard 0. Many ids share each cell.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShardMasks([u8; 1024]);

impl ShardMasks {
    /// `shards` is a power of two, and the same for every cgroup.
    pub fn insert(&mut self, cgroup: CgroupId, shards: u8) {
        self.0[Self::cell(cgroup)] = shards - 1;
    }

    /// The bits of a shard's number for a cgroup that was inserted, and for most others zero.
    pub const fn mask(&self, cgroup: CgroupId) -> u8 {
        self.0[Self::cell(cgroup)]
    }

    /// Ids step by the number of files in a cgroup, so their low bits alone may not vary.
    const fn cell(cgroup: CgroupId) -> usize {
        (cgroup.0 ^ cgroup.0 >> 7) as usize % size_of::<Self>()
    }
}

/// One cgroup's running totals, on the CPUs of one shard.
///
/// The agent shortens the map's values to the events in use, so only the first
/// [`Config::events`] elements of `events` exist.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct KernelRow {
    pub sched: SchedTotals,
    pub events: [EventSums; MAX_EVENTS],
}

impl KernelRow {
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
    /// The time from switch to switch, in which its events happen, of the slices that were
    /// observed.
    pub held_ns: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    /// The part of `wait_ns` that passed under a CPU quota.
    pub throttled_ns: u64,
    /// The part of `wait_ns` that cannot be placed in time, and so is in no [`BlamePair`].
    pub unplaced_ns: u64,
    pub sampling: SamplingTotals,
    /// Finished waits, by the bucket of [`Config::wait_bounds_ns`] that each fell in. It
    /// comes last so that the sums above lie beside the key, which a lookup has just read.
    pub waits: [u32; WAIT_BUCKETS],
}

/// What the short path skipped, and what the samples put in its place. A sample of weight `n`
/// stands for itself and for `n - 1` imputed copies. All are zero within the budget.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct SamplingTotals {
    /// The waits that are in no bucket, and their part of `wait_ns`.
    pub skipped_waits: u64,
    pub skipped_wait_ns: u64,
    /// The copies that are in the buckets.
    pub imputed_waits: u64,
    /// The part of `cpu_ns` that is in no observed slice.
    pub skipped_cpu_ns: u64,
    /// The CPU time of the copies of slices, and their time from switch to switch.
    pub imputed_cpu_ns: u64,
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

/// Who waited, and who held the CPU meanwhile. Its value is a weight in nanoseconds.
///
/// A cgroup that waits behind itself may have been crowded off its other CPUs. So each such sample
/// comes with one of who held any of the task's allowed CPUs, weighted by their number too. Its
/// `holder` has [`ALLOWED_CPU`](Self::ALLOWED_CPU) set.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlamePair {
    pub waiter: CgroupId,
    pub holder: CgroupId,
}

impl BlamePair {
    pub const ALLOWED_CPU: u64 = 1 << 63;
}

/// The events that occupy a CPU's slots, as indices into [`KernelRow::events`]. The
/// first is the leader of their perf group.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct InstalledGroup {
    pub len: u64,
    pub events: [u8; SLOTS],
    /// The CPU's place in each slot's array, which is its rank among the possible CPUs.
    pub index: u64,
}

/// The arguments of the `flush` program.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct FlushArguments {
    /// What the agent's interrupts have taken from the CPU since the last flush.
    pub interrupts_ns: u64,
    /// The new [`Budget::wakeup_ns`].
    pub wakeup_ns: u64,
    /// Nonzero if `group` is to be the CPU's counter group from now on.
    pub installs: u64,
    pub group: InstalledGroup,
}

/// An event that the agent must handle soon. A [`Notice::MKDIR`] is followed by the new name and a
/// NUL.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Notice {
    pub kind: u64,
    pub cgroup: CgroupId,
    pub parent: CgroupId,
    pub mono_ns: u64,
    /// For [`Notice::ATTACH`], the address of the task that was moved, and its process if all
    /// of that was.
    pub task: u64,
    pub tgid: u64,
}

impl Notice {
    pub const MKDIR: u64 = 1;
    pub const RMDIR: u64 = 2;
    pub const ATTACH: u64 = 3;
    /// [`MigratedSleepers::seen`] has been set.
    pub const MIGRATED_SLEEPER: u64 = 4;
}

/// What this kernel has done with tasks that were migrated as they slept.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct MigratedSleepers {
    /// Nonzero once there has been one.
    pub seen: u64,
    /// The address of the latest, and its voluntary switches, which tell that sleep from the next.
    pub task: u64,
    pub voluntary_switches: u64,
    /// How many woke with their sleep taken for a wait, and how many without.
    pub overcounted: u64,
    pub exact: u64,
}

/// What the task iterator prints for a task that has waited and is not yet charged for it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OngoingWait {
    pub cgroup: CgroupId,
    pub wait_ns: u64,
    pub throttled_ns: u64,
    /// Who held the task's CPU, at instants spread over the rest of the wait.
    pub holders: [CgroupId; WAIT_SAMPLES],
}

/// What the programs had to drop.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Losses {
    /// Notices that did not fit in the ring.
    pub notices: u64,
    /// Charges that went to `UNATTRIBUTED` because the cgroup had no row.
    pub rowless_charges: u64,
    /// Switches of tasks with no storage, whose waits are therefore unknown.
    pub untracked_switches: u64,
    /// Last switches of tasks whose storage was busy, so that their last wait is unknown.
    pub last_switches: u64,
    /// Samples of blame for whose [`BlamePair`] there was no room.
    pub pairs: u64,
    /// Amounts for whose [`SumKey`](stalls::SumKey) there was no room: stalls, and all the others.
    pub stalls: u64,
    pub details: u64,
}

/// Set once before loading. It is read-only memory, so the verifier treats each
/// field as a constant and removes the branches that it rules out.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Config {
    /// Inclusive upper bounds, ascending, padded with `i64::MAX`.
    pub wait_bounds_ns: [u64; WAIT_BUCKETS],
    /// The bucket of each cell's shortest wait.
    pub bucket_table: [u8; TABLE_CELLS],
    pub offsets: Offsets,
    /// The length of [`KernelRow::events`].
    pub events: u32,
    /// A CPU's shard is its number shifted right by this, and then [masked](ShardMasks::mask).
    pub shard_shift: u32,
    /// The hierarchy to follow; cgroup v2 is 0.
    pub hierarchy_id: u32,
    /// Nonzero if the kernel allows `bpf_perf_event_read_value`.
    pub timed_reads: u32,
    /// A CPU may spend one part in this many on all but the short path. Zero is no limit.
    pub budget_parts: u32,
    /// Nonzero with `CONFIG_PREEMPT_RT`, where a spinlock leaves interrupts on.
    pub preempt_rt: u32,
    /// The bits of `in_iowait` and `in_memstall` in their words. The second is zero without
    /// `CONFIG_PSI`.
    pub in_iowait_mask: u32,
    pub in_memstall_mask: u32,
    /// How many words of a CPU mask can have bits.
    pub cpu_mask_words: u32,
}

/// A load of a kernel field is compiled with this for its offset, plus the field's own place
/// in [`Offsets`]. The agent writes the true offset over it. No other load reaches this far.
pub const PLACEHOLDER: usize = 0x7000;

/// Byte offsets of the kernel's fields, each named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Offsets {
    pub task_pid: u32,
    pub task_tgid: u32,
    pub task_bpf_storage: u32,
    pub task_start_time: u32,
    /// Zero before Linux 6.12.
    pub task_sched_delayed: u32,
    pub task_state: u32,
    pub task_flags: u32,
    pub task_in_iowait: u32,
    pub task_in_memstall: u32,
    pub task_comm: u32,
    pub task_group_leader: u32,
    pub task_policy: u32,
    pub task_nr_cpus_allowed: u32,
    pub task_cpus_mask: u32,
    pub task_signal: u32,
    pub signal_oom_mm: u32,
    pub signal_group_exit_code: u32,
    pub signal_flags: u32,
    /// The memory controller's element of `subsys`. This and the next two are zero without one.
    pub css_set_memory: u32,
    pub memcg_max: u32,
    pub memcg_watermark: u32,
    pub task_cgroups: u32,
    pub task_nvcsw: u32,
    pub task_nivcsw: u32,
    pub task_sum_exec_runtime: u32,
    pub task_exec_start: u32,
    pub task_pcount: u32,
    pub task_run_delay: u32,
    pub task_last_arrival: u32,
    pub task_last_queued: u32,
    /// `dfl_cgrp`, or for cgroup v1 the controller's element of `subsys`.
    pub css_set_ours: u32,
    pub css_cgroup: u32,
    pub cgroup_parent_css: u32,
    pub cgroup_kn: u32,
    pub cgroup_root: u32,
    pub cgroup_root_hierarchy_id: u32,
    pub kernfs_node_id: u32,
    pub kernfs_node_name: u32,
    /// This and the next four are zero without `CONFIG_FAIR_GROUP_SCHED`.
    pub task_cfs_rq: u32,
    pub cfs_rq_rq: u32,
    pub rq_clock: u32,
    pub rq_clock_task: u32,
    pub rq_cpu: u32,
    /// This and the next are zero without `CONFIG_CFS_BANDWIDTH`.
    pub cfs_rq_throttled_time: u32,
    pub cfs_rq_throttle_count: u32,
}
