//! What a row knows beyond its figures: its processes, its ties to other workloads, and the evidence.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CgroupPath, Interference, Resource, Slowdown, Workload};

/// The most processes that a row names.
pub const MOST_PROCESSES: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// Known only for a long one. The histogram has to do for the others.
    pub longest_wait_ns: Option<u64>,
    /// The busiest first.
    pub processes: Vec<Process>,
    /// The longest first.
    pub relations: Vec<Relation>,
    /// Only a workload that was held back has any.
    pub findings: Option<Box<Findings>>,
    /// Only a workload whose progress has been sampled has any.
    pub interference: Option<Box<Interference>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    /// In the host's PID namespace. Those that have exited have none, and count together by name.
    pub pid: Option<u32>,
    pub comm: String,
    pub cpu_ns: u64,
    pub wait_ns: u64,
    /// The part of its CPU time under a real-time or deadline policy. It leaves out kernel threads, and
    /// what a thread did between the last reading and its exit.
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
    /// With the resource's [causes](Resource::causes), these add up to its total.
    Stall(Resource),
    /// The other used up a CPU quota that the two share.
    Quota,
    /// It slept until the other woke it. This and the next cover only the time of a closer look.
    Wakeup,
    /// It waited for a file lock that the other held.
    Lock,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// The limits that it ran into.
    pub cpu_limit: Option<Limit>,
    pub memory_limit: Option<Limit>,
    pub disk_limit: Option<Limit>,
    pub threads: Option<Threads>,
    pub disk: Option<DiskLoad>,
    /// The share of its disk traffic that only read back pages which had been evicted.
    pub refault_share: Option<f64>,
    /// The memory of the workload that is blamed for a shortage.
    pub culprit_memory_bytes: Option<u64>,
    /// The CPUs on which it lost time to interrupts, and the busiest softirq there.
    pub interrupted_cpus: Vec<u32>,
    pub softirq: Option<String>,
    /// Where it was most often found blocked, from the innermost function.
    pub stack: Vec<String>,
    /// Interruptible sleep on a file lock or the like, during a closer look. It is in no stall.
    pub blocked_ns: u64,
    /// The resources whose culprit is only the likeliest.
    pub guessed: Vec<Resource>,
    /// If the causes of its stalls were seen before the interval began, how long before.
    pub look_age_ns: Option<u64>,
    /// How much of its wait behind workloads, itself included, the hypervisor's steal could account for.
    #[serde(skip_serializing_if = "is_zero")]
    pub wait_under_steal_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// The workload's own, or one above it.
    pub cgroup: CgroupPath,
    /// Such as `memory.high`.
    pub file: String,
    pub amount: f64,
    pub unit: LimitUnit,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Threads {
    /// How many ran or waited.
    pub active: u32,
    /// The most CPUs that any of them may use.
    pub allowed_cpus: u32,
}

/// The disk that a workload waited for, during a closer look.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskLoad {
    pub name: String,
    /// The mean number of requests in flight: its own, those of all other workloads, and those that the
    /// kernel made for no cgroup, as a journal's are and some writeback is.
    pub own_in_flight: f64,
    pub others_in_flight: f64,
    pub unowned_in_flight: f64,
    /// The mean time of its own requests, if it had any.
    pub request_ns: Option<u64>,
}

impl Process {
    /// Whether `word` is its id or its name.
    pub fn is_called(&self, word: &str) -> bool {
        self.comm.as_bytes() == Self::comm_of(word)
            || self.pid.is_some_and(|pid| word.parse() == Ok(pid))
    }

    /// What the kernel keeps of a program's name.
    pub fn comm_of(name: &str) -> &[u8] {
        &name.as_bytes()[..name.len().min(15)]
    }
}

