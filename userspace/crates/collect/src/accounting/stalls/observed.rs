//! What one closer look has seen.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cgmeter_model::{Findings, Key, Resource, ResourceId};

use crate::workload::PendingWorkload;

/// The kernel's names for the softirqs, by number.
const SOFTIRQS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

/// Parts of the names of functions that show what a sleep is for, where its flags do not: with PSI
/// off, or behind a file system's journal.
const MEMORY_FUNCTIONS: [&str; 7] = [
    "mem_cgroup_handle_over_high",
    "mem_cgroup_oom",
    "try_charge",
    "reclaim_throttle",
    "throttle_direct_reclaim",
    "try_to_free_",
    "alloc_pages_slowpath",
];
const DISK_FUNCTIONS: [&str; 13] = [
    "jbd2_",
    "wait_transaction_",
    "xlog_",
    "xfs_log_force",
    "xfs_buf_iowait",
    "btrfs_commit_transaction",
    "btrfs_sync_",
    "btrfs_start_ordered_extent",
    "balance_dirty_pages",
    "wb_wait_for_completion",
    "submit_bio",
    "fsync",
    "fdatasync",
];

/// The functions in which a controller holds a request back, and its name. Both controllers use the
/// last one, to delay a task that has run up a debt.
const CONTROLLER_FUNCTIONS: [(&str, &str); 3] = [
    ("blkcg_iolatency_throttle", "io.latency"),
    ("ioc_rqos_throttle", "io.cost"),
    ("blkcg_maybe_throttle_", ""),
];

/// The beginnings of the names of the functions of file systems that are on no local disk, and their types.
const REMOTE_FILE_SYSTEMS: [(&str, &str); 13] = [
    ("nfs_", "nfs"),
    ("nfs3_", "nfs"),
    ("nfs4_", "nfs"),
    ("rpc_", "nfs"),
    ("fuse_", "fuse"),
    ("cifs_", "cifs"),
    ("smb2_", "cifs"),
    ("ceph_", "ceph"),
    ("v9fs_", "9p"),
    ("p9_", "9p"),
    ("afs_", "afs"),
    ("ll_file_", "lustre"),
    ("ptlrpc_", "lustre"),
];

/// The same for the few interruptible sleeps that are no part of waiting for work.
const FILE_LOCK_FUNCTIONS: [&str; 5] =
    ["lock_inode_wait", "do_lock_file_wait", "fcntl_setlk", "sys_flock", "__break_lease"];
const FUSE_FUNCTIONS: [&str; 2] = ["request_wait_answer", "fuse_simple_request"];
const ASYNC_IO_FUNCTIONS: [&str; 2] = ["io_getevents", "io_cqring_wait"];

#[derive(Default)]
pub struct Observed {
    /// The workloads that the keys below stand for. `Unattributed` and `Overflow` have none.
    pub workloads: HashMap<Key, Arc<PendingWorkload>>,
    /// By the disk's name.
    pub disks: BTreeMap<String, HashMap<Key, Requests>>,
    /// How often each workload was found with each stack, in a stall of the kind `disk` or `kernel`.
    pub stacks: HashMap<Key, BTreeMap<(Resource, Vec<String>), u64>>,
    pub softirqs: Softirqs,
    /// How long each workload has been stalled on a disk or in the kernel.
    pub stalled_ns: HashMap<Key, u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Requests {
    /// The sum of their times in flight.
    pub ns: u64,
    pub count: u64,
    pub bytes: u64,
}

#[derive(Clone, Default)]
pub struct Softirqs {
    /// By CPU and number, without what tasks caused themselves.
    by_cpu: BTreeMap<(u32, u32), u64>,
    /// All that ran in each workload's tasks, and the part that they caused themselves.
    by_workload: HashMap<Key, [u64; 2]>,
}

/// An interruptible sleep that holds a task back.
#[derive(Clone, Copy, PartialEq)]
pub enum Blocked {
    FileLock,
    Fuse,
    /// Only if the workload has requests in flight. An idle server can wait here too.
    AsyncIo,
}

impl Observed {
    /// The sum of the times in flight of a workload's requests.
    pub fn request_ns(&self, key: &Key) -> u64 {
        self.disks.values().filter_map(|users| users.get(key)).map(|it| it.ns).sum()
    }

    pub fn bytes_of(&self, key: &Key) -> u64 {
        self.disks.values().filter_map(|users| users.get(key)).map(|it| it.bytes).sum()
    }
}

impl Softirqs {
    pub fn add_on_cpu(&mut self, cpu: u32, number: u32, ns: u64) {
        *self.by_cpu.entry((cpu, number)).or_default() += ns;
    }

    pub fn add(&mut self, key: Key, [ns, own_ns]: [u64; 2]) {
        let sums = self.by_workload.entry(key).or_default();
        *sums = [sums[0] + ns, sums[1] + own_ns];
    }

    pub fn own_share(&self, key: &Key) -> f64 {
        self.by_workload.get(key).map_or(0.0, |[ns, own_ns]| *own_ns as f64 / (*ns).max(1) as f64)
    }

    /// Names the busiest on the CPUs that `findings` has, unless it had under 2% of `looked_ns`. The
    /// time then went to interrupts' own handlers.
    pub fn name_busiest(&self, findings: &mut Findings, looked_ns: u64) {
        let on_cpus = |number| {
            findings.interrupted_cpus.iter().filter_map(move |cpu| self.by_cpu.get(&(*cpu, number)))
        };
        let times = (0..).zip(SOFTIRQS).map(|(number, name)| (on_cpus(number).sum::<u64>(), name));
        let busiest = times.max().filter(|(ns, _)| *ns > looked_ns / 50);
        findings.softirq = busiest.map(|(_, name)| name.to_owned());
    }
}

impl Blocked {
    pub fn of(stack: &[String]) -> Option<Self> {
        let kinds: [(_, &[_]); 3] = [
            (Self::FileLock, &FILE_LOCK_FUNCTIONS),
            (Self::Fuse, &FUSE_FUNCTIONS),
            (Self::AsyncIo, &ASYNC_IO_FUNCTIONS),
        ];
        kinds.into_iter().find(|(_, functions)| has_any(stack, functions)).map(|(kind, _)| kind)
    }
}

/// What a stall with this stack is for, if the stack shows it. It does not show which disk.
pub fn place_of(stack: &[String]) -> Option<ResourceId> {
    if has_any(stack, &MEMORY_FUNCTIONS) {
        return Some(ResourceId::new(ResourceId::MEMORY, ""));
    }
    let is_in = |(function, _): &(&str, &str)| has_any(stack, &[function]);
    if let Some((_, controller)) = CONTROLLER_FUNCTIONS.into_iter().find(is_in) {
        return Some(ResourceId::new(ResourceId::DISK_LIMIT, controller));
    }
    let has_prefix = |(prefix, _): &(&str, &str)| {
        stack.iter().any(|function| function.trim_start_matches('_').starts_with(prefix))
    };
    if let Some((_, name)) = REMOTE_FILE_SYSTEMS.into_iter().find(has_prefix) {
        return Some(ResourceId::new(ResourceId::FILE_SYSTEM, name));
    }
    has_any(stack, &DISK_FUNCTIONS).then(|| ResourceId::new(ResourceId::DISK, ""))
}

fn has_any(stack: &[String], parts: &[&str]) -> bool {
    stack.iter().any(|function| parts.iter().any(|part| function.contains(part)))
}
