//! Tests that need a kernel. Each drives the built agent over a known workload and
//! compares with an independent count. `tests/table.rs` says on which kernels each runs.

mod accuracy;
mod blame;
mod budget;
pub mod containers;
mod counters;
mod events;
mod hooks;
mod hosts;
mod incidents;
pub mod interference;
mod interrupts;
mod kernels;
mod large_hosts;
mod limits;
mod memory;
mod moves;
mod profile;
mod recording;
mod replies;
mod rivals;
mod states;
mod storms;
mod verify;
mod waits;

use std::any::type_name;

use anyhow::{Context, Result};

pub use self::events::json_lines;

/// A guest is told which to run by name, which is that of the function.
pub struct Scenario {
    name: &'static str,
    function: Box<dyn Fn() -> Result<()>>,
}

impl Scenario {
    pub fn named(name: &str) -> Result<Self> {
        let found = all().into_iter().find(|scenario| scenario.name == name);
        found.with_context(|| format!("there is no scenario `{name}`"))
    }

    pub fn run(&self) -> Result<()> {
        (self.function)()
    }

    fn of<F: Fn() -> Result<()> + 'static>(function: F) -> Self {
        let name = type_name::<F>().rsplit("::").next().unwrap_or_default();
        Self { name, function: Box::new(function) }
    }
}

