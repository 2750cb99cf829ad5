//! Cgroups that come and go, outgrow the limits, or have names meant to confuse.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, Rows, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::{close_or_above, close_or_off, wait_until};
use rustix::process::Signal;

const CPU: &str = "cgmeter.cpu.time";

/// What an agent holds on to.
#[derive(Debug)]
struct Footprint {
    resident_mib: f64,
    kernel_mib: f64,
    descriptors: usize,
}

/// Starts an agent that exports to a new receiver.
pub fn export(flags: &str) -> Result<(Receiver, Agent)> {
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!("run -e cpu-clock --interval 300ms {flags} {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    Ok((receiver, agent))
}

/// `count` brief cgroups below `parent`, made from outside it.
pub fn churn(parent: &Cgroup, count: usize, burn_us: u32) -> Result<()> {
    let maker = Cgroup::fresh()?;
    Process::load(&maker, &format!("churn {} {count} {burn_us}", parent.dir.display()))?
        .finish()?;
    Ok(())
}

/// Allows for steal, and for the moments at each process's entry and exit that the agent
/// and `cpu.stat` divide differently.
pub fn check_cpu(measured_s: f64, cgroup: &Cgroup, steal: &Steal, processes: usize) -> Result<()> {
    let expected_s = cgroup.cpu_s()?;
    let edges_s = 0.005 + 1e-4 * processes as f64;
    let percent = (2.0 + 100.0 * edges_s / expected_s).round();
    close_or_above("cpu_s", measured_s, expected_s, percent, steal.seconds()?)
}

/// Holds cgroups whose processes are born in them to the README's bound on CPU time.
///
/// A reading can take steal that the scheduler has not yet seen for the running task's CPU time. The
/// task's next charge takes it off again, but a brief task may not run for long enough.
fn check_brief_cpu(measured_s: f64, parent: &Cgroup, steal: &Steal) -> Result<()> {
    const CLAIMED_PERCENT: f64 = 0.1;
    close_or_above("cpu_s", measured_s, parent.cpu_s()?, CLAIMED_PERCENT, steal.reported_s()?)
}

pub fn ten_thousand_brief_cgroups_are_all_named_and_leave_nothing_behind() -> Result<()> {
    let (receiver, agent) = export("")?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let settle = |parent: &Cgroup, count| {
        receiver.wait_until("every stale marker", |store| {
            store.below(&parent.path).filter(|resource| resource.has_ended()).count() == count
        })?;
        // The agent gives memory back once a second.
        receiver.endure(Mood::Accept, 8)?;
        anyhow::Ok(Footprint {
            resident_mib: agent.resident_mib()?,
            kernel_mib: agent.kernel_mib()?,
            descriptors: agent.descriptors()?.len(),
        })
    };
    // The first few let the allocators find their size.
    let warm_up = Cgroup::fresh()?;
    churn(&warm_up, 1000, 1000)?;
    let before = settle(&warm_up, 1000)?;
    churn(&top, 10_000, 1000)?;
    let after = settle(&top, 10_000)?;
    println!("the agent went from {before:.1?} to {after:.1?}");
    // A row for each would be 6 MiB, and an account for each 20. A sweep holds two descriptors.
    ensure!(after.resident_mib < before.resident_mib + 5.0);
    ensure!(after.kernel_mib < before.kernel_mib + 1.0);
    // A closer look holds a descriptor for each of its hooks, until it ends.
    wait_until("no more descriptors than before", || {
        Ok(agent.descriptors()?.len() <= before.descriptors + 3)
    })?;
    agent.stop()?;

    let store = &receiver.state().store;
    for resource in store.below(&top.path) {
        let samples = resource.samples(CPU);
        let [first, .., last, marker] = samples else { anyhow::bail!("too few: {samples:?}") };
        ensure!(first.value == 0.0 && last.value >= 0.0005 && marker.stale, "{samples:?}");
        ensure!(resource.get("cgmeter.workload.name").starts_with("brief-"));
    }
    let brief_s = store.below(&top.path).map(|resource| resource.total(CPU)).sum();
    check_brief_cpu(brief_s, &top, &steal)?;
    // A long stall can leave the last moment of a cgroup unnamed, which is less than any one of them used.
    let lost_s =
        store.total("unattributed", "cgmeter.host.cpu.time") + store.total("overflow", CPU);
    ensure!(lost_s < 0.0005, "{lost_s} s have no name");
    store.check()
}

pub fn a_minimum_lifetime_folds_brief_cgroups_into_their_parent() -> Result<()> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let (receiver, agent) = export("--min-lifetime 1h")?;
    churn(&top, 500, 1000)?;
    agent.stop()?;
    let store = &receiver.state().store;
    ensure!(store.below(&top.path).count() == 0, "a brief cgroup was exported");
    check_brief_cpu(store.total(&top.path, CPU), &top, &steal)?;
    store.check()
}

