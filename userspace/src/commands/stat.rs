//! `cgmeter stat`: figures for a stretch of time, or for the life of a command.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_collect::{Collector, Running, Schedule, mean_turn};
use log::error;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::SignalKind;

use super::output::Output;
use super::{BadSettings, StopSignals};
use crate::cli::StatArgs;
use crate::view::Printer;
use crate::view::profile::{Profile, Setup};

pub async fn stat(args: &StatArgs) -> Result<ExitCode> {
    if args.source.from.is_some() || args.period.is_given() {
        return super::stat_from::stat(args).await;
    }
    let mut signals = StopSignals::listen()?;
    let extras = args.profile().map_err(BadSettings)?;
    let mut settings = args.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
    settings.sources.interval = args.interval;
    let profile = extras.map(|extras| Profile::new(&settings.schema, &settings.selection, extras));
    let collector = Collector::start(settings)?;
    // Only now, so that a run that cannot start leaves the last one's file alone.
    let mut output = match &args.output {
        Some(path) => Output::start(
            File::create(path).with_context(|| format!("cannot write to {}", path.display()))?,
        ),
        None => Output::start(io::stdout()),
    }?;
    let mut printer = Printer::new(args.format, args.measure.culprits.into());
    let schedule = Schedule { interval: args.interval, duration: args.duration };
    if let (Some(profile), Some(path)) = (&profile, &args.output) {
        let (cpus, groups) = (collector.probe.cpu_count(), collector.probe.rotation_len());
        let rotation = (groups, mean_turn(schedule, groups).max(collector.probe.shortest_turn()));
        profile.describe(path, &Setup { interval: args.interval, cpus, rotation })?;
    }
    printer.profile = profile;
    let mut running = Running::spawn(collector, schedule)?;

    let mut child = match spawn(&args.command) {
        Ok(child) => child,
        Err(code) => return Ok(code),
    };
    let (mut status, mut collecting) = (None, true);
    while collecting || child.is_some() {
        // While the reader is behind, the interval runs on. At the end, the rest is queued.
        let is_ending = signals.has_come && child.is_none();
        let next = async {
            let is_read = is_ending || output.drained().await;
            if is_read { running.intervals.recv().await } else { None }
        };
        tokio::select! {
            kind = signals.next() => match &child {
                // Ctrl-C has reached the command too. Its end is ours.
                Some(child) if kind == SignalKind::terminate() => terminate(child),
                Some(_) => {}
                None => running.stop(),
            },
            Some(ended) = wait(&mut child) => {
                (status, child) = (Some(ended?), None);
                running.stop();
            }
            interval = next, if collecting => match interval {
                Some(interval) if output.write(printer.render(&interval)?) => {}
                _ => collecting = false,
            },
        }
    }
    let collected = running.join();
    output.finish(&mut signals).await.and(collected)?;
    Ok(status.map_or(ExitCode::SUCCESS, exit_code))
}

/// On failure, gives the status that a shell would.
fn spawn(command: &[OsString]) -> Result<Option<Child>, ExitCode> {
    let Some((program, args)) = command.split_first() else { return Ok(None) };
    Command::new(program).args(args).spawn().map(Some).map_err(|err| {
        error!("cannot run {}: {err}", program.display());
        ExitCode::from(if err.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    })
}

async fn wait(child: &mut Option<Child>) -> Option<io::Result<ExitStatus>> {
    Some(child.as_mut()?.wait().await)
}

fn terminate(child: &Child) {
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        // It fails only if the command has just ended.
        let _ = kill_process(pid, Signal::TERM);
    }
}

fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
