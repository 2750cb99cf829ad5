//! What a reader without the token gets. It is made from the model as it is served, and nothing is
//! copied unread. So it holds for whatever is on the disk, whichever release wrote it.

use cgmeter_model::{Details, Interval, Row, VERSION};
use foldhash::HashSet;

use crate::format::Record;
use crate::limits::Limits;
use crate::recording::{PackedInterval, Page, Unpacked};
use crate::{BlockEncoder, Extent};

/// It stands for any reason why a recording cannot be read, since those name files.
const REASON_WITHHELD: &str = "the reason is given only to a reader with the agent's token";

/// How much of the history a reader gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No processes, stacks or free text
    Public,
    Full,
}

/// Encodes intervals of one schema anew, for one answer.
#[derive(Default)]
pub struct AnswerEncoder {
    blocks: BlockEncoder,
    has_schema: bool,
    defined: HashSet<u64>,
}

/// A new member does not compile until it has been classified here.
pub fn make_public(interval: &mut Interval) {
    let Interval {
        rows,
        late_rows,
        health,
        number: _,
        span: _,
        clock: _,
        schema: _,
        resources: _,
        is_attributed: _,
    } = interval;
    health.make_public();
    for row in rows.iter_mut().chain(late_rows) {
        let Row { details, workload: _, span: _, usage: _, culprits: _, ended: _, folded: _ } = row;
        let Details {
            processes,
            findings,
            replies,
            longest_wait_ns: _,
            relations: _,
            losses: _,
            setup: _,
            tasks: _,
            interference: _,
        } = details;
        if let Some(findings) = findings {
            findings.make_public();
        }
        if let Some(replies) = replies {
            replies.make_public();
        }
        processes.clear();
    }
}

impl AnswerEncoder {
    /// The records that the reader lacks for the interval, and then its own, which is encoded.
    pub fn encode(&mut self, interval: &Interval) -> (Vec<Record>, bytes::Bytes) {
        let mut block = self.blocks.encode(interval);
        let mut records = Vec::new();
        if !std::mem::replace(&mut self.has_schema, true) {
            records.push(Record::Schema(block.schema));
        }
        block.definitions.retain(|(number, _)| self.defined.insert(*number));
        records.extend(Record::of_definitions(&block.definitions, Limits::DEFAULT));
        (records, block.record)
    }
}

impl Page {
    /// A damaged interval is sent with an empty record, which a reader takes as damaged too.
    pub fn into_public(self) -> Self {
        let Self { file, intervals, unreadable, definitions: _ } = &self;
        let without_record =
            |packed: &PackedInterval| PackedInterval::new(packed.id, packed.period);
        let mut intervals = Vec::from_iter(intervals.iter().map(without_record));
        let mut unfilled = intervals.iter_mut();
        let mut definitions = vec![Vec::from(Record::Version(VERSION).encode()).into()];
        let mut encoder = AnswerEncoder::default();
        // The agent's budget for readers counts the time of this thread. It fails only if the closure does.
        let _ = self.unpack_on_this_thread(Limits::DEFAULT, |unpacked| {
            if let (Some(packed), Unpacked::Interval(mut interval)) = (unfilled.next(), unpacked) {
                make_public(&mut interval);
                let (lacking, record) = encoder.encode(&interval);
                definitions.extend(lacking.iter().map(|record| Vec::from(record.encode()).into()));
                packed.record = Vec::from(record).into();
            }
            Ok(())
        });
        let unreadable = vec![REASON_WITHHELD.to_owned(); unreadable.len()];
        Self { file: *file, definitions, intervals, unreadable }
    }
}

impl Extent {
    pub fn make_public(&mut self) {
        let Self { unreadable, version: _, period: _, last: _, memory_start_unix_ns: _, hosts: _ } =
            self;
        if let Some(reason) = unreadable {
            REASON_WITHHELD.clone_into(reason);
        }
    }
}
