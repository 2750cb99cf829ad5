//! One OTLP request: what it may hold, and how to halve one that holds too much.

use bytes::Bytes;
use opentelemetry_proto::tonic::metrics::v1::ResourceMetrics;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use prost::Message;

#[derive(Clone, Default)]
pub struct ExportRequest {
    pub resources: Vec<EncodedResource>,
}

/// One `ResourceMetrics`. Each is built, encoded and freed while it is still in the CPU's cache.
#[derive(Clone)]
pub struct EncodedResource {
    pub bytes: Bytes,
    pub points: usize,
}

/// `ExportMetricsServiceRequest`, as it is on the wire.
#[derive(Clone, Message)]
pub struct WireRequest {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    resource_metrics: Vec<Bytes>,
}

/// A request's size, or a limit on it. The bytes are counted before compression.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestSize {
    pub points: usize,
    pub bytes: usize,
}

impl ExportRequest {
    pub fn size(&self) -> RequestSize {
        self.resources.iter().fold(RequestSize::default(), RequestSize::with)
    }

    pub fn to_wire(&self) -> WireRequest {
        WireRequest {
            resource_metrics: self
                .resources
                .iter()
                .map(|resource| resource.bytes.clone())
                .collect(),
        }
    }

    /// Keeps the first half and returns the second: of the resources or, if there is only one, of
    /// its points. A single point cannot be halved.
    pub fn halve(&mut self) -> Option<Self> {
        let [only] = &mut self.resources[..] else {
            return Some(Self { resources: self.resources.split_off(self.resources.len() / 2) });
        };
        let half = only.points / 2;
        if half == 0 {
            return None;
        }
        let whole = ResourceMetrics::decode(only.bytes.clone()).ok()?;
        let second = EncodedResource::of(whole.clone(), half..);
        *only = EncodedResource::of(whole, ..half);
        Some(Self { resources: vec![second] })
    }
}

impl EncodedResource {
    /// Encodes `resource` with only the points at the positions in `kept`. Their order stays, so a
    /// zero still leads its series.
    pub fn of(mut resource: ResourceMetrics, kept: impl std::ops::RangeBounds<usize>) -> Self {
        let mut positions = 0..;
        let mut points = 0;
        let mut keep = || positions.next().is_some_and(|at| kept.contains(&at));
        for scope in &mut resource.scope_metrics {
            scope.metrics.retain_mut(|metric| {
                let left = match &mut metric.data {
                    Some(Data::Gauge(gauge)) => retain(&mut gauge.data_points, &mut keep),
                    Some(Data::Sum(sum)) => retain(&mut sum.data_points, &mut keep),
                    Some(Data::Histogram(histogram)) => {
                        retain(&mut histogram.data_points, &mut keep)
                    }
                    Some(Data::ExponentialHistogram(histogram)) => {
                        retain(&mut histogram.data_points, &mut keep)
                    }
                    Some(Data::Summary(_)) | None => 0,
                };
                points += left;
                left != 0
            });
        }
        Self { bytes: resource.encode_to_vec().into(), points }
    }
}

/// Asks `keep` about each point in turn, and returns how many are left.
fn retain<T>(points: &mut Vec<T>, keep: &mut impl FnMut() -> bool) -> usize {
    points.retain(|_| keep());
    points.len()
}

impl RequestSize {
    pub fn with(self, more: &EncodedResource) -> Self {
        let field_bytes = prost::encoding::bytes::encoded_len(1, &more.bytes);
        Self { points: self.points + more.points, bytes: self.bytes + field_bytes }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self.points <= limit.points && self.bytes <= limit.bytes
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::sample;

    use super::*;
    use crate::ledger::{Ledger, Temporality};

    /// Each point by itself, with its resource and its metric.
    fn single_points(mut request: ExportRequest) -> Vec<Bytes> {
        assert_eq!(request.size().bytes, request.to_wire().encoded_len());
        match request.halve() {
            Some(second) => [single_points(request), single_points(second)].concat(),
            None => vec![request.resources.remove(0).bytes],
        }
    }

    #[test]
    fn halving_again_and_again_gives_every_point_once_and_in_order() {
        let mut ledger = Ledger::new(Temporality::Cumulative, 10, 3);
        ledger.absorb(&sample::interval());
        let exports = std::iter::from_fn(|| ledger.check_out());
        let resources =
            Vec::from_iter(exports.map(|export| crate::Encoder::sample().encode(&export)));
        let expected = resources.iter().flat_map(|resource| {
            let whole = ResourceMetrics::decode(resource.bytes.clone()).unwrap();
            assert_eq!(EncodedResource::of(whole.clone(), ..).points, resource.points);
            (0..resource.points).map(move |at| EncodedResource::of(whole.clone(), at..=at).bytes)
        });
        let expected = Vec::from_iter(expected);
        assert!(expected.len() > 50 && single_points(ExportRequest { resources }) == expected);
    }
}
