//! Every end-to-end test: its tier, its kernel, and whether it needs the machine to itself.
//!
//! A test runs alone unless it is marked `side_by_side`. Mark it only if it measures nothing on this
//! machine's clock, and neither minds nor disturbs the cgroups and agents of the others.

use crate::host::{
    churn, commands, connections, containers, delivery, events, faults, listen, made_up_recordings,
    names, otlp, profile, readers, recording, request_size, tenants, terminals, zones,
};
use crate::lab::deploy::{chart, dashboard, fleet, gateway, kubelet, package};
use crate::lab::guest::Guest;
use crate::lab::{self, backends, given_kernel, libvirt, released, report, scraping, terminal};
use crate::runner::{Test, Tier};

/// Its CPUs run at once, in the host's time. More than eight need version 3 of the interrupt controller.
const ARM_LARGE: &str = "-M virt,gic-version=3 -cpu neoverse-n1";

/// It has the events of the top-down method by its model, and counts none of them.
const ARM_FILTERED: &str = "-M virt -cpu neoverse-v1,pauth=off,sve=off -icount shift=1,sleep=off";

/// The real programs with which incidents are staged in a guest.
const REDIS_AND_FIO: &[&str] = &["redis-check-rdb", "redis-benchmark", "fio"];

const WAITS: &[&str] = &[
    "each_kind_of_wait_names_its_peer",
    "keepalives_are_no_requests",
    "a_hung_call_outlasts_its_keepalives",
];
const MPTCP: &[&str] = &["mptcp_is_read_from_its_first_subflow"];
const TIME_OWED: &[&str] = &["time_owed_agrees_over_thirty_seconds"];

pub fn tests_of(tier: Tier) -> Vec<Test> {
    match tier {
        Tier::Host => host(),
        Tier::Lab => lab(),
        Tier::Full => full(),
        Tier::GivenKernel => given_kernel(),
    }
}

