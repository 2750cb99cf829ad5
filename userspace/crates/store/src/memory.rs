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
use super::limits::Limits;
use super::{Access, Extent, Replay, public};

/// A history ends at this age or at this size, whichever comes first.
pub const LONGEST: Duration = Duration::from_secs(15 * 60);
pub const MOST_BYTES: usize = 32 << 20;

// A stream defines all of a history's workloads at its start.
const _: () = assert!(MOST_BYTES <= Limits::DEFAULT.workload_bytes);

#[derive(Default)]
pub struct History {
    schema: Arc<Schema>,
    intervals: VecDeque<Stored>,
    /// The workloads that the stored rows refer to, by their numbers.
    workloads: HashMap<u64, Referenced>,
    /// The memory that the intervals and the workloads take.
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
    /// The intervals after this number. A number that this agent has not reached comes from before a
    /// restart, and asks for all of them.
    After(u64),
}

impl History {
    pub fn push(&mut self, block: &Block) {
        if !block.is_storable() {
            return;
        }
        for (number, workload) in &block.workloads {
            let referenced = self.workloads.entry(*number).or_insert_with(|| {
                self.bytes += workload.footprint_bytes();
                Referenced { workload: workload.clone(), last_interval: 0 }
            });
            referenced.last_interval = block.number;
        }
        let Block { number, end_mono_ns, period, .. } = *block;
        let stored = Stored { number, end_mono_ns, period, record: block.record.clone() };
        self.bytes += stored.bytes();
        self.intervals.push_back(stored);
        self.schema = block.schema.clone();
        self.drop_oldest(block);
    }

    /// Drops the intervals that are too old or do not fit, but never the newest.
    fn drop_oldest(&mut self, newest: &Block) {
        let expiry_mono_ns = newest.end_mono_ns.saturating_sub(LONGEST.as_nanos() as u64);
        while let Some(oldest) = self.intervals.pop_front_if(|oldest| {
            let must_go = self.bytes > MOST_BYTES || oldest.end_mono_ns < expiry_mono_ns;
            must_go && oldest.number != newest.number
        }) {
            self.bytes -= oldest.bytes();
            for (_, unused) in
                self.workloads.extract_if(|_, referenced| referenced.last_interval <= oldest.number)
            {
                self.bytes -= unused.workload.footprint_bytes();
            }
        }
    }

    pub fn extent(&self) -> Option<Extent> {
        let periods = Vec::from_iter(self.intervals.iter().map(|stored| stored.period));
        Extent::of_memory(self.schema.node_name.clone(), &periods)
    }

    /// A stream in the stored format, in pieces that are made as they are asked for.
    pub fn stream(
        &self,
        query: HistoryQuery,
        access: Access,
    ) -> impl Iterator<Item = Bytes> + Send + use<> {
        let (Decoder { schema, workloads, .. }, records) = self.records(query);
        let mut head = vec![Record::Version(VERSION)];
        if !records.is_empty() {
            head.push(Record::Schema(schema));
        }
        head.extend(Record::of_workloads(&Vec::from_iter(workloads), Limits::DEFAULT));
        head.into_iter().map(|record| record.encode()).chain(as_allowed(records, access))
    }

    pub fn replay(&self, query: HistoryQuery) -> Replay {
        self.replay_with(query, Access::Full)
    }

    pub fn replay_with(&self, query: HistoryQuery, access: Access) -> Replay {
        let (mut decoder, records) = self.records(query);
        let decode = move |record| decoder.next(&mut decompress(record)).transpose();
        Box::new(as_allowed(records, access).filter_map(decode))
    }

    /// The records that are wanted, and a decoder that knows all that they refer to.
    fn records(&self, query: HistoryQuery) -> (Decoder, Vec<Bytes>) {
        let wanted = self.select(query);
        let first = wanted.first().map_or(u64::MAX, |first| first.number);
        let used =
            self.workloads.iter().filter(|(_, referenced)| referenced.last_interval >= first);
        let workloads =
            used.map(|(number, referenced)| (*number, referenced.workload.clone())).collect();
        let records = wanted.into_iter().map(|stored| stored.record.clone()).collect();
        (Decoder { schema: self.schema.clone(), workloads, ..Decoder::default() }, records)
    }

    fn select(&self, query: HistoryQuery) -> Vec<&Stored> {
        let now_mono_ns = self.intervals.back().map_or(0, |newest| newest.end_mono_ns);
        let is_wanted = |stored: &&Stored| match query {
            HistoryQuery::Since(since) => {
                Duration::from_nanos(now_mono_ns - stored.end_mono_ns) < since
            }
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
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.record.len()
    }
}

/// The records in the form that `access` allows. Each is converted only when it is asked for.
fn as_allowed(records: Vec<Bytes>, access: Access) -> impl Iterator<Item = Bytes> {
    records.into_iter().filter_map(move |record| match access {
        Access::Full => Some(record),
        // It fails only for an interval that is too large for any reader.
        Access::Public => public::records(record).ok(),
    })
}

impl FromStr for HistoryQuery {
    type Err = anyhow::Error;

    /// Parses a URL's query.
    fn from_str(query: &str) -> Result<Self> {
        Ok(match query.split_once('=') {
            None if query.is_empty() => Self::After(0),
            Some(("after", number)) => Self::After(number.parse()?),
            Some(("since", seconds)) => Self::Since(Duration::try_from_secs_f64(seconds.parse()?)?),
            _ => bail!("unknown query"),
        })
    }
}
