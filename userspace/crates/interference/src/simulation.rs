//! A made-up host of 32 cores with two threads each, one cache and 100 workloads.
//!
//! Traffic rises and falls for half of the workloads together, and the victim runs slower when it is high,
//! whoever is beside it. It also has phases of its own, starts each run cold, and is noisy. None of that is any
//! neighbour's doing.

use std::f64::consts::TAU;
use std::ops::Range;

use fastrand::Rng;

use crate::Run;

pub const CPUS: usize = 64;
pub const WORKLOADS: usize = 100;
pub const VICTIM: usize = 0;

/// As long as two of the agent's turns of sampling.
const LENGTH_US: usize = 4_000_000;

/// The victim's threads mostly run here. The first shares its core with CPU 1.
const VICTIM_CPUS: [usize; 2] = [0, 2];

/// The truth is worked out on a grid of this many microseconds, with none of the estimator's code.
const STEP_US: usize = 20;

/// Stays on a CPU have exponentially distributed lengths, with this mean.
const MEAN_STAY_US: f64 = 3000.0;

/// The share of its CPU's stays that are offered to an antagonist, and to the victim.
const ANTAGONIST_SHARE: f64 = 0.4;
const VICTIM_SHARE: f64 = 0.6;

/// The victim's stays are cut into samples of this length.
const SAMPLE_US: usize = 1000;

/// The victim runs at half speed for this long after each switch.
const COLD_US: usize = 100;

/// How long each of the victim's own phases lasts.
const PHASE_US: Range<usize> = 10_000..200_000;

/// The victim's progress at its usual speed.
const PROGRESS_PER_US: f64 = 2000.0;

#[derive(Clone, Copy)]
pub struct Antagonist {
    pub workload: usize,
    /// It has one thread, which runs here. On CPU 1 it slows only the victim's thread on that core.
    pub cpu: usize,
    pub slowdown: f64,
}

pub struct Host {
    pub runs: Vec<Run>,
    /// How many times each workload misses the cache in a microsecond of running.
    miss_rates: Vec<f64>,
}

pub fn cores() -> Vec<u32> {
    (0..CPUS as u32).map(|cpu| cpu / 2).collect()
}

/// The load that half of the workloads share, which is a sine wave.
struct Traffic {
    period_us: f64,
    phase: f64,
}

impl Traffic {
    /// From 0 to 1.
    fn at(&self, us: usize) -> f64 {
        0.5 + 0.5 * (TAU * (us as f64 / self.period_us + self.phase)).sin()
    }
}

/// Decides who holds each CPU when. The runs have no progress yet.
fn schedule(rng: &mut Rng, antagonists: &[Antagonist], traffic: &Traffic) -> Vec<Run> {
    let mut runs = Vec::new();
    for cpu in 0..CPUS {
        let resident = match antagonists.iter().find(|antagonist| antagonist.cpu == cpu) {
            Some(antagonist) => Some((antagonist.workload, ANTAGONIST_SHARE)),
            None if VICTIM_CPUS.contains(&cpu) => Some((VICTIM, VICTIM_SHARE)),
            None => None,
        };
        let mut now_us = 0;
        while now_us < LENGTH_US {
            let drawn_us = -MEAN_STAY_US * (1.0 - rng.f64()).ln();
            let stay_us = STEP_US * (1 + drawn_us as usize / STEP_US);
            let other = rng.usize(1..WORKLOADS);
            let workload = match resident {
                Some((resident, share)) if rng.f64() < share => Some(resident),
                // An antagonist runs only on its own CPU.
                _ if antagonists.iter().any(|antagonist| antagonist.workload == other) => None,
                _ => Some(other),
            };
            if let Some(workload) = workload {
                let follows_traffic = workload.is_multiple_of(2);
                let demand = if follows_traffic { 0.4 + 0.6 * traffic.at(now_us) } else { 0.7 };
                if rng.f64() < demand {
                    runs.push(occupancy(workload, cpu, now_us, stay_us));
                }
            }
            now_us += stay_us;
        }
    }
    runs
}

/// For each step of the grid, whether `workload` is running.
fn running_steps(runs: &[Run], workload: usize) -> Vec<bool> {
    // The last stays reach past the end.
    let mut steps = vec![false; 2 * LENGTH_US / STEP_US];
    for run in runs.iter().filter(|run| usize::from(run.workload) == workload) {
        let first = run.start_ns as usize / 1000 / STEP_US;
        let len = run.ns as usize / 1000 / STEP_US;
        steps[first..first + len].fill(true);
    }
    steps
}

