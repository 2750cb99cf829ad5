//! What the programs remember of each task, in one task storage map. The modules that charge tasks,
//! time their stalls and list them each have a part of it.

use aya_ebpf::macros::btf_map;
use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;

use crate::arithmetic::gap;
use crate::kernel::{CssSet, Task};
use crate::quota::ThrottledTime;
use crate::storage::TaskStorage;
use crate::totals::Totals;

#[btf_map]
static TASKS: TaskStorage<TaskState> = TaskStorage::new();

/// How much of a task's totals is accounted for.
///
/// The charged totals are in two parts with one writer each, as arm64 has no compare-and-swap for
/// BPF before Linux 5.18. Should both writers charge the same thing at once, the task's next
/// charges are that much less.
#[repr(C)]
pub struct TaskState {
    /// What was charged on the task's own CPU, or under its run queue's lock. `owner` and `quota`
    /// are written there too.
    pub by_scheduler: Totals,
    /// What the `settle` iterator has charged.
    pub by_agent: Totals,
    /// The cgroup to charge with the remainder. If the task has been moved, that is its former one.
    pub owner: CgroupId,
    /// The throttled time of the task's `cfs_rq` at the end of the last wait that was explained.
    pub quota: ThrottledTime,
    pub stall: Stall,
    pub reported: Reported,
    /// The `run_delay` up to which sweeps have reported the task's waits. Only they write it.
    pub swept_run_delay_ns: u64,
    /// The task's last arrival, if it has no entry in the cache of those.
    pub arrival: Arrival,
}

// The kernel adds 80 bytes of its own, and rounds up to a power of two.
const _: () = assert!(size_of::<TaskState>() <= 176);

impl TaskState {
    /// `None` if the task's storage is missing or busy.
    #[inline(always)]
    pub fn of(task: Task) -> Option<&'static mut Self> {
        TASKS.get(task, None)
    }

    /// Allocates the task's storage if it has none, so it must not be called under a run-queue
    /// lock.
    #[inline(always)]
    pub fn get_or_create(task: Task, initial: &mut Self) -> Option<&'static mut Self> {
        TASKS.get(task, Some(initial))
    }

    /// The state of a task for which nothing has been charged.
    #[inline(always)]
    pub fn new(task: Task) -> Self {
        Self {
            by_scheduler: Totals::default(),
            by_agent: Totals::default(),
            owner: task.owner(),
            quota: ThrottledTime::default(),
            stall: Stall::NONE,
            reported: Reported { runtime_ns: 0, run_delay_ns: 0 },
            swept_run_delay_ns: 0,
            arrival: Arrival { css_set: Arrival::UNKNOWN, cpu: 0, run_delay_ns: 0 },
        }
    }

    /// The part of `totals` that has not been charged.
    #[inline(always)]
    pub fn uncharged(&self, totals: Totals) -> Totals {
        totals.since(self.by_scheduler.plus(self.by_agent))
    }

    #[inline(always)]
    pub fn charged_run_delay_ns(&self) -> u64 {
        self.by_scheduler.run_delay_ns + self.by_agent.run_delay_ns
    }
}

/// A task's last arrival on a CPU.
#[repr(C)]
pub struct Arrival {
    /// The low half of the address of the task's `css_set`. If the task now has another, it has
    /// been moved. The lowest bit is set during a stall, so that one comparison finds either a move
    /// or a stall.
    pub css_set: u32,
    pub cpu: u32,
    /// The task's `run_delay`, including the wait that ended with this arrival.
    pub run_delay_ns: u64,
}

impl Arrival {
    /// The `css_set` of an arrival that holds nothing. No aligned address ends like this.
    pub const UNKNOWN: u32 = 2;

    /// The bit of `css_set` that marks a stall.
    const STALLED: u32 = 1;

    #[inline(always)]
    pub fn is_known(&self) -> bool {
        self.css_set != Self::UNKNOWN
    }

