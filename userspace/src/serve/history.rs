//! The routes of the history. Each gives only what the reader's [`Access`] allows.

use std::cell::RefCell;
use std::iter;
use std::sync::Arc;

use cgmeter_store::{
    Access, Block, EXTENT_ROUTE, History, HistoryQuery, JSON_ROUTE, RECORDING_ROUTE, ROUTE,
    Recording,
};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;

use super::body::{Body, gzipped, not_found, plain, response};
use super::budget::Budget;
use super::json_history;
use super::recording::ServedRecording;
use crate::view::Format;

pub const ROUTES: [&str; 4] = [JSON_ROUTE, ROUTE, EXTENT_ROUTE, RECORDING_ROUTE];

pub struct ServedHistory {
    memory: RefCell<History>,
    recording: Option<ServedRecording>,
}

impl ServedHistory {
    pub fn new(recording: Option<Recording>) -> Self {
        Self { memory: RefCell::default(), recording: recording.map(ServedRecording::new) }
    }

    pub fn push(&self, block: &Block) {
        self.memory.borrow_mut().push(block);
    }

    /// `budget` pays for what is done on other threads.
    pub async fn respond(
        &self,
        request: &Request<Incoming>,
        access: Access,
        budget: &Arc<Budget>,
    ) -> Response<Body> {
        let query = request.uri().query().unwrap_or_default();
        match request.uri().path() {
            route @ (ROUTE | JSON_ROUTE) => self.intervals(route, query, access),
            EXTENT_ROUTE => self.extent(access, budget).await,
            RECORDING_ROUTE => self.page(query, access, budget).await,
            _ => not_found(),
        }
    }

    /// The part of the history that was asked for, as gzip, in the format of the route.
    fn intervals(&self, route: &str, query: &str, access: Access) -> Response<Body> {
        const GZIP: &str = "application/gzip";
        let Ok(query) = query.parse::<HistoryQuery>() else {
            return plain(StatusCode::BAD_REQUEST, "expected ?since=SECONDS or ?after=NUMBER\n");
        };
        let memory = self.memory.borrow();
        if route == JSON_ROUTE {
            response(GZIP, gzipped(json_history::pieces(memory.replay_with(query, access))))
        } else {
            response(GZIP, memory.stream(query, access))
        }
    }

    async fn extent(&self, access: Access, budget: &Arc<Budget>) -> Response<Body> {
        let mut extent = self.memory.borrow().extent();
        if let Some(recording) = &self.recording {
            extent = recording.extent(extent, access, budget).await;
        }
        if let Some(extent) = &mut extent
            && access == Access::Public
        {
            extent.make_public();
        }
        let json = Format::Json.encode(&serde_json::json!(extent).to_string());
        response("application/json", iter::once(json.into()))
    }

    async fn page(&self, query: &str, access: Access, budget: &Arc<Budget>) -> Response<Body> {
        let Some(recording) = &self.recording else {
            return plain(StatusCode::NOT_FOUND, "this agent runs without --record\n");
        };
        let Ok(query) = query.parse() else {
            return plain(
                StatusCode::BAD_REQUEST,
                "expected ?start=NS&end=NS&file=NUMBER&after=ID\n",
            );
        };
        match recording.page(query, access, budget).await {
            Some(cbor) => response("application/cbor", iter::once(cbor)),
            None => plain(StatusCode::SERVICE_UNAVAILABLE, "the recording cannot be read now\n"),
        }
    }
}
