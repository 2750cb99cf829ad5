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
    /// Whether histograms are exponential, and not explicit.
    pub exponential: bool,
    /// The names of the metrics to leave out.
    pub disabled: GlobSet,
    /// The most culprits to name for each workload.
    pub culprits: usize,
}

/// `ResourceMetrics`, with its parts encoded already.
#[derive(prost::Message)]
struct EncodedParts {
    #[prost(bytes = "bytes", tag = "1")]
    resource: Bytes,
    #[prost(bytes = "vec", tag = "2")]
    scope_metrics: Vec<u8>,
}

/// A series' value at one time.
struct Sample<'a> {
    point: Point<'a>,
    common: TimesAndFlags,
}

/// What the three kinds of data point have in common.
#[derive(Clone, Copy)]
struct TimesAndFlags {
    start_unix_ns: u64,
    unix_ns: u64,
    flags: u32,
}

impl Encoder {
    pub fn encode(&self, export: &PendingExport) -> EncodedResource {
        let is_host = export.workload.is_host();
        let samples = self.samples(export);
        let mut writer = ScopeWriter::with_room_for(samples.len());
        let mut points = 0;
        // OTLP wants each metric's points together, so they are all written when its first one
        // comes.
        let mut seen: Vec<&Instrument> = Vec::with_capacity(samples.len());
        for (first, sample) in samples.iter().enumerate() {
            let metric = sample.point.metric;
            if seen.iter().any(|&earlier| ptr::eq(earlier, metric)) {
                continue;
            }
            seen.push(metric);
            if metrics::is_disabled(metric, is_host, &self.disabled) {
                continue;
            }
            for sample in &samples[first..] {
                if ptr::eq(sample.point.metric, metric) {
                    self.write(&mut writer, sample);
                    points += 1;
                }
            }
            let name = metrics::name_of(metric, is_host);
            writer.end_metric(&name, metric, &self.data_without_points(metric));
        }
        let scope_metrics = writer.finish();
        let resource = export.attributes.otlp.get_or_init(|| {
            let attributes = Attributes::from(self.node.workload(&export.workload)).0;
            Resource { attributes, ..Default::default() }.encode_to_vec().into()
        });
        let bytes =
            EncodedParts { resource: resource.clone(), scope_metrics }.encode_to_vec().into();
        EncodedResource { bytes, points }
    }

    /// Each series has its value, perhaps after an initial zero, or else a stale marker. The marker
    /// repeats the final value, for a back end that ignores the flag.
    fn samples<'a>(&'a self, export: &'a PendingExport) -> Vec<Sample<'a>> {
        let mut samples = Vec::with_capacity(metrics::USUAL_SERIES + export.culprits.len());
        let lifetime = (&export.total, export.end_mono_ns.saturating_sub(export.start_mono_ns));
        if export.needs_zero {
            let common = TimesAndFlags::at_start(export, export.start_mono_ns);
            for point in metrics::points(&self.schema, export, lifetime) {
                if point.metric.kind != InstrumentKind::Gauge {
                    samples.push(Sample { point: point.zeroed(), common });
                }
            }
        }

        // A gauge that has no value now may have had one earlier, and needs a stale marker too.
        let for_gauges = if export.is_stale { lifetime } else { export.for_gauges() };
        let common = TimesAndFlags::at_end(export, export.start_mono_ns, export.is_stale);
        for point in metrics::points(&self.schema, export, for_gauges) {
            samples.push(Sample { point, common });
        }

        let is_cumulative = self.temporality == Temporality::Cumulative;
        for series in &export.culprits {
            if is_cumulative && series.needs_zero {
                let common = TimesAndFlags::at_start(export, series.start_mono_ns);
                samples.push(Sample { point: metrics::culprit(series).zeroed(), common });
            }
            let is_stale = is_cumulative && (series.is_stale || export.is_stale);
            let common = TimesAndFlags::at_end(export, series.start_mono_ns, is_stale);
            samples.push(Sample { point: metrics::culprit(series), common });
        }
        samples
    }

    fn data_without_points(&self, metric: &Instrument) -> Data {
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

    fn write(&self, writer: &mut ScopeWriter, &Sample { ref point, common }: &Sample<'_>) {
        use number_data_point::Value::{AsDouble, AsInt};
        let number = match point.value {
            PointValue::Count(count) => AsInt(count.try_into().unwrap_or(i64::MAX)),
            PointValue::Nanoseconds(ns) => AsDouble(seconds(ns)),
            PointValue::Ratio(ratio) => AsDouble(ratio),
            PointValue::Waits { counts, sum_ns } => {
                return self.write_waits(writer, common, counts, sum_ns);
            }
        };
        let number = otlp::NumberDataPoint {
            start_time_unix_nano: common.start_unix_ns,
            time_unix_nano: common.unix_ns,
            flags: common.flags,
            value: Some(number),
            ..Default::default()
        };
        writer.add_number(&number, point.attributes());
    }

    fn write_waits(
        &self,
        writer: &mut ScopeWriter,
        common: TimesAndFlags,
        waits: &[u64],
        sum_ns: u64,
    ) {
        let buckets = &self.schema.buckets;
        let count = waits.iter().sum();
        let sum = Some(seconds(sum_ns));
        if self.exponential {
            let exponential = buckets.exponential(waits);
            writer.add_point(&otlp::ExponentialHistogramDataPoint {
                start_time_unix_nano: common.start_unix_ns,
                time_unix_nano: common.unix_ns,
                flags: common.flags,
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
                start_time_unix_nano: common.start_unix_ns,
                time_unix_nano: common.unix_ns,
                flags: common.flags,
                count,
                sum,
                bucket_counts: buckets.explicit(waits),
                explicit_bounds: bounds_ns.iter().copied().map(seconds).collect(),
                ..Default::default()
            });
        }
    }
}

impl TimesAndFlags {
    /// For the initial zero of a series that starts at `start_mono_ns`.
    fn at_start(export: &PendingExport, start_mono_ns: u64) -> Self {
        let start_unix_ns = export.clock.unix_ns(start_mono_ns);
        Self { start_unix_ns, unix_ns: start_unix_ns, flags: 0 }
    }

    /// For the value or the stale marker of such a series, at the end of the export.
    fn at_end(export: &PendingExport, start_mono_ns: u64, is_stale: bool) -> Self {
        Self {
            start_unix_ns: export.clock.unix_ns(start_mono_ns),
            unix_ns: export.clock.unix_ns(export.end_mono_ns),
            flags: if is_stale { otlp::DataPointFlags::NoRecordedValueMask as u32 } else { 0 },
        }
    }
}

#[cfg(test)]
impl Encoder {
    /// An encoder for the schema of the sample intervals.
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
