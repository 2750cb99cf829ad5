//! Runs the cases that need disks or a machine of their own, all in one boot of a guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::cases::{self, Case};
use super::run::{self, Settings};
use super::{finish, read_json, write_json};
use crate::guest::Guest;
use crate::host;

/// As many as the guest's cases take in all.
const SPARE_DISKS: u8 = 8;

/// A quarter of this must hold the guest's files and three agents.
const MEMORY_MIB: u32 = 1536;

const PLAN_FILE: &str = "score.json";
const KEPT_IN_THE_GUEST: &str = "/tmp/kept";

/// It starts the line on the console that holds the runs' folders, as an archive in Base64.
const ARCHIVE_MARK: &str = "archive: ";

#[derive(Serialize, Deserialize)]
struct BootPlan {
    settings: Settings,
    /// The name of each run's folder, and its cases.
    runs: Vec<(PathBuf, Vec<String>)>,
}

/// Does each run, and leaves its folder below `parent`. One that fails says why on the console.
pub fn run(runs: &[(PathBuf, Vec<&Case>)], settings: Settings, parent: &Path) -> Result<()> {
    let names = |cases: &[&Case]| cases.iter().map(|case| case.name.to_owned()).collect();
    let plan = BootPlan {
        // The only outsiders in a guest are the kernel's threads, which work for the cases.
        settings: Settings { minds_outsiders: false, ..settings },
        runs: runs.iter().map(|(folder, cases)| (folder.clone(), names(cases))).collect(),
    };
    let overlay = tempfile::tempdir()?;
    write_json(&overlay.path().join(PLAN_FILE), &plan)?;
    let guest = Guest {
        memory_mib: MEMORY_MIB,
        programs: &["fio", "dmsetup"],
        spare_disks: SPARE_DISKS,
        // The kernel's report of each OOM kill would fill the console.
        flags: "loglevel=1",
        ..Guest::new("amd64-latest-crypt-devices", 2)
    };
    let console = guest.boot(&["stage_the_planned_cases"], Some(overlay.path()))?;
    let archive = console.lines().find_map(|line| line.strip_prefix(ARCHIVE_MARK));
    let file = overlay.path().join("archive");
    fs::write(&file, archive.context("the guest sent no runs")?)?;
    let unpack = r#"base64 -d "$0" | tar -xz -C "$1""#;
    finish(Command::new("sh").args(["-c", unpack]).arg(file).arg(parent))
}

/// The guest's side.
pub fn stage_the_planned_cases() -> Result<()> {
    host::require_guest()?;
    let plan: BootPlan = read_json(&Path::new("/").join(PLAN_FILE))?;
    let all = cases::all();
    for (folder, names) in plan.runs {
        let cases = names.iter().map(|name| cases::named(&all, name));
        let cases = cases.collect::<Result<Vec<_>>>()?;
        let began = Instant::now();
        match run::run(&cases, plan.settings, &Path::new(KEPT_IN_THE_GUEST).join(&folder)) {
            Ok(()) => println!("{} took {} s", folder.display(), began.elapsed().as_secs()),
            Err(err) => println!("{}: {err:#}", folder.display()),
        }
    }
    let pack = format!("tar -cz -C {KEPT_IN_THE_GUEST} . | base64 -w 0");
    let archive = Command::new("sh").args(["-c", &pack]).output()?.stdout;
    println!("{ARCHIVE_MARK}{}", String::from_utf8(archive)?.trim());
    Ok(())
}
