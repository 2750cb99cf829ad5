//! Samples the workloads' progress in turns, on the CPUs of one cache at a time, and has their
//! slowdowns estimated.

mod conclusions;
mod samples;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::{ActiveTask, SumKey};
use cgmeter_events::Selection;
use cgmeter_model::{Key, Row, Schema, UsualEvent};
use log::debug;

use self::conclusions::Conclusions;
use self::samples::{MOST_RUNS, Samples, Turn};
use super::look::LookPolicy;
use super::workload_of;
use crate::probe::{Probe, ProgressOptions, host, mono_ns};
use crate::sources::topology::{CacheDomain, cache_domains};
use crate::stopwatch::Stopwatch;
use crate::workload::Tree;

const TURN_NS: u64 = 2_000_000_000;

/// How much of the time and of the overhead budget the sampling gets.
struct Pace {
    /// The share of the time for which turns are on.
    duty: f64,
    budget_share: f64,
    /// An estimate rests on at most this many turns in a row on one cache.
    turns_kept: usize,
}

/// The pace of an agent, which stays on.
const OCCASIONAL: Pace = Pace { duty: 0.1, budget_share: 0.2, turns_kept: 3 };

/// The pace of `why`, which samples throughout.
const CONTINUOUS: Pace = Pace { duty: 1.0, budget_share: 0.5, turns_kept: 15 };

/// After a long enough pause, this many occasional turns may follow each other at once.
const MOST_TURNS_IN_A_ROW: u64 = 3;

/// The next turn is also put off by this many times as long as the last estimates took.
const REST_AFTER_ESTIMATING: u64 = 100;

/// A cache gets a turn if two workloads each use this share of a CPU there.
const BUSY_WORKLOAD: f64 = 0.02;

/// A CPU gets a sampling timer if it is busy for this share of the time, and is not isolated.
const BUSY_CPU: f64 = 0.05;

/// Moving to another cache loses the samples so far, so the focus must be this many times as busy there.
const STAYING_BONUS: f64 = 2.0;

/// The share of each CPU that each workload used.
type Load = HashMap<(u32, Key), f64>;

#[derive(Default)]
pub struct ProgressTurns {
    is_continuous: bool,
    sysfs_root: PathBuf,
    /// The workloads that `why` is asked about. Their cache gets every turn.
    focus: Vec<Key>,
    /// The load between the last two readings.
    load: Load,
    /// Each CPU's count of context switches at the last reading.
    switches: Vec<u64>,
    /// Each CPU's switches a second between the last two readings.
    switch_rates: Vec<f64>,
    online_cpus: Vec<u32>,
    /// The caches of the online CPUs.
    domains: Vec<CacheDomain>,
    /// When enough time will have passed for the turns so far to be within their duty.
    within_duty_mono_ns: u64,
    turn_began_mono_ns: Option<u64>,
    samples: Samples,
    /// Why the last turn that was due did not begin.
    obstacle: Option<&'static str>,
    conclusions: Conclusions,
}

/// What the probe needs to know in order to sample progress, or why there is to be no sampling.
pub fn options(
    selection: &Selection,
    schema: &Schema,
    looks: LookPolicy,
) -> Result<ProgressOptions, String> {
    let Pace { duty, budget_share, .. } = match looks {
        LookPolicy::Never => return Err("closer looks are off".to_owned()),
        LookPolicy::WhenStalled => OCCASIONAL,
        LookPolicy::Always => CONTINUOUS,
    };
    let progress = selection.progress.ok_or(
        "`instructions` is not among the events; add it, or name another with --progress-event",
    )?;
    let [cycles, misses] = [UsualEvent::Cycles, UsualEvent::LlcMisses]
        .map(|event| schema.position(event).filter(|column| *column != progress));
    Ok(ProgressOptions { columns: [Some(progress), cycles, misses], duty, budget_share })
}

/// How many CPUs' worth each workload uses, on the CPUs for which `is_inside` holds.
fn load_on(load: &Load, is_inside: impl Fn(&u32) -> bool) -> HashMap<&Key, f64> {
    let mut sums = HashMap::new();
    for ((cpu, key), share) in load {
        if is_inside(cpu) {
            *sums.entry(key).or_default() += share;
        }
    }
    sums
}

impl ProgressTurns {
    pub fn new(looks: LookPolicy, sysfs_root: &Path) -> Self {
        let is_continuous = looks == LookPolicy::Always;
        Self { is_continuous, sysfs_root: sysfs_root.to_owned(), ..Self::default() }
    }

