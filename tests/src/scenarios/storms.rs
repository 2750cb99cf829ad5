//! What stays exact, and what stays right, while nearly every switch takes the short path.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::agent::{Agent, Rows, cgmeter};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin, schedstat_wait_s};
use crate::receiver::{Protocol, Receiver};
use crate::{close, close_or_above, close_or_off, host, wait_for, wait_until};

/// A budget that even an emulator's storm is far beyond.
const TIGHT: &str = "--overhead-budget 0.25%";

/// Two processes in two cgroups, which switch to each other until they are stopped.
struct Storm {
    load: Process,
    peer_pid: i32,
    cgroups: [Cgroup; 2],
}

impl Storm {
    fn start() -> Result<Self> {
        Self::start_by(Process::load)
    }

    /// The peer's PID is `step` above the other's. That takes a guest.
    fn start_with_pids_apart(step: u32) -> Result<Self> {
        host::reconfigure("/proc/sys/kernel/pid_max", "4194304")?;
        let storm = Self::start_by(|cgroup, args| {
            let skip_pids = format!("echo $(($$ + {step} - 1)) > /proc/sys/kernel/ns_last_pid");
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("{skip_pids}; exec load {args}")]);
            Process::spawn_in(cgroup, shell)
        })?;
        ensure!(storm.peer_pid.cast_unsigned() == storm.load.pid() + step, "the PID was taken");
        Ok(storm)
    }

    fn start_by(spawn: impl FnOnce(&Cgroup, &str) -> Result<Process>) -> Result<Self> {
        let cgroups = [Cgroup::fresh()?, Cgroup::fresh()?];
        let cpu = host::last_cpu()?;
        let args = format!("ping-pong {} 2000000000 --cpu {cpu}", cgroups[1].dir.display());
        let load = spawn(&cgroups[0], &args)?;
        let procs =
            || Ok(fs::read_to_string(cgroups[1].dir.join("cgroup.procs"))?.trim().parse().ok());
        let peer_pid = wait_for("the peer", procs)?;
        cgroups[1].wait_for_cpu(0.1)?;
        Ok(Self { load, peer_pid, cgroups })
    }

    /// Stops both processes. An exit would take the full path, and so charge all that was skipped.
    fn freeze(&self) -> Result<()> {
        self.load.freeze()?;
        kill_process(Pid::from_raw(self.peer_pid).context("no peer")?, Signal::STOP)?;
        wait_until("the peer to stop", || Ok(self.of_peer("stat")?.contains(") T ")))
    }

    /// Moves the peer from a thread on the storm's CPU, so that the peer cannot be running just then.
    fn move_peer_between_runs(&self, to: &Cgroup) -> Result<()> {
        let move_peer = || {
            pin(None, host::last_cpu()?)?;
            to.write("cgroup.procs", self.peer_pid)
        };
        thread::scope(|scope| scope.spawn(move_peer).join()).expect("the move does not panic")
    }

    fn of_peer(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.peer_pid))?)
    }
}

pub fn totals_in_a_storm() -> Result<()> {
    let agent = Agent::stat(&format!("-e cpu-clock --interval 200ms {TIGHT}"))?;
    let storm = Storm::start()?;
    storm.cgroups[1].wait_for_cpu(1.0)?;
    storm.freeze()?;
    let rows = agent.stop()?.rows()?;

    // The peer was born in its cgroup, so the kernel's sums for it are the cgroup's.
    let peer = rows.of(&storm.cgroups[1].path);
    let schedstat = storm.of_peer("schedstat")?;
    let schedstat =
        schedstat.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [_, run_delay_ns, waits] = schedstat[..] else { bail!("a strange schedstat") };
    close("cpu_s", peer.cpu_s(), storm.cgroups[1].cpu_s()?, 0.001)?;
    close("wait_s", peer.wait_s(), run_delay_ns / 1e9, 0.001)?;
    close("waits", peer.sum(|row| row.waits), waits, 0.001)?;
    let status = format!("/proc/{}/status", storm.peer_pid);
    for (kind, key) in [("voluntary", "voluntary"), ("involuntary", "nonvoluntary")] {
        let expected = host::field(&status, &format!("{key}_ctxt_switches:"))?;
        let ours = peer.sum(|row| row.switches[kind]);
        println!("{kind} switches: {ours} against {expected}");
        ensure!((ours - expected).abs() <= 1e-5 * waits, "they differ");
    }
    let coverage = wait_coverage(&peer);
    println!("{:.1}% of the waits were measured", 100.0 * coverage);
    ensure!(coverage < 0.25, "the storm did not reach the budget");
    super::hosts::check_one_thread(&peer)
}

