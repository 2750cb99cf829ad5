//! The options for OTLP, and OpenTelemetry's rules for combining them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cgmeter_export::{Destination, Node, Pem, Protocol, RequestSize, Temporality, TlsFiles};
use clap::{ArgAction, Args, ValueEnum};
use http::HeaderMap;
use opentelemetry::KeyValue;

use super::values::{self, Attributes, Endpoint};

#[derive(Args)]
pub struct OtlpArgs {
    /// The receiver's URL; for HTTP, `/v1/metrics` is added if it is not there
    #[arg(long, value_name = "URL", value_parser = values::endpoint)]
    otlp_endpoint: Option<Endpoint>,

    /// The receiver's URL, used exactly as it is
    #[arg(long, value_name = "URL", value_parser = values::endpoint)]
    otlp_metrics_endpoint: Option<Endpoint>,

    /// The transport
    #[arg(long, value_name = "PROTOCOL", default_value = "http/protobuf", ignore_case = true)]
    otlp_protocol: Protocol,

    /// Headers for each request, as `name=value,name=value`
    #[arg(long, value_name = "LIST", value_parser = values::headers)]
    otlp_headers: Vec<HeaderMap>,

    /// How to compress requests
    #[arg(long, value_name = "HOW", default_value = "none", ignore_case = true)]
    otlp_compression: Compression,

    /// The time allowed for one request, and for the last export
    #[arg(long, value_name = "D", default_value = "10s", value_parser = values::timeout)]
    otlp_timeout: Duration,

    /// The most data points in one request [default: no limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    otlp_max_points: Option<u32>,

    /// The most bytes in one request, before compression; proxies commonly allow 1MiB
    #[arg(long, value_name = "SIZE", default_value = "1MB", value_parser = values::request_bytes)]
    otlp_max_bytes: usize,

    /// Use no TLS for a gRPC endpoint that has no scheme
    #[arg(long)]
    otlp_insecure: bool,

    /// Trust these PEM certificates, and not the system's
    #[arg(long, value_name = "FILE", value_parser = Pem::certificates)]
    otlp_certificate: Option<Pem>,

    /// The PEM certificate chain for mutual TLS
    #[arg(long, value_name = "FILE", value_parser = Pem::certificates)]
    otlp_client_certificate: Option<Pem>,

    /// The PEM private key for mutual TLS
    #[arg(long, value_name = "FILE", value_parser = Pem::private_key)]
    otlp_client_key: Option<Pem>,

    /// Whether sums run from the start or from the previous export
    #[arg(long, value_name = "KIND", default_value = "cumulative", ignore_case = true)]
    otlp_temporality: TemporalityPreference,

    /// The wait histogram's form
    #[arg(long, value_name = "KIND", default_value = "explicit", ignore_case = true)]
    otlp_histogram: Histogram,

    /// Where figures go [default: otlp if an endpoint is set, none with --listen, else console]
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, ignore_case = true)]
    pub exporter: Vec<Exporter>,

    /// The `host.name` attribute [default: the host's name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,

    /// The `service.name` attribute [default: cgmeter]
    #[arg(long, value_name = "NAME")]
    service_name: Option<String>,

    /// More attributes for every resource, as `key=value,key=value`
    #[arg(long, value_name = "LIST", value_parser = values::attributes)]
    resource_attributes: Vec<Attributes>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Exporter {
    Otlp,
    /// Serve /metrics, on localhost:9464 unless --listen says otherwise
    Prometheus,
    #[value(alias = "logging")]
    Console,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Compression {
    None,
    Gzip,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum TemporalityPreference {
    Cumulative,
    /// `lowmemory` is the same
    #[value(alias = "lowmemory")]
    Delta,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Histogram {
    #[value(alias = "explicit_bucket_histogram")]
    Explicit,
    #[value(alias = "base2_exponential_bucket_histogram")]
    Exponential,
}

impl OtlpArgs {
    /// `None` if nothing is to go over OTLP.
    pub fn destination(&self) -> Result<Option<Destination>> {
        let endpoint = self.otlp_metrics_endpoint.as_ref().or(self.otlp_endpoint.as_ref());
        let by_default = self.exporter.is_empty() && endpoint.is_some();
        if !by_default && !self.exporter.contains(&Exporter::Otlp) {
            return Ok(None);
        }
        let is_http = self.otlp_protocol == Protocol::Http;
        let default = if is_http { "http://localhost:4318" } else { "http://localhost:4317" };
        let Endpoint { mut url, has_scheme, socket } =
            endpoint.cloned().map_or(values::endpoint(default), Ok)?;
        ensure!(
            has_scheme || !is_http,
            "the OTLP endpoint (--otlp-endpoint, OTEL_EXPORTER_OTLP_ENDPOINT) must start with \
             http:// or https://, unless the protocol is grpc"
        );
        if !has_scheme && self.otlp_insecure {
            let port = url.port_or_known_default();
            url.set_scheme("http")
                .and_then(|()| url.set_port(port))
                .ok()
                .context("bad endpoint")?;
        }
        if is_http && self.otlp_metrics_endpoint.is_none() {
            Destination::add_metrics_path(&mut url);
        }
        let identity = match (self.otlp_client_certificate.clone(), self.otlp_client_key.clone()) {
            (Some(chain), Some(key)) => Some((chain, key)),
            (None, None) => None,
            _ => bail!("mutual TLS needs both --otlp-client-certificate and --otlp-client-key"),
        };
        let mut headers = HeaderMap::new();
        for list in &self.otlp_headers {
            headers.extend(list.clone());
        }
        Ok(Some(Destination {
            protocol: self.otlp_protocol,
            url,
            socket,
            limit: RequestSize {
                points: self.otlp_max_points.map_or(usize::MAX, |points| points as usize),
                bytes: self.otlp_max_bytes,
            },
            headers,
            gzip: self.otlp_compression == Compression::Gzip,
            timeout: self.otlp_timeout,
            tls: TlsFiles { authority: self.otlp_certificate.clone(), identity },
        }))
    }

    pub fn temporality(&self) -> Temporality {
        match self.otlp_temporality {
            TemporalityPreference::Cumulative => Temporality::Cumulative,
            TemporalityPreference::Delta => Temporality::Delta,
        }
    }

    pub fn exponential(&self) -> bool {
        self.otlp_histogram == Histogram::Exponential
    }

    pub fn node(&self) -> Node {
        let mut extra: Vec<_> =
            self.resource_attributes.iter().flat_map(|list| list.0.clone()).collect();
        extra.extend(self.service_name.clone().map(|name| KeyValue::new("service.name", name)));
        extra.extend(self.node_name.clone().map(|name| KeyValue::new("host.name", name)));
        // An empty name counts as unset.
        let is_name = |pair: &KeyValue| ["service.name", "host.name"].contains(&pair.key.as_str());
        extra.retain(|pair| !is_name(pair) || !pair.value.as_str().trim().is_empty());
        let given = extra.iter().rfind(|pair| pair.key.as_str() == "host.name");
        let name = given.map(|pair| pair.value.to_string());
        let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        Node::new(name.unwrap_or_else(own), cgmeter_collect::probe::host::cpu_model(), extra)
    }
}
