//! What Prometheus makes of `/metrics`, at periods that are not the agent's.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::{close_or_above, close_or_below, wait_for, wait_until};
use serde_json::{Value, json};

use crate::host::listen::get;
use crate::host::node::{Node, shell, stdout};
use crate::lab;
use crate::lab::backends::{exact_increase, instant_query, serve};

const PROMETHEUS: &str = "127.0.0.1:9090";

/// Each job's period in milliseconds, and the address that it scrapes. The agent's interval is 2 s.
/// It tells scrapers apart by their addresses, so each job has its own.
const JOBS: [(u32, &str); 4] =
    [(1000, "10.0.0.1"), (1500, "[fd00::2]"), (3000, "10.0.0.3"), (6000, "[fd00::4]")];

pub fn rates_and_increases_are_right_at_any_period() -> Result<()> {
    lab::part("promtool")?;
    lab::part("ip")?;
    Node::isolate(|node| {
        let flags = format!("run -e cs --interval 2s --listen :9464 --include {}", node.top.path);
        let _agent = Agent::start(&mut cgmeter(&flags))?;
        let steady = node.top.child("steady")?;
        let timers = node.top.child("timers")?;
        let _load = Process::load(&steady, "spin")?;
        let _prometheus = start_prometheus()?;
        let steal = Steal::start()?;
        for burn_ms in [300, 600, 1200] {
            wait_for_scrapes(2)?;
            burn(&timers.child("backup.service")?, burn_ms)?;
        }
        check_hostile_names(&node.top)?;
        wait_for_scrapes(3)?;

        for (period_ms, address) in JOBS {
            let selector = |metric: &str, name: &str| {
                let labels = format!("job='{period_ms}',cgmeter_workload_name='{name}'");
                format!("cgmeter_{metric}_seconds_total{{{labels}}}")
            };
            // A thread that never sleeps runs or waits for one second each second, less steal.
            let window_ms = 4 * period_ms;
            let stolen_share = steal.reported_s()? * 1000.0 / f64::from(window_ms);
            let [running, waiting] = ["cpu_time", "sched_wait_time"]
                .map(|metric| format!("rate({}[{window_ms}ms])", selector(metric, "steady")));
            for extreme in ["min", "max"] {
                let rate =
                    value(&format!("{extreme}_over_time(({running} + {waiting})[15s:250ms])"))?;
                let what = format!("{extreme} rate, every {period_ms} ms at {address}");
                close_or_below(&what, rate, 1.0, 5.0, stolen_share)?;
            }
            // `increase` extrapolates from the last scrape to the time that is asked for.
            let backup = selector("cpu_time", "backup");
            let scraped_at = value(&format!("timestamp({backup})"))?;
            let increase = value(&format!("increase({backup}[5m] @ {scraped_at})"))?;
            close_or_above("increase", increase, timers.cpu_s()?, 5.0, steal.seconds()?)?;
            let exact = value(&exact_increase(&backup, "5m"))?;
            close_or_above("the exact query", exact, timers.cpu_s()?, 1.0, steal.seconds()?)?;
        }
        Ok(())
    })
}

fn start_prometheus() -> Result<Process> {
    let mut jobs = Vec::new();
    for (period_ms, address) in JOBS {
        shell(&format!("ip address add {} dev lo", address.trim_matches(['[', ']'])))?;
        jobs.push(json!({
            "job_name": period_ms.to_string(),
            "scrape_interval": format!("{period_ms}ms"),
            "static_configs": [{"targets": [format!("{address}:9464")]}],
        }));
    }
    fs::write("/run/prometheus.yaml", json!({"scrape_configs": jobs}).to_string())?;
    let flags = format!(
        "--config.file /run/prometheus.yaml --storage.tsdb.path /run/prometheus \
         --web.listen-address {PROMETHEUS}"
    );
    serve("prometheus", flags.split(' '), PROMETHEUS.parse()?)
}

/// Waits until the slowest job has scraped `count` more times.
fn wait_for_scrapes(count: u32) -> Result<()> {
    let scrapes = || value("sum_over_time(up{job='6000'}[1h])");
    let wanted = wait_for("the first scrape", || Ok(scrapes().ok()))? + f64::from(count);
    wait_until("more scrapes", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        Ok(scrapes()? >= wanted)
    })
}

fn check_hostile_names(top: &Cgroup) -> Result<()> {
    // Each cgroup's name, and what Prometheus must store for it.
    let names: [(&[u8], &str); 4] = [
        (br#"a"} 1 b\n\"#, r#"a"} 1 b\n\"#),
        (b"# TYPE up counter", "# TYPE up counter"),
        (b"\r\t\x1b[2J", r"\u{d}\u{9}\u{1b}[2J"),
        (b"caf\xc3\xa9\xff", r"café\xff"),
    ];
    for (name, stored) in names {
        burn(&top.child(OsStr::from_bytes(name))?, 1)?;
        let has_name = |series: &Value| series["metric"]["cgmeter_workload_name"] == stored;
        wait_until(stored, || Ok(query("cgmeter_cpu_time_seconds_total")?.iter().any(has_name)))?;
    }
    let page = get("[::1]:9464", "/metrics")?;
    ensure!(page.contains("café"), "the page has lost the names");
    fs::write("/run/page", page)?;
    let mut promtool = Command::new(lab::part("promtool")?);
    stdout(promtool.args(["check", "metrics"]).stdin(File::open("/run/page")?))?;
    Ok(())
}

fn query(expr: &str) -> Result<Vec<Value>> {
    instant_query(PROMETHEUS.parse::<SocketAddr>()?, expr)
}

fn value(expr: &str) -> Result<f64> {
    let series = query(expr)?;
    let value = series.first().and_then(|series| series["value"][1].as_str());
    Ok(value.with_context(|| format!("no answer to {expr}"))?.parse()?)
}
