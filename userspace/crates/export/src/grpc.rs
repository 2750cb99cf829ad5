//! OTLP over gRPC.

use std::error::Error;
use std::time::Duration;

use anyhow::Result;
use http::uri::PathAndQuery;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;
use tonic_types::StatusExt;

use super::destination::{Destination, MAX_RESPONSE_BYTES, USER_AGENT};
use super::outcome::{Attempt, ExportOutcome, RefusalCause};
use super::request::WireRequest;

const METHOD: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";

/// How an HTTP server refuses a gRPC call: for its body, its path, its method or its content type.
const STATUSES_OF_HTTP_SERVERS: [u16; 4] = [400, 404, 405, 415];

/// By default, a gRPC server closes the connection of a client that pings more often than this.
const PING_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Grpc {
    channel: Channel,
    headers: MetadataMap,
    gzip: bool,
}

impl Grpc {
    pub fn new(destination: &Destination) -> Result<Self> {
        let address = match destination.socket {
            Some(_) => destination.shown(),
            None => destination.url.origin().ascii_serialization(),
        };
        let mut endpoint = Endpoint::from_shared(address)?
            .user_agent(USER_AGENT)?
            .connect_timeout(destination.timeout)
            // Without pings, every later request would queue on a connection that has died.
            .keep_alive_timeout(destination.timeout)
            .http2_keep_alive_interval(PING_INTERVAL);
        if destination.url.scheme() == "https" {
            let mut tls = match &destination.tls.authority {
                Some(pem) => {
                    ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&pem.text))
                }
                None => ClientTlsConfig::new().with_native_roots(),
            };
            if let Some((chain, key)) = &destination.tls.identity {
                tls = tls.identity(Identity::from_pem(&chain.text, &key.text));
            }
            endpoint = endpoint.tls_config(tls.timeout(destination.timeout))?;
        }
        let channel = match destination.proxy() {
            None => endpoint.connect_lazy(),
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                endpoint.connect_with_connector_lazy(tunnel)
            }
        };
        let headers = MetadataMap::from_headers(destination.headers.clone());
        Ok(Self { channel, headers, gzip: destination.gzip })
    }

    pub async fn send(&self, request: WireRequest) -> Attempt {
        let mut client = tonic::client::Grpc::new(self.channel.clone())
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(MAX_RESPONSE_BYTES);
        if self.gzip {
            client = client.send_compressed(CompressionEncoding::Gzip);
        }
        if let Err(err) = client.ready().await {
            let outcome = ExportOutcome::Failed { cause: err.to_string(), retry_after: None };
            return Attempt { outcome, may_be_wrong_protocol: false };
        }
        let codec = ProstCodec::<_, ExportMetricsServiceResponse>::default();
        let request = Request::from_parts(self.headers.clone(), Default::default(), request);
        match client.unary(request, PathAndQuery::from_static(METHOD), codec).await {
            Ok(response) => {
                Attempt { outcome: response.into_inner().into(), may_be_wrong_protocol: false }
            }
            Err(status) => Attempt {
                outcome: outcome_of(&status),
                may_be_wrong_protocol: status.source().is_some() || is_plain_http(&status),
            },
        }
    }
}

/// Whether an HTTP/2 server did not know the request. tonic shows that only in its message, which
/// has one form for an answer with a body, and another for one without.
fn is_plain_http(status: &Status) -> bool {
    let has_status = |code| {
        let forms = [format!("response with status: {code}"), format!("HTTP status code {code}")];
        forms.iter().any(|form| status.message().contains(form))
    };
    STATUSES_OF_HTTP_SERVERS.into_iter().any(has_status)
}

fn outcome_of(status: &Status) -> ExportOutcome {
    // A status with a source is tonic's own: the connection failed, and nobody answered.
    if let Some(source) = status.source() {
        let root = anyhow::Chain::new(source).last().unwrap_or(source);
        return ExportOutcome::Failed {
            cause: format!("{}: {root}", status.message()),
            retry_after: None,
        };
    }
    let cause = format!("gRPC {:?}: {}", status.code(), status.message());
    let retry_info = status.get_details_retry_info();
    // gRPC has no code for a message that is too large. Go's servers give the first of these codes,
    // and tonic's the second.
    let may_be_size = [Code::ResourceExhausted, Code::OutOfRange].contains(&status.code());
    let message = status.message().to_lowercase();
    let is_about_size =
        ["larger than", "too large", "too big"].iter().any(|phrase| message.contains(phrase));
    if may_be_size && is_about_size && retry_info.is_none() {
        return ExportOutcome::TooLarge { cause };
    }
    let retryable = match status.code() {
        Code::Cancelled | Code::DeadlineExceeded | Code::Aborted => true,
        Code::OutOfRange | Code::Unavailable | Code::DataLoss => true,
        Code::ResourceExhausted => retry_info.is_some(),
        _ => false,
    };
    if retryable {
        return ExportOutcome::Failed {
            cause,
            retry_after: retry_info.and_then(|info| info.retry_delay),
        };
    }
    let fault = match status.code() {
        Code::InvalidArgument => RefusalCause::Data,
        Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
            RefusalCause::Access
        }
        _ => RefusalCause::Other,
    };
    ExportOutcome::Refused { cause, fault }
}

#[cfg(test)]
mod tests {
    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn only_the_codes_of_the_specification_are_retried() {
        let retried = |code: &i32| {
            matches!(outcome_of(&Status::new(Code::from(*code), "")), ExportOutcome::Failed { .. })
        };
        assert_eq!((1..=16).filter(retried).collect::<Vec<_>>(), [1, 4, 10, 11, 14, 15]);
    }

    #[test]
    fn a_message_that_is_too_large_is_told_from_a_quota() {
        let is_too_large = |status| matches!(outcome_of(&status), ExportOutcome::TooLarge { .. });
        assert!(is_too_large(Status::resource_exhausted("received message larger than max")));
        assert!(is_too_large(Status::out_of_range("decoded message length too large")));
        assert!(!is_too_large(Status::resource_exhausted("rate limit; raise the burst size")));
    }

    #[test]
    fn exhaustion_is_retried_when_the_server_says_when() {
        let retry_after = Some(Duration::from_secs(3));
        let details = ErrorDetails::with_retry_info(retry_after);
        let status = Status::with_error_details(Code::ResourceExhausted, "full", details);
        let cause = "gRPC ResourceExhausted: full".to_owned();
        assert_eq!(outcome_of(&status), ExportOutcome::Failed { cause, retry_after });
    }
}
