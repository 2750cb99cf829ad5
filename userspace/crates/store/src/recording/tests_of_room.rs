//! The oldest parts go first, whether for the disk's sake or for their age.

use std::cell::Cell;
use std::fs;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use cgmeter_model::WallClock;
use cgmeter_testing::history::{SECOND, period};
use tempfile::TempDir;

use super::folder::Appended;
use super::room::{Bound, Disk, Room};
use super::tests::{bulky_intervals, folder_bytes, intervals, read, recorded, settings};
use super::*;
use crate::BlockEncoder;

const DISK_BYTES: u64 = 1_000_000;
const DAY_S: i64 = 24 * 3600;

/// A folder on a made-up disk of [`DISK_BYTES`].
struct SmallDisk {
    folder: TempDir,
    others_bytes: Rc<Cell<u64>>,
    inodes: u64,
}

impl SmallDisk {
    fn new(inodes: u64) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), others_bytes: Rc::default(), inodes }
    }

    fn start_agent(&self) -> FolderWriter {
        let mut writer = FolderWriter::new(settings(self.folder.path()));
        let others_bytes = self.others_bytes.clone();
        let inodes = self.inodes;
        writer.measure_disk = Box::new(move |folder| {
            Ok(Disk {
                bytes: DISK_BYTES,
                free_bytes: DISK_BYTES.saturating_sub(others_bytes.get() + folder_bytes(folder)),
                reserved_bytes: 0,
                inodes,
                free_inodes: inodes.saturating_sub(fs::read_dir(folder)?.count() as u64),
            })
        });
        writer
    }

    /// Records the intervals as one run of an agent, and expects the folder to end with the newest.
    /// Returns the folder's size.
    fn record(&self, intervals: &[Interval]) -> u64 {
        append(&mut self.start_agent(), intervals);
        let (kept, continuity) = read(self.folder.path(), Period::ALL).unwrap();
        assert!(kept.ends_with(&intervals[intervals.len() - 5..]) && continuity.gaps.is_empty());
        folder_bytes(self.folder.path())
    }
}

/// Offers all of the intervals at once, as after a time in which the disk has hung.
fn append(writer: &mut FolderWriter, intervals: &[Interval]) {
    let mut encoder = BlockEncoder::default();
    writer.append(&Vec::from_iter(intervals.iter().map(|one| encoder.encode(one)))).unwrap();
}

#[test]
fn a_small_disk_keeps_a_fifth_free_and_the_newest_through_a_shortage() {
    let disk = SmallDisk::new(0);
    let all = bulky_intervals(480);
    let bytes = disk.record(&all[..240]);
    assert!((650_000..=800_000).contains(&bytes), "{bytes}");
    disk.others_bytes.set(DISK_BYTES - 300_000);
    let bytes = disk.record(&all[240..280]);
    assert!((100_000..=256 << 10).contains(&bytes), "{bytes}");
    disk.others_bytes.set(0);
    let bytes = disk.record(&all[280..]);
    assert!((650_000..=800_000).contains(&bytes), "{bytes}");
}

#[test]
fn a_disk_that_swallows_all_that_is_freed_does_not_get_the_whole_recording() {
    let disk = SmallDisk::new(0);
    let before = disk.record(&bulky_intervals(100));
    let mut writer = disk.start_agent();
    while writer.give_up_oldest().is_ok() {}
    let after = folder_bytes(disk.folder.path());
    assert!((before / 3..=before / 2).contains(&after), "{after} of {before}");
}

#[test]
fn a_fifth_of_the_inodes_stays_free() {
    let disk = SmallDisk::new(10);
    let bytes = disk.record(&bulky_intervals(300));
    assert!(fs::read_dir(disk.folder.path()).unwrap().count() <= 7 && bytes > 500_000, "{bytes}");
}

#[test]
fn an_interval_larger_than_the_disk_costs_only_itself() {
    let disk = SmallDisk::new(0);
    let mut all = intervals(0..3);
    let mut rng = fastrand::Rng::with_seed(1);
    all[1].health.notes.push((0..2 * DISK_BYTES).map(|_| rng.alphanumeric()).collect());
    let mut encoder = BlockEncoder::default();
    let blocks = Vec::from_iter(all.iter().map(|interval| encoder.encode(interval)));
    let mut writer = disk.start_agent();
    let outcomes = [0, 1, 2].map(|at| writer.append_some(&blocks[at..]).unwrap());
    assert!(matches!(outcomes, [Appended::Written(1), Appended::TooLarge, Appended::Written(1)]));
    all.remove(1);
    assert!(read(disk.folder.path(), Period::ALL).unwrap().0 == all);
}

