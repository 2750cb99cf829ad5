//! Exports to a real back end, and reads the figures back by query.

use std::ffi::OsStr;
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::free_address;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::Process;
use cgmeter_tests::{close, close_or_above, close_or_off, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::lab;

/// A running VictoriaMetrics.
pub struct Victoria {
    pub address: SocketAddr,
    process: Process,
    data: TempDir,
}

impl Victoria {
    /// Starts a server that gives Prometheus's names to what it receives over OTLP.
    pub fn start() -> Result<Self> {
        let address = free_address()?;
        let data = tempfile::tempdir()?;
        Ok(Self { address, process: Self::serve(address, &data)?, data })
    }

    /// Stops the server cleanly, and starts it on the same data after `meanwhile`.
    pub fn restart(&mut self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        self.process.signal(Signal::TERM)?;
        self.process.wait_for_exit()?;
        meanwhile()?;
        self.process = Self::serve(self.address, &self.data)?;
        Ok(())
    }

    fn serve(address: SocketAddr, data: &TempDir) -> Result<Process> {
        let flags = [
            format!("-httpListenAddr={address}"),
            format!("-storageDataPath={}", data.path().display()),
            "-opentelemetry.usePrometheusNaming".to_owned(),
            "-search.latencyOffset=1ms".to_owned(),
            "-search.disableCache".to_owned(),
        ];
        serve("victoria-metrics", flags, address)
    }

    /// The value for `--otlp-endpoint`.
    pub fn endpoint(&self) -> String {
        format!("http://{}/opentelemetry", self.address)
    }

    /// Waits until `query` has an answer, and returns its first value.
    pub fn value(&self, query: &str) -> Result<f64> {
        wait_for(query, || {
            ureq::get(format!("http://{}/internal/force_flush", self.address)).call()?;
            let series = instant_query(self.address, query)?;
            let value = series.first().and_then(|series| series["value"][1].as_str());
            Ok(value.map(str::parse).transpose()?)
        })
    }
}

/// The series that answer a query in Prometheus's API.
pub fn instant_query(address: SocketAddr, query: &str) -> Result<Vec<Value>> {
    let request = ureq::get(format!("http://{address}/api/v1/query")).query("query", query);
    let mut response = request.call().with_context(|| format!("asking {query}"))?;
    let answer: Value = serde_json::from_str(&response.body_mut().read_to_string()?)?;
    Ok(answer["data"]["result"].as_array().context("no result")?.clone())
}

/// The query that `docs/metrics.md` gives in place of `increase()`.
pub fn exact_increase(selector: &str, range: &str) -> String {
    let docs = include_str!("../../docs/metrics.md");
    let query = docs.split("```").find_map(|block| block.strip_prefix("promql\n"));
    query.expect("the docs have the query").replace("1h", range).replace('X', selector)
}

/// Starts one of the lab's servers, and returns once it listens at `address`.
pub fn serve(
    name: &str,
    args: impl IntoIterator<Item: AsRef<OsStr>>,
    address: SocketAddr,
) -> Result<Process> {
    let mut command = Command::new(lab::part(name)?);
    command.args(args).env_clear().stdout(Stdio::null()).stderr(Stdio::null());
    let process = Process::spawn(&mut command)?;
    wait_until(&format!("{name} to listen"), || Ok(TcpStream::connect(address).is_ok()))?;
    Ok(process)
}

pub fn victoria_metrics_has_the_figures_over_http() -> Result<()> {
    let victoria = Victoria::start()?;
    check(&victoria, &format!("--otlp-endpoint {}", victoria.endpoint()))
}

pub fn victoria_metrics_has_the_figures_over_grpc_through_rotel() -> Result<()> {
    let victoria = Victoria::start()?;
    let grpc = free_address()?;
    let flags = format!(
        "start --otlp-grpc-endpoint {grpc} --otlp-http-endpoint 127.0.0.1:0 --exporter otlp \
         --otlp-exporter-protocol http --otlp-exporter-endpoint {}",
        victoria.endpoint()
    );
    let _rotel = serve("rotel", flags.split(' '), grpc)?;
    check(&victoria, &format!("--otlp-endpoint http://{grpc} --otlp-protocol grpc"))
}

/// The interval never ends, so all that arrives is what SIGTERM exports.
fn check(victoria: &Victoria, flags: &str) -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let one = top.child("one")?;
    let three = top.child("three")?;
    let steal = Steal::start()?;
    let agent = Agent::start(&mut cgmeter(&format!("run -e cpu-clock --interval 1h {flags}")))?;
    let spin =
        |cgroup, threads| Process::load(cgroup, &format!("spin --cpu {cpu} --threads {threads}"));
    let loads = [(&one, spin(&one, 1)?), (&three, spin(&three, 3)?)];
    one.wait_for_cpu(0.5)?;
    for (_, load) in &loads {
        load.freeze()?;
    }
    agent.stop()?;

    let steal_s = steal.seconds()?;
    // Without `> 0`, the zero with which each series starts would be taken for the answer.
    let total =
        |selector: &str| victoria.value(&format!("sum(max_over_time({selector}[10m])) > 0"));
    for (cgroup, load) in &loads {
        let total_of =
            |name: &str| total(&format!("cgmeter_{name}{{cgmeter_cgroup_path='{}'}}", cgroup.path));
        let cpu_s = total_of("cpu_time_seconds_total")?;
        close_or_above("cpu time", cpu_s, cgroup.cpu_s()?, 2.0, steal_s)?;
        let clock_s = total_of("perf_events_total")? / 1e9;
        close_or_above("cpu-clock", clock_s, cpu_s, 2.0, steal_s)?;
        for name in
            ["wait_time_seconds_total", "wait_duration_seconds_sum", "blame_time_seconds_total"]
        {
            close(name, total_of(&format!("sched_{name}"))?, load.wait_s()?, 2.0)?;
        }
    }
    let counted_s = total("{__name__=~'cgmeter_(host_)?perf_events_total'}")? / 1e9;
    let idle = "cgmeter_host_cpu_time_seconds_total{cgmeter_workload_kind='idle'}";
    let busy = format!("cgmeter_cpu_time_seconds_total{{cgmeter_cgroup_path='{}'}}", one.path);
    let span = |selector: &str| {
        format!("max(tlast_over_time({selector}[10m]) - tfirst_over_time({selector}[10m]))")
    };
    let elapsed_s = victoria.value(&format!("{} or {}", span(idle), span(&busy)))?;
    // A reading visits the CPUs in turn, so a stall moves the times at which they are read apart.
    let cpus = host::cpus()? as f64;
    close_or_off("cpu-clock of everything", counted_s, cpus * elapsed_s, 0.5, cpus * steal_s)?;
    let accepted = "cgmeter_agent_export_requests_total{cgmeter_export_outcome='accepted'}";
    let requests = victoria.value(&format!("max_over_time({accepted}[10m])"))?;
    close("the agent's own count of its requests", requests, 1.0, 0.0)
}
