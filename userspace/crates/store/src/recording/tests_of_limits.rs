//! Whatever is written can be read, and a block beyond the limits costs only itself.

use std::path::Path;
use std::sync::Arc;

use cgmeter_model::Field::{BlameOthersNs, CpuNs, WaitNs};
use cgmeter_model::{Culprit, Interval, Key, Period, Row, Schema, Workload};
use cgmeter_testing::{history, incidents, sample};
use proptest::collection::vec;
use proptest::prelude::*;
use rusqlite::Connection;

use super::group::Group;
use super::page::MOST_OVERSIZED;
use super::tests::{intervals, part, read, record, recorded, settings};
use super::*;
use crate::format::{self, Decoder, Record, decompress};
use crate::{Block, BlockEncoder, History, HistoryQuery};

/// A few dozen rows reach each of these.
const SMALL: Limits =
    Limits { record_bytes: 3 << 10, rows: 40, items: 200, workload_bytes: 40 << 10 };

/// What makes one interval. Its cgroups are numbered, and some numbers recur in other intervals.
#[derive(Clone, Debug)]
struct Shape {
    first_cgroup: usize,
    rows: usize,
    late_rows: usize,
    path_bytes: usize,
    buckets: usize,
    note_bytes: usize,
    schema: usize,
}

fn any_shape() -> impl Strategy<Value = Shape> {
    let rows = prop_oneof![4 => 0..12_usize, 1 => 0..70_usize];
    let path_bytes = prop_oneof![3 => Just(1), 3 => Just(900), 1 => 1..4000_usize];
    let buckets = prop_oneof![4 => 0..4_usize, 1 => 0..60_usize];
    let note_bytes = prop_oneof![9 => Just(0), 1 => 0..4000_usize];
    let schema = prop_oneof![9 => Just(0), 1 => Just(1)];
    (0..200_usize, rows, 0..4_usize, path_bytes, buckets, note_bytes, schema).prop_map(
        |(first_cgroup, rows, late_rows, path_bytes, buckets, note_bytes, schema)| Shape {
            first_cgroup,
            rows,
            late_rows,
            path_bytes,
            buckets,
            note_bytes,
            schema,
        },
    )
}

fn interval_of(at: u64, shape: &Shape) -> Interval {
    let cgroup = |number| sample::cgroup(&format!("/{}/{number}", "d".repeat(shape.path_bytes)));
    let row = |number: usize| {
        let amount = (number as u64 + at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 30;
        let usage = [(CpuNs, amount), (WaitNs, amount / 3)].into_iter().collect();
        let mut row = Row::new(cgroup(number), Default::default(), usage);
        row.usage.waits = vec![amount; shape.buckets];
        row.culprits.push(Culprit { workload: cgroup(number / 2), wait_ns: amount / 3 });
        row
    };
    let rows = |count| Vec::from_iter((shape.first_cgroup..).take(count).map(row));
    let mut interval = history::interval(at, rows(shape.rows));
    interval.late_rows = rows(shape.late_rows);
    interval.health.notes.push("n".repeat(shape.note_bytes));
    let events = interval.schema.events[..shape.schema].to_vec();
    interval.schema = Arc::new(Schema { events, ..Schema::default() });
    interval
}

fn blocks_of(intervals: &[Interval], limits: Limits) -> Vec<Block> {
    let mut encoder = BlockEncoder::default();
    encoder.limits = limits;
    intervals.iter().map(|interval| encoder.encode(interval)).collect()
}

/// Reads a recording by pages, which pass through CBOR as they do over HTTP. `None` stands for damage.
fn read_pages(path: &Path, limits: Limits) -> Vec<Option<Interval>> {
    let mut intervals = Vec::new();
    let mut query = Some(PageQuery::first(Period::ALL));
    while let Some(this_query) = query {
        let mut cbor = Vec::new();
        ciborium::into_writer(&Recording::at(path).page(this_query).unwrap(), &mut cbor).unwrap();
        let page: Page = ciborium::from_reader(&cbor[..]).unwrap();
        let keep = |unpacked| {
            intervals.push(match unpacked {
                Unpacked::Interval(interval) => Some(*interval),
                Unpacked::Damaged(_) => None,
            });
            Ok(())
        };
        page.unpack(limits, keep).unwrap();
        query = page.next_query(this_query);
    }
    intervals
}

/// Writes one file, as `save` does, with groups that are within `group_limits`.
fn saved(blocks: &[Block], group_limits: Limits) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = FileWriter::open(file.path()).unwrap();
    writer.group = Group::new(group_limits);
    writer.append(blocks).unwrap();
    writer.finish().unwrap();
    file
}

