//! Measures what readers that loop on the history do to the agent, and to its scrapes and probes.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::quantile;
use cgmeter_tests::readers::{LoopingReaders, send};

use crate::EVENTS;
use crate::footprint::crowd;

const WORKLOADS: usize = 10_000;
const READERS: usize = 24;

/// The history has three intervals after this long.
const WARM_UP: Duration = Duration::from_secs(32);

/// The CPU time is taken over two whole intervals.
const WATCHED: Duration = Duration::from_secs(20);

/// Scrapes are this far apart, and probes of `/healthz` fill the time between two.
const SCRAPES: usize = 7;
const PROBES_PER_SCRAPE: usize = 40;
const PROBE_PERIOD: Duration = Duration::from_millis(100);

const SCRAPER_HEADERS: &[&str] =
    &["X-Prometheus-Scrape-Timeout-Seconds: 10", "Accept-Encoding: gzip"];

struct Figures {
    cpu_percent: f64,
    peak_mib: f64,
    scrapes_ms: Vec<f64>,
    probes_ms: Vec<f64>,
}

pub fn beside_scrapes() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let _crowd = crowd(&top, WORKLOADS, 5000)?;
    let run = format!("run -e {EVENTS} --listen 127.0.0.1:0 --record {}", dir.path().display());
    let agent = Agent::start(&mut cgmeter(&run))?;
    sleep(WARM_UP);
    let alone = measure(&agent)?;
    let readers = LoopingReaders::start(&agent.address()?, READERS);
    let beside = measure(&agent)?;

    println!("{WORKLOADS} workloads, alone and beside {READERS} readers that loop on the history");
    println!(
        "  The agent, with no scrapes: {:.1}% of a CPU, and {:.1}%",
        alone.cpu_percent, beside.cpu_percent
    );
    compare("/metrics", alone.scrapes_ms, beside.scrapes_ms);
    compare("/healthz", alone.probes_ms, beside.probes_ms);
    println!("  Its peak memory: {:.0} MiB, and {:.0} MiB", alone.peak_mib, beside.peak_mib);
    println!("  The readers got {} answers and {} refusals", readers.answered(), readers.refused());
    Ok(())
}

fn measure(agent: &Agent) -> Result<Figures> {
    let address = agent.address()?;
    let before_s = agent.process.cpu_s()?;
    sleep(WATCHED);
    let cpu_percent = 100.0 * (agent.process.cpu_s()? - before_s) / WATCHED.as_secs_f64();
    let mut scrapes_ms = Vec::new();
    let mut probes_ms = Vec::new();
    for _ in 0..SCRAPES {
        scrapes_ms.push(time_ms(&address, "/metrics", SCRAPER_HEADERS)?);
        for _ in 0..PROBES_PER_SCRAPE {
            sleep(PROBE_PERIOD);
            probes_ms.push(time_ms(&address, "/healthz", &[])?);
        }
    }
    Ok(Figures { cpu_percent, peak_mib: agent.peak_resident_mib()?, scrapes_ms, probes_ms })
}

fn time_ms(address: &str, route: &str, headers: &[&str]) -> Result<f64> {
    let began = Instant::now();
    let bytes = io::copy(&mut send(address, route, headers)?, &mut io::sink())?;
    ensure!(bytes != 0, "{route} gave nothing");
    Ok(1e3 * began.elapsed().as_secs_f64())
}

fn compare(route: &str, alone_ms: Vec<f64>, beside_ms: Vec<f64>) {
    for (name, rank) in [("median", 0.5), ("90th percentile", 0.9)] {
        let alone = quantile(alone_ms.clone(), rank);
        let beside = quantile(beside_ms.clone(), rank);
        let factor = beside / alone;
        println!("  {route}, {name}: {alone:.2} ms, and {beside:.2} ms ({factor:.2} times)");
    }
}