pub fn a_path_that_is_made_again_never_doubles_or_falls() -> Result<()> {
    let (receiver, agent) = export("")?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let path = format!("{}/again", top.path);
    // Several lives to an interval, and then pauses of every length up to a stale marker's.
    for pause in [0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 0] {
        burn(&top.child("again")?, 20)?;
        receiver.endure(Mood::Accept, pause)?;
    }
    receiver.wait_until("its end", |store| {
        store.find(&path).is_some_and(|resource| resource.has_ended())
    })?;
    agent.stop()?;
    let store = &receiver.state().store;
    check_cpu(store.total(&path, CPU), &top, &steal, 11)?;
    store.check()
}

pub fn workloads_past_the_limit_go_to_overflow() -> Result<()> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let (receiver, agent) = export(&format!("--max-workloads 3 --include {}", top.path))?;
    let cgroups = (0..8).map(|n| top.child(n.to_string())).collect::<Result<Vec<_>>>()?;
    for cgroup in &cgroups {
        burn(cgroup, 30)?;
    }
    agent.stop()?.said_once(&["overflow", "--max-workloads"])?;
    let store = &receiver.state().store;
    ensure!(
        store.below(&top.path).count() == 3 && store.health("drops{max_workloads}") >= Some(5.0)
    );
    let named_s: f64 = store.below(&top.path).map(|resource| resource.total(CPU)).sum();
    check_cpu(named_s + store.total("overflow", CPU), &top, &steal, 8)
}

pub fn a_full_map_gives_unattributed_work_until_there_is_room() -> Result<()> {
    let top = Cgroup::fresh()?;
    let existing = host::count_cgroups()?;
    let (receiver, agent) = export(&format!("--max-cgroups {}", existing + 50))?;
    let fillers = (0..100).map(|n| top.child(n.to_string())).collect::<Result<Vec<_>>>()?;
    let late = top.child("late")?;
    burn(&late, 100)?;
    receiver.wait_until("the drops", |store| store.health("drops{map_full}") > Some(0.0))?;
    drop(fillers);
    wait_until("a row to come free", || {
        burn(&late, 20)?;
        Ok(receiver.state().store.total(&late.path, CPU) > 0.0)
    })?;
    let log = agent.stop()?;
    log.said_once(&["unattributed", "--max-cgroups"])?;
    // `cgroup_mkdir` has warned of some fifty cgroups.
    ensure!(log.stderr.matches("warning: no row for new cgroup").count() == 5, "{}", log.stderr);
    log.said_once(&["leaving out the BPF programs' warnings"])?;
    let store = &receiver.state().store;
    let unattributed_s = store.total("unattributed", "cgmeter.host.cpu.time");
    ensure!(unattributed_s >= 0.1, "only {unattributed_s} s is unattributed");
    ensure!(unattributed_s + store.total(&late.path, CPU) >= 0.98 * late.cpu_s()?, "work was lost");
    Ok(())
}

pub fn a_full_ring_is_counted_and_followed_by_a_rescan() -> Result<()> {
    let (receiver, agent) = export("")?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    agent.process.freeze()?;
    for number in 0..400 {
        top.child(format!("{number:03000}"))?;
    }
    let lasting = top.child("l".repeat(3500))?;
    let brief = top.child("b".repeat(3500))?;
    burn(&lasting, 50)?;
    burn(&brief, 50)?;
    drop(brief);
    agent.process.signal(Signal::CONT)?;
    receiver.wait_until("the rescan", |store| store.find(&lasting.path).is_some())?;
    agent.stop()?.said_once(&["changed faster"])?;
    let store = &receiver.state().store;
    ensure!(store.health("drops{ring_full}") > Some(0.0));
    let unattributed_s = store.total("unattributed", "cgmeter.host.cpu.time");
    ensure!(unattributed_s >= 0.05, "only {unattributed_s} s is unattributed");
    check_cpu(store.total(&lasting.path, CPU), &lasting, &steal, 1)
}

