//! Reads the agent's own recording for its clients. The disk may hang, so that is done on other
//! threads: one for readers with the token, and one for all others, who thus cannot keep them waiting.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use cgmeter_store::{Access, Extent, PageQuery, Recording};
use log::debug;
use tokio::sync::Semaphore;

use super::budget::Budget;

/// This is short because every client asks for the extent, even one that wants only the last minute.
const EXTENT_TIMEOUT: Duration = Duration::from_secs(3);
const PAGE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ServedRecording {
    recording: Recording,
    thread_with_token: Arc<Semaphore>,
    thread_without_token: Arc<Semaphore>,
}

impl ServedRecording {
    pub fn new(recording: Recording) -> Self {
        Self {
            recording,
            thread_with_token: Semaphore::new(1).into(),
            thread_without_token: Semaphore::new(1).into(),
        }
    }

    /// The extent of the recording together with that of the history in `memory`.
    pub async fn extent(
        &self,
        memory: Option<Extent>,
        access: Access,
        budget: &Arc<Budget>,
    ) -> Option<Extent> {
        match self.read(EXTENT_TIMEOUT, access, budget, |recording| recording.extent()).await {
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
                page = page.into_public();
            }
            page.explain_to(query);
            let mut cbor = Vec::new();
            ciborium::into_writer(&page, &mut cbor)?;
            Ok(cbor.into())
        };
        self.read(PAGE_TIMEOUT, access, budget, encoded)
            .await
            .inspect_err(|err| debug!("cannot serve a page: {err:#}"))
            .ok()
    }

    async fn read<T: Send + 'static>(
        &self,
        timeout: Duration,
        access: Access,
        budget: &Arc<Budget>,
        read: impl FnOnce(Recording) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = match access {
            Access::Full => &self.thread_with_token,
            Access::Public => &self.thread_without_token,
        };
        let read_on_a_thread = async {
            let permit = thread.clone().acquire_owned().await?;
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
