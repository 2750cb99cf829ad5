//! What a receiver has been sent, kept by series as Prometheus would key them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, number_data_point};

/// OTLP's flag for a point that marks the end of its series.
const NO_RECORDED_VALUE: u32 = 1;

/// The resources received, by `service.instance.id`, which is all that tells them apart in
/// Prometheus.
#[derive(Default)]
pub struct Store {
    pub resources: BTreeMap<String, Resource>,
    /// The ways in which the data broke the rules of OTLP's data model.
    violations: Vec<String>,
}

#[derive(Default)]
pub struct Resource {
    pub attributes: BTreeMap<String, String>,
    /// The samples of each series. Its name is the metric's, followed by `{value}` for each
    /// attribute.
    pub series: BTreeMap<String, Vec<Sample>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub start_ns: u64,
    pub time_ns: u64,
    /// The point's value, or a histogram's sum.
    pub value: f64,
    pub stale: bool,
    pub delta: bool,
    pub gauge: bool,
    pub buckets: Vec<u64>,
    /// An exponential histogram's scale.
    pub scale: Option<i32>,
}

impl Store {
    pub fn add(&mut self, request: ExportMetricsServiceRequest) {
        for sent in request.resource_metrics {
            let attributes = texts(&sent.resource.unwrap_or_default().attributes);
            let instance = attributes["service.instance.id"].clone();
            let resource = self.resources.entry(instance).or_default();
            if !resource.attributes.is_empty() && resource.attributes != attributes {
                let collision = format!("{:?} collides with {attributes:?}", resource.attributes);
                self.violations.push(collision);
            }
            resource.attributes = attributes;
            for metric in sent.scope_metrics.into_iter().flat_map(|scope| scope.metrics) {
                for (attributes, sample) in metric.data.map(samples).unwrap_or_default() {
                    let name = series_name(&metric.name, &attributes);
                    let series = resource.series.entry(name.clone()).or_default();
                    // A retry may repeat a sample, but only exactly.
                    if series.contains(&sample) {
                        continue;
                    }
                    if let Some(last) = series.last()
                        && let Err(err) = check_order(last, &sample)
                    {
                        self.violations.push(format!("{name} of {:?}: {err}", resource.attributes));
                    }
                    series.push(sample);
                }
            }
        }
    }

    /// Fails if any series was duplicated, overlapped itself or ran backwards.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.resources.is_empty(), "nothing was received");
        let first_few = &self.violations[..self.violations.len().min(3)];
        ensure!(self.violations.is_empty(), "{first_few:#?}");
        Ok(())
    }

    /// The resource with this cgroup path, or of this kind, such as `overflow`.
    pub fn find(&self, workload: &str) -> Option<&Resource> {
        let keys = ["cgmeter.cgroup.path", "cgmeter.workload.kind"];
        self.resources
            .values()
            .find(|resource| keys.iter().any(|key| resource.get(key) == workload))
    }

    /// The resources of the cgroups below `path`.
    pub fn below<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a Resource> {
        let is_below = move |resource: &&Resource| {
            resource
                .get("cgmeter.cgroup.path")
                .strip_prefix(path)
                .is_some_and(|rest| rest.starts_with('/'))
        };
        self.resources.values().filter(is_below)
    }

    /// A workload's [`Resource::total`], or zero if the workload was never sent.
    pub fn total(&self, workload: &str, series: &str) -> f64 {
        self.find(workload).map_or(0.0, |resource| resource.total(series))
    }

    /// The latest value of one of the agent's own series.
    pub fn health(&self, series: &str) -> Option<f64> {
        let series = format!("cgmeter.agent.{series}");
        let samples = self.resources.values().find_map(|resource| resource.series.get(&series))?;
        Some(samples.last()?.value)
    }
}

