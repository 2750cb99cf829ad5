//! A load that measures itself. `score::meter` reads its log.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::profile::BLOCK_BYTES;
use cgmeter_tests::score::unix_s;
use clap::{Args, Subcommand};
use rustix::fs::{Advice, fadvise};

use crate::resources::Block;
use crate::tls::TlsConnection;

/// A caller gives up on a reply after this long, and on a call that it is this late for.
const TIMEOUT: Duration = Duration::from_secs(1);

const RATE_READ_PERIOD: Duration = Duration::from_secs(1);

/// How many of a disk's blocks `read` chooses from.
const READ_BLOCKS: u64 = 16_384;

/// `reread` takes this much at a time, so that a slow disk can refill the cache in seconds.
const CHUNK_BYTES: u64 = 128 << 10;

#[derive(Args)]
pub struct Calls {
    /// Gets a line for each call: its end as a Unix time, and its seconds or `failed`
    log: PathBuf,
    /// A file with the calls a second, which may change. They come at random times, and each is timed
    /// from when it was due. Without this, a call follows the last at once
    #[arg(long)]
    rate_from: Option<PathBuf>,
    /// How many threads share the calls, each with a connection of its own
    #[arg(long, default_value = "1")]
    callers: u32,
    #[command(subcommand)]
    call: Call,
}

