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
use super::sdk::Instruments;
use super::transport::Transport;
use super::{Destination, Encoder, Temporality};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);

/// A longer `Retry-After` is most likely a mistake.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// How many failures to put up with once the agent is stopping.
const LAST_ATTEMPTS: u32 = 3;

pub struct Pusher {
    destination: Destination,
    transport: Transport,
    encoder: Arc<Encoder>,
    sdk: Instruments,
    longest_backoff: Duration,
    ledger: RefCell<Ledger>,
    /// Signalled by each interval, and by `close`.
    wakeup: Notify,
    closing: Cell<bool>,
    has_halved: Cell<bool>,
}

/// What one pass over the ledger leaves for the next.
struct Progress {
    batcher: Batcher,
    /// Batches that are checked out, from the last to the first. They go before any others.
    waiting: Vec<Batch>,
    /// The SDK forgets deltas as it collects them, so those that were not accepted wait here.
    own_deltas: Option<Batch>,
    /// How many requests have failed in a row.
    failures: u32,
    failures_while_closing: u32,
    /// What the log last said, so that it is not said every interval.
    reported: Option<String>,
    /// Whether any request of the last pass that sent any was refused.
    refused: bool,
}

/// Why some of a batch is left. [`ExportOutcome`] explains each.
enum NotSent {
    Failed { cause: String, after: Option<Duration> },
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
            sdk: Instruments::new(&encoder),
            ledger: Ledger::new(encoder.temporality, backlog, encoder.culprits).into(),
            longest_backoff: interval.clamp(Duration::from_secs(1), Duration::from_secs(30)),
            destination,
            encoder,
            wakeup: Notify::new(),
            closing: Cell::new(false),
            has_halved: Cell::new(false),
        })
    }

    /// Never waits, whatever state the receiver is in.
    pub fn absorb(&self, interval: &Interval) {
        let mut ledger = self.ledger.borrow_mut();
        ledger.absorb(interval);
        let mut health = self.sdk.health();
        health.collector.clone_from(&interval.health);
        if health.backlog_overflows == 0 && ledger.overflowed() != 0 {
            warn!("the export backlog is full; further workloads are exported as `overflow`");
        }
        health.backlog_overflows = ledger.overflowed();
        self.wakeup.notify_one();
    }

    pub fn health(&self) -> MutexGuard<'_, AgentHealth> {
        self.sdk.health()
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
        let mut state = Progress {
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
            let last = self.closing.get();
            self.pass(&mut state).await?;
            self.send_own_metrics(&mut state).await;
            state.batcher.end_pass();
            if last || (self.closing.get() && self.ledger.borrow().due() == 0) {
                if state.refused {
                    bail!("the last figures were refused");
                }
                return Ok(());
            }
        }
    }

    /// Sends as many workloads as are due now. Those that fall due meanwhile must wait,
    /// or a slow receiver would never get the agent's health.
    async fn pass(&self, state: &mut Progress) -> Result<()> {
        let held: usize = state.waiting.iter().map(|batch| batch.exports.len()).sum();
        let mut left = held + self.ledger.borrow().due();
        state.refused &= left == 0;
        let is_delta = self.encoder.temporality == Temporality::Delta;
        loop {
            let next =
                || state.batcher.check_out(&mut self.ledger.borrow_mut(), &self.encoder, left);
            let Some(mut batch) = state.waiting.pop().or_else(next) else { return Ok(()) };
            match self.send(state, &mut batch).await {
                Ok(()) => {
                    left -= batch.exports.len();
                    let mut ledger = self.ledger.borrow_mut();
                    batch.exports.iter().for_each(|export| ledger.confirm(export));
                }
                Err(NotSent::Refused { cause, fault }) => {
                    self.sdk.health().refused += 1;
                    self.report(state, &format!("refused an export: {cause}"));
                    state.refused = true;
                    if is_delta && batch.in_doubt && fault == RefusalCause::Access {
                        state.waiting.push(batch);
                        return Ok(());
                    }
                    // Merged, deltas in doubt might count twice. Kept, they might block the rest.
                    let invalid = (is_delta && batch.in_doubt) || fault == RefusalCause::Data;
                    left -= batch.exports.len();
                    let mut ledger = self.ledger.borrow_mut();
                    for export in batch.exports {
                        self.sdk.health().abandoned += u64::from(ledger.defer(export, invalid));
                    }
                }
                Err(NotSent::Failed { cause, after }) => {
                    self.sdk.health().failed += 1;
                    self.report(state, &format!("cannot be reached or is busy: {cause}"));
                    state.waiting.push(Batch { in_doubt: true, ..batch });
                    // Newer totals are harmless even if the receiver did store these.
                    if !is_delta {
                        let exports =
                            state.waiting.drain(..).flat_map(|it| it.exports.into_iter().rev());
                        exports.for_each(|export| self.ledger.borrow_mut().retry(export));
                    }
                    self.back_off(state, after).await?;
                }
            }
        }
    }

    /// Unsent deltas go first. If they fail again while the workloads' do not, the fault is their
    /// own, and they are given up so as not to block the rest.
    async fn send_own_metrics(&self, state: &mut Progress) {
        if let Some(mut batch) = state.own_deltas.take()
            && self.send(state, &mut batch).await.is_err()
            && state.refused
        {
            state.own_deltas = Some(batch);
            return;
        }
        let Some(request) = self.sdk.request().await else { return };
        let mut batch = Batch::new(request, Vec::new());
        if let Err(NotSent::Failed { cause, .. } | NotSent::Refused { cause, .. }) =
            self.send(state, &mut batch).await
        {
            debug!("the agent's own metrics: {}", self.destination.redact(&cause));
            state.own_deltas =
                Some(batch).filter(|_| self.encoder.temporality == Temporality::Delta);
        }
    }

    /// Sends the batch's requests, and halves any that is too large until it is not.
    async fn send(&self, state: &mut Progress, batch: &mut Batch) -> Result<(), NotSent> {
        let has_workloads = !batch.exports.is_empty();
        while let Some(request) = batch.requests.last() {
            if state.batcher.allows(request) {
                match self.transport.send(request).await {
                    ExportOutcome::Accepted { rejected, message } => {
                        if has_workloads {
                            self.accepted(state, rejected, &message);
                        }
                        batch.requests.pop();
                        batch.in_doubt = true;
                        continue;
                    }
                    ExportOutcome::Failed { cause, after } => {
                        return Err(NotSent::Failed { cause, after });
                    }
                    ExportOutcome::Refused { cause, fault } => {
                        return Err(NotSent::Refused { cause, fault });
                    }
                    ExportOutcome::TooLarge { cause } => {
                        state.batcher.was_too_large(request);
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
        self.sdk.health().refused += u64::from(has_workloads);
        if !self.has_halved.replace(true) {
            let (receiver, cause) = (self.destination.shown(), self.destination.redact(cause));
            info!(
                "{receiver} wants smaller requests ({cause}), and gets them; --otlp-max-bytes or \
                 --otlp-max-points would save it the refusals"
            );
        }
    }

    fn count_dropped_point(&self) {
        let mut health = self.sdk.health();
        if health.oversized_points == 0 {
            warn!("dropping data points that are too large for a request even by themselves");
        }
        health.oversized_points += 1;
    }

    /// Waits for as long as the receiver asked, and longer with each failure in a row.
    async fn back_off(&self, state: &mut Progress, asked: Option<Duration>) -> Result<()> {
        state.failures_while_closing += u32::from(self.closing.get());
        if state.failures_while_closing >= LAST_ATTEMPTS {
            bail!("the last figures could not be delivered");
        }
        let failures =
            if self.closing.get() { state.failures_while_closing } else { state.failures };
        let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(failures));
        let backoff = backoff.min(self.longest_backoff).mul_f64(0.5 + fastrand::f64() / 2.0);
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

    fn accepted(&self, state: &mut Progress, rejected: u64, message: &str) {
        let mut health = self.sdk.health();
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

    fn report(&self, state: &mut Progress, problem: &str) {
        let line = format!("{} {}", self.destination.shown(), self.destination.redact(problem));
        if state.reported.as_ref() != Some(&line) {
            warn!("{line}");
            state.reported = Some(line);
        }
    }
}
