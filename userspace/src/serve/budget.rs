//! Holds the work that is done for some clients to a share of one CPU. The work is timed by its
//! thread's CPU clock, so making an answer, compressing it and sending it all count.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use cgmeter_collect::stopwatch::thread_cpu_time;
use tokio::time::{Instant, sleep, timeout_at};

/// How long a connection may last, not counting the time for which we slow it down.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// An answer runs for this much CPU time before it may have to rest, so a brief one never does.
const STEP: Duration = Duration::from_millis(50);

/// Long answers are slowed down once the savings are below this. It is left for brief answers, such
/// as those to `top`.
const RESERVE: Duration = Duration::from_millis(200);

/// The part of the share that slowed answers get together. The rest refills the reserve.
const SLOWED_PART: f64 = 0.8;

/// CPU time is earned at a steady rate. What is not spent is saved, up to a limit.
pub struct Budget {
    /// The share of one CPU that is earned.
    share: f64,
    most_savings: Duration,
    /// When the savings will be at their limit again, if nothing more is spent.
    full_at: Mutex<Instant>,
    /// Answers rest one after another, so that many get no more than one would.
    turn_to_rest: tokio::sync::Mutex<()>,
}

impl Budget {
    pub fn new(share: f64, most_savings: Duration) -> Self {
        Self { share, most_savings, full_at: Instant::now().into(), turn_to_rest: ().into() }
    }

    pub fn is_full(&self) -> bool {
        self.time_to_save(self.most_savings).is_zero()
    }

    /// How long it will take to earn what was spent beyond the savings. It is zero if nothing was.
    pub fn time_in_debt(&self) -> Duration {
        self.time_to_save(Duration::ZERO)
    }

    pub async fn wait_out_debt(&self) {
        while let debt = self.time_in_debt()
            && !debt.is_zero()
        {
            sleep(debt).await;
        }
    }

    pub fn spend(&self, cpu_time: Duration) {
        let mut full_at = self.full_at();
        *full_at = full_at.max(Instant::now()) + cpu_time.div_f64(self.share);
    }

    /// Runs `work`, and returns its result with the CPU time that was spent on it.
    pub fn spend_on<T>(&self, work: impl FnOnce() -> T) -> (T, Duration) {
        let began = thread_cpu_time();
        let result = work();
        let cpu_time = thread_cpu_time().saturating_sub(began);
        self.spend(cpu_time);
        (result, cpu_time)
    }

    /// Runs a connection until it ends or times out, with rests while the savings are low.
    pub async fn pace(&self, connection: impl Future<Output = ()>) {
        let mut connection = pin!(connection);
        let mut deadline = Instant::now() + CONNECTION_TIMEOUT;
        loop {
            let mut spent = Duration::ZERO;
            let step = poll_fn(|context| {
                let (progress, cpu_time) = self.spend_on(|| connection.as_mut().poll(context));
                spent += cpu_time;
                let has_ended = progress.is_ready();
                if has_ended || spent >= STEP { Poll::Ready(has_ended) } else { Poll::Pending }
            });
            let Ok(false) = timeout_at(deadline, step).await else { return };
            let began = Instant::now();
            self.rest_after(spent).await;
            deadline += began.elapsed();
        }
    }

    async fn rest_after(&self, spent: Duration) {
        if self.time_to_save(RESERVE).is_zero() {
            tokio::task::yield_now().await;
        } else {
            let _turn = self.turn_to_rest.lock().await;
            sleep(spent.div_f64(SLOWED_PART * self.share)).await;
        }
    }

    fn time_to_save(&self, savings: Duration) -> Duration {
        let until_full = self.full_at().saturating_duration_since(Instant::now());
        until_full.saturating_sub(self.most_savings.saturating_sub(savings).div_f64(self.share))
    }

    fn full_at(&self) -> MutexGuard<'_, Instant> {
        self.full_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
