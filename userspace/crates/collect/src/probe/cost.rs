//! What the programs have cost: the full path by their own clock, and the rest by calibration.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use cgmeter_abi::{CpuState, ProgramCost};
use cgmeter_model::Cost;

use super::interrupts::{InterruptTotals, Reason};
use super::{Probe, fixed_cost, host};

/// What a call into a short program is taken to cost where that has not been measured.
const USUAL_FIXED_NS: u64 = 100;

#[derive(Default)]
pub struct CostMeter {
    cost: Cost,
    /// Each CPU's own sums at the last look. They restart when it goes offline.
    last: Vec<ProgramCost>,
}

impl Probe {
    /// Times the short path of `sched_switch`, and must be called before [`begin`](Self::begin). It
    /// takes some tenths of a second, so the commands that do not report the cost go without.
    pub fn measure_fixed_cost(&mut self) -> Result<()> {
        let programs = &mut self.programs;
        let cpus = &self.cpus;
        let mut candidates = host::pinnable_cpus()?;
        candidates.retain(|cpu| !cpus.quiet.contains(cpu));
        let online = host::online_cpus()?;
        let mut link = None;
        let measured = fixed_cost::measure_ns(&candidates, |attach| {
            drop(link.take());
            if attach {
                cpus.set_states(&online, &CpuState::never_sampling())?;
                link = Some(programs.link("sched_switch")?);
            }
            Ok(())
        });
        drop(link);
        self.cpus.set_states(&online, &CpuState::zeroed())?;
        self.meter.cost.fixed_ns = Some(measured.context("timing the short path")?);
        Ok(())
    }

    /// What the probe has cost, as of the last reading.
    pub fn cost(&self) -> Cost {
        let InterruptTotals { counts, ns, has_uncounted_patch } = self.cpus.interrupts.sent.clone();
        let count = |reason: Reason| (reason.to_string(), *counts.get(&reason).unwrap_or(&0));
        let mut interrupts = BTreeMap::from(Reason::ALL.map(count));
        if has_uncounted_patch {
            interrupts.remove(&Reason::Patch.to_string());
        }
        let progress_ns = self.progress.as_ref().ok().map(|sampler| sampler.cost_ns);
        Cost { interrupts, interrupt_ns: ns, progress_ns, ..self.meter.cost.clone() }
    }

    /// How many switches each online CPU has made, as of the last reading.
    pub fn switches_by_cpu(&self) -> Vec<u64> {
        let spent = |number| self.meter.last.get(number as usize).copied().unwrap_or_default();
        self.cpus
            .numbers()
            .map(spent)
            .map(|cost| cost.short_switches + cost.full_switches)
            .collect()
    }

    /// The hook on wakeups is another short program, and runs about once for each switch.
    pub(super) fn wakeup_cost_ns(&self) -> u64 {
        let each_ns = self.meter.cost.fixed_ns.unwrap_or(USUAL_FIXED_NS);
        if self.sleep_correction.hooks_wakeups() { each_ns } else { 0 }
    }
}

impl CostMeter {
    pub fn update(&mut self, states: &[CpuState]) {
        self.last.resize(states.len(), ProgramCost::default());
        let cost = &mut self.cost;
        let mut reads_ns = Vec::new();
        for (CpuState { budget, group, .. }, last) in states.iter().zip(&mut self.last) {
            let increase = |field: fn(&ProgramCost) -> u64| {
                let now = field(&budget.spent);
                now.checked_sub(field(last)).unwrap_or(now)
            };
            let switches =
                increase(|spent| spent.short_switches) + increase(|spent| spent.full_switches);
            cost.reads += increase(|spent| spent.reads);
            cost.read_ns += increase(|spent| spent.read_ns);
            cost.switches += switches;
            cost.full_switches += increase(|spent| spent.full_switches);
            cost.full_ns += increase(|spent| spent.full_ns);
            cost.switch_ns +=
                increase(|spent| spent.full_ns) + switches * cost.fixed_ns.unwrap_or(0);
            cost.wakeup_ns += switches * budget.wakeup_ns;
            cost.stall_ns += increase(|spent| spent.untimed_ns);
            *last = budget.spent;
            if group.len != 0 {
                reads_ns.push(budget.read_ns);
            }
        }
        reads_ns.sort_unstable();
        cost.each_read_ns = reads_ns.get(reads_ns.len() / 2).copied();
    }
}
