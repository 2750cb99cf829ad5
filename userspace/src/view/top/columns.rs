//! The table's columns: what each is called, and what it says of a workload.

use std::cmp::{Ordering, Reverse};

use cgmeter_diagnose::thresholds::LEAST_LOSS;
use cgmeter_model::text::escape_controls;
use cgmeter_model::{
    Basis, Blamed, Field, Interval, LossKind, Resource, Row, Schema, UsualEvent, Workload,
};

use crate::view::figures::{blamed, count, quantile};
use crate::view::replies::peer_name;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum TopColumn {
    Name,
    #[default]
    Cpu,
    Ipc,
    Mpki,
    Wait,
    P99,
    Throttled,
    Stall,
    Slowed,
    Culprit,
    Owes,
    Awaits,
    /// This and `Metric` hold a position in the schema.
    Event(usize),
    Metric(usize),
}

pub enum CellValue {
    Number(f64),
    Text(String),
}

/// The events and metrics that the fixed columns already stand for.
const IN_FIXED_COLUMNS: [&str; 5] = ["cycles", "instructions", "cache-misses", "ipc", "mpki"];

/// A workload that waits or stalls for less than this share of the time has no culprit worth naming.
const LEAST_LOSS_SHARE: f64 = 0.001;

// A number loses its decimals and then gets a prefix as it grows, so that it fits its column. An
// event's rate loses them sooner, as a fraction of an event matters only when there are few.
const LEAST_WHOLE_RATE: f64 = 100.0;
const LEAST_WHOLE_NUMBER: f64 = 1000.0;
const LEAST_SCALED_NUMBER: f64 = 10_000.0;

impl TopColumn {
    /// The columns to show. An optional one must be `known` from before, or have a value now.
    pub fn measured(interval: &Interval, known: &[Self]) -> Vec<Self> {
        use TopColumn::{
            Awaits, Cpu, Culprit, Event, Ipc, Metric, Mpki, Name, Owes, P99, Slowed, Stall,
            Throttled, Wait,
        };
        let schema = &interval.schema;
        let has_ipc = schema.metrics.iter().any(|metric| metric.name == "ipc");
        let needs_a_column = |name: &str| !(has_ipc && IN_FIXED_COLUMNS.contains(&name));
        // Columns that do not fit are cut from the right, and the culprit must fit in 80.
        let mut columns =
            vec![Name, Cpu, Ipc, Mpki, Wait, P99, Throttled, Stall, Slowed, Culprit, Owes, Awaits];
        for (index, metric) in schema.metrics.iter().enumerate() {
            if needs_a_column(&metric.name) {
                columns.push(Metric(index));
            }
        }
        for (index, event) in schema.events.iter().enumerate() {
            if needs_a_column(&event.usual_name()) {
                columns.push(Event(index));
            }
        }
        columns.retain(|column| {
            let is_optional = matches!(
                column,
                Ipc | Mpki | Stall | Slowed | Owes | Awaits | Event(_) | Metric(_)
            );
            let has_value = |row| column.value(interval, row).is_some();
            !is_optional || known.contains(column) || interval.rows.iter().any(has_value)
        });
        columns
    }

    pub fn heading(self, interval: &Interval) -> String {
        match self {
            Self::Name => "WORKLOAD".to_owned(),
            Self::Cpu => "CPU%".to_owned(),
            Self::Ipc => "IPC".to_owned(),
            Self::Mpki => {
                interval.schema.cache_level().map_or("MPKI".into(), |level| format!("{level} MPKI"))
            }
            Self::Wait => "WAIT%".to_owned(),
            Self::P99 => "P99".to_owned(),
            Self::Throttled => "THR%".to_owned(),
            Self::Stall => "STALL%".to_owned(),
            Self::Slowed => "SLOW%".to_owned(),
            Self::Owes => "OWES".to_owned(),
            Self::Awaits => "AWAITS".to_owned(),
            Self::Culprit => "WAITS BEHIND".to_owned(),
            Self::Event(index) => event_heading(&interval.schema, index),
            Self::Metric(index) => match interval.schema.metrics.get(index) {
                Some(metric) => escape_controls(&metric.name).into_owned(),
                None => String::new(),
            },
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Name | Self::Culprit)
    }

    pub fn value(self, interval: &Interval, row: &Row) -> Option<CellValue> {
        let schema = &interval.schema;
        let percent = |ns| 100.0 * row.share(ns);
        let number = match self {
            Self::Name => return Some(CellValue::Text(row.workload.title())),
            Self::Culprit => return largest_loss(row).map(CellValue::Text),
            Self::Stall if !interval.has_stalls_of(row) => return None,
            Self::Stall => percent(row.usage.stall_ns()),
            Self::Slowed => slowed_percent(row)?,
            Self::Owes => row.share(interval.figure(row, Field::ReplyOwedNs)?),
            Self::Awaits => row.share(interval.figure(row, Field::ReplyWaitNs)?),
            Self::Cpu => percent(row.usage.cpu_ns()),
            Self::Ipc => row.metric_named(schema, "ipc")?,
            Self::Mpki => row.metric_named(schema, "mpki")?,
            Self::Wait => percent(row.usage.wait_ns()),
            Self::P99 => schema.buckets.quantile_ns(&row.usage.waits, 0.99)? as f64,
            Self::Throttled => percent(row.usage.or_zero(Field::BlameThrottledNs)),
            Self::Event(index) => {
                let amount = schema.events.get(index)?.amount(row.usage.event(index)?.count);
                amount * 1e9 / row.span.ns().max(1) as f64
            }
            Self::Metric(index) => row.metric(schema, index)?,
        };
        Some(CellValue::Number(number))
    }

