//! A TLS connection that is driven by tokio, as an asynchronous client's is.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub struct TlsConnection {
    stream: TlsStream<TcpStream>,
    runtime: Runtime,
    timeout: Duration,
}

impl TlsConnection {
    /// Connects to a port of the loopback, whose server has the certificate in `trusted`.
    #[expect(deprecated, reason = "the agent uses ring too")]
    pub fn open(port: u16, trusted: &Path, timeout: Duration) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(trusted)?)?;
        let config = rustls::ClientConfig::builder_with_provider(
            rustls::crypto::ring::default_provider().into(),
        )
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connect = async {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            stream.set_nodelay(true)?;
            TlsConnector::from(Arc::new(config)).connect(Ipv4Addr::LOCALHOST.into(), stream).await
        };
        let stream = within(&runtime, timeout, connect)?;
        Ok(Self { stream, runtime, timeout })
    }
}

impl Read for TlsConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        within(&self.runtime, self.timeout, self.stream.read(buffer))
    }
}

impl Write for TlsConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        within(&self.runtime, self.timeout, self.stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        within(&self.runtime, self.timeout, self.stream.flush())
    }
}

fn within<T>(
    runtime: &Runtime,
    timeout: Duration,
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    runtime.block_on(async { tokio::time::timeout(timeout, step).await? })
}
