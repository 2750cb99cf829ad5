//! Finds out whether HTTP is being sent to a gRPC port, or the reverse.
//!
//! The failure alone does not show that. With TLS a gRPC server just closes the connection, and
//! without it any other kind of server gives the same parse error. So the receiver is sent an
//! empty export in each protocol, and must accept only the other one.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::outcome::{ExportOutcome, RefusalCause};
use super::request::ExportRequest;
use super::transport::Client;
use super::{Destination, Protocol};

/// The check delays the report of the failure, so it gets at most this, and half of a request's time.
const LONGEST_CHECK: Duration = Duration::from_secs(5);

/// While the failure stays the same, so does the finding, for this long. A new client may have to
/// load all of the system's certificates.
const FINDING_LIFETIME: Duration = Duration::from_secs(60);

/// What was found out about one failure.
pub struct ProtocolFinding {
    cause: String,
    found_at: Instant,
    pub is_wrong: bool,
}

impl ProtocolFinding {
    /// `client` is the one for `destination`, and has just failed with `cause`.
    pub async fn check(destination: &Destination, client: &Client, cause: &str) -> Self {
        let limit = LONGEST_CHECK.min(destination.timeout / 2);
        let is_wrong = timeout(limit, accepts_only_the_other(destination, client)).await;
        Self { cause: cause.to_owned(), found_at: Instant::now(), is_wrong: is_wrong == Ok(true) }
    }

    pub fn holds_for(&self, cause: &str) -> bool {
        self.cause == cause && self.found_at.elapsed() < FINDING_LIFETIME
    }
}

/// The outcome of a request that was sent in the wrong protocol.
pub fn refusal(sent: Protocol) -> ExportOutcome {
    let (sent, wanted, value) = match sent {
        Protocol::Http => ("HTTP", "gRPC", "grpc"),
        Protocol::Grpc => ("gRPC", "HTTP", "http/protobuf"),
    };
    let cause = format!(
        "it was sent {sent}, but it takes {wanted}; pass --otlp-protocol {value}, or give the \
         receiver's {sent} port in --otlp-endpoint"
    );
    ExportOutcome::Refused { cause, fault: RefusalCause::Access }
}

async fn accepts_only_the_other(destination: &Destination, client: &Client) -> bool {
    let other = in_other_protocol(destination);
    // The headers can be secret, so they take no route that the exports do not take.
    let route = |destination: &Destination| destination.proxy().map(|proxy| proxy.uri().clone());
    if route(&other) != route(destination) {
        return false;
    }
    let Ok(other_client) = Client::new(&other) else { return false };
    // A receiver that takes both protocols may have come up since the failure.
    accepts(&other_client).await && !accepts(client).await
}

fn in_other_protocol(destination: &Destination) -> Destination {
    let mut other = destination.clone();
    match destination.protocol {
        Protocol::Http => other.protocol = Protocol::Grpc,
        Protocol::Grpc => {
            other.protocol = Protocol::Http;
            Destination::add_metrics_path(&mut other.url);
        }
    }
    other
}

/// A message would mean that the answer was not OTLP's, or not a plain success.
async fn accepts(client: &Client) -> bool {
    let outcome = client.send(&ExportRequest::default()).await.outcome;
    matches!(outcome, ExportOutcome::Accepted { message, .. } if message.is_empty())
}
