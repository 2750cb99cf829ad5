//! Estimates how much a workload is slowed by the neighbours that run beside it.
//!
//! The scheduler starts and stops each neighbour hundreds of times a second. A victim's progress with it
//! and without it is compared only within one stretch of 40 ms, one thread and one CPU, so that shared
//! traffic, the victim's own phases and the kind of core all cancel.
//!
//! [`exposure`] finds who ran beside each sample. [`screening`] tries every neighbour by itself, and
//! [`fit`] then takes the likeliest together. This is a crate of its own so that its simulations run
//! optimised. It knows no kernel, no clock and no names.

#![forbid(unsafe_code)]

mod exposure;
mod fit;
mod lengths;
mod screening;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use self::exposure::{Columns, Exposures};
use self::fit::JointFit;
use self::screening::Screening;

/// The most victims to judge: those that ran longest.
const MOST_VICTIMS: usize = 64;

/// One thread's stay on a CPU, or about a millisecond of it.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub start_ns: u64,
    pub ns: u32,
    pub thread: u32,
    /// Workloads are numbered from 0, with no large gaps.
    pub workload: u16,
    pub cpu: u16,
    /// Whether the thread had just been switched in.
    pub is_first: bool,
    /// The count of the progress event. A run without one only says who held the CPU.
    pub progress: Option<u32>,
    pub cycles: Option<u32>,
    pub misses: Option<u32>,
}

/// What is known of one workload.
#[derive(Debug)]
pub struct Estimate {
    pub victim: usize,
    /// False if there were too few samples to say anything.
    pub is_conclusive: bool,
    /// Whether progress was taken for each cycle, which a change of frequency leaves alone.
    pub is_per_cycle: bool,
    /// The neighbours that surely slow it, the costliest first.
    pub effects: Vec<Effect>,
    /// Neighbours that ran nearly throughout, and so gave too little to compare.
    pub always_running: Vec<usize>,
    /// Whether the victim is surely slower beside some neighbours that always run together, so that
    /// none of them can be named.
    pub has_twins: bool,
}

#[derive(Clone, Debug)]
pub struct Effect {
    pub neighbour: usize,
    /// Whether it is the effect of running on the victim's own core.
    pub is_on_the_core: bool,
    /// The share of its progress that the victim loses while the neighbour runs, and its 95% interval.
    pub slowdown: f64,
    pub low: f64,
    pub high: f64,
    /// The share of all of the victim's running time that this costs.
    pub lost_share: f64,
    /// How many times its usual misses the victim then has, for the same progress.
    pub misses_factor: Option<f64>,
}

/// Estimates who slows each of the workloads that ran longest. `runs` are those of CPUs that share a
/// cache, and `cores` gives each CPU's core. It sorts `runs`.
pub fn estimate(runs: &mut [Run], cores: &[u32]) -> Vec<Estimate> {
    runs.sort_unstable_by_key(|run| run.start_ns);
    let columns = Columns::of(runs, cores);
    let exposures = Exposures::new(runs, cores, &columns);
    let victims = columns.victims(MOST_VICTIMS);

    let mut screenings = columns.by_workload(&victims, |victim| Screening::new(victim, &columns));
    exposures.for_each_block(&victims, |block| {
        if let Some(screening) = &mut screenings[block.victim] {
            screening.add(block);
        }
    });

    // Only a victim that has suspects gets a fit, which takes a second pass.
    let mut fits: Vec<Option<JointFit>> =
        screenings.iter().map(|screening| JointFit::new(screening.as_ref()?, &columns)).collect();
    let with_suspects: Vec<_> =
        victims.iter().copied().filter(|&victim| fits[victim].is_some()).collect();
    if !with_suspects.is_empty() {
        exposures.for_each_block(&with_suspects, |block| {
            if let Some(fit) = &mut fits[block.victim] {
                fit.add(block);
            }
        });
    }

    let estimate = |screening: &Screening| {
        let fit = fits[screening.victim].as_ref();
        let effects = fit.map(|fit| fit.effects(screening, &columns)).unwrap_or_default();
        let mut always_running = screening.always_running(&columns);
        always_running
            .retain(|neighbour| effects.iter().all(|effect| effect.neighbour != *neighbour));
        Estimate {
            victim: screening.victim,
            is_conclusive: screening.is_conclusive(),
            is_per_cycle: columns.is_per_cycle,
            has_twins: effects.is_empty()
                && fit.is_some_and(|fit| fit.has_twins(screening, &columns)),
            effects,
            always_running,
        }
    };
    screenings.iter().flatten().map(estimate).collect()
}
