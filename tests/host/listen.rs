//! What `--listen` serves, to whom, and what `why --from` makes of it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, PublicCopy, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::free_address;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::{wait_for, wait_until};
use rustix::thread::CapabilitySet;
use serde_json::Value;

use crate::host::churn::{check_cpu, churn};
use crate::host::node::Node;

/// The CPUs that one spinning thread keeps busy. It gets less than one on a busy machine.
const ONE_THREAD_CPUS: Range<f64> = 0.5..1.05;

/// Starts an agent that listens on a free port, and returns it with its address.
pub fn listen(flags: &str) -> Result<(Agent, String)> {
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e cpu-clock --listen 127.0.0.1:0 {flags}")))?;
    let address = agent.address()?;
    Ok((agent, address))
}

pub fn get(address: &str, route: &str) -> Result<String> {
    let mut response = ureq::get(format!("http://{address}{route}")).call()?;
    Ok(response.body_mut().with_config().limit(u64::MAX).read_to_string()?)
}

/// The value of the first series that has all of `words`.
pub fn value(page: &str, words: &[&str]) -> Option<f64> {
    let line = page
        .lines()
        .find(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)))?;
    line.rsplit(' ').next()?.parse().ok()
}

pub fn a_scrape_shows_totals_even_of_an_ended_workload_with_a_hostile_name() -> Result<()> {
    let (agent, address) = listen("--interval 100ms")?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    burn(&top.child("a\"b\\c")?, 200)?;
    let label = format!("cgmeter_cgroup_path=\"{}/a\\\"b\\\\c\"", top.path);
    let agent_cpu_s =
        wait_for("a scrape", || Ok(value(&get(&address, "/metrics")?, &["agent_cpu_time"])))?;
    let reads = |page: &str| value(page, &["cgmeter_agent_perf_reads_total"]);
    // Twenty more intervals are well past the half second for which its row is kept.
    for _ in 0..20 {
        let before = reads(&get(&address, "/metrics")?);
        wait_until("an interval", || Ok(reads(&get(&address, "/metrics")?) > before))?;
    }
    let page = get(&address, "/metrics")?;
    let cpu_s = value(&page, &["cgmeter_cpu_time_seconds_total{", &label]).context("gone")?;
    check_cpu(cpu_s, &top, &steal, 1)?;
    let waits_in_buckets = value(&page, &["wait_duration_seconds_bucket{", &label, "+Inf"]);
    let waits = value(&page, &["wait_duration_seconds_count{", &label]);
    ensure!(waits_in_buckets == waits && waits > Some(0.0));
    ensure!(agent_cpu_s > 0.0);
    ensure!(get(&address, "/healthz")? == "ok\n" && get(&address, "/other").is_err());
    ensure!(agent.stop()?.stdout.is_empty(), "it printed tables too");
    Ok(())
}

pub fn scrapes_cause_no_collection() -> Result<()> {
    let (_agent, address) = listen("--interval 1h")?;
    let cgroup = Cgroup::fresh()?;
    burn(&cgroup, 20)?;
    for _ in 0..3 {
        let page = get(&address, "/metrics")?;
        ensure!(page.contains("target_info") && !page.contains("cgmeter_cpu_time"), "{page}");
    }
    Ok(())
}

pub fn stalled_clients_neither_block_nor_exhaust_the_agent() -> Result<()> {
    /// A copy of the page for each client that asks would take 500 MiB.
    const MAX_GROWTH_MIB: f64 = 100.0;
    /// The agent keeps 32 connections of the 100, and a few more are being accepted or closed.
    const MAX_NEW_SOCKETS: usize = 36;
    let (agent, address) = listen("--interval 200ms")?;
    let top = Cgroup::fresh()?;
    // These make a page of ten megabytes, which no socket's buffer holds.
    churn(&top, 1500, 10)?;
    wait_until("every workload", || Ok(get(&address, "/metrics")?.contains("brief-1499")))?;
    let resident_mib = agent.resident_mib()?;
    // Other descriptors come and go with each closer look.
    let count_sockets = || {
        let open = agent.descriptors()?;
        anyhow::Ok(open.iter().filter(|target| target.starts_with("socket:")).count())
    };
    let sockets = count_sockets()?;
    let mut stalled = Vec::new();
    for number in 0..100 {
        let mut socket = TcpStream::connect(&address)?;
        if number % 2 == 0 {
            socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")?;
            socket.read_exact(&mut [0; 12])?;
        }
        stalled.push(socket);
    }
    let late = top.child("late")?;
    burn(&late, 10)?;
    wait_until("collection to go on", || Ok(get(&address, "/metrics")?.contains(&late.path)))?;
    let growth_mib = agent.resident_mib()? - resident_mib;
    let new_sockets = count_sockets()? - sockets;
    println!("grown by {growth_mib:.1} MiB and {new_sockets} sockets");
    ensure!(growth_mib < MAX_GROWTH_MIB && new_sockets <= MAX_NEW_SOCKETS);
    agent.stop()?;
    Ok(())
}

