//! What goes into a store must come out of it, and the history must hold what the docs promise.

use std::sync::Arc;

use cgmeter_model::Field::*;
use cgmeter_model::round_estimate;
use cgmeter_model::*;
use cgmeter_testing::history::{SECOND, nth};
use cgmeter_testing::sample;

use super::format::{Decoder, Record, decompress};
use super::memory::MOST_BYTES;
use super::*;

const ALL: HistoryQuery = HistoryQuery::After(0);

fn history_of(intervals: impl IntoIterator<Item = Interval>) -> History {
    let (mut history, mut blocks) = (History::default(), BlockEncoder::default());
    intervals.into_iter().for_each(|interval| history.push(&blocks.encode(&interval)));
    history
}

fn replayed(history: &History, query: HistoryQuery) -> Vec<Interval> {
    history.replay(query).collect::<Result<_>>().unwrap()
}

#[test]
fn fifteen_minutes_are_kept_and_can_be_asked_for_in_part() {
    let history = history_of((1..=20).map(|number| nth(number, 60 * SECOND, vec![])));
    let numbers = |query: &str| {
        Vec::from_iter(replayed(&history, query.parse().unwrap()).iter().map(|it| it.number))
    };
    assert_eq!(numbers(""), Vec::from_iter(5..=20));
    assert_eq!(numbers("since=120"), [19, 20]);
    assert_eq!(numbers("after=19"), [20]);
    assert!(numbers("after=20").is_empty());
    assert_eq!(numbers("after=21"), numbers(""));
    assert!(["since=-1", "after=x", "all"].iter().all(|it| it.parse::<HistoryQuery>().is_err()));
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
            let (uid, id, pod) = (hex(32), hex(64), format!("checkout-{}", hex(15)));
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
                attributes.map(|(key, it)| (key.into(), AttributeValue::Text(it.into())));
            let (key, name) = (Key::Cgroup(path.as_str().into()), format!("{pod}/app"));
            Arc::new(Workload {
                key,
                kind: "container".into(),
                name,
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
            let (cpu_ns, waits) =
                (rng.u64(1..length_ns / 2), rng.u64(100..2000) * length_ns / SECOND);
            let wait_ns = rng.u64(1..=cpu_ns / 4 + 1);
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

/// The first interval pays for the identities. Each takes as much as the next, so half a minute shows
/// what the rest will take.
fn check_fifteen_minutes_fit(workloads: usize, length_s: u64) {
    let mut node = BusyNode::new(workloads);
    let first = node.interval(1, length_s * SECOND);
    let (mut history, mut blocks) = (History::default(), BlockEncoder::default());
    history.push(&blocks.encode(&first));
    let first_bytes = history.bytes();
    (2..=1 + 30 / length_s)
        .for_each(|number| history.push(&blocks.encode(&node.interval(number, length_s * SECOND))));
    let bytes = first_bytes + 30 * (history.bytes() - first_bytes);
    println!("{workloads} workloads at {length_s} s take {:.1} MiB", bytes as f64 / 1048576.0);
    assert!(bytes <= MOST_BYTES);
    assert!(Iterator::next(&mut history.replay(ALL)).unwrap().unwrap() == first);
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
    let sizes =
        std::fs::read_dir(folder.path()).unwrap().map(|it| it.unwrap().metadata().unwrap().len());
    let week = sizes.sum::<u64>() * 6 * 24 * 7;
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
    let kept = replayed(&history, ALL).into_iter().map(|it| (it.number, it.rows.len()));
    assert_eq!(Vec::from_iter(kept), [(4, 10), (5, 10), (6, 10)]);
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let mut input = decompress(Record::Version(VERSION + 1).encode());
    let error = Decoder::default().next(&mut input).unwrap_err();
    assert_eq!(error.to_string(), "it is of version 2, and this cgmeter reads version 1");
}
