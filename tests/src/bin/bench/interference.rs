//! A real slowdown beside our estimate of it, and what sampling progress takes from a CPU.

use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;
use serde_json::Value;

use crate::rounds::Rounds;

/// A round takes some ten seconds.
const MOST_ROUNDS: usize = 7;

pub fn all(rounds: usize) -> Result<()> {
    println!("A pointer chase beside a stream of writes, as in `doctor --verify`");
    for _ in 0..3 {
        let report: Value =
            serde_json::from_str(&output(&mut cgmeter("doctor --verify --format json"))?.stdout)?;
        let checks = report["checks"].as_array().context("no checks")?;
        let check = checks.iter().find(|it| it["check"] == "slowdown").context("no such check")?;
        println!("  {}: estimated {}; {}", check["status"], check["measured"], check["detail"]);
    }

    // Both contenders are `why`, which samples throughout and has half of the budget for that.
    let (top, cpu) = (Cgroup::fresh()?, host::last_cpu()?);
    let (spinner, neighbour) = (top.child("spinner")?, top.child("neighbour")?);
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
        Ok(Process::load(&spinner, &format!("interrupted 1500 --cpu {cpu}"))?
            .finish()?
            .parse::<f64>()?)
    })?;
    println!(
        "Percent of a busy CPU that sampling takes, by the gaps in a loop that reads the clock: {:.2}",
        results.median(|round| round[1] - round[0])
    );
    println!("  It is allowed 0.5 in `why`. An agent is allowed 2, for a tenth of the time.");
    Ok(())
}
