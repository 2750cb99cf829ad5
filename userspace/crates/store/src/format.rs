//! The serialised form of the model: a sequence of CBOR [`Record`]s. Each is compressed by itself,
//! so any run of them is a valid gzip file, and is served as it is kept.
//!
//! A stream has the version, the schema, the workloads and then the intervals. A row refers to its
//! workload by number, so that each identity is stored once.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use cgmeter_model::{Interval, Period, Schema, VERSION, Workload};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::columns::Columns;
use super::numbers::MOST_ROWS;

/// The limit on a decompressed record. It is far above what any agent writes.
pub const MOST_RECORD_BYTES: u64 = 64 << 20;

/// How many workloads to encode at a time, so that other work gets its turn in between.
const WORKLOADS_PER_RECORD: usize = 256;

/// Deflate has one set of Huffman codes for each block. With blocks this small, each column gets codes
/// that suit it.
const DEFLATE_BLOCK_BYTES: usize = 4096;

/// A middling level, as the agent pays for compressing every interval.
const COMPRESSION: Compression = Compression::new(4);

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

/// One interval's record, with the schema and the workloads that a stream must define before it. An
/// agent encodes each interval once, for both its history and its recording.
#[derive(Clone)]
pub struct Block {
    pub number: u64,
    pub end_mono_ns: u64,
    pub period: Period,
    pub schema: Arc<Schema>,
    /// The workloads that the record refers to, each with its number.
    pub workloads: Vec<(u64, Arc<Workload>)>,
    pub record: Bytes,
}

/// Turns intervals into blocks. It gives each workload a number, and never reuses one.
#[derive(Default)]
pub struct BlockEncoder {
    numbers: HashMap<Arc<Workload>, Numbered>,
    last_number: u64,
    /// How many blocks have been made, including the one in progress.
    blocks: u64,
}

struct Numbered {
    number: u64,
    /// The last block that refers to the workload.
    last_block: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("it has an interval that unpacks to over {} MiB or {MOST_ROWS} rows, which is the limit", MOST_RECORD_BYTES >> 20)]
pub struct TooLarge;

/// Remembers what a stream's intervals refer to.
#[derive(Clone, Default)]
pub struct Decoder {
    pub schema: Arc<Schema>,
    pub workloads: HashMap<u64, Arc<Workload>>,
    /// The decompressed size of the definitions that [`checked`](Self::checked) has read. It counts
    /// against the limit on a record.
    pub defined_bytes: u64,
}

impl BlockEncoder {
    pub fn encode(&mut self, interval: &Interval) -> Block {
        self.blocks += 1;
        let mut workloads = Vec::with_capacity(interval.rows.len());
        let record = Record::of(interval, |workload| {
            if let Some(known) = self.numbers.get(workload)
                && known.last_block == self.blocks
            {
                return known.number;
            }
            let entry = self.numbers.entry(workload.clone());
            // The block must hold the map's own `Arc`, whose count decides when the number is forgotten.
            let shared = entry.key().clone();
            let numbered = entry.or_insert_with(|| {
                self.last_number += 1;
                Numbered { number: self.last_number, last_block: 0 }
            });
            numbered.last_block = self.blocks;
            workloads.push((numbered.number, shared));
            numbered.number
        });
        // A workload that nobody else holds has ended, and is in no history.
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
        workloads.chunks(WORKLOADS_PER_RECORD).map(|batch| Self::Workloads(batch.to_vec()))
    }

    /// `number_of` gives the number by which the stream knows a workload.
    fn of(interval: &Interval, mut number_of: impl FnMut(&Arc<Workload>) -> u64) -> Self {
        Self::Interval(Box::new(Interval {
            rows: Columns::of(&interval.rows, &mut number_of),
            late_rows: Columns::of(&interval.late_rows, &mut number_of),
            number: interval.number,
            span: interval.span,
            clock: interval.clock,
            schema: Arc::default(),
            health: interval.health.clone(),
        }))
    }

    /// Reads one record from decompressed `input`.
    pub fn read(input: &mut impl Read) -> Result<Self> {
        let record = input.take(MOST_RECORD_BYTES);
        Ok(ciborium::de::from_reader_with_recursion_limit(record, MOST_NESTING)?)
    }

    pub fn encode(&self) -> Bytes {
        let mut cbor = Vec::new();
        // Writing to memory cannot fail.
        let _ = ciborium::into_writer(self, &mut cbor);
        compress(&cbor)
    }
}

impl Decoder {
    /// Like [`next`](Self::next), but it decompresses all of `gzip` first. That verifies gzip's
    /// checksums, so that damage cannot pass for a figure.
    pub fn checked(&mut self, gzip: &[u8]) -> Result<Option<Interval>> {
        let mut cbor = Vec::with_capacity(4 * gzip.len());
        let room = MOST_RECORD_BYTES - self.defined_bytes;
        MultiGzDecoder::new(gzip).take(room + 1).read_to_end(&mut cbor)?;
        ensure!(cbor.len() as u64 <= room, TooLarge);
        let interval = self.next(&mut &cbor[..]);
        if !matches!(interval, Ok(Some(_))) {
            self.defined_bytes += cbor.len() as u64;
        }
        interval
    }

    /// Reads up to the next interval, or to the end of `input`.
    pub fn next(&mut self, input: &mut impl BufRead) -> Result<Option<Interval>> {
        while !input.fill_buf()?.is_empty() {
            match Record::read(input)? {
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
    // Writing to memory cannot fail.
    gzip_in_blocks(bytes).unwrap_or_default().into_boxed_slice().into()
}

fn gzip_in_blocks(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), COMPRESSION);
    for block in bytes.chunks(DEFLATE_BLOCK_BYTES) {
        encoder.write_all(block)?;
        // A flush ends the block.
        encoder.flush()?;
    }
    encoder.finish()
}

pub fn decompress(gzip: Bytes) -> impl BufRead + Send {
    BufReader::new(MultiGzDecoder::new(gzip.reader()))
}
