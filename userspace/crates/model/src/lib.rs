//! What cgmeter measures, as plain data. Every output is a function of [`Interval`]s, wherever
//! they were measured or stored. This crate depends on no other stage, and does no I/O.

#![forbid(unsafe_code)]

mod buckets;
mod clock;
mod details;
mod field_values;
pub mod fields;
mod folded;
mod formula;
mod health;
mod interference;
mod path;
mod period;
mod schema;
mod stalls;
pub mod text;
mod total;
mod usage;
mod workload;

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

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
    Cost, Health, HostTotals, RecordingHealth, Source, SourceState, SourceStatus, V1Controllers,
};
pub use self::interference::{Doubt, Interference, SharedPart, Slowdown, SlowdownEstimate};
pub use self::path::CgroupPath;
pub use self::period::Period;
pub use self::schema::{CacheLevel, EventInfo, Schema, Scope, UsualEvent};
pub use self::stalls::Resource;
pub use self::total::IntervalTotal;
pub use self::usage::{EventCount, Usage, rescale, round_estimate};
pub use self::workload::{Attribute, AttributeValue, Key, Workload};

/// The version of the serialised model. A new [`Field`], or a new member with a default, needs no
/// new version: readers skip what they do not know, and what they miss is absent. A new variant of
/// an enum does need one.
pub const VERSION: u32 = 1;

/// The most culprits that a row names.
pub const MOST_CULPRITS: usize = 16;

/// One interval on one host. It is serialised with its rows turned into columns, which compress
/// better, and without its schema, which is stored once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval<Rows = Vec<Row>> {
    /// It counts up from 1 in each agent.
    pub number: u64,
    pub span: Span,
    pub clock: WallClock,
    #[serde(skip)]
    pub schema: Arc<Schema>,
    /// The workloads that ran, waited or ended in this interval, each once.
    pub rows: Rows,
    /// Usage from earlier intervals, which was deferred until its workload had a name or had
    /// reached `--min-lifetime`. A workload may have a row here and one in `rows`.
    pub late_rows: Rows,
    pub health: Health,
}

/// What one workload used.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub workload: Arc<Workload>,
    /// When it happened. Every rate is over this, which for a late row is not the interval.
    pub span: Span,
    /// Each event's count is the estimate for all of the CPU time.
    pub usage: Usage,
    /// The workloads that it waited behind longest, longest first. With the causes in
    /// [`Field::BLAME`] they add up to its wait.
    pub culprits: Vec<Culprit>,
    pub details: Details,
    /// Whether the workload's cgroup is gone, which makes this its last row.
    pub ended: bool,
    /// Whether this is a late row with the usage of brief cgroups below the workload.
    pub folded: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    pub workload: Arc<Workload>,
    pub wait_ns: u64,
}

/// A stretch of the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start_mono_ns: u64,
    pub end_mono_ns: u64,
}

/// What a part of a wait or a stall is blamed on.
#[derive(Clone, Copy)]
pub enum Blamed<'a> {
    Culprit(&'a Workload),
    /// One of [`Field::BLAME`], or of a resource's [causes](Resource::causes).
    Cause(Field),
}

impl Interval {
    /// The late rows and then the others: all that a sum must take in.
    pub fn all_rows(&self) -> impl Iterator<Item = &Row> {
        self.late_rows.iter().chain(&self.rows)
    }

    /// A row's figure. Unlike in [`Usage::get`], a stall that did not occur is zero if it would have
    /// been seen.
    pub fn figure(&self, row: &Row, field: Field) -> Option<u64> {
        let is_measured = field.origin() == fields::Origin::Stalls && self.has_stalls_of(row);
        row.usage.get(field).or(is_measured.then_some(0))
    }

    pub fn has_stalls_of(&self, row: &Row) -> bool {
        self.health.measures_stalls && row.workload.scope() == Scope::Cpu
    }

    pub fn end_unix_ns(&self) -> u64 {
        self.clock.unix_ns(self.span.end_mono_ns)
    }

    pub fn period(&self) -> Period {
        Period::before(self.end_unix_ns(), self.span.ns())
    }

    /// Whether the positions of events and buckets mean the same in both.
    pub fn has_schema_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.schema, &other.schema) || self.schema == other.schema
    }
}

impl Row {
    pub fn new(workload: Arc<Workload>, span: Span, usage: Usage) -> Self {
        Self {
            workload,
            span,
            usage,
            culprits: Vec::new(),
            details: Details::default(),
            ended: false,
            folded: false,
        }
    }

    /// `ns` as a number of CPUs' worth of the row's span.
    pub fn share(&self, ns: u64) -> f64 {
        ns as f64 / self.span.ns().max(1) as f64
    }

    /// The value of the schema's derived metric at `index`, if it has one here.
    pub fn metric(&self, schema: &Schema, index: usize) -> Option<f64> {
        schema.metrics.get(index)?.of(&self.usage, self.span.ns())
    }

