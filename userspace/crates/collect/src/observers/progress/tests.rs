//! Tests the choice of turns, and the way from samples to an interval's rows. In the samples,
//! `/web` has CPU 0, and is 30% slower while its neighbour has CPU 1.

use std::sync::Arc;

use cgmeter_interference::Run;
use cgmeter_model::Field::CpuNs;
use cgmeter_model::{CgroupPath, Doubt, Interference, SharedPart};
use cgmeter_testing::incidents::row;

use super::*;
use crate::sources::fake_tree;
use crate::workload::PendingWorkload;

const MS: u64 = 1_000_000;

fn key(path: &str) -> Key {
    Key::Cgroup(CgroupPath::from(path))
}

/// The neighbour has so many `llc-misses` in a millisecond, and the victim's do not rise.
fn concluded(neighbour: &str, misses: u32) -> Conclusions {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut runs = Vec::new();
    for start_ns in (0..2000).map(|ms| ms * MS) {
        let neighbour_runs = rng.bool();
        let progress = Some(if neighbour_runs { 7000 } else { 10_000 } + rng.u32(..100));
        let run = |workload: u16, progress, misses| Run {
            start_ns,
            ns: MS as u32,
            thread: workload.into(),
            workload,
            cpu: workload - 1,
            is_first: false,
            progress,
            cycles: None,
            misses,
        };
        // A filtered event reads zero for every workload.
        runs.push(run(1, progress, if misses == 0 { Some(0) } else { progress }));
        if neighbour_runs {
            runs.push(run(2, None, Some(misses)));
        }
    }
    let pending = |path: &str| Some(Arc::new(PendingWorkload::at(path)));
    let mut samples = Samples {
        domain: Some(CacheDomain {
            cpus: vec![0, 1],
            cores: vec![0, 1],
            shared: SharedPart::Cache,
        }),
        turns: vec![Turn { began_mono_ns: 0, length_ns: 2000 * MS }],
        runs,
        workloads: vec![None, pending("/web"), pending(neighbour)],
        numbers: HashMap::new(),
    };
    let mut conclusions = Conclusions::default();
    conclusions.draw(&mut samples, &[0, 1, 2], 0);
    conclusions.judge_wakeups(1000 * MS);
    conclusions
}

fn with_etl_on(cpu: u32, conclusions: &mut Conclusions) -> Interference {
    let mut rows = [row("/etl", &[(CpuNs, 500)]), row("/web", &[(CpuNs, 1000)])];
    let load = Load::from([((cpu, key("/etl")), 0.5), ((0, key("/web")), 1.0)]);
    conclusions.apply(&mut rows, &load, 0, 0);
    *rows[1].details.interference.take().unwrap()
}

#[test]
fn a_culprit_that_moves_to_another_cache_is_blamed_no_more() {
    let mut conclusions = concluded("/etl", 40_000);
    let found = with_etl_on(1, &mut conclusions);
    assert!(found.slowdowns[0].ns.abs_diff(150 * MS) < 10 * MS, "{found:?}");
    assert_eq!(found.slowdowns[0].estimate.other_cpus, [2]);
    assert!(with_etl_on(2, &mut conclusions).slowdowns.is_empty());
}

#[test]
fn a_neighbour_with_no_part_in_any_misses_is_not_blamed() {
    let found = with_etl_on(1, &mut concluded("/etl", 10));
    assert!(found.slowdowns.is_empty() && found.undecided[0].0 == Doubt::NoMisses, "{found:?}");
}

#[test]
fn misses_that_are_never_counted_clear_nobody() {
    let found = with_etl_on(1, &mut concluded("/etl", 0));
    assert_eq!(found.slowdowns[0].estimate.misses_per_second, None, "{found:?}");
}

#[test]
fn a_callee_is_not_blamed_after_a_look_in_which_it_is_idle() {
    let mut conclusions = concluded("/etl", 40_000);
    conclusions.add_wakeups(key("/etl"), key("/web"), 500);
    conclusions.judge_wakeups(1000 * MS);
    conclusions.forget_wakeups();
    conclusions.judge_wakeups(1000 * MS);
    let found = with_etl_on(1, &mut conclusions);
    assert!(found.slowdowns.is_empty() && found.undecided[0].0 == Doubt::Coupled, "{found:?}");
}

#[test]
fn the_root_cgroup_is_not_named_and_gives_no_all_clear() {
    let found = with_etl_on(1, &mut concluded("/", 40_000));
    assert!(found.slowdowns.is_empty() && found.has_unnamed_culprit, "{found:?}");
}

/// Three caches of two CPUs each. Two workloads are busy on the first and on the last.
fn on_three_caches(looks: LookPolicy) -> ProgressTurns {
    let mut turns = ProgressTurns::new(looks, Path::new(""));
    let domain = |cpus: [u32; 2]| CacheDomain {
        cpus: cpus.into(),
        cores: cpus.into(),
        shared: SharedPart::Cache,
    };
    turns.domains = [[0, 1], [2, 3], [4, 5]].map(domain).into();
    let tasks = [(2, 0), (3, 1), (2, 2), (3, 4), (4, 5)].map(|(id, cpu)| ActiveTask {
        cgroup: CgroupId(id),
        cpu,
        cpu_ns: 500 * MS,
        ..bytemuck::Zeroable::zeroed()
    });
    turns.observe_load(&fake_tree(&["/a", "/b", "/c"], None), &tasks, Vec::new(), 1000 * MS);
    turns
}

/// The first CPU of the cache of each of the next three turns.
fn next_caches(turns: &mut ProgressTurns) -> [u32; 3] {
    std::array::from_fn(|_| {
        let domain = turns.next_domain().unwrap().clone();
        let first_cpu = domain.cpus[0];
        turns.samples.make_room(domain, 0);
        first_cpu
    })
}

#[test]
fn contended_caches_take_turns_unless_there_is_a_focus() {
    assert_eq!(next_caches(&mut on_three_caches(LookPolicy::WhenStalled)), [0, 4, 0]);
    let mut turns = on_three_caches(LookPolicy::Always);
    turns.focus_on(vec![key("/c")]);
    assert_eq!(next_caches(&mut turns), [4, 4, 4]);
}

#[test]
fn an_idle_or_isolated_cpu_gets_no_timer() {
    let turns = on_three_caches(LookPolicy::WhenStalled);
    assert_eq!(turns.busy_cpus(&turns.domains[0], &[0]), [1]);
    assert_eq!(turns.busy_cpus(&turns.domains[1], &[]), [2]);
}

#[test]
fn after_three_turns_in_a_row_an_agent_samples_for_a_tenth_of_the_time() {
    let mut turns = on_three_caches(LookPolicy::WhenStalled);
    let mut began_s = Vec::new();
    for now_s in (0..50).step_by(2) {
        if turns.may_begin_turn(now_s * 1000 * MS) {
            turns.count_turn(now_s * 1000 * MS);
            began_s.push(now_s);
        }
    }
    assert_eq!(began_s, [0, 2, 4, 20, 40]);
}
