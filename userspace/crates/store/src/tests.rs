//! What goes into a store must come out of it, and the history must hold what the docs promise.

use std::sync::Arc;

use cgmeter_model::Field::*;
use cgmeter_model::*;
use cgmeter_testing::history::{SECOND, nth};
use cgmeter_testing::sample;

use super::format::{Decoder, Record, decompress};
use super::memory::MOST_BYTES;
use super::*;

const ALL: HistoryQuery = HistoryQuery::After(0);

fn history_of(intervals: impl IntoIterator<Item = Interval>) -> History {
    let mut history = History::default();
    let mut blocks = BlockEncoder::default();
    for interval in intervals {
        history.push(&blocks.encode(&interval));
    }
    history
}

fn replayed(history: &History, query: HistoryQuery) -> Vec<Interval> {
    history.replay(query).collect::<Result<_>>().unwrap()
}

#[test]
fn fifteen_minutes_are_kept_and_can_be_asked_for_in_part() {
    let history = history_of((1..=20).map(|number| nth(number, 60 * SECOND, vec![])));
    let numbers = |query: &str| {
        let intervals = replayed(&history, query.parse().unwrap());
        Vec::from_iter(intervals.iter().map(|interval| interval.number))
    };
    assert_eq!(numbers(""), Vec::from_iter(5..=20));
    assert_eq!(numbers("since=120"), [19, 20]);
    assert_eq!(numbers("after=19"), [20]);
    assert!(numbers("after=20").is_empty());
    assert_eq!(numbers("after=21"), numbers(""));
    let end_of = |number| nth(number, 60 * SECOND, vec![]).end_unix_ns();
    let times = [0, end_of(9) - 2, end_of(9) - 1, end_of(12), end_of(20)].map(|ns| ns.to_string());
    assert_eq!(numbers(&format!("first_after={}", times.join(","))), [5, 9, 13]);
    for query in ["since=-1", "after=x", "first_after=", "all"] {
        assert!(query.parse::<HistoryQuery>().is_err(), "{query}");
    }
}

/// The containers of a Kubernetes node, all busy. Every figure is drawn afresh for each interval,
/// so they compress worse than a real host's.
struct BusyNode {
    rng: fastrand::Rng,
    workloads: Vec<Arc<Workload>>,
}

impl BusyNode {
    fn new(containers: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut hex = |len| String::from_iter((0..len).map(|_| rng.digit(16)));
        let container = |_| {
            let uid = hex(32);
            let id = hex(64);
            let pod = format!("checkout-{}", hex(15));
            let path = format!(
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice/cri-containerd-{id}.scope"
            );
            let attributes = [
                ("container.id", &*id),
                ("container.image.name", "registry.example/shop/checkout"),
                ("container.runtime.name", "containerd"),
                ("k8s.container.name", "app"),
                ("k8s.namespace.name", "shop"),
                ("k8s.pod.name", &pod),
                ("k8s.pod.uid", &uid),
            ];
            let attributes =
                attributes.map(|(key, text)| (key.into(), AttributeValue::Text(text.into())));
            Arc::new(Workload {
                key: Key::Cgroup(path.as_str().into()),
                kind: "container".into(),
                name: format!("{pod}/app"),
                attributes: attributes.into(),
                renames: 0,
            })
        };
        Self { workloads: (0..containers).map(container).collect(), rng }
    }

    /// Each container uses up to half a CPU with four counters, has its waits spread over 45
    /// buckets, and has as many culprits as a row can name.
    fn interval(&mut self, number: u64, length_ns: u64) -> Interval {
        let Self { rng, workloads } = self;
        let mut interval = nth(number, length_ns, vec![]);
        for workload in workloads.iter() {
            let cpu_ns = rng.u64(1..length_ns / 2);
            let waits = rng.u64(100..2000) * length_ns / SECOND;
            let wait_ns = rng.u64(1..=cpu_ns / 4 + 1);
            // A random amount whose mean is `whole / parts`.
            let mut part = |whole: u64, parts: u64| rng.u64(..=2 * whole / parts);
            let fields = [
                (CpuNs, cpu_ns),
                (WaitNs, wait_ns),
                (FinishedWaitNs, wait_ns),
                (VoluntarySwitches, part(waits, 2)),
                (InvoluntarySwitches, part(waits, 10)),
                (BlameSelfNs, part(wait_ns, 10)),
                (BlameOthersNs, part(wait_ns, 10)),
                (BlameUnknownNs, part(wait_ns, 10)),
                (CausedNs, part(wait_ns, 1)),
            ];
            let mut row = Row { span: interval.span, ..sample::row(workload.clone(), &fields) };
            row.usage.events = [1, 1, 100, 500]
                .map(|parts| EventCount::new(part(3 * cpu_ns, parts), cpu_ns))
                .into();
            let in_bucket = |bucket: u64| part(waits, 8 + bucket.abs_diff(20).pow(2));
            row.usage.waits = [0; 4].into_iter().chain((0..45).map(in_bucket)).collect();
            for rank in 0..MOST_CULPRITS as u64 {
                let workload = workloads[rng.usize(..workloads.len())].clone();
                row.culprits.push(Culprit {
                    workload,
                    wait_ns: round_estimate(rng.u64(..=wait_ns / (3 + 2 * rank))),
                });
            }
            row.culprits.sort_by_key(|culprit| std::cmp::Reverse(culprit.wait_ns));
            interval.rows.push(row);
        }
        interval
    }
}

