//! The token that gives a reader all of an agent's history, and the two ways to show it.
//!
//! A token that the user names is sent as it is, as a bearer token. One that cgmeter found by itself is
//! never sent, since any local user can listen on the agent's port while the agent is down, and a
//! forwarded port leads to another host. The reader sends a proof instead: an HMAC of the address that
//! it connects to, and of a challenge that the agent draws when it starts. The proof is of no use at
//! another address, or to another run of the agent.

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

use crate::Access;

const BEARER_SCHEME: &str = "Bearer";
const PROOF_SCHEME: &str = "Cgmeter-Proof";

/// Proxies refuse a header that is much longer.
const MOST_TOKEN_BYTES: usize = 4096;

const CHALLENGE_BYTES: usize = 16;

/// It has no `Debug` or `Display`, so that no message can quote it.
#[derive(Clone)]
pub struct Token(String);

/// What a reader has to show to an agent.
#[derive(Clone, Default)]
pub enum Credential {
    #[default]
    None,
    /// The user named this token.
    Given(Token),
    /// This token was in its usual place, and may not be meant for the agent that is asked.
    Found(Token),
}

#[derive(Debug, PartialEq, Eq)]
pub struct WrongToken;

impl Token {
    /// Takes the text of a token's file. Blanks and line ends around the token do not count.
    pub fn parse(text: &str) -> Result<Self> {
        let token = text.trim();
        ensure!(!token.is_empty(), "it is empty");
        ensure!(
            token.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token is one line of ASCII letters, digits and punctuation, with no blanks"
        );
        ensure!(token.len() <= MOST_TOKEN_BYTES, "a token has at most {MOST_TOKEN_BYTES} bytes");
        Ok(Self(token.to_owned()))
    }

    /// What a request's `Authorization` header earns. `address` is the agent's end of the connection.
    pub fn check(
        &self,
        authorization: &str,
        challenge: &str,
        address: SocketAddr,
    ) -> Result<Access, WrongToken> {
        let (scheme, shown) = authorization.split_once(' ').unwrap_or((authorization, ""));
        let shows = |expected: &str| bool::from(shown.trim().as_bytes().ct_eq(expected.as_bytes()));
        if scheme.eq_ignore_ascii_case(BEARER_SCHEME) {
            return if shows(&self.0) { Ok(Access::Full) } else { Err(WrongToken) };
        }
        // A wrong proof is no mistake of the user's, and any other scheme is meant for a proxy.
        let is_proven = scheme == PROOF_SCHEME && shows(&self.proof(challenge.as_bytes(), address));
        Ok(if is_proven { Access::Full } else { Access::Public })
    }

    pub(super) fn bearer_header(&self) -> String {
        format!("{BEARER_SCHEME} {}", self.0)
    }

    pub(super) fn proof_header(&self, challenge: &[u8], address: SocketAddr) -> String {
        format!("{PROOF_SCHEME} {}", self.proof(challenge, address))
    }

    fn proof(&self, challenge: &[u8], address: SocketAddr) -> String {
        // An agent on `[::]` sees its IPv4 addresses mapped into IPv6.
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes());
        // The address has no blank, so no challenge can make it read as another.
        let message = [format!("{address} ").as_bytes(), challenge].concat();
        hex(hmac::sign(&key, &message).as_ref())
    }
}

/// A challenge for one run of an agent. It is no secret, but nobody may know it beforehand.
pub fn new_challenge() -> Result<String> {
    let mut random = [0; CHALLENGE_BYTES];
    SystemRandom::new().fill(&mut random).map_err(|_| anyhow!("cannot get random bytes"))?;
    Ok(hex(&random))
}

fn hex(bytes: &[u8]) -> String {
    format!("{:x}", Bytes::copy_from_slice(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(authorization: &str) -> Result<Access, WrongToken> {
        let address = "[::ffff:127.0.0.1]:9464".parse().unwrap();
        Token::parse("sesame\r\n").unwrap().check(authorization, "this-run", address)
    }

    #[test]
    fn only_the_whole_token_is_right() {
        assert_eq!(check("Bearer sesame"), Ok(Access::Full));
        assert_eq!(check("bearer  sesame"), Ok(Access::Full));
        for wrong in ["Bearer", "Bearer sesam", "Bearer sesame2", "Bearer Sesame"] {
            assert_eq!(check(wrong), Err(WrongToken), "{wrong}");
        }
        assert_eq!(check(""), Ok(Access::Public));
        assert_eq!(check("Basic sesame"), Ok(Access::Public));
    }

    #[test]
    fn a_proof_holds_for_one_token_one_run_and_one_address() {
        let with_proof = |token, challenge: &str, address: &str| {
            let token = Token::parse(token).unwrap();
            check(&token.proof_header(challenge.as_bytes(), address.parse().unwrap())).unwrap()
        };
        assert_eq!(with_proof("sesame", "this-run", "127.0.0.1:9464"), Access::Full);
        assert_eq!(with_proof("barley", "this-run", "127.0.0.1:9464"), Access::Public);
        assert_eq!(with_proof("sesame", "last-run", "127.0.0.1:9464"), Access::Public);
        assert_eq!(with_proof("sesame", "this-run", "127.0.0.1:9465"), Access::Public);
        assert_eq!(with_proof("sesame", "this-run", "[::1]:9464"), Access::Public);
        assert_ne!(new_challenge().unwrap(), new_challenge().unwrap());
    }
}
