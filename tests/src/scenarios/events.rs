//! Events by their PMUs' own names, on each architecture's kernel.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use crate::agent::{Agent, Rows, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::receiver::{Protocol, Receiver};
use crate::task_clock::TaskClock;
use crate::{close, close_or_above, host, wait_until};

/// Arm's sysfs names, terms, a raw code, and a catalogue that the CPU's id leads to.
pub fn arm64_published_events() -> Result<()> {
    let tree = tree_for("0x00000000410fd0c0", "0x8")?;
    let names = ["inst_retired:u", "armv8_pmuv3/event=0x8,long=0/uh", "r8:uk", "from_the_tree"];
    let flags = format!("--catalog {} -e {}", tree.path().display(), names.join(","));
    let rows = run(&format!("{flags} -M per_op=cpu_cycles:u/inst_retired:u"), "loop 1000000000")?;
    // Starting a process takes some instructions of its own.
    close(names[0], rows.count(names[0]), 1e9, 0.05)?;
    close(names[1], rows.count(names[1]), 1e9, 0.05)?;
    // These two count the kernel's share as well.
    close(names[2], rows.count(names[2]), 1e9, 1.0)?;
    close(names[3], rows.count(names[3]), 1e9, 1.0)?;
    close("cycles per instruction", rows.0[0].metrics["per_op"].context("absent")?, 2.0, 0.01)
}

/// The guest has six general counters, and one for cycles.
pub fn arm64_groups_by_trial() -> Result<()> {
    let seven = "r8,r8:u,r8:k,r8:h,r8:uk,r8:uh,r8:kh";
    let plan =
        output(&mut cgmeter(&format!("events resolve --plan --format json {seven},cycles")))?;
    let groups = json_lines(&plan.succeeded()?.stdout)?;
    let sizes: Vec<_> =
        groups.iter().map(|group| group["events"].as_array().map(Vec::len)).collect();
    ensure!(sizes == [Some(7), Some(1)] && groups[0]["fit"] == "tried", "{groups:?}");

    let stat = |events: String| output(&mut cgmeter(&format!("stat --duration 10ms -e {events}")));
    stat(format!("{{{seven}}}"))?.refused(1, &["cannot count", "at once", ":W"])?;
    stat(format!("{{{seven}}}:W"))?.succeeded()?;
    stat("uops_issued.any".into())?.refused(1, &["`uops_issued.any`", "this CPU lacks it"])
}

/// All that a CPU lacks is absent, and what it has is counted.
pub fn arm64_presets() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat("--preset generic,topdown")?;
    Process::load(&cgroup, "loop 500000000")?.finish()?;
    let stat = agent.stop()?;
    stat.said_once(&["without", "`LLC-loads`", "no such counter"])?;
    stat.said_once(&["without `frontend_bound`", "no formula"])?;
    let rows = stat.rows()?.of(&cgroup.path);
    let row = rows.0.first().context("no row")?;
    ensure!(row.events["LLC-loads"].is_none() && row.metrics["retiring"].is_none(), "{row:?}");
    ensure!(row.event("alignment-faults").is_some_and(|faults| faults.count == 0.0), "{row:?}");
    close("cpu-cycles", rows.count("cpu-cycles"), 1e9, 1.0)?;
    close("ipc", row.metrics["ipc"].context("no ipc")?, 0.5, 0.1)
}

pub fn tracepoint() -> Result<()> {
    host::require_guest()?;
    let mount =
        Command::new("mount").args(["-t", "tracefs", "none", "/sys/kernel/tracing"]).status();
    ensure!(mount?.success(), "cannot mount tracefs");
    let rows = run("-e sched:sched_process_fork", "waves 5 10 10")?;
    close("threads started", rows.count("sched:sched_process_fork"), 50.0, 0.0)
}

/// POWER counts instructions as event 2, whose code is also the field `pmcxsel`.
pub fn power_published_events() -> Result<()> {
    let tree = tree_for("0x004e[[:xdigit:]]{4}", "0x2")?;
    for name in ["cpu/instructions/", "cpu/pmc=1,pmcxsel=2/", "from_the_tree"] {
        let rows =
            run(&format!("--catalog {} -e {name}", tree.path().display()), "loop 1000000000")?;
        // This PMU cannot exclude the kernel, whose share depends on the emulator's speed.
        close_or_above(name, rows.count(name), 1e9, 0.5, 1e8)?;
    }
    Ok(())
}

