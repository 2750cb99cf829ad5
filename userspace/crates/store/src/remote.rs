//! The history of an agent that is running. Reading it needs no privileges.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use cgmeter_model::Interval;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, StatusCode, Url, redirect};
use tokio::sync::mpsc;

use super::format::{Decoder, check_version, decompress};
use super::limits::Limits;
use super::recording::Page;
use super::{
    CHALLENGE_ROUTE, Credential, EXTENT_ROUTE, Extent, Followed, JSON_ROUTE, POLL_PERIOD,
    PageQuery, RECORDING_ROUTE, ROUTE, Replay, Store,
};

const NOT_A_HISTORY: &str = "the answer is not a cgmeter agent's history";

/// How long an agent may send nothing.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a whole answer may take. An agent that has used its share of CPU time sends it slowly.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

/// How long to go on repeating one request that the agent refuses as busy.
const BUSY_PATIENCE: Duration = Duration::from_secs(120);
const LEAST_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A longer answer is refused.
const MOST_ANSWER_BYTES: usize = Limits::DEFAULT.packed_bytes();

pub struct RemoteAgent {
    client: reqwest::Client,
    url: Url,
    credential: Credential,
}

/// Makes a URL's query, given how long the request has been put off.
type Query<'a> = &'a (dyn Fn(Duration) -> String + Sync);

impl RemoteAgent {
    pub fn new(url: &Url, credential: &Credential) -> Result<Self> {
        let credential = match credential {
            // On a network, a proof could be overheard and used again.
            Credential::Found(_) if !is_plain_loopback(url) => Credential::None,
            credential => credential.clone(),
        };
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .read_timeout(SILENCE_TIMEOUT)
            .timeout(ANSWER_TIMEOUT);
        if !matches!(credential, Credential::None) {
            builder = builder.redirect(redirect::Policy::none());
        }
        if url.scheme() == "http" {
            // Plain HTTP needs no certificates, so the system's are not loaded.
            builder = builder.tls_certs_only([]);
        }
        Ok(Self { client: builder.build()?, url: url.clone(), credential })
    }

