//! The cgroups that exist or have only just gone, by id. It does no I/O.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use cgmeter_abi::CgroupId;

use super::filter::Matched;
use super::hierarchy::ROOT;
use super::identity::{Identity, Kind};
use super::listing::{ListedCgroup, Listing};
use super::{CgroupPath, Filter, Key, PendingWorkload};

/// A cgroup that lies deeper, or whose path is longer, counts as a part of its parent. Otherwise
/// the paths of nested cgroups would take memory with the square of their number.
pub const MAX_DEPTH: usize = 256;
pub const MAX_PATH_BYTES: usize = 4096;

pub struct Tree {
    filter: Filter,
    group_by: GroupBy,
    cgroups: HashMap<CgroupId, Cgroup>,
    /// How many cgroups roll up to each path. A removed one can overlap with its successor.
    paths: HashMap<CgroupPath, u32>,
    /// The removed cgroups in order of removal, so children come before their parents.
    removed: VecDeque<CgroupId>,
    /// Containers and pods whose names have yet to be asked for.
    unnamed: Vec<Arc<PendingWorkload>>,
    /// Whether any cgroup has been past [`MAX_DEPTH`] or [`MAX_PATH_BYTES`].
    pub has_rolled_up_by_depth: bool,
}

/// By workload, what is below a container, VM, job or service rolls up to it. By pod,
/// a pod's containers do too.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum GroupBy {
    Workload,
    Cgroup,
    Pod,
}

#[derive(Clone)]
pub struct Cgroup {
    /// Past the limits on depth, it is that of the nearest ancestor within them.
    pub path: CgroupPath,
    /// How many levels below the root it is, or `MAX_DEPTH` if it is past the limits.
    depth: usize,
    pub parent: Option<CgroupId>,
    /// The workload that it rolls up to.
    pub pending: Arc<PendingWorkload>,
    /// The topmost included cgroup of that workload: itself or an ancestor.
    pub owner: CgroupId,
    /// What its path says that it is a part of, however cgroups are grouped.
    identity: Arc<Identity>,
    pub included: bool,
    matched: Matched,
    /// `None` if we did not see it being made.
    pub made_mono_ns: Option<u64>,
    pub removed_mono_ns: Option<u64>,
}

impl Cgroup {
    pub fn key(&self) -> Key {
        self.pending.key()
    }
}

impl Tree {
    pub fn new(filter: Filter) -> Self {
        Self::grouped(filter, GroupBy::Workload)
    }

    pub fn grouped(filter: Filter, group_by: GroupBy) -> Self {
        let mut tree = Self {
            filter,
            group_by,
            cgroups: HashMap::new(),
            paths: HashMap::new(),
            removed: VecDeque::new(),
            unnamed: Vec::new(),
            has_rolled_up_by_depth: false,
        };
        tree.insert(ROOT, None, CgroupPath::root(), None);
        tree
    }

    pub fn get(&self, id: CgroupId) -> Option<&Cgroup> {
        self.cgroups.get(&id)
    }

    /// The topmost cgroup of the workload that `id` rolls up to. The workload lives as long as it does.
    pub fn owner(&self, id: CgroupId) -> Option<(CgroupId, &Cgroup)> {
        let cgroup = self.get(id)?;
        // After a lost notice, a parent can be forgotten before its child.
        Some(self.get(cgroup.owner).map_or((id, cgroup), |owner| (cgroup.owner, owner)))
    }

    /// Whether any cgroup rolls up to `path`.
    pub fn has_path(&self, path: &CgroupPath) -> bool {
        self.paths.contains_key(path)
    }

    /// Whether any cgroup that has not been removed rolls up to `path`.
    pub fn has_living(&self, path: &CgroupPath) -> bool {
        let removed = self.removed.iter().filter_map(|id| self.get(*id));
        let removed = removed.filter(|cgroup| cgroup.pending.path == *path).count();
        self.paths.get(path).is_some_and(|all| *all as usize > removed)
    }

    /// The topmost cgroup of each included workload that has no other below it.
    pub fn innermost_workloads(&self) -> impl Iterator<Item = &Cgroup> {
        let owners = || {
            self.iter()
                .filter(|(id, cgroup)| cgroup.owner == *id && cgroup.removed_mono_ns.is_none())
        };
        let outer: HashSet<_> =
            owners().filter_map(|(_, cgroup)| Some(self.get(cgroup.parent?)?.owner)).collect();
        owners()
            .filter(move |(id, cgroup)| cgroup.included && !outer.contains(id))
            .map(|(_, cgroup)| cgroup)
    }

