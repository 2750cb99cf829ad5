//! About how much memory the model's values take, for the readers that must stay within a bound.

use super::{
    AttributeValue, Awaited, Culprit, EventCount, Findings, Interval, Process, Relation, Replies,
    Row, ThreadTime, Workload,
};

/// What the allocator adds to each allocation, and about what a short one wastes.
const ALLOCATION_BYTES: usize = 24;

/// A row allocates for its fields, waits, events, culprits and processes.
const ROW_ALLOCATIONS: usize = 5;

/// The fields of the scheduler and of stalls. Counting a row's own would take too long.
const USUAL_FIELDS: usize = 24;

/// An interval's health has notes, and maps with named keys.
const HEALTH_BYTES: usize = 1024;

impl Workload {
    /// It is also more than the workload takes as CBOR, which the limits of a recording rely on.
    pub fn footprint_bytes(&self) -> usize {
        let string_bytes = |text: &str| size_of::<String>() + ALLOCATION_BYTES + text.len();
        let mut bytes = size_of::<Self>() + self.path_bytes() + 2 * ALLOCATION_BYTES;
        bytes += self.kind.len() + string_bytes(&self.name);
        for (key, value) in &self.attributes {
            bytes += string_bytes(key);
            bytes += match value {
                AttributeValue::Text(text) => string_bytes(text),
                AttributeValue::List(items) => items.iter().map(|item| string_bytes(item)).sum(),
            };
        }
        bytes
    }

    pub fn path_bytes(&self) -> usize {
        self.path().map_or(0, |path| path.as_bytes().len())
    }
}

impl Row {
    /// It leaves out the workloads, which rows share.
    pub fn footprint_bytes(&self) -> usize {
        let Self { usage, details, culprits, .. } = self;
        size_of::<Self>()
            + ROW_ALLOCATIONS * ALLOCATION_BYTES
            + (USUAL_FIELDS + usage.waits.len()) * size_of::<u64>()
            + usage.events.len() * size_of::<EventCount>()
            + culprits.len() * size_of::<Culprit>()
            + details.processes.len() * (size_of::<Process>() + ALLOCATION_BYTES)
            + details.relations.len() * size_of::<Relation>()
            + details.replies.as_deref().map_or(0, replies_bytes)
            + details.findings.as_ref().map_or(0, |_| size_of::<Findings>())
    }
}

impl Interval {
    /// It includes each row's path, which no other interval shares if the cgroup was brief.
    pub fn footprint_bytes(&self) -> usize {
        let rows = self.all_rows().map(|row| row.footprint_bytes() + row.workload.path_bytes());
        size_of::<Self>() + HEALTH_BYTES + rows.sum::<usize>()
    }
}

fn replies_bytes(Replies { awaited, threads, .. }: &Replies) -> usize {
    size_of::<Replies>()
        + awaited.len() * size_of::<Awaited>()
        + threads.len() * (size_of::<ThreadTime>() + ALLOCATION_BYTES)
}
