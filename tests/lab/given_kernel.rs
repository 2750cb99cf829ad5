//! The scenarios that suit any kernel, for `cargo xtask test --kernel IMAGE`. The kernel needs
//! no modules, but must have an initramfs, a serial console, cgroup2 and ftrace built in.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::lab::guest::Guest;

fn run(cpus: u32, scenarios: &[&str]) -> Result<()> {
    let image = PathBuf::from(env::var_os("CGMETER_KERNEL").context("no kernel was given")?);
    let bytes = fs::read(&image).with_context(|| format!("cannot read {}", image.display()))?;
    let has_magic = |offset: usize, magic: &[u8]| {
        bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
    };
    let is_x86 = has_magic(0x202, b"HdrS");
    let is_arm64 = has_magic(0x38, b"ARM\x64");
    let guest = if is_x86 {
        Guest::new("amd64-given", cpus)
    } else if is_arm64 && cpus > 1 {
        // Two CPUs run at once only on the host's time, so this machine has no `-icount`.
        Guest { machine: Some("-M virt -cpu neoverse-n1"), ..Guest::new("arm64-given", cpus) }
    } else if is_arm64 {
        Guest::new("arm64-given", cpus)
    } else {
        bail!("{} is neither an x86 bzImage nor an uncompressed arm64 Image", image.display());
    };
    Guest { image: Some(image), ..guest }.run(scenarios)
}

pub fn it_is_accurate() -> Result<()> {
    run(2, &["agrees_with_the_kernel", "starved_workload", "moved_task", "migrated_sleepers"])
}

pub fn it_places_blame() -> Result<()> {
    run(2, &["blame_follows_cpu_time", "quota_alone", "quota_beside_a_neighbour", "own_threads"])
}

pub fn it_shows_who_waits_for_whom() -> Result<()> {
    run(
        2,
        &[
            "each_kind_of_wait_names_its_peer",
            "keepalives_are_no_requests",
            "a_hung_call_outlasts_its_keepalives",
            "time_owed_agrees_over_thirty_seconds",
        ],
    )
}

pub fn it_comes_to_no_harm() -> Result<()> {
    run(2, &["no_false_warnings", "late_cpu", "starts_in_48_mib"])?;
    run(1, &["verifies_itself", "full_memory"])
}
