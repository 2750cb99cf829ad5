//! The folder that an agent records into: its lock, when a new part begins, and when an old one goes.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use foldhash::HashMap;
use log::{debug, info, warn};
use rusqlite::ErrorCode;

use super::ages::{Ages, longest_part};
use super::file::{FileReader, FileWriter};
use super::group::{Entry, Group};
use super::parts::{self, Listing, Part};
use super::room::{Bound, Disk, LEAST_SMALL_BYTES, Room};
use super::strangers::NotARecording;
use crate::Block;
use crate::limits::Limits;

/// What a commit needs besides its entries: room for its journal, and for a new file's tables.
const SPARE_BYTES: u64 = 64 << 10;

/// On a full disk, the only part is given up if it is at least this large. The room of a smaller one
/// would hold hardly more than one commit.
const LEAST_REUSED_BYTES: u64 = 2 * SPARE_BYTES;

/// Whoever fills the disk may take all that the recording gives up. So the recording stops giving once
/// it has lost half of its size in this time.
const HALVING_PERIOD: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct RecordSettings {
    pub folder: PathBuf,
    pub most_bytes: u64,
    pub most_age: Option<Duration>,
    /// The files' permissions.
    pub mode: u32,
}

/// Tests make disks up.
type MeasureDisk = dyn Fn(&Path) -> io::Result<Disk>;

pub struct FolderWriter {
    settings: RecordSettings,
    pub(super) limits: Limits,
    pub(super) measure_disk: Box<MeasureDisk>,
    /// A descriptor of the folder, which holds the lock on it.
    lock: Option<File>,
    current: Option<CurrentPart>,
    /// The highest number that has been in use, even if that part is gone.
    last_number: u64,
    /// Whether a file with a part's name is a recording, by its number and its inode.
    is_own: HashMap<(u64, u64), bool>,
    /// They are read at the first write, if there is a limit on them.
    ages: Option<Ages>,
    /// When the present [`HALVING_PERIOD`] began with a refused write, and the recording's size then.
    refused: Option<(Instant, u64)>,
    /// The bound that the log has last told of.
    logged_bound: Bound,
}

/// The part that is being appended to.
struct CurrentPart {
    number: u64,
    path: PathBuf,
    created: Metadata,
    first_end_mono_ns: u64,
    file: FileWriter,
}

/// What became of the first of the blocks that were offered.
pub enum Appended {
    Written(usize),
    /// The very first is larger than the recording or its disk, and must be left out.
    TooLarge,
}

#[derive(Debug, thiserror::Error)]
#[error("another agent is recording there; give each a folder of its own")]
pub struct InUse;

impl RecordSettings {
    /// Whether the block is small enough to record. A larger one would push out much of the recording.
    pub fn has_room_for(&self, block: &Block) -> bool {
        (block.record.len() as u64) < self.most_bytes / 4
    }
}

impl FolderWriter {
    pub fn new(settings: RecordSettings) -> Self {
        Self {
            settings,
            limits: Limits::DEFAULT,
            measure_disk: Box::new(Disk::of),
            lock: None,
            current: None,
            last_number: 0,
            is_own: HashMap::default(),
            ages: None,
            refused: None,
            logged_bound: Bound::Setting,
        }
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
        if let Some(newest) = self.own_parts()?.last() {
            let _ = FileReader::open(&newest.path);
        }
        Ok(())
    }

    /// Appends all of the blocks, or fails.
    pub fn append(&mut self, mut blocks: &[Block]) -> Result<()> {
        while !blocks.is_empty() {
            match self.append_some(blocks)? {
                Appended::Written(count) => blocks = &blocks[count..],
                Appended::TooLarge => bail!("an interval is too large to record"),
            }
        }
        Ok(())
    }

    /// Makes one commit, with at least one of the blocks. After a failure the next try starts a new
    /// file, in case the fault lies in the old one.
    pub fn append_some(&mut self, blocks: &[Block]) -> Result<Appended> {
        loop {
            if !self.current.as_ref().is_some_and(CurrentPart::is_in_place) {
                self.current = None;
                self.claim()?;
            }
            let disk = (self.measure_disk)(&self.settings.folder)?;
            // Only a write can tell that the disk is full. One with nothing free may still take root's.
            match self.commit(blocks, &disk) {
                Err(err) if self.is_for_lack_of_room(&err, &disk, &blocks[0]) => {
                    self.give_up_oldest()?
                }
                appended => return appended,
            }
        }
    }

