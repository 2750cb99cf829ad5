//! A wait that is to be explained, by a quota or by the holders of the CPU.

use crate::kernel::{CfsRq, Task};
use crate::rows::ChargeTarget;

/// A wait that has ended on this CPU.
#[derive(Clone, Copy)]
pub struct Wait {
    pub task: Task,
    pub target: ChargeTarget,
    pub cfs_rq: CfsRq,
    pub ns: u64,
    pub end_rq_ns: u64,
    /// How many waits it stands for.
    pub weight: u64,
}
