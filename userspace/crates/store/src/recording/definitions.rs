//! Reads the schema, the workloads and the setups of a group, in bounded memory. What is said here
//! of workloads holds for setups too.
//!
//! The recorder keeps a group's workloads within the limit, so they are unpacked once and held. A
//! recording may also have groups that are far larger. For those, each interval gets only the
//! workloads that it refers to.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use anyhow::{Result, bail};
use cgmeter_model::{Interval, Key, Schema, Setup, Workload};
use flate2::bufread::GzDecoder;
use foldhash::{HashMap, HashSet};

use crate::definition::{Definition, Lookup};
use crate::format::{Content, Intervals};
use crate::limits::{Limits, check_bytes, total_bytes};

/// The most that the numbers of a group's workloads may take. That is 70,000 new ones in each interval.
const MOST_INDEX_BYTES: usize = 32 << 20;

/// How many times over a large group's workloads may be unpacked again. Most are needed only once, but
/// a crafted group could ask for all of them in each interval.
const MOST_PASSES: usize = 8;

#[derive(Default)]
pub struct Definitions<'a> {
    limits: Limits,
    schema: Option<Arc<Schema>>,
    /// All of the workloads, or in a large group those of the last interval.
    held: HashMap<u64, Definition>,
    pieces: Vec<Piece<'a>>,
    /// What all of the workloads would take in memory, and what their numbers in `pieces` do.
    definition_bytes: usize,
    index_bytes: usize,
    /// What all of the pieces unpack to, and how much of that has been unpacked again.
    cbor_bytes: usize,
    reread_bytes: usize,
}

/// One gzip member, and the numbers of the workloads that it defines.
struct Piece<'a> {
    gzip: &'a [u8],
    numbers: Vec<u64>,
}

/// What one gzip member holds.
#[derive(Default)]
struct Member {
    schema: Option<Arc<Schema>>,
    definitions: Vec<(u64, Definition)>,
    cbor_bytes: usize,
}

/// Notes which numbers an interval refers to, and answers each with a placeholder.
struct NotedNumbers {
    numbers: HashSet<u64>,
    workload: Arc<Workload>,
    setup: Arc<Setup>,
}

impl<'a> Definitions<'a> {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Adds the definitions that came with one interval. After an error, those before it are kept.
    pub fn add(&mut self, mut gzip: &'a [u8]) -> Result<()> {
        let earlier_bytes = self.cbor_bytes;
        while !gzip.is_empty() {
            let start = gzip;
            let member = Member::read(&mut gzip, self.limits)?;
            self.cbor_bytes += member.cbor_bytes;
            check_bytes(self.cbor_bytes - earlier_bytes, most_cbor_bytes(self.limits))?;
            self.schema = member.schema.or(self.schema.take());
            self.add_piece(start, member.definitions)?;
        }
        Ok(())
    }

    fn add_piece(&mut self, gzip: &'a [u8], definitions: Vec<(u64, Definition)>) -> Result<()> {
        self.index_bytes += size_of::<Piece>() + definitions.len() * size_of::<u64>();
        check_bytes(self.index_bytes, MOST_INDEX_BYTES)?;
        let numbers = definitions.iter().map(|(number, _)| *number).collect();
        self.pieces.push(Piece { gzip, numbers });
        self.definition_bytes += total_bytes(&definitions);
        if self.holds_all() {
            self.held.extend(definitions);
        } else {
            self.held = HashMap::default();
        }
        Ok(())
    }

    /// If it does not, each interval needs a [`load`](Self::load) first.
    pub fn holds_all(&self) -> bool {
        self.limits.check_definitions(self.definition_bytes).is_ok()
    }

