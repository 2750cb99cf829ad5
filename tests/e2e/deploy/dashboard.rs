//! The dashboard and the alerts, on what real agents have pushed to VictoriaMetrics and
//! what Prometheus has scraped from them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::scenarios::containers::log_for;
use cgmeter_tests::{close, wait_for, wait_until};
use serde_json::Value;

use super::{get, source, tool};
use crate::backends::Victoria;
use crate::guest::Guest;
use crate::lab;
use crate::runtimes::{Node, stdout};

const PROMETHEUS: &str = "http://127.0.0.1:9090";
const UID: &str = "9e8d7c6b-5a49-4382-a1b0-c9d8e7f6a5b4";

pub fn promtool_passes_the_configuration_and_the_alerts_fire_as_meant() -> Result<()> {
    stdout(tool("promtool", "check config")?.arg(source("deploy/prometheus.yaml")))?;
    stdout(tool("promtool", "test rules")?.arg(source("tests/e2e/deploy/alerts.yaml"))).map(drop)
}

pub fn the_dashboard_keeps_to_grafanas_schema() -> Result<()> {
    let (schema, file) = (lab("grafana-schema")?, tempfile::NamedTempFile::with_suffix(".json")?);
    let validate = |dashboard: &Value| {
        fs::write(&file, dashboard.to_string())?;
        let mut ajv = Command::new(schema.join("node_modules/.bin/ajv"));
        ajv.args(["--strict=false", "--all-errors", "-s"]).arg(schema.join("dashboard.json"));
        stdout(ajv.arg("-d").arg(file.path()))
    };
    let mut dashboard = dashboard()?;
    validate(&dashboard)?;
    dashboard["panels"][0]["gridPos"]["w"] = "wide".into();
    ensure!(validate(&dashboard).is_err(), "the schema allows anything");
    Ok(())
}

/// `$__rate_interval` is at least four of these, and the longest shipped interval is 30 s.
pub fn every_query_has_a_minimum_interval() -> Result<()> {
    for panel in dashboard()?["panels"].as_array().context("no panels")? {
        let targets = panel["targets"].as_array().context("no targets")?;
        ensure!(targets.iter().all(|target| target["interval"] == "1m"), "{}", panel["title"]);
    }
    Ok(())
}

pub fn every_query_answers_on_pushed_and_on_scraped_data() -> Result<()> {
    // This machine may have no PMU, so cycles and instructions come from a guest's.
    let console = Guest::new("arm64-6.1", 1).boot(&["record_exports"], None)?;
    Node::isolate(|node| {
        let victoria = Victoria::start()?;
        for request in recorded(&console, "pushed ")? {
            let post = ureq::post(format!("{}/v1/metrics", victoria.endpoint()));
            post.content_type("application/x-protobuf").send(&request[..])?;
        }
        let pages = recorded(&console, "scraped ")?;
        check_page(pages.last().context("the guest recorded no page")?)?;
        let replay = TcpListener::bind("127.0.0.1:9465")?;
        thread::spawn(move || serve_in_turn(&replay, &pages));

        let kubepods = node.top.child("kubepods")?;
        let pod = kubepods.child(format!("pod{UID}"))?;
        let mut containers = Vec::new();
        for (name, id) in [("victim", "a".repeat(64)), ("hog", "b".repeat(64))] {
            log_for("/var/log".as_ref(), ["shop", "web-0", UID], (name, &id))?;
            let cgroup = pod.child(id)?;
            containers.push((Process::load(&cgroup, "spin --cpu 0")?, cgroup));
        }
        let _slowed = cgmeter_tests::scenarios::interference::Stage::slowed_by(50)?;
        let _agent = Agent::start(&mut cgmeter(&format!(
            "run --interval 300ms -e cpu-clock --progress-event page-faults --node-name n1 --listen 127.0.0.1:9464 \
             --otlp-endpoint {}",
            victoria.endpoint()
        )))?;
        // It stalls in reclaim, and is then killed.
        let greedy = Cgroup::metered()?;
        greedy.limit_memory(16)?;
        Process::load(&greedy, "grow 4096")?.wait_for_exit()?;
        let (_prometheus, alerts) = start_prometheus()?;

        for backend in [&format!("http://{}", victoria.address), PROMETHEUS] {
            check_dashboard(backend).with_context(|| format!("at {backend}"))?;
            for alert in &alerts {
                query(backend, alert)?;
                let words = alert.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                for word in words.filter(|word| word.starts_with("cgmeter_")) {
                    // Each is a metric or a label, and one that is misspelt would never fire.
                    ensure!(is_known(backend, word)?, "{backend} has no {word}");
                }
            }
        }
        check_page(get("http://127.0.0.1:9464/metrics")?.as_bytes())
    })
}

fn dashboard() -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(source("deploy/dashboard.json"))?)?)
}