    /// The workloads that have come since the last call, and may have names to look up.
    pub fn take_awaiting_names(&mut self) -> Vec<Arc<PendingWorkload>> {
        std::mem::take(&mut self.unnamed)
    }

    pub fn iter(&self) -> impl Iterator<Item = (CgroupId, &Cgroup)> {
        self.cgroups.iter().map(|(id, cgroup)| (*id, cgroup))
    }

    pub(crate) fn len(&self) -> usize {
        self.cgroups.len()
    }

    /// Adds a cgroup unless it is known. Returns false if its parent is not.
    pub fn add(&mut self, entry: &ListedCgroup, made_mono_ns: Option<u64>) -> bool {
        if self.cgroups.contains_key(&entry.id) {
            return true;
        }
        let Some(parent) = self.get(entry.parent) else { return false };
        let path = parent.path.join(&entry.name);
        if parent.depth < MAX_DEPTH && path.as_bytes().len() <= MAX_PATH_BYTES {
            self.insert(entry.id, Some(entry.parent), path, made_mono_ns);
        } else {
            let part = Cgroup {
                parent: Some(entry.parent),
                depth: MAX_DEPTH,
                made_mono_ns,
                removed_mono_ns: None,
                ..parent.clone()
            };
            self.keep(entry.id, part);
            self.has_rolled_up_by_depth = true;
        }
        true
    }

    pub fn mark_removed(&mut self, id: CgroupId, mono_ns: u64) {
        if let Some(cgroup) = self.cgroups.get_mut(&id)
            && cgroup.removed_mono_ns.is_none()
        {
            cgroup.removed_mono_ns = Some(mono_ns);
            self.removed.push_back(id);
        }
    }

    /// Makes the tree agree with a listing of the whole hierarchy. What is known to lie below a
    /// cgroup that could not be listed is taken to be there still.
    pub fn reconcile(&mut self, listing: &Listing, now_mono_ns: u64) {
        let listed: HashSet<_> =
            listing.entries.iter().map(|entry| entry.id).chain([ROOT]).collect();
        let mut unlisted: Vec<_> =
            self.cgroups.keys().copied().filter(|id| !listed.contains(id)).collect();
        // Ids count up, so this puts parents first.
        unlisted.sort_unstable();
        let mut hidden: HashSet<_> = listing.denied.iter().copied().collect();
        let mut gone = Vec::new();
        for id in unlisted {
            let is_hidden = self.cgroups[&id].parent.is_some_and(|parent| hidden.contains(&parent));
            if is_hidden {
                hidden.insert(id);
            } else {
                gone.push(id);
            }
        }
        // Children are removed before their parents.
        for id in gone.into_iter().rev() {
            self.mark_removed(id, now_mono_ns);
        }
        for entry in &listing.entries {
            self.add(entry, None);
        }
    }

    /// The next cgroup to [`forget`](Self::forget), if it was removed by `mono_ns`.
    pub fn pop_removed(&mut self, mono_ns: u64) -> Option<CgroupId> {
        self.removed.pop_front_if(|id| self.cgroups[id].removed_mono_ns <= Some(mono_ns))
    }

    pub fn forget(&mut self, id: CgroupId) {
        if let Some(Cgroup { pending, .. }) = self.cgroups.remove(&id)
            && let Some(count @ 2..) = self.paths.remove(&pending.path)
        {
            self.paths.insert(pending.path.clone(), count - 1);
        }
    }

