//! Sends one request, over either protocol, with the certificates that are current.

use std::cell::RefCell;

use anyhow::Result;
use log::{info, warn};
use tokio::time::timeout;

use super::grpc::Grpc;
use super::http::Http;
use super::outcome::ExportOutcome;
use super::request::ExportRequest;
use super::{Destination, Protocol};

pub struct Transport {
    destination: RefCell<Destination>,
    client: RefCell<Client>,
}

#[derive(Clone)]
enum Client {
    Http(Http),
    Grpc(Grpc),
}

impl Transport {
    pub fn new(destination: Destination) -> Result<Self> {
        super::install_cryptography();
        Ok(Self { client: Client::new(&destination)?.into(), destination: destination.into() })
    }

    pub async fn send(&self, request: &ExportRequest) -> ExportOutcome {
        if let Err(err) = self.reload_certificates() {
            warn!("keeping the old OTLP certificates: {err:#}");
        }
        let client = self.client.borrow().clone();
        let limit = self.destination.borrow().timeout;
        let sending = async {
            match client {
                Client::Http(http) => http.send(request.to_wire()).await,
                Client::Grpc(grpc) => grpc.send(request.to_wire()).await,
            }
        };
        timeout(limit, sending).await.unwrap_or_else(|_| ExportOutcome::Failed {
            cause: format!("no answer in {}", humantime::format_duration(limit)),
            retry_after: None,
        })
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
    fn new(destination: &Destination) -> Result<Self> {
        match destination.protocol {
            Protocol::Http => Http::new(destination).map(Self::Http),
            Protocol::Grpc => Grpc::new(destination).map(Self::Grpc),
        }
    }
}