impl Resource {
    pub fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).map_or("", String::as_str)
    }

    pub fn samples(&self, series: &str) -> &[Sample] {
        self.series.get(series).map_or(&[], Vec::as_slice)
    }

    /// Everything that a sum has counted, across restarts and in either temporality. Samples with
    /// the same start are cumulative, so each such run counts for its largest value.
    pub fn total(&self, series: &str) -> f64 {
        let runs = self.samples(series).chunk_by(|last, next| last.start_ns == next.start_ns);
        runs.map(|run| run.iter().map(|sample| sample.value).fold(0.0, f64::max)).sum()
    }

    pub fn has_ended(&self) -> bool {
        self.samples("cgmeter.cpu.time").last().is_some_and(|sample| sample.stale)
    }
}

pub fn count_points(request: &ExportMetricsServiceRequest) -> usize {
    let scopes = request.resource_metrics.iter().flat_map(|sent| &sent.scope_metrics);
    let all_data = scopes.flat_map(|scope| &scope.metrics).filter_map(|metric| metric.data.clone());
    all_data.map(|data| samples(data).len()).sum()
}

fn series_name(metric: &str, attributes: &[KeyValue]) -> String {
    let labels: String =
        texts(attributes).into_values().map(|value| format!("{{{value}}}")).collect();
    format!("{metric}{labels}")
}

/// Fails unless `next` may follow `last` in one series.
fn check_order(last: &Sample, next: &Sample) -> Result<()> {
    let context = || format!("{last:?} is followed by {next:?}");
    // Prometheus keeps only whole milliseconds.
    let time_ms = |sample: &Sample| sample.time_ns / 1_000_000;
    ensure!(time_ms(next) > time_ms(last), "not later: {}", context());
    if next.gauge {
        return Ok(());
    }
    let starts_afresh = next.start_ns != last.start_ns || next.delta;
    if starts_afresh {
        ensure!(next.start_ns >= last.time_ns, "overlap: {}", context());
    } else {
        ensure!(next.value >= last.value, "a total fell: {}", context());
        ensure!(!next.stale || next.value == last.value, "a marker has usage: {}", context());
    }
    Ok(())
}

fn samples(data: Data) -> Vec<(Vec<KeyValue>, Sample)> {
    let is_delta = |temporality| temporality == AggregationTemporality::Delta as i32;
    macro_rules! each {
        ($points:expr, |$point:ident| $rest:expr) => {
            $points
                .into_iter()
                .map(|$point| {
                    let sample = Sample {
                        start_ns: $point.start_time_unix_nano,
                        time_ns: $point.time_unix_nano,
                        stale: $point.flags == NO_RECORDED_VALUE,
                        ..$rest
                    };
                    ($point.attributes, sample)
                })
                .collect()
        };
    }
    let number = |value| Sample {
        value: match value {
            Some(number_data_point::Value::AsDouble(value)) => value,
            Some(number_data_point::Value::AsInt(value)) => value as f64,
            None => f64::NAN,
        },
        ..Sample::default()
    };
    let histogram = |temporality, sum: Option<f64>, buckets, scale| Sample {
        delta: is_delta(temporality),
        value: sum.unwrap_or(f64::NAN),
        buckets,
        scale,
        ..Sample::default()
    };
    match data {
        Data::Gauge(gauge) => {
            each!(gauge.data_points, |point| Sample { gauge: true, ..number(point.value) })
        }
        Data::Sum(sum) => {
            let delta = is_delta(sum.aggregation_temporality);
            each!(sum.data_points, |point| Sample { delta, ..number(point.value) })
        }
        Data::Histogram(explicit) => each!(explicit.data_points, |point| {
            histogram(explicit.aggregation_temporality, point.sum, point.bucket_counts, None)
        }),
        Data::ExponentialHistogram(exponential) => each!(exponential.data_points, |point| {
            let positive = point.positive.unwrap_or_default().bucket_counts;
            let buckets = [vec![point.zero_count], positive].concat();
            histogram(exponential.aggregation_temporality, point.sum, buckets, Some(point.scale))
        }),
        Data::Summary(_) => Vec::new(),
    }
}

fn texts(attributes: &[KeyValue]) -> BTreeMap<String, String> {
    let text = |pair: &KeyValue| match pair.value.as_ref().and_then(|any| any.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        other => format!("{other:?}"),
    };
    attributes.iter().map(|pair| (pair.key.clone(), text(pair))).collect()
}
