//! The named sets of events and metrics.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Preset {
    /// perf's 31 portable hardware, cache and software events
    Generic,
    /// Where the pipeline's slots go, as deep as this CPU can tell
    Topdown,
    /// A fixed profile of each workload, with 38 events and 12 top-down metrics
    VmProfile,
}

/// Accesses and their misses share a group if they can.
const GENERIC: &str = "{cpu-cycles,instructions}:W,ref-cycles,bus-cycles,\
    {branch-instructions,branch-misses}:W,{cache-references,cache-misses}:W,\
    stalled-cycles-frontend,stalled-cycles-backend,\
    {L1-dcache-loads,L1-dcache-load-misses}:W,{L1-dcache-stores,L1-dcache-store-misses}:W,\
    L1-dcache-prefetches,{L1-icache-loads,L1-icache-load-misses}:W,\
    {LLC-loads,LLC-load-misses}:W,{LLC-stores,LLC-store-misses}:W,\
    {dTLB-loads,dTLB-load-misses}:W,{dTLB-stores,dTLB-store-misses}:W,\
    {iTLB-loads,iTLB-load-misses}:W,branch-loads,\
    cpu-migrations,alignment-faults,emulation-faults";

const VM_PROFILE: &str = "cycles,cpu_clk_unhalted.thread,idq_uops_not_delivered.core,\
    int_misc.recovery_cycles,resource_stalls.sb,br_misp_retired.all_branches,\
    machine_clears.count,rs_events.empty_cycles,cycle_activity.stalls_l1d_miss,\
    cycle_activity.stalls_l2_miss,cycle_activity.stalls_l3_miss,cycle_activity.stalls_mem_any,\
    cycle_activity.stalls_total,fp_arith_inst_retired.256b_packed_single,idq.dsb_uops,\
    idq.mite_uops,inst_retired.any,inst_retired.prec_dist,l1d_pend_miss.pending,ld_blocks.no_sr,\
    offcore_requests_outstanding.all_data_rd:cmask=0x4,\
    offcore_requests_outstanding.cycles_with_data_rd,exe_activity.bound_on_stores,\
    uops_dispatched_port.port_0,uops_dispatched_port.port_1,uops_dispatched_port.port_2,\
    uops_dispatched_port.port_3,uops_dispatched_port.port_4,uops_dispatched_port.port_5,\
    uops_dispatched_port.port_6,uops_dispatched_port.port_7,uops_executed.core,\
    uops_executed.core_cycles_ge_1,uops_executed.core_cycles_ge_2,uops_executed.core_cycles_ge_3,\
    uops_executed.core_cycles_ge_4,uops_issued.any,uops_retired.retire_slots";

/// Level 1 comes first, then the levels below `backend_bound`, then the share that only AMD has.
const TOPDOWN: [&str; 13] = [
    "frontend_bound",
    "bad_speculation",
    "retiring",
    "backend_bound",
    "memory_bound",
    "core_bound",
    "l1_bound",
    "l2_bound",
    "l3_bound",
    "ext_memory_bound",
    "ext_memory_bandwidth",
    "ext_memory_latency",
    "smt_contention",
];

/// How many of `TOPDOWN` are level 1.
const LEVEL_1: usize = 4;

/// How many of `TOPDOWN` are in the VM profile: all but AMD's `smt_contention`.
const IN_VM_PROFILE: usize = 12;

impl Preset {
    /// Its events, as `-e` would take them, and then those that only its other figures need.
    pub(super) fn event_lists(self) -> &'static [&'static str] {
        match self {
            Self::Generic => &[GENERIC],
            Self::Topdown => &[],
            Self::VmProfile => &[VM_PROFILE, "instructions,cache-misses,llc-misses"],
        }
    }

    pub fn events(self) -> Vec<&'static str> {
        let items = self.event_lists().iter().take(1).flat_map(|list| list.split(','));
        items.map(|item| item.trim_start_matches('{').trim_end_matches("}:W")).collect()
    }

    pub fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Generic => &[],
            Self::Topdown => &TOPDOWN,
            Self::VmProfile => &TOPDOWN[..IN_VM_PROFILE],
        }
    }

    /// Whether a metric is reported as absent where the CPU lacks it, and not just left out.
    pub(super) fn promises(self, metric: &str) -> bool {
        self != Self::Topdown || TOPDOWN[..LEVEL_1].contains(&metric)
    }
}
