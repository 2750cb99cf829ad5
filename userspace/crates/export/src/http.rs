//! OTLP over HTTP with protobuf bodies.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::Bytes;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;
use reqwest::{Certificate, Identity, Proxy, Url, redirect};

use super::GZIP_LEVEL;
use super::destination::{Destination, MAX_RESPONSE_BYTES, USER_AGENT};
use super::outcome::{Attempt, ExportOutcome, RefusalCause};
use super::request::WireRequest;

const PROTOBUF: &str = "application/x-protobuf";

/// How a gRPC server that can read HTTP/1 refuses our content type, or that version.
const STATUSES_OF_GRPC_SERVERS: [u16; 3] = [415, 426, 505];

#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    url: Url,
    gzip: bool,
}

impl Http {
    pub fn new(destination: &Destination) -> Result<Self> {
        // A redirected POST becomes a GET, whose success would pass for a delivery.
        let mut builder = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .no_proxy()
            .user_agent(USER_AGENT)
            .default_headers(destination.headers.clone());
        if let Some(socket) = &destination.socket {
            builder = builder.unix_socket(socket.clone());
        }
        if let Some(chosen) = destination.proxy() {
            let mut proxy = Proxy::all(chosen.uri().to_string())?;
            if let Some(credentials) = chosen.basic_auth() {
                proxy = proxy.custom_http_auth(credentials.clone());
            }
            builder = builder.proxy(proxy);
        }
        if let Some(pem) = &destination.tls.authority {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem.text.as_bytes())?);
        } else if destination.url.scheme() == "http" {
            // Plain HTTP must work in an image that has no certificates.
            builder = builder.tls_certs_only([]);
        }
        if let Some((chain, key)) = &destination.tls.identity {
            let both = format!("{}\n{}", chain.text, key.text);
            builder = builder.identity(Identity::from_pem(both.as_bytes())?);
        }
        Ok(Self { client: builder.build()?, url: destination.url.clone(), gzip: destination.gzip })
    }

    pub async fn send(&self, request: WireRequest) -> Attempt {
        match self.post(request.encode_to_vec().into()).await {
            Ok(response) => Attempt {
                outcome: outcome_of(&response, SystemTime::now()),
                may_be_wrong_protocol: is_grpc(&response)
                    || STATUSES_OF_GRPC_SERVERS.contains(&response.status().as_u16()),
            },
            Err(err) => Attempt {
                outcome: ExportOutcome::Failed { cause: format!("{err:#}"), retry_after: None },
                may_be_wrong_protocol: true,
            },
        }
    }

    async fn post(&self, mut body: Bytes) -> Result<Response<Bytes>> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(PROTOBUF));
        if self.gzip {
            let mut encoder = GzEncoder::new(Vec::new(), GZIP_LEVEL);
            encoder.write_all(&body)?;
            body = encoder.finish()?.into();
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        // hyper leaves this out for an empty body, and some servers insist on it.
        headers.insert(CONTENT_LENGTH, body.len().into());
        let request = self.client.post(self.url.clone()).headers(headers).body(body);
        let mut received = request.send().await.map_err(reqwest::Error::without_url)?;

        let mut body = Vec::new();
        while let Some(chunk) = received.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                // The status has said all that matters.
                body.clear();
                break;
            }
        }
        Ok(Response::from(received).map(|_| body.into()))
    }
}

fn is_grpc(response: &Response<Bytes>) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

fn outcome_of(response: &Response<Bytes>, now: SystemTime) -> ExportOutcome {
    let status = response.status();
    let body = response.body().as_ref();
    if status.is_success() {
        return outcome_of_success(response);
    }
    let detail = match tonic_types::Status::decode(body) {
        Ok(status) if !status.message.is_empty() => status.message,
        _ => String::from_utf8_lossy(body).into_owned(),
    };
    let cause = format!("HTTP {status}: {}", detail.trim()).trim_end_matches(": ").to_owned();
    match status.as_u16() {
        429 | 502 | 503 | 504 => {
            ExportOutcome::Failed { cause, retry_after: retry_after(response, now) }
        }
        400 => ExportOutcome::Refused { cause, fault: RefusalCause::Data },
        413 => ExportOutcome::TooLarge { cause },
        300..400 | 401 | 403 | 404 => ExportOutcome::Refused { cause, fault: RefusalCause::Access },
        _ => ExportOutcome::Refused { cause, fault: RefusalCause::Other },
    }
}

/// An HTML page, such as a login form, comes from something in front of the receiver, so nothing
/// was delivered. gRPC gives even its errors the status 200. Other answers that are not OTLP's come
/// from receivers that do store the data.
fn outcome_of_success(response: &Response<Bytes>) -> ExportOutcome {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let content_type = content_type.unwrap_or("no content type");
    let status = response.status();
    let cause = format!("HTTP {status} came with {content_type}, which is no answer of OTLP's");
    // Some frameworks call even an empty answer HTML.
    let is_page = content_type.to_lowercase().contains("html") && !response.body().is_empty();
    if is_page || is_grpc(response) {
        return ExportOutcome::Refused { cause, fault: RefusalCause::Access };
    }
    match ExportMetricsServiceResponse::decode(response.body().clone()) {
        Ok(answer) => answer.into(),
        Err(_) => ExportOutcome::Accepted { rejected: 0, message: cause },
    }
}

fn retry_after(response: &Response<Bytes>, now: SystemTime) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    httpdate::parse_http_date(value).ok()?.duration_since(now).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(status: u16, retry_after: &str) -> ExportOutcome {
        let response = Response::builder().status(status).header(RETRY_AFTER, retry_after);
        outcome_of(&response.body(Bytes::new()).unwrap(), SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn only_the_four_statuses_of_the_specification_are_retried() {
        let retried = |status: &u16| matches!(check(*status, ""), ExportOutcome::Failed { .. });
        assert_eq!((200..600).filter(retried).collect::<Vec<_>>(), [429, 502, 503, 504]);
    }

    #[test]
    fn a_login_page_is_no_delivery() {
        let page = Response::builder().header(CONTENT_TYPE, "text/html; charset=utf-8");
        let outcome = outcome_of_success(&page.body("<form>".into()).unwrap());
        assert!(
            matches!(outcome, ExportOutcome::Refused { cause, .. } if cause.contains("text/html"))
        );
        let empty = Response::builder().header(CONTENT_TYPE, "text/html").body(Bytes::new());
        assert!(matches!(outcome_of_success(&empty.unwrap()), ExportOutcome::Accepted { .. }));
    }

    #[test]
    fn an_answer_in_grpc_is_no_delivery() {
        let answer =
            Response::builder().header(CONTENT_TYPE, "application/grpc").body(Bytes::new());
        assert!(matches!(outcome_of_success(&answer.unwrap()), ExportOutcome::Refused { .. }));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        for (value, seconds) in
            [("7", Some(7)), ("Thu, 01 Jan 1970 00:01:00 GMT", Some(60)), ("soon", None)]
        {
            let cause = "HTTP 429 Too Many Requests".to_owned();
            let retry_after = seconds.map(Duration::from_secs);
            assert_eq!(check(429, value), ExportOutcome::Failed { cause, retry_after });
        }
    }
}
