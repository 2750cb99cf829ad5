//! What anyone who can reach an agent's port may know of an interval. That is figures, the names that
//! `/metrics` gives workloads, and the kernel's names for limits, disks and softirqs. It is never a
//! process's or a thread's name or id, a kernel stack, or free text, which can quote any of those or a file's name.
//!
//! Each type is taken apart member by member, so a new member does not compile until it has been
//! classified here.

use super::{
    Awaited, Cost, DiskLoad, Findings, Health, Interference, Limit, Loss, Relation, Replies,
    ResourceUse, Schema, Slowdown, SourceStatus, ThreadTime, Use, Workload,
};

/// What a reader can do about it. It follows a statement that something was withheld.
pub const HOW_TO_GET_WITHHELD: &str =
    "pass the agent's token with --token-file, or use sudo on a host that has the package";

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
     Limit { cgroup: _, file: _, amount: _, unit: _, period_us: _ },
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

/// So is what was seen of resources. It names cgroups, devices and inodes, and no process or file.
const _: fn(Loss, ResourceUse, Use) =
    |Loss { on: _, ns: _, count: _, observed_ns: _, found_in: _, look: _ },
     ResourceUse {
         id: _,
         observed_ns: _,
         limit: _,
         latency_ns: _,
         users: _,
         look: _,
         used: _,
         device: _,
         memory: _,
         zombies: _,
     },
     Use { party: _, amount: _, traffic: _ }| {};

impl Findings {
    pub fn make_public(&mut self) {
        let Self {
            stack,
            cpu_limit: _,
            memory_limit: _,
            disk_limit: _,
            pids_limit: _,
            zombies: _,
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
        } = self;
        stack.clear();
    }
}

/// A peer's name or address is in `/metrics` too.
const _: fn(Awaited) = |Awaited {
                            peer: _,
                            waits: _,
                            beside_owed_ns: _,
                            matched_owed_ns: _,
                            full_ns: _,
                            rtt: _,
                            min_rtt: _,
                            retransmits: _,
                        }| {};

impl Replies {
    /// A thread's name is as private as a process's.
    pub fn make_public(&mut self) {
        let Self {
            threads,
            threads_seen_ns: _,
            owed: _,
            unaccepted_ns: _,
            awaited: _,
            bulk_queueing: _,
        } = self;
        for ThreadTime { name: _, call, is_for_another, ns } in std::mem::take(threads) {
            ThreadTime { name: String::new(), call, is_for_another, ns }.add_to(threads);
        }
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
            isolated_cpus: _,
            workloads: _,
            cgroups: _,
            counting: _,
            measures_stalls: _,
            misses_hard_interrupts: _,
            measures_states: _,
            measures_replies: _,
            looked_ns: _,
            look_gaps: _,
            has_scanned_stacks: _,
            v1_controllers: _,
            drops: _,
            has_dropped: _,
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