fn check_dashboard(backend: &str) -> Result<()> {
    let dashboard = dashboard()?;
    for panel in dashboard["panels"].as_array().context("no panels")? {
        let title = panel["title"].as_str().context("no title")?;
        for target in panel["targets"].as_array().context("no targets")? {
            let expr = target["expr"].as_str().context("no query")?;
            // No emulator counts cache misses, so cycles stand in for them.
            let expr =
                expr.replace("cpu_cache_misses", "cpu_cycles").replace("llc_misses", "cycles");
            let answer = |variables| {
                let found = || {
                    Ok(Some(query(backend, &fill(&expr, variables))?).filter(|it| !it.is_empty()))
                };
                wait_for(&format!("data for {title}"), found)
            };
            let series = answer([".*"; 3])?;
            println!("{backend}: {title}: {} series", series.len());

            // The emulator takes two cycles for each instruction.
            let of_guest = || value(&answer(["guest", ".*", "loop"])?[0]);
            match title {
                "Instructions per cycle" => close(title, of_guest()?, 0.5, 1.0)?,
                "Last-level misses per thousand instructions" => {
                    close(title, of_guest()?, 2000.0, 1.0)?
                }
                "Cache misses per thousand instructions" => {
                    close(title, of_guest()?, 2000.0, 1.0)?;
                    wait_until("the cache's level", || {
                        let series = answer(["guest", ".*", "loop"])?;
                        Ok(series.len() == 1 && series[0]["metric"]["cgmeter_cache_level"] == "L1D")
                    })?;
                }
                "Who waits on whom" => wait_until("the hog to be blamed", || {
                    let rows = answer(["n1", "shop", "web-0/victim"])?;
                    let mut culprits = rows.iter().map(|row| &row["metric"]);
                    Ok(culprits.any(|it| {
                        it["cgmeter_blame_workload"] == "web-0/hog"
                            && it["cgmeter_blame_namespace"] == "shop"
                    }))
                })?,
                _ => {}
            }
        }
    }
    let variables = dashboard["templating"]["list"].as_array().context("no variables")?;
    let queries =
        variables.iter().filter_map(|it| it["query"].as_str()?.strip_prefix("label_values("));
    let queries: Vec<_> =
        queries.filter_map(|it| it.strip_suffix(')')?.rsplit_once(", ")).collect();
    ensure!(queries.len() == 3, "{queries:?}");
    for ((selector, label), expected) in queries.into_iter().zip(["n1", "shop", "web-0/hog"]) {
        let request = ureq::get(format!("{backend}/api/v1/label/{label}/values"));
        let values = data(request.query("match[]", fill(selector, [".*"; 3])))?;
        ensure!(values.as_array().is_some_and(|all| all.contains(&expected.into())), "{values}");
    }
    Ok(())
}

/// Does what Grafana does with its variables.
fn fill(expr: &str, [node, namespace, workload]: [&str; 3]) -> String {
    let variables = [
        ("$node", node),
        ("$namespace", namespace),
        ("$workload", workload),
        ("$__rate_interval", "1h"),
        ("$__range_s", "3600"),
        ("$__range", "1h"),
    ];
    variables.iter().fold(expr.to_owned(), |expr, (name, value)| expr.replace(name, value))
}

fn query(backend: &str, expr: &str) -> Result<Vec<Value>> {
    // The guest's clock may have run ahead.
    let time = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() + 60;
    let request = ureq::get(format!("{backend}/api/v1/query")).query("time", time.to_string());
    let data = data(request.query("query", expr)).with_context(|| expr.to_owned())?;
    data["result"].as_array().cloned().context("no result")
}

/// Whether `word` is the name of a metric or of a label.
fn is_known(backend: &str, word: &str) -> Result<bool> {
    let lists =
        ["labels", "label/__name__/values"].map(|list| get(&format!("{backend}/api/v1/{list}")));
    Ok(lists.into_iter().collect::<Result<String>>()?.contains(&format!("\"{word}\"")))
}

fn data(request: ureq::RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Value> {
    let mut answer: Value = serde_json::from_reader(request.call()?.into_body().into_reader())?;
    Ok(answer["data"].take())
}

fn value(series: &Value) -> Result<f64> {
    Ok(series["value"][1].as_str().context("no value")?.parse()?)
}

fn check_page(page: &[u8]) -> Result<()> {
    fs::write("/run/page", page)?;
    stdout(tool("promtool", "check metrics")?.stdin(File::open("/run/page")?)).map(drop)
}

/// With the sample configuration, hurried, and the guest's pages as a second target.
/// Returns the alerts' queries too.
fn start_prometheus() -> Result<(Process, Vec<String>)> {
    let config = fs::read_to_string(source("deploy/prometheus.yaml"))?;
    let config = config.replace("30s", "300ms").replace(":9464\"", ":9464\", \"127.0.0.1:9465\"");
    fs::write("/run/prometheus.yaml", config)?;
    fs::copy(source("deploy/alerts.yaml"), "/run/alerts.yaml")?;
    let flags = "--config.file /run/prometheus.yaml --storage.tsdb.path /run/prometheus \
                 --web.listen-address 127.0.0.1:9090 --log.level error";
    let prometheus = Process::spawn(&mut tool("prometheus", flags)?)?;
    let rules = || Ok(data(ureq::get(format!("{PROMETHEUS}/api/v1/rules"))).ok());
    let rules = wait_for("Prometheus", rules)?;
    let groups = rules["groups"].as_array().context("no rules")?;
    let rules = groups.iter().filter_map(|group| group["rules"].as_array()).flatten();
    let queries: Vec<_> =
        rules.filter_map(|rule| Some(rule["query"].as_str()?.to_owned())).collect();
    ensure!(!queries.is_empty(), "no alert was loaded");
    Ok((prometheus, queries))
}

fn recorded(console: &str, tag: &str) -> Result<Vec<Vec<u8>>> {
    let byte = |digits: &[u8]| Ok(u8::from_str_radix(str::from_utf8(digits)?, 16)?);
    let lines = console.lines().filter_map(|line| line.strip_prefix(tag));
    lines.map(|hex| hex.as_bytes().chunks(2).map(byte).collect()).collect()
}

/// Going round again looks like a restart, which changes no ratio.
fn serve_in_turn(listener: &TcpListener, pages: &[Vec<u8>]) {
    for (page, mut stream) in pages.iter().cycle().zip(listener.incoming().flatten()) {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        // Prometheus may have given up, and will try again.
        let _ = stream.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &page[..]].concat());
    }
}
