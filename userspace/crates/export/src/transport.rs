//! Sends one request, over either protocol, with the certificates that are current.

use std::cell::{Cell, RefCell};

use anyhow::Result;
use log::{info, warn};
use tokio::time::timeout;

use super::grpc::Grpc;
use super::http::Http;
use super::outcome::{Attempt, ExportOutcome};
use super::request::ExportRequest;
use super::wrong_protocol::{self, ProtocolFinding};
use super::{Destination, Protocol};

pub struct Transport {
    destination: RefCell<Destination>,
    client: RefCell<Client>,
    /// Once a request has been accepted, the protocol is known to be right.
    has_delivered: Cell<bool>,
    finding: RefCell<Option<ProtocolFinding>>,
}

#[derive(Clone)]
pub enum Client {
    Http(Http),
    Grpc(Grpc),
}

impl Transport {
    pub fn new(destination: Destination) -> Result<Self> {
        super::install_cryptography();
        Ok(Self {
            client: Client::new(&destination)?.into(),
            destination: destination.into(),
            has_delivered: Cell::new(false),
            finding: RefCell::new(None),
        })
    }

    pub async fn send(&self, request: &ExportRequest) -> ExportOutcome {
        if let Err(err) = self.reload_certificates() {
            warn!("keeping the old OTLP certificates: {err:#}");
        }
        let client = self.client.borrow().clone();
        let limit = self.destination.borrow().timeout;
        let Ok(attempt) = timeout(limit, client.send(request)).await else {
            let cause = format!("no answer in {}", humantime::format_duration(limit));
            return ExportOutcome::Failed { cause, retry_after: None };
        };
        let is_in_doubt = attempt.may_be_wrong_protocol && !self.has_delivered.get();
        match &attempt.outcome {
            ExportOutcome::Accepted { .. } => self.has_delivered.set(true),
            ExportOutcome::Failed { cause, .. } | ExportOutcome::Refused { cause, .. } => {
                if is_in_doubt && self.is_wrong_protocol(&client, cause).await {
                    return wrong_protocol::refusal(self.destination.borrow().protocol);
                }
            }
            ExportOutcome::TooLarge { .. } => {}
        }
        attempt.outcome
    }

    async fn is_wrong_protocol(&self, client: &Client, cause: &str) -> bool {
        let finding = match self.finding.take() {
            Some(finding) if finding.holds_for(cause) => finding,
            _ => {
                let destination = self.destination.borrow().clone();
                ProtocolFinding::check(&destination, client, cause).await
            }
        };
        self.finding.borrow_mut().insert(finding).is_wrong
    }

    /// Makes a new client if the files have changed. A certificate may be written before its key.
    /// This then fails, and tries again when the key changes too.
    fn reload_certificates(&self) -> Result<()> {
        let destination = &mut *self.destination.borrow_mut();
        if destination.tls.refresh()? {
            self.client.replace(Client::new(destination)?);
            info!("the OTLP certificates have changed, and the new ones are in use");
        }
        Ok(())
    }
}

impl Client {
    pub fn new(destination: &Destination) -> Result<Self> {
        match destination.protocol {
            Protocol::Http => Http::new(destination).map(Self::Http),
            Protocol::Grpc => Grpc::new(destination).map(Self::Grpc),
        }
    }

    pub async fn send(&self, request: &ExportRequest) -> Attempt {
        match self {
            Self::Http(http) => http.send(request.to_wire()).await,
            Self::Grpc(grpc) => grpc.send(request.to_wire()).await,
        }
    }
}
