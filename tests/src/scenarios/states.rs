//! How workloads are set up, and the states of their tasks, as `stat` reports them. Each scenario uses
//! a controller wherever it is mounted, on cgroup v1 or v2.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use super::json_lines;
use crate::agent::{Agent, as_nobody, cgmeter, output, prompt};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{binary, close, close_or_off, host, wait_for, wait_until};

/// It runs now and then, so that it has a row in every interval and disturbs no other test.
const LIGHT_LOAD: &str = "spin --burn-us 50 --sleep-us 10000";

/// The scenarios that follow in the guest have these controllers on cgroup v1.
pub fn with_v1_freezer_and_limits() -> Result<()> {
    host::require_guest()?;
    let script = "for c in freezer pids cpu cpuset; do \
        mkdir /tmp/$c && mount -t cgroup -o $c none /tmp/$c || exit 1; done";
    output(Command::new("sh").args(["-c", script]))?.succeeded().map(drop)
}

pub fn weights_and_cpusets_are_followed() -> Result<()> {
    let pod = Cgroup::controlled("cpu")?;
    let app = child_with(&pod, "app", "cpu")?;
    let pinned = Cgroup::controlled("cpuset")?;
    let elsewhere = Cgroup::fresh()?;
    let is_v1 = pod.v1_twin.is_some();
    let weight_file = if is_v1 { "cpu.shares" } else { "cpu.weight" };
    set(&pod, weight_file, 250)?;
    set(&app, weight_file, 7)?;
    let cpu = host::last_cpu()?;
    set(&pinned, "cpuset.cpus", cpu)?;
    set(&pinned, "cpuset.mems", 0)?;
    let agent = stat(&[&pod, &pinned, &elsewhere])?;

    let weighted = Process::load(&app, LIGHT_LOAD)?;
    // On a hybrid host, its workload then has another path than its group of `cpu` has.
    let workload = if is_v1 { &elsewhere } else { &app };
    workload.write("cgroup.procs", weighted.pid())?;
    let _confined = Process::load(&pinned, LIGHT_LOAD)?;
    let affine = pod.child("affine")?;
    let affine_load = Process::load(&affine, &format!("{LIGHT_LOAD} --cpu {cpu}"))?;
    let pid = rustix::process::Pid::from_child(&affine_load.0);
    rustix::process::setpriority_process(Some(pid), 5)?;

    let groups = |pod_weight| {
        json!([
            { "cgroup": pod.path, "weight": pod_weight, "idle": false },
            { "cgroup": app.path, "weight": 7, "idle": false },
        ])
    };
    let row = row_where(&agent, workload, |row| row["setup"]["cpu_groups"] == groups(250))?;
    ensure!(row["setup"]["age_s"].is_null(), "it is older than the agent: {row}");
    let row = row_where(&agent, &pinned, |row| row["setup"]["cpus"] == json!([cpu]))?;
    ensure!(row["setup"]["cpuset"] == pinned.path, "{row}");
    let row = row_where(&agent, &affine, |row| {
        row["setup"]["cpus"] == json!([cpu]) && row["setup"]["nice"] == 5
    })?;
    ensure!(row["setup"]["cpuset"].is_null() && row["setup"]["age_s"].is_number(), "{row}");

    set(&pod, weight_file, 30)?;
    row_where(&agent, workload, |row| row["setup"]["cpu_groups"] == groups(30))?;
    set(&app, "cpu.idle", 1)?;
    row_where(&agent, workload, |row| row["setup"]["cpu_groups"][1]["idle"] == true)?;
    agent.stop().map(drop)
}

/// The agent is in a PID namespace, beside a process that has its name and ends within the interval.
pub fn the_agent_and_policies_are_told_apart() -> Result<()> {
    let own = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let namesake = dir.path().join("cgmeter");
    std::os::unix::fs::symlink(binary("load"), &namesake)?;
    let mut unshare = Command::new("unshare");
    unshare.args(["-pf", "--mount-proc"]).arg(binary("cgmeter"));
    unshare.args(["stat", "--format", "json", "-e", "cs", "--include", &own.path, "-o"]);
    let printed = dir.path().join("rows");
    let script = format!("{0} burn 40000; {0} burn 20000 --idle", namesake.display());
    unshare.arg(&printed).args(["--", "sh", "-c", &script]);
    output(crate::load::enter(&own, &mut unshare)?)?.succeeded()?;

    let rows = rows_of(&fs::read_to_string(printed)?, &own)?;
    let agent_s = sum(&rows, "/tasks/agent_cpu_s");
    let others_s = sum(&rows, "/cpu_s") - agent_s;
    println!("the agent used {agent_s} s, and the others {others_s} s");
    ensure!(agent_s > 0.0 && others_s >= 0.06, "{rows:?}");
    let idle_s = sum(&rows, "/tasks/idle_policy_s");
    // At least the first process's 40 ms are under the normal policy, less 1 ms for rounding.
    let most_s = others_s + sum(&rows, "/wait_s") - 0.039;
    ensure!((0.0199..=most_s).contains(&idle_s), "{idle_s} s under SCHED_IDLE: {rows:?}");
    Ok(())
}

