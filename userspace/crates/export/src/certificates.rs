//! The PEM files for TLS. They are read again when they change, since cert-manager rotates them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ParsedCertificate;

use crate::settings_file;

#[derive(Clone, Default)]
pub struct TlsFiles {
    /// The certificates to trust in place of the system's.
    pub authority: Option<Pem>,
    /// A certificate chain and its key, for mutual TLS.
    pub identity: Option<(Pem, Pem)>,
}

#[derive(Clone)]
pub struct Pem {
    pub text: String,
    path: PathBuf,
    modified: Option<SystemTime>,
    check: fn(&[u8]) -> Result<()>,
}

impl TlsFiles {
    /// Reads the files that have changed, and returns whether there were any. A faulty file keeps
    /// its old text.
    pub fn refresh(&mut self) -> Result<bool> {
        let identity = self.identity.iter_mut().flat_map(|(chain, key)| [chain, key]);
        let mut has_changed = false;
        for pem in self.authority.iter_mut().chain(identity) {
            let modified = modified(&pem.path);
            if modified.is_some() && modified != pem.modified {
                // The time is noted first, so that a faulty file is reported only once.
                pem.modified = modified;
                *pem = Pem::read(pem.path.clone(), pem.check)?;
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}

impl Pem {
    pub fn certificates(path: &str) -> Result<Self> {
        Self::read(path.into(), |pem| {
            let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
            let parses = |der: &CertificateDer<'_>| ParsedCertificate::try_from(der).is_ok();
            ensure!(all.is_ok_and(|all| all.first().is_some_and(parses)), "no PEM certificate");
            Ok(())
        })
    }

    pub fn private_key(path: &str) -> Result<Self> {
        Self::read(path.into(), |pem| {
            ensure!(PrivateKeyDer::from_pem_slice(pem).is_ok(), "no unencrypted PEM private key");
            Ok(())
        })
    }

    fn read(path: PathBuf, check: fn(&[u8]) -> Result<()>) -> Result<Self> {
        let modified = modified(&path);
        let text = settings_file::read(&path)?;
        check(text.as_bytes())
            .map_err(|lack| anyhow::anyhow!("{} holds {lack}", path.display()))?;
        Ok(Self { text, path, modified, check })
    }
}

/// When the file was last changed. It is `None` for a pipe, which cannot be read twice.
fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?.modified().ok()
}
