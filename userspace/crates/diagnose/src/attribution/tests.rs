//! Attributes one second in which `/pod/db` lost time. All times are in milliseconds.

use cgmeter_model::Field::{self, *};
use cgmeter_model::{
    Blamed, DiskTraffic, Findings, Interval, Limit, LimitUnit, Loss, LossKind, MemoryState, Party,
    Resource, ResourceId, ResourceUse, Row, Use,
};
use cgmeter_testing::incidents::row;
use cgmeter_testing::sample::cgroup;

use super::attribute;

const MS: u64 = 1_000_000;
const DB: &str = "/pod/db";

fn attributed(fields: &[(Field, u64)], losses: Vec<Loss>, resources: Vec<ResourceUse>) -> Row {
    let mut db = row(DB, fields);
    db.details.losses = losses;
    let stall_ns = db.usage.stall_ns();
    let mut interval = Interval { rows: vec![db], resources, ..Interval::default() };
    attribute(&mut interval);
    let once = interval.clone();
    attribute(&mut interval);
    assert_eq!(interval, once);
    let db = interval.rows.remove(0);
    let parts = Resource::ALL.into_iter().flat_map(|resource| db.stall_blame(resource, 16));
    assert_eq!([db.usage.stall_ns(), parts.map(|(_, ns)| ns).sum()], [stall_ns; 2]);
    db
}

/// The parts of a row's stalls, as `resource cause percent`. A guess has a question mark.
fn parts(row: &Row) -> Vec<String> {
    let mut parts = Vec::new();
    for resource in Resource::ALL {
        for (blamed, ns) in row.stall_blame(resource, 16) {
            let is_guess = findings(row).guessed.contains(&resource);
            let label = match blamed {
                Blamed::Culprit(workload) if is_guess => format!("{}?", workload.name),
                Blamed::Culprit(workload) => workload.name.clone(),
                Blamed::Cause(_) => format!("({})", blamed.cause()),
            };
            parts.push(format!("{} {label} {:.0}", resource.name(), ns as f64 / 1e7));
        }
    }
    parts
}

fn findings(row: &Row) -> Findings {
    row.details.findings.as_deref().cloned().unwrap_or_default()
}

fn culprits(row: &Row, kind: LossKind) -> Vec<(&str, u64)> {
    row.culprits_of(kind).into_iter().map(|(other, ns)| (&*other.name, ns / MS)).collect()
}

fn loss(kind: &'static str, instance: &str, ms: u64) -> Loss {
    Loss { on: ResourceId::new(kind, instance), ns: ms * MS, look: Some(0), ..Loss::default() }
}

fn found_in(kind: &'static str, instance: &str, loss: Loss) -> Loss {
    Loss { found_in: Some(ResourceId::new(kind, instance)), ..loss }
}

/// A user with no path is the kernel.
fn user(path: &str, amount: u64) -> Use {
    Use::new(if path.is_empty() { Party::Unknown } else { Party::Workload(cgroup(path)) }, amount)
}

fn seen(kind: &'static str, instance: &str, users: Vec<Use>) -> ResourceUse {
    let resource = ResourceUse::new(ResourceId::new(kind, instance));
    ResourceUse { look: Some(0), observed_ns: Some(1000 * MS), users, ..resource }
}

fn limit(path: &str, file: &str, amount: f64) -> Option<Limit> {
    Some(Limit {
        cgroup: path.into(),
        file: file.to_owned(),
        amount,
        unit: LimitUnit::Bytes,
        period_us: None,
    })
}

/// Each user has so many requests in flight, and its bytes are in proportion.
fn disk(name: &str, users: &[(&str, f64)]) -> ResourceUse {
    let with_traffic = |&(path, in_flight): &(&str, f64)| {
        let traffic = DiskTraffic {
            requests: (in_flight * 100.0).ceil() as u64,
            bytes: (in_flight * 1000.0) as u64,
            stalled_ns: (path == DB).then_some(1000 * MS),
            ..DiskTraffic::default()
        };
        Use { traffic: Some(traffic), ..user(path, (in_flight * 1e9) as u64) }
    };
    seen(ResourceId::DISK, name, users.iter().map(with_traffic).collect())
}

