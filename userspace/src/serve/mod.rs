//! What `--listen` serves. Each route reads what the last interval left, so no request
//! causes any collection, and no client can hold more than its one connection.

mod body;
pub mod json_history;
mod recording;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cgmeter_collect::probe::mono_ns;
use cgmeter_export::{Exposition, Pusher};
use cgmeter_model::Interval;
use cgmeter_store::{Block, History, HistoryQuery, Recording};
use http::header::{ACCEPT_ENCODING, ALLOW, CONTENT_ENCODING};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use log::debug;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{JoinHandle, spawn_local};

use self::body::{Body, gzipped, plain, response};
use self::json_history::JsonHistory;
use self::recording::ServedRecording;

/// A connection beyond this many closes the oldest, so stalled clients cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 32;

const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// This header marks a scraper. Prometheus sends it, and so do vmagent and the Collector.
const SCRAPER_HEADER: &str = "x-prometheus-scrape-timeout-seconds";

/// The most that is buffered of a request, or of an answer that the client has yet to read.
const MOST_BUFFERED_BYTES: usize = 64 << 10;

const LISTEN_BACKLOG: u32 = 128;

/// `accept` fails for as long as the process is out of descriptors, so it is not tried again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// `/healthz` fails once this many intervals and this much more time have passed without one ending.
const STALLED_INTERVALS: u32 = 3;
const STALLED_MARGIN: Duration = Duration::from_secs(5);

pub struct Server {
    exposition: RefCell<Exposition>,
    history: RefCell<History>,
    json_history: JsonHistory,
    recording: Option<ServedRecording>,
    pusher: Option<Rc<Pusher>>,
    /// The agent is unhealthy once this much time has passed without an interval ending.
    stalled_after: Duration,
    last_interval_at: RefCell<Instant>,
}

impl Server {
    pub fn new(
        exposition: Exposition,
        pusher: Option<Rc<Pusher>>,
        recording: Option<Recording>,
        interval: Duration,
    ) -> Self {
        Self {
            exposition: exposition.into(),
            history: RefCell::default(),
            json_history: JsonHistory::default(),
            recording: recording.map(ServedRecording::new),
            pusher,
            stalled_after: STALLED_INTERVALS * interval + STALLED_MARGIN,
            last_interval_at: Instant::now().into(),
        }
    }

    pub fn absorb(&self, interval: &Interval, block: &Block) {
        self.exposition.borrow_mut().absorb(interval, mono_ns());
        self.history.borrow_mut().push(block);
        self.last_interval_at.replace(Instant::now());
    }

    /// Never returns. It must run in a `LocalSet`.
    pub async fn serve(self: Rc<Self>, listener: TcpListener) {
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let connection = self.clone().serve_connection(socket, peer.ip());
                    connections.push_back(spawn_local(connection));
                }
                Err(err) => {
                    debug!("cannot accept a connection: {err}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
            connections.retain(|connection| !connection.is_finished());
            if connections.len() > MOST_CONNECTIONS
                && let Some(oldest) = connections.pop_front()
            {
                oldest.abort();
                // Its descriptor must be closed before another is opened.
                let _ = oldest.await;
            }
        }
    }

    async fn serve_connection(self: Rc<Self>, socket: TcpStream, peer: IpAddr) {
        let server = &*self;
        let respond =
            |request| async move { Ok::<_, Infallible>(server.respond(&request, peer).await) };
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .keep_alive(false)
            .max_buf_size(MOST_BUFFERED_BYTES)
            .serve_connection(TokioIo::new(socket), service_fn(respond));
        // A client that fails or is too slow is not worth a line in the log.
        let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
    }

    async fn respond(&self, request: &Request<Incoming>, peer: IpAddr) -> Response<Body> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response =
                plain(StatusCode::METHOD_NOT_ALLOWED, "everything here is read-only\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        match request.uri().path() {
            "/metrics" => self.metrics(request, peer),
            "/healthz" => self.health(),
            cgmeter_store::ROUTE | cgmeter_store::JSON_ROUTE => self.history(request).await,
            cgmeter_store::EXTENT_ROUTE => self.extent().await,
            cgmeter_store::RECORDING_ROUTE => self.page(request).await,
            "/" => plain(
                StatusCode::OK,
                "cgmeter serves /metrics, /healthz, /history and /history/v1\n",
            ),
            _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /history\n"),
        }
    }

    fn health(&self) -> Response<Body> {
        if self.last_interval_at.borrow().elapsed() < self.stalled_after {
            plain(StatusCode::OK, "ok\n")
        } else {
            plain(StatusCode::SERVICE_UNAVAILABLE, "collection has stalled\n")
        }
    }

    /// The part of the history that was asked for, as gzip, in the format of the route.
    async fn history(&self, request: &Request<Incoming>) -> Response<Body> {
        const GZIP: &str = "application/gzip";
        let Ok(query) = request.uri().query().unwrap_or_default().parse::<HistoryQuery>() else {
            return plain(StatusCode::BAD_REQUEST, "expected ?since=SECONDS or ?after=NUMBER\n");
        };
        if request.uri().path() == cgmeter_store::JSON_ROUTE {
            let intervals = self.history.borrow().replay(query);
            response(GZIP, gzipped(self.json_history.answer(intervals).await))
        } else {
            response(GZIP, self.history.borrow().stream(query))
        }
    }

    async fn extent(&self) -> Response<Body> {
        let mut extent = self.history.borrow().extent();
        if let Some(recording) = &self.recording {
            extent = recording.extent(extent).await;
        }
        let json = crate::view::Format::Json.encode(&serde_json::json!(extent).to_string());
        response("application/json", std::iter::once(json.into()))
    }

    async fn page(&self, request: &Request<Incoming>) -> Response<Body> {
        let Some(recording) = &self.recording else {
            return plain(StatusCode::NOT_FOUND, "this agent runs without --record\n");
        };
        let Ok(query) = request.uri().query().unwrap_or_default().parse() else {
            return plain(
                StatusCode::BAD_REQUEST,
                "expected ?start=NS&end=NS&file=NUMBER&after=ID\n",
            );
        };
        match recording.page(query).await {
            Some(cbor) => response("application/cbor", std::iter::once(cbor)),
            None => plain(StatusCode::SERVICE_UNAVAILABLE, "the recording cannot be read now\n"),
        }
    }

    fn metrics(&self, request: &Request<Incoming>, peer: IpAddr) -> Response<Body> {
        const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
        let pushed = self.pusher.as_ref().map(|pusher| pusher.health());
        let scraper = request.headers().contains_key(SCRAPER_HEADER).then_some(peer);
        let page = self.exposition.borrow_mut().page(pushed.as_deref(), scraper, mono_ns());
        if !accepts_gzip(request) {
            return response(FORMAT, page.map(Bytes::from));
        }
        let mut response = response(FORMAT, gzipped(page));
        response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        response
    }
}

/// Listens on `address`. `[::]` is every address of both families, or of IPv4 on a kernel without IPv6.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        },
    };
    if address.is_ipv6() {
        // `net.ipv6.bindv6only` may have made the opposite the default.
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

fn accepts_gzip(request: &Request<Incoming>) -> bool {
    let codings = request.headers().get(ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    codings.is_some_and(|codings| codings.split(',').any(|coding| coding.trim() == "gzip"))
}
