//! Follows the time for which workloads are stalled on disks, on memory or in the kernel, and gives
//! each row its losses, with what a closer look has seen of them.

use std::collections::HashMap;

use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{Field, Key, Resource, Row, Span, Usage};

use super::workload_of;
use crate::accounting::stalls::{Episodes, StallRecord};
use crate::workload::Tree;

pub struct Stalls {
    /// They decide when a closer look is due, and keep its explanations.
    pub episodes: Episodes,
}

impl Stalls {
    pub fn new(now_ns: u64) -> Self {
        Self { episodes: Episodes::new(now_ns) }
    }

    /// Takes in a sum of stalls or of OOM kills, and returns what to charge to its cgroup. A sum of
    /// any other kind gives `None`.
    pub fn observe(
        &mut self,
        tree: &Tree,
        sum: SumKey,
        [amount, count]: [u64; 2],
    ) -> Option<Usage> {
        let (resource, fields): (_, &[_]) = match sum.kind {
            SumKey::DISK_STALL => (Some(Resource::Disk), &[Field::DiskStallNs]),
            SumKey::MEMORY_STALL => (Some(Resource::Memory), &[Field::MemoryStallNs]),
            SumKey::KERNEL_STALL => (Some(Resource::Kernel), &[Field::KernelStallNs]),
            // Direct reclaim is a stall that passes on the CPU.
            SumKey::RECLAIM => {
                (Some(Resource::Memory), &[Field::MemoryStallNs, Field::StalledCpuNs])
            }
            SumKey::OOM_KILLS => (None, &[Field::OomKills]),
            _ => return None,
        };
        if let Some(key) = workload_of(tree, sum.cgroup) {
            match resource {
                Some(resource) => self.episodes.add_stalls(key, resource, amount, count),
                None => self.episodes.add_kill(key),
            }
        }
        Some(fields.iter().map(|field| (*field, amount)).collect())
    }

    pub fn end_interval(&mut self, span: Span, now_ns: u64) -> HashMap<Key, StallRecord> {
        self.episodes.close(span.start_mono_ns, now_ns)
    }
}

/// Whether a row has anything to explain.
pub fn is_stalled_or_killed(row: &Row) -> bool {
    row.usage.stall_ns() != 0 || row.usage.get(Field::OomKills).is_some()
}

#[cfg(test)]
mod tests {
    use cgmeter_abi::CgroupId;

    use super::*;
    use crate::sources::fake_tree;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn every_stall_is_charged_but_only_an_included_workloads_is_followed() {
        let tree = fake_tree(&["/a", "/hidden"], None);
        let mut stalls = Stalls::new(0);
        let mut observe =
            |id, kind| stalls.observe(&tree, SumKey::new(CgroupId(id), kind), [SECOND, 1]);
        let reclaim = [(Field::MemoryStallNs, SECOND), (Field::StalledCpuNs, SECOND)];
        assert_eq!(observe(2, SumKey::RECLAIM), Some(Usage::from_iter(reclaim)));
        let disk = [(Field::DiskStallNs, SECOND)];
        assert_eq!(observe(3, SumKey::DISK_STALL), Some(Usage::from_iter(disk)));
        assert_eq!(observe(1, SumKey::REQUESTS), None);
        assert_eq!(stalls.episodes.stalled(), [Key::Cgroup("/a".into())]);
    }
}
