//! Tests that need a kernel. Each drives the built agent over a known workload and
//! compares with an independent count. `e2e/kernels.rs` says on which kernels each runs.

mod accuracy;
mod blame;
mod budget;
pub mod containers;
mod counters;
mod events;
mod hosts;
mod incidents;
pub mod interference;
mod interrupts;
mod kernels;
mod memory;
mod profile;
mod recording;
mod rivals;
mod storms;
mod verify;
mod waits;

use anyhow::{Result, bail};

pub use self::events::json_lines;

macro_rules! scenarios {
    ($($module:ident: $($name:ident),*;)*) => {
        pub fn run(name: &str) -> Result<()> {
            match name {
                $($(stringify!($name) => $module::$name(),)*)*
                _ => bail!("there is no scenario `{name}`"),
            }
        }
    };
}

scenarios! {
    accuracy: agrees_with_the_kernel, never_switching_task, moved_task, exiting_tasks;
    blame: blame_follows_cpu_time, quota_alone, quota_beside_a_neighbour, quota_on_migrating_sleepers,
        quota_across_migrations, own_threads, undisturbed_sleeper, starved_throughout,
        born_during_the_start;
    budget: storm_within_budget, budget_holds_by_the_kernels_clock, calm_keeps_its_coverage, storm_on_a_pmu, instructions_per_switch,
        instructions_in_the_fixed_cost;
    storms: totals_in_a_storm, samples_in_a_storm, long_waits_in_a_storm, moves_in_a_storm, brief_runs;
    profile: known_usage, known_usage_on_v1, delays_are_off, vm_at_work;
    containers: kubernetes_layout, dead_runtimes, private_cgroup_namespace, cgroup_v1,
        record_exports;
    waits: starved_workload, unpinned_sleepers, migrated_sleepers;
    counters: exact_counts, more_events_than_counters, counters_held_by_another, frozen_event,
        filtered_events, hotplug;
    events: arm64_published_events, arm64_groups_by_trial, arm64_presets, tracepoint,
        power_published_events, time_and_waits, software_events_exported, software_events_take_turns;
    hosts: no_pmu, capabilities, no_cgroup2, no_btf, old_kernel, pinned_reads, full_memory,
        clock_step, name_resolution, late_cpu, container_only_in_v1;
    kernels: without_bpf_mem_alloc, no_false_warnings, lockdown, bpf_scheduler;
    rivals: rival_counters_survive, one_crowded_cpu, steady_crowding, every_counter_held,
        two_kinds_of_core, mediated_pmu;
    interrupts: interrupts_when_idle, interrupts_for_moves, interrupts_for_turns, isolated_cpu,
        work_on_every_cpu;
    memory: starts_in_48_mib, deeply_nested_cgroups;
    incidents: hog_beside_redis, neighbour_in_bursts, own_quota, too_many_threads, one_cpu_taken,
        sidecar_burns_the_quota, many_equal_hogs, busy_in_the_root, little_is_unknown, udp_flood,
        redis_beside_fio, asynchronous_reads, own_io_limit, page_cache_over_the_limit,
        own_memory_high, sibling_evicts,
        killed_for_memory, throttled_server, held_file_lock, healthy_sleepers, over_before_anyone_asks,
        stalls_agree_with_psi, looks_are_brief, with_v1_controllers;
    interference: slowed_by_a_tenth, slowed_by_three_tenths, phases_of_its_own, slowed_by_its_own_calls, beside_one_that_always_runs,
        the_agent_finds_a_slowdown, slowed_in_instructions;
    recording: disks_in_trouble, recording_across_clock_steps, record_until_the_power_cut, after_the_power_cut;
    verify: verifies_itself, verify_catches_wrong_counts, verify_cleans_up_when_stopped;
}
