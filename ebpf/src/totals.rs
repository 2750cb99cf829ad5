//! The sums that the scheduler keeps for each task.

use crate::arithmetic::gap;
use crate::kernel::Task;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub runtime_ns: u64,
    pub waits: u64,
    pub run_delay_ns: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
}

impl Totals {
    #[inline(always)]
    pub fn of(task: Task) -> Self {
        Self {
            runtime_ns: task.runtime_ns(),
            waits: task.waits(),
            run_delay_ns: task.run_delay_ns(),
            voluntary_switches: task.voluntary_switches(),
            involuntary_switches: task.involuntary_switches(),
        }
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    /// The growth of each sum since `earlier`. A sum that is behind gives zero.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> Self {
        earlier.combine(self, gap)
    }

    #[inline(always)]
    pub fn is_zero(self) -> bool {
        let switches = self.voluntary_switches | self.involuntary_switches;
        (self.runtime_ns | self.waits | self.run_delay_ns | switches) == 0
    }

    #[inline(always)]
    fn combine(self, other: Self, by: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            runtime_ns: by(self.runtime_ns, other.runtime_ns),
            waits: by(self.waits, other.waits),
            run_delay_ns: by(self.run_delay_ns, other.run_delay_ns),
            voluntary_switches: by(self.voluntary_switches, other.voluntary_switches),
            involuntary_switches: by(self.involuntary_switches, other.involuntary_switches),
        }
    }
}
