//! A finished group becomes one record, and nothing else about it changes.

use std::sync::Arc;

use cgmeter_model::{Confinement, CpuGroup, Interval, Period, Setup};
use cgmeter_testing::history::{self, busy};
use cgmeter_testing::sample;
use rusqlite::Connection;
use tempfile::TempDir;

use super::tests::{intervals, part, read, recorded};

fn record_ids(folder: &TempDir) -> Vec<i64> {
    let database = Connection::open(part(folder, 1)).unwrap();
    let mut select = database.prepare("SELECT id FROM records").unwrap();
    select.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

fn stored_bytes(folder: &TempDir) -> i64 {
    let select = "SELECT sum(length(data)) FROM (SELECT data FROM records UNION ALL SELECT data FROM definitions)";
    Connection::open(part(folder, 1)).unwrap().query_one(select, [], |row| row.get(0)).unwrap()
}

/// `count` intervals that each have the same `workloads`.
fn steady(count: u64, workloads: usize) -> Vec<Interval> {
    let row = |number| busy(&sample::cgroup(&format!("/pods/{number}")), 0.01, None);
    let rows = Vec::from_iter((0..workloads).map(row));
    (0..count).map(|at| history::interval(at, rows.clone())).collect()
}

#[test]
fn only_finished_groups_are_sealed() {
    assert_eq!(record_ids(&recorded(&intervals(0..123))), [1, 61, 121, 122, 123]);
}

#[test]
fn a_larger_host_has_shorter_runs_and_the_largest_has_none() {
    let all = steady(22, 400);
    let folder = recorded(&all);
    assert_eq!(record_ids(&folder), [1, 21, 22]);
    assert!(read(folder.path(), Period::ALL).unwrap().0 == all);
    assert_eq!(record_ids(&recorded(&steady(10, 1000))).len(), 10);
}

#[test]
fn a_sealed_record_that_is_damaged_or_gone_costs_only_its_own_intervals() {
    let all = intervals(0..130);
    for harm in ["UPDATE records SET data = substr(data, 1, 500)", "DELETE FROM records"] {
        let folder = recorded(&all);
        let database = Connection::open(part(&folder, 1)).unwrap();
        database.execute_batch(&format!("{harm} WHERE id = 61")).unwrap();
        let (read, continuity) = read(folder.path(), Period::ALL).unwrap();
        assert_eq!(continuity.damaged, [history::period(600, 1200)]);
        assert!(read == [&all[..60], &all[120..]].concat());
    }
}

#[test]
fn a_setup_takes_under_a_byte_in_each_row_and_is_shared_when_read() {
    let mut all = steady(60, 50);
    let bytes_without = stored_bytes(&recorded(&all));
    for (at, interval) in all.iter_mut().enumerate() {
        for (row, weight) in interval.rows.iter_mut().zip(1..) {
            let cgroup = row.workload.path().unwrap().clone();
            let is_confined = weight == 1 && at >= 30;
            row.details.setup = Some(Arc::new(Setup {
                nice: None,
                born_mono_ns: Some(weight * 987_654_321),
                cpu_groups: Some(vec![CpuGroup { cgroup, weight, is_idle: false }]),
                confinement: is_confined.then(|| Confinement { cpus: vec![1], cpuset: None }),
            }));
        }
    }
    let folder = recorded(&all);
    let more_bytes = stored_bytes(&folder) - bytes_without;
    assert!(more_bytes < 60 * 50, "{more_bytes}");
    let read = read(folder.path(), Period::ALL).unwrap().0;
    assert!(read == all);
    let setup = |at: usize| read[at].rows[7].details.setup.as_ref().unwrap();
    assert!(Arc::ptr_eq(setup(0), setup(59)));
}
