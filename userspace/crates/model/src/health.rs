//! The state of the agent and of its host, as of one interval.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

/// The counts are totals since the agent started, unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub cpus: usize,
    /// What `/proc/stat` summed during the interval.
    pub host: Option<HostTotals>,
    /// For each CPU that was online throughout, in order, its number and how long it was idle. It is
    /// empty if that was not measured.
    pub idle_ns_by_cpu: Vec<(u32, u64)>,
    /// The CPUs that the kernel or the user sets apart from ordinary work, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub isolated_cpus: Vec<u32>,
    pub workloads: usize,
    pub cgroups: usize,
    /// For each event, whether it counted during the interval.
    pub counting: Vec<bool>,
    /// Whether stalls were measured. They are not on a kernel that does not show its run queues.
    pub measures_stalls: bool,
    /// Whether the time in interrupts leaves out their handlers, and so has only softirqs. It does
    /// on a kernel without `CONFIG_IRQ_TIME_ACCOUNTING`.
    pub misses_hard_interrupts: bool,
    /// Whether pauses, deaths, refused forks and the rest of each row's `TaskSummary` were measured.
    pub measures_states: bool,
    /// Whether sockets and pipes were sampled, for who waits for whom.
    pub measures_replies: bool,
    /// How much of the interval a closer look covered.
    pub looked_ns: u64,
    /// What the looks in that time could not see.
    #[serde(skip_serializing_if = "LookGaps::is_empty")]
    pub look_gaps: LookGaps,
    /// Whether the stacks of sleeping tasks were scanned outside any look. A look follows a scan that
    /// finds a task blocked, so with no look there was none.
    #[serde(default)]
    pub has_scanned_stacks: bool,
    /// Why progress is not being sampled, if it is not.
    pub no_progress: Option<String>,
    pub v1_controllers: V1Controllers,
    /// The state of each opt-in source that is enabled.
    pub sources: Vec<SourceStatus>,
    /// How much was dropped, by the reasons of `cgmeter.agent.drops`.
    pub drops: BTreeMap<String, u64>,
    /// Whether anything was dropped in this interval that a verdict could rest on. The notes say what.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_dropped: bool,
    /// Steps of the collection that failed, and were tried again.
    pub errors: u64,
    pub cost: Cost,
    /// It is present only with `--record`.
    pub recording: Option<RecordingHealth>,
    /// It is present only with `--listen`.
    pub refusals: Option<Refusals>,
    /// Whether an agent has left out the processes, the stacks and its notes, for want of its token.
    pub is_withheld: bool,
    /// A sentence for each way in which the interval's figures are incomplete or inexact.
    pub notes: Vec<String>,
}

/// Adds the notes of `earlier` intervals to those of a later one, each once.
pub fn add_earlier_notes(notes: &mut Vec<String>, earlier: &[String]) {
    /// A note can quote an error, so there is no end to how many different ones there may be.
    const MOST_NOTES: usize = 64;
    for note in earlier {
        if notes.len() < MOST_NOTES && !notes.contains(note) {
            notes.push(note.clone());
        }
    }
}

/// The parts of a closer look that were missing. What they would have seen is unknown, and not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LookGaps {
    pub disks: bool,
    pub softirqs: bool,
    pub wakeups: bool,
    pub stacks: bool,
    /// Who calls whom. It can be missing with no look too, for rows that waited behind another workload.
    pub calls: bool,
}

impl LookGaps {
    /// Such a look only reads the cgroups' files.
    pub const ALL: Self =
        Self { disks: true, softirqs: true, wakeups: true, stacks: true, calls: true };

    /// Whether a look had no hook and no stacks, and so covers no time.
    pub fn has_nothing_attached(self) -> bool {
        self.disks && self.softirqs && self.wakeups && self.stacks
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            disks: self.disks || other.disks,
            softirqs: self.softirqs || other.softirqs,
            wakeups: self.wakeups || other.wakeups,
            stacks: self.stacks || other.stacks,
            calls: self.calls || other.calls,
        }
    }
}

/// Which controllers are on cgroup v1, where their files have other names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct V1Controllers {
    pub cpu: bool,
    pub memory: bool,
    pub io: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordingHealth {
    /// Intervals that wait for the disk now.
    pub backlog: u64,
    /// Writes that failed or hung.
    pub errors: u64,
    /// Intervals that will never be written.
    pub dropped: u64,
}

/// The requests for the history that were refused, by the reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusals {
    pub busy: u64,
    pub wrong_token: u64,
}

/// Sums over all CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostTotals {
    /// Time for which a hypervisor kept the CPUs from us.
    pub steal_ns: u64,
    pub interrupt_ns: u64,
    /// Context switches. The recording format allows this to be absent.
    pub switches: Option<u64>,
}

/// What measuring has cost all CPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    /// Readings of a counter group, and their calibrated time.
    pub reads: u64,
    pub read_ns: u64,
    /// What one reading takes now, on the median CPU that has counters.
    pub each_read_ns: Option<u64>,
    /// Runs of `sched_switch`, and all of their time that is known, readings included.
    pub switches: u64,
    pub switch_ns: u64,
    /// The runs that took the full path, and the time in that path.
    pub full_switches: u64,
    pub full_ns: u64,
    /// What the kernel's call and the short path add to each switch, if it was measured.
    pub fixed_ns: Option<u64>,
    /// An estimate for the hook on wakeups: one more such call for each switch while it is attached.
    pub wakeup_ns: u64,
    /// An estimate for timing stalls, and for the hooks of closer looks.
    pub stall_ns: u64,
    /// How long the hooks of closer looks have been attached.
    pub look_ns: u64,
    /// An estimate for sampling progress, where that can be done.
    pub progress_ns: Option<u64>,
    /// Interrupts sent to other CPUs, by reason, and their calibrated time.
    pub interrupts: BTreeMap<String, u64>,
    pub interrupt_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStatus {
    pub source: Source,
    pub state: SourceState,
    /// For a problem, the cause and the remedy.
    pub detail: String,
    /// How many items the source has dropped since the start.
    pub dropped: u64,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    IntoStaticStr,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Source {
    Tasks,
    Cgroup,
    Block,
    Network,
    Libvirt,
    Resctrl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceState {
    Up,
    /// The source gives only some of its fields.
    Limited,
    Down,
}

impl Source {
    /// What [`SourceStatus::dropped`] counts, for the sources that can drop anything.
    pub fn drop_reason(self) -> Option<&'static str> {
        match self {
            Self::Tasks => Some("missed_exit"),
            Self::Block => Some("untimed_request"),
            _ => None,
        }
    }
}
