//! Reads what the cgroup files say of a stalled workload, during a look.

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{CgroupPath, Key, Limit, rescale, seconds};

use super::{MOST_EXPLAINED, Window};
use crate::Collector;
use crate::accounting::stalls::Circumstances;
use crate::probe::mono_ns;
use crate::sources::limits::{self, DiskLimit, MemoryLimit};
use crate::workload::PendingWorkload;

/// A workload is at a limit once it uses this share of it.
const AT_DISK_LIMIT: f64 = 0.7;
const AT_MEMORY_LIMIT: f64 = 0.85;

/// Over less than this, one request would seem to be a high rate.
const SHORTEST_RATE_S: f64 = 0.2;

/// Reclaim can overshoot. So on a host with one part in this many of its memory free, which leaves only
/// a limit to explain it, this share of one will do.
const FREE_PART: u64 = 8;
const NEAR_MEMORY_LIMIT: f64 = 0.4;

/// Below this share of a workload's disk traffic, refaults are not what it waits for.
const LEAST_REFAULTS: f64 = 0.25;

/// The running totals as the look first found a workload stalled.
pub struct Baseline {
    mono_ns: u64,
    refaulted_bytes: Option<u64>,
    request_bytes: u64,
    disk_limits: Vec<DiskLimit>,
}

/// For each cgroup that has been asked about, the workload below it with the most memory.
pub type Largest = HashMap<CgroupPath, Option<(Arc<PendingWorkload>, u64)>>;

impl Collector {
    pub(super) fn take_baselines(&mut self) {
        for key in self.look.episodes.stalled().into_iter().take(MOST_EXPLAINED) {
            self.take_baseline(key);
        }
    }

    /// For a workload that was found waiting for asynchronous I/O, in a sample that stands for
    /// `sample_ns`. That is a stall on disk while it has a request in flight, or is at a limit.
    pub(super) fn charge_async_io(&mut self, id: CgroupId, sample_ns: u64, now_ns: u64) {
        let Some(path) = self.tree.get(id).map(|cgroup| cgroup.pending.path.clone()) else {
            return;
        };
        let key = Key::Cgroup(path.clone());
        self.take_baseline(key.clone());
        let Some(window) = &self.look.current else { return };
        let is_limited =
            window.baselines.get(&key).and_then(|it| self.disk_limit(&path, it)).is_some();
        let in_flight_ns =
            rescale(sample_ns, window.observed.request_ns(&key), now_ns - window.began_ns);
        if let ns @ 1.. = if is_limited { sample_ns } else { in_flight_ns.min(sample_ns) } {
            self.charge_sums(vec![(SumKey::new(id, SumKey::DISK_STALL), [ns, 0])], now_ns);
        }
    }

    fn take_baseline(&mut self, key: Key) {
        if let (Some(Window { baselines, observed, .. }), Key::Cgroup(path)) =
            (&mut self.look.current, key.clone())
        {
            baselines.entry(key).or_insert_with_key(|key| Baseline {
                mono_ns: mono_ns(),
                refaulted_bytes: self.limits.refaulted_bytes(&path),
                request_bytes: observed.bytes_of(key),
                disk_limits: self.limits.disk(&path),
            });
        }
    }

    pub(super) fn circumstances(
        &self,
        key: &Key,
        window: &Window,
        largest: &mut Largest,
    ) -> Circumstances {
        let Key::Cgroup(path) = key else { return Circumstances::default() };
        let baseline = window.baselines.get(key);
        let refault_share = baseline.and_then(|it| {
            let refaulted = self.limits.refaulted_bytes(path)?.checked_sub(it.refaulted_bytes?)?;
            let requested = window.observed.bytes_of(key) - it.request_bytes;
            let share = refaulted as f64 / requested as f64;
            (requested != 0 && share >= LEAST_REFAULTS).then_some(share.min(1.0))
        });
        let disk_limit = baseline.and_then(|it| self.disk_limit(path, it));
        let [is_short, was_killed] = self.look.episodes.memory_trouble(key);
        let is_short =
            is_short || refault_share.is_some() || window.observed.has_stack_for_memory(key);
        let (host_bytes, free_bytes) = limits::host_memory_bytes();
        let host_has_room = free_bytes > host_bytes / FREE_PART;
        let memory_limit =
            is_short.then(|| self.memory_limit(path, was_killed, host_has_room)).flatten();
        let (scope, all_bytes) = match &memory_limit {
            Some(limit) => (limit.cgroup.clone(), limit.amount),
            None => (CgroupPath::root(), host_bytes as f64),
        };
        let is_shared = is_short && scope != *path && (memory_limit.is_some() || !host_has_room);
        let largest = is_shared
            .then(|| largest.entry(scope).or_insert_with_key(|it| self.largest_below(it)).clone());
        let largest = largest.flatten().map(|(it, bytes)| (it, bytes, bytes as f64 / all_bytes));
        Circumstances { disk_limit, memory_limit, largest, refault_share }
    }

    fn disk_limit(&self, path: &CgroupPath, baseline: &Baseline) -> Option<Limit> {
        let elapsed_s = seconds(mono_ns() - baseline.mono_ns).max(SHORTEST_RATE_S);
        let fullness = |now: DiskLimit| {
            let before = baseline
                .disk_limits
                .iter()
                .find(|it| (&it.limit, &it.device) == (&now.limit, &now.device))?;
            Some((
                now.total.saturating_sub(before.total) as f64 / elapsed_s / now.limit.amount,
                now.limit,
            ))
        };
        let limits =
            if baseline.disk_limits.is_empty() { Vec::new() } else { self.limits.disk(path) };
        let fullest = limits.into_iter().filter_map(fullness).max_by(|a, b| a.0.total_cmp(&b.0));
        fullest.filter(|(share, _)| *share >= AT_DISK_LIMIT).map(|(_, limit)| limit)
    }

    /// The innermost that is full, or that has killed.
    fn memory_limit(
        &self,
        path: &CgroupPath,
        was_killed: bool,
        host_has_room: bool,
    ) -> Option<Limit> {
        let limits = self.limits.memory(path, was_killed);
        let fullness = |it: &MemoryLimit| it.used_bytes as f64 / it.limit.amount;
        let killer = limits.iter().find(|it| was_killed && it.has_killed);
        let full = limits.iter().find(|it| fullness(it) >= AT_MEMORY_LIMIT);
        let near = limits.iter().filter(|it| host_has_room && fullness(it) >= NEAR_MEMORY_LIMIT);
        let near = near.max_by(|a, b| fullness(a).total_cmp(&fullness(b)));
        killer.or(full).or(near).map(|it| it.limit.clone())
    }

    fn largest_below(&self, top: &CgroupPath) -> Option<(Arc<PendingWorkload>, u64)> {
        // A cgroup's memory includes that of its descendants, so one that holds other workloads is none.
        let below = self.tree.innermost_workloads().filter(|it| top.contains(&it.path));
        let sizes =
            below.filter_map(|it| Some((it.pending.clone(), self.limits.memory_bytes(&it.path)?)));
        sizes.max_by_key(|(_, bytes)| *bytes)
    }
}
