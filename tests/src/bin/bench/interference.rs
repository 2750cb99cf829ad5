//! A real slowdown beside our estimate of it, and what sampling progress takes from a CPU.

use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;
use serde_json::Value;

use crate::rounds::Rounds;

/// The rounds are limited because each takes some ten seconds.
const MOST_ROUNDS: usize = 7;

pub fn all(rounds: usize) -> Result<()> {
    estimate_a_real_slowdown()?;
    cost_of_sampling(rounds)
}

fn estimate_a_real_slowdown() -> Result<()> {
    println!("A pointer chase beside a stream of writes, as in `doctor --verify`");
    for _ in 0..3 {
        let report: Value =
            serde_json::from_str(&output(&mut cgmeter("doctor --verify --format json"))?.stdout)?;
        let checks = report["checks"].as_array().context("no checks")?;
        let check =
            checks.iter().find(|check| check["check"] == "slowdown").context("no such check")?;
        println!("  {}: estimated {}; {}", check["status"], check["measured"], check["detail"]);
    }
    Ok(())
}

/// Both contenders are `why`. With a progress event it samples throughout, and has half of the
/// budget for that.
fn cost_of_sampling(rounds: usize) -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let spinner = top.child("spinner")?;
    let neighbour = top.child("neighbour")?;
    let _neighbour = Process::load(&neighbour, "neighbour --cpu 0")?;
    let results = Rounds::play(rounds.min(MOST_ROUNDS), 2, |contender| {
        let flags = ["-e page-faults", "-e page-faults --progress-event page-faults"][contender];
        let _why = Agent::start(&mut cgmeter(&format!(
            "why {} --duration 60s --log-level debug {flags}",
            spinner.path
        )))?;
        let warm_up = Process::load(&spinner, &format!("spin --cpu {cpu}"))?;
        std::thread::sleep(Duration::from_millis(2200));
        drop(warm_up);
        let percent =
            Process::load(&spinner, &format!("interrupted 1500 --cpu {cpu}"))?.finish()?;
        Ok(percent.parse::<f64>()?)
    })?;
    println!(
        "Percent of a busy CPU that sampling takes, by the gaps in a loop that reads the clock: {:.2}",
        results.median(|round| round[1] - round[0])
    );
    println!("  It is allowed 0.5 in `why`. An agent is allowed 2, for a tenth of the time.");
    Ok(())
}
