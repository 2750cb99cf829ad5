//! What cgmeter measures, as plain data. Every output is a function of [`Interval`]s, wherever
//! they were measured or stored. This crate depends on no other part of cgmeter, and does no I/O.

#![forbid(unsafe_code)]

mod basis;
mod buckets;
mod clock;
mod details;
mod field_values;
pub mod fields;
mod folded;
mod footprint;
mod formula;
mod health;
mod interference;
mod interval;
mod key_sets;
mod path;
mod period;
mod public;
mod replies;
mod resources;
mod row;
mod schema;
mod setup;
mod shortlist;
mod stalls;
mod tasks;
pub mod text;
mod time_axis;
mod total;
mod usage;
mod workload;

pub use self::basis::{Basis, LossKind};
pub use self::buckets::{Buckets, WAIT_BUCKETS};
pub use self::clock::WallClock;
pub use self::details::{
    Details, DiskLoad, Findings, Limit, LimitUnit, MOST_PROCESSES, Process, Relation, RelationKind,
    Threads,
};
pub use self::fields::Field;
pub use self::folded::FoldedUsage;
pub use self::formula::{DerivedMetric, Formula, Op};
pub use self::health::{
    Cost, Health, HostTotals, LookGaps, RecordingHealth, Refusals, Source, SourceState,
    SourceStatus, V1Controllers, add_earlier_notes,
};
pub use self::interference::{Doubt, Interference, SharedPart, Slowdown, SlowdownEstimate};
pub use self::interval::{Interval, Span};
pub use self::key_sets::{Pinned, SeenKeys};
pub use self::path::CgroupPath;
pub use self::period::Period;
pub use self::public::HOW_TO_GET_WITHHELD;
pub use self::replies::{
    Awaited, MOST_PEERS, MOST_THREAD_GROUPS, Mean, Peer, Replies, ThreadTime, Waits,
};
pub use self::resources::{DiskTraffic, Loss, MemoryState, Party, ResourceId, ResourceUse, Use};
pub use self::row::{Blamed, Culprit, MOST_CULPRITS, Row};
pub use self::schema::{CacheLevel, EventInfo, Schema, Scope, UsualEvent};
pub use self::setup::{Confinement, CpuGroup, Setup};
pub use self::shortlist::{LEADERS, MENTION_BYTES, Shortlist};
pub use self::stalls::Resource;
pub use self::tasks::{Deaths, Ending, Pause, PausedBy, TaskSummary};
pub use self::time_axis::TimeAxis;
pub use self::total::IntervalTotal;
pub use self::usage::{EventCount, Usage, rescale, round_estimate};
pub use self::workload::{Attribute, AttributeValue, Key, Workload};

/// The version of the serialised model. A new [`Field`], or a new member with a default, needs no
/// new version: readers skip what they do not know, and what they miss is absent. A new variant of
/// an enum does need one.
pub const VERSION: u32 = 2;

pub fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
