//! Who is blamed for a wait, in `stat` and in the verdict of `why`. The workloads are
//! pinned, so the right answer is known by construction.

use anyhow::{Result, anyhow, ensure};
use rustix::process::Pid;
use serde_json::Value;

use crate::agent::{Agent, Rows, blame_s, cgmeter, output, prompt};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::why::without_steal;
use crate::{close, close_or_off, host, quantile, wait_until};

/// Three threads against one take CPU time 3 to 1. A fourth workload has a CPU of its own.
pub fn blame_follows_cpu_time() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let victim = top.child("victim")?;
    let heavy = top.child("heavy")?;
    let light = top.child("light")?;
    let far = top.child("far")?;
    let _loads =
        [spin(&victim, cpu, 1)?, spin(&heavy, cpu, 3)?, spin(&light, cpu, 1)?, spin(&far, 0, 1)?];
    let steal = host::Steal::start()?;
    // The ratio has a standard deviation of about 12% divided by the square root of the seconds.
    // Over 40 s, the 10% allowed is five standard deviations.
    let (all, verdict) = observe(&victim, "40s")?;

    let rows = all.of(&victim.path);
    let ran_s = |cgroup: &Cgroup| all.of(&cgroup.path).cpu_s();
    let ratio = rows.blame_s(&heavy.path) / rows.blame_s(&light.path);
    // Steal is blamed on whoever held the CPU, and the scheduler does not make up for it.
    let steal_s = steal.reported_s()?;
    close_or_off("blame, heavy to light", ratio, 3.0, 10.0, 3.0 * steal_s / ran_s(&light))?;
    // The victim wanted the CPU throughout, so it waited for all that the others ran.
    let blamed_s = rows.blame_s(&heavy.path);
    close_or_off("blame on heavy, against its CPU time", blamed_s, ran_s(&heavy), 10.0, steal_s)?;
    expect_share(&rows, &far.path, 0.0..0.02)?;
    expect_share(&rows, "unknown", 0.0..0.05)?;
    let suffered_s = all.blame_s(&heavy.path);
    close("caused_s", all.of(&heavy.path).sum(|row| row.caused_s), suffered_s, 0.5)?;
    ensure!(verdict["culprit"]["cgroup"] == *heavy.path, "{verdict}");
    expect_verdict(&verdict, "neighbour")
}

pub fn quota_alone() -> Result<()> {
    let limited = Cgroup::limited(10_000)?;
    let agent = Agent::stat("-e cpu-clock --interval 500ms")?;
    let load = spin(&limited, host::last_cpu()?, 1)?;
    check_throttled(&limited)?;
    load.freeze()?;
    // The last throttling ends with its period, and only then is it in the kernel's sum.
    agent.wait_intervals(2)?;
    let rows = agent.stop()?.rows()?.of(&limited.path);
    let sum = |field: &str| rows.sum(|row| row.quota.as_ref().map_or(0.0, |quota| quota[field]));
    let (seconds, periods) = limited.throttled()?;
    // Only an active workload has a row, so up to one period of 0.1 s can fall after the last row.
    close("throttled_s", sum("throttled_s"), seconds, 100.0 * 0.1 / seconds)?;
    close("throttled_periods", sum("throttled_periods"), periods, 101.0 / periods)?;
    close("blame on the quota, against cpu.stat", rows.blame_s("throttled"), seconds, 10.0)
}

pub fn quota_beside_a_neighbour() -> Result<()> {
    let limited = Cgroup::limited(10_000)?;
    let neighbour = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let _loads = [spin(&limited, cpu, 1)?, spin(&neighbour, cpu, 1)?];
    check_throttled(&limited)
}

/// As in a real service, threads sleep, wake on any CPU, and share one quota.
pub fn quota_on_migrating_sleepers() -> Result<()> {
    let limited = Cgroup::limited(10_000)?;
    let _load = Process::load(&limited, "spin --threads 4 --burn-us 500 --sleep-us 3000")?;
    let (rows, verdict) = observe(&limited, "2s")?;
    expect_share(&rows.of(&limited.path), "throttled", 0.7..1.01)?;
    expect_verdict(&verdict, "quota")
}

/// A task is moved back and forth between CPUs while it is throttled.
pub fn quota_across_migrations() -> Result<()> {
    let limited = Cgroup::limited(10_000)?;
    let cpus = host::cpus()?;
    let agent = Agent::stat("-e cpu-clock")?;
    let load = spin(&limited, 0, 1)?;
    wait_until("some periods", || {
        pin(Pid::from_raw(load.pid().cast_signed()), fastrand::usize(..cpus))?;
        Ok(limited.cpu_s()? > 0.3)
    })?;
    expect_share(&agent.stop()?.rows()?.of(&limited.path), "throttled", 0.6..1.01)
}

pub fn own_threads() -> Result<()> {
    let crowded = Cgroup::fresh()?;
    let _load = spin(&crowded, host::last_cpu()?, 8)?;
    let (rows, verdict) = observe(&crowded, "2s")?;
    // The rest is whatever else the machine runs on that CPU.
    expect_share(&rows.of(&crowded.path), "self", 0.75..1.01)?;
    expect_share(&rows.of(&crowded.path), "unknown", 0.0..0.05)?;
    expect_verdict(&verdict, "own_threads")
}

