//! `tests/corpus`: a recording of each case, which a test replays with the same grading.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::cases::Case;
use super::grade::{Grader, Mark, text};
use super::marks::Recording;
use super::questions::{cgmeter, time};
use super::run::{Outcome, Run, Times, recording_in};
use super::{finish, read_json, write_json};
use crate::agent::output;

/// `CASE.json`, beside `CASE.cgmeter`.
#[derive(Serialize, Deserialize)]
struct Label {
    /// The parent of the case's workloads.
    cgroup: String,
    #[serde(flatten)]
    times: Times,
}

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus")
}

/// The names of the cases that it has.
pub fn names() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder())? {
        let file = entry?.file_name();
        names.extend(file.to_string_lossy().strip_suffix(".cgmeter").map(str::to_owned));
    }
    Ok(names)
}

/// Saves one case of a run, with no workloads but its own.
pub fn add(run_folder: &Path, run: &Run, outcome: &Outcome) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let saved = scratch.path().join("saved.cgmeter");
    let since = time(run.times.recording_start_unix_s);
    let mut save = cgmeter(&format!("save --since {since} --include {}", outcome.cgroup));
    finish(save.arg("--from").arg(recording_in(run_folder)).arg("-o").arg(&saved))?;
    check_is_only_of(&saved, &outcome.cgroup)?;
    // Not a copy, which would keep the permissions of a private file.
    let path = folder().join(&outcome.case);
    fs::write(path.with_extension("cgmeter"), fs::read(saved)?)?;
    let label = Label { cgroup: outcome.cgroup.clone(), times: run.times };
    write_json(&path.with_extension("json"), &label)
}

pub fn replay(case: &Case) -> Result<Mark> {
    let path = folder().join(case.name);
    let Label { cgroup, times } = read_json(&path.with_extension("json"))?;
    let grader = Grader { expected: &case.expected, cgroup: &cgroup };
    Recording::new(&path.with_extension("cgmeter"), times).mark(&grader)
}

/// Fails if the file has a row of another cgroup, or names one as the cause of a wait.
fn check_is_only_of(saved: &Path, cgroup: &str) -> Result<()> {
    let rows = output(cgmeter("stat --format json --from").arg(saved))?.succeeded()?.stdout;
    for row in rows.lines() {
        let row: serde_json::Value = serde_json::from_str(row)?;
        for object in super::grade::entries(&row["blame"]).chain([&row]) {
            let path = text(&object["cgroup"]);
            ensure!(path.is_empty() || path.starts_with(cgroup), "`save` has kept {path}");
        }
    }
    Ok(())
}
