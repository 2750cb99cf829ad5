//! Drives a look with made-up sums, stacks and cgroup files.

use cgmeter_abi::stalls::SampledTask;
use cgmeter_model::{Resource, ResourceId, ResourceUse};
use cgmeter_testing::sample;

use super::*;
use crate::accounting::{Accounts, Policy};
use crate::sources::{fake_tree, write_files};

const MS: u64 = 1_000_000;
const DB: CgroupId = CgroupId(2);
const WEB: CgroupId = CgroupId(3);

/// A host with the workloads `/db` and `/web`, on which a look began at time zero.
struct FakeHost {
    dir: tempfile::TempDir,
    tree: Tree,
    look: Look,
}

impl FakeHost {
    fn new(policy: LookPolicy) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut look = Look::new(policy, CgroupFs::at(dir.path(), false));
        look.sysfs_root = dir.path().join("sys");
        look.begin(0, LookGaps::default());
        Self { dir, tree: fake_tree(&["/db", "/web"], None), look }
    }

    fn wake(&mut self, woken: CgroupId, waker: CgroupId) {
        let sum = SumKey { words: [waker.0, 0], ..SumKey::new(woken, SumKey::WAKEUPS) };
        self.look.observe(&self.tree, sum, [500 * MS, 10]);
    }

    /// Adds 100 requests of 1,000 bytes in all, which were in flight for `ms` together.
    fn request(&mut self, owner: CgroupId, disk: &str, ms: u64) {
        let mut name = [0_u8; 16];
        name[..disk.len()].copy_from_slice(disk.as_bytes());
        let sum = |kind| SumKey { words: bytemuck::cast(name), ..SumKey::new(owner, kind) };
        self.look.observe(&self.tree, sum(SumKey::REQUESTS), [ms * MS, 100]);
        self.look.observe(&self.tree, sum(SumKey::REQUEST_BYTES), [1000, 0]);
    }

    /// Ends a second in which `/db` was stalled throughout, and returns the resources that were seen.
    fn seen_for_db(&mut self, resource: Resource) -> Vec<ResourceUse> {
        let mut row = sample::row(sample::cgroup("/db"), &[(resource.total(), 1000 * MS)]);
        let mut episodes = Episodes::new(0);
        episodes.add_stalls(row.workload.key.clone(), resource, 1000 * MS, 1);
        self.look.explain(&self.tree, &mut episodes, 1000 * MS);
        let mut resources = SeenResources::new(0);
        episodes.close(0, 1000 * MS)[&row.workload.key].add_losses(&mut row, &mut resources);
        resources.finish()
    }
}

#[test]
fn wakeups_are_kept_as_seen_and_a_workloads_own_count_only_in_the_total() {
    let mut host = FakeHost::new(LookPolicy::WhenStalled);
    for waker in [DB, WEB, CgroupId::UNATTRIBUTED] {
        host.wake(WEB, waker);
    }
    let mut rows = [sample::row(sample::cgroup("/web"), &[])];
    host.look.add_sleeps(&mut rows, 1000 * MS, 1000 * MS);
    let details = &mut rows[0].details;
    let wakers = details.relations.iter().map(|relation| (&*relation.workload.name, relation.ns));
    assert_eq!(Vec::from_iter(wakers), [("db", 500 * MS)]);
    assert_eq!(details.tasks_mut().woken_sleep_ns, 1500 * MS);
}

#[test]
fn a_brief_looks_asynchronous_io_stands_for_the_rest_of_the_interval() {
    let FakeHost { look, .. } = &mut FakeHost::new(LookPolicy::WhenStalled);
    look.begin_brief(0, LookGaps::default());
    assert_eq!(look.time_left(BRIEF_LOOK_NS), Some(Duration::ZERO));
    look.note_async_io(DB, 250 * MS);
    look.end(BRIEF_LOOK_NS);
    assert_eq!(look.take_unseen_async_io(10_000 * MS, 10_000 * MS), [(DB, 4750 * MS)]);
    assert_eq!(look.take_unseen_async_io(10_000 * MS, 20_000 * MS), []);
}

#[test]
fn time_counts_only_while_a_look_is_on() {
    for (policy, second_ms) in [(LookPolicy::WhenStalled, 1200), (LookPolicy::Always, 4000)] {
        let FakeHost { look, .. } = &mut FakeHost::new(policy);
        let gaps = LookGaps::default();
        look.add_sleeps(&mut [], 0, 1000 * MS);
        assert_eq!(
            look.take_time(),
            LookTime { interval_ns: 1000 * MS, total_ns: 1000 * MS, gaps, has_scanned: false }
        );
        look.end(2200 * MS);
        look.add_sleeps(&mut [], 0, 5000 * MS);
        let expected = LookTime {
            interval_ns: second_ms * MS,
            total_ns: (1000 + second_ms) * MS,
            gaps,
            has_scanned: false,
        };
        assert_eq!(look.take_time(), expected);
    }
}

#[test]
fn past_softirqs_serve_until_they_expire_or_a_new_look_has_seen_enough() {
    let FakeHost { look, .. } = &mut FakeHost::new(LookPolicy::WhenStalled);
    let seen_over_ms = |look: &Look, now_ms| look.softirqs(now_ms * MS).map(|(_, ns)| ns / MS);
    look.end(2000 * MS);
    assert_eq!([3000, 92_000].map(|now_ms| seen_over_ms(look, now_ms)), [Some(2000), None]);
    look.begin(10_000 * MS, LookGaps::default());
    assert_eq!([10_100, 10_500].map(|now_ms| seen_over_ms(look, now_ms)), [Some(2000), Some(500)]);
}