#[derive(Subcommand)]
enum Call {
    /// Get PATH from a port of the loopback
    Http { port: u16, path: String },
    /// Get / from a port of the loopback over TLS, with tokio
    Https { port: u16, certificate: PathBuf },
    /// Send Redis a command whose reply is one line
    Redis { port: u16, words: Vec<String> },
    /// Run a program to its end
    Run {
        program: PathBuf,
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Use this much CPU time
    Burn { us: u64 },
    /// Print a line
    Print,
    /// Open a disk and read a block of it, past the page cache
    Read { disk: PathBuf },
    /// The same, with a write
    Write { disk: PathBuf },
    /// Read a part of a file's first MIB through the page cache, which is filled first
    Reread {
        file: PathBuf,
        mib: u64,
        /// Drop the file from the cache before each read
        #[arg(long)]
        forget: bool,
    },
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

type Connection = BufReader<Box<dyn Stream>>;

struct Reply {
    is_good: bool,
    /// Whether the server closes the connection after it.
    is_last: bool,
}

/// What one thread keeps open between calls.
#[derive(Default)]
struct Caller {
    connection: Option<Connection>,
    file: Option<File>,
    chunk: Vec<u8>,
}

impl Calls {
    pub fn run(&self) -> Result<()> {
        let log = File::options().append(true).create(true).open(&self.log)?;
        thread::scope(|scope| {
            for _ in 1..self.callers {
                scope.spawn(|| self.keep_calling(&log));
            }
            self.keep_calling(&log)
        })
    }

    fn keep_calling(&self, mut log: &File) -> Result<()> {
        let mut caller = Caller::default();
        let mut rate = self.rate_of_one_caller()?;
        let mut rate_read_at = Instant::now();
        let mut due = Instant::now();
        loop {
            if rate_read_at.elapsed() > RATE_READ_PERIOD {
                rate = self.rate_of_one_caller()?;
                rate_read_at = Instant::now();
            }
            due = match rate {
                Some(rate) => due + Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate),
                None => Instant::now(),
            };
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let is_served = due.elapsed() < TIMEOUT && caller.call(&self.call).is_ok();
            let line = if is_served {
                format!("{:.6} {:.6}\n", unix_s(), due.elapsed().as_secs_f64())
            } else {
                format!("{:.6} failed\n", unix_s())
            };
            log.write_all(line.as_bytes())?;
        }
    }

    fn rate_of_one_caller(&self) -> Result<Option<f64>> {
        let Some(path) = &self.rate_from else { return Ok(None) };
        let rate: f64 = fs::read_to_string(path)?.trim().parse()?;
        ensure!(rate > 0.0, "{} has no positive rate", path.display());
        Ok(Some(rate / f64::from(self.callers)))
    }
}

impl Caller {
    fn call(&mut self, call: &Call) -> Result<()> {
        match call {
            Call::Http { port, path } => {
                let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
                self.exchange(|| connect(*port), &request, read_http_reply)?;
            }
            Call::Https { port, certificate } => {
                let open = || {
                    let stream: Box<dyn Stream> =
                        Box::new(TlsConnection::open(*port, certificate, TIMEOUT)?);
                    Ok(BufReader::new(stream))
                };
                self.exchange(open, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", read_http_reply)?;
            }
            Call::Redis { port, words } => {
                self.exchange(
                    || connect(*port),
                    &(words.join(" ") + "\r\n"),
                    |connection| {
                        let is_good = !read_line(connection)?.starts_with('-');
                        Ok(Reply { is_good, is_last: false })
                    },
                )?;
            }
            Call::Run { program, args } => {
                ensure!(Command::new(program).args(args).status()?.success(), "it failed");
            }
            Call::Burn { us } => crate::burn(*us),
            Call::Print => writeln!(std::io::stdout(), "{:.3} served a request", unix_s())?,
            Call::Read { disk } => {
                let disk = File::options().read(true).custom_flags(libc::O_DIRECT).open(disk)?;
                let offset = BLOCK_BYTES as u64 * fastrand::u64(..READ_BLOCKS);
                disk.read_exact_at(&mut Block([0; BLOCK_BYTES]).0, offset)?;
            }
            Call::Write { disk } => {
                let disk = File::options().write(true).custom_flags(libc::O_DIRECT).open(disk)?;
                let offset = BLOCK_BYTES as u64 * fastrand::u64(..READ_BLOCKS);
                disk.write_all_at(&Block([0; BLOCK_BYTES]).0, offset)?;
            }
            Call::Reread { file, mib, forget } => self.reread(file, mib << 20, *forget)?,
        }
        Ok(())
    }

    /// A connection with no whole reply is closed.
    fn exchange(
        &mut self,
        open: impl FnOnce() -> Result<Connection>,
        request: &str,
        read_reply: fn(&mut Connection) -> Result<Reply>,
    ) -> Result<()> {
        let mut connection = self.connection.take().map_or_else(open, Ok)?;
        connection.get_mut().write_all(request.as_bytes())?;
        let Reply { is_good, is_last } = read_reply(&mut connection)?;
        self.connection = (!is_last).then_some(connection);
        ensure!(is_good, "the server replied with an error");
        Ok(())
    }

    fn reread(&mut self, path: &Path, bytes: u64, forget: bool) -> Result<()> {
        let file = self.file.take().map_or_else(|| open_and_cache(path, bytes), Ok)?;
        let file = self.file.insert(file);
        if forget {
            fadvise(&*file, 0, None, Advice::DontNeed)?;
        }
        let offset = CHUNK_BYTES * fastrand::u64(..bytes / CHUNK_BYTES);
        self.chunk.resize(CHUNK_BYTES as usize, 0);
        Ok(file.read_exact_at(&mut self.chunk, offset)?)
    }
}

fn open_and_cache(path: &Path, bytes: u64) -> Result<File> {
    let file = File::open(path)?;
    let mut reader = BufReader::with_capacity(1 << 20, (&file).take(bytes));
    std::io::copy(&mut reader, &mut std::io::sink())?;
    fadvise(&file, 0, None, Advice::Random)?;
    Ok(file)
}

fn connect(port: u16) -> Result<Connection> {
    let stream = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(BufReader::new(Box::new(stream)))
}

fn read_http_reply(connection: &mut Connection) -> Result<Reply> {
    let mut is_last = false;
    let status = read_line(connection)?;
    let mut body_bytes = 0;
    loop {
        let header = read_line(connection)?.to_lowercase();
        if header.is_empty() {
            break;
        }
        is_last |= header == "connection: close";
        if let Some(length) = header.strip_prefix("content-length:") {
            body_bytes = length.trim().parse()?;
        }
    }
    connection.read_exact(&mut vec![0; body_bytes])?;
    Ok(Reply { is_good: status.contains(" 200"), is_last })
}

fn read_line(connection: &mut Connection) -> Result<String> {
    Ok(connection.lines().next().context("the server hung up")??)
}
