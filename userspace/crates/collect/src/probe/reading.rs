//! Reads what the programs have accumulated: each cgroup's usage, the stalls, the samples of blame
//! and the counts of what was dropped.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_abi::stalls::{ActiveTask, SumKey};
use cgmeter_abi::{CgroupId, CpuState, Losses, OngoingWait};
use cgmeter_model::Usage;

use super::interrupts::Reason;
use super::pairs::Samples;
use super::quiet::{self, Uncharged};
use super::sums::Sum;
use super::{Probe, mono_ns};

/// How often one reading may visit the rows. With many quiet CPUs, some slice may end during each.
const MOST_VISITS: usize = 3;

/// What happened since the previous reading.
pub struct Reading {
    /// When the CPUs were flushed.
    pub mono_ns: u64,
    pub deltas: HashMap<CgroupId, Usage>,
    /// Each cgroup's runnable tasks that have waited and not been charged for it.
    pub waiting: HashMap<CgroupId, Vec<OngoingWait>>,
    /// The living tasks that have run or waited, or are paused.
    pub active: Vec<ActiveTask>,
}

impl Probe {
    /// Stops measuring a cgroup, and returns its usage since the last reading.
    pub fn retire(&mut self, id: CgroupId) -> Usage {
        // A task that has been moved out may still have something to be charged here.
        if self.settling.has_moves {
            self.settle();
        }
        let mut delta = self.rows.retire(id);
        if !self.cpus.quiet.is_empty() {
            let states = self.cpu_states();
            let uncharged = self.uncharged_on_quiet_cpus(&states, mono_ns());
            self.unflushed.retire(id, &mut delta, &uncharged);
        }
        self.fill_in_aliases(&mut delta);
        delta
    }

    /// Reads what has happened since the last reading. It fails only if the kernel's totals cannot
    /// be read, and then the next reading includes what this one would have had.
    pub fn read(&mut self) -> Result<Reading> {
        // A CPU is charged from its first switch, so one that has just come must be flushed too.
        self.errors.extend(self.cpus.follow_hotplug(&mut self.programs).err());
        self.settle();
        self.cpus.wakeup_ns = self.wakeup_cost_ns();
        self.errors.extend(self.cpus.flush_all(&mut self.programs, Reason::Read).err());
        let mono_ns = mono_ns();
        self.errors.extend(self.sums.begin_reading().err());
        let (mut deltas, states) = self.read_rows_and_states(mono_ns)?;
        let mut uncharged = self.uncharged_on_quiet_cpus(&states, mono_ns);
        for part in &mut uncharged {
            part.owner = self.rows.row_charged_for(part.owner);
        }
        self.unflushed.adjust(&mut deltas, &uncharged);
        for delta in deltas.values_mut() {
            self.fill_in_aliases(delta);
        }
        if !states.is_empty() {
            self.meter.update(&states);
        }

        let mut waiting = HashMap::<_, Vec<_>>::new();
        let ongoing_waits = self.programs.sweep();
        for task in self.or_keep_error(ongoing_waits) {
            waiting.entry(task.cgroup).or_default().push(task);
        }
        let active = if self.optional.lists_tasks {
            self.programs.iterate("list_active")
        } else {
            Ok(Vec::new())
        };
        let active = self.or_keep_error(active);
        self.errors.extend(self.cpus.repair(&mut self.programs, &states).err());
        Ok(Reading { mono_ns, deltas, waiting, active })
    }

    /// Takes the stalls, the longest waits, the exits, and what a closer look has found.
    pub fn sums(&mut self) -> Vec<Sum> {
        let mut sums = Vec::new();
        let taken = self.sums.take(&mut self.rows, &mut sums);
        self.errors.extend(taken.context("reading the stalls").err());
        if !self.optional.lists_tasks {
            // Alone, the processes that have exited would pass for a workload's busiest.
            sums.retain(|(key, _)| key.kind != SumKey::EXITED);
        }
        sums
    }

    /// Takes only the sums that were in the rows of the cgroups that have just been retired.
    pub fn sums_of_retired(&mut self) -> Vec<Sum> {
        std::mem::take(&mut self.rows.sums)
    }

