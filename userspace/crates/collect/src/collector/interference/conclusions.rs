//! What the last turn on each cache came to, and what that means for an interval's rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use cgmeter_interference::{Effect, Estimate};
use cgmeter_model::{Doubt, Interference, Key, Row, SharedPart, Slowdown, SlowdownEstimate};

use super::{Load, Samples, load_on};
use crate::sources::topology::CacheDomain;
use crate::workload::PendingWorkload;

/// A host of 16 caches comes back to each in half of this.
const VALID_NS: u64 = 640_000_000_000;

/// A workload that ran on fewer CPUs than this is no victim, and a neighbour that costs it less is no culprit.
const LEAST_CPUS: f64 = 0.02;
const LEAST_LOSS: f64 = 0.005;

/// Two workloads are coupled if wakeups between them account for this share of the neighbour's runs.
const COUPLED_SHARE: f64 = 0.1;

/// A neighbour on another core is not at work through the cache or the memory bus if it has fewer `llc-misses` a
/// second than this, and the victim's rise by less than this factor.
const FEW_MISSES_PER_SECOND: f64 = 1e6;
const MORE_MISSES: f64 = 1.1;

#[derive(Default)]
pub struct Conclusions {
    /// By the CPUs of the cache, each with its time.
    by_domain: BTreeMap<Vec<u32>, (u64, Vec<Conclusion>)>,
    /// For each victim and suspect, whether they are coupled, once a closer look has shown it.
    coupled: HashMap<(Key, Key), bool>,
    /// In the look in progress, by the workload that was woken and its waker.
    wakeups: HashMap<(Key, Key), u64>,
}

struct Conclusion {
    victim: Participant,
    is_conclusive: bool,
    is_per_cycle: bool,
    /// Each with the share of the victim's running time that it costs.
    suspects: Vec<(Participant, f64, SlowdownEstimate)>,
    always_running: Vec<Arc<PendingWorkload>>,
    has_unnamed_culprit: bool,
}

/// A workload, as it was on one cache during the turns.
#[derive(Clone)]
struct Participant {
    pending: Arc<PendingWorkload>,
    cpus_used: f64,
    runs_per_second: f64,
}

#[derive(Clone, Default)]
struct RunTotals {
    ns: u64,
    runs: u64,
    misses: u64,
    with_misses_ns: u64,
    /// Positions in the domain.
    cpus: BTreeSet<usize>,
}

