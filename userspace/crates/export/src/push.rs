//! Delivers the ledger: one request at a time, with OTLP's rules for failure.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::{Result, bail};
use cgmeter_model::Interval;
use log::{debug, info, warn};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::batch::{Batch, Batcher};
use super::health::AgentHealth;
use super::ledger::Ledger;
use super::outcome::{ExportOutcome, RefusalCause};
use super::sdk::AgentMetrics;
use super::transport::Transport;
use super::{Destination, Encoder, Temporality};

/// The wait after a first failure. It doubles with each further one, up to the length of an
/// interval.
const FIRST_BACKOFF: Duration = Duration::from_millis(200);

/// Bounds on that longest wait. A short interval must not flood a receiver that is down, and a long
/// one must not leave its recovery unnoticed.
const BACKOFF_CAP_AT_LEAST: Duration = Duration::from_secs(1);
const BACKOFF_CAP_AT_MOST: Duration = Duration::from_secs(30);

/// A longer `Retry-After` is most likely a mistake.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// How many failures to put up with once the agent is stopping.
const LAST_ATTEMPTS: u32 = 3;

pub struct Pusher {
    destination: Destination,
    transport: Transport,
    encoder: Arc<Encoder>,
    agent_metrics: AgentMetrics,
    longest_backoff: Duration,
    ledger: RefCell<Ledger>,
    /// Signalled by each interval, and by `close`.
    wakeup: Notify,
    closing: Cell<bool>,
    has_logged_too_large: Cell<bool>,
}

/// What one pass over the ledger leaves for the next.
struct DeliveryState {
    batcher: Batcher,
    /// Batches that are checked out, with the next one at the end. They go before any others.
    waiting: Vec<Batch>,
    /// The SDK forgets deltas as it collects them, so those that were not accepted wait here.
    own_deltas: Option<Batch>,
    /// How many requests have failed in a row.
    failures: u32,
    failures_while_closing: u32,
    /// What the log last said, so that it is not said every interval.
    reported: Option<String>,
    /// Whether a request was refused in the last pass that had something to send.
    refused: bool,
}

/// Why some of a batch was not sent. The variants are those of [`ExportOutcome`].
enum NotSent {
    Failed { cause: String, retry_after: Option<Duration> },
    Refused { cause: String, fault: RefusalCause },
}

impl Pusher {
    /// `backlog` is the most workloads, ended ones included, to keep for the receiver.
    pub fn new(
        destination: Destination,
        encoder: Arc<Encoder>,
        interval: Duration,
        backlog: usize,
    ) -> Result<Self> {
        Ok(Self {
            transport: Transport::new(destination.clone())?,
            agent_metrics: AgentMetrics::new(&encoder),
            ledger: Ledger::new(encoder.temporality, backlog, encoder.culprits).into(),
            longest_backoff: interval.clamp(BACKOFF_CAP_AT_LEAST, BACKOFF_CAP_AT_MOST),
            destination,
            encoder,
            wakeup: Notify::new(),
            closing: Cell::new(false),
            has_logged_too_large: Cell::new(false),
        })
    }

    /// Adds an interval to the ledger. It never waits, whatever state the receiver is in.
    pub fn absorb(&self, interval: &Interval) {
        let mut ledger = self.ledger.borrow_mut();
        ledger.absorb(interval);
        let mut health = self.agent_metrics.health();
        health.collector.clone_from(&interval.health);
        if health.backlog_overflows == 0 && ledger.overflowed() != 0 {
            warn!("the export backlog is full; further workloads are exported as `overflow`");
        }
        health.backlog_overflows = ledger.overflowed();
        self.wakeup.notify_one();
    }