    fn insert(
        &mut self,
        id: CgroupId,
        parent: Option<CgroupId>,
        path: CgroupPath,
        made_mono_ns: Option<u64>,
    ) {
        let above = parent.and_then(|parent| self.cgroups.get(&parent));
        // The pattern `/` means the root alone, not everything below it.
        let inherited = match above {
            Some(above) if parent != Some(ROOT) => above.matched,
            _ => Matched::default(),
        };
        let matched = self.filter.matched(&path, inherited);
        let included = self.filter.admits(matched);

        let identity = match above.map(|above| &above.identity) {
            None => Arc::new(Identity::root()),
            Some(outer) if self.filter.split.is_match(path.as_path()) => outer.split(&path).into(),
            Some(outer) => outer.child(&path).map_or_else(|| outer.clone(), Arc::new),
        };
        let own = match (self.group_by, &identity.pod) {
            (GroupBy::Cgroup, _) => PendingWorkload::new(path.clone(), identity.clone()),
            (GroupBy::Pod, Some(pod)) if !identity.is_split => {
                PendingWorkload::new(pod.path.clone(), Arc::new(Identity::of_pod(pod)))
            }
            _ => PendingWorkload::new(identity.path.clone(), identity.clone()),
        };
        let (owner, pending) = match above {
            Some(above) if above.included && above.pending.path == own.path => {
                (above.owner, above.pending.clone())
            }
            _ => (id, Arc::new(own)),
        };

        let may_have_names = identity.container_id.is_some() || identity.pod.is_some();
        if included && owner == id && may_have_names {
            self.unnamed.push(pending.clone());
        }
        // A pod's cgroup is made before its volumes are ready, which can take minutes, and
        // its name turns up only with its sandbox.
        if let Some(above) = above
            && above.included
            && above.identity.kind == Kind::Pod
        {
            self.unnamed.push(above.pending.clone());
        }

        let cgroup = Cgroup {
            path,
            depth: above.map_or(0, |above| above.depth + 1),
            parent,
            pending,
            owner,
            identity,
            included,
            matched,
            made_mono_ns,
            removed_mono_ns: None,
        };
        self.keep(id, cgroup);
    }

