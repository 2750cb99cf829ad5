//! What a row holds besides its fields: its processes, the other workloads that it lost time to, and
//! what was found out about the causes.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Awaited, CgroupPath, Interference, Loss, Replies, Resource, Setup, Slowdown, TaskSummary,
    Workload,
};

/// The most processes that a row names.
pub const MOST_PROCESSES: usize = 5;

/// The kernel keeps this much of a task's name: `TASK_COMM_LEN`, less the final NUL.
const COMM_BYTES: usize = 15;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// The longest wait is known only if it was long. A short one must be read from the histogram.
    pub longest_wait_ns: Option<u64>,
    /// The process with the most CPU time comes first.
    pub processes: Vec<Process>,
    /// The relation that cost the most time comes first.
    pub relations: Vec<Relation>,
    pub losses: Vec<Loss>,
    pub setup: Option<Arc<Setup>>,
    /// Most workloads have none.
    pub tasks: Option<Box<TaskSummary>>,
    /// Only a workload whose connections were in use has any.
    pub replies: Option<Box<Replies>>,
    /// Only a workload that was held back has any.
    pub findings: Option<Box<Findings>>,
    /// Only a workload whose progress has been sampled has any.
    pub interference: Option<Box<Interference>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    /// In the host's PID namespace. Processes that have exited have none, and are summed by name.
    pub pid: Option<u32>,
    pub comm: String,
    pub cpu_ns: u64,
    pub wait_ns: u64,
    /// The part of its CPU time under a real-time or deadline policy. It leaves out kernel threads.
    pub real_time_ns: u64,
}

/// Time that a workload lost to another, other than behind it on a run queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relation<W = Arc<Workload>> {
    pub kind: RelationKind,
    pub workload: W,
    pub ns: u64,
    /// How many wakeups there were. The other kinds have no count.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RelationKind {
    /// With the resource's [causes](Resource::causes), these add up to the whole stall on it.
    Stall(Resource),
    /// The other workload used up a CPU quota that the two share.
    Quota,
    /// The workload slept until the other woke it. This is measured only during a closer look.
    Wakeup,
    /// The workload waited for a file lock that the other held. This too needs a closer look.
    Lock,
    /// The workload sends the other work: on a connection that the other accepted, or down a pipe
    /// that the other reads. It has no time or count.
    Call,
    /// The other workload holds most of the tasks under a limit that the two share. The count is that
    /// of the refusals.
    Pids,
}

/// What was found out about a workload that was held back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// The limits that the workload ran into.
    pub cpu_limit: Option<Limit>,
    pub memory_limit: Option<Limit>,
    pub disk_limit: Option<Limit>,
    pub pids_limit: Option<Limit>,
    /// How many zombies are under that limit, if they take most of it.
    pub zombies: Option<u64>,
    /// The memory that is known to be wanted under `memory_limit`. It may be more.
    pub wanted_memory_bytes: Option<u64>,
    /// The type of the file system that it waited for, if that is on no local disk, such as `nfs`.
    pub file_system: Option<String>,
    /// What the sleep in `stack` was for, if it was for a lock that `lslocks` lists.
    pub is_file_lock: bool,
    pub threads: Option<Threads>,
    pub disk: Option<DiskLoad>,
    /// The share of its disk traffic that only read back pages which had been evicted.
    pub refault_share: Option<f64>,
    /// The memory of the workload that is blamed for a shortage.
    pub culprit_memory_bytes: Option<u64>,
    /// The CPUs on which it lost time to interrupts, and the busiest softirq there.
    pub interrupted_cpus: Vec<u32>,
    pub softirq: Option<String>,
    /// The kernel stack in which it was most often found blocked, with the innermost function first.
    pub stack: Vec<String>,
    /// Interruptible sleep on a file lock or the like, during a closer look. No stall includes it.
    pub blocked_ns: u64,
    /// The resources for which the culprit is a guess.
    pub guessed: Vec<Resource>,
    /// If the causes of its stalls were seen before the interval began, how long before.
    pub look_age_ns: Option<u64>,
    /// How much of its wait behind workloads, itself included, the hypervisor's steal could account for.
    /// Few rows have any, so a zero is not stored.
    #[serde(skip_serializing_if = "is_zero")]
    pub wait_under_steal_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// The cgroup that has the limit: the workload's own, or one above it.
    pub cgroup: CgroupPath,
    /// Such as `memory.high`.
    pub file: String,
    pub amount: f64,
    pub unit: LimitUnit,
    /// That of a CPU quota.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period_us: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitUnit {
    Cpus,
    Bytes,
    ReadsPerSecond,
    WritesPerSecond,
    ReadBytesPerSecond,
    WriteBytesPerSecond,
    /// The target in `io.latency`. It protects the cgroup that has it, by holding back the others.
    LatencySeconds,
    /// The `max` of `io.cost.qos`: the most that a disk is given, as a percentage of its cost model.
    Percent,
    Tasks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Threads {
    /// How many threads ran or waited.
    pub active: u32,
    /// The most CPUs that any of them may use.
    pub allowed_cpus: u32,
}

