//! Turns a workload's usage into series. The metrics of its fields come from the model's table.
//! The metrics of events, and the agent's own, are declared here.

use std::borrow::Cow;

use cgmeter_model::fields::{FieldMetric, Instrument, InstrumentKind, METRICS, Origin};
use cgmeter_model::instrument;
use cgmeter_model::{Basis, Blamed, EventInfo, LossKind, Schema, Scope, Usage, UsualEvent};
use globset::GlobSet;

use super::culprits::{CulpritLabel, CulpritSeries};
use super::ledger::PendingExport;

macro_rules! metrics {
    ($list:ident: $($id:ident = $kind:ident $name:literal $unit:literal $([$attribute:literal])? $description:literal;)*) => {
        $(pub static $id: Instrument = instrument!($kind $name $unit $([$attribute])? $description);)*
        static $list: &[&Instrument] = &[$(&$id),*];
    };
}

metrics! { OF_EVENTS:
    CYCLES = Sum "cgmeter.cpu.cycles" "{cycle}" "CPU cycles";
    INSTRUCTIONS = Sum "cgmeter.cpu.instructions" "{instruction}" "Instructions retired";
    CACHE_MISSES = Sum "cgmeter.cpu.cache.misses" "{miss}"
        "perf's cache-misses: of the last level on Intel, L2 on AMD, and L1D on Arm and POWER";
    LLC_MISSES = Sum "cgmeter.cpu.llc.misses" "{miss}" "Misses of the last-level cache";
    EVENTS = Sum "cgmeter.perf.events" "{event}" ["cgmeter.perf.event"] "Any other perf event";
    COUNTED_TIME = Sum "cgmeter.perf.counted.time" "s" ["cgmeter.perf.event"]
        "CPU time in which the event was really counted";
    DERIVED = Gauge "cgmeter.perf.metric" "" ["cgmeter.perf.metric.name"]
        "A metric derived from events, since the previous export";
}

metrics! { PACKAGE:
    PACKAGE_ENERGY = Sum "cgmeter.host.package.energy" "J" ["cgmeter.perf.event"] "A package's event that counts energy";
    PACKAGE_TRAFFIC = Sum "cgmeter.host.package.traffic" "By" ["cgmeter.perf.event"] "A package's event that counts bytes";
    PACKAGE_EVENTS = Sum "cgmeter.host.package.events" "{event}" ["cgmeter.perf.event"] "Any other event of a package";
}

metrics! { AGENT:
    EVENT_UP = Gauge "cgmeter.agent.event.up" "" ["cgmeter.perf.event"]
        "1 if the event counted in the last interval, else 0";
    CACHE_LEVEL = Gauge "cgmeter.agent.cache.level" "" ["cgmeter.cache.level"]
        "1, for the cache whose misses cache-misses counts on this CPU";
    SOURCE_UP = Gauge "cgmeter.agent.source.up" "" ["cgmeter.source"]
        "1 if the source works, 0.5 if it gives only some of its fields, else 0";
    WORKLOADS = Gauge "cgmeter.agent.workloads" "{workload}" "Workloads that have run and not ended";
    CGROUPS = Gauge "cgmeter.agent.cgroups" "{cgroup}" "Cgroups being followed";
    DROPS = Sum "cgmeter.agent.drops" "{drop}" ["cgmeter.drop.reason"] "What could not be recorded as it should";
    ERRORS = Sum "cgmeter.agent.errors" "{error}" "Steps of the collection that failed, and were tried again";
    REQUESTS = Sum "cgmeter.agent.export.requests" "{request}" ["cgmeter.export.outcome"]
        "Requests with workload data";
    RECORDING_BACKLOG = Gauge "cgmeter.agent.recording.backlog" "{interval}" "Intervals that wait for the disk of `--record`";
    RECORDING_ERRORS = Sum "cgmeter.agent.recording.errors" "{error}" "Writes to that disk that failed or hung";
    REFUSALS = Sum "cgmeter.agent.history.refusals" "{request}" ["cgmeter.refusal.reason"]
        "Requests for the history that were refused, as `busy` or for a `wrong_token`";
    AGENT_CPU_TIME = Sum "cgmeter.agent.cpu.time" "s" "CPU time of the agent's process";
    SWITCH_TIME = Sum "cgmeter.agent.switch.time" "s" "Time added to context switches, the kernel's call included";
    SWITCHES = Sum "cgmeter.agent.switches" "{context_switch}" ["cgmeter.switch.path"]
        "Context switches, by whether they took the `full` path or the `short` one";
    WAKEUP_TIME = Sum "cgmeter.agent.wakeup.time" "s" "An estimate of the time added to wakeups, on the kernels that need a hook there";
    STALL_TIME = Sum "cgmeter.agent.stall.time" "s" "An estimate of the time added in timing stalls, and by closer looks";
    LOOK_TIME = Sum "cgmeter.agent.look.time" "s" "How long the hooks of closer looks have been attached";
    PROGRESS_TIME = Sum "cgmeter.agent.progress.time" "s" "An estimate of the time added in sampling progress";
    READS = Sum "cgmeter.agent.perf.reads" "{read}" "Readings of a counter group, on all CPUs";
    READ_TIME = Sum "cgmeter.agent.perf.read.time" "s" "What those readings took, by calibration";
    INTERRUPTS = Sum "cgmeter.agent.interrupts" "{interrupt}" ["cgmeter.interrupt.reason"]
        "Interrupts sent to other CPUs";
    INTERRUPT_TIME = Sum "cgmeter.agent.interrupt.time" "s" "What those interrupts took, by calibration";
    AGENT_MEMORY = Gauge "cgmeter.agent.memory.usage" "By" "Resident memory of the agent's process";
}

