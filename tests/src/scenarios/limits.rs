//! More workloads, stalls, exits or pairs than there is room for, and a pause of the agent.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use crate::agent::{Agent, Finished, Rows, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::host::{self, Steal};
use crate::load::{Process, burn};
use crate::receiver::{Protocol, Receiver};
use crate::{binary, close_or_above, wait_for, wait_until};

const CPU: &str = "cgmeter.cpu.time";

/// Cgroups below `top`, each with a process that wakes for a moment every 50 ms.
fn start_crowd(top: &Cgroup) -> Result<Process> {
    Process::load(top, &format!("crowd {} 8 50", top.dir.display()))?.ready()
}

/// Ends an agent that has been frozen.
fn thaw_and_stop(agent: Agent) -> Result<Finished> {
    agent.process.signal(Signal::CONT)?;
    agent.stop()
}

/// The one place goes to `first`, then to `second`, and back.
pub fn totals_are_exact_as_a_place_changes_hands() -> Result<()> {
    let top = Cgroup::fresh()?;
    let first = top.child("first")?;
    let second = top.child("second")?;
    let steal = Steal::start()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!("-e cs --interval 50ms --max-workloads 1 --include {}", top.path);
    let agent = Agent::start(&mut cgmeter(&format!("run {flags} {}", receiver.flags())))?;
    burn(&first, 1)?;
    receiver.wait_until("the first row", |store| store.find(&first.path).is_some())?;
    for (winner, loser) in [(&second, &first), (&first, &second)] {
        let _load = Process::load(winner, "spin --threads 4 --cpu 0")?;
        receiver.wait_until("the place to change hands", |store| {
            store.find(&loser.path).is_some_and(|resource| resource.has_ended())
        })?;
    }
    agent.stop()?;

    let store = &receiver.state().store;
    ensure!(store.find(&first.path).is_some_and(|resource| !resource.has_ended()));
    let total_s = [&first.path, &second.path, "overflow"].map(|name| store.total(name, CPU));
    // The allowance is for the moments at each process's entry and exit.
    close_or_above("cpu_s", total_s.iter().sum(), top.cpu_s()?, 2.0, steal.seconds()?)?;
    store.check()
}

pub fn why_never_takes_overflow_for_sleep() -> Result<()> {
    let top = Cgroup::fresh()?;
    let late = top.child("late")?;
    let empty = top.child("empty")?;
    let _crowd = start_crowd(&top)?;
    let flags = format!("-e cs --max-workloads 1 --include {}", top.path);
    let why = |cgroup: &Cgroup| {
        let args = format!("why {} --duration 1s --format json {flags}", cgroup.path);
        Agent::start(&mut cgmeter(&args))
    };
    let listen = format!("run --interval 100ms --listen 127.0.0.1:0 {flags}");
    let agent = Agent::start(&mut cgmeter(&listen))?;
    let of_empty = why(&empty)?;
    let of_late = why(&late)?;
    // By now the crowd has the place, and this is far too little to win it.
    sleep(Duration::from_millis(400));
    burn(&late, 1)?;

    let answer = |why: Agent| anyhow::Ok(serde_json::from_str::<Value>(&why.wait()?.stdout)?);
    let of_late = answer(of_late)?;
    ensure!(of_late["cpu_s"].as_f64() >= Some(0.001), "{of_late}");
    let summary = answer(of_empty)?["summary"].to_string();
    ensure!(summary.contains("`overflow`"), summary);
    for period in ["", "--since 1m"] {
        let ask = format!("why {} --from {} {period}", empty.path, agent.address()?);
        output(&mut cgmeter(&ask))?.refused(1, &["may be in `overflow`"])?;
    }
    Ok(())
}

/// One agent ends during the stalls, and one after them. Both are frozen until then, as if all had
/// happened within a second.
pub fn five_thousand_cgroups_stall_at_once() -> Result<()> {
    const CGROUPS: usize = 5000;
    let top = Cgroup::fresh()?;
    let frozen_agent = || {
        let agent = Agent::stat(&format!("-e cs --no-closer-look --include {}", top.path))?;
        agent.process.freeze()?;
        anyhow::Ok(agent)
    };
    let check = |agent: Agent, least_s: f64| {
        let stat = thaw_and_stop(agent)?;
        let rows = stat.rows()?.filter(|row| row.name.starts_with("member-"));
        let stalls_s = rows.0.into_iter().map(|row| Rows(vec![row]).stall_s("kernel"));
        let stalled = stalls_s.filter(|stall_s| *stall_s >= least_s).count();
        println!("{stalled} of {CGROUPS} have a stall of at least {least_s:.2} s");
        ensure!(stalled == CGROUPS && !stat.stderr.contains("stalls"), "{}", stat.stderr);
        Ok(())
    };
    let during = frozen_agent()?;
    let after = frozen_agent()?;
    let mut hang = Command::new(binary("load"));
    hang.arg("hang").arg(&top.dir).arg(CGROUPS.to_string());
    hang.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut hang = Process::spawn_in(&top, hang)?.ready()?;
    let began = Instant::now();
    sleep(Duration::from_secs(1));
    // The last parent can get to sleep a little after its child has reported.
    let least_s = || began.elapsed().as_secs_f64() / 2.0;

    let in_progress = check(during, least_s());
    let least_s = least_s();
    drop(hang.0.stdin.take());
    ensure!(hang.0.wait()?.success());
    // The cgroups go before the agent has read their rows.
    drop(top);
    check(after, least_s).and(in_progress)
}