/// The disk that a workload waited for, during a closer look.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskLoad {
    pub name: String,
    /// The mean number of requests in flight: its own, those of all other workloads, and those that the
    /// kernel made for no cgroup, such as a journal's and some of writeback's.
    pub own_in_flight: f64,
    pub others_in_flight: f64,
    pub unowned_in_flight: f64,
    /// The mean time of its own requests, if it had any.
    pub request_ns: Option<u64>,
    /// Such as `8:16`.
    #[serde(default)]
    pub device: Option<String>,
    /// The rate of the requests of the other workload that had most in flight.
    #[serde(default)]
    pub rival_requests_per_second: Option<f64>,
}

impl Process {
    /// Whether `word` is this process's id or its name.
    pub fn is_called(&self, word: &str) -> bool {
        self.comm.as_bytes() == Self::comm_of(word)
            || self.pid.is_some_and(|pid| word.parse() == Ok(pid))
    }

    /// What the kernel keeps of a program's name.
    pub fn comm_of(name: &str) -> &[u8] {
        &name.as_bytes()[..name.len().min(COMM_BYTES)]
    }
}

impl Details {
    pub fn related(&self, kind: RelationKind) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(move |relation| relation.kind == kind)
    }

    /// Its waits for replies, by peer.
    pub fn awaited(&self) -> &[Awaited] {
        self.replies.as_ref().map_or(&[], |replies| &replies.awaited)
    }

    /// Those of the peers that are workloads of this host.
    pub fn awaited_workloads(&self) -> impl Iterator<Item = (&Arc<Workload>, &Awaited)> {
        self.awaited().iter().filter_map(|awaited| Some((awaited.peer.workload()?, awaited)))
    }

    pub fn slowdowns(&self) -> impl Iterator<Item = &Slowdown> {
        self.interference.iter().flat_map(|interference| &interference.slowdowns)
    }

    pub fn add_interference(&mut self, later: &Interference) {
        match &mut self.interference {
            Some(earlier) => earlier.add(later),
            None => self.interference = Some(Box::new(later.clone())),
        }
    }

    pub fn tasks_mut(&mut self) -> &mut TaskSummary {
        self.tasks.get_or_insert_default()
    }

    /// The time and the count of its losses on all resources of a kind.
    pub fn lost_on(&self, kind: &str) -> (u64, u64) {
        let of_kind = self.losses.iter().filter(|loss| loss.on.kind == kind);
        of_kind.fold((0, 0), |(ns, count), loss| {
            (ns.saturating_add(loss.ns), count.saturating_add(loss.count))
        })
    }

    pub fn findings_mut(&mut self) -> &mut Findings {
        self.findings.get_or_insert_default()
    }

    /// Adds a relation, or adds its sums to the one of the same kind with the same workload.
    pub fn relate(&mut self, more: Relation) {
        let is_same = |known: &&mut Relation| {
            known.kind == more.kind && known.workload.key == more.workload.key
        };
        match self.relations.iter_mut().find(is_same) {
            Some(known) => {
                known.ns += more.ns;
                known.count += more.count;
            }
            None => self.relations.push(more),
        }
        self.relations.sort_by_key(|relation| Reverse(relation.ns));
    }

    /// Adds the details of a later row. Every process is kept, even beyond [`MOST_PROCESSES`].
    pub fn add(&mut self, later: &Self) {
        self.longest_wait_ns = self.longest_wait_ns.max(later.longest_wait_ns);
        for more in &later.processes {
            let is_same = |known: &&mut Process| known.pid == more.pid && known.comm == more.comm;
            match self.processes.iter_mut().find(is_same) {
                Some(known) => {
                    known.cpu_ns += more.cpu_ns;
                    known.wait_ns += more.wait_ns;
                    known.real_time_ns += more.real_time_ns;
                }
                None => self.processes.push(more.clone()),
            }
        }
        self.processes.sort_by_key(|process| Reverse((process.cpu_ns, process.wait_ns)));
        for relation in &later.relations {
            self.relate(relation.clone());
        }
        for loss in &later.losses {
            loss.add_to(&mut self.losses);
        }
        if later.setup.is_some() {
            self.setup.clone_from(&later.setup);
        }
        if let Some(tasks) = &later.tasks {
            self.tasks_mut().add(tasks);
        }
        if let Some(replies) = &later.replies {
            self.replies.get_or_insert_default().add(replies);
        }
        if let Some(findings) = &later.findings {
            self.findings_mut().add(findings);
        }
        if let Some(interference) = &later.interference {
            self.add_interference(interference);
        }
    }

    /// A copy with `change` applied to every sum.
    pub fn map_sums(&self, change: impl Fn(u64) -> u64) -> Self {
        let mut details = self.clone();
        for process in &mut details.processes {
            process.cpu_ns = change(process.cpu_ns);
            process.wait_ns = change(process.wait_ns);
            process.real_time_ns = change(process.real_time_ns);
        }
        for relation in &mut details.relations {
            relation.ns = change(relation.ns);
            relation.count = change(relation.count);
        }
        for loss in &mut details.losses {
            loss.ns = change(loss.ns);
            loss.count = change(loss.count);
            loss.observed_ns = loss.observed_ns.map(&change);
        }
        if let Some(tasks) = &mut details.tasks {
            tasks.map_sums(&change);
        }
        if let Some(replies) = &mut details.replies {
            replies.map_sums(&change);
        }
        if let Some(findings) = &mut details.findings {
            findings.blocked_ns = change(findings.blocked_ns);
            findings.wait_under_steal_ns = change(findings.wait_under_steal_ns);
        }
        if let Some(interference) = &mut details.interference {
            for slowdown in &mut interference.slowdowns {
                slowdown.ns = change(slowdown.ns);
            }
            interference.examined_ns = change(interference.examined_ns);
        }
        details
    }
}