fn on_sda(resources: Vec<ResourceUse>) -> Row {
    attributed(&[(DiskStallNs, 1000)], vec![loss(ResourceId::DISK, "sda", 1000)], resources)
}

/// A scope of 100 bytes. That of `/` is the host's.
fn memory(path: &str, used: u64, state: MemoryState, holders: &[(&str, u64)]) -> ResourceUse {
    let users = holders.iter().map(|&(path, bytes)| user(path, bytes)).collect();
    ResourceUse {
        limit: limit(path, "memory.max", 100.0).filter(|_| path != "/"),
        used: Some(used),
        memory: Some(MemoryState { capacity_bytes: 100, ..state }),
        ..seen(ResourceId::MEMORY, path, users)
    }
}

fn reclaims(count: u64) -> MemoryState {
    MemoryState { reclaims: Some(count), ..MemoryState::default() }
}

#[test]
fn a_disk_is_blamed_on_those_who_fill_its_queue() {
    let check = |users: &[(&str, f64)], expected: &[&str]| {
        assert_eq!(parts(&on_sda(vec![disk("sda", users)])), expected, "{users:?}");
    };
    check(&[(DB, 1.0), ("/backup", 19.0)], &["disk backup 95", "disk (self) 5"]);
    check(&[(DB, 0.5), ("/backup", 2.0)], &["disk backup? 80", "disk (self) 20"]);
    check(&[(DB, 0.0), ("", 1.0), ("/backup", 19.0)], &["disk backup? 100"]);
    check(&[(DB, 1.0)], &["disk (self) 100"]);
    check(&[(DB, 0.1), ("", 0.9)], &["disk (self) 100"]);
    check(&[(DB, 1.0), ("", 30.0)], &["disk (unknown) 100"]);
    check(&[(DB, 1.0), ("/peer", 2.0)], &["disk (unknown) 100"]);
    // A line in a log does not explain a long stall, however busy that disk is.
    check(&[(DB, 0.001)], &["disk (unknown) 100"]);
    check(&[(DB, 0.001), ("/backup", 19.0)], &["disk (unknown) 100"]);
}

#[test]
fn a_neighbour_on_another_disk_is_no_culprit() {
    let busy = disk("sdb", &[("/backup", 19.0)]);
    let db = on_sda(vec![busy.clone(), disk("sda", &[(DB, 1.0)])]);
    assert_eq!(parts(&db), ["disk (self) 100"]);
    let load = findings(&db).disk.unwrap();
    assert_eq!((&*load.name, load.request_ns), ("sda", Some(10 * MS)));
    assert_eq!(parts(&on_sda(vec![busy])), ["disk (unknown) 100"]);
}

#[test]
fn a_stacked_devices_requests_go_to_whoever_wrote_to_it() {
    let mut sda = disk("sda", &[("/backup", 0.0), (DB, 1.0), ("", 19.0)]);
    sda.users[0].traffic.as_mut().unwrap().stacked_bytes = 19_000;
    assert_eq!(parts(&on_sda(vec![sda])), ["disk backup? 95", "disk (self) 5"]);
}

#[test]
fn a_remote_file_system_is_named_and_no_user_of_a_disk_is_blamed() {
    let on_nfs = found_in(ResourceId::FILE_SYSTEM, "nfs", loss(ResourceId::DISK, "sda", 1000));
    let crowded = disk("sda", &[(DB, 1.0), ("/backup", 19.0)]);
    let db = attributed(&[(DiskStallNs, 1000)], vec![on_nfs], vec![crowded]);
    assert_eq!(parts(&db), ["disk (unknown) 100"]);
    assert_eq!((findings(&db).file_system.as_deref(), findings(&db).disk), (Some("nfs"), None));
}

