//! What the last turns on each cache came to, and what that means for an interval's rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use cgmeter_interference::{Effect, Estimate, Run};
use cgmeter_model::{Doubt, Interference, Key, Row, SharedPart, Slowdown, SlowdownEstimate};

use super::samples::Samples;
use super::{Load, load_on};
use crate::observers::position_of;
use crate::sources::topology::CacheDomain;
use crate::workload::PendingWorkload;

/// How long an estimate stands at most. A host with 16 caches comes back to each in half of this time.
const VALID_NS: u64 = 640_000_000_000;

/// A workload that used fewer CPUs than this is no victim.
const LEAST_CPUS: f64 = 0.02;

/// A neighbour that costs a victim less than this share of its running time is no suspect.
const LEAST_LOSS: f64 = 0.005;

/// The most neighbours that are listed for a victim as running too steadily to be judged.
const MOST_ALWAYS_RUNNING: usize = 3;

/// Two workloads are coupled if wakeups between them account for this share of the neighbour's runs.
const COUPLED_SHARE: f64 = 0.1;

/// A neighbour on another core does not act through the cache or the memory bus if it has fewer
/// `llc-misses` a second than the first figure, and the victim's rise by less than the second.
const FEW_MISSES_PER_SECOND: f64 = 1e6;
const MORE_MISSES: f64 = 1.1;

#[derive(Default)]
pub struct Conclusions {
    /// The latest conclusions for each cache, by its CPUs.
    by_domain: BTreeMap<Vec<u32>, DomainConclusions>,
    /// For each victim and suspect, whether they are coupled, once a closer look has shown it.
    coupled: HashMap<(Key, Key), bool>,
    /// The wakeups in the look in progress, by the workload that was woken and its waker.
    wakeups: HashMap<(Key, Key), u64>,
}

struct DomainConclusions {
    drawn_mono_ns: u64,
    victims: Vec<Conclusion>,
}

struct Conclusion {
    victim: Participant,
    is_conclusive: bool,
    is_per_cycle: bool,
    suspects: Vec<Suspect>,
    always_running: Vec<Arc<PendingWorkload>>,
    has_unnamed_culprit: bool,
}

struct Suspect {
    neighbour: Participant,
    /// The share of the victim's running time that the neighbour costs it.
    lost_share: f64,
    estimate: SlowdownEstimate,
}

/// A workload, as it was on one cache during the turns.
struct Participant {
    pending: Arc<PendingWorkload>,
    cpus_used: f64,
    runs_per_second: f64,
}

/// The sums of one workload's runs.
#[derive(Clone, Default)]
struct RunTotals {
    ns: u64,
    runs: u64,
    misses: u64,
    /// The time in the runs in which misses were counted.
    with_misses_ns: u64,
    /// The CPUs that it ran on, as positions in the domain.
    cpus: BTreeSet<usize>,
}

/// What is known of the workloads on one cache, by the numbers that the estimator calls them.
struct Evidence<'a> {
    domain: &'a CacheDomain,
    /// The online CPUs that are not isolated, to which a neighbour could be moved.
    ordinary_cpus: &'a [u32],
    workloads: &'a [Option<Arc<PendingWorkload>>],
    totals: Vec<RunTotals>,
    sampled_ns: f64,
}

impl Conclusions {
    /// Estimates the slowdowns in `samples`, and replaces what was concluded for their cache.
    pub fn draw(&mut self, samples: &mut Samples, ordinary_cpus: &[u32], now_ns: u64) {
        let Samples { domain: Some(domain), turns, runs, workloads, .. } = samples else { return };
        let evidence = Evidence {
            domain,
            ordinary_cpus,
            workloads,
            totals: sum_runs(runs, workloads.len()),
            sampled_ns: turns.iter().map(|turn| turn.length_ns as f64).sum(),
        };
        let estimates = cgmeter_interference::estimate(runs, &domain.cores);
        let victims =
            estimates.into_iter().filter_map(|estimate| evidence.conclude(estimate)).collect();
        // A CPU of the cache may have come or gone, so any overlap means the same cache.
        self.by_domain.retain(|cpus, _| !cpus.iter().any(|cpu| domain.cpus.contains(cpu)));
        self.by_domain
            .insert(domain.cpus.clone(), DomainConclusions { drawn_mono_ns: now_ns, victims });
        let pairs: BTreeSet<_> = self.pairs().map(|(pair, _)| pair).collect();
        self.coupled.retain(|pair, _| pairs.contains(pair));
    }

    /// Whether a suspect waits for a closer look at who wakes whom.
    pub fn wants_look(&self) -> bool {
        self.pairs().any(|(pair, _)| !self.coupled.contains_key(&pair))
    }

