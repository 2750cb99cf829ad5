//! Just enough HTTP/1.1 and gRPC to take an export and answer it in any way.

use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use flate2::read::GzDecoder;
use http::{HeaderMap, HeaderName, Response};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::store::count_points;
use super::{Mood, Protocol, Request, State};

type Shared = Arc<Mutex<State>>;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

enum Answer {
    Success(Vec<u8>),
    Busy(Option<u64>),
    Refusal(String),
    Unprocessable,
    TooLarge,
    LoginPage,
}

pub async fn serve(
    listener: std::net::TcpListener,
    protocol: Protocol,
    tls: Option<rustls::ServerConfig>,
    state: Shared,
) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let tls = tls.clone();
        let state = state.clone();
        tokio::spawn(async move {
            let stream: Box<dyn Stream> = match tls {
                Some(tls) => Box::new(tls.accept(socket).await?),
                None => Box::new(socket),
            };
            match protocol {
                Protocol::Http => serve_http(stream, state).await,
                Protocol::Grpc => serve_grpc(stream, state).await,
            }
        });
    }
}

/// Records a request and decides its answer. An error closes the connection.
async fn handle(
    state: Shared,
    path: String,
    headers: HeaderMap,
    body: &[u8],
    gzip: bool,
) -> Result<Answer> {
    let mut plain = Vec::new();
    if gzip {
        GzDecoder::new(body).read_to_end(&mut plain)?;
    }
    let body = if gzip { &plain } else { body };
    let request = ExportMetricsServiceRequest::decode(body)?;
    let refusal = format!("who sends {headers:?}?");
    let mood = {
        let mut state = state.lock().unwrap();
        let mood = state.mood;
        let bytes = body.len();
        let points = count_points(&request);
        let is_too_large = state.most_points.is_some_and(|most| points > most)
            || state.most_bytes.is_some_and(|most| bytes > most);
        let mut metrics =
            request.resource_metrics.iter().flat_map(|resource| &resource.scope_metrics[0].metrics);
        let has_workloads = metrics.any(|metric| !metric.name.starts_with("cgmeter.agent."));
        state.requests.push(Request {
            at: Instant::now(),
            mood,
            path,
            headers,
            bytes,
            points,
            is_too_large,
            has_workloads,
        });
        if is_too_large {
            return Ok(Answer::TooLarge);
        }
        if matches!(mood, Mood::Accept | Mood::Slow(_) | Mood::Hang | Mood::Partial(_)) {
            state.store.add(request);
        }
        mood
    };
    let mut partial_success = None;
    match mood {
        Mood::Accept => {}
        Mood::Slow(delay) => tokio::time::sleep(delay).await,
        Mood::Hang => std::future::pending().await,
        Mood::Down => bail!("down"),
        Mood::Busy(seconds) => return Ok(Answer::Busy(seconds)),
        Mood::Refuse => return Ok(Answer::Refusal(refusal)),
        Mood::Unprocessable => return Ok(Answer::Unprocessable),
        Mood::LoginPage => return Ok(Answer::LoginPage),
        Mood::Partial(rejected_data_points) => {
            let error_message = "too many series".to_owned();
            partial_success =
                Some(ExportMetricsPartialSuccess { rejected_data_points, error_message });
        }
    }
    Ok(Answer::Success(ExportMetricsServiceResponse { partial_success }.encode_to_vec()))
}

async fn serve_http(mut stream: Box<dyn Stream>, state: Shared) -> Result<()> {
    loop {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await?);
        }
        let mut fields = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut fields);
        request.parse(&head)?;
        let mut headers = HeaderMap::new();
        for field in request.headers.iter() {
            headers.append(HeaderName::try_from(field.name)?, field.value.try_into()?);
        }
        let mut body = vec![0; headers["content-length"].to_str()?.parse()?];
        stream.read_exact(&mut body).await?;

        let gzip = headers.contains_key("content-encoding");
        let path = request.path.context("no path")?.to_owned();
        let (status, body) = match handle(state.clone(), path, headers, &body, gzip).await? {
            Answer::Success(body) => ("200 OK".to_owned(), body),
            Answer::Busy(None) => ("503 Service Unavailable".to_owned(), Vec::new()),
            Answer::Busy(Some(seconds)) => {
                (format!("429 Busy\r\nretry-after: {seconds}"), Vec::new())
            }
            Answer::Refusal(why) => ("401 Unauthorized".to_owned(), why.into()),
            Answer::Unprocessable => ("422 Unprocessable Content".to_owned(), Vec::new()),
            Answer::LoginPage => ("200 OK\r\ncontent-type: text/html".to_owned(), "<form>".into()),
            Answer::TooLarge => ("413 Content Too Large".to_owned(), Vec::new()),
        };
        let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
        stream.flush().await?;
    }
}

async fn serve_grpc(stream: Box<dyn Stream>, state: Shared) -> Result<()> {
    let mut connection = h2::server::handshake(stream).await?;
    let mut calls = tokio::task::JoinSet::new();
    loop {
        tokio::select! {
            call = connection.accept() => {
                let (request, respond) = call.context("closed")??;
                calls.spawn(serve_call(request, respond, state.clone()));
            }
            Some(ended) = calls.join_next() => ended??,
        }
    }
}

async fn serve_call(
    request: http::Request<h2::RecvStream>,
    mut respond: h2::server::SendResponse<Bytes>,
    state: Shared,
) -> Result<()> {
    let (head, mut stream) = request.into_parts();
    let mut frame = Vec::new();
    while let Some(chunk) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(chunk.len())?;
        frame.extend(chunk);
    }
    // A gRPC message follows a byte for compression and four for its length.
    let (prefix, body) = frame.split_at_checked(5).context("a short frame")?;
    // The OpenTelemetry Collector insists on these headers, though other servers do not.
    let has = |name, value| head.headers.get(name).is_some_and(|sent| sent == value);
    ensure!(has("content-type", "application/grpc") && has("te", "trailers"), "not gRPC");
    ensure!(prefix[0] == 0 || has("grpc-encoding", "gzip"), "compressed, but not said to be");
    let path = head.uri.path().to_owned();
    let (status, message) = match handle(state, path, head.headers, body, prefix[0] == 1).await? {
        Answer::Success(message) => (Status::ok(""), Some(message)),
        Answer::Busy(None) => (Status::unavailable("busy"), None),
        Answer::Busy(Some(seconds)) => {
            let details = ErrorDetails::with_retry_info(Some(Duration::from_secs(seconds)));
            (Status::with_error_details(Code::ResourceExhausted, "busy", details), None)
        }
        Answer::Refusal(why) => (Status::unauthenticated(why), None),
        Answer::Unprocessable => (Status::failed_precondition("not now"), None),
        Answer::LoginPage => bail!("gRPC has no pages"),
        Answer::TooLarge => (Status::resource_exhausted("too large"), None),
    };
    let response = Response::builder().header("content-type", "application/grpc").body(())?;
    // The client may have given up by now, which is no fault of the connection's.
    let Ok(mut stream) = respond.send_response(response, false) else { return Ok(()) };
    if let Some(message) = message {
        let length = (message.len() as u32).to_be_bytes();
        stream.send_data([&[0][..], &length, &message].concat().into(), false)?;
    }
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(stream.send_trailers(trailers)?)
}
