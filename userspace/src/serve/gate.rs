//! Decides how much of the history a request may have.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use cgmeter_store::{Access, Token, WrongToken, new_challenge};

use crate::token_file::{self, TokenFile};

pub struct Gate {
    token: RefCell<Option<Token>>,
    path: Option<PathBuf>,
    challenge: String,
}

impl Gate {
    pub fn new(file: Option<TokenFile>) -> Result<Self> {
        let (path, token) = file.map(|TokenFile { path, token }| (path, token)).unzip();
        Ok(Self { token: token.into(), path, challenge: new_challenge()? })
    }

    /// `None` if there is no token to prove.
    pub fn challenge(&self) -> Option<&str> {
        self.token.borrow().is_some().then_some(&self.challenge)
    }

    /// `address` is our end of the connection.
    pub fn check(&self, authorization: &str, address: SocketAddr) -> Result<Access, WrongToken> {
        match &*self.token.borrow() {
            Some(token) => token.check(authorization, &self.challenge, address),
            None => Ok(Access::Public),
        }
    }

    /// Keeps the token up to date with its file. While the file is missing or half written, the last
    /// token holds.
    pub async fn follow_file(&self, period: Duration) {
        // A pipe can be read only once.
        let Some(path) = self.path.as_ref().filter(|path| path.is_file()) else { return };
        loop {
            tokio::time::sleep(period).await;
            let path = path.clone();
            // The disk may hang.
            if let Ok(Ok(token)) =
                tokio::task::spawn_blocking(move || token_file::read(&path)).await
            {
                self.token.replace(Some(token));
            }
        }
    }
}