    pub fn add_wakeups(&mut self, woken: Key, waker: Key, count: u64) {
        *self.wakeups.entry((woken, waker)).or_default() += count;
    }

    pub fn forget_wakeups(&mut self) {
        self.wakeups = HashMap::new();
    }

    /// Decides which pairs are coupled, from the wakeups that were counted for `looked_ns`. A pair that
    /// was coupled stays so, since it may only have been idle during this look.
    pub fn judge_wakeups(&mut self, looked_ns: u64) {
        let judge = |(pair, runs_per_second): ((Key, Key), f64)| {
            let reversed = (pair.1.clone(), pair.0.clone());
            let wakeups: u64 =
                [&pair, &reversed].into_iter().filter_map(|way| self.wakeups.get(way)).sum();
            let wakeups_per_second = 1e9 * wakeups as f64 / looked_ns as f64;
            let was_coupled = self.coupled.get(&pair) == Some(&true);
            (pair, was_coupled || wakeups_per_second > COUPLED_SHARE * runs_per_second)
        };
        self.coupled = self.pairs().map(judge).collect();
    }

    /// Gives the rows, which are in the order of their keys, their slowdowns. An estimate stands until
    /// the next, scaled by how much the victim and the suspect still run on that cache.
    pub fn apply(&mut self, rows: &mut [Row], load: &Load, named_by_ns: u64, now_ns: u64) {
        self.by_domain.retain(|_, conclusions| now_ns - conclusions.drawn_mono_ns < VALID_NS);
        let load_everywhere = load_on(load, |_| true);
        for (cpus, conclusions) in &self.by_domain {
            let load_here = load_on(load, |cpu| cpus.contains(cpu));
            let share_here = |key: &Key| match load_everywhere.get(key) {
                Some(&everywhere) if everywhere > 0.0 => {
                    load_here.get(key).unwrap_or(&0.0) / everywhere
                }
                _ => 1.0,
            };
            for conclusion in &conclusions.victims {
                self.apply_one(conclusion, rows, share_here, named_by_ns);
            }
        }
    }

    /// `share_here` gives the share of a workload's CPU time that it spends on the conclusion's cache.
    fn apply_one(
        &self,
        conclusion: &Conclusion,
        rows: &mut [Row],
        share_here: impl Fn(&Key) -> f64,
        named_by_ns: u64,
    ) {
        let Conclusion { victim, suspects, always_running, .. } = conclusion;
        let cpus_here = |workload: &PendingWorkload| {
            let key = workload.key();
            let row = position_of(rows, &key).map(|position| &rows[position]);
            row.map_or(0.0, |row| row.share(row.usage.cpu_ns())) * share_here(&key)
        };
        // How busy a workload is on this cache now, as a share of how busy it was during the turns.
        let activity = |participant: &Participant| {
            (cpus_here(&participant.pending) / participant.cpus_used).min(1.0)
        };
        let Some(position) = position_of(rows, &victim.pending.key()) else { return };
        let row = &rows[position];
        // A victim can have conclusions on several caches, and its time is to count only once.
        let is_examined =
            row.details.interference.as_ref().is_some_and(|known| known.examined_ns != 0);
        let mut found = Interference {
            examined_ns: if conclusion.is_conclusive && !is_examined {
                row.usage.cpu_ns()
            } else {
                0
            },
            is_per_cycle: conclusion.is_per_cycle,
            has_unnamed_culprit: conclusion.has_unnamed_culprit,
            slowdowns: Vec::new(),
            undecided: Vec::new(),
        };
        let running_ns = victim.cpus_used * activity(victim) * row.span.ns() as f64;
        for Suspect { neighbour, lost_share, estimate } in suspects {
            let ns = (running_ns * lost_share * activity(neighbour)) as u64;
            let Some(workload) = neighbour.pending.workload(named_by_ns) else { continue };
            if ns == 0 {
                continue;
            }
            match self.coupled.get(&(victim.pending.key(), neighbour.pending.key())) {
                Some(true) => found.undecided.push((Doubt::Coupled, workload)),
                _ if has_no_misses(estimate) => found.undecided.push((Doubt::NoMisses, workload)),
                None => found.undecided.push((Doubt::Unconfirmed, workload)),
                Some(false) => {
                    found.slowdowns.push(Slowdown { workload, ns, estimate: estimate.clone() })
                }
            }
        }
        for neighbour in always_running {
            if cpus_here(neighbour) > 0.0
                && let Some(workload) = neighbour.workload(named_by_ns)
            {
                found.undecided.push((Doubt::AlwaysRuns, workload));
            }
        }
        rows[position].details.add_interference(&found);
    }

