//! Intervals over time: as they are measured, in an agent's memory, on disk, or from another agent.
//! A command follows them through a [`Store`], or reads a period of them from an [`Archive`], and cannot tell which it has.

#![forbid(unsafe_code)]

mod archive;
mod columns;
mod continuity;
mod format;
mod memory;
mod recording;
mod remote;
#[cfg(test)]
mod tests;

use anyhow::Result;
use async_trait::async_trait;
use cgmeter_model::Interval;
use tokio::sync::mpsc;

pub use self::archive::{Archive, Extent, Location};
pub use self::continuity::Continuity;
pub use self::format::{Block, BlockEncoder};
pub use self::memory::{History, HistoryQuery, LONGEST as HISTORY_LENGTH};
pub use self::recording::{
    FileWriter, FolderWriter, PageQuery, RecordSettings, Recorder, Recording,
};
pub use self::remote::RemoteAgent;

/// Where an agent serves its history to another cgmeter, in the stored [`format`].
pub const ROUTE: &str = "/history/v1";

/// Where it serves the same history to scripts, as JSON.
pub const JSON_ROUTE: &str = "/history";

/// Where it says how far back it can go, and where it serves the pages of its recording.
pub const EXTENT_ROUTE: &str = "/history/v1/extent";
pub const RECORDING_ROUTE: &str = "/history/v1/recording";

/// How often to look for new intervals, in following an agent or its recording.
const POLL_PERIOD: std::time::Duration = std::time::Duration::from_millis(500);

#[async_trait(?Send)]
pub trait Store {
    /// The next interval, oldest first, or `None` after the last. More may follow an error, as when
    /// an agent is out of reach for a while. Dropping the future loses nothing.
    async fn next(&mut self) -> Option<Result<Interval>>;

    /// Asks a store that would go on for ever to come to its last interval.
    fn stop(&mut self) {}

    /// Fails if the store ended for a bad reason.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Intervals that have all passed. They stay compressed until they are asked for, since a quarter
/// of an hour of a large host would otherwise take gigabytes.
pub type Replay = Box<dyn Iterator<Item = Result<Interval>> + Send>;

/// Intervals that another task or thread looks out for.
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
