//! The top-down method's formulas for each design, in the language of `-M`.
//!
//! The planner keeps the largest bracketed parts that fit in one group, so the brackets
//! say which counts must come from the same moments.

/// Names, and their formulas.
pub type Formulas = &'static [(&'static str, &'static str)];

/// With SMT, a thread has the whole core while its sibling is halted, and otherwise half.
/// Counting both threads' cycles would bring in another workload's. A VM may not count for both
/// threads at all (`any=1`), so it takes its own thread's recovery.
#[rustfmt::skip]
pub const SKYLAKE: Formulas = &[
    ("alone", "cpu_clk_unhalted.one_thread_active / cpu_clk_unhalted.ref_xclk if #smt_on else 1"),
    ("all_slots", "2 * cpu_clk_unhalted.thread * (1 + alone)"),
    ("recovery", "int_misc.recovery_cycles_any / 2 if #smt_on > #in_vm else int_misc.recovery_cycles"),
    ("frontend_bound", "idq_uops_not_delivered.core / all_slots"),
    ("bad_speculation", "(uops_issued.any - uops_retired.retire_slots + 4 * recovery) / all_slots"),
    ("retiring", "uops_retired.retire_slots / all_slots"),
    ("backend_bound", "1 - frontend_bound - bad_speculation - retiring"),
    ("buffer_waits", "l1d_pend_miss.fb_full:cmask=1"),
];

#[rustfmt::skip]
pub const ICE_LAKE: Formulas = &[
    ("frontend_bound", "empty - int_misc.uop_dropping / all_slots"),
    ("backend_bound", "refused + 5 * int_misc.clears_count / all_slots"),
    ("buffer_waits", "l1d_pend_miss.fb_full_periods"),
];

#[rustfmt::skip]
pub const GOLDEN_COVE: Formulas = &[
    ("frontend_bound", "empty - int_misc.uop_dropping / all_slots"),
    ("l1_bound", "(exe_activity.bound_on_loads - memory_activity.stalls_l1d_miss) / cpu_clk_unhalted.thread"),
    ("l2_bound", "(memory_activity.stalls_l1d_miss - memory_activity.stalls_l2_miss) / cpu_clk_unhalted.thread"),
    ("l3_bound", "(memory_activity.stalls_l2_miss - memory_activity.stalls_l3_miss) / cpu_clk_unhalted.thread"),
    ("ext_memory_bound", "memory_activity.stalls_l3_miss / cpu_clk_unhalted.thread"),
];

#[rustfmt::skip]
pub const LION_COVE: Formulas = &[
    ("l1_bound", "memory_stalls.l1 / cpu_clk_unhalted.thread"),
    ("l2_bound", "memory_stalls.l2 / cpu_clk_unhalted.thread"),
    ("l3_bound", "memory_stalls.l3 / cpu_clk_unhalted.thread"),
    ("ext_memory_bound", "memory_stalls.mem / cpu_clk_unhalted.thread"),
    ("crowded_cycles", "offcore_requests_outstanding.data_rd:cmask=0x4"),
];

/// From Ice Lake on, the core works out level 1 itself. Most hypervisors do not pass that
/// on, so a VM uses general counters; 0x19c is the same event under each of its names.
#[rustfmt::skip]
pub const INTEL_SLOTS: Formulas = &[
    ("has_slots", "has_event(slots)"),
    ("all_slots", "slots if has_slots else topdown.slots_p"),
    ("shares", "topdown-fe-bound + topdown-bad-spec + topdown-retiring + topdown-be-bound"),
    ("empty", "topdown-fe-bound / shares if has_slots else r19c / all_slots"),
    ("refused", "topdown-be-bound / shares if has_slots else topdown.backend_bound_slots / all_slots"),
    ("retiring", "topdown-retiring / shares if has_slots else uops_retired.slots / all_slots"),
    ("frontend_bound", "empty"),
    ("backend_bound", "refused"),
    ("bad_speculation", "1 - frontend_bound - backend_bound - retiring"),
    ("memory_bound", "topdown-mem-bound / shares if has_slots else topdown.memory_bound_slots / all_slots"),
    ("core_bound", "backend_bound - memory_bound"),
];

/// Older kernels, 5.15 among them, publish `slots` in a VM too, where it cannot be opened.
pub const INTEL_GUEST: Formulas = &[("has_slots", "0 if #in_vm else has_event(slots)")];