/// Reads a block as a stream of its own.
fn streamed(block: &Block, limits: Limits) -> Interval {
    let head = [Record::Schema(block.schema.clone())].into_iter();
    let head = head.chain(Record::of_definitions(&block.definitions, limits));
    let gzip = Vec::from_iter(head.map(|record| record.encode()).chain([block.record.clone()]));
    let mut decoder = Decoder { limits, ..Decoder::default() };
    decoder.next(&mut decompress(gzip.concat().into())).unwrap().unwrap()
}

/// The CPU time, the wait, and the wait that is blamed on workloads.
fn totals(interval: &Interval) -> [u64; 3] {
    let sum = |amount: fn(&Row) -> u64| interval.all_rows().map(amount).sum();
    let blamed = |row: &Row| {
        let named: u64 = row.culprits.iter().map(|culprit| culprit.wait_ns).sum();
        named + row.usage.or_zero(BlameOthersNs)
    };
    [sum(|row| row.usage.cpu_ns()), sum(|row| row.usage.wait_ns()), sum(blamed)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..cgmeter_testing::seeded() })]

    #[test]
    fn whatever_the_recorder_writes_the_readers_read(shapes in vec(any_shape(), 1..30)) {
        let all = Vec::from_iter((0..).zip(&shapes).map(|(at, shape)| interval_of(at, shape)));
        let mut blocks = Vec::new();
        let mut expected = Vec::new();
        for ((block, interval), shape) in blocks_of(&all, SMALL).into_iter().zip(&all).zip(&shapes) {
            if !block.is_storable() {
                prop_assert!(shape.note_bytes > SMALL.record_bytes / 4);
                continue;
            }
            let stored = streamed(&block, SMALL);
            let says_that_it_shrank = stored.health.notes.len() > interval.health.notes.len();
            prop_assert!(stored == *interval || says_that_it_shrank);
            prop_assert_eq!(totals(&stored), totals(interval));
            expected.push(Some(stored));
            blocks.push(block);
        }

        // The parts of a recording of this size hold a few intervals each.
        let folder = tempfile::tempdir().unwrap();
        let mut writer = FolderWriter::new(RecordSettings { most_bytes: 700_000, ..settings(folder.path()) });
        writer.limits = SMALL;
        writer.append(&blocks).unwrap();
        prop_assert!(read_pages(folder.path(), SMALL) == expected);
        // A reader can always hold all of a group that the recorder wrote.
        let database = saved(&blocks, SMALL);
        prop_assert!(each_group_is_held_whole(database.path()));
        prop_assert!(read_pages(database.path(), SMALL) == expected);

        // A recording may have groups of any size.
        let unlimited = Limits { workload_bytes: usize::MAX / 4, ..SMALL };
        prop_assert!(read_pages(saved(&blocks, unlimited).path(), SMALL) == expected);

        let mut history = History::default();
        blocks.iter().for_each(|block| history.push(block));
        let replayed = history.replay(HistoryQuery::After(0)).map(|interval| interval.unwrap().rows);
        prop_assert!(replayed.eq(expected.into_iter().flatten().map(|interval| interval.rows)));
    }
}

fn each_group_is_held_whole(path: &Path) -> bool {
    let mut query = Some(PageQuery::first(Period::ALL));
    while let Some(this_query) = query {
        let page = Recording::at(path).page(this_query).unwrap();
        let mut definitions = definitions::Definitions::new(SMALL);
        if page.definitions.iter().any(|gzip| definitions.add(gzip).is_err())
            || !definitions.holds_all()
        {
            return false;
        }
        query = page.next_query(this_query);
    }
    true
}

