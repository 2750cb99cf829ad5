//! Samples of progress: who held a CPU for a millisecond or less, and what its counters did.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// How many events a sample has: the progress event, cycles and `llc-misses`.
pub const PROGRESS_EVENTS: usize = 3;

pub const RING_SAMPLES: usize = 512;

/// What the agent asks of one CPU. Only the agent writes it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgressControl {
    /// The number of the turn in progress, or zero between turns.
    pub turn: u64,
    /// At most `switches` switches end a sample in each period of this length. The rest of the
    /// period has no counts.
    pub period_ns: u64,
    pub switches: u64,
    /// Each event's index in a row. An event that is not counted has a number that is no such
    /// index.
    pub columns: [u64; PROGRESS_EVENTS],
}

/// One CPU's samples, which only that CPU writes. `written` comes first, so that a copy of the ring
/// has all the samples that its `written` counts.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgressRing {
    pub written: u64,
    pub state: ProgressState,
    pub samples: [ProgressSample; RING_SAMPLES],
}

/// The sample in progress.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgressState {
    pub turn: u64,
    pub since_mono_ns: u64,
    /// The address of the task that has run throughout the sample, or zero if several have run.
    pub task: u64,
    pub is_first: u64,
    pub period_end_mono_ns: u64,
    pub switches_left: u64,
    /// The events of the installed group, one to a byte.
    pub group: u64,
    /// How long that group has been off the PMU.
    pub off_pmu_ns: u64,
    /// The readings at the start of the sample, and at its end.
    pub readings: [[u64; PROGRESS_EVENTS]; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgressSample {
    pub cgroup: CgroupId,
    pub start_mono_ns: u64,
    pub ns: u32,
    pub pid: u32,
    /// Nonzero if the task had just been switched in.
    pub is_first: u32,
    /// Each event's count, or [`UNCOUNTED`](Self::UNCOUNTED).
    pub counts: [u32; PROGRESS_EVENTS],
}

impl ProgressSample {
    pub const UNCOUNTED: u32 = u32::MAX;
}
