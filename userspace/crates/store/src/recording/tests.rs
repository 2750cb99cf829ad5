//! Nothing that was stored is lost, and what cannot be read is reported.

use std::fs;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use cgmeter_model::{Buckets, Interval, WallClock};
use cgmeter_testing::history::{self, busy, period};
use cgmeter_testing::{incidents, sample};
use rusqlite::Connection;
use tempfile::TempDir;

use super::*;
use crate::{Archive, BlockEncoder, Continuity, Location, format};

pub fn settings(folder: &Path) -> RecordSettings {
    RecordSettings { folder: folder.to_owned(), most_bytes: 1 << 30, most_age: None, mode: 0o600 }
}

/// Intervals that each have a workload of their own too, so that each is stored with definitions.
pub fn intervals(positions: Range<u64>) -> Vec<Interval> {
    let web = sample::cgroup("/web");
    let job = |at| busy(&sample::cgroup(&format!("/job-{at}")), 0.1, None);
    positions.map(|at| history::interval(at, vec![busy(&web, 0.5, None), job(at)])).collect()
}

/// Intervals as large as a small host's, so that records make up most of the file.
pub fn bulky_intervals(count: u64) -> Vec<Interval> {
    let mut all = intervals(0..count);
    let mut rng = fastrand::Rng::with_seed(1);
    for interval in &mut all {
        interval.health.notes.push((0..4000).map(|_| rng.alphanumeric()).collect());
    }
    all
}

/// Records the intervals as one run of an agent would.
pub fn record(settings: RecordSettings, intervals: &[Interval]) {
    let mut folder = FolderWriter::new(settings);
    let mut encoder = BlockEncoder::default();
    for batch in intervals.chunks(10) {
        folder
            .append(&Vec::from_iter(batch.iter().map(|interval| encoder.encode(interval))))
            .unwrap();
    }
}

pub fn recorded(intervals: &[Interval]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    record(settings(folder.path()), intervals);
    folder
}

pub fn folder_bytes(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

pub async fn read_from(location: &Location, period: Period) -> Result<(Vec<Interval>, Continuity)> {
    let archive = Archive::open(location).await?;
    let mut intervals = Vec::new();
    let keep = |interval| {
        intervals.push(interval);
        Ok(ControlFlow::Continue(()))
    };
    let continuity = archive.read(period, keep).await?;
    Ok((intervals, continuity))
}

pub fn read(path: &Path, period: Period) -> Result<(Vec<Interval>, Continuity)> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(read_from(&Location::Path(path.to_owned()), period))
}

pub fn refusal(path: &Path) -> String {
    format!("{:#}", read(path, Period::ALL).unwrap_err())
}

pub fn part(folder: &TempDir, number: u64) -> PathBuf {
    folder.path().join(format!("part-{number:06}.cgmeter"))
}

#[test]
fn any_period_can_be_read_by_itself() {
    let all = intervals(0..200);
    let folder = recorded(&all);
    for (start, end) in [(0, 200), (0, 1), (59, 61), (119, 120), (75, 199)] {
        let (read, continuity) = read(folder.path(), period(10 * start, 10 * end)).unwrap();
        assert!(
            read == all[start as usize..end as usize] && continuity.gaps.is_empty(),
            "{start}..{end}"
        );
    }
}

#[test]
fn a_slowdown_is_recorded_whole() {
    let all = [incidents::slowed()];
    assert_eq!(read(recorded(&all).path(), Period::ALL).unwrap().0, all);
}

#[test]
fn a_restart_leaves_a_gap_and_may_change_the_schema() {
    let before = intervals(0..5);
    let mut after = intervals(20..25);
    let schema = cgmeter_testing::select(&["page-faults".to_owned()]).unwrap();
    let schema = Arc::new(schema.schema(Buckets::new(&[12_345]).unwrap()));
    for interval in &mut after {
        interval.schema = schema.clone();
    }
    let folder = recorded(&before);
    record(settings(folder.path()), &after);
    let (read, continuity) = read(folder.path(), period(0, 400)).unwrap();
    assert!(read == [before, after].concat());
    assert_eq!(continuity.gaps, [period(50, 200), period(250, 400)]);
}

