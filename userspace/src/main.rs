//! cgmeter charges CPU time, PMU counters and scheduler delay to cgroups.
//!
//! Data moves one way, and each crate in `crates/` knows only some of those before it:
//!
//! | Crate | Job |
//! |---|---|
//! | [`cgmeter_model`] | the intervals that every output is made of, and the table of fields |
//! | [`cgmeter_events`] | names to encodings, and those to a plan of groups |
//! | `cgmeter_interference` | estimates how much a neighbour slows a workload that is running |
//! | [`cgmeter_collect`] | measures the host, and makes the intervals |
//! | [`cgmeter_diagnose`] | intervals to verdicts with their evidence, to episodes and to changes |
//! | [`cgmeter_store`] | intervals over time: in memory, on disk, or from another agent |
//! | [`cgmeter_export`] | intervals to OTLP and to Prometheus's text |
//!
//! This crate puts them together:
//!
//! | Module | Job |
//! |---|---|
//! | [`cli`] | flags, variables and the settings file |
//! | [`commands`] | one module for each command |
//! | [`serve`] | the routes of `--listen` |
//! | [`token_file`] | finds and reads the token for the history |
//! | [`view`] | text, JSON, CSV, the terminal and HTML |
//! | [`verify`] | runs known workloads, and checks an interval against them |

#![forbid(unsafe_code)]

mod charset;
mod cli;
mod commands;
mod logging;
#[cfg(test)]
mod released_interface;
mod serve;
#[cfg(test)]
mod testing;
mod token_file;
mod verify;
mod view;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use cgmeter_collect::probe;
use tokio::task::LocalSet;

use crate::charset::Charset;
use crate::cli::Command;
use crate::commands::{BadSettings, diff, doctor, manual, report, run, save, stat, top, why};

/// The exit status for wrong settings. It is the one that clap gives for a malformed command line.
const USAGE_ERROR: u8 = 2;

fn main() -> ExitCode {
    let status = try_main().unwrap_or_else(|err| {
        logging::report_failure(&err);
        if err.is::<BadSettings>() { ExitCode::from(USAGE_ERROR) } else { ExitCode::FAILURE }
    });
    logging::finish();
    status
}

fn try_main() -> Result<ExitCode> {
    probe::use_builtin_name_services();
    cgmeter_export::install_cryptography();
    let args: Vec<_> = env::args_os().collect();
    if let [_, command, job] = &args[..]
        && command == verify::WORKER_COMMAND
    {
        return verify::work(&job.to_string_lossy()).map(|()| ExitCode::SUCCESS);
    }
    let variable = |name: &str| env::var(name).ok();
    Charset::adopt_locale(&variable);
    let cli = cli::parse(&args, &variable).map_err(BadSettings)?;
    logging::start(cli.log_level);
    for warning in &cli.warnings {
        log::warn!("{warning}");
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = match &cli.command {
        Command::Run(args) => LocalSet::new().block_on(&runtime, run::run(args)),
        Command::Stat(args) => runtime.block_on(stat::stat(args)),
        Command::Top(args) => runtime.block_on(top::top(args)),
        Command::Why(args) => runtime.block_on(why::why(args)),
        Command::Diff(args) => runtime.block_on(diff::diff(args)),
        Command::Report(args) => runtime.block_on(report::report(args)),
        Command::Save(args) => runtime.block_on(save::save(args)),
        Command::Events(command) => commands::events::events(command),
        Command::Doctor(args) if args.verify => runtime.block_on(commands::verify::verify(args)),
        Command::Doctor(args) => doctor::doctor(args),
        Command::Completions { shell } => manual::completions(*shell),
        Command::Manual { dir } => manual::manual(dir),
    };
    // A DNS lookup may still be blocking one of the runtime's threads, so do not wait for them.
    runtime.shutdown_background();
    status
}