pub fn why_finds_an_incident_that_is_over_and_needs_no_privileges() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let victim = top.child("looked-back-on")?;
    let batch = top.child("batch")?;
    let (_agent, address) = listen("--interval 250ms")?;
    // Only a higher real-time priority can disturb the victim.
    let _victim = Process::load(
        &victim,
        &format!("spin --fifo 1 --cpu {cpu} --burn-us 2000 --sleep-us 4000"),
    )?;
    victim.wait_for_cpu(0.2)?;
    Process::load(&batch, &format!("burn 1200000 --fifo 2 --cpu {cpu}"))?.finish()?;
    victim.wait_for_cpu(victim.cpu_s()? + 0.7)?;

    let copy = PublicCopy::new()?;
    let why = |args: &str| {
        let args = format!("why --format=json --from {args}");
        output(&mut copy.as_nobody(&args, CapabilitySet::empty()))
    };
    let verdict = |args: &str| {
        let finished = why(&format!("{address} {args}"))?.succeeded()?;
        anyhow::Ok(serde_json::from_str::<Value>(&finished.stdout)?)
    };
    let then = verdict("looked-back-on --since 10m --duration 1s")?;
    let now = verdict("looked-back-on --duration 500ms")?;
    ensure!(then["verdict"] == "neighbour" && then["culprit"]["name"] == "batch", "{then}");
    ensure!(then["wait_s"].as_f64() > Some(0.6), "{then}");
    ensure!(now["verdict"] == "none", "{now}");

    let ambiguous = why(&format!("{address} {} --since 10m", top.path))?;
    ensure!(ambiguous.status.code() == Some(1) && ambiguous.stderr.contains(&batch.path));
    why(&format!("{address} no-such-workload"))?
        .refused(1, &["no workload is called", "ran or waited"])?;
    why(&format!("{} batch", free_address()?))?.refused(1, &["cannot reach", "--listen"])
}

pub fn usage_that_was_held_back_keeps_the_time_in_which_it_happened() -> Result<()> {
    let flags = "--interval 250ms --min-lifetime 3s -M busy=cpu-clock/1e9/duration_time";
    let (agent, address) = listen(flags)?;
    let top = Cgroup::fresh()?;
    let young = top.child("held-back")?;
    let steal = Steal::start()?;
    let _load = Process::load(&young, "spin")?;
    // The gauge first appears in the interval that reports the usage of twelve earlier intervals.
    let gauge = ["cgmeter_perf_metric{", "name=\"busy\"", &young.path];
    let busy = wait_for("its release", || Ok(value(&get(&address, "/metrics")?, &gauge)))?;
    ensure!(ONE_THREAD_CPUS.contains(&busy), "one thread kept {busy} CPUs busy");

    let why = format!("why held-back --format json --since 1m --duration 2s --from {address}");
    let answer: Value = serde_json::from_str(&output(&mut cgmeter(&why))?.succeeded()?.stdout)?;
    let seconds = |key: &str| answer[key].as_f64().with_context(|| format!("no {key} in {answer}"));
    let cpus = seconds("cpu_s")? / seconds("interval_s")?;
    // The thread held its CPU during steal too, which is no part of its CPU time.
    let stolen_cpus = steal.reported_s()? / seconds("interval_s")?;
    let expected_cpus = ONE_THREAD_CPUS.start - stolen_cpus..ONE_THREAD_CPUS.end;
    ensure!(expected_cpus.contains(&cpus), "{answer}");
    agent.stop()?;
    Ok(())
}

pub fn the_history_has_every_workload_of_a_burst() -> Result<()> {
    let (agent, address) = listen("--interval 1s")?;
    let top = Cgroup::fresh()?;
    churn(&top, 1000, 10)?;
    wait_until("the last of them", || Ok(get(&address, "/metrics")?.contains("brief-999")))?;
    let why = output(&mut cgmeter(&format!("why {} --since 10m --from {address}", top.path)))?;
    ensure!(why.stderr.contains("could be any of 1000 workloads"), "{}", why.stderr);
    agent.stop()?;
    Ok(())
}

pub fn a_bare_port_is_on_both_families() -> Result<()> {
    Node::isolate(|_| {
        let _agent = Agent::start(&mut cgmeter("run -e cs --listen :9464"))?;
        for address in ["127.0.0.1:9464", "[::1]:9464"] {
            ensure!(get(address, "/healthz")? == "ok\n");
        }
        Ok(())
    })
}

pub fn the_total_of_a_service_runs_on_over_its_restarts() -> Result<()> {
    let (_agent, address) = listen("--interval 100ms")?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let series = ["cgmeter_cpu_time_seconds_total{", &format!("{}/timer.service", top.path)];
    let mut shown_s = 0.0;
    for ms in [100, 200, 400] {
        burn(&top.child("timer.service")?, ms)?;
        let wanted_s = 0.99 * top.cpu_s()? - 0.005;
        wait_until("its usage", || {
            let now_s = value(&get(&address, "/metrics")?, &series).unwrap_or(0.0);
            ensure!(now_s >= shown_s, "its total fell");
            shown_s = now_s;
            Ok(now_s >= wanted_s)
        })?;
    }
    check_cpu(shown_s, &top, &steal, 3)
}
