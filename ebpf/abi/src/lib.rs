//! The types that cross the boundary between the kernel programs and the agent.
//!
//! Everything here is plain integers with no hidden padding. Names, ratios and
//! policy belong to the agent.

#![no_std]
#![forbid(unsafe_code)]

mod cgroup;
mod config;
mod cpu;
pub mod files;
mod losses;
mod notices;
pub mod profile;
pub mod progress;
mod rows;
mod skew;
pub mod stalls;
pub mod states;
pub mod threads;
mod waits;

pub use crate::cgroup::CgroupId;
pub use crate::config::{Config, Offsets, PLACEHOLDER, TABLE_CELL_NS, TABLE_CELLS};
pub use crate::cpu::{
    Budget, CPU_MASK_WORDS, CpuState, FlushArguments, InstalledGroup, MovedRun, OnlineCpus,
    ProgramCost, Run, SLOTS, Slice, WaitSampler,
};
pub use crate::losses::Losses;
pub use crate::notices::{MigratedSleepers, NAME_BYTES, Notice};
pub use crate::rows::{
    EventSums, EventTotals, KernelRow, MAX_EVENTS, RowKey, SamplingTotals, SchedTotals, ShardMasks,
    WAIT_BUCKETS,
};
pub use crate::skew::Skew;
pub use crate::waits::{BlamePair, OngoingWait, SHORT_WAIT_NS, WAIT_SAMPLES};