#[test]
fn a_limit_that_is_reached_comes_before_a_neighbour() {
    let check = |path, used, rival, expected: &[&str]| {
        let rate = ResourceUse {
            limit: limit(path, "io.max", 20.0),
            used: Some(used),
            device: Some("8:0".to_owned()),
            ..seen(ResourceId::DISK_LIMIT, "sda", vec![user(DB, 0)])
        };
        let db = on_sda(vec![rate, disk("sda", &[(DB, 1.0), (rival, 19.0)])]);
        assert_eq!(parts(&db), expected);
        findings(&db).disk.unwrap().device
    };
    assert_eq!(check(DB, 19, "/backup", &["disk (limit) 100"]).unwrap(), "8:0");
    check(DB, 5, "/backup", &["disk backup 95", "disk (self) 5"]);
    check("/pod", 19, "/pod/logger", &["disk logger 100"]);
}

#[test]
fn a_sleep_at_a_controller_has_that_controllers_setting() {
    let held = found_in(ResourceId::DISK_LIMIT, "io.latency", loss(ResourceId::DISK, "", 1000));
    let setting = |path, file| ResourceUse {
        limit: limit(path, file, 0.01),
        ..seen(ResourceId::DISK_LIMIT, "sda", vec![user(DB, 0)])
    };
    let settings = vec![setting("/", "io.cost.qos"), setting("/web", "io.latency")];
    let db = attributed(&[(DiskStallNs, 1000)], vec![held], settings);
    assert_eq!(parts(&db), ["disk (limit) 100"]);
    assert_eq!(findings(&db).disk_limit, limit("/web", "io.latency", 0.01));
}

#[test]
fn reading_back_evicted_pages_is_a_stall_on_memory_unless_the_disk_is_crowded() {
    let check = |users: &[(&str, f64)], holder, expected: [&str; 2]| {
        let mut sda = disk("sda", users);
        sda.users[0].traffic.as_mut().unwrap().refault_bytes = Some(900);
        let db = on_sda(vec![sda, memory("/pod", 60, reclaims(5), &[holder])]);
        assert_eq!(parts(&db), expected);
        findings(&db).wanted_memory_bytes
    };
    let alone = &[(DB, 1.0)];
    assert_eq!(check(alone, ("/pod/cache", 55), ["disk (self) 10", "memory cache 90"]), Some(400));
    check(alone, ("/pod/cache", 40), ["disk (self) 10", "memory (limit) 90"]);
    check(alone, (DB, 55), ["disk (self) 10", "memory (limit) 90"]);
    check(&[(DB, 1.0), ("/backup", 19.0)], (DB, 55), ["disk backup 95", "disk (self) 5"]);
}

#[test]
fn the_host_is_short_only_if_little_is_available() {
    let check = |used, expected| {
        let host = memory("/", used, reclaims(5), &[("/cache", 70)]);
        let losses = vec![loss(ResourceId::MEMORY, "", 1000)];
        assert_eq!(parts(&attributed(&[(MemoryStallNs, 1000)], losses, vec![host])), [expected]);
    };
    check(95, "memory cache? 100");
    check(60, "memory (unknown) 100");
}

#[test]
fn a_kill_is_blamed_on_the_memory_that_ran_out() {
    let killed = |own: MemoryState, host_reclaims, stall_ms| {
        let host = memory("/", 80, reclaims(host_reclaims), &[("/hog", 73), (DB, 20)]);
        let losses = vec![Loss { count: 1, ..loss(ResourceId::OOM_KILL, "", 0) }];
        let fields = [(OomKills, 1), (MemoryStallNs, stall_ms)];
        attributed(&fields, losses, vec![host, memory(DB, 0, own, &[])])
    };
    let peak =
        |bytes, ooms| MemoryState { peak_bytes: Some(bytes), ooms, ..MemoryState::default() };
    assert_eq!(parts(&killed(peak(100, Some(1)), 9, 1000)), ["memory (limit) 100"]);
    assert_eq!(parts(&killed(peak(100, None), 0, 1000)), ["memory (limit) 100"]);
    assert_eq!(parts(&killed(peak(100, Some(0)), 9, 1000)), ["memory hog 100"]);
    assert_eq!(parts(&killed(peak(20, None), 0, 1000)), ["memory (unknown) 100"]);
    let at_once = killed(peak(20, None), 9, 0);
    assert_eq!(culprits(&at_once, LossKind::Stall(Resource::Memory)), [("hog", 0)]);
    assert_eq!(findings(&at_once).culprit_memory_bytes, Some(73));
}

