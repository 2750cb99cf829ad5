//! What the programs keep for each CPU.

use bytemuck::{Pod, Zeroable};

use crate::stalls::InterruptState;
use crate::{CgroupId, InstalledGroup, SLOTS, Skew};

/// All zeros means that the CPU is not being measured yet. What the short path uses comes first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuState {
    /// Nonzero if the full path saw the running task arrive, and so must see it leave. Otherwise
    /// `run` and `slice` mean nothing.
    pub is_observed: u64,
    /// The address of the running task.
    pub task: u64,
    /// Its process, so that moving a process interrupts only its CPUs. Idle is zero.
    pub tgid: u64,
    /// The time of the last switch or flush.
    pub switched_rq_ns: u64,
    /// The idle time that has passed on the short path, and is in no row yet.
    pub skipped_idle_ns: u64,
    pub sampler: WaitSampler,
    pub budget: Budget,
    pub run: Run,
    pub slice: Slice,
    /// As of the last switch that took the full path.
    pub skew: Skew,
    /// How many times a task has left without being charged, though not by the short path.
    pub missed_switches: u64,
    pub group: InstalledGroup,
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// Readings that failed, or found that the group had been off the PMU. While this stands
    /// still, the agent need not interrupt the CPU to check on the group.
    pub incomplete_reads: u64,
    pub readings: [u64; SLOTS],
    /// What one reading of the group adds to each of its own counters.
    pub read_counts: [u64; SLOTS],
    pub calibrated_ns: u64,
    pub interrupt: InterruptState,
    /// Keeps the next CPU's state off this one's cache lines, however the array is aligned.
    pub padding: [u64; 16],
}

/// One task's stay on the CPU, as of its arrival.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Run {
    /// The address of its `css_set`.
    pub css_set: u64,
    /// Its `sum_exec_runtime`.
    pub runtime_ns: u64,
    /// The wait that had just ended, and when it joined this CPU's queue.
    pub wait_ns: u64,
    pub queued_rq_ns: u64,
    /// Where it ran before, or [`UNKNOWN_CPU`](Self::UNKNOWN_CPU).
    pub former_cpu: u64,
}

/// The time for which one owner holds the CPU, within one weight. Fields that are cleared together
/// lie apart, or that would be a call to a `memset` that goes byte by byte.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Slice {
    /// The CPU time of its finished runs.
    pub cpu_ns: u64,
    /// Zero if its start was not observed.
    pub since_mono_ns: u64,
    pub owner: CgroupId,
    /// The time that the full path has taken in it.
    pub overhead_ns: u64,
    /// How many it stands for, with its counts and its short waits. Zero if it is no sample.
    pub weight: u64,
}

/// Picks the waits whose culprits are looked up. A tick is 2^15 ns of the run
/// queue's clock.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WaitSampler {
    /// How much waiting is to pass before the next sample, and the mean of that.
    pub countdown_ticks: u64,
    pub period_ticks: u64,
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
    /// Sums over the latest windows, in which each counts for less as it ages.
    pub recent_switches: u64,
    pub recent_ns: u64,
    /// The moving average of the full path's time in the sampled windows.
    pub each_full_ns: u64,
    /// What one reading of the group takes, and one of the clock, as last calibrated.
    pub read_ns: u64,
    pub clock_ns: u64,
    /// What the hook on wakeups is taken to add to each switch.
    pub wakeup_ns: u64,
}

/// What the programs have cost one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProgramCost {
    /// Runs of `sched_switch` by either path, and the time of the full ones, readings included.
    pub short_switches: u64,
    pub full_switches: u64,
    pub full_ns: u64,
    /// Readings of a counter group, and their calibrated time.
    pub reads: u64,
    pub read_ns: u64,
    /// An estimate for stalls and closer looks.
    pub untimed_ns: u64,
}

impl Budget {
    /// A CPU that must sample spends less than its budget, down to one part in this many. That only
    /// doubles the error of the estimates, and a busy CPU is the one that can least spare the time.
    pub const LARGEST_DIVISOR: u64 = 4;
}

impl Run {
    /// For a task whose arrival was missed.
    pub const UNKNOWN_WAIT: u64 = u64::MAX;
    pub const UNKNOWN_CPU: u64 = u64::MAX;
}

impl CpuState {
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
