//! An OTLP receiver on loopback that keeps all it is sent, and misbehaves on request.

mod store;
mod wire;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use http::HeaderMap;
use tokio::sync::oneshot;

pub use self::store::{Resource, Sample, Store};
use crate::wait_until;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
}

/// How the receiver answers each request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mood {
    #[default]
    Accept,
    /// Accepts, after a while.
    Slow(Duration),
    /// Stores the request and never answers.
    Hang,
    /// Closes each connection unanswered.
    Down,
    /// Answers with an error that may be retried, and with the seconds to wait, if any.
    Busy(Option<u64>),
    /// Answers with a final error, which quotes the request's headers.
    Refuse,
    /// Answers with a final error that may be about this one request.
    Unprocessable,
    /// Stores nothing, and answers HTTP with a page and 200.
    LoginPage,
    /// Accepts, but says that it rejected this many points.
    Partial(i64),
}

pub struct Request {
    pub at: Instant,
    pub mood: Mood,
    pub path: String,
    pub headers: HeaderMap,
    /// The size of the body, after decompression.
    pub bytes: usize,
    pub points: usize,
    pub is_too_large: bool,
    /// Whether it has workloads' data, and not the agent's own.
    pub has_workloads: bool,
}

#[derive(Default)]
pub struct State {
    pub mood: Mood,
    /// A request with more points or bytes than these is refused, whatever the mood.
    pub most_points: Option<usize>,
    pub most_bytes: Option<usize>,
    pub requests: Vec<Request>,
    pub store: Store,
}

pub struct Receiver {
    pub address: SocketAddr,
    protocol: Protocol,
    state: Arc<Mutex<State>>,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Receiver {
    pub fn start(protocol: Protocol) -> Result<Self> {
        Self::listen(protocol, "127.0.0.1:0".parse()?, None)
    }

    pub fn listen(
        protocol: Protocol,
        at: SocketAddr,
        tls: Option<rustls::ServerConfig>,
    ) -> Result<Self> {
        let listener = std::net::TcpListener::bind(at)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let state = Arc::<Mutex<State>>::default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = oneshot::channel();
        let serve = wire::serve(listener, protocol, tls, state.clone());
        let thread = thread::spawn(move || {
            runtime.spawn(serve);
            let _ = runtime.block_on(stopped);
        });
        Ok(Self { address, protocol, state, server: Some((stop, thread)) })
    }

    /// The agent's flags for exporting here without TLS.
    pub fn flags(&self) -> String {
        format!("--otlp-endpoint http://{} --otlp-protocol {}", self.address, self.protocol.name())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Sets the mood, and waits until `count` more requests with workloads have arrived in it.
    pub fn endure(&self, mood: Mood, count: usize) -> Result<()> {
        let met = || {
            let is_counted = |request: &&Request| request.has_workloads && request.mood == mood;
            self.state().requests.iter().filter(is_counted).count()
        };
        let wanted = met() + count;
        self.state().mood = mood;
        wait_until(&format!("requests in the mood {mood:?}"), || Ok(met() >= wanted))
    }

    pub fn wait_until(&self, what: &str, check: impl Fn(&Store) -> bool) -> Result<()> {
        wait_until(what, || Ok(check(&self.state().store)))
    }
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "http/protobuf",
            Self::Grpc => "grpc",
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            thread.join().unwrap();
        }
    }
}
