//! Reads what the cgroup files say of a stalled workload during a look: the limits that it is at,
//! its refaults, and who holds the memory.

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, Key, Limit, seconds};

use super::Window;
use crate::accounting::stalls::{Circumstances, Episodes};
use crate::probe::mono_ns;
use crate::sources::cgroupfs::{CgroupFs, DiskLimit, MemoryLimit};
use crate::workload::{PendingWorkload, Tree};

/// A workload is at a limit once it uses this share of it.
const AT_DISK_LIMIT: f64 = 0.7;
const AT_MEMORY_LIMIT: f64 = 0.85;

/// Reclaim can overshoot and leave a workload well under its limit. So if the host has memory to spare,
/// and only a limit can explain the reclaim, this share of one is enough.
const NEAR_MEMORY_LIMIT: f64 = 0.4;

/// A host has memory to spare if over one part in this many is free.
const SPARE_MEMORY_PART: u64 = 8;

/// The shortest time over which a rate is taken. Over less, one request would seem to be a high rate.
const SHORTEST_RATE_S: f64 = 0.2;

/// Below this share of a workload's disk traffic, refaults are not what it waits for.
const LEAST_REFAULTS: f64 = 0.25;

/// A workload's running totals when the look first found it stalled.
pub struct Baseline {
    mono_ns: u64,
    refaulted_bytes: Option<u64>,
    request_bytes: u64,
    disk_limits: Vec<DiskLimit>,
}

/// A workload, and the bytes of memory that are charged to it.
type MemoryUser = (Arc<PendingWorkload>, u64);

/// One round of reading the stalled workloads' files.
pub struct Survey<'a> {
    tree: &'a Tree,
    cgroupfs: &'a CgroupFs,
    window: &'a Window,
    /// For each cgroup that has been asked about, the workload below it with the most memory.
    largest_below: HashMap<CgroupPath, Option<MemoryUser>>,
}

impl Window {
    /// Reads a workload's running totals, unless this look has done so already.
    pub(super) fn take_baseline(&mut self, key: Key, cgroupfs: &CgroupFs) {
        let Key::Cgroup(path) = key.clone() else { return };
        self.baselines.entry(key).or_insert_with_key(|key| Baseline {
            mono_ns: mono_ns(),
            refaulted_bytes: cgroupfs.memory.refaulted_bytes(&path),
            request_bytes: self.observed.bytes_of(key),
            disk_limits: cgroupfs.io.limits(&path),
        });
    }
}

impl Baseline {
    /// The disk limit that the workload has come closest to since the baseline, if it is at that limit.
    pub fn reached_disk_limit(&self, path: &CgroupPath, cgroupfs: &CgroupFs) -> Option<Limit> {
        if self.disk_limits.is_empty() {
            return None;
        }
        let elapsed_s = seconds(mono_ns() - self.mono_ns).max(SHORTEST_RATE_S);
        let with_used_share = |now: DiskLimit| {
            let before = self
                .disk_limits
                .iter()
                .find(|before| before.limit == now.limit && before.device == now.device)?;
            let rate = now.total.saturating_sub(before.total) as f64 / elapsed_s;
            Some((rate / now.limit.amount, now.limit))
        };
        let limits = cgroupfs.io.limits(path).into_iter().filter_map(with_used_share);
        let (used_share, limit) = limits.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
        if used_share >= AT_DISK_LIMIT { Some(limit) } else { None }
    }
}

impl<'a> Survey<'a> {
    pub(super) fn new(tree: &'a Tree, cgroupfs: &'a CgroupFs, window: &'a Window) -> Self {
        Self { tree, cgroupfs, window, largest_below: HashMap::new() }
    }