    pub fn focus_on(&mut self, subjects: Vec<Key>) {
        self.focus = subjects;
    }

    pub fn is_on(&self) -> bool {
        self.turn_began_mono_ns.is_some()
    }

    /// Notes who has been busy where, in the `elapsed_ns` since the last reading. `switches` are each
    /// CPU's context switches since the start.
    pub fn observe_load(
        &mut self,
        tree: &Tree,
        tasks: &[ActiveTask],
        switches: Vec<u64>,
        elapsed_ns: u64,
    ) {
        let elapsed_ns = elapsed_ns.max(1) as f64;
        self.load.clear();
        for task in tasks.iter().filter(|task| task.is_kernel_thread == 0) {
            if let Some(key) = workload_of(tree, task.cgroup) {
                *self.load.entry((task.cpu, key)).or_default() += task.cpu_ns as f64 / elapsed_ns;
            }
        }
        self.switch_rates.clear();
        for (position, now) in switches.iter().enumerate() {
            let before = self.switches.get(position).copied().unwrap_or(0);
            self.switch_rates.push(1e9 * now.saturating_sub(before) as f64 / elapsed_ns);
        }
        self.switches = switches;
    }

    pub fn begin_turn_if_due(&mut self, probe: &mut Probe) -> Result<()> {
        let now_ns = mono_ns();
        if self.is_on() || probe.progress.is_err() || !self.may_begin_turn(now_ns) {
            return Ok(());
        }
        let online_cpus = host::online_cpus().unwrap_or_default();
        if self.online_cpus != online_cpus {
            self.domains = cache_domains(&self.sysfs_root, &online_cpus);
            self.online_cpus = online_cpus;
        }
        let Some(domain) = self.next_domain().cloned() else {
            self.obstacle = Some("no two workloads were busy on CPUs that share a cache");
            return Ok(());
        };
        let timer_cpus = self.busy_cpus(&domain, &host::isolated_cpus());
        let spacing_ns = TURN_NS / MOST_RUNS as u64;
        match probe.begin_progress(&domain.cpus, &timer_cpus, &self.switch_rates, spacing_ns) {
            Ok(Ok(())) => {
                self.obstacle = None;
                self.count_turn(now_ns);
                debug!("sampling progress on CPUs {}", host::format_cpus(&domain.cpus));
                self.turn_began_mono_ns = Some(mono_ns());
                let pace = if self.is_continuous { CONTINUOUS } else { OCCASIONAL };
                self.samples.make_room(domain, pace.turns_kept - 1);
            }
            Ok(Err(over_budget)) => self.obstacle = Some(over_budget),
            Err(err) => {
                self.obstacle = Some("its programs could not be attached");
                // A failed attempt counts as a turn, so that it is not repeated every second.
                self.count_turn(now_ns);
                return Err(err);
            }
        }
        Ok(())
    }

    pub fn take_samples(&mut self, probe: &mut Probe, tree: &Tree) -> Result<()> {
        probe.drain_progress(|cpu, sample| self.samples.add(tree, cpu, sample))
    }

    /// Whether the turn in progress has had its time, or as many samples as an estimate can use.
    pub fn is_turn_over(&self, now_ns: u64) -> bool {
        let has_had_its_time =
            self.turn_began_mono_ns.is_some_and(|began_ns| now_ns - began_ns >= TURN_NS);
        has_had_its_time || self.samples.runs.len() >= MOST_RUNS
    }

    /// Stops sampling, and estimates the slowdowns on this cache.
    pub fn end_turn(&mut self, probe: &mut Probe) -> Result<()> {
        let Some(began_mono_ns) = self.turn_began_mono_ns.take() else { return Ok(()) };
        self.samples.turns.push(Turn { began_mono_ns, length_ns: mono_ns() - began_mono_ns });
        let stopped = probe.end_progress();
        let stopwatch = Stopwatch::start();
        let mut ordinary_cpus = self.online_cpus.clone();
        ordinary_cpus.retain(|cpu| !probe.isolated_cpus().contains(cpu));
        self.conclusions.draw(&mut self.samples, &ordinary_cpus, mono_ns());
        self.within_duty_mono_ns += REST_AFTER_ESTIMATING * stopwatch.worked().as_nanos() as u64;
        stopped
    }

    /// Whether a suspect waits for a closer look at who wakes whom.
    pub fn wants_look(&self) -> bool {
        self.conclusions.wants_look()
    }

