//! Follows the forks that a `pids.max` refuses, and who holds the tasks under that limit.
//!
//! The kernel keeps a running total of refusals for each group of the `pids` controller. It says
//! neither which of the group's tasks was refused, nor by which limit.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_abi::CgroupId;
use cgmeter_abi::states::{GroupRef, RefusalKey};
use cgmeter_model::{
    CgroupPath, Limit, LimitUnit, Loss, MOST_CULPRITS, Party, ResourceId, ResourceUse, Row, Use,
};
use foldhash::{HashMap, HashSet};

use super::included;
use crate::probe::{Group, GroupKind, Inspect};
use crate::workload::{PendingWorkload, Tree};

/// A `pids.max` of `max` is kept as one more than this, the kernel's `PID_MAX_LIMIT`.
const HIGHEST_LIMIT: u64 = 4 << 20;

/// Who held a limit's tasks is kept for this long, as a refusal can be reported in a late row.
const KEPT_NS: u64 = 60_000_000_000;

/// The totals of removed groups are searched for once there are this many more than after the last search.
const LEAST_BETWEEN_SEARCHES: usize = 256;

#[derive(Default)]
pub struct PidsWatch {
    /// The refusals of each group that are accounted for, if it has had any.
    counted: HashMap<GroupRef, u64>,
    search_at: usize,
    uncounted: HashMap<GroupRef, Uncounted>,
    /// The limits that have refused a fork lately.
    limits: HashMap<CgroupPath, LimitUse>,
    /// The path of each group that had tasks when they were last counted.
    paths: HashMap<GroupRef, Option<CgroupPath>>,
}

#[derive(Default)]
struct Uncounted {
    total: u64,
    /// The cgroups whose tasks have run in the group since it was last counted.
    cgroups: HashSet<CgroupId>,
}

struct LimitUse {
    max_tasks: u64,
    tasks: u64,
    zombies: u64,
    /// Each workload's tasks. `None` stands for the workloads that the filter excludes.
    holders: Vec<(Option<Arc<PendingWorkload>>, u64)>,
    seen_mono_ns: u64,
}

impl PidsWatch {
    /// Keeps the refusals from before the agent's start out of its first interval.
    pub fn take_baseline(&mut self, kernel: &mut impl Inspect) {
        let refused = kernel.all_tasks().into_iter().filter(|task| task.refusals != 0);
        self.counted = refused.map(|task| (task.pids_group, task.refusals)).collect();
    }

    /// Takes in the kernel's running totals.
    pub fn observe(&mut self, totals: Vec<(RefusalKey, u64)>) {
        let (arrivals, runs): (Vec<_>, Vec<_>) =
            totals.into_iter().partition(|(key, _)| key.cgroup == RefusalKey::ARRIVAL);
        for (key, total) in arrivals {
            if !self.uncounted.contains_key(&key.group) {
                self.counted.entry(key.group).or_insert(total);
            }
        }
        for (key, total) in runs {
            let is_new = total > self.counted.get(&key.group).copied().unwrap_or(0);
            if is_new {
                let uncounted = self.uncounted.entry(key.group).or_default();
                uncounted.total = uncounted.total.max(total);
                uncounted.cgroups.insert(key.cgroup);
            }
        }
    }

    /// Returns the new refusals, and the cgroup to charge with each. Who has run in a group is known only
    /// `after_listing`. Otherwise only the groups of removed cgroups are counted, while those have names.
    pub fn take_losses(
        &mut self,
        kernel: &mut impl Inspect,
        tree: &Tree,
        after_listing: bool,
        now_ns: u64,
    ) -> Vec<(CgroupId, Loss)> {
        let is_removed =
            |id: &CgroupId| tree.get(*id).is_none_or(|of| of.removed_mono_ns.is_some());
        let mut losses = Vec::new();
        let mut reached = Vec::new();
        for (group, uncounted) in std::mem::take(&mut self.uncounted) {
            if !after_listing && !uncounted.cgroups.iter().all(is_removed) {
                self.uncounted.insert(group, uncounted);
                continue;
            }
            let count = uncounted.total - self.counted.insert(group, uncounted.total).unwrap_or(0);
            let Some(cgroup) = common_ancestor(tree, &uncounted.cgroups) else { continue };
            let limit = kernel.groups_down_to(GroupKind::Pids, group).and_then(tightest);
            let instance = limit.as_ref().map(|limit| limit.path.to_string()).unwrap_or_default();
            let on = ResourceId::new(ResourceId::PIDS, instance);
            losses.push((cgroup, Loss { on, count, ..Loss::default() }));
            reached.extend(limit.filter(|_| included(tree, cgroup).is_some()));
        }
        if !reached.is_empty() {
            self.count_holders(kernel, tree, reached, now_ns);
        }
        self.forget_removed_if_due(kernel);
        losses
    }

