//! Incidents in which the victim only sleeps, and sleepers with which nothing is wrong.

use std::fs;

use anyhow::{Result, ensure};

use super::{Redis, agent, ask, expect_no_culprit, program, run, why};
use crate::agent::output;
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{host, wait_until};

pub fn throttled_server() -> Result<()> {
    let server = Cgroup::controlled("cpu")?;
    let client = Cgroup::fresh()?;
    let _redis = Redis::start(&server, &client, None)?;
    expect_no_culprit(&client)?;
    server.limit_cpu(3_000)?;
    let answer = why(&client)?.is("dependency", Some(&server))?;
    answer.says("/summary", "which is held back by its CPU quota")?;
    why(&server)?.is("quota", None)?;
    Ok(())
}

pub fn held_file_lock() -> Result<()> {
    let waiter = Cgroup::fresh()?;
    let holder = Cgroup::fresh()?;
    let file = tempfile::NamedTempFile::new()?;
    let flock = || program(&format!("flock --no-fork {} sleep 600", file.path().display()), None);
    let is_listed = |pid: u32| Ok(fs::read_to_string("/proc/locks")?.contains(&format!(" {pid} ")));
    let first = Process::spawn_in(&holder, flock())?;
    wait_until("the lock to be taken", || is_listed(first.pid()))?;
    expect_no_culprit(&holder)?.is("none", None)?;
    let second = Process::spawn_in(&waiter, flock())?;
    wait_until("the lock to be waited for", || is_listed(second.pid()))?;
    why(&waiter)?.is("blocked", Some(&holder))?.says("/evidence/stack/0", "lock")
}

/// The sleeper's timer fires while a crowded workload has the CPU, which must not count as that workload
/// waking it.
pub fn healthy_sleepers() -> Result<()> {
    let sleeper = Cgroup::fresh()?;
    let crowded = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let _crowded = run(&crowded, &format!("spin --threads 4 --cpu {cpu}"))?;
    let _sleeper = Process::load(
        &sleeper,
        &format!("spin --fifo 1 --cpu {cpu} --burn-us 200 --sleep-us 20000"),
    )?;
    ask(&format!("{} --duration 1500ms", sleeper.path))?
        .is("none", None)?
        .says("/notes/0", "This covers")?;

    // A log's reader asks nothing of the writer, however long that waits.
    let reader = Cgroup::fresh()?;
    let (output_end, input_end) = std::io::pipe()?;
    let mut cat = program("cat", Some(0));
    let mut writer = program("sh -c", Some(cpu));
    cat.stdin(output_end);
    writer.arg("while echo; do sleep 0.05; done").stdout(input_end);
    let _log = (Process::spawn_in(&reader, cat)?, Process::spawn_in(&crowded, writer)?);
    why(&reader)?.is("none", None)?;

    // `why` must give up on an unknown name at once, and not after the ten minutes.
    let missing = output(&mut agent("why no-such-workload --duration 10m"))?;
    ensure!(missing.status.code() == Some(1), "{}", missing.stderr);
    missing.said_once(&["no workload is called"])
}