/// Each unit that sysfs and perf's tables use for a package's events, with its metric and the
/// factor that converts it to that metric's unit.
static PACKAGE_UNITS: [(&str, &Instrument, f64); 6] = [
    ("Joules", &PACKAGE_ENERGY, 1.0),
    ("Bytes", &PACKAGE_TRAFFIC, 1.0),
    ("KiB", &PACKAGE_TRAFFIC, 1024.0),
    ("MiB", &PACKAGE_TRAFFIC, 1024.0 * 1024.0),
    ("KB", &PACKAGE_TRAFFIC, 1e3),
    ("MB", &PACKAGE_TRAFFIC, 1e6),
];

/// The one attribute of a point that OpenTelemetry's conventions make a number.
pub(crate) const SERVER_PORT: &str = "server.port";

/// A usual workload has fewer series than this, so its list is allocated once.
pub(crate) const USUAL_SERIES: usize = 32;

pub fn of_workloads() -> impl Iterator<Item = &'static Instrument> + Clone {
    METRICS.iter().map(|metric| &metric.instrument).chain(OF_EVENTS.iter().chain(PACKAGE).copied())
}

pub fn of_agent() -> impl Iterator<Item = &'static Instrument> {
    AGENT.iter().copied()
}

/// One series' value.
pub struct Point<'a> {
    pub metric: &'static Instrument,
    /// The value of the metric's attribute.
    pub label: Option<&'a str>,
    /// The cause, if the series is one part of a stall.
    pub cause: Option<&'static str>,
    pub culprit: Option<&'a CulpritLabel>,
    pub value: PointValue<'a>,
}

#[derive(Clone, Copy)]
pub enum PointValue<'a> {
    Count(u64),
    Nanoseconds(u64),
    Ratio(f64),
    Waits { counts: &'a [u64], sum_ns: u64 },
}

impl Point<'_> {
    pub fn attributes(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let pairs = [
            self.metric.attribute.zip(self.label),
            self.cause.map(|cause| ("cgmeter.blame.cause", cause)),
            self.culprit.map(|culprit| {
                let key = if culprit.port.is_some() {
                    "server.address"
                } else {
                    "cgmeter.blame.workload"
                };
                (key, culprit.name.as_str())
            }),
            self.culprit.and_then(|culprit| Some((SERVER_PORT, culprit.port.as_deref()?))),
            self.culprit.and_then(|culprit| {
                Some(("cgmeter.blame.namespace", culprit.namespace.as_deref()?))
            }),
            self.culprit
                .filter(|culprit| culprit.is_inferred)
                .map(|_| ("cgmeter.blame.basis", Basis::Inferred.name())),
        ];
        pairs.into_iter().flatten()
    }

    pub fn zeroed(self) -> Self {
        let value = match self.value {
            PointValue::Count(_) => PointValue::Count(0),
            PointValue::Nanoseconds(_) => PointValue::Nanoseconds(0),
            PointValue::Ratio(_) => PointValue::Ratio(0.0),
            PointValue::Waits { .. } => PointValue::Waits { counts: &[], sum_ns: 0 },
        };
        Self { value, ..self }
    }
}

/// Idle and unattributed time go under `cgmeter.host.`, so that a sum over any
/// other metric is a sum over workloads.
pub fn name_of(metric: &Instrument, is_host: bool) -> Cow<'static, str> {
    if is_host && !PACKAGE.contains(&metric) {
        metric.name.replacen('.', ".host.", 1).into()
    } else {
        metric.name.into()
    }
}

pub fn is_disabled(metric: &Instrument, is_host: bool, disabled: &GlobSet) -> bool {
    !disabled.is_empty() && disabled.is_match(&*name_of(metric, is_host))
}

