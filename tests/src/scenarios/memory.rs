//! What the agent takes at its start, and beside a tenant who nests cgroups without end.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};

use crate::agent::{Agent, cgmeter, with_open_files};
use crate::cgroup::Cgroup;
use crate::close_or_above;
use crate::host::Steal;
use crate::load::{Process, enter};
use crate::receiver::{Mood, Protocol, Receiver};

/// The limit covers the maps too.
pub fn starts_in_48_mib() -> Result<()> {
    let cgroup = Cgroup::metered()?;
    let receiver = Receiver::start(Protocol::Http)?;
    cgroup.limit_memory(48)?;
    let mut run =
        cgmeter(&format!("run --interval 200ms --listen 127.0.0.1:0 {}", receiver.flags()));
    let agent = Agent::start(enter(&cgroup, &mut run)?)?;
    receiver.endure(Mood::Accept, 2)?;
    let resident_mib = agent.peak_resident_mib()?;
    let charged_mib = cgroup.peak_mib();
    println!("at most {resident_mib:.1} MiB were resident, and {charged_mib:.1?} charged");
    agent.stop()?;
    receiver.state().store.check()
}

/// One agent sees them being made, and one finds them there, with few files to open.
pub fn deeply_nested_cgroups() -> Result<()> {
    const DEPTH: usize = 2200;
    let top = Cgroup::fresh()?;
    let name = "n".repeat(255);
    let start =
        || Agent::start(&mut with_open_files(cgmeter("stat --format json -e cs"), 1024, 1024));
    let early = start()?;
    let mut nest = Nest { deepest: File::open(&top.dir)?.into(), depth: 0, name: &name };
    for _ in 0..DEPTH {
        nest.deepen()?;
    }
    let late = start()?;
    let steal = Steal::start()?;

    let elsewhere = Cgroup::fresh()?;
    let load = Process::load(&elsewhere, "spin")?;
    let procs = openat(&nest.deepest, "cgroup.procs", OFlags::WRONLY, Mode::empty())?;
    File::from(procs).write_all(load.pid().to_string().as_bytes())?;
    top.wait_for_cpu(1.0)?;
    drop(load);

    for agent in [early, late] {
        let peak_mib = agent.peak_resident_mib()?;
        println!("at most {peak_mib:.1} MiB were resident");
        ensure!(peak_mib < 50.0, "that is over 50 MiB");
        let stat = agent.stop()?;
        stat.said_once(&["over 256 deep", "over 4096 bytes"])?;
        let rows = stat.rows()?.filter(|row| {
            row.cgroup.as_ref().is_some_and(|path| path.starts_with(&format!("{}/", top.path)))
        });
        let row = rows.0.first().context("the work has no row")?;
        ensure!(row.cgroup == Some(top.path.clone() + &format!("/{name}").repeat(15)), "{row:?}");
        // A moved task is charged to its old cgroup until the agent gets to run.
        close_or_above("cpu_s", rows.cpu_s(), top.cpu_s()?, 5.0, steal.seconds()?)?;
    }
    Ok(())
}

/// Cgroups of one name, each inside the last. Their paths are too long to open, so it goes by descriptors.
struct Nest<'a> {
    deepest: OwnedFd,
    depth: usize,
    name: &'a str,
}

impl Nest<'_> {
    fn deepen(&mut self) -> Result<()> {
        mkdirat(&self.deepest, self.name, Mode::RWXU)?;
        self.deepest = openat(&self.deepest, self.name, OFlags::CLOEXEC, Mode::empty())?;
        self.depth += 1;
        Ok(())
    }

    fn remove_deepest(&mut self) -> Result<()> {
        self.deepest = openat(&self.deepest, "..", OFlags::CLOEXEC, Mode::empty())?;
        let remove = || Ok(unlinkat(&self.deepest, self.name, AtFlags::REMOVEDIR).is_ok());
        crate::wait_until("a cgroup to empty", remove)
    }
}

impl Drop for Nest<'_> {
    fn drop(&mut self) {
        if let Err(err) = (0..self.depth).try_for_each(|_| self.remove_deepest()) {
            eprintln!("nested cgroups remain: {err}");
        }
    }
}
