//! Verdicts on made-up intervals, in which `/web` shares a CPU with `/batch`.

use cgmeter_model::Field::*;
use cgmeter_model::{AttributeValue, Culprit, Field, Health, Key, Period, Span};
use cgmeter_model::{RelationKind, Resource};
use cgmeter_testing::incidents::{self, behind, calling, related, row};
use cgmeter_testing::sample::{self, cgroup};

use super::*;

const MS: u64 = 1_000_000;

/// A second in which `/web` waits, in milliseconds, for each of [`Field::BLAME`] and for `/batch`.
fn second(cpu: u64, waits: u64, causes: [u64; 4], batch: u64) -> Interval {
    let times = [(CpuNs, cpu), (WaitNs, causes.iter().sum::<u64>() + batch)];
    let fields = times.into_iter().chain(Field::BLAME.into_iter().zip(causes));
    let mut web =
        sample::row(cgroup("/web"), &Vec::from_iter(fields.map(|(it, ms)| (it, ms * MS))));
    let each_ns = web.usage.wait_ns() / waits.max(1);
    let bucket = sample::interval().schema.buckets.bounds_ns().partition_point(|ns| *ns < each_ns);
    web.usage.waits = [vec![0; bucket], vec![waits]].concat();
    web.usage.set(VoluntarySwitches, cpu);
    web.usage.set(FinishedWaitNs, each_ns * waits);
    web.culprits = vec![Culprit { workload: cgroup("/batch"), wait_ns: batch * MS }];
    of(vec![web, sample::row(cgroup("/batch"), &[(CpuNs, MS)])])
}

fn of(rows: Vec<Row>) -> Interval {
    Interval { rows, health: Health { cpus: 1, ..Health::default() }, ..sample::interval() }
}

/// Lays the intervals end to end from the clock's zero, a second each.
fn conclude(query: &str, intervals: &[Interval]) -> Result<Diagnosis, NoDiagnosis> {
    let mut diagnoser = Diagnoser::new(Some(query));
    for (at, mut interval) in (0..).zip(intervals.iter().cloned()) {
        interval.span = seconds(at, at + 1);
        interval.rows.iter_mut().for_each(|row| row.span = interval.span);
        diagnoser.add_interval(interval);
    }
    Ok(diagnoser.conclude(&Usual::default())?.diagnoses.remove(0))
}

fn seconds(start: u64, end: u64) -> Span {
    Span { start_mono_ns: start * 1000 * MS, end_mono_ns: end * 1000 * MS }
}

#[test]
fn the_largest_cause_decides_if_it_matters() {
    let verdict = |interval| {
        conclude("web", &[interval]).unwrap().causes.first().map_or("none", |it| it.verdict.name())
    };
    assert_eq!(verdict(second(100, 10, [0, 800, 0, 0], 100)), "quota");
    assert_eq!(verdict(second(1000, 300, [7000, 0, 0, 0], 10)), "own_threads");
    assert_eq!(verdict(second(500, 100, [0, 0, 0, 0], 500)), "neighbour");
    assert_eq!(verdict(second(0, 0, [0, 0, 0, 0], 1000)), "neighbour");
    assert_eq!(verdict(second(1, 1, [0, 0, 0, 0], 4)), "none", "it only keeps house");
    assert_eq!(verdict(second(150, 1, [0, 0, 0, 0], 90)), "neighbour", "rare, but long");
    assert_eq!(verdict(second(200, 3000, [0, 0, 0, 0], 400)), "none", "many, but brief");
    assert_eq!(verdict(second(990, 5, [0, 0, 0, 0], 10)), "none");
    assert_eq!(verdict(second(300, 9000, [0, 0, 0, 300], 3)), "none", "waking an idle CPU");
    assert_eq!(verdict(second(500, 20, [0, 0, 0, 500], 5)), "unknown");
}

#[test]
fn late_usage_counts_in_the_intervals_in_which_it_happened() {
    // One thread ran for 12 s, of which the diagnoser has seen the last three.
    let young = |span: Span| {
        let mut row = sample::row(cgroup("/young"), &[(CpuNs, span.ns()), (RssBytes, 7)]);
        (row.span, row.usage.gauges_mono_ns) = (span, span.end_mono_ns);
        row
    };
    let mut diagnoser = Diagnoser::new(Some("young"));
    for start in 9..12 {
        diagnoser.add_interval(Interval { span: seconds(start, start + 1), ..of(vec![]) });
    }
    let (span, late_rows) = (seconds(12, 13), vec![young(seconds(0, 12))]);
    diagnoser.add_interval(Interval { span, late_rows, ..of(vec![young(span)]) });
    let total = &diagnoser.conclude(&Usual::default()).unwrap().diagnoses[0].evidence.total;
    assert_eq!((total.usage.cpu_ns(), total.span.ns()), (4000 * MS, 4000 * MS));
    let parts = (0..12).filter_map(|at| young(seconds(0, 12)).within(seconds(at, at + 1)));
    assert_eq!(Vec::from_iter(parts.filter_map(|part| part.usage.get(RssBytes))), [7]);
}

