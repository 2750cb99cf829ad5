//! Decides which events are counted at the same moments.
//!
//! A *column* is a position in a usage's list of event counts. A *bundle* is a set of columns that
//! should be counted together: a `{group}` of the user's, or the events of a ratio. An event that
//! two bundles need has a column in each, so that a ratio never mixes counts from different times.
//!
//! A *group* is a perf event group. It has as many bundles as the PMU will take at once, which only
//! a trial can tell. Groups are multiplexed, so a context switch reads only one.

mod bundler;
mod packing;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use cgmeter_abi::{MAX_EVENTS, SLOTS};
use cgmeter_model::Usage;

use self::bundler::Bundler;
use super::{Counter, CounterKind, Encoding, Event, Machine, Metric, Scope};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// What each column counts: first the selected events, then the clocks, then the copies of
    /// events that several bundles need.
    pub columns: Vec<Event>,
    /// The package of each CPU.
    pub packages: BTreeMap<u32, u32>,
    /// Pairs of a column and an earlier one that counts just the same. The first is not opened or
    /// read, and takes the totals of the second.
    pub aliases: Vec<(usize, usize)>,
    bundles: Vec<Bundle>,
    /// On a hybrid CPU, a column for each kind of core that is in all of that kind's groups.
    /// It counts nothing; its counted time tells where a workload ran.
    clocks: Vec<usize>,
    /// The columns that only some kinds of core count, and those kinds' clocks.
    confined: Vec<(usize, Vec<usize>)>,
    guaranteed_counters: usize,
}

#[derive(Clone, Debug)]
pub struct Bundle {
    pub members: Vec<usize>,
    /// Whether it is an error if they cannot be together.
    pub strict: bool,
}

impl Plan {
    /// On a hybrid CPU, cuts the estimate of an event that only some cores have down to the time
    /// spent on those. The estimate has been scaled as if that were all of the time.
    pub fn limit_to_own_cores(&self, usage: &mut Usage) {
        let counted_ns = |column| usage.event(column).map_or(0, |totals| totals.counted_ns);
        for (column, share) in self.confinement(counted_ns) {
            if let Some(totals) = usage.events.get_mut(column) {
                totals.count = (totals.count as f64 * share).round() as u64;
            }
        }
    }

    /// `groups` and `metrics` refer to positions in `events`. The metrics are rewritten to refer to
    /// the plan's columns.
    pub(super) fn new(
        machine: &Machine,
        events: &[Event],
        groups: Vec<Bundle>,
        metrics: &mut [Metric],
    ) -> Result<Self> {
        let mut plan = Self {
            columns: events.to_vec(),
            packages: machine.packages_by_cpu(),
            guaranteed_counters: machine.guaranteed_counters(),
            ..Self::default()
        };
        let kinds = machine.kinds_of_core();
        let is_confined = |event: &Event| {
            let kinds_with_it = kinds.iter().filter(|(_, cpu)| event.on(*cpu).is_some()).count();
            (1..kinds.len()).contains(&kinds_with_it)
        };
        if events.iter().any(is_confined) {
            plan.add_clocks(machine);
        }
        ensure!(
            plan.columns.len() <= MAX_EVENTS,
            "at most {} events can be counted",
            MAX_EVENTS - kinds.len()
        );

        let mut bundler = Bundler::new(plan);
        for Bundle { members, strict } in groups {
            let room = SLOTS - bundler.plan.repeated_columns(&members);
            ensure!(
                !strict || members.len() <= room,
                "a context switch can read only {room} events of the group with {}; add `:W` to \
                 let it be split",
                events[members[0]]
            );
            bundler.place(&members, strict);
        }
        bundler.bundle_ratios(metrics);

        let mut plan = bundler.plan;
        plan.find_aliases(events);
        for (column, event) in plan.columns.iter().enumerate() {
            if is_confined(event) && !plan.clocks.contains(&column) {
                let on =
                    kinds.iter().zip(&plan.clocks).filter(|((_, cpu), _)| event.on(*cpu).is_some());
                plan.confined.push((column, on.map(|(_, clock)| *clock).collect()));
            }
        }
        Ok(plan)
    }

    fn add_clocks(&mut self, machine: &Machine) {
        for core in machine.cores() {
            let counter = Counter {
                pmu: core.name.clone(),
                encoding: Encoding::DUMMY,
                cpus: core.cpus.clone(),
                kind: CounterKind::Other,
            };
            self.clocks.push(self.columns.len());
            self.columns.push(Event::new("dummy", vec![counter]));
        }
    }

