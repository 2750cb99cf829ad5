//! What the last release recorded opens whole, with the culprits that it chose.

use std::fs;
use std::path::Path;

use cgmeter_model::{Interval, Period, WallClock};
use cgmeter_testing::history::period;
use cgmeter_testing::{incidents, sample};

use super::tests::{intervals, part, read, record, recorded, settings};

/// The file must never be written again. If made-up intervals change, keep the old ones for these tests.
const RELEASED: &str = "../../released/version-1.cgmeter";

fn expected() -> Vec<Interval> {
    let mut expected = vec![sample::with_late_row(), incidents::interval()];
    for (interval, start_s) in expected.iter_mut().zip(0..) {
        let start_unix_ns = period(start_s, start_s).start_unix_ns;
        interval.clock = WallClock::new(interval.span.start_mono_ns, start_unix_ns);
        interval.is_attributed = true;
    }
    let client = expected[1].rows.iter_mut().find(|row| row.workload.id() == "/client").unwrap();
    client.details.relations[1].count = 0;
    // That release did not record these.
    expected[1].health.measures_states = false;
    expected[1].health.measures_replies = false;
    let disk = expected[1].rows[0].details.findings_mut().disk.as_mut().unwrap();
    disk.device = None;
    disk.rival_requests_per_second = None;
    expected
}

fn read_all(path: &Path) -> Vec<Interval> {
    read(path, Period::ALL).unwrap().0
}

#[test]
fn a_recording_of_version_1_opens_whole() {
    assert_eq!(read_all(RELEASED.as_ref()), expected());
}

#[test]
fn it_stays_the_same_when_it_is_saved_again() {
    assert_eq!(read_all(recorded(&read_all(RELEASED.as_ref())).path()), expected());
}

#[test]
fn an_agent_goes_on_in_a_folder_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(RELEASED, part(&folder, 1)).unwrap();
    let newer = intervals(10..80);
    record(settings(folder.path()), &newer);
    assert!(read_all(folder.path()) == [expected(), newer].concat());
}
