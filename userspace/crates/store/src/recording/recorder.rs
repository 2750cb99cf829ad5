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
use super::folder::{FolderWriter, InUse};
use crate::Block;

/// What may wait for the disk. Later intervals are dropped: the start of an incident says most, and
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
    /// It closes when the writer ends.
    claimed: mpsc::Receiver<Result<()>>,
    queued: u64,
    dropped: u64,
    /// The writer's count of tries, and since when it has stood still with work to do.
    tries: (u64, Instant),
    is_dropping: bool,
}

#[derive(Default)]
struct WriterProgress {
    tries: AtomicU64,
    written: AtomicU64,
    errors: AtomicU64,
    backlog_bytes: AtomicU64,
    /// Whether trouble has been logged, and its end not yet.
    is_failing: AtomicBool,
    is_closing: AtomicBool,
}

impl Recorder {
    /// It fails only for what the user must mend. A disk that is full, read-only or hung may recover.
    pub fn start(settings: RecordSettings) -> Result<Self> {
        let ((blocks, queue), (claim, claimed)) = (mpsc::channel(), mpsc::channel());
        let progress = Arc::<WriterProgress>::default();
        let (shared, own) = (progress.clone(), settings.clone());
        thread::Builder::new().name("record".to_owned()).spawn(move || {
            let mut folder = FolderWriter::new(own.clone());
            let _ = claim.send(folder.claim());
            write(&mut folder, &queue, &own, &shared);
        })?;
        if let Ok(Err(err)) = claimed.recv_timeout(GRACE)
            && is_mistake(&err)
        {
            return Err(err).with_context(|| {
                format!("--record: cannot record in {}", settings.folder.display())
            });
        }
        let tries = (0, Instant::now());
        Ok(Self {
            settings,
            blocks,
            progress,
            claimed,
            queued: 0,
            dropped: 0,
            tries,
            is_dropping: false,
        })
    }

    pub fn push(&mut self, block: Block) {
        self.watch_for_a_hang();
        let (bytes, backlog_bytes) = (size(&block), self.progress.backlog_bytes.load(Relaxed));
        let refusal = if !self.settings.has_room_for(&block) {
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
        // The writer ends only once we have.
        let _ = self.blocks.send(block);
    }

    pub fn health(&self) -> RecordingHealth {
        let backlog = self.queued - self.progress.written.load(Relaxed);
        RecordingHealth {
            backlog,
            errors: self.progress.errors.load(Relaxed),
            dropped: self.dropped,
        }
    }

    /// Gives the writer a moment for the rest.
    pub fn finish(self) {
        let Self { blocks, progress, claimed, queued, .. } = self;
        progress.is_closing.store(true, Relaxed);
        drop(blocks);
        while claimed.recv_timeout(GRACE).is_ok() {}
        match queued - progress.written.load(Relaxed) {
            0 => {}
            unwritten => warn!(
                "the disk did not take the last {unwritten} intervals, which are not recorded"
            ),
        }
    }

    fn watch_for_a_hang(&mut self) {
        let tries = self.progress.tries.load(Relaxed);
        if tries != self.tries.0 || self.health().backlog == 0 {
            self.tries = (tries, Instant::now());
        } else if self.tries.1.elapsed() > HUNG_AFTER
            && !self.progress.is_failing.swap(true, Relaxed)
        {
            self.progress.errors.fetch_add(1, Relaxed);
            warn!(
                "a write to {} has hung; intervals wait in memory until it ends",
                self.settings.folder.display()
            );
        }
    }
}

/// Whatever has queued up goes in one commit, so that a slow disk can catch up.
fn write(
    folder: &mut FolderWriter,
    queue: &mpsc::Receiver<Block>,
    settings: &RecordSettings,
    progress: &WriterProgress,
) {
    let (path, mut batch) = (settings.folder.display(), Vec::new());
    let batch_bytes = |batch: &[Block]| batch.iter().map(size).sum::<u64>();
    loop {
        if batch.is_empty() {
            let Ok(first) = queue.recv() else { return };
            batch.push(first);
        }
        while batch_bytes(&batch) < settings.file_bytes() / 2
            && let Ok(block) = queue.try_recv()
        {
            batch.push(block);
        }
        let appended = folder.append(&batch);
        progress.tries.fetch_add(1, Relaxed);
        let was_failing = progress.is_failing.swap(appended.is_err(), Relaxed);
        if let Err(err) = appended {
            progress.errors.fetch_add(1, Relaxed);
            if !was_failing {
                warn!("cannot record in {path}: {err:#}; intervals wait in memory until it can");
            }
            if progress.is_closing.load(Relaxed) {
                return;
            }
            thread::sleep(RETRY_PERIOD);
            continue;
        }
        if was_failing {
            info!("recording in {path} has resumed");
        }
        progress.backlog_bytes.fetch_sub(batch_bytes(&batch), Relaxed);
        progress.written.fetch_add(batch.len() as u64, Relaxed);
        batch.clear();
    }
}

fn size(block: &Block) -> u64 {
    (size_of::<Block>() + block.record.len() + size_of_val(&*block.workloads)) as u64
}

fn is_mistake(err: &anyhow::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, NotADirectory, PermissionDenied};
    let kind = err.downcast_ref::<io::Error>().map(io::Error::kind);
    err.is::<InUse>() || matches!(kind, Some(AlreadyExists | NotADirectory | PermissionDenied))
}