/// All are paused before the agent starts.
pub fn paused_workloads_have_rows() -> Result<()> {
    let top = Cgroup::fresh()?;
    let pod = top.child("pod")?;
    let [frozen, stopped, partly] =
        [pod.child("app")?, top.child("stopped")?, top.child("partly")?];
    let sleepers = |cgroup| Process::load(cgroup, "start-threads 2 --stay")?.ready();
    let _frozen = sleepers(&frozen)?;
    pod.write("cgroup.freeze", 1)?;
    wait_until("the freezer", || Ok(host::field(pod.dir.join("cgroup.events"), "frozen")? == 1.0))?;
    let stopped_load = sleepers(&stopped)?;
    stopped_load.freeze()?;
    let _awake = sleepers(&partly)?;
    let mut job = Command::new(binary("load"));
    // The kernel discards SIGTSTP for a process group that has no parent in its session.
    std::os::unix::process::CommandExt::process_group(&mut job, 0);
    job.args(["start-threads", "0", "--stay"]).stdout(Stdio::piped());
    let job = Process::spawn_in(&partly, job)?.ready()?;
    job.signal(Signal::TSTP)?;
    job.wait_for_stop()?;
    let traced = top.child("traced")?;
    let tracee = Process::load(&traced, "start-threads 0 --stay")?.ready()?;
    // SAFETY: this request takes no pointer.
    let attached = unsafe { libc::ptrace(libc::PTRACE_ATTACH, tracee.pid(), 0_usize, 0_usize) };
    ensure!(attached == 0, "cannot trace: {}", std::io::Error::last_os_error());

    let agent = stat(&[&top])?;
    for (cgroup, by, threads) in [
        (&frozen, "freezer_v2", 3),
        (&stopped, "sigstop", 3),
        (&partly, "job_control", 1),
        (&traced, "tracer", 1),
    ] {
        let is_paused_throughout = |row: &Value| row["paused_s"] == row["interval_s"];
        let row = row_where(&agent, cgroup, is_paused_throughout)?;
        let pause = &row["tasks"]["pause"];
        ensure!(pause["by"] == by && pause["threads"] == threads, "{row}");
        ensure!((pause["cpu_share"] == 1.0) == (cgroup.path != partly.path), "{row}");
    }
    stopped_load.signal(Signal::CONT)?;
    row_where(&agent, &stopped, |row| row["paused_s"] == 0.0)?;
    let printed = agent.stop()?.stdout;
    let rows = rows_of(&printed, &frozen)?;
    let times = json_lines(&printed)?.into_iter().map(|row| row["time"].to_string());
    let intervals = std::collections::HashSet::<String>::from_iter(times).len();
    ensure!(rows.len() == intervals, "it has a row in {} of {intervals} intervals", rows.len());
    Ok(())
}

/// One process is frozen in the middle of a stall, as the parent of a `vfork`, and one in its sleep.
pub fn the_v1_freezer_pauses_and_does_not_stall() -> Result<()> {
    let top = Cgroup::controlled("freezer")?;
    ensure!(top.v1_twin.is_some(), "it needs the freezer of cgroup v1");
    let asleep = top.child("asleep")?;
    let _asleep = Process::load(&asleep, "start-threads 2 --stay")?.ready()?;
    let mut hang = Command::new(binary("load"));
    hang.arg("hang").arg(&top.dir).arg("1").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut hang = Process::spawn_in(&top, hang)?.ready()?;
    let agent = stat(&[&top])?;
    let is_stalled = |row: &&Value| row["stalls"][0]["resource"] == "kernel";
    let stalled = wait_for("the stall", || {
        let is_below = |row: &&Value| row["cgroup"] != top.path && row["cgroup"] != asleep.path;
        Ok(json_lines(&agent.printed())?.iter().filter(is_below).find(is_stalled).cloned())
    })?;

    let _thaw = Thaw(&top);
    set(&top, "freezer.state", "FROZEN")?;
    for path in [json!(asleep.path), stalled["cgroup"].clone()] {
        let rows = wait_for("three rows with a pause", || {
            let mut rows = json_lines(&agent.printed())?;
            rows.retain(|row| row["cgroup"] == path && row["tasks"]["pause"]["by"] == "freezer_v1");
            Ok((rows.len() >= 3).then_some(rows))
        })?;
        let row = &rows[2];
        ensure!(row["paused_s"] == row["interval_s"] && row["stalls"] == json!([]), "{row}");
    }
    set(&top, "freezer.state", "THAWED")?;
    drop(hang.0.stdin.take());
    hang.0.wait()?;
    let mut rows = json_lines(&agent.stop()?.stdout)?;
    rows.retain(|row| row["cgroup"] == stalled["cgroup"]);
    for row in rows {
        let stalled_s = row["stalls"][0]["seconds"].as_f64().unwrap_or(0.0);
        // A stall that went on through the pause would be charged at once, and last three intervals.
        let is_after_pause = row["paused_s"] == 0.0;
        let most_s = 2.0 * row["interval_s"].as_f64().context("no interval")? + 0.1;
        ensure!(!is_after_pause || stalled_s < most_s, "{row}");
    }
    Ok(())
}

