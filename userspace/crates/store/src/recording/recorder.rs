//! Writes an agent's intervals on a thread of its own. The disk may be the very thing that is in
//! trouble, so nothing here makes the caller wait for it beyond a moment at the start and at the end.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cgmeter_model::RecordingHealth;
use log::{info, warn};

use super::RecordSettings;
use super::folder::{Appended, FolderWriter, InUse};
use crate::Block;

/// How much may wait for the disk. Later intervals are dropped: the start of an incident says most, and
/// the agent's history has the latest.
const MOST_BACKLOG_BYTES: u64 = 8 << 20;

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// How long to wait for the disk at the start and at the end.
const GRACE: Duration = Duration::from_secs(3);

/// A write that takes longer has hung.
const HUNG_AFTER: Duration = Duration::from_secs(5);

pub struct Recorder {
    settings: RecordSettings,
    blocks: mpsc::Sender<Block>,
    progress: Arc<WriterProgress>,
    /// The writer sends the result of claiming the folder, and closes this when it ends.
    claimed: mpsc::Receiver<Result<()>>,
    queued: u64,
    dropped: u64,
    /// The writer's count of tries when it was last checked for a hang.
    tries_seen: u64,
    /// When the writer was last found idle or making progress.
    responsive_at: Instant,
    is_dropping: bool,
}

/// What the recorder and its writer share.
#[derive(Default)]
struct WriterProgress {
    /// Commits that have returned, with or without success.
    tries: AtomicU64,
    /// Blocks that have left the backlog, and those of them that were too large to write.
    done: AtomicU64,
    too_large: AtomicU64,
    errors: AtomicU64,
    backlog_bytes: AtomicU64,
    /// Whether a failure has been logged, and the recovery from it has not.
    is_failing: AtomicBool,
    is_closing: AtomicBool,
}

impl Recorder {
    /// This fails only for a mistake that the user must mend. A disk that is full, read-only or hung may recover.
    pub fn start(settings: RecordSettings) -> Result<Self> {
        let (blocks, queue) = mpsc::channel();
        let (claim, claimed) = mpsc::channel();
        let progress = Arc::<WriterProgress>::default();
        let writer_progress = progress.clone();
        let writer_settings = settings.clone();
        thread::Builder::new().name("record".to_owned()).spawn(move || {
            let mut folder = FolderWriter::new(writer_settings.clone());
            let _ = claim.send(folder.claim());
            write(&mut folder, &queue, &writer_settings, &writer_progress);
        })?;
        if let Ok(Err(err)) = claimed.recv_timeout(GRACE)
            && is_mistake(&err)
        {
            return Err(err).with_context(|| {
                format!("--record: cannot record in {}", settings.folder.display())
            });
        }
        Ok(Self {
            settings,
            blocks,
            progress,
            claimed,
            queued: 0,
            dropped: 0,
            tries_seen: 0,
            responsive_at: Instant::now(),
            is_dropping: false,
        })
    }

    pub fn push(&mut self, block: Block) {
        self.watch_for_a_hang();
        let bytes = block_bytes(&block);
        let backlog_bytes = self.progress.backlog_bytes.load(Relaxed);
        let refusal = if !block.is_storable() {
            Some("one is too large for any reader")
        } else if !self.settings.has_room_for(&block) {
            Some("one takes over a quarter of --record-size")
        } else if backlog_bytes != 0 && backlog_bytes + bytes > MOST_BACKLOG_BYTES {
            Some("too many wait for the disk already")
        } else {
            None
        };
        let was_dropping = std::mem::replace(&mut self.is_dropping, refusal.is_some());
        if let Some(reason) = refusal {
            self.dropped += 1;
            if !was_dropping {
                warn!("intervals are left out of the recording, because {reason}");
            }
            return;
        }
        self.progress.backlog_bytes.fetch_add(bytes, Relaxed);
        self.queued += 1;
        // This cannot fail, as the writer ends only after the recorder does.
        let _ = self.blocks.send(block);
    }

    pub fn health(&self) -> RecordingHealth {
        let backlog = self.queued - self.progress.done.load(Relaxed);
        RecordingHealth {
            backlog,
            errors: self.progress.errors.load(Relaxed),
            dropped: self.dropped + self.progress.too_large.load(Relaxed),
        }
    }

    /// Gives the writer a moment to write what is still queued.
    pub fn finish(self) {
        let Self { blocks, progress, claimed, queued, .. } = self;
        progress.is_closing.store(true, Relaxed);
        drop(blocks);
        while claimed.recv_timeout(GRACE).is_ok() {}
        let unwritten = queued - progress.done.load(Relaxed);
        if unwritten != 0 {
            warn!("the disk did not take the last {unwritten} intervals, which are not recorded");
        }
    }

    fn watch_for_a_hang(&mut self) {
        let tries = self.progress.tries.load(Relaxed);
        if tries != self.tries_seen || self.health().backlog == 0 {
            self.tries_seen = tries;
            self.responsive_at = Instant::now();
            return;
        }
        if self.responsive_at.elapsed() <= HUNG_AFTER {
            return;
        }
        let was_failing = self.progress.is_failing.swap(true, Relaxed);
        if !was_failing {
            self.progress.errors.fetch_add(1, Relaxed);
            warn!(
                "a write to {} has hung; intervals wait in memory until it ends",
                self.settings.folder.display()
            );
        }
    }
}

/// The writer's loop. Whatever has queued up is offered for one commit, so that a slow disk can catch up.
fn write(
    folder: &mut FolderWriter,
    queue: &mpsc::Receiver<Block>,
    settings: &RecordSettings,
    progress: &WriterProgress,
) {
    let path = settings.folder.display();
    let mut batch = Vec::new();
    let mut was_too_large = false;
    loop {
        if batch.is_empty() {
            let Ok(first) = queue.recv() else { return };
            batch.push(first);
        }
        batch.extend(queue.try_iter());
        let appended = folder.append_some(&batch);
        progress.tries.fetch_add(1, Relaxed);
        let was_failing = progress.is_failing.swap(appended.is_err(), Relaxed);
        let appended = match appended {
            Ok(appended) => appended,
            Err(err) => {
                progress.errors.fetch_add(1, Relaxed);
                if !was_failing {
                    warn!(
                        "cannot record in {path}: {err:#}; intervals wait in memory until it can"
                    );
                }
                if progress.is_closing.load(Relaxed) {
                    return;
                }
                thread::sleep(RETRY_PERIOD);
                continue;
            }
        };
        if was_failing {
            info!("recording in {path} has resumed");
        }
        let done = match appended {
            Appended::Written(count) => count,
            Appended::TooLarge => {
                if !was_too_large {
                    warn!(
                        "intervals are left out of the recording, because one is larger than --record-size or its disk"
                    );
                }
                progress.too_large.fetch_add(1, Relaxed);
                1
            }
        };
        was_too_large = matches!(appended, Appended::TooLarge);
        let done_bytes = batch.drain(..done).map(|block| block_bytes(&block)).sum();
        progress.backlog_bytes.fetch_sub(done_bytes, Relaxed);
        progress.done.fetch_add(done as u64, Relaxed);
    }
}

fn block_bytes(block: &Block) -> u64 {
    (size_of::<Block>() + block.record.len() + size_of_val(&*block.definitions)) as u64
}

/// Whether the error comes from the agent's settings, so that trying again cannot help.
fn is_mistake(err: &anyhow::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, NotADirectory, PermissionDenied};
    let kind = err.downcast_ref::<io::Error>().map(io::Error::kind);
    err.is::<InUse>() || matches!(kind, Some(AlreadyExists | NotADirectory | PermissionDenied))
}
