//! Tasks that change cgroup at awkward moments, or that the agent's iterators cannot find.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::agent::{Agent, Rows, cgmeter, output, prompt};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin, set_fifo};
use crate::{close, close_or_above, close_or_off, hook, host, wait_until};

/// A starved task passes through a cgroup that is then removed, and is killed in a third. Another
/// then waits in the first.
pub fn moved_while_starved() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let [first, second, third] = [top.child("first")?, top.child("second")?, top.child("third")?];
    let paths = [&first, &second, &third].map(|cgroup| cgroup.path.clone());
    let agent = start_agent("--interval 100ms")?;
    let spin =
        |cgroup, priority| Process::load(cgroup, &format!("spin --fifo {priority} --cpu {cpu}"));
    let starves_in = |cgroup: &Cgroup| {
        wait_until("a wait in progress", || Ok(agent.rows()?.of(&cgroup.path).wait_s() > 0.2))
    };
    let moved = spin(&first, 1)?;
    first.wait_for_cpu(0.02)?;
    let hog = spin(&top, 2)?;
    starves_in(&first)?;
    for cgroup in [&second, &third] {
        cgroup.write("cgroup.procs", moved.pid())?;
        starves_in(cgroup)?;
    }
    drop(second);
    moved.signal(Signal::KILL)?;
    drop(hog);
    moved.wait_for_exit()?;
    agent.wait_intervals(2)?;
    let before = agent.rows()?;
    let later = Process::load(&first, &format!("spin --threads 2 --cpu {cpu}"))?;
    first.wait_for_cpu(first.cpu_s()? + 0.15)?;
    later.freeze()?;
    let all = agent.stop()?.rows()?;

    // A process also waits before it has entered its cgroup, for some ticks on a busy machine.
    let outside_s = 5.0 * host::TICK_S;
    let moved_s = paths.iter().map(|path| before.of(path).wait_s()).sum();
    close_or_above("the moved task's schedstat", moved.wait_s()?, moved_s, 1.0, outside_s)?;
    let later_s = all.of(&first.path).wait_s() - before.of(&first.path).wait_s();
    close_or_above("the later task's schedstat", later.wait_s()?, later_s, 1.0, outside_s)
}

/// The threads of a process run on every CPU, and keep paying a short visit to a second cgroup.
pub fn moved_again_and_again() -> Result<()> {
    const VISITS: usize = 100;
    const VISIT_MS: u64 = 2;
    const HOME_MS: u64 = 7;
    let top = Cgroup::fresh()?;
    let cgroups = [top.child("home")?, top.child("visited")?];
    let agent = Agent::stat("-e cpu-clock")?;
    let load = Process::load(&cgroups[0], &format!("spin --threads {}", host::cpus()?))?;
    let visit = || {
        // If the mover is preempted within a move, the kernel tells of that move late.
        set_fifo(1)?;
        for _ in 0..VISITS {
            for (cgroup, ms) in cgroups.iter().rev().zip([VISIT_MS, HOME_MS]) {
                cgroup.write("cgroup.procs", load.pid())?;
                thread::sleep(Duration::from_millis(ms));
            }
        }
        anyhow::Ok(())
    };
    let missed_before = hook::missed_switches(&agent)?;
    thread::scope(|scope| scope.spawn(visit).join()).expect("the moves do not panic")?;
    load.freeze()?;
    let missed = hook::missed_switches(&agent)? - missed_before;
    let rows = agent.stop()?.rows()?;

    let both_s = cgroups.iter().map(|cgroup| rows.of(&cgroup.path).cpu_s()).sum();
    close("cpu_s of both", both_s, top.cpu_s()?, 0.1)?;
    // A thread that is moved as it waits, and whose arrival the kernel then skips, is charged to
    // the wrong cgroup until the next move.
    let off_s = host::TICK_S + (missed * HOME_MS) as f64 / 1000.0;
    for cgroup in &cgroups {
        let ours = rows.of(&cgroup.path);
        let path = &cgroup.path;
        close_or_off(&format!("{path} cpu_s"), ours.cpu_s(), cgroup.cpu_s()?, 0.1, off_s)?;
        // The list is rounded to 8 significant bits.
        close(&format!("{path} in the list of processes"), listed_cpu_s(&ours), ours.cpu_s(), 1.0)?;
    }
    Ok(())
}