pub fn deaths_are_counted_once() -> Result<()> {
    const CRASHES: u32 = 3;
    let top = Cgroup::fresh()?;
    let agent = stat(&[&top])?;
    let mut cpu_s = 0.0;
    for _ in 0..CRASHES {
        let service = top.child("service")?;
        Process::load(&service, "abort 4 5000")?.0.wait()?;
        cpu_s += service.cpu_s()?;
    }
    let script = top.child("script")?;
    let mut shell = Command::new("sh");
    shell.args(["-c", "for i in 1 2 3 4 5; do (exit 3); (exit 0); done"]);
    Process::spawn_in(&script, shell)?.0.wait()?;
    let deaths = |printed: &str, name: &str| {
        let mut rows = json_lines(printed)?;
        rows.retain(|row| row["cgroup"] == format!("{}/{name}", top.path));
        let all = rows.iter().flat_map(|row| row["tasks"]["deaths"].as_array()).flatten();
        anyhow::Ok((Vec::from_iter(all.cloned()), sum(&rows, "/crashes")))
    };
    // A process's last switch can come after it has been reaped.
    wait_until("the deaths", || {
        let printed = agent.printed();
        Ok(sum(&deaths(&printed, "script")?.0, "/count") >= 5.0
            && deaths(&printed, "service")?.1 >= CRASHES.into())
    })?;
    let printed = agent.stop()?.stdout;

    let (aborts, crashes) = deaths(&printed, "service")?;
    let is_abort = |deaths: &Value| deaths["signal"] == 6 && deaths["are_children"] == false;
    ensure!(aborts.iter().all(is_abort), "{aborts:?}");
    ensure!([crashes, sum(&aborts, "/count")] == [f64::from(CRASHES); 2], "{aborts:?}");
    ensure!((1.0..=crashes).contains(&sum(&aborts, "/occasions")), "{aborts:?}");
    ensure!(sum(&aborts, "/lived_s") >= 0.005 * crashes, "{aborts:?}");
    // A process used some time before it entered the cgroup, which in an emulator is 7% of it.
    close("the CPU time of the dead", sum(&aborts, "/cpu_s"), cpu_s, 20.0)?;
    let (failures, crashes) = deaths(&printed, "script")?;
    let is_failure = |deaths: &Value| deaths["status"] == 3 && deaths["are_children"] == true;
    ensure!(failures.iter().all(is_failure) && sum(&failures, "/count") == 5.0, "{failures:?}");
    ensure!(crashes == 0.0, "a status is no crash");
    Ok(())
}

pub fn refused_forks_name_the_limit() -> Result<()> {
    let pod = Cgroup::controlled("pids")?;
    let [hog, api] = [child_with(&pod, "hog", "pids")?, pod.child("api")?];
    set(&pod, "pids.max", 10)?;
    set(&api, "pids.max", 100)?;
    let _hog = Process::load(&hog, "start-threads 6 --stay")?.ready()?;
    // These are refused before the agent starts, and leave the cgroup empty.
    ensure!(Process::load(&api, "start-threads 9")?.finish()? == "7");
    let agent = stat(&[&pod])?;

    let current = files(&pod).join("pids.current");
    let wait_for_room = || wait_until("room", || Ok(fs::read_to_string(&current)?.trim() == "7"));
    wait_for_room()?;
    ensure!(Process::load(&api, "start-threads 5")?.finish()? == "3");
    row_where(&agent, &api, |row| row["refused_forks"] != 0)?;
    wait_for_room()?;
    let _api = Process::load(&api, "start-threads 6 --stay")?.ready()?;
    wait_until("the refusals", || {
        Ok(sum(&rows_of(&agent.printed(), &api)?, "/refused_forks") >= 7.0)
    })?;

    let printed = agent.stop()?.stdout;
    let mut rows = rows_of(&printed, &api)?;
    rows.retain(|row| row["refused_forks"] != 0);
    ensure!(sum(&rows, "/refused_forks") == 7.0, "{rows:?}");
    let limit = &rows.last().context("no row")?["pids_limits"][0];
    let holders = json!([{ "cgroup": hog.path, "tasks": 7 }, { "cgroup": api.path, "tasks": 3 }]);
    ensure!(limit["cgroup"] == pod.path && limit["max"] == 10, "{limit}");
    ensure!(limit["holders"] == holders, "{limit}");
    ensure!(sum(&rows_of(&printed, &hog)?, "/refused_forks") == 0.0, "{printed}");
    Ok(())
}

