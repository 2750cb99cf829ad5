//! What goes into a store must come out of it, directly and through an agent's server.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use cgmeter_export::{Encoder, Node, Temporality};
use cgmeter_model::{Culprit, Field, HostTotals, MOST_CULPRITS, Period, Row};
use cgmeter_store::{
    Archive, BlockEncoder, Credential, FolderWriter, History, HistoryQuery, Location,
    RecordSettings, RemoteAgent, Token,
};
use cgmeter_testing::arbitrary::any_intervals;
use cgmeter_testing::history::{SECOND, nth};
use cgmeter_testing::{incidents, sample};
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::{LocalSet, spawn_local};

use super::*;
use crate::token_file::TokenFile;
use crate::view::{Format, Printer};

pub const TOKEN: &str = "open-sesame";

pub fn token() -> Token {
    Token::parse(TOKEN).unwrap()
}

pub fn given() -> Credential {
    Credential::Given(token())
}

/// Runs `test` as the agent runs its server: on one thread, in a `LocalSet`.
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, test)
}

fn history_of(intervals: &[Interval]) -> History {
    let mut history = History::default();
    let mut encoder = BlockEncoder::default();
    for interval in intervals {
        history.push(&encoder.encode(interval));
    }
    history
}

pub fn recorded(intervals: &[Interval]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let settings = RecordSettings {
        folder: folder.path().to_owned(),
        most_bytes: 1 << 30,
        most_age: None,
        mode: 0o600,
    };
    let mut encoder = BlockEncoder::default();
    let blocks = Vec::from_iter(intervals.iter().map(|interval| encoder.encode(interval)));
    FolderWriter::new(settings).append(&blocks).unwrap();
    folder
}

pub async fn read_all(location: Location) -> Vec<Interval> {
    let mut intervals = Vec::new();
    let keep = |interval| {
        intervals.push(interval);
        Ok(ControlFlow::Continue(()))
    };
    Archive::open(&location).await.unwrap().read(Period::ALL, keep).await.unwrap();
    intervals
}

/// Starts a server that has nothing to serve but its past, and has [`TOKEN`].
pub async fn serve(in_memory: &[Interval], recording: Option<Recording>) -> reqwest::Url {
    let gate = Gate::new(Some(TokenFile { path: "".into(), token: token() })).unwrap();
    serve_behind(gate, in_memory, recording).await
}

pub async fn serve_behind(
    gate: Gate,
    in_memory: &[Interval],
    recording: Option<Recording>,
) -> reqwest::Url {
    let encoder = Encoder {
        schema: sample::schema().into(),
        node: Node::new("n1".into(), None, Vec::new()),
        temporality: Temporality::Cumulative,
        exponential: false,
        disabled: globset::GlobSet::empty(),
        culprits: 3,
    };
    let exposition = Exposition::new(encoder.into(), 0);
    let server = Server::new(exposition, None, recording, gate, Duration::ZERO).unwrap();
    let mut blocks = BlockEncoder::default();
    for interval in in_memory {
        server.readers.absorb(&blocks.encode(interval));
    }
    let (listener, url) = listen();
    spawn_local(Rc::new(server).serve(listener));
    url
}

/// Starts a server that is no agent.
pub async fn mock(
    respond: impl Fn(&Request<Incoming>) -> Response<Body> + 'static,
) -> reqwest::Url {
    let (listener, url) = listen();
    spawn_local(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (arrival, _) = Arrival::read(socket).await.unwrap();
            arrival.answer(async |request| respond(request)).await;
        }
    });
    url
}

fn listen() -> (TcpListener, reqwest::Url) {
    cgmeter_export::install_cryptography();
    let listener = bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    (listener, url)
}

/// What a client reads from an agent's server that has these intervals: at once, and as they come.
fn served(intervals: &[Interval]) -> [Vec<Interval>; 2] {
    block_on(async {
        let url = serve(intervals, None).await;
        let agent = RemoteAgent::new(&url, &given()).unwrap();
        let hour = Duration::from_secs(3600);
        let at_once = agent.since(hour).await.unwrap().collect::<Result<_>>().unwrap();
        let mut store = agent.follow(hour).await.unwrap();
        let mut followed = Vec::new();
        while followed.len() < intervals.len() {
            followed.push(store.next().await.unwrap().unwrap());
        }
        [at_once, followed]
    })
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    #[test]
    fn an_interval_survives_every_store_unchanged(intervals in any_intervals()) {
        let replay = history_of(&intervals).replay(HistoryQuery::After(0));
        prop_assert_eq!(&replay.collect::<Result<Vec<_>>>().unwrap(), &intervals);
        for read in served(&intervals) {
            prop_assert_eq!(&read, &intervals);
        }
        let folder = recorded(&intervals);
        // The agent has only the last in its memory.
        for read in through_an_archive(folder.path(), &intervals[intervals.len() - 1..]) {
            prop_assert_eq!(&read, &intervals);
        }
    }
}