    /// Takes the samples of blame.
    pub fn samples(&mut self) -> Samples {
        let losses = self.losses();
        let inserted = self.or_keep_error(losses).inserted_pairs;
        let mut samples = Samples::new();
        let taken = self.pairs.take(inserted, &mut samples);
        self.errors.extend(taken.context("reading the samples of blame").err());
        samples
    }

    /// How often the samples must be taken for none to be lost.
    pub fn sample_period(&self) -> Duration {
        self.pairs.room.sample_period(self.cpu_count() as u32)
    }

    /// Everything that the programs have dropped since they were loaded.
    pub fn losses(&self) -> Result<Losses> {
        let per_cpu = self.losses.get(&0, 0).context("reading the counts of losses")?;
        let sum = |field: fn(&Losses) -> u64| per_cpu.iter().map(|cpu| field(&cpu.0)).sum();
        Ok(Losses {
            notices: sum(|lost| lost.notices),
            rowless_charges: sum(|lost| lost.rowless_charges),
            untracked_switches: sum(|lost| lost.untracked_switches),
            last_switches: sum(|lost| lost.last_switches),
            pairs: sum(|lost| lost.pairs) + self.pairs.evicted,
            inserted_pairs: sum(|lost| lost.inserted_pairs),
            stalls: sum(|lost| lost.stalls),
            details: sum(|lost| lost.details),
        })
    }

    /// Unwraps the result of a step that a reading can do without, and keeps its error for
    /// [`take_errors`](Self::take_errors).
    pub(super) fn or_keep_error<T: Default>(&mut self, result: Result<T>) -> T {
        result.unwrap_or_else(|err| {
            self.errors.push(err);
            T::default()
        })
    }

    /// Reads each cgroup's usage since the last reading, and then the CPUs' states.
    ///
    /// A slice that ends in between is in neither, and so is reported by the next reading. In the
    /// other order it would be in both. On a quiet CPU that slice can be a whole interval's CPU time,
    /// so if a long one has ended, the rows are visited again.
    fn read_rows_and_states(
        &mut self,
        now_ns: u64,
    ) -> Result<(HashMap<CgroupId, Usage>, Vec<CpuState>)> {
        let mut states = if self.cpus.has_quiet() { self.cpu_states() } else { Vec::new() };
        let mut rows = 0;
        for _ in 0..MOST_VISITS {
            rows = self.rows.find_changes()?;
            let before = std::mem::replace(&mut states, self.cpu_states());
            let quiet_states = |&cpu| Some((before.get(cpu as usize)?, states.get(cpu as usize)?));
            let mut pairs = self.cpus.quiet.iter().filter_map(quiet_states);
            if !pairs.any(|(before, after)| quiet::has_long_slice_ended(before, after, now_ns)) {
                break;
            }
        }
        Ok((self.rows.take_changes(rows), states))
    }

    /// The CPUs' states, or none if they cannot be read.
    fn cpu_states(&mut self) -> Vec<CpuState> {
        let states = self.cpus.states();
        self.or_keep_error(states)
    }

    fn uncharged_on_quiet_cpus(&self, states: &[CpuState], now_ns: u64) -> Vec<Uncharged> {
        let quiet_states = self.cpus.quiet.iter().filter_map(|&cpu| states.get(cpu as usize));
        quiet_states.flat_map(|state| quiet::uncharged(state, now_ns)).collect()
    }

    /// Charges what the short path has skipped.
    fn settle(&mut self) {
        if !self.optional.settles_tasks {
            return;
        }
        let settled = self
            .cpus
            .states()
            .and_then(|states| self.settling.settle(&mut self.programs, &states, &self.cpus.quiet));
        self.errors.extend(settled.err());
    }

    /// Copies each count to the columns that are other names for the same event.
    fn fill_in_aliases(&self, delta: &mut Usage) {
        for &(alias, original) in &self.cpus.plan.aliases {
            // An alias comes after its original, so this checks both indices.
            if alias < delta.events.len() {
                delta.events[alias] = delta.events[original];
            }
        }
    }
}
