//! The serialised form of the model: a sequence of CBOR [`Record`]s. Each is compressed by itself,
//! so any run of them is a valid gzip file, and is served as it is kept.
//!
//! A stream has the version, the schema, the workloads and then the intervals. A row refers to its
//! workload by number, so that each identity is stored once.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use cgmeter_model::{Interval, Period, Schema, VERSION, Workload};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::columns::Columns;
use super::limits::{Limits, TooLarge, total_bytes};
use super::shrink::shrunk;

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
    /// The memory that they take, as the limits count it.
    pub workload_bytes: usize,
    /// It is empty if the interval [cannot be stored](Self::is_storable).
    pub record: Bytes,
}

/// Turns intervals into blocks. It gives each workload a number, and never reuses one.
#[derive(Default)]
pub struct BlockEncoder {
    pub(crate) limits: Limits,
    numbers: HashMap<Arc<Workload>, Numbered>,
    last_number: u64,
    /// How many blocks have been made, including the one in progress.
    blocks: u64,
}

struct Numbered {
    number: u64,
    bytes: usize,
    /// The last block that refers to the workload.
    last_block: u64,
}

/// Remembers what a stream's intervals refer to.
#[derive(Clone, Default)]
pub struct Decoder {
    pub limits: Limits,
    pub schema: Arc<Schema>,
    pub workloads: HashMap<u64, Arc<Workload>>,
    /// The memory that the workloads which it has read take.
    pub defined_bytes: usize,
}

impl Block {
    /// It is false for an interval that is beyond the limits even without its workloads.
    pub fn is_storable(&self) -> bool {
        !self.record.is_empty()
    }
}

impl BlockEncoder {
    /// The block is within the readers' limits. If the interval is not, the block has a [`shrunk`] one.
    pub fn encode(&mut self, interval: &Interval) -> Block {
        let mut encoded = self.encode_whole(interval);
        let mut kept = interval.rows.len().max(interval.late_rows.len());
        while encoded.is_err() && kept != 0 {
            kept /= 2;
            encoded = self.encode_whole(&shrunk(interval, kept));
        }
        // A workload that nobody else holds has ended, and is in no history.
        self.numbers.retain(|workload, _| Arc::strong_count(workload) > 1);
        encoded.unwrap_or_else(|_| empty_block(interval))
    }

    fn encode_whole(&mut self, interval: &Interval) -> Result<Block, TooLarge> {
        self.blocks += 1;
        let mut block = empty_block(interval);
        block.workloads.reserve(interval.rows.len());
        let stored = in_columns(interval, |workload| {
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
                Numbered {
                    number: self.last_number,
                    bytes: workload.footprint_bytes(),
                    last_block: 0,
                }
            });
            numbered.last_block = self.blocks;
            block.workloads.push((numbered.number, shared));
            block.workload_bytes += numbered.bytes;
            numbered.number
        });
        self.limits.check_workloads(block.workload_bytes)?;
        if self.limits.check_record(block.workload_bytes).is_err() {
            // A workload cannot be split between records.
            for (_, workload) in &block.workloads {
                self.limits.check_record(workload.footprint_bytes())?;
            }
        }
        self.limits.check_columns(&stored)?;
        let cbor = Record::Interval(stored.into()).cbor();
        self.limits.check_record(cbor.len())?;
        Ok(Block { record: compress(&cbor), ..block })
    }
}

fn empty_block(interval: &Interval) -> Block {
    Block {
        number: interval.number,
        end_mono_ns: interval.span.end_mono_ns,
        period: interval.period(),
        schema: interval.schema.clone(),
        workloads: Vec::new(),
        workload_bytes: 0,
        record: Bytes::new(),
    }
}

/// `number_of` gives the number by which the stream knows a workload.
fn in_columns(
    interval: &Interval,
    mut number_of: impl FnMut(&Arc<Workload>) -> u64,
) -> Interval<Columns> {
    let mut rows = Columns::of(&interval.rows, &mut number_of);
    for resource in &interval.resources {
        rows.resources.extend(resource.with(|workload| Some(number_of(workload))));
    }
    Interval {
        rows,
        resources: Vec::new(),
        is_attributed: interval.is_attributed,
        late_rows: Columns::of(&interval.late_rows, &mut number_of),
        number: interval.number,
        span: interval.span,
        clock: interval.clock,
        schema: Arc::default(),
        health: interval.health.clone(),
    }
}

