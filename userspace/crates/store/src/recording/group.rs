//! Decides which definitions are written with each interval, and where a new group starts.

use std::sync::Arc;

use bytes::Bytes;
use cgmeter_model::{Period, Schema, VERSION};
use foldhash::HashSet;

use crate::Block;
use crate::format::Record;
use crate::limits::Limits;

/// After this many intervals the schema and the workloads are written anew. That bounds what a reader
/// must load for one interval, and what damage to them can cost.
pub const GROUP_INTERVALS: i64 = 60;

/// A run of intervals that share their definitions: the records of the schema and of the workloads.
#[derive(Default)]
pub struct Group {
    limits: Limits,
    first_id: i64,
    last_id: i64,
    schema: Option<Arc<Schema>>,
    workloads: HashSet<u64>,
    workload_bytes: usize,
}

/// All that a file stores for one interval.
pub struct Entry {
    pub id: i64,
    pub first_id: i64,
    pub period: Period,
    /// It is empty if the group had all that the interval needs.
    pub definitions: Vec<u8>,
    pub record: Bytes,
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
        let mut new_workloads = Vec::new();
        for (number, workload) in &block.workloads {
            if self.workloads.insert(*number) {
                self.workload_bytes += workload.footprint_bytes();
                new_workloads.push((*number, workload.clone()));
            }
        }
        records.extend(Record::of_workloads(&new_workloads, self.limits));
        Entry {
            id,
            first_id: self.first_id,
            period: block.period,
            definitions: records.iter().flat_map(Record::encode).collect(),
            record: block.record.clone(),
        }
    }

    fn has_room_for(&self, block: &Block) -> bool {
        let unknown = block.workloads.iter().filter(|(number, _)| !self.workloads.contains(number));
        let new_bytes: usize = unknown.map(|(_, workload)| workload.footprint_bytes()).sum();
        self.schema.as_ref() == Some(&block.schema)
            && self.last_id - self.first_id < GROUP_INTERVALS
            && self.workload_bytes + new_bytes <= self.limits.group_bytes(block.workload_bytes)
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
