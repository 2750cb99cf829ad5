//! The serialised form of the model: a sequence of CBOR [`Record`]s. Each is compressed by itself,
//! so any run of them is a valid gzip file, and is served as it is kept.
//!
//! A stream has the version, the schema, the workloads and then the intervals. A row refers to its
//! workload by number, so that each identity is stored once.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use cgmeter_model::{Interval, Period, Schema, VERSION, Workload};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::columns::{Columns, MOST_ROWS};

/// Far more than any record of an agent's takes, once it is decompressed.
pub const MOST_RECORD_BYTES: u64 = 64 << 20;

/// How many workloads to encode at a time, so that other work gets its turn between.
const BATCH: usize = 256;

const DEFLATE_BLOCK_BYTES: usize = 4096;

/// A formula can nest 200 deep, and takes four levels of CBOR for each.
const MOST_NESTING: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Version(u32),
    Schema(Arc<Schema>),
    Workloads(Vec<(u64, Arc<Workload>)>),
    Interval(Box<Interval<Columns>>),
}

/// One interval's record, and what a stream must have before it. Every store of an agent keeps the same one.
pub struct Block {
    pub number: u64,
    pub end_mono_ns: u64,
    pub period: Period,
    pub schema: Arc<Schema>,
    /// Those that it refers to, each with its number.
    pub workloads: Vec<(u64, Arc<Workload>)>,
    pub record: Bytes,
}

/// Gives each workload a number, and never gives that to another.
#[derive(Default)]
pub struct BlockEncoder {
    /// Each one's number, and the last block that refers to it.
    numbers: HashMap<Arc<Workload>, (u64, u64)>,
    numbered: u64,
    blocks: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("it has an interval that unpacks to over {} MiB or {MOST_ROWS} rows, which is the limit", MOST_RECORD_BYTES >> 20)]
pub struct TooLarge;

/// Remembers what a stream's intervals refer to.
#[derive(Clone, Default)]
pub struct Decoder {
    pub schema: Arc<Schema>,
    pub workloads: HashMap<u64, Arc<Workload>>,
    /// What the checked records that define those have unpacked to.
    pub defined_bytes: u64,
}

impl BlockEncoder {
    pub fn encode(&mut self, interval: &Interval) -> Block {
        self.blocks += 1;
        let mut workloads = Vec::with_capacity(interval.rows.len());
        let record = Record::of(interval, |workload| {
            if let Some(&(number, last)) = self.numbers.get(workload)
                && last == self.blocks
            {
                return number;
            }
            let entry = self.numbers.entry(workload.clone());
            let shared = entry.key().clone();
            let (number, last) = entry.or_insert_with(|| {
                self.numbered += 1;
                (self.numbered, 0)
            });
            *last = self.blocks;
            workloads.push((*number, shared));
            *number
        });
        // One that nobody else holds has ended, and is in no history.
        self.numbers.retain(|workload, _| Arc::strong_count(workload) > 1);
        Block {
            number: interval.number,
            end_mono_ns: interval.span.end_mono_ns,
            period: interval.period(),
            schema: interval.schema.clone(),
            workloads,
            record: record.encode(),
        }
    }
}

impl Record {
    pub fn of_workloads(workloads: &[(u64, Arc<Workload>)]) -> impl Iterator<Item = Self> {
        workloads.chunks(BATCH).map(|batch| Self::Workloads(batch.to_vec()))
    }

    /// `number` gives the number by which the stream knows a workload.
    fn of(interval: &Interval, mut number: impl FnMut(&Arc<Workload>) -> u64) -> Self {
        Self::Interval(Box::new(Interval {
            rows: Columns::of(&interval.rows, &mut number),
            late_rows: Columns::of(&interval.late_rows, &mut number),
            number: interval.number,
            span: interval.span,
            clock: interval.clock,
            schema: Arc::default(),
            health: interval.health.clone(),
        }))
    }

    pub fn encode(&self) -> Bytes {
        let mut cbor = Vec::new();
        // Writing to memory cannot fail.
        let _ = ciborium::into_writer(self, &mut cbor);
        compress(&cbor)
    }
}

impl Decoder {
    /// Reads records whose checksums are right, so that damage cannot pass for a figure.
    pub fn checked(&mut self, gzip: &[u8]) -> Result<Option<Interval>> {
        let mut cbor = Vec::with_capacity(4 * gzip.len());
        let room = MOST_RECORD_BYTES - self.defined_bytes;
        MultiGzDecoder::new(gzip).take(room + 1).read_to_end(&mut cbor)?;
        ensure!(cbor.len() as u64 <= room, TooLarge);
        let interval = self.next(&mut &cbor[..]);
        self.defined_bytes += if let Ok(Some(_)) = interval { 0 } else { cbor.len() as u64 };
        interval
    }

    /// Reads up to the next interval, or to the end of `input`.
    pub fn next(&mut self, input: &mut impl BufRead) -> Result<Option<Interval>> {
        while !input.fill_buf()?.is_empty() {
            let record = input.take(MOST_RECORD_BYTES);
            match ciborium::de::from_reader_with_recursion_limit(record, MOST_NESTING)? {
                Record::Version(version) => ensure!(
                    version == VERSION,
                    "it is of version {version}, and this cgmeter reads version {VERSION}"
                ),
                Record::Schema(schema) => self.schema = schema,
                Record::Workloads(workloads) => self.workloads.extend(workloads),
                Record::Interval(interval) => return self.interval(*interval).map(Some),
            }
        }
        Ok(None)
    }

    fn interval(&self, stored: Interval<Columns>) -> Result<Interval> {
        ensure!(stored.rows.len() + stored.late_rows.len() <= MOST_ROWS, TooLarge);
        let rows = |columns: Columns| columns.rows(&self.workloads).context("a row is incomplete");
        Ok(Interval {
            rows: rows(stored.rows)?,
            late_rows: rows(stored.late_rows)?,
            number: stored.number,
            span: stored.span,
            clock: stored.clock,
            schema: self.schema.clone(),
            health: stored.health,
        })
    }
}

pub fn compress(bytes: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(4));
    // A flush ends a block, so that each column gets Huffman codes that suit it.
    let write = |block| encoder.write_all(block).and_then(|()| encoder.flush());
    // Writing to memory cannot fail.
    let gzip =
        bytes.chunks(DEFLATE_BLOCK_BYTES).try_for_each(write).and_then(|()| encoder.finish());
    gzip.unwrap_or_default().into_boxed_slice().into()
}

pub fn decompress(gzip: Bytes) -> impl BufRead + Send {
    BufReader::new(MultiGzDecoder::new(gzip.reader()))
}
