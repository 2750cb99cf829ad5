//! Reads what is usual on a host from an archive, for the commands that judge.

use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{Usual, attribute};
use cgmeter_model::Interval;
use cgmeter_store::{Archive, Location};
use tokio::sync::oneshot;

/// How long a live answer waits for the past, once it has been measured.
const PATIENCE: Duration = Duration::from_secs(2);

/// The usual state before a live measurement. It is read on a thread of its own, since the disk that has
/// the recording may be the one that hangs.
pub struct PendingUsual(oneshot::Receiver<Result<Usual>>);

/// What was usual before `unix_ns`.
pub async fn before(archive: &Archive, unix_ns: u64) -> Result<Usual> {
    let mut usual = Usual::default();
    if unix_ns <= archive.extent.period.start_unix_ns {
        return Ok(usual);
    }
    let learn = |mut interval: Interval| {
        if interval.end_unix_ns() <= unix_ns {
            attribute(&mut interval);
            usual.learn(&interval);
        }
    };
    archive.first_intervals_after(&Usual::times_to_sample(unix_ns), learn).await?;
    Ok(usual)
}

impl PendingUsual {
    pub fn read(location: Location, unix_ns: u64) -> Result<Self> {
        let (sender, receiver) = oneshot::channel();
        let read = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { before(&Archive::open(&location).await?, unix_ns).await })
        };
        std::thread::Builder::new()
            .name("usual".to_owned())
            .spawn(move || sender.send(read()).is_ok())?;
        Ok(Self(receiver))
    }

    pub async fn finish(self) -> Result<Usual> {
        tokio::time::timeout(PATIENCE, self.0).await.context("reading it takes too long")??
    }
}