impl Conclusions {
    pub(super) fn draw(
        &mut self,
        Samples { domain, turns, runs, workloads, .. }: &mut Samples,
        online: &[u32],
        now_ns: u64,
    ) {
        let Some(domain) = domain else { return };
        let mut totals = vec![RunTotals::default(); workloads.len()];
        for run in runs.iter() {
            let total = &mut totals[usize::from(run.workload)];
            (total.ns, total.runs) =
                (total.ns + u64::from(run.ns), total.runs + u64::from(run.is_first));
            if let Some(misses) = run.misses {
                (total.misses, total.with_misses_ns) =
                    (total.misses + u64::from(misses), total.with_misses_ns + u64::from(run.ns));
            }
            total.cpus.insert(run.cpu.into());
        }
        let sampled_ns = turns.iter().map(|(_, ns)| *ns as f64).sum::<f64>();
        let participant = |number: usize| {
            let (pending, RunTotals { ns, runs, .. }) =
                (workloads[number].clone()?, &totals[number]);
            Some(Participant {
                pending,
                cpus_used: *ns as f64 / sampled_ns,
                runs_per_second: 1e9 * *runs as f64 / sampled_ns,
            })
        };
        // The root cgroup's kernel threads may be at work for the victim, and no wakeup of theirs is seen.
        let neighbour = |number| participant(number).filter(|it| !it.pending.path.is_root());
        let conclude = |estimate: Estimate| {
            let Estimate {
                victim,
                is_conclusive,
                is_per_cycle,
                effects,
                always_running,
                has_twins,
            } = estimate;
            let is_unnamed =
                |it: &Effect| it.lost_share >= LEAST_LOSS && neighbour(it.neighbour).is_none();
            let suspect = |effect: Effect| {
                let Effect {
                    neighbour: number,
                    slowdown: share,
                    low,
                    high,
                    misses_factor,
                    lost_share,
                    ..
                } = effect;
                let RunTotals { misses, with_misses_ns, .. } = totals[number];
                let shared = if effect.is_on_the_core { SharedPart::Core } else { domain.shared };
                let misses_per_second =
                    (with_misses_ns != 0).then(|| 1e9 * misses as f64 / with_misses_ns as f64);
                let other_cpus = apart(domain, &totals[victim].cpus, shared, online);
                let estimate = SlowdownEstimate {
                    share,
                    low,
                    high,
                    shared,
                    other_cpus,
                    misses_per_second,
                    misses_factor,
                };
                Some((
                    neighbour(number).filter(|_| lost_share >= LEAST_LOSS)?,
                    lost_share,
                    estimate,
                ))
            };
            Some(Conclusion {
                victim: participant(victim).filter(|it| it.cpus_used >= LEAST_CPUS)?,
                is_conclusive,
                is_per_cycle,
                has_unnamed_culprit: has_twins || effects.iter().any(is_unnamed),
                suspects: effects.into_iter().filter_map(suspect).collect(),
                always_running: always_running
                    .into_iter()
                    .filter_map(neighbour)
                    .map(|it| it.pending)
                    .take(3)
                    .collect(),
            })
        };
        let conclusions = cgmeter_interference::estimate(runs, &domain.cores)
            .into_iter()
            .filter_map(conclude)
            .collect();
        // A CPU of the cache may have come or gone.
        self.by_domain.retain(|cpus, _| !cpus.iter().any(|cpu| domain.cpus.contains(cpu)));
        self.by_domain.insert(domain.cpus.clone(), (now_ns, conclusions));
        let pairs = BTreeSet::from_iter(self.pairs().map(|(pair, _)| pair));
        self.coupled.retain(|pair, _| pairs.contains(pair));
    }

    /// Whether a suspect waits for a closer look at who wakes whom.
    pub fn wants_a_look(&self) -> bool {
        self.pairs().any(|(pair, _)| !self.coupled.contains_key(&pair))
    }

    pub fn add_wakeups(&mut self, woken: Key, waker: Key, count: u64) {
        *self.wakeups.entry((woken, waker)).or_default() += count;
    }

    pub fn forget_wakeups(&mut self) {
        self.wakeups = HashMap::new();
    }

    /// The wakeups were counted for `looked_ns`. A look in which a coupled pair is idle does not part it.
    pub fn judge_wakeups(&mut self, looked_ns: u64) {
        let judge = |(pair, runs_per_second): ((Key, Key), f64)| {
            let both_ways = [pair.clone(), (pair.1.clone(), pair.0.clone())];
            let wakeups = both_ways.iter().filter_map(|pair| self.wakeups.get(pair)).sum::<u64>();
            let is_coupled = self.coupled.get(&pair) == Some(&true)
                || 1e9 * wakeups as f64 / looked_ns as f64 > COUPLED_SHARE * runs_per_second;
            (pair, is_coupled)
        };
        self.coupled = self.pairs().map(judge).collect();
    }

    /// `rows` are in the order of their keys. An estimate stands until the next, for as much as both still run on
    /// that cache.
    pub(super) fn apply(&mut self, rows: &mut [Row], load: &Load, named_by_ns: u64, now_ns: u64) {
        self.by_domain.retain(|_, (at_ns, _)| now_ns - *at_ns < VALID_NS);
        let everywhere = load_on(load, |_| true);
        for (cpus, (_, conclusions)) in &self.by_domain {
            let here = load_on(load, |cpu| cpus.contains(cpu));
            let share_here = |key: &Key| {
                let all = everywhere.get(key).filter(|all| **all > 0.0);
                all.map_or(1.0, |all| here.get(key).unwrap_or(&0.0) / all)
            };
            for conclusion in conclusions {
                self.apply_one(conclusion, rows, share_here, named_by_ns);
            }
        }
    }