/// Two PIDs that differ only in a high bit want the same entry in the short path's cache.
pub fn colliding_pids() -> Result<()> {
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!("run -e cs --interval 1h {TIGHT} {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let storm = Storm::start_with_pids_apart(1 << 21)?;
    storm.cgroups[1].wait_for_cpu(1.0)?;
    storm.freeze()?;
    agent.stop()?;

    let store = &receiver.state().store;
    let full = store.health("switches{full}").context("no count of switches")?;
    let short = store.health("switches{short}").context("no count of switches")?;
    println!("{full} switches took the full path, {short} the short");
    // The guest's other tasks, and the waits that an emulator makes long, take the full path.
    ensure!(full < short / 4.0, "the storm escaped the budget");
    let peer = &storm.cgroups[1];
    close("cpu_s", store.total(&peer.path, "cgmeter.cpu.time"), peer.cpu_s()?, 0.001)?;
    let wait_s = schedstat_wait_s(&storm.of_peer("schedstat")?)?;
    close("wait_s", store.total(&peer.path, "cgmeter.sched.wait.time"), wait_s, 0.001)
}

/// Two agents watch one storm, so that neither's cost counts against the other.
pub fn samples_in_a_storm() -> Result<()> {
    let storm = Storm::start()?;
    let agents = [Agent::stat("-e cpu-clock")?, Agent::stat("-e cpu-clock --overhead-budget off")?];
    storm.cgroups[1].wait_for_cpu(storm.cgroups[1].cpu_s()? + 1.5)?;
    storm.freeze()?;
    let [sampled, whole] = agents.map(|agent| agent.stop()?.rows());
    let sampled = sampled?;
    let whole = whole?;
    let [first, second] = &storm.cgroups;
    for (own, other) in [(first, second), (second, first)] {
        let [sampled, whole] = [&sampled, &whole].map(|rows| rows.of(&own.path));
        ensure!(wait_coverage(&sampled) < 0.5, "the storm did not reach the budget");
        close("coverage with no budget", wait_coverage(&whole), 1.0, 1.0)?;
        let median_us = |rows: &Rows| 1e6 * rows.sum(|row| row.wait_p50_s.unwrap_or(0.0));
        // A bucket is 19% wide.
        close("the median wait, µs", median_us(&sampled), median_us(&whole), 19.5)?;
        let share = |rows: &Rows| rows.blame_s(&other.path) / rows.wait_s();
        close("the other's share of the blame", share(&sampled), share(&whole), 10.0)?;
    }
    Ok(())
}

/// A victim of many short waits has ten of 5 ms. They end on the storm's CPU, and begin there too
/// or on another.
pub fn long_waits_in_a_storm() -> Result<()> {
    let cpu = host::last_cpu()?;
    for (place, is_migrated) in
        [(format!("--cpu {cpu}"), false), (format!("--cpu 0 --migrate-to {cpu}"), true)]
    {
        let hog = Cgroup::fresh()?;
        let victim = Cgroup::fresh()?;
        let receiver = Receiver::start(Protocol::Http)?;
        let flags = format!("run -e cs --wait-buckets 4.9ms,6ms {TIGHT} {}", receiver.flags());
        let agent = Agent::start(&mut cgmeter(&flags))?;
        let _storm = Storm::start()?;
        let stat = Agent::stat(&format!("-e cs {TIGHT}"))?;
        let args = format!("plant-waits {} 10 5000 --fifo 2 {place}", victim.dir.display());
        Process::load(&hog, &args)?.finish()?;
        agent.stop()?;
        let rows = stat.stop()?.rows()?.of(&victim.path);

        let state = receiver.state();
        let exported = state.store.find(&victim.path).context("not exported")?;
        let samples = exported.samples("cgmeter.sched.wait.duration");
        let buckets = &samples.last().context("no histogram")?.buckets;
        println!("{place}: waits up to 4.9 ms, up to 6 ms and beyond: {buckets:?}");
        // A hypervisor can make any wait longer, and a short one long.
        ensure!((10..=20).contains(&(buckets[1] + buckets[2])), "ten were planted");
        ensure!(buckets[0] > 10_000, "the short waits are missing");
        ensure!(exported.total("cgmeter.sched.wait.skipped") > 1000.0, "too few were skipped");
        // What passed before a migration has no known cause.
        let unplaced_s = if is_migrated { rows.blame_s("unknown") } else { 0.0 };
        let blamed_s = rows.blame_s(&hog.path) + unplaced_s;
        close("their blame", blamed_s, rows.wait_s(), 5.0)?;
        ensure!(blamed_s >= 0.049, "that is less than the planted waits");
    }
    Ok(())
}

/// What was skipped belongs to the cgroup in which it happened, even one that is gone.
///
/// The peer is moved three times: between two runs, at any moment, and once it has stopped.
pub fn moves_in_a_storm() -> Result<()> {
    let agent = Agent::stat(&format!("-e cs {TIGHT}"))?;
    let storm = Storm::start()?;
    let steal = host::Steal::start()?;
    let second = Cgroup::fresh()?;
    let third = Cgroup::fresh()?;
    let fourth = Cgroup::fresh()?;
    storm.move_peer_between_runs(&second)?;
    second.wait_for_cpu(0.3)?;
    third.write("cgroup.procs", storm.peer_pid)?;
    third.wait_for_cpu(0.3)?;
    storm.freeze()?;
    fourth.write("cgroup.procs", storm.peer_pid)?;
    let cgroups = [&storm.cgroups[1], &second, &third];
    let paths = cgroups.map(|cgroup| cgroup.path.clone());
    let [first_s, second_s, third_s] = [cgroups[0].cpu_s()?, second.cpu_s()?, third.cpu_s()?];
    drop((second, third));
    // Long enough for the agent to retire their rows.
    thread::sleep(Duration::from_secs(2));
    let rows = agent.stop()?.rows()?;
    drop(storm);

    let ours_s = paths.map(|path| rows.of(&path).cpu_s());
    close("the first cgroup's cpu_s", ours_s[0], first_s, 0.01)?;
    close("the next two together", ours_s[1] + ours_s[2], second_s + third_s, 0.01)?;
    // A run that spans a move is charged to the old cgroup, and `cpu.stat` gives the new one the
    // time since the last tick. An emulator can make such a run last milliseconds, and report no steal.
    let spanning_run_s = host::TICK_S + steal.reported_s()?;
    close_or_above("the second cgroup's cpu_s", ours_s[1], second_s, 0.01, spanning_run_s)?;
    let strays_s = [rows.of(&fourth.path).cpu_s(), rows.of_kind("unattributed").cpu_s()];
    ensure!(strays_s == [0.0; 2], "{strays_s:?} s went to the last cgroup, and to none");
    Ok(())
}

/// The kernel starts a task's clock at its wakeup, before the switch.
pub fn brief_runs() -> Result<()> {
    let cpu = host::last_cpu()?;
    for (is_busy, budget) in [(false, "off"), (true, "off"), (false, "0.25%"), (true, "0.25%")] {
        let brief = Cgroup::fresh()?;
        let busy = Cgroup::fresh()?;
        let agent = Agent::stat(&format!("-e cpu-clock --overhead-budget {budget}"))?;
        let spin = |cgroup, args| Process::load(cgroup, &format!("spin --cpu {cpu} {args}"));
        let _busy = if is_busy { Some(spin(&busy, "--threads 1")?) } else { None };
        let load = spin(&brief, "--threads 4 --burn-us 20 --sleep-us 200")?;
        brief.wait_for_cpu(0.4)?;
        load.freeze()?;
        let rows = agent.stop()?.rows()?.of(&brief.path);
        let counted = rows.0.first().and_then(|row| row.event("cpu-clock")).context("no count")?;
        let case = format!("{}, budget {budget}", if is_busy { "busy" } else { "idle" });
        close_or_off(&format!("{case}: cpu_s"), rows.cpu_s(), brief.cpu_s()?, 0.1, host::TICK_S)?;
        let between_switches = counted.count / 1e9 / rows.cpu_s();
        println!(
            "{case}: cpu-clock is {between_switches:.3} of it, at coverage {:.3}",
            counted.coverage
        );
        // A count with coverage 1 is the counter's own advance.
        ensure!(budget != "off" || counted.coverage > 0.97, "the count was scaled");
    }
    Ok(())
}

/// The share of the waits that were measured one by one.
fn wait_coverage(rows: &Rows) -> f64 {
    rows.sum(|row| row.waits * row.wait_coverage.unwrap_or(0.0)) / rows.sum(|row| row.waits)
}