/// The series of one workload. Sums come from the export's total, and gauges from `recent`, which
/// spans `recent_ns`. What was never measured has no series.
pub fn points<'a>(
    schema: &'a Schema,
    PendingExport { workload, total, .. }: &'a PendingExport,
    (recent, recent_ns): (&Usage, u64),
) -> Vec<Point<'a>> {
    let mut points = Vec::with_capacity(USUAL_SERIES);
    for FieldMetric { instrument, fields } in METRICS {
        for &field in *fields {
            let usage = if field.is_gauge() { recent } else { total };
            // The scheduler's fields are always measured, so one that is missing is zero.
            let is_always_measured =
                field.origin() == Origin::Scheduler && workload.scope() == Scope::Cpu;
            let value = match usage.get(field) {
                Some(value) => value,
                None if is_always_measured => 0,
                None => continue,
            };
            let value = match (instrument.kind, instrument.unit) {
                (InstrumentKind::Histogram, _) => {
                    PointValue::Waits { counts: &total.waits, sum_ns: value }
                }
                (_, "s") => PointValue::Nanoseconds(value),
                _ => PointValue::Count(value),
            };
            points.push(Point {
                metric: instrument,
                label: field.label(),
                cause: field.cause(),
                culprit: None,
                value,
            });
        }
    }
    let mut push = |metric, label, value| {
        points.push(Point { metric, label, cause: None, culprit: None, value })
    };
    for (index, event) in schema.events.iter().enumerate() {
        let Some(counted) = total.event(index) else { continue };
        let (metric, value) = event_value(event, counted.count);
        push(metric, Some(&event.name), value);
        push(&COUNTED_TIME, Some(&event.name), PointValue::Nanoseconds(counted.counted_ns));
    }
    for (_, metric) in schema.metrics_of(workload.scope()) {
        if let Some(value) = metric.of(recent, recent_ns) {
            push(&DERIVED, Some(&metric.name), PointValue::Ratio(value));
        }
    }
    points
}

/// An event's metric, and its count in that metric's unit. It stays a whole number unless it is
/// scaled.
fn event_value(event: &EventInfo, count: u64) -> (&'static Instrument, PointValue<'static>) {
    let unit = PACKAGE_UNITS.iter().find(|(unit, ..)| event.unit.eq_ignore_ascii_case(unit));
    let metric = match (event.scope, event.usual, unit) {
        (Scope::Package, _, Some(&(_, metric, factor))) => {
            return (metric, PointValue::Ratio(event.amount(count) * factor));
        }
        (Scope::Package, ..) => &PACKAGE_EVENTS,
        (_, Some(UsualEvent::Cycles), _) => &CYCLES,
        (_, Some(UsualEvent::Instructions), _) => &INSTRUCTIONS,
        (_, Some(UsualEvent::CacheMisses), _) => &CACHE_MISSES,
        (_, Some(UsualEvent::LlcMisses), _) => &LLC_MISSES,
        (_, None, _) => &EVENTS,
    };
    let is_scaled = event.scale != 1.0;
    let value =
        if is_scaled { PointValue::Ratio(event.amount(count)) } else { PointValue::Count(count) };
    (metric, value)
}

/// The series of a culprit that has a name.
pub fn culprit(series: &CulpritSeries) -> Point<'_> {
    let (label, cause) = match series.label.loss {
        LossKind::Wait => (Some(Blamed::WORKLOAD), None),
        LossKind::Stall(resource) => (Some(resource.name()), Some(Blamed::WORKLOAD)),
        LossKind::Quota => (LossKind::Quota.others().label(), None),
        LossKind::Lock | LossKind::Reply | LossKind::Interference => (None, None),
    };
    Point {
        metric: series.label.loss.others().instrument(),
        label,
        cause,
        culprit: Some(&series.label),
        value: PointValue::Nanoseconds(series.total_ns),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(Instrument { name, kind, unit, attribute, description }: &Instrument) -> String {
        let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}` ") };
        let kind = format!("{kind:?}").to_lowercase();
        let unit = code(unit);
        let attribute = code(attribute.unwrap_or_default());
        format!("| `{name}` | {kind} | {unit}| {attribute}| {description} |")
    }

    fn table(metrics: &[&Instrument]) -> String {
        let rows: String = metrics.iter().map(|metric| row(metric) + "\n").collect();
        format!("| Name | Type | Unit | Attribute | Meaning |\n|---|---|---|---|---|\n{rows}")
    }

    /// The table of the fields' metrics, with each metric's fields as `stat` names them.
    fn table_of_fields(opt_in: bool) -> String {
        let mut table =
            "| Name | Type | Unit | Attribute | Meaning | In `stat`'s JSON |\n".to_owned();
        table += "|---|---|---|---|---|---|\n";
        for FieldMetric { instrument, fields } in METRICS {
            let names =
                fields.iter().filter_map(|field| field.json().or(opt_in.then(|| field.name())));
            let names = Vec::from_iter(names.map(|name| format!(" `{name}`"))).join(",");
            if (fields[0].origin() == Origin::OptInSource) == opt_in {
                table += &format!("{}{names} |\n", row(instrument));
            }
        }
        table
    }

    #[test]
    fn the_reference_page_has_every_metric_as_declared() {
        const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/metrics.md");
        let mut page = std::fs::read_to_string(PAGE).unwrap();
        for (name, table) in [
            ("fields", table_of_fields(false)),
            ("events", table(OF_EVENTS)),
            ("packages", table(PACKAGE)),
            ("sources", table_of_fields(true)),
            ("agent", table(AGENT)),
        ] {
            let marker = format!("<!-- generated: {name} -->\n");
            let start = page.find(&marker).unwrap() + marker.len();
            page.replace_range(start..=start + page[start..].find("\n\n").unwrap(), &table);
        }
        cgmeter_testing::assert_golden(PAGE, &page);
    }
}
