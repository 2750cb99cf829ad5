//! Compresses and decompresses the sections of a batch, within the limits.

use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::zstd_safe::{CCtx, CParameter, get_frame_content_size};

use super::{BatchSize, MOST_INTERVALS, PackedBatch};
use crate::limits::{Limits, TooLarge};

/// The figures are mostly noise, in which a higher level finds nothing more.
const LEVEL: i32 = 1;

/// A shorter match in a column is chance. It saves nothing, and is slower to read than its bytes.
const LEAST_MATCH_BYTES: u32 = 7;

/// Matches are sought within 128 KiB, which bounds the compressor's memory.
const WINDOW_LOG: u32 = 17;

/// zstd has one set of Huffman codes for each of its blocks, so a block is ended where a piece of a
/// section ends. But a block of fewer bytes than this would not pay for its codes.
const LEAST_BLOCK_BYTES: usize = 600;

/// Collects the sections of one batch.
pub struct Packer {
    pub limits: Limits,
    context: CCtx<'static>,
    packed: PackedBatch,
    unpacked_bytes: usize,
}

/// A section that has an entry for each interval.
pub struct Entries {
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl Packer {
    pub fn new(limits: Limits) -> Self {
        Self { limits, context: CCtx::create(), packed: PackedBatch::default(), unpacked_bytes: 0 }
    }

    /// Adds a section that is made of `pieces`, each of bytes that are alike.
    pub fn add(&mut self, section: &str, pieces: &[&[u8]]) -> Result<(), TooLarge> {
        let bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
        self.unpacked_bytes += bytes;
        self.limits.check_record(self.unpacked_bytes)?;
        // Writing to memory cannot fail.
        let frame = self.compress(pieces, bytes).unwrap_or_default();
        self.packed.0.insert(section.to_owned(), frame.into());
        Ok(())
    }

    /// Adds a section that has one entry.
    pub fn add_entry(&mut self, section: &str, value: &impl Serialize) -> Result<(), TooLarge> {
        self.add(section, &[&entry_of(value)])
    }

    pub fn finish(self, rows: usize) -> (PackedBatch, BatchSize) {
        (self.packed, BatchSize { rows, bytes: self.unpacked_bytes })
    }

    fn compress(&mut self, pieces: &[&[u8]], bytes: usize) -> io::Result<Vec<u8>> {
        let mut encoder = zstd::Encoder::with_context(Vec::new(), &mut self.context);
        encoder.set_parameter(CParameter::CompressionLevel(LEVEL))?;
        encoder.set_parameter(CParameter::MinMatch(LEAST_MATCH_BYTES))?;
        encoder.window_log(WINDOW_LOG)?;
        encoder.set_pledged_src_size(Some(bytes as u64))?;
        let mut block_bytes = 0;
        for piece in pieces {
            if block_bytes >= LEAST_BLOCK_BYTES {
                encoder.flush()?;
                block_bytes = 0;
            }
            encoder.write_all(piece)?;
            block_bytes += piece.len();
        }
        encoder.finish()
    }
}

impl Entries {
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        let mut ranges = Vec::new();
        let mut end = 0;
        while end < bytes.len() {
            ensure!(ranges.len() < MOST_INTERVALS, "a batch has too many intervals");
            let range = entry_at(&bytes, end)?;
            end = range.end;
            ranges.push(range);
        }
        Ok(Self { bytes, ranges })
    }

    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn get<T: DeserializeOwned>(&self, position: usize) -> Result<T> {
        let range = self.ranges.get(position).context("a section has too few entries")?;
        Ok(ciborium::from_reader(&self.bytes[range.clone()])?)
    }
}

/// The value's CBOR, after its length in four bytes, so that a reader can pass over it.
pub fn entry_of(value: &impl Serialize) -> Vec<u8> {
    let mut cbor = Vec::new();
    // Writing to memory cannot fail.
    let _ = ciborium::into_writer(value, &mut cbor);
    [&(cbor.len() as u32).to_le_bytes()[..], &cbor].concat()
}

/// Where the CBOR is of the entry that starts at `start`.
pub fn entry_at(bytes: &[u8], start: usize) -> Result<Range<usize>> {
    let (length, rest) = bytes[start..].split_first_chunk().context("an entry has no length")?;
    let cbor_bytes = u32::from_le_bytes(*length) as usize;
    ensure!(cbor_bytes <= rest.len(), "an entry is cut short");
    let cbor_start = start + length.len();
    Ok(cbor_start..cbor_start + cbor_bytes)
}

/// `unpacked_bytes` counts the sections of one batch, which share a limit.
pub fn decompress(frame: &[u8], unpacked_bytes: &mut usize, limits: Limits) -> Result<Vec<u8>> {
    let bytes = get_frame_content_size(frame).ok().flatten().context("a section has no size")?;
    let bytes = usize::try_from(bytes)?;
    *unpacked_bytes = unpacked_bytes.saturating_add(bytes);
    limits.check_record(*unpacked_bytes)?;
    Ok(zstd::bulk::decompress(frame, bytes)?)
}