/// What is read from a recording: directly, and through an agent that also has `in_memory`.
fn through_an_archive(folder: &Path, in_memory: &[Interval]) -> [Vec<Interval>; 2] {
    block_on(async {
        let url = serve(in_memory, Some(Recording::at(folder))).await;
        [
            read_all(Location::Path(folder.to_owned())).await,
            read_all(Location::Agent(url, given())).await,
        ]
    })
}

#[test]
fn an_agent_adds_what_its_disk_has_dropped_or_has_yet_to_take() {
    let all = Vec::from_iter((1..=6).map(|number| nth(number, SECOND, vec![])));
    let [_, served] =
        through_an_archive(recorded(&[&all[..3], &all[4..5]].concat()).path(), &all[2..]);
    assert_eq!(served, all);
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

async fn get(agent: &reqwest::Url, route: &str) -> reqwest::Response {
    let request = client().get(agent.join(route).unwrap()).bearer_auth(TOKEN);
    request.send().await.unwrap().error_for_status().unwrap()
}

fn parse_lines(text: &[u8]) -> Vec<Value> {
    let lines = str::from_utf8(text).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The lines that an agent with these intervals gives for `route`.
fn json_lines(intervals: &[Interval], route: &str) -> Vec<Value> {
    let gzip = block_on(async {
        let url = serve(intervals, None).await;
        get(&url, route).await.bytes().await.unwrap()
    });
    let text = io::read_to_string(flate2::read::GzDecoder::new(&gzip[..])).unwrap();
    parse_lines(text.as_bytes())
}

fn jobs(count: usize, cpu_ns: u64) -> Vec<Row> {
    let job = |job| sample::row(sample::cgroup(&format!("/job-{job}")), &[(Field::CpuNs, cpu_ns)]);
    (0..count).map(job).collect()
}

#[test]
fn the_records_of_the_json_history_are_the_rows_of_stat() {
    // It takes many pieces, some of which have only rows that `stat` leaves out.
    let rows = [jobs(40, 0), jobs(1000, 1)].concat();
    let mut crowded = Interval { rows, late_rows: jobs(20, 2), ..sample::interval() };
    let as_culprit = |row: Row| Culprit { workload: row.workload, wait_ns: 1 };
    crowded.late_rows[0].culprits = jobs(MOST_CULPRITS, 1).into_iter().map(as_culprit).collect();
    let empty = Interval { rows: Vec::new(), ..sample::interval() };
    let mut intervals =
        [sample::with_late_row(), incidents::interval(), incidents::slowed(), crowded, empty];
    for (interval, number) in intervals.iter_mut().zip(1..) {
        interval.number = number;
    }

    let lines = json_lines(&intervals, "/history");
    assert_eq!(lines.len(), intervals.len());
    for (line, interval) in lines.iter().zip(&intervals) {
        let stat = Printer::new(Format::Json, MOST_CULPRITS).render(interval).unwrap();
        assert_eq!(line["records"], Value::from(parse_lines(&stat)));
    }
    let late = &lines[0]["records"][0];
    assert_eq!([&late["cgroup"], &late["interval_s"]], [&json!("/young"), &json!(12.0)]);
    assert_eq!(lines[3]["records"].as_array().unwrap().len(), 1020);
    assert_eq!(lines[3]["records"][0]["blame"].as_array().unwrap().len(), MOST_CULPRITS);
}

#[test]
fn the_json_history_describes_each_interval_that_its_query_asks_for() {
    let mut intervals = Vec::from_iter((1..=3).map(|number| nth(number, SECOND, vec![])));
    intervals[2].health.host = Some(HostTotals { steal_ns: 5, interrupt_ns: 7, switches: None });
    intervals[2].health.notes.push("a note".to_owned());
    let last = json!({
        "number": 3,
        "end_unix_ns": intervals[2].end_unix_ns(),
        "interval_ns": SECOND,
        "cpus": 2,
        "steal_ns": 5,
        "interrupt_ns": 7,
        "cache_level": null,
        "notes": ["a note"],
        "records": [],
    });
    assert_eq!(json_lines(&intervals, "/history?after=2"), [last]);
    assert_eq!(json_lines(&intervals, "/history?since=2").len(), 2);
    assert!(json_lines(&intervals, "/history?after=3").is_empty());
}

#[test]
fn the_json_history_takes_one_interval_at_a_time() {
    let only_the_first = (1..).map(|number| {
        assert_eq!(number, 1, "the second interval was taken before the first was sent");
        Ok(sample::interval())
    });
    let mut pieces = json_history::pieces(Box::new(only_the_first));
    assert!(pieces.any(|piece| piece.ends_with('\n')));
}

#[test]
fn a_scrape_does_not_wait_for_a_long_json_history() {
    let rows = jobs(64, 1);
    let intervals = Vec::from_iter((1..=400).map(|number| nth(number, SECOND, rows.clone())));
    block_on(async {
        let url = serve(&intervals, None).await;
        let history = spawn_local(get(&url, "/history").await.bytes());
        get(&url, "/metrics").await.bytes().await.unwrap();
        assert!(!history.is_finished());
    });
}

/// The errors from following, and from opening, a server that has only `route` and sends nothing there.
fn refusal_by_a_server_of(route: &'static str) -> [String; 2] {
    let respond = move |request: &Request<Incoming>| {
        let is_known = request.uri().path() == route;
        plain(if is_known { StatusCode::OK } else { StatusCode::NOT_FOUND }, "")
    };
    block_on(async {
        let url = mock(respond).await;
        let in_following =
            RemoteAgent::new(&url, &given()).unwrap().follow(Duration::ZERO).await.err();
        let in_opening = Archive::open(&Location::Agent(url, given())).await.err();
        [in_following, in_opening].map(|error| error.unwrap().to_string())
    })
}

#[test]
fn an_agent_of_the_first_release_is_refused_with_the_remedy() {
    for error in refusal_by_a_server_of("/history") {
        assert!(error.contains("first release") && error.contains("upgrade it"), "{error}");
    }
    for error in refusal_by_a_server_of("/metrics") {
        assert!(error.contains("is not a cgmeter agent"), "{error}");
    }
}

/// The numbers of the first intervals after these times.
async fn sampled(location: Location, times_unix_ns: &[u64]) -> Vec<u64> {
    let mut numbers = Vec::new();
    let archive = Archive::open(&location).await.unwrap();
    let note = |interval: Interval| numbers.push(interval.number);
    archive.first_intervals_after(times_unix_ns, note).await.unwrap();
    numbers
}

#[test]
fn sealed_intervals_are_served_whole_and_one_by_one() {
    let all = Vec::from_iter((1..=140).map(|number| nth(number, SECOND, jobs(3, number))));
    // The disk has dropped 71 to 99, and has yet to take the last ten.
    let folder = recorded(&[&all[..70], &all[99..130]].concat());
    let within = |number: usize| all[number - 1].end_unix_ns() - 1;
    let times = [135, 30, 31, 31, 80, 90, 119, 125].map(within);
    let times = [&times[..], &[0, within(140) + 1]].concat();
    block_on(async {
        let on_disk = sampled(Location::Path(folder.path().to_owned()), &times).await;
        assert_eq!(on_disk, [1, 30, 31, 100, 119, 125]);
        let url = serve(&all[120..], Some(Recording::at(folder.path()))).await;
        for credential in [given(), Credential::None] {
            let agent = Location::Agent(url.clone(), credential);
            assert_eq!(sampled(agent.clone(), &times).await, [1, 30, 31, 100, 119, 125, 135]);
            let rows = read_all(agent).await.into_iter().map(|interval| interval.rows);
            assert!(rows.eq(all[..70].iter().chain(&all[99..]).map(|one| one.rows.clone())));
        }
    });
}

#[test]
fn an_agent_serves_a_recording_of_version_1_with_its_culprits() {
    let [direct, served] = through_an_archive(Path::new("released/version-1.cgmeter"), &[]);
    assert!(direct == served && served.len() == 2);
    assert!(served.iter().all(|interval| interval.is_attributed));
}

#[test]
fn a_reader_of_version_1_is_told_why_it_cannot_read_a_page() {
    let folder = recorded(&[sample::interval()]);
    block_on(async {
        let url = serve(&[], Some(Recording::at(folder.path()))).await;
        for (query, is_told) in [("after=0", true), ("after=0&version=2", false)] {
            let page = get(&url, &format!("/history/v1/recording?{query}")).await.bytes().await;
            let text = String::from_utf8_lossy(&page.unwrap()).into_owned();
            assert_eq!(text.contains("use a newer cgmeter"), is_told);
        }
    });
}