#[test]
fn a_workload_goes_by_many_names() {
    let container = |path: &str, id: Option<&str>| {
        let pod = [("k8s.namespace.name", "shop"), ("k8s.pod.name", "web-0")];
        let attributes = id.into_iter().flat_map(|id| [pod[0], pod[1], ("container.id", id)]);
        let attributes = attributes.map(|(key, it)| (key.into(), AttributeValue::Text(it.into())));
        let plain = Workload::new(Key::Cgroup(path.into()));
        let name = path.rsplit('/').next().unwrap().to_owned();
        let (kind, attributes) = ("container".into(), attributes.collect());
        sample::row(Workload { kind, name, attributes, ..plain }.into(), &[(CpuNs, 1)])
    };
    let intervals = [of(vec![
        container("/pod/app", Some("abc123")),
        container("/pod/proxy", Some("abd456")),
        container("/other/app", None),
        container("/ab", None),
    ])];
    let find = |query| conclude(query, &intervals).map(|diagnosis| diagnosis.subject.id);
    for query in ["proxy", "abd", "/pod/proxy/", "/sys/fs/cgroup/pod/proxy/child"] {
        assert_eq!(find(query).unwrap(), "/pod/proxy", "{query}");
    }
    assert_eq!(find("shop/web-0").unwrap(), "shop/web-0");
    assert_eq!(find("ab").unwrap(), "/ab", "a whole name beats the start of an id");
    let error = |query| find(query).unwrap_err().to_string();
    let listed = find("app").unwrap_err().listing().join("\n") + "\n";
    assert!(listed.contains("/other/app\n") && listed.contains("/pod/app\n"));
    assert!(error("/pod").contains("any of 2"));
    assert!(error("nobody").starts_with("no workload is called `nobody`"));
}

/// Expects the verdict on the first row, and the name of its culprit.
fn check(rows: Vec<Row>, expected: (&str, Option<&str>)) {
    let causes = conclude(&rows[0].workload.id(), &[incidents::of(rows)]).unwrap().causes;
    let found =
        causes.first().map(|it| (it.verdict.name(), it.culprit.as_ref().map(|it| &*it.name)));
    assert_eq!(found.unwrap_or(("none", None)), expected);
}

#[test]
fn a_callee_is_followed_only_if_it_is_held_back() {
    let sleeps_on = |path, callee, ms| calling(row(path, &[(CpuNs, 10)]), callee, ms);
    let throttled = |path, ms| row(path, &[(CpuNs, 100), (WaitNs, ms), (BlameThrottledNs, ms)]);
    check(vec![sleeps_on("/a", "/b", 900), throttled("/b", 850)], ("dependency", Some("b")));
    check(vec![sleeps_on("/a", "/b", 900), throttled("/b", 100)], ("none", None));
    check(vec![sleeps_on("/a", "/b", 900), sleeps_on("/b", "/a", 900)], ("none", None));
    check(vec![sleeps_on("/a", "/b", 900), row("/b", &[(CpuNs, 1000)])], ("none", None));
    let chain = vec![sleeps_on("/a", "/b", 900), sleeps_on("/b", "/c", 900), throttled("/c", 850)];
    check(chain, ("dependency", Some("b")));
    check(
        vec![sleeps_on("/a", "/b", 500), behind(row("/b", &[(CpuNs, 400)]), "/a", 500)],
        ("none", None),
    );
}

#[test]
fn neither_a_caller_nor_a_side_threads_callee_is_waited_for() {
    let throttled = || row("/b", &[(CpuNs, 100), (WaitNs, 850), (BlameThrottledNs, 850)]);
    let server = related(row("/a", &[(CpuNs, 10)]), RelationKind::Wakeup, "/b", 900);
    check(vec![server, throttled()], ("none", None));
    for (all_sleep_ms, expected) in [(2000, ("dependency", Some("b"))), (16_000, ("none", None))] {
        let mut pool = calling(row("/a", &[(CpuNs, 10)]), "/b", 900);
        pool.details.tasks_mut().woken_sleep_ns = all_sleep_ms * MS;
        check(vec![pool, throttled()], expected);
    }
}

#[test]
fn only_the_agents_own_time_is_taken_off_whatever_a_process_is_called() {
    let beside = |agent_ms| {
        let mut shell = row("/shell", &[(CpuNs, 900)]);
        shell.details.processes[0].comm = "cgmeter".to_owned();
        shell.details.tasks_mut().agent_cpu_ns = agent_ms * MS;
        vec![behind(row("/web", &[(CpuNs, 10)]), "/shell", 300), shell]
    };
    check(beside(890), ("none", None));
    check(beside(20), ("neighbour", Some("shell")));
}

#[test]
fn nobody_is_blamed_for_a_wait_that_steal_could_account_for() {
    // In milliseconds: a sleeper's wait behind the root cgroup, and how much of it may be steal.
    let sleeper = |wait, under_steal: u64| {
        let mut sleeper = behind(row("/sleeper", &[(CpuNs, 15)]), "/", wait);
        sleeper.details.findings_mut().wait_under_steal_ns = under_steal * MS;
        sleeper
    };
    check(vec![sleeper(80, 0)], ("neighbour", Some("root")));
    check(vec![sleeper(80, 80)], ("unknown", None));
    check(vec![sleeper(80, 70)], ("unknown", None));
    check(vec![sleeper(5, 5)], ("none", None));
    check(vec![sleeper(750, 200)], ("neighbour", Some("root")));
    // Some of this wait is real, but that may all be the other neighbour's.
    check(vec![behind(sleeper(80, 80), "/batch", 60)], ("neighbour", None));
}