#[test]
fn the_parts_on_a_large_disk_fit_in_what_a_shortage_leaves() {
    let room = |free_gib: u64| {
        let disk = Disk { bytes: 100 << 30, free_bytes: free_gib << 30, ..Disk::default() };
        let Room { bound, bytes, part_bytes, .. } = Room::new(4 << 30, &disk, 1 << 30, 64);
        (bound, bytes >> 20, part_bytes >> 20)
    };
    assert_eq!(room(50), (Bound::Setting, 4096, 16));
    assert_eq!(room(21), (Bound::KeptFree, 2048, 16));
    assert_eq!(room(15), (Bound::Shortage, 32, 2));
}

/// Intervals whose wall clock is `ahead_s` ahead.
fn with_clock(positions: Range<u64>, ahead_s: i64) -> Vec<Interval> {
    let zero_unix_ns = period(0, 0).start_unix_ns.strict_add_signed(ahead_s * SECOND as i64);
    let clock = WallClock::new(0, zero_unix_ns);
    intervals(positions).into_iter().map(|interval| Interval { clock, ..interval }).collect()
}

/// Records each of the runs with an age of 32 intervals, and expects that the last `expected`
/// intervals are kept. The rest of the oldest part may be too, which is one more.
fn check_kept(runs: &[Vec<Interval>], expected: usize) {
    let folder = tempfile::tempdir().unwrap();
    let most_age = Some(Duration::from_secs(320));
    for run in runs {
        let mut writer = FolderWriter::new(RecordSettings { most_age, ..settings(folder.path()) });
        let mut encoder = BlockEncoder::default();
        for interval in run {
            writer.append(&[encoder.encode(interval)]).unwrap();
        }
    }
    let kept = read(folder.path(), Period::ALL).unwrap().0;
    assert!(runs.concat().ends_with(&kept));
    assert!((expected..=expected + 1).contains(&kept.len()), "{}", kept.len());
}

#[test]
fn the_age_holds_though_no_part_fills() {
    check_kept(&[intervals(0..50)], 33);
}

#[test]
fn a_long_part_from_before_the_limit_loses_its_start() {
    let all = intervals(0..100);
    let folder = recorded(&all[..99]);
    let most_age = Some(Duration::from_secs(320));
    append(
        &mut FolderWriter::new(RecordSettings { most_age, ..settings(folder.path()) }),
        &all[99..],
    );
    assert!(read(folder.path(), Period::ALL).unwrap().0 == all[67..]);
}

#[test]
fn the_time_between_two_runs_counts() {
    check_kept(&[intervals(0..20), intervals(40..42)], 13);
    check_kept(&[intervals(0..6), with_clock(0..2, 30 * DAY_S)], 2);
}

#[test]
fn a_clock_that_steps_by_a_year_drops_nothing() {
    let stepped = [intervals(0..5), with_clock(5..8, 365 * DAY_S)].concat();
    check_kept(std::slice::from_ref(&stepped), 8);
    check_kept(&[stepped, with_clock(8..10, 365 * DAY_S)], 10);
    check_kept(&[intervals(0..5), with_clock(5..8, 365 * DAY_S), intervals(8..10)], 10);
}

#[test]
fn a_clock_that_was_behind_for_a_run_drops_nothing_from_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let most_age = Some(Duration::from_secs(3600));
    let before = intervals(0..3);
    for run in [&before, &with_clock(3..5, -DAY_S), &intervals(5..7)] {
        append(&mut FolderWriter::new(RecordSettings { most_age, ..settings(folder.path()) }), run);
    }
    assert!(read(folder.path(), Period::ALL).unwrap().0.starts_with(&before));
}

#[test]
fn what_is_from_the_future_still_ages() {
    check_kept(&[with_clock(0..4, 365 * DAY_S), intervals(4..40)], 33);
}
