//! Admits or refuses the readers of the history, and answers them on a thread of their own. So however
//! many there are, a scrape or an export never waits for one.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use cgmeter_model::Refusals;
use cgmeter_store::{Access, Block, Recording};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::body::plain;
use super::budget::Budget;
use super::history::ServedHistory;
use super::request::Arrival;

/// The share of one CPU that each lane may take. Both together leave the agent under a quarter.
const SHARE: f64 = 0.1;

/// This pays for a usual question at full speed.
const MOST_SAVINGS: Duration = Duration::from_secs(1);

/// What each reader is charged for the main thread's work of accepting it and handing it over.
const ARRIVAL_COST: Duration = Duration::from_micros(100);

/// An answer holds an interval or a page in memory for as long as its client takes to read it.
const MOST_ANSWERS: usize = 4;

/// This bounds a lane's descriptors. It includes the readers who wait for an answer or a refusal.
/// Any more crowd the main thread, which then accepts every connection more slowly.
const MOST_CONNECTIONS: usize = 256;

/// How long a reader waits for its turn. No refusal comes sooner, so a client that ignores
/// `Retry-After` gets one each second.
const PATIENCE: Duration = Duration::from_secs(1);

/// The main thread's handle on the readers' thread, which ends when this is dropped.
pub struct Readers {
    messages: mpsc::UnboundedSender<Message>,
    /// Those with the token have a lane of their own, so that nobody else can starve them.
    with_token: Arc<Lane>,
    without_token: Arc<Lane>,
    wrong_tokens: AtomicU64,
}

/// The limits that some readers share, over all of the history's routes.
struct Lane {
    access: Access,
    budget: Arc<Budget>,
    connections: Arc<Semaphore>,
    answers: Semaphore,
    refusals: AtomicU64,
}

/// Their number is bounded: a reader holds a permit, and the thread never blocks.
enum Message {
    Interval(Block),
    Reader(Arrival, Arc<Lane>, OwnedSemaphorePermit),
}

impl Readers {
    pub fn start(recording: Option<Recording>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (messages, inbox) = mpsc::unbounded_channel();
        let run = move || LocalSet::new().block_on(&runtime, take_messages(inbox, recording));
        thread::Builder::new().name("readers".to_owned()).spawn(run)?;
        Ok(Self {
            messages,
            with_token: Lane::new(Access::Full).into(),
            without_token: Lane::new(Access::Public).into(),
            wrong_tokens: 0.into(),
        })
    }

    pub fn absorb(&self, block: &Block) {
        self.send(Message::Interval(block.clone()));
    }

    /// Hands a reader over to the thread, which takes no time. If its lane is full, this refuses it.
    pub async fn take(&self, arrival: Arrival, access: Access) {
        let lane = match access {
            Access::Full => &self.with_token,
            Access::Public => &self.without_token,
        };
        match lane.connections.clone().try_acquire_owned() {
            Ok(permit) => self.send(Message::Reader(arrival, lane.clone(), permit)),
            Err(_) => lane.refuse(arrival, Instant::now() + PATIENCE).await,
        }
    }

    pub async fn refuse_wrong_token(&self, arrival: Arrival) {
        self.wrong_tokens.fetch_add(1, Ordering::Relaxed);
        sleep(PATIENCE).await;
        let refusal = || {
            let text =
                "that is not this agent's token; send the one in its --token-file, or none\n";
            let mut response = plain(StatusCode::UNAUTHORIZED, text);
            let challenge = HeaderValue::from_static(r#"Bearer error="invalid_token""#);
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
            response
        };
        arrival.answer(async |_| refusal()).await;
    }

    pub fn refusals(&self) -> Refusals {
        let of_lane = |lane: &Lane| lane.refusals.load(Ordering::Relaxed);
        Refusals {
            busy: of_lane(&self.with_token) + of_lane(&self.without_token),
            wrong_token: self.wrong_tokens.load(Ordering::Relaxed),
        }
    }

    fn send(&self, message: Message) {
        // The thread runs for as long as there is a sender.
        let _ = self.messages.send(message);
    }
}

async fn take_messages(mut inbox: mpsc::UnboundedReceiver<Message>, recording: Option<Recording>) {
    let history = Rc::new(ServedHistory::new(recording));
    while let Some(message) = inbox.recv().await {
        match message {
            Message::Interval(block) => history.push(&block),
            Message::Reader(arrival, lane, permit) => {
                let history = history.clone();
                spawn_local(async move {
                    lane.serve(arrival, &history).await;
                    drop(permit);
                });
            }
        }
    }
}

impl Lane {
    fn new(access: Access) -> Self {
        Self {
            access,
            budget: Budget::new(SHARE, MOST_SAVINGS).into(),
            connections: Semaphore::new(MOST_CONNECTIONS).into(),
            answers: Semaphore::new(MOST_ANSWERS),
            refusals: 0.into(),
        }
    }

    async fn serve(&self, arrival: Arrival, history: &ServedHistory) {
        self.budget.spend(ARRIVAL_COST);
        let deadline = Instant::now() + PATIENCE;
        let turn = timeout_at(deadline, self.answers.acquire()).await;
        if turn.is_ok() && self.budget.time_in_debt().is_zero() {
            let answer = arrival
                .answer(async |request| history.respond(request, self.access, &self.budget).await);
            self.budget.pace(answer).await;
        } else {
            drop(turn);
            self.budget.pace(self.refuse(arrival, deadline)).await;
        }
    }

    async fn refuse(&self, arrival: Arrival, not_before: Instant) {
        self.refusals.fetch_add(1, Ordering::Relaxed);
        sleep_until(not_before).await;
        let refusal = || {
            let text = "readers of the history have had their share of this agent; try later\n";
            let mut response = plain(StatusCode::TOO_MANY_REQUESTS, text);
            let seconds = self.budget.time_in_debt().as_secs() + 1;
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
            response
        };
        arrival.answer(async |_| refusal()).await;
    }
}
