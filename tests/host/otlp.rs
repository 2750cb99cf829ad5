//! What goes over OTLP, and how: the specification's variables, and the series.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::receiver::{Mood, Protocol, Receiver, Resource};

use crate::host::churn::{check_cpu, export};
use crate::host::listen::get;

const WAITS: &str = "cgmeter.sched.wait.duration";

/// Sets `OTEL_EXPORTER_OTLP_SUFFIX` for each suffix and value.
fn with_otlp_variables(mut command: Command, variables: &[(&str, &str)]) -> Command {
    for (suffix, value) in variables {
        command.env(format!("OTEL_EXPORTER_OTLP_{suffix}"), value);
    }
    command
}

pub fn the_specifications_variables_all_apply() -> Result<()> {
    for protocol in [Protocol::Http, Protocol::Grpc] {
        let receiver = Receiver::start(protocol)?;
        let cgroup = Cgroup::fresh()?;
        let steal = Steal::start()?;
        let mut command = with_otlp_variables(
            cgmeter("run -e cs --log-level debug"),
            &[
                ("ENDPOINT", &format!("http://{}", receiver.address)),
                ("PROTOCOL", protocol.name()),
                ("HEADERS", "authorization=beaten"),
                ("METRICS_HEADERS", "authorization=Bearer%20hunter2,x-team=perf-eng"),
                ("COMPRESSION", "gzip"),
                ("TIMEOUT", "60000"),
                ("METRICS_TEMPORALITY_PREFERENCE", "Delta"),
                ("METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "base2_exponential_bucket_histogram"),
            ],
        );
        command.env("OTEL_SERVICE_NAME", "mine").env("OTEL_METRIC_EXPORT_INTERVAL", "100");
        command.env("OTEL_RESOURCE_ATTRIBUTES", "zone=a%2Cb,service.instance.id=same");
        let agent = Agent::start(&mut command)?;
        burn(&cgroup, 300)?;
        // This receiver quotes the headers back in its error.
        receiver.endure(Mood::Refuse, 1)?;
        receiver.endure(Mood::Accept, 1)?;
        let log = agent.stop()?.stderr;
        ensure!(log.contains("[redacted]") && !log.contains("hunter2"), "{log}");

        let state = receiver.state();
        ensure!(state.requests.iter().any(|request| !request.has_workloads), "no health");
        for request in &state.requests {
            let header = |name| {
                let values = request.headers.get_all(name).iter();
                values.flat_map(|value| value.to_str()).collect::<String>()
            };
            ensure!(header("authorization") == "Bearer hunter2" && header("x-team") == "perf-eng");
            ensure!(header("content-encoding") + &header("grpc-encoding") == "gzip");
            ensure!(
                request.path == "/v1/metrics" || request.path.ends_with("MetricsService/Export")
            );
        }
        for resource in state.store.resources.values() {
            ensure!(resource.get("service.name") == "mine" && resource.get("zone") == "a,b");
        }
        let resource = state.store.find(&cgroup.path).context("not exported")?;
        ensure!(
            resource.samples(WAITS).iter().all(|sample| sample.delta && sample.scale == Some(2))
        );
        ensure!(resource.samples(WAITS).len() >= 2, "the interval did not apply");
        check_cpu(resource.total("cgmeter.cpu.time"), &cgroup, &steal, 1)?;
        state.store.check()?;
    }
    Ok(())
}

pub fn several_exporters_run_at_once_beside_a_variable_that_is_not_understood() -> Result<()> {
    let receiver = Receiver::start(Protocol::Http)?;
    let mut command = cgmeter(&format!("run -e cs --interval 50ms {}", receiver.flags()));
    command.envs([
        ("OTEL_METRICS_EXPORTER", "otlp,console,prometheus"),
        ("OTEL_EXPORTER_PROMETHEUS_HOST", "127.0.0.1"),
        ("OTEL_EXPORTER_PROMETHEUS_PORT", "0"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
    ]);
    let agent = Agent::start(&mut command)?;
    receiver.endure(Mood::Accept, 2)?;
    ensure!(get(&agent.address()?, "/metrics")?.contains("cgmeter_cpu_time_seconds_total"));
    let finished = agent.stop()?;
    ensure!(finished.stdout.contains("WORKLOAD"), "it printed no table");
    finished.said_once(&["warning", "OTEL_EXPORTER_OTLP_COMPRESSION", "`zstd`"])
}

/// How many series Prometheus would store for a resource, `target_info` included.
pub fn count_series(resource: &Resource) -> usize {
    const TARGET_INFO: usize = 1;
    const SUM_AND_COUNT: usize = 2;
    let latest = resource.series.values().filter_map(|samples| samples.last());
    let mut count = TARGET_INFO;
    for sample in latest.filter(|sample| !sample.stale) {
        let is_histogram = !sample.buckets.is_empty();
        count += if is_histogram { sample.buckets.len() + SUM_AND_COUNT } else { 1 };
    }
    count
}

/// This is the worst case: a quota, and more culprits than `--culprits` names. Three software
/// events stand in for the PMU's.
pub fn a_workload_is_at_most_40_series_and_the_flags_cut_that() -> Result<()> {
    /// The PMU's events would add two ratios, which the software events lack.
    const BY_DEFAULT: usize = 40 - 2;
    const BUCKETS_SAVED: usize = 10;
    const BLAME_SERIES: usize = 9;
    const SWITCH_SERIES: usize = 2;

    let victim = Cgroup::limited(50_000)?;
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let others = (0..8).map(|n| top.child(n.to_string())).collect::<Result<Vec<_>>>()?;
    let spin = |cgroup| Process::load(cgroup, &format!("spin --cpu {cpu}"));
    let _loads = others.iter().chain([&victim]).map(spin).collect::<Result<Vec<_>>>()?;
    let count = |flags: &str| {
        let (receiver, agent) = export(&format!("-e cs,faults {flags}"))?;
        receiver.endure(Mood::Accept, 5)?;
        agent.stop()?;
        let store = &receiver.state().store;
        store.check()?;
        store.find(&victim.path).map(count_series).context("not exported")
    };
    let counts = [
        count("")?,
        count("--wait-buckets 1ms,10ms")?,
        count("--disable-metric *.blame.* --disable-metric *.switches")?,
    ];
    let expected =
        [BY_DEFAULT, BY_DEFAULT - BUCKETS_SAVED, BY_DEFAULT - BLAME_SERIES - SWITCH_SERIES];
    ensure!(counts == expected, "{counts:?}");
    Ok(())
}

pub fn a_heavy_newcomer_displaces_a_quiet_culprit() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let victim = top.child("victim")?;
    let first = top.child("first")?;
    let second = top.child("second")?;
    let spin = |cgroup| Process::load(cgroup, &format!("spin --cpu {cpu}"));
    let (receiver, agent) = export(&format!("--culprits 1 --include {}", top.path))?;
    let series = |name: &str| format!("cgmeter.sched.blame.time{{workload}}{{{name}}}");
    let victim_load = spin(&victim)?;
    let first_load = spin(&first)?;
    receiver.wait_until("the first culprit", |store| {
        store.total(&victim.path, &series("first")) > 0.3
    })?;
    let _second_load = spin(&second)?;
    drop(first_load);
    receiver.wait_until("the second culprit", |store| {
        store.total(&victim.path, &series("second")) > 0.3
    })?;
    victim_load.freeze()?;
    agent.stop()?;

    let store = &receiver.state().store;
    let resource = store.find(&victim.path).context("not exported")?;
    let old = resource.samples(&series("first"));
    let new = resource.samples(&series("second"));
    ensure!(old.last().is_some_and(|last| last.stale) && new[0].value == 0.0, "{old:?} {new:?}");
    let parts = resource.series.keys().filter(|name| name.starts_with("cgmeter.sched.blame.time"));
    let blamed_s = parts.map(|name| resource.total(name)).sum();
    cgmeter_tests::close("the parts", blamed_s, resource.total("cgmeter.sched.wait.time"), 1e-6)?;
    let caused_s = store.total(&second.path, "cgmeter.sched.caused.time");
    ensure!(caused_s >= resource.total(&series("second")));
    store.check()
}
