//! Measures the table in `docs/guides/fleet.md`.

use std::thread;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::scenarios::containers::log_for;
use cgmeter_tests::wait_until;

use super::get;
use crate::host::node::Node;

const PODS: usize = 20;
const CONTAINERS: [&str; 2] = ["app", "proxy"];

/// Each setting must cost less than the defaults, which come first. Only the series and the page
/// are compared, since the size of a push varies too much.
const SETTINGS: [&str; 6] = [
    "",
    "--culprits 0",
    "--wait-buckets 100us,1ms,10ms,100ms",
    "--disable-metric *.wait.duration",
    "--disable-metric *.wait.duration --disable-metric *.switches --disable-metric *.perf.counted.time --culprits 0",
    "--group-by pod",
];

/// What one container costs. The fields are the table's columns.
struct Cost {
    series: f64,
    otlp_bytes: f64,
    otlp_gzip_bytes: f64,
    page_bytes: f64,
    page_gzip_bytes: f64,
}

pub fn each_setting_cuts_series_and_bytes() -> Result<()> {
    Node::isolate(|node| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut hex = |digits| (0..digits).map(|_| random.digit(16)).collect::<String>();
        let slice = node.top.child("kubepods.slice")?;
        let class = slice.child("kubepods-burstable.slice")?;
        let mut loads = Vec::new();
        let mut cgroups = Vec::new();
        for _ in 0..PODS {
            let uid = [8, 4, 4, 4, 12].map(&mut hex).join("-");
            let name = format!("checkout-{}-{}", hex(10), hex(5));
            let pod =
                class.child(format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_")))?;
            for container in CONTAINERS {
                let id = hex(64);
                log_for("/var/log".as_ref(), ["production", &name, &uid], (container, &id))?;
                let cgroup = pod.child(format!("cri-containerd-{id}.scope"))?;
                // Together they keep one CPU busy, so that each has culprits to name.
                loads.push(Process::load(&cgroup, "spin --cpu 0 --burn-us 400 --sleep-us 25000")?);
                cgroups.push(cgroup);
            }
            cgroups.push(pod);
        }

        let costs = thread::scope(|scope| {
            let include = &slice.path;
            let runs = SETTINGS.map(|setting| scope.spawn(move || measure(include, setting)));
            runs.map(|run| run.join().unwrap())
        });
        loads.clear();
        let costs = costs.into_iter().collect::<Result<Vec<_>>>()?;
        println!("| Setting | Series | OTLP | OTLP, gzip | `/metrics` | `/metrics`, gzip |");
        for (setting, cost) in SETTINGS.iter().zip(&costs) {
            let Cost { series, otlp_bytes, otlp_gzip_bytes, page_bytes, page_gzip_bytes } = cost;
            let cells = [series, otlp_bytes, otlp_gzip_bytes, page_bytes, page_gzip_bytes];
            println!("| `{setting}` | {} |", cells.map(|cell| format!("{cell:.1}")).join(" | "));
        }
        let default = &costs[0];
        for (setting, cost) in SETTINGS.iter().zip(&costs).skip(1) {
            let saves = cost.series < default.series && cost.page_bytes < default.page_bytes;
            ensure!(saves, "`{setting}` saves nothing");
        }
        Ok(())
    })
}

fn measure(include: &str, setting: &str) -> Result<Cost> {
    let receiver = Receiver::start(Protocol::Http)?;
    // Three events that every host has stand in for the three default ones.
    let agent = Agent::start(&mut cgmeter(&format!(
        "run --interval 500ms -e cpu-clock,task-clock,cs --include {include} {setting} \
         --node-name node-0123.eu-1.example --listen 127.0.0.1:0 --otlp-compression gzip {}",
        receiver.flags()
    )))?;
    let log = agent.log();
    let url =
        log.split_whitespace().find(|word| word.starts_with("http:")).context("no address")?;
    let workloads = if setting.contains("pod") { PODS } else { PODS * CONTAINERS.len() };
    wait_until(
        "every workload",
        || Ok(receiver.state().store.below(include).count() == workloads),
    )?;
    receiver.endure(Mood::Accept, 8)?;

    let page = get(&format!("{url}/metrics"))?;
    let gzipped = ureq::get(format!("{url}/metrics")).header("Accept-Encoding", "gzip").call()?;
    let page_gzip_bytes = gzipped.into_body().read_to_vec()?.len();
    let series = page.lines().filter(|line| line.contains(include)).count();
    // A request in which series start or end is larger, so this takes the median of five.
    let state = receiver.state();
    let requests = state.requests.iter().rev().filter(|request| request.has_workloads);
    let mut requests: Vec<_> = requests.take(5).collect();
    requests.sort_by_key(|request| request.bytes);
    let median = requests[2];
    let otlp_gzip_bytes =
        median.headers.get("content-length").context("no length")?.to_str()?.parse()?;

    let per_container = |total: usize| total as f64 / (PODS * CONTAINERS.len()) as f64;
    Ok(Cost {
        series: per_container(series),
        otlp_bytes: per_container(median.bytes),
        otlp_gzip_bytes: per_container(otlp_gzip_bytes),
        page_bytes: per_container(page.len()),
        page_gzip_bytes: per_container(page_gzip_bytes),
    })
}
