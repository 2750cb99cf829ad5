//! Packs a plan's bundles into perf event groups for one CPU. The caller tries each on the PMU.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use cgmeter_abi::SLOTS;

use super::{Bundle, Plan};
use crate::{CounterKind, Encoding};

/// A group that has refused this many events is taken to be full. One refusal may only
/// mean that two events want the same counter.
const MOST_REFUSALS: usize = 3;

/// A group that is being filled.
#[derive(Default)]
struct Group {
    members: Vec<usize>,
    /// How many single events have failed to fit in it.
    refusals: usize,
}

impl Plan {
    /// Each `{group}` that must not be split: its members, and its columns on `cpu` in the order of
    /// opening, if they can make a group.
    pub fn strict_groups(&self, cpu: u32) -> impl Iterator<Item = (&[usize], Option<Vec<usize>>)> {
        let strict = self.bundles.iter().filter(|bundle| bundle.strict);
        strict.map(move |Bundle { members, .. }| {
            let here =
                members.iter().copied().filter(|&column| self.counter(column, cpu).is_some());
            (members.as_slice(), self.arrange(&here.collect::<Vec<_>>(), cpu))
        })
    }

    /// Packs the `countable` columns into few groups for `cpu`, each in the order of opening.
    /// `fits` tries one.
    pub fn pack(
        &self,
        cpu: u32,
        countable: &[usize],
        fits: &mut dyn FnMut(&[usize]) -> bool,
    ) -> Vec<Vec<usize>> {
        let mut fits =
            |members: &[usize]| self.arrange(members, cpu).is_some_and(|group| fits(&group));
        let mut queue = self.packing_order(countable);
        let mut groups: Vec<Group> = Vec::new();
        'queue: while let Some(members) = queue.pop_front() {
            for group in &mut groups {
                if group.refusals >= MOST_REFUSALS && self.needs_core_pmu(&members) {
                    continue;
                }
                if fits(&[&group.members[..], &members].concat()) {
                    group.members.extend(members);
                    continue 'queue;
                }
                if members.len() == 1 {
                    group.refusals += 1;
                }
            }
            if members.len() == 1 || fits(&members) {
                groups.push(Group { members, refusals: 0 });
            } else {
                // The bundle does not fit even alone, so its columns are placed one by one.
                for column in members.into_iter().rev() {
                    queue.push_front(vec![column]);
                }
            }
        }
        // A kind of core that counts nothing else still needs a group for its clock.
        if groups.is_empty() && countable.iter().any(|column| self.clocks.contains(column)) {
            groups.push(Group::default());
        }
        groups.iter().filter_map(|group| self.arrange(&group.members, cpu)).collect()
    }

    /// The `countable` columns of each bundle, and each other one by itself, the largest first.
    /// What needs no counter of the core can join any group, so that goes last.
    fn packing_order(&self, countable: &[usize]) -> VecDeque<Vec<usize>> {
        let mut loose: BTreeSet<_> =
            countable.iter().copied().filter(|column| !self.clocks.contains(column)).collect();
        let mut queue: Vec<Vec<usize>> = Vec::new();
        for bundle in &self.bundles {
            let mut members = bundle.members.clone();
            members.retain(|column| loose.remove(column));
            if !members.is_empty() {
                queue.push(members);
            }
        }
        queue.extend(loose.into_iter().map(|column| vec![column]));
        queue.sort_by_key(|members| (!self.needs_core_pmu(members), Reverse(members.len())));
        queue.into()
    }

    fn needs_core_pmu(&self, members: &[usize]) -> bool {
        members.iter().any(|&column| self.columns[column].is_on_the_core_pmu())
    }

    /// The groups for a PMU that we cannot try, supposing that it has few counters free.
    pub fn guess(&self, cpu: u32) -> Vec<Vec<usize>> {
        self.pack(cpu, &self.counted_columns(cpu), &mut |group| {
            let counters = group.iter().filter_map(|&column| self.counter(column, cpu));
            let mut general: Vec<Encoding> = Vec::new();
            for counter in counters.filter(|counter| counter.kind == CounterKind::General) {
                if !general.contains(&counter.encoding) {
                    general.push(counter.encoding);
                }
            }
            general.len() <= self.guaranteed_counters
        })
    }

    /// The members in the order of opening, with the leader that they need first and the clock
    /// last. It is `None` if they cannot make a group.
    fn arrange(&self, members: &[usize], cpu: u32) -> Option<Vec<usize>> {
        let encoding = |column| self.counter(column, cpu).map(|counter| counter.encoding);
        let kind = |column| self.counter(column, cpu).map(|counter| counter.kind);
        let mut group = members.to_vec();
        for leader in members.iter().filter_map(|&column| self.counter(column, cpu)?.leader()) {
            if group.iter().all(|&column| encoding(column) != Some(leader)) {
                group.push(
                    (0..self.columns.len()).find(|&column| encoding(column) == Some(leader))?,
                );
            }
        }
        // `slots` goes first, and what is not on the core's PMU goes last.
        group.sort_by_key(|&column| {
            (kind(column) != Some(CounterKind::Slots), kind(column) == Some(CounterKind::Other))
        });
        let mut slots = group.iter().filter(|&&column| kind(column) == Some(CounterKind::Slots));
        let has_one_leader = slots.all(|&column| encoding(column) == encoding(group[0]));
        group.extend(self.clocks.iter().filter(|&&clock| kind(clock).is_some()));
        if has_one_leader && group.len() <= SLOTS { Some(group) } else { None }
    }
}
