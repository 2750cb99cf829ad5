//! The ways to connect to a receiver: TLS, proxies and Unix sockets.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::burn;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::{wait_for, wait_until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;

use crate::host::churn::check_cpu;

const PROTOCOLS: [Protocol; 2] = [Protocol::Http, Protocol::Grpc];

/// A certificate authority, and a certificate signed by it that suits a client or a server.
struct Credentials {
    authority: CertifiedIssuer<'static, KeyPair>,
    leaf: rcgen::Certificate,
    key: KeyPair,
}

impl Credentials {
    fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
        Ok(Self { authority, leaf, key })
    }

    /// Writes the files as an editor on Windows would, with a byte order mark and CRLF.
    fn save(&self, dir: &Path) -> Result<()> {
        let key = self.key.serialize_pem();
        for (name, pem) in [("ca", self.authority.pem()), ("leaf", self.leaf.pem()), ("key", key)] {
            fs::write(dir.join("new"), format!("\u{feff}{}", pem.replace('\n', "\r\n")))?;
            fs::rename(dir.join("new"), dir.join(name))?;
        }
        Ok(())
    }

    #[expect(deprecated, reason = "the agent uses ring too")]
    fn receiver(&self, protocol: Protocol) -> Result<Receiver> {
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.authority.der().clone())?;
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let mut tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![self.leaf.der().clone()], key)?;
        if protocol == Protocol::Grpc {
            tls.alpn_protocols.push(b"h2".to_vec());
        }
        Receiver::listen(protocol, "127.0.0.1:0".parse()?, Some(tls))
    }
}

/// The command for an agent that trusts the authority in the folder `trusted`, and presents the
/// certificate in the folder `own`, if any.
fn over_tls(receiver: &Receiver, flags: &str, trusted: &Path, own: Option<&Path>) -> Command {
    let endpoint = receiver.flags().replace("http://", "https://");
    let mut command = cgmeter(&format!("run -e cs {flags} {endpoint}"));
    command.env("OTEL_EXPORTER_OTLP_CERTIFICATE", trusted.join("ca"));
    if let Some(own) = own {
        command.env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", own.join("leaf"));
        command.env("OTEL_EXPORTER_OTLP_CLIENT_KEY", own.join("key"));
    }
    command
}

pub fn mutual_tls_works_and_a_stranger_gets_nothing() -> Result<()> {
    let credentials = Credentials::new()?;
    let our_dir = tempfile::tempdir()?;
    let their_dir = tempfile::tempdir()?;
    let ours = our_dir.path();
    let theirs = their_dir.path();
    credentials.save(ours)?;
    Credentials::new()?.save(theirs)?;
    for protocol in PROTOCOLS {
        let receiver = credentials.receiver(protocol)?;
        let run = |trusted, own| output(&mut over_tls(&receiver, "--duration 50ms", trusted, own));
        let distrustful = run(theirs, Some(ours))?;
        let anonymous = run(ours, None)?;
        ensure!(distrustful.status.code() == Some(1));
        ensure!(anonymous.status.code() == Some(1));
        ensure!(distrustful.stderr.contains("certificate"), "{}", distrustful.stderr);
        ensure!(receiver.state().requests.is_empty(), "data got through");
        run(ours, Some(ours))?.succeeded()?;
        let store = &receiver.state().store;
        ensure!(store.health("cgroups").is_some(), "the agent's own metrics did not arrive");
        store.check()?;
    }
    Ok(())
}

pub fn rotated_certificates_are_used_without_a_restart() -> Result<()> {
    for protocol in PROTOCOLS {
        let new = Credentials::new()?;
        let dir = tempfile::tempdir()?;
        let receiver = new.receiver(protocol)?;
        let dir = dir.path();
        Credentials::new()?.save(dir)?;
        let agent = Agent::start(&mut over_tls(&receiver, "--interval 50ms", dir, Some(dir)))?;
        wait_until("a failure", || Ok(agent.log().contains("cannot be reached")))?;
        ensure!(receiver.state().requests.is_empty(), "the old certificates were good enough");
        new.save(dir)?;
        receiver.endure(Mood::Accept, 2)?;
        agent.stop()?;
    }
    Ok(())
}

/// What an agent says whose exports fail. `args` follow `run`.
fn complaint(args: &str, variables: &[(&str, PathBuf)]) -> Result<String> {
    let mut command = cgmeter(&format!("run -e cs --interval 50ms {args}"));
    let agent = Agent::start(command.envs(variables.iter().cloned()))?;
    wait_for("a complaint", || {
        let log = agent.log();
        Ok(log.lines().find(|line| line.contains("warning: http")).map(str::to_owned))
    })
}

