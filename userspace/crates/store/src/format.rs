//! The serialised form of the model: a sequence of CBOR [`Record`]s. Each is gzipped by itself, so any
//! run of them is a valid gzip file, and is served as it is kept.
//!
//! A stream has the version and the schema, and then definitions and intervals. A row refers to its
//! workload and its setup by number, so that each is stored once.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::{Buf, Bytes};
use cgmeter_model::{Interval, Schema, Setup, VERSION, Workload};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::batch::{Batch, PackedBatch};
use crate::definition::{Definition, Lookup};
use crate::limits::{Limits, TooLarge, total_bytes};
use crate::version_1;

/// How many definitions to encode at a time, so that other work gets its turn in between.
const DEFINITIONS_PER_RECORD: usize = 256;

/// A middling level, as the agent pays for it.
const COMPRESSION: Compression = Compression::new(4);

/// A formula can nest 200 deep, and takes four levels of CBOR for each.
const MOST_NESTING: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Version(u32),
    Schema(Arc<Schema>),
    Workloads(Vec<(u64, Arc<Workload>)>),
    Setups(Vec<(u64, Arc<Setup>)>),
    Batch(PackedBatch),
    #[serde(rename = "interval", skip_serializing)]
    Version1(Box<version_1::Stored>),
}

/// What a record means to a reader.
pub enum Content {
    Version,
    Schema(Arc<Schema>),
    Definitions(Vec<(u64, Definition)>),
    Intervals(Intervals),
}

/// The intervals of one record, of either version.
pub enum Intervals {
    Batch(Box<Batch>),
    Version1(Box<version_1::Stored>),
}

/// Remembers what a stream's intervals refer to.
#[derive(Clone, Default)]
pub struct Decoder {
    pub limits: Limits,
    pub schema: Arc<Schema>,
    pub definitions: HashMap<u64, Definition>,
    /// The memory that the definitions which it has read take.
    pub defined_bytes: usize,
}

impl Record {
    pub fn of_definitions(mut rest: &[(u64, Definition)], limits: Limits) -> Vec<Self> {
        let mut records = Vec::new();
        while !rest.is_empty() {
            let mut bytes = 0;
            let fitting = rest.iter().take(DEFINITIONS_PER_RECORD).take_while(|(_, definition)| {
                bytes += definition.footprint_bytes();
                limits.check_record(bytes).is_ok()
            });
            let (some, later) = rest.split_at(fitting.count().max(1));
            rest = later;
            let mut workloads = Vec::new();
            let mut setups = Vec::new();
            for (number, definition) in some.iter().cloned() {
                match definition {
                    Definition::Workload(workload) => workloads.push((number, workload)),
                    Definition::Setup(setup) => setups.push((number, setup)),
                }
            }
            records.extend((!workloads.is_empty()).then_some(Self::Workloads(workloads)));
            records.extend((!setups.is_empty()).then_some(Self::Setups(setups)));
        }
        records
    }

    pub fn encode(&self) -> Bytes {
        compress(&self.cbor())
    }

    /// A batch is compressed already, so gzip only adds its checksum.
    pub fn encode_batch(batch: PackedBatch, limits: Limits) -> Result<Bytes, TooLarge> {
        let cbor = Self::Batch(batch).cbor();
        limits.check_record(cbor.len())?;
        Ok(gzip(&cbor, Compression::none()))
    }

    fn cbor(&self) -> Vec<u8> {
        let mut cbor = Vec::new();
        // Writing to memory cannot fail.
        let _ = ciborium::into_writer(self, &mut cbor);
        cbor
    }
}

impl Content {
    /// Reads one record from decompressed `input`. It must be within the limits, and of a known version.
    pub fn read(input: &mut impl Read, limits: Limits) -> Result<Self> {
        let most_read_bytes = limits.record_bytes as u64 + 1;
        let mut input = input.take(most_read_bytes);
        let record = ciborium::de::from_reader_with_recursion_limit(&mut input, MOST_NESTING);
        limits.check_record((most_read_bytes - input.limit()) as usize)?;
        Ok(match record? {
            Record::Version(version) => {
                check_version(version.into())?;
                Self::Version
            }
            Record::Schema(schema) => Self::Schema(schema),
            Record::Workloads(workloads) => Self::of_numbered(workloads, Definition::Workload),
            Record::Setups(setups) => Self::of_numbered(setups, Definition::Setup),
            Record::Batch(batch) => Self::Intervals(Intervals::Batch(batch.unpack(limits)?.into())),
            Record::Version1(stored) => {
                version_1::check(&stored, limits)?;
                Self::Intervals(Intervals::Version1(stored))
            }
        })
    }

    fn of_numbered<T>(numbered: Vec<(u64, T)>, define: fn(T) -> Definition) -> Self {
        Self::Definitions(numbered.into_iter().map(|(number, one)| (number, define(one))).collect())
    }
}

impl Intervals {
    /// It decompresses all of `gzip` first, which verifies the checksum, so that damage cannot pass for
    /// a figure.
    pub fn read(gzip: &[u8], limits: Limits) -> Result<Self> {
        let mut cbor = Vec::with_capacity(gzip.len());
        MultiGzDecoder::new(gzip).take(limits.record_bytes as u64 + 1).read_to_end(&mut cbor)?;
        limits.check_record(cbor.len())?;
        match Content::read(&mut &cbor[..], limits)? {
            Content::Intervals(intervals) => Ok(intervals),
            _ => bail!("the record has no intervals"),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Batch(batch) => batch.len(),
            Self::Version1(_) => 1,
        }
    }

    pub fn get(
        &self,
        position: usize,
        schema: &Arc<Schema>,
        lookup: &mut impl Lookup,
    ) -> Result<Interval> {
        ensure!(position < self.len(), "the interval's record is missing");
        match self {
            Self::Batch(batch) => batch.interval(position, schema, lookup),
            Self::Version1(stored) => version_1::migrate(stored, schema, lookup),
        }
    }
}

impl Decoder {
    /// Reads up to the next interval, or to the end of `input`.
    pub fn next(&mut self, input: &mut impl BufRead) -> Result<Option<Interval>> {
        while !input.fill_buf()?.is_empty() {
            match Content::read(input, self.limits)? {
                Content::Version => {}
                Content::Schema(schema) => self.schema = schema,
                Content::Definitions(definitions) => {
                    self.defined_bytes += total_bytes(&definitions);
                    self.limits.check_definitions(self.defined_bytes)?;
                    self.definitions.extend(definitions);
                }
                Content::Intervals(intervals) => {
                    ensure!(intervals.len() == 1, "a stream's record must have one interval");
                    return intervals.get(0, &self.schema, &mut &self.definitions).map(Some);
                }
            }
        }
        Ok(None)
    }
}

pub fn check_version(version: i64) -> Result<()> {
    ensure!(
        (1..=VERSION.into()).contains(&version),
        "it is of version {version}, and this cgmeter reads up to version {VERSION}; use a newer one"
    );
    Ok(())
}

pub fn compress(bytes: &[u8]) -> Bytes {
    gzip(bytes, COMPRESSION)
}

fn gzip(bytes: &[u8], level: Compression) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), level);
    // Writing to memory cannot fail.
    let gzip = encoder.write_all(bytes).and_then(|()| encoder.finish());
    gzip.unwrap_or_default().into_boxed_slice().into()
}

pub fn decompress(gzip: Bytes) -> impl BufRead + Send {
    BufReader::new(MultiGzDecoder::new(gzip.reader()))
}
