//! The hierarchy cut into disjoint parts, for one reading. It does no I/O.

use std::collections::HashMap;

use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::ListedTask;
use cgmeter_model::{CgroupPath, Usage};

use crate::workload::Tree;

/// A cgroup, with those below it that belong to its workload or, like it, are excluded.
pub struct Subtree {
    pub id: CgroupId,
    pub path: CgroupPath,
    pub kind: &'static str,
    /// The position of the subtree that encloses it.
    pub parent: Option<usize>,
    pub has_children: bool,
    pub included: bool,
    /// Whether it was made after we started, so that its files count from zero.
    pub is_new: bool,
    /// Whether it has been removed. If so, its path may be another cgroup's by now.
    pub is_removed: bool,
    /// Whether it has tasks. If the tasks cannot be listed, it is taken to have some.
    pub has_tasks: bool,
    pub tasks: Vec<ListedTask>,
    pub usage: Usage,
}

pub struct Subtrees {
    /// The subtrees, each after its parent.
    pub list: Vec<Subtree>,
    /// Every cgroup's position in `list`.
    positions: HashMap<CgroupId, usize>,
    /// The usage of cgroups that the tree does not know.
    pub unattributed: Usage,
}

impl Subtrees {
    pub fn of(tree: &Tree) -> Self {
        let mut cgroups: Vec<_> = tree.iter().collect();
        // Ids count up, so this puts parents first.
        cgroups.sort_unstable_by_key(|(id, _)| *id);
        let mut list = Vec::<Subtree>::new();
        let mut positions = HashMap::<CgroupId, usize>::with_capacity(tree.len());
        for (id, cgroup) in cgroups {
            let parent = cgroup.parent.and_then(|parent| positions.get(&parent).copied());
            if let Some(parent) = parent {
                let joins_parent = if list[parent].included {
                    cgroup.included && cgroup.owner != id
                } else {
                    !cgroup.included
                };
                if joins_parent {
                    positions.insert(id, parent);
                    continue;
                }
                list[parent].has_children = true;
            }
            positions.insert(id, list.len());
            list.push(Subtree {
                id,
                path: cgroup.path.clone(),
                kind: cgroup.pending.identity.kind.as_str(),
                parent,
                has_children: false,
                included: cgroup.included,
                is_new: cgroup.made_mono_ns.is_some(),
                is_removed: cgroup.removed_mono_ns.is_some(),
                has_tasks: true,
                tasks: Vec::new(),
                usage: Usage::default(),
            });
        }
        Self { list, positions, unattributed: Usage::default() }
    }

    /// The subtree that a cgroup is part of.
    pub fn holding(&mut self, id: CgroupId) -> Option<&mut Subtree> {
        Some(&mut self.list[*self.positions.get(&id)?])
    }

    pub fn add_tasks(&mut self, tasks: Vec<ListedTask>) {
        for task in tasks {
            if let Some(subtree) = self.holding(task.cgroup) {
                subtree.tasks.push(task);
            }
        }
        for subtree in &mut self.list {
            subtree.has_tasks = !subtree.tasks.is_empty();
        }
    }

    /// Every task, with the position of its subtree.
    pub fn tasks(&self) -> impl Iterator<Item = (usize, &ListedTask)> {
        let subtrees = self.list.iter().enumerate();
        subtrees
            .flat_map(|(position, subtree)| subtree.tasks.iter().map(move |task| (position, task)))
    }

    /// Each subtree's usage. One with no tasks that did nothing, like most slices, is not a workload,
    /// and is left out.
    pub fn into_usages(self, mono_ns: u64) -> Vec<(CgroupId, Usage)> {
        let subtrees =
            self.list.into_iter().map(|subtree| (subtree.id, subtree.usage, subtree.has_tasks));
        let all = subtrees.chain([(CgroupId::UNATTRIBUTED, self.unattributed, false)]);
        let mut usages = Vec::new();
        for (id, mut usage, has_tasks) in all {
            if usage.iter().any(|(field, _)| field.is_gauge()) {
                usage.gauges_mono_ns = mono_ns;
            }
            if usage.has_advanced() || (has_tasks && usage.is_active()) {
                usages.push((id, usage));
            }
        }
        usages
    }
}

impl Subtree {
    /// Whether it is something that people deploy, and not a part of the host.
    pub fn is_container_or_vm(&self) -> bool {
        ["vm", "container", "sandbox", "pod"].contains(&self.kind)
    }
}

/// A hierarchy for the sources' tests. A cgroup's id is its position in `paths` plus 2.
#[cfg(test)]
pub fn tree(paths: &[&str], made_mono_ns: Option<u64>) -> Tree {
    use crate::workload::{Filter, ListedCgroup};
    let mut tree = Tree::new(Filter::new(&[], &[Filter::parse_glob("*hidden").unwrap()]).unwrap());
    for (id, path) in (2..).zip(paths) {
        let (parent, name) = path.rsplit_once('/').unwrap();
        let parent = paths
            .iter()
            .position(|other| *other == parent)
            .map_or(1, |position| position as u64 + 2);
        let listed = ListedCgroup { id: CgroupId(id), parent: CgroupId(parent), name: name.into() };
        assert!(tree.add(&listed, made_mono_ns));
    }
    tree
}

/// A process with one thread, born in the order of its number.
#[cfg(test)]
pub fn listed_task(cgroup: u64, tid: u32, net: u64) -> ListedTask {
    ListedTask {
        cgroup: CgroupId(cgroup),
        start_mono_ns: tid.into(),
        net_cookie: net,
        net_inode: net,
        tid,
        tgid: tid,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_one_scope_and_so_is_what_is_excluded_from_it() {
        let paths =
            ["/a.service", "/a.service/b", "/a.service/hidden", "/a.service/hidden/c", "/d"];
        let mut subtrees = Subtrees::of(&tree(&paths, None));
        let tops = [2, 3, 4, 5, 6].map(|id| subtrees.holding(CgroupId(id)).unwrap().id.0);
        assert_eq!(tops, [2, 2, 4, 4, 6]);
        let parents: Vec<_> = subtrees.list.iter().map(|subtree| subtree.parent).collect();
        assert_eq!(parents, [None, Some(0), Some(1), Some(0)]);
    }
}