pub fn a_filtered_cgroup_leaks_into_no_other() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let shown = top.child("shown")?;
    let steal = Steal::start()?;
    let hidden = shown.child("hidden")?;
    let agent = Agent::stat(&format!("-e cpu-clock --include {} --exclude */hidden", top.path))?;
    let spin = |cgroup| Process::load(cgroup, &format!("spin --cpu {cpu}"));
    let sibling = top.child("sibling")?;
    let loads = [spin(&hidden)?, spin(&sibling)?];
    sibling.wait_for_cpu(0.4)?;
    for load in &loads {
        load.freeze()?;
    }
    let stat = agent.stop()?;
    let rows = stat.rows()?.filter(|row| row.kind != "idle");
    ensure!(!stat.stdout.contains("hidden") && rows.0.len() == 1, "{}", stat.stdout);
    check_cpu(rows.cpu_s(), &sibling, &steal, 1)?;
    close_or_above("cpu-clock", rows.count("cpu-clock") / 1e9, rows.cpu_s(), 2.0, steal.seconds()?)
}

pub fn threads_are_charged_to_their_threaded_cgroups() -> Result<()> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let threaded = top.child("threaded")?;
    threaded.write("cgroup.type", "threaded")?;
    let agent = Agent::stat("-e cpu-clock")?;
    let load = Process::load(&top, "spin --threads 2")?;
    wait_until("both threads", || Ok(load.threads()?.len() == 2))?;
    threaded.write("cgroup.threads", load.threads()?[1])?;
    threaded.wait_for_cpu(1.5)?;
    load.freeze()?;
    let rows = agent.stop()?.rows()?;
    // The thread is charged to its old cgroup until the agent gets to run.
    let cpu_s = rows.of(&threaded.path).cpu_s();
    close_or_off("cpu_s", cpu_s, threaded.cpu_s()?, 2.0, steal.seconds()?)?;
    check_cpu(rows.of(&threaded.path).cpu_s() + rows.of(&top.path).cpu_s(), &top, &steal, 1)
}

pub fn any_name_stays_plain_text_in_every_output() -> Result<()> {
    let top = Cgroup::fresh()?;
    let stat = |format| Agent::start(&mut cgmeter(&format!("stat -e cs --format {format}")));
    let agents = [stat("json")?, stat("csv")?, stat("table")?];
    let (receiver, pusher) = export("")?;
    // The kernel refuses a newline in a name; the unit tests cover one.
    ensure!(fs::create_dir(top.dir.join("a\nb")).is_err());
    // Each name as it is made, as JSON and OTLP have it, and as CSV and the table do.
    let names: [(&[u8], &str, &str); 6] = [
        (b"a b,\"c\" 'd'", "a b,\"c\" 'd'", "a b,\"c\" 'd'"),
        (b"\x1b[2J\x07\r\t", "\x1b[2J\x07\r\t", r"\u{1b}[2J\u{7}\r\t"),
        (b"caf\xc3\xa9\xff\xfe", r"café\xff\xfe", r"café\xff\xfe"),
        (r"café\xff\xfe".as_bytes(), r"café\x5cxff\x5cxfe", r"café\x5cxff\x5cxfe"),
        ("\u{202e}x".as_bytes(), "\u{202e}x", r"\u{202e}x"),
        (b"=1+1", "=1+1", "=1+1"),
    ];
    for (name, ..) in names {
        burn(&top.child(OsStr::from_bytes(name))?, 1)?;
    }
    let mut deep = vec![top.child("deep")?];
    while let Some(last) = deep.last().filter(|last| last.path.len() < 3500) {
        deep.push(last.child("d".repeat(30))?);
    }
    let deepest = deep.last().context("no depth")?;
    burn(deepest, 1)?;
    let [json, csv, table] = agents.map(|agent| agent.stop().map(|finished| finished.stdout));
    let rows = Rows::parse(&json?)?;
    let csv = csv?;
    let table = table?;
    pusher.stop()?;

    let cells =
        csv::Reader::from_reader(csv.as_bytes()).into_records().collect::<Result<Vec<_>, _>>()?;
    let deep_name = &deepest.path[top.path.len() + 1..];
    for (exact, escaped) in names
        .map(|(_, exact, escaped)| (exact, escaped))
        .into_iter()
        .chain([(deep_name, deep_name)])
    {
        let [exact, escaped] = [exact, escaped].map(|name| format!("{}/{name}", top.path));
        ensure!(rows.of(&exact).cpu_s() > 0.0, "JSON lacks {escaped}");
        ensure!(receiver.state().store.total(&exact, CPU) > 0.0, "OTLP lacks {escaped}");
        ensure!(cells.iter().any(|row| row[1] == escaped), "CSV lacks {escaped}");
        ensure!(table.lines().any(|line| line.ends_with(&escaped)), "the table lacks {escaped}");
    }
    ensure!(cells.iter().any(|row| &row[2] == "'=1+1"), "a formula is live");
    ensure!(!(csv + &table).contains(|c: char| c.is_control() && c != '\n'));
    Ok(())
}
