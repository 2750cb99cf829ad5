//! Reads the agent's own recording for its clients. The disk may hang, so that is done on other
//! threads, of which there are never more than two.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use cgmeter_store::{Extent, PageQuery, Recording};
use log::debug;
use tokio::sync::Semaphore;

/// Every client asks for the extent, even one that wants only the last minute.
const EXTENT_TIMEOUT: Duration = Duration::from_secs(3);
const PAGE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ServedRecording {
    recording: Recording,
    readers: Arc<Semaphore>,
}

impl ServedRecording {
    pub fn new(recording: Recording) -> Self {
        Self { recording, readers: Semaphore::new(2).into() }
    }

    /// That of the recording, and of what the agent has in `memory`.
    pub async fn extent(&self, memory: Option<Extent>) -> Option<Extent> {
        match self.read(EXTENT_TIMEOUT, |recording| recording.extent()).await {
            Ok(recorded) => recorded.into_iter().chain(memory).reduce(Extent::followed_by),
            Err(err) => Some(Extent { unreadable: Some(format!("{err:#}")), ..memory? }),
        }
    }

    /// In CBOR.
    pub async fn page(&self, query: PageQuery) -> Option<Bytes> {
        let encoded = move |recording: Recording| {
            let mut cbor = Vec::new();
            ciborium::into_writer(&recording.page(query)?, &mut cbor)?;
            Ok(cbor.into())
        };
        self.read(PAGE_TIMEOUT, encoded)
            .await
            .inspect_err(|err| debug!("cannot serve a page: {err:#}"))
            .ok()
    }

    async fn read<T: Send + 'static>(
        &self,
        timeout: Duration,
        read: impl FnOnce(Recording) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let in_turn = async {
            let (turn, recording) =
                (self.readers.clone().acquire_owned().await?, self.recording.clone());
            // The thread keeps its turn for as long as it hangs.
            tokio::task::spawn_blocking(move || (read(recording), turn).0).await?
        };
        tokio::time::timeout(timeout, in_turn)
            .await
            .ok()
            .context("the agent's disk does not answer")?
    }
}
