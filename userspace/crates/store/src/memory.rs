//! An agent's recent past, kept compressed in its memory. Every interval is kept whole: when the
//! memory is full, the oldest go.

use std::collections::VecDeque;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use cgmeter_model::{Period, Schema, VERSION};
use foldhash::HashMap;

use super::format::{Decoder, Record, decompress};
use super::limits::Limits;
use super::public::{AnswerEncoder, make_public};
use super::{Access, Block, Definition, Extent, Replay};

/// A history ends at this age or at this size, whichever comes first.
pub const LONGEST: Duration = Duration::from_secs(15 * 60);
pub const MOST_BYTES: usize = 32 << 20;

// A stream defines all of a history's definitions at its start.
const _: () = assert!(MOST_BYTES <= Limits::DEFAULT.workload_bytes);

#[derive(Default)]
pub struct History {
    schema: Arc<Schema>,
    intervals: VecDeque<Stored>,
    /// What the stored rows refer to, by number.
    definitions: HashMap<u64, Referenced>,
    /// The memory that the intervals and the definitions take.
    bytes: usize,
}

struct Stored {
    number: u64,
    end_mono_ns: u64,
    period: Period,
    record: Bytes,
}

/// A definition, and the last interval that refers to it.
struct Referenced {
    definition: Definition,
    last_interval: u64,
}

/// Which part of the history is wanted.
#[derive(Clone)]
pub enum HistoryQuery {
    /// The intervals that ended within this time of the newest.
    Since(Duration),
    /// The intervals after this number. A number that this agent has not reached comes from before a
    /// restart, and asks for all of them.
    After(u64),
    /// For each of these Unix times, the first interval that ends after it.
    FirstAfter(Vec<u64>),
}

impl History {
    pub fn push(&mut self, block: &Block) {
        if !block.is_storable() {
            return;
        }
        for (number, definition) in &block.definitions {
            let referenced = self.definitions.entry(*number).or_insert_with(|| {
                self.bytes += definition.footprint_bytes();
                Referenced { definition: definition.clone(), last_interval: 0 }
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
            for (_, unused) in self
                .definitions
                .extract_if(|_, referenced| referenced.last_interval <= oldest.number)
            {
                self.bytes -= unused.definition.footprint_bytes();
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
    ) -> Box<dyn Iterator<Item = Bytes> + Send> {
        let mut head = vec![Record::Version(VERSION)];
        let encode = |record: Record| record.encode();
        if access == Access::Public {
            let mut encoder = AnswerEncoder::default();
            // An interval fails only if it is too large for any reader.
            let rest = self.replay_with(query, access).flatten().flat_map(move |interval| {
                let (lacking, record) = encoder.encode(&interval);
                lacking.into_iter().map(encode).chain([record])
            });
            return Box::new(head.into_iter().map(encode).chain(rest));
        }
        let (Decoder { schema, definitions, .. }, records) = self.records(&query);
        if !records.is_empty() {
            head.push(Record::Schema(schema));
        }
        head.extend(Record::of_definitions(&Vec::from_iter(definitions), Limits::DEFAULT));
        Box::new(head.into_iter().map(encode).chain(records))
    }

    pub fn replay(&self, query: HistoryQuery) -> Replay {
        self.replay_with(query, Access::Full)
    }

    pub fn replay_with(&self, query: HistoryQuery, access: Access) -> Replay {
        let (mut decoder, records) = self.records(&query);
        let decode = move |record| {
            let mut interval = decoder.next(&mut decompress(record)).transpose()?;
            if let Ok(interval) = &mut interval
                && access == Access::Public
            {
                make_public(interval);
            }
            Some(interval)
        };
        Box::new(records.into_iter().filter_map(decode))
    }

    /// The records that are wanted, and a decoder that knows all that they refer to.
    fn records(&self, query: &HistoryQuery) -> (Decoder, Vec<Bytes>) {
        let wanted = self.select(query);
        let first = wanted.first().map_or(u64::MAX, |first| first.number);
        let used =
            self.definitions.iter().filter(|(_, referenced)| referenced.last_interval >= first);
        let definitions =
            used.map(|(number, referenced)| (*number, referenced.definition.clone())).collect();
        let records = wanted.into_iter().map(|stored| stored.record.clone()).collect();
        (Decoder { schema: self.schema.clone(), definitions, ..Decoder::default() }, records)
    }

    fn select(&self, query: &HistoryQuery) -> Vec<&Stored> {
        let now_mono_ns = self.intervals.back().map_or(0, |newest| newest.end_mono_ns);
        let mut reached_unix_ns = 0;
        let is_wanted = |stored: &&Stored| match query {
            HistoryQuery::Since(since) => {
                Duration::from_nanos(now_mono_ns - stored.end_mono_ns) < *since
            }
            HistoryQuery::After(number) => {
                stored.number > *number || *number > self.newest_number()
            }
            HistoryQuery::FirstAfter(times) => {
                let answered = reached_unix_ns..stored.period.end_unix_ns;
                reached_unix_ns = reached_unix_ns.max(answered.end);
                times.iter().any(|time| answered.contains(time))
            }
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

impl FromStr for HistoryQuery {
    type Err = anyhow::Error;

    /// Parses a URL's query.
    fn from_str(query: &str) -> Result<Self> {
        Ok(match query.split_once('=') {
            None if query.is_empty() => Self::After(0),
            Some(("after", number)) => Self::After(number.parse()?),
            Some(("since", seconds)) => Self::Since(Duration::try_from_secs_f64(seconds.parse()?)?),
            Some(("first_after", times)) => {
                Self::FirstAfter(times.split(',').map(str::parse).collect::<Result<_, _>>()?)
            }
            _ => bail!("unknown query"),
        })
    }
}