    /// Who used the limits on which these rows have a loss. A workload is named if its name is known
    /// by `named_by_ns`.
    pub fn resources<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a Row>,
        named_by_ns: u64,
    ) -> Vec<ResourceUse> {
        let losses = rows.flat_map(|row| &row.details.losses);
        let lost_on: HashSet<_> = losses.map(|loss| &loss.on).collect();
        let mut resources = Vec::new();
        for (path, limit) in &self.limits {
            let id = ResourceId::new(ResourceId::PIDS, path.to_string());
            if lost_on.contains(&id) {
                resources.push(limit.describe(id, path, named_by_ns));
            }
        }
        resources.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        self.limits.retain(|_, limit| limit.seen_mono_ns + KEPT_NS > named_by_ns);
        if self.limits.is_empty() {
            self.paths = HashMap::default();
        }
        resources
    }

    fn count_holders(
        &mut self,
        kernel: &mut impl Inspect,
        tree: &Tree,
        limits: Vec<Group>,
        now_ns: u64,
    ) {
        let mut tasks = HashMap::<_, u64>::default();
        let mut zombies = HashMap::<_, u64>::default();
        for task in kernel.all_tasks().into_iter().filter(|task| task.pids_group.id != 0) {
            let owner = included(tree, task.cgroup).map(|cgroup| cgroup.owner);
            *tasks.entry((task.pids_group, owner)).or_default() += 1;
            if task.runtime_ns == 0 {
                *zombies.entry(task.pids_group).or_default() += 1;
            }
        }
        let mut held: HashMap<_, HashMap<_, u64>> =
            limits.iter().map(|limit| (limit.path.clone(), HashMap::default())).collect();
        let mut known_paths = std::mem::take(&mut self.paths);
        for ((group, owner), count) in tasks {
            let path = self.paths.entry(group).or_insert_with(|| {
                let read = || Some(kernel.groups_down_to(GroupKind::Pids, group)?.pop()?.path);
                known_paths.remove(&group).unwrap_or_else(read)
            });
            for ancestor in path.iter().flat_map(CgroupPath::ancestors) {
                if let Some(holders) = held.get_mut(&ancestor) {
                    *holders.entry(owner).or_default() += count;
                }
            }
        }
        for Group { path, settings } in limits {
            let Some(holders) = held.remove(&path) else { continue };
            let pending = |owner: Option<CgroupId>| Some(tree.get(owner?)?.pending.clone());
            let is_under_it = |group: &GroupRef| {
                self.paths[group].as_ref().is_some_and(|of_group| path.contains(of_group))
            };
            let zombies = zombies.iter().filter(|(group, _)| is_under_it(group));
            let limit = LimitUse {
                zombies: zombies.map(|(_, count)| count).sum(),
                max_tasks: settings.max_tasks,
                tasks: settings.tasks,
                holders: holders.into_iter().map(|(id, count)| (pending(id), count)).collect(),
                seen_mono_ns: now_ns,
            };
            self.limits.insert(path, limit);
        }
    }

    fn forget_removed_if_due(&mut self, kernel: &mut impl Inspect) {
        if self.counted.len() >= self.search_at + LEAST_BETWEEN_SEARCHES {
            self.counted
                .retain(|group, _| kernel.groups_down_to(GroupKind::Pids, *group).is_some());
            self.search_at = 2 * self.counted.len();
        }
    }
}

impl LimitUse {
    fn describe(&self, id: ResourceId, cgroup: &CgroupPath, named_by_ns: u64) -> ResourceUse {
        let mut holders = Vec::from_iter(&self.holders);
        holders.sort_by_key(|(_, count)| Reverse(*count));
        let named = holders.into_iter().filter_map(|(pending, count)| {
            let party = Party::Workload(pending.as_ref()?.workload(named_by_ns)?);
            Some(Use::new(party, *count))
        });
        let mut users = Vec::from_iter(named.take(MOST_CULPRITS));
        let named_tasks: u64 = users.iter().map(|user| user.amount).sum();
        let found_tasks: u64 = self.holders.iter().map(|(_, count)| count).sum();
        users.push(Use::new(Party::Others, found_tasks - named_tasks));
        // These are outside our PID namespace, or have just exited.
        users.push(Use::new(Party::Unknown, self.tasks.saturating_sub(found_tasks)));
        users.retain(|user| user.amount != 0);
        users.sort_by_key(|user| Reverse(user.amount));
        let limit = Limit {
            period_us: None,
            cgroup: cgroup.clone(),
            file: "pids.max".to_owned(),
            amount: self.max_tasks as f64,
            unit: LimitUnit::Tasks,
        };
        ResourceUse {
            limit: Some(limit),
            users,
            zombies: Some(self.zombies),
            ..ResourceUse::new(id)
        }
    }
}

