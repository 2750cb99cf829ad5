//! From samples to an interval's rows. `/web` has CPU 0, and is 30% slower while its neighbour has CPU 1.

use cgmeter_model::Field::CpuNs;
use cgmeter_model::{CgroupPath, Doubt, Interference, SharedPart};
use cgmeter_testing::incidents::row;

use super::*;

const MS: u64 = 1_000_000;

fn key(path: &str) -> Key {
    Key::Cgroup(CgroupPath::from(path))
}

/// The neighbour has so many `llc-misses` in a millisecond, and the victim's do not rise.
fn concluded(neighbour: &str, misses: u32) -> Conclusions {
    let (mut rng, mut runs) = (fastrand::Rng::with_seed(1), Vec::new());
    for start_ns in (0..2000).map(|at| at * MS) {
        let is_running = rng.bool();
        let progress = Some(if is_running { 7000 } else { 10_000 } + rng.u32(..100));
        let (ns, is_first, cycles) = (MS as u32, false, None);
        let run = |workload: u16, progress, misses| {
            let (thread, cpu) = (workload.into(), workload - 1);
            Run { start_ns, ns, thread, workload, cpu, is_first, progress, cycles, misses }
        };
        runs.push(run(1, progress, progress));
        runs.extend(is_running.then(|| run(2, None, Some(misses))));
    }
    let pending = |path: &str| Some(Arc::new(PendingWorkload::at(path)));
    let mut samples = Samples {
        domain: Some(CacheDomain {
            cpus: vec![0, 1],
            cores: vec![0, 1],
            shared: SharedPart::Cache,
        }),
        turns: vec![(0, 2000 * MS)],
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
