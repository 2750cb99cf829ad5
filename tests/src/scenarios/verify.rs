//! `cgmeter doctor --verify`.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use crate::agent::{Agent, cgmeter, output};
use crate::{host, pmu, wait_until};

/// `doctor --verify` must check all that this machine has, with a hardware PMU if there is one.
pub fn verifies_itself() -> Result<()> {
    let (code, statuses) = verify("")?;
    ensure!(code == Some(0) && statuses["a counter read"] == "measured");
    for check in ["working events read", "page-faults", "CPU time", "wait", "blame"] {
        ensure!(statuses[check] == "ok", "{check} was not checked");
    }
    let expected = if pmu::is_present() { "ok" } else { "not_checked" };
    for check in ["instructions, long loop", "instructions, short loop", "cycles"] {
        ensure!(statuses[check] == expected, "{check} is not {expected}");
    }
    Ok(())
}

/// A catalogue gives each name the encoding of another event.
pub fn verify_catches_wrong_counts() -> Result<()> {
    let catalog = tempfile::NamedTempFile::with_suffix(".json")?;
    for (event, code, expected) in [
        ("instructions", "0x11", &["instructions, long loop", "instructions, short loop"][..]),
        ("cycles", "0x8", &["cycles"]),
        ("llc-misses", "0x8", &["llc-misses, small set"]),
    ] {
        fs::write(&catalog, format!(r#"[{{"EventName": "{event}", "EventCode": "{code}"}}]"#))?;
        let (code, statuses) = verify(&format!("--catalog {}", catalog.path().display()))?;
        let mut wrong = Vec::new();
        for (check, status) in &statuses {
            // The large set allows so wide a range that another event may or may not fall in it.
            if status == "wrong" && !check.ends_with("large set") {
                wrong.push(check);
            }
        }
        ensure!(code == Some(1) && wrong == expected, "with a wrong `{event}`, {wrong:?} failed");
    }
    Ok(())
}

pub fn verify_cleans_up_when_stopped() -> Result<()> {
    let agent = Agent::spawn(&mut cgmeter("doctor --verify"))?;
    let is_busy = |dir: &std::path::PathBuf| {
        host::field(dir.join("long-loop/cpu.stat"), "usage_usec").is_ok_and(|us| us > 0.0)
    };
    wait_until("its loops", || Ok(own_cgroups()?.iter().any(is_busy)))?;
    agent.process.signal(Signal::INT)?;
    agent.wait()?.refused(1, &["interrupted"])?;
    ensure!(own_cgroups()?.is_empty(), "its cgroups remain");
    Ok(())
}

/// Runs `doctor --verify`. Returns its exit status, and the status of each check by name.
fn verify(flags: &str) -> Result<(Option<i32>, BTreeMap<String, String>)> {
    let began = std::time::Instant::now();
    let finished = output(&mut cgmeter(&format!("doctor --verify --format json {flags}")))?;
    println!("it took {:.1?}\n{}", began.elapsed(), finished.stderr);
    ensure!(own_cgroups()?.is_empty(), "its cgroups remain");
    let report: Value = serde_json::from_str(&finished.stdout)?;
    let mut statuses = BTreeMap::new();
    for check in report["checks"].as_array().context("no checks")? {
        let text = |key| check[key].as_str().unwrap_or_default().to_owned();
        let name = text("check");
        let status = text("status");
        println!(
            "{name}: {status}, {} in {}; {}",
            check["measured"],
            check["allowed"],
            text("detail")
        );
        statuses.insert(name, status);
    }
    Ok((finished.status.code(), statuses))
}

fn own_cgroups() -> Result<Vec<std::path::PathBuf>> {
    let dirs = fs::read_dir(host::cgroup2_mount()?)?.flatten();
    let ours = dirs.filter(|dir| dir.file_name().to_string_lossy().starts_with("cgmeter-verify"));
    Ok(ours.map(|dir| dir.path()).collect())
}
