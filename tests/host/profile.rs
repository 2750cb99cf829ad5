//! The VM profile: its file, its export, and the sources that need no VM.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::profile::{self, Profile};
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::taskstats::Taskstats;
use cgmeter_tests::{close, wait_until};
use rustix::process::Signal;

/// Every source but `libvirt` and `resctrl`, which would look for those of the machine itself.
const LOCAL_SOURCES: &str = "--source tasks,cgroup,block,network";

/// The columns that say which interval and workload a row is about.
const KEY_COLUMNS: usize = 3;
/// The columns of a workload's own figures. `--with-others` adds as many again.
const FIGURE_COLUMNS: usize = 103;
/// The columns that `--with-coverage` adds.
const COVERAGE_COLUMNS: usize = 41;

pub fn the_file_is_whole_and_described_even_if_the_agent_is_killed() -> Result<()> {
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let cgroups = [top.child("a")?, top.child("b")?, top.child("c")?];
    let spin =
        |(n, cgroup)| Process::load(cgroup, &format!("spin --burn-us {n}00 --sleep-us 5000"));
    let _loads = (1..).zip(&cgroups).map(spin).collect::<Result<Vec<_>>>()?;
    let file = dir.path().join("run.csv");
    let path = &top.path;
    for signal in [Signal::INT, Signal::KILL] {
        let flags = format!(
            "{LOCAL_SOURCES} --with-others --with-coverage --include {path} --interval 200ms"
        );
        let agent = profile::start(&format!("{flags} -o {}", file.display()))?;
        wait_until("rows", || Ok(fs::read_to_string(&file)?.lines().count() > 12))?;
        agent.process.signal(signal)?;
        agent.wait()?;
        Profile::parse(&fs::read_to_string(&file)?)?;
    }

    let profile = Profile::parse(&fs::read_to_string(&file)?)?;
    let (own, rest) = profile.header[KEY_COLUMNS..].split_at(FIGURE_COLUMNS);
    let (others, coverage) = rest.split_at(FIGURE_COLUMNS);
    ensure!(own.iter().map(|name| format!("{name}_oth")).eq(others.iter().cloned()));
    ensure!(coverage.iter().filter(|name| name.ends_with("_coverage")).count() == COVERAGE_COLUMNS);
    ensure!(coverage[0] == "cache-misses_coverage", "a released column has moved");
    let names: HashSet<_> = profile.header.iter().collect();
    ensure!(names.len() == KEY_COLUMNS + 2 * FIGURE_COLUMNS + COVERAGE_COLUMNS, "names repeat");

    // For the workload `a`, the others are `b` and `c`.
    let a = profile.of(&cgroups[0].path)?;
    let b = profile.of(&cgroups[1].path)?;
    let c = profile.of(&cgroups[2].path)?;
    let sum_of_others = |figure: &dyn Fn(&Profile) -> f64| figure(&b) + figure(&c);
    let cpu_ns = sum_of_others(&|rows| rows.sum("CPUTime").unwrap_or(0.0));
    close("others' time", a.sum("CPUTime_oth").unwrap_or(0.0), cpu_ns, 0.0)?;
    let run_ns = sum_of_others(&|rows| rows.total("AvgCpuVirtual(ns)", "DeltaCpuCount"));
    close("others' runs", a.total("AvgCpuVirtual(ns)_oth", "DeltaCpuCount_oth"), run_ns, 1e-6)?;

    let described: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.path().join("run.csv.json"))?)?;
    let columns = described["columns"].as_array().context("no columns")?;
    ensure!(columns.iter().map(|column| &column["name"]).eq(&profile.header), "{described}");
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    ensure!(described["host"]["kernel"] == kernel.trim() && described["interval_s"] == 0.2);
    Ok(())
}

pub fn the_facts_are_exported_exactly_across_an_outage() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let dir = tempfile::tempdir()?;
    let absent = format!("--libvirt-socket {0}/none --resctrl-root {0}", dir.path().display());
    let flags = format!("run --preset vm-profile --interval 200ms {absent} {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let load = Process::load(&cgroup, "spin --sleep-us 1000")?;
    for mood in [Mood::Accept, Mood::Down, Mood::Accept] {
        receiver.endure(mood, 3)?;
    }
    cgroup.wait_for_cpu(1.0)?;
    load.freeze()?;
    let finished = agent.stop()?;
    finished.said_once(&["without the source `libvirt`", "--libvirt-socket"])?;
    finished.said_once(&["without the source `resctrl`", "mount -t resctrl"])?;

    let state = receiver.state();
    let stats = Taskstats::of(load.pid())?;
    let total = |series| state.store.total(&cgroup.path, series);
    // The load's first runs can come before it enters the cgroup.
    close("runs", total("cgmeter.task.runs"), stats.get(Taskstats::CPU_COUNT), 1.0)?;
    let run_s = stats.get(Taskstats::CPU_RUN_VIRTUAL) / 1e9;
    close("run time", total("cgmeter.task.run.time{virtual}"), run_s, 1.0)?;
    let up = ["block", "libvirt"].map(|name| state.store.health(&format!("source.up{{{name}}}")));
    ensure!(up == [Some(1.0), Some(0.0)], "the sources' states are {up:?}");
    state.store.check()
}

