//! Intervals over time: as they are measured, in an agent's memory, on disk, or from another agent.
//! A command follows new intervals through a [`Store`], or reads a period of the past from an
//! [`Archive`]. Neither shows it where the intervals are kept.

#![forbid(unsafe_code)]

mod archive;
mod batch;
mod block;
mod continuity;
mod definition;
mod extent;
mod format;
mod limits;
mod memory;
mod public;
mod recording;
mod remote;
mod shrink;
#[cfg(test)]
mod tests;
mod token;
mod version_1;

use anyhow::Result;
use async_trait::async_trait;
use cgmeter_model::Interval;
use tokio::sync::mpsc;

pub use self::archive::{Archive, Location};
pub use self::block::{Block, BlockEncoder};
pub use self::continuity::{ClockStep, Continuity};
pub use self::definition::Definition;
pub use self::extent::{Extent, HostExtent};
pub use self::memory::{History, HistoryQuery, LONGEST as HISTORY_LENGTH};
pub use self::public::Access;
pub use self::recording::{
    FileWriter, FolderWriter, PageQuery, RecordSettings, Recorder, Recording,
};
pub use self::remote::RemoteAgent;
pub use self::token::{Credential, Token, WrongToken, new_challenge};

/// Where an agent serves its history to another cgmeter, in the stored [`format`].
pub const ROUTE: &str = "/history/v1";

/// Where it serves the same history to scripts, as JSON.
pub const JSON_ROUTE: &str = "/history";

/// Where it says how far back its history and its recording go.
pub const EXTENT_ROUTE: &str = "/history/v1/extent";

/// Where it serves the pages of its recording.
pub const RECORDING_ROUTE: &str = "/history/v1/recording";

/// Where it serves the challenge for a proof of its [`Token`].
pub const CHALLENGE_ROUTE: &str = "/challenge";

/// How often to look for new intervals when following an agent or its recording.
const POLL_PERIOD: std::time::Duration = std::time::Duration::from_millis(500);

/// A source of intervals, which gives each as soon as it has it.
#[async_trait(?Send)]
pub trait Store {
    /// The next interval, oldest first, or `None` after the last. More may follow an error, as when
    /// an agent is out of reach for a while. Dropping the future loses nothing.
    async fn next(&mut self) -> Option<Result<Interval>>;

    /// Asks a store that would otherwise go on for ever to end soon.
    fn stop(&mut self) {}

    /// Fails if the store ended because of an error.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Intervals of the past. They stay compressed until they are asked for, since a quarter
/// of an hour of a large host would otherwise take gigabytes.
pub type Replay = Box<dyn Iterator<Item = Result<Interval>> + Send>;

/// The intervals that another task or thread sends, as it polls an agent or a recording.
struct Followed(mpsc::Receiver<Result<Interval>>);

#[async_trait(?Send)]
impl Store for Followed {
    async fn next(&mut self) -> Option<Result<Interval>> {
        self.0.recv().await
    }

    fn stop(&mut self) {
        self.0.close();
    }
}
