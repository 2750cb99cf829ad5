//! One interval of measurement on one host, and the stretch of time that it covers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fields::Origin;
use super::{Field, Health, Period, ResourceUse, Row, Schema, Scope, WallClock};

/// One interval on one host. It is serialised with its rows turned into columns, which compress
/// better, and without its schema, which is stored once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval<Rows = Vec<Row>> {
    /// Each agent numbers its intervals from 1.
    pub number: u64,
    pub span: Span,
    pub clock: WallClock,
    #[serde(skip)]
    pub schema: Arc<Schema>,
    /// One row for each workload that ran, waited, was paused or ended in this interval.
    pub rows: Rows,
    /// Usage from earlier intervals, which was deferred until its workload had a name or had
    /// reached `--min-lifetime`. A workload may have a row here and one in `rows`.
    pub late_rows: Rows,
    /// Who used the resources on which a row has a loss.
    #[serde(skip)]
    pub resources: Vec<ResourceUse>,
    /// Whether the rows' losses have been shared out among those users. The collector leaves that
    /// to the readers, and only a recording of version 1 has it stored.
    #[serde(default)]
    pub is_attributed: bool,
    pub health: Health,
}

/// A stretch of the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start_mono_ns: u64,
    pub end_mono_ns: u64,
}

impl Interval {
    /// The late rows and then the others. A sum over time must include both.
    pub fn all_rows(&self) -> impl Iterator<Item = &Row> {
        self.late_rows.iter().chain(&self.rows)
    }

    /// The value of a field in a row. A row leaves out a stall that did not occur, so
    /// [`Usage::get`](super::Usage::get) gives `None` for it. This gives zero, if stalls were measured.
    pub fn figure(&self, row: &Row, field: Field) -> Option<u64> {
        match row.usage.get(field) {
            None if field.origin() == Origin::Stalls && self.has_stalls_of(row) => Some(0),
            None if field.origin() == Origin::States && self.has_states_of(row) => Some(0),
            None if field.origin() == Origin::Replies && self.has_replies_of(row) => Some(0),
            value => value,
        }
    }

    /// Whether stalls were measured for this row.
    pub fn has_stalls_of(&self, row: &Row) -> bool {
        self.health.measures_stalls && row.workload.scope() == Scope::Cpu
    }

    /// Whether pauses, deaths and refused forks were measured for this row.
    pub fn has_states_of(&self, row: &Row) -> bool {
        self.health.measures_states && row.workload.scope() == Scope::Cpu
    }

    /// Whether sockets and pipes were sampled for this row.
    pub fn has_replies_of(&self, row: &Row) -> bool {
        self.health.measures_replies && row.workload.scope() == Scope::Cpu
    }

    pub fn end_unix_ns(&self) -> u64 {
        self.clock.unix_ns(self.span.end_mono_ns)
    }

    pub fn period(&self) -> Period {
        Period::before(self.end_unix_ns(), self.span.ns())
    }

    /// Whether the positions of events and buckets mean the same in both intervals.
    pub fn has_schema_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.schema, &other.schema) || self.schema == other.schema
    }
}

impl Span {
    pub fn ns(self) -> u64 {
        self.end_mono_ns.saturating_sub(self.start_mono_ns)
    }

    /// The shortest span that holds both.
    pub fn union(self, other: Self) -> Self {
        Self {
            start_mono_ns: self.start_mono_ns.min(other.start_mono_ns),
            end_mono_ns: self.end_mono_ns.max(other.end_mono_ns),
        }
    }
}
