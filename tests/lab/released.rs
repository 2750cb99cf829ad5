//! This build beside the last release's, as on a fleet that is being upgraded.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::{binary, close_or_below, wait_for};
use serde_json::Value;

use crate::host::recording::contention;
use crate::lab;
use crate::lab::terminal::{Terminal, names_the_culprit};

/// Checks that `why` and `top` of the binary `client` can read from a running `agent`.
fn check_reads_from(client: &Path, agent: &Path) -> Result<()> {
    let command = |program, args: &str| {
        let mut command = Command::new(program);
        command.args(args.split(' ')).env_clear();
        command
    };
    let top = Cgroup::fresh()?;
    let _loads = contention(&top)?;
    let steal = Steal::start()?;
    let run = "run -e cpu-clock --listen 127.0.0.1:0 --interval 500ms";
    let agent = Agent::start(&mut command(agent, run))?;
    let from = format!("--from {}", agent.address()?);

    let why = format!("why sufferer --format json --duration 2s {from}");
    let answer = wait_for("two seconds of history", || {
        let answer = serde_json::from_str::<Value>(&output(&mut command(client, &why))?.stdout);
        Ok(answer.ok().filter(|answer| answer["interval_s"].as_f64() > Some(1.9)))
    })?;
    ensure!(answer["culprit"]["name"] == "offender", "{answer}");
    // The workload's one thread is always running or waiting, and steal while it runs is neither.
    let [cpu_s, wait_s, interval_s] =
        ["cpu_s", "wait_s", "interval_s"].map(|key| answer[key].as_f64().unwrap_or_default());
    close_or_below("running and waiting", cpu_s + wait_s, interval_s, 5.0, steal.reported_s()?)?;

    Terminal::of(client, "", &format!("top {from}"))?.wait("the culprit", names_the_culprit)?;
    agent.stop()?;
    Ok(())
}

pub fn each_version_s_why_and_top_read_the_other_s_agent() -> Result<()> {
    let released = lab::part("released")?;
    let ours = binary("cgmeter");
    check_reads_from(&ours, &released)?;
    check_reads_from(&released, &ours)
}