    /// Each victim and suspect, with how often a second the suspect gets a CPU.
    fn pairs(&self) -> impl Iterator<Item = ((Key, Key), f64)> {
        let conclusions = self.by_domain.values().flat_map(|domain| &domain.victims);
        conclusions.flat_map(|Conclusion { victim, suspects, .. }| {
            suspects.iter().map(|Suspect { neighbour, .. }| {
                ((victim.pending.key(), neighbour.pending.key()), neighbour.runs_per_second)
            })
        })
    }
}

impl Evidence<'_> {
    /// Returns `None` if the victim cannot be named, or ran too little.
    fn conclude(&self, estimate: Estimate) -> Option<Conclusion> {
        let victim =
            self.participant(estimate.victim).filter(|victim| victim.cpus_used >= LEAST_CPUS)?;
        let mut has_unnamed_culprit = estimate.has_twins;
        let mut suspects = Vec::new();
        for effect in estimate.effects.iter().filter(|effect| effect.lost_share >= LEAST_LOSS) {
            match self.neighbour(effect.neighbour) {
                Some(neighbour) => suspects.push(Suspect {
                    neighbour,
                    lost_share: effect.lost_share,
                    estimate: self.describe(estimate.victim, effect),
                }),
                None => has_unnamed_culprit = true,
            }
        }
        let always_running =
            estimate.always_running.iter().filter_map(|number| self.neighbour(*number));
        Some(Conclusion {
            victim,
            is_conclusive: estimate.is_conclusive,
            is_per_cycle: estimate.is_per_cycle,
            has_unnamed_culprit,
            suspects,
            always_running: always_running
                .map(|neighbour| neighbour.pending)
                .take(MOST_ALWAYS_RUNNING)
                .collect(),
        })
    }

    fn participant(&self, number: usize) -> Option<Participant> {
        let totals = &self.totals[number];
        Some(Participant {
            pending: self.workloads[number].clone()?,
            cpus_used: totals.ns as f64 / self.sampled_ns,
            runs_per_second: 1e9 * totals.runs as f64 / self.sampled_ns,
        })
    }

    /// The root cgroup is never named as a neighbour. Its kernel threads may be at work for the victim,
    /// and no wakeup of theirs is seen.
    fn neighbour(&self, number: usize) -> Option<Participant> {
        self.participant(number).filter(|neighbour| !neighbour.pending.path.is_root())
    }

    fn describe(&self, victim: usize, effect: &Effect) -> SlowdownEstimate {
        let RunTotals { misses, with_misses_ns, .. } = self.totals[effect.neighbour];
        // A hypervisor's filter can leave the event running and at zero. Some workload always has a
        // few misses, so none at all means that they were not counted.
        let is_counted = self.totals.iter().any(|totals| totals.misses != 0);
        let misses_per_second = if with_misses_ns == 0 || !is_counted {
            None
        } else {
            Some(1e9 * misses as f64 / with_misses_ns as f64)
        };
        let shared = if effect.is_on_the_core { SharedPart::Core } else { self.domain.shared };
        SlowdownEstimate {
            share: effect.slowdown,
            low: effect.low,
            high: effect.high,
            shared,
            other_cpus: self.cpus_apart_from(victim, shared),
            misses_per_second,
            misses_factor: effect.misses_factor,
        }
    }

    /// The ordinary CPUs that do not have the part `shared` in common with any that the victim ran on.
    fn cpus_apart_from(&self, victim: usize, shared: SharedPart) -> Vec<u32> {
        let CacheDomain { cpus, cores, .. } = self.domain;
        let is_victims_core =
            |core| self.totals[victim].cpus.iter().any(|position| cores[*position] == core);
        let is_apart = |cpu: &u32| match cpus.binary_search(cpu) {
            Ok(position) => shared == SharedPart::Core && !is_victims_core(cores[position]),
            Err(_) => true,
        };
        self.ordinary_cpus.iter().copied().filter(is_apart).collect()
    }
}

fn sum_runs(runs: &[Run], workloads: usize) -> Vec<RunTotals> {
    let mut all = vec![RunTotals::default(); workloads];
    for run in runs {
        let totals = &mut all[usize::from(run.workload)];
        totals.ns += u64::from(run.ns);
        totals.runs += u64::from(run.is_first);
        if let Some(misses) = run.misses {
            totals.misses += u64::from(misses);
            totals.with_misses_ns += u64::from(run.ns);
        }
        totals.cpus.insert(run.cpu.into());
    }
    all
}

/// Whether the misses show that a neighbour cannot be acting through the cache or the memory bus.
fn has_no_misses(estimate: &SlowdownEstimate) -> bool {
    estimate.shared != SharedPart::Core
        && estimate.misses_per_second.is_some_and(|rate| rate < FEW_MISSES_PER_SECOND)
        && estimate.misses_factor.is_none_or(|factor| factor < MORE_MISSES)
}
