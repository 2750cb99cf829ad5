//! A piece of a recording that can be read by itself.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow, bail};
use cgmeter_model::{Interval, Period, VERSION};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::definitions::Definitions;
use crate::extent::first_version;
use crate::format::Intervals;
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
    /// The version and the schema, and then the workloads and the setups.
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
    /// It is empty if the record could not be read, or is shared.
    pub record: ByteBuf,
    /// Whether it is in the same sealed record as the interval before it on the page.
    #[serde(default)]
    pub shares_record: bool,
    /// Its position in its record.
    #[serde(default)]
    pub position: usize,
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
    /// Whether only the first of them is wanted. An agent of version 1 cannot be told so.
    pub is_for_one: bool,
    /// The newest version of the format that both the reader and the agent know.
    pub version: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Threads {
    This,
    Others,
}

impl PackedInterval {
    /// It has no record yet.
    pub fn new(id: i64, period: Period) -> Self {
        Self { id, period, record: ByteBuf::new(), shares_record: false, position: 0 }
    }
}

impl Page {
    pub fn unreadable(err: anyhow::Error) -> Self {
        Self { unreadable: vec![format!("{err:#}")], ..Self::default() }
    }

    /// A reader that knows only an older version takes the page's records for damaged. This tells it why.
    pub fn explain_to(&mut self, query: PageQuery) {
        if query.version < VERSION && !self.intervals.is_empty() {
            let reason = format!("the agent's format is version {VERSION}; use a newer cgmeter");
            self.unreadable.push(reason);
        }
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
        take: impl FnMut(Unpacked) -> Result<()>,
    ) -> Result<Vec<TooLarge>> {
        self.unpack_on(Threads::Others, limits, take)
    }

    pub fn unpack_on_this_thread(
        &self,
        limits: Limits,
        take: impl FnMut(Unpacked) -> Result<()>,
    ) -> Result<Vec<TooLarge>> {
        self.unpack_on(Threads::This, limits, take)
    }

    fn unpack_on(
        &self,
        threads: Threads,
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
        if threads == Threads::Others && definitions.holds_all() {
            self.decode_on_threads(&definitions, limits, take_all)?;
        } else {
            self.decode_one_by_one(definitions, limits, take_all)?;
        }
        Ok(oversized)
    }

    /// Other threads take turns to decode the records while `take_all` works on them.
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
                    for sharing in self.by_record().skip(turn).step_by(DECODERS) {
                        let restore =
                            |record: &Intervals, position| definitions.restore(record, position);
                        if decode(sharing, limits, restore).any(|one| sender.send(one).is_err()) {
                            break;
                        }
                    }
                });
                queue
            });
            let turns = self.by_record().zip(queues.iter().cycle());
            take_all(&mut turns.flat_map(|(sharing, queue)| queue.iter().take(sharing.len())))
        })
    }

    /// In a large group each interval has workloads of its own, so none can be decoded ahead.
    fn decode_one_by_one(
        &self,
        definitions: Definitions<'_>,
        limits: Limits,
        take_all: impl FnOnce(&mut dyn Iterator<Item = Result<Interval>>) -> Result<()>,
    ) -> Result<()> {
        let definitions = RefCell::new(definitions);
        let restore = |record: &Intervals, position| {
            let mut definitions = definitions.borrow_mut();
            if !definitions.holds_all() {
                definitions.load(record, position)?;
            }
            definitions.restore(record, position)
        };
        take_all(&mut self.by_record().flat_map(|sharing| decode(sharing, limits, restore)))
    }

    /// The runs of intervals that share a record, which the first of each has.
    fn by_record(&self) -> impl Iterator<Item = &[PackedInterval]> {
        self.intervals.chunk_by(|_, later| later.shares_record)
    }
}

/// Gives a result for each of the intervals that share a record. Only the first has the cause of a
/// failure that they share, so that a record beyond the limits counts once.
fn decode(
    sharing: &[PackedInterval],
    limits: Limits,
    restore: impl Fn(&Intervals, usize) -> Result<Interval>,
) -> impl Iterator<Item = Result<Interval>> {
    let mut record = Intervals::read(&sharing[0].record, limits);
    sharing.iter().map(move |packed| match &mut record {
        Ok(record) => restore(record, packed.position),
        Err(err) => Err(std::mem::replace(err, anyhow!("its record is damaged"))),
    })
}

impl PageQuery {
    pub fn first(period: Period) -> Self {
        Self { period, file: 0, after: 0, is_for_one: false, version: VERSION }
    }
}

/// Writes it as a URL's query.
impl fmt::Display for PageQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            period: Period { start_unix_ns, end_unix_ns },
            file,
            after,
            is_for_one,
            version,
        } = self;
        write!(f, "start={start_unix_ns}&end={end_unix_ns}&file={file}&after={after}")?;
        if *version > first_version() {
            write!(f, "&version={version}&one={is_for_one}")?;
        }
        Ok(())
    }
}

impl FromStr for PageQuery {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self { version: first_version(), ..Self::first(Period::ALL) };
        for pair in text.split_terminator('&') {
            match pair.split_once('=') {
                Some(("start", ns)) => query.period.start_unix_ns = ns.parse()?,
                Some(("end", ns)) => query.period.end_unix_ns = ns.parse()?,
                Some(("file", number)) => query.file = number.parse()?,
                Some(("after", id)) => query.after = id.parse()?,
                Some(("one", is_for_one)) => query.is_for_one = is_for_one.parse()?,
                Some(("version", version)) => query.version = version.parse()?,
                _ => bail!("unknown query"),
            }
        }
        Ok(query)
    }
}
