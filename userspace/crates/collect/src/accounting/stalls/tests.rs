use cgmeter_model::Field::*;
use cgmeter_model::{Key, ResourceId, Row};
use cgmeter_testing::incidents::row;

use super::*;
use crate::accounting::look_budget::LookBudget;

const SECOND: u64 = 1_000_000_000;

fn key(path: &str) -> Key {
    Key::Cgroup(path.into())
}

/// A sighting of a workload that waited for this disk.
fn on(disk: &str) -> Sighting {
    let seen = SeenResource::new(ResourceId::new(ResourceId::DISK, disk));
    Sighting { snapshot: vec![seen].into(), disk: Some(disk.to_owned()), ..Sighting::default() }
}

/// Ends the interval, in which `/db` had these stalls. Each loss is `kind/instance [place] ms count look`.
fn losses(episodes: &mut Episodes, mut db: Row, now_ns: u64) -> Vec<String> {
    episodes.close(0, now_ns)[&key("/db")].add_losses(&mut db, &mut SeenResources::new(now_ns));
    let name = |id: &ResourceId| format!("{}/{}", id.kind, id.instance);
    let describe = |loss: &cgmeter_model::Loss| {
        let place = loss.found_in.as_ref().map(name).unwrap_or_default();
        format!(
            "{} [{place}] {} {} {:?}",
            name(&loss.on),
            loss.ns / 1_000_000,
            loss.count,
            loss.look
        )
    };
    db.details.losses.iter().map(describe).collect()
}

#[test]
fn a_stack_tells_what_a_sleep_is_for() {
    let check = |stack: &str, expected: Option<(&'static str, &str)>| {
        let stack = Vec::from_iter(stack.split(' ').map(str::to_owned));
        assert_eq!(place_of(&stack), expected.map(|(kind, name)| ResourceId::new(kind, name)));
    };
    check("jbd2_log_wait_commit ext4_sync_file", Some((ResourceId::DISK, "")));
    check("__mem_cgroup_handle_over_high", Some((ResourceId::MEMORY, "")));
    check("folio_wait_bit nfs_file_fsync do_fsync", Some((ResourceId::FILE_SYSTEM, "nfs")));
    check("request_wait_answer __fuse_simple_request", Some((ResourceId::FILE_SYSTEM, "fuse")));
    check("ioc_rqos_throttle submit_bio", Some((ResourceId::DISK_LIMIT, "io.cost")));
    check("rwsem_down_write_slowpath kernfs_iop_lookup", None);
}

#[test]
fn a_stall_is_split_by_where_its_samples_were_found() {
    let mut episodes = Episodes::new(0);
    let place = |kind, name| Some(ResourceId::new(kind, name));
    let places = vec![
        (Resource::Disk, place(ResourceId::FILE_SYSTEM, "nfs"), 3),
        (Resource::Disk, None, 1),
        (Resource::Kernel, place(ResourceId::DISK, ""), 1),
    ];
    episodes.add_stalls(key("/db"), Resource::Disk, SECOND, 8);
    episodes.add_stalls(key("/db"), Resource::Kernel, SECOND / 2, 5);
    episodes.explain(key("/db"), Sighting { places, ..on("sda") }, SECOND, LOOK_NS);
    let db = row("/db", &[(DiskStallNs, 1000), (KernelStallNs, 500)]);
    let expected = [
        "disk/sda [file_system/nfs] 750 6 Some(0)",
        "disk/sda [] 250 2 Some(0)",
        "kernel/ [disk/sda] 500 0 Some(0)",
    ];
    assert_eq!(losses(&mut episodes, db, SECOND), expected);
}

/// Runs for `seconds`. In each, `stalls` says which workloads stall throughout, and how many times.
/// Returns when the looks began.
fn looks(seconds: u64, stalls: impl Fn(u64) -> Vec<(String, u64)>) -> Vec<u64> {
    let (mut episodes, mut look_ends) = (Episodes::new(0), 0);
    let mut budget = LookBudget::new(0, false);
    let step = |at: &u64| {
        for (path, count) in stalls(*at) {
            episodes.add_stalls(key(&path), Resource::Disk, SECOND, count);
        }
        episodes.check(at * SECOND);
        for key in episodes.stalled().into_iter().filter(|_| *at == look_ends) {
            episodes.explain(key, Sighting::default(), at * SECOND, LOOK_NS);
        }
        let is_taken = *at > look_ends
            && episodes
                .urgency(at * SECOND)
                .is_some_and(|urgency| budget.buy_look(urgency, at * SECOND));
        if is_taken {
            episodes.note_look(at * SECOND);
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

    // It has yet to finish a request, so what that look saw does not stand for the stall.
    let mut episodes = Episodes::new(0);
    episodes.explain(key("/db"), Sighting { is_partial: true, ..on("sda") }, SECOND / 2, LOOK_NS);
    episodes.add_stalls(key("/db"), Resource::Disk, SECOND, 10);
    episodes.check(SECOND);
    let db = row("/db", &[(DiskStallNs, 1000)]);
    assert_eq!(losses(&mut episodes, db, SECOND), ["disk/ [] 1000 10 None"]);
}

#[test]
fn an_incident_keeps_its_own_look_when_it_ends_within_the_interval() {
    let mut episodes = Episodes::new(0);
    for at in 1..=10 {
        episodes.add_stalls(key("/db"), Resource::Disk, SECOND, if at <= 4 { 10 } else { 160 });
        episodes.check(at * SECOND);
        if [2, 7].contains(&at) {
            episodes.explain(key("/db"), on("sda"), at * SECOND, LOOK_NS);
        }
    }
    let db = row("/db", &[(DiskStallNs, 10_000)]);
    let expected = ["disk/sda [] 4000 400 Some(0)", "disk/sda [] 6000 600 Some(1)"];
    assert_eq!(losses(&mut episodes, db, 10 * SECOND), expected);
}
