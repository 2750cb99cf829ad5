//! The same series as OTLP carries, in Prometheus's text format and under the names that
//! OpenTelemetry's own translation gives them.

mod page;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::net::IpAddr;
use std::sync::Arc;

use cgmeter_model::fields::{Instrument, InstrumentKind};
use cgmeter_model::text::escape_reversibly;
use cgmeter_model::{Interval, seconds};
use opentelemetry::KeyValue;

use self::page::{Scraped, ShownWorkloads};
use crate::ledger::PendingExport;
use crate::metrics::{self, Point, PointValue};
use crate::{AgentHealth, Encoder};

/// The page is rendered in pieces of this many workloads. A scrape holds only one piece in memory,
/// and other work can run between two of them.
const WORKLOADS_PER_PIECE: usize = 128;

/// Keeps the totals that a scrape shows.
pub struct Exposition {
    encoder: Arc<Encoder>,
    shown: ShownWorkloads,
    /// The metrics that any workload has had. Most hosts have few of them.
    present: BTreeSet<&'static str>,
    health: AgentHealth,
}

impl Exposition {
    pub fn new(encoder: Arc<Encoder>, capacity: usize) -> Self {
        let shown = ShownWorkloads::new(capacity, encoder.culprits);
        Self { encoder, shown, present: BTreeSet::new(), health: AgentHealth::default() }
    }

    pub fn absorb(&mut self, interval: &Interval, now_mono_ns: u64) {
        self.health.collector.clone_from(&interval.health);
        self.shown.absorb(interval, now_mono_ns, |export| {
            let points = metrics::points(&self.encoder.schema, export, export.for_gauges());
            let points = points.into_iter().chain(export.culprits.iter().map(metrics::culprit));
            self.present.extend(points.map(|point| point.metric.name));
        });
    }

    /// The page as of now, in pieces that are rendered as they are asked for. `pushed` is
    /// the OTLP exporter's health, if the agent pushes too.
    pub fn page(
        &mut self,
        pushed: Option<&AgentHealth>,
        scraper: Option<IpAddr>,
        now_mono_ns: u64,
    ) -> impl Iterator<Item = String> + Send + use<> {
        let encoder = self.encoder.clone();
        let mut readings = pushed.unwrap_or(&self.health).readings(&encoder.schema);
        readings.push((&metrics::DROPS, "page_full", self.shown.evictions as f64));
        let agent = render(|out| write_agent(out, &encoder, &readings));
        let exports = self.shown.scrape(scraper, now_mono_ns);
        let (hosts, workloads): (Vec<_>, Vec<_>) =
            exports.into_iter().partition(|scraped| scraped.to.workload.is_host());
        let mut families = Vec::new();
        for (is_host, exports) in [(false, Arc::<[_]>::from(workloads)), (true, hosts.into())] {
            for metric in metrics::of_workloads() {
                if self.present.contains(metric.name)
                    && !metrics::is_disabled(metric, is_host, &encoder.disabled)
                {
                    families.push(family(encoder.clone(), metric, is_host, exports.clone()));
                }
            }
        }
        std::iter::once(agent).chain(families.into_iter().flatten())
    }
}

/// The pieces of one metric family. The format wants all of its series together, under one heading.
fn family(
    encoder: Arc<Encoder>,
    metric: &'static Instrument,
    is_host: bool,
    exports: Arc<[Scraped]>,
) -> impl Iterator<Item = String> {
    let name = name(metric, is_host);
    let mut has_heading = false;
    (0..exports.len()).step_by(WORKLOADS_PER_PIECE).map(move |first| {
        render(|out| {
            for scraped @ Scraped { from, to, .. } in
                exports[first..].iter().take(WORKLOADS_PER_PIECE)
            {
                let encode_labels = || labels(&encoder.node.workload(&to.workload));
                let labels = to.attributes.labels.get_or_init(encode_labels);
                let earlier = from.as_ref().map(|from| points(&encoder, from, metric));
                for point in points(&encoder, to, metric) {
                    if !has_heading {
                        has_heading = true;
                        write_heading(out, &name, metric)?;
                    }
                    let is_same_series =
                        |other: &&Point<'_>| other.attributes().eq(point.attributes());
                    let from =
                        earlier.iter().flatten().find(is_same_series).map(|other| other.value);
                    write_point(out, &encoder, &name, labels, scraped, from, &point)?;
                }
            }
            Ok(())
        })
    })
}