pub fn the_wrong_protocol_is_named_and_no_other_failure_is_taken_for_it() -> Result<()> {
    let credentials = Credentials::new()?;
    let dir = tempfile::tempdir()?;
    credentials.save(dir.path())?;
    let tls = [
        ("CGMETER_OTLP_CERTIFICATE", dir.path().join("ca")),
        ("CGMETER_OTLP_CLIENT_CERTIFICATE", dir.path().join("leaf")),
        ("CGMETER_OTLP_CLIENT_KEY", dir.path().join("key")),
    ];
    // It greets as an SSH server does, which HTTP and gRPC take for each other's answers.
    let stranger = TcpListener::bind("127.0.0.1:0")?;
    let stranger_address = stranger.local_addr()?;
    thread::spawn(move || {
        for mut client in stranger.incoming().flatten() {
            let _ = client.write_all(b"SSH-2.0-test\r\n");
        }
    });
    for (sent, taken) in [(Protocol::Http, Protocol::Grpc), (Protocol::Grpc, Protocol::Http)] {
        let plain = Receiver::start(taken)?;
        let secure = credentials.receiver(taken)?;
        for (endpoint, is_mix_up) in [
            (format!("http://{}", plain.address), true),
            (format!("https://{}", secure.address), true),
            (format!("http://{stranger_address}"), false),
        ] {
            let args = format!("--otlp-endpoint {endpoint} --otlp-protocol {}", sent.name());
            let line = complaint(&args, &tls)?;
            println!("{line}");
            ensure!(line.contains(&format!("--otlp-protocol {}", taken.name())) == is_mix_up);
        }
    }
    Ok(())
}

/// Passes each connection on to the address `to`, after answering any `CONNECT`. The returned flag
/// is set once a client has connected.
fn relay<C: Into<OwnedFd>>(
    mut accept: impl FnMut() -> io::Result<C> + Send + 'static,
    to: SocketAddr,
) -> Arc<AtomicBool> {
    let pass_on = move |mut client: File| {
        let mut request = BufReader::new(client.try_clone()?);
        if request.fill_buf()?.starts_with(b"CONNECT collector.invalid:4317 ") {
            // The headers end with an empty line.
            (&mut request).lines().map_while(Result::ok).find(String::is_empty);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let mut server = TcpStream::connect(to)?;
        let mut answer = server.try_clone()?;
        thread::spawn(move || io::copy(&mut answer, &mut client));
        io::copy(&mut request, &mut server)
    };
    let was_used = Arc::<AtomicBool>::default();
    let flag = was_used.clone();
    thread::spawn(move || {
        while let Ok(client) = accept().map(|client| File::from(client.into())) {
            flag.store(true, Ordering::Relaxed);
            thread::spawn(move || pass_on(client));
        }
    });
    was_used
}

/// Runs an agent briefly, and fails unless its figures are accepted.
fn export_once(endpoint: &str, protocol: Protocol, variables: &[(&str, &str)]) -> Result<()> {
    let flags = format!("--otlp-endpoint {endpoint} --otlp-protocol {}", protocol.name());
    let mut command = cgmeter(&format!("run -e cs --duration 50ms {flags}"));
    output(command.envs(variables.iter().copied()))?.succeeded()?;
    Ok(())
}

pub fn a_proxy_is_used_for_all_but_loopback() -> Result<()> {
    for (protocol, variable) in [(Protocol::Http, "http_proxy"), (Protocol::Grpc, "HTTPS_PROXY")] {
        let receiver = Receiver::start(protocol)?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let proxy = format!("http://{}", listener.local_addr()?);
        let was_used = relay(move || Ok(listener.accept()?.0), receiver.address);
        let local = format!("http://localhost:{}", receiver.address.port());
        export_once(&local, protocol, &[(variable, &proxy)])?;
        ensure!(!was_used.load(Ordering::Relaxed), "loopback went through the proxy");
        export_once("http://collector.invalid:4317", protocol, &[(variable, &proxy)])?;
    }
    Ok(())
}

pub fn a_receiver_can_be_on_a_unix_socket() -> Result<()> {
    for protocol in PROTOCOLS {
        let receiver = Receiver::start(protocol)?;
        let dir = tempfile::tempdir()?;
        let listener = UnixListener::bind(dir.path().join("otlp"))?;
        relay(move || Ok(listener.accept()?.0), receiver.address);
        export_once(&format!("unix://{}/otlp", dir.path().display()), protocol, &[])?;
        receiver.state().store.check()?;
    }
    Ok(())
}

pub fn a_login_page_is_no_delivery() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!("run -e cs --interval 50ms --otlp-temporality delta {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    receiver.endure(Mood::LoginPage, 1)?;
    burn(&cgroup, 200)?;
    receiver.endure(Mood::Accept, 1)?;
    agent.stop()?.said_once(&["warning", "text/html"])?;
    let cpu_s = receiver.state().store.total(&cgroup.path, "cgmeter.cpu.time");
    check_cpu(cpu_s, &cgroup, &steal, 1)
}
