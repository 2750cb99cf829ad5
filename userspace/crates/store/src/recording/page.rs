//! A piece of a recording that can be read by itself.

use std::fmt;
use std::str::FromStr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail};
use cgmeter_model::{Interval, Period};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::format::{Decoder, TooLarge};

/// How many threads decode a page. Decoding takes longer than whatever is done with the intervals.
const DECODERS: usize = 2;

/// How many decoded intervals each of those threads may have waiting.
const QUEUED_INTERVALS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    /// The number of the file that the page is from.
    pub file: u64,
    /// The version and the schema, and then the workloads.
    pub definitions: Vec<ByteBuf>,
    /// If this is empty, there are no more pages.
    pub intervals: Vec<PackedInterval>,
    /// Why any files before this one could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct PackedInterval {
    pub id: i64,
    pub period: Period,
    /// It is empty if the record could not be read.
    pub record: ByteBuf,
}

pub enum Unpacked {
    Interval(Box<Interval>),
    Damaged(Period),
}

/// The intervals that overlap `period`, and come after the one with the id `after` in the file `file`.
#[derive(Clone, Copy)]
pub struct PageQuery {
    pub period: Period,
    pub file: u64,
    pub after: i64,
}

impl Page {
    pub fn unreadable(err: anyhow::Error) -> Self {
        Self { unreadable: vec![format!("{err:#}")], ..Self::default() }
    }

    /// The query for the page after this one, which `query` gave. `None` at the end, and also if the
    /// next query would not be further on, so that a faulty page cannot cause an endless loop.
    pub fn next_query(&self, query: PageQuery) -> Option<PageQuery> {
        let next = PageQuery { file: self.file, after: self.intervals.last()?.id, ..query };
        let is_further_on = (next.file, next.after) > (query.file, query.after);
        is_further_on.then_some(next)
    }

    /// Hands `take` each interval in order. Other threads take turns to decode them meanwhile.
    pub fn unpack(&self, mut take: impl FnMut(Unpacked) -> Result<()>) -> Result<()> {
        let decoder = self.decoder()?;
        thread::scope(|scope| {
            let queues: [_; DECODERS] = std::array::from_fn(|turn| {
                let (sender, queue) = mpsc::sync_channel(QUEUED_INTERVALS);
                let mut decoder = decoder.clone();
                scope.spawn(move || {
                    for packed in self.intervals.iter().skip(turn).step_by(DECODERS) {
                        if sender.send(packed.unpack(decoder.as_mut())).is_err() {
                            break;
                        }
                    }
                });
                queue
            });
            for queue in queues.iter().cycle().take(self.intervals.len()) {
                take(queue.recv().context("the decoder panicked")??)?;
            }
            Ok(())
        })
    }

    /// A decoder that has read the definitions. `None` if the first, which has the schema, is missing or
    /// damaged. If a later one is damaged, only the intervals that refer to its workloads are lost.
    fn decoder(&self) -> Result<Option<Decoder>> {
        let mut decoder = Decoder::default();
        let mut has_schema = false;
        for (index, definitions) in self.definitions.iter().enumerate() {
            let is_intact = decode(&mut decoder, definitions)?.is_some();
            if index == 0 {
                has_schema = is_intact;
            }
        }
        Ok(has_schema.then_some(decoder))
    }
}

impl PackedInterval {
    /// Without a decoder, every interval counts as damaged.
    fn unpack(&self, decoder: Option<&mut Decoder>) -> Result<Unpacked> {
        if let Some(decoder) = decoder
            && let Some(Some(interval)) = decode(decoder, &self.record)?
        {
            return Ok(Unpacked::Interval(Box::new(interval)));
        }
        Ok(Unpacked::Damaged(self.period))
    }
}

/// `None` if the records are damaged, and `Some(None)` if they are intact but hold no interval. Only
/// records that are too large are an error.
fn decode(decoder: &mut Decoder, gzip: &[u8]) -> Result<Option<Option<Interval>>> {
    match decoder.checked(gzip) {
        Err(err) if err.is::<TooLarge>() => Err(err.context("the recording is refused")),
        decoded => Ok(decoded.ok()),
    }
}

impl PageQuery {
    pub fn first(period: Period) -> Self {
        Self { period, file: 0, after: 0 }
    }
}

/// Writes it as a URL's query.
impl fmt::Display for PageQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { period: Period { start_unix_ns, end_unix_ns }, file, after } = self;
        write!(f, "start={start_unix_ns}&end={end_unix_ns}&file={file}&after={after}")
    }
}

impl FromStr for PageQuery {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::first(Period::ALL);
        for pair in text.split_terminator('&') {
            match pair.split_once('=') {
                Some(("start", ns)) => query.period.start_unix_ns = ns.parse()?,
                Some(("end", ns)) => query.period.end_unix_ns = ns.parse()?,
                Some(("file", number)) => query.file = number.parse()?,
                Some(("after", id)) => query.after = id.parse()?,
                _ => bail!("unknown query"),
            }
        }
        Ok(query)
    }
}
