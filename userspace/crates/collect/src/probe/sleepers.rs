//! Attaches the hook that takes sleep off `run_delay`, for as long as this kernel is seen to need it.
//! The module `sleepers` of the BPF programs explains how sleep gets into `run_delay`.

use anyhow::Result;
use aya::Btf;
use cgmeter_abi::MigratedSleepers;
use log::debug;

use super::Probe;
use super::layout::KernelFeatures;
use super::patching::Patch;
use super::programs::Programs;
use super::sys::RawMap;

const MIGRATIONS: &str = "sched_migrate_task";
const WAKEUPS: &str = "sched_wakeup";

const NO_CORRECTION: &str = "waits may include the sleep of tasks that are migrated as they sleep";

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
    /// The kernel may count sleep as a wait, but refuses the hooks, or lacks
    /// `CONFIG_FAIR_GROUP_SCHED`, which the correction needs to find the run queue's clock.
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
    fn is_undecided(&self) -> bool {
        matches!(self.state, SleepInRunDelay::Unprovoked | SleepInRunDelay::Suspected)
    }

    pub fn hooks_wakeups(&self) -> bool {
        matches!(self.state, SleepInRunDelay::Suspected | SleepInRunDelay::Corrected)
    }
}

impl Probe {
    /// Loads the hooks if this kernel may need them.
    pub(super) fn load_sleep_hooks(&mut self, btf: &Btf) {
        if self.sleep_correction.is_undecided() {
            let loaded = self.programs.load_hooks(&[MIGRATIONS, WAKEUPS], btf);
            self.correct_sleep_unless_failed(SleepInRunDelay::Unprovoked, loaded);
        }
    }

    pub(super) fn watch_migrations(&mut self) {
        if self.sleep_correction.is_undecided() {
            let attached = self.programs.attach(&[MIGRATIONS]);
            self.correct_sleep_unless_failed(SleepInRunDelay::Unprovoked, attached);
        }
    }

    /// Hooks wakeups as the agent starts, if they are known to need it, or if it cannot be done later.
    pub(super) fn begin_sleep_correction(&mut self) -> Result<()> {
        let SleepCorrection { state, evidence } = &self.sleep_correction;
        if *state == SleepInRunDelay::Unprovoked
            && (self.cpus.has_quiet() || state.after(evidence.get(0)?) != *state)
        {
            self.change_sleep_correction(SleepInRunDelay::Suspected);
        }
        Ok(())
    }

    pub(super) fn follow_sleep_evidence(&mut self) -> Result<()> {
        let state = self.sleep_correction.state;
        // A hook that is not needed does less harm than the interrupts of detaching it.
        let must_stay = state == SleepInRunDelay::Suspected && self.cpus.has_quiet();
        if !self.sleep_correction.is_undecided() || must_stay {
            return Ok(());
        }
        let next = state.after(self.sleep_correction.evidence.get(0)?);
        if next != state {
            self.patch(Patch::SleepCorrection, 1, |probe| probe.change_sleep_correction(next));
        }
        Ok(())
    }

    fn change_sleep_correction(&mut self, next: SleepInRunDelay) {
        let mut outcome = Ok(());
        match next {
            SleepInRunDelay::Suspected => outcome = self.programs.attach(&[WAKEUPS]),
            SleepInRunDelay::Corrected => self.programs.unload(MIGRATIONS),
            _ => self.unload_sleep_hooks(),
        }
        self.correct_sleep_unless_failed(next, outcome);
        debug!("sleep in run_delay: {:?}", self.sleep_correction.state);
    }

    /// Enters the state `next` if the hooks for it are in place, and otherwise gives up.
    fn correct_sleep_unless_failed(&mut self, next: SleepInRunDelay, hooked: Result<()>) {
        if self.optional.works(NO_CORRECTION, hooked) {
            self.sleep_correction.state = next;
        } else {
            self.unload_sleep_hooks();
            self.sleep_correction.state = SleepInRunDelay::Uncorrected;
        }
    }

    fn unload_sleep_hooks(&mut self) {
        self.programs.unload(MIGRATIONS);
        self.programs.unload(WAKEUPS);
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
