//! Incidents whose cause is in no limit of the victim's own, in a guest. Each is read from `stat` or from
//! the evidence of `why`, so it tests what is observed and attributed.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{agent, run, why};
use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::host;
use crate::load::Process;

/// The victim's cgroup goes at once, and the agent has its default looks.
pub fn killed_by_the_host() -> Result<()> {
    let hog = Cgroup::metered()?;
    let victim = Cgroup::metered()?;
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let total_mib = meminfo.split_whitespace().nth(1).unwrap_or_default().parse::<u32>()? / 1024;
    let hoard = Process::load(&hog, &format!("hoard {}", total_mib * 6 / 10))?.ready()?;
    host::reconfigure(&format!("/proc/{}/oom_score_adj", hoard.pid()), "-1000")?;
    let stat = Agent::start(&mut agent("stat --format json"))?;
    Process::load(&victim, &format!("hoard {total_mib}"))?.wait_for_exit()?;
    fs::remove_dir(&victim.dir)?;

    let output = stat.stop()?.stdout;
    let rows = output.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let is_killed = |row: &&Value| row["cgroup"] == *victim.path && row["oom_kills"] == 1;
    let stalls = rows.iter().find(is_killed).and_then(|row| row["stalls"].as_array());
    let on_memory =
        Vec::from_iter(stalls.into_iter().flatten().filter(|part| part["resource"] == "memory"));
    println!("{on_memory:?}");
    ensure!(on_memory.len() == 1 && on_memory[0]["cgroup"] == *hog.path, "not the hog: {output}");
    Ok(())
}

pub fn held_back_by_io_cost() -> Result<()> {
    let reader = Cgroup::controlled("io")?;
    let device = fs::read_to_string("/sys/block/vdb/dev")?;
    let set = |file: &str, settings: &str| {
        let path = host::cgroup2_mount()?.join(file);
        host::reconfigure(&path.to_string_lossy(), &format!("{} {settings}", device.trim()))
    };
    set("io.cost.model", "ctrl=user model=linear rbps=100000000 rseqiops=20 rrandiops=20")?;
    set("io.cost.qos", "enable=1 ctrl=user min=100 max=100")?;
    let _load = run(&reader, "seek /dev/vdb")?;
    let answer = why(&reader);
    set("io.cost.qos", "enable=0")?;
    answer?.is("disk", None)?.says("/evidence/limits/0/file", "io.cost.qos")
}