    fn commit(&mut self, blocks: &[Block], disk: &Disk) -> Result<Appended> {
        let parts = self.own_parts()?;
        let own_bytes = total_bytes(&parts);
        let room = Room::new(self.settings.most_bytes, disk, own_bytes, parts.len() as u64);
        self.log_bound(&room);
        let first = &blocks[0];
        let mut current = self.current.take().filter(|part| !self.is_full(part, &room, first));

        let mut new_group = Group::new(self.limits);
        let group = current.as_mut().map_or(&mut new_group, |part| &mut part.file.group);
        let entries = first_entries(group, blocks, room.part_bytes / 2);
        let needed_bytes = entries.iter().map(Entry::file_bytes).sum::<u64>() + SPARE_BYTES;
        if needed_bytes > self.largest_commit_bytes(disk, own_bytes) {
            let is_one = entries.len() == 1;
            return if is_one { Ok(Appended::TooLarge) } else { self.commit(&blocks[..1], disk) };
        }
        let last = &blocks[entries.len() - 1];
        if let Some(most_age) = self.settings.most_age
            && self.ages.is_none()
        {
            self.ages = Some(Ages::of_earlier_runs(&parts, first, most_age));
        }
        let current_number = current.as_ref().map(|part| part.number);
        self.make_room(&parts, current_number, &room, needed_bytes, last.end_mono_ns)?;

        let mut part = match current {
            Some(part) => part,
            None => self.create(new_group, first)?,
        };
        if let Err(err) = part.file.commit(&entries) {
            drop(part.file);
            let is_new = current_number.is_none();
            if is_new {
                parts::remove(&part.path)?;
            }
            return Err(err);
        }
        self.last_number = self.last_number.max(part.number);
        if let Some(ages) = &mut self.ages {
            ages.note_write(part.number, last);
        }
        if room.is_ample {
            self.refused = None;
        }
        match self.seal(&mut part, &room, last.end_mono_ns) {
            Ok(()) => self.current = Some(part),
            // The intervals are on the disk all the same. The next commit starts a new file.
            Err(err) => debug!("cannot seal {}: {err:#}", part.path.display()),
        }
        Ok(Appended::Written(entries.len()))
    }

    fn seal(&mut self, part: &mut CurrentPart, room: &Room, now_mono_ns: u64) -> Result<()> {
        let Some(needed_bytes) = part.file.unsealed.needed_bytes() else { return Ok(()) };
        let parts = self.own_parts()?;
        self.make_room(&parts, Some(part.number), room, needed_bytes, now_mono_ns)?;
        part.file.seal()
    }

    /// The parts that are recordings, the oldest first. Nothing else is counted or removed.
    fn own_parts(&mut self) -> Result<Vec<Part>> {
        let mut listing = Listing::of(&self.settings.folder)?;
        let known = std::mem::take(&mut self.is_own);
        listing.parts.retain(|part| {
            let key = (part.number, part.metadata.ino());
            let is_own = known.get(&key).copied().unwrap_or_else(|| is_recording(part));
            self.is_own.insert(key, is_own);
            is_own
        });
        self.last_number = self.last_number.max(listing.last_number());
        Ok(listing.parts)
    }

    /// A part is also full by its age, so that it can be removed as a whole.
    fn is_full(&self, part: &CurrentPart, room: &Room, next: &Block) -> bool {
        let length = Duration::from_nanos(next.end_mono_ns.saturating_sub(part.first_end_mono_ns));
        let is_long = self.settings.most_age.is_some_and(|age| length >= longest_part(age));
        is_long || !part.path.symlink_metadata().is_ok_and(|now| now.len() < room.part_bytes)
    }

    /// A larger commit would not fit even in place of the whole recording, and must not hold up those
    /// that would. If none would, the disk is simply full, and all wait for it.
    fn largest_commit_bytes(&self, disk: &Disk, own_bytes: u64) -> u64 {
        let at_best_bytes = own_bytes + disk.free_bytes + disk.reserved_bytes;
        if disk.bytes == 0 || at_best_bytes < LEAST_SMALL_BYTES {
            return self.settings.most_bytes;
        }
        self.settings.most_bytes.min(at_best_bytes)
    }

    fn create(&self, group: Group, first: &Block) -> Result<CurrentPart> {
        let RecordSettings { folder, mode, .. } = &self.settings;
        let (number, path) =
            parts::next_free(folder, self.last_number).context("the parts' numbers are used up")?;
        let empty = File::options().write(true).create_new(true).mode(*mode).open(&path)?;
        // The umask must not undo what the operator chose.
        empty.set_permissions(Permissions::from_mode(*mode))?;
        let created = empty.metadata()?;
        // Closing it later would drop the locks that SQLite holds on the file.
        drop(empty);
        let mut file = FileWriter::open(&path)?;
        file.group = group;
        Ok(CurrentPart { number, path, created, first_end_mono_ns: first.end_mono_ns, file })
    }

