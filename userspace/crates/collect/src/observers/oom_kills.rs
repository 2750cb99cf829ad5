//! Notes the memory limit at which a workload was killed. Its cgroup is often gone before any file
//! can be read, so this rests on what the kernel knew at the kill.

use std::collections::HashMap;

use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{Key, Limit, Row};

use super::workload_of;
use crate::sources::cgroupfs::MemoryFiles;
use crate::workload::Tree;

/// A cgroup's own limit is taken to have caused a kill if its peak usage came to this many tenths of it.
const REACHED_TENTHS: u64 = 9;

pub struct OomKills {
    files: MemoryFiles,
    /// The limits at which workloads have been killed in this interval.
    limits: HashMap<Key, Limit>,
}

impl OomKills {
    pub fn new(files: MemoryFiles) -> Self {
        Self { files, limits: HashMap::new() }
    }

    /// Takes in a sum of the kind [`SumKey::KILLED_AT`].
    pub fn observe(&mut self, tree: &Tree, sum: SumKey) {
        let Some(Key::Cgroup(path)) = workload_of(tree, sum.cgroup) else { return };
        let [limit_pages, peak_pages] = sum.words;
        let was_reached = limit_pages != 0 && peak_pages >= limit_pages / 10 * REACHED_TENTHS;
        if was_reached && let Some(limit) = self.files.hard_limit_of_pages(&path, limit_pages) {
            self.limits.insert(Key::Cgroup(path), limit);
        }
    }

    /// Gives a row the limit at which its workload was killed, unless a look has found one already.
    pub fn explain(&mut self, row: &mut Row) {
        if let Some(limit) = self.limits.remove(&row.workload.key) {
            row.details.findings_mut().memory_limit.get_or_insert(limit);
        }
    }

    pub fn end_interval(&mut self) {
        self.limits.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use cgmeter_abi::CgroupId;
    use cgmeter_testing::sample;

    use super::*;
    use crate::sources::cgroupfs::CgroupFs;
    use crate::sources::fake_tree;

    /// The limit that is named, in pages, after a kill with this limit and peak.
    fn named_limit(words: [u64; 2]) -> Option<u64> {
        let mut kills = OomKills::new(CgroupFs::at(Path::new(""), false).memory);
        let sum = SumKey { words, ..SumKey::new(CgroupId(2), SumKey::KILLED_AT) };
        kills.observe(&fake_tree(&["/a"], None), sum);
        let mut row = sample::row(sample::cgroup("/a"), &[]);
        kills.explain(&mut row);
        let limit = row.details.findings_mut().memory_limit.take()?;
        Some(limit.amount as u64 / rustix::param::page_size() as u64)
    }

    #[test]
    fn a_limit_is_named_for_a_kill_only_if_the_usage_came_near_it() {
        assert_eq!([[100, 90], [100, 89], [0, 50]].map(named_limit), [Some(100), None, None]);
    }
}
