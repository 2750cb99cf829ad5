//! Recordings in a terminal, and on disks that fail.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::wait_until;

use crate::host::listen::listen;
use crate::host::recording::{contention, from, rfc3339};
use crate::lab::guest::Guest;
use crate::lab::terminal::{Terminal, names_the_culprit};

pub fn top_goes_back_to_an_incident_and_returns() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let flags = format!("--interval 1s --include {}", top.path);
    let (_agent, address) = listen(&format!("{flags} --record {}", dir.path().display()))?;
    let sources = [format!("--from {}", dir.path().display()), format!("--from {address}"), flags];
    wait_until("an interval", || Ok(from(dir.path(), "stat")?.status.success()))?;
    let terminals = sources.map(|source| Terminal::run("TZ=UTC", &format!("top {source}")));
    let terminals = terminals.into_iter().collect::<Result<Vec<_>>>()?;
    let wait_all = |what, shows: &dyn Fn(&str) -> bool| {
        for terminal in &terminals {
            terminal.wait(what, shows)?;
        }
        anyhow::Ok(())
    };
    wait_all("a calm", &|screen| screen.contains(" workloads"))?;
    let loads = contention(&top)?;
    wait_all("the incident", &names_the_culprit)?;
    // This part of the timestamp is `HH:MM:SS`.
    let then = rfc3339(SystemTime::now())[11..19].to_owned();
    sleep(Duration::from_secs(1));
    drop(loads);
    wait_all("its end", &|screen| !screen.contains("sufferer"))?;

    let is_past = |screen: &str| screen.contains(" PAST");
    for terminal in &terminals {
        terminal.press("b")?;
        let at_onset =
            terminal.wait("the incident", |screen| is_past(screen) && names_the_culprit(screen))?;
        let heading = at_onset.lines().next().unwrap_or_default();
        terminal.press("[")?;
        terminal.wait("a step back", |screen| is_past(screen) && !screen.starts_with(heading))?;
        terminal.press("n")?;
        terminal.wait("the incident again", |screen| screen.starts_with(heading))?;
        terminal.press("t noon Enter")?;
        terminal.wait("the complaint", |screen| screen.contains("`noon` is not a time"))?;
        terminal.press("t 1h Enter")?;
        terminal.wait("the missing data", |screen| screen.contains("There is no data at"))?;
        terminal.press(&format!("t {then} Enter ]"))?;
        terminal
            .wait("that time", |screen| is_past(screen) && !screen.contains("There is no data"))?;
        terminal.press("L")?;
        terminal.wait("the present", |screen| !is_past(screen) && !screen.contains("sufferer"))?;
    }
    Terminal::run("TZ=UTC", &format!("top --from {address} --at {then}"))?
        .wait("the past", is_past)?;
    Ok(())
}

pub fn bad_disks_clock_steps_and_a_power_cut_lose_nothing() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let kept_disk = Some(dir.path().join("disk"));
    let guest = Guest { has_slow_disk: true, kept_disk, ..Guest::new("amd64-6.1-devices", 2) };
    let intervals = |scenarios: &[&str]| {
        let console = guest.boot(scenarios, None)?;
        let count = console.lines().find_map(|line| line.strip_prefix("intervals: "));
        anyhow::Ok(count.context("no count")?.parse::<u32>()?)
    };
    let measured = intervals(&[
        "recording_on_a_small_disk",
        "recording_across_clock_steps",
        "disks_in_trouble",
        "record_until_the_power_cut",
    ])?;
    let kept = intervals(&["after_the_power_cut"])?;
    // Two intervals may be lost: the one being written, and the one before it, if the removal of
    // its journal had not reached the disk.
    ensure!(kept + 2 >= measured, "{kept} of {measured} intervals outlasted the power cut");
    Ok(())
}
