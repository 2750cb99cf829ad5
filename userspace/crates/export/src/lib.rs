//! Exports intervals to a metrics back end, by pushing OTLP or as a page for Prometheus to scrape.
//!
//! The workloads' figures are built directly as OTLP messages, because the SDK has no
//! way to take a histogram that is already counted, a resource per workload or a
//! stale marker. The agent's own metrics are collected by the SDK.

#![forbid(unsafe_code)]

mod batch;
mod certificates;
mod culprits;
mod destination;
mod encode;
mod grpc;
mod health;
mod http;
mod ledger;
pub mod metrics;
mod nesting;
mod outcome;
mod prometheus;
mod proxy;
mod push;
mod request;
mod resource;
mod sdk;
pub mod settings_file;
mod transport;
mod wrong_protocol;

pub use self::certificates::{Pem, TlsFiles};
pub use self::destination::{Destination, Protocol};
pub use self::encode::Encoder;
pub use self::health::AgentHealth;
pub use self::ledger::Temporality;
pub use self::prometheus::Exposition;
pub use self::push::Pusher;
pub use self::request::RequestSize;
pub use self::resource::Node;

/// The fastest level that fits its Huffman codes to the data. Level 1 has fixed codes, and its
/// output is far larger.
pub const GZIP_LEVEL: flate2::Compression = flate2::Compression::new(2);

/// Installs rustls's provider. It must be called before any HTTP or gRPC client is made.
#[expect(deprecated, reason = "ring has no post-quantum ciphers, but needs only a C compiler")]
pub fn install_cryptography() {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