    /// An event that is in no bundle becomes an alias of an earlier one with the same counters.
    fn find_aliases(&mut self, events: &[Event]) {
        for (column, event) in events.iter().enumerate() {
            let is_bundled = self.bundles.iter().any(|bundle| bundle.members.contains(&column));
            let is_read = event.scope == Scope::Cpu && !event.counters.is_empty();
            if is_bundled || !is_read {
                continue;
            }
            let earlier = &events[..column];
            if let Some(original) =
                earlier.iter().position(|other| other.counters == event.counters)
            {
                self.aliases.push((column, original));
            }
        }
    }

    /// For each column that only some kinds of core count, the share of the time that was
    /// spent on those. `counted_ns` gives a column's counted time.
    pub(crate) fn confinement(&self, counted_ns: impl Fn(usize) -> u64) -> Vec<(usize, f64)> {
        let sum =
            |clocks: &[usize]| clocks.iter().map(|&clock| counted_ns(clock) as f64).sum::<f64>();
        let all = sum(&self.clocks).max(1.0);
        self.confined.iter().map(|(column, clocks)| (*column, sum(clocks) / all)).collect()
    }

    pub fn uses_core_pmu(&self) -> bool {
        self.columns.iter().any(Event::is_on_the_core_pmu)
    }

    /// Leaves guests out of every event of the core. One that counts only guests becomes
    /// unavailable, for the reason `why`.
    pub fn exclude_guests(&mut self, why: &str) {
        for event in self.columns.iter_mut().filter(|event| event.is_on_the_core_pmu()) {
            for counter in &mut event.counters {
                counter.encoding.exclude.guest = true;
            }
            if event.counters.iter().any(|counter| counter.encoding.exclude.host) {
                event.counters.clear();
                event.unavailable = Some(why.to_owned());
            }
        }
    }

    /// Sorts `cpus` into sets that have the same counters: one set, or one for each kind of core.
    pub fn alike(&self, cpus: &[u32]) -> Vec<Vec<u32>> {
        let mut sets = BTreeMap::<Vec<_>, Vec<_>>::new();
        for &cpu in cpus {
            let pmus = self.columns.iter().map(|event| event.on(cpu).map(|counter| &counter.pmu));
            sets.entry(pmus.collect()).or_default().push(cpu);
        }
        sets.into_values().collect()
    }

    /// The columns that need a counter of their own on `cpu`.
    pub fn counted_columns(&self, cpu: u32) -> Vec<usize> {
        let is_alias = |column| self.aliases.iter().any(|(alias, _)| *alias == column);
        (0..self.columns.len())
            .filter(|&column| self.counter(column, cpu).is_some() && !is_alias(column))
            .collect()
    }

    /// The members of each bundle that `groups` count, but not all in one.
    pub fn split_bundles(&self, groups: &[impl AsRef<[usize]>]) -> Vec<Vec<usize>> {
        let groups = || groups.iter().map(AsRef::as_ref);
        let placed = |bundle: &Bundle| -> Vec<_> {
            bundle
                .members
                .iter()
                .copied()
                .filter(|column| groups().any(|group| group.contains(column)))
                .collect()
        };
        let is_split = |members: &Vec<_>| {
            members.len() > 1
                && !groups().any(|group| members.iter().all(|column| group.contains(column)))
        };
        self.bundles.iter().map(placed).filter(is_split).collect()
    }

    pub fn counter(&self, column: usize, cpu: u32) -> Option<&Counter> {
        self.columns[column].on(cpu)
    }

    /// Whether some columns are in many groups, as a clock or Intel's `slots` is.
    pub fn has_repeated_columns(&self) -> bool {
        let mut counters = self.columns.iter().flat_map(|event| &event.counters);
        !self.clocks.is_empty() || counters.any(|counter| counter.leader().is_some())
    }

    /// How many columns any group with these members will gain: a leader, a clock, or both.
    fn repeated_columns(&self, members: &[usize]) -> usize {
        let lacks_leader = self.count_of_kind(members, CounterKind::SlotsShare) != 0
            && self.count_of_kind(members, CounterKind::Slots) == 0;
        usize::from(lacks_leader) + usize::from(!self.clocks.is_empty())
    }

    /// Whether the members fit in one group, so certainly that no trial is needed.
    fn surely_fit(&self, members: &[usize]) -> bool {
        members.len() + self.repeated_columns(members) <= SLOTS
            && self.count_of_kind(members, CounterKind::General) <= self.guaranteed_counters
    }

    fn count_of_kind(&self, members: &[usize], kind: CounterKind) -> usize {
        let is_of_kind = |event: &&Event| event.counters.iter().any(|counter| counter.kind == kind);
        members.iter().map(|&column| &self.columns[column]).filter(is_of_kind).count()
    }
}
