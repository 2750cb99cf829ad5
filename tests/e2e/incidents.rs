//! Where each incident is staged. Those that need a disk, a controller or the network stack get a guest.

use anyhow::Result;
use cgmeter_tests::scenarios;

use crate::guest::Guest;
use crate::lab;

const PROGRAMS: [&str; 3] = ["redis-check-rdb", "redis-benchmark", "fio"];

macro_rules! on_this_kernel {
    ($($scenario:ident),*) => {$(
        #[test]
        fn $scenario() -> Result<()> {
            lab("redis-benchmark").and(lab("flock"))?;
            scenarios::run(stringify!($scenario))
        }
    )*};
}

on_this_kernel!(
    hog_beside_redis,
    neighbour_in_bursts,
    own_quota,
    too_many_threads,
    one_cpu_taken,
    sidecar_burns_the_quota,
    many_equal_hogs,
    throttled_server,
    held_file_lock,
    healthy_sleepers
);

fn with_disks(kernel: &'static str) -> Guest {
    Guest { has_slow_disk: true, memory_mib: 1024, ..Guest::new(kernel, 2) }
}

#[test]
fn disks_memory_and_interrupts_on_linux_6_1() -> Result<()> {
    Guest { programs: &PROGRAMS, ..with_disks("amd64-6.1-devices") }.run(&[
        "udp_flood",
        "redis_beside_fio",
        "asynchronous_reads",
        "own_io_limit",
        "page_cache_over_the_limit",
        "own_memory_high",
        "sibling_evicts",
        "killed_for_memory",
    ])
}

#[test]
fn the_agent_looks_by_itself_and_agrees_with_psi() -> Result<()> {
    let scenarios =
        ["stalls_agree_with_psi", "looks_are_brief", "over_before_anyone_asks", "busy_in_the_root"];
    with_disks("amd64-6.1-devices").run(&scenarios)
}

#[test]
#[ignore = "slow; run it with `cargo xtask test --full`"]
fn the_latest_kernel_with_psi_off() -> Result<()> {
    Guest { programs: &PROGRAMS, flags: "psi=0", ..with_disks("amd64-latest-devices") }.run(&[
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
    ])
}

#[test]
#[ignore = "slow; run it with `cargo xtask test --full`"]
fn the_controllers_of_cgroup_v1() -> Result<()> {
    let scenarios = [
        "with_v1_controllers",
        "own_io_limit",
        "page_cache_over_the_limit",
        "sibling_evicts",
        "killed_for_memory",
    ];
    with_disks("amd64-6.1-devices").run(&scenarios)
}

#[test]
#[ignore = "slow; run it with `cargo xtask test --full`"]
fn eight_loaded_cpus_leave_little_unknown() -> Result<()> {
    Guest::new("amd64-6.12", 8).run(&["little_is_unknown"])
}
