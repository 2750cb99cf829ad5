//! What the programs tell the agent of cgroups and of migrated sleepers.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// Room for a cgroup's name. cgroupfs ignores `NAME_MAX`, so this is `PATH_MAX`.
pub const NAME_BYTES: usize = 4096;

/// An event that the agent must handle soon. A [`Notice::MKDIR`] is followed by the new name and a
/// NUL.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Notice {
    pub kind: u64,
    pub cgroup: CgroupId,
    pub parent: CgroupId,
    pub mono_ns: u64,
    /// For [`Notice::ATTACH`], the address of the task that was moved.
    pub task: u64,
    /// For [`Notice::ATTACH`], the task's process if the whole of it was moved, and otherwise zero.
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
    /// Nonzero once there has been such a task.
    pub seen: u64,
    /// The address of the latest such task.
    pub task: u64,
    /// That task's `nvcsw`, which tells this sleep from its next.
    pub voluntary_switches: u64,
    /// How many such tasks woke with their sleep taken for a wait.
    pub overcounted: u64,
    /// How many woke with no sleep added.
    pub exact: u64,
}
