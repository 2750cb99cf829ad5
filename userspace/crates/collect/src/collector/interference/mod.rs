//! Samples progress in turns, on one cache's CPUs at a time, and has the slowdowns estimated.

mod conclusions;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_abi::CgroupId;
use cgmeter_abi::progress::ProgressSample;
use cgmeter_abi::stalls::ActiveTask;
use cgmeter_interference::Run;
use cgmeter_model::{Key, Row, UsualEvent};
use log::debug;

use self::conclusions::Conclusions;
use super::{Collector, LookPolicy, Settings};
use crate::probe::{ProgressOptions, host, mono_ns};
use crate::sources::topology::{CacheDomain, cache_domains};
use crate::workload::PendingWorkload;

const TURN_NS: u64 = 2_000_000_000;

/// Turns are paid from savings that grow at this share of the time, and hold three.
const DUTY: f64 = 0.1;
const MOST_SAVED_NS: u64 = 3 * TURN_NS;

/// The next turn is also put off by this many times as long as the last estimates took.
const REST_AFTER_ESTIMATING: u64 = 100;

/// The shares of the budget that are set aside for it: for turns, and for `why`, which samples throughout.
const BUDGET_SHARES: [f64; 2] = [0.2, 0.5];

/// An estimate rests on the last few turns in a row on one cache, and on no more runs than this.
const TURNS_KEPT: [usize; 2] = [3, 15];
const MOST_RUNS: usize = 200_000;

/// A cache gets a turn if two workloads each use this share of a CPU there. A CPU gets a timer if it is this busy,
/// and not isolated.
const BUSY_WORKLOAD: f64 = 0.02;
const BUSY_CPU: f64 = 0.05;

/// The share of each CPU that each workload used.
type Load = HashMap<(u32, Key), f64>;

#[derive(Default)]
pub struct ProgressTurns {
    /// Those that `why` is asked about. Their cache then gets every turn.
    pub focus: Vec<Key>,
    /// As of the last reading, as are each CPU's switches and their rate.
    load: Load,
    switches: Vec<(u64, f64)>,
    /// The online CPUs, and their caches.
    topology: (Vec<u32>, Vec<CacheDomain>),
    /// The savings are full at this time.
    rested_mono_ns: u64,
    turn_began_mono_ns: Option<u64>,
    samples: Samples,
    /// Why the last turn that was due did not begin.
    obstacle: Option<&'static str>,
    pub conclusions: Conclusions,
}

/// Of the latest turns, which were all on one cache.
#[derive(Default)]
struct Samples {
    domain: Option<CacheDomain>,
    /// When each began, and how long it was.
    turns: Vec<(u64, u64)>,
    runs: Vec<Run>,
    /// By their numbers in the runs. The first stands for all that cannot be named.
    workloads: Vec<Option<Arc<PendingWorkload>>>,
    numbers: HashMap<CgroupId, u16>,
}

/// What the probe needs to know, or why there is to be no sampling.
pub fn options(
    Settings { selection, schema, looks, .. }: &Settings,
) -> Result<ProgressOptions, String> {
    let is_always = match looks {
        LookPolicy::Never => return Err("closer looks are off".to_owned()),
        policy => *policy == LookPolicy::Always,
    };
    let progress = selection.progress.ok_or(
        "`instructions` is not among the events; add it, or name another with --progress-event",
    )?;
    let [cycles, misses] = [UsualEvent::Cycles, UsualEvent::LlcMisses]
        .map(|it| schema.position(it).filter(|at| *at != progress));
    let (duty, budget_share) =
        (if is_always { 1.0 } else { DUTY }, BUDGET_SHARES[usize::from(is_always)]);
    Ok(ProgressOptions { columns: [Some(progress), cycles, misses], duty, budget_share })
}

/// How many CPUs' worth each workload uses on some of the CPUs.
fn load_on(load: &Load, is_inside: impl Fn(&u32) -> bool) -> HashMap<&Key, f64> {
    let mut sums = HashMap::new();
    let inside = load.iter().filter(|((cpu, _), _)| is_inside(cpu));
    inside.for_each(|((_, key), share)| *sums.entry(key).or_default() += share);
    sums
}

impl ProgressTurns {
    pub fn is_on(&self) -> bool {
        self.turn_began_mono_ns.is_some()
    }