impl Findings {
    /// Adds later findings. Times add up. Where both have a single value for something, the later one is
    /// kept, except for the age of the look, which counts back from the earlier one's start.
    pub fn add(&mut self, later: &Self) {
        let earlier = std::mem::take(self);
        let later = later.clone();
        let mut interrupted_cpus =
            [&earlier.interrupted_cpus[..], &later.interrupted_cpus].concat();
        interrupted_cpus.sort_unstable();
        interrupted_cpus.dedup();
        // A culprit stays a guess only if neither of the two is sure of it.
        let is_guessed = |resource: &Resource| {
            let guesses = [earlier.is_guess(*resource), later.is_guess(*resource)];
            guesses.contains(&Some(true)) && !guesses.contains(&Some(false))
        };
        let guessed = [Resource::Disk, Resource::Memory].into_iter().filter(is_guessed).collect();
        *self = Self {
            cpu_limit: later.cpu_limit.or(earlier.cpu_limit),
            memory_limit: later.memory_limit.or(earlier.memory_limit),
            disk_limit: later.disk_limit.or(earlier.disk_limit),
            pids_limit: later.pids_limit.or(earlier.pids_limit),
            zombies: later.zombies.or(earlier.zombies),
            wanted_memory_bytes: later.wanted_memory_bytes.max(earlier.wanted_memory_bytes),
            file_system: later.file_system.or(earlier.file_system),
            is_file_lock: later.is_file_lock || earlier.is_file_lock,
            threads: later.threads.or(earlier.threads),
            disk: later.disk.or(earlier.disk),
            refault_share: later.refault_share.or(earlier.refault_share),
            culprit_memory_bytes: later.culprit_memory_bytes.or(earlier.culprit_memory_bytes),
            interrupted_cpus,
            softirq: later.softirq.or(earlier.softirq),
            stack: if later.stack.is_empty() { earlier.stack } else { later.stack },
            blocked_ns: earlier.blocked_ns.saturating_add(later.blocked_ns),
            guessed,
            look_age_ns: earlier.look_age_ns.or(later.look_age_ns),
            wait_under_steal_ns: earlier
                .wait_under_steal_ns
                .saturating_add(later.wait_under_steal_ns),
        };
    }

    /// Whether the culprit for the disk or for memory is a guess.
    /// `None` if nothing was found about that resource.
    fn is_guess(&self, resource: Resource) -> Option<bool> {
        let has_evidence = match resource {
            Resource::Disk => self.disk.is_some(),
            _ => self.culprit_memory_bytes.is_some(),
        };
        has_evidence.then(|| self.guessed.contains(&resource))
    }
}

pub(crate) fn is_zero(ns: &u64) -> bool {
    *ns == 0
}

impl<W> Relation<W> {
    /// The same relation with its workload in another form, such as its number in a recording.
    pub fn with<T>(&self, workload: T) -> Relation<T> {
        Relation { kind: self.kind, workload, ns: self.ns, count: self.count }
    }
}
