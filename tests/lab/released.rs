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

const RUN: &str = "run -e cpu-clock --listen 127.0.0.1:0 --interval 500ms";

fn command(program: &Path, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split(' ')).env_clear();
    command
}

/// Checks that `why` and `top` of the binary `client` can read from a running `agent`.
fn check_reads_from(client: &Path, agent: &Path) -> Result<()> {
    let top = Cgroup::fresh()?;
    let _loads = contention(&top)?;
    let steal = Steal::start()?;
    let agent = Agent::start(&mut command(agent, RUN))?;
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

/// Checks that the binary `client` says that a running `agent` is too new for it.
fn check_refuses(client: &Path, agent: &Path) -> Result<()> {
    let agent = Agent::start(&mut command(agent, RUN))?;
    let why = format!("why --duration 1s --from {}", agent.address()?);
    wait_for("a refusal that names the versions", || {
        let stderr = output(&mut command(client, &why))?.stderr;
        Ok(stderr.contains("it is of version 2, and this cgmeter reads version 1").then_some(()))
    })?;
    agent.stop()?;
    Ok(())
}

pub fn a_released_agent_is_read_and_a_released_reader_says_that_it_is_too_old() -> Result<()> {
    let released = lab::part("released")?;
    let ours = binary("cgmeter");
    check_reads_from(&ours, &released)?;
    check_refuses(&released, &ours)
}
