//! Reads the agent's own recording for its clients. The disk may hang, so that is done on other
//! threads, of which there are never more than two.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use cgmeter_store::{Access, Extent, PageQuery, Recording};
use log::debug;
use tokio::sync::Semaphore;

use super::budget::Budget;

const MOST_THREADS: usize = 2;

/// This is short because every client asks for the extent, even one that wants only the last minute.
const EXTENT_TIMEOUT: Duration = Duration::from_secs(3);
const PAGE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ServedRecording {
    recording: Recording,
    threads: Arc<Semaphore>,
}

impl ServedRecording {
    pub fn new(recording: Recording) -> Self {
        Self { recording, threads: Semaphore::new(MOST_THREADS).into() }
    }

    /// The extent of the recording together with that of the history in `memory`.
    pub async fn extent(&self, memory: Option<Extent>, budget: &Arc<Budget>) -> Option<Extent> {
        match self.read(EXTENT_TIMEOUT, budget, |recording| recording.extent()).await {
            Ok(recorded) => recorded.into_iter().chain(memory).reduce(Extent::followed_by),
            Err(err) => Some(Extent { unreadable: Some(format!("{err:#}")), ..memory? }),
        }
    }

    /// A page in CBOR, or `None` if the recording cannot be read now.
    pub async fn page(
        &self,
        query: PageQuery,
        access: Access,
        budget: &Arc<Budget>,
    ) -> Option<Bytes> {
        let encoded = move |recording: Recording| {
            let mut page = recording.page(query)?;
            if access == Access::Public {
                page.make_public();
            }
            let mut cbor = Vec::new();
            ciborium::into_writer(&page, &mut cbor)?;
            Ok(cbor.into())
        };
        self.read(PAGE_TIMEOUT, budget, encoded)
            .await
            .inspect_err(|err| debug!("cannot serve a page: {err:#}"))
            .ok()
    }

    async fn read<T: Send + 'static>(
        &self,
        timeout: Duration,
        budget: &Arc<Budget>,
        read: impl FnOnce(Recording) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let read_on_a_thread = async {
            let permit = self.threads.clone().acquire_owned().await?;
            let recording = self.recording.clone();
            let budget = budget.clone();
            let thread = tokio::task::spawn_blocking(move || {
                // The thread keeps its permit for as long as it hangs, even past the timeout.
                let _permit = permit;
                // The work is paid for here, since its client may have left by now.
                let (result, _) = budget.spend_on(|| read(recording));
                result
            });
            thread.await?
        };
        match tokio::time::timeout(timeout, read_on_a_thread).await {
            Ok(result) => result,
            Err(_) => bail!("the agent's disk does not answer"),
        }
    }
}
