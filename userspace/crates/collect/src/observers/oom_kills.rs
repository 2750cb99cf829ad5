//! Notes the state of memory just after a workload was killed, with no need of a closer look. Its
//! cgroup is often gone before any file can be read, so its own limit is what the kernel knew at the kill.

use std::cmp::Reverse;
use std::collections::HashMap;

use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{Field, Key, Loss, MemoryState, Party, ResourceId, Row, Use};

use super::included;
use super::memory_scopes::{self, Holders};
use crate::accounting::stalls::{SeenResource, SeenResources, Snapshot};
use crate::sources::cgroupfs::{MemoryFiles, MemoryLimit, UNLIMITED_BYTES, pages_to_bytes};
use crate::sources::host_memory::HostPaging;
use crate::workload::Tree;

/// The most workloads whose kills are kept at once.
const MOST_VICTIMS: usize = 64;

/// How long a kill is kept for a row that comes late, as one does that waits for its name.
const KEPT_NS: u64 = 60_000_000_000;

/// Kills within this time of each other share one search for the holders of memory.
const HOLDERS_VALID_NS: u64 = 1_000_000_000;

pub struct OomKills {
    files: MemoryFiles,
    /// For each workload, when its first kill that no row has yet was seen, and the memory then.
    kills: HashMap<Key, (u64, Snapshot)>,
    holders: Holders,
    holders_mono_ns: u64,
    /// The host's totals as the last interval and this one began. A kill can be seen an interval
    /// after the reclaim that led to it.
    paging: [HostPaging; 2],
}

impl OomKills {
    pub fn new(files: MemoryFiles) -> Self {
        Self {
            files,
            kills: HashMap::new(),
            holders: Holders::default(),
            holders_mono_ns: 0,
            paging: [HostPaging::read(); 2],
        }
    }

    /// Takes in a sum of the kind [`SumKey::KILLED_AT`].
    pub fn observe(&mut self, tree: &Tree, sum: SumKey, now_ns: u64) {
        let Some(victim) = included(tree, sum.cgroup).map(|cgroup| &cgroup.pending) else { return };
        if self.kills.len() >= MOST_VICTIMS || self.kills.contains_key(&victim.key()) {
            return;
        }
        if now_ns.saturating_sub(self.holders_mono_ns) > HOLDERS_VALID_NS {
            self.holders = Holders::default();
            self.holders_mono_ns = now_ns;
        }
        let [limit_pages, peak_pages] = sum.words;
        let peak_bytes = (peak_pages != 0).then(|| pages_to_bytes(peak_pages));
        let mut limits = self.files.limits(&victim.path, true);
        let capacity_bytes = pages_to_bytes(limit_pages);
        match limits.iter_mut().find(|known| known.state.capacity_bytes == capacity_bytes) {
            // Linux 5.15 has no file for the peak.
            Some(known) => known.state.peak_bytes = known.state.peak_bytes.max(peak_bytes),
            None if (1..UNLIMITED_BYTES).contains(&capacity_bytes) => {
                let state = MemoryState { capacity_bytes, peak_bytes, ..MemoryState::default() };
                let limit = self.files.hard_limit_of_pages(&victim.path, limit_pages);
                limits.retain(|known| known.limit.cgroup != victim.path);
                limits.splice(..0, limit.map(|limit| MemoryLimit { limit, used_bytes: 0, state }));
            }
            None => {}
        }

        let mut scopes: Vec<SeenResource> = Vec::new();
        for mut limit in limits {
            // The file's count is for the cgroup's whole life.
            limit.state.reclaims = None;
            scopes.push(memory_scopes::under_limit(limit));
        }
        scopes.extend(memory_scopes::of_host(HostPaging::read().since(self.paging[0]).reclaims));
        for scope in &mut scopes {
            self.holders.add_to(scope, &victim.path, tree, &self.files);
            // The kill has freed the victim's memory, so its peak stands for what it held.
            if let Some(peak_bytes) = peak_bytes.filter(|_| !scope.users.is_empty()) {
                if let Some(position) = memory_scopes::user_of(scope, &victim.path) {
                    scope.users.remove(position);
                }
                scope.users.push(Use::new(Party::Workload(victim.clone()), peak_bytes));
                scope.users.sort_by_key(|user| Reverse(user.amount));
            }
        }
        self.kills.insert(victim.key(), (now_ns, scopes.into()));
    }

    pub fn add_loss(&mut self, row: &mut Row, resources: &mut SeenResources) {
        let count = row.usage.or_zero(Field::OomKills);
        if count != 0
            && let Some((_, scopes)) = self.kills.remove(&row.workload.key)
        {
            let on = ResourceId::new(ResourceId::OOM_KILL, "");
            let look = Some(resources.add_look(&scopes));
            row.details.losses.push(Loss { on, count, look, ..Loss::default() });
        }
    }

    pub fn end_interval(&mut self, now_ns: u64) {
        self.kills.retain(|_, (at_ns, _)| now_ns.saturating_sub(*at_ns) < KEPT_NS);
        self.holders = Holders::default();
        self.paging = [self.paging[1], HostPaging::read()];
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_abi::CgroupId;
    use cgmeter_testing::sample;

    use super::*;
    use crate::sources::cgroupfs::CgroupFs;
    use crate::sources::{fake_tree, write_files};

    #[test]
    fn a_kill_keeps_the_limits_and_the_holders_though_its_cgroup_is_gone() {
        let dir = tempfile::tempdir().unwrap();
        let bytes = |pages| pages_to_bytes(pages).to_string();
        let files = [
            ("pod/memory.max", &*bytes(100)),
            ("pod/memory.current", &bytes(80)),
            ("pod/hog/memory.current", &bytes(75)),
        ];
        write_files(dir.path(), &files);
        let mut kills = OomKills::new(CgroupFs::at(dir.path(), false).memory);
        let sum = SumKey { words: [50, 20], ..SumKey::new(CgroupId(3), SumKey::KILLED_AT) };
        kills.observe(&fake_tree(&["/pod", "/pod/app", "/pod/hog"], None), sum, 0);
        // Its row comes an interval late.
        kills.end_interval(1);
        let mut row = sample::row(sample::cgroup("/pod/app"), &[(Field::OomKills, 2)]);
        let mut resources = SeenResources::new(0);
        kills.add_loss(&mut row, &mut resources);

        assert_eq!(row.details.lost_on(ResourceId::OOM_KILL), (0, 2));
        let [own, pod, host] = &resources.finish()[..] else { panic!("not three scopes") };
        assert_eq!([own, pod, host].map(|scope| &*scope.id.instance), ["/pod/app", "/pod", "/"]);
        assert_eq!(own.memory.unwrap().peak_bytes, Some(pages_to_bytes(20)));
        let pages =
            |user: &Use| (user.workload().unwrap().name.clone(), user.amount / pages_to_bytes(1));
        let holders = Vec::from_iter(pod.users.iter().map(pages));
        assert_eq!(holders, [("hog".to_owned(), 75), ("app".to_owned(), 20)]);
    }
}
