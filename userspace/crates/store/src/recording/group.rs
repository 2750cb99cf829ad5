//! Decides which definitions are written with each interval, and where a new group starts.

use std::sync::Arc;

use bytes::Bytes;
use cgmeter_model::{Period, Schema, VERSION};
use foldhash::HashSet;

use crate::Block;
use crate::batch::{self, BatchSize};
use crate::format::Record;
use crate::limits::Limits;

/// After this many intervals the schema and the definitions are written anew. That bounds what a reader
/// must load for one interval, and what damage to them can cost.
pub const GROUP_INTERVALS: i64 = batch::MOST_INTERVALS as i64;

/// A run of intervals that share their definitions: the schema, the workloads and the setups.
#[derive(Default)]
pub struct Group {
    pub limits: Limits,
    first_id: i64,
    last_id: i64,
    schema: Option<Arc<Schema>>,
    defined: HashSet<u64>,
    defined_bytes: usize,
}

/// All that a file stores for one interval.
pub struct Entry {
    pub id: i64,
    pub first_id: i64,
    pub period: Period,
    /// It is empty if the group had all that the interval needs.
    pub definitions: Vec<u8>,
    pub record: Bytes,
    pub size: BatchSize,
}

impl Group {
    /// The group with which a file starts.
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Adds `block` to this group, or becomes a new group that starts with it.
    pub fn add(&mut self, block: &Block) -> Entry {
        self.last_id += 1;
        let id = self.last_id;
        let mut records = Vec::new();
        if !self.has_room_for(block) {
            let schema = Some(block.schema.clone());
            *self = Self { first_id: id, last_id: id, schema, ..Self::new(self.limits) };
            records.extend([Record::Version(VERSION), Record::Schema(block.schema.clone())]);
        }
        let mut new_definitions = Vec::new();
        for (number, definition) in &block.definitions {
            if self.defined.insert(*number) {
                self.defined_bytes += definition.footprint_bytes();
                new_definitions.push((*number, definition.clone()));
            }
        }
        records.extend(Record::of_definitions(&new_definitions, self.limits));
        Entry {
            id,
            first_id: self.first_id,
            period: block.period,
            definitions: records.iter().flat_map(Record::encode).collect(),
            record: block.record.clone(),
            size: block.size,
        }
    }

    fn has_room_for(&self, block: &Block) -> bool {
        let unknown = block.definitions.iter().filter(|(number, _)| !self.defined.contains(number));
        let new_bytes: usize = unknown.map(|(_, definition)| definition.footprint_bytes()).sum();
        self.schema.as_ref() == Some(&block.schema)
            && self.last_id - self.first_id < GROUP_INTERVALS
            && self.defined_bytes + new_bytes <= self.limits.group_bytes(block.definition_bytes)
    }
}

impl Entry {
    /// The most that it adds to a file. SQLite may leave the rest of a page empty after each blob.
    pub fn file_bytes(&self) -> u64 {
        const SQLITE_PAGE_BYTES: usize = 4096;
        let blobs = [self.definitions.len(), self.record.len()];
        blobs.map(|bytes| (bytes + bytes.min(SQLITE_PAGE_BYTES)) as u64).iter().sum()
    }
}
