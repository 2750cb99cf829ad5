//! The types of the opt-in programs: task accounting and block I/O times.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// The major number of loop devices. A loop device passes its I/O on to a file, in the name of the
/// same cgroup, so that I/O is counted at the file's disk alone.
pub const LOOP_MAJOR: u32 = 7;

/// One cgroup's running totals. Every field wraps.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct SourceTotals {
    pub tasks: TaskTotals,
    /// How often one of the cgroup's tasks was charged, when listed or at its exit.
    pub visits: u64,
    /// The visits to tasks that have delay accounting.
    pub visits_with_delays: u64,
    /// The block requests that read, and then those that wrote. `transferred_bytes` is in the same
    /// order.
    pub transfers: [CountAndTime; 2],
    pub transferred_bytes: [u64; 2],
    pub flushes: CountAndTime,
    /// Requests whose start was not on record. They are counted under `UNATTRIBUTED`.
    pub untimed_requests: u64,
    /// Exits that could not be charged for want of storage. They are counted under `UNATTRIBUTED`.
    pub missed_exits: u64,
}

/// What the kernel sums for each task.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TaskTotals {
    /// How many times the task got a CPU.
    pub runs: u64,
    /// User and system time, as the tick or vtime saw them.
    pub real_ns: u64,
    /// `sum_exec_runtime`.
    pub virtual_ns: u64,
    /// The delays for block I/O, swap-in and reclaim, in that order.
    pub delays: [CountAndTime; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct CountAndTime {
    pub count: u64,
    pub ns: u64,
}

/// What the `list_tasks` iterator reports for each task.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ListedTask {
    pub cgroup: CgroupId,
    pub start_mono_ns: u64,
    /// Its network namespace's cookie, which is never reused. Zero if it is exiting.
    pub net_cookie: u64,
    /// That namespace's inode number, which can be reused.
    pub net_inode: u64,
    /// The ids of the thread and of its process, in the initial PID namespace.
    pub tid: u32,
    pub tgid: u32,
}

/// Set once before loading, like [`Config`](crate::Config).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProfileConfig {
    /// When accounting began. A task that started later is charged with its totals from zero.
    pub since_mono_ns: u64,
    /// Nonzero if `list_tasks` also does the task accounting.
    pub accounts_tasks: u32,
    /// Nonzero if the block requests are timed for a closer look, and not for [`SourceTotals`].
    pub is_look: u32,
    pub task: TaskOffsets,
    pub block: BlockOffsets,
}

/// Byte offsets, named as in [`Offsets`](crate::Offsets).
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TaskOffsets {
    pub task_utime: u32,
    pub task_stime: u32,
    pub task_sum_exec_runtime: u32,
    pub task_nsproxy: u32,
    pub nsproxy_net_ns: u32,
    pub net_cookie: u32,
    pub net_inum: u32,
    /// Zero without `CONFIG_TASK_DELAY_ACCT`.
    pub task_delays: u32,
    /// In the order of [`TaskTotals::delays`].
    pub delay_counts: [u32; 3],
    pub delay_totals: [u32; 3],
}

/// Byte offsets of the block layer's fields, named as in [`Offsets`](crate::Offsets).
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct BlockOffsets {
    pub request_bio: u32,
    pub request_data_len: u32,
    pub bio_opf: u32,
    pub bio_blkg: u32,
    pub bio_bdev: u32,
    pub bdev_disk: u32,
    pub disk_major: u32,
    pub disk_name: u32,
    pub blkg_blkcg: u32,
    pub blkcg_cgroup: u32,
    pub task_cgroups: u32,
    pub css_set_io: u32,
    /// The value of `REQ_PREFLUSH`. It is no offset, but it too differs between kernels.
    pub preflush: u32,
    pub padding: u32,
}
