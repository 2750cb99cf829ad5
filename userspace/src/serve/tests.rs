//! What goes into a store must come out of it, directly and through an agent's server.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use cgmeter_export::{Encoder, Node, Temporality};
use cgmeter_model::Period;
use cgmeter_store::{Archive, BlockEncoder, FolderWriter, Location, RecordSettings, RemoteAgent};
use cgmeter_testing::arbitrary::any_intervals;
use cgmeter_testing::history::{SECOND, nth};
use cgmeter_testing::sample;
use proptest::prelude::*;
use tempfile::TempDir;
use tokio::task::LocalSet;

use super::*;

fn history_of(intervals: &[Interval]) -> History {
    let mut history = History::default();
    let mut encoder = BlockEncoder::default();
    for interval in intervals {
        history.push(&encoder.encode(interval));
    }
    history
}

fn recorded(intervals: &[Interval]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let settings =
        RecordSettings { folder: folder.path().to_owned(), most_bytes: 1 << 30, mode: 0o600 };
    let mut encoder = BlockEncoder::default();
    let blocks = Vec::from_iter(intervals.iter().map(|interval| encoder.encode(interval)));
    FolderWriter::new(settings).append(&blocks).unwrap();
    folder
}

async fn read_all(location: Location) -> Vec<Interval> {
    let mut intervals = Vec::new();
    let keep = |interval| {
        intervals.push(interval);
        Ok(ControlFlow::Continue(()))
    };
    Archive::open(&location).await.unwrap().read(Period::ALL, keep).await.unwrap();
    intervals
}

/// Starts a server that has nothing to serve but its past.
async fn serve(in_memory: &[Interval], recording: Option<Recording>) -> reqwest::Url {
    cgmeter_export::install_cryptography();
    let encoder = Encoder {
        schema: sample::schema().into(),
        node: Node::new("n1".into(), None, Vec::new()),
        temporality: Temporality::Cumulative,
        exponential: false,
        disabled: globset::GlobSet::empty(),
        culprits: 3,
    };
    let server = Server::new(Exposition::new(encoder.into(), 0), None, recording, Duration::ZERO);
    server.history.replace(history_of(in_memory));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    spawn_local(Rc::new(server).serve(listener));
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
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let url = serve(in_memory, Some(Recording::at(folder))).await;
        [read_all(Location::Path(folder.to_owned())).await, read_all(Location::Agent(url)).await]
    })
}

#[test]
fn an_agent_adds_what_its_disk_has_dropped_or_has_yet_to_take() {
    let all = Vec::from_iter((1..=6).map(|number| nth(number, SECOND, vec![])));
    let [_, served] =
        through_an_archive(recorded(&[&all[..3], &all[4..5]].concat()).path(), &all[2..]);
    assert_eq!(served, all);
}