    fn load_in(&self, domain: &CacheDomain) -> HashMap<&Key, f64> {
        load_on(&self.load, |cpu| domain.cpus.binary_search(cpu).is_ok())
    }

    /// The one after the last. `why` takes that of its subject.
    fn next_domain(&self, is_always: bool) -> Option<&CacheDomain> {
        let domains = self.topology.1.iter().filter(|it| {
            it.cpus.len() > 1
                && self.load_in(it).values().filter(|share| **share >= BUSY_WORKLOAD).count() > 1
        });
        if is_always && !self.focus.is_empty() {
            let weight = |it: &CacheDomain| {
                self.load_in(it)
                    .iter()
                    .filter(|it| self.focus.contains(it.0))
                    .map(|it| it.1)
                    .sum::<f64>()
            };
            // To move loses the samples so far.
            let weight = |it: &CacheDomain| {
                weight(it) * if self.samples.domain.as_ref() == Some(it) { 2.0 } else { 1.0 }
            };
            return domains
                .filter(|it| weight(it) > 0.0)
                .max_by(|a, b| weight(a).total_cmp(&weight(b)));
        }
        let last = self.samples.domain.as_ref().map(|last| last.cpus[0]);
        domains.min_by_key(|it| (Some(it.cpus[0]) <= last, it.cpus[0]))
    }
}

impl Collector {
    /// Notes who has been busy where, in the `elapsed_ns` since the last reading.
    pub(super) fn note_load(&mut self, tasks: &[ActiveTask], elapsed_ns: u64) {
        if self.probe.progress.is_err() {
            return;
        }
        let (turns, elapsed_ns) = (&mut self.progress, elapsed_ns.max(1) as f64);
        turns.load.clear();
        for task in tasks.iter().filter(|task| task.is_kernel_thread == 0) {
            if let Some(cgroup) = self.tree.get(task.cgroup).filter(|cgroup| cgroup.included) {
                *turns.load.entry((task.cpu, cgroup.key())).or_default() +=
                    task.cpu_ns as f64 / elapsed_ns;
            }
        }
        let before = |at: usize| turns.switches.get(at).map_or(0, |it| it.0);
        let rate = |(at, now): (usize, u64)| {
            (now, 1e9 * now.saturating_sub(before(at)) as f64 / elapsed_ns)
        };
        turns.switches = self.probe.switches_by_cpu().into_iter().enumerate().map(rate).collect();
    }

    pub(super) fn begin_turn_if_due(&mut self) {
        let (turns, now_ns, is_always) =
            (&mut self.progress, mono_ns(), self.look.policy == LookPolicy::Always);
        let has_savings = turns.rested_mono_ns.saturating_sub(now_ns) as f64 * DUTY
            <= (MOST_SAVED_NS - TURN_NS) as f64;
        if turns.is_on() || self.probe.progress.is_err() || !(is_always || has_savings) {
            return;
        }
        let online = host::online_cpus().unwrap_or_default();
        if turns.topology.0 != online {
            turns.topology = (online.clone(), cache_domains(&self.sysfs_root, &online));
        }
        let Some(domain) = turns.next_domain(is_always).cloned() else {
            turns.obstacle = Some("no two workloads were busy on CPUs that share a cache");
            return;
        };
        let mut by_cpu = HashMap::<u32, f64>::new();
        turns.load.iter().for_each(|((cpu, _), share)| *by_cpu.entry(*cpu).or_default() += share);
        for isolated in host::isolated_cpus() {
            by_cpu.remove(&isolated);
        }
        let busy = Vec::from_iter(
            domain.cpus.iter().copied().filter(|cpu| by_cpu.get(cpu) >= Some(&BUSY_CPU)),
        );
        let begun = self.probe.begin_progress(
            &domain.cpus,
            &busy,
            &Vec::from_iter(turns.switches.iter().map(|it| it.1)),
            TURN_NS / MOST_RUNS as u64,
        );
        turns.obstacle = begun
            .as_ref()
            .map_or(Some("its programs could not be attached"), |allowed| allowed.err());
        if !matches!(begun, Ok(Err(_))) {
            turns.rested_mono_ns =
                turns.rested_mono_ns.max(now_ns) + (TURN_NS as f64 / DUTY) as u64;
        }
        if turns.obstacle.is_none() {
            debug!("sampling progress on CPUs {}", host::format_cpus(&domain.cpus));
            turns.turn_began_mono_ns = Some(mono_ns());
            turns.samples.make_room(domain, TURNS_KEPT[usize::from(is_always)] - 1);
        }
        self.log_and_continue(begun);
    }

