//! What each command does, from parsed arguments to an exit status.

pub mod diff;
pub mod doctor;
pub mod events;
mod live;
pub mod manual;
mod output;
mod overhead;
mod past;
mod priority;
mod private_file;
mod progress;
pub mod report;
pub mod run;
pub mod save;
mod screen;
mod seek;
pub mod stat;
mod stat_from;
mod stored_filter;
mod terminal;
#[cfg(test)]
mod tests_of_the_past;
pub mod top;
mod usual;
pub mod verify;
pub mod why;

use std::io::{self, Write};
use std::pin::Pin;

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::output::Output;
use crate::cli::ReportFormat;
use crate::view::Format;

/// An error that the user must fix in the settings. The process exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadSettings(#[from] pub anyhow::Error);

/// The signals that ask us to stop.
struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    /// Completes when the terminal goes, if that is a reason to stop and has not happened yet.
    hangup: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// Whether `next` has returned a signal.
    was_received: bool,
}

impl StopSignals {
    /// Takes over SIGINT and SIGTERM. After this call nothing may block without a limit, or a
    /// signal would go unanswered.
    fn listen() -> io::Result<Self> {
        crate::logging::never_block()?;
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: None,
            was_received: false,
        })
    }

    /// For a command whose only purpose is to print: if it prints to a terminal, the loss of that
    /// asks it to stop too.
    fn stop_with_the_terminal(&mut self) {
        self.hangup = Some(Box::pin(terminal::hangup()));
    }

    async fn next(&mut self) -> SignalKind {
        let kind = tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
            Some(()) = async { self.hangup.as_mut()?.await; Some(()) } => {
                self.hangup = None;
                SignalKind::hangup()
            }
        };
        self.was_received = true;
        kind
    }

    /// Prints a command's whole output, unless we are asked to stop and nobody is reading.
    async fn print_all(&mut self, text: &str, format: ReportFormat) -> Result<()> {
        let mut output = Output::start(io::stdout())?;
        output.write(Format::from(format).encode(text));
        output.finish(self).await
    }
}

/// Prints the whole output of a command that leaves signals to their default actions.
fn print_all(text: &str, format: ReportFormat) -> Result<()> {
    ignore_closed_pipe(io::stdout().write_all(&Format::from(format).encode(text)))
}

/// Passes on the result of a write, except that a closed pipe, as after `| head`, is no error.
fn ignore_closed_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(err) if err.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

impl From<ReportFormat> for Format {
    fn from(format: ReportFormat) -> Self {
        match format {
            ReportFormat::Table => Self::Table,
            ReportFormat::Json => Self::Json,
        }
    }
}