    pub fn address(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// `None` if the agent has yet to finish an interval.
    pub async fn extent(&self) -> Result<Option<Extent>> {
        let json = self.get_required(EXTENT_ROUTE, &|_| String::new()).await?;
        let extent: Option<Extent> = serde_json::from_slice(&json).context(NOT_A_HISTORY)?;
        if let Some(extent) = &extent {
            let unreadable = || format!("cannot read the agent at {}", self.address());
            check_version(extent.version.into()).with_context(unreadable)?;
        }
        Ok(extent)
    }

    pub(super) async fn page(&self, query: PageQuery) -> Result<Page> {
        let cbor = self.get(RECORDING_ROUTE, &|_| query.to_string()).await?;
        let cbor = cbor.context("the agent keeps no recording")?;
        ciborium::from_reader(&*cbor).context(NOT_A_HISTORY)
    }

    /// The intervals of the last `since`.
    pub async fn since(&self, since: Duration) -> Result<Replay> {
        // The agent counts back from its newest interval, which moves on while a request is put off.
        self.fetch(&|waited| format!("since={}", (since + waited).as_secs_f64())).await
    }

    /// For each of the times, the first interval in the agent's memory that ends after it.
    pub(super) async fn first_after(&self, times_unix_ns: &[u64]) -> Result<Replay> {
        let times = Vec::from_iter(times_unix_ns.iter().map(u64::to_string)).join(",");
        self.fetch(&|_| format!("first_after={times}")).await
    }

    /// The intervals of the last `since`, and then each new one.
    pub async fn follow(self, since: Duration) -> Result<Box<dyn Store>> {
        let mut fetched = Ok(self.since(since).await?);
        let (sender, intervals) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut last_number = 0;
            while !sender.is_closed() {
                let replay = fetched.unwrap_or_else(|err| Box::new(std::iter::once(Err(err))));
                for interval in replay {
                    if let Ok(interval) = &interval {
                        last_number = interval.number;
                    }
                    // It fails only if nobody follows any more, which ends the outer loop.
                    let _ = sender.send(interval).await;
                }
                tokio::time::sleep(POLL_PERIOD).await;
                fetched = self.fetch(&|_| format!("after={last_number}")).await;
            }
        });
        Ok(Box::new(Followed(intervals)))
    }

    async fn fetch(&self, query: Query<'_>) -> Result<Replay> {
        let mut input = decompress(self.get_required(ROUTE, query).await?);
        let mut decoder = Decoder::default();
        Ok(until_an_error(move || decoder.next(&mut input)))
    }

    /// Gets a route that every agent has had since the second release.
    async fn get_required(&self, route: &str, query: Query<'_>) -> Result<Bytes> {
        if let Some(body) = self.get(route, query).await? {
            return Ok(body);
        }
        let is_first_release = self.get(JSON_ROUTE, &|_| "since=0".to_owned()).await?.is_some();
        if is_first_release {
            bail!(
                "the agent at {} is too old: it is of the first release, which does not serve \
                 {ROUTE}; upgrade it, or ask it with its own cgmeter",
                self.address()
            );
        }
        bail!(self.not_an_agent(route, StatusCode::NOT_FOUND))
    }

    /// `None` if the server has no such route.
    async fn get(&self, route: &str, query: Query<'_>) -> Result<Option<Bytes>> {
        let address = self.address();
        let response = self.send_until_admitted(route, query).await?;
        match response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::SERVICE_UNAVAILABLE if route == RECORDING_ROUTE => {
                bail!("{address} cannot read its recording now")
            }
            StatusCode::UNAUTHORIZED if matches!(self.credential, Credential::Given(_)) => {
                bail!("{address} refused the token; --token-file must hold the agent's own")
            }
            status if status.is_redirection() => {
                bail!("{address} redirects, and a token is not sent on; give --from the final URL")
            }
            status => ensure!(status.is_success(), self.not_an_agent(route, status)),
        }
        self.body_of(response).await.map(Some)
    }

    /// Asks again for as long as the agent says that it is busy, after the time that it names.
    async fn send_until_admitted(&self, route: &str, query: Query<'_>) -> Result<Response> {
        let began = Instant::now();
        let mut waited = Duration::ZERO;
        loop {
            let mut url = self.url_of(route);
            url.set_query(Some(&query(waited)));
            let response = self.send(self.request(url).await?).await?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response);
            }
            let delay = retry_after(&response);
            ensure!(
                began.elapsed().saturating_add(delay) < BUSY_PATIENCE,
                "{} is too busy with other readers; try later, or read its recording's folder. \
                 Readers with its token do not wait for those without",
                self.address()
            );
            tokio::time::sleep(delay).await;
            waited = began.elapsed();
        }
    }

    /// A request that shows the token, if there is one that this agent may be shown.
    async fn request(&self, mut url: Url) -> Result<RequestBuilder> {
        let authorization = match &self.credential {
            Credential::None => None,
            Credential::Given(token) => Some(token.bearer_header()),
            Credential::Found(token) => self.challenge().await?.map(|(challenge, address)| {
                // The proof must go to the address that it is for, though a name may have others. This
                // fails only for a URL with no host.
                let _ = url.set_ip_host(address.ip());
                token.proof_header(&challenge, address)
            }),
        };
        let mut headers = HeaderMap::new();
        if let Some(authorization) = authorization {
            let mut value = HeaderValue::try_from(authorization)?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        Ok(self.client.get(url).headers(headers))
    }

    /// The agent's challenge, and the address that gave it. `None` if the agent has no token. It is
    /// asked for anew each time, since the agent may have been restarted.
    async fn challenge(&self) -> Result<Option<(Bytes, SocketAddr)>> {
        let response = self.send(self.client.get(self.url_of(CHALLENGE_ROUTE))).await?;
        match response.remote_addr() {
            Some(address) if response.status().is_success() && address.ip().is_loopback() => {
                Ok(Some((self.body_of(response).await?, address)))
            }
            _ => Ok(None),
        }
    }

    fn url_of(&self, route: &str) -> Url {
        let mut url = self.url.clone();
        // The user may have given the URL that Prometheus scrapes.
        let prefix = self.url.path().trim_end_matches('/').trim_end_matches("/metrics");
        url.set_path(&format!("{prefix}{route}"));
        url
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        request.send().await.map_err(|err| self.unreachable(err))
    }

    async fn body_of(&self, mut response: Response) -> Result<Bytes> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|err| self.unreachable(err))? {
            body.extend_from_slice(&chunk);
            let fits = body.len() <= MOST_ANSWER_BYTES;
            ensure!(fits, "{} sent more than any agent keeps", self.address());
        }
        Ok(body.into())
    }

    fn unreachable(&self, err: reqwest::Error) -> anyhow::Error {
        let address = self.address();
        let cause = anyhow::Error::from(err).root_cause().to_string();
        anyhow!("cannot reach {address}: {cause}; is `cgmeter run --listen` running there?")
    }

    fn not_an_agent(&self, route: &str, status: StatusCode) -> String {
        format!("{} is not a cgmeter agent: {route} gave {status}", self.address())
    }
}

/// Whether `url` is plain HTTP to this host, as an agent here serves.
fn is_plain_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    url.scheme() == "http" && is_loopback
}

fn retry_after(response: &Response) -> Duration {
    let text = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let seconds = text.and_then(|text| text.parse().ok()).unwrap_or(0);
    Duration::from_secs(seconds).max(LEAST_RETRY_DELAY)
}

/// Calls `next` until it gives no more, or has failed once.
fn until_an_error(mut next: impl FnMut() -> Result<Option<Interval>> + Send + 'static) -> Replay {
    let mut has_failed = false;
    Box::new(std::iter::from_fn(move || {
        if has_failed {
            return None;
        }
        let interval = next().transpose()?;
        has_failed = interval.is_err();
        Some(interval.context(NOT_A_HISTORY))
    }))
}
