//! Puts OTLP's messages inside each other, each encoded once.
//!
//! Protobuf messages merge when they are joined, and a field that is a message is encoded like its
//! bytes. A tree of the generated types would take some 150 allocations for each workload, and
//! prost would measure each point again at every level above it.

use cgmeter_model::fields::Instrument;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{Metric, NumberDataPoint};
use prost::Message;
use prost::encoding::{bytes, message};

use crate::metrics::SERVER_PORT;

/// Field numbers of `metrics.proto`.
mod field {
    pub const SCOPE: u32 = 1;
    pub const METRICS: u32 = 2;
    pub const GAUGE: u32 = 5;
    pub const SUM: u32 = 7;
    pub const HISTOGRAM: u32 = 9;
    pub const EXPONENTIAL_HISTOGRAM: u32 = 10;
    pub const SUMMARY: u32 = 11;
    /// The points have this number in each of the five kinds above.
    pub const DATA_POINTS: u32 = 1;
    /// The attributes of a `NumberDataPoint`.
    pub const ATTRIBUTES: u32 = 7;
}

/// About what a point takes, with its share of its metric's heading.
const POINT_BYTES: usize = 160;

/// The buffers for one metric start with room for this many points, which is enough for most.
const USUAL_POINTS: usize = 6;

/// Writes one `ScopeMetrics`: a metric's points, then the metric, and so on.
#[derive(Default)]
pub struct ScopeWriter {
    scope_metrics: Vec<u8>,
    /// The points since the last metric.
    data: Vec<u8>,
    // The fields below are scratch space, kept so that their allocations are reused.
    part: Vec<u8>,
    attribute: KeyValue,
    heading: Metric,
}

impl ScopeWriter {
    pub fn with_room_for(points: usize) -> Self {
        let mut scope_metrics = Vec::with_capacity(POINT_BYTES * points);
        let scope = InstrumentationScope { name: "cgmeter".to_owned(), ..Default::default() };
        message::encode(field::SCOPE, &scope, &mut scope_metrics);
        Self {
            scope_metrics,
            data: Vec::with_capacity(USUAL_POINTS * POINT_BYTES),
            part: Vec::with_capacity(USUAL_POINTS * POINT_BYTES),
            ..Self::default()
        }
    }

    /// Adds a point of any kind, as it is.
    pub fn add_point(&mut self, point: &impl Message) {
        message::encode(field::DATA_POINTS, point, &mut self.data);
    }

    /// Adds a point with these attributes, without allocating for them.
    pub fn add_number<'a, 'b>(
        &mut self,
        point: &NumberDataPoint,
        attributes: impl Iterator<Item = (&'a str, &'b str)>,
    ) {
        self.part.clear();
        point.encode_raw(&mut self.part);
        for (key, text) in attributes {
            key.clone_into(&mut self.attribute.key);
            match &mut self.attribute.value.get_or_insert_with(AnyValue::default).value {
                value if key == SERVER_PORT => *value = text.parse().ok().map(Value::IntValue),
                Some(Value::StringValue(kept)) => text.clone_into(kept),
                none => *none = Some(Value::StringValue(text.to_owned())),
            }
            message::encode(field::ATTRIBUTES, &self.attribute, &mut self.part);
        }
        bytes::encode(field::DATA_POINTS, &self.part, &mut self.data);
    }

    /// Makes a metric of the points since the last one. `data` gives its kind and temporality.
    pub fn end_metric(&mut self, name: &str, instrument: &Instrument, data: &Data) {
        let out = &mut self.data;
        let kind = match data {
            Data::Gauge(gauge) => {
                gauge.encode_raw(out);
                field::GAUGE
            }
            Data::Sum(sum) => {
                sum.encode_raw(out);
                field::SUM
            }
            Data::Histogram(histogram) => {
                histogram.encode_raw(out);
                field::HISTOGRAM
            }
            Data::ExponentialHistogram(histogram) => {
                histogram.encode_raw(out);
                field::EXPONENTIAL_HISTOGRAM
            }
            Data::Summary(summary) => {
                summary.encode_raw(out);
                field::SUMMARY
            }
        };
        name.clone_into(&mut self.heading.name);
        instrument.description.clone_into(&mut self.heading.description);
        instrument.unit.clone_into(&mut self.heading.unit);
        self.part.clear();
        self.heading.encode_raw(&mut self.part);
        bytes::encode(kind, &self.data, &mut self.part);
        bytes::encode(field::METRICS, &self.part, &mut self.scope_metrics);
        self.data.clear();
    }

    pub fn finish(self) -> Vec<u8> {
        self.scope_metrics
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::metrics::v1 as otlp;

    use super::*;
    use crate::metrics::EVENTS;

    fn text_attribute((key, text): (&str, &str)) -> KeyValue {
        let value = AnyValue { value: Some(Value::StringValue(text.into())) };
        KeyValue { key: key.into(), value: Some(value), ..Default::default() }
    }

    #[test]
    fn what_is_written_decodes_as_the_tree_of_the_generated_types() {
        let attributes = [("a long key", "a long text"), ("k", "")];
        let bare = otlp::NumberDataPoint { time_unix_nano: 7, ..Default::default() };
        let number = otlp::NumberDataPoint {
            attributes: attributes.map(text_attribute).into(),
            ..bare.clone()
        };
        let explicit = otlp::HistogramDataPoint { count: 3, ..Default::default() };
        let exponential = otlp::ExponentialHistogramDataPoint { count: 4, ..Default::default() };
        let summary = otlp::SummaryDataPoint { count: 5, ..Default::default() };
        let aggregation_temporality = otlp::AggregationTemporality::Delta as i32;
        let kinds = |points: usize| {
            let numbers = vec![number.clone(); points];
            [
                Data::Gauge(otlp::Gauge { data_points: numbers.clone() }),
                Data::Sum(otlp::Sum {
                    data_points: numbers,
                    aggregation_temporality,
                    is_monotonic: true,
                }),
                Data::Histogram(otlp::Histogram {
                    data_points: vec![explicit.clone(); points],
                    aggregation_temporality,
                }),
                Data::ExponentialHistogram(otlp::ExponentialHistogram {
                    data_points: vec![exponential.clone(); points],
                    aggregation_temporality,
                }),
                Data::Summary(otlp::Summary { data_points: vec![summary.clone(); points] }),
            ]
        };

        let mut writer = ScopeWriter::with_room_for(0);
        for data in kinds(0) {
            for _ in 0..2 {
                match data {
                    Data::Gauge(_) | Data::Sum(_) => {
                        writer.add_number(&bare, attributes.into_iter())
                    }
                    Data::Histogram(_) => writer.add_point(&explicit),
                    Data::ExponentialHistogram(_) => writer.add_point(&exponential),
                    Data::Summary(_) => writer.add_point(&summary),
                }
            }
            writer.end_metric("name", &EVENTS, &data);
        }

        let written = otlp::ScopeMetrics::decode(&writer.finish()[..]).unwrap();
        let expected = kinds(2).map(|data| Metric {
            name: "name".to_owned(),
            description: EVENTS.description.to_owned(),
            unit: EVENTS.unit.to_owned(),
            data: Some(data),
            ..Default::default()
        });
        assert_eq!(written.metrics, expected);
        assert_eq!(written.scope.unwrap().name, "cgmeter");
    }
}
