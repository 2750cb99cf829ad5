//! The types for how tasks are set up, and for the states that keep them from working: paused, dead,
//! or refused by a `pids.max`.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;
use crate::cpu::CPU_MASK_WORDS;
use crate::notices::NAME_BYTES;

/// How many levels of a controller's groups are followed.
pub const MOST_LEVELS: usize = 32;

/// Byte offsets of the kernel's fields, each named `struct_field`. Those of a controller are zero
/// on a kernel without it. Each controller's structure begins with its `cgroup_subsys_state`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StateOffsets {
    pub task_jobctl: u32,
    pub task_static_prio: u32,
    pub task_exit_code: u32,
    pub task_real_parent: u32,
    pub signal_live: u32,
    pub signal_sum_sched_runtime: u32,
    pub css_parent: u32,
    pub css_flags: u32,
    pub task_sched_task_group: u32,
    pub task_group_shares: u32,
    pub task_group_idle: u32,
    pub css_set_cpuset: u32,
    pub cpuset_effective_cpus: u32,
    /// Nonzero if that field points to the mask, as with `CONFIG_CPUMASK_OFFSTACK`.
    pub is_mask_a_pointer: u32,
    pub css_set_freezer: u32,
    pub freezer_state: u32,
    pub css_set_pids: u32,
    pub pids_counter: u32,
    pub pids_limit: u32,
    /// The count of failed forks of the group's own tasks, whichever limit they met.
    pub pids_refusals: u32,
    /// Zero before Linux 6.1.
    pub pids_watermark: u32,
    pub padding: u32,
}

/// The values of [`ActiveTask::policy`](crate::stalls::ActiveTask::policy).
pub mod policy {
    pub const NORMAL: u8 = 0;
    /// A real-time or deadline policy, of a task that is no kernel thread.
    pub const REAL_TIME: u8 = 1;
    pub const IDLE: u8 = 2;
}

/// The values of [`ActiveTask::paused_by`](crate::stalls::ActiveTask::paused_by).
pub mod paused_by {
    pub const NOTHING: u8 = 0;
    pub const FREEZER_V1: u8 = 1;
    pub const FREEZER_V2: u8 = 2;
    pub const SIGSTOP: u8 = 3;
    pub const JOB_CONTROL: u8 = 4;
    pub const TRACER: u8 = 5;
}

/// A group of one controller. On cgroup v1 it need not be in the hierarchy that the agent follows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct GroupRef {
    /// That of its `cgroup_subsys_state`, or zero if there is no such group.
    pub address: u64,
    /// Its cgroup's id, which tells whether the address is still this group's.
    pub id: u64,
}

/// What the `describe_task` program finds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TaskDescription {
    /// Zero if the task has exited.
    pub tgid: u32,
    pub nice: i32,
    pub cpu_group: GroupRef,
    pub cpuset: GroupRef,
    /// The online CPUs that it may use. Words past the last online CPU are not written.
    pub cpus: [u64; CPU_MASK_WORDS],
}

/// What the `describe_group` program finds. It fills in only the settings of the controller that it
/// is asked about.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GroupDescription {
    /// Zero if the group has been removed.
    pub id: u64,
    pub parent: GroupRef,
    pub settings: GroupSettings,
    /// The last component of its path, and a NUL.
    pub name: [u8; NAME_BYTES],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct GroupSettings {
    /// `cpu.shares`, times 1,024.
    pub scaled_shares: u64,
    pub is_idle: u64,
    /// How many online CPUs a cpuset has in effect.
    pub cpus: u64,
    pub tasks: u64,
    pub max_tasks: u64,
    /// The most tasks that it has had, or `u64::MAX` if the kernel does not keep that.
    pub peak_tasks: u64,
}

impl GroupDescription {
    pub const CPU: u64 = 0;
    pub const CPUSET: u64 = 1;
    pub const PIDS: u64 = 2;
}

/// What the `count_tasks` iterator reports for every task, zombies too.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CountedTask {
    pub cgroup: CgroupId,
    /// All the CPU time that it has used, or zero if it has exited.
    pub runtime_ns: u64,
    pub pids_group: GroupRef,
    /// How many forks have ever been refused in that group.
    pub refusals: u64,
}

/// The key of how many forks have ever been refused in a group of the `pids` controller. A group with
/// none has no entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RefusalKey {
    pub group: GroupRef,
    /// The cgroup of a task that has run in that group, or [`Self::ARRIVAL`].
    pub cgroup: CgroupId,
}

impl RefusalKey {
    /// The count was read as a task came into the group, so none of it is that task's.
    pub const ARRIVAL: CgroupId = CgroupId::IDLE;
}

/// The key of the processes of a cgroup that died alike in one second.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DeathKey {
    pub cgroup: CgroupId,
    pub mono_s: u32,
    /// As `wait` gives it.
    pub status: u16,
    /// Nonzero if their parents were in the same cgroup.
    pub are_children: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DeathSums {
    pub count: u64,
    pub lived_ns: u64,
    pub cpu_ns: u64,
}
