//! Writes a command's output on a thread of its own, so that a reader who has stopped reading
//! delays neither the response to a signal nor any other output.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::watch;

use super::{StopSignals, ignore_closed_pipe};

/// How long a reader gets to take the rest, once we have been asked to stop.
const GRACE: Duration = Duration::from_secs(2);

pub struct Output {
    texts: mpsc::Sender<Vec<u8>>,
    /// How many texts have been queued since the start.
    queued: u64,
    /// How many texts have been written. The channel closes when the writer thread ends.
    written: watch::Receiver<u64>,
    writer: JoinHandle<io::Result<()>>,
}

#[derive(Debug, thiserror::Error)]
#[error("stopped before the last of the output was read")]
pub struct Unread;

impl Output {
    pub fn start(mut out: impl Write + Send + 'static) -> io::Result<Self> {
        let (texts, queue) = mpsc::channel::<Vec<u8>>();
        let (written_sender, written) = watch::channel(0);
        let write = move || {
            for text in queue {
                out.write_all(&text)?;
                out.flush()?;
                written_sender.send_modify(|written| *written += 1);
            }
            Ok(())
        };
        let writer = thread::Builder::new().name("output".to_owned()).spawn(write)?;
        Ok(Self { texts, queued: 0, written, writer })
    }

    /// Queues `text`, to be written in one piece. Returns whether anyone may still be reading.
    pub fn write(&mut self, text: Vec<u8>) -> bool {
        self.queued += 1;
        self.texts.send(text).is_ok()
    }

    pub fn is_open(&self) -> bool {
        !self.writer.is_finished()
    }

    /// How many texts have yet to be written.
    pub fn backlog(&self) -> u64 {
        self.queued - *self.written.borrow()
    }

    /// Waits until there is no backlog. Returns false if the writer thread ended before that.
    pub async fn drained(&mut self) -> bool {
        self.written.wait_for(|written| *written == self.queued).await.is_ok()
    }

    /// Waits for the backlog to be written. After a stop signal, it waits for at most [`GRACE`].
    pub async fn finish(mut self, signals: &mut StopSignals) -> Result<()> {
        let deadline = async {
            if !signals.was_received {
                signals.next().await;
            }
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            _ = self.drained() => {}
            () = deadline => return Err(Unread.into()),
        }
        drop(self.texts);
        ignore_closed_pipe(self.writer.join().map_err(|_| anyhow!("the writer panicked"))?)
    }
}
