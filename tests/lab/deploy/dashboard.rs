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
use crate::host::node::{Node, stdout};
use crate::lab;
use crate::lab::backends::Victoria;
use crate::lab::guest::Guest;

const PROMETHEUS: &str = "http://127.0.0.1:9090";
const UID: &str = "9e8d7c6b-5a49-4382-a1b0-c9d8e7f6a5b4";

/// The values of the variables `node`, `namespace` and `workload` that select everything.
const EVERYTHING: [&str; 3] = [".*"; 3];
/// The values of those variables that select the guest's loop.
const GUEST_LOOP: [&str; 3] = ["guest", ".*", "loop"];

pub fn promtool_passes_the_configuration_and_the_alerts_fire_as_meant() -> Result<()> {
    stdout(tool("promtool", "check config")?.arg(source("deploy/prometheus.yaml")))?;
    stdout(tool("promtool", "test rules")?.arg(source("tests/lab/deploy/alerts.yaml")))?;
    Ok(())
}

pub fn the_dashboard_keeps_to_grafanas_schema() -> Result<()> {
    let schema = lab::part("grafana-schema")?;
    let file = tempfile::NamedTempFile::with_suffix(".json")?;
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

/// `$__rate_interval` is at least four times a query's minimum interval, and the longest interval
/// in the shipped settings is 30 s.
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
        let [server, caller] = [node.top.child("server")?, node.top.child("caller")?];
        let _server = Process::load(&server, "answer 127.0.0.1:8080 100")?.ready()?;
        let _caller = Process::load(&caller, "ask 127.0.0.1:8080 3 600")?;
        let _agent = Agent::start(&mut cgmeter(&format!(
            "run --interval 300ms -e cpu-clock --progress-event page-faults --node-name n1 --listen 127.0.0.1:9464 \
             --otlp-endpoint {}",
            victoria.endpoint()
        )))?;
        // This workload stalls in reclaim, and is then killed.
        let greedy = Cgroup::metered()?;
        greedy.limit_memory(16)?;
        Process::load(&greedy, "grow 4096")?.wait_for_exit()?;
        let (_prometheus, alerts) = start_prometheus()?;

        for backend in [&format!("http://{}", victoria.address), PROMETHEUS] {
            check_dashboard(backend).with_context(|| format!("at {backend}"))?;
            for alert in &alerts {
                query(backend, alert)?;
                check_names_exist(backend, alert)?;
            }
        }
        check_page(get("http://127.0.0.1:9464/metrics")?.as_bytes())
    })
}

fn dashboard() -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(source("deploy/dashboard.json"))?)?)
}

/// Each `cgmeter_` word in an alert is a metric or a label. With one misspelt, it would never fire.
fn check_names_exist(backend: &str, alert: &str) -> Result<()> {
    let words = alert.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for word in words.filter(|word| word.starts_with("cgmeter_")) {
        ensure!(is_known(backend, word)?, "{backend} has no {word}");
    }
    Ok(())
}

fn check_dashboard(backend: &str) -> Result<()> {
    let dashboard = dashboard()?;
    for panel in dashboard["panels"].as_array().context("no panels")? {
        let title = panel["title"].as_str().context("no title")?;
        for target in panel["targets"].as_array().context("no targets")? {
            check_panel_query(backend, title, target["expr"].as_str().context("no query")?)?;
        }
    }
    check_variables(backend, &dashboard)
}

/// Every query must have an answer. For some panels the right answer is known too.
fn check_panel_query(backend: &str, title: &str, expr: &str) -> Result<()> {
    // No emulator counts cache misses, so cycles stand in for them.
    let expr = expr.replace("cpu_cache_misses", "cpu_cycles").replace("llc_misses", "cycles");
    let answer = |variables| {
        wait_for(&format!("data for {title}"), || {
            let series = query(backend, &fill(&expr, variables))?;
            Ok((!series.is_empty()).then_some(series))
        })
    };
    let series = answer(EVERYTHING)?;
    println!("{backend}: {title}: {} series", series.len());

    // The emulator takes two cycles for each instruction.
    let of_guest = || value(&answer(GUEST_LOOP)?[0]);
    match title {
        "Instructions per cycle" => close(title, of_guest()?, 0.5, 1.0),
        "Last-level misses per thousand instructions" => close(title, of_guest()?, 2000.0, 1.0),
        "Cache misses per thousand instructions" => {
            close(title, of_guest()?, 2000.0, 1.0)?;
            wait_until("the cache's level", || {
                let series = answer(GUEST_LOOP)?;
                Ok(series.len() == 1 && series[0]["metric"]["cgmeter_cache_level"] == "L1D")
            })
        }
        "Replies awaited" => wait_until("the server to be named", || {
            let names_it = |row: &Value| row["metric"]["cgmeter_blame_workload"] == "server";
            Ok(answer(EVERYTHING)?.iter().any(names_it))
        }),
        "Who waits on whom" => wait_until("the hog to be blamed", || {
            let rows = answer(["n1", "shop", "web-0/victim"])?;
            Ok(rows.iter().any(|row| {
                let labels = &row["metric"];
                labels["cgmeter_blame_workload"] == "web-0/hog"
                    && labels["cgmeter_blame_namespace"] == "shop"
            }))
        }),
        _ => Ok(()),
    }
}

