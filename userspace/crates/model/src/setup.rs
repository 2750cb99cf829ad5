//! What a workload was set up to get of the CPUs. It tells an intended wait from a harmful one.

use serde::{Deserialize, Serialize};

use super::CgroupPath;

/// It rarely changes, so the rows of a workload share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// When its cgroup was made, unless that was before the agent started.
    pub born_mono_ns: Option<u64>,
    /// The groups of the `cpu` controller that it is in, from the outermost. The root is left out.
    /// It is `None` if they were not read.
    pub cpu_groups: Option<Vec<CpuGroup>>,
    /// It is `None` if its most delayed thread may run on any CPU.
    pub confinement: Option<Confinement>,
    /// The nice value of that thread, which is its weight among the tasks and groups of its innermost
    /// group. It is `None` if no thread has been seen, and then `confinement` is unknown too.
    pub nice: Option<i8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CpuGroup {
    pub cgroup: CgroupPath,
    /// `cpu.weight`, or on cgroup v1 `cpu.shares`.
    pub weight: u64,
    /// `cpu.idle`.
    pub is_idle: bool,
}

/// The CPUs that a workload's most delayed thread may run on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Confinement {
    /// In order.
    pub cpus: Vec<u32>,
    /// The cgroup whose `cpuset.cpus` confines it. Without one, it is the thread's own affinity.
    pub cpuset: Option<CgroupPath>,
}
