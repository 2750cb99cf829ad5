//! What `--listen` serves. Each route reads what the last interval left, so no request
//! causes any collection, and no client can hold more than its one connection.

pub mod json_history;
mod recording;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cgmeter_collect::probe::mono_ns;
use cgmeter_export::{Exposition, GZIP_LEVEL, Pusher};
use cgmeter_model::Interval;
use cgmeter_store::{Block, History, HistoryQuery, Recording};
use flate2::write::GzEncoder;
use http::header::{ACCEPT_ENCODING, ALLOW, CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use log::debug;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{JoinHandle, spawn_local};

use self::recording::ServedRecording;

/// One more closes the oldest, so stalled clients cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 32;

const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// Prometheus sends it, and so do vmagent and the Collector.
const SCRAPER_HEADER: &str = "x-prometheus-scrape-timeout-seconds";

const TEXT: &str = "text/plain; charset=utf-8";

pub struct Server {
    exposition: RefCell<Exposition>,
    history: RefCell<History>,
    recording: Option<ServedRecording>,
    pusher: Option<Rc<Pusher>>,
    /// The agent is healthy until this passes with no interval.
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
            recording: recording.map(ServedRecording::new),
            pusher,
            stalled_after: 3 * interval + Duration::from_secs(5),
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
                Ok((socket, peer)) => connections
                    .push_back(spawn_local(self.clone().serve_connection(socket, peer.ip()))),
                Err(err) => {
                    debug!("cannot accept a connection: {err}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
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
            .max_buf_size(64 << 10)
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
            "/healthz" if self.last_interval_at.borrow().elapsed() < self.stalled_after => {
                plain(StatusCode::OK, "ok\n")
            }
            "/healthz" => plain(StatusCode::SERVICE_UNAVAILABLE, "collection has stalled\n"),
            cgmeter_store::ROUTE | cgmeter_store::JSON_ROUTE => self.history(request),
            cgmeter_store::EXTENT_ROUTE => self.extent().await,
            cgmeter_store::RECORDING_ROUTE => self.page(request).await,
            "/" => plain(
                StatusCode::OK,
                "cgmeter serves /metrics, /healthz, /history and /history/v1\n",
            ),
            _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /history\n"),
        }
    }

    fn history(&self, request: &Request<Incoming>) -> Response<Body> {
        let Ok(query) = request.uri().query().unwrap_or_default().parse::<HistoryQuery>() else {
            return plain(StatusCode::BAD_REQUEST, "expected ?since=SECONDS or ?after=NUMBER\n");
        };
        let history = self.history.borrow();
        match request.uri().path() {
            cgmeter_store::ROUTE => response("application/gzip", history.stream(query)),
            _ => response("application/gzip", gzipped(json_history::pieces(history.replay(query)))),
        }
    }

    async fn extent(&self) -> Response<Body> {
        let mut extent = self.history.borrow().extent();
        if let Some(recording) = &self.recording {
            extent = recording.extent(extent).await;
        }
        response("application/json", std::iter::once(serde_json::json!(extent).to_string().into()))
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
        let accepted = request.headers().get(ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
        if !accepted.is_some_and(|list| list.split(',').any(|coding| coding.trim() == "gzip")) {
            return response(FORMAT, page.map(Bytes::from));
        }
        let mut response = response(FORMAT, gzipped(page));
        response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        response
    }
}

/// `[::]` is every address of both families, or of IPv4 on a kernel without IPv6.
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
    socket.listen(128)
}

fn gzipped(pieces: impl Iterator<Item = String>) -> impl Iterator<Item = Bytes> {
    let mut encoder = Some(GzEncoder::new(Vec::new(), GZIP_LEVEL));
    pieces.map(Some).chain([None]).map_while(move |piece| {
        let Some(piece) = piece else { return encoder.take()?.finish().ok().map(Bytes::from) };
        let encoder = encoder.as_mut()?;
        encoder.write_all(piece.as_bytes()).ok()?;
        Some(std::mem::take(encoder.get_mut()).into())
    })
}

fn plain(status: StatusCode, text: &'static str) -> Response<Body> {
    let mut response = response(TEXT, std::iter::once(text.into()));
    *response.status_mut() = status;
    response
}

fn response(
    content_type: &'static str,
    pieces: impl Iterator<Item = Bytes> + 'static,
) -> Response<Body> {
    let mut response = Response::new(Body { pieces: Box::new(pieces), has_yielded: true });
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Made piece by piece, no faster than the client reads.
struct Body {
    pieces: Box<dyn Iterator<Item = Bytes>>,
    has_yielded: bool,
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        // Yielding between pieces lets intervals and exports through, however fast the client.
        self.has_yielded = !self.has_yielded;
        if self.has_yielded {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(self.pieces.next().map(|piece| Ok(Frame::data(piece))))
    }
}
