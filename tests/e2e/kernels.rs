//! Which scenario runs on which kernel.

use anyhow::Result;
use cgmeter_tests::scenarios;

use crate::guest::Guest;

macro_rules! on_this_kernel {
    ($($scenario:ident),*) => {$(
        #[test]
        fn $scenario() -> Result<()> {
            scenarios::run(stringify!($scenario))
        }
    )*};
}

macro_rules! in_guests {
    (slow; $($test:ident: $kernel:literal, $cpus:literal $(, $field:ident = $value:expr)*
        => $($scenario:ident),*;)*) => {
        in_guests! {$(
            #[ignore = "slow; run it with `cargo xtask test --full`"]
            $test: $kernel, $cpus $(, $field = $value)* => $($scenario),*;
        )*}
    };
    ($($(#[$slow:meta])? $test:ident: $kernel:literal, $cpus:literal $(, $field:ident = $value:expr)*
        => $($scenario:ident),*;)*) => {$(
        #[test]
        $(#[$slow])?
        fn $test() -> Result<()> {
            let guest = Guest { $($field: $value,)* ..Guest::new($kernel, $cpus) };
            guest.run(&[$(stringify!($scenario)),*])
        }
    )*};
}

on_this_kernel!(
    agrees_with_the_kernel,
    never_switching_task,
    moved_task,
    exiting_tasks,
    starved_workload,
    unpinned_sleepers,
    migrated_sleepers,
    blame_follows_cpu_time,
    quota_alone,
    quota_beside_a_neighbour,
    quota_on_migrating_sleepers,
    quota_across_migrations,
    own_threads,
    undisturbed_sleeper,
    starved_throughout,
    born_during_the_start,
    storm_within_budget,
    totals_in_a_storm,
    samples_in_a_storm,
    long_waits_in_a_storm,
    moves_in_a_storm,
    brief_runs,
    calm_keeps_its_coverage,
    verifies_itself,
    verify_cleans_up_when_stopped,
    slowed_by_a_tenth,
    slowed_by_three_tenths,
    phases_of_its_own,
    slowed_by_its_own_calls,
    beside_one_that_always_runs,
    the_agent_finds_a_slowdown,
    starts_in_48_mib,
    deeply_nested_cgroups
);

/// Its CPUs run at once, in the host's time. More than eight need version 3 of the interrupt controller.
const ARM_LARGE: &str = "-M virt,gic-version=3 -cpu neoverse-n1";

/// It has the events of the top-down method by its model, and counts none of them.
const ARM_FILTERED: &str = "-M virt -cpu neoverse-v1,pauth=off,sve=off -icount shift=1,sleep=off";

in_guests! {
    linux_6_12_is_accurate: "amd64-6.12", 2 =>
        agrees_with_the_kernel, starved_workload, unpinned_sleepers, migrated_sleepers;
    the_path_for_kernels_before_6_1_preallocates: "amd64-6.1", 2 =>
        without_bpf_mem_alloc, starts_in_48_mib, agrees_with_the_kernel;
    arm64_counts_exactly: "arm64-6.1", 1 => exact_counts;
    arm64_keeps_to_the_budget: "arm64-6.1", 1 => instructions_per_switch, storm_on_a_pmu;
    arm64_estimates_when_counters_are_short: "arm64-6.1", 1 =>
        more_events_than_counters, counters_held_by_another;
    arm64_verifies_itself: "arm64-6.1", 1 => verifies_itself, verify_catches_wrong_counts;
    arm64_leaves_a_rival_its_counters: "arm64-6.1", 2 => rival_counters_survive;
    a_poor_host_is_told_what_it_lacks: "amd64-6.1", 1 => no_pmu, capabilities, no_cgroup2;
    a_cpu_that_comes_late_or_is_isolated_is_right: "amd64-6.1", 2, flags = "isolcpus=1" =>
        isolated_cpu, late_cpu;
    an_unusual_host_is_explained: "amd64-6.1", 1 => bpf_scheduler, container_only_in_v1, lockdown;
}

in_guests! {
    slow;
    linux_6_1_is_accurate: "amd64-6.1", 2 =>
        agrees_with_the_kernel, starved_workload, unpinned_sleepers;
    linux_6_1_is_exact_in_a_storm: "amd64-6.1", 2 => totals_in_a_storm, moves_in_a_storm;
    linux_7_is_exact_in_a_storm: "amd64-7", 2 => totals_in_a_storm, moves_in_a_storm, brief_runs;
    linux_7_is_accurate: "amd64-7", 2 =>
        agrees_with_the_kernel, unpinned_sleepers, migrated_sleepers, verifies_itself;
    linux_6_1_rt_is_accurate_and_quiet: "amd64-6.1-rt", 2 =>
        no_false_warnings, agrees_with_the_kernel, moved_task, exiting_tasks;
    linux_6_12_without_timed_reads_is_accurate: "amd64-6.12-security", 2 =>
        pinned_reads, agrees_with_the_kernel, unpinned_sleepers;
    linux_6_1_places_blame: "amd64-6.1", 2 =>
        blame_follows_cpu_time, quota_alone, quota_beside_a_neighbour, quota_across_migrations,
        own_threads;
    linux_6_12_places_blame: "amd64-6.12", 2 =>
        blame_follows_cpu_time, quota_alone, quota_beside_a_neighbour, quota_across_migrations,
        own_threads;
    arm64_has_a_small_fixed_cost: "arm64-6.12", 1 => instructions_in_the_fixed_cost;
    arm64_shares_its_pmu: "arm64-6.1", 2 => one_crowded_cpu, two_kinds_of_core, mediated_pmu;
    arm64_is_left_alone_when_crowded: "arm64-6.1", 1 => steady_crowding, every_counter_held;
    arm64_withholds_filtered_events: "arm64-6.1", 1, machine = Some(ARM_FILTERED) => filtered_events;
    power_verifies_itself: "ppc64el-6.12", 2 => verifies_itself;
    power_finds_a_slowdown_in_instructions: "ppc64el-6.12", 2 => slowed_in_instructions;
    power_survives_hotplug_and_a_frozen_event: "ppc64el-6.12", 2 => frozen_event, hotplug;
    full_memory_does_not_hang: "amd64-6.1", 1 => full_memory;
    a_strange_host_is_exported_right: "amd64-6.1", 2 => name_resolution, clock_step;
    a_kernel_without_btf_is_refused: "ppc64el-6.1", 1 => no_btf;
    an_old_kernel_is_refused: "amd64-5.10", 1 => old_kernel;
    linux_7_places_blame: "amd64-7", 2 =>
        starved_workload, blame_follows_cpu_time, quota_alone, quota_beside_a_neighbour,
        quota_across_migrations, own_threads;
    linux_7_rt_is_accurate_and_quiet: "amd64-7-rt", 2 =>
        no_false_warnings, agrees_with_the_kernel, moved_task, migrated_sleepers, verifies_itself;
    forty_cpus_are_counted_and_seldom_interrupted: "arm64-6.1", 40, machine = Some(ARM_LARGE),
        memory_mib = 2048, flags = "transparent_hugepage=never" =>
        interrupts_when_idle, interrupts_for_moves, interrupts_for_turns, work_on_every_cpu;
}
