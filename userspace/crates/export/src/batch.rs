//! Gathers workloads into requests of a size that the receiver takes.

use super::Encoder;
use super::ledger::{Ledger, PendingExport};
use super::request::{ExportRequest, RequestSize};

/// After this many passes with no request too large, the receiver is tried with twice the size.
const PASSES_TO_GROW: u32 = 30;

/// Whole workloads, which are confirmed together. They are one request, unless a single one needs more.
pub struct Batch {
    /// Those that are yet to be accepted, from the last to the first.
    pub requests: Vec<ExportRequest>,
    /// It is empty if the requests have the agent's own metrics.
    pub exports: Vec<PendingExport>,
    /// Whether the receiver has, or may have, some of it. Such deltas must never be merged with
    /// later ones.
    pub in_doubt: bool,
}

pub struct Batcher {
    /// The user's.
    limit: RequestSize,
    /// What the receiver's refusals have taught.
    most_bytes: usize,
    passes: u32,
}

impl Batcher {
    pub fn new(limit: RequestSize) -> Self {
        Self { limit, most_bytes: limit.bytes, passes: 0 }
    }

    /// At `most` so many of the workloads that are due.
    pub fn check_out(&self, ledger: &mut Ledger, encoder: &Encoder, most: usize) -> Option<Batch> {
        let limit = RequestSize { bytes: self.most_bytes, ..self.limit };
        let (mut request, mut exports, mut size) =
            <(ExportRequest, Vec<_>, RequestSize)>::default();
        while exports.len() < most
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
        (!exports.is_empty()).then(|| Batch::new(request, exports))
    }

    pub fn allows(&self, request: &ExportRequest) -> bool {
        request.size().is_within(self.limit)
    }

    pub fn was_too_large(&mut self, request: &ExportRequest) {
        (self.most_bytes, self.passes) = (self.most_bytes.min(request.size().bytes / 2), 0);
    }

    pub fn end_pass(&mut self) {
        self.passes = (self.passes + 1) % PASSES_TO_GROW;
        if self.passes == 0 {
            self.most_bytes = self.limit.bytes.min(self.most_bytes.saturating_mul(2));
        }
    }
}

impl Batch {
    pub fn new(request: ExportRequest, exports: Vec<PendingExport>) -> Self {
        Self { requests: vec![request], exports, in_doubt: false }
    }

    /// Halves the next request. If that has several workloads, the second half becomes a batch of its
    /// own in `later`. Returns false if it is a single point, which is then dropped.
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