    /// Removes the parts that are too old, and then the oldest until `needed_bytes` more fit in the room.
    fn make_room(
        &mut self,
        parts: &[Part],
        current_number: Option<u64>,
        room: &Room,
        needed_bytes: u64,
        now_mono_ns: u64,
    ) -> Result<()> {
        let mut bytes = needed_bytes + total_bytes(parts);
        let mut count = parts.len() as u64 + u64::from(current_number.is_none());
        for part in parts.iter().filter(|part| Some(part.number) != current_number) {
            let is_too_old =
                self.ages.as_mut().is_some_and(|ages| ages.is_too_old(part, now_mono_ns));
            if is_too_old || bytes > room.bytes || count > room.parts {
                self.remove(part)?;
                bytes -= part.metadata.len();
                count -= 1;
            } else if let Some(ages) = &mut self.ages {
                ages.trim(part, now_mono_ns);
            }
        }
        Ok(())
    }

    fn is_for_lack_of_room(&self, err: &anyhow::Error, disk: &Disk, block: &Block) -> bool {
        /// A new part and its journal.
        const NEEDED_INODES: u64 = 2;
        if let Some(err) = err.downcast_ref::<io::Error>() {
            return is_out_of_room(err);
        }
        // SQLite has a code of its own only for `ENOSPC` from a write. A quota need not show in the
        // disk's figures either, so we try a write of our own.
        let is_refused_to_us = || {
            try_to_write(&self.settings.folder, SPARE_BYTES + block.record.len() as u64)
                .is_err_and(|err| is_out_of_room(&err))
        };
        let lacks_inodes = disk.inodes != 0 && disk.free_inodes < NEEDED_INODES;
        let lacks_bytes = disk.bytes != 0 && disk.free_bytes < SPARE_BYTES;
        match err.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code) {
            Some(ErrorCode::DiskFull) => true,
            Some(ErrorCode::CannotOpen) => lacks_inodes || is_refused_to_us(),
            Some(ErrorCode::SystemIoFailure) => lacks_bytes || is_refused_to_us(),
            _ => false,
        }
    }

    /// Makes room on a disk that has refused a write.
    pub(super) fn give_up_oldest(&mut self) -> Result<()> {
        let parts = self.own_parts()?;
        let own_bytes = total_bytes(&parts);
        self.refused.take_if(|(since, _)| since.elapsed() > HALVING_PERIOD);
        let (_, earlier_bytes) = *self.refused.get_or_insert((Instant::now(), own_bytes));
        let can_spare_one = parts.len() > 1 || own_bytes >= LEAST_REUSED_BYTES;
        ensure!(can_spare_one && own_bytes > earlier_bytes / 2, "the disk is full");
        self.remove(&parts[0])
    }

    fn remove(&mut self, part: &Part) -> Result<()> {
        if let Some(ages) = &mut self.ages {
            ages.forget(part.number);
        }
        parts::remove(&part.path).with_context(|| format!("cannot remove {}", part.path.display()))
    }

    /// A shortage ends only once there is ample room, so that a disk near the edge does not fill the log.
    fn log_bound(&mut self, room: &Room) {
        let folder = self.settings.folder.display();
        let size = ByteSize(room.bytes).display().iec();
        match (self.logged_bound, room.bound) {
            (Bound::Setting | Bound::KeptFree, Bound::Shortage) => warn!(
                "the disk of {folder} would have less than a fifth free, so the recording keeps only \
                 its newest {size}"
            ),
            (Bound::Shortage, _) if room.is_ample => {
                info!("the recording in {folder} has room again, for {size}");
            }
            (Bound::Setting, Bound::KeptFree) => {
                info!(
                    "the recording in {folder} has room for {size}, to leave a fifth of its disk free"
                );
            }
            _ => return,
        }
        self.logged_bound = room.bound;
    }
}

impl CurrentPart {
    /// Whether it has not been removed, replaced or mounted over, and its journal's name is free.
    fn is_in_place(&self) -> bool {
        let identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
        self.path.symlink_metadata().is_ok_and(|now| identity(&now) == identity(&self.created))
            && parts::journal_of(&self.path).symlink_metadata().is_err()
    }
}

/// A file that cannot be read is taken for a damaged part only if it belongs to our user.
fn is_recording(part: &Part) -> bool {
    match FileReader::open(&part.path) {
        Ok(_) => true,
        Err(err) if err.is::<NotARecording>() => false,
        Err(_) => part.metadata.uid() == rustix::process::geteuid().as_raw(),
    }
}

fn total_bytes(parts: &[Part]) -> u64 {
    parts.iter().map(|part| part.metadata.len()).sum()
}

/// The entries of the first blocks, up to the one that takes them past `most_bytes`.
fn first_entries(group: &mut Group, blocks: &[Block], most_bytes: u64) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut bytes = 0;
    for block in blocks {
        let entry = group.add(block);
        bytes += entry.file_bytes();
        entries.push(entry);
        if bytes > most_bytes {
            break;
        }
    }
    entries
}

fn is_out_of_room(err: &io::Error) -> bool {
    matches!(err.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Writes this much to a file that has no name, and so leaves nothing behind.
fn try_to_write(folder: &Path, bytes: u64) -> io::Result<()> {
    let mut file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder)?;
    io::copy(&mut io::repeat(1).take(bytes), &mut file)?;
    file.sync_data()
}
