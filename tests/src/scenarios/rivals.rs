//! Beside other users of the PMU, in the arm64 guest. It has six general counters.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::kernels::sysfs_with;
use crate::agent::{Agent, Rows, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::pmu::{self, hold_counters};
use crate::{close, wait_until};

/// Three events, each of which takes a counter.
const THREE: &str = "instructions,instructions:u,instructions:uk";

/// Another program follows a task with five pinned counters.
pub fn rival_counters_survive() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let load = Process::load(&cgroup, "spin --cpu 1")?;
    // An agent on the task's CPU would put it, and its counters, off that CPU.
    pin(None, 0)?;
    let counters = (0..5).map(|_| pmu::follow_task(load.pid())).collect::<Result<Vec<_>>>()?;
    let events = format!("{THREE},instructions:k,instructions:uh");
    for command in [
        format!("stat --duration 50ms -e {events}"),
        format!("events resolve --plan {events}"),
        format!("stat --duration 50ms -e {{{THREE}}}"),
        format!("doctor -e {events}"),
    ] {
        let finished = output(&mut cgmeter(&command))?;
        let is_one_group = command.contains('{');
        if is_one_group {
            finished.refused(1, &["cannot count", "at once"])?;
        } else {
            finished.succeeded()?;
        }
        let counts = counters.iter().map(pmu::read).collect::<Result<Vec<_>>>()?;
        ensure!(counts.iter().all(|count| *count > Some(0)), "`{command}` left {counts:?}");
    }
    let mut both = rustix::thread::CpuSet::new();
    both.set(0);
    both.set(1);
    Ok(rustix::thread::sched_setaffinity(None, &both)?)
}

pub fn one_crowded_cpu() -> Result<()> {
    let _rivals = hold_counters(5, true)?;
    let agent =
        Agent::stat(&format!("--interval 200ms -e {THREE} -M user=instructions:u/instructions"))?;
    let crowded = Cgroup::fresh()?;
    let free = Cgroup::fresh()?;
    Process::load(&crowded, "burn 500000 --cpu 0")?.finish()?;
    Process::load(&free, "burn 500000 --cpu 1")?.finish()?;
    let stat = agent.stop()?;
    // A process starts on either CPU, and takes a few milliseconds to get to its own.
    close("coverage on the free CPU", coverage(&stat.rows()?.of(&free.path)), 1.0, 3.0)?;
    close(
        "coverage on the crowded one",
        coverage(&stat.rows()?.of(&crowded.path)),
        1.0 / 3.0,
        30.0,
    )?;
    stat.said_once(&["too few counters", "{`instructions`, `instructions:u`}", "different moments"])
}

/// A rival keeps its counters for minutes, as the NMI watchdog does for good, and then leaves.
pub fn steady_crowding() -> Result<()> {
    let rivals = hold_counters(5, true)?;
    let agent = Agent::stat(&format!("--interval 5s -e {THREE} --log-level debug"))?;
    // The guest's time is its own, and passes quickly while it is idle.
    thread::sleep(Duration::from_secs(130));
    ensure!(!agent.log().contains("reopening"), "{}", agent.log());
    drop(rivals);
    wait_until("larger groups", || {
        thread::sleep(Duration::from_secs(1));
        Ok(agent.log().contains("reopening"))
    })?;
    let cgroup = Cgroup::fresh()?;
    Process::load(&cgroup, "burn 300000")?.finish()?;
    close("coverage once it has left", coverage(&agent.stop()?.rows()?.of(&cgroup.path)), 1.0, 5.0)
}

pub fn every_counter_held() -> Result<()> {
    let words = ["`instructions`", "cannot get a counter on any CPU", "other programs"];
    let early = Agent::start(&mut cgmeter("run --interval 500ms -e instructions"))?;
    let _rivals = hold_counters(6, true)?;
    output(&mut cgmeter("stat --duration 100ms -e instructions"))?
        .succeeded()?
        .said_once(&words)?;
    wait_until("the warning", || Ok(early.log().contains(words[1])))?;
    early.stop()?.said_once(&words)
}

/// sysfs makes each CPU a kind of its own, as on big.LITTLE. Linux 6.1 refuses a generic event
/// that names an Arm PMU.
pub fn two_kinds_of_core() -> Result<()> {
    let pmu_type = fs::read_to_string("/sys/bus/event_source/devices/armv8_pmuv3/type")?;
    let sysfs = sysfs_with(&[
        ("bus/event_source/devices/little/type", pmu_type.trim()),
        ("bus/event_source/devices/little/cpus", "0"),
        ("bus/event_source/devices/big/type", pmu_type.trim()),
        ("bus/event_source/devices/big/cpus", "1"),
    ])?;
    let agent = Agent::stat(&format!("--sysfs-root {}", sysfs.path().display()))?;
    let cgroups = [Cgroup::fresh()?, Cgroup::fresh()?];
    for (cpu, cgroup) in cgroups.iter().enumerate() {
        Process::load(cgroup, &format!("loop 100000000 --cpu {cpu}"))?.finish()?;
    }
    let rows = agent.stop()?.rows()?;
    // With two CPUs, each of the emulator's counters also counts what the other CPU does.
    for cgroup in &cgroups {
        close("instructions", rows.of(&cgroup.path).count("instructions"), 1e8, 10.0)?;
    }
    Ok(())
}

/// KVM's module is loaded with its mediated PMU while one agent runs, and before another starts.
pub fn mediated_pmu() -> Result<()> {
    const PARAMETER: &str = "module/kvm_intel/parameters/enable_mediated_pmu";
    let sysfs = sysfs_with(&[(PARAMETER, "N")])?;
    let words = ["leave out the time in guests", "mediated PMU"];
    let flags = format!("--interval 500ms --sysfs-root {}", sysfs.path().display());
    let agent = Agent::stat(&format!("{flags} -e instructions"))?;
    let cgroup = Cgroup::fresh()?;
    fs::write(sysfs.path().join(PARAMETER), "Y\n")?;
    wait_until("the warning", || Ok(agent.log().contains(words[0])))?;
    Process::load(&cgroup, "loop 100000000")?.finish()?;
    let stat = agent.stop()?;
    stat.said_once(&words)?;
    close("instructions", stat.rows()?.of(&cgroup.path).count("instructions"), 1e8, 10.0)?;
    let only_guests = output(&mut cgmeter(&format!("stat {flags} -e instructions:G")))?;
    only_guests.refused(1, &["counts only guests", "mediated PMU"])?;
    let report = output(&mut cgmeter(&format!("doctor --sysfs-root {}", sysfs.path().display())))?;
    let warns = |line: &str| line.starts_with("WARN") && line.contains(words[0]);
    ensure!(report.stdout.lines().any(warns), "{}", report.stdout);
    Ok(())
}

/// The coverage of `instructions`, weighted by CPU time.
fn coverage(rows: &Rows) -> f64 {
    rows.sum(|row| row.cpu_s * row.event("instructions").map_or(0.0, |count| count.coverage))
        / rows.cpu_s()
}
