//! `deploy/collector.yaml` in a real Collector, between the agent and VictoriaMetrics.

use std::fs::{self, File};
use std::net::TcpStream;

use anyhow::{Context, Result};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::Process;
use cgmeter_tests::{close, close_or_above, wait_until};

use super::{source, tool};
use crate::host::churn::churn;
use crate::host::node::Node;
use crate::lab::backends::{Victoria, exact_increase};

/// How many cgroups begin and end in each outage.
const BRIEF_PER_OUTAGE: usize = 20;

pub fn totals_survive_restarts_over_http() -> Result<()> {
    check_restarts("127.0.0.1", "--otlp-endpoint http://127.0.0.1:4318")
}

pub fn totals_survive_restarts_over_grpc_and_ipv6() -> Result<()> {
    check_restarts("::1", "--otlp-endpoint http://[::1]:4317 --otlp-protocol grpc")
}

/// Restarts the Collector, the back end and the agent in turn.
fn check_restarts(pod_ip: &str, endpoint: &str) -> Result<()> {
    Node::isolate(|node| {
        let mut victoria = Victoria::start()?;
        let collector = start_collector(pod_ip, &victoria)?;
        let top = node.top.child("loads")?;
        let steal = Steal::start()?;
        let flags = format!("run -e cs --interval 500ms --include {} {endpoint}", top.path);
        let agent = Agent::start(&mut cgmeter(&flags))?;
        let steady = top.child("steady")?;
        let load = Process::load(&steady, "spin")?;
        let work = || steady.wait_for_cpu(steady.cpu_s()? + 4.0);
        let outage = |name| {
            churn(&top.child(name)?, BRIEF_PER_OUTAGE, 50_000)?;
            work()
        };

        work()?;
        // The Collector is killed, and has no time to send what it may hold.
        drop(collector);
        outage("no-collector")?;
        let _collector = start_collector(pod_ip, &victoria)?;
        work()?;
        victoria.restart(|| outage("no-back-end"))?;
        work()?;
        let stopped_at_s = steady.cpu_s()?;
        print!("{}", agent.stop()?.stderr);
        let agent = Agent::start(&mut cgmeter(&flags))?;
        let unobserved_s = steady.cpu_s()? - stopped_at_s;
        work()?;
        load.freeze()?;
        agent.stop()?;
        println!("no agent ran for {unobserved_s:.3} s of CPU time");
        check_totals(&victoria, &top, top.cpu_s()? - unobserved_s, steal.seconds()?)
    })
}

fn check_totals(victoria: &Victoria, top: &Cgroup, expected_s: f64, steal_s: f64) -> Result<()> {
    // A query's time is in whole seconds, and leaves out later samples.
    let now_s = victoria.value("time()")?;
    victoria.value(&format!("vector(time()) > {}", now_s + 1.0))?;
    let series =
        format!("cgmeter_cpu_time_seconds_total{{cgmeter_cgroup_path=~'{}/.*'}}", top.path);
    for (what, increase) in [
        ("increase", format!("increase({series}[1h])")),
        ("the exact query", exact_increase(&series, "1h")),
    ] {
        let total_s = victoria.value(&format!("sum({increase})"))?;
        close_or_above(what, total_s, expected_s, 1.0, steal_s)?;
    }
    let workloads = victoria.value(&format!("count(max_over_time({series}[1h]) > 0)"))?;
    close("workloads", workloads, (1 + 2 * BRIEF_PER_OUTAGE) as f64, 0.0)
}

/// Starts a Collector with the shipped settings, less the processor that Debian's source lacks.
fn start_collector(pod_ip: &str, victoria: &Victoria) -> Result<Process> {
    let shipped = fs::read_to_string(source("deploy/collector.yaml"))?;
    let (before, rest) = shipped.split_once("  k8s_attributes:\n").context("no such processor")?;
    let after = &rest[rest.find("\nexporters:").context("no exporters")?..];
    fs::write("/run/collector.yaml", [before, &after.replace(", k8s_attributes", "")].concat())?;

    let mut command = tool("collector", "--config file:/run/collector.yaml")?;
    command.env_clear().env("POD_IP", pod_ip).env("BACKEND_OTLP_ENDPOINT", victoria.endpoint());
    let collector = Process::spawn(command.stderr(File::create("/var/log/collector")?))?;
    let listens =
        || Ok([4317, 4318].iter().all(|port| TcpStream::connect((pod_ip, *port)).is_ok()));
    wait_until("the Collector", listens)
        .with_context(|| fs::read_to_string("/var/log/collector").unwrap_or_default())?;
    Ok(collector)
}