/// The levels below `backend_bound`, from stalled cycles.
#[rustfmt::skip]
pub const INTEL_STALLS: Formulas = &[
    ("memory_stalls", "cycle_activity.stalls_mem_any + exe_activity.bound_on_stores"),
    ("backend_stalls", "(cycle_activity.stalls_total + exe_activity.1_ports_util + exe_activity.bound_on_stores) \
        + retiring * exe_activity.2_ports_util"),
    ("memory_bound", "backend_bound * (memory_stalls / backend_stalls)"),
    ("core_bound", "backend_bound - memory_bound"),
    ("l1_bound", "(cycle_activity.stalls_mem_any - cycle_activity.stalls_l1d_miss) / cpu_clk_unhalted.thread"),
    ("l2_hits", "mem_load_retired.l2_hit * (1 + mem_load_retired.fb_hit / mem_load_retired.l1_miss)"),
    ("l2_stalls", "(cycle_activity.stalls_l1d_miss - cycle_activity.stalls_l2_miss) / cpu_clk_unhalted.thread"),
    ("l2_bound", "(l2_hits / (l2_hits + buffer_waits)) * l2_stalls"),
    ("l3_bound", "(cycle_activity.stalls_l2_miss - cycle_activity.stalls_l3_miss) / cpu_clk_unhalted.thread"),
    ("ext_memory_bound", "cycle_activity.stalls_l3_miss / cpu_clk_unhalted.thread + l2_stalls - l2_bound"),
    ("crowded_cycles", "offcore_requests_outstanding.all_data_rd:cmask=0x4"),
    ("ext_memory_bandwidth", "min(crowded_cycles / cpu_clk_unhalted.thread, 1)"),
    ("ext_memory_latency", "min(offcore_requests_outstanding.cycles_with_data_rd / cpu_clk_unhalted.thread, 1) \
        - ext_memory_bandwidth"),
];

pub const GRACEMONT: Formulas =
    &[("bad_speculation", "1 - frontend_bound - backend_bound - retiring")];

pub const INTEL_ATOM: Formulas = &[
    ("all_slots", "#slots * cpu_clk_unhalted.thread"),
    ("frontend_bound", "topdown_fe_bound.all_p / all_slots"),
    ("bad_speculation", "topdown_bad_speculation.all_p / all_slots"),
    ("retiring", "topdown_retiring.all_p / all_slots"),
    ("backend_bound", "topdown_be_bound.all_p / all_slots"),
];

#[rustfmt::skip]
pub const ZEN: Formulas = &[
    ("all_slots", "#slots * ls_not_halted_cyc"),
    ("frontend_bound", "de_no_dispatch_per_slot.no_ops_from_frontend / all_slots"),
    ("bad_speculation", "(de_src_op_disp.all - ex_ret_ops) / all_slots"),
    ("retiring", "ex_ret_ops / all_slots"),
    ("backend_bound", "de_no_dispatch_per_slot.backend_stalls / all_slots"),
    ("smt_contention", "de_no_dispatch_per_slot.smt_contention / all_slots"),
    ("memory_bound", "backend_bound * (ex_no_retire.load_not_complete / ex_no_retire.not_complete)"),
    ("core_bound", "backend_bound - memory_bound"),
];

/// The architecture's definition. Each core counts the slots after a flush in its own way.
pub const ARM: Formulas = &[
    ("all_slots", "#slots * cpu_cycles"),
    ("used", "1 - stall_slot / all_slots"),
    ("flushed", "0"),
    ("frontend_bound", "stall_slot_frontend / all_slots - flushed"),
    ("bad_speculation", "(1 - op_retired / op_spec) * used + flushed"),
    ("retiring", "(op_retired / op_spec) * used"),
    ("backend_bound", "stall_slot_backend / all_slots"),
    ("memory_bound", "backend_bound * (stall_backend_membound / stall_backend)"),
    ("core_bound", "backend_bound - memory_bound"),
];

pub const NEOVERSE_V1: Formulas = &[("flushed", "4 * br_mis_pred / cpu_cycles")];

/// Before r0p3, N2 counts one stalled slot too many in every cycle.
#[rustfmt::skip]
pub const NEOVERSE_N2_V2: Formulas = &[
    ("erratum", "cpu_cycles if strcmp_cpuid_str(0x410fd490) > strcmp_cpuid_str(0x410fd493) else 0"),
    ("used", "1 - (stall_slot - erratum) / all_slots"),
    ("flushed", "4 * br_mis_pred / cpu_cycles"),
    ("frontend_bound", "(stall_slot_frontend - erratum) / all_slots - flushed / 4"),
    ("backend_bound", "stall_slot_backend / all_slots - 3 * flushed / 4"),
];

pub const NEOVERSE_3: Formulas = &[("flushed", "stall_frontend_flush / cpu_cycles")];