#[test]
fn a_clock_that_is_set_back_loses_nothing() {
    let mut all = intervals(0..10);
    let set_back = WallClock::new(30 * history::SECOND, period(0, 0).start_unix_ns);
    for interval in &mut all[6..] {
        interval.clock = set_back;
    }
    let (read, continuity) = read(recorded(&all).path(), Period::ALL).unwrap();
    assert!(read == all);
    assert_eq!((continuity.repeated, continuity.gaps), (vec![period(30, 60)], vec![]));
}

#[test]
fn a_batch_that_was_written_twice_is_read_once() {
    let all = intervals(0..8);
    let folder = recorded(&intervals(0..5));
    record(settings(folder.path()), &all[3..]);
    assert!(read(folder.path(), Period::ALL).unwrap().0 == all);
}

#[test]
fn the_folder_never_outgrows_its_size_and_keeps_the_newest() {
    let folder = tempfile::tempdir().unwrap();
    let most_bytes = 1_000_000;
    let saved_file = folder.path().join("20261225.cgmeter");
    fs::write(&saved_file, "").unwrap();
    let mut writer = FolderWriter::new(RecordSettings { most_bytes, ..settings(folder.path()) });
    let all = intervals(0..1500);
    let mut encoder = BlockEncoder::default();
    let mut fullest = 0;
    for batch in all.chunks(10) {
        writer
            .append(&Vec::from_iter(batch.iter().map(|interval| encoder.encode(interval))))
            .unwrap();
        fullest = fullest.max(folder_bytes(folder.path()));
    }
    assert!((most_bytes * 8 / 10..=most_bytes).contains(&fullest), "{fullest}");
    let kept = read(folder.path(), Period::ALL).unwrap().0;
    assert!(kept.len() < all.len() && all.ends_with(&kept) && saved_file.exists());
}

#[test]
fn only_the_owner_can_read_unless_the_operator_says() {
    let parent = tempfile::tempdir().unwrap();
    for (name, mode, expected) in
        [("own", 0o600, [0o700, 0o600]), ("shared", 0o640, [0o750, 0o640])]
    {
        let folder = parent.path().join(name);
        record(RecordSettings { mode, ..settings(&folder) }, &intervals(0..1));
        let paths = [folder.clone(), folder.join("part-000001.cgmeter")];
        assert_eq!(
            paths.map(|path| path.metadata().unwrap().permissions().mode() & 0o777),
            expected
        );
    }
}

#[test]
fn a_second_agent_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let _first = Recorder::start(settings(folder.path())).unwrap();
    let second = Recorder::start(settings(folder.path())).err().unwrap();
    assert!(format!("{second:#}").contains("another agent is recording there"));
}

#[test]
fn a_folder_that_is_removed_is_made_again() {
    let all = intervals(0..2);
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("recording");
    let mut writer = FolderWriter::new(settings(&path));
    let mut encoder = BlockEncoder::default();
    writer.append(&[encoder.encode(&all[0])]).unwrap();
    fs::remove_dir_all(&path).unwrap();
    writer.append(&[encoder.encode(&all[1])]).unwrap();
    assert!(read(&path, Period::ALL).unwrap().0 == all[1..]);
}

#[test]
fn a_damaged_record_is_skipped_and_reported() {
    let mut all = intervals(0..5);
    let folder = recorded(&all);
    let database = Connection::open(part(&folder, 1)).unwrap();
    let mut data: Vec<u8> =
        database.query_one("SELECT data FROM records WHERE id = 3", [], |row| row.get(0)).unwrap();
    data[100] ^= 1;
    database.execute("UPDATE records SET data = ? WHERE id = 3", [data]).unwrap();
    let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert_eq!((continuity.damaged, continuity.gaps), (vec![all.remove(2).period()], vec![]));
    assert!(read == all);
}

#[test]
fn no_damage_passes_for_a_figure_or_goes_unreported() {
    // These are too few to be sealed, so damage to a record costs one of them.
    check_damage(bulky_intervals(59), 80);
    // It costs a third of these. Damage to the one page of definitions or of times costs more.
    check_damage(intervals(0..180), 50);
}