fn all() -> Vec<Scenario> {
    vec![
        Scenario::of(accuracy::agrees_with_the_kernel),
        Scenario::of(accuracy::never_switching_task),
        Scenario::of(accuracy::moved_task),
        Scenario::of(accuracy::exiting_tasks),
        Scenario::of(moves::moved_while_starved),
        Scenario::of(moves::moved_again_and_again),
        Scenario::of(moves::moved_on_a_quiet_cpu),
        Scenario::of(moves::reaped_before_the_start),
        Scenario::of(moves::outside_the_pid_namespace),
        Scenario::of(blame::blame_follows_cpu_time),
        Scenario::of(blame::quota_alone),
        Scenario::of(blame::quota_beside_a_neighbour),
        Scenario::of(blame::quota_on_migrating_sleepers),
        Scenario::of(blame::quota_across_migrations),
        Scenario::of(blame::own_threads),
        Scenario::of(blame::undisturbed_sleeper),
        Scenario::of(blame::starved_throughout),
        Scenario::of(blame::born_during_the_start),
        Scenario::of(budget::storm_within_budget),
        Scenario::of(budget::budget_holds_by_the_kernels_clock),
        Scenario::of(budget::calm_keeps_its_coverage),
        Scenario::of(budget::storm_on_a_pmu),
        Scenario::of(budget::instructions_per_switch),
        Scenario::of(budget::instructions_in_the_fixed_cost),
        Scenario::of(states::weights_and_cpusets_are_followed),
        Scenario::of(states::the_agent_and_policies_are_told_apart),
        Scenario::of(states::paused_workloads_have_rows),
        Scenario::of(states::the_v1_freezer_pauses_and_does_not_stall),
        Scenario::of(states::deaths_are_counted_once),
        Scenario::of(states::refused_forks_name_the_limit),
        Scenario::of(states::idle_time_by_cpu_agrees_with_the_switches),
        Scenario::of(states::with_v1_freezer_and_limits),
        Scenario::of(replies::time_owed_agrees_with_the_callers),
        Scenario::of(replies::time_owed_agrees_over_thirty_seconds),
        Scenario::of(replies::each_kind_of_wait_names_its_peer),
        Scenario::of(replies::mptcp_is_read_from_its_first_subflow),
        Scenario::of(replies::keepalives_are_no_requests),
        Scenario::of(replies::a_hung_call_outlasts_its_keepalives),
        Scenario::of(storms::totals_in_a_storm),
        Scenario::of(storms::samples_in_a_storm),
        Scenario::of(storms::long_waits_in_a_storm),
        Scenario::of(storms::moves_in_a_storm),
        Scenario::of(storms::brief_runs),
        Scenario::of(storms::colliding_pids),
        Scenario::of(profile::known_usage),
        Scenario::of(profile::known_usage_on_v1),
        Scenario::of(profile::stacked_disks),
        Scenario::of(profile::delays_are_off),
        Scenario::of(profile::vm_at_work),
        Scenario::of(containers::kubernetes_layout),
        Scenario::of(containers::dead_runtimes),
        Scenario::of(containers::private_cgroup_namespace),
        Scenario::of(containers::cgroup_v1),
        Scenario::of(containers::record_exports),
        Scenario::of(waits::starved_workload),
        Scenario::of(waits::unpinned_sleepers),
        Scenario::of(waits::migrated_sleepers),
        Scenario::of(counters::exact_counts),
        Scenario::of(counters::more_events_than_counters),
        Scenario::of(counters::counters_held_by_another),
        Scenario::of(counters::frozen_event),
        Scenario::of(counters::filtered_events),
        Scenario::of(counters::hotplug),
        Scenario::of(events::arm64_published_events),
        Scenario::of(events::arm64_groups_by_trial),
        Scenario::of(events::arm64_presets),
        Scenario::of(events::tracepoint),
        Scenario::of(events::power_published_events),
        Scenario::of(events::time_and_waits),
        Scenario::of(events::software_events_exported),
        Scenario::of(events::software_events_take_turns),
        Scenario::of(hosts::no_pmu),
        Scenario::of(hosts::capabilities),
        Scenario::of(hosts::no_cgroup2),
        Scenario::of(hosts::no_btf),
        Scenario::of(hosts::old_kernel),
        Scenario::of(hosts::pinned_reads),
        Scenario::of(hosts::full_memory),
        Scenario::of(hosts::clock_step),
        Scenario::of(hosts::name_resolution),
        Scenario::of(hosts::late_cpu),
        Scenario::of(hosts::container_only_in_v1),
        Scenario::of(kernels::without_bpf_mem_alloc),
        Scenario::of(kernels::no_false_warnings),
        Scenario::of(kernels::lockdown),
        Scenario::of(kernels::bpf_scheduler),
        Scenario::of(rivals::rival_counters_survive),
        Scenario::of(rivals::one_crowded_cpu),
        Scenario::of(rivals::steady_crowding),
        Scenario::of(rivals::every_counter_held),
        Scenario::of(rivals::two_kinds_of_core),
        Scenario::of(rivals::mediated_pmu),
        Scenario::of(interrupts::interrupts_when_idle),
        Scenario::of(interrupts::interrupts_for_moves),
        Scenario::of(interrupts::interrupts_for_turns),
        Scenario::of(interrupts::isolated_cpu),
        Scenario::of(interrupts::work_on_every_cpu),
        Scenario::of(limits::totals_are_exact_as_a_place_changes_hands),
        Scenario::of(limits::why_never_takes_overflow_for_sleep),
        Scenario::of(limits::five_thousand_cgroups_stall_at_once),
        Scenario::of(limits::a_flood_of_exits_hides_no_kill_and_no_wait),
        Scenario::of(limits::a_pause_during_a_reading_is_not_followed_by_another),
        Scenario::of(limits::many_cpus_have_their_own_pairs_and_count_those_evicted),
        Scenario::of(hooks::a_look_is_counted_and_leaves_nothing_held),
        Scenario::of(hooks::a_look_goes_on_without_one_hook),
        Scenario::of(hooks::optional_programs_may_be_missing),
        Scenario::of(hooks::looks_spare_an_isolated_cpu),
        Scenario::of(hooks::an_isolated_partition_is_spared),
        Scenario::of(large_hosts::the_verifier_has_room),
        Scenario::of(large_hosts::possible_cpus_cost_little),
        Scenario::of(large_hosts::blame_follows_sparse_masks),
        Scenario::of(memory::starts_in_48_mib),
        Scenario::of(memory::deeply_nested_cgroups),
        Scenario::of(incidents::hog_beside_redis),
        Scenario::of(incidents::neighbour_in_bursts),
        Scenario::of(incidents::neighbour_beside_an_isolated_cpu),
        Scenario::of(incidents::own_quota),
        Scenario::of(incidents::too_many_threads),
        Scenario::of(incidents::one_cpu_taken),
        Scenario::of(incidents::sidecar_burns_the_quota),
        Scenario::of(incidents::many_equal_hogs),
        Scenario::of(incidents::busy_in_the_root),
        Scenario::of(incidents::little_is_unknown),
        Scenario::of(incidents::udp_flood),
        Scenario::of(incidents::redis_beside_fio),
        Scenario::of(incidents::asynchronous_reads),
        Scenario::of(incidents::neighbour_on_a_multipath_disk),
        Scenario::of(incidents::light_readers_are_seen_past_the_budget),
        Scenario::of(incidents::own_io_limit),
        Scenario::of(incidents::page_cache_over_the_limit),
        Scenario::of(incidents::own_memory_high),
        Scenario::of(incidents::sibling_evicts),
        Scenario::of(incidents::killed_for_memory),
        Scenario::of(incidents::killed_by_the_host),
        Scenario::of(incidents::held_back_by_io_cost),
        Scenario::of(incidents::throttled_server),
        Scenario::of(incidents::held_file_lock),
        Scenario::of(incidents::healthy_sleepers),
        Scenario::of(incidents::over_before_anyone_asks),
        Scenario::of(incidents::stalls_agree_with_psi),
        Scenario::of(incidents::looks_are_brief),
        Scenario::of(incidents::a_brief_look_sees_locks_and_callers),
        Scenario::of(incidents::each_interval_sees_a_throttled_server),
        Scenario::of(incidents::each_interval_sees_asynchronous_reads),
        Scenario::of(incidents::with_v1_controllers),
        Scenario::of(interference::slowed_by_a_tenth),
        Scenario::of(interference::slowed_by_three_tenths),
        Scenario::of(interference::phases_of_its_own),
        Scenario::of(interference::slowed_by_its_own_calls),
        Scenario::of(interference::beside_one_that_always_runs),
        Scenario::of(interference::the_agent_finds_a_slowdown),
        Scenario::of(interference::slowed_in_instructions),
        Scenario::of(recording::disks_in_trouble),
        Scenario::of(recording::recording_on_a_small_disk),
        Scenario::of(recording::recording_across_clock_steps),
        Scenario::of(recording::record_until_the_power_cut),
        Scenario::of(recording::after_the_power_cut),
        Scenario::of(crate::score::in_guest::stage_the_planned_cases),
        Scenario::of(verify::verifies_itself),
        Scenario::of(verify::verify_catches_wrong_counts),
        Scenario::of(verify::verify_cleans_up_when_stopped),
    ]
}
