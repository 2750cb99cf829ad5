//! Does what `why` advised, knowing nothing of the case, and measures what came of it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::grade::{entries, text};
use super::meter::{Figures, Period};
use super::questions::Answer;
use super::run::{Outcome, Staged};
use super::stage::Stage;
use super::workload::{Workload, ignore_the_exited};
use super::{pause, unix_s};

/// The calls that queued up in the fault get this long to drain. A caller's timeout is a second.
const SETTLING: Duration = Duration::from_millis(1500);

const MEASURING: Duration = Duration::from_secs(5);

/// The victim must win back this share of what it lost.
const LEAST_RECOVERY: f64 = 0.5;

/// The cgroup files that an advice may name. Those of `blkio.throttle` go by their start.
const FILES: [&str; 13] = [
    "cpu.max",
    "cpu.cfs_quota_us",
    "cpu.weight",
    "cpu.idle",
    "cpuset.cpus",
    "memory.max",
    "memory.high",
    "memory.limit_in_bytes",
    "io.max",
    "blkio.throttle.",
    "pids.max",
    "cgroup.freeze",
    "freezer.state",
];

/// Which entries of `advice` are followed, of those that have a value.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Entries {
    All,
    First,
}

#[derive(Serialize, Deserialize)]
pub struct Followed {
    pub entries: Vec<Value>,
    pub after: Option<Figures>,
    /// The share of its loss that the victim won back.
    pub recovery: Option<f64>,
    /// It is `None` if the advice worked.
    pub failure: Option<String>,
}

/// Follows the advice for each case whose fault hurt. That is the advice of the question by name, or
/// if it has no value, that of the question about the host.
pub fn follow(
    staged: &[Staged],
    outcomes: &mut [Outcome],
    about_the_host: &Answer,
    which: Entries,
    fault: Period,
) -> Result<()> {
    for (staged, outcome) in staged.iter().zip(&mut *outcomes) {
        if !staged.plan.hurts_the_load || outcome.void.is_some() {
            continue;
        }
        let answers = [&outcome.live_by_name, about_the_host];
        let mut lists = answers.iter().map(|answer| with_values(answer, &staged.subject_path()));
        let Some(mut entries) = lists.find(|entries| !entries.is_empty()) else { continue };
        if which == Entries::First {
            entries.truncate(1);
        }
        let applied = entries.iter().try_for_each(|entry| apply(&staged.stage, entry));
        let failure = applied.err().map(|err| format!("it cannot be applied: {err:#}"));
        outcome.advice = Some(Followed { entries, after: None, recovery: None, failure });
    }
    if outcomes.iter().all(|outcome| outcome.advice.is_none()) {
        return Ok(());
    }

    pause(SETTLING)?;
    let start_unix_s = unix_s();
    pause(MEASURING)?;
    let after = Period::until_now(start_unix_s);
    for (staged, outcome) in staged.iter().zip(outcomes) {
        let (Some(followed), Some(calm)) = (&mut outcome.advice, &outcome.calm) else { continue };
        let figures = followed.after.insert(staged.plan.load.figures(after)?);
        let recovery = *followed.recovery.insert(figures.recovery(calm, &outcome.fault));
        if let Some(server) = &staged.plan.awaited {
            let (before, now) = (server.figures(fault)?, server.figures(after)?);
            if now.is_slower_than(&before) {
                followed.failure.get_or_insert(format!("its server went from {before} to {now}"));
            }
        }
        if recovery < LEAST_RECOVERY {
            followed.failure.get_or_insert(format!("it won back {:.0}%", 100.0 * recovery));
        }
    }
    Ok(())
}

/// An entry's action and setting, such as `relieve cpu.max`.
pub fn kind(entry: &Value) -> String {
    format!("{} {}", text(&entry["action"]), text(&entry["setting"]))
}

fn with_values(answer: &Answer, subject: &str) -> Vec<Value> {
    let lines = answer.lines().iter().filter(|line| line["cgroup"] == subject);
    let advice = lines.flat_map(|line| entries(&line["advice"]));
    advice.filter(|entry| !entry["value"].is_null()).cloned().collect()
}

/// It changes nothing outside the stage.
fn apply(stage: &Stage, entry: &Value) -> Result<()> {
    let path = text(&entry["cgroup"]);
    let workload = stage.find(path).with_context(|| format!("`{path}` is not of this case"))?;
    let value = entry["value"].as_str().map_or(entry["value"].to_string(), str::to_owned);
    match text(&entry["setting"]) {
        "affinity" => set_affinity(workload, &value),
        "signal" => {
            ensure!(value == "SIGCONT", "the signal is {value}");
            workload.signal(Signal::CONT)
        }
        // A weight counts only for the tasks of its own group.
        "cpu.shares" => {
            workload.schedule(workload).and_then(|()| workload.set("cpu.shares", value))
        }
        file if FILES.iter().any(|known| file.starts_with(known)) && !file.contains('/') => {
            workload.set(file, value)
        }
        other => bail!("`{other}` is no known setting"),
    }
}

/// `list` is as in `cpuset.cpus`, such as `0-2,5`.
fn set_affinity(workload: &Workload, list: &str) -> Result<()> {
    let mut cpus = CpuSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse()?..=last.parse()? {
            ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
            cpus.set(cpu);
        }
    }
    for thread in workload.members("cgroup.threads")? {
        ignore_the_exited(sched_setaffinity(Some(thread), &cpus))?;
    }
    Ok(())
}
