//! A made-up host of 32 cores with two threads each, one cache and 100 workloads.
//!
//! Traffic rises and falls for half of the workloads together, and the victim runs slower when it is high,
//! whoever is beside it. It also has phases of its own, starts each run cold, and is noisy. None of that is any
//! neighbour's doing.

use fastrand::Rng;

use crate::Run;

pub const CPUS: usize = 64;
pub const WORKLOADS: usize = 100;
pub const VICTIM: usize = 0;

/// Two of an agent's turns.
const LENGTH_US: usize = 4_000_000;

/// The victim's threads mostly run here. The first shares its core with CPU 1.
const VICTIM_CPUS: [usize; 2] = [0, 2];

/// The truth is worked out on a grid of this many microseconds, with none of the estimator's code.
const STEP_US: usize = 20;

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

impl Host {
    pub fn simulate(rng: &mut Rng, antagonists: &[Antagonist]) -> Self {
        let (period_us, phase) = (300_000.0 + 2e6 * rng.f64(), rng.f64());
        let traffic =
            |us: usize| 0.5 + 0.5 * (std::f64::consts::TAU * (us as f64 / period_us + phase)).sin();
        let mut runs = Vec::new();
        for cpu in 0..CPUS {
            let resident = antagonists.iter().find(|it| it.cpu == cpu).map(|it| (it.workload, 0.4));
            let resident = resident.or(VICTIM_CPUS.contains(&cpu).then_some((VICTIM, 0.6)));
            let mut now_us = 0;
            while now_us < LENGTH_US {
                let us = STEP_US * (1 + (-3000.0 * (1.0 - rng.f64()).ln()) as usize / STEP_US);
                let other = Some(rng.usize(1..WORKLOADS))
                    .filter(|it| antagonists.iter().all(|own| own.workload != *it));
                let workload =
                    resident.filter(|(_, share)| rng.f64() < *share).map(|it| it.0).or(other);
                let demand = |workload: &usize| {
                    if workload.is_multiple_of(2) { 0.4 + 0.6 * traffic(now_us) } else { 0.7 }
                };
                let workload = workload.filter(|it| rng.f64() < demand(it));
                runs.extend(workload.map(|workload| occupancy(workload, cpu, now_us, us)));
                now_us += us;
            }
        }

        let is_running = |antagonist: &Antagonist| {
            let mut steps = vec![false; 2 * LENGTH_US / STEP_US];
            for run in runs.iter().filter(|run| usize::from(run.workload) == antagonist.workload) {
                steps[run.start_ns as usize / 1000 / STEP_US..][..run.ns as usize / 1000 / STEP_US]
                    .fill(true);
            }
            steps
        };
        let running = Vec::from_iter(antagonists.iter().map(is_running));
        let (mut own_phase, mut phase_end_us) = (1.0, 0);
        for run in Vec::from_iter(runs.extract_if(.., |run| usize::from(run.workload) == VICTIM)) {
            let (cpu, start_us) = (usize::from(run.cpu), run.start_ns as usize / 1000);
            let end_us = start_us + run.ns as usize / 1000;
            for from_us in (start_us..end_us).step_by(1000) {
                if from_us.abs_diff(phase_end_us) > 200_000 || from_us >= phase_end_us {
                    (own_phase, phase_end_us) =
                        (0.6 + 0.8 * rng.f64(), from_us + rng.usize(10_000..200_000));
                }
                let (us, usual) =
                    (1000.min(end_us - from_us), own_phase * (1.3 - 0.6 * traffic(from_us)));
                let speed = |at_us: usize| {
                    let slowing = antagonists
                        .iter()
                        .zip(&running)
                        .filter(|(it, steps)| steps[at_us / STEP_US] && (it.cpu != 1 || cpu == 0));
                    slowing.map(|(it, _)| 1.0 - it.slowdown).product::<f64>()
                        * if at_us < start_us + 100 { 0.5 } else { 1.0 }
                };
                let work = (from_us..from_us + us).step_by(STEP_US).map(speed).sum::<f64>()
                    * STEP_US as f64;
                // Now and then an interrupt takes much of a sample.
                let noise = (1.0 + 0.35 * (rng.f64() - 0.5))
                    * if rng.u32(..100) == 0 { rng.f64() } else { 1.0 };
                let progress = Some((2000.0 * usual * work * noise) as u32);
                runs.push(Run {
                    progress,
                    is_first: from_us == start_us,
                    ..occupancy(VICTIM, cpu, from_us, us)
                });
            }
        }
        let miss_rate = |workload| {
            if antagonists.iter().any(|it| it.workload == workload) {
                50.0
            } else {
                10.0 * rng.f64()
            }
        };
        Self { runs, miss_rates: (0..WORKLOADS).map(miss_rate).collect() }
    }

    /// The method of `why`'s `suspects`: each workload with the correlation of its misses and the victim's speed
    /// over twenty intervals, the most negative first.
    pub fn correlations(&self) -> Vec<(usize, f64)> {
        const INTERVALS: usize = 20;
        let (mut misses, mut victim) = (vec![[0.0; INTERVALS]; WORKLOADS], [(0.0, 0.0); INTERVALS]);
        for run in &self.runs {
            let (at, workload) = (
                (run.start_ns as usize / 1000 * INTERVALS / LENGTH_US).min(INTERVALS - 1),
                usize::from(run.workload),
            );
            misses[workload][at] += self.miss_rates[workload] * f64::from(run.ns);
            if let Some(progress) = run.progress {
                victim[at] = (victim[at].0 + f64::from(progress), victim[at].1 + f64::from(run.ns));
            }
        }
        let centred = |series: [f64; INTERVALS]| {
            series.map(|it| it - series.iter().sum::<f64>() / INTERVALS as f64)
        };
        let dot = |a: [f64; INTERVALS], b: [f64; INTERVALS]| {
            a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()
        };
        let speeds = centred(victim.map(|(progress, ns)| progress / ns));
        let correlation = |it| dot(speeds, it) / (dot(speeds, speeds) * dot(it, it)).sqrt();
        let mut all =
            Vec::from_iter(misses.into_iter().map(centred).map(correlation).enumerate().skip(1));
        all.sort_by(|a, b| a.1.total_cmp(&b.1));
        all
    }
}

pub fn occupancy(workload: usize, cpu: usize, start_us: usize, us: usize) -> Run {
    let (start_ns, ns, thread) =
        (1000 * start_us as u64, 1000 * us as u32, (CPUS * workload + cpu) as u32);
    let (progress, cycles, misses) = Default::default();
    Run {
        start_ns,
        ns,
        thread,
        workload: workload as u16,
        cpu: cpu as u16,
        is_first: true,
        progress,
        cycles,
        misses,
    }
}