/// Of the limits that have ever been reached, the one with the least room. The kernel tries the
/// innermost first, so that wins a tie.
fn tightest(from_outermost: Vec<Group>) -> Option<Group> {
    let was_reached = |Group { settings, .. }: &Group| {
        settings.max_tasks <= HIGHEST_LIMIT && settings.peak_tasks >= settings.max_tasks
    };
    let room = |Group { settings, .. }: &Group| settings.max_tasks.saturating_sub(settings.tasks);
    from_outermost.into_iter().rev().filter(was_reached).min_by_key(room)
}

/// The innermost cgroup that is, or is above, each of these.
fn common_ancestor(tree: &Tree, cgroups: &HashSet<CgroupId>) -> Option<CgroupId> {
    let known = Vec::from_iter(cgroups.iter().filter_map(|id| Some((*id, tree.get(*id)?))));
    let mut upwards = std::iter::successors(known.first().copied(), |(_, cgroup)| {
        Some((cgroup.parent?, tree.get(cgroup.parent?)?))
    });
    let is_above_all =
        |path: &CgroupPath| known.iter().all(|(_, below)| path.contains(&below.path));
    upwards.find(|(_, cgroup)| is_above_all(&cgroup.path)).map(|(id, _)| id)
}

#[cfg(test)]
mod tests {
    use cgmeter_abi::states::GroupSettings;

    use super::*;
    use crate::observers::fake_kernel::FakeKernel;
    use crate::sources::fake_tree;

    /// The tasks, the limit and the peak.
    fn pids([tasks, max_tasks, peak_tasks]: [u64; 3]) -> GroupSettings {
        GroupSettings { tasks, max_tasks, peak_tasks, ..GroupSettings::default() }
    }

    #[test]
    fn the_limit_is_the_fullest_that_was_ever_reached() {
        let limit = |pod, app| {
            let group = |path: &str, numbers| Group { path: path.into(), settings: pids(numbers) };
            tightest(vec![group("/pod", pod), group("/pod/app", app)]).map(|of| of.path.name())
        };
        assert_eq!(limit([9, 9, 9], [2, 5, 5]).unwrap(), "pod");
        assert_eq!(limit([9, 9, 9], [5, 5, 5]).unwrap(), "app");
        assert_eq!(limit([90, 99, 99], [4, 5, 4]).unwrap(), "pod");
        assert_eq!(limit([9, HIGHEST_LIMIT + 1, u64::MAX], [2, 5, 3]), None);
    }

    #[test]
    fn only_new_refusals_count_and_those_of_a_shared_group_go_to_the_cgroup_above() {
        let tree = fake_tree(&["/pod", "/pod/a", "/pod/b"], None);
        let [pod, a, b] = [2, 3, 4].map(CgroupId);
        let mut kernel = FakeKernel::default();
        let group = kernel.add_groups(7, &[("/pod", pids([9, 9, 9]))]);
        let mut watch = PidsWatch::default();
        let mut read = |totals: &[(CgroupId, u64)]| {
            let keyed = |&(cgroup, total): &(CgroupId, u64)| (RefusalKey { group, cgroup }, total);
            watch.observe(totals.iter().map(keyed).collect());
            assert_eq!(watch.take_losses(&mut kernel, &tree, false, 0), []);
            let losses = watch.take_losses(&mut kernel, &tree, true, 0);
            Vec::from_iter(losses.into_iter().map(|(cgroup, loss)| (cgroup, loss.count)))
        };
        assert_eq!(read(&[(a, 105), (RefusalKey::ARRIVAL, 100)]), [(a, 5)]);
        assert_eq!(read(&[(a, 105), (b, 105)]), []);
        assert_eq!(read(&[(a, 107), (b, 108), (RefusalKey::ARRIVAL, 107)]), [(pod, 3)]);
    }
}