#[test]
fn a_part_that_is_missing_gives_no_evidence_and_is_reported() {
    let FakeHost { look, tree, .. } = &mut FakeHost::new(LookPolicy::WhenStalled);
    let gaps = LookGaps { softirqs: true, wakeups: true, disks: true, ..LookGaps::default() };
    look.begin(0, gaps);
    look.observe(tree, SumKey::new(DB, SumKey::REQUESTS), [100 * MS, 1]);
    assert!(look.current.as_ref().unwrap().observed.disks.is_empty());
    assert!(look.softirqs(1000 * MS).is_none());
    look.end(2000 * MS);
    assert!(look.softirqs(3000 * MS).is_none());
    assert_eq!(
        look.take_time(),
        LookTime { interval_ns: 2000 * MS, total_ns: 2000 * MS, gaps, has_scanned: false }
    );
    assert_eq!(
        [3000, 63_000].map(|now_ms| look.has_just_missed_wakeups(now_ms * MS)),
        [true, false]
    );
}

#[test]
fn a_look_with_no_hooks_covers_no_time() {
    let FakeHost { look, .. } = &mut FakeHost::new(LookPolicy::WhenStalled);
    look.begin(0, LookGaps::ALL);
    assert!(look.plan_stack_pass(400 * MS).is_none());
    look.end(2000 * MS);
    assert_eq!(
        look.take_time(),
        LookTime { interval_ns: 0, total_ns: 0, gaps: LookGaps::default(), has_scanned: false }
    );
}

#[test]
fn a_wait_for_asynchronous_io_is_a_stall_while_requests_are_in_flight() {
    let stalls_under = |policy| {
        let FakeHost { look, tree, .. } = &mut FakeHost::new(policy);
        look.observe(tree, SumKey::new(DB, SumKey::REQUESTS), [100 * MS, 1]);
        let tasks = [DB, WEB].map(|cgroup| {
            let mut task = SampledTask { cgroup, ..bytemuck::Zeroable::zeroed() };
            task.frames[0] = 1;
            task
        });
        let pass = look.plan_stack_pass(400 * MS).unwrap();
        let mut accounts = Accounts::new(Policy { max_workloads: 10, min_lifetime_ns: 0 });
        let function_at = |_| Ok("io_cqring_wait".to_owned());
        look.observe_stacks(pass, &tasks, function_at, tree, &mut accounts).unwrap()
    };
    let stall = (SumKey::new(DB, SumKey::DISK_STALL), [100 * MS, 0]);
    assert_eq!(stalls_under(LookPolicy::Always), [stall]);
    assert_eq!(stalls_under(LookPolicy::WhenStalled), [stall]);
}

#[test]
fn a_memory_stall_has_the_reclaims_at_its_limit_since_the_baseline() {
    let mut host = FakeHost::new(LookPolicy::WhenStalled);
    let files = [("db/memory.max", "1000\n"), ("db/memory.current", "900\n")];
    write_files(host.dir.path(), &files);
    write_files(host.dir.path(), &[("db/memory.events.local", "max 5\n")]);
    let window = host.look.current.as_mut().unwrap();
    window.take_baseline(Key::Cgroup("/db".into()), &host.look.cgroupfs);
    write_files(host.dir.path(), &[("db/memory.events.local", "max 12\n")]);
    let [scope] = &host.seen_for_db(Resource::Memory)[..] else { panic!("not one scope") };
    assert_eq!((&*scope.id.instance, scope.used), ("/db", Some(900)));
    assert_eq!(scope.memory.unwrap().reclaims, Some(7));
}

#[test]
fn only_the_disk_that_a_workload_used_is_recorded_for_it() {
    let mut host = FakeHost::new(LookPolicy::WhenStalled);
    host.request(WEB, "sdb", 30_000);
    assert_eq!(host.seen_for_db(Resource::Disk), []);
    host.request(DB, "sda", 900);
    let [disk] = &host.seen_for_db(Resource::Disk)[..] else { panic!("not one disk") };
    assert_eq!(disk.id, ResourceId::new(ResourceId::DISK, "sda"));
    assert_eq!((disk.latency_ns, disk.users.len()), (Some(9 * MS), 1));
}

#[test]
fn bytes_that_lose_their_owner_in_a_stacked_device_are_traced_by_io_stat() {
    let mut host = FakeHost::new(LookPolicy::WhenStalled);
    let root = host.dir.path().to_owned();
    let devices = [
        ("sys/block/sda/dev", "8:0\n"),
        ("sys/block/sda/sda2/partition", "2\n"),
        ("sys/block/dm-0/dev", "253:0\n"),
    ];
    write_files(&root, &devices);
    let slaves = root.join("sys/block/dm-0/slaves");
    std::fs::create_dir(&slaves).unwrap();
    std::os::unix::fs::symlink("../../sda/sda2", slaves.join("sda2")).unwrap();
    host.request(CgroupId::UNATTRIBUTED, "sda", 9000);
    write_files(&root, &[("web/io.stat", "253:0 rbytes=0 wbytes=500\n")]);
    host.look.follow_stacked_devices(&host.tree, 500 * MS);

    // The reads of `/db` keep their owner, and the writes of `/web` do not.
    host.request(DB, "sda", 900);
    let stats = [("web/io.stat", "253:0 wbytes=900\n"), ("db/io.stat", "253:0 rbytes=1000\n")];
    write_files(&root, &stats);
    let [disk] = &host.seen_for_db(Resource::Disk)[..] else { panic!("not one disk") };
    let named = disk.users.iter().filter_map(|user| Some((user.workload()?, user.traffic?)));
    let stacked = named.map(|(workload, traffic)| (&*workload.name, traffic.stacked_bytes));
    assert_eq!(Vec::from_iter(stacked), [("db", 0), ("web", 800)]);
    assert_eq!(disk.device.as_deref(), Some("8:0"));
}