    pub fn health(&self) -> MutexGuard<'_, AgentHealth> {
        self.agent_metrics.health()
    }

    /// Makes `deliver` return once the ledger is empty. Returns how long to give it.
    pub fn close(&self) -> Duration {
        self.closing.set(true);
        self.wakeup.notify_one();
        self.destination.timeout
    }

    /// Sends each interval's changes until `close`. Fails if the last could not be sent.
    pub async fn deliver(&self) -> Result<()> {
        info!("exporting to {}", self.destination.shown());
        let mut state = DeliveryState {
            batcher: Batcher::new(self.destination.limit),
            waiting: Vec::new(),
            own_deltas: None,
            failures: 0,
            failures_while_closing: 0,
            reported: None,
            refused: false,
        };
        loop {
            if !self.closing.get() {
                self.wakeup.notified().await;
            }
            let is_last_pass = self.closing.get();
            self.pass(&mut state).await?;
            self.send_own_metrics(&mut state).await;
            state.batcher.end_pass();
            if is_last_pass || (self.closing.get() && self.ledger.borrow().due() == 0) {
                if state.refused {
                    bail!("the last figures were refused");
                }
                return Ok(());
            }
        }
    }

    /// Sends as many workloads as are due now. Those that fall due meanwhile must wait,
    /// or a slow receiver would never get the agent's health.
    async fn pass(&self, state: &mut DeliveryState) -> Result<()> {
        let checked_out: usize = state.waiting.iter().map(|batch| batch.exports.len()).sum();
        let mut workloads_left = checked_out + self.ledger.borrow().due();
        if workloads_left != 0 {
            state.refused = false;
        }
        let is_delta = self.encoder.temporality == Temporality::Delta;
        loop {
            let next = || {
                state.batcher.check_out(
                    &mut self.ledger.borrow_mut(),
                    &self.encoder,
                    workloads_left,
                )
            };
            let Some(mut batch) = state.waiting.pop().or_else(next) else { return Ok(()) };
            match self.send(state, &mut batch).await {
                Ok(()) => {
                    workloads_left -= batch.exports.len();
                    let mut ledger = self.ledger.borrow_mut();
                    for export in &batch.exports {
                        ledger.confirm(export);
                    }
                }
                Err(NotSent::Refused { cause, fault }) => {
                    self.agent_metrics.health().refused += 1;
                    self.report(state, &format!("refused an export: {cause}"));
                    state.refused = true;
                    let has_deltas_in_doubt = is_delta && batch.in_doubt;
                    if has_deltas_in_doubt && fault == RefusalCause::Access {
                        // Every request would be refused, so the batch blocks nothing by waiting as
                        // it is.
                        state.waiting.push(batch);
                        return Ok(());
                    }
                    // Deltas in doubt are given up like invalid ones. They might count twice if
                    // they were merged with later ones, and might block the rest if they were kept.
                    let is_invalid = has_deltas_in_doubt || fault == RefusalCause::Data;
                    workloads_left -= batch.exports.len();
                    let mut ledger = self.ledger.borrow_mut();
                    for export in batch.exports {
                        if ledger.defer(export, is_invalid) {
                            self.agent_metrics.health().abandoned += 1;
                        }
                    }
                }
                Err(NotSent::Failed { cause, retry_after }) => {
                    self.agent_metrics.health().failed += 1;
                    self.report(state, &format!("cannot be reached or is busy: {cause}"));
                    state.waiting.push(Batch { in_doubt: true, ..batch });
                    if !is_delta {
                        // Newer totals are harmless even if the receiver did store these.
                        self.return_to_ledger(&mut state.waiting);
                    }
                    self.back_off(state, retry_after).await?;
                }
            }
        }
    }

    /// Puts the batches' workloads back at the front of the ledger's queue, in their order.
    fn return_to_ledger(&self, batches: &mut Vec<Batch>) {
        let mut ledger = self.ledger.borrow_mut();
        for batch in batches.drain(..) {
            for export in batch.exports.into_iter().rev() {
                ledger.retry(export);
            }
        }
    }

    /// Sends the agent's own metrics, after any of its deltas that are unsent. If those fail again
    /// while the workloads' are accepted, the fault is in them, and they are given up so as not to
    /// block the rest.
    async fn send_own_metrics(&self, state: &mut DeliveryState) {
        if let Some(mut batch) = state.own_deltas.take()
            && self.send(state, &mut batch).await.is_err()
            && state.refused
        {
            state.own_deltas = Some(batch);
            return;
        }
        let Some(request) = self.agent_metrics.request().await else { return };
        let mut batch = Batch::new(request, Vec::new());
        if let Err(NotSent::Failed { cause, .. } | NotSent::Refused { cause, .. }) =
            self.send(state, &mut batch).await
        {
            debug!("the agent's own metrics: {}", self.destination.redact(&cause));
            if self.encoder.temporality == Temporality::Delta {
                state.own_deltas = Some(batch);
            }
        }
    }

    /// Sends the batch's requests, and halves any that is too large until it is not.
    async fn send(&self, state: &mut DeliveryState, batch: &mut Batch) -> Result<(), NotSent> {
        let has_workloads = !batch.exports.is_empty();
        while let Some(request) = batch.requests.last() {
            if state.batcher.allows(request) {
                match self.transport.send(request).await {
                    ExportOutcome::Accepted { rejected, message } => {
                        if has_workloads {
                            self.count_accepted(state, rejected, &message);
                        }
                        batch.requests.pop();
                        batch.in_doubt = true;
                        continue;
                    }
                    ExportOutcome::Failed { cause, retry_after } => {
                        return Err(NotSent::Failed { cause, retry_after });
                    }
                    ExportOutcome::Refused { cause, fault } => {
                        return Err(NotSent::Refused { cause, fault });
                    }
                    ExportOutcome::TooLarge { cause } => {
                        state.batcher.shrink_below(request);
                        self.count_too_large(has_workloads, &cause);
                    }
                }
            }
            if !batch.halve(&mut state.waiting) {
                self.count_dropped_point();
            }
        }
        Ok(())
    }

    fn count_too_large(&self, has_workloads: bool, cause: &str) {
        if has_workloads {
            self.agent_metrics.health().refused += 1;
        }
        if !self.has_logged_too_large.replace(true) {
            let receiver = self.destination.shown();
            let cause = self.destination.redact(cause);
            info!(
                "{receiver} wants smaller requests ({cause}), and gets them; --otlp-max-bytes or \
                 --otlp-max-points would save it the refusals"
            );
        }
    }

    fn count_dropped_point(&self) {
        let mut health = self.agent_metrics.health();
        if health.oversized_points == 0 {
            warn!("dropping data points that are too large for a request even by themselves");
        }
        health.oversized_points += 1;
    }

    /// Waits for as long as the receiver asked, and longer with each failure in a row.
    async fn back_off(&self, state: &mut DeliveryState, asked: Option<Duration>) -> Result<()> {
        if self.closing.get() {
            state.failures_while_closing += 1;
        }
        if state.failures_while_closing >= LAST_ATTEMPTS {
            bail!("the last figures could not be delivered");
        }
        let failures =
            if self.closing.get() { state.failures_while_closing } else { state.failures };
        let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(failures));
        // The jitter keeps many agents from retrying at the same moment.
        let jitter = 0.5 + fastrand::f64() / 2.0;
        let backoff = backoff.min(self.longest_backoff).mul_f64(jitter);
        state.failures = state.failures.saturating_add(1);

        let now = Instant::now();
        let was_closing = self.closing.get();
        let until_closed = async {
            while was_closing || !self.closing.get() {
                self.wakeup.notified().await;
            }
        };
        // Stopping cuts our own backoff short, but not the receiver's.
        let _ = timeout(backoff, until_closed).await;
        sleep_until(now + asked.unwrap_or_default().min(LONGEST_RETRY_AFTER)).await;
        // The wait may have swallowed the wakeup for an interval.
        self.wakeup.notify_one();
        Ok(())
    }

    fn count_accepted(&self, state: &mut DeliveryState, rejected: u64, message: &str) {
        let mut health = self.agent_metrics.health();
        health.accepted += 1;
        health.rejected_points += rejected;
        state.failures = 0;
        if rejected != 0 {
            self.report(state, &format!("rejected some data points: {message}"));
        } else if !message.is_empty() {
            self.report(state, &format!("warns: {message}"));
        } else if !state.refused && state.reported.take().is_some() {
            info!("{} accepts exports again", self.destination.shown());
        }
    }

    /// Logs a problem with the receiver, unless it is the one that was logged last.
    fn report(&self, state: &mut DeliveryState, problem: &str) {
        let line = format!("{} {}", self.destination.shown(), self.destination.redact(problem));
        if state.reported.as_ref() != Some(&line) {
            warn!("{line}");
            state.reported = Some(line);
        }
    }
}
