//! `cgmeter stat`: figures for a stretch of time, or for the life of a command.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_collect::{Collector, Running, Schedule, mean_turn};
use cgmeter_diagnose::attribute;
use log::error;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::SignalKind;

use super::output::Output;
use super::{BadSettings, StopSignals, private_file};
use crate::cli::StatArgs;
use crate::view::profile::{Profile, Setup};
use crate::view::{Format, Printer};

/// The exit statuses that a shell gives for a command that it cannot execute, or cannot find.
const STATUS_CANNOT_EXECUTE: u8 = 126;
const STATUS_NOT_FOUND: u8 = 127;

/// For a command that a signal ended, a shell gives this status plus the signal's number.
const STATUS_SIGNAL_BASE: i32 = 128;

pub async fn stat(args: &StatArgs) -> Result<ExitCode> {
    if args.source.from.is_some() || args.period.is_given() {
        return super::stat_from::stat(args).await;
    }
    let mut signals = StopSignals::listen()?;
    if args.output.is_none() {
        signals.stop_with_the_terminal();
    }
    let extras = args.profile().map_err(BadSettings)?;
    let mut settings = args.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
    settings.sources.interval = args.interval;
    let profile = extras.map(|extras| Profile::new(&settings.schema, &settings.selection, extras));
    let collector = Collector::start(settings)?;
    // The file is created only now, so that a run that cannot start keeps the last run's file.
    let mut output = match &args.output {
        Some(path) => Output::start(create_output(path, args.format)?)?,
        None => Output::start(io::stdout())?,
    };
    let mut printer = Printer::new(args.format, args.measure.culprits.into());
    let schedule = Schedule { interval: args.interval, duration: args.duration };
    if let Some(profile) = &profile
        && let Some(path) = &args.output
    {
        let cpus = collector.probe.cpu_count();
        let groups = collector.probe.rotation_len();
        let rotation = (groups, mean_turn(schedule, groups).max(collector.probe.shortest_turn()));
        profile.describe(path, &Setup { interval: args.interval, cpus, rotation })?;
    }
    printer.profile = profile;
    let mut running = Running::spawn(collector, schedule)?;

    let mut child = match spawn(&args.command) {
        Ok(child) => child,
        Err(code) => return Ok(code),
    };
    let mut status = None;
    let mut is_collecting = true;
    while is_collecting || child.is_some() {
        // While the reader is behind, no interval is taken, so the one in progress grows longer.
        // Once we are stopping, the remaining intervals are queued without waiting for the reader.
        let is_stopping = signals.was_received && child.is_none();
        let next_interval = async {
            let can_write = is_stopping || output.drained().await;
            if can_write { running.intervals.recv().await } else { None }
        };
        tokio::select! {
            kind = signals.next() => match &child {
                Some(child) if kind == SignalKind::terminate() => terminate(child),
                // Ctrl-C has reached the command too. We stop when the command ends.
                Some(_) => {}
                None => running.stop(),
            },
            Some(ended) = wait(&mut child) => {
                status = Some(ended?);
                child = None;
                running.stop();
            }
            interval = next_interval, if is_collecting => {
                is_collecting = match interval {
                    Some(mut interval) => {
                        attribute(&mut interval);
                        output.write(printer.render(&interval)?)
                    }
                    None => false,
                };
            }
        }
    }
    let collected = running.join();
    output.finish(&mut signals).await?;
    collected?;
    Ok(status.map_or(ExitCode::SUCCESS, exit_code))
}

/// Only JSON has the names of processes, so the other formats get the usual permissions.
pub(super) fn create_output(path: &Path, format: Format) -> Result<File> {
    if format == Format::Json {
        private_file::create(path)
    } else {
        File::create(path).with_context(|| private_file::cannot_write(path))
    }
}

/// Starts the command, if there is one. The error is the status that a shell would give.
fn spawn(command: &[OsString]) -> Result<Option<Child>, ExitCode> {
    let Some((program, args)) = command.split_first() else { return Ok(None) };
    match Command::new(program).args(args).spawn() {
        Ok(child) => Ok(Some(child)),
        Err(err) => {
            error!("cannot run {}: {err}", program.display());
            let status = match err.kind() {
                io::ErrorKind::NotFound => STATUS_NOT_FOUND,
                _ => STATUS_CANNOT_EXECUTE,
            };
            Err(ExitCode::from(status))
        }
    }
}

async fn wait(child: &mut Option<Child>) -> Option<io::Result<ExitStatus>> {
    Some(child.as_mut()?.wait().await)
}

fn terminate(child: &Child) {
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        // The call fails only if the command has just ended.
        let _ = kill_process(pid, Signal::TERM);
    }
}

fn exit_code(status: ExitStatus) -> ExitCode {
    match (status.code(), status.signal()) {
        (Some(code), _) => ExitCode::from(code as u8),
        (None, Some(signal)) => ExitCode::from((STATUS_SIGNAL_BASE + signal) as u8),
        (None, None) => ExitCode::FAILURE,
    }
}
