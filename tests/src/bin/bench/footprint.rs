//! Measures the CPU time, memory and start-up time of the agent's own process.

use std::time::{Duration, Instant};

use anyhow::Result;
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Protocol, Receiver};
use cgmeter_tests::{quantile, wait_until};

use crate::EVENTS;
use crate::rounds::Rounds;

const EXPORTS: usize = 7;

/// Apart from its events, the agent runs with its defaults: OTLP over HTTP every 10 s.
pub fn exports() -> Result<()> {
    println!("The agent's process, over {EXPORTS} exports after the first");
    let mut cpu_ms = Vec::new();
    for workloads in [1000, 10_000] {
        let top = Cgroup::fresh()?;
        let receiver = Receiver::start(Protocol::Http)?;
        let _crowd = crowd(&top, workloads, 2000)?;
        let agent = Agent::start(&mut cgmeter(&format!("run -e {EVENTS} {}", receiver.flags())))?;
        let mut used_s = Vec::new();
        for exports in 1..=EXPORTS + 1 {
            wait_until("an export", || Ok(count_exports(&receiver) >= exports))?;
            used_s.push(agent.process.cpu_s()?);
        }
        let per_export_ms = used_s.windows(2).map(|pair| 1e3 * (pair[1] - pair[0])).collect();
        let ms = quantile(per_export_ms, 0.5);
        cpu_ms.push(ms);
        let resident = agent.resident_mib()?;
        let bytes: usize = receiver.state().requests.iter().map(|request| request.bytes).sum();
        let each = bytes / (EXPORTS + 1) / workloads;
        println!(
            "  {workloads} workloads: {ms:.1} ms of CPU per export, {resident:.1} MiB resident, \
             {each} bytes sent for each"
        );
    }
    println!("  CPU, 10,000 against 1,000: {:.1}", cpu_ms[1] / cpu_ms[0]);
    Ok(())
}

pub fn profile() -> Result<()> {
    const SPAN: Duration = Duration::from_secs(10);
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let _crowd = crowd(&top, 200, 200)?;
    let flags = format!(
        "stat --preset vm-profile --interval 1s --format csv -o {}/run.csv",
        dir.path().display()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    std::thread::sleep(Duration::from_millis(1500));
    let before_s = agent.process.cpu_s()?;
    std::thread::sleep(SPAN);
    let percent = 100.0 * (agent.process.cpu_s()? - before_s) / SPAN.as_secs_f64();
    println!("The VM profile of 200 workloads each second: {percent:.2}% of one core");
    Ok(())
}

pub fn start(rounds: usize) -> Result<()> {
    let results = Rounds::play(rounds, 1, |_| {
        let began = Instant::now();
        let _agent = Agent::start(&mut cgmeter(&format!("run --exporter none -e {EVENTS}")))?;
        Ok(1e3 * began.elapsed().as_secs_f64())
    })?;
    let ms = results.median(|round| round[0]);
    println!("Milliseconds from start to counting, to the next 20: {ms}; {}", ms.against(1000.0));
    Ok(())
}

/// How many exports have arrived whole. Each ends with a request of the agent's own metrics.
pub fn count_exports(receiver: &Receiver) -> usize {
    receiver.state().requests.iter().filter(|request| !request.has_workloads).count()
}

/// Starts this many cgroups below `top`, each with a process that wakes every `sleep_ms`.
pub fn crowd(top: &Cgroup, workloads: usize, sleep_ms: u32) -> Result<Process> {
    Process::load(top, &format!("crowd {} {workloads} {sleep_ms}", top.dir.display()))?.ready()
}
