//! Who has a row when there are more workloads than places.

use std::collections::BTreeSet;

use super::*;

const MS: u64 = 1_000_000;
const SECOND: u64 = 1_000 * MS;

/// The ids of the crowd's cgroups, which are also their names.
const CROWD: std::ops::Range<u64> = 10..20;

const VICTIM: u64 = 2;
const CULPRIT: u64 = 3;

/// A host whose three places are taken by a crowd that does next to nothing.
fn crowded_host() -> FakeHost {
    let mut host = FakeHost::new(3, 0);
    host.make(VICTIM, 1, "victim");
    host.make(CULPRIT, 1, "culprit");
    for id in CROWD {
        host.make(id, 1, &id.to_string());
        host.charge(id, MS, 0);
    }
    end_interval(&mut host);
    host
}

fn end_interval(host: &mut FakeHost) -> Vec<Row> {
    host.now_ns += 10 * SECOND;
    host.close()
}

fn row_of<'a>(rows: &'a [Row], name: &str) -> Option<&'a Row> {
    rows.iter().find(|row| row.workload.name == name)
}

#[test]
fn a_new_victim_and_its_culprit_have_whole_rows_in_their_first_interval() {
    let mut host = crowded_host();
    for id in CROWD {
        host.charge(id, MS, 0);
    }
    host.charge(VICTIM, MS, 0);
    host.charge(VICTIM, MS, SECOND);
    // It is no busier than the crowd, and earns its place by the wait that it causes.
    host.charge(CULPRIT, MS, 0);
    host.accounts.sample(&host.tree, CgroupId(VICTIM), &[(CgroupId(CULPRIT), SECOND)], 0);
    let rows = end_interval(&mut host);

    let victim = row_of(&rows, "victim").unwrap();
    assert_eq!((victim.usage.cpu_ns(), victim.usage.wait_ns()), (2 * MS, SECOND));
    assert_eq!(victim.culprits[0].workload.name, "culprit");
    assert_eq!(row_of(&rows, "culprit").unwrap().usage.cpu_ns(), MS);
    assert_eq!(rows.iter().filter(|row| row.ended).count(), 2);
    assert_eq!(rows.iter().map(|row| row.usage.cpu_ns()).sum::<u64>(), 13 * MS);
    assert_eq!(host.accounts.workloads(), 3);
}

#[test]
fn running_stalling_and_being_killed_each_earn_a_place() {
    for figure in [(Field::CpuNs, SECOND), (Field::DiskStallNs, SECOND), (Field::OomKills, 1)] {
        let mut host = crowded_host();
        host.accounts.charge(&host.tree, CgroupId(VICTIM), Usage::from_iter([figure]), 0);
        assert!(row_of(&end_interval(&mut host), "victim").is_some(), "{figure:?}");
    }
}

#[test]
fn a_place_is_lost_once_its_holder_has_gone_quiet_and_is_won_back() {
    let mut host = FakeHost::new(1, 0);
    host.make(2, 1, "day");
    host.make(3, 1, "night");
    for (id, name) in [(2, "day"), (3, "night"), (2, "day")] {
        let mut has_row = Vec::new();
        for _ in 0..60 {
            host.charge(id, SECOND, 0);
            has_row.push(row_of(&end_interval(&mut host), name).is_some());
        }
        assert!(has_row[20..].iter().all(|has_row| *has_row), "{name}: {has_row:?}");
    }
}

/// Charges each of the crowd what `cpu_ns` gives for an interval and an id. Expects the same three to
/// keep their places for an hour.
fn check_steady(mut cpu_ns: impl FnMut(u64, u64) -> u64) {
    let mut host = crowded_host();
    let mut named = BTreeSet::new();
    for interval in 0..360 {
        for id in CROWD {
            host.charge(id, cpu_ns(interval, id), 0);
        }
        let rows = end_interval(&mut host);
        // The first minute shows who is busy.
        if interval >= 6 {
            named.extend(rows.iter().filter_map(|row| row.workload.path().cloned()));
        }
    }
    assert_eq!(named.len(), 3);
}

#[test]
fn near_equals_do_not_take_turns() {
    let mut random = fastrand::Rng::with_seed(1);
    check_steady(|_, _| random.u64(SECOND / 2..SECOND * 3 / 2));
    // Each runs once a minute.
    check_steady(|interval, id| if interval % 6 == id % 6 { SECOND } else { 0 });
    // Each wakes for a moment every ten minutes.
    check_steady(|interval, id| if interval % 60 == id { 20 * MS } else { 0 });
}

#[test]
fn a_flood_of_brief_cgroups_takes_bounded_memory_and_the_heaviest_is_named() {
    let mut host = FakeHost::new(3, 0);
    for id in 2..10_002 {
        host.make(id, 1, &id.to_string());
        host.charge(id, if id == 5000 { 2 } else { 1 }, 0);
        host.remove(id);
        assert!(host.accounts.workloads() < 2000);
    }
    let rows = end_interval(&mut host);
    assert_eq!(rows.len(), 3 + 1);
    assert!(row_of(&rows, "5000").is_some());
    assert_eq!(rows.iter().map(|row| row.usage.cpu_ns()).sum::<u64>(), 10_001);
}
