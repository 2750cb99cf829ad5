//! A connection whose request has arrived. We read the request's head before hyper does, because what
//! it asks for decides which thread answers it.

use std::convert::Infallible;
use std::io::{self, Cursor};
use std::time::Duration;

use http::header::{ALLOW, AUTHORIZATION};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::body::{Body, plain};

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that is buffered of a request, or of an answer that the client has yet to read.
const MOST_BUFFERED_BYTES: usize = 64 << 10;

/// Most heads arrive in one read of this size.
const USUAL_HEAD_BYTES: usize = 1024;

/// As many as hyper accepts.
const MOST_HEADERS: usize = 100;

/// This header marks a scraper. Prometheus sends it, and so do vmagent and the Collector.
const SCRAPER_HEADER: &str = "x-prometheus-scrape-timeout-seconds";

/// It belongs to no runtime, so any thread can answer it.
pub struct Arrival {
    socket: std::net::TcpStream,
    /// What has been read from the socket.
    received: Vec<u8>,
}

/// What is needed of a request to decide who answers it. A malformed request has the default.
#[derive(Default)]
pub struct Head {
    pub path: String,
    /// It is empty if the request has no such header.
    pub authorization: String,
    pub is_from_scraper: bool,
}

impl Arrival {
    pub async fn read(mut socket: TcpStream) -> io::Result<(Self, Head)> {
        let mut received = Vec::with_capacity(USUAL_HEAD_BYTES);
        let read_head = async {
            loop {
                if socket.read_buf(&mut received).await? == 0 {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
                }
                if let Some(head) = Head::parse(&received) {
                    return Ok(head);
                }
            }
        };
        let head = tokio::time::timeout(HEAD_TIMEOUT, read_head).await??;
        Ok((Self { socket: socket.into_std()?, received }, head))
    }

    /// Sends what `respond` makes of the request, and closes the connection.
    pub async fn answer(self, respond: impl AsyncFn(&Request<Incoming>) -> Response<Body>) {
        let Ok(mut socket) = TcpStream::from_std(self.socket) else { return };
        let (rest, output) = socket.split();
        let stream = tokio::io::join(Cursor::new(self.received).chain(rest), output);
        let respond = &respond;
        let service = service_fn(|request: Request<Incoming>| async move {
            let only_reads = [Method::GET, Method::HEAD].contains(request.method());
            Ok::<_, Infallible>(if only_reads { respond(&request).await } else { read_only() })
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .keep_alive(false)
            .max_buf_size(MOST_BUFFERED_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        // A client that fails is not worth a line in the log.
        let _ = connection.await;
    }
}

impl Head {
    /// `None` if more of it is to come.
    fn parse(received: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(received) {
            Ok(httparse::Status::Complete(_)) => {}
            Ok(httparse::Status::Partial) if received.len() < MOST_BUFFERED_BYTES => return None,
            // hyper tells the client what is wrong.
            _ => return Some(Self::default()),
        }
        let header = |name: &str| {
            let found =
                request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| String::from_utf8_lossy(header.value).into_owned())
        };
        let uri = request.path.and_then(|target| target.parse::<Uri>().ok()).unwrap_or_default();
        Some(Self {
            path: uri.path().to_owned(),
            authorization: header(AUTHORIZATION.as_str()).unwrap_or_default(),
            is_from_scraper: header(SCRAPER_HEADER).is_some(),
        })
    }
}

fn read_only() -> Response<Body> {
    let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, "everything here is read-only\n");
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
