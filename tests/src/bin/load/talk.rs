//! Servers and callers that exchange requests and replies, over TCP or a Unix socket.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Subcommand;
use rustix::net::{self, AddressFamily, Protocol, SocketType, ipproto, sockopt};
use rustix::process::{Resource, getrlimit, setrlimit};

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

const MPTCP_PREFIX: &str = "mptcp:";

/// An ADDRESS is `IP:PORT` or `mptcp:IP:PORT`, or else the path of a Unix socket.
#[derive(Subcommand)]
pub enum Work {
    /// Answer each request after this long, with a thread for each connection; prints its address
    Answer {
        address: String,
        ms: u64,
        /// Answer one request at a time, under a mutex
        #[arg(long)]
        in_turn: bool,
    },
    /// Make requests for this long; prints the seconds for which the callers waited, summed
    Ask {
        address: String,
        callers: u32,
        seconds: u64,
        /// Each caller's requests are due at random times, this far apart on average. Without it, each
        /// follows the last reply at once
        #[arg(long)]
        every_ms: Option<f64>,
    },
    /// Make a few requests on each of some connections, and leave those idle, with a keepalive each
    /// second; prints a line once they are
    Linger { address: SocketAddr, connections: u32 },
    /// Hold this many idle TCP sockets, which are connected in pairs; prints a line once they are
    HoldSockets { sockets: u32 },
}

struct Tcp {
    address: SocketAddr,
    protocol: Protocol,
}

trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

impl Work {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Answer { address, ms, in_turn } => {
                reply(&address, Duration::from_millis(ms), in_turn)
            }
            Self::Ask { address, callers, seconds, every_ms } => {
                let end = Instant::now() + Duration::from_secs(seconds);
                let waited: Duration = thread::scope(|scope| {
                    let caller = |_| scope.spawn(|| ask(&address, end, every_ms));
                    let callers = Vec::from_iter((0..callers).map(caller));
                    callers.into_iter().map(|caller| caller.join().unwrap()).sum::<Result<_>>()
                })?;
                println!("{}", waited.as_secs_f64());
                Ok(())
            }
            Self::Linger { address, connections } => {
                keep((0..connections).map(|_| linger(address)).collect::<Result<Vec<_>>>()?)
            }
            Self::HoldSockets { sockets } => keep(idle_pairs(sockets / 2)?),
        }
    }
}

fn reply(address: &str, delay: Duration, in_turn: bool) -> Result<()> {
    let accept: Box<dyn Fn() -> io::Result<Box<dyn Stream>>> = match Tcp::parse(address) {
        Some(tcp) => {
            let listener = tcp.listen()?;
            println!("{}", listener.local_addr()?);
            Box::new(move || Ok(Box::new(listener.accept()?.0)))
        }
        None => {
            let listener = UnixListener::bind(address)?;
            println!("{address}");
            Box::new(move || Ok(Box::new(listener.accept()?.0)))
        }
    };
    let turn = Mutex::new(());
    let serve = |mut stream: Box<dyn Stream>| -> io::Result<()> {
        while stream.read(&mut [0; 1024])? != 0 {
            let _turn = in_turn.then(|| turn.lock());
            thread::sleep(delay);
            stream.write_all(REPLY)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        for number in 0.. {
            let stream = accept()?;
            let worker = thread::Builder::new().name(format!("worker-{number}"));
            worker.spawn_scoped(scope, || serve(stream))?;
        }
        Ok(())
    })
}

fn ask(address: &str, end: Instant, every_ms: Option<f64>) -> Result<Duration> {
    let mut stream: Box<dyn Stream> = match Tcp::parse(address) {
        Some(tcp) => Box::new(tcp.connect()?),
        None => Box::new(UnixStream::connect(address)?),
    };
    let mut waited = Duration::ZERO;
    let mut due = Instant::now();
    loop {
        if let Some(ms) = every_ms {
            due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() * ms / 1e3);
            thread::sleep(due.min(end).saturating_duration_since(Instant::now()));
        }
        let asked = Instant::now();
        if asked >= end {
            return Ok(waited);
        }
        exchange(&mut stream)?;
        waited += asked.elapsed();
    }
}

/// A quick reply comes in the jiffy of its request, so the times do not show which was last.
fn linger(address: SocketAddr) -> Result<TcpStream> {
    let mut stream = Tcp { address, protocol: ipproto::TCP }.connect()?;
    (0..10).try_for_each(|_| exchange(&mut stream))?;
    Ok(stream)
}

impl Tcp {
    fn parse(text: &str) -> Option<Self> {
        let (address, protocol) = match text.strip_prefix(MPTCP_PREFIX) {
            Some(address) => (address, ipproto::MPTCP),
            None => (text, ipproto::TCP),
        };
        Some(Self { address: address.parse().ok()?, protocol })
    }

    fn listen(&self) -> Result<TcpListener> {
        const BACKLOG: i32 = 128;
        let socket = self.socket()?;
        net::bind(&socket, &self.address)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket.into())
    }

    /// The connection sends a keepalive after each second of silence.
    fn connect(&self) -> Result<TcpStream> {
        let socket = self.socket()?;
        net::connect(&socket, &self.address)?;
        // Before Linux 6.10, MPTCP cannot set when they are sent.
        if self.protocol == ipproto::TCP {
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, Duration::from_secs(1))?;
            sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(1))?;
        }
        Ok(socket.into())
    }

    fn socket(&self) -> Result<OwnedFd> {
        let family =
            if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Ok(net::socket(family, SocketType::STREAM, Some(self.protocol))?)
    }
}

fn idle_pairs(pairs: u32) -> Result<Vec<[TcpStream; 2]>> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = |_| {
        let mut caller = TcpStream::connect(listener.local_addr()?)?;
        let (mut server, _) = listener.accept()?;
        caller.write_all(REQUEST)?;
        server.read_exact(&mut [0; REQUEST.len()])?;
        server.write_all(REPLY)?;
        caller.read_exact(&mut [0; REPLY.len()])?;
        io::Result::Ok([caller, server])
    };
    (0..pairs).map(pair).collect::<Result<_, _>>().context("making sockets")
}

fn exchange(stream: &mut (impl Read + Write)) -> io::Result<()> {
    stream.write_all(REQUEST)?;
    stream.read_exact(&mut [0; REPLY.len()])
}

fn keep<T>(_sockets: T) -> Result<()> {
    println!("ready");
    loop {
        thread::park();
    }
}
