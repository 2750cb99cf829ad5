//! The folder that an agent records into: the names of its files, its lock, and its size.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use super::file::{FileReader, FileWriter};
use crate::Block;

/// A file takes this part of the size, so that little is lost when the oldest goes.
const FILES: u64 = 16;
const MOST_FILE_BYTES: u64 = 64 << 20;

/// Room for a commit's journal, a new file's tables and a group's definitions, beyond twice its records.
const SPARE_BYTES: u64 = 64 << 10;

/// What is left of the file system for others: a twentieth, or this if it is less.
const KEPT_FREE_BYTES: u64 = 100 << 20;

#[derive(Clone)]
pub struct RecordSettings {
    pub folder: PathBuf,
    pub most_bytes: u64,
    /// The files' permissions.
    pub mode: u32,
}

pub struct FolderWriter {
    settings: RecordSettings,
    /// The folder, locked.
    lock: Option<File>,
    file: Option<(PathBuf, FileWriter)>,
}

#[derive(Debug, thiserror::Error)]
#[error("another agent is recording there; give each a folder of its own")]
pub struct InUse;

impl RecordSettings {
    pub fn file_bytes(&self) -> u64 {
        (self.most_bytes / FILES).min(MOST_FILE_BYTES)
    }

    /// Whether writing this would not push out half of all else.
    pub fn has_room_for(&self, block: &Block) -> bool {
        (block.record.len() as u64) < self.most_bytes / 4
    }
}

impl FolderWriter {
    pub fn new(settings: RecordSettings) -> Self {
        Self { settings, lock: None, file: None }
    }

    /// Makes the folder if it must, and takes it.
    pub fn claim(&mut self) -> Result<()> {
        let RecordSettings { folder, mode, .. } = &self.settings;
        if !folder.exists() {
            // Whoever may read the files may enter.
            let mode = 0o700 | mode | (mode & 0o044) >> 2;
            DirBuilder::new().recursive(true).mode(mode).create(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
        // It may have been removed or mounted over since the last time.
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
        // Opening it undoes a commit that was cut short, which a reader may have no right to do.
        files(folder)?.last().map(|(_, path)| FileReader::open(path));
        Ok(())
    }

    /// After a failure the next try starts a new file, in case the fault lies in the old one.
    pub fn append(&mut self, blocks: &[Block]) -> Result<()> {
        let has_room =
            |path: &Path| path.metadata().is_ok_and(|it| it.len() < self.settings.file_bytes());
        let current = self.file.take().filter(|(path, _)| has_room(path));
        if current.is_none() {
            self.claim()?;
        }
        let bytes = SPARE_BYTES + 2 * blocks.iter().map(|it| it.record.len() as u64).sum::<u64>();
        self.make_room(bytes, current.as_ref().map(|(path, _)| &**path))?;
        let (path, mut file) = current.map_or_else(|| self.create(), Ok)?;
        let appended = file.append(blocks);
        if appended.is_ok() {
            self.file = Some((path, file));
        } else if path.metadata().is_ok_and(|it| it.len() == 0) {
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

    /// Only the limit on its size removes files. What others write to the disk never does.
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
        let (size, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
        ensure!(
            size == 0 || free >= bytes + (size / 20).min(KEPT_FREE_BYTES),
            "the disk is full, with {} left; free some, or lower --record-size",
            ByteSize(free).display().iec()
        );
        Ok(())
    }
}

/// The recording's files with their numbers, the oldest first. Any other file is left alone.
pub fn files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let number = |path: &Path| {
        let name = path.file_name()?.to_str()?;
        let number = name.trim_matches(|it: char| !it.is_ascii_digit()).parse::<u32>().ok()?;
        (file_name(number.into()) == name).then_some(number)
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        files.extend(number(&path).map(|number| (number.into(), path)));
    }
    files.sort();
    Ok(files)
}

fn file_name(number: u64) -> String {
    format!("part-{number:06}.cgmeter")
}

fn remove(path: &Path) -> io::Result<()> {
    // There is a journal only if a commit was cut short.
    let _ = fs::remove_file(path.with_extension("cgmeter-journal"));
    fs::remove_file(path)
}
