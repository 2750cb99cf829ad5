//! Decides when the tasks must be visited to charge what the short path has skipped. A host that
//! is within its budget is spared that.

use anyhow::Result;
use cgmeter_abi::CpuState;

use super::programs::Programs;

#[derive(Default)]
pub struct Settling {
    /// The switches that had charged nothing, on all CPUs, as of the last time.
    uncharged_switches: Option<u64>,
    /// Whether a task has changed cgroup since then.
    pub has_moves: bool,
}

impl Settling {
    /// `states` are those of all CPUs. Those that are `quiet` are never flushed, so a task that came
    /// to one by the short path is settled for as long as it stays.
    pub fn settle(
        &mut self,
        programs: &mut Programs,
        states: &[CpuState],
        quiet: &[u32],
    ) -> Result<()> {
        let of_cpu = |it: &CpuState| it.budget.spent.short_switches + it.missed_switches;
        let uncharged = Some(states.iter().map(of_cpu).sum());
        let mut quiet = quiet.iter().filter_map(|&number| states.get(number as usize));
        if uncharged != self.uncharged_switches
            || quiet.any(|it| it.is_observed == 0 && it.tgid != 0)
        {
            programs.settle()?;
        }
        *self = Self { uncharged_switches: uncharged, has_moves: false };
        Ok(())
    }
}
