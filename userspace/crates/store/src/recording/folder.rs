//! The folder that an agent records into: the names of its files, its lock, and its size.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use super::file::{FileReader, FileWriter};
use crate::Block;

/// The folder's size is shared among at least this many files, so that little is lost when the oldest goes.
const LEAST_FILES: u64 = 16;
const MOST_FILE_BYTES: u64 = 64 << 20;

/// A commit is allowed twice the size of its records, and this much more for its journal, a new file's
/// tables and a group's definitions.
const SPARE_BYTES: u64 = 64 << 10;

/// One part in this many of the file system is left free for others, up to [`MOST_KEPT_FREE_BYTES`].
const KEPT_FREE_DIVISOR: u64 = 20;
const MOST_KEPT_FREE_BYTES: u64 = 100 << 20;

#[derive(Clone)]
pub struct RecordSettings {
    pub folder: PathBuf,
    pub most_bytes: u64,
    /// The files' permissions.
    pub mode: u32,
}

pub struct FolderWriter {
    settings: RecordSettings,
    /// A descriptor of the folder, which holds the lock on it.
    lock: Option<File>,
    /// The file that is being appended to.
    file: Option<(PathBuf, FileWriter)>,
}

#[derive(Debug, thiserror::Error)]
#[error("another agent is recording there; give each a folder of its own")]
pub struct InUse;

impl RecordSettings {
    /// The size at which a file is full.
    pub fn file_bytes(&self) -> u64 {
        (self.most_bytes / LEAST_FILES).min(MOST_FILE_BYTES)
    }

    /// Whether the block is small enough to record. A commit needs room for twice its records, so a
    /// larger one would push out half of the recording.
    pub fn has_room_for(&self, block: &Block) -> bool {
        (block.record.len() as u64) < self.most_bytes / 4
    }
}

impl FolderWriter {
    pub fn new(settings: RecordSettings) -> Self {
        Self { settings, lock: None, file: None }
    }

    /// Makes the folder if it is missing, and locks it against other agents.
    pub fn claim(&mut self) -> Result<()> {
        let RecordSettings { folder, mode, .. } = &self.settings;
        if !folder.exists() {
            // Whoever may read the files may search the folder: `r` for the group or others brings `x`.
            let search_bits = (mode & 0o044) >> 2;
            let mode = 0o700 | mode | search_bits;
            DirBuilder::new().recursive(true).mode(mode).create(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
        // The folder may have been removed or mounted over since the last time.
        self.lock = None;
        let lock = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(InUse),
            locked => locked?,
        }
        self.lock = Some(lock);
        let may_write = rustix::fs::Access::WRITE_OK;
        rustix::fs::accessat(rustix::fs::CWD, folder, may_write, rustix::fs::AtFlags::EACCESS)
            .map_err(io::Error::from)?;
        // Opening the newest file undoes a commit that was cut short, which a reader may have no right to do.
        if let Some((_, newest)) = files(folder)?.last() {
            let _ = FileReader::open(newest);
        }
        Ok(())
    }

    /// After a failure the next try starts a new file, in case the fault lies in the old one.
    pub fn append(&mut self, blocks: &[Block]) -> Result<()> {
        let has_room = |path: &Path| {
            path.metadata().is_ok_and(|metadata| metadata.len() < self.settings.file_bytes())
        };
        let current = self.file.take().filter(|(path, _)| has_room(path));
        if current.is_none() {
            self.claim()?;
        }
        let record_bytes: u64 = blocks.iter().map(|block| block.record.len() as u64).sum();
        self.make_room(2 * record_bytes + SPARE_BYTES, current.as_ref().map(|(path, _)| &**path))?;
        let (path, mut file) = match current {
            Some(current) => current,
            None => self.create()?,
        };
        let appended = file.append(blocks);
        if appended.is_ok() {
            self.file = Some((path, file));
        } else if path.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            remove(&path)?;
        }
        appended
    }

    fn create(&self) -> Result<(PathBuf, FileWriter)> {
        let RecordSettings { folder, mode, .. } = &self.settings;
        let number = files(folder)?.last().map_or(0, |(number, _)| *number) + 1;
        let path = folder.join(file_name(number));
        File::options().write(true).create_new(true).mode(*mode).open(&path)?;
        // The umask must not undo what the operator chose.
        fs::set_permissions(&path, Permissions::from_mode(*mode))?;
        Ok((path.clone(), FileWriter::open(&path)?))
    }

    /// Removes the oldest files until `bytes` more fit within the folder's size. If the disk itself is
    /// full, this fails: what others write to the disk never costs the recording a file.
    fn make_room(&self, bytes: u64, current: Option<&Path>) -> Result<()> {
        let RecordSettings { folder, most_bytes, .. } = &self.settings;
        let mut kept_bytes = bytes;
        for (_, path) in files(folder)?.into_iter().rev() {
            kept_bytes += path.metadata()?.len();
            if kept_bytes > *most_bytes && Some(&*path) != current {
                remove(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        let disk = rustix::fs::statvfs(folder)?;
        let disk_bytes = disk.f_blocks * disk.f_frsize;
        let free_bytes = disk.f_bavail * disk.f_frsize;
        let kept_free_bytes = (disk_bytes / KEPT_FREE_DIVISOR).min(MOST_KEPT_FREE_BYTES);
        // Some file systems report no size.
        ensure!(
            disk_bytes == 0 || free_bytes >= bytes + kept_free_bytes,
            "the disk is full, with {} left; free some, or lower --record-size",
            ByteSize(free_bytes).display().iec()
        );
        Ok(())
    }
}

/// The recording's files with their numbers, the oldest first. Any other file is left alone.
pub fn files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if let Some(number) = file_number(&path) {
            files.push((number, path));
        }
    }
    files.sort();
    Ok(files)
}

fn file_name(number: u64) -> String {
    format!("part-{number:06}.cgmeter")
}

/// The reverse of [`file_name`]. `None` for any name that it does not give.
fn file_number(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    let digits = name.trim_matches(|c: char| !c.is_ascii_digit());
    let number = u64::from(digits.parse::<u32>().ok()?);
    (file_name(number) == name).then_some(number)
}

fn remove(path: &Path) -> io::Result<()> {
    // There is a journal only if a commit was cut short.
    let _ = fs::remove_file(path.with_extension("cgmeter-journal"));
    fs::remove_file(path)
}