impl Details {
    pub fn related(&self, kind: RelationKind) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(move |relation| relation.kind == kind)
    }

    pub fn slowdowns(&self) -> impl Iterator<Item = &Slowdown> {
        self.interference.iter().flat_map(|it| &it.slowdowns)
    }

    pub fn add_interference(&mut self, later: &Interference) {
        match &mut self.interference {
            Some(earlier) => earlier.add(later),
            none => *none = Some(later.clone().into()),
        }
    }

    pub fn findings_mut(&mut self) -> &mut Findings {
        self.findings.get_or_insert_default()
    }

    pub fn relate(&mut self, more: Relation) {
        let is_same =
            |it: &&mut Relation| (it.kind, &it.workload.key) == (more.kind, &more.workload.key);
        match self.relations.iter_mut().find(is_same) {
            Some(it) => (it.ns, it.count) = (it.ns + more.ns, it.count + more.count),
            None => self.relations.push(more),
        }
        self.relations.sort_by_key(|relation| Reverse(relation.ns));
    }

    /// Of two findings, the later one stands. No process is dropped.
    pub fn add(&mut self, later: &Self) {
        self.longest_wait_ns = self.longest_wait_ns.max(later.longest_wait_ns);
        for more in &later.processes {
            match self.processes.iter_mut().find(|it| (it.pid, &it.comm) == (more.pid, &more.comm))
            {
                Some(it) => {
                    (it.cpu_ns, it.wait_ns) = (it.cpu_ns + more.cpu_ns, it.wait_ns + more.wait_ns);
                    it.real_time_ns += more.real_time_ns;
                }
                None => self.processes.push(more.clone()),
            }
        }
        self.processes.sort_by_key(|it| Reverse((it.cpu_ns, it.wait_ns)));
        later.relations.iter().for_each(|more| self.relate(more.clone()));
        if let Some(later) = &later.findings {
            self.findings_mut().add(later);
        }
        later.interference.iter().for_each(|later| self.add_interference(later));
    }

    /// A copy with `change` applied to every sum.
    pub fn map_sums(&self, change: impl Fn(u64) -> u64) -> Self {
        let mut details = self.clone();
        let times = details
            .processes
            .iter_mut()
            .flat_map(|it| [&mut it.cpu_ns, &mut it.wait_ns, &mut it.real_time_ns]);
        let related = details.relations.iter_mut().flat_map(|it| [&mut it.ns, &mut it.count]);
        let blocked = details
            .findings
            .iter_mut()
            .flat_map(|findings| [&mut findings.blocked_ns, &mut findings.wait_under_steal_ns]);
        let slowed = details.interference.iter_mut().flat_map(|it| {
            it.slowdowns.iter_mut().map(|it| &mut it.ns).chain([&mut it.examined_ns])
        });
        times.chain(related).chain(blocked).chain(slowed).for_each(|sum| *sum = change(*sum));
        details
    }
}

impl Findings {
    pub fn add(&mut self, later: &Self) {
        let (earlier, later) = (std::mem::take(self), later.clone());
        let mut interrupted_cpus =
            [&earlier.interrupted_cpus[..], &later.interrupted_cpus].concat();
        interrupted_cpus.sort_unstable();
        interrupted_cpus.dedup();
        // It is a guess only if nothing that bears on it is sure.
        let is_guessed = |resource: &Resource| {
            let bears_on = |it: &&Self| match resource {
                Resource::Disk => it.disk.is_some(),
                _ => it.culprit_memory_bytes.is_some(),
            };
            let mut guesses = [&earlier, &later]
                .into_iter()
                .filter(bears_on)
                .map(|it| it.guessed.contains(resource))
                .peekable();
            guesses.peek().is_some() && guesses.all(|is_guess| is_guess)
        };
        let guessed = [Resource::Disk, Resource::Memory].into_iter().filter(is_guessed).collect();
        *self = Self {
            cpu_limit: later.cpu_limit.or(earlier.cpu_limit),
            memory_limit: later.memory_limit.or(earlier.memory_limit),
            disk_limit: later.disk_limit.or(earlier.disk_limit),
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
}

fn is_zero(ns: &u64) -> bool {
    *ns == 0
}

impl<W> Relation<W> {
    /// The same, with the workload known in another way.
    pub fn with<T>(&self, workload: T) -> Relation<T> {
        Relation { kind: self.kind, workload, ns: self.ns, count: self.count }
    }
}