    /// Holds what the interval at `position` refers to, and nothing else.
    pub fn load(&mut self, intervals: &Intervals, position: usize) -> Result<()> {
        let mut noted = NotedNumbers::new();
        intervals.get(position, &Arc::default(), &mut noted)?;
        let mut wanted = noted.numbers;
        self.held.retain(|number, _| wanted.remove(number));
        let mut held_bytes: usize = self.held.values().map(|held| held.footprint_bytes()).sum();
        for Piece { gzip, numbers } in &self.pieces {
            if !numbers.iter().any(|number| wanted.contains(number)) {
                continue;
            }
            let member = Member::read(&mut &**gzip, self.limits)?;
            self.reread_bytes += member.cbor_bytes;
            check_bytes(self.reread_bytes, MOST_PASSES * self.cbor_bytes)?;
            for (number, definition) in member.definitions {
                if wanted.remove(&number) {
                    held_bytes += definition.footprint_bytes();
                    self.limits.check_definitions(held_bytes)?;
                    self.held.insert(number, definition);
                }
            }
        }
        Ok(())
    }

    /// It fails if the schema, or a workload that the interval refers to, was lost.
    pub fn restore(&self, intervals: &Intervals, position: usize) -> Result<Interval> {
        let Some(schema) = &self.schema else { bail!("the schema is missing") };
        intervals.get(position, schema, &mut &self.held)
    }
}

impl NotedNumbers {
    fn new() -> Self {
        let workload = Workload::new(Key::Unattributed).into();
        Self { numbers: HashSet::default(), workload, setup: Arc::default() }
    }

    fn note(&mut self, number: u64) -> Option<()> {
        self.numbers.insert(number);
        check_bytes(self.numbers.len() * size_of::<u64>(), MOST_INDEX_BYTES).ok()
    }
}

impl Lookup for NotedNumbers {
    fn workload(&mut self, number: u64) -> Option<Arc<Workload>> {
        self.note(number).map(|()| self.workload.clone())
    }

    fn setup(&mut self, number: u64) -> Option<Arc<Setup>> {
        self.note(number).map(|()| self.setup.clone())
    }
}

impl Member {
    /// Reads the first member of `gzip`, and moves past it.
    fn read(gzip: &mut &[u8], limits: Limits) -> Result<Self> {
        let most_bytes = most_cbor_bytes(limits);
        let mut cbor = BufReader::new(GzDecoder::new(gzip).take(most_bytes as u64 + 1));
        let mut member = Self::default();
        let mut held_bytes = 0;
        // Reading to the end verifies the checksum.
        while !cbor.fill_buf()?.is_empty() {
            let record = Content::read(&mut cbor, limits);
            member.cbor_bytes = most_bytes + 1 - cbor.get_ref().limit() as usize;
            check_bytes(member.cbor_bytes, most_bytes)?;
            match record? {
                Content::Version => {}
                Content::Schema(schema) => member.schema = Some(schema),
                Content::Definitions(definitions) => {
                    held_bytes += total_bytes(&definitions);
                    limits.check_definitions(held_bytes)?;
                    member.definitions.extend(definitions);
                }
                Content::Intervals(_) => bail!("an interval is among the definitions"),
            }
        }
        Ok(member)
    }
}

/// The definitions that come with one interval are its workloads, and perhaps a schema.
fn most_cbor_bytes(limits: Limits) -> usize {
    limits.workload_bytes + limits.record_bytes
}

/// The name of the host, from the definitions that start a group. It unpacks little more than the schema.
pub fn host_name(mut gzip: &[u8]) -> Option<String> {
    /// The version comes first, and then the schema.
    const MOST_MEMBERS: usize = 2;
    /// This is read for many groups, so one that is crafted must cost little. A schema takes some 10 kB.
    const LIMITS: Limits =
        Limits { record_bytes: 2 << 20, workload_bytes: 2 << 20, ..Limits::DEFAULT };
    let mut members = (0..MOST_MEMBERS).map_while(|_| Member::read(&mut gzip, LIMITS).ok());
    members.find_map(|member| member.schema)?.node_name.clone()
}
