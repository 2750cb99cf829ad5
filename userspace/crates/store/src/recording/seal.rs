//! Joins the records of a finished run of intervals into one, which is smaller and quicker to read.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use bytes::Bytes;
use rusqlite::{Connection, params};

use super::group::{Entry, GROUP_INTERVALS};
use crate::batch::{BatchSize, PackedBatch};
use crate::format::{Intervals, Record};
use crate::limits::Limits;

/// A run ends before it is larger than this. That bounds the agent's memory for sealing it, and what a
/// reader must unpack for one interval.
const LARGEST_RUN: BatchSize = BatchSize { rows: 8192, bytes: 2 << 20 };

/// A run is shorter than this on a host of many workloads. Its records are large, and sealing so few
/// would save too little for the agent's time.
const LEAST_SEALED_INTERVALS: i64 = 16;

/// The intervals of one file that have yet to be sealed.
#[derive(Default)]
pub struct Unsealed {
    /// The run that later intervals may join.
    open: Option<Run>,
    finished: Vec<Run>,
}

/// Intervals of one group that follow each other.
struct Run {
    ids: RangeInclusive<i64>,
    size: BatchSize,
    record_bytes: u64,
}

impl Unsealed {
    /// Notes an entry that has been committed.
    pub fn add(&mut self, entry: &Entry) {
        let starts_a_group = entry.id == entry.first_id;
        if starts_a_group || self.open.as_ref().is_some_and(|run| !run.has_room_for(entry.size)) {
            self.finish_run(LEAST_SEALED_INTERVALS);
        }
        let empty = Run { ids: entry.id..=entry.id, size: BatchSize::default(), record_bytes: 0 };
        let run = self.open.get_or_insert(empty);
        run.ids = *run.ids.start()..=entry.id;
        run.size.rows += entry.size.rows;
        run.size.bytes += entry.size.bytes;
        run.record_bytes += entry.record.len() as u64;
        if entry.id - entry.first_id + 1 == GROUP_INTERVALS {
            self.finish_run(LEAST_SEALED_INTERVALS);
        }
    }

    /// Finishes the last run of a file, however short it is.
    pub fn finish(&mut self) {
        self.finish_run(2);
    }

    fn finish_run(&mut self, least_intervals: i64) {
        let is_long = |run: &Run| run.ids.end() - run.ids.start() + 1 >= least_intervals;
        self.finished.extend(self.open.take().filter(is_long));
    }

    /// The room that [`seal`](Self::seal) needs for a moment: for a new record, and for the journal of
    /// the old ones. `None` if there is nothing to seal.
    pub fn needed_bytes(&self) -> Option<u64> {
        self.finished.iter().map(|run| 2 * run.record_bytes).max()
    }

    /// Seals each finished run in a transaction of its own, so it is on the disk in one form or the other.
    pub fn seal(&mut self, database: &mut Connection, limits: Limits) -> Result<()> {
        for Run { ids, .. } in self.finished.drain(..) {
            // If a record is damaged, or their sum is beyond the limits, they stay as they are.
            let Ok(record) = joined(database, &ids, limits) else { continue };
            let transaction = database.transaction()?;
            transaction.execute(
                "DELETE FROM records WHERE id BETWEEN ? AND ?",
                [ids.start(), ids.end()],
            )?;
            transaction
                .execute("INSERT INTO records VALUES (?, ?)", params![ids.start(), &*record])?;
            transaction.commit()?;
        }
        Ok(())
    }
}

impl Run {
    fn has_room_for(&self, more: BatchSize) -> bool {
        self.size.rows + more.rows <= LARGEST_RUN.rows
            && self.size.bytes + more.bytes <= LARGEST_RUN.bytes
    }
}

/// The records are read back from the file, so that the agent need not keep them in memory.
fn joined(database: &Connection, ids: &RangeInclusive<i64>, limits: Limits) -> Result<Bytes> {
    let mut select = database.prepare("SELECT data FROM records WHERE id = ?")?;
    let mut batches = Vec::new();
    for id in ids.clone() {
        let gzip: Vec<u8> = select.query_one([id], |row| row.get(0))?;
        let Intervals::Batch(batch) = Intervals::read(&gzip, limits)? else {
            bail!("the record is of another version")
        };
        batches.push(*batch);
    }
    Ok(Record::encode_batch(PackedBatch::joined(&batches, limits)?, limits)?)
}
