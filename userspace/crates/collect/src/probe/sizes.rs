//! How large the kernel's maps are made, for this host's CPUs and this kernel.

use cgmeter_abi::KernelRow;

/// The rows to make room for, unless the user says otherwise.
const DEFAULT_MAX_CGROUPS: u32 = 60_000;

/// Where all rows must be allocated at the start, the default is as many as fit in this many bytes,
/// but no fewer than [`LEAST_MAX_CGROUPS`]. A larger host has more cgroups, and more memory to spare.
const PREALLOCATED_BYTES_PER_CPU: usize = 512 << 10;
const LEAST_PREALLOCATED_BYTES: usize = 16 << 20;
const MOST_PREALLOCATED_BYTES: usize = 64 << 20;
const LEAST_MAX_CGROUPS: u32 = 4_096;

/// A hash map's element has a 48-byte head and our key, and up to two 16-byte buckets to itself.
const ELEMENT_BYTES: usize = 48 + 8 + 2 * 16;

/// Room for a second's stalls of two thousand cgroups or so, at 112 bytes each. Any more go into the rows.
pub const MOST_STALL_SUMS: u32 = 4_096;

/// Room for a second's exits, at 112 bytes each. Those of whole processes share one for each name and
/// cgroup. A large host's maps are emptied several times a second.
pub const MOST_EXIT_SUMS: u32 = 4_096;

/// Room for a second's deaths, at 104 bytes for each cgroup and way of ending.
pub const MOST_DEATH_SUMS: u32 = 2_048;

/// Room for the processes whose last threads are exiting at one moment.
pub const MOST_DYING_PROCESSES: u32 = 1_024;

/// Room for the cgroups that have run in a second, and have ever been refused a fork.
pub const MOST_REFUSED_CGROUPS: u32 = 1_024;

/// The most rows that one busy cgroup is spread over.
const MOST_SHARDS: u32 = 32;

/// How CPUs map to shards: neighbours share one when there are more than [`MOST_SHARDS`].
#[derive(Clone, Copy)]
pub struct Sharding {
    /// A CPU's number is shifted right by this to give its shard.
    pub shift: u32,
    /// How many shards there are, a power of two. A CPU that comes online later, with a higher
    /// number, shares one of them.
    pub shards: u8,
}

impl Sharding {
    /// Goes by the CPUs that are online, as a VM may declare hundreds that never will be.
    pub fn for_cpus(online: &[u32]) -> Self {
        let cpus = online.last().map_or(1, |last| last + 1).next_power_of_two();
        let shards = cpus.min(MOST_SHARDS);
        Self { shift: (cpus / shards).ilog2(), shards: shards as u8 }
    }

    /// The map's capacity: the cgroups, and every shard of idle and unattributed.
    pub fn max_rows(self, max_cgroups: u32) -> u32 {
        max_cgroups + 2 * u32::from(self.shards)
    }
}

pub fn default_max_cgroups(events: usize, cpus: usize, preallocated: bool) -> u32 {
    let bytes = (cpus * PREALLOCATED_BYTES_PER_CPU)
        .clamp(LEAST_PREALLOCATED_BYTES, MOST_PREALLOCATED_BYTES);
    let affordable = bytes / (KernelRow::size_with(events) + ELEMENT_BYTES);
    if preallocated {
        (affordable as u32).clamp(LEAST_MAX_CGROUPS, DEFAULT_MAX_CGROUPS)
    } else {
        DEFAULT_MAX_CGROUPS
    }
}

/// How many CPUs, by number, get the records for blame and progress, at up to 44 KiB each. Firmware may
/// declare thousands of `possible` CPUs, so this leaves room for only so many to be plugged in later.
pub fn blamed_cpus(present: u32, possible: u32) -> u32 {
    const LEAST: u32 = 256;
    (2 * present).max(LEAST).min(possible)
}

/// Room for a second's findings of a closer look, at 112 bytes each.
pub fn max_details(cpus: usize) -> u32 {
    const PER_CPU: u32 = 256;
    const LEAST: u32 = 4_096;
    const MOST: u32 = 32_768;
    (cpus as u32 * PER_CPU).clamp(LEAST, MOST)
}

/// Room for the block requests in flight, at 96 bytes each. Each CPU also holds on to up to 128.
pub fn max_requests(cpus: usize) -> u32 {
    const SHARED: u32 = 2_048;
    const PER_CPU: u32 = 192;
    SHARED + cpus as u32 * PER_CPU
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cpu_has_a_shard_and_there_are_at_most_32() {
        for cpus in 1..=8192 {
            let Sharding { shift, shards } = Sharding::for_cpus(&[0, cpus - 1]);
            assert!((cpus - 1) >> shift < u32::from(shards), "{cpus} CPUs");
            assert!(shards.is_power_of_two() && shards <= 32, "{cpus} CPUs");
            assert_eq!(shift == 0, cpus <= 32, "{cpus} CPUs");
        }
    }

    #[test]
    fn a_large_host_with_preallocated_rows_has_room_for_ten_thousand_pods() {
        // A pod has a cgroup, and so have its sandbox and its container.
        assert!(default_max_cgroups(4, 64, true) >= 3 * 10_000);
        assert!(default_max_cgroups(4, 2, true) >= 16_384);
        assert_eq!(default_max_cgroups(4, 8_192, true), DEFAULT_MAX_CGROUPS);
    }
}
