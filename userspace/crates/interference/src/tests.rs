//! `cargo test -p cgmeter-interference -- --nocapture` prints the figures that `docs/interference.md` gives.

use fastrand::Rng;

use crate::simulation::{Antagonist, Host, VICTIM, WORKLOADS, cores, occupancy};
use crate::{Effect, Estimate, Run, estimate};

const CASES: u64 = 1000;

/// The method by correlation names a workload whose correlation is this or lower.
const CORRELATION: f64 = -0.7;

fn of_victim(runs: &mut [Run], cores: &[u32]) -> Estimate {
    estimate(runs, cores).into_iter().find(|estimate| estimate.victim == VICTIM).unwrap()
}

/// A third of the cases have an antagonist on the victim's core, a third have one elsewhere, and a
/// third have two. Each slows the victim by 10 to 40%.
#[test]
fn the_antagonist_comes_first_and_its_interval_holds_the_truth() {
    let mut first = 0;
    let mut all_ahead = 0;
    let mut innocent = 0;
    let mut by_correlation = 0;
    let mut held = 0;
    let mut intervals = 0;
    for seed in 0..CASES {
        let mut rng = Rng::with_seed(seed);
        let workload = rng.usize(1..WORKLOADS - 1);
        let cpus = [&[1][..], &[9], &[9, 17]][seed as usize % 3];
        let antagonist =
            |(workload, &cpu)| Antagonist { workload, cpu, slowdown: 0.1 + 0.3 * rng.f64() };
        let antagonists = Vec::from_iter((workload..).zip(cpus).map(antagonist));
        let truth =
            |workload| antagonists.iter().find(|antagonist| antagonist.workload == workload);
        let mut host = Host::simulate(&mut rng, &antagonists);
        by_correlation += u64::from(truth(host.correlations()[0].0).is_some());
        let effects = of_victim(&mut host.runs, &cores()).effects;
        let is_guilty = |effect: &Effect| truth(effect.neighbour).is_some();
        let leading =
            effects.iter().take(antagonists.len()).filter(|effect| is_guilty(effect)).count();
        first += u64::from(effects.first().is_some_and(is_guilty));
        all_ahead += u64::from(leading == antagonists.len());
        innocent += u64::from(!effects.iter().all(is_guilty));
        for effect in &effects {
            if let Some(antagonist) = truth(effect.neighbour) {
                held += u64::from((effect.low..=effect.high).contains(&antagonist.slowdown));
                intervals += 1;
            }
        }
    }
    println!(
        "of {CASES}: first in {first}, all ahead of any other in {all_ahead}, an innocent named in {innocent}"
    );
    println!(
        "{held} of {intervals} intervals hold the truth; by correlation, first in {by_correlation}"
    );
    assert!(all_ahead >= CASES * 95 / 100 && innocent < CASES / 100);
    // Two and a half standard errors of a share of 95%.
    assert!((held as f64 / intervals as f64 - 0.95).abs() < 0.015);
}

#[test]
fn nobody_is_named_where_nobody_slows_it() {
    let mut named = 0;
    let mut by_correlation = 0;
    for seed in CASES..2 * CASES {
        let mut host = Host::simulate(&mut Rng::with_seed(seed), &[]);
        by_correlation += u64::from(host.correlations()[0].1 <= CORRELATION);
        let estimate = of_victim(&mut host.runs, &cores());
        assert!(estimate.is_conclusive);
        named += u64::from(!estimate.effects.is_empty() || estimate.has_twins);
    }
    println!(
        "of {CASES} with no antagonist: someone named in {named}; by correlation, in {by_correlation}"
    );
    assert!(named < CASES / 100);
}

/// For `ms` milliseconds the victim has CPU 0. In each, workload `n` has CPU `n` if `runs` says so, and `counts`
/// gives the victim's progress, cycles and misses from that.
fn by_the_millisecond(
    ms: usize,
    cores: &[u32],
    runs: impl Fn(&mut Rng) -> [bool; 2],
    counts: impl Fn([bool; 2]) -> [Option<f64>; 3],
) -> Estimate {
    let mut rng = Rng::with_seed(1);
    let mut all = Vec::new();
    for start_us in (0..ms).map(|at| 1000 * at) {
        let running = runs(&mut rng);
        for workload in [1, 2] {
            if running[workload - 1] {
                all.push(occupancy(workload, workload, start_us, 1000));
            }
        }
        let [progress, cycles, misses] =
            counts(running).map(|rate| Some((1e6 * rate? * (0.98 + 0.04 * rng.f64())) as u32));
        all.push(Run {
            progress,
            cycles,
            misses,
            is_first: false,
            ..occupancy(VICTIM, 0, start_us, 1000)
        });
    }
    of_victim(&mut all, cores)
}

