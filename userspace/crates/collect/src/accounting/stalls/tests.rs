use cgmeter_model::Blamed;
use cgmeter_model::Field::{self, *};
use cgmeter_model::{Key, Limit, LimitUnit, Row};
use cgmeter_testing::incidents::row;

use super::observed::Requests;
use super::*;
use crate::workload::PendingWorkload;

const SECOND: u64 = 1_000_000_000;

fn key(path: &str) -> Key {
    Key::Cgroup(path.into())
}

/// A second's look, in which these have so many requests in flight on one disk. The kernel's own have
/// no path.
fn on_a_disk(users: &[(&str, f64)]) -> Observed {
    let mut observed = Observed::default();
    for &(path, in_flight) in users {
        let requests = Requests { ns: (in_flight * 1e9) as u64, count: 100, bytes: 0 };
        let user = if path.is_empty() { Key::Unattributed } else { key(path) };
        observed.disks.entry("sda".to_owned()).or_default().insert(user, requests);
        observed
            .workloads
            .extend((!path.is_empty()).then(|| (key(path), PendingWorkload::of(path))));
    }
    observed
}

fn causes(observed: &Observed, circumstances: Circumstances) -> Causes {
    Causes::of(&key("/db"), (observed, SECOND), circumstances)
}

fn label(blamed: Blamed<'_>) -> String {
    match (blamed, blamed.cause()) {
        (Blamed::Culprit(workload), _) => workload.title(),
        (_, "self") => "(itself)".to_owned(),
        (_, "other_workloads") => "(others)".to_owned(),
        (_, cause) => format!("({cause})"),
    }
}

/// The parts of a row's stalls, as `resource cause percent`.
fn parts(row: &Row) -> Vec<String> {
    let parts = Resource::ALL
        .into_iter()
        .flat_map(|it| row.stall_blame(it, 5).into_iter().map(move |part| (it, part)));
    let describe = |(resource, (blamed, ns)): (Resource, _)| {
        format!("{} {} {:.0}", resource.name(), label(blamed), ns as f64 / 1e7)
    };
    parts.map(describe).collect()
}

/// `/db` has been stalled for a second, which the kernel took for `measured`.
fn check(measured: Field, observed: &Observed, circumstances: Circumstances, expected: &[&str]) {
    let mut row = row("/db", &[(measured, 1000)]);
    causes(observed, circumstances).apply(&mut row, u64::MAX);
    assert_eq!(parts(&row), expected);
    assert_eq!(row.usage.stall_ns(), SECOND);
}

fn limit(path: &str) -> Option<Limit> {
    Some(Limit { cgroup: path.into(), file: String::new(), amount: 1.0, unit: LimitUnit::Bytes })
}

#[test]
fn a_disk_is_blamed_on_those_who_fill_its_queue() {
    let check =
        |users, expected| check(DiskStallNs, &on_a_disk(users), Circumstances::default(), expected);
    check(&[("/db", 1.0), ("/backup", 19.0)], &["disk backup 95", "disk (itself) 5"]);
    check(&[("/db", 1.0)], &["disk (itself) 100"]);
    check(&[("/db", 0.1), ("", 0.9)], &["disk (itself) 100"]);
    check(&[("/db", 1.0), ("", 30.0)], &["disk (unknown) 100"]);
    check(&[("/db", 1.0), ("/peer", 2.0)], &["disk (unknown) 100"]);
    check(&[("/db", 0.01), ("/cron", 0.1)], &["disk (unknown) 100"]);
    check(&[], &["disk (unknown) 100"]);
    let is_guess =
        |users| !causes(&on_a_disk(users), Circumstances::default()).findings.guessed.is_empty();
    assert!(is_guess(&[("/backup", 19.0)]) && !is_guess(&[("/db", 1.0), ("/backup", 19.0)]));
}

#[test]
fn a_line_in_a_log_does_not_explain_a_long_stall() {
    let mut observed = on_a_disk(&[("/db", 0.001)]);
    observed.stalled_ns.insert(key("/db"), SECOND);
    check(DiskStallNs, &observed, Circumstances::default(), &["disk (unknown) 100"]);
}

#[test]
fn a_rival_for_the_disk_comes_before_the_refaults_of_every_day() {
    let circumstances = Circumstances { refault_share: Some(1.0), ..Circumstances::default() };
    let observed = on_a_disk(&[("/db", 1.0), ("/backup", 19.0)]);
    check(DiskStallNs, &observed, circumstances, &["disk backup 95", "disk (itself) 5"]);
}

#[test]
fn a_limit_comes_before_a_neighbour() {
    let circumstances = Circumstances { disk_limit: limit("/db"), ..Circumstances::default() };
    check(
        DiskStallNs,
        &on_a_disk(&[("/db", 0.1), ("/backup", 19.0)]),
        circumstances,
        &["disk (limit) 100"],
    );
}

#[test]
fn reading_back_evicted_pages_is_a_stall_on_memory() {
    let check = |largest, share, expected| {
        let largest = Some((PendingWorkload::of(largest), 1, share));
        let circumstances = Circumstances {
            memory_limit: limit("/"),
            largest,
            refault_share: Some(0.9),
            disk_limit: None,
        };
        check(
            DiskStallNs,
            &on_a_disk(&[("/db", 1.0)]),
            circumstances,
            &["disk (itself) 10", expected],
        );
    };
    check("/cache", 0.8, "memory cache 90");
    check("/cache", 0.4, "memory (limit) 90");
    check("/db", 0.8, "memory (limit) 90");
}

