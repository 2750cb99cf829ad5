//! The table's columns: what each is called, and what it says of a workload.

use std::cmp::Ordering;

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Field, Interval, Resource, Row, UsualEvent};

use crate::view::figures::{blamed, count, duration};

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
    /// By position in the schema.
    Event(usize),
    Metric(usize),
}

pub enum CellValue {
    Number(f64),
    Text(String),
}

/// The events and metrics that the fixed columns already stand for.
const COVERED: [&str; 5] = ["cycles", "instructions", "cache-misses", "ipc", "mpki"];

/// A workload that waits or stalls for less than this share of the time has no culprit worth naming.
const LEAST_WAIT: f64 = 0.001;

impl TopColumn {
    /// Those that were `known` to have values, or have some in this interval.
    pub fn measured(interval: &Interval, known: &[Self]) -> Vec<Self> {
        use TopColumn::{
            Cpu, Culprit, Event, Ipc, Metric, Mpki, Name, P99, Slowed, Stall, Throttled, Wait,
        };
        let has_ipc = interval.schema.metrics.iter().any(|metric| metric.name == "ipc");
        let is_extra = |name: &str| !(has_ipc && COVERED.contains(&name));
        let metrics = (0..interval.schema.metrics.len())
            .filter(|at| is_extra(&interval.schema.metrics[*at].name));
        let events = (0..interval.schema.events.len())
            .filter(|at| is_extra(&interval.schema.events[*at].usual_name()));
        let mut columns = vec![Name, Cpu, Ipc, Mpki, Wait, P99, Throttled, Stall, Slowed, Culprit];
        columns.extend(metrics.map(Metric).chain(events.map(Event)));
        columns.retain(|column| {
            !matches!(column, Ipc | Mpki | Stall | Slowed | Event(_) | Metric(_))
                || known.contains(column)
                || interval.rows.iter().any(|row| column.value(interval, row).is_some())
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
            Self::Culprit => "WAITS BEHIND".to_owned(),
            Self::Event(at) => interval.schema.events.get(at).map_or_else(String::new, |event| {
                if let Some(level) = interval
                    .schema
                    .cache_level()
                    .filter(|_| event.usual == Some(UsualEvent::CacheMisses))
                {
                    return format!("{level} cache-misses/s");
                }
                escape_controls(format!("{} {}", event.usual_name(), event.unit).trim_end())
                    .into_owned()
                    + "/s"
            }),
            Self::Metric(at) => {
                escape_controls(interval.schema.metrics.get(at).map_or("", |metric| &metric.name))
                    .into_owned()
            }
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Name | Self::Culprit)
    }

    pub fn value(self, interval: &Interval, row: &Row) -> Option<CellValue> {
        let percent = |ns| 100.0 * row.share(ns);
        Some(CellValue::Number(match self {
            Self::Name => return Some(CellValue::Text(row.workload.title())),
            Self::Culprit => {
                let (label, ns) = losses(row).into_iter().next()?;
                return (row.share(ns) >= LEAST_WAIT).then_some(CellValue::Text(label));
            }
            Self::Stall => percent(interval.has_stalls_of(row).then(|| row.usage.stall_ns())?),
            Self::Slowed => {
                let examined_ns = row
                    .details
                    .interference
                    .as_ref()
                    .map(|it| it.examined_ns)
                    .filter(|ns| *ns != 0)?;
                100.0 * row.details.slowdowns().map(|it| it.ns).sum::<u64>() as f64
                    / examined_ns as f64
            }
            Self::Cpu => percent(row.usage.cpu_ns()),
            Self::Ipc => row.metric_named(&interval.schema, "ipc")?,
            Self::Mpki => row.metric_named(&interval.schema, "mpki")?,
            Self::Wait => percent(row.usage.wait_ns()),
            Self::P99 => interval.schema.buckets.quantile_ns(&row.usage.waits, 0.99)? as f64,
            Self::Throttled => percent(row.usage.or_zero(Field::BlameThrottledNs)),
            Self::Event(at) => {
                let amount = interval.schema.events.get(at)?.amount(row.usage.event(at)?.count);
                amount * 1e9 / row.span.ns().max(1) as f64
            }
            Self::Metric(at) => row.metric(&interval.schema, at)?,
        }))
    }

    pub fn format(self, value: Option<&CellValue>) -> String {
        match (self, value) {
            (_, None) => "-".to_owned(),
            (_, Some(CellValue::Text(text))) => escape_controls(text).into_owned(),
            (Self::P99, Some(CellValue::Number(ns))) => duration(*ns as u64),
            (Self::Event(_), Some(CellValue::Number(rate @ (0.0 | 100.0..)))) => {
                count(rate.round() as u64)
            }
            (_, Some(CellValue::Number(large @ 10_000.0..))) => count(*large as u64),
            (_, Some(CellValue::Number(number @ 1000.0..))) => format!("{number:.0}"),
            (
                Self::Cpu | Self::Wait | Self::Throttled | Self::Stall | Self::Slowed,
                Some(CellValue::Number(percent)),
            ) => {
                format!("{percent:.1}")
            }
            (_, Some(CellValue::Number(number))) => format!("{number:.2}"),
        }
    }
}

/// The parts of a workload's wait, its stalls and its slowdowns, the longest first.
pub fn losses(row: &Row) -> Vec<(String, u64)> {
    let stalls = Resource::ALL.into_iter().flat_map(|resource| {
        row.stall_blame(resource, usize::MAX).into_iter().map(move |(party, ns)| {
            match party.cause() {
                "unknown" => (format!("({})", resource.name()), ns),
                _ => (format!("{}: {}", resource.name(), blamed(party)), ns),
            }
        })
    });
    let waits = row.blame(usize::MAX).into_iter().map(|(party, ns)| (blamed(party), ns));
    let slowed =
        row.details.slowdowns().map(|it| (format!("slowed: {}", it.workload.title()), it.ns));
    let mut losses = Vec::from_iter(waits.chain(stalls).chain(slowed));
    losses.sort_by_key(|(_, ns)| std::cmp::Reverse(*ns));
    losses
}

impl CellValue {
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Number(a), Self::Number(b)) => a.total_cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            _ => Ordering::Equal,
        }
    }
}
