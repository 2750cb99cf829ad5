//! Which cache perf's `cache-misses` counts on each CPU, and which event counts the misses of the
//! last level. Each PMU driver decides for itself what `cache-misses` means.

use cgmeter_model::CacheLevel;

use crate::cpuid;

/// How a CPU counts `llc-misses`.
pub enum LlcMisses {
    /// `cache-misses` is the same event.
    CacheMisses,
    /// It is the raw event with this `config`.
    Config(u64),
}

/// Arm's `LL_CACHE_MISS_RD`, by the name that the driver publishes if the core has it.
pub const ARM_LLC_MISSES: &str = "ll_cache_miss_rd";

// Implementers, as Arm's MIDR register numbers them.
pub(super) const ARM_LIMITED: u64 = 0x41;
const APPLE: u64 = 0x61;

/// The part numbers of Neoverse N1, V1, N2, V2, V3AE, V3 and N3.
const NEOVERSE: [u64; 7] = [0xd0c, 0xd40, 0xd49, 0xd4f, 0xd83, 0xd84, 0xd8e];

/// The level of `cache-misses` on the CPU with this id, if we know its driver.
pub fn level_of_cache_misses(id: &str) -> Option<CacheLevel> {
    match (cpuid::x86(&id.to_lowercase()), cpuid::arm(id)) {
        // Families 11 and 15 are Knights Corner and the Pentium 4, with drivers of their own.
        (Some(("genuineintel", 6 | 16.., _)), _) => Some(CacheLevel::Llc),
        (Some(("authenticamd" | "hygongenuine", ..)), _) => Some(CacheLevel::L2),
        (_, Some((implementer, _))) => (implementer != APPLE).then_some(CacheLevel::L1d),
        _ => cpuid::is_power(id).then_some(CacheLevel::L1d),
    }
}

impl LlcMisses {
    pub fn of(id: &str) -> Option<Self> {
        if level_of_cache_misses(id) == Some(CacheLevel::Llc) {
            return Some(Self::CacheMisses);
        }
        // AMD's L3 has a PMU of its own, which cannot tell workloads apart. The core counts the
        // data that it got from beyond its L3: from another core complex, or from memory.
        let config = match (cpuid::x86(&id.to_lowercase()), cpuid::arm(id)) {
            // Zen 2 counts only demand fills. perf's tables have no such event for Zen 1.
            (Some(("authenticamd", 23, 0x30..)), _) => 0x5843,
            (Some(("authenticamd", 25, 0x00..=0x0f | 0x20..=0x2f | 0x40..=0x5f)), _) => 0x5c44,
            // From Zen 4 there is also CXL memory.
            (Some(("authenticamd", 25 | 26, _)), _) => 0xdc44,
            (_, Some((ARM_LIMITED, part))) if NEOVERSE.contains(&part) => 0x37,
            _ => return None,
        };
        Some(Self::Config(config))
    }
}
