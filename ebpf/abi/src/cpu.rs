//! What the programs keep for each CPU.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;
use crate::skew::Skew;
use crate::stalls::InterruptState;

/// How many counters one context switch can read. Each slot is a perf event array.
pub const SLOTS: usize = 8;

/// The length of the longest CPU mask. No architecture lets `NR_CPUS` be over 8,192.
pub const CPU_MASK_WORDS: usize = 128;

/// The CPUs that are online, laid out as a `cpumask` of a 64-bit kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OnlineCpus {
    /// The words after this many are all zero.
    pub used_words: u64,
    pub words: [u64; CPU_MASK_WORDS],
}

/// One CPU's state. It is all zeros until the CPU is being measured. The fields that the short path
/// uses come first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuState {
    /// Nonzero if the full path saw the running task arrive, and so must see it leave. Otherwise
    /// `run` and `slice` mean nothing.
    pub is_observed: u32,
    /// Nonzero if `moved` has yet to be charged. It shares a word with `is_observed`, so that one
    /// load tests both.
    pub has_move: u32,
    /// The address of the running task.
    pub task: u64,
    /// The running task's process, so that moving a process interrupts only the CPUs that run it.
    /// It is zero for the idle task.
    pub tgid: u64,
    /// The time of the last switch or flush.
    pub switched_rq_ns: u64,
    /// The idle time that has passed on the short path, and is in no row yet.
    pub skipped_idle_ns: u64,
    pub sampler: WaitSampler,
    pub budget: Budget,
    pub run: Run,
    pub slice: Slice,
    /// The skew between the two clocks, as of the last switch that took the full path.
    pub skew: Skew,
    /// How many times a task has left the CPU uncharged, other than by the short path.
    pub missed_switches: u64,
    pub group: InstalledGroup,
    /// perf's `time_enabled` and `time_running` for the group, as last read.
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// Readings that failed, or found that the group had been off the PMU. While this stands
    /// still, the agent need not interrupt the CPU to check on the group.
    pub incomplete_reads: u64,
    /// The last reading of each slot.
    pub readings: [u64; SLOTS],
    /// What one reading of the group adds to each of its own counters.
    pub read_counts: [u64; SLOTS],
    /// When the cost of a reading was last measured, by the monotonic clock.
    pub calibrated_ns: u64,
    pub interrupt: InterruptState,
    pub moved: MovedRun,
    /// The address of the CPU's run queue, or zero if that is not known.
    pub rq: u64,
    /// Keeps the next CPU's state off this one's cache lines, however the array is aligned.
    pub padding: [u64; 16],
}

/// One task's stay on the CPU, as of its arrival.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Run {
    /// The address of the task's `css_set`.
    pub css_set: u64,
    /// The task's `sum_exec_runtime`.
    pub runtime_ns: u64,
    /// The length of the wait that had just ended.
    pub wait_ns: u64,
    /// When the task joined this CPU's run queue.
    pub queued_rq_ns: u64,
    /// The CPU on which the task ran before, or [`UNKNOWN_CPU`](Self::UNKNOWN_CPU).
    pub former_cpu: u64,
}

/// Where a running task's CPU time divides, because it has changed cgroup once or more. It is
/// written from the CPU of whoever moved the task.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MovedRun {
    /// The address of the task.
    pub task: u64,
    /// The task's `sum_exec_runtime` at the first move, and at the last. The time between the two
    /// has been charged.
    pub first_runtime_ns: u64,
    pub last_runtime_ns: u64,
    /// When the last move was, and where to.
    pub last_mono_ns: u64,
    pub cgroup: CgroupId,
}

/// A stretch of time for which one owner holds the CPU, and the sampling weight stays the same.
///
/// The fields that are cleared together are kept apart. Side by side, the compiler would clear them
/// with a call to a `memset` that goes byte by byte.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Slice {
    /// The CPU time of the runs that have finished in the slice.
    pub cpu_ns: u64,
    /// When the slice began, or zero if that was not observed.
    pub since_mono_ns: u64,
    pub owner: CgroupId,
    /// The time that the full path has taken during the slice.
    pub overhead_ns: u64,
    /// How many slices this one stands for, with its counts and its short waits. It is zero if the
    /// slice is not sampled.
    pub weight: u64,
}

