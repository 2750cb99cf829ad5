//! A piece of a recording that can be read by itself.

use std::fmt;
use std::str::FromStr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, bail};
use cgmeter_model::{Interval, Period};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::definitions::Definitions;
use crate::format::Record;
use crate::limits::{Limits, TooLarge};

/// How many threads decode a page. Decoding takes longer than whatever is done with the intervals.
const DECODERS: usize = 2;

/// How many decoded intervals each of those threads may have waiting.
const QUEUED_INTERVALS: usize = 4;

/// A block beyond the limits costs only itself. But each takes a while to refuse, so a file that has
/// this many is taken to be crafted, and the rest of it is skipped.
pub const MOST_OVERSIZED: usize = 8;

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

    /// Hands `take` each interval in order, and returns the errors of the blocks that were beyond the
    /// limits. It stops at [`MOST_OVERSIZED`] of those.
    pub fn unpack(
        &self,
        limits: Limits,
        mut take: impl FnMut(Unpacked) -> Result<()>,
    ) -> Result<Vec<TooLarge>> {
        let mut oversized = Vec::new();
        let mut definitions = Definitions::new(limits);
        for gzip in &self.definitions {
            // If these are damaged, only the intervals that refer to them are lost.
            if let Err(err) = definitions.add(gzip) {
                oversized.extend(err.downcast::<TooLarge>());
            }
            if oversized.len() >= MOST_OVERSIZED {
                return Ok(oversized);
            }
        }
        let take_all = |decoded: &mut dyn Iterator<Item = Result<Interval>>| {
            for (packed, interval) in self.intervals.iter().zip(decoded) {
                take(match interval {
                    Ok(interval) => Unpacked::Interval(interval.into()),
                    Err(err) => {
                        oversized.extend(err.downcast::<TooLarge>());
                        Unpacked::Damaged(packed.period)
                    }
                })?;
                if oversized.len() >= MOST_OVERSIZED {
                    break;
                }
            }
            Ok(())
        };
        if definitions.holds_all() {
            self.decode_on_threads(&definitions, limits, take_all)?;
        } else {
            self.decode_one_by_one(definitions, limits, take_all)?;
        }
        Ok(oversized)
    }

    /// Other threads take turns to decode the intervals while `take_all` works on them.
    fn decode_on_threads(
        &self,
        definitions: &Definitions<'_>,
        limits: Limits,
        take_all: impl FnOnce(&mut dyn Iterator<Item = Result<Interval>>) -> Result<()>,
    ) -> Result<()> {
        thread::scope(|scope| {
            let queues: [_; DECODERS] = std::array::from_fn(|turn| {
                let (sender, queue) = mpsc::sync_channel(QUEUED_INTERVALS);
                scope.spawn(move || {
                    for packed in self.intervals.iter().skip(turn).step_by(DECODERS) {
                        let stored = Record::read_interval(&packed.record, limits);
                        if sender
                            .send(stored.and_then(|stored| definitions.restore(stored)))
                            .is_err()
                        {
                            break;
                        }
                    }
                });
                queue
            });
            take_all(&mut queues.iter().cycle().map_while(|queue| queue.recv().ok()))
        })
    }

    /// In a large group each interval has workloads of its own, so none is decoded ahead.
    fn decode_one_by_one(
        &self,
        mut definitions: Definitions<'_>,
        limits: Limits,
        take_all: impl FnOnce(&mut dyn Iterator<Item = Result<Interval>>) -> Result<()>,
    ) -> Result<()> {
        take_all(&mut self.intervals.iter().map(|packed| {
            let stored = Record::read_interval(&packed.record, limits)?;
            definitions.load(&stored)?;
            definitions.restore(stored)
        }))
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
