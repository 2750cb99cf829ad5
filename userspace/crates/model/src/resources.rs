//! What was seen of the things that workloads share: who lost time on which, and who used it.
//!
//! These are observations. Who is to blame is for `cgmeter-diagnose` to say, when they are read.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Limit, Workload};

/// One instance of a resource, such as the disk `vda`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceId {
    /// One of the constants below. It is a name, so that a new kind needs no new format.
    pub kind: Cow<'static, str>,
    /// It is empty if it was not seen which one it was.
    pub instance: String,
}

impl ResourceId {
    /// Named as in `/proc/diskstats`. A user's amount is the time that its requests were in flight.
    /// The losses of this kind are all of a row's sleeps in `iowait`, wherever they were found.
    pub const DISK: &str = "disk";
    /// A limit on requests to the disk that the instance names. Its one user is the workload that it
    /// applies to. As the place of a sleep, the instance is `io.latency`, `io.cost` or empty.
    pub const DISK_LIMIT: &str = "disk_limit";
    /// The memory under a cgroup's limit, or for `/` the host's. A user's amount is in bytes.
    pub const MEMORY: &str = "memory";
    /// Only a loss has this kind. It counts the processes that the OOM killer ended.
    pub const OOM_KILL: &str = "oom_kill";
    /// Only a loss has this kind. It is uninterruptible sleep for which the kernel gave no reason.
    pub const KERNEL: &str = "kernel";
    /// A CPU quota that ran out, by its cgroup. A user's amount is its CPU time.
    pub const QUOTA: &str = "quota";
    /// A lock on the file that `/proc/locks` names so. Its user is the holder.
    pub const FILE_LOCK: &str = "file_lock";
    /// A file system that is served over a network or by a process, by its type, such as `nfs`.
    pub const FILE_SYSTEM: &str = "file_system";
    /// The tasks under a `pids.max`. The instance is the cgroup that has that limit.
    pub const PIDS: &str = "pids";

    pub fn new(kind: &'static str, instance: impl Into<String>) -> Self {
        Self { kind: kind.into(), instance: instance.into() }
    }
}

/// What a workload lost on one resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loss {
    pub on: ResourceId,
    pub ns: u64,
    /// How many times it waited, or was refused.
    pub count: u64,
    /// For how long this was watched, if not for all of the row's span.
    pub observed_ns: Option<u64>,
    /// What the kernel stacks showed these sleeps to be for, if they did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_in: Option<ResourceId>,
    /// The look that stands for this time. The interval's resources with that number are what it saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub look: Option<u32>,
}

/// Who used one resource, in one interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceUse<W = Arc<Workload>> {
    pub id: ResourceId,
    /// For how long it was watched, if not for all of the interval.
    #[serde(default)]
    pub observed_ns: Option<u64>,
    #[serde(default)]
    pub limit: Option<Limit>,
    /// How long a request took on average.
    #[serde(default)]
    pub latency_ns: Option<u64>,
    /// The heaviest comes first.
    pub users: Vec<Use<W>>,
    /// Which of the interval's looks saw this. A look can be from an earlier interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub look: Option<u32>,
    /// What all used together, named or not. Under a limit on a rate, it is the count that is limited.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used: Option<u64>,
    /// The number of a disk, or of the device that a limit is set on, such as `8:16`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryState>,
    /// How many of the tasks under a `pids.max` have exited, and have not been reaped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zombies: Option<u64>,
}

/// The memory under one limit, or the host's. What the host has in use is what is not `MemAvailable`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryState {
    pub capacity_bytes: u64,
    pub peak_bytes: Option<u64>,
    pub swapped_bytes: Option<u64>,
    /// How often a task had to reclaim for want of this memory, while it was watched.
    pub reclaims: Option<u64>,
    /// How often the limit has ever called the OOM killer. Only cgroup v2 counts that.
    pub ooms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Use<W = Arc<Workload>> {
    pub party: Party<W>,
    /// In the unit of the resource's kind, such as tasks, or nanoseconds in flight.
    pub amount: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<DiskTraffic>,
}

/// What one party asked of a disk during a look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskTraffic {
    pub requests: u64,
    pub bytes: u64,
    /// What it sent to a device that is built on the disk, and that did not reach the disk under its
    /// name. dm-crypt and RAID 5 make requests of their own for such bytes.
    pub stacked_bytes: u64,
    /// How long it was stalled meanwhile. This and the next are known only for a stalled workload.
    pub stalled_ns: Option<u64>,
    /// The evicted pages that it read back.
    pub refault_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Party<W = Arc<Workload>> {
    Workload(W),
    /// Workloads that are not named, as they were left out or were too many.
    Others,
    /// The kernel itself, or an owner that it does not show.
    Unknown,
}

impl Loss {
    /// Adds this to the loss on the same resource, or else to the list.
    pub fn add_to(&self, losses: &mut Vec<Self>) {
        let is_same = |known: &&mut Self| {
            known.on == self.on && known.found_in == self.found_in && known.look == self.look
        };
        let Some(known) = losses.iter_mut().find(is_same) else {
            return losses.push(self.clone());
        };
        known.ns = known.ns.saturating_add(self.ns);
        known.count = known.count.saturating_add(self.count);
        known.observed_ns =
            known.observed_ns.zip(self.observed_ns).map(|(sum, more)| sum.saturating_add(more));
    }
}

impl<W> Use<W> {
    pub fn new(party: Party<W>, amount: u64) -> Self {
        Self { party, amount, traffic: None }
    }
}

impl Use {
    pub fn workload(&self) -> Option<&Arc<Workload>> {
        match &self.party {
            Party::Workload(workload) => Some(workload),
            Party::Others | Party::Unknown => None,
        }
    }
}

impl<W> ResourceUse<W> {
    /// A resource of which nothing is known yet.
    pub fn new(id: ResourceId) -> Self {
        Self {
            id,
            observed_ns: None,
            limit: None,
            latency_ns: None,
            users: Vec::new(),
            look: None,
            used: None,
            device: None,
            memory: None,
            zombies: None,
        }
    }

    /// The same with each workload in another form, such as its number in a recording. `None` if
    /// `convert` fails for any of them.
    pub fn with<T>(&self, mut convert: impl FnMut(&W) -> Option<T>) -> Option<ResourceUse<T>> {
        let mut is_whole = true;
        let converted = self.naming(|workload| {
            let converted = convert(workload);
            is_whole &= converted.is_some();
            converted
        });
        is_whole.then_some(converted)
    }

    /// Like [`with`](Self::with), but a workload for which `convert` fails becomes [`Party::Others`].
    pub fn naming<T>(&self, mut convert: impl FnMut(&W) -> Option<T>) -> ResourceUse<T> {
        let mut users = Vec::with_capacity(self.users.len());
        for Use { party, amount, traffic } in &self.users {
            let party = match party {
                Party::Workload(workload) => {
                    convert(workload).map_or(Party::Others, Party::Workload)
                }
                Party::Others => Party::Others,
                Party::Unknown => Party::Unknown,
            };
            users.push(Use { party, amount: *amount, traffic: *traffic });
        }
        ResourceUse {
            id: self.id.clone(),
            observed_ns: self.observed_ns,
            limit: self.limit.clone(),
            latency_ns: self.latency_ns,
            users,
            look: self.look,
            used: self.used,
            device: self.device.clone(),
            memory: self.memory,
            zombies: self.zombies,
        }
    }
}