/// The export's series of one metric.
fn points<'a>(
    encoder: &'a Encoder,
    export: &'a PendingExport,
    metric: &Instrument,
) -> Vec<Point<'a>> {
    let mut points = metrics::points(&encoder.schema, export, export.for_gauges());
    points.extend(export.culprits.iter().map(metrics::culprit));
    points.retain(|point| std::ptr::eq(point.metric, metric));
    points
}

/// `from` is the series' value an interval before `point`, if it had one.
fn write_point(
    out: &mut String,
    encoder: &Encoder,
    name: &str,
    workload_labels: &str,
    scraped: &Scraped,
    from: Option<PointValue<'_>>,
    point: &Point<'_>,
) -> fmt::Result {
    use PointValue::{Count, Nanoseconds, Ratio, Waits};
    let attributes: Vec<_> =
        point.attributes().map(|(key, value)| KeyValue::new(key, value.to_owned())).collect();
    let point_labels = labels(&attributes);
    let separator = if point_labels.is_empty() { "" } else { "," };
    let labels = format!("{workload_labels}{separator}{point_labels}");
    // Only sums are interpolated. A gauge shows its latest value.
    let from = if point.metric.kind == InstrumentKind::Gauge { Some(point.value) } else { from };
    let (from_whole, from_ratio, from_waits) = match from {
        Some(Count(whole) | Nanoseconds(whole)) => (whole, 0.0, &[][..]),
        Some(Ratio(ratio)) => (0, ratio, &[][..]),
        Some(Waits { counts, sum_ns }) => (sum_ns, 0.0, counts),
        None => (0, 0.0, &[][..]),
    };
    let shown = |to| scraped.between(from_whole, to);
    match point.value {
        Count(count) => writeln!(out, "{name}{{{labels}}} {}", shown(count)),
        Nanoseconds(ns) => writeln!(out, "{name}{{{labels}}} {}", seconds(shown(ns))),
        Ratio(ratio) => {
            // Rounding must not take a sum past its next value, which would look like a reset.
            let ratio = ratio.min(from_ratio + (ratio - from_ratio) * scraped.fraction());
            writeln!(out, "{name}{{{labels}}} {ratio}")
        }
        Waits { counts, sum_ns } => {
            let buckets = &encoder.schema.buckets;
            let bounds = buckets.explicit_bounds_ns().iter().map(|ns| seconds(*ns).to_string());
            let counts = buckets.explicit(from_waits).into_iter().zip(buckets.explicit(counts));
            let mut cumulative_count = 0;
            for (bound, (from, to)) in bounds.chain(["+Inf".to_owned()]).zip(counts) {
                cumulative_count += scraped.between(from, to);
                writeln!(out, "{name}_bucket{{{labels},le=\"{bound}\"}} {cumulative_count}")?;
            }
            writeln!(out, "{name}_sum{{{labels}}} {}", seconds(shown(sum_ns)))?;
            writeln!(out, "{name}_count{{{labels}}} {cumulative_count}")
        }
    }
}

