//! Charges each cgroup's usage to its workload, and turns the sums into rows once an interval.

mod overflow;

use std::mem::take;
use std::sync::Arc;

use cgmeter_abi::{BlamePair, CgroupId, OngoingWait, WAIT_SAMPLES};
use cgmeter_model::fields::Origin;
use cgmeter_model::{Field, Key, Row, Setup, Span, Usage, Workload, rescale};
use foldhash::HashMap;

use super::blame::{self, Holder, Samples};
use super::places::Places;
use super::unreported::{Delta, Unreported};
use super::{Tasks, estimate};
use crate::workload::{Cgroup, PendingWorkload, Tree};

#[derive(Clone, Copy)]
pub struct Policy {
    pub max_workloads: usize,
    /// A cgroup that ends younger than this folds into an ancestor.
    pub min_lifetime_ns: u64,
}

pub struct Accounts {
    policy: Policy,
    /// Each workload's account. Those in [`ALWAYS_OPEN`] are never closed. That of a workload which
    /// gets no place lasts only until the interval ends.
    open: HashMap<Key, Account>,
    places: Places,
    /// How many accounts may be open before the next search for those that cannot get a place.
    trim_at: usize,
    /// The usage of cgroups that are too young to tell whether they will last.
    held: HashMap<CgroupId, Unreported>,
    /// Everything but idle in this interval, excluded cgroups too.
    busy: Usage,
    overflow_charges: u64,
}

#[derive(Default)]
struct Account {
    /// `None` for the accounts that are always open.
    pending: Option<Arc<PendingWorkload>>,
    unreported: Unreported,
    /// Whether it has had a row. Any late usage after that is that of brief cgroups below it.
    is_reported: bool,
    /// It has only the time at which the workload's latest cgroup was made. An observer adds the rest.
    setup: Option<Arc<Setup>>,
}

const ALWAYS_OPEN: [Key; 3] = [Key::Overflow, Key::Unattributed, Key::Idle];

