//! Turns an export into OTLP's `ResourceMetrics`.

use std::ptr;
use std::sync::Arc;

use bytes::Bytes;
use cgmeter_model::fields::{Instrument, InstrumentKind};
use cgmeter_model::{Buckets, Schema, seconds};
use globset::GlobSet;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{
    self as otlp, exponential_histogram_data_point, number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::Attributes;
use prost::Message;

use super::ledger::{PendingExport, Temporality};
use super::metrics::{self, Point, PointValue};
use super::nesting::ScopeWriter;
use super::request::EncodedResource;
use super::resource::Node;

pub struct Encoder {
    pub schema: Arc<Schema>,
    pub node: Node,
    pub temporality: Temporality,
    pub exponential: bool,
    pub disabled: GlobSet,
    /// The most culprits to name for each workload.
    pub culprits: usize,
}

/// `ResourceMetrics`, with its parts encoded already.
#[derive(prost::Message)]
struct Parts {
    #[prost(bytes = "bytes", tag = "1")]
    resource: Bytes,
    #[prost(bytes = "vec", tag = "2")]
    scope_metrics: Vec<u8>,
}

/// A series' value at one time.
struct Sample<'a> {
    point: Point<'a>,
    stamp: Stamp,
}

/// What the three kinds of data point have in common.
#[derive(Clone, Copy)]
struct Stamp {
    start_unix_ns: u64,
    unix_ns: u64,
    flags: u32,
}

impl Encoder {
    pub fn encode(&self, export: &PendingExport) -> EncodedResource {
        let (host, samples) = (export.workload.is_host(), self.samples(export));
        let (mut writer, mut points) = (ScopeWriter::with_room_for(samples.len()), 0);
        let mut seen: Vec<&Instrument> = Vec::with_capacity(samples.len());
        for (first, &Sample { point: Point { metric, .. }, .. }) in samples.iter().enumerate() {
            if seen.iter().any(|it| ptr::eq(*it, metric)) {
                continue;
            }
            seen.push(metric);
            if metrics::is_disabled(metric, host, &self.disabled) {
                continue;
            }
            for sample in samples[first..].iter().filter(|it| ptr::eq(it.point.metric, metric)) {
                self.write(&mut writer, sample);
                points += 1;
            }
            writer.end_metric(&metrics::name_of(metric, host), metric, &self.empty(metric));
        }
        let scope_metrics = writer.finish();
        let resource = export.attributes.otlp.get_or_init(|| {
            let attributes = Attributes::from(self.node.workload(&export.workload)).0;
            Resource { attributes, ..Default::default() }.encode_to_vec().into()
        });
        let bytes = Parts { resource: resource.clone(), scope_metrics }.encode_to_vec().into();
        EncodedResource { bytes, points }
    }

    /// Each series has its value, perhaps after an initial zero, or else a stale marker. That repeats
    /// the final value, for a back end that ignores the flag.
    fn samples<'a>(&'a self, export: &'a PendingExport) -> Vec<Sample<'a>> {
        let at = |start_ns, mono_ns, is_stale: bool| {
            let [start_unix_ns, unix_ns] = [start_ns, mono_ns].map(|ns| export.clock.unix_ns(ns));
            let flags = if is_stale { otlp::DataPointFlags::NoRecordedValueMask as u32 } else { 0 };
            move |point| Sample { point, stamp: Stamp { start_unix_ns, unix_ns, flags } }
        };
        let points = |recent| metrics::points(&self.schema, export, recent).into_iter();
        let (start_ns, end_ns) = (export.start_mono_ns, export.end_mono_ns);
        let over_its_life = (&export.total, end_ns.saturating_sub(start_ns));

        let mut samples = Vec::with_capacity(32 + export.culprits.len());
        if export.needs_zero {
            let sums = points(over_its_life).filter(|it| it.metric.kind != InstrumentKind::Gauge);
            samples.extend(sums.map(Point::zeroed).map(at(start_ns, start_ns, false)));
        }
        // A gauge that has no value now may have had one, and needs a marker too.
        let gauges = if export.is_stale { over_its_life } else { export.for_gauges() };
        samples.extend(points(gauges).map(at(start_ns, end_ns, export.is_stale)));
        let cumulative = self.temporality == Temporality::Cumulative;
        for series in &export.culprits {
            let start_ns = series.start_mono_ns;
            let zero = (cumulative && series.needs_zero).then(|| metrics::culprit(series).zeroed());
            samples.extend(zero.map(at(start_ns, start_ns, false)));
            let is_stale = cumulative && (series.is_stale || export.is_stale);
            samples.push(at(start_ns, end_ns, is_stale)(metrics::culprit(series)));
        }
        samples
    }