/// The first interval also stores the workloads' names. Every later one takes about the same room, so
/// half a minute of them, times 30, shows what a quarter of an hour takes.
fn check_fifteen_minutes_fit(workloads: usize, length_s: u64) {
    let mut node = BusyNode::new(workloads);
    let first = node.interval(1, length_s * SECOND);
    let mut history = History::default();
    let mut blocks = BlockEncoder::default();
    history.push(&blocks.encode(&first));
    let first_bytes = history.bytes();
    for number in 2..=1 + 30 / length_s {
        history.push(&blocks.encode(&node.interval(number, length_s * SECOND)));
    }
    let bytes = first_bytes + 30 * (history.bytes() - first_bytes);
    println!("{workloads} workloads at {length_s} s take {:.1} MiB", bytes as f64 / 1048576.0);
    assert!(bytes <= MOST_BYTES);
    assert!(history.replay(ALL).next().unwrap().unwrap() == first);
}

#[test]
fn fifteen_minutes_of_1000_busy_workloads_at_10_s_are_kept_whole() {
    check_fifteen_minutes_fit(1000, 10);
}

#[test]
fn fifteen_minutes_of_300_busy_workloads_at_1_s_are_kept_whole() {
    check_fifteen_minutes_fit(300, 1);
}

#[test]
fn a_week_of_100_busy_workloads_at_10_s_fits_in_a_gibibyte() {
    let mut node = BusyNode::new(100);
    let ten_minutes = Vec::from_iter((1..=60).map(|number| node.interval(number, 10 * SECOND)));
    let folder = recording::tests::recorded(&ten_minutes);
    let week = recording::tests::folder_bytes(folder.path()) * 6 * 24 * 7;
    println!("a week takes {} MiB", week >> 20);
    assert!(week <= 1 << 30);
}

#[test]
fn a_full_history_gets_shorter_and_loses_no_workload() {
    // Each interval has ten workloads of its own, whose names take a mebibyte each.
    let rows = |number| {
        let workload = |at| Workload {
            name: "x".repeat(1 << 20),
            ..(*sample::cgroup(&format!("/{number}/{at}"))).clone()
        };
        (0..10).map(|at| sample::row(workload(at).into(), &[(CpuNs, 1)])).collect()
    };
    let history = history_of((1..=6).map(|number| nth(number, SECOND, rows(number))));
    assert!((30 << 20..=MOST_BYTES).contains(&history.bytes()));
    let kept =
        replayed(&history, ALL).into_iter().map(|interval| (interval.number, interval.rows.len()));
    assert_eq!(Vec::from_iter(kept), [(4, 10), (5, 10), (6, 10)]);
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let mut input = decompress(Record::Version(VERSION + 1).encode());
    let error = Decoder::default().next(&mut input).unwrap_err();
    assert_eq!(
        error.to_string(),
        "it is of version 3, and this cgmeter reads up to version 2; use a newer one"
    );
}

#[test]
fn a_wait_under_steal_is_stored() {
    let mut interval = sample::interval();
    interval.rows[0].details.findings_mut().wait_under_steal_ns = 7;
    assert_eq!(replayed(&history_of([interval.clone()]), ALL), [interval]);
}

/// This is what lets a release add a finding and keep the version.
#[test]
fn an_unknown_finding_is_skipped_and_a_missing_one_is_zero() {
    let stored = serde_json::json!({ "added_later_ns": 7, "blocked_ns": 5 });
    let mut cbor = Vec::new();
    ciborium::into_writer(&stored, &mut cbor).unwrap();
    let findings: Findings = ciborium::from_reader(&cbor[..]).unwrap();
    assert_eq!(findings, Findings { blocked_ns: 5, ..Findings::default() });
}