#[test]
fn an_interval_that_is_too_large_keeps_its_busiest_and_most_delayed() {
    let mut interval = churn(1, 60, 10).remove(0);
    interval.rows[7].usage.set(CpuNs, Some(1000));
    interval.rows[50].usage.set(WaitNs, Some(900));
    interval.rows.push(sample::row(Workload::new(Key::Idle).into(), &[(CpuNs, 1)]));
    let limits = Limits { rows: 40, ..Limits::DEFAULT };
    let stored = streamed(&blocks_of(&[interval.clone()], limits)[0], limits);
    assert!([7, 50, 60].iter().all(|at| stored.rows.contains(&interval.rows[*at])));
    let overflow = stored.rows.last().unwrap();
    assert_eq!((&overflow.workload.key, overflow.usage.cpu_ns()), (&Key::Overflow, 30 * 9));
}

#[test]
fn a_large_group_gives_each_interval_the_workloads_of_its_details() {
    let mut all = churn(8, 3, 3000);
    all.extend([incidents::interval(), incidents::slowed()]);
    let file = saved(&blocks_of(&all, Limits::DEFAULT), Limits::DEFAULT);
    let limits = Limits { workload_bytes: 40 << 10, ..Limits::DEFAULT };
    assert!(read_pages(file.path(), limits).into_iter().eq(all.into_iter().map(Some)));
}

#[test]
fn a_file_of_bombs_is_given_up_and_the_next_is_read() {
    let all = intervals(0..41);
    let folder = recorded(&all[..40]);
    record(settings(folder.path()), &all[40..]);
    // Each has too many rows, which is quicker to find than too many bytes.
    let interval = serde_json::json!({ "interval": {
        "number": 1, "span": all[0].span, "clock": all[0].clock, "health": {}, "late_rows": {},
        "rows": { "workloads": [vec![0; Limits::DEFAULT.rows + 1]] },
    }});
    let mut cbor = Vec::new();
    ciborium::into_writer(&interval, &mut cbor).unwrap();
    let database = Connection::open(part(&folder, 1)).unwrap();
    database.execute("UPDATE records SET data = ?", [&*format::compress(&cbor)]).unwrap();
    let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert!(read == all[40..]);
    assert_eq!(continuity.damaged, [history::period(0, 10 * MOST_OVERSIZED as u64)]);
    assert!(continuity.unreadable.iter().any(|reason| reason.contains("too many such blocks")));
}

/// Intervals that each have `each` cgroups of their own, below a path of `path_bytes`.
fn churn(count: u64, each: u64, path_bytes: usize) -> Vec<Interval> {
    let parent = "d".repeat(path_bytes);
    let row =
        |at, job| sample::row(sample::cgroup(&format!("/{parent}/{at}-{job}")), &[(CpuNs, 9)]);
    (0..count)
        .map(|at| history::interval(at, (0..each).map(|job| row(at, job)).collect()))
        .collect()
}

/// It unpacks to 65 MiB.
fn bomb() -> Vec<u8> {
    format::compress(&[0; 1 << 20]).repeat(65)
}

#[test]
fn eighteen_thousand_brief_cgroups_under_a_long_path_are_read_whole() {
    let all = churn(3, 6000, 3700);
    assert!(read(recorded(&all).path(), Period::ALL).unwrap().0 == all);
}

#[test]
fn a_block_beyond_the_limits_costs_only_itself() {
    for table in ["records", "definitions"] {
        let mut all = intervals(0..5);
        let folder = recorded(&all);
        let database = Connection::open(part(&folder, 1)).unwrap();
        database.execute(&format!("UPDATE {table} SET data = ? WHERE id = 3"), [bomb()]).unwrap();
        let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
        assert_eq!(continuity.damaged, [all.remove(2).period()]);
        assert!(read == all);
    }
}