#[test]
fn steal_casts_doubt_on_own_threads_but_not_on_a_quota() {
    let under_steal = |cause| {
        let mut web = row("/web", &[(CpuNs, 15), (WaitNs, 90), (cause, 90)]);
        web.details.findings_mut().wait_under_steal_ns = 90 * MS;
        vec![web]
    };
    check(under_steal(BlameSelfNs), ("none", None));
    check(under_steal(BlameThrottledNs), ("quota", None));
}

#[test]
fn one_of_many_equal_neighbours_is_no_culprit() {
    let among = |count| {
        vec![
            (0..count)
                .fold(row("/web", &[(CpuNs, 100)]), |row, n| behind(row, &format!("/{n}"), 70)),
        ]
    };
    check(among(2), ("neighbour", Some("0")));
    check(among(12), ("neighbour", None));
}

#[test]
fn a_stall_has_a_culprit_only_if_others_caused_most_of_what_is_known() {
    let stalled = |own, unknown, backup| {
        let fields = [
            (CpuNs, 50),
            (DiskStallNs, own + unknown + backup),
            (DiskSelfNs, own),
            (DiskUnknownNs, unknown),
        ];
        vec![related(row("/db", &fields), RelationKind::Stall(Resource::Disk), "/backup", backup)]
    };
    check(stalled(30, 600, 300), ("disk", Some("backup")));
    check(stalled(600, 0, 300), ("disk", None));
    check(stalled(0, 900, 20), ("disk", None));
    check(stalled(0, 0, 20), ("none", None));
    let busy = row("/db", &[(CpuNs, 8000), (DiskStallNs, 950)]);
    check(
        vec![related(busy, RelationKind::Stall(Resource::Disk), "/backup", 950)],
        ("disk", Some("backup")),
    );
    let interrupted =
        |cause| vec![row("/web", &[(CpuNs, 600), (InterruptsStallNs, 400), (cause, 400)])];
    check(interrupted(InterruptsSelfNs), ("none", None));
    check(interrupted(InterruptsUnknownNs), ("interrupts", None));
}

#[test]
fn an_incident_outweighs_the_ordinary_stalls_around_it() {
    let ordinary = || incidents::of(vec![row("/db", &[(DiskStallNs, 990), (DiskSelfNs, 990)])]);
    let intervals = [ordinary(), ordinary(), incidents::interval(), ordinary(), ordinary()];
    let mut search = Search::new(Some("db"), std::time::Duration::from_secs(1), Usual::default());
    for (at, mut interval) in (0..).zip(intervals) {
        interval.span = seconds(at, at + 1);
        search.add_interval(interval);
    }
    search.end_window();
    let diagnosis = search.conclude().unwrap().diagnoses.remove(0);
    assert_eq!(diagnosis.causes[0].culprit.as_ref().unwrap().name, "backup");
}

#[test]
fn bursts_are_told_from_a_steady_wait() {
    let bursts = |waits: [u64; 9]| {
        let intervals = waits.map(|batch| second(500, 100, [0; 4], batch));
        conclude("web", &intervals).unwrap().evidence.bursts_unix_ns.len()
    };
    assert_eq!(bursts([1, 200, 0, 0, 2, 0, 120, 90, 0]), 2);
    assert_eq!(bursts([150, 200, 100, 170, 0, 200, 120, 90, 160]), 0);
}

#[test]
fn a_workload_is_found_by_a_process_or_the_end_of_its_path() {
    let intervals = [incidents::of(vec![
        row("/p.slice/search.service", &[(CpuNs, 1)]),
        row("/db", &[(CpuNs, 1)]),
    ])];
    let find = |query| conclude(query, &intervals).ok().map(|diagnosis| diagnosis.subject.id);
    assert_eq!([find("103"), find("dbd")], [Some("/db".to_owned()), Some("/db".to_owned())]);
    assert_eq!(find("p.slice/search").unwrap(), "/p.slice/search.service");
    assert_eq!([find("slice/search"), find("10")], [None, None]);
}

#[test]
fn an_interval_that_is_a_little_short_stands_for_its_whole_length() {
    let intervals = [0, 999].map(|start| {
        let span = Span { start_mono_ns: start * MS, end_mono_ns: (start + 999) * MS };
        Interval { span, ..second(1, 0, [0; 4], 0) }
    });
    let last = Period::before(intervals[1].end_unix_ns(), 1000 * MS);
    let mut diagnoser = Diagnoser::around(Some("web"), last.end_unix_ns, last);
    for interval in intervals {
        diagnoser.add_interval(interval);
    }
    assert_eq!(diagnoser.conclude(&Usual::default()).unwrap().coverage.length_ns, 999 * MS);
}