/// The variables must offer this test's node, namespace and workload.
fn check_variables(backend: &str, dashboard: &Value) -> Result<()> {
    let variables = dashboard["templating"]["list"].as_array().context("no variables")?;
    let queries: Vec<_> = variables.iter().filter_map(selector_and_label).collect();
    ensure!(queries.len() == 3, "{queries:?}");
    for ((selector, label), expected) in queries.into_iter().zip(["n1", "shop", "web-0/hog"]) {
        let request = ureq::get(format!("{backend}/api/v1/label/{label}/values"));
        let values = data(request.query("match[]", fill(selector, EVERYTHING)))?;
        ensure!(values.as_array().is_some_and(|all| all.contains(&expected.into())), "{values}");
    }
    Ok(())
}

/// The arguments of a variable whose query is `label_values(SELECTOR, LABEL)`.
fn selector_and_label(variable: &Value) -> Option<(&str, &str)> {
    let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?.strip_suffix(')')?;
    arguments.rsplit_once(", ")
}

/// Replaces the variables in a query, as Grafana would.
fn fill(expr: &str, [node, namespace, workload]: [&str; 3]) -> String {
    let variables = [
        ("$node", node),
        ("$namespace", namespace),
        ("$workload", workload),
        ("$__rate_interval", "1h"),
        ("$__range_s", "3600"),
        ("$__range", "1h"),
    ];
    let mut filled = expr.to_owned();
    for (name, value) in variables {
        filled = filled.replace(name, value);
    }
    filled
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
    let labels = get(&format!("{backend}/api/v1/labels"))?;
    let metrics = get(&format!("{backend}/api/v1/label/__name__/values"))?;
    let quoted = format!("\"{word}\"");
    Ok(labels.contains(&quoted) || metrics.contains(&quoted))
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
    stdout(tool("promtool", "check metrics")?.stdin(File::open("/run/page")?))?;
    Ok(())
}

/// Starts Prometheus with the sample configuration, but with shorter periods and with the guest's
/// pages as a second target. Returns the alerts' queries too.
fn start_prometheus() -> Result<(Process, Vec<String>)> {
    let config = fs::read_to_string(source("deploy/prometheus.yaml"))?;
    let config = config.replace("30s", "300ms").replace(":9464\"", ":9464\", \"127.0.0.1:9465\"");
    fs::write("/run/prometheus.yaml", config)?;
    fs::copy(source("deploy/alerts.yaml"), "/run/alerts.yaml")?;
    let flags = "--config.file /run/prometheus.yaml --storage.tsdb.path /run/prometheus \
                 --web.listen-address 127.0.0.1:9090 --log.level error";
    let prometheus = Process::spawn(&mut tool("prometheus", flags)?)?;
    let fetch_rules = || Ok(data(ureq::get(format!("{PROMETHEUS}/api/v1/rules"))).ok());
    let loaded = wait_for("Prometheus", fetch_rules)?;
    let groups = loaded["groups"].as_array().context("no rules")?;
    let rules = groups.iter().filter_map(|group| group["rules"].as_array()).flatten();
    let queries: Vec<_> =
        rules.filter_map(|rule| Some(rule["query"].as_str()?.to_owned())).collect();
    ensure!(!queries.is_empty(), "no alert was loaded");
    Ok((prometheus, queries))
}

/// Decodes the hexadecimal payloads that the guest printed after `tag`, one on each line.
fn recorded(console: &str, tag: &str) -> Result<Vec<Vec<u8>>> {
    let byte = |digits: &[u8]| Ok(u8::from_str_radix(str::from_utf8(digits)?, 16)?);
    let lines = console.lines().filter_map(|line| line.strip_prefix(tag));
    lines.map(|hex| hex.as_bytes().chunks(2).map(byte).collect()).collect()
}

/// Answers each request with the next page. The return to the first page looks like a restart of
/// the agent, which changes no ratio.
fn serve_in_turn(listener: &TcpListener, pages: &[Vec<u8>]) {
    for (page, mut stream) in pages.iter().cycle().zip(listener.incoming().flatten()) {
        // The request ends with an empty line.
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        // Prometheus may have given up, and will try again.
        let _ = stream.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &page[..]].concat());
    }
}