    /// Takes in a sum of the kind [`SumKey::WAKEUPS`], which only a closer look makes.
    pub fn observe_wakeups(&mut self, tree: &Tree, sum: SumKey, count: u64) {
        if let Some(woken) = workload_of(tree, sum.cgroup)
            && let Some(waker) = workload_of(tree, CgroupId(sum.words[0]))
            && waker != woken
        {
            self.conclusions.add_wakeups(woken, waker, count);
        }
    }

    /// Decides which suspects work for their victims, from the wakeups that were seen in `looked_ns`.
    pub fn judge_wakeups(&mut self, looked_ns: u64) {
        self.conclusions.judge_wakeups(looked_ns);
    }

    pub fn forget_wakeups(&mut self) {
        self.conclusions.forget_wakeups();
    }

    /// Gives the interval's rows their slowdowns. A culprit is named if its name is known by `named_by_ns`.
    pub fn add_slowdowns(&mut self, rows: &mut [Row], named_by_ns: u64, now_ns: u64) {
        self.conclusions.apply(rows, &self.load, named_by_ns, now_ns);
    }

    pub fn why_not_sampling(&self, probe: &Probe) -> Option<String> {
        match &probe.progress {
            Ok(_) => self.obstacle.map(str::to_owned),
            Err(why) => Some(why.clone()),
        }
    }

    fn may_begin_turn(&self, now_ns: u64) -> bool {
        let excess_ns = self.within_duty_mono_ns.saturating_sub(now_ns) as f64 * OCCASIONAL.duty;
        self.is_continuous || excess_ns <= ((MOST_TURNS_IN_A_ROW - 1) * TURN_NS) as f64
    }

    fn count_turn(&mut self, now_ns: u64) {
        let period_ns = (TURN_NS as f64 / OCCASIONAL.duty) as u64;
        self.within_duty_mono_ns = self.within_duty_mono_ns.max(now_ns) + period_ns;
    }

    fn load_in(&self, domain: &CacheDomain) -> HashMap<&Key, f64> {
        load_on(&self.load, |cpu| domain.cpus.binary_search(cpu).is_ok())
    }

    /// Whether two workloads can run at once on a cache, and two are busy there.
    fn is_contended(&self, domain: &CacheDomain) -> bool {
        domain.cpus.len() > 1
            && self.load_in(domain).values().filter(|share| **share >= BUSY_WORKLOAD).count() > 1
    }

    /// The contended caches take turns in the order of their CPUs, unless there is a focus.
    fn next_domain(&self) -> Option<&CacheDomain> {
        let contended = self.domains.iter().filter(|domain| self.is_contended(domain));
        if self.is_continuous && !self.focus.is_empty() {
            let weighted = contended.map(|domain| (self.focus_weight(domain), domain));
            let heaviest = weighted
                .filter(|(weight, _)| *weight > 0.0)
                .max_by(|(a, _), (b, _)| a.total_cmp(b));
            return heaviest.map(|(_, domain)| domain);
        }
        let last_first_cpu = self.samples.domain.as_ref().map(|last| last.cpus[0]);
        contended.min_by_key(|domain| {
            let has_had_its_turn = Some(domain.cpus[0]) <= last_first_cpu;
            (has_had_its_turn, domain.cpus[0])
        })
    }

    /// How many CPUs' worth the focus uses on a cache, with a bonus for the cache of the last turn.
    fn focus_weight(&self, domain: &CacheDomain) -> f64 {
        let load = self.load_in(domain);
        let cpus: f64 =
            load.iter().filter(|(key, _)| self.focus.contains(key)).map(|(_, cpus)| cpus).sum();
        if self.samples.domain.as_ref() == Some(domain) { cpus * STAYING_BONUS } else { cpus }
    }

    /// The CPUs of a cache that are to get a sampling timer.
    fn busy_cpus(&self, domain: &CacheDomain, isolated: &[u32]) -> Vec<u32> {
        let mut load_by_cpu = HashMap::<u32, f64>::new();
        for ((cpu, _), share) in &self.load {
            *load_by_cpu.entry(*cpu).or_default() += share;
        }
        for cpu in isolated {
            load_by_cpu.remove(cpu);
        }
        let is_busy = |cpu: &u32| load_by_cpu.get(cpu).is_some_and(|share| *share >= BUSY_CPU);
        domain.cpus.iter().copied().filter(is_busy).collect()
    }
}