/// Two threads share a CPU. They stand still at both ends, so that the kernel's own accounts
/// cover the same time as ours even where a tick is long.
pub fn time_and_waits() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let load = Process::load(&cgroup, "spin --cpu 0 --threads 2")?;
    wait_until("both threads", || Ok(load.threads()?.len() == 2))?;
    load.freeze()?;
    let agent = Agent::stat("-e context-switches --interval 500ms")?;
    let cpu_s = cgroup.cpu_s()?;
    let wait_s = load.wait_s()?;
    load.signal(Signal::CONT)?;
    cgroup.wait_for_cpu(cpu_s + 3.0)?;
    load.freeze()?;
    let rows = agent.stop()?.rows()?.of(&cgroup.path);
    close("cpu_s", rows.cpu_s(), cgroup.cpu_s()? - cpu_s, 2.0)?;
    close("wait_s", rows.wait_s(), load.wait_s()? - wait_s, 2.0)?;
    let switches = rows.sum(|row| row.switches.values().sum());
    close("perf's switches", rows.count("context-switches"), switches, 2.0)
}

/// Every number passes through BPF, perf and OTLP in the machine's own byte order.
pub fn software_events_exported() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!(
        "run --interval 500ms -e minor-faults,cpu-clock -M busy=cpu-clock/1e9/cpu_time {}",
        receiver.flags()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let load = Process::load(&cgroup, "hoard 64")?;
    let process = |file| format!("/proc/{}/{file}", load.pid());
    wait_until("the hoard", || Ok(host::field(process("status"), "RssAnon:")? >= 65_536.0))?;
    load.freeze()?;
    agent.stop()?;

    let stat = fs::read_to_string(process("stat"))?;
    let faults: f64 = stat.split(' ').nth(9).context("a short stat")?.parse()?;
    let store = &receiver.state().store;
    let total = |series| store.total(&cgroup.path, series);
    // The process takes a few faults before it has entered its cgroup.
    close("minor faults", total("cgmeter.perf.events{minor-faults}"), faults, 1.0)?;
    close(
        "cpu-clock",
        total("cgmeter.perf.events{cpu-clock}") / 1e9,
        total("cgmeter.cpu.time"),
        2.0,
    )?;
    let busy =
        store.find(&cgroup.path).context("not exported")?.samples("cgmeter.perf.metric{busy}");
    ensure!(busy.iter().any(|sample| (sample.value - 1.0).abs() < 0.02), "{busy:?}");
    store.check()
}

/// Nine events need two groups, and each group's columns must land in their own places.
pub fn software_events_take_turns() -> Result<()> {
    let quiet = "cs,migrations,faults,minor-faults,major-faults,alignment-faults,emulation-faults";
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat(&format!("-e task-clock,{quiet},cpu-clock"))?;
    let on_cpu = TaskClock::of_new_children()?;
    Process::load(&cgroup, "burn 2000000")?.finish()?;
    let rows = agent.stop()?.rows()?.of(&cgroup.path);
    ensure!(rows.0.len() == 1, "{:?}", rows.0);
    for clock in ["task-clock", "cpu-clock"] {
        close(clock, rows.count(clock) / 1e9, on_cpu.seconds()?, 2.0)?;
        let coverage = rows.0[0].event(clock).context("absent")?.coverage;
        ensure!((0.2..0.8).contains(&coverage), "{clock} has a coverage of {coverage}");
    }
    let faults = rows.0[0].event("emulation-faults").context("absent")?;
    ensure!(faults.count == 0.0, "{:?}", rows.0);
    Ok(())
}

pub fn json_lines(text: &str) -> Result<Vec<Value>> {
    text.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// The one row of a load that runs to its end.
fn run(flags: &str, load: &str) -> Result<Rows> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat(flags)?;
    Process::load(&cgroup, load)?.finish()?;
    let rows = agent.stop()?.rows()?.of(&cgroup.path);
    ensure!(rows.0.len() == 1, "{:?}", rows.0);
    Ok(rows)
}

/// A tree in which only the CPUs that match `cpuid` have the event `from_the_tree`.
fn tree_for(cpuid: &str, code: &str) -> Result<tempfile::TempDir> {
    let tree = tempfile::tempdir()?;
    fs::create_dir(tree.path().join("model"))?;
    fs::write(tree.path().join("mapfile.csv"), format!("{cpuid},v1,model,core\n"))?;
    let table = format!(r#"[{{"EventName": "FROM_THE_TREE", "EventCode": "{code}"}}]"#);
    fs::write(tree.path().join("model/pipeline.json"), table)?;
    Ok(tree)
}
