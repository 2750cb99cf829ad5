//! How much of its disk a recording may take, and how large its parts are.

use std::io;
use std::path::Path;

/// One part in this many of the disk is left free. A kubelet collects images at 15%, and evicts pods at 10%.
const KEPT_FREE_DIVISOR: u64 = 5;

/// If others have taken that, the recording keeps this small share of the disk, within these bounds. A
/// disk that fills up is an incident, which should be on record.
const SMALL_DIVISOR: u64 = 50;
pub const LEAST_SMALL_BYTES: u64 = 256 << 10;
const MOST_SMALL_BYTES: u64 = 32 << 20;
const LEAST_SMALL_PARTS: u64 = 4;

/// The room, and the age, are shared among at least this many parts, so that little is lost when the
/// oldest goes.
pub const LEAST_PARTS: u64 = 16;

/// A reader opens every part, so a very large recording gets larger ones to have no more than this.
const WANTED_MOST_PARTS: u64 = 1024;

/// The empty tables take half of the least.
const LEAST_PART_BYTES: u64 = 32 << 10;
const MOST_PART_BYTES: u64 = 64 << 20;

/// What `statvfs` says. A file system that has no fixed size, or no fixed number of inodes, gives zeros.
#[derive(Clone, Copy, Default)]
pub struct Disk {
    pub bytes: u64,
    /// What is free for any user, and what is free besides for root alone.
    pub free_bytes: u64,
    pub reserved_bytes: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

pub struct Room {
    pub bytes: u64,
    pub parts: u64,
    /// The size at which a part is full.
    pub part_bytes: u64,
    pub bound: Bound,
    /// Whether the recording could be well above the small amount.
    pub is_ample: bool,
}

/// What bounds the recording's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Setting,
    /// The share of the disk that stays free.
    KeptFree,
    /// Others have taken that share, so the recording has only the small amount.
    Shortage,
}

impl Disk {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(folder)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        Ok(Self {
            bytes: bytes(disk.f_blocks),
            free_bytes: bytes(disk.f_bavail),
            reserved_bytes: bytes(disk.f_bfree.saturating_sub(disk.f_bavail)),
            inodes: disk.f_files,
            free_inodes: disk.f_favail,
        })
    }

    /// The share is of the whole disk, as a kubelet reckons it. But where much of the disk is reserved,
    /// that could be all that users have, so it is at most a quarter of the rest.
    fn kept_free_bytes(&self) -> u64 {
        let unreserved_bytes = self.bytes.saturating_sub(self.reserved_bytes);
        (self.bytes / KEPT_FREE_DIVISOR).min(unreserved_bytes / 4)
    }
}

impl Room {
    /// The room of a recording that may take `most_bytes`, and now has `own_parts` that take `own_bytes`.
    pub fn new(most_bytes: u64, disk: &Disk, own_bytes: u64, own_parts: u64) -> Self {
        let (left_by_others_bytes, small_bytes) = match disk.bytes {
            0 => (u64::MAX, MOST_SMALL_BYTES),
            bytes => (
                own_bytes.saturating_add(disk.free_bytes),
                (bytes / SMALL_DIVISOR).clamp(LEAST_SMALL_BYTES, MOST_SMALL_BYTES),
            ),
        };
        let spare_bytes = left_by_others_bytes.saturating_sub(disk.kept_free_bytes());
        let bytes = spare_bytes.max(small_bytes).min(most_bytes);
        let bound = if bytes == most_bytes {
            Bound::Setting
        } else if spare_bytes < small_bytes {
            Bound::Shortage
        } else {
            Bound::KeptFree
        };
        let parts = most_parts(disk, own_parts);

        let share_bytes = bytes.min(left_by_others_bytes) / LEAST_PARTS;
        // A shortage can come at any time, and the newest parts must then fit in the small amount.
        let keepable_bytes = (small_bytes / 2).max(bytes / WANTED_MOST_PARTS);
        let part_bytes = share_bytes.min(keepable_bytes).max(bytes / parts);
        let part_bytes = part_bytes.clamp(LEAST_PART_BYTES, MOST_PART_BYTES);
        Self { bytes, parts, part_bytes, bound, is_ample: spare_bytes >= 2 * small_bytes }
    }
}

/// Inodes are shared out like bytes.
fn most_parts(disk: &Disk, own_parts: u64) -> u64 {
    const JOURNALS: u64 = 1;
    if disk.inodes == 0 {
        return u64::MAX;
    }
    let left_by_others = own_parts.saturating_add(disk.free_inodes);
    let spare = left_by_others.saturating_sub(disk.inodes / KEPT_FREE_DIVISOR + JOURNALS);
    spare.max(disk.inodes / SMALL_DIVISOR).max(LEAST_SMALL_PARTS)
}