    /// Whether the task has been neither moved nor stalled since.
    #[inline(always)]
    pub fn is_current(&self, css_set: CssSet) -> bool {
        self.css_set == css_set.address() as u32
    }

    #[inline(always)]
    pub fn is_stalled(&self) -> bool {
        self.css_set & Self::STALLED != 0
    }

    #[inline(always)]
    pub fn mark_stalled(&mut self) {
        self.css_set |= Self::STALLED;
    }

    #[inline(always)]
    pub fn clear_stalled(&mut self) {
        self.css_set &= !Self::STALLED;
    }
}

/// A task's latest uninterruptible sleep, and its direct reclaim.
#[repr(C)]
pub struct Stall {
    /// The low half of the task's `nvcsw` during that sleep, which tells it from any other. Zero
    /// once it is over.
    pub nvcsw: u32,
    /// The sleep's [`SumKey::kind`].
    kind: u32,
    /// The time up to which the sleep has been charged.
    pub since_rq_ns: u64,
    /// The sum of all the task's stalls that have been charged.
    pub total_ns: u64,
    /// During direct reclaim, when that began, by a clock that stops while the task is off its CPU.
    /// Otherwise zero.
    pub reclaim_since_ns: u64,
}

impl Stall {
    const NONE: Self = Self {
        nvcsw: 0,
        since_rq_ns: 0,
        total_ns: 0,
        kind: SumKey::KERNEL_STALL,
        reclaim_since_ns: 0,
    };

    /// `None` if the task's storage is missing or busy.
    #[inline(always)]
    pub fn of(task: Task) -> Option<&'static mut Self> {
        Some(&mut TaskState::of(task)?.stall)
    }

    /// Whether the stall is in progress, and the task has not gone to sleep again since it began.
    #[inline(always)]
    pub fn is_of_latest_sleep(&self, task: Task) -> bool {
        self.nvcsw != 0 && self.nvcsw == task.voluntary_switches() as u32
    }

    #[inline(always)]
    pub fn kind(&self) -> u32 {
        self.kind
    }

    #[inline(always)]
    pub fn begin(&mut self, task: Task, now_rq_ns: u64) {
        self.nvcsw = task.voluntary_switches() as u32;
        self.since_rq_ns = now_rq_ns;
        // `in_memstall` is never set with PSI off, so our own note of direct reclaim counts too.
        self.kind = if task.is_in_memstall() || self.reclaim_since_ns != 0 {
            SumKey::MEMORY_STALL
        } else if task.is_in_iowait() {
            SumKey::DISK_STALL
        } else {
            SumKey::KERNEL_STALL
        };
    }

    /// Marks the stall as charged up to `until_rq_ns`, and returns the time that the caller must
    /// charge.
    #[inline(always)]
    pub fn advance(&mut self, until_rq_ns: u64) -> u64 {
        let stalled_ns = gap(self.since_rq_ns, until_rq_ns);
        let total_ns = self.total_ns + stalled_ns;
        self.since_rq_ns += stalled_ns;
        self.total_ns = total_ns;
        stalled_ns
    }
}

/// How much of a task's totals has been reported in the lists of active and exited tasks.
#[repr(C)]
pub struct Reported {
    pub runtime_ns: u64,
    pub run_delay_ns: u64,
}

impl Reported {
    /// Marks CPU time as reported that has been reported some other way.
    #[inline(always)]
    pub fn skip_to(&mut self, runtime_ns: u64) {
        self.runtime_ns = self.runtime_ns.max(runtime_ns);
    }

    /// Marks these totals as reported, and returns the CPU time and the wait that are new.
    #[inline(always)]
    pub fn advance(&mut self, runtime_ns: u64, run_delay_ns: u64) -> (u64, u64) {
        let cpu_ns = gap(self.runtime_ns, runtime_ns);
        let wait_ns = gap(self.run_delay_ns, run_delay_ns);
        *self = Self {
            runtime_ns: self.runtime_ns + cpu_ns,
            run_delay_ns: self.run_delay_ns + wait_ns,
        };
        (cpu_ns, wait_ns)
    }
}