    fn keep(&mut self, id: CgroupId, cgroup: Cgroup) {
        *self.paths.entry(cgroup.pending.path.clone()).or_default() += 1;
        self.cgroups.insert(id, cgroup);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(id: u64, parent: u64, name: &str) -> ListedCgroup {
        ListedCgroup { id: CgroupId(id), parent: CgroupId(parent), name: name.into() }
    }

    fn listing(entries: impl IntoIterator<Item = ListedCgroup>) -> Listing {
        Listing { entries: entries.into_iter().collect(), denied: Vec::new() }
    }

    /// Which of `/`, `/a`, `/a/b` and `/c\x2d` the patterns admit.
    fn check(include: &[&str], exclude: &[&str], expected: [bool; 4]) {
        let globs = |patterns: &[&str]| -> Vec<_> {
            patterns.iter().map(|pattern| Filter::parse_glob(pattern).unwrap()).collect()
        };
        let mut tree = Tree::new(Filter::new(&globs(include), &globs(exclude)).unwrap());
        tree.reconcile(&listing([entry(2, 1, "a"), entry(3, 2, "b"), entry(4, 1, r"c\x2d")]), 0);
        assert_eq!([1, 2, 3, 4].map(|id| tree.get(CgroupId(id)).unwrap().included), expected);
        let by_path = |id| tree.filter.admits_path(&tree.get(CgroupId(id)).unwrap().path);
        assert_eq!([1, 2, 3, 4].map(by_path), expected);
    }

    #[test]
    fn a_pattern_covers_its_subtree_and_exclusion_wins() {
        check(&[], &[], [true; 4]);
        check(&["/a/"], &[], [false, true, true, false]);
        check(&["/a"], &["*b"], [false, true, false, false]);
        check(&[], &["/"], [false, true, true, true]);
        check(&[r"/c\x2d"], &[], [false, false, false, true]);
    }

    /// A service with a worker and a pod with a container, as 2 to 8.
    fn node(filter: Filter, group_by: GroupBy) -> Tree {
        let pod = format!("pod{}", "a".repeat(32));
        let container = "b".repeat(64);
        let stray = format!("kubepods-{pod}.slice:cri-containerd:{container}");
        let mut tree = Tree::grouped(filter, group_by);
        let services = [entry(2, 1, "a.service"), entry(3, 2, "worker"), entry(4, 2, &stray)];
        let pods = [entry(5, 1, "kubepods"), entry(6, 5, &pod), entry(7, 6, &container)];
        tree.reconcile(&listing(services.into_iter().chain(pods)), 0);
        tree.add(&entry(8, 7, "init"), None);
        tree
    }

    fn owners(tree: &Tree) -> Vec<u64> {
        (2..=8).map(|id| tree.owner(CgroupId(id)).unwrap().0.0).collect()
    }

    #[test]
    fn each_cgroup_rolls_up_to_one_owner() {
        let owners = |group_by| owners(&node(Filter::default(), group_by));
        assert_eq!(owners(GroupBy::Cgroup), [2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(owners(GroupBy::Workload), [2, 2, 4, 5, 6, 7, 7]);
        assert_eq!(owners(GroupBy::Pod), [2, 2, 4, 5, 6, 6, 6]);
    }

    #[test]
    fn a_cgroup_that_is_split_off_is_a_workload_with_all_below_it() {
        for (pattern, expected) in
            [("/a.service/*", [2, 3, 3]), ("*/w*", [2, 3, 3]), ("*/x", [2, 2, 9])]
        {
            let mut filter = Filter::default();
            filter.split = globset::GlobSet::new([Filter::parse_split(pattern).unwrap()]).unwrap();
            let mut tree = node(filter, GroupBy::Workload);
            tree.add(&entry(9, 3, "x"), None);
            assert_eq!([2, 3, 9].map(|id| tree.owner(CgroupId(id)).unwrap().0.0), expected);
        }
    }

    #[test]
    fn an_included_part_is_reported_as_the_workload_that_it_belongs_to() {
        let filter = Filter::new(&[Filter::parse_glob("*/worker").unwrap()], &[]).unwrap();
        let tree = node(filter, GroupBy::Workload);
        let (id, owner) = tree.owner(CgroupId(3)).unwrap();
        assert_eq!((id, owner.key()), (CgroupId(3), Key::Cgroup("/a.service".into())));
    }

    #[test]
    fn a_pod_lasts_as_long_as_a_container_outside_its_cgroup() {
        let mut tree = node(Filter::default(), GroupBy::Pod);
        let pod = format!("/kubepods.slice/kubepods-pod{}.slice", "a".repeat(32));
        assert!(tree.has_path(&pod.as_str().into()));
        tree.forget(CgroupId(4));
        assert!(!tree.has_path(&pod.as_str().into()));
    }

    #[test]
    fn a_pod_is_asked_about_again_when_it_gets_a_container() {
        let unnamed = node(Filter::default(), GroupBy::Workload).take_awaiting_names();
        let kinds: Vec<_> = unnamed.iter().map(|pending| pending.identity.kind).collect();
        assert_eq!(kinds, [Kind::Container, Kind::Pod, Kind::Container, Kind::Pod]);
    }

    #[test]
    fn a_rescan_finds_what_lost_notices_hid() {
        let mut tree = Tree::new(Filter::default());
        tree.reconcile(&listing([entry(2, 1, "a"), entry(3, 2, "b")]), 0);
        assert!(!tree.add(&entry(5, 4, "orphan"), None));
        tree.reconcile(&listing([entry(4, 1, "a"), entry(5, 4, "orphan")]), 10);

        assert_eq!(tree.pop_removed(9), None);
        for id in [3, 2].map(CgroupId) {
            assert_eq!(tree.pop_removed(10), Some(id));
            tree.forget(id);
        }
        let known = ["/a", "/a/b", "/a/orphan"].map(|path| tree.has_path(&path.into()));
        assert_eq!(known, [true, false, true]);
    }

    #[test]
    fn what_lies_below_a_cgroup_that_cannot_be_listed_is_not_taken_for_removed() {
        let mut tree = Tree::new(Filter::default());
        let private = || entry(2, 1, "private");
        let public = entry(5, 1, "public");
        tree.reconcile(&listing([private(), entry(3, 2, "a"), entry(4, 3, "b"), public]), 0);
        tree.reconcile(&Listing { denied: vec![CgroupId(2)], ..listing([private()]) }, 0);
        assert_eq!([tree.pop_removed(0), tree.pop_removed(0)], [Some(CgroupId(5)), None]);
    }

    #[test]
    fn cgroups_past_the_limits_roll_up_to_the_last_within_them() {
        for (name, deepest) in [("n".to_owned(), MAX_DEPTH), ("n".repeat(255), 16)] {
            let mut tree = Tree::grouped(Filter::default(), GroupBy::Cgroup);
            tree.reconcile(&listing((2..1000).map(|id| entry(id, id - 1, &name))), 0);
            // A short name must not bring a cgroup back within the limits.
            tree.add(&entry(1000, 999, "x"), None);
            let (id, owner) = tree.owner(CgroupId(1000)).unwrap();
            assert_eq!(id, CgroupId(1 + deepest as u64));
            assert_eq!(owner.path.to_string(), format!("/{name}").repeat(deepest));
        }
    }
}
