//! An agent's recent past, kept compressed in its memory. Every interval is kept whole: when the
//! memory is full, the oldest go.

use std::collections::VecDeque;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use cgmeter_model::{Period, Schema, VERSION, Workload};
use foldhash::HashMap;

use super::format::{Block, Decoder, Record, decompress};
use super::{Extent, Replay};

pub const LONGEST: Duration = Duration::from_secs(15 * 60);
pub const MOST_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct History {
    schema: Arc<Schema>,
    intervals: VecDeque<Stored>,
    /// By their numbers in the stored rows.
    identities: HashMap<u64, Referenced>,
    bytes: usize,
}

struct Stored {
    number: u64,
    end_mono_ns: u64,
    period: Period,
    record: Bytes,
}

/// A workload, and the last interval that refers to it.
struct Referenced {
    workload: Arc<Workload>,
    last_interval: u64,
}

/// Which part of the history is wanted.
#[derive(Clone, Copy)]
pub enum HistoryQuery {
    /// The intervals that ended within this time of the newest.
    Since(Duration),
    /// Those after this number. A number that is yet to come was an earlier agent's, and gets all.
    After(u64),
}

impl History {
    pub fn push(&mut self, block: &Block) {
        let Block { number, end_mono_ns, period, .. } = *block;
        for (its_number, workload) in &block.workloads {
            let referenced = self.identities.entry(*its_number).or_insert_with(|| {
                self.bytes += size(workload);
                Referenced { workload: workload.clone(), last_interval: 0 }
            });
            referenced.last_interval = number;
        }
        let stored = Stored { number, end_mono_ns, period, record: block.record.clone() };
        self.bytes += stored.size();
        self.intervals.push_back(stored);
        self.schema = block.schema.clone();

        let expired_ns = end_mono_ns.saturating_sub(LONGEST.as_nanos() as u64);
        while let Some(oldest) = self.intervals.pop_front_if(|oldest| {
            oldest.number != number && (self.bytes > MOST_BYTES || oldest.end_mono_ns < expired_ns)
        }) {
            let unused = self.identities.extract_if(|_, it| it.last_interval <= oldest.number);
            self.bytes -= oldest.size() + unused.map(|(_, it)| size(&it.workload)).sum::<usize>();
        }
    }

    pub fn extent(&self) -> Option<Extent> {
        Extent::of_memory(self.intervals.iter().map(|stored| stored.period))
    }

    /// A stream in the current format, in pieces that are made as they are asked for.
    pub fn stream(&self, query: HistoryQuery) -> impl Iterator<Item = Bytes> + Send + use<> {
        let (Decoder { schema, workloads, .. }, records) = self.records(query);
        let mut head = vec![Record::Version(VERSION)];
        head.extend((!records.is_empty()).then_some(Record::Schema(schema)));
        head.extend(Record::of_workloads(&Vec::from_iter(workloads)));
        head.into_iter().map(|record| record.encode()).chain(records)
    }

    pub fn replay(&self, query: HistoryQuery) -> Replay {
        let (mut decoder, records) = self.records(query);
        let decode = move |record| decoder.next(&mut decompress(record)).transpose();
        Box::new(records.into_iter().filter_map(decode))
    }

    /// The records that are wanted, and a decoder that knows all that they refer to.
    fn records(&self, query: HistoryQuery) -> (Decoder, Vec<Bytes>) {
        let wanted = self.select(query);
        let first = wanted.first().map_or(u64::MAX, |first| first.number);
        let used = self.identities.iter().filter(|(_, it)| it.last_interval >= first);
        let workloads = used.map(|(number, it)| (*number, it.workload.clone())).collect();
        let records = wanted.into_iter().map(|stored| stored.record.clone()).collect();
        (Decoder { schema: self.schema.clone(), workloads, defined_bytes: 0 }, records)
    }

    fn select(&self, query: HistoryQuery) -> Vec<&Stored> {
        let now_ns = self.intervals.back().map_or(0, |newest| newest.end_mono_ns);
        let is_wanted = |stored: &&Stored| match query {
            HistoryQuery::Since(since) => Duration::from_nanos(now_ns - stored.end_mono_ns) < since,
            HistoryQuery::After(number) => stored.number > number || number > self.newest_number(),
        };
        self.intervals.iter().filter(is_wanted).collect()
    }

    fn newest_number(&self) -> u64 {
        self.intervals.back().map_or(0, |newest| newest.number)
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Stored {
    fn size(&self) -> usize {
        size_of::<Self>() + self.record.len()
    }
}

/// The memory that an identity takes. Each string also costs its place in a list, and what the
/// allocator adds to it.
fn size(workload: &Workload) -> usize {
    const EACH_STRING: usize = 48;
    let attributes = workload.attributes.iter().map(|(key, it)| key.len() + it.text().len());
    let own = workload.path().map_or(0, |path| path.as_bytes().len()) + workload.name.len();
    let strings = attributes.chain([own]).map(|bytes| bytes + 2 * EACH_STRING);
    size_of::<(Workload, Referenced)>() + strings.sum::<usize>()
}

impl FromStr for HistoryQuery {
    type Err = anyhow::Error;

    /// From a URL's query.
    fn from_str(query: &str) -> Result<Self> {
        Ok(match query.split_once('=') {
            None if query.is_empty() => Self::After(0),
            Some(("after", number)) => Self::After(number.parse()?),
            Some(("since", seconds)) => Self::Since(Duration::try_from_secs_f64(seconds.parse()?)?),
            _ => bail!("unknown query"),
        })
    }
}
