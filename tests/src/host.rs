//! Facts about the machine that a scenario runs on, from sources other than the agent.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// When a running task changes cgroup, `cpu.stat` gives the new one its time since the last tick.
pub const TICK_S: f64 = 0.004;

/// Positions in a CPU's line of `/proc/stat`, where its name is at 0.
const IRQ_COLUMN: usize = 6;
const SOFTIRQ_COLUMN: usize = 7;
const STEAL_COLUMN: usize = 8;
/// The first three are `user`, `nice` and `system`.
const BUSY_COLUMNS: [usize; 6] = [1, 2, 3, IRQ_COLUMN, SOFTIRQ_COLUMN, STEAL_COLUMN];

pub fn cgroup2_mount() -> Result<PathBuf> {
    mount(|kind, _| kind == "cgroup2")?.context("no cgroup2 mount")
}

pub fn v1_mount(controller: &str) -> Result<Option<PathBuf>> {
    mount(|kind, options| kind == "cgroup" && options.split(',').any(|option| option == controller))
}

/// The first mount for whose file system type and options `is_wanted` holds.
fn mount(is_wanted: impl Fn(&str, &str) -> bool) -> Result<Option<PathBuf>> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    for line in mounts.lines() {
        let fields: Vec<_> = line.split(' ').collect();
        if let [_, dir, kind, options, ..] = fields[..]
            && is_wanted(kind, options)
        {
            return Ok(Some(dir.into()));
        }
    }
    Ok(None)
}

pub fn cpus() -> Result<usize> {
    let stat = fs::read_to_string("/proc/stat")?;
    // The first such line is the sum of the others.
    Ok(stat.lines().filter(|line| line.starts_with("cpu")).count() - 1)
}

/// The CPU that pinned workloads use. The agent keeps to CPU 0 where that matters.
pub fn last_cpu() -> Result<usize> {
    Ok(cpus()? - 1)
}

/// An address on the loopback at which nothing listens just now.
pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Measures how long the hypervisor keeps this machine's CPUs from running, summed over them.
///
/// Steal is part of every wait, and of the time from switch to switch that `cpu-clock` counts. With
/// `CONFIG_PARAVIRT_TIME_ACCOUNTING` it is part of no task's CPU time.
pub struct Steal {
    at_start_s: f64,
}

impl Steal {
    pub fn start() -> Result<Self> {
        Ok(Self { at_start_s: stat_s("cpu", STEAL_COLUMN)? })
    }

    /// The most that the steal since the start can have been, as the kernel reports whole ticks.
    pub fn seconds(&self) -> Result<f64> {
        Ok(self.reported_s()? + stat_tick_s())
    }

    /// The steal since the start, as `/proc/stat` has it.
    pub fn reported_s(&self) -> Result<f64> {
        Ok(stat_s("cpu", STEAL_COLUMN)? - self.at_start_s)
    }
}

/// The time that interrupts have taken from all CPUs since boot. With
/// `CONFIG_IRQ_TIME_ACCOUNTING` that is part of no task's CPU time.
pub fn interrupt_s() -> Result<f64> {
    Ok(stat_s("cpu", IRQ_COLUMN)? + stat_s("cpu", SOFTIRQ_COLUMN)?)
}

/// The time that interrupts have taken from one CPU since boot.
pub fn interrupt_s_on(cpu: usize) -> Result<f64> {
    let name = format!("cpu{cpu}");
    Ok(stat_s(&name, IRQ_COLUMN)? + stat_s(&name, SOFTIRQ_COLUMN)?)
}

/// The time since boot in which the CPUs were not idle, summed over them. It includes steal.
pub fn busy_s() -> Result<f64> {
    BUSY_COLUMNS.into_iter().map(|column| stat_s("cpu", column)).sum()
}

/// One column of the line of `/proc/stat` that starts with `name`, in seconds.
fn stat_s(name: &str, column: usize) -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let line = stat.lines().find(|line| line.split(' ').next() == Some(name));
    let line = line.with_context(|| format!("/proc/stat has no line `{name}`"))?;
    let ticks: f64 = line.split_whitespace().nth(column).context("a short /proc/stat")?.parse()?;
    Ok(ticks * stat_tick_s())
}

fn stat_tick_s() -> f64 {
    1.0 / rustix::param::clock_ticks_per_second() as f64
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

/// The name of a guest's NVMe disk. It is numbered after whichever of its controllers came up first.
pub fn multipath_disk() -> Result<&'static str> {
    let exists = |name: &&str| Path::new("/dev").join(name).exists();
    ["nvme0n1", "nvme1n1"].into_iter().find(exists).context("there is no NVMe disk")
}
