//! The history of an agent that is running. Reading it needs no privileges.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use cgmeter_model::Interval;
use reqwest::{StatusCode, Url};
use tokio::sync::mpsc;

use super::format::{Decoder, decompress};
use super::memory::MOST_BYTES;
use super::recording::Page;
use super::{
    EXTENT_ROUTE, Extent, Followed, JSON_ROUTE, POLL_PERIOD, PageQuery, RECORDING_ROUTE, ROUTE,
    Replay, Store,
};

const NOT_A_HISTORY: &str = "the answer is not a cgmeter agent's history";

pub struct RemoteAgent {
    client: reqwest::Client,
    url: Url,
}

impl RemoteAgent {
    pub fn new(url: &Url) -> Result<Self> {
        let mut builder = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(30));
        if url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        Ok(Self { client: builder.build()?, url: url.clone() })
    }

    pub fn address(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// `None` if it has yet to finish an interval.
    pub async fn extent(&self) -> Result<Option<Extent>> {
        let json = self.get_required(EXTENT_ROUTE, "").await?;
        serde_json::from_slice(&json).context(NOT_A_HISTORY)
    }

    pub(super) async fn page(&self, query: PageQuery) -> Result<Page> {
        let cbor = self.get(RECORDING_ROUTE, &query.to_string()).await?;
        ciborium::from_reader(&*cbor.context("the agent keeps no recording")?)
            .context(NOT_A_HISTORY)
    }

    /// The intervals of the last `since`.
    pub async fn since(&self, since: Duration) -> Result<Replay> {
        self.fetch(&format!("since={}", since.as_secs_f64())).await
    }

    /// The intervals of the last `since`, and then each new one.
    pub async fn follow(self, since: Duration) -> Result<Box<dyn Store>> {
        let mut fetched = Ok(self.since(since).await?);
        let (sender, intervals) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut number = 0;
            while !sender.is_closed() {
                for interval in fetched.unwrap_or_else(|err| Box::new([Err(err)].into_iter())) {
                    number = interval.as_ref().map_or(number, |interval| interval.number);
                    let _ = sender.send(interval).await;
                }
                tokio::time::sleep(POLL_PERIOD).await;
                fetched = self.fetch(&format!("after={number}")).await;
            }
        });
        Ok(Box::new(Followed(intervals)))
    }

    async fn fetch(&self, query: &str) -> Result<Replay> {
        let mut input = decompress(self.get_required(ROUTE, query).await?);
        let mut decoder = Decoder::default();
        Ok(until_an_error(move || decoder.next(&mut input)))
    }

    /// Gets a route that every agent has had since the second release.
    async fn get_required(&self, route: &str, query: &str) -> Result<Bytes> {
        if let Some(body) = self.get(route, query).await? {
            return Ok(body);
        }
        let is_first_release = self.get(JSON_ROUTE, "since=0").await?.is_some();
        if is_first_release {
            bail!(
                "the agent at {} is too old: it is of the first release, which does not serve \
                 {ROUTE}; upgrade it, or ask it with its own cgmeter",
                self.address()
            );
        }
        bail!(self.not_an_agent(route, StatusCode::NOT_FOUND))
    }

    /// `None` if it has no such route.
    async fn get(&self, route: &str, query: &str) -> Result<Option<Bytes>> {
        let (mut url, address) = (self.url.clone(), self.address());
        let prefix = self.url.path().trim_end_matches('/').trim_end_matches("/metrics");
        url.set_path(&format!("{prefix}{route}"));
        url.set_query(Some(query));
        let unreachable = |err: reqwest::Error| {
            let cause = anyhow::Error::from(err).root_cause().to_string();
            anyhow!("cannot reach {address}: {cause}; is `cgmeter run --listen` running there?")
        };
        let mut response = self.client.get(url).send().await.map_err(unreachable)?;
        match response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::SERVICE_UNAVAILABLE if route == RECORDING_ROUTE => {
                bail!("{address} cannot read its recording now")
            }
            status => ensure!(status.is_success(), self.not_an_agent(route, status)),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= 2 * MOST_BYTES, "{address} sent more than any agent keeps");
        }
        Ok(Some(body.into()))
    }

    fn not_an_agent(&self, route: &str, status: StatusCode) -> String {
        format!("{} is not a cgmeter agent: {route} gave {status}", self.address())
    }
}

fn until_an_error(mut next: impl FnMut() -> Result<Option<Interval>> + Send + 'static) -> Replay {
    let mut has_failed = false;
    Box::new(std::iter::from_fn(move || {
        let interval = if has_failed { None } else { next().transpose() }?;
        has_failed = interval.is_err();
        Some(interval.context(NOT_A_HISTORY))
    }))
}
