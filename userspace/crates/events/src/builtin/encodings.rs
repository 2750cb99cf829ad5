//! The vendors' events that the presets use, and each one's `config` on each design.

/// A set of core designs, with one bit for each.
pub type DesignSet = u16;

/// Skylake, to Cascade Lake and Comet Lake.
pub const SKL: DesignSet = 1 << 0;
/// Ice Lake, Tiger Lake and Rocket Lake.
pub const ICL: DesignSet = 1 << 1;
/// Golden Cove to Redwood Cove: Sapphire to Granite Rapids, and Alder to Meteor Lake.
pub const GLC: DesignSet = 1 << 2;
/// Lion Cove and Cougar Cove.
pub const LNC: DesignSet = 1 << 3;
/// Intel's small cores: Gracemont, Crestmont, and Skymont with Darkmont.
pub const GRT: DesignSet = 1 << 4;
pub const CMT: DesignSet = 1 << 5;
pub const SKT: DesignSet = 1 << 6;
/// Zen 4 and 5.
pub const ZEN: DesignSet = 1 << 7;
/// Neoverse V1, N2 and V2; then N3 and V3.
pub const NEO: DesignSet = 1 << 8;
pub const NE3: DesignSet = 1 << 9;

const TO_GLC: DesignSet = SKL | ICL | GLC;
const FROM_GLC: DesignSet = GLC | LNC;
const BIG: DesignSet = TO_GLC | LNC;
const SMALL: DesignSet = GRT | CMT | SKT;
const ARM: DesignSet = NEO | NE3;

