//! One second on a host that has an incident of each kind at once.

use cgmeter_model::Field::{self, *};
use cgmeter_model::{
    Awaited, Culprit, DiskLoad, Doubt, Health, Interference, Interval, Limit, LimitUnit, Mean,
    Peer, Process, Relation, RelationKind, Replies, Resource, Row, SharedPart, Slowdown,
    SlowdownEstimate, ThreadTime, Waits,
};

use super::sample::{self, cgroup};

const MS: u64 = 1_000_000;

/// A row with one process, which is named after the cgroup. The times in `fields` are in milliseconds.
pub fn row(path: &str, fields: &[(Field, u64)]) -> Row {
    let scaled = |&(field, value): &(Field, u64)| {
        (field, if field.unit() == "s" { value * MS } else { value })
    };
    let mut row = sample::row(cgroup(path), &Vec::from_iter(fields.iter().map(scaled)));
    row.details.processes.push(Process {
        pid: Some(100 + path.len() as u32),
        comm: format!("{}d", row.workload.name),
        cpu_ns: row.usage.cpu_ns(),
        wait_ns: 0,
        real_time_ns: 0,
    });
    row
}

/// Adds `ms` that the row lost to the workload at `path`, in the way that `kind` says.
pub fn related(mut row: Row, kind: RelationKind, path: &str, ms: u64) -> Row {
    row.details.relate(Relation { kind, workload: cgroup(path), ns: ms * MS, count: 10 });
    row
}

/// Adds `ms` of sleep that the workload at `path` ended, with its replies to this one's calls.
pub fn calling(row: Row, path: &str, ms: u64) -> Row {
    related(related(row, RelationKind::Call, path, 0), RelationKind::Wakeup, path, ms)
}

/// Adds `ms` of waiting for a CPU behind the workload at `path`.
pub fn behind(mut row: Row, path: &str, ms: u64) -> Row {
    row.usage.increase(WaitNs, ms * MS);
    row.culprits.push(Culprit { workload: cgroup(path), wait_ns: ms * MS });
    row
}

/// `/api` keeps seven callers waiting, for 200 ms each, and waits as long for 10.0.3.7:5432.
pub fn waiting_for_a_peer() -> Interval {
    let mean = |ns| Mean { ns, seen_ns: 7000 * MS };
    let waits = Waits {
        ns: 7000 * MS,
        reply: mean(200 * MS),
        lasted_ns: 1000 * MS,
        passes: 8,
        ..Waits::default()
    };
    let awaited = Awaited {
        waits,
        beside_owed_ns: waits.ns,
        matched_owed_ns: waits.ns,
        rtt: mean(4 * MS),
        min_rtt: mean(MS * 3 / 10),
        ..Awaited::new(Peer::Address(([10, 0, 3, 7], 5432).into()))
    };
    let threads = ThreadTime {
        name: "pool-*".into(),
        call: Some("read".into()),
        is_for_another: false,
        ns: waits.ns,
    };
    let mut api = row("/api", &[(CpuNs, 20), (ReplyOwedNs, 7000), (ReplyWaitNs, 7000)]);
    let replies = Replies {
        owed: waits,
        awaited: vec![awaited],
        threads: vec![threads],
        ..Replies::default()
    };
    api.details.replies = Some(replies.into());
    of(vec![api])
}

/// An interval of these rows, all of which a closer look covered.
pub fn of(rows: Vec<Row>) -> Interval {
    let health = Health {
        cpus: 4,
        measures_stalls: true,
        measures_states: true,
        measures_replies: true,
        looked_ns: 1000 * MS,
        ..Health::default()
    };
    Interval { rows, health, ..sample::interval() }
}

pub fn interval() -> Interval {
    let limit = |path: &str, file: &str, amount, unit| {
        Some(Limit { cgroup: path.into(), file: file.to_owned(), amount, unit, period_us: None })
    };
    let db = row("/db", &[(CpuNs, 20), (DiskStallNs, 950), (DiskSelfNs, 30)]);
    let mut db = related(db, RelationKind::Stall(Resource::Disk), "/backup", 920);
    db.details.findings_mut().disk = Some(DiskLoad {
        name: "vda".into(),
        own_in_flight: 1.0,
        others_in_flight: 31.0,
        unowned_in_flight: 0.2,
        request_ns: Some(80 * MS),
        device: Some("254:0".into()),
        rival_requests_per_second: Some(400.0),
    });
    let client = calling(row("/client", &[(CpuNs, 5)]), "/db", 980);

    let app = row("/pod/app", &[(CpuNs, 50), (WaitNs, 700), (BlameThrottledNs, 700)]);
    let mut app = related(app, RelationKind::Quota, "/pod/sidecar", 630);
    app.details.findings_mut().cpu_limit = limit("/pod", "cpu.max", 0.5, LimitUnit::Cpus);

    let mut killed = row("/killed", &[(CpuNs, 300), (OomKills, 5)]);
    killed.details.findings_mut().memory_limit =
        limit("/killed", "memory.max", 67_108_864.0, LimitUnit::Bytes);

    let mut locked =
        related(row("/locked", &[(KernelStallNs, 0)]), RelationKind::Lock, "/backup", 1000);
    let findings = locked.details.findings_mut();
    findings.blocked_ns = 1000 * MS;
    findings.stack = ["locks_lock_inode_wait", "__do_sys_flock"].map(String::from).into();

    let stalls =
        [(CpuNs, 300), (InterruptsStallNs, 700), (InterruptsUnknownNs, 700), (StalledWaitNs, 500)];
    let mut flooded = behind(row("/flooded", &stalls), "/", 500);
    let findings = flooded.details.findings_mut();
    findings.softirq = Some("NET_RX".into());
    findings.interrupted_cpus = vec![1];

    let worker = behind(row("/a.slice/worker", &[(CpuNs, 300)]), "/b.slice/worker", 600);

    let others = [row("/backup", &[(CpuNs, 100)]), row("/idle", &[(CpuNs, 1)])];
    of([db, client, app, killed, locked, flooded, worker].into_iter().chain(others).collect())
}

/// `/web` runs for the whole second, and slower beside `/etl`. `/batch` always runs.
pub fn slowed() -> Interval {
    let estimate = SlowdownEstimate {
        share: 0.29,
        low: 0.25,
        high: 0.33,
        shared: SharedPart::Cache,
        other_cpus: vec![8, 9, 10, 11],
        misses_per_second: Some(41e6),
        misses_factor: Some(2.4),
    };
    let slowdowns = vec![Slowdown { workload: cgroup("/etl"), ns: 140 * MS, estimate }];
    let undecided = vec![(Doubt::AlwaysRuns, cgroup("/batch"))];
    let mut web = row("/web", &[(CpuNs, 1000)]);
    web.details.add_interference(&Interference {
        examined_ns: 1000 * MS,
        is_per_cycle: true,
        slowdowns,
        undecided,
        has_unnamed_culprit: false,
    });
    of(vec![web, row("/etl", &[(CpuNs, 480)]), row("/batch", &[(CpuNs, 1000)])])
}
