//! What the agent tells the programs before it loads them: settings, and the layout of the kernel.

use bytemuck::{Pod, Zeroable};

use crate::files::FileOffsets;
use crate::rows::WAIT_BUCKETS;
use crate::states::StateOffsets;

/// The size of [`Config::bucket_table`]. It finds the bucket of waits
/// up to 65 µs, which are most of those on a CPU that switches fast.
pub const TABLE_CELLS: usize = 1024;
/// The range of waits that one cell of that table covers.
pub const TABLE_CELL_NS: u64 = 64;

/// The constants that the agent sets before loading. They are in read-only memory, so the verifier
/// knows each value and removes the branches that it rules out.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Config {
    /// The inclusive upper bounds of the histogram's buckets, ascending, and padded with
    /// `i64::MAX`.
    pub wait_bounds_ns: [u64; WAIT_BUCKETS],
    /// For each [`TABLE_CELL_NS`] of waiting time, the bucket of the shortest wait in that range.
    pub bucket_table: [u8; TABLE_CELLS],
    pub offsets: Offsets,
    /// The length of [`KernelRow::events`](crate::KernelRow::events).
    pub events: u32,
    /// A CPU's shard is its number shifted right by this, and then
    /// [masked](crate::ShardMasks::mask).
    pub shard_shift: u32,
    /// The hierarchy to follow; cgroup v2 is 0.
    pub hierarchy_id: u32,
    /// Nonzero if the kernel allows `bpf_perf_event_read_value`.
    pub timed_reads: u32,
    /// A CPU may spend one part in this many of its time on all but the short path. Zero means no
    /// limit.
    pub budget_parts: u32,
    /// Nonzero with `CONFIG_PREEMPT_RT`, where a spinlock leaves interrupts on.
    pub preempt_rt: u32,
    /// The bit of `in_iowait` in its word of `task_struct`.
    pub in_iowait_mask: u32,
    /// The bit of `in_memstall` in its word. It is zero without `CONFIG_PSI`.
    pub in_memstall_mask: u32,
    pub files: FileOffsets,
}

/// Marks the loads of kernel fields. Each is compiled with an offset of `PLACEHOLDER` plus the
/// field's place in [`Offsets`], and the agent writes the true offset over that. No other load has
/// so large an offset.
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
    pub signal_nr_threads: u32,
    pub padding: u32,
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
    /// This and the next five are zero without `CONFIG_FAIR_GROUP_SCHED`.
    pub task_cfs_rq: u32,
    pub cfs_rq_rq: u32,
    pub rq_clock: u32,
    pub rq_clock_task: u32,
    pub rq_cpu: u32,
    pub rq_curr: u32,
    /// This and the next are zero without `CONFIG_CFS_BANDWIDTH`.
    pub cfs_rq_throttled_time: u32,
    pub cfs_rq_throttle_count: u32,
    pub states: StateOffsets,
}
