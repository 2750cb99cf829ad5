//! Reads the memory that a workload draws on, which is that under each limit above it and the
//! host's, and who holds it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, MemoryState, Party, ResourceId, Use};

use crate::accounting::stalls::SeenResource;
use crate::sources::cgroupfs::{MemoryFiles, MemoryLimit};
use crate::sources::host_memory::HostMemory;
use crate::workload::{PendingWorkload, Tree};

/// The most holders that are named for one scope, besides the workload that was short.
const MOST_HOLDERS: usize = 4;

/// Finding the holders takes a read for each workload. That is spent on a scope that has had no
/// reclaim only if over this many tenths of it are in use.
const WORTH_READING_TENTHS: u64 = 8;

/// Remembers the holders of each scope, so that many victims cost one search.
#[derive(Default)]
pub struct Holders(HashMap<CgroupPath, Vec<(Arc<PendingWorkload>, u64)>>);

pub fn under_limit(MemoryLimit { limit, used_bytes, state }: MemoryLimit) -> SeenResource {
    let scope = SeenResource::new(ResourceId::new(ResourceId::MEMORY, limit.cgroup.to_string()));
    SeenResource { limit: Some(limit), used: Some(used_bytes), memory: Some(state), ..scope }
}

/// `reclaims` is how many the host has had while it was watched.
pub fn of_host(reclaims: Option<u64>) -> Option<SeenResource> {
    let HostMemory { total_bytes, available_bytes } = HostMemory::read()?;
    Some(SeenResource {
        used: Some(total_bytes.saturating_sub(available_bytes)),
        memory: Some(MemoryState {
            capacity_bytes: total_bytes,
            reclaims,
            ..MemoryState::default()
        }),
        ..SeenResource::new(ResourceId::new(ResourceId::MEMORY, "/"))
    })
}

impl Holders {
    /// Names the largest holders of a scope, and `victim`, if any workload could hold most of it.
    pub fn add_to(
        &mut self,
        scope: &mut SeenResource,
        victim: &CgroupPath,
        tree: &Tree,
        files: &MemoryFiles,
    ) {
        let Some((used_bytes, state)) = scope.used.zip(scope.memory) else { return };
        let cgroup =
            scope.limit.as_ref().map_or_else(CgroupPath::root, |limit| limit.cgroup.clone());
        let is_half_full = used_bytes >= state.capacity_bytes / 2;
        let is_at_ease = state.reclaims == Some(0)
            && used_bytes < state.capacity_bytes / 10 * WORTH_READING_TENTHS;
        if cgroup == *victim || !is_half_full || is_at_ease {
            return;
        }
        let holders = self.0.entry(cgroup).or_insert_with_key(|cgroup| {
            // A cgroup's memory includes that of its descendants, so only innermost workloads count.
            let below = tree.innermost_workloads().filter(|inner| cgroup.contains(&inner.path));
            let sizes = below
                .filter_map(|inner| Some((inner.pending.clone(), files.used_bytes(&inner.path)?)));
            let mut holders = Vec::from_iter(sizes);
            holders.sort_by_key(|(_, bytes)| Reverse(*bytes));
            holders
        });
        for (rank, (holder, bytes)) in holders.iter().enumerate() {
            if (rank < MOST_HOLDERS || holder.path == *victim)
                && user_of(scope, &holder.path).is_none()
            {
                scope.users.push(Use::new(Party::Workload(holder.clone()), *bytes));
            }
        }
        scope.users.sort_by_key(|user| Reverse(user.amount));
    }
}

/// The position of a workload among a scope's users.
pub fn user_of(scope: &SeenResource, path: &CgroupPath) -> Option<usize> {
    let is_it = |user: &Use<Arc<PendingWorkload>>| matches!(&user.party, Party::Workload(workload) if workload.path == *path);
    scope.users.iter().position(is_it)
}
