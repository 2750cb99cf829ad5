//! Responses whose bodies are made piece by piece.

use std::convert::Infallible;
use std::io::Write;
use std::iter;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use cgmeter_export::GZIP_LEVEL;
use flate2::write::GzEncoder;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use hyper::body::Frame;

/// A body that is made no faster than the client reads it.
pub struct Body {
    pieces: Box<dyn Iterator<Item = Bytes>>,
    /// Whether other tasks have had a turn since the last piece.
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
        if !self.has_yielded {
            self.has_yielded = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.has_yielded = false;
        Poll::Ready(self.pieces.next().map(|piece| Ok(Frame::data(piece))))
    }
}

pub fn response(
    content_type: &'static str,
    pieces: impl Iterator<Item = Bytes> + 'static,
) -> Response<Body> {
    let mut response = Response::new(Body { pieces: Box::new(pieces), has_yielded: true });
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn plain(status: StatusCode, text: &'static str) -> Response<Body> {
    let mut response = response("text/plain; charset=utf-8", iter::once(text.into()));
    *response.status_mut() = status;
    response
}

pub fn not_found() -> Response<Body> {
    plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /history\n")
}

/// Compresses the pieces into one gzip stream, each as it is asked for.
pub fn gzipped(mut pieces: impl Iterator<Item = String>) -> impl Iterator<Item = Bytes> {
    let mut unfinished = Some(GzEncoder::new(Vec::new(), GZIP_LEVEL));
    // The encoder writes to memory, which cannot fail.
    iter::from_fn(move || {
        let encoder = unfinished.as_mut()?;
        let gzip = match pieces.next() {
            Some(piece) => {
                encoder.write_all(piece.as_bytes()).ok()?;
                std::mem::take(encoder.get_mut())
            }
            None => unfinished.take()?.finish().ok()?,
        };
        Some(Bytes::from(gzip))
    })
}
