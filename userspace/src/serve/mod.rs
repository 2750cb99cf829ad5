//! What `--listen` serves. Each route reads what the last interval left, so no request causes any
//! collection. `/metrics` and `/healthz` are answered here, on the main thread. The history is left to
//! [`readers`].

mod body;
mod budget;
mod connections;
mod gate;
mod history;
pub mod json_history;
mod readers;
mod recording;
mod request;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_access;
#[cfg(test)]
mod tests_of_limits;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{io, iter};

use bytes::Bytes;
use cgmeter_collect::probe::mono_ns;
use cgmeter_export::{Exposition, Pusher};
use cgmeter_model::{Interval, Refusals};
use cgmeter_store::{Block, CHALLENGE_ROUTE, Recording, WrongToken};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use log::debug;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use self::body::{Body, gzipped, not_found, plain, response};
use self::connections::{Client, ClientBudgets, Connections, Group};
pub use self::gate::Gate;
use self::readers::Readers;
use self::request::Arrival;

const METRICS_ROUTE: &str = "/metrics";

/// How often the token's file is read again. A kubelet changes it in place when its Secret changes.
const TOKEN_REREAD_PERIOD: Duration = Duration::from_secs(5);

const LISTEN_BACKLOG: u32 = 128;

/// `accept` fails for as long as the process is out of descriptors, so it is not tried again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// `/healthz` fails once this many intervals and this much more time have passed without one ending.
const STALLED_INTERVALS: u32 = 3;
const STALLED_MARGIN: Duration = Duration::from_secs(5);

pub struct Server {
    exposition: RefCell<Exposition>,
    budgets: ClientBudgets,
    gate: Gate,
    readers: Readers,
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
        gate: Gate,
        interval: Duration,
    ) -> io::Result<Self> {
        Ok(Self {
            exposition: exposition.into(),
            budgets: ClientBudgets::default(),
            gate,
            readers: Readers::start(recording)?,
            pusher,
            stalled_after: STALLED_INTERVALS * interval + STALLED_MARGIN,
            last_interval_at: Instant::now().into(),
        })
    }

    pub fn absorb(&self, interval: &Interval, block: &Block) {
        self.exposition.borrow_mut().absorb(interval, mono_ns());
        self.readers.absorb(block);
        self.last_interval_at.replace(Instant::now());
    }

    pub fn refusals(&self) -> Refusals {
        self.readers.refusals()
    }

    /// Never returns. It must run in a `LocalSet`.
    pub async fn serve(self: Rc<Self>, listener: TcpListener) {
        tokio::join!(self.accept(listener), self.gate.follow_file(TOKEN_REREAD_PERIOD));
    }

    async fn accept(self: &Rc<Self>, listener: TcpListener) {
        let mut connections = Connections::default();
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let serve = |group| self.clone().serve_connection(socket, peer.ip(), group);
                    connections.add(serve).await;
                }
                Err(err) => {
                    debug!("cannot accept a connection: {err}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    async fn serve_connection(
        self: Rc<Self>,
        socket: TcpStream,
        peer: IpAddr,
        group: Rc<Cell<Group>>,
    ) {
        // A client that fails or is too slow is not worth a line in the log.
        let Ok(own_address) = socket.local_addr() else { return };
        let Ok((arrival, head)) = Arrival::read(socket).await else { return };
        if history::ROUTES.contains(&head.path.as_str()) {
            // A reader stays on this thread only if it is refused.
            group.set(Group::Refused);
            match self.gate.check(&head.authorization, own_address) {
                Ok(access) => self.readers.take(arrival, access).await,
                Err(WrongToken) => self.readers.refuse_wrong_token(arrival).await,
            }
            return;
        }
        let wants_metrics = head.path == METRICS_ROUTE;
        let client = Client { address: peer, wants_metrics, is_scraper: head.is_from_scraper };
        group.set(Group::Of(client));
        // These routes are never refused. A client that loops on one is slowed down.
        let budget = self.budgets.of(client);
        budget.wait_out_debt().await;
        budget.pace(arrival.answer(async |request| self.respond(request, client))).await;
    }

    fn respond(&self, request: &Request<Incoming>, client: Client) -> Response<Body> {
        match request.uri().path() {
            METRICS_ROUTE => self.metrics(request, client),
            "/healthz" => self.health(),
            CHALLENGE_ROUTE => self.challenge(),
            "/" => plain(
                StatusCode::OK,
                "cgmeter serves /metrics, /healthz, /history and /history/v1\n",
            ),
            _ => not_found(),
        }
    }

    fn health(&self) -> Response<Body> {
        if self.last_interval_at.borrow().elapsed() < self.stalled_after {
            plain(StatusCode::OK, "ok\n")
        } else {
            plain(StatusCode::SERVICE_UNAVAILABLE, "collection has stalled\n")
        }
    }

    fn challenge(&self) -> Response<Body> {
        match self.gate.challenge() {
            Some(challenge) => response("text/plain", iter::once(challenge.to_owned().into())),
            None => plain(StatusCode::NOT_FOUND, "this agent runs without --token-file\n"),
        }
    }

    fn metrics(&self, request: &Request<Incoming>, client: Client) -> Response<Body> {
        const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
        let pushed = self.pusher.as_ref().map(|pusher| pusher.health());
        let scraper = client.is_scraper.then_some(client.address);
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
