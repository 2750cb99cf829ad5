//! The names of a batch's sections and columns. They are stored, so none may change its meaning.

use std::borrow::Cow;

use cgmeter_model::Field;

/// A column's name, and for a list the position in it.
pub type ColumnId = (Cow<'static, str>, u16);

pub const INTERVALS: &str = "intervals";
pub const HEALTH: &str = "health";
pub const DETAILS: &str = "details";
pub const COMMS: &str = "comms";

/// These have an entry of CBOR for each interval.
pub const LIST_SECTIONS: [&str; 4] = [INTERVALS, HEALTH, DETAILS, COMMS];

pub const FIGURES: &str = "figures";
pub const SOURCES: &str = "sources";
pub const CULPRITS: &str = "culprits";
pub const WAITS: &str = "waits";
pub const EVENTS: &str = "events";
pub const PROCESSES: &str = "processes";

/// These have columns, with a number for each row. The others may refer to the first.
pub const TABLE_SECTIONS: [&str; 6] = [FIGURES, SOURCES, CULPRITS, WAITS, EVENTS, PROCESSES];

// A field's columns have its name, which has no dot.
pub const WORKLOAD: ColumnId = single("row.workload");
/// It is zero for a row that has none.
pub const SETUP: ColumnId = single("row.setup");
/// Each is the difference from the interval's own.
pub const START: ColumnId = single("row.start_mono_ns");
pub const END: ColumnId = single("row.end_mono_ns");
pub const ENDED: ColumnId = single("row.ended");
pub const FOLDED: ColumnId = single("row.folded");
pub const CHARGED: ColumnId = single("row.charged_ns");
pub const GAUGES_TIME: ColumnId = single("row.gauges_mono_ns");
pub const HAS_LONGEST_WAIT: ColumnId = single("row.has_longest_wait");
pub const LONGEST_WAIT: ColumnId = single("row.longest_wait_ns");

pub const CULPRITS_LENGTH: ColumnId = single("culprits.length");
pub const CULPRIT_WORKLOAD: &str = "culprits.workload";
/// The first culprit's wait, less [what the others leave](super::arithmetic::unblamed_ns).
pub const FIRST_CULPRIT_WAIT: ColumnId = single("culprits.first_wait_ns");
/// For each later one, the step of its wait less that of the one before, and its rest.
pub const CULPRIT_WAIT_STEP: &str = "culprits.wait_step";
pub const CULPRIT_WAIT_REST: &str = "culprits.wait_rest";

pub const WAITS_LENGTH: ColumnId = single("waits.length");
pub const WAIT_COUNT: &str = "waits.count";

pub const EVENTS_LENGTH: ColumnId = single("events.length");
pub const EVENT_COUNT: &str = "events.count";
pub const EVENT_COUNTED: &str = "events.counted_ns";

pub const PROCESSES_LENGTH: ColumnId = single("processes.length");
/// It is zero for a process that has exited.
pub const PROCESS_PID: &str = "processes.pid";
/// A position in the interval's entry of [`COMMS`].
pub const PROCESS_COMM: &str = "processes.comm";
/// These are [parts of the row's times](super::arithmetic::split_part).
pub const PROCESS_CPU_STEP: &str = "processes.cpu_step";
pub const PROCESS_CPU_REST: &str = "processes.cpu_rest";
pub const PROCESS_WAIT_STEP: &str = "processes.wait_step";
pub const PROCESS_WAIT_REST: &str = "processes.wait_rest";
pub const PROCESS_REAL_TIME: &str = "processes.real_time_ns";

const fn single(name: &'static str) -> ColumnId {
    (Cow::Borrowed(name), 0)
}

pub fn value_of(field: Field) -> ColumnId {
    (field.name().into(), 0)
}

/// The column that is 1 in the rows that have the field.
pub fn presence_of(field: Field) -> ColumnId {
    (field.name().into(), 1)
}
