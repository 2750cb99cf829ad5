//! A piece of a recording that needs no other to be read. An agent serves it as it is on disk.

use std::fmt;
use std::str::FromStr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail};
use cgmeter_model::{Interval, Period};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::format::{Decoder, TooLarge};

/// Decoding takes longer than whatever is done with the intervals.
const DECODERS: usize = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    /// The number of the file that it is from.
    pub file: u64,
    /// The version and the schema, and then the workloads.
    pub definitions: Vec<ByteBuf>,
    /// With none, there are no more pages.
    pub intervals: Vec<PackedInterval>,
    /// Why files before it could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct PackedInterval {
    pub id: i64,
    pub period: Period,
    /// Empty if it could not be read.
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

    /// `None` if this is the end. A page that would lead backwards is taken for that too.
    pub fn next_query(&self, query: PageQuery) -> Option<PageQuery> {
        let (file, after) = (self.file, self.intervals.last()?.id);
        ((file, after) > (query.file, query.after)).then_some(PageQuery { file, after, ..query })
    }

    /// Other threads decode the intervals by turns while `take` works.
    pub fn unpack(&self, mut take: impl FnMut(Unpacked) -> Result<()>) -> Result<()> {
        let (mut decoder, mut has_schema) = (Decoder::default(), false);
        for (at, definitions) in self.definitions.iter().enumerate() {
            // If later ones are damaged, only the intervals that refer to them fail.
            has_schema |= decode(&mut decoder, definitions)?.is_some() && at == 0;
        }
        thread::scope(|scope| {
            let queues: [_; DECODERS] = std::array::from_fn(|first| {
                let ((sender, queue), mut decoder) = (mpsc::sync_channel(4), decoder.clone());
                let own = self.intervals.iter().skip(first).step_by(DECODERS);
                let mut decoded = own.map(move |it| {
                    Ok(if has_schema { decode(&mut decoder, &it.record)?.flatten() } else { None })
                });
                scope.spawn(move || decoded.all(|it: Result<_>| sender.send(it).is_ok()));
                queue
            });
            self.intervals.iter().zip(queues.iter().cycle()).try_for_each(|(packed, queue)| {
                let interval = queue.recv().context("the decoder panicked")??;
                take(
                    interval.map_or(Unpacked::Damaged(packed.period), |it| {
                        Unpacked::Interval(it.into())
                    }),
                )
            })
        })
    }
}

/// `None` if the record is damaged.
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

/// As a URL's query.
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
