//! Gathers workloads into requests of a size that the receiver takes.

use super::Encoder;
use super::ledger::{Ledger, PendingExport};
use super::request::{ExportRequest, RequestSize};

/// After this many passes with no request too large, the receiver is tried with twice the size.
const PASSES_TO_GROW: u32 = 30;

/// The exports of whole workloads, which are confirmed together. A batch is one request, unless it
/// has a single workload that needs several.
pub struct Batch {
    /// The requests that are yet to be accepted. The next one to send is at the end.
    pub requests: Vec<ExportRequest>,
    /// The workloads in the requests. A batch of the agent's own metrics has none.
    pub exports: Vec<PendingExport>,
    /// Whether the receiver has, or may have, some of the batch. Its deltas must then never be
    /// merged with later ones.
    pub in_doubt: bool,
}

pub struct Batcher {
    /// The limit that the user has set.
    limit: RequestSize,
    /// The limit on bytes for now, which is lower if the receiver has refused a request as too
    /// large.
    most_bytes: usize,
    passes_since_resize: u32,
}

impl Batcher {
    pub fn new(limit: RequestSize) -> Self {
        Self { limit, most_bytes: limit.bytes, passes_since_resize: 0 }
    }

    /// Makes a batch of the workloads that are due, or returns `None` if there are none.
    pub fn check_out(
        &self,
        ledger: &mut Ledger,
        encoder: &Encoder,
        most_workloads: usize,
    ) -> Option<Batch> {
        let limit = RequestSize { bytes: self.most_bytes, ..self.limit };
        let mut request = ExportRequest::default();
        let mut exports = Vec::new();
        let mut size = RequestSize::default();
        while exports.len() < most_workloads
            && let Some(export) = ledger.check_out()
        {
            let resource = encoder.encode(&export);
            size = size.with(&resource);
            if !exports.is_empty() && !size.is_within(limit) {
                ledger.retry(export);
                break;
            }
            request.resources.push(resource);
            exports.push(export);
        }
        if exports.is_empty() { None } else { Some(Batch::new(request, exports)) }
    }

    /// Whether the request is within the user's limit.
    pub fn allows(&self, request: &ExportRequest) -> bool {
        request.size().is_within(self.limit)
    }

    /// Keeps later batches to half the size of a request that was too large.
    pub fn shrink_below(&mut self, request: &ExportRequest) {
        self.most_bytes = self.most_bytes.min(request.size().bytes / 2);
        self.passes_since_resize = 0;
    }

    pub fn end_pass(&mut self) {
        self.passes_since_resize += 1;
        if self.passes_since_resize == PASSES_TO_GROW {
            self.passes_since_resize = 0;
            self.most_bytes = self.limit.bytes.min(self.most_bytes.saturating_mul(2));
        }
    }
}

impl Batch {
    pub fn new(request: ExportRequest, exports: Vec<PendingExport>) -> Self {
        Self { requests: vec![request], exports, in_doubt: false }
    }

    /// Halves the next request. If that has several workloads, the second half becomes a batch of
    /// its own in `later`. Returns false if it is a single point, which is then dropped.
    pub fn halve(&mut self, later: &mut Vec<Self>) -> bool {
        let Some(mut first) = self.requests.pop() else { return false };
        let Some(second) = first.halve() else { return false };
        if self.exports.len() > 1 {
            let exports = self.exports.split_off(first.resources.len());
            later.push(Self { in_doubt: self.in_doubt, ..Self::new(second, exports) });
        } else {
            self.requests.push(second);
        }
        self.requests.push(first);
        true
    }
}