    pub fn format(self, value: Option<&CellValue>) -> String {
        match value {
            None => "-".to_owned(),
            Some(CellValue::Text(text)) => escape_controls(text).into_owned(),
            Some(CellValue::Number(number)) => self.format_number(*number),
        }
    }

    fn format_number(self, number: f64) -> String {
        match self {
            Self::P99 => quantile(number as u64),
            Self::Event(_) if number == 0.0 || number >= LEAST_WHOLE_RATE => {
                count(number.round() as u64)
            }
            _ if number >= LEAST_SCALED_NUMBER => count(number as u64),
            _ if number >= LEAST_WHOLE_NUMBER => format!("{number:.0}"),
            Self::Cpu
            | Self::Wait
            | Self::Throttled
            | Self::Stall
            | Self::Slowed
            | Self::Owes
            | Self::Awaits => {
                format!("{number:.1}")
            }
            _ => format!("{number:.2}"),
        }
    }
}

fn event_heading(schema: &Schema, index: usize) -> String {
    let Some(event) = schema.events.get(index) else { return String::new() };
    if event.usual == Some(UsualEvent::CacheMisses)
        && let Some(level) = schema.cache_level()
    {
        return format!("{level} cache-misses/s");
    }
    let name_and_unit = format!("{} {}", event.usual_name(), event.unit);
    format!("{}/s", escape_controls(name_and_unit.trim_end()))
}

/// How many percent of the examined running time were lost to neighbours.
fn slowed_percent(row: &Row) -> Option<f64> {
    let examined_ns = row.details.interference.as_ref()?.examined_ns;
    let lost_ns: u64 = row.details.slowdowns().map(|slowdown| slowdown.ns).sum();
    (examined_ns != 0).then(|| 100.0 * lost_ns as f64 / examined_ns as f64)
}

/// The label of a workload's largest loss, if that is worth naming. Waiting for replies can be its
/// ordinary work, and is summed over connections, so a noticeable loss on this host comes first.
fn largest_loss(row: &Row) -> Option<String> {
    let longest_on_host = host_losses(row).into_iter().min_by_key(|(_, ns)| Reverse(*ns));
    let noticeable = longest_on_host.filter(|(_, ns)| row.share(*ns) >= LEAST_LOSS);
    let (label, ns) = noticeable.or_else(|| losses(row).into_iter().next())?;
    (row.share(ns) >= LEAST_LOSS_SHARE).then_some(label)
}

/// All that delays a workload, the longest first. Each part has a label and a length in nanoseconds.
pub fn losses(row: &Row) -> Vec<(String, u64)> {
    let mut losses = host_losses(row);
    for awaited in row.details.awaited().iter().filter(|awaited| awaited.waits.ns != 0) {
        let peer = peer_name(&awaited.peer, Workload::title);
        losses.push((format!("reply: {peer}"), awaited.waits.ns));
    }
    losses.sort_by_key(|(_, ns)| Reverse(*ns));
    losses
}

/// The parts of a workload's wait, its stalls and its slowdowns.
fn host_losses(row: &Row) -> Vec<(String, u64)> {
    let mut losses = Vec::new();
    let siblings = row.culprits_of(LossKind::Quota);
    let siblings_ns = siblings.iter().map(|(_, ns)| *ns).fold(0, u64::saturating_add);
    for (party, ns) in row.blame(usize::MAX) {
        let is_quota = matches!(party, Blamed::Cause(Field::BlameThrottledNs));
        losses.push((blamed(party), if is_quota { ns.saturating_sub(siblings_ns) } else { ns }));
    }
    for (sibling, ns) in siblings {
        losses.push((format!("quota: {}", sibling.title()), ns));
    }
    for (holder, ns) in row.culprits_of(LossKind::Lock) {
        losses.push((format!("lock: {}", holder.title()), ns));
    }
    for resource in Resource::ALL {
        for (party, ns) in row.stall_blame(resource, usize::MAX) {
            let is_guess = row.stall_basis(resource, party) == Basis::Inferred;
            let label = match party.cause() {
                "unknown" => format!("({})", resource.name()),
                Blamed::WORKLOAD if is_guess => format!("{}: {}?", resource.name(), blamed(party)),
                _ => format!("{}: {}", resource.name(), blamed(party)),
            };
            losses.push((label, ns));
        }
    }
    for slowdown in row.details.slowdowns() {
        losses.push((format!("slowed: {}", slowdown.workload.title()), slowdown.ns));
    }
    losses
}

impl CellValue {
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Number(left), Self::Number(right)) => left.total_cmp(right),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            _ => Ordering::Equal,
        }
    }
}
