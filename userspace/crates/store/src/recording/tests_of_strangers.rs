//! What else may be in a recording's folder: links, packed parts, and the files of another host.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use cgmeter_model::{Interval, Period, WallClock};
use cgmeter_testing::history::period;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::tests::{intervals, part, read, record, recorded, refusal, settings};
use crate::format;

fn make_fifo(path: &Path) {
    mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// Makes a file that is twice as large as a recording may be, and takes no room.
fn make_huge(path: &Path) {
    File::create(path).unwrap().set_len(2 << 30).unwrap();
}

/// Puts a stranger under the name of the second part, and records on. The recording must be whole, the
/// stranger must stay, and a reader must name it.
fn check_stranger(make: impl Fn(&Path), expected: &str) {
    let all = intervals(0..30);
    let folder = recorded(&all[..10]);
    make(&part(&folder, 2));
    record(settings(folder.path()), &all[10..]);
    let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert!(read == all && part(&folder, 2).symlink_metadata().is_ok());
    assert_eq!(Vec::from_iter(continuity.unreadable), [format!("part-000002.cgmeter: {expected}")]);
}

#[test]
fn a_link_to_a_huge_file_does_not_count() {
    let elsewhere = tempfile::NamedTempFile::new().unwrap();
    make_huge(elsewhere.path());
    check_stranger(
        |path| symlink(&elsewhere, path).unwrap(),
        "it is a link, which is not followed",
    );
}

#[test]
fn a_dangling_link_stops_nothing() {
    check_stranger(|path| symlink("gone", path).unwrap(), "it is a link, which is not followed");
}

#[test]
fn a_fifo_a_folder_or_a_foreign_file_is_no_part() {
    check_stranger(make_fifo, "it is not a regular file");
    check_stranger(|path| fs::create_dir(path).unwrap(), "it is not a regular file");
    check_stranger(make_huge, "it is not a cgmeter recording");
}

#[test]
fn a_link_sets_no_number_and_one_named_as_a_journal_stops_nothing() {
    let folder = recorded(&intervals(0..1));
    symlink("gone", folder.path().join("part-000002.cgmeter-journal")).unwrap();
    symlink("gone", part(&folder, 900)).unwrap();
    record(settings(folder.path()), &intervals(1..2));
    assert!(part(&folder, 3).is_file() && !folder.path().join("gone").exists());
}

#[test]
fn a_packed_part_is_named_and_keeps_its_number() {
    let folder = recorded(&intervals(0..5));
    let packed = folder.path().join("part-000001.cgmeter.1.gz");
    fs::write(&packed, format::compress(&fs::read(part(&folder, 1)).unwrap())).unwrap();
    fs::remove_file(part(&folder, 1)).unwrap();
    let named = "part-000001.cgmeter.1.gz: it is packed; move it out of any agent's folder, and unpack it with gunzip";
    assert!(refusal(folder.path()).ends_with(named));
    record(settings(folder.path()), &intervals(5..6));
    assert!(part(&folder, 2).exists());
    let continuity = read(folder.path(), Period::ALL).unwrap().1;
    assert_eq!(Vec::from_iter(continuity.unreadable), [named]);
}

#[test]
fn a_packed_file_is_known_by_its_content() {
    let tar = [&[b'a'; 257][..], b"ustar"].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    for (start, tool) in [
        (&b"\x1f\x8b\x08"[..], "gunzip"),
        (b"\xfd7zXZ\0", "unxz"),
        (b"\x28\xb5\x2f\xfd", "unzstd"),
        (b"BZh9", "bunzip2"),
        (b"PK\x03\x04", "unzip"),
        (&tar, "tar"),
    ] {
        fs::write(&file, [start, &[7; 600]].concat()).unwrap();
        assert!(refusal(file.path()).ends_with(&format!("unpack it with {tool}")), "{tool}");
    }
}

fn of_host(name: &str, mut intervals: Vec<Interval>) -> Vec<Interval> {
    // No two hosts' clocks are quite the same.
    let clock = WallClock::new(0, period(0, 0).start_unix_ns + name.len() as u64);
    for interval in &mut intervals {
        Arc::make_mut(&mut interval.schema).node_name = Some(name.to_owned());
        interval.clock = clock;
    }
    intervals
}

#[test]
fn two_hosts_are_never_mixed() {
    let oak = of_host("oak", intervals(0..10));
    let birch = of_host("birch", intervals(3..9));
    let folder = recorded(&birch[..3]);
    record(settings(folder.path()), &oak);
    record(settings(folder.path()), &birch[3..]);
    let (whole, continuity) = read(folder.path(), Period::ALL).unwrap();
    assert!(whole == birch && continuity.repeated.is_empty());
    // A part of that period is of the same host, though the last file that has it is the other's.
    assert!(read(folder.path(), period(41, 49)).unwrap().0 == birch[1..2]);
    assert!(read(folder.path(), period(0, 19)).unwrap().0 == oak[..2]);
}