fn write_agent(
    out: &mut String,
    encoder: &Encoder,
    readings: &[(&Instrument, &str, f64)],
) -> fmt::Result {
    let resource = encoder.node.agent();
    let all: Vec<_> = resource.iter().map(label).collect();
    writeln!(out, "# HELP target_info The agent and its host\n# TYPE target_info gauge")?;
    writeln!(out, "target_info{{{}}} 1", all.join(","))?;
    for metric in metrics::of_agent() {
        if metrics::is_disabled(metric, false, &encoder.disabled) {
            continue;
        }
        let name = name(metric, false);
        let of_metric = readings.iter().filter(|(instrument, ..)| *instrument == metric);
        for (index, (_, label_value, value)) in of_metric.enumerate() {
            if index == 0 {
                write_heading(out, &name, metric)?;
            }
            let attribute =
                metric.attribute.map(|key| KeyValue::new(key, (*label_value).to_owned()));
            let labels = labels(&[&resource, attribute.as_slice()].concat());
            writeln!(out, "{name}{{{labels}}} {value}")?;
        }
    }
    Ok(())
}

fn write_heading(out: &mut String, name: &str, metric: &Instrument) -> fmt::Result {
    let kind = match metric.kind {
        InstrumentKind::Sum => "counter",
        InstrumentKind::Gauge => "gauge",
        InstrumentKind::Histogram => "histogram",
    };
    writeln!(out, "# HELP {name} {}\n# TYPE {name} {kind}", metric.description)
}

/// The metric's name in Prometheus, with the suffixes for its unit and its kind.
fn name(metric: &Instrument, is_host: bool) -> String {
    let mut name = metrics::name_of(metric, is_host).replace('.', "_");
    let unit = match metric.unit {
        "s" => "seconds",
        "By" => "bytes",
        "J" => "joules",
        "1" if metric.kind == InstrumentKind::Gauge => "ratio",
        _ => "",
    };
    if !unit.is_empty() && !name.split('_').any(|word| word == unit) {
        name = format!("{name}_{unit}");
    }
    if metric.kind == InstrumentKind::Sum {
        name.push_str("_total");
    }
    name
}

/// The attributes as labels, with commas between. Those that are the same for the whole agent and
/// identify nothing are left to `target_info`.
fn labels(attributes: &[KeyValue]) -> String {
    let shared = ["service.name", "service.version", "host.cpu.model.name"];
    let own = attributes.iter().filter(|pair| !shared.contains(&pair.key.as_str()));
    // Two keys can become one name, and a repeated name would fail the whole scrape.
    let by_name: BTreeMap<_, _> = own.map(|pair| (label_name(pair), label(pair))).collect();
    by_name.into_values().collect::<Vec<_>>().join(",")
}

/// The format has an escape for no control but the line break, so the others are escaped in the value.
fn label(pair: &KeyValue) -> String {
    let value = escape_reversibly(&pair.value.as_str());
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{}=\"{value}\"", label_name(pair))
}

fn label_name(pair: &KeyValue) -> String {
    let name = pair.key.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let reserved = name.starts_with(|c: char| !c.is_ascii_alphabetic()) || name == "le";
    if reserved { format!("key_{name}") } else { name }
}

fn render(write: impl FnOnce(&mut String) -> fmt::Result) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = write(&mut text);
    text
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Field::{CpuNs, FinishedWaitNs};

    use super::*;

    #[test]
    fn names_follow_the_standard_translation() {
        let names = [
            CpuNs.instrument(),
            &metrics::CYCLES,
            FinishedWaitNs.instrument(),
            &metrics::AGENT_MEMORY,
        ];
        let expected = [
            "cgmeter_cpu_time_seconds_total",
            "cgmeter_cpu_cycles_total",
            "cgmeter_sched_wait_duration_seconds",
            "cgmeter_agent_memory_usage_bytes",
        ];
        assert_eq!(names.map(|metric| name(metric, false)), expected);
    }

    #[test]
    fn any_attribute_makes_a_valid_label() {
        let pairs = [("a.b", "lost"), ("a-b", "q\"\\\n"), ("9", ""), ("le", "x")];
        let pairs = pairs.map(|(key, value)| KeyValue::new(key, value));
        assert_eq!(labels(&pairs), r#"a_b="q\"\\\n",key_9="",key_le="x""#);
    }
}