pub fn the_sources_hook_nothing_unless_asked_and_never_the_scheduler() -> Result<()> {
    let hooks = |flags| {
        let agent = Agent::stat(flags)?;
        agent.hooks()
    };
    let plain = hooks("")?;
    ensure!(hooks("--source cgroup,network")? == plain);
    // The other two sources add the exit hook and three block hooks.
    ensure!(hooks(LOCAL_SOURCES)? == plain + 4);
    Ok(())
}

pub fn resctrl_groups_are_read_and_ours_are_made_and_removed() -> Result<()> {
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let root = dir.path();
    let cgroups = [top.child("a")?, top.child("b")?, top.child("c")?];
    let sleep = |cgroup| Process::load(cgroup, "hoard 0");
    let loads = cgroups.iter().map(sleep).collect::<Result<Vec<_>>>()?;
    let theirs = root.join("mon_groups/theirs");
    // There are ids for the default group, for another program's, and for one of the agent's.
    put(&root.join("info/L3_MON/num_rmids"), "3")?;
    put(&theirs.join("tasks"), &loads[0].pid().to_string())?;
    let set_counter = |group: &Path, event: &str, value: &str| {
        for cache in 0..2 {
            put(&group.join(format!("mon_data/mon_L3_0{cache}/{event}")), value)?;
        }
        anyhow::Ok(())
    };
    for event in ["llc_occupancy", "mbm_local_bytes", "mbm_total_bytes"] {
        set_counter(&theirs, event, "0")?;
    }

    let flags = format!("--source resctrl --resctrl-create --resctrl-root {}", root.display());
    let agent = profile::start(&format!("{flags} --include {} --interval 100ms", top.path))?;
    let our_groups = || {
        let groups = fs::read_dir(root.join("mon_groups"))?.flatten().map(|entry| entry.path());
        anyhow::Ok(groups.filter(|group| *group != theirs).collect::<Vec<_>>())
    };
    let ours = our_groups()?.pop().context("no group was made")?;
    ensure!(fs::read_to_string(ours.join("tasks"))? == format!("{}\n", loads[1].pid()));
    set_counter(&ours, "llc_occupancy", "4096")?;
    set_counter(&theirs, "llc_occupancy", "Unavailable")?;
    let changes = [("total", "Unavailable"), ("local", "3145728"), ("total", "4194304")];
    for (traffic, bytes) in changes {
        set_counter(&theirs, &format!("mbm_{traffic}_bytes"), bytes)?;
        profile::wait_for_interval(&agent)?;
    }
    let finished = agent.stop()?;
    finished.said_once(&["`resctrl` is incomplete", "no monitoring id left"])?;
    ensure!(our_groups()?.is_empty() && theirs.exists(), "the wrong groups remain");

    let profile = Profile::parse(&finished.stdout)?;
    let in_theirs = profile.of(&cgroups[0].path)?;
    let in_ours = profile.of(&cgroups[1].path)?;
    // Each figure is the sum over two caches.
    ensure!(in_theirs.sum("LBW(MB)") == Some(6.0), "{:?}", in_theirs.rows);
    ensure!(in_theirs.sum("RBW(MB)") == Some(2.0), "{:?}", in_theirs.rows);
    ensure!(in_theirs.last("LLCOccupancy(KB)").is_none());
    ensure!(in_ours.last("LLCOccupancy(KB)") == Some(8.0));
    Ok(())
}

pub fn options_that_would_do_nothing_are_refused() -> Result<()> {
    let check = |args, words: &[&str]| output(&mut cgmeter(args))?.refused(2, words);
    check("stat --with-others --format csv", &["--with-others", "--preset vm-profile"])?;
    check("stat --with-coverage --preset vm-profile", &["--format csv"])?;
    check("run --resctrl-create", &["--resctrl-create", "--source"])?;
    check("run --source tasks --proc-root /dev/null", &["--proc-root", "not a directory"])
}

/// Replaces a file in one step, so that no reader sees it half written, as with the kernel's files.
fn put(path: &Path, line: &str) -> Result<()> {
    fs::create_dir_all(path.parent().context("no folder")?)?;
    let draft = path.with_extension("draft");
    fs::write(&draft, format!("{line}\n"))?;
    Ok(fs::rename(draft, path)?)
}