/// The sources make the start last a second. What tasks wait meanwhile is from before the
/// first interval, and must not turn up in it.
pub fn born_during_the_start() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let stat = "stat --format json -e cpu-clock --interval 500ms --source tasks,block";
    // These two threads make sure of some waiting, however few others are born in time.
    let elders = top.child("elders")?;
    let mut loads = vec![(spin(&elders, cpu, 2)?, elders)];
    let starting = std::thread::spawn(|| Agent::start(&mut prompt(cgmeter(stat))));
    while !starting.is_finished() && loads.len() < 20 {
        let cgroup = top.child(loads.len().to_string())?;
        loads.push((spin(&cgroup, cpu, 1)?, cgroup));
    }
    let agent = starting.join().map_err(|_| anyhow!("the start panicked"))??;
    agent.wait_intervals(2)?;
    let rows = agent.stop()?.rows()?;
    let rows =
        rows.filter(|row| row.cgroup.as_ref().is_some_and(|path| path.starts_with(&top.path)));
    let mut newborn = rows.0.iter().filter(|row| row.cgroup.as_ref() != Some(&loads[0].1.path));
    // A wait that ends while a reading is taken goes to the next interval.
    let too_long = newborn.find(|row| row.wait_s > row.interval_s + 0.2);
    ensure!(too_long.is_none(), "one thread waited longer than the interval: {too_long:?}");
    expect_share(&rows.filter(|row| row.time == rows.0[0].time), "unknown", 0.0..0.05)
}

/// The sleeper is real-time, so it is undisturbed whatever else runs.
pub fn undisturbed_sleeper() -> Result<()> {
    let sleeper = Cgroup::fresh()?;
    let _load = Process::load(&sleeper, "spin --fifo 60 --burn-us 200 --sleep-us 10000")?;
    let verdict = without_steal(|| Ok(observe(&sleeper, "2s")?.1))?;
    expect_verdict(&verdict, "none")
}

pub fn starved_throughout() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let victim = top.child("victim")?;
    let hog = top.child("hog")?;
    let _victim = Process::load(&victim, &format!("spin --fifo 1 --cpu {cpu}"))?;
    victim.wait_for_cpu(0.02)?;
    let _hog = Process::load(&hog, &format!("spin --fifo 2 --cpu {cpu}"))?;
    hog.wait_for_cpu(0.1)?;
    let (rows, verdict) = observe(&victim, "2s")?;
    // The kernel lends the CPU to ordinary tasks for a twentieth of the time.
    expect_share(&rows.of(&victim.path), &hog.path, 0.75..1.01)?;
    ensure!(verdict["cpu_s"] == 0.0 && verdict["culprit"]["cgroup"] == *hog.path, "{verdict}");
    expect_verdict(&verdict, "neighbour")
}

/// Expects that the waits of `limited` are blamed on its quota.
fn check_throttled(limited: &Cgroup) -> Result<()> {
    let (rows, verdict) = observe(limited, "2s")?;
    expect_share(&rows.of(&limited.path), "throttled", 0.7..1.01)?;
    // A CPU that stalls while it is idle makes one interval's wait unknown, and rightly.
    let waited = rows.of(&limited.path).filter(|row| row.wait_s > 0.0);
    let unknown_shares = waited.0.iter().map(|row| blame_s(&row.blame, "unknown") / row.wait_s);
    let unknown = quantile(unknown_shares.collect(), 0.5);
    println!("unknown: {:.2}% in the median interval", 100.0 * unknown);
    ensure!(unknown < 0.05, "that is 5% or more, in {:?}", rows.0);
    expect_verdict(&verdict, "quota")
}

fn spin(cgroup: &Cgroup, cpu: usize, threads: u32) -> Result<Process> {
    let load = Process::load(cgroup, &format!("spin --cpu {cpu} --threads {threads}"))?;
    cgroup.wait_for_cpu(0.02)?;
    Ok(load)
}

/// Runs `stat` for as long as `why` takes, and checks that every row's parts add up.
fn observe(subject: &Cgroup, duration: &str) -> Result<(Rows, Value)> {
    let stat = "stat --format json -e cpu-clock --interval 500ms --culprits 16";
    let agent = Agent::start(&mut prompt(cgmeter(stat)))?;
    let why = format!("why {} -e cpu-clock --format json --duration {duration}", subject.path);
    let verdict = output(&mut prompt(cgmeter(&why)))?.succeeded()?.stdout;
    let rows = agent.stop()?.rows()?;
    for row in &rows.0 {
        let sum_s: f64 = row.blame.iter().map(|part| part.seconds).sum();
        ensure!((sum_s - row.wait_s).abs() < 1e-9, "the parts do not add up in {row:?}");
    }
    Ok((rows, serde_json::from_str(&verdict)?))
}

/// Expects the share of the wait that is blamed on a cause, or on the cgroup with that path.
fn expect_share(rows: &Rows, cause: &str, allowed: std::ops::Range<f64>) -> Result<()> {
    let share = rows.blame_s(cause) / rows.wait_s();
    println!("{cause}: {:.2}% of {:.2} s", 100.0 * share, rows.wait_s());
    ensure!(allowed.contains(&share), "that is outside {allowed:?}, in {:?}", rows.0);
    Ok(())
}

fn expect_verdict(verdict: &Value, expected: &str) -> Result<()> {
    println!("{}", verdict["summary"]);
    ensure!(verdict["verdict"] == expected, "expected `{expected}` in {verdict}");
    Ok(())
}
