//! Attaches the hook that takes sleep off `run_delay`, for as long as this kernel is seen to need it.
//! `sleepers` in the BPF programs tells how it can.

use anyhow::Result;
use cgmeter_abi::MigratedSleepers;
use log::debug;

use super::layout::KernelFeatures;
use super::programs::Programs;
use super::sys::RawMap;

pub const MIGRATIONS: &str = "sched_migrate_task";
pub const WAKEUPS: &str = "sched_wakeup";

/// How many migrated sleepers must wake with an exact `run_delay`, and none without, for the
/// kernel to be trusted.
const EXACT_WAKEUPS_NEEDED: u64 = 16;

/// Whether the kernel can mistake sleep for a wait, as far as is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepInRunDelay {
    /// It has no delayed dequeue, or has shown that it does not. No hook is attached.
    Never,
    /// No task has been migrated as it slept, so nothing is wrong yet. Migrations are watched.
    Unprovoked,
    /// Wakeups are corrected, and migrations watched, until it is known.
    Suspected,
    /// It does, and wakeups are corrected.
    Corrected,
    /// It may, and the correction needs `CONFIG_FAIR_GROUP_SCHED` to find the run queue's clock.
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

    /// Whether its two programs must be loaded, and the first attached.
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
        match next {
            _ if next == self.state => return Ok(()),
            SleepInRunDelay::Suspected => programs.attach(&[WAKEUPS])?,
            SleepInRunDelay::Corrected => programs.unload(MIGRATIONS)?,
            _ => programs.unload(MIGRATIONS).and_then(|()| programs.unload(WAKEUPS))?,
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
