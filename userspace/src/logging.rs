//! The log, on standard error.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use cgmeter_diagnose::NoDiagnosis;
use cgmeter_model::text::escape_controls;
use env_logger::Target;
use log::{Level, LevelFilter};

use crate::charset::Charset;

/// How many lines may wait for a slow reader of standard error. Further lines are dropped.
const MAX_QUEUED_LINES: usize = 4096;

/// How long the process waits at exit for the queued lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Message>> = OnceLock::new();
static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

enum Message {
    Text(Vec<u8>),
    /// The writer drops this sender once it has written every earlier message.
    Flush(mpsc::Sender<()>),
}

/// Standard error. After [`never_block`], what is written goes through the queue.
pub struct Stderr;

/// Starts the log. It takes only our own records, since an HTTP library's could hold a secret header.
pub fn start(level: LevelFilter) {
    env_logger::Builder::new()
        .filter_module("cgmeter", level)
        .target(Target::Pipe(Box::new(Stderr)))
        .format(|out, record| {
            let label = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                Level::Info => "",
                Level::Debug | Level::Trace => "debug: ",
            };
            out.write_all(line(&format!("cgmeter: {label}{}", record.args())).as_bytes())
        })
        .init();
}

/// Reports the error that ends the process, at any log level.
pub fn report_failure(err: &anyhow::Error) {
    let mut text = line(&format!("cgmeter: error: {err:#}"));
    if let Some(no_diagnosis) = err.downcast_ref::<NoDiagnosis>() {
        text.extend(no_diagnosis.listing().iter().map(|item| line(item)));
    }
    // If standard error is gone too, only the exit status is left.
    let _ = Stderr.write_all(text.as_bytes());
}

/// Every message is one line, so that no name or answer that it quotes can forge another.
fn line(message: &str) -> String {
    format!("{}\n", Charset::current().fit(&escape_controls(message)))
}

/// From now on the log is written on a thread of its own, so that a full pipe holds nothing up.
pub fn never_block() -> io::Result<()> {
    let (queue, messages) = mpsc::sync_channel(MAX_QUEUED_LINES);
    let write = move || {
        for message in messages {
            match message {
                // If standard error is gone, there is nobody to tell.
                Message::Text(text) => drop(io::stderr().write_all(&text)),
                Message::Flush(done) => drop(done),
            }
        }
    };
    thread::Builder::new().name("log".to_owned()).spawn(write)?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn dropped_lines() -> u64 {
    DROPPED_LINES.load(Ordering::Relaxed)
}

/// Waits a moment for what is queued to be written.
pub fn finish() {
    let (done, is_done) = mpsc::channel();
    let Some(queue) = QUEUE.get() else { return };
    if queue.try_send(Message::Flush(done)).is_ok() {
        let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Write for Stderr {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(text) };
        if queue.try_send(Message::Text(text.to_vec())).is_err() {
            DROPPED_LINES.fetch_add(1, Ordering::Relaxed);
        }
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