    pub fn metric_named(&self, schema: &Schema, name: &str) -> Option<f64> {
        self.metric(schema, schema.metrics.iter().position(|metric| metric.name == name)?)
    }

    /// The count of a usual event, if it was counted.
    pub fn count(&self, schema: &Schema, event: UsualEvent) -> Option<u64> {
        Some(self.usage.event(schema.position(event)?)?.count)
    }

    /// The parts of the wait that are not zero, longest first. Culprits beyond the first `most`
    /// count as other workloads.
    pub fn blame(&self, most: usize) -> Vec<(Blamed<'_>, u64)> {
        let culprits = self.culprits.iter().map(|it| (&*it.workload, it.wait_ns));
        self.parts(culprits, most, Field::BLAME.into_iter(), Field::BlameOthersNs)
    }

    /// The same for a stall.
    pub fn stall_blame(&self, resource: Resource, most: usize) -> Vec<(Blamed<'_>, u64)> {
        if self.usage.get(resource.total()).is_none() {
            return Vec::new();
        }
        let culprits = self.details.related(RelationKind::Stall(resource));
        self.parts(
            culprits.map(|it| (&*it.workload, it.ns)),
            most,
            resource.causes(),
            resource.others(),
        )
    }

    fn parts<'a>(
        &self,
        mut culprits: impl Iterator<Item = (&'a Workload, u64)>,
        most: usize,
        causes: impl Iterator<Item = Field>,
        others: Field,
    ) -> Vec<(Blamed<'a>, u64)> {
        let named = culprits.by_ref().take(most).map(|(it, ns)| (Blamed::Culprit(it), ns));
        let mut parts = Vec::from_iter(named);
        let rest_ns: u64 = culprits.map(|(_, ns)| ns).sum();
        parts.extend(causes.map(|cause| {
            let more_ns = if cause == others { rest_ns } else { 0 };
            (Blamed::Cause(cause), self.usage.or_zero(cause) + more_ns)
        }));
        parts.retain(|(_, ns)| *ns != 0);
        parts.sort_by_key(|(_, ns)| Reverse(*ns));
        parts
    }

    /// To within its bucket, if it was short.
    pub fn longest_wait_ns(&self, schema: &Schema) -> Option<u64> {
        let by_bucket = || schema.buckets.quantile_ns(&self.usage.waits, 1.0);
        self.details.longest_wait_ns.or_else(by_bucket)
    }

    /// Adds a later row's usage, culprits and details to this one's. The span stays.
    pub fn add(&mut self, other: &Self) {
        self.usage.add(&other.usage);
        self.details.add(&other.details);
        let is_first = self.culprits.is_empty();
        for more in &other.culprits {
            let is_same = |it: &&mut Culprit| it.workload.key == more.workload.key;
            match self.culprits.iter_mut().take_while(|_| !is_first).find(is_same) {
                Some(culprit) => culprit.wait_ns += more.wait_ns,
                None => self.culprits.push(more.clone()),
            }
        }
        self.culprits.sort_by_key(|culprit| Reverse(culprit.wait_ns));
    }

    /// The part of this row that falls within `span`, supposing that its usage was even. The gauges
    /// go to the one part in which they were read.
    pub fn within(&self, span: Span) -> Option<Self> {
        let start_mono_ns = span.start_mono_ns.max(self.span.start_mono_ns);
        let end_mono_ns = span.end_mono_ns.min(self.span.end_mono_ns);
        // A difference of running totals, so that the parts of a row add up to it exactly.
        let until = |value, ns: u64| rescale(value, ns - self.span.start_mono_ns, self.span.ns());
        let part = |value| until(value, end_mono_ns) - until(value, start_mono_ns);
        let culprit = |it: &Culprit| Culprit { wait_ns: part(it.wait_ns), ..it.clone() };
        let mut usage = (start_mono_ns < end_mono_ns).then(|| self.usage.map_sums(part))?;
        if !(start_mono_ns + 1..=end_mono_ns).contains(&usage.gauges_mono_ns) {
            usage.replace_gauges(0);
        }
        let culprits = self.culprits.iter().map(culprit).collect();
        let details = self.details.map_sums(part);
        Some(Self { culprits, details, ..Self::new(self.workload.clone(), span, usage) })
    }

    /// How much it ran, waited, stalled and delayed others. It orders workloads from the busiest.
    pub fn activity_ns(&self) -> u64 {
        let times = [Field::CpuNs, Field::WaitNs, Field::CausedNs];
        times
            .map(|field| self.usage.or_zero(field))
            .into_iter()
            .fold(self.usage.stall_ns(), u64::saturating_add)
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

impl Blamed<'_> {
    /// The cause of what a [`Culprit`] did.
    pub const WORKLOAD: &'static str = "workload";

    /// The cause, as JSON and the exported series name it.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Culprit(_) => Self::WORKLOAD,
            Self::Cause(field) => field.cause().or(field.label()).unwrap_or_default(),
        }
    }
}

pub fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
