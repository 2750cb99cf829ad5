//! Hardware counters, in guests whose emulated PMUs count instructions exactly.

use anyhow::{Context, Result, ensure};

use crate::agent::{Agent, Rows, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::pmu::hold_counters;
use crate::receiver::{Mood, Protocol, Receiver};
use crate::{close, close_or_above, host};

/// The arm64 guest takes two cycles for each instruction.
const ARM_CPI: f64 = 2.0;

/// Two loops of different lengths share one CPU.
pub fn exact_counts() -> Result<()> {
    let top = Cgroup::fresh()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let agent = Agent::start(&mut cgmeter(&format!("run --interval 1s {}", receiver.flags())))?;
    // The kernel's work on their behalf adds up to 0.9%. In this guest that does not vary.
    let loops = [(top.child("short")?, 7e8), (top.child("long")?, 1.2e9)];
    let start = |(cgroup, length): &(Cgroup, f64)| Process::load(cgroup, &format!("loop {length}"));
    for load in [start(&loops[0])?, start(&loops[1])?] {
        load.finish()?;
    }
    agent.stop()?.said_once(&["without `cache-misses`", "no such counter"])?;

    let store = &receiver.state().store;
    for (Cgroup { path, .. }, length) in &loops {
        let total = |series| store.total(path, series);
        close(&format!("{path} instructions"), total("cgmeter.cpu.instructions"), *length, 1.0)?;
        close(&format!("{path} cycles"), total("cgmeter.cpu.cycles"), ARM_CPI * length, 1.0)?;
        close(
            "counted time",
            total("cgmeter.perf.counted.time{cycles}"),
            total("cgmeter.cpu.time"),
            0.01,
        )?;
        let resource = store.find(path).context("not exported")?;
        let ipc = resource.samples("cgmeter.perf.metric{ipc}").first().context("no ipc")?;
        close("ipc", ipc.value, 1.0 / ARM_CPI, 1.0)?;
        ensure!(resource.samples("cgmeter.cpu.cache.misses").is_empty(), "misses must be absent");
    }
    store.check()
}

/// Twenty events for seven counters. Their names and modifiers make them distinct, and all
/// of them count the loop.
pub fn more_events_than_counters() -> Result<()> {
    let with_modifiers =
        |name| ["", ":u", ":uk", ":uh", ":uH"].map(|modifiers| format!("{name}{modifiers}"));
    let instructions = ["instructions", "inst_retired"].map(with_modifiers).concat();
    let cycles = ["cycles", "cpu_cycles"].map(with_modifiers).concat();
    let events = [&instructions[..], &cycles].concat().join(",");
    let metric = "cpu_cycles:uH/instructions:uH";
    let rows =
        steady_loop(Agent::stat(&format!("--interval 500ms -e {events} -M ratio={metric}"))?, 2e9)?;
    let mut coverages = Vec::new();
    for (events, expected) in [(instructions, 2e9), (cycles, 4e9)] {
        for event in events {
            coverages.push(check_estimate(&rows, &event, expected)?);
        }
    }
    // Three groups take turns.
    ensure!(coverages.iter().all(|coverage| (0.2..0.5).contains(coverage)), "{coverages:?}");
    // The ratio's events are far apart in the list. Only in one group can they agree exactly.
    for row in &full_intervals(&rows)?.0 {
        close("a ratio", row.metrics["ratio"].context("no ratio")?, ARM_CPI, 0.0001)?;
    }
    Ok(())
}

/// Another program takes some of the counters, then all but one, and then all.
pub fn counters_held_by_another() -> Result<()> {
    let flags = "--interval 500ms -e instructions,instructions:u";

    // A rival group that fills the PMU is multiplexed with ours, so each counts half of the time.
    let rival = hold_counters(6, false)?;
    let rows = steady_loop(Agent::stat(flags)?, 1e9)?;
    close("coverage beside a rival", check_estimate(&rows, "instructions", 1e9)?, 0.5, 10.0)?;
    drop(rival);

    // Pinned rivals arrive later and leave one counter, which our events must learn to share.
    let agent = Agent::stat(flags)?;
    let mut rivals = hold_counters(5, true)?;
    agent.wait_intervals(2)?;
    let rows = steady_loop(agent, 1e9)?;
    close("coverage with one counter", check_estimate(&rows, "instructions:u", 1e9)?, 0.5, 20.0)?;

    // With no counter left, nothing is known, until the rivals leave.
    rivals.extend(hold_counters(1, true)?);
    let cgroup = Cgroup::fresh()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let agent = Agent::start(&mut cgmeter(&format!("run {flags} {}", receiver.flags())))?;
    Process::load(&cgroup, "loop 500000000")?.finish()?;
    receiver.endure(Mood::Accept, 2)?;
    {
        let store = &receiver.state().store;
        let series = &store.find(&cgroup.path).context("not exported")?.series;
        ensure!(!series.keys().any(|name| name.contains("instructions")), "{series:?}");
        ensure!(store.health("event.up{instructions}") == Some(0.0), "the event is reported up");
    }
    drop(rivals);
    receiver.endure(Mood::Accept, 2)?;
    Process::load(&cgroup, "loop 1000000000")?.finish()?;
    agent.stop()?;
    let store = &receiver.state().store;
    close(
        "instructions once free",
        store.total(&cgroup.path, "cgmeter.cpu.instructions"),
        1e9,
        3.0,
    )?;
    store.check()
}

/// The POWER guest opens `cache-misses` and runs it, and it stays at zero.
pub fn frozen_event() -> Result<()> {
    let stat = output(&mut cgmeter("stat --format json --duration 1s"))?.succeeded()?;
    stat.said_once(&["accepts `cache-misses` but does not count"])?;
    let rows = stat.rows()?;
    ensure!(rows.0.iter().all(|row| row.event("cache-misses").is_none()), "{}", stat.stdout);
    ensure!(rows.count("instructions") > 0.0, "instructions were withheld too");
    let report = output(&mut cgmeter("doctor"))?.succeeded()?.stdout;
    ensure!(report.contains("`cache-misses` opened but did not count"), "{report}");
    Ok(())
}

/// The CPU's model has the events of the top-down method, and its PMU keeps them at zero, as under a
/// hypervisor's filter.
pub fn filtered_events() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat("--preset topdown -e r3b,instructions")?;
    Process::load(&cgroup, "loop 200000000")?.finish()?;
    let stat = agent.stop()?;
    let rows = stat.rows()?.of(&cgroup.path);
    let row = rows.0.first().context("no row")?;
    ensure!(row.metrics.len() >= 4 && row.metrics["retiring"].is_none(), "{row:?}");
    ensure!(
        row.metrics["frontend_bound"].is_none() && row.metrics["backend_bound"].is_none(),
        "{row:?}"
    );
    ensure!(row.event("r3b").is_none() && row.event("stall_slot_backend").is_none(), "{row:?}");
    stat.said_once(&["accepts `r3b`", "`stall_slot_backend`", "does not count"])?;
    close("instructions", rows.count("instructions"), 2e8, 3.0)
}