    fn apply_one(
        &self,
        conclusion: &Conclusion,
        rows: &mut [Row],
        share_here: impl Fn(&Key) -> f64,
        named_by_ns: u64,
    ) {
        let Conclusion { victim, suspects, always_running, .. } = conclusion;
        let position = |it: &PendingWorkload| {
            rows.binary_search_by_key(&&it.key(), |row| &row.workload.key).ok()
        };
        let cpus_here = |it: &PendingWorkload| {
            position(it).map_or(0.0, |at| rows[at].share(rows[at].usage.cpu_ns()))
                * share_here(&it.key())
        };
        let activity = |it: &Participant| (cpus_here(&it.pending) / it.cpus_used).min(1.0);
        let Some(at) = position(&victim.pending) else { return };
        let row = &rows[at];
        let is_first = row.details.interference.as_ref().is_none_or(|it| it.examined_ns == 0);
        let mut found = Interference {
            examined_ns: if conclusion.is_conclusive && is_first { row.usage.cpu_ns() } else { 0 },
            is_per_cycle: conclusion.is_per_cycle,
            has_unnamed_culprit: conclusion.has_unnamed_culprit,
            slowdowns: Vec::new(),
            undecided: Vec::new(),
        };
        let running_ns = victim.cpus_used * activity(victim) * row.span.ns() as f64;
        for (suspect, lost_share, estimate) in suspects {
            let ns = (running_ns * lost_share * activity(suspect)) as u64;
            let Some(workload) = suspect.pending.workload(named_by_ns).filter(|_| ns != 0) else {
                continue;
            };
            match self.coupled.get(&(victim.pending.key(), suspect.pending.key())) {
                Some(true) => found.undecided.push((Doubt::Coupled, workload)),
                _ if has_no_misses(estimate) => found.undecided.push((Doubt::NoMisses, workload)),
                None => found.undecided.push((Doubt::Unconfirmed, workload)),
                Some(false) => {
                    found.slowdowns.push(Slowdown { workload, ns, estimate: estimate.clone() })
                }
            }
        }
        let always = always_running.iter().filter(|it| cpus_here(it) > 0.0);
        found
            .undecided
            .extend(always.filter_map(|it| Some((Doubt::AlwaysRuns, it.workload(named_by_ns)?))));
        rows[at].details.add_interference(&found);
    }

    /// Each victim and suspect, with how often the suspect gets a CPU.
    fn pairs(&self) -> impl Iterator<Item = ((Key, Key), f64)> {
        self.by_domain.values().flat_map(|it| &it.1).flat_map(
            |Conclusion { victim, suspects, .. }| {
                suspects
                    .iter()
                    .map(|(it, ..)| ((victim.pending.key(), it.pending.key()), it.runs_per_second))
            },
        )
    }
}

fn has_no_misses(estimate: &SlowdownEstimate) -> bool {
    estimate.shared != SharedPart::Core
        && estimate.misses_per_second.is_some_and(|rate| rate < FEW_MISSES_PER_SECOND)
        && estimate.misses_factor.is_none_or(|factor| factor < MORE_MISSES)
}

/// The CPUs that do not have that part in common with any that the victim ran on.
fn apart(
    domain: &CacheDomain,
    victims: &BTreeSet<usize>,
    shared: SharedPart,
    online: &[u32],
) -> Vec<u32> {
    let is_apart = |cpu: &u32| match domain.cpus.binary_search(cpu) {
        Ok(at) => {
            shared == SharedPart::Core
                && victims.iter().all(|it| domain.cores[*it] != domain.cores[at])
        }
        Err(_) => true,
    };
    online.iter().copied().filter(is_apart).collect()
}
