//! The one budget that pays for closer looks, and for the passes over stacks.
//!
//! It is kept as time for which hooks may be attached, and grows at a tenth of the time that passes.
//! A look costs its length. A pass costs ten times its CPU time, so the whole budget would buy 1% of
//! one CPU. Passes are paid first, and have a share that they cannot exceed. Whole
//! looks get what is left, the most urgent the last of it.

const SECOND: u64 = 1_000_000_000;

/// A little over the 2 s after which the kernel brings `memory.stat` up to date at the latest.
pub const LOOK_NS: u64 = 2_200_000_000;

/// Five of a quota's usual periods, so that a throttled server is seen to answer several times.
pub const BRIEF_LOOK_NS: u64 = SECOND / 2;

/// Steady work is done once in this time, which is the default interval.
pub const ROUND_NS: u64 = 10 * SECOND;

/// Hooks are attached for at most one part in this many of the time.
const HOOKS_PART: u64 = 10;

/// What a nanosecond of CPU time in a pass costs.
const CPU_PRICE: u64 = 10;

/// Three looks in a row, and the steady work of a round beside them.
const MOST_SAVED_NS: u64 = 3 * LOOK_NS + 3 * BRIEF_LOOK_NS;

/// Passes may take one part in this many of a CPU, which is a fifth of the budget.
const PASS_PART: u64 = 500;

/// The same where looks are continuous, and a person waits for the answer.
const CONTINUOUS_PASS_PART: u64 = 100;

/// A pass is said to be slowed once its share buys no more than one in this time.
const SLOWED_PERIOD_NS: u64 = 2 * ROUND_NS;

/// A pass that has never found this many tasks was slow only by chance, as when the
/// hypervisor took the CPU. That is not worth a warning.
const LARGE_PASS: usize = 1000;

/// Why a whole look is wanted. The value is how many looks the savings must hold for it to be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A new stall of half of the time, or a kill.
    Serious = 1,
    /// Any new stall. Pods that start all stall a little, and some workloads change all the time.
    New = 2,
    /// What was seen has grown old, or only a detail is missing.
    Routine = 3,
}

pub struct LookBudget {
    saved_ns: u64,
    saved_at_mono_ns: u64,
    pass_part: u64,
    passes: Share,
}

#[derive(Clone, Copy, Default)]
struct Share {
    /// When enough time will have passed for the passes so far to be within the share.
    earned_at_mono_ns: u64,
    /// What has yet to be paid for them. It is paid by degrees, so that one long pass cannot take the
    /// savings that an incident needs.
    owed_ns: u64,
    /// How long it takes to earn the last pass.
    period_ns: u64,
    /// Whether a pass has had to wait since the last one that was quick.
    is_slowed: bool,
    is_large: bool,
}

impl LookBudget {
    pub fn new(now_ns: u64, is_continuous: bool) -> Self {
        Self {
            saved_ns: MOST_SAVED_NS,
            saved_at_mono_ns: now_ns,
            pass_part: if is_continuous { CONTINUOUS_PASS_PART } else { PASS_PART },
            passes: Share::default(),
        }
    }

    /// Pays for a whole look, if there is enough for one that is so urgent.
    pub fn buy_look(&mut self, urgency: Urgency, now_ns: u64) -> bool {
        self.buy(LOOK_NS, urgency as u64 * LOOK_NS, now_ns)
    }

    pub fn buy_brief_look(&mut self, now_ns: u64) -> bool {
        self.buy(BRIEF_LOOK_NS, BRIEF_LOOK_NS, now_ns)
    }

    /// Whether a pass may be made now. Its cost is known only afterwards.
    pub fn allows_pass(&mut self, now_ns: u64) -> bool {
        let share = &mut self.passes;
        let is_allowed = now_ns >= share.earned_at_mono_ns;
        share.is_slowed |= !is_allowed && share.period_ns >= SLOWED_PERIOD_NS;
        is_allowed
    }

    pub fn pay_for_pass(&mut self, cpu_ns: u64, now_ns: u64) {
        self.save(now_ns);
        let share = &mut self.passes;
        share.owed_ns += CPU_PRICE * cpu_ns;
        share.period_ns = self.pass_part * cpu_ns;
        share.is_slowed &= share.period_ns >= SLOWED_PERIOD_NS;
        // A round's worth of the share can be saved up.
        let earned_from_ns = share.earned_at_mono_ns.max(now_ns.saturating_sub(ROUND_NS));
        share.earned_at_mono_ns = earned_from_ns + share.period_ns;
    }

    /// Takes in how many tasks a pass has found.
    pub fn note_pass_size(&mut self, found: usize) {
        self.passes.is_large |= found >= LARGE_PASS;
    }

    /// Whether a pass takes so long that some rounds go without it.
    pub fn are_passes_slowed(&self) -> bool {
        let Share { is_slowed, is_large, .. } = self.passes;
        is_slowed && is_large
    }

    fn buy(&mut self, price_ns: u64, least_saved_ns: u64, now_ns: u64) -> bool {
        self.save(now_ns);
        let is_enough = self.saved_ns >= least_saved_ns;
        if is_enough {
            self.saved_ns -= price_ns;
        }
        is_enough
    }

    fn save(&mut self, now_ns: u64) {
        let elapsed_ns = now_ns.saturating_sub(self.saved_at_mono_ns);
        self.saved_at_mono_ns += elapsed_ns;
        let paid_ns = self.passes.owed_ns.min(CPU_PRICE * elapsed_ns / PASS_PART);
        self.passes.owed_ns -= paid_ns;
        let earned_ns = elapsed_ns / HOOKS_PART - paid_ns;
        self.saved_ns = (self.saved_ns + earned_ns).min(MOST_SAVED_NS);
    }
}