/// An event's name, its `config` on each set of designs, and its description.
type EventEncodings = (&'static str, &'static [(DesignSet, u64)], &'static str);

/// On x86 the bytes are, from the right: event, umask, flags and cmask.
#[rustfmt::skip]
pub const EVENTS: &[EventEncodings] = &[
    ("cpu_clk_unhalted.thread", &[(BIG | SMALL, 0x003c)], "Cycles in which the thread was not halted"),
    ("cpu_clk_unhalted.one_thread_active", &[(TO_GLC, 0x023c)], "Reference cycles with the other thread halted"),
    ("cpu_clk_unhalted.ref_xclk", &[(SKL | ICL, 0x013c)], "Reference cycles in which the thread was not halted"),
    ("inst_retired.any", &[(BIG | SMALL, 0x00c0)], "Instructions retired"),
    ("inst_retired.prec_dist", &[(SKL, 0x01c0), (ICL | FROM_GLC, 0x0100)], "Instructions retired, on the counter that samples evenly"),
    ("br_misp_retired.all_branches", &[(BIG | SMALL, 0x00c5)], "Mispredicted branches retired"),
    ("machine_clears.count", &[(BIG, 0x0104_01c3)], "Pipeline flushes for any cause but a branch"),

    ("idq_uops_not_delivered.core", &[(TO_GLC, 0x019c)], "Slots that the front end left empty while the back end was ready"),
    ("idq.dsb_uops", &[(BIG, 0x0879)], "Micro-ops that came from the decoded cache"),
    ("idq.mite_uops", &[(BIG, 0x0479)], "Micro-ops that came from the decoders"),
    ("int_misc.recovery_cycles", &[(SKL | ICL, 0x010d), (FROM_GLC, 0x01ad)], "Cycles spent recovering from a flush"),
    ("int_misc.recovery_cycles_any", &[(SKL, 0x0020_010d)], "Cycles that either thread spent recovering from a flush"),
    ("int_misc.clears_count", &[(SKL | ICL, 0x0104_010d), (FROM_GLC, 0x0104_01ad)], "Pipeline flushes of any kind"),
    ("int_misc.uop_dropping", &[(ICL, 0x100d), (FROM_GLC, 0x10ad)], "Slots whose micro-ops were dropped, through no fault of the front end"),
    ("uops_issued.any", &[(SKL | ICL, 0x010e), (FROM_GLC, 0x01ae), (SMALL, 0x000e)], "Micro-ops issued to the back end"),
    ("uops_retired.retire_slots", &[(SKL, 0x02c2)], "Retirement slots used"),
    ("uops_retired.slots", &[(ICL | FROM_GLC, 0x02c2)], "Retirement slots used"),
    ("topdown.slots_p", &[(ICL | FROM_GLC, 0x01a4)], "Pipeline slots, on a general counter"),
    ("topdown.backend_bound_slots", &[(ICL | FROM_GLC, 0x02a4)], "Slots that the back end could not accept"),
    ("topdown.memory_bound_slots", &[(FROM_GLC, 0x10a4)], "Slots in which the back end waited for memory"),

    ("resource_stalls.sb", &[(TO_GLC, 0x08a2)], "Cycles stalled on a full store buffer"),
    ("rs_events.empty_cycles", &[(SKL | ICL, 0x015e)], "Cycles with an empty reservation station"),
    ("cycle_activity.stalls_total", &[(BIG, 0x0400_04a3)], "Cycles in which nothing executed"),
    ("cycle_activity.stalls_mem_any", &[(SKL | ICL, 0x1400_14a3)], "Stalled cycles with a load outstanding"),
    ("cycle_activity.stalls_l1d_miss", &[(TO_GLC, 0x0c00_0ca3)], "Stalled cycles with a level 1 miss outstanding"),
    ("cycle_activity.stalls_l2_miss", &[(TO_GLC, 0x0500_05a3)], "Stalled cycles with a level 2 miss outstanding"),
    ("cycle_activity.stalls_l3_miss", &[(TO_GLC, 0x0600_06a3)], "Stalled cycles with a level 3 miss outstanding"),
    ("memory_activity.stalls_l1d_miss", &[(GLC, 0x0300_0347)], "Stalled cycles with a demand load missing level 1"),
    ("memory_activity.stalls_l2_miss", &[(GLC, 0x0500_0547)], "Stalled cycles with a demand load missing level 2"),
    ("memory_activity.stalls_l3_miss", &[(GLC, 0x0900_0947)], "Stalled cycles with a demand load missing level 3"),
    ("memory_stalls.l1", &[(LNC, 0x0146)], "Cycles stalled on the level 1 cache"),
    ("memory_stalls.l2", &[(LNC, 0x0246)], "Cycles stalled on the level 2 cache"),
    ("memory_stalls.l3", &[(LNC, 0x0446)], "Cycles stalled on the level 3 cache"),
    ("memory_stalls.mem", &[(LNC, 0x0846)], "Cycles stalled on memory"),
    ("exe_activity.1_ports_util", &[(BIG, 0x02a6)], "Cycles that executed one micro-op"),
    ("exe_activity.2_ports_util", &[(BIG, 0x04a6)], "Cycles that executed two micro-ops"),
    ("exe_activity.bound_on_loads", &[(FROM_GLC, 0x0500_21a6)], "Stalled cycles with a load outstanding"),
    ("exe_activity.bound_on_stores", &[(SKL, 0x40a6), (ICL | FROM_GLC, 0x0200_40a6)], "Cycles with a full store buffer and no load outstanding"),

    ("l1d_pend_miss.pending", &[(TO_GLC, 0x0148)], "Level 1 misses outstanding, summed over cycles"),
    ("l1d_pend_miss.fb_full", &[(TO_GLC, 0x0248)], "Waits for a fill buffer"),
    ("l1d_pend_miss.fb_full_periods", &[(ICL | GLC, 0x0104_0248)], "Spells of waiting for a fill buffer"),
    ("ld_blocks.no_sr", &[(SKL | ICL, 0x0803), (FROM_GLC, 0x8803)], "Split loads blocked for want of a split register"),
    ("mem_load_retired.l1_miss", &[(BIG, 0x08d1)], "Loads that missed the level 1 cache"),
    ("mem_load_retired.fb_hit", &[(BIG, 0x40d1)], "Loads that found their line already on its way"),
    ("mem_load_retired.l2_hit", &[(BIG, 0x02d1)], "Loads that hit the level 2 cache"),
    ("offcore_requests_outstanding.all_data_rd", &[(SKL | ICL, 0x0860), (GLC, 0x0820)], "Reads outstanding beyond the core, summed over cycles"),
    ("offcore_requests_outstanding.data_rd", &[(FROM_GLC, 0x0820)], "Reads outstanding beyond the core, summed over cycles"),
    ("offcore_requests_outstanding.cycles_with_data_rd", &[(SKL | ICL, 0x0100_0860), (FROM_GLC, 0x0100_0820)], "Cycles with a read outstanding beyond the core"),

    ("fp_arith_inst_retired.256b_packed_single", &[(BIG, 0x20c7)], "Arithmetic instructions on eight single-precision numbers"),
    ("uops_dispatched_port.port_0", &[(SKL, 0x01a1)], "Micro-ops dispatched to port 0"),
    ("uops_dispatched_port.port_1", &[(SKL, 0x02a1)], "Micro-ops dispatched to port 1"),
    ("uops_dispatched_port.port_2", &[(SKL, 0x04a1)], "Micro-ops dispatched to port 2"),
    ("uops_dispatched_port.port_3", &[(SKL, 0x08a1)], "Micro-ops dispatched to port 3"),
    ("uops_dispatched_port.port_4", &[(SKL, 0x10a1)], "Micro-ops dispatched to port 4"),
    ("uops_dispatched_port.port_5", &[(SKL, 0x20a1)], "Micro-ops dispatched to port 5"),
    ("uops_dispatched_port.port_6", &[(SKL, 0x40a1)], "Micro-ops dispatched to port 6"),
    ("uops_dispatched_port.port_7", &[(SKL, 0x80a1)], "Micro-ops dispatched to port 7"),
    ("uops_executed.core", &[(TO_GLC, 0x02b1)], "Micro-ops executed by either thread"),
    ("uops_executed.core_cycles_ge_1", &[(TO_GLC, 0x0100_02b1)], "Cycles in which the core executed a micro-op"),
    ("uops_executed.core_cycles_ge_2", &[(TO_GLC, 0x0200_02b1)], "Cycles in which the core executed two or more micro-ops"),
    ("uops_executed.core_cycles_ge_3", &[(TO_GLC, 0x0300_02b1)], "Cycles in which the core executed three or more micro-ops"),
    ("uops_executed.core_cycles_ge_4", &[(TO_GLC, 0x0400_02b1)], "Cycles in which the core executed four or more micro-ops"),

    ("topdown_fe_bound.all_p", &[(GRT | CMT, 0x0071), (SKT, 0x019c)], "Slots that the front end left empty"),
    ("topdown_be_bound.all_p", &[(GRT | CMT, 0x0074), (SKT, 0x02a4)], "Slots that the back end could not accept"),
    ("topdown_retiring.all_p", &[(GRT, 0x00c2), (CMT, 0x0072), (SKT, 0x02c2)], "Retirement slots used"),
    ("topdown_bad_speculation.all_p", &[(CMT | SKT, 0x0073)], "Slots lost to work that was thrown away"),

    ("ls_not_halted_cyc", &[(ZEN, 0x0076)], "Cycles in which the thread was not halted"),
    ("de_no_dispatch_per_slot.no_ops_from_frontend", &[(ZEN, 0x1_0000_01a0)], "Slots that the front end left empty"),
    ("de_no_dispatch_per_slot.backend_stalls", &[(ZEN, 0x1_0000_1ea0)], "Slots that the back end could not accept"),
    ("de_no_dispatch_per_slot.smt_contention", &[(ZEN, 0x1_0000_60a0)], "Slots that went to the other thread"),
    ("de_src_op_disp.all", &[(ZEN, 0x07aa)], "Ops dispatched"),
    ("ex_ret_ops", &[(ZEN, 0x00c1)], "Ops retired"),
    ("ex_no_retire.not_complete", &[(ZEN, 0x02d6)], "Cycles in which the oldest op had not finished"),
    ("ex_no_retire.load_not_complete", &[(ZEN, 0xa2d6)], "Cycles in which the oldest op was an unfinished load"),

    ("cpu_cycles", &[(ARM, 0x0011)], "CPU cycles"),
    ("br_mis_pred", &[(ARM, 0x0010)], "Mispredicted branches, speculative ones too"),
    ("op_retired", &[(ARM, 0x003a)], "Micro-ops retired"),
    ("op_spec", &[(ARM, 0x003b)], "Micro-ops executed, speculative ones too"),
    ("stall_slot", &[(ARM, 0x003f)], "Slots left empty"),
    ("stall_slot_frontend", &[(ARM, 0x003e)], "Slots that the front end left empty"),
    ("stall_slot_backend", &[(ARM, 0x003d)], "Slots that the back end could not accept"),
    ("stall_backend", &[(ARM, 0x0024)], "Cycles in which the back end accepted nothing"),
    ("stall_backend_membound", &[(NE3, 0x8164)], "Cycles in which the back end waited for memory"),
    ("stall_frontend_flush", &[(NE3, 0x8162)], "Cycles that the front end spent recovering from a flush"),
];
