//! What each command does, from parsed arguments to an exit status.

pub mod diff;
pub mod doctor;
pub mod events;
mod live;
pub mod manual;
mod output;
mod overhead;
mod past;
mod progress;
pub mod report;
pub mod run;
pub mod save;
mod seek;
pub mod stat;
mod stat_from;
pub mod top;
pub mod verify;
pub mod why;

use std::io::{self, Write};

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::output::Output;

/// An error that the user must fix in the settings. The process exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadSettings(#[from] pub anyhow::Error);

/// The signals that ask us to stop.
struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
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
            was_received: false,
        })
    }

    async fn next(&mut self) -> SignalKind {
        let kind = tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
        };
        self.was_received = true;
        kind
    }

    /// Prints a command's whole output, unless we are asked to stop and nobody is reading.
    async fn print_all(&mut self, text: String) -> Result<()> {
        let mut output = Output::start(io::stdout())?;
        output.write(text.into());
        output.finish(self).await
    }
}

/// Prints the whole output of a command that leaves signals to their default actions.
fn print_all(text: impl AsRef<[u8]>) -> Result<()> {
    ignore_closed_pipe(io::stdout().write_all(text.as_ref()))
}

/// Passes on the result of a write, except that a closed pipe, as after `| head`, is no error.
fn ignore_closed_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(err) if err.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}
