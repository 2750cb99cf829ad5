//! Facts about the machine that a scenario runs on, from sources other than the agent.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// When a running task changes cgroup, `cpu.stat` gives the new one its time since the last tick.
pub const TICK_S: f64 = 0.004;

pub fn cgroup2_mount() -> Result<PathBuf> {
    mount(|kind, _| kind == "cgroup2")?.context("no cgroup2 mount")
}

pub fn v1_mount(controller: &str) -> Result<Option<PathBuf>> {
    mount(|kind, options| kind == "cgroup" && options.split(',').any(|option| option == controller))
}

fn mount(is_wanted: impl Fn(&str, &str) -> bool) -> Result<Option<PathBuf>> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let mut fields = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    Ok(fields.find(|fields| is_wanted(fields[2], fields[3])).map(|fields| fields[1].into()))
}

pub fn cpus() -> Result<usize> {
    let stat = fs::read_to_string("/proc/stat")?;
    Ok(stat.lines().filter(|line| line.starts_with("cpu")).count() - 1)
}

/// The CPU that pinned workloads use. The agent keeps to CPU 0 where that matters.
pub fn last_cpu() -> Result<usize> {
    Ok(cpus()? - 1)
}

/// Measures how long the hypervisor keeps our CPUs from us. That is in the time from switch to
/// switch, and in nobody's CPU time.
pub struct Steal(f64);

impl Steal {
    pub fn start() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat")?;
        let ticks: f64 = stat.split_whitespace().nth(8).context("no steal time")?.parse()?;
        Ok(Self(ticks / rustix::param::clock_ticks_per_second() as f64))
    }

    /// The most that it can have been, as the kernel reports whole ticks.
    pub fn seconds(&self) -> Result<f64> {
        Ok(self.reported_s()? + 1.0 / rustix::param::clock_ticks_per_second() as f64)
    }

    pub fn reported_s(&self) -> Result<f64> {
        Ok(Self::start()?.0 - self.0)
    }
}

/// The time that interrupts have taken from all CPUs since boot. With
/// `CONFIG_IRQ_TIME_ACCOUNTING` that is in nobody's CPU time either.
pub fn interrupt_s() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(6).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
}

/// Changes a setting of the whole machine, which only a guest may do.
pub fn reconfigure(path: &str, value: &str) -> Result<()> {
    require_guest()?;
    fs::write(path, value).with_context(|| format!("writing {value} to {path}"))
}

pub fn require_guest() -> Result<()> {
    let cmdline = fs::read_to_string("/proc/cmdline")?;
    ensure!(cmdline.contains("cgmeter_guest"), "this scenario changes the machine; use a guest");
    Ok(())
}

/// The number after `key` in a file of `key value` lines.
pub fn field(path: impl Into<PathBuf>, key: &str) -> Result<f64> {
    let path = path.into();
    let text = fs::read_to_string(&path)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != key);
    Ok(words.nth(1).with_context(|| format!("no {key} in {}", path.display()))?.parse()?)
}

/// How many cgroups the v2 hierarchy has.
pub fn count_cgroups() -> Result<usize> {
    Ok(1 + field(cgroup2_mount()?.join("cgroup.stat"), "nr_descendants")? as usize)
}

pub fn count_threads() -> Result<usize> {
    let loadavg = fs::read_to_string("/proc/loadavg")?;
    Ok(loadavg.split([' ', '/']).nth(4).context("a short loadavg")?.parse()?)
}
