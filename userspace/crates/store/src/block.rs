//! Turns intervals into what the history and the recording keep of them.

use std::sync::Arc;

use bytes::Bytes;
use cgmeter_model::{Interval, Period, Schema, Setup, Workload};
use foldhash::HashMap;

use crate::batch::{BatchSize, PackedBatch};
use crate::definition::{Definition, Numbering};
use crate::format::Record;
use crate::limits::{Limits, TooLarge};
use crate::shrink::shrunk;

/// One interval's record, with the schema and the definitions that a stream must have before it. An
/// agent encodes each interval once, for both its history and its recording.
#[derive(Clone)]
pub struct Block {
    pub number: u64,
    pub end_mono_ns: u64,
    pub period: Period,
    pub schema: Arc<Schema>,
    /// What the record refers to, each with its number.
    pub definitions: Vec<(u64, Definition)>,
    /// The memory that those take, as the limits count it.
    pub definition_bytes: usize,
    /// It is empty if the interval [cannot be stored](Self::is_storable).
    pub record: Bytes,
    pub(crate) size: BatchSize,
}

/// Turns intervals into blocks. It gives each definition a number, and never reuses one.
#[derive(Default)]
pub struct BlockEncoder {
    pub(crate) limits: Limits,
    numbers: HashMap<Definition, Numbered>,
    last_number: u64,
    /// How many blocks have been made, including the one in progress.
    blocks: u64,
}

struct Numbered {
    number: u64,
    bytes: usize,
    /// The last block that refers to the definition.
    last_block: u64,
}

/// Collects the definitions of one block.
struct BlockInProgress<'a> {
    encoder: &'a mut BlockEncoder,
    block: Block,
    /// A workload is named in many rows, and its address is far quicker to hash than its attributes.
    numbers_by_address: HashMap<*const Workload, u64>,
}

impl Block {
    /// It is false for an interval that is beyond the limits even without its workloads.
    pub fn is_storable(&self) -> bool {
        !self.record.is_empty()
    }

    fn empty(interval: &Interval) -> Self {
        Self {
            number: interval.number,
            end_mono_ns: interval.span.end_mono_ns,
            period: interval.period(),
            schema: interval.schema.clone(),
            definitions: Vec::new(),
            definition_bytes: 0,
            record: Bytes::new(),
            size: BatchSize::default(),
        }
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
        // What nobody else holds has ended, and is in no history.
        self.numbers.retain(|definition, _| definition.is_shared());
        encoded.unwrap_or_else(|_| Block::empty(interval))
    }

    fn encode_whole(&mut self, interval: &Interval) -> Result<Block, TooLarge> {
        self.blocks += 1;
        let limits = self.limits;
        let mut in_progress = BlockInProgress {
            encoder: self,
            block: Block::empty(interval),
            numbers_by_address: HashMap::default(),
        };
        let (batch, size) = PackedBatch::of(interval, &mut in_progress, limits)?;
        let block = in_progress.block;
        limits.check_definitions(block.definition_bytes)?;
        if limits.check_record(block.definition_bytes).is_err() {
            // A definition cannot be split between records.
            for (_, definition) in &block.definitions {
                limits.check_record(definition.footprint_bytes())?;
            }
        }
        Ok(Block { record: Record::encode_batch(batch, limits)?, size, ..block })
    }
}

impl BlockInProgress<'_> {
    fn number_of(&mut self, definition: Definition) -> u64 {
        let BlockEncoder { numbers, last_number, blocks, .. } = &mut *self.encoder;
        let entry = numbers.entry(definition);
        // The block must hold the map's own `Arc`, whose count decides when the number is forgotten.
        let shared = entry.key().clone();
        let numbered = entry.or_insert_with(|| {
            *last_number += 1;
            Numbered { number: *last_number, bytes: shared.footprint_bytes(), last_block: 0 }
        });
        if numbered.last_block != *blocks {
            numbered.last_block = *blocks;
            self.block.definitions.push((numbered.number, shared));
            self.block.definition_bytes += numbered.bytes;
        }
        numbered.number
    }
}

impl Numbering for BlockInProgress<'_> {
    fn workload(&mut self, workload: &Arc<Workload>) -> u64 {
        let address = Arc::as_ptr(workload);
        if let Some(number) = self.numbers_by_address.get(&address) {
            return *number;
        }
        let number = self.number_of(Definition::Workload(workload.clone()));
        self.numbers_by_address.insert(address, number);
        number
    }

    fn setup(&mut self, setup: &Arc<Setup>) -> u64 {
        self.number_of(Definition::Setup(setup.clone()))
    }
}