/// A CPU is counted after it comes online, and after it goes offline and returns.
pub fn hotplug() -> Result<()> {
    let set_online = |state| host::reconfigure("/sys/devices/system/cpu/cpu1/online", state);
    let top = Cgroup::fresh()?;
    set_online("0")?;
    let agent = Agent::stat("--interval 1s -e instructions")?;
    ensure!(agent.log().contains("counting on 1 CPU"), "{}", agent.log());

    let mut loops = Vec::new();
    let mut run_loops = |phase: &str| {
        // The interval in which the CPU returned must end; the next one counts. The first to
        // be printed may have ended before that.
        agent.wait_intervals(2)?;
        let mut loads = Vec::new();
        for (cpu, length) in [(0, 3e8), (1, 5e8)] {
            let cgroup = top.child(format!("{phase}-cpu{cpu}"))?;
            loads.push(Process::load(&cgroup, &format!("loop {length} --cpu {cpu}"))?);
            loops.push((cgroup, length));
        }
        for load in loads {
            load.finish()?;
        }
        anyhow::Ok(())
    };
    set_online("1")?;
    run_loops("arrived")?;
    // The CPU returns too quickly for the agent to see it gone.
    set_online("0")?;
    set_online("1")?;
    run_loops("bounced")?;
    set_online("0")?;
    agent.wait_intervals(4)?;
    set_online("1")?;
    run_loops("returned")?;

    let rows = agent.stop()?.rows()?;
    for (Cgroup { path, .. }, length) in &loops {
        // This PMU cannot exclude the kernel, whose share depends on the emulator's speed.
        close_or_above(path, rows.of(path).count("instructions"), *length, 0.5, length / 10.0)?;
    }
    let spikes = rows.of_kind("idle").filter(|row| row.cpu_s > 2.0 * row.interval_s + 1.0);
    ensure!(spikes.0.is_empty(), "time offline was charged to idle: {:?}", spikes.0);
    Ok(())
}

/// Runs a loop of `length` instructions, stops the agent, and returns the rows of the loop.
fn steady_loop(agent: Agent, length: f64) -> Result<Rows> {
    let cgroup = Cgroup::fresh()?;
    Process::load(&cgroup, &format!("loop {length}"))?.finish()?;
    Ok(agent.stop()?.rows()?.of(&cgroup.path))
}

/// The rows of the 500 ms intervals in which the loop ran nearly throughout. There must be some.
fn full_intervals(rows: &Rows) -> Result<Rows> {
    let full = rows.filter(|row| row.cpu_s > 0.4);
    ensure!(!full.0.is_empty(), "the loop filled no interval: {:?}", rows.0);
    Ok(full)
}

/// Checks an event's total and each full interval's rate. Returns its coverage.
fn check_estimate(rows: &Rows, event: &str, expected: f64) -> Result<f64> {
    close(event, rows.count(event), expected, 3.0)?;
    for row in &full_intervals(rows)?.0 {
        let rate = row.event(event).context("absent for an interval")?.count / row.cpu_s;
        ensure!((rate * rows.cpu_s() / expected - 1.0).abs() < 0.03, "a spike in {row:?}");
    }
    Ok(rows.sum(|row| row.cpu_s * row.event(event).map_or(0.0, |count| count.coverage))
        / rows.cpu_s())
}