    pub fn circumstances(&mut self, key: &Key, episodes: &Episodes) -> Circumstances {
        let Key::Cgroup(path) = key else { return Circumstances::default() };
        let baseline = self.window.baselines.get(key);
        let refault_share = baseline.and_then(|baseline| self.refault_share(key, path, baseline));
        let disk_limit =
            baseline.and_then(|baseline| baseline.reached_disk_limit(path, self.cgroupfs));
        let [has_memory_stalls, was_killed] = episodes.memory_trouble(key);
        let is_short_of_memory = has_memory_stalls
            || refault_share.is_some()
            || self.window.observed.has_stack_for_memory(key);
        if !is_short_of_memory {
            return Circumstances { disk_limit, refault_share, memory_limit: None, largest: None };
        }

        let host = HostMemory::read();
        let host_has_room = host.free_bytes > host.total_bytes / SPARE_MEMORY_PART;
        let memory_limit = self.reached_memory_limit(path, was_killed, host_has_room);
        // The memory that ran short is that under the limit, or else the host's.
        let (scope, scope_bytes) = match &memory_limit {
            Some(limit) => (limit.cgroup.clone(), limit.amount),
            None => (CgroupPath::root(), host.total_bytes as f64),
        };
        let is_scope_full = memory_limit.is_some() || !host_has_room;
        let largest = if is_scope_full && scope != *path { self.largest_user(scope) } else { None };
        let largest =
            largest.map(|(workload, bytes)| (workload, bytes, bytes as f64 / scope_bytes));
        Circumstances { disk_limit, memory_limit, largest, refault_share }
    }

    /// The share of a workload's disk traffic since the baseline that was refaults, if it is large.
    fn refault_share(&self, key: &Key, path: &CgroupPath, baseline: &Baseline) -> Option<f64> {
        let refaulted_bytes =
            self.cgroupfs.memory.refaulted_bytes(path)?.checked_sub(baseline.refaulted_bytes?)?;
        let requested_bytes = self.window.observed.bytes_of(key) - baseline.request_bytes;
        let share = refaulted_bytes as f64 / requested_bytes as f64;
        if requested_bytes != 0 && share >= LEAST_REFAULTS { Some(share.min(1.0)) } else { None }
    }

    /// The innermost limit that has killed, or else the innermost that is full, or else the fullest
    /// that is near enough.
    fn reached_memory_limit(
        &self,
        path: &CgroupPath,
        was_killed: bool,
        host_has_room: bool,
    ) -> Option<Limit> {
        let limits = self.cgroupfs.memory.limits(path, was_killed);
        let used_share = |memory: &MemoryLimit| memory.used_bytes as f64 / memory.limit.amount;
        let killer = limits.iter().find(|memory| was_killed && memory.has_killed);
        let full = limits.iter().find(|memory| used_share(memory) >= AT_MEMORY_LIMIT);
        let near = limits
            .iter()
            .filter(|memory| host_has_room && used_share(memory) >= NEAR_MEMORY_LIMIT)
            .max_by(|a, b| used_share(a).total_cmp(&used_share(b)));
        killer.or(full).or(near).map(|memory| memory.limit.clone())
    }

    /// The workload at or below `scope` that has the most memory.
    fn largest_user(&mut self, scope: CgroupPath) -> Option<MemoryUser> {
        let largest = self.largest_below.entry(scope).or_insert_with_key(|scope| {
            // A cgroup's memory includes that of its descendants, so only innermost workloads compete.
            let below =
                self.tree.innermost_workloads().filter(|cgroup| scope.contains(&cgroup.path));
            let users = below.filter_map(|cgroup| {
                Some((cgroup.pending.clone(), self.cgroupfs.memory.used_bytes(&cgroup.path)?))
            });
            users.max_by_key(|(_, bytes)| *bytes)
        });
        largest.clone()
    }
}

struct HostMemory {
    total_bytes: u64,
    free_bytes: u64,
}

impl HostMemory {
    fn read() -> Self {
        let info = rustix::system::sysinfo();
        let unit_bytes = u64::from(info.mem_unit);
        Self { total_bytes: info.totalram * unit_bytes, free_bytes: info.freeram * unit_bytes }
    }
}