    fn empty(&self, metric: &Instrument) -> Data {
        let aggregation_temporality = match self.temporality {
            Temporality::Cumulative => otlp::AggregationTemporality::Cumulative,
            Temporality::Delta => otlp::AggregationTemporality::Delta,
        } as i32;
        match metric.kind {
            InstrumentKind::Gauge => Data::Gauge(otlp::Gauge::default()),
            InstrumentKind::Sum => Data::Sum(otlp::Sum {
                aggregation_temporality,
                is_monotonic: true,
                data_points: vec![],
            }),
            InstrumentKind::Histogram if self.exponential => {
                Data::ExponentialHistogram(otlp::ExponentialHistogram {
                    aggregation_temporality,
                    data_points: vec![],
                })
            }
            InstrumentKind::Histogram => {
                Data::Histogram(otlp::Histogram { aggregation_temporality, data_points: vec![] })
            }
        }
    }

    fn write(&self, writer: &mut ScopeWriter, &Sample { ref point, stamp }: &Sample<'_>) {
        use number_data_point::Value::{AsDouble, AsInt};
        let number = match point.value {
            PointValue::Count(count) => AsInt(count.try_into().unwrap_or(i64::MAX)),
            PointValue::Nanoseconds(ns) => AsDouble(seconds(ns)),
            PointValue::Ratio(ratio) => AsDouble(ratio),
            PointValue::Waits { counts, sum_ns } => {
                return self.write_waits(writer, stamp, counts, sum_ns);
            }
        };
        let number = otlp::NumberDataPoint {
            start_time_unix_nano: stamp.start_unix_ns,
            time_unix_nano: stamp.unix_ns,
            flags: stamp.flags,
            value: Some(number),
            ..Default::default()
        };
        writer.add_number(&number, point.attributes());
    }

    fn write_waits(&self, writer: &mut ScopeWriter, stamp: Stamp, waits: &[u64], sum_ns: u64) {
        let buckets = &self.schema.buckets;
        let (count, sum) = (waits.iter().sum(), Some(seconds(sum_ns)));
        if self.exponential {
            let exponential = buckets.exponential(waits);
            writer.add_point(&otlp::ExponentialHistogramDataPoint {
                start_time_unix_nano: stamp.start_unix_ns,
                time_unix_nano: stamp.unix_ns,
                flags: stamp.flags,
                count,
                sum,
                scale: Buckets::SCALE,
                zero_threshold: exponential.zero_threshold_s,
                zero_count: exponential.zero_count,
                positive: Some(exponential_histogram_data_point::Buckets {
                    offset: exponential.first_index,
                    bucket_counts: exponential.counts,
                }),
                ..Default::default()
            });
        } else {
            let bounds_ns = buckets.explicit_bounds_ns();
            writer.add_point(&otlp::HistogramDataPoint {
                start_time_unix_nano: stamp.start_unix_ns,
                time_unix_nano: stamp.unix_ns,
                flags: stamp.flags,
                count,
                sum,
                bucket_counts: buckets.explicit(waits),
                explicit_bounds: bounds_ns.iter().copied().map(seconds).collect(),
                ..Default::default()
            });
        }
    }
}

#[cfg(test)]
impl Encoder {
    /// For the schema of the sample intervals.
    pub fn sample() -> Self {
        Self {
            schema: cgmeter_testing::sample::schema().into(),
            node: crate::Node::new("n1".into(), None, Vec::new()),
            temporality: crate::Temporality::Cumulative,
            exponential: false,
            disabled: globset::GlobSet::empty(),
            culprits: 3,
        }
    }
}
