//! How large stored data may be. The writers keep within these limits, and the readers refuse what is
//! beyond them, so that a crafted file cannot take all of their memory.

use bytesize::ByteSize;

use crate::Definition;

/// The kernel keeps 15 bytes of a name. Each may have become a replacement character, which takes three.
pub const MOST_COMM_BYTES: usize = 15 * 3;

/// Only tests use any but the [default](Self::DEFAULT).
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// One record, unpacked.
    pub record_bytes: usize,
    /// The rows of a record, and the items in one kind of list of an interval's rows. A byte of a column can become
    /// many in memory, so a limit on the record's size is not enough.
    pub rows: usize,
    pub items: usize,
    /// The definitions that a reader must hold at once, by [`Definition::footprint_bytes`].
    pub workload_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("a block unpacks to over {0}, which is the limit")]
pub struct TooLarge(String);

impl Limits {
    pub const DEFAULT: Self = Self {
        record_bytes: 64 << 20,
        rows: 1 << 18,
        items: 1 << 23,
        // The default `--max-workloads` takes 70 MiB if each has a path of `PATH_MAX`.
        workload_bytes: 128 << 20,
    };

    /// The most that a page or a history takes compressed, even if it does not compress at all.
    pub const fn packed_bytes(self) -> usize {
        /// For the schema, gzip's framing, and the other records of a page.
        const SPARE_BYTES: usize = 8 << 20;
        self.record_bytes + self.workload_bytes + SPARE_BYTES
    }

    /// The most workloads that a group may have with an interval that needs `needed_bytes` of them. It
    /// is well within the limit if it can be, which spares the readers' memory. But it leaves room for
    /// churn, so that a large host does not define all of its workloads again for each interval.
    pub fn group_bytes(self, needed_bytes: usize) -> usize {
        (2 * needed_bytes).clamp(self.workload_bytes / 4, self.workload_bytes)
    }

    pub fn check_record(self, bytes: usize) -> Result<(), TooLarge> {
        check_bytes(bytes, self.record_bytes)
    }

    pub fn check_definitions(self, bytes: usize) -> Result<(), TooLarge> {
        check_bytes(bytes, self.workload_bytes)
    }

    pub fn check_rows(self, rows: usize) -> Result<(), TooLarge> {
        if rows > self.rows {
            return Err(TooLarge(format!("{} rows", self.rows)));
        }
        Ok(())
    }

    pub fn check_items(self, items: usize) -> Result<(), TooLarge> {
        if items > self.items {
            return Err(TooLarge(format!("{} items in a column", self.items)));
        }
        Ok(())
    }

    /// Checks the lengths of a list that each of an interval's rows has, and returns the longest.
    pub fn check_lists(self, lengths: &[u64]) -> Result<u16, TooLarge> {
        let longest = u16::try_from(lengths.iter().copied().max().unwrap_or(0))
            .map_err(|_| TooLarge(format!("{} items in a list", u16::MAX)))?;
        self.check_items(lengths.iter().sum::<u64>() as usize)?;
        Ok(longest)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

pub fn check_bytes(bytes: usize, most_bytes: usize) -> Result<(), TooLarge> {
    if bytes > most_bytes {
        return Err(TooLarge(format!("{:.0}", ByteSize(most_bytes as u64).display().iec())));
    }
    Ok(())
}

pub fn total_bytes(definitions: &[(u64, Definition)]) -> usize {
    definitions.iter().map(|(_, definition)| definition.footprint_bytes()).sum()
}
