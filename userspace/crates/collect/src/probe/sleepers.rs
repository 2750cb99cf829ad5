//! Attaches the hook that takes sleep off `run_delay`, for as long as this kernel is seen to need it.
//! The module `sleepers` of the BPF programs explains how sleep gets into `run_delay`.

use anyhow::Result;
use cgmeter_abi::MigratedSleepers;
use log::debug;

use super::layout::KernelFeatures;
use super::programs::Programs;
use super::sys::RawMap;

pub const MIGRATIONS: &str = "sched_migrate_task";
pub const WAKEUPS: &str = "sched_wakeup";

/// The kernel is trusted once this many tasks that were migrated asleep have woken with an exact
/// `run_delay`, and none with a wrong one.
const EXACT_WAKEUPS_NEEDED: u64 = 16;

/// Whether the kernel can mistake sleep for a wait, as far as is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepInRunDelay {
    /// The kernel has no delayed dequeue, or has shown that it counts rightly. No hook is attached.
    Never,
    /// No task has been migrated as it slept, so nothing is wrong yet. Migrations are watched.
    Unprovoked,
    /// Wakeups are corrected, and migrations watched, until there is enough evidence.
    Suspected,
    /// The kernel has counted sleep as a wait, and wakeups are corrected.
    Corrected,
    /// The kernel may count sleep as a wait, but lacks `CONFIG_FAIR_GROUP_SCHED`, which the
    /// correction needs to find the run queue's clock.
    Uncorrected,
}

pub struct SleepCorrection {
    pub state: SleepInRunDelay,
    evidence: RawMap<u32>,
}

impl SleepCorrection {
    pub fn new(programs: &mut Programs, features: KernelFeatures) -> Result<Self> {
        let state = match (features.delayed_dequeue, features.run_queues) {
            (false, _) => SleepInRunDelay::Never,
            (true, true) => SleepInRunDelay::Unprovoked,
            (true, false) => SleepInRunDelay::Uncorrected,
        };
        Ok(Self { state, evidence: programs.take_raw_map("SLEEPERS")? })
    }

    /// Whether evidence is still needed. Both programs must then be loaded, and [`MIGRATIONS`] attached.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, SleepInRunDelay::Unprovoked | SleepInRunDelay::Suspected)
    }

    pub fn hooks_wakeups(&self) -> bool {
        matches!(self.state, SleepInRunDelay::Suspected | SleepInRunDelay::Corrected)
    }

    pub fn follow_evidence(&mut self, programs: &mut Programs) -> Result<()> {
        if !self.is_undecided() {
            return Ok(());
        }
        let next = self.state.after(self.evidence.get(0)?);
        if next == self.state {
            return Ok(());
        }
        match next {
            SleepInRunDelay::Suspected => programs.attach(&[WAKEUPS])?,
            SleepInRunDelay::Corrected => programs.unload(MIGRATIONS)?,
            _ => {
                programs.unload(MIGRATIONS)?;
                programs.unload(WAKEUPS)?;
            }
        }
        debug!("sleep in run_delay: {next:?}");
        self.state = next;
        Ok(())
    }
}

impl SleepInRunDelay {
    fn after(self, evidence: MigratedSleepers) -> Self {
        match self {
            Self::Unprovoked if evidence.seen != 0 => Self::Suspected,
            Self::Suspected if evidence.overcounted != 0 => Self::Corrected,
            Self::Suspected if evidence.exact >= EXACT_WAKEUPS_NEEDED => Self::Never,
            unchanged => unchanged,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SleepInRunDelay::*;
    use super::*;

    #[test]
    fn one_overcounted_sleep_outweighs_any_number_of_exact_ones() {
        let after = |state: SleepInRunDelay, seen, overcounted, exact| {
            state.after(MigratedSleepers { seen, overcounted, exact, ..Default::default() })
        };
        assert_eq!(
            [after(Unprovoked, 0, 0, 0), after(Unprovoked, 1, 0, 0)],
            [Unprovoked, Suspected]
        );
        assert_eq!([after(Suspected, 1, 0, 15), after(Suspected, 1, 0, 16)], [Suspected, Never]);
        assert_eq!(after(Suspected, 1, 1, 1000), Corrected);
    }
}
