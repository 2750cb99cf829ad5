//! What was seen of a workload's tasks as a whole. It names no process, so any reader may have it.

use serde::{Deserialize, Serialize};

use super::CgroupPath;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskSummary {
    /// The parts of its CPU time and its wait that are those of the agent which measured them.
    pub agent_cpu_ns: u64,
    pub agent_wait_ns: u64,
    /// The part of its CPU time under a real-time or deadline policy, other than kernel threads'.
    pub real_time_ns: u64,
    /// The part of its CPU time and its wait together that was under `SCHED_IDLE`.
    pub idle_policy_ns: u64,
    /// The CPU time of its busiest thread. It is zero unless that used a good part of a CPU.
    #[serde(skip_serializing_if = "super::details::is_zero")]
    pub busiest_thread_ns: u64,
    /// During closer looks, the sleeps that any task ended, its own included. A timer ends the others.
    pub woken_sleep_ns: u64,
    /// Whether it was lately found with a TCP connection that it had accepted. Only a row that waited,
    /// or made others wait, says so.
    pub has_callers: bool,
    pub pause: Option<Pause>,
    pub deaths: Vec<Deaths>,
    /// How many processes ended in ways for which `deaths` had no room.
    pub other_deaths: u64,
}

/// Threads that were frozen or stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub by: PausedBy,
    /// The cgroup that a freezer was told to freeze, if that was found. It can be an ancestor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen_cgroup: Option<CgroupPath>,
    /// The longest that any of them was paused within the row's span.
    pub ns: u64,
    pub threads: u32,
    /// Their share of the CPU time that all of the workload's living threads have ever used.
    pub cpu_share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PausedBy {
    /// `freezer.state`.
    FreezerV1,
    /// `cgroup.freeze`.
    FreezerV2,
    Sigstop,
    /// `SIGTSTP`, `SIGTTIN` or `SIGTTOU`, as after Ctrl-Z.
    JobControl,
    Tracer,
}

/// Processes that ended alike, and not with success. Those that the OOM killer ended are left out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deaths {
    pub ending: Ending,
    /// Whether their parents were in the same cgroup.
    pub are_children: bool,
    pub count: u64,
    /// In how many different seconds they died. Processes that are shut down together count once.
    /// A second that two rows share counts in the first, so this can be zero.
    pub occasions: u64,
    /// Sums over their whole lives.
    pub lived_ns: u64,
    pub cpu_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Signal(u8),
    Status(u8),
}

impl TaskSummary {
    pub fn add(&mut self, later: &Self) {
        let more_ns = later.clone().sums().map(|ns| *ns);
        for (sum, more) in self.sums().into_iter().zip(more_ns) {
            *sum = sum.saturating_add(more);
        }
        self.has_callers |= later.has_callers;
        if let Some(pause) = &later.pause {
            let earlier_ns = self.pause.as_ref().map_or(0, |earlier| earlier.ns);
            self.pause = Some(Pause { ns: pause.ns.saturating_add(earlier_ns), ..pause.clone() });
        }
        for more in &later.deaths {
            let is_alike = |known: &&mut Deaths| {
                known.ending == more.ending && known.are_children == more.are_children
            };
            match self.deaths.iter_mut().find(is_alike) {
                Some(known) => known.add(more),
                None => self.deaths.push(*more),
            }
        }
    }

    /// Applies `change` to every sum.
    pub fn map_sums(&mut self, change: impl Fn(u64) -> u64) {
        for sum in self.sums() {
            *sum = change(*sum);
        }
        if let Some(pause) = &mut self.pause {
            pause.ns = change(pause.ns);
        }
        for deaths in &mut self.deaths {
            for sum in deaths.sums() {
                *sum = change(*sum);
            }
        }
        self.deaths.retain(|deaths| deaths.count != 0);
    }

    fn sums(&mut self) -> [&mut u64; 7] {
        [
            &mut self.agent_cpu_ns,
            &mut self.agent_wait_ns,
            &mut self.real_time_ns,
            &mut self.idle_policy_ns,
            &mut self.busiest_thread_ns,
            &mut self.woken_sleep_ns,
            &mut self.other_deaths,
        ]
    }
}

impl Deaths {
    fn add(&mut self, more: &Self) {
        let more_sums = { *more }.sums().map(|sum| *sum);
        for (sum, more) in self.sums().into_iter().zip(more_sums) {
            *sum = sum.saturating_add(more);
        }
    }

    fn sums(&mut self) -> [&mut u64; 4] {
        [&mut self.count, &mut self.occasions, &mut self.lived_ns, &mut self.cpu_ns]
    }
}
