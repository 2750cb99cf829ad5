//! CPU time, waits and switches, against the kernel's own accounts.

use anyhow::{Result, ensure};

use crate::agent::{Agent, cgmeter, prompt};
use crate::cgroup::Cgroup;
use crate::host::{self, Steal};
use crate::load::Process;
use crate::{close, close_or_above, close_or_off, wait_until};

/// Contending, sleeping and many-threaded workloads share one CPU.
pub fn agrees_with_the_kernel() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let agent = Agent::stat("-e cpu-clock,context-switches --interval 500ms")?;
    let steal = Steal::start()?;
    let mut workloads = Vec::new();
    let interrupt_s = host::interrupt_s()?;
    for (name, args) in [
        ("contending", "--threads 3"),
        ("sleeping", "--threads 4 --burn-us 20000 --sleep-us 40000"),
        ("threaded", "--threads 16"),
    ] {
        let cgroup = top.child(name)?;
        workloads.push((Process::load(&cgroup, &format!("spin --cpu {cpu} {args}"))?, cgroup));
    }
    for (_, cgroup) in &workloads {
        cgroup.wait_for_cpu(1.5)?;
    }
    for (load, _) in &workloads {
        load.freeze()?;
    }
    let rows = agent.stop()?.rows()?;
    // `cpu-clock` includes steal and interrupts, which CPU time can leave out.
    let taken_s = steal.seconds()? + host::interrupt_s()? - interrupt_s;

    // An emulator that loses its own CPU reports no steal, and can stall on either side of a switch.
    // The bounds for a real kernel are the README's.
    let is_emulated = host::require_guest().is_ok();
    let clock_percent = if is_emulated { 5.0 } else { 1.0 };
    let wait_percent = if is_emulated { 2.0 } else { 0.1 };
    for (load, cgroup) in &workloads {
        let ours = rows.of(&cgroup.path);
        let path = &cgroup.path;
        close_or_off(&format!("{path} cpu_s"), ours.cpu_s(), cgroup.cpu_s()?, 0.1, host::TICK_S)?;
        close(&format!("{path} wait_s"), ours.wait_s(), load.wait_s()?, wait_percent)?;
        let clock_s = ours.count("cpu-clock") / 1e9;
        close_or_above(
            &format!("{path} cpu-clock"),
            clock_s,
            ours.cpu_s(),
            clock_percent,
            taken_s,
        )?;
        for (kind, key) in [("voluntary", "voluntary"), ("involuntary", "nonvoluntary")] {
            let expected = load.status_sum(&format!("{key}_ctxt_switches:"))?;
            // The process may switch a few times before it has entered its cgroup.
            let missing = expected - ours.sum(|row| row.switches[kind]);
            ensure!((0.0..=8.0).contains(&missing), "{path} lacks {missing} {kind} switches");
        }
    }
    let capacity_s = host::cpus()? as f64 * rows.elapsed_s();
    close("cpu-clock of every row", rows.count("cpu-clock") / 1e9, capacity_s, 0.5)?;
    close_or_above(
        "CPUs × time, against cpu_s of every row",
        capacity_s,
        rows.cpu_s(),
        0.5,
        taken_s,
    )?;
    let unattributed_s = rows.of_kind("unattributed").cpu_s();
    ensure!(unattributed_s == 0.0, "{unattributed_s} s is unattributed");
    Ok(())
}

/// A task that keeps its CPU for whole intervals is still reported in each of them.
pub fn never_switching_task() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let _load = Process::load(&cgroup, &format!("spin --fifo 1 --cpu {}", host::last_cpu()?))?;
    cgroup.wait_for_cpu(0.05)?;
    let steal = Steal::start()?;
    let agent =
        Agent::start(&mut prompt(cgmeter("stat --format json -e cpu-clock --interval 100ms")))?;
    // The kernel takes the CPU from a real-time task once a second, for others' sake.
    let rows_with_no_switch = |agent: &Agent| {
        let rows = agent.rows()?.of(&cgroup.path);
        anyhow::Ok(rows.filter(|row| row.switches.values().sum::<f64>() + row.wait_s == 0.0))
    };
    wait_until("intervals with no switch", || Ok(rows_with_no_switch(&agent)?.0.len() >= 8))?;
    let undisturbed = rows_with_no_switch(&agent)?;
    let rows = agent.stop()?.rows()?;

    ensure!(rows.of(&cgroup.path).0.len() == rows.intervals().len(), "an interval lacks the task");
    // An interval ends a moment after its CPUs are flushed, which a hypervisor can stretch.
    let mut shares: Vec<_> = undisturbed.0.iter().map(|row| row.cpu_s / row.interval_s).collect();
    shares.sort_by(f64::total_cmp);
    let median = shares[shares.len() / 2];
    let steal_s = steal.reported_s()?;
    close_or_off("the median share of an interval", median, 1.0, 2.0, steal_s / rows.elapsed_s())?;
    let clock_s = undisturbed.count("cpu-clock") / 1e9;
    close_or_above("cpu-clock", clock_s, undisturbed.cpu_s(), 1.0, steal_s)
}

/// A task that never switches is moved along a row of cgroups by someone else.
pub fn moved_task() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cgroups = [top.child("a")?, top.child("b")?, top.child("c")?, top.child("d")?];
    let agent = Agent::start(&mut prompt(cgmeter("stat --format json -e cpu-clock")))?;
    let steal = Steal::start()?;
    let load =
        Process::load(&cgroups[0], &format!("spin --round-robin --cpu {}", host::last_cpu()?))?;
    for (cgroup, seconds) in cgroups.iter().zip([0.1, 0.2, 0.1, 0.2]) {
        cgroup.write("cgroup.procs", load.pid())?;
        cgroup.wait_for_cpu(seconds)?;
    }
    load.freeze()?;
    let rows = agent.stop()?.rows()?;
    let steal_s = steal.reported_s()?;
    for cgroup in &cgroups {
        let off_s = rows.of(&cgroup.path).cpu_s() - cgroup.cpu_s()?;
        println!("{} is off by {:.1} ms", cgroup.path, off_s * 1e3);
        ensure!(off_s.abs() <= 0.020 + steal_s, "more than 20 ms and {steal_s} s of steal");
    }
    Ok(())
}

/// Threads, and then their process, end long before the only reading.
pub fn exiting_tasks() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat("-e cpu-clock")?;
    let steal = Steal::start()?;
    let load = Process::load(&cgroup, &format!("waves 4 6 30000 --cpu {}", host::last_cpu()?))?;
    let wait_s = load.finish()?.parse()?;
    let cpu_s = cgroup.cpu_s()?;
    let path = cgroup.path.clone();
    drop(cgroup);
    let rows = agent.stop()?.rows()?.of(&path);
    close_or_above("cpu_s", rows.cpu_s(), cpu_s, 2.0, steal.seconds()?)?;
    // A thread can wait once more between reading its `schedstat` and ending.
    close_or_above("wait_s", rows.wait_s(), wait_s, 2.0, 0.1 * wait_s)
}
