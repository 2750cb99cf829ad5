//! Samples of progress: who held a CPU for a millisecond or less, and what its counters did.

use bytemuck::{Pod, Zeroable};

use crate::CgroupId;

/// The progress event, cycles and `llc-misses`.
pub const PROGRESS_EVENTS: usize = 3;

pub const RING_SAMPLES: usize = 512;

/// What the agent asks of one CPU. Only the agent writes it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProgressControl {
    /// It changes with each turn, and is zero between them.
    pub turn: u64,
    /// At most this many switches end a sample in each period. The rest of the period has no counts.
    pub period_ns: u64,
    pub switches: u64,
    /// Each event's column, or a number that is none.
    pub columns: [u64; PROGRESS_EVENTS],
}

/// Only the CPU writes it. `written` comes first, so that a copy has all the samples that it counts.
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
    /// The task that has run all through it, or zero if several have.
    pub task: u64,
    pub is_first: u64,
    pub period_end_mono_ns: u64,
    pub switches_left: u64,
    /// The installed group's events, and for how long it has been off the PMU.
    pub group: u64,
    pub off_pmu_ns: u64,
    /// As of its start and of its end.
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
    /// Or [`UNCOUNTED`](Self::UNCOUNTED).
    pub counts: [u32; PROGRESS_EVENTS],
}

impl ProgressSample {
    pub const UNCOUNTED: u32 = u32::MAX;
}
