//! Stages incidents and healthy hosts with real programs, and grades what `why` says of them.
//!
//! A [case](cases) says what is expected and how to stage it. A [run] stages some cases side by side,
//! and leaves a folder: the recording, the live answers and the loads' own figures. [`marks`] grades
//! such a folder, at once or much later. Nothing here knows the rules by which `why` judges.

pub mod advice;
pub mod calm;
pub mod cases;
pub mod corpus;
pub mod expected;
pub mod grade;
pub mod in_guest;
pub mod marks;
pub mod meter;
mod programs;
pub mod questions;
pub mod run;
pub mod stage;
mod workload;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

const INTERRUPT_POLL_PERIOD: Duration = Duration::from_millis(100);

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Turns Ctrl-C into an error from the next wait, so that all that was staged is dropped.
pub fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, IS_INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub fn unix_s() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn pause_until(end: Instant) -> Result<()> {
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        check_interrupt()?;
        std::thread::sleep(left.min(INTERRUPT_POLL_PERIOD));
    }
    check_interrupt()
}

fn pause(time: Duration) -> Result<()> {
    pause_until(Instant::now() + time)
}

/// Runs a command to its end, and fails with what it said if it does.
fn finish(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("starting {command:?}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {said}");
    Ok(())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("reading {}", path.display()))
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let written = fs::write(path, serde_json::to_string_pretty(value)? + "\n");
    written.with_context(|| format!("writing {}", path.display()))
}
