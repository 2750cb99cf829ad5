//! What goes into a store must come out of it, and the history must hold what the docs promise.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use tokio::net::TcpListener;
use tokio::task::{LocalSet, spawn_local};

use super::format::{Decoder, Record, decompress};
use super::memory::MOST_BYTES;
use super::*;
use crate::accounting::round_estimate;
use crate::model::Field::*;
use crate::model::*;
use crate::serve::Server;
use crate::testing::sample;

const SECOND: u64 = 1_000_000_000;
const ALL: HistoryQuery = HistoryQuery::After(0);

fn any_workload() -> impl Strategy<Value = Arc<Workload>> {
    let path = vec(1..=u8::MAX, 1..4).prop_map(|name| Key::Cgroup(CgroupPath::root().join(&name)));
    let key = prop_oneof![4 => path, 1 => select(vec![Key::Idle, Key::Overflow, Key::Package(1)])];
    let text = ".{0,3}".prop_map(AttributeValue::Text);
    let value = prop_oneof![text, vec(".{0,3}", 0..3).prop_map(AttributeValue::List)];
    let attributes = vec((".{0,3}".prop_map(Into::into), value), 0..3);
    (key, ".{0,3}", attributes).prop_map(|(key, name, attributes)| {
        Workload { name, attributes, ..Workload::new(key) }.into()
    })
}

fn any_number() -> impl Strategy<Value = u64> {
    prop_oneof![Just(0), 0..300_u64, any::<u64>(), Just(u64::MAX)]
}

fn any_usage() -> impl Strategy<Value = Usage> {
    let fields = btree_map(select(Field::ALL), any_number(), 0..12);
    let event = (any_number(), any_number()).prop_map(|(count, ns)| EventCount::new(count, ns));
    (fields, vec(any_number(), 0..6), vec(event, 0..4), any_number(), any_number()).prop_map(
        |(fields, waits, events, charged_ns, gauges_mono_ns)| {
            let mut usage = Usage::from_iter(fields);
            (usage.waits, usage.events) = (waits, events);
            (usage.charged_ns, usage.gauges_mono_ns) = (charged_ns, gauges_mono_ns);
            usage
        },
    )
}

fn any_rows() -> impl Strategy<Value = Vec<Row>> {
    let culprit = (any_workload(), any_number())
        .prop_map(|(workload, wait_ns)| Culprit { workload, wait_ns });
    let span = any::<[u64; 2]>()
        .prop_map(|[start_mono_ns, end_mono_ns]| Span { start_mono_ns, end_mono_ns });
    let process = (proptest::option::of(1..u32::MAX), ".{0,3}", any_number(), any_number())
        .prop_map(|(pid, comm, cpu_ns, real_time_ns)| Process {
            pid,
            comm,
            cpu_ns,
            wait_ns: !cpu_ns,
            real_time_ns,
        });
    let row = (
        any_workload(),
        span,
        any_usage(),
        vec(culprit, 0..3),
        vec(process, 0..4),
        any::<[bool; 2]>(),
    );
    let row = row.prop_map(|(workload, span, usage, culprits, processes, [ended, folded])| Row {
        culprits,
        details: Details { processes, ..Details::default() },
        ended,
        folded,
        ..Row::new(workload, span, usage)
    });
    vec(row, 0..4)
}

fn any_intervals() -> impl Strategy<Value = Vec<Interval>> {
    let health =
        (vec(".{0,5}", 0..2), any::<Option<u64>>(), any::<u64>(), vec(any::<bool>(), 0..3));
    let health = health.prop_map(|(notes, switches, steal_ns, counting)| Health {
        host: Some(HostTotals { steal_ns, switches, interrupt_ns: 1 }),
        drops: notes.iter().cloned().zip(1..).collect(),
        notes,
        counting,
        ..Health::default()
    });
    vec((any_rows(), any_rows(), health), 1..4).prop_map(|parts| {
        let numbered = (1..).zip(parts);
        let interval = |(number, (rows, late_rows, health))| Interval {
            late_rows,
            health,
            ..nth(number, SECOND, rows)
        };
        numbered.map(interval).collect()
    })
}

/// The interval `number` of an agent that started at the clock's zero.
fn nth(number: u64, length_ns: u64, rows: Vec<Row>) -> Interval {
    thread_local!(static SAMPLE: Interval = sample::interval());
    let span = Span { start_mono_ns: (number - 1) * length_ns, end_mono_ns: number * length_ns };
    Interval { number, span, rows, ..SAMPLE.with(Interval::clone) }
}

fn history_of(intervals: impl IntoIterator<Item = Interval>) -> History {
    let (mut history, mut blocks) = (History::default(), BlockEncoder::default());
    intervals.into_iter().for_each(|interval| history.push(&blocks.encode(&interval)));
    history
}

fn replayed(history: &History, query: HistoryQuery) -> Vec<Interval> {
    history.replay(query).collect::<Result<_>>().unwrap()
}

async fn serve(in_memory: &[Interval], recording: Option<Recording>) -> reqwest::Url {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    spawn_local(
        Rc::new(Server::of_history(history_of(in_memory.to_vec()), recording)).serve(listener),
    );
    url
}

