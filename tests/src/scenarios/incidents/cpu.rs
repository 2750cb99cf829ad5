//! Incidents on the run queues.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Answer, Redis, agent, ask, expect_no_culprit, run, why};
use crate::agent::{Agent, Part, blame_s, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{binary, host};

const QUOTA_FILES: [&str; 2] = ["cpu.max", "cpu.cfs_quota_us"];

/// A hog delays Redis. This also asks by a process id, about the culprit, and about the whole host.
pub fn hog_beside_redis() -> Result<()> {
    let server = Cgroup::fresh()?;
    let client = Cgroup::fresh()?;
    let hog = Cgroup::fresh()?;
    let redis = Redis::start(&server, &client, None)?;
    expect_no_culprit(&server)?.is("none", None)?;
    expect_no_culprit(&client)?.is("none", None)?;

    let load = run(&hog, &format!("spin --threads 3 --cpu {}", host::last_cpu()?))?;
    let answer =
        ask(&format!("{} --duration 2s", redis.server.pid()))?.is("neighbour", Some(&hog))?;
    answer.require("Redis", answer.0["cgroup"] == *server.path)?;
    answer
        .require("the hog's process", answer.0["culprit"]["processes"][0]["pid"] == load.pid())?;

    let of_hog = why(&hog)?;
    of_hog.require("its victim", of_hog.0["victims"][0]["cgroup"] == *server.path)?;
    of_hog.says("/next_step", &format!("To relieve {}", &server.path[1..]))?;
    let all = output(&mut agent("why --duration 2s"))?.succeeded()?.stdout;
    print!("{all}");
    let paragraphs = Vec::from_iter(all.split("\n\n"));
    let group = paragraphs.iter().find(|paragraph| paragraph.contains(&hog.path[1..]));
    ensure!(
        group.is_some_and(|group| group.contains(&server.path[1..])),
        "Redis is not under the hog"
    );
    Ok(())
}

pub fn neighbour_in_bursts() -> Result<()> {
    let victim = Cgroup::fresh()?;
    let batch = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let _victim = run(&victim, &format!("spin --cpu {cpu} --burn-us 500 --sleep-us 2000"))?;
    expect_no_culprit(&victim)?;
    let _batch = Process::load(&batch, &format!("bursts 200 2000 --fifo 1 --cpu {cpu}"))?;
    let answer =
        ask(&format!("{} --duration 4500ms", victim.path))?.is("neighbour", Some(&batch))?;
    // No quota or weight restrains a real-time task, but the victim can have the idle CPU.
    answer.says("/advice/0/setting", "affinity")?;
    let longest_s = answer.0["wait_max_s"].as_f64().unwrap_or(0.0);
    // The kernel may lend the CPU to ordinary tasks in the middle of a burst.
    answer.require("a wait as long as a burst", (0.1..0.4).contains(&longest_s))?;
    let bursts = answer.0["evidence"]["bursts"].as_array().map_or(0, Vec::len);
    answer.require("two or three bursts", (2..=3).contains(&bursts))
}

/// The guest has `isolcpus=1`, so every task is confined to CPU 0, beside a CPU that is idle.
pub fn neighbour_beside_an_isolated_cpu() -> Result<()> {
    let victim = Cgroup::controlled("cpu")?;
    let hog = Cgroup::controlled("cpu")?;
    hog.write("cpu.weight", 1000)?;
    let _victim = run(&victim, "spin --cpu 0 --burn-us 2000 --sleep-us 4000")?;
    let _hog = run(&hog, "spin --cpu 0 --threads 3")?;
    why(&victim)?.is("neighbour", Some(&hog))?.says("/advice/0/setting", "cpu.weight")
}

pub fn own_quota() -> Result<()> {
    let limited = Cgroup::controlled("cpu")?;
    let _load = run(&limited, "spin")?;
    expect_no_culprit(&limited)?.is("none", None)?;
    limited.limit_cpu(25_000)?;
    why(&limited)?
        .is("quota", None)?
        .has_limit(&limited, &QUOTA_FILES, 0.25)?
        .says("/next_step", "from 0.25 CPUs to")
}

pub fn too_many_threads() -> Result<()> {
    let crowded = Cgroup::fresh()?;
    let _load = on_two_cpus(&crowded, "spin --threads 32")?;
    why(&crowded)?.is("own_threads", None)?.says("/summary", "32 share 2 CPUs")
}

/// With a group of its own, the neighbour gets all of one CPU, and the two threads share the other.
pub fn one_cpu_taken() -> Result<()> {
    let service = Cgroup::controlled("cpu")?;
    let neighbour = Cgroup::controlled("cpu")?;
    let _service = on_two_cpus(&service, "spin --threads 2 --burn-us 20000 --sleep-us 4000")?;
    expect_no_culprit(&service)?;
    let _neighbour = run(&neighbour, "spin --cpu 1")?;
    let answer = why(&service)?.is("neighbour", Some(&neighbour))?;
    answer.require("the largest part", answer.0["blame"][0]["cgroup"] == *neighbour.path)?;
    let parts: Vec<Part> = serde_json::from_value(answer.0["blame"].clone())?;
    // In a guest the agent is in the root cgroup. Emulated, it can take a fifth of a CPU, and is rightly
    // blamed for that.
    let is_guest = host::require_guest().is_ok();
    let agent_s = if is_guest { blame_s(&parts, "/") } else { 0.0 };
    let least_share = if is_guest { 0.8 } else { 0.7 };
    let wait_s = answer.0["wait_s"].as_f64().context("no wait")?;
    let share = blame_s(&parts, &neighbour.path) / (wait_s - agent_s);
    println!("the neighbour has {share:.2} of the wait");
    // The rest is on a CPU that had just been left, and on the host behind this test and the agent.
    answer.require("most of the wait", share > least_share)
}

pub fn sidecar_burns_the_quota() -> Result<()> {
    let pod = Cgroup::limited(50_000)?;
    let app = pod.child("app")?;
    let sidecar = pod.child("sidecar")?;
    let _app = run(&app, "spin --cpu 0 --burn-us 1000 --sleep-us 10000")?;
    expect_no_culprit(&app)?;
    let _sidecar = run(&sidecar, &format!("spin --cpu {}", host::last_cpu()?))?;
    why(&app)?.is("quota", Some(&sidecar))?.has_limit(&pod, &QUOTA_FILES, 0.5)?;
    Ok(())
}

pub fn many_equal_hogs() -> Result<()> {
    let top = Cgroup::fresh()?;
    let spin = format!("spin --cpu {}", host::last_cpu()?);
    let cgroups =
        (0..13).map(|number| top.child(number.to_string())).collect::<Result<Vec<_>>>()?;
    let _loads =
        cgroups.iter().map(|cgroup| Process::load(cgroup, &spin)).collect::<Result<Vec<_>>>()?;
    why(&cgroups[0])?.is("neighbour", None)?;
    for (culprits, lines) in [(5, 5), (16, 12)] {
        let args = format!("why {} --duration 1500ms --culprits {culprits}", cgroups[0].path);
        let text = output(&mut agent(&args))?.succeeded()?.stdout;
        let mut sum = 0.0;
        let mut hogs = 0;
        for line in text.lines() {
            // A line of blame has a margin of 14 columns, a percentage, a bar and a name.
            let Some((percent, rest)) = line.get(14..).and_then(|line| line.split_once("% "))
            else {
                continue;
            };
            if rest.starts_with(['█', '░']) {
                sum += percent.trim().parse::<f64>().unwrap_or(0.0);
                // The hogs are named by numbers.
                hogs += usize::from(rest.ends_with(|last: char| last.is_ascii_digit()));
            }
        }
        // Each line is rounded.
        ensure!(
            hogs == lines && (96.0..104.0).contains(&sum),
            "{hogs} hogs, and {sum}% in all:\n{text}"
        );
    }
    Ok(())
}

/// Only in a guest is this process in the root cgroup. The culprit's processes are all brief.
pub fn busy_in_the_root() -> Result<()> {
    host::require_guest()?;
    let victim = Cgroup::fresh()?;
    let _victim = run(&victim, "spin --cpu 1")?;
    let script = format!("while :; do {} burn 30000 --cpu 1; done", binary("load").display());
    let _script = Process::spawn(Command::new("sh").args(["-c", &script]))?;
    let answer: Answer = why(&victim)?;
    let busiest = &answer.0["culprit"]["processes"][0];
    answer.require(
        "those that exited",
        answer.0["culprit"]["cgroup"] == "/"
            && busiest["comm"] == "load"
            && busiest["pid"].is_null(),
    )?;
    answer.require("no restraint on the root", answer.0["advice"][0]["cgroup"] == *victim.path)
}

/// Nothing is pinned, so many waits span a migration.
pub fn little_is_unknown() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpus = host::cpus()?;
    let works = [
        "--burn-us 2000 --sleep-us 4000",
        "--burn-us 10000 --sleep-us 10000",
        "--burn-us 500 --sleep-us 2000",
    ];
    let agent = Agent::start(&mut agent("stat --format json --interval 1s"))?;
    let mut loads = Vec::new();
    for (number, work) in works.into_iter().enumerate() {
        let cgroup = top.child(number.to_string())?;
        loads.push((run(&cgroup, &format!("spin --threads {} {work}", 2 * cpus))?, cgroup));
    }
    let began = agent.rows()?.intervals().len() + 1;
    agent.wait_intervals(8)?;
    let rows = agent.stop()?.rows()?;
    let times =
        Vec::from_iter(rows.intervals().into_iter().skip(began).map(|rows| rows[0].time.clone()));
    for (_, cgroup) in &loads {
        let rows = rows.of(&cgroup.path).filter(|row| times.contains(&row.time));
        let share = rows.blame_s("unknown") / rows.wait_s();
        println!("{}: {:.1}% of {:.1} s is unknown", cgroup.path, 100.0 * share, rows.wait_s());
        ensure!(share < 0.05, "that is 5% or more");
    }
    Ok(())
}

fn on_two_cpus(cgroup: &Cgroup, args: &str) -> Result<Process> {
    let load = run(cgroup, args)?;
    let mut two = CpuSet::new();
    two.set(0);
    two.set(1);
    for thread in load.threads()? {
        sched_setaffinity(rustix::process::Pid::from_raw(thread.cast_signed()), &two)?;
    }
    Ok(load)
}