impl Accounts {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            open: HashMap::from_iter(ALWAYS_OPEN.map(|key| (key, Account::default()))),
            places: Places::new(policy.max_workloads),
            trim_at: policy.max_workloads,
            held: HashMap::default(),
            busy: Usage::default(),
            overflow_charges: 0,
        }
    }

    /// Takes in what the kernel has charged to a cgroup.
    pub fn charge(&mut self, tree: &Tree, id: CgroupId, usage: Usage, now_ns: u64) {
        if id == CgroupId::IDLE {
            return self.add_to(Key::Idle, Unreported::new(usage, Samples::default()));
        }
        self.busy.add(&usage);
        self.assign(tree, id, Unreported::new(usage, Samples::default()), now_ns);
    }

    /// Takes in who held the CPU while a cgroup waited, each with a weight in nanoseconds.
    pub fn sample(&mut self, tree: &Tree, id: CgroupId, holders: &[(CgroupId, u64)], now_ns: u64) {
        let mut samples = Samples::default();
        for &(holder, ns) in holders {
            let holder_id = CgroupId(holder.0 & !BlamePair::ALLOWED_CPU);
            let is_of_allowed_cpu = holder_id != holder;
            if !is_of_allowed_cpu {
                samples.add_holder(self.holder(tree, id, holder_id, now_ns), ns, holder_id == id);
            } else if holder_id != CgroupId::UNATTRIBUTED {
                // An allowed CPU has no known holder if it is offline, or if its timeline does not
                // reach back that far.
                samples.add_allowed_cpu(self.holder(tree, id, holder_id, now_ns), ns);
            }
        }
        self.assign(tree, id, Unreported::new(Usage::default(), samples), now_ns);
    }

    pub fn add_tasks(&mut self, tree: &Tree, id: CgroupId, tasks: Tasks, now_ns: u64) {
        self.assign(tree, id, Unreported::of_tasks(tasks), now_ns);
    }

    /// Takes in the wait of a cgroup's tasks that are still waiting, which a starved workload
    /// would otherwise never report. The kernel's charges leave out what was reported this way.
    pub fn charge_waiting(
        &mut self,
        tree: &Tree,
        id: CgroupId,
        tasks: &[OngoingWait],
        now_ns: u64,
    ) {
        let new_part = |task: &OngoingWait, ns| rescale(ns, task.new_ns, task.wait_ns);
        let wait_ns = tasks.iter().map(|task| task.new_ns).sum();
        let throttled_ns = tasks.iter().map(|task| new_part(task, task.throttled_ns)).sum();
        let samples = tasks.iter().flat_map(|task| {
            let each_ns = new_part(task, task.wait_ns - task.throttled_ns) / WAIT_SAMPLES as u64;
            task.holders.map(|holder| (self.holder(tree, id, holder, now_ns), each_ns))
        });
        let usage = [(Field::WaitNs, wait_ns), (Field::BlameThrottledNs, throttled_ns)];
        self.assign(tree, id, Unreported::new(Usage::from_iter(usage), samples.collect()), now_ns);
    }

    /// Gives a row in this interval to the workload of a cgroup that has slept for `blocked_ns`.
    pub fn keep_row(&mut self, tree: &Tree, id: CgroupId, blocked_ns: u64, now_ns: u64) {
        if let Some(cgroup) = tree.get(id) {
            self.places.weigh_delay(&cgroup.key(), blocked_ns);
        }
        self.charge(tree, id, Usage::from_iter([(Field::KernelStallNs, 0)]), now_ns);
    }

    /// Passes on what is held for a removed cgroup. It must come before the tree forgets that cgroup.
    pub fn retire(&mut self, tree: &Tree, id: CgroupId, now_ns: u64) {
        if let Some(held) = self.held.remove(&id) {
            self.assign(tree, id, held, now_ns);
        }
    }

    /// The raw sum of everything but idle since the last call.
    pub fn take_busy(&mut self) -> Usage {
        take(&mut self.busy)
    }

    /// Ends the interval `span`, and returns its rows and its late rows. For the last interval,
    /// pass `u64::MAX` as the time, so that nothing stays held.
    pub fn close(
        &mut self,
        tree: &Tree,
        frozen: &[bool],
        span: Span,
        now_ns: u64,
    ) -> [Vec<Row>; 2] {
        for (id, held) in take(&mut self.held) {
            self.assign(tree, id, held, now_ns);
        }
        for held in self.held.values_mut() {
            held.defer(span);
        }
        self.allot_places();
        let named = |(key, account): (&Key, &Account)| {
            let workload = match &account.pending {
                Some(pending) => pending.workload(now_ns)?,
                None => Arc::new(Workload::new(key.clone())),
            };
            Some((key.clone(), workload))
        };
        let workloads: HashMap<_, _> = self.open.iter().filter_map(named).collect();
        let mut rows = Vec::new();
        let mut late_rows = Vec::new();
        self.open.retain(|key, Account { unreported, is_reported, setup, .. }| {
            let Some(workload) = workloads.get(key) else {
                // Its names are still on their way.
                unreported.defer(span);
                return true;
            };
            let row = |span, Delta { mut usage, samples, tasks }, ended, folded| {
                estimate::scale(&mut usage, frozen);
                let mut row = Row { ended, folded, ..Row::new(workload.clone(), span, usage) };
                row.details.setup.clone_from(setup);
                (row, samples, tasks)
            };
            let folded = std::mem::replace(is_reported, true);
            if let Some(late) = unreported.late.take() {
                let (late_span, delta) = *late;
                late_rows.push(row(late_span, delta, false, folded));
            }
            let ended = workload
                .path()
                .is_some_and(|path| !tree.has_path(path) || !self.places.has_place(key));
            if ended || unreported.is_active() {
                rows.push(row(span, take(&mut unreported.current), ended, false));
            }
            !ended
        });
        self.places.fade(span.ns());
        self.forget_gone(tree);
        [rows, late_rows].map(|rows| {
            let mut rows = blame::assign(rows, &workloads);
            rows.sort_unstable_by(|a, b| a.workload.key.cmp(&b.workload.key));
            for Row { workload, usage, details, .. } in &mut rows {
                // A row that has only the wait which it caused was made just now.
                if details.setup.is_none() {
                    details.setup = self.open.get(&workload.key).and_then(|of| of.setup.clone());
                }
                // The scheduler's fields are always measured, so one that was never charged is zero.
                for field in Field::from_origin(Origin::Scheduler) {
                    usage.increase(field, 0);
                }
            }
            rows
        })
    }

    pub fn workloads(&self) -> usize {
        self.open.len() - ALWAYS_OPEN.len()
    }

    pub fn overflow_charges(&self) -> u64 {
        self.overflow_charges
    }

    /// Finds the account that a cgroup's usage belongs in, or holds it until that is known.
    fn assign(&mut self, tree: &Tree, id: CgroupId, more: Unreported, now_ns: u64) {
        match tree.get(id) {
            None => return self.add_to(Key::Unattributed, more),
            Some(cgroup) if !cgroup.included => return,
            Some(_) => {}
        }
        let mut next = Some(id);
        while let Some((id, cgroup)) = next.and_then(|id| tree.owner(id)) {
            match (cgroup.included, self.lasts(cgroup, now_ns)) {
                (true, Some(true)) => return self.add_to_cgroup(tree, cgroup, more),
                (true, None) => return self.held.entry(id).or_default().add(more),
                _ => next = cgroup.parent,
            }
        }
        self.add_to_overflow(more);
    }

    /// Who is blamed for the time that `waiter` spent behind the cgroup `id`. If that cgroup is too young
    /// to be named, the blame passes to an ancestor.
    fn holder(&self, tree: &Tree, waiter: CgroupId, id: CgroupId, now_ns: u64) -> Holder {
        if [CgroupId::IDLE, CgroupId::UNATTRIBUTED].contains(&id) {
            return Holder::Unknown;
        }
        if !tree.get(id).is_some_and(|cgroup| cgroup.included) {
            return Holder::Unnamed;
        }
        let owner = |id| tree.get(id).map(|cgroup| cgroup.owner);
        if owner(id) == owner(waiter) {
            return Holder::Own;
        }
        let owners =
            std::iter::successors(tree.owner(id), |(_, cgroup)| tree.owner(cgroup.parent?));
        let mut lasting = owners
            .filter(|(_, cgroup)| cgroup.included && self.lasts(cgroup, now_ns) == Some(true));
        lasting.next().map_or(Holder::Unnamed, |(_, cgroup)| Holder::Workload(cgroup.key()))
    }

    /// Whether a cgroup reaches the minimum lifetime, or `None` if it is too soon to say.
    fn lasts(&self, cgroup: &Cgroup, now_ns: u64) -> Option<bool> {
        let Some(made_ns) = cgroup.made_mono_ns else { return Some(true) };
        let age_ns = cgroup.removed_mono_ns.unwrap_or(now_ns).saturating_sub(made_ns);
        if age_ns >= self.policy.min_lifetime_ns {
            Some(true)
        } else if cgroup.removed_mono_ns.is_some() {
            Some(false)
        } else {
            None
        }
    }

    fn add_to(&mut self, key: Key, more: Unreported) {
        self.open.entry(key).or_default().unreported.add(more);
    }

    fn add_to_cgroup(&mut self, tree: &Tree, cgroup: &Cgroup, more: Unreported) {
        self.places.weigh(&cgroup.key(), &more);
        if let Some(account) = self.open.get_mut(&cgroup.key()) {
            // A container that was started again may have been renamed meanwhile.
            if cgroup.removed_mono_ns.is_none() {
                account.pending = Some(cgroup.pending.clone());
            }
            let born_mono_ns = account.setup.as_ref().and_then(|setup| setup.born_mono_ns);
            if cgroup.made_mono_ns > born_mono_ns {
                account.setup = Some(birth_of(cgroup));
            }
            account.unreported.add(more);
        } else if !more.is_active()
            && more.current.samples.is_empty()
            && more.current.tasks.is_empty()
        {
            // A cgroup that never runs, like most slices, is not a workload.
        } else {
            let pending = Some(cgroup.pending.clone());
            let setup = Some(birth_of(cgroup));
            let account = Account { pending, unreported: more, is_reported: false, setup };
            self.open.insert(cgroup.key(), account);
            self.trim_if_due(tree);
        }
    }

    fn add_to_overflow(&mut self, more: Unreported) {
        self.overflow_charges += u64::from(more.is_active());
        self.add_to(Key::Overflow, more);
    }
}

fn birth_of(cgroup: &Cgroup) -> Arc<Setup> {
    Arc::new(Setup { born_mono_ns: cgroup.made_mono_ns, ..Setup::default() })
}
