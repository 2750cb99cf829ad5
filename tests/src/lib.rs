//! What the end-to-end tests and the benchmark share: real cgroups, known workloads,
//! the built agent, and an OTLP receiver that can misbehave.
//!
//! A [scenario](scenarios) runs unchanged on this machine's kernel or in a guest.

pub mod agent;
pub mod bpf_stats;
pub mod cgroup;
pub mod guest;
pub mod hook;
pub mod host;
pub mod lab;
pub mod load;
pub mod pmu;
pub mod profile;
pub mod pty;
pub mod readers;
pub mod receiver;
pub mod scenarios;
pub mod score;
pub mod task_clock;
pub mod taskstats;
pub mod tracer;
pub mod why;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

/// How long a test waits for a condition. It is long enough for an emulator on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

const POLL_PERIOD: Duration = Duration::from_millis(20);

/// One of the built binaries: where `cargo xtask test` has put it, or else beside this one.
pub fn binary(name: &str) -> PathBuf {
    match env::var_os("CGMETER_BINARIES") {
        Some(folder) => PathBuf::from(folder).join(name),
        None => env::current_exe().unwrap_or_default().with_file_name(name),
    }
}

/// Polls until `check` finds something.
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check()? {
            return Ok(found);
        }
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(POLL_PERIOD);
    }
}

/// Polls until `check` returns true.
pub fn wait_until(what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(check()?.then_some(())))
}

/// Fails unless `measured` is within `percent` of `expected`. It prints both, so the
/// output of a run is a record of its accuracy.
pub fn close(what: &str, measured: f64, expected: f64, percent: f64) -> Result<()> {
    close_or_above(what, measured, expected, percent, 0.0)
}

/// Like [`close`], where `measured` may rightly include up to `extra` more.
pub fn close_or_above(
    what: &str,
    measured: f64,
    expected: f64,
    percent: f64,
    extra: f64,
) -> Result<()> {
    judge(what, measured, expected, percent, 0.0..=extra)
}

/// Like [`close`], where `measured` may rightly lack up to `missing`.
pub fn close_or_below(
    what: &str,
    measured: f64,
    expected: f64,
    percent: f64,
    missing: f64,
) -> Result<()> {
    judge(what, measured, expected, percent, -missing..=0.0)
}

/// Like [`close`], where a stalled CPU may rightly move `measured` by `slack` either way.
pub fn close_or_off(
    what: &str,
    measured: f64,
    expected: f64,
    percent: f64,
    slack: f64,
) -> Result<()> {
    judge(what, measured, expected, percent, -slack..=slack)
}

/// `excused` is how far `measured` may rightly be from `expected`, on top of `percent`.
fn judge(
    what: &str,
    measured: f64,
    expected: f64,
    percent: f64,
    excused: RangeInclusive<f64>,
) -> Result<()> {
    let (excused_below, excused_above) = excused.into_inner();
    let off_percent = 100.0 * (measured / expected - 1.0);
    let mut allowed = format!("{percent}% allowed");
    if excused_above != 0.0 {
        allowed += &format!(" and {excused_above:.3} more");
    } else if excused_below != 0.0 {
        allowed += &format!(" and {:.3} less", -excused_below);
    }
    let line =
        format!("{what}: {measured:.4} against {expected:.4} ({off_percent:+.3}%, {allowed})");
    println!("{line}");
    let margin = expected * percent / 100.0;
    let allowed_errors = excused_below - margin..=excused_above + margin;
    ensure!(expected > 0.0 && allowed_errors.contains(&(measured - expected)), line);
    Ok(())
}

/// The value at the nearest rank. There must be at least one.
pub fn quantile(mut values: Vec<f64>, quantile: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * quantile).round() as usize]
}
