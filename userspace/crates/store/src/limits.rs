//! How large stored data may be. The writers keep within these limits, and the readers refuse what is
//! beyond them, so that a crafted file cannot take all of their memory.

use std::sync::Arc;

use bytesize::ByteSize;
use cgmeter_model::{Interval, Workload};

use super::columns::Columns;

/// Only tests use any but the [default](Self::DEFAULT).
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// One record, unpacked.
    pub record_bytes: usize,
    /// The rows of an interval, and the items in one of its columns. A byte of a column can become
    /// many in memory, so a limit on the record's size is not enough.
    pub rows: usize,
    pub items: usize,
    /// The workloads that a reader must hold at once, by [`Workload::footprint_bytes`].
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

    pub fn check_workloads(self, bytes: usize) -> Result<(), TooLarge> {
        check_bytes(bytes, self.workload_bytes)
    }

    pub fn check_columns(self, interval: &Interval<Columns>) -> Result<(), TooLarge> {
        let Interval { rows, late_rows, .. } = interval;
        let lists = || rows.lists().chain(late_rows.lists());
        if rows.len() + late_rows.len() > self.rows || lists().any(|lists| lists.rows() > self.rows)
        {
            return Err(TooLarge(format!("{} rows", self.rows)));
        }
        if lists().any(|lists| lists.items().len() > self.items) {
            return Err(TooLarge(format!("{} items in a column", self.items)));
        }
        Ok(())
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

pub fn total_bytes(workloads: &[(u64, Arc<Workload>)]) -> usize {
    workloads.iter().map(|(_, workload)| workload.footprint_bytes()).sum()
}