/// The events that occupy a CPU's slots, as indices into
/// [`KernelRow::events`](crate::KernelRow::events). The first is the leader of their perf group.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct InstalledGroup {
    pub len: u64,
    pub events: [u8; SLOTS],
    /// The CPU's place in each slot's array, which is its rank among the possible CPUs.
    pub index: u64,
}

/// The arguments of the `flush` program.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct FlushArguments {
    /// The time that the agent's interrupts have taken from the CPU since the last flush.
    pub interrupts_ns: u64,
    /// The new [`Budget::wakeup_ns`].
    pub wakeup_ns: u64,
    /// Nonzero if `group` is to be the CPU's counter group from now on.
    pub installs: u64,
    pub group: InstalledGroup,
}

/// Picks the waits whose culprits are looked up. A tick is 2^15 ns of the run
/// queue's clock.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WaitSampler {
    /// How much waiting is to pass before the next sample.
    pub countdown_ticks: u64,
    /// The mean amount of waiting between samples.
    pub period_ticks: u64,
    /// When the last sample was taken.
    pub sampled_tick: u64,
    /// The last tick whose holder is in the timeline.
    pub recorded_tick: u64,
}

/// Picks the windows of switches that take the full path.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Budget {
    /// The values of `spent.short_switches` and `spent.full_switches` at which the window ends.
    pub short_limit: u64,
    pub full_limit: u64,
    pub window_start_rq_ns: u64,
    pub spent: ProgramCost,
    /// How many windows this one stands for; zero if it takes the short path.
    pub weight: u64,
    /// A token bucket. It fills with the time that passes, and all work takes out its own time
    /// multiplied by [`Config::budget_parts`](crate::Config::budget_parts).
    pub credit_ns: i64,
    /// The switches and the time of the latest windows. Each window counts for less as it ages.
    pub recent_switches: u64,
    pub recent_ns: u64,
    /// The moving average of the full path's time in the sampled windows.
    pub each_full_ns: u64,
    /// How long one reading of the counter group takes, as last calibrated.
    pub read_ns: u64,
    /// How long one reading of the clock takes.
    pub clock_ns: u64,
    /// What the hook on wakeups is taken to add to each switch.
    pub wakeup_ns: u64,
}

/// What the programs have cost one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProgramCost {
    /// How many runs of `sched_switch` took the short path, and how many the full one.
    pub short_switches: u64,
    pub full_switches: u64,
    /// The time of the runs by the full path, including their readings of the counters.
    pub full_ns: u64,
    /// Readings of a counter group, and their calibrated time.
    pub reads: u64,
    pub read_ns: u64,
    /// An estimate of the work that is too brief to time, mostly on stalls and closer looks.
    pub untimed_ns: u64,
}

impl Budget {
    /// A CPU that must sample spends less than its budget, and as little as the budget divided by
    /// this. That only doubles the error of the estimates, and a busy CPU is the one that can least
    /// spare the time.
    pub const LARGEST_DIVISOR: u64 = 4;
}

impl Run {
    /// Stands for the wait of a task whose arrival was missed.
    pub const UNKNOWN_WAIT: u64 = u64::MAX;
    pub const UNKNOWN_CPU: u64 = u64::MAX;
}

impl CpuState {
    /// The moves of the task at this address, if it has had any here since it was last charged.
    #[inline(always)]
    pub fn pending_move(&self, task: u64) -> Option<&MovedRun> {
        if self.has_move != 0 && self.moved.task == task { Some(&self.moved) } else { None }
    }

    /// A CPU that takes the short path whenever it can, so that the path can be timed.
    pub fn never_sampling() -> Self {
        let never = i64::MAX.cast_unsigned();
        let budget = Budget {
            short_limit: never,
            full_limit: never,
            window_start_rq_ns: never,
            ..Zeroable::zeroed()
        };
        Self { budget, ..Zeroable::zeroed() }
    }
}
