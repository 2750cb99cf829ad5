//! Clients of an agent's port: one request, or many readers that loop.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;

use crate::{PATIENCE, wait_for};

pub const HISTORY_ROUTES: [&str; 4] =
    ["/history", "/history/v1", "/history/v1/extent", "/history/v1/recording"];

const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// How soon a looping reader notices that it is to stop.
const STOP_DELAY: Duration = Duration::from_millis(200);

pub struct Answer {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: Vec<u8>,
}

/// Readers that go round the history's routes as fast as they can, whatever they are told.
pub struct LoopingReaders {
    counts: Arc<Counts>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Counts {
    must_stop: AtomicBool,
    answered: AtomicU64,
    refused: AtomicU64,
}

/// Sends a request in HTTP/1.0, whose answer is not cut into chunks.
pub fn send(address: &str, route: &str, headers: &[&str]) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(address)?;
    let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
    socket.write_all(format!("GET {route} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

pub fn ask(address: &str, route: &str, headers: &[&str]) -> Result<Answer> {
    let mut bytes = Vec::new();
    send(address, route, headers)?.read_to_end(&mut bytes)?;
    let head_bytes = bytes.windows(4).position(|four| four == b"\r\n\r\n").context("no head")?;
    let body = bytes.split_off(head_bytes + 4);
    let head = String::from_utf8(bytes)?.to_lowercase();
    let status = head.split(' ').nth(1).context("no status")?.parse()?;
    Ok(Answer { status, head, body })
}

/// The routes whose answers have `word` in them, once they are unpacked.
pub fn routes_that_show(word: &str, address: &str, headers: &[&str]) -> Result<Vec<&'static str>> {
    let mut routes = Vec::new();
    for route in HISTORY_ROUTES.into_iter().chain(["/metrics"]) {
        let answer = wait_for("an answer that is no refusal", || {
            Ok(Some(ask(address, route, headers)?).filter(|answer| answer.status != 429))
        })?;
        ensure!(answer.status == 200, "{route} gave {}", answer.status);
        if answer.unpacked().contains(word) {
            routes.push(route);
        }
    }
    Ok(routes)
}

impl Answer {
    /// The body, and all that unpacks from any place in it that looks like the start of gzip or of zstd.
    pub fn unpacked(&self) -> String {
        let body = &self.body;
        let mut all = body.clone();
        for at in (0..body.len()).filter(|at| body[*at..].starts_with(b"\x1f\x8b\x08")) {
            // Those three bytes also occur by chance.
            let _ = GzDecoder::new(&body[at..]).read_to_end(&mut all);
        }
        let gunzipped = all.clone();
        for at in (0..gunzipped.len()).filter(|at| gunzipped[*at..].starts_with(ZSTD_MAGIC)) {
            let frame = zstd::Decoder::new(&gunzipped[at..]);
            let _ = frame.and_then(|frame| frame.single_frame().read_to_end(&mut all));
        }
        String::from_utf8_lossy(&all).into_owned()
    }
}

impl LoopingReaders {
    pub fn start(address: &str, readers: usize) -> Self {
        let counts = Arc::<Counts>::default();
        let start_one = |number| {
            let address = address.to_owned();
            let counts = counts.clone();
            let routes = HISTORY_ROUTES.into_iter().cycle().skip(number);
            thread::spawn(move || {
                for route in routes.take_while(|_| !counts.must_stop()) {
                    // A reader whose connection is closed just goes on.
                    let _ = counts.read(&address, route);
                }
            })
        };
        Self { threads: (0..readers).map(start_one).collect(), counts }
    }

    pub fn answered(&self) -> u64 {
        self.counts.answered.load(Ordering::Relaxed)
    }

    /// How many have got 429.
    pub fn refused(&self) -> u64 {
        self.counts.refused.load(Ordering::Relaxed)
    }
}

impl Counts {
    fn must_stop(&self) -> bool {
        self.must_stop.load(Ordering::Relaxed)
    }

    fn read(&self, address: &str, route: &str) -> Result<()> {
        let mut socket = send(address, route, &[])?;
        socket.set_read_timeout(Some(STOP_DELAY))?;
        let mut buffer = vec![0; 1 << 16];
        let mut has_status = false;
        while !self.must_stop() {
            match socket.read(&mut buffer) {
                Ok(0) => break,
                Ok(_) if !has_status => {
                    has_status = true;
                    let is_refusal = buffer.starts_with(b"HTTP/1.0 429");
                    let count = if is_refusal { &self.refused } else { &self.answered };
                    count.fetch_add(1, Ordering::Relaxed);
                }
                Err(err) if err.kind() != ErrorKind::WouldBlock => return Err(err.into()),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Drop for LoopingReaders {
    fn drop(&mut self) {
        self.counts.must_stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