/// What a client reads from an agent's server that has these intervals: at once, and as they come.
fn served(intervals: &[Interval]) -> [Vec<Interval>; 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let url = serve(intervals, None).await;
        let (agent, hour) = (RemoteAgent::new(&url).unwrap(), Duration::from_secs(3600));
        let at_once = agent.since(hour).await.unwrap().collect::<Result<_>>().unwrap();
        let (mut store, mut followed) = (agent.follow(hour).await.unwrap(), Vec::new());
        while followed.len() < intervals.len() {
            followed.push(store.next().await.unwrap().unwrap());
        }
        [at_once, followed]
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn an_interval_survives_every_store_unchanged(intervals in any_intervals()) {
        prop_assert_eq!(&replayed(&history_of(intervals.clone()), ALL), &intervals);
        for read in served(&intervals) {
            prop_assert_eq!(&read, &intervals);
        }
        let folder = recording::tests::recorded(&intervals);
        // The agent has only the last in its memory.
        for read in through_an_archive(folder.path(), &intervals[intervals.len() - 1..]) {
            prop_assert_eq!(&read, &intervals);
        }
    }
}

/// What is read from a recording: directly, and through an agent that also has `in_memory`.
fn through_an_archive(folder: &std::path::Path, in_memory: &[Interval]) -> [Vec<Interval>; 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let url = serve(in_memory, Some(Recording::at(folder))).await;
        let read =
            async |location| recording::tests::read_from(&location, Period::ALL).await.unwrap().0;
        [read(Location::Path(folder.to_owned())).await, read(Location::Agent(url)).await]
    })
}

#[test]
fn an_agent_adds_what_its_disk_has_dropped_or_has_yet_to_take() {
    let all = Vec::from_iter((1..=6).map(|number| nth(number, SECOND, vec![])));
    let [_, served] = through_an_archive(
        recording::tests::recorded(&[&all[..3], &all[4..5]].concat()).path(),
        &all[2..],
    );
    assert_eq!(served, all);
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

fn through_the_released_form(history: &History) -> Vec<Interval> {
    let mut input = decompress(Vec::from_iter(history.released_stream(ALL)).concat().into());
    std::iter::from_fn(|| released::decode_next(&mut input).unwrap()).collect()
}

#[test]
fn the_released_form_has_cycles_under_any_spelling_and_late_usage_too() {
    let selection = crate::events::select(&["cpu-cycles,instructions".to_owned()]).unwrap();
    let schema = selection.schema(Buckets::new(&[]).unwrap()).into();
    let history = history_of([Interval { schema, ..sample::with_late_row() }]);
    let Interval { rows, schema, .. } = through_the_released_form(&history).remove(0);
    let cycles = rows.iter().find_map(|row| row.count(&schema, UsualEvent::Cycles));
    assert_eq!(cycles, Some(1_500_000_000));
    assert_eq!((&*rows[0].workload.name, rows[0].usage.cpu_ns()), ("young", 12 * SECOND));
}

#[test]
fn a_crowded_frame_of_the_released_form_keeps_the_busiest_and_says_how_many_it_left_out() {
    let interval = BusyNode::new(300).interval(1, SECOND);
    let (count, mut encoder) = released::FrameEncoder::for_answer(900, || Some(interval.clone()));
    let gzip = encoder.encode(interval.clone());
    assert!(
        count == 900 && count * gzip.len() <= 16 << 20,
        "that release's clients would refuse it"
    );
    let frame = released::decode_next(&mut decompress(gzip)).unwrap().unwrap();
    let omitted = frame.health.omitted_workloads;
    assert!(omitted > 0 && frame.rows.len() + omitted == 300);
    let least_ns = frame.rows.iter().map(Row::activity_ns).min().unwrap();
    assert_eq!(interval.rows.iter().filter(|row| row.activity_ns() < least_ns).count(), omitted);
}

#[test]
fn a_burst_after_a_quiet_frame_is_whole_in_the_released_form_if_it_fits() {
    let (_, mut encoder) = released::FrameEncoder::for_answer(900, || None);
    encoder.encode(BusyNode::new(1).interval(1, SECOND));
    let row = |at| sample::row(sample::cgroup(&format!("/job-{at}")), &[(CpuNs, 1)]);
    let gzip = encoder.encode(nth(2, SECOND, (0..150).map(row).collect()));
    assert_eq!(released::decode_next(&mut decompress(gzip)).unwrap().unwrap().rows.len(), 150);
}

/// Answers as an agent of the first release did, which has no other route for its history.
fn serve_as_released(listener: &std::net::TcpListener) {
    use std::io::{BufRead, BufReader, Write};
    let gzip = format::compress(include_bytes!("../../released/history.jsonl"));
    for mut socket in listener.incoming().flatten() {
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let request: String = lines.take_while(|line| !line.is_empty()).collect();
        let is_known = request.starts_with("GET /history?");
        let (status, body) = if is_known { (200, &gzip[..]) } else { (404, &[][..]) };
        let head = format!("HTTP/1.1 {status} \r\nConnection: close\r\n\r\n");
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
    }
}

#[tokio::test]
async fn an_agent_of_the_first_release_gives_the_verdict_that_it_gave_itself() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    std::thread::spawn(move || serve_as_released(&listener));
    let mut diagnoser = crate::diagnose::Diagnoser::new(Some("web"));
    for interval in RemoteAgent::new(&url).unwrap().since(Duration::from_secs(2)).await.unwrap() {
        diagnoser.add_interval(interval.unwrap());
    }
    let mut ours = crate::view::why::json_of(&diagnoser);
    let processes = ours["culprit"].as_object_mut().unwrap().remove("processes");
    assert_eq!([&processes.unwrap(), &ours["stalls"]], [&serde_json::Value::Null; 2]);
    let theirs: serde_json::Value =
        serde_json::from_str(include_str!("../../released/why.json")).unwrap();
    // The advice has become more exact.
    for (key, value) in theirs.as_object().unwrap().iter().filter(|(key, _)| *key != "next_step") {
        assert_eq!(ours[key].to_string().parse::<serde_json::Value>().unwrap(), *value, "{key}");
    }
}
