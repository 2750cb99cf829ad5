//! What anyone who can reach an agent's port may know of an interval. That is figures, the names that
//! `/metrics` gives workloads, and the kernel's names for limits, disks and softirqs. It is never a
//! process's name or id, a kernel stack, or free text, which can quote any of those or a file's name.
//!
//! Each type is taken apart member by member, so a new member does not compile until it has been
//! classified here.

use serde::{Deserialize, Serialize};

use super::{
    Cost, DiskLoad, Findings, Health, Interference, Limit, Process, Relation, Schema, Slowdown,
    SourceStatus, Workload,
};

/// The name of our own process.
pub const METER: &str = "cgmeter";

/// What a reader can do about it. It follows a statement that something was withheld.
pub const HOW_TO_GET_WITHHELD: &str =
    "pass the agent's token with --token-file, or use sudo on a host that has the package";

/// What verdicts and advice need to know of a workload's processes, when those are withheld.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessSums {
    /// The times of cgmeter's own processes.
    pub meter_cpu_ns: u64,
    pub meter_wait_ns: u64,
    /// The CPU time of the busiest other process, where cgmeter is among the processes.
    pub beside_meter_cpu_ns: u64,
    pub real_time_ns: u64,
}

/// These types are public as they are.
const _: fn(Workload, Schema, Cost, Limit, DiskLoad, Relation, Interference, Slowdown) =
    |Workload { key: _, kind: _, name: _, attributes: _, renames: _ },
     Schema { events: _, metrics: _, buckets: _, node_name: _ },
     Cost {
         reads: _,
         read_ns: _,
         each_read_ns: _,
         switches: _,
         switch_ns: _,
         full_switches: _,
         full_ns: _,
         fixed_ns: _,
         wakeup_ns: _,
         stall_ns: _,
         look_ns: _,
         progress_ns: _,
         interrupts: _,
         interrupt_ns: _,
     },
     Limit { cgroup: _, file: _, amount: _, unit: _ },
     DiskLoad {
         name: _,
         own_in_flight: _,
         others_in_flight: _,
         unowned_in_flight: _,
         request_ns: _,
         device: _,
         rival_requests_per_second: _,
     },
     Relation { kind: _, workload: _, ns: _, count: _ },
     Interference {
         examined_ns: _,
         is_per_cycle: _,
         slowdowns: _,
         undecided: _,
         has_unnamed_culprit: _,
     },
     Slowdown { workload: _, ns: _, estimate: _ }| {};

impl ProcessSums {
    pub fn of(processes: &[Process]) -> Self {
        let mut sums = Self::default();
        let mut busiest_other_ns = 0;
        for Process { pid: _, comm, cpu_ns, wait_ns, real_time_ns } in processes {
            sums.real_time_ns = sums.real_time_ns.saturating_add(*real_time_ns);
            if comm == METER {
                sums.meter_cpu_ns = sums.meter_cpu_ns.saturating_add(*cpu_ns);
                sums.meter_wait_ns = sums.meter_wait_ns.saturating_add(*wait_ns);
            } else {
                busiest_other_ns = busiest_other_ns.max(*cpu_ns);
            }
        }
        if sums.meter_cpu_ns != 0 {
            sums.beside_meter_cpu_ns = busiest_other_ns;
        }
        sums
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            meter_cpu_ns: self.meter_cpu_ns.saturating_add(more.meter_cpu_ns),
            meter_wait_ns: self.meter_wait_ns.saturating_add(more.meter_wait_ns),
            beside_meter_cpu_ns: self.beside_meter_cpu_ns.saturating_add(more.beside_meter_cpu_ns),
            real_time_ns: self.real_time_ns.saturating_add(more.real_time_ns),
        }
    }

    pub(super) fn map(self, change: impl Fn(u64) -> u64) -> Self {
        Self {
            meter_cpu_ns: change(self.meter_cpu_ns),
            meter_wait_ns: change(self.meter_wait_ns),
            beside_meter_cpu_ns: change(self.beside_meter_cpu_ns),
            real_time_ns: change(self.real_time_ns),
        }
    }
}

impl Findings {
    /// Whether they exist only to stand in for processes that were withheld.
    pub fn are_only_process_sums(&self) -> bool {
        let withheld_processes = self.withheld_processes;
        !withheld_processes.is_zero() && *self == Self { withheld_processes, ..Self::default() }
    }

    pub fn make_public(&mut self) {
        let Self {
            stack,
            cpu_limit: _,
            memory_limit: _,
            disk_limit: _,
            pids_limit: _,
            wanted_memory_bytes: _,
            file_system: _,
            is_file_lock: _,
            threads: _,
            disk: _,
            refault_share: _,
            culprit_memory_bytes: _,
            interrupted_cpus: _,
            softirq: _,
            blocked_ns: _,
            guessed: _,
            look_age_ns: _,
            wait_under_steal_ns: _,
            withheld_processes: _,
        } = self;
        stack.clear();
    }
}

impl Health {
    /// The only notes that are left say what was withheld.
    pub fn make_public(&mut self) {
        let Self {
            is_withheld,
            notes,
            no_progress,
            sources,
            cpus: _,
            host: _,
            idle_ns_by_cpu: _,
            workloads: _,
            cgroups: _,
            counting: _,
            measures_stalls: _,
            looked_ns: _,
            look_gaps: _,
            v1_controllers: _,
            drops: _,
            errors: _,
            cost: _,
            recording: _,
            refusals: _,
        } = self;
        *is_withheld = true;
        // Neither note varies, so that many intervals together still have only these two.
        let had_warnings = !notes.is_empty();
        *notes = vec![format!(
            "Processes and kernel stacks were withheld. To get them, {HOW_TO_GET_WITHHELD}."
        )];
        if had_warnings {
            notes.push("The agent has a warning about the figures, which needs its token.".into());
        }
        if let Some(reason) = no_progress {
            "the agent was not sampling progress".clone_into(reason);
        }
        for SourceStatus { detail, source: _, state: _, dropped: _ } in sources {
            detail.clear();
        }
    }
}
