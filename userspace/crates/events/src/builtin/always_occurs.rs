//! The events that always occur on a busy CPU. A hypervisor's event filter lets an event open and
//! run and keeps it at zero, so one of these that has never counted is not believed.

use super::encodings::EVENTS;
use super::{LlcMisses, cpuid};
use crate::pmu::Pmu;
use crate::{Encoding, generic, syntax};

/// The built-in events that can rightly stay at zero on a busy CPU.
const RARE: [&str; 8] = [
    "cpu_clk_unhalted.one_thread_active",
    "de_no_dispatch_per_slot.smt_contention",
    "fp_arith_inst_retired.256b_packed_single",
    "int_misc.uop_dropping",
    "l1d_pend_miss.fb_full",
    "l1d_pend_miss.fb_full_periods",
    "ld_blocks.no_sr",
    "machine_clears.count",
];

/// Arm's architected events of the level 1 and 2 caches, instructions, branches, cycles and stalls.
const ARM: [u64; 20] = [
    0x01, 0x03, 0x04, 0x08, 0x10, 0x11, 0x12, 0x13, 0x14, 0x16, 0x17, 0x1b, 0x21, 0x22, 0x23, 0x24,
    0x3a, 0x3b, 0x3d, 0x3e,
];

/// The kernel's `perf_hw_cache_id` for L1D, L1I, the last level, the data TLB and the branch
/// predictor.
const BUSY_CACHES: [u8; 5] = [0, 1, 2, 3, 5];

/// The `config` of each event of a core's PMU that always occurs. Going by the `config` recognises
/// the event under any of its names.
pub fn configs_that_always_occur(pmu: &Pmu) -> Vec<u64> {
    let id = pmu.cpuid.as_deref().unwrap_or_default();
    let mut configs = if cpuid::arm(id).is_some() { ARM.to_vec() } else { Vec::new() };
    if let Some(LlcMisses::Config(config)) = LlcMisses::of(id) {
        configs.push(config);
    }
    let common = EVENTS.iter().filter(|(name, ..)| !RARE.contains(name));
    configs.extend(common.filter_map(|(name, ..)| pmu.design?.config(name)));
    let published = pmu.events.iter().filter(|(name, _)| {
        generic::lookup(name).is_some_and(|generic| generic_always_occurs(generic.encoding))
            || ["slots", "stall_slot"].contains(&name.as_str())
            || name.starts_with("topdown-")
    });
    let config = |terms: &str| Some(pmu.encode(&syntax::terms(terms).ok()?).ok()?[0]);
    configs.extend(published.filter_map(|(_, definition)| config(&definition.terms)));
    configs
}

/// Whether a generic event always occurs. Every hardware event does, and so do the reads of every
/// cache but the instruction TLB and the memory node.
pub fn generic_always_occurs(encoding: Encoding) -> bool {
    let [cache, operation, ..] = encoding.config[0].to_le_bytes();
    match encoding.pmu_type {
        generic::HARDWARE => true,
        generic::HW_CACHE => operation == generic::OPERATION_READ && BUSY_CACHES.contains(&cache),
        _ => false,
    }
}