/// On average, at least `least_percent` of the intervals must survive.
fn check_damage(all: Vec<Interval>, least_percent: usize) {
    const SQLITE_PAGE: usize = 4096;
    const HALF_PAGE: usize = SQLITE_PAGE / 2;
    let folder = recorded(&all);
    let path = part(&folder, 1);
    let whole = fs::read(&path).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut survivors = 0;
    // Half of each page in turn is overwritten with noise.
    for at in (0..whole.len()).step_by(SQLITE_PAGE) {
        let mut damaged = whole.clone();
        let start = at + rng.clone().usize(..2) * HALF_PAGE;
        rng.fill(&mut damaged[start..][..HALF_PAGE]);
        fs::write(&path, damaged).unwrap();
        let Ok((read, continuity)) = read(&path, Period::ALL) else { continue };
        let is_reported = !continuity.damaged.is_empty()
            || !continuity.unreadable.is_empty()
            || !continuity.gaps.is_empty();
        assert!(
            read.iter().all(|interval| *interval == all[interval.number as usize - 1]),
            "at {at}"
        );
        assert_eq!(read.len() < all.len(), is_reported, "at {at}");
        survivors += read.len();
    }
    assert!(
        survivors > all.len() * (whole.len() / SQLITE_PAGE) * least_percent / 100,
        "{survivors}"
    );
}

#[test]
fn a_file_without_its_end_gives_the_rest() {
    let all = bulky_intervals(300);
    let folder = recorded(&all);
    let whole = fs::read(part(&folder, 1)).unwrap();
    fs::write(part(&folder, 1), &whole[..whole.len() * 3 / 4]).unwrap();
    let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert!(read.len() > 150 && all.starts_with(&read), "{}", read.len());
    assert!(!(continuity.damaged.is_empty() && continuity.unreadable.is_empty()));
}

#[test]
fn foreign_newer_and_oversized_files_are_refused() {
    let folder = recorded(&intervals(0..1));
    let ours = part(&folder, 1);
    let other = folder.path().join("other");
    fs::write(&other, "time,cgroup\n".repeat(100)).unwrap();
    assert!(refusal(&other).ends_with("it is not a cgmeter recording"));
    fs::remove_file(&other).unwrap();
    Connection::open(&other).unwrap().execute_batch("CREATE TABLE intervals (id)").unwrap();
    assert!(refusal(&other).ends_with("it is not a cgmeter recording"));
    assert!(refusal("/dev/zero".as_ref()).ends_with("it is not a cgmeter recording"));

    let database = Connection::open(&ours).unwrap();
    let bomb = format::compress(&[0; 1 << 20]).repeat(200);
    database.execute("UPDATE records SET data = ?", [bomb]).unwrap();
    let (intervals_read, continuity) = read(&ours, Period::ALL).unwrap();
    let reason = continuity.unreadable.first().unwrap();
    assert!(intervals_read.is_empty() && reason.contains("unpacks to over 64 MiB"), "{reason}");
    database.pragma_update(None, "user_version", 3).unwrap();
    assert!(
        refusal(folder.path())
            .contains("it is of version 3, and this cgmeter reads up to version 2")
    );

    // After a downgrade, the rest of the folder is still good.
    record(settings(folder.path()), &intervals(1..2));
    let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert!(
        read.len() == 1 && continuity.unreadable.iter().any(|reason| reason.contains("version 3"))
    );
}

#[test]
fn a_commit_that_was_cut_short_is_undone() {
    let all = intervals(0..5);
    let copy = tempfile::tempdir().unwrap();
    let folder = recorded(&all);
    let database = Connection::open(part(&folder, 1)).unwrap();
    database.execute_batch("BEGIN; UPDATE records SET data = zeroblob(100000)").unwrap();
    database.cache_flush().unwrap();
    for entry in fs::read_dir(folder.path()).unwrap().flatten() {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    assert!(read(copy.path(), Period::ALL).unwrap().0 == all);
}