/// Replaces each of the victim's stays with samples that have its progress.
fn sample_victim(
    rng: &mut Rng,
    antagonists: &[Antagonist],
    traffic: &Traffic,
    runs: &mut Vec<Run>,
) {
    let running: Vec<_> =
        antagonists.iter().map(|antagonist| running_steps(runs, antagonist.workload)).collect();
    let stays: Vec<_> = runs.extract_if(.., |run| usize::from(run.workload) == VICTIM).collect();
    let mut phase_speed = 1.0;
    let mut phase_end_us = 0;
    for stay in stays {
        let cpu = usize::from(stay.cpu);
        let start_us = stay.start_ns as usize / 1000;
        let end_us = start_us + stay.ns as usize / 1000;
        let speed_at = |at_us: usize| {
            let mut speed = 1.0;
            for (antagonist, steps) in antagonists.iter().zip(&running) {
                let reaches_this_cpu = antagonist.cpu != 1 || cpu == 0;
                if steps[at_us / STEP_US] && reaches_this_cpu {
                    speed *= 1.0 - antagonist.slowdown;
                }
            }
            if at_us < start_us + COLD_US { speed * 0.5 } else { speed }
        };
        for from_us in (start_us..end_us).step_by(SAMPLE_US) {
            // Time starts again with the victim's next CPU.
            let has_gone_back = from_us + PHASE_US.end < phase_end_us;
            if has_gone_back || from_us >= phase_end_us {
                phase_speed = 0.6 + 0.8 * rng.f64();
                phase_end_us = from_us + rng.usize(PHASE_US);
            }
            let us = SAMPLE_US.min(end_us - from_us);
            let usual_speed = phase_speed * (1.3 - 0.6 * traffic.at(from_us));
            let steps = (from_us..from_us + us).step_by(STEP_US);
            let work_us = steps.map(speed_at).sum::<f64>() * STEP_US as f64;
            let mut noise = 1.0 + 0.35 * (rng.f64() - 0.5);
            // Now and then an interrupt takes much of a sample.
            if rng.u32(..100) == 0 {
                noise *= rng.f64();
            }
            let progress = Some((PROGRESS_PER_US * usual_speed * work_us * noise) as u32);
            runs.push(Run {
                progress,
                is_first: from_us == start_us,
                ..occupancy(VICTIM, cpu, from_us, us)
            });
        }
    }
}

impl Host {
    pub fn simulate(rng: &mut Rng, antagonists: &[Antagonist]) -> Self {
        let traffic = Traffic { period_us: 300_000.0 + 2e6 * rng.f64(), phase: rng.f64() };
        let mut runs = schedule(rng, antagonists, &traffic);
        sample_victim(rng, antagonists, &traffic, &mut runs);
        let miss_rate = |workload| {
            if antagonists.iter().any(|antagonist| antagonist.workload == workload) {
                50.0
            } else {
                10.0 * rng.f64()
            }
        };
        Self { runs, miss_rates: (0..WORKLOADS).map(miss_rate).collect() }
    }

    /// A simpler method, for comparison: each workload with the correlation of its misses and the
    /// victim's speed over twenty intervals, the most negative first.
    pub fn correlations(&self) -> Vec<(usize, f64)> {
        const INTERVALS: usize = 20;
        let mut misses = vec![[0.0; INTERVALS]; WORKLOADS];
        // The victim's progress and running time in each interval.
        let mut victim = [(0.0, 0.0); INTERVALS];
        for run in &self.runs {
            let at = (run.start_ns as usize / 1000 * INTERVALS / LENGTH_US).min(INTERVALS - 1);
            let workload = usize::from(run.workload);
            misses[workload][at] += self.miss_rates[workload] * f64::from(run.ns);
            if let Some(progress) = run.progress {
                victim[at].0 += f64::from(progress);
                victim[at].1 += f64::from(run.ns);
            }
        }
        let centred = |series: [f64; INTERVALS]| {
            series.map(|value| value - series.iter().sum::<f64>() / INTERVALS as f64)
        };
        let dot = |a: [f64; INTERVALS], b: [f64; INTERVALS]| {
            a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()
        };
        let speeds = centred(victim.map(|(progress, ns)| progress / ns));
        let correlation =
            |misses| dot(speeds, misses) / (dot(speeds, speeds) * dot(misses, misses)).sqrt();
        let mut all =
            Vec::from_iter(misses.into_iter().map(centred).map(correlation).enumerate().skip(1));
        all.sort_by(|a, b| a.1.total_cmp(&b.1));
        all
    }
}

/// A run that only says who held the CPU.
pub fn occupancy(workload: usize, cpu: usize, start_us: usize, us: usize) -> Run {
    Run {
        start_ns: 1000 * start_us as u64,
        ns: 1000 * us as u32,
        thread: (CPUS * workload + cpu) as u32,
        workload: workload as u16,
        cpu: cpu as u16,
        is_first: true,
        progress: None,
        cycles: None,
        misses: None,
    }
}