fn slowed_by_the_first([first, _]: [bool; 2]) -> [Option<f64>; 3] {
    [Some(if first { 0.7 } else { 1.0 }), None, Some(if first { 0.014 } else { 0.01 })]
}

#[test]
fn a_decoy_that_runs_with_the_antagonist_gets_no_blame() {
    let mostly_together = |rng: &mut Rng| {
        let first = rng.bool();
        [first, first != (rng.u8(..10) == 0)]
    };
    for (cores, is_on_the_core) in [([0, 1, 2], false), ([0, 0, 1], true)] {
        let effects =
            by_the_millisecond(2000, &cores, mostly_together, slowed_by_the_first).effects;
        let [Effect { neighbour: 1, slowdown, lost_share, misses_factor: Some(factor), .. }] =
            effects[..]
        else {
            panic!("{effects:?}")
        };
        assert!(
            (slowdown - 0.3).abs() < 0.01
                && (lost_share - 0.15).abs() < 0.01
                && (factor - 2.0).abs() < 0.05,
            "{effects:?}"
        );
        assert_eq!(effects[0].is_on_the_core, is_on_the_core);
    }
}

/// Ten times in two seconds a hypervisor takes the victim's CPU for 15 ms, and the timer waits too.
#[test]
fn steal_does_not_hide_a_slowdown() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let neighbour_runs = Vec::from_iter((0..2000).map(|_| rng.u8(..5) == 0));
        let mut runs = Vec::new();
        for ms in (0..2000).filter(|ms| neighbour_runs[*ms]) {
            runs.push(occupancy(1, 1, 1000 * ms, 1000));
        }
        for ms in (0..2000).filter(|ms| !(101..116).contains(&(ms % 200))) {
            let stolen_us = if ms % 200 == 100 { 15_000 } else { 0 };
            let progress = if neighbour_runs[ms] { 900 } else { 1000 };
            runs.push(Run {
                progress: Some(progress - 10 + rng.u32(..=20)),
                is_first: false,
                ..occupancy(VICTIM, 0, 1000 * ms, 1000 + stolen_us)
            });
        }
        let effects = of_victim(&mut runs, &[0, 1]).effects;
        let [Effect { neighbour: 1, slowdown, .. }] = effects[..] else { panic!("{effects:?}") };
        assert!((slowdown - 0.1).abs() < 0.01, "{effects:?}");
    }
}

#[test]
fn twins_cannot_be_told_apart_so_neither_is_named() {
    let twins = by_the_millisecond(2000, &[0, 1, 2], |rng| [rng.bool(); 2], slowed_by_the_first);
    assert!(twins.effects.is_empty() && twins.has_twins);
}

#[test]
fn a_lower_frequency_is_no_interference() {
    let at_a_lower_clock = |[first, _]: [bool; 2]| {
        if first { [Some(0.8), Some(0.8), None] } else { [Some(1.0), Some(1.0), None] }
    };
    let estimate =
        by_the_millisecond(2000, &[0, 1, 2], |rng| [rng.bool(), false], at_a_lower_clock);
    assert!(estimate.is_conclusive && estimate.is_per_cycle && estimate.effects.is_empty());
}

#[test]
fn it_says_when_it_cannot_tell() {
    let always =
        by_the_millisecond(2000, &[0, 1, 2], |rng| [true, rng.bool()], slowed_by_the_first);
    assert!(always.effects.is_empty() && always.always_running == [1]);
    let nearly = |rng: &mut Rng| [rng.u8(..50) != 0, false];
    assert_eq!(
        by_the_millisecond(2000, &[0, 1, 2], nearly, |_| [Some(1.0), None, None]).always_running,
        [1]
    );
    let brief = by_the_millisecond(300, &[0, 1, 2], |rng| [rng.bool(), false], slowed_by_the_first);
    assert!(brief.effects.is_empty() && !brief.is_conclusive);
    assert!(estimate(&mut [], &[0, 1]).is_empty());
}

#[test]
fn quantiles_of_t_are_those_of_the_tables() {
    for (z, freedom, expected) in [(1.96, 7.0, 2.365), (1.96, 60.0, 2.0), (3.291, 10.0, 4.587)] {
        assert!((crate::fit::student_t(z, freedom) / expected - 1.0).abs() < 0.01);
    }
}
