//! The waits that are hardest to get right.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::Pid;

use crate::agent::{Agent, cgmeter, prompt};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin, set_fifo};
use crate::tracer::Tracer;
use crate::{close, close_or_above, host, wait_until};

/// A real-time task keeps one of lower priority off their CPU altogether.
pub fn starved_workload() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let victims = top.child("victim")?;
    let hogs = top.child("hog")?;
    let agent =
        Agent::start(&mut prompt(cgmeter("stat --format json -e cpu-clock --interval 200ms")))?;
    let victim = Process::load(&victims, &format!("spin --fifo 1 --cpu {cpu}"))?;
    victims.wait_for_cpu(0.05)?;
    let hog = Process::load(&hogs, &format!("spin --fifo 2 --cpu {cpu}"))?;
    let starved_rows =
        |agent: &Agent| anyhow::Ok(agent.rows()?.of(&victims.path).filter(|row| row.cpu_s == 0.0));
    wait_until("intervals of starvation", || Ok(starved_rows(&agent)?.0.len() >= 6))?;
    let starved = starved_rows(&agent)?;
    drop(hog);
    victims.wait_for_cpu(victims.cpu_s()? + 0.05)?;
    victim.freeze()?;
    let rows = agent.stop()?.rows()?.of(&victims.path);

    // Waits in progress are read just after an interval ends, by a varying moment.
    close("wait_s while starved", starved.wait_s(), starved.elapsed_s(), 5.0)?;
    close("wait_s in all", rows.wait_s(), victim.wait_s()?, 2.0)
}

/// Sleepers compete with spinners and are migrated as they sleep, which makes the
/// `run_delay` of Linux 6.12 and later take sleep for a wait.
pub fn unpinned_sleepers() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpus = host::cpus()?;
    let sleepers = top.child("sleepers")?;
    let spinners = top.child("spinners")?;
    let agent = Agent::stat("-e cpu-clock")?;
    let tracer = Tracer::start()?;
    let _spinners = Process::load(&spinners, &format!("spin --threads {}", 2 * cpus))?;
    let load = Process::load(&sleepers, "spin --threads 6 --burn-us 8000 --sleep-us 40000")?;
    sleepers.wait_for_cpu(1.0)?;
    // The load balancer of later kernels leaves sleepers alone, but a change of affinity does not.
    let threads = load.threads()?;
    wait_until("the sleepers to run", || {
        for &tid in &threads {
            pin(Pid::from_raw(tid.cast_signed()), fastrand::usize(..cpus))?;
        }
        Ok(sleepers.cpu_s()? >= 2.0)
    })?;
    load.freeze()?;
    let mut traced = tracer.waits_s(&threads)?;
    let rows = agent.stop()?.rows()?.of(&sleepers.path);

    let traced_s: f64 = traced.iter().sum();
    println!("schedstat is {:+.1}% from the tracer", 100.0 * (load.wait_s()? / traced_s - 1.0));
    close("wait_s", rows.wait_s(), traced_s, 5.0)?;
    close("waits", rows.sum(|row| row.waits), traced.len() as f64, 5.0)?;
    traced.sort_by(f64::total_cmp);
    let [row] = &rows.0[..] else { anyhow::bail!("expected one row") };
    for (quantile, ours) in [(0.5, row.wait_p50_s), (0.99, row.wait_p99_s)] {
        // The two may see a few waits differently, so allow for neighbouring ranks.
        let at = |quantile: f64| {
            traced[((traced.len() as f64 * quantile) as usize).min(traced.len() - 1)]
        };
        let ours = ours.unwrap_or_default();
        let range = 0.75 * at(quantile - 0.02)..1.25 * at(quantile + 0.02);
        println!("quantile {quantile}: {ours:.5} against {:.5}", at(quantile));
        ensure!(range.contains(&ours), "it is outside {range:?}");
    }
    Ok(())
}

/// The same fault, provoked at every sleep: a task that has had more than its share stays on its
/// run queue as it falls asleep, and is migrated at once.
pub fn migrated_sleepers() -> Result<()> {
    const SLEEPS: usize = 40;
    let top = Cgroup::fresh()?;
    let cpus = host::cpus()?;
    // The kernel delays the dequeue of a task only beside others of its own group.
    let sleeper = top.child("sleeper")?;
    let spinners = top.child("spinners")?;
    let agent = Agent::stat("-e cpu-clock --log-level debug")?;
    let tracer = Tracer::start()?;
    let spin = |cpu| Process::load(&spinners, &format!("spin --threads 3 --cpu {cpu}"));
    let _spinners = [spin(0)?, spin(cpus - 1)?];
    let load = Process::load(&sleeper, "spin --burn-us 2000 --sleep-us 150000 --cpu 0")?;
    // Part of this was before it entered its cgroup.
    let starting_wait_s = load.wait_s()?;
    let pid = Pid::from_raw(load.pid().cast_signed());
    let stat = format!("/proc/{}/stat", load.pid());
    let migrate = move || {
        set_fifo(1)?;
        for cpu in [cpus - 1, 0].into_iter().cycle().take(SLEEPS) {
            for state in [") R ", ") S "] {
                while !fs::read_to_string(&stat)?.contains(state) {
                    thread::sleep(Duration::from_millis(1));
                }
            }
            pin(pid, cpu)?;
        }
        anyhow::Ok(())
    };
    thread::spawn(migrate).join().unwrap()?;
    load.freeze()?;
    let traced_s: f64 = tracer.waits_s(&[load.pid()])?.iter().sum();
    let stat = agent.stop()?;

    let schedstat_s = load.wait_s()? - starting_wait_s;
    println!("schedstat is {:+.1}% from the tracer", 100.0 * (schedstat_s / traced_s - 1.0));
    for line in stat.stderr.lines().filter(|line| line.contains("run_delay")) {
        println!("{line}");
    }
    // The kernel ends a wait by the run queue's clock, which it reads before the switch is traced.
    // The difference shows where every wait is brief, as on Linux 5.15 and 6.1.
    let expected_s = traced_s.min(schedstat_s);
    // The first such sleep, of up to 0.225 s, is missed if it ends before the agent has attached its hook.
    close_or_above("wait_s", stat.rows()?.of(&sleeper.path).wait_s(), expected_s, 10.0, 0.225)
}