#[test]
fn a_stack_tells_what_an_unmarked_sleep_is_for() {
    let mut observed = on_a_disk(&[("/db", 1.0)]);
    let stacks = [
        ("jbd2_log_wait_commit", 5),
        ("__mem_cgroup_handle_over_high", 3),
        ("rwsem_down_write_slowpath", 2),
    ];
    observed.stacks.insert(key("/db"), stacks.map(|(name, n)| (vec![name.to_owned()], n)).into());
    let expected = ["disk (itself) 50", "memory (unknown) 30", "kernel (unknown) 20"];
    check(KernelStallNs, &observed, Circumstances::default(), &expected);
}

/// Runs for `seconds`. In each, `stalls` says which workloads stall throughout, and how many times.
/// Returns when the looks began.
fn looks(seconds: u64, stalls: impl Fn(u64) -> Vec<(String, u64)>) -> Vec<u64> {
    let (mut episodes, mut look_ends) = (Episodes::new(0), 0);
    let step = |at: &u64| {
        for (path, count) in stalls(*at) {
            episodes.add_stalls(key(&path), Resource::Disk, SECOND, count);
        }
        episodes.check(at * SECOND);
        for key in episodes.stalled().into_iter().filter(|_| *at == look_ends) {
            episodes.explain(key, Causes::default(), at * SECOND, LOOK_NS);
        }
        let is_taken = *at > look_ends && episodes.take_look(at * SECOND, false);
        if is_taken {
            look_ends = at + 2;
        }
        is_taken
    };
    (1..=seconds).filter(step).collect()
}

#[test]
fn no_workload_can_keep_the_hooks_attached() {
    assert_eq!(looks(600, |_| Vec::new()), [0; 0]);
    assert_eq!(looks(150, |_| vec![("/db".into(), 100)]), [1, 63, 125]);
    let fickle = looks(600, |at| vec![("/db".into(), if at % 4 < 2 { 10 } else { 1000 })]);
    let newcomers = looks(600, |at| vec![(format!("/{at}"), 100)]);
    for looks in [fickle, newcomers] {
        assert!((20..=33).contains(&looks.len()), "{looks:?}");
    }
}

#[test]
fn a_new_incident_gets_its_look_at_once() {
    assert_eq!(looks(50, |at| vec![("/db".into(), if at < 5 { 600 } else { 10 })]), [1, 5]);
    let beside_a_fickle_one = looks(105, |at| {
        let fickle = ("/fickle".into(), if at % 4 < 2 { 10 } else { 1000 });
        [fickle].into_iter().chain((at >= 104).then(|| ("/db".into(), 10))).collect()
    });
    assert_eq!(beside_a_fickle_one.last(), Some(&104));
}

#[test]
fn a_stall_that_begins_as_a_look_ends_gets_a_look_of_its_own() {
    let stalls = |from| {
        move |at| {
            [("/a".into(), 10)]
                .into_iter()
                .chain((at >= from).then(|| ("/db".into(), 10)))
                .collect()
        }
    };
    assert_eq!([looks(20, stalls(2)), looks(20, stalls(3))], [vec![1], vec![1, 4]]);

    // It has yet to finish a request, so the busiest disk is only a guess.
    let (mut episodes, observed) = (Episodes::new(0), on_a_disk(&[("/backup", 9.0)]));
    episodes.explain(key("/db"), causes(&observed, Circumstances::default()), SECOND / 2, LOOK_NS);
    episodes.add_stalls(key("/db"), Resource::Disk, SECOND, 10);
    episodes.check(SECOND);
    let mut row = row("/db", &[(DiskStallNs, 1000)]);
    episodes.close(0, SECOND)[&key("/db")].apply(&mut row, u64::MAX);
    assert_eq!(parts(&row), ["disk (unknown) 100"]);
}

#[test]
fn an_incident_keeps_its_culprit_when_it_ends_within_the_interval() {
    let mut episodes = Episodes::new(0);
    for at in 1..=10 {
        let (count, users): (_, &[_]) = if at <= 4 {
            (10, &[("/db", 0.001), ("/backup", 9.0)])
        } else {
            (600, &[("/db", 1.0)])
        };
        episodes.add_stalls(key("/db"), Resource::Disk, SECOND, count);
        episodes.check(at * SECOND);
        if [2, 7].contains(&at) {
            episodes.explain(
                key("/db"),
                causes(&on_a_disk(users), Circumstances::default()),
                at * SECOND,
                LOOK_NS,
            );
        }
    }
    let mut row = row("/db", &[(DiskStallNs, 1000)]);
    episodes.close(0, 10 * SECOND)[&key("/db")].apply(&mut row, u64::MAX);
    assert_eq!(parts(&row)[..2], ["disk (itself) 60", "disk backup 40"]);
    assert_eq!(row.details.findings_mut().disk.as_ref().unwrap().others_in_flight, 9.0);
}