pub fn a_flood_of_exits_hides_no_kill_and_no_wait() -> Result<()> {
    let build = Cgroup::fresh()?;
    let victim = Cgroup::metered()?;
    victim.limit_memory(24)?;
    let args = format!("why {} -e cs --duration 60s --format json", victim.path);
    let why = Agent::start(&mut cgmeter(&args))?;
    why.process.freeze()?;
    // The map holds 4,096 names. A thread's last switch can follow the next renaming, so some share one.
    Process::load(&build, "exits 12000")?.finish()?;

    // It has one long wait, behind a task that it cannot preempt.
    let waiter = Process::load(&victim, "spin-when-continued --cpu 0")?.ready()?;
    waiter.wait_for_stop()?;
    let before_s = waiter.wait_s()?;
    waiter.signal(Signal::CONT)?;
    Process::load(&build, "burn 300000 --cpu 0 --fifo 1")?.finish()?;
    waiter.freeze()?;
    let waited_s = waiter.wait_s()? - before_s;
    drop(waiter);
    Process::load(&victim, "hoard 64")?.wait_for_exit()?;
    // With the cgroup gone, only the kernel's note can tell its limit.
    drop(victim);

    let finished = thaw_and_stop(why)?;
    let answer: Value = serde_json::from_str(&finished.stdout)?;
    ensure!(answer["notes"].to_string().contains("exited processes"), "no flood: {answer}");
    ensure!(answer["oom_kills"] == 1 && answer.to_string().contains("24.0 MiB"), "{answer}");
    let longest_s = answer["wait_max_s"].as_f64().context("no longest wait")?;
    println!("the longest wait is {longest_s} s, of {waited_s} s in all");
    // A kernel that reserves some time for ordinary tasks can cut the wait in two.
    ensure!((0.1..=waited_s + 1e-6).contains(&longest_s));
    Ok(())
}

pub fn a_pause_during_a_reading_is_not_followed_by_another() -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(700);
    let top = Cgroup::fresh()?;
    let _crowd = start_crowd(&top)?;
    let agent = Agent::stat("-e cs --interval 10ms --no-closer-look")?;
    // Only a reading has a task iterator open.
    let began = Instant::now();
    loop {
        agent.process.freeze()?;
        if agent.descriptors()?.iter().any(|open| open.contains("bpf_iter")) {
            break;
        }
        agent.process.signal(Signal::CONT)?;
        ensure!(began.elapsed() < crate::PATIENCE, "it was never stopped in a reading");
        sleep(Duration::from_micros(fastrand::u64(..10_000)));
    }
    sleep(PAUSE);
    agent.process.signal(Signal::CONT)?;
    let longest_s = wait_for("the interval that has the pause", || {
        let lengths_s = agent.rows()?.0.into_iter().map(|row| row.interval_s);
        Ok(lengths_s.reduce(f64::max).filter(|longest_s| *longest_s >= PAUSE.as_secs_f64()))
    })?;
    println!("a pause of {PAUSE:?} made an interval of {longest_s} s");
    ensure!(longest_s < 2.0 * PAUSE.as_secs_f64(), "it rested for as long again");
    Ok(())
}

/// It needs over 16 CPUs online, and so many possible that each has room for under a thousand pairs.
pub fn many_cpus_have_their_own_pairs_and_count_those_evicted() -> Result<()> {
    const BPF_F_NO_COMMON_LRU: &str = "map_flags:\t0x2\n";
    const EVICTED: &str = "to keep every sample";
    host::require_guest()?;
    let top = Cgroup::fresh()?;
    let agent = Agent::stat("-e cs --interval 500ms --no-closer-look")?;
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.process.pid()))?.flatten();
    let mut infos = descriptors.flat_map(|entry| fs::read_to_string(entry.path()));
    ensure!(infos.any(|info| info.contains(BPF_F_NO_COMMON_LRU)), "the CPUs share their pairs");

    let cgroups =
        (0..60).map(|number| top.child(number.to_string())).collect::<Result<Vec<_>>>()?;
    let spin = |cgroup| Process::load(cgroup, "spin-when-continued --cpu 1")?.ready();
    let loads = cgroups.iter().map(spin).collect::<Result<Vec<_>>>()?;
    let resume = |load: &Process| load.wait_for_stop().and_then(|()| load.signal(Signal::CONT));
    loads[..2].iter().try_for_each(resume)?;
    wait_until("blame", || Ok(agent.rows()?.of(&cgroups[0].path).blame_s(&cgroups[1].path) > 0.5))?;
    ensure!(!agent.log().contains(EVICTED), "{}", agent.log());

    agent.process.freeze()?;
    loads[2..].iter().try_for_each(resume)?;
    top.wait_for_cpu(top.cpu_s()? + 4.0)?;
    drop(loads);
    agent.process.signal(Signal::CONT)?;
    agent.wait_intervals(3)?;
    let stat = agent.stop()?;
    let blamed =
        stat.rows()?.0.into_iter().flat_map(|row| row.blame).filter_map(|part| part.cgroup);
    ensure!(BTreeSet::from_iter(blamed).len() > 2, "the pairs that were kept are missing");
    stat.said_once(&[EVICTED])
}
