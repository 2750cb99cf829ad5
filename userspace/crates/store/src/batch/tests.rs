//! Every figure survives a batch exactly, and no bytes make its reader panic.

use cgmeter_model::{Details, Loss, ResourceId, Row};
use cgmeter_testing::arbitrary::any_intervals;
use cgmeter_testing::{incidents, sample};
use foldhash::HashMap;
use proptest::prelude::*;

use super::names::*;
use super::*;
use crate::format::Intervals;
use crate::{BlockEncoder, Definition};

/// The intervals as one batch, and what it refers to.
fn sealed(intervals: &[Interval]) -> (PackedBatch, HashMap<u64, Definition>) {
    let mut encoder = BlockEncoder::default();
    let mut definitions = HashMap::default();
    let mut batches = Vec::new();
    for interval in intervals {
        let block = encoder.encode(interval);
        definitions.extend(block.definitions);
        match Intervals::read(&block.record, Limits::DEFAULT).unwrap() {
            Intervals::Batch(batch) => batches.push(*batch),
            Intervals::Version1(_) => unreachable!(),
        }
    }
    (PackedBatch::joined(&batches, Limits::DEFAULT).unwrap(), definitions)
}

fn restored(
    packed: &PackedBatch,
    mut definitions: &HashMap<u64, Definition>,
) -> Result<Vec<Interval>> {
    let batch = packed.unpack(Limits::DEFAULT)?;
    let schema = sample::interval().schema;
    (0..batch.len()).map(|position| batch.interval(position, &schema, &mut definitions)).collect()
}

/// It has everything that few rows have. It is made from JSON, which lets the types gain members.
fn with_observations() -> Interval {
    let mut interval = incidents::interval();
    let disk = ResourceId::new(ResourceId::DISK, "vda");
    // No row has this workload.
    let backup = serde_json::json!({ "workload": sample::cgroup("/only-a-user") });
    let resource = serde_json::json!({
        "id": disk, "latency_ns": 5,
        "users": [{ "party": backup, "amount": 9 }, { "party": "unknown", "amount": 1 }],
    });
    interval.resources.push(serde_json::from_value(resource).unwrap());
    let details = &mut interval.rows[1].details;
    details.losses.push(Loss { on: disk, ns: 7, ..Loss::default() });
    details.tasks_mut().agent_cpu_ns = 3;
    let replies = serde_json::json!({
        "owed": { "ns": 8, "reply": { "ns": 2, "seen_ns": 9 } },
        "awaited": [
            { "peer": { "workload": sample::cgroup("/only-a-peer") }, "waits": { "ns": 5 } },
            { "peer": { "address": "[2001:db8::7]:5432" }, "waits": { "ns": 3 }, "retransmits": 1 },
        ],
        "threads": [{ "name": "pool-*", "call": "futex", "is_for_another": true, "ns": 4 }],
    });
    details.replies = serde_json::from_value(replies).unwrap();
    details.setup = Some(Arc::default());
    interval.late_rows.push(interval.rows[1].clone());
    interval.health.idle_ns_by_cpu = vec![(0, 11), (3, 13)];
    interval
}

fn check_survives(intervals: &[Interval]) {
    let (packed, definitions) = sealed(intervals);
    assert_eq!(restored(&packed, &definitions).unwrap(), intervals);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..cgmeter_testing::seeded() })]

    #[test]
    fn any_intervals_survive_sealing(mut intervals in any_intervals(), repeats in 1..8_usize) {
        // Repeats give the workloads bases.
        intervals = intervals.iter().cycle().take(repeats * intervals.len()).cloned().collect();
        intervals[0].rows.iter_mut().for_each(|row| row.usage = row.usage.map_sums(|sum| sum / 3));
        check_survives(&intervals);
    }
}

#[test]
fn observations_survive_sealing() {
    check_survives(&[with_observations(), sample::with_late_row(), incidents::slowed()]);
}

#[test]
fn a_search_can_do_without_processes_events_and_histograms() {
    let mut intervals = [with_observations(), sample::with_late_row()];
    let (mut packed, definitions) = sealed(&intervals);
    for section in [PROCESSES, COMMS, EVENTS, WAITS] {
        packed.0.remove(section).unwrap();
    }
    packed.0.insert("of a later release".to_owned(), vec![7].into());
    for Interval { rows, late_rows, .. } in &mut intervals {
        for Row { usage, details: Details { processes, .. }, .. } in
            rows.iter_mut().chain(late_rows)
        {
            processes.clear();
            usage.events.clear();
            usage.waits.clear();
        }
    }
    assert_eq!(restored(&packed, &definitions).unwrap(), intervals);
}

/// Replaces a section with what `change` makes of its bytes.
fn changed(packed: &PackedBatch, section: &str, change: impl FnOnce(&mut Vec<u8>)) -> PackedBatch {
    let mut bytes = zstd::decode_all(&packed.0[section][..]).unwrap();
    change(&mut bytes);
    let mut packed = packed.clone();
    packed.0.insert(section.to_owned(), zstd::bulk::compress(&bytes, 1).unwrap().into());
    packed
}

#[test]
fn a_crafted_section_causes_no_panic() {
    let (packed, definitions) = sealed(&vec![with_observations(); 4]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refusals = 0;
    for section in packed.0.keys().cycle().take(1500) {
        let crafted = changed(&packed, section, |bytes| {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        });
        refusals += usize::from(restored(&crafted, &definitions).is_err());
    }
    assert!(refusals > 100, "{refusals}");
}

#[test]
fn a_batch_beyond_the_limits_is_refused_before_it_is_built() {
    let (packed, definitions) = sealed(&[sample::interval()]);
    let refusal = |packed: &PackedBatch, limits| {
        let batch = packed.unpack(limits);
        let interval =
            batch.and_then(|batch| batch.interval(0, &Arc::default(), &mut &definitions));
        interval.unwrap_err().downcast::<TooLarge>().unwrap().to_string()
    };
    assert!(refusal(&packed, Limits { rows: 1, ..Limits::DEFAULT }).contains("1 rows"));
    assert!(refusal(&packed, Limits { items: 1, ..Limits::DEFAULT }).contains("1 items"));
    let bomb = changed(&packed, WAITS, |bytes| bytes.resize(1 << 20, 0));
    let limits = Limits { record_bytes: 1 << 20, ..Limits::DEFAULT };
    assert!(refusal(&bomb, limits).contains("1 MiB"));
}
