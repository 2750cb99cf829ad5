//! The agent's own metrics. They are one resource of plain instruments, which is what
//! the OpenTelemetry SDK is made for, so it collects them. They are then sent like the workloads'.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use cgmeter_model::Schema;
use cgmeter_model::fields::{Instrument, InstrumentKind};
use globset::GlobSet;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, MeterProvider};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::reader::MetricReader;
use opentelemetry_sdk::metrics::{self as sdk, ManualReader, SdkMeterProvider};
use tokio::time::{Instant, sleep_until};

use super::encode::Encoder;
use super::health::AgentHealth;
use super::ledger::{TICK_NS, Temporality};
use super::metrics;
use super::request::{EncodedResource, ExportRequest};

pub struct AgentMetrics {
    health: Arc<Mutex<AgentHealth>>,
    reader: SharedReader,
    collected_at: Cell<Instant>,
    /// The instruments live as long as this does.
    _provider: SdkMeterProvider,
}

impl AgentMetrics {
    pub fn new(encoder: &Encoder) -> Self {
        let temporality = match encoder.temporality {
            Temporality::Cumulative => sdk::Temporality::Cumulative,
            Temporality::Delta => sdk::Temporality::Delta,
        };
        let reader =
            SharedReader(ManualReader::builder().with_temporality(temporality).build().into());
        let resource = Resource::builder_empty().with_attributes(encoder.node.agent()).build();
        let provider =
            SdkMeterProvider::builder().with_resource(resource).with_reader(reader.clone()).build();
        let health = Arc::default();
        register(&provider, &health, &encoder.schema, &encoder.disabled);
        Self { health, reader, collected_at: Instant::now().into(), _provider: provider }
    }

    pub fn health(&self) -> MutexGuard<'_, AgentHealth> {
        lock(&self.health)
    }

    /// A request with the metrics as of now, or `None` if every one of them is disabled.
    pub async fn request(&self) -> Option<ExportRequest> {
        let request = ExportMetricsServiceRequest::from(&self.collect().await.ok()?);
        let resources =
            request.resource_metrics.into_iter().map(|resource| EncodedResource::of(resource, ..));
        let request = ExportRequest { resources: resources.collect() };
        if request.size().points == 0 { None } else { Some(request) }
    }

    /// The SDK stamps each point as it collects it. Exports can follow each other at once,
    /// when an interval came during the first, so this keeps them a millisecond apart.
    async fn collect(&self) -> Result<ResourceMetrics, OTelSdkError> {
        sleep_until(self.collected_at.get() + Duration::from_nanos(TICK_NS)).await;
        let mut collected = ResourceMetrics::default();
        self.reader.collect(&mut collected)?;
        self.collected_at.set(Instant::now());
        Ok(collected)
    }
}

fn register(
    provider: &SdkMeterProvider,
    health: &Arc<Mutex<AgentHealth>>,
    schema: &Arc<Schema>,
    disabled: &GlobSet,
) {
    let meter = provider.meter("cgmeter");
    for metric in metrics::of_agent() {
        if metrics::is_disabled(metric, false, disabled) {
            continue;
        }
        let health = health.clone();
        let schema = schema.clone();
        let observe = move |instrument: &dyn AsyncInstrument<f64>| {
            let health = lock(&health);
            let readings = health.readings(&schema);
            for (_, label, value) in readings.into_iter().filter(|(own, ..)| *own == metric) {
                let attribute = metric.attribute.map(|key| KeyValue::new(key, label.to_owned()));
                instrument.observe(value, attribute.as_slice());
            }
        };
        let Instrument { name, unit, description, .. } = *metric;
        if metric.kind == InstrumentKind::Sum {
            let counter = meter.f64_observable_counter(name).with_unit(unit);
            counter.with_description(description).with_callback(observe).build();
        } else {
            let gauge = meter.f64_observable_gauge(name).with_unit(unit);
            gauge.with_description(description).with_callback(observe).build();
        }
    }
}

fn lock(health: &Mutex<AgentHealth>) -> MutexGuard<'_, AgentHealth> {
    health.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The provider takes its reader by value, and we collect from it too.
#[derive(Clone, Debug)]
struct SharedReader(Arc<ManualReader>);

impl MetricReader for SharedReader {
    fn register_pipeline(&self, pipeline: Weak<sdk::Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, collected: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(collected)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, kind: sdk::InstrumentKind) -> sdk::Temporality {
        self.0.temporality(kind)
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};

    use super::*;

    #[tokio::test]
    async fn no_two_exports_share_a_millisecond() {
        let encoder = crate::Encoder::sample();
        let instruments = AgentMetrics::new(&encoder);
        let mut times_ms = Vec::new();
        for _ in 0..100 {
            let collected = instruments.collect().await.unwrap();
            let mut all = collected.scope_metrics().flat_map(|scope| scope.metrics());
            let workloads = all.find(|metric| metric.name() == metrics::WORKLOADS.name).unwrap();
            let AggregatedMetrics::F64(MetricData::Gauge(gauge)) = workloads.data() else {
                panic!("{workloads:?}");
            };
            times_ms.push(gauge.time().duration_since(UNIX_EPOCH).unwrap().as_millis());
        }
        assert!(times_ms.is_sorted_by(|a, b| a < b), "{times_ms:?}");
    }
}