#[test]
fn a_stack_tells_what_an_unmarked_sleep_is_for() {
    let unmarked = |ms| loss(ResourceId::KERNEL, "", ms);
    let losses = vec![
        found_in(ResourceId::DISK, "sda", unmarked(500)),
        found_in(ResourceId::MEMORY, "", unmarked(300)),
        unmarked(200),
    ];
    let db = attributed(&[(KernelStallNs, 1000)], losses, vec![disk("sda", &[(DB, 1.0)])]);
    assert_eq!(parts(&db), ["disk (self) 50", "memory (unknown) 30", "kernel (unknown) 20"]);
    assert!(!findings(&db).is_file_lock);
}

#[test]
fn an_incident_keeps_its_culprit_when_it_ends_within_the_interval() {
    let later = Loss { look: Some(1), count: 60, ..loss(ResourceId::DISK, "sda", 600) };
    let losses = vec![Loss { count: 4, ..loss(ResourceId::DISK, "sda", 400) }, later];
    let crowded = disk("sda", &[(DB, 1.0), ("/backup", 39.0)]);
    let alone = ResourceUse { look: Some(1), ..disk("sda", &[(DB, 1.0)]) };
    let db = attributed(&[(DiskStallNs, 1000)], losses, vec![crowded, alone]);
    assert_eq!(parts(&db), ["disk (self) 61", "disk backup 39"]);
    assert_eq!(findings(&db).disk.unwrap().rival_requests_per_second, Some(3900.0));
    assert_eq!(db.details.lost_on(ResourceId::DISK), (1000 * MS, 64));
}

#[test]
fn the_fullest_quota_is_the_one_and_only_a_sibling_that_took_most_is_to_blame() {
    // The pod has one CPU.
    let check = |(own_ms, own_cpus), sidecar_ms, whose: &str, expected: &[(&str, u64)]| {
        let quota = |path, cpus, users: Vec<Use>| ResourceUse {
            limit: limit(path, "cpu.max", cpus),
            used: Some(users.iter().map(|user| user.amount).sum()),
            look: None,
            ..seen(ResourceId::QUOTA, path, users)
        };
        let own = user(DB, own_ms * MS);
        let quotas = vec![
            quota(DB, own_cpus, vec![own.clone()]),
            quota("/pod", 1.0, vec![user("/pod/sidecar", sidecar_ms * MS), own]),
            quota("/podcast", 0.1, vec![user("/podcast", 9000 * MS)]),
        ];
        let losses = vec![Loss { look: None, ..loss(ResourceId::QUOTA, "", 500) }];
        let db = attributed(&[(CpuNs, own_ms), (BlameThrottledNs, 500)], losses, quotas);
        assert_eq!(findings(&db).cpu_limit.unwrap().cgroup.to_string(), whose);
        assert_eq!(culprits(&db, LossKind::Quota), expected);
    };
    check((100, 1.0), 900, "/pod", &[("sidecar", 450)]);
    check((500, 1.0), 500, "/pod", &[]);
    check((100, 0.1), 700, DB, &[]);
    check((1000, 1.0), 0, DB, &[]);
}

#[test]
fn a_file_lock_is_blamed_on_its_holder_unless_that_is_the_workload_itself() {
    let waited = Loss { look: None, ..loss(ResourceId::FILE_LOCK, "fe:00:6", 800) };
    let holders = vec![user("/cron", 600), user(DB, 200)];
    let lock = ResourceUse { look: None, ..seen(ResourceId::FILE_LOCK, "fe:00:6", holders) };
    let db = attributed(&[], vec![waited], vec![lock]);
    assert_eq!(culprits(&db, LossKind::Lock), [("cron", 600)]);
    assert!(findings(&db).is_file_lock);
}

#[test]
fn what_no_look_has_seen_is_unknown() {
    let fields =
        [(DiskStallNs, 100), (StealStallNs, 20), (InterruptsStallNs, 40), (InterruptsSelfNs, 10)];
    let expected =
        ["disk (unknown) 10", "interrupts (unknown) 3", "interrupts (self) 1", "steal (unknown) 2"];
    assert_eq!(parts(&attributed(&fields, Vec::new(), Vec::new())), expected);
}
