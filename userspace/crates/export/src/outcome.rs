//! What came of one request, in the terms of OTLP's rules for retrying.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;

#[derive(Debug, PartialEq)]
pub enum ExportOutcome {
    /// Any points that were `rejected` must not be sent again.
    Accepted { rejected: u64, message: String },
    /// The request may be sent again, though not before `retry_after`.
    Failed { cause: String, retry_after: Option<Duration> },
    /// A smaller request may be accepted.
    TooLarge { cause: String },
    /// Trying the request again would not help.
    Refused { cause: String, fault: RefusalCause },
}

/// One try at sending a request.
pub struct Attempt {
    pub outcome: ExportOutcome,
    /// Whether a receiver of the other protocol could have caused this. So could much else.
    pub may_be_wrong_protocol: bool,
}

/// What a refusal blames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalCause {
    /// The request's contents.
    Data,
    /// Our credentials or the address, so that any request would be refused.
    Access,
    Other,
}

impl From<ExportMetricsServiceResponse> for ExportOutcome {
    fn from(response: ExportMetricsServiceResponse) -> Self {
        let partial = response.partial_success.unwrap_or_default();
        let rejected = partial.rejected_data_points.try_into().unwrap_or(0);
        Self::Accepted { rejected, message: partial.error_message }
    }
}