/// A task that keeps a CPU which the agent never interrupts is moved twice, and its first cgroup is
/// removed.
pub fn moved_on_a_quiet_cpu() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let [first, second, third] = [top.child("first")?, top.child("second")?, top.child("third")?];
    let paths = [&first, &second, &third].map(|cgroup| cgroup.path.clone());
    // So that nothing of this test makes the quiet CPU switch.
    pin(None, 0)?;
    let agent = start_agent(&format!("--interval 200ms --quiet-cpus {cpu}"))?;
    let load = Process::load(&first, &format!("spin --cpu {cpu}"))?;
    for (from, to) in [(&first, &second), (&second, &third)] {
        from.wait_for_cpu(0.5)?;
        to.write("cgroup.procs", load.pid())?;
    }
    let first_s = first.cpu_s()?;
    drop(first);
    // Long enough for the agent to retire the first cgroup's row.
    third.wait_for_cpu(2.0)?;
    let so_far_s = agent.rows()?.of(&third.path).cpu_s();
    load.freeze()?;
    let rows = agent.stop()?.rows()?;

    ensure!(so_far_s > 1.0, "only {so_far_s} s of 2 were reported as they passed");
    for (path, cpu_s) in paths.iter().zip([first_s, second.cpu_s()?, third.cpu_s()?]) {
        close_or_off(&format!("{path} cpu_s"), rows.of(path).cpu_s(), cpu_s, 2.0, host::TICK_S)?;
    }
    let unattributed_s = rows.of_kind("unattributed").cpu_s();
    ensure!(unattributed_s <= 2.0 * host::TICK_S, "{unattributed_s} s is unattributed");
    Ok(())
}

/// A process has been reaped before the agent starts, so no iterator finds it, and has yet to make
/// its last switch. That takes a kernel with full preemption.
pub fn reaped_before_the_start() -> Result<()> {
    let parent = Cgroup::fresh()?;
    let child = Cgroup::fresh()?;
    let reap =
        format!("reap-and-spin {} --fifo 2 --cpu {}", child.dir.display(), host::last_cpu()?);
    let reaper = Process::load(&parent, &reap)?.ready()?;
    let began = Instant::now();
    let agent = start_agent("--interval 100ms")?;
    agent.wait_intervals(5)?;
    drop(reaper);
    agent.wait_intervals(2)?;
    let stat = agent.stop()?;

    ensure!(!stat.stderr.contains("warning"), "{}", stat.stderr);
    let rows = stat.rows()?;
    let wait_s = rows.of(&child.path).wait_s();
    println!("it waited {wait_s:.3} s of {:.3}", rows.elapsed_s());
    let longest_s = began.elapsed().as_secs_f64();
    ensure!((0.4..longest_s).contains(&wait_s), "that is not its wait since the start");
    Ok(())
}

/// The tasks outside the agent's PID namespace are really missed, and the log names that cause.
pub fn outside_the_pid_namespace() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let _older = Process::load(&cgroup, "spin --sleep-us 10000")?;
    let mut unshare = Command::new("unshare");
    unshare
        .args("-pf --mount-proc cgmeter stat -e cs --interval 100ms --duration 500ms".split(' '));
    output(&mut unshare)?.succeeded()?.said_once(&["are missing", "outside its PID namespace"])
}

fn start_agent(flags: &str) -> Result<Agent> {
    Agent::start(&mut prompt(cgmeter(&format!("stat --format json -e cpu-clock {flags}"))))
}

fn listed_cpu_s(rows: &Rows) -> f64 {
    rows.sum(|row| row.processes.iter().flatten().map(|process| process.cpu_s).sum())
}