/// The row `idle` is timed at each switch, and the figures for each CPU come from `/proc/stat`.
pub fn idle_time_by_cpu_agrees_with_the_switches() -> Result<()> {
    /// `/proc/stat` counts in steps of this.
    const TICK_S: f64 = 0.01;
    /// It is read after the passes over the tasks, and leaves out the interrupts of an idle CPU.
    const SKEW_S: f64 = 0.005;
    let cgroup = Cgroup::fresh()?;
    let busy_cpu = host::last_cpu()?;
    let _busy = Process::load(&cgroup, &format!("spin --cpu {busy_cpu}"))?;
    cgroup.wait_for_cpu(0.02)?;
    let mut stat = prompt(cgmeter("stat --format json -e cs --interval 500ms --duration 2s"));
    let mut rows = json_lines(&output(&mut stat)?.succeeded()?.stdout)?;
    rows.retain(|row| row["kind"] == "idle");
    ensure!(!rows.is_empty(), "no CPU was ever idle");
    for row in &rows {
        let by_cpu = row["idle_s_by_cpu"].as_object().context("no idle time by CPU")?;
        ensure!(by_cpu.len() == host::cpus()? && by_cpu[&busy_cpu.to_string()] == 0.0, "{row}");
        let idle_s = by_cpu.values().filter_map(Value::as_f64).sum();
        let slack_s = (TICK_S + SKEW_S) * by_cpu.len() as f64;
        close_or_off("idle time", idle_s, row["cpu_s"].as_f64().unwrap_or(0.0), 0.0, slack_s)?;
    }
    Ok(())
}

/// A process that v1's freezer holds cannot be killed.
struct Thaw<'a>(&'a Cgroup);

impl Drop for Thaw<'_> {
    fn drop(&mut self) {
        let _ = set(self.0, "freezer.state", "THAWED");
    }
}

/// An agent for these cgroups and those below. In a guest it has only the two capabilities.
fn stat(cgroups: &[&Cgroup]) -> Result<Agent> {
    let mut command = cgmeter("stat --format json -e cs --interval 100ms");
    for cgroup in cgroups {
        command.args(["--include", &cgroup.path]);
    }
    if host::require_guest().is_ok() {
        host::reconfigure("/proc/sys/kernel/perf_event_paranoid", "2")?;
        command = as_nobody(command, CapabilitySet::BPF | CapabilitySet::PERFMON);
    }
    Agent::start(&mut command)
}

/// A child that has its parent's controller, as any further children do.
fn child_with(parent: &Cgroup, name: &str, controller: &str) -> Result<Cgroup> {
    if parent.v1_twin.is_none() {
        parent.write("cgroup.subtree_control", format!("+{controller}"))?;
    }
    parent.child(name)
}

fn files(cgroup: &Cgroup) -> &Path {
    cgroup.v1_twin.as_ref().unwrap_or(&cgroup.dir)
}

fn set(cgroup: &Cgroup, file: &str, value: impl ToString) -> Result<()> {
    fs::write(files(cgroup).join(file), value.to_string())
        .with_context(|| format!("writing {file}"))
}

fn rows_of(printed: &str, cgroup: &Cgroup) -> Result<Vec<Value>> {
    let mut rows = json_lines(printed)?;
    rows.retain(|row| row["cgroup"] == cgroup.path);
    Ok(rows)
}

/// Waits for such a row.
fn row_where(agent: &Agent, cgroup: &Cgroup, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut last = None;
    let found = wait_for(&format!("a certain row of {}", cgroup.path), || {
        let rows = rows_of(&agent.printed(), cgroup)?;
        last = rows.last().cloned();
        Ok(rows.into_iter().find(&is_wanted))
    });
    found.with_context(|| format!("its last row was {}\n{}", json!(last), agent.log()))
}

fn sum(objects: &[Value], pointer: &str) -> f64 {
    objects.iter().filter_map(|object| object.pointer(pointer)?.as_f64()).sum()
}
