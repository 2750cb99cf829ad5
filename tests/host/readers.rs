//! Who may read what through an agent's port, and what readers may cost it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{PublicCopy, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::readers::{LoopingReaders, ask, routes_that_show};
use cgmeter_tests::{binary, wait_for, wait_until};
use rustix::thread::CapabilitySet;
use serde_json::Value;

use crate::host::listen::{get, listen, value};

/// The name of a process that no route may show without the token.
pub const PLANTED: &str = "xyzzy-plugh";

const TOKEN: &str = "open-sesame";
const BEARER: &str = "Authorization: Bearer open-sesame";

/// Starts a process called [`PLANTED`], which is busy enough to be named.
pub fn plant(cgroup: &Cgroup) -> Result<Process> {
    let dir = tempfile::tempdir()?;
    let link = dir.path().join(PLANTED);
    symlink(binary("load"), &link)?;
    let mut command = Command::new(link);
    command.args(["spin", "--burn-us", "1000", "--sleep-us", "20000"]);
    Process::spawn_in(cgroup, command)
}

/// Waits until the agent has recorded the planted process. It must show it only with `token`.
pub fn check_only_the_token_shows_it(address: &str, token: &str) -> Result<()> {
    let bearer = format!("Authorization: Bearer {token}");
    let all = ["/history", "/history/v1", "/history/v1/recording"];
    wait_until("the process to be recorded", || {
        let shown = routes_that_show(PLANTED, address, &[])?;
        ensure!(shown.is_empty(), "anyone can read the process's name in {shown:?}");
        Ok(routes_that_show(PLANTED, address, &[&bearer])? == all)
    })?;
    for word in [PLANTED, "\"pid\""] {
        let shown = routes_that_show(word, address, &[])?;
        ensure!(shown.is_empty(), "anyone can read {word} in {shown:?}");
    }
    Ok(())
}

/// Expects that an answer of `why --format json` names this process, or else says that it was withheld.
pub fn check_answer(json: &str, process: Option<&Process>) -> Result<()> {
    let answer: Value = serde_json::from_str(json)?;
    let says_withheld = answer["notes"].to_string().contains("were withheld");
    ensure!(answer["verdict"].is_string() && says_withheld == process.is_none(), "{answer}");
    match process {
        Some(process) => {
            let named = &answer["processes"][0];
            ensure!(named["comm"] == PLANTED && named["pid"] == process.pid(), "{answer}");
        }
        None => ensure!(answer["processes"].is_null() && !json.contains(PLANTED), "{answer}"),
    }
    Ok(())
}

pub fn processes_are_only_for_readers_with_the_token() -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let dir = temporary.path().display();
    fs::write(format!("{dir}/token"), format!("\u{feff}{TOKEN}\r\n"))?;
    fs::write(format!("{dir}/wrong"), "hunter2\n")?;
    fs::write(format!("{dir}/empty"), "\n")?;
    let cgroup = Cgroup::fresh()?;
    let path = &cgroup.path;
    let process = plant(&cgroup)?;
    fs::write(format!("{dir}/settings"), format!("token-file = '{dir}/token'"))?;
    let (agent, address) = listen(&format!(
        "--interval 100ms --include {path} --record {dir}/recording --config {dir}/settings \
         --log-level debug"
    ))?;
    check_only_the_token_shows_it(&address, TOKEN)?;

    let copy = PublicCopy::new()?;
    let as_nobody = |args: &str| output(&mut copy.as_nobody(args, CapabilitySet::empty()));
    let why = format!("why {path} --from {address} --format json");
    check_answer(&as_nobody(&why)?.succeeded()?.stdout, None)?;
    as_nobody(&format!("why {PLANTED} --from {address}"))?.refused(1, &["were withheld"])?;
    let mut with_token = cgmeter(&why);
    with_token.env("CGMETER_TOKEN_FILE", format!("{dir}/token"));
    check_answer(&output(&mut with_token)?.succeeded()?.stdout, Some(&process))?;

    let run = |args: String| output(&mut cgmeter(&args));
    for command in ["save", "report"] {
        let wrote = run(format!("{command} --from {address} -o {dir}/{command}"))?.succeeded()?;
        wrote.said_once(&["were withheld", "--token-file"])?;
    }
    ensure!(fs::read_to_string(format!("{dir}/report"))?.contains("were withheld"));
    let from_saved = run(format!("why {path} --from {dir}/save --format json"))?.succeeded()?;
    check_answer(&from_saved.stdout, None)?;

    run(format!("{why} --token-file {dir}/wrong"))?.refused(1, &["refused the token"])?;
    run(format!("{why} --token-file {dir}/absent"))?.refused(2, &["cannot read", "absent"])?;
    run(format!("run --token-file {dir}/empty"))?.refused(2, &["--token-file", "is empty"])?;
    let refusals = ["cgmeter_agent_history_refusals_total", "wrong_token"];
    wait_until("a count", || Ok(value(&get(&address, "/metrics")?, &refusals) == Some(1.0)))?;
    let log = agent.stop()?.stderr;
    ensure!(!log.contains(TOKEN) && !log.contains("hunter2"), "{log}");
    Ok(())
}

pub fn looping_readers_get_a_bounded_share_and_then_429() -> Result<()> {
    /// They may first spend one second that has been saved up.
    const MOST_CPU_BEFORE_A_REFUSAL_S: f64 = 3.0;
    const WATCHED: Duration = Duration::from_secs(2);
    let temporary = tempfile::tempdir()?;
    let dir = temporary.path().display();
    let cgroup = Cgroup::fresh()?;
    let _process = plant(&cgroup)?;
    fs::write(format!("{dir}/token"), TOKEN)?;
    fs::write(format!("{dir}/settings"), format!("token-file = '{dir}/token'"))?;
    let (agent, address) = listen(&format!(
        "--interval 500ms --include {} --record {dir}/recording --config {dir}/settings",
        cgroup.path
    ))?;
    let at_first_s = agent.process.cpu_s()?;
    let readers = LoopingReaders::start(&address, 24);
    wait_until("a refusal", || {
        let used_s = agent.process.cpu_s()? - at_first_s;
        ensure!(used_s < MOST_CPU_BEFORE_A_REFUSAL_S, "{used_s:.1} s of CPU, and no refusal");
        Ok(readers.refused() != 0)
    })?;

    let began = Instant::now();
    let before_s = agent.process.cpu_s()?;
    let refusal = wait_for("a refusal of our own", || {
        Ok(Some(ask(&address, "/history", &[])?).filter(|answer| answer.status == 429))
    })?;
    ensure!(refusal.head.contains("retry-after: "), "{}", refusal.head);
    for (route, headers) in [("/metrics", &[][..]), ("/healthz", &[]), ("/history", &[BEARER])] {
        ensure!(ask(&address, route, headers)?.status == 200, "{route} was refused");
    }
    sleep(WATCHED.saturating_sub(began.elapsed()));
    let share = (agent.process.cpu_s()? - before_s) / began.elapsed().as_secs_f64();
    let answered = readers.answered();
    println!("{:.1}% of a CPU; {answered} answers, {} refusals", 100.0 * share, readers.refused());
    ensure!(share < 0.25);
    let refusals = ["cgmeter_agent_history_refusals_total", "busy"];
    wait_until("a count", || Ok(value(&get(&address, "/metrics")?, &refusals) > Some(0.0)))?;

    drop(readers);
    output(&mut cgmeter(&format!("why {} --since 1h --from {address}", cgroup.path)))?
        .succeeded()?;
    Ok(())
}
