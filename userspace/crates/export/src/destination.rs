//! Where OTLP goes, and how.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderMap;
use reqwest::Url;

use super::certificates::TlsFiles;
use super::request::RequestSize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Protocol {
    #[value(name = "http/protobuf")]
    Http,
    Grpc,
}

#[derive(Clone)]
pub struct Destination {
    pub protocol: Protocol,
    /// The receiver's URL. For HTTP it has the whole path.
    pub url: Url,
    /// The Unix socket to connect to, in place of the URL's host.
    pub socket: Option<PathBuf>,
    pub limit: RequestSize,
    pub headers: HeaderMap,
    pub gzip: bool,
    pub timeout: Duration,
    pub tls: TlsFiles,
}

pub const USER_AGENT: &str = concat!("cgmeter/", env!("CARGO_PKG_VERSION"));

/// The specification asks clients to bound responses, and suggests this.
pub const MAX_RESPONSE_BYTES: usize = 4 << 20;

/// A receiver's message is cut to this length, so that a whole page does not end up in the log.
const MAX_LOGGED_BYTES: usize = 400;

const METRICS_PATH: &str = "/v1/metrics";

impl Destination {
    /// Turns a receiver's base URL into the one for HTTP, unless it is that already.
    pub fn add_metrics_path(url: &mut Url) {
        let base = url.path().trim_end_matches('/');
        let base = base.strip_suffix(METRICS_PATH).unwrap_or(base);
        url.set_path(&format!("{base}{METRICS_PATH}"));
    }

    /// The URL without the parts that can hold a secret.
    pub fn shown(&self) -> String {
        if let Some(socket) = &self.socket {
            return format!("unix://{}", socket.display());
        }
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    /// Makes a receiver's message fit for a log: short, escaped, and free of our header values,
    /// which a receiver may well quote back.
    pub fn redact(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for value in self.headers.values() {
            let value = String::from_utf8_lossy(value.as_bytes());
            // The last word alone is the secret of a `Bearer` or `Basic` value.
            for secret in std::iter::once(&*value).chain(value.rsplit(' ').next()) {
                if !secret.is_empty() {
                    text = text.replace(secret, "[redacted]");
                }
            }
        }
        text.truncate(text.floor_char_boundary(MAX_LOGGED_BYTES));
        cgmeter_model::text::escape_controls(&text).into_owned()
    }
}
