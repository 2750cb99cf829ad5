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
pub mod stat;
mod stat_from;
pub mod top;
mod travel;
pub mod verify;
pub mod why;

use std::io::{self, Write};

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::output::Output;

/// Marks an error as the user's to fix in the settings, which is exit status 2.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadSettings(#[from] pub anyhow::Error);

/// The signals that ask us to stop.
struct StopSignals {
    signals: [(Signal, SignalKind); 2],
    has_come: bool,
}

impl StopSignals {
    /// From here on nothing may block for good, or a signal would go unanswered.
    fn listen() -> io::Result<Self> {
        crate::logging::never_block()?;
        let listen = |kind| io::Result::Ok((signal(kind)?, kind));
        let signals = [listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?];
        Ok(Self { signals, has_come: false })
    }

    async fn next(&mut self) -> SignalKind {
        let [(first, first_kind), (second, second_kind)] = &mut self.signals;
        let kind = tokio::select! {
            _ = first.recv() => *first_kind,
            _ = second.recv() => *second_kind,
        };
        self.has_come = true;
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
    was_read(io::stdout().write_all(text.as_ref()))
}

/// A closed pipe, as after `| head`, is no error.
fn was_read(written: io::Result<()>) -> Result<()> {
    match written {
        Err(err) if err.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}