fn host() -> Vec<Test> {
    vec![
        // Behaviour, with no measurement.
        Test::function(commands::a_list_of_events_that_was_written_for_perf_runs).side_by_side(),
        Test::function(commands::with_no_destination_run_prints_tables_and_says_how_to_export).side_by_side(),
        Test::function(commands::an_old_version_number_neither_stops_the_agent_nor_hides_the_real_cause).side_by_side(),
        Test::function(commands::too_many_metrics_are_refused).side_by_side(),
        Test::function(commands::a_closed_pipe_is_no_error).side_by_side(),
        Test::function(commands::the_programs_log_only_when_asked).side_by_side(),
        Test::function(commands::descriptors_are_cpus_times_events_and_the_soft_limit_is_raised).side_by_side(),
        Test::function(commands::bad_settings_stop_the_start_and_are_named).side_by_side(),
        Test::function(connections::mutual_tls_works_and_a_stranger_gets_nothing).side_by_side(),
        Test::function(connections::rotated_certificates_are_used_without_a_restart).side_by_side(),
        Test::function(connections::a_proxy_is_used_for_all_but_loopback).side_by_side(),
        Test::function(connections::a_receiver_can_be_on_a_unix_socket).side_by_side(),
        Test::function(names::a_name_forges_nothing_in_errors_json_or_metrics).side_by_side(),
        Test::function(terminals::top_exits_when_its_terminal_goes).side_by_side(),
        Test::function(terminals::measuring_ends_with_an_error_when_the_terminal_goes).side_by_side(),
        Test::function(terminals::top_has_a_table_on_a_terminal_with_no_size).side_by_side(),
        Test::function(terminals::top_prints_plain_lines_on_a_dumb_terminal).side_by_side(),
        Test::function(terminals::text_for_people_is_ascii_in_a_latin_1_locale).side_by_side(),
        Test::function(terminals::top_suspends_and_resumes).side_by_side(),
        Test::function(delivery::a_delta_in_doubt_that_is_refused_for_itself_is_dropped_and_counted).side_by_side(),
        Test::function(delivery::a_request_to_wait_is_obeyed_and_a_partial_success_is_counted).side_by_side(),
        Test::function(delivery::retries_back_off).side_by_side(),
        Test::function(delivery::figures_that_cannot_be_delivered_at_the_end_are_a_failure).side_by_side(),
        Test::function(dashboard::every_query_has_a_minimum_interval).side_by_side(),
        Test::function(events::anyone_can_list_and_resolve_and_a_bad_name_spoils_only_the_status).side_by_side(),
        Test::function(faults::a_full_pipe_holds_up_neither_a_signal_nor_another_output).side_by_side(),
        Test::function(listen::scrapes_cause_no_collection).side_by_side(),
        Test::function(listen::a_bare_port_is_on_both_families).side_by_side(),
        Test::function(otlp::several_exporters_run_at_once_beside_a_variable_that_is_not_understood).side_by_side(),
        Test::function(profile::the_sources_hook_nothing_unless_asked_and_never_the_scheduler).side_by_side(),
        Test::function(profile::resctrl_groups_are_read_and_ours_are_made_and_removed).side_by_side(),
        Test::function(profile::options_that_would_do_nothing_are_refused).side_by_side(),
        Test::function(readers::processes_are_only_for_readers_with_the_token).side_by_side(),
        Test::function(made_up_recordings::a_file_with_process_names_is_only_for_its_owner).side_by_side(),
        Test::function(made_up_recordings::stored_data_is_filtered_and_a_flag_for_measuring_is_refused).side_by_side(),
        Test::function(recording::what_is_no_recording_is_refused).side_by_side(),
        Test::function(zones::they_need_no_zone_files_and_a_misspelt_one_is_not_taken_for_utc).side_by_side(),
        Test::function(recording::an_age_from_the_environment_drops_the_oldest).side_by_side(),
        Test::function(containers::logs_are_found_through_links_below_the_host_root_and_missed_aloud).side_by_side(),
        Test::function(crate::host::score::answers_are_graded_by_what_they_would_do).side_by_side(),
        Test::function(crate::host::score::harm_and_recovery_are_judged_by_the_load).side_by_side(),
        Test::function(crate::host::score::the_corpus_is_answered_rightly).side_by_side(),
        Test::scenario("the_verifier_has_room").side_by_side(),
        Test::scenario("optional_programs_may_be_missing").side_by_side(),
        Test::scenario("the_agent_and_policies_are_told_apart").side_by_side(),
        Test::scenario("paused_workloads_have_rows").side_by_side(),
        Test::scenario("deaths_are_counted_once").side_by_side(),
        Test::scenario("refused_forks_name_the_limit").side_by_side(),
        Test::scenario("each_kind_of_wait_names_its_peer").side_by_side(),
        Test::scenario("keepalives_are_no_requests").side_by_side(),
        Test::scenario("a_hung_call_outlasts_its_keepalives").side_by_side(),
        Test::scenario("time_owed_agrees_with_the_callers"),
        // Figures, through each command and output.
        Test::function(churn::a_minimum_lifetime_folds_brief_cgroups_into_their_parent),
        Test::function(churn::a_path_that_is_made_again_never_doubles_or_falls),
        Test::function(churn::workloads_past_the_limit_go_to_overflow),
        Test::function(churn::a_full_map_gives_unattributed_work_until_there_is_room),
        Test::function(churn::a_full_ring_is_counted_and_followed_by_a_rescan),
        Test::function(churn::a_filtered_cgroup_leaks_into_no_other),
        Test::function(churn::threads_are_charged_to_their_threaded_cgroups),
        Test::function(churn::any_name_stays_plain_text_in_every_output),
        Test::function(commands::stat_measures_a_command_and_returns_its_status),
        Test::function(commands::doctor_passes_and_predicts_the_overhead),
        Test::function(commands::scanning_stacks_leaves_no_memory_behind),
        Test::function(commands::two_agents_agree_and_a_killed_one_leaves_nothing_in_the_kernel),
        Test::function(connections::a_login_page_is_no_delivery),
        Test::function(containers::tenants_below_one_service_blame_each_other),
        Test::function(delivery::cumulative_totals_are_exact_after_outages_over_http),
        Test::function(delivery::delta_totals_are_exact_after_outages_over_grpc),
        Test::function(events::package_events_are_summed_over_boxes_and_charged_to_nobody),
        Test::function(events::each_package_is_a_resource_with_its_own_units),
        Test::function(events::an_event_of_one_kind_of_core_is_not_extrapolated_to_the_other),
        Test::function(faults::running_out_of_descriptors_for_a_while_loses_nothing),
        Test::function(listen::a_scrape_shows_totals_even_of_an_ended_workload_with_a_hostile_name),
        Test::function(listen::stalled_clients_neither_block_nor_exhaust_the_agent),
        Test::function(listen::why_finds_an_incident_that_is_over_and_needs_no_privileges),
        Test::function(listen::usage_that_was_held_back_keeps_the_time_in_which_it_happened),
        Test::function(listen::the_history_has_every_workload_of_a_burst),
        Test::function(listen::the_total_of_a_service_runs_on_over_its_restarts),
        Test::function(otlp::the_specifications_variables_all_apply),
        Test::function(otlp::a_workload_is_at_most_40_series_and_the_flags_cut_that),
        Test::function(otlp::a_heavy_newcomer_displaces_a_quiet_culprit),
        Test::function(profile::the_file_is_whole_and_described_even_if_the_agent_is_killed),
        Test::function(profile::the_facts_are_exported_exactly_across_an_outage),
        Test::function(recording::every_source_gives_the_totals_of_the_live_run),
        Test::function(recording::a_kill_loses_only_the_interval_in_progress_and_a_restart_may_change_the_events),
        Test::function(recording::diff_follows_a_container_across_a_restart),
        Test::function(request_size::every_workload_arrives_in_requests_of_200_points_or_20_kb),
        Test::function(request_size::a_point_that_is_too_large_by_itself_is_counted_and_dropped),
        Test::function(request_size::by_default_requests_are_filled_to_a_megabyte),
        Test::function(tenants::a_cgroup_that_cannot_be_listed_keeps_its_known_children_and_is_named),
        // Figures against the kernel's own.
        Test::scenario("agrees_with_the_kernel"),
        Test::scenario("never_switching_task"),
        Test::scenario("moved_task"),
        Test::scenario("moved_while_starved"),
        Test::scenario("moved_again_and_again"),
        Test::scenario("exiting_tasks"),
        Test::scenario("starved_workload"),
        Test::scenario("unpinned_sleepers"),
        Test::scenario("migrated_sleepers"),
        Test::scenario("software_events_take_turns"),
        Test::scenario("verifies_itself"),
        Test::scenario("verify_cleans_up_when_stopped"),
        // Blame.
        Test::scenario("quota_alone"),
        Test::scenario("quota_beside_a_neighbour"),
        Test::scenario("quota_on_migrating_sleepers"),
        Test::scenario("quota_across_migrations"),
        Test::scenario("own_threads"),
        Test::scenario("undisturbed_sleeper"),
        Test::scenario("starved_throughout"),
        Test::scenario("born_during_the_start"),
        // Storms of switches, the budget and memory.
        Test::scenario("storm_within_budget"),
        Test::scenario("budget_holds_by_the_kernels_clock"),
        Test::scenario("totals_in_a_storm"),
        Test::scenario("samples_in_a_storm"),
        Test::scenario("long_waits_in_a_storm"),
        Test::scenario("moves_in_a_storm"),
        Test::scenario("brief_runs"),
        Test::scenario("calm_keeps_its_coverage"),
        Test::scenario("starts_in_48_mib"),
        // Limits.
        Test::scenario("totals_are_exact_as_a_place_changes_hands"),
        Test::scenario("why_never_takes_overflow_for_sleep"),
        // Names.
        Test::scenario("kubernetes_layout"),
        Test::scenario("dead_runtimes"),
        Test::scenario("private_cgroup_namespace"),
        // Incidents.
        Test::scenario("neighbour_in_bursts"),
        Test::scenario("own_quota"),
        Test::scenario("too_many_threads"),
        Test::scenario("one_cpu_taken"),
        Test::scenario("sidecar_burns_the_quota"),
        Test::scenario("many_equal_hogs"),
        Test::scenario("held_file_lock"),
        Test::scenario("healthy_sleepers"),
        Test::scenario("a_brief_look_sees_locks_and_callers"),
    ]
}