/// The reverse of [`in_columns`].
pub fn in_rows(
    stored: Interval<Columns>,
    schema: &Arc<Schema>,
    workloads: &HashMap<u64, Arc<Workload>>,
) -> Result<Interval> {
    let rows = |columns: Columns| columns.rows(workloads).context("a row is incomplete");
    let resources = stored
        .rows
        .resources
        .iter()
        .map(|resource| resource.with(|number| workloads.get(number).cloned()));
    Ok(Interval {
        resources: resources.collect::<Option<_>>().context("a resource's user is unknown")?,
        is_attributed: stored.is_attributed,
        rows: rows(stored.rows)?,
        late_rows: rows(stored.late_rows)?,
        number: stored.number,
        span: stored.span,
        clock: stored.clock,
        schema: schema.clone(),
        health: stored.health,
    })
}

impl Record {
    pub fn of_workloads(
        workloads: &[(u64, Arc<Workload>)],
        limits: Limits,
    ) -> impl Iterator<Item = Self> {
        let mut rest = workloads;
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let fitting = rest.iter().take(WORKLOADS_PER_RECORD).take_while(|(_, workload)| {
                bytes += workload.footprint_bytes();
                limits.check_record(bytes).is_ok()
            });
            let count = fitting.count().max(1);
            Some(Self::Workloads(rest.split_off(..count)?.to_vec()))
        })
    }

    /// Reads one record from decompressed `input`. It must be within the limits, and of our version.
    pub fn read(input: &mut impl Read, limits: Limits) -> Result<Self> {
        let most_read_bytes = limits.record_bytes as u64 + 1;
        let mut input = input.take(most_read_bytes);
        let record = ciborium::de::from_reader_with_recursion_limit(&mut input, MOST_NESTING);
        limits.check_record((most_read_bytes - input.limit()) as usize)?;
        let record = record?;
        match &record {
            Self::Version(version) => ensure!(
                *version == VERSION,
                "it is of version {version}, and this cgmeter reads version {VERSION}"
            ),
            Self::Interval(interval) => limits.check_columns(interval)?,
            Self::Schema(_) | Self::Workloads(_) => {}
        }
        Ok(record)
    }

    /// Reads an interval's record. It decompresses all of `gzip` first, which verifies the checksum, so
    /// that damage cannot pass for a figure.
    pub fn read_interval(gzip: &[u8], limits: Limits) -> Result<Interval<Columns>> {
        let mut cbor = Vec::with_capacity(4 * gzip.len());
        MultiGzDecoder::new(gzip).take(limits.record_bytes as u64 + 1).read_to_end(&mut cbor)?;
        limits.check_record(cbor.len())?;
        match Self::read(&mut &cbor[..], limits)? {
            Self::Interval(interval) => Ok(*interval),
            _ => bail!("the record is no interval"),
        }
    }

    pub fn encode(&self) -> Bytes {
        compress(&self.cbor())
    }

    fn cbor(&self) -> Vec<u8> {
        let mut cbor = Vec::new();
        // Writing to memory cannot fail.
        let _ = ciborium::into_writer(self, &mut cbor);
        cbor
    }
}

impl Decoder {
    /// Reads up to the next interval, or to the end of `input`.
    pub fn next(&mut self, input: &mut impl BufRead) -> Result<Option<Interval>> {
        while !input.fill_buf()?.is_empty() {
            match Record::read(input, self.limits)? {
                Record::Version(_) => {}
                Record::Schema(schema) => self.schema = schema,
                Record::Workloads(workloads) => {
                    self.defined_bytes += total_bytes(&workloads);
                    self.limits.check_workloads(self.defined_bytes)?;
                    self.workloads.extend(workloads);
                }
                Record::Interval(stored) => {
                    return in_rows(*stored, &self.schema, &self.workloads).map(Some);
                }
            }
        }
        Ok(None)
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
