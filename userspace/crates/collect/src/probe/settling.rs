//! Decides when the tasks must be visited to charge what the short path has skipped. A host that
//! is within its budget is spared that.

use anyhow::Result;
use cgmeter_abi::CpuState;

use super::programs::Programs;

#[derive(Default)]
pub struct Settling {
    /// How many switches, on all CPUs, had charged nothing when the tasks were last settled.
    uncharged_switches: Option<u64>,
    /// Whether a task has changed cgroup since then.
    pub has_moves: bool,
}

impl Settling {
    /// Visits the tasks if any has something to be charged. `states` are those of all CPUs. A
    /// `quiet` CPU is never flushed, so a task that came to one by the short path must be settled
    /// every time, for as long as it stays there.
    pub fn settle(
        &mut self,
        programs: &mut Programs,
        states: &[CpuState],
        quiet: &[u32],
    ) -> Result<()> {
        let of_cpu = |state: &CpuState| state.budget.spent.short_switches + state.missed_switches;
        let uncharged = Some(states.iter().map(of_cpu).sum());
        let mut quiet_states = quiet.iter().filter_map(|&number| states.get(number as usize));
        let came_by_short_path = |state: &CpuState| state.is_observed == 0 && state.tgid != 0;
        if uncharged != self.uncharged_switches || quiet_states.any(came_by_short_path) {
            programs.settle()?;
        }
        *self = Self { uncharged_switches: uncharged, has_moves: false };
        Ok(())
    }
}
