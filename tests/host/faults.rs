//! The agent when its own system calls fail, or nobody reads what it prints.

use std::io::{PipeReader, PipeWriter, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::cgmeter;
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::host::free_address;
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::{wait_for, wait_until};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::host::churn::{check_cpu, export};
use crate::host::listen::{get, value};

const CPU_TIME: &str = "cgmeter.cpu.time";
/// A closer look may fail to iterate too. Its warning starts with the name of its own step.
const READING_FAILED: &str = "warning: iterating over tasks";

pub fn running_out_of_descriptors_for_a_while_loses_nothing() -> Result<()> {
    let (receiver, agent) = export("")?;
    let cgroup = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let pid = Some(Pid::from_child(&agent.process.0));
    let usual_limit = prlimit(pid, Resource::Nofile, rustix::process::getrlimit(Resource::Nofile))?;
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..usual_limit })?;
    burn(&cgroup, 200)?;
    wait_until("both errors", || {
        let log = agent.log();
        ensure!(!log.contains("cgmeter: error"), "{log}");
        Ok(log.contains(READING_FAILED) && log.contains("cpu/online"))
    })?;
    prlimit(pid, Resource::Nofile, usual_limit)?;
    burn(&cgroup, 200)?;
    receiver.endure(Mood::Accept, 2)?;
    agent.stop()?.said_once(&[READING_FAILED, "Too many open files", "trying again"])?;
    let store = &receiver.state().store;
    ensure!(store.health("errors") >= Some(2.0), "the errors are not counted");
    check_cpu(store.total(&cgroup.path, CPU_TIME), &cgroup, &steal, 2)?;
    store.check()
}

pub fn a_full_pipe_holds_up_neither_a_signal_nor_another_output() -> Result<()> {
    let start = |args: &str| {
        let (reader, writer) = full_pipe()?;
        let mut command = cgmeter(&format!("{args} -e cs"));
        let process = Process::spawn(command.stdout(writer.try_clone()?).stderr(writer))?;
        anyhow::Ok((process, reader))
    };
    let stop = |mut process: Process| {
        process.signal(Signal::TERM)?;
        wait_for("it to stop", || Ok(process.0.try_wait()?))
    };
    let receiver = Receiver::start(Protocol::Http)?;
    let address = free_address()?.to_string();
    let flags = format!("run --interval 50ms --exporter console --listen {address}");
    let (run, _reader) = start(&flags)?;
    wait_until("tables to be dropped", || {
        let page = scrape_with_timeout(&address).unwrap_or_default();
        Ok(value(&page, &["cgmeter_agent_drops", "output_blocked"]) >= Some(5.0))
    })?;
    ensure!(get(&address, "/healthz")? == "ok\n");
    ensure!(stop(run)?.success());

    let (run, _reader) = start(&format!("run --interval 50ms {}", receiver.flags()))?;
    receiver.endure(Mood::Accept, 3)?;
    ensure!(stop(run)?.success());

    for args in ["stat --interval 50ms", "stat --duration 50ms", "why / --duration 200ms"] {
        let (process, _reader) = start(args)?;
        let is_output_thread = |tid: &u32| {
            let name = std::fs::read_to_string(format!("/proc/{}/task/{tid}/comm", process.pid()));
            name.is_ok_and(|name| name == "output\n")
        };
        wait_until("its output", || Ok(process.threads()?.iter().any(is_output_thread)))?;
        ensure!(stop(process)?.code() == Some(1), "`{args}` does not admit that output was lost");
    }
    Ok(())
}

/// Gives up after a few seconds, so that a blocked agent cannot hang the test.
fn scrape_with_timeout(address: &str) -> Result<String> {
    let config = ureq::get(format!("http://{address}/metrics")).config();
    let request = config.timeout_global(Some(Duration::from_secs(5))).build();
    Ok(request.call()?.body_mut().read_to_string()?)
}

/// A pipe in which the next write blocks.
fn full_pipe() -> Result<(PipeReader, PipeWriter)> {
    let (reader, mut writer) = std::io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    while writer.write(&[0; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false)?;
    Ok((reader, writer))
}