fn lab() -> Vec<Test> {
    vec![
        // Longer measurements on this kernel.
        Test::scenario("blame_follows_cpu_time"),
        Test::scenario("idle_time_by_cpu_agrees_with_the_switches"),
        Test::scenario("weights_and_cpusets_are_followed").side_by_side(),
        Test::scenario("the_v1_freezer_pauses_and_does_not_stall").side_by_side(),
        Test::scenario("deeply_nested_cgroups"),
        Test::scenario("five_thousand_cgroups_stall_at_once"),
        Test::scenario("a_flood_of_exits_hides_no_kill_and_no_wait"),
        Test::scenario("a_pause_during_a_reading_is_not_followed_by_another"),
        Test::scenario("slowed_by_a_tenth"),
        Test::scenario("slowed_by_three_tenths"),
        Test::scenario("phases_of_its_own"),
        Test::scenario("slowed_by_its_own_calls"),
        Test::scenario("beside_one_that_always_runs"),
        Test::scenario("the_agent_finds_a_slowdown"),
        Test::function(churn::ten_thousand_brief_cgroups_are_all_named_and_leave_nothing_behind),
        Test::function(fleet::each_setting_cuts_series_and_bytes),
        Test::function(
            recording::incidents_are_explained_from_disk_after_the_agent_and_the_cgroups_are_gone,
        ),
        Test::function(
            tenants::thousands_of_ended_workloads_leave_the_page_small_and_its_sum_exact,
        ),
        Test::function(delivery::a_long_outage_costs_names_past_a_bound_but_no_memory_and_no_usage),
        Test::function(made_up_recordings::half_a_million_brief_cgroups_are_read_in_200_mib).side_by_side(),
        // Outside programs and servers.
        Test::scenario("hog_beside_redis").needing("redis-benchmark"),
        Test::scenario("throttled_server").needing("redis-benchmark"),
        Test::function(dashboard::promtool_passes_the_configuration_and_the_alerts_fire_as_meant)
            .side_by_side(),
        Test::function(package::the_sample_settings_are_valid_even_uncommented).side_by_side(),
        Test::function(readers::looping_readers_get_a_bounded_share_and_then_429).side_by_side(),
        Test::function(chart::the_chart_passes_helm_and_refuses_mistakes).side_by_side(),
        Test::function(connections::the_wrong_protocol_is_named_and_no_other_failure_is_taken_for_it).side_by_side(),
        Test::function(terminal::top_shows_sorts_filters_opens_and_quits),
        Test::function(
            terminal::top_shows_a_running_agent_without_colour_and_any_signal_restores_the_terminal,
        ),
        Test::function(lab::recording::top_goes_back_to_an_incident_and_returns),
        Test::function(
            lab::faults::a_fault_of_every_bpf_call_is_borne_for_a_while_and_then_ends_with_a_last_export,
        ),
        Test::function(report::a_page_of_3_or_300_workloads_is_right_in_light_and_dark),
        Test::function(backends::victoria_metrics_has_the_figures_over_http),
        Test::function(backends::victoria_metrics_has_the_figures_over_grpc_through_rotel),
        Test::function(gateway::totals_survive_restarts_over_http),
        Test::function(gateway::totals_survive_restarts_over_grpc_and_ipv6),
        Test::function(lab::containers::podman_names_its_containers_even_once_they_are_gone),
        Test::function(lab::containers::containerd_names_pods_sandboxes_and_containers),
        Test::function(chart::the_chart_installs_and_its_pod_measures_the_host),
        Test::function(package::the_package_installs_measures_and_leaves_nothing_behind),
        // Guests whose clock counts instructions, so that this machine's load cannot reach them.
        Test::guest("arm64_counts_exactly", Guest::new("arm64-6.1", 1), &["exact_counts"])
            .side_by_side(),
        Test::guest(
            "arm64_keeps_to_the_budget",
            Guest::new("arm64-6.1", 1),
            &["instructions_per_switch", "storm_on_a_pmu"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_estimates_when_counters_are_short",
            Guest::new("arm64-6.1", 1),
            &["more_events_than_counters", "counters_held_by_another"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_verifies_itself",
            Guest::new("arm64-6.1", 1),
            &["verifies_itself", "verify_catches_wrong_counts"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_leaves_a_rival_its_counters",
            Guest::new("arm64-6.1", 2),
            &["rival_counters_survive"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_counts_events_by_name",
            Guest::new("arm64-6.1", 1),
            &["arm64_published_events", "arm64_groups_by_trial", "arm64_presets", "tracepoint"],
        )
        .side_by_side(),
        // Guests on this machine's clock.
        Test::guest(
            "linux_6_12_is_accurate",
            Guest::new("amd64-6.12", 2),
            &[
                "agrees_with_the_kernel",
                "starved_workload",
                "unpinned_sleepers",
                "migrated_sleepers",
            ],
        ),
        Test::guest(
            "states_are_seen_with_v2_controllers",
            Guest::new("amd64-6.12", 2),
            &["weights_and_cpusets_are_followed", "refused_forks_name_the_limit"],
        ),
        Test::guest(
            "reaped_moved_and_colliding_tasks_are_followed",
            Guest { flags: "preempt=full", ..Guest::new("amd64-6.1", 2) },
            &[
                "reaped_before_the_start",
                "outside_the_pid_namespace",
                "moved_on_a_quiet_cpu",
                "colliding_pids",
            ],
        ),
        Test::guest(
            "the_path_for_kernels_before_6_1_preallocates",
            Guest::new("amd64-6.1", 2),
            &[
                "the_verifier_has_room",
                "without_bpf_mem_alloc",
                "starts_in_48_mib",
                "agrees_with_the_kernel",
            ],
        ),
        Test::guest(
            "a_poor_host_is_told_what_it_lacks",
            Guest::new("amd64-6.1", 1),
            &["no_pmu", "capabilities", "no_cgroup2"],
        ),
        Test::guest(
            "a_cpu_that_comes_late_or_is_isolated_is_right",
            Guest { flags: "isolcpus=1", ..Guest::new("amd64-6.1", 2) },
            &[
                "isolated_cpu",
                "a_look_is_counted_and_leaves_nothing_held",
                "a_look_goes_on_without_one_hook",
                "late_cpu",
            ],
        ),
        Test::guest(
            "an_unusual_host_is_explained",
            Guest::new("amd64-6.1", 1),
            &["bpf_scheduler", "container_only_in_v1", "lockdown"],
        ),
        Test::guest("linux_6_1_shows_who_waits_for_whom", Guest::new("amd64-6.1", 1), WAITS),
        Test::guest(
            "v2_hybrid_and_v1_hosts_are_followed",
            Guest::new("amd64-6.1", 1),
            &["private_cgroup_namespace", "cgroup_v1"],
        ),
        Test::guest(
            "known_usage_lands_on_its_cgroup",
            Guest::new("amd64-latest-devices", 1),
            &["known_usage"],
        ),
        Test::guest(
            "known_usage_lands_on_its_cgroup_on_linux_6_1",
            Guest::new("amd64-6.1-devices", 1),
            &["delays_are_off", "known_usage"],
        ),
        Test::guest(
            "known_usage_lands_on_its_cgroup_with_v1_controllers",
            Guest::new("amd64-6.1-devices", 1),
            &["known_usage_on_v1"],
        ),
        Test::guest(
            "loop_and_multipath_disks_count_once_and_are_named",
            Guest { has_multipath_disk: true, ..Guest::new("amd64-6.1-devices", 2) },
            &["stacked_disks", "neighbour_on_a_multipath_disk"],
        ),
        Test::guest(
            "disks_memory_and_interrupts_on_linux_6_1",
            Guest { programs: REDIS_AND_FIO, ..with_disks("amd64-6.1-devices") },
            &[
                "udp_flood",
                "redis_beside_fio",
                "asynchronous_reads",
                "own_io_limit",
                "page_cache_over_the_limit",
                "own_memory_high",
                "sibling_evicts",
                "killed_for_memory",
            ],
        ),
        Test::guest(
            "a_flood_of_requests_hides_no_victim",
            with_disks("amd64-6.1-devices"),
            &["light_readers_are_seen_past_the_budget"],
        ),
        Test::guest(
            "the_hosts_memory_and_io_cost_are_seen",
            Guest { memory_mib: 512, ..with_disks("amd64-6.1-devices") },
            &["held_back_by_io_cost", "killed_by_the_host"],
        ),
        Test::guest(
            "the_agent_looks_by_itself_and_agrees_with_psi",
            with_disks("amd64-6.1-devices"),
            &[
                "stalls_agree_with_psi",
                "looks_are_brief",
                "over_before_anyone_asks",
                "busy_in_the_root",
            ],
        ),
        Test::guest(
            "callers_are_found_on_linux_6_1",
            Guest::new("amd64-6.1", 2),
            &["a_brief_look_sees_locks_and_callers"],
        ),
        Test::function(package::the_unit_passes_systemd_and_runs_under_it),
        Test::function(dashboard::every_query_answers_on_pushed_and_on_scraped_data),
        Test::function(libvirt::a_libvirt_guest_has_its_name_balloon_disk_and_network),
        Test::function(lab::recording::bad_disks_clock_steps_and_a_power_cut_lose_nothing),
    ]
}

fn full() -> Vec<Test> {
    vec![
        // Outside programs and servers.
        Test::function(scraping::rates_and_increases_are_right_at_any_period),
        Test::function(
            released::a_released_agent_is_read_and_a_released_reader_says_that_it_is_too_old,
        ),
        Test::function(kubelet::a_culprit_that_restarts_is_named_by_namespace_and_pod),
        Test::function(chart::one_manifest_has_an_image_for_amd64_and_for_arm64),
        Test::function(dashboard::the_dashboard_keeps_to_grafanas_schema),
        Test::function(lab::containers::a_renamed_container_starts_new_series),
        // Large recordings.
        Test::function(made_up_recordings::every_reader_takes_two_million_brief_cgroups_in_200_mib)
            .side_by_side(),
        Test::function(made_up_recordings::every_reader_takes_the_replicas_of_one_job_in_200_mib)
            .side_by_side(),
        Test::function(made_up_recordings::every_reader_takes_long_paths_in_200_mib).side_by_side(),
        // POWER and s390x.
        Test::guest(
            "states_are_seen_with_v1_controllers",
            Guest::new("amd64-6.1", 2),
            &[
                "with_v1_freezer_and_limits",
                "the_v1_freezer_pauses_and_does_not_stall",
                "weights_and_cpusets_are_followed",
                "refused_forks_name_the_limit",
                "paused_workloads_have_rows",
                "deaths_are_counted_once",
            ],
        ),
        Test::guest(
            "power_counts_events_by_name",
            Guest::new("ppc64el-6.12", 1),
            &["power_published_events"],
        ),
        Test::guest("power_verifies_itself", Guest::new("ppc64el-6.12", 2), &["verifies_itself"]),
        Test::guest(
            "power_finds_a_slowdown_in_instructions",
            Guest::new("ppc64el-6.12", 2),
            &["slowed_in_instructions"],
        ),
        Test::guest(
            "power_survives_hotplug_and_a_frozen_event",
            Guest::new("ppc64el-6.12", 2),
            &["frozen_event", "hotplug"],
        ),
        Test::guest("a_kernel_without_btf_is_refused", Guest::new("ppc64el-6.1", 1), &["no_btf"])
            .side_by_side(),
        Test::guest(
            "s390x_does_the_main_job_big_endian",
            Guest::new("s390x-6.12", 1),
            &["time_and_waits", "software_events_exported", "software_events_take_turns"],
        ),
        // More of arm64.
        Test::guest(
            "arm64_has_a_small_fixed_cost",
            Guest::new("arm64-6.12", 1),
            &["instructions_in_the_fixed_cost"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_shares_its_pmu",
            Guest::new("arm64-6.1", 2),
            &["one_crowded_cpu", "two_kinds_of_core", "mediated_pmu"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_is_left_alone_when_crowded",
            Guest::new("arm64-6.1", 1),
            &["steady_crowding", "every_counter_held"],
        )
        .side_by_side(),
        Test::guest(
            "arm64_withholds_filtered_events",
            Guest { machine: Some(ARM_FILTERED), ..Guest::new("arm64-6.1", 1) },
            &["filtered_events"],
        )
        .side_by_side(),
        Test::guest(
            "forty_cpus_are_counted_and_seldom_interrupted",
            Guest {
                machine: Some(ARM_LARGE),
                memory_mib: 2048,
                flags: "transparent_hugepage=never",
                ..Guest::new("arm64-6.1", 40)
            },
            &[
                "interrupts_when_idle",
                "interrupts_for_moves",
                "interrupts_for_turns",
                "work_on_every_cpu",
            ],
        ),
        // More kernels on x86.
        Test::guest("an_old_kernel_is_refused", Guest::new("amd64-5.10", 1), &["old_kernel"])
            .side_by_side(),
        Test::guest(
            "linux_6_1_is_accurate",
            Guest::new("amd64-6.1", 2),
            &["agrees_with_the_kernel", "starved_workload", "unpinned_sleepers"],
        ),
        Test::guest(
            "linux_6_1_is_exact_in_a_storm",
            Guest::new("amd64-6.1", 2),
            &["totals_in_a_storm", "moves_in_a_storm"],
        ),
        Test::guest(
            "linux_6_1_places_blame",
            Guest::new("amd64-6.1", 2),
            &[
                "blame_follows_cpu_time",
                "quota_alone",
                "quota_beside_a_neighbour",
                "quota_across_migrations",
                "own_threads",
            ],
        ),
        Test::guest(
            "linux_6_1_rt_is_accurate_and_quiet",
            Guest::new("amd64-6.1-rt", 2),
            &["no_false_warnings", "agrees_with_the_kernel", "moved_task", "exiting_tasks"],
        ),
        Test::guest(
            "linux_6_12_without_timed_reads_is_accurate",
            Guest::new("amd64-6.12-security", 2),
            &["pinned_reads", "agrees_with_the_kernel", "unpinned_sleepers"],
        ),
        Test::guest(
            "linux_6_12_places_blame",
            Guest::new("amd64-6.12", 2),
            &[
                "blame_follows_cpu_time",
                "quota_alone",
                "quota_beside_a_neighbour",
                "quota_across_migrations",
                "own_threads",
            ],
        ),
        Test::scenario("time_owed_agrees_over_thirty_seconds"),
        Test::guest("time_owed_is_right_on_linux_6_12", Guest::new("amd64-6.12", 2), TIME_OWED),
        Test::guest("time_owed_is_right_on_linux_7", Guest::new("amd64-7", 2), TIME_OWED),
        Test::guest("linux_6_12_shows_who_waits_for_whom", Guest::new("amd64-6.12", 1), WAITS),
        Test::guest("mptcp_is_followed_on_linux_6_1", Guest::new("amd64-6.1", 1), MPTCP),
        Test::guest("mptcp_is_followed_on_linux_7", Guest::new("amd64-7", 1), MPTCP),
        Test::guest("arm64_shows_who_waits_for_whom", Guest::new("arm64-6.1", 1), WAITS),
        Test::guest("power_shows_who_waits_for_whom", Guest::new("ppc64el-6.12", 1), WAITS),
        Test::guest("s390x_shows_who_waits_for_whom", Guest::new("s390x-6.12", 1), WAITS),
        Test::guest(
            "linux_7_is_accurate",
            Guest::new("amd64-7", 2),
            &[
                "agrees_with_the_kernel",
                "unpinned_sleepers",
                "migrated_sleepers",
                "verifies_itself",
            ],
        ),
        Test::guest(
            "linux_7_is_exact_in_a_storm",
            Guest::new("amd64-7", 2),
            &["totals_in_a_storm", "moves_in_a_storm", "brief_runs"],
        ),
        Test::guest(
            "linux_7_places_blame",
            Guest::new("amd64-7", 2),
            &[
                "starved_workload",
                "blame_follows_cpu_time",
                "quota_alone",
                "quota_beside_a_neighbour",
                "quota_across_migrations",
                "own_threads",
            ],
        ),
        Test::guest(
            "linux_7_rt_is_accurate_and_quiet",
            Guest::new("amd64-7-rt", 2),
            &[
                "no_false_warnings",
                "agrees_with_the_kernel",
                "moved_task",
                "migrated_sleepers",
                "verifies_itself",
            ],
        ),
        Test::guest(
            "seventeen_cpus_keep_their_own_samples_of_blame",
            Guest { flags: "possible_cpus=68", memory_mib: 1024, ..Guest::new("amd64-6.1", 17) },
            &["many_cpus_have_their_own_pairs_and_count_those_evicted"],
        ),
        Test::guest(
            "eight_thousand_possible_cpus_cost_little",
            // The kernel itself takes 6 GiB for them, and its tests of compression would take 2 more.
            // Emulated, it is busy for many seconds over each preallocated hash map.
            Guest {
                memory_mib: 7680,
                flags: "possible_cpus=8192 cryptomgr.notests nosoftlockup",
                ..Guest::new("amd64-6.1", 2)
            },
            &["possible_cpus_cost_little"],
        ),
        Test::guest(
            "sparse_masks_among_384_possible_cpus_place_blame",
            Guest {
                memory_mib: 1024,
                flags: "possible_cpus=384 maxcpus=1 isolcpus=70,100,129",
                ..Guest::new("amd64-6.1", 130)
            },
            &["possible_cpus_cost_little", "blame_follows_sparse_masks"],
        ),
        Test::guest(
            "isolated_cpus_are_spared_by_looks",
            Guest { flags: "isolcpus=1", ..Guest::new("amd64-6.12", 2) },
            &["looks_spare_an_isolated_cpu", "neighbour_beside_an_isolated_cpu"],
        ),
        Test::guest(
            "isolated_cpus_are_followed_as_partitions_change",
            Guest::new("amd64-6.12", 2),
            &["an_isolated_partition_is_spared"],
        ),
        Test::guest("full_memory_does_not_hang", Guest::new("amd64-6.1", 1), &["full_memory"]),
        Test::guest(
            "a_strange_host_is_exported_right",
            Guest::new("amd64-6.1", 2),
            &["name_resolution", "clock_step"],
        ),
        // What an agent sees by itself in every interval.
        Test::scenario("each_interval_sees_a_throttled_server").needing("redis-benchmark"),
        Test::guest(
            "sleeps_are_seen_unasked_on_the_latest_kernel",
            Guest { programs: &["fio"], ..with_disks("amd64-latest-devices") },
            &["a_brief_look_sees_locks_and_callers", "each_interval_sees_asynchronous_reads"],
        ),
        // Incidents on other hosts.
        Test::guest(
            "the_latest_kernel_with_psi_off",
            Guest { programs: REDIS_AND_FIO, flags: "psi=0", ..with_disks("amd64-latest-devices") },
            &[
                "udp_flood",
                "redis_beside_fio",
                "asynchronous_reads",
                "own_io_limit",
                "page_cache_over_the_limit",
                "own_memory_high",
                "sibling_evicts",
                "killed_for_memory",
                "one_cpu_taken",
                "sidecar_burns_the_quota",
                "throttled_server",
            ],
        ),
        Test::guest(
            "the_controllers_of_cgroup_v1",
            with_disks("amd64-6.1-devices"),
            &[
                "with_v1_controllers",
                "own_io_limit",
                "page_cache_over_the_limit",
                "sibling_evicts",
                "killed_for_memory",
            ],
        ),
        Test::guest(
            "eight_loaded_cpus_leave_little_unknown",
            Guest::new("amd64-6.12", 8),
            &["little_is_unknown"],
        ),
    ]
}

fn given_kernel() -> Vec<Test> {
    vec![
        Test::function(given_kernel::it_is_accurate),
        Test::function(given_kernel::it_places_blame),
        Test::function(given_kernel::it_shows_who_waits_for_whom),
        Test::function(given_kernel::it_comes_to_no_harm),
    ]
}

fn with_disks(kernel: &'static str) -> Guest {
    Guest { has_slow_disk: true, memory_mib: 1024, ..Guest::new(kernel, 2) }
}
