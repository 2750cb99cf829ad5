//! Gets a live `why` enough CPU time to answer from a crowded cgroup. As one of 300 busy tasks on two
//! CPUs, it would take two minutes to load its programs.

use std::fs;

use anyhow::{Context, Result};
use cgmeter_collect::probe::host;
use rustix::process::{getpriority_process, setpriority_process};

/// It asks for a quarter of one CPU, which is the weight of one rival for every three.
const RIVALS_PER_OWN_WEIGHT: f64 = 3.0;

/// Each step of the nice value changes a task's weight by this factor.
const NICE_STEP: f64 = 1.25;
const LEAST_NICE: i32 = -20;

/// Lowers the nice value of this thread and of those that it starts, if the CPUs are crowded. It keeps
/// any but the default.
pub fn keep_up_with_a_crowd() -> Result<()> {
    let loadavg = fs::read_to_string("/proc/loadavg").context("reading /proc/loadavg")?;
    let runnable = runnable_tasks(&loadavg).context("/proc/loadavg has no count of tasks")?;
    let nice = nice_among(runnable, host::online_cpus()?.len());
    if nice < 0 && getpriority_process(None)? == 0 {
        setpriority_process(None, nice).with_context(|| {
            format!("{runnable} tasks want a CPU, so this may be slow; grant CAP_SYS_NICE")
        })?;
    }
    Ok(())
}

/// The fourth field is `RUNNABLE/ALL`.
fn runnable_tasks(loadavg: &str) -> Option<u32> {
    loadavg.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}

fn nice_among(runnable: u32, cpus: usize) -> i32 {
    let weight = f64::from(runnable) / cpus as f64 / RIVALS_PER_OWN_WEIGHT;
    let steps = weight.max(1.0).log(NICE_STEP) as i32;
    (-steps).max(LEAST_NICE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_crowd_lowers_the_nice_value() {
        let nice = |tasks: &str, cpus| {
            nice_among(runnable_tasks(&format!("0.10 0.20 0.30 {tasks} 77\n")).unwrap(), cpus)
        };
        assert_eq!([nice("1/90", 2), nice("7/90", 2), nice("301/9000", 256)], [0, 0, 0]);
        assert_eq!([nice("301/390", 2), nice("30000/30090", 2)], [-17, -20]);
    }
}
