//! Hosts that lack something, or do something hostile. These run only in guests.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;

use crate::agent::{Agent, Rows, as_nobody, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::host::{self, Steal};
use crate::load::Process;
use crate::receiver::{Mood, Protocol, Receiver};
use crate::{close, close_or_above, wait_until};

const BRIEFLY: &str = "stat --format json --duration 300ms";

pub fn no_pmu() -> Result<()> {
    let stat = output(&mut cgmeter(BRIEFLY))?.succeeded()?;
    stat.said_once(&["warning"])?;
    stat.said_once(&["`cycles`, `instructions`, `cache-misses`", "no PMU", "virtual PMU"])?;
    let rows = stat.rows()?;
    ensure!(rows.of("/").cpu_s() > 0.0, "nothing was measured");
    for row in &rows.0 {
        ensure!(row.events.len() == 3 && row.events.values().all(Option::is_none), "{row:?}");
        ensure!(row.metrics["ipc"].is_none(), "{row:?}");
    }
    output(&mut cgmeter("stat -e cycles"))?.refused(1, &["cannot count `cycles`", "no PMU"])
}

pub fn capabilities() -> Result<()> {
    let enough = CapabilitySet::BPF | CapabilitySet::PERFMON;
    let run = |capabilities, args: &str| output(&mut as_nobody(cgmeter(args), capabilities));
    run(CapabilitySet::empty(), "run")?.refused(1, &["lacks CAP_BPF and CAP_PERFMON", "sudo"])?;
    run(CapabilitySet::BPF, "run")?.refused(1, &["lacks CAP_PERFMON;"])?;

    host::reconfigure("/proc/sys/kernel/perf_event_paranoid", "2")?;
    let rows = run(enough, &format!("{BRIEFLY} -e cpu-clock"))?.succeeded()?.rows()?;
    ensure!(rows.of("/").count("cpu-clock") > 0.0 && rows.wait_s() > 0.0, "nothing was counted");

    host::reconfigure("/proc/sys/kernel/perf_event_paranoid", "3")?;
    let stat = run(enough, BRIEFLY)?.succeeded()?;
    stat.said_once(&["perf_event_paranoid is 3", "2 or less", "CAP_SYS_ADMIN"])?;
    ensure!(stat.rows()?.of("/").cpu_s() > 0.0, "nothing was measured");
    Ok(())
}

pub fn no_cgroup2() -> Result<()> {
    shell("umount /sys/fs/cgroup")?;
    refuses(&["no cgroup2 file system", "mount -t cgroup2"])?;
    shell("mount -t cgroup2 none /sys/fs/cgroup")
}

pub fn no_btf() -> Result<()> {
    refuses(&["no BTF", "CONFIG_DEBUG_INFO_BTF"])
}

pub fn old_kernel() -> Result<()> {
    refuses(&["Linux 5.10", "too old", "5.15"])
}

/// Checks that the guest's kernel refuses timed reads, which the scenarios after this one rely on.
pub fn pinned_reads() -> Result<()> {
    let report = output(&mut cgmeter("doctor -e cpu-clock"))?.succeeded()?.stdout;
    print!("{report}");
    ensure!(!report.contains("only pinned counters"), "software events harm nobody");
    ensure!(report.contains("refuses bpf_perf_event_read_value"), "this kernel allows timed reads");
    Ok(())
}

/// With memory full any allocation can wake kswapd, and doing that under the run-queue
/// lock deadlocks a machine with one CPU.
pub fn full_memory() -> Result<()> {
    const THREADS: usize = 3000;
    host::require_guest()?;
    let top = Cgroup::fresh()?;
    let hoarders = top.child("hoarder")?;
    let threads = top.child("threads")?;
    let agent = Agent::stat("-e cpu-clock")?;
    // Watermarks that lie close together wake kswapd often.
    host::reconfigure("/proc/sys/vm/watermark_scale_factor", "1")?;
    host::reconfigure("/proc/sys/vm/min_free_kbytes", "1024")?;
    let free_mib = host::field("/proc/meminfo", "MemFree:")? as usize / 1024;
    let _hoarder = Process::load(&hoarders, &format!("fill {}", free_mib + 10))?.ready()?;
    let kswapd_runs = || host::field("/proc/vmstat", "pageoutrun");
    let before = kswapd_runs()?;

    let args = format!("spin --threads {THREADS} --burn-us 0 --sleep-us 1000000000");
    let load = Process::load(&threads, &args)?;
    let status = format!("/proc/{}/status", load.pid());
    wait_until("every thread", || Ok(host::field(&status, "Threads:")? == THREADS as f64))?;
    println!("kswapd ran {} times", kswapd_runs()? - before);
    ensure!(kswapd_runs()? >= before + 10.0, "memory was not short");
    drop(load);
    let switches = agent.stop()?.rows()?.of(&threads.path).sum(|row| row.switches.values().sum());
    ensure!(switches >= THREADS as f64, "only {switches} switches were seen");
    Ok(())
}

/// The wall clock is set forward and back, and no exported point may span a step.
pub fn clock_step() -> Result<()> {
    for temporality in ["cumulative", "delta"] {
        let cgroup = Cgroup::fresh()?;
        let receiver = Receiver::start(Protocol::Http)?;
        let flags = format!(
            "run --interval 300ms -e cs --otlp-temporality {temporality} {}",
            receiver.flags()
        );
        let agent = Agent::start(&mut cgmeter(&flags))?;
        let steal = Steal::start()?;
        let load = Process::load(&cgroup, "spin")?;
        for step_s in [3600, -7200, 3600] {
            receiver.endure(Mood::Accept, 3)?;
            shell(&format!("date -s @$(($(date +%s) + {step_s})) >/dev/null"))?;
        }
        receiver.endure(Mood::Accept, 3)?;
        load.freeze()?;
        agent.stop()?;

        let state = receiver.state();
        let resource = state.store.find(&cgroup.path).context("not exported")?;
        let cpu_s = resource.total("cgmeter.cpu.time");
        close_or_above(
            &format!("{temporality} cpu_s"),
            cpu_s,
            cgroup.cpu_s()?,
            2.0,
            steal.seconds()?,
        )?;
        let samples = resource.samples("cgmeter.cpu.time");
        let times_s = || samples.iter().map(|sample| sample.time_ns as f64 / 1e9);
        let range_s = times_s().fold(0.0, f64::max) - times_s().fold(f64::MAX, f64::min);
        close("the range of times", range_s, 7200.0, 1.0)?;
        for sample in samples {
            let span_s = (sample.time_ns as f64 - sample.start_ns as f64) / 1e9;
            ensure!((0.0..600.0).contains(&span_s), "a step is inside {sample:?}");
        }
    }
    Ok(())
}

/// A static glibc cannot load the name services that a host lists, and must not try.
pub fn name_resolution() -> Result<()> {
    shell("mkdir -p /etc && echo '127.0.0.1 collector' >/etc/hosts")?;
    shell("echo 'hosts: resolve [!UNAVAIL=return] mdns4_minimal files' >/etc/nsswitch.conf")?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = receiver.flags().replace("127.0.0.1", "collector");
    output(&mut cgmeter(&format!("run --duration 100ms {flags}")))?.succeeded()?;
    receiver.state().store.check()
}

/// A CPU comes online, and a task that never switches starts on it.
pub fn late_cpu() -> Result<()> {
    let set_online = |state| host::reconfigure("/sys/devices/system/cpu/cpu1/online", state);
    let cgroup = Cgroup::fresh()?;
    set_online("0")?;
    let agent = Agent::stat("--interval 1s -e cpu-clock --interrupt-isolated-cpus")?;
    agent.wait_intervals(1)?;
    set_online("1")?;
    let load = Process::load(&cgroup, "spin --cpu 1")?;
    agent.wait_intervals(3)?;
    load.freeze()?;
    let rows = agent.stop()?.rows()?.of(&cgroup.path);
    check_one_thread(&rows)?;
    close("cpu_s", rows.cpu_s(), cgroup.cpu_s()?, 5.0)
}

/// No row of a single thread may have more CPU time than its interval. CPUs are flushed a moment
/// before an interval ends, which an emulator can stretch.
pub(super) fn check_one_thread(rows: &Rows) -> Result<()> {
    let times = Vec::from_iter(rows.0.iter().map(|row| (row.cpu_s, row.interval_s)));
    println!("CPU time and interval: {times:.3?}");
    ensure!(!times.is_empty(), "the thread has no row");
    ensure!(times.iter().all(|(cpu_s, interval_s)| *cpu_s <= interval_s + 0.1), "too much in one");
    Ok(())
}

/// The controllers are on v1, and so is all that the runtime makes. cgroup2 is only mounted.
pub fn container_only_in_v1() -> Result<()> {
    shell("mkdir /v1 && mount -t cgroup -o cpu,cpuacct none /v1")?;
    let report = output(&mut cgmeter("doctor -e cs"))?.succeeded()?.stdout;
    let warns = |line: &str| line.starts_with("WARN") && line.contains("`--cgroup-root /v1`");
    ensure!(report.lines().any(warns), "{report}");

    let container = |digit: &str| {
        let path = format!("/docker/{}", digit.repeat(64));
        shell(&format!("mkdir -p /v1{path}"))?;
        anyhow::Ok(Cgroup { dir: format!("/v1{path}").into(), path, v1_twin: None })
    };
    let agent = Agent::stat("-e cs --interval 500ms")?;
    let in_both = container("a")?;
    shell(&format!("mkdir -p /sys/fs/cgroup{}", in_both.path))?;
    let _first = Process::load(&in_both, "hoard 0")?;
    agent.wait_intervals(4)?;
    ensure!(!agent.log().contains("warning"), "{}", agent.log());
    let only_in_v1 = container("b")?;
    let _second = Process::load(&only_in_v1, "hoard 0")?;
    wait_until("the warning", || Ok(agent.log().contains("--cgroup-root")))?;
    agent.stop()?.said_once(&["only in cgroup v1", "`--cgroup-root /v1`"])
}

/// Both `run` and `doctor` must give this cause and remedy.
pub(super) fn refuses(words: &[&str]) -> Result<()> {
    output(&mut cgmeter("run"))?.refused(1, words)?;
    let doctor = output(&mut cgmeter("doctor"))?;
    let says =
        |line: &str| line.starts_with("FAIL") && words.iter().all(|word| line.contains(word));
    ensure!(
        doctor.status.code() == Some(1) && doctor.stdout.lines().any(says),
        "{}",
        doctor.stdout
    );
    Ok(())
}

/// Runs a script that changes the machine, which only a guest may do.
pub(super) fn shell(script: &str) -> Result<()> {
    host::require_guest()?;
    ensure!(Command::new("sh").args(["-c", script]).status()?.success(), "`{script}` failed");
    Ok(())
}
