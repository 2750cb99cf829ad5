//! Counts of what the programs had to drop.

use bytemuck::{Pod, Zeroable};

/// What the programs had to drop.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Losses {
    /// Notices that did not fit in the ring.
    pub notices: u64,
    /// Charges that went to `UNATTRIBUTED` because the cgroup had no row.
    pub rowless_charges: u64,
    /// Switches of tasks that are older than the agent and have no storage, whose waits are therefore unknown.
    pub untracked_switches: u64,
    /// Last switches of tasks whose storage was busy, so that their last wait is unknown.
    pub last_switches: u64,
    /// Samples of blame that were dropped because the map of [`BlamePair`]s was full.
    pub pairs: u64,
    /// Insertions into that map. Any that the agent never gets to take have been evicted.
    pub inserted_pairs: u64,
    /// Stalls that were dropped because their map was full, and their cgroup had no row.
    pub stalls: u64,
    /// Amounts of any other kind of [`SumKey`](crate::stalls::SumKey) whose map was full.
    pub details: u64,
}