    /// Takes the new samples, and ends the turn if it is due to, or if this is the `last` chance.
    pub(super) fn continue_turn(&mut self, last: bool) {
        let Some(began_ns) = self.progress.turn_began_mono_ns else { return };
        self.follow_changes();
        let (samples, tree) = (&mut self.progress.samples, &self.tree);
        let workload =
            |id| tree.get(id).filter(|cgroup| cgroup.included).map(|cgroup| &cgroup.pending);
        let drained = self.probe.drain_progress(|cpu, sample| samples.add(cpu, sample, workload));
        self.log_and_continue(drained);
        let (length_ns, turns) = (mono_ns() - began_ns, &mut self.progress);
        if length_ns < TURN_NS && turns.samples.runs.len() < MOST_RUNS && !last {
            return;
        }
        turns.turn_began_mono_ns = None;
        turns.samples.turns.push((began_ns, length_ns));
        let ended = self.probe.end_progress();
        let ended_ns = mono_ns();
        turns.conclusions.draw(&mut turns.samples, &turns.topology.0, ended_ns);
        turns.rested_mono_ns += REST_AFTER_ESTIMATING * (mono_ns() - ended_ns);
        self.log_and_continue(ended);
        if self.look.policy == LookPolicy::Always {
            self.progress.conclusions.judge_wakeups(self.look.total_time_ns());
            if !last {
                self.begin_turn_if_due();
            }
        }
    }

    /// Gives the interval's rows their slowdowns. Returns why progress is not being sampled, if it is not.
    pub(super) fn add_interference(&mut self, rows: &mut [Row], now_ns: u64) -> Option<String> {
        self.progress.conclusions.apply(rows, &self.progress.load, now_ns, mono_ns());
        self.probe.progress.as_ref().err().cloned().or(self.progress.obstacle.map(str::to_owned))
    }
}

impl Samples {
    /// For another turn, on `domain`.
    fn make_room(&mut self, domain: CacheDomain, turns_to_keep: usize) {
        // Cgroups that come and go must not use up the numbers.
        if self.domain.as_ref() != Some(&domain) || self.numbers.len() > 4096 {
            *self = Self { domain: Some(domain), workloads: vec![None], ..Self::default() };
        }
        while self.turns.len() > turns_to_keep
            || (!self.turns.is_empty() && self.runs.len() > MOST_RUNS / 2)
        {
            self.turns.remove(0);
            let first_ns = self.turns.first().map_or(u64::MAX, |(began_ns, _)| *began_ns);
            self.runs.retain(|run| run.start_ns + u64::from(run.ns) >= first_ns);
        }
    }

    fn add<'a>(
        &mut self,
        cpu: u32,
        sample: &ProgressSample,
        workload: impl Fn(CgroupId) -> Option<&'a Arc<PendingWorkload>>,
    ) {
        let Some(Ok(cpu)) = self.domain.as_ref().map(|domain| domain.cpus.binary_search(&cpu))
        else {
            return;
        };
        let number = *self.numbers.entry(sample.cgroup).or_insert_with(|| {
            let pending = workload(sample.cgroup);
            let known = self
                .workloads
                .iter()
                .position(|it| it.as_ref().map(|it| &it.path) == pending.map(|it| &it.path));
            let number = known.unwrap_or_else(|| {
                self.workloads.push(pending.cloned());
                self.workloads.len() - 1
            });
            number.try_into().unwrap_or(0)
        });
        let [progress, cycles, misses] =
            sample.counts.map(|count| (count != ProgressSample::UNCOUNTED).then_some(count));
        self.runs.push(Run {
            start_ns: sample.start_mono_ns,
            ns: sample.ns,
            thread: sample.pid,
            workload: number,
            cpu: cpu as u16,
            is_first: sample.is_first != 0,
            progress,
            cycles,
            misses,
        });
    }
}
