//! Decides which events are counted at the same moments.
//!
//! A *bundle* is what should stay together: a `{group}`, or the events of a ratio. An event
//! that two bundles need has a column of the usage in each, so that a ratio never mixes
//! one group's turns with another's. A *group* is as many bundles as the PMU will take at
//! once, which only a trial can tell. Groups take turns, so a context switch reads one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::{Result, ensure};
use cgmeter_abi::{MAX_EVENTS, SLOTS};
use cgmeter_model::Formula;
use cgmeter_model::Usage;

use super::{Counter, CounterKind, Encoding, Event, Machine, Metric, Scope};

/// A group that has refused this many events is taken to be full. One refusal may only
/// mean that two events want the same counter.
const MOST_REFUSALS: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// What each column of a usage counts: the events, then the clocks, then the copies.
    pub columns: Vec<Event>,
    /// The package of each CPU.
    pub packages: BTreeMap<u32, u32>,
    /// The columns that count just what an earlier one does, each with that one. They are not
    /// opened or read, and take its totals.
    pub aliases: Vec<(usize, usize)>,
    bundles: Vec<Bundle>,
    /// On a hybrid CPU, a column for each kind of core that is in all of that kind's groups.
    /// It counts nothing; its counted time tells where a workload ran.
    clocks: Vec<usize>,
    /// The columns that only some kinds of core count, and those kinds' clocks.
    confined: Vec<(usize, Vec<usize>)>,
    sure_counters: usize,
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

    /// `groups` and the metrics come in terms of `events`. The metrics leave in columns.
    pub(super) fn new(
        machine: &Machine,
        events: &[Event],
        groups: Vec<Bundle>,
        metrics: &mut [Metric],
    ) -> Result<Self> {
        let mut plan = Self {
            columns: events.to_vec(),
            packages: machine.packages_by_cpu(),
            sure_counters: machine.sure_counters(),
            ..Self::default()
        };
        let kinds = machine.kinds_of_core();
        let is_confined = |event: &Event| {
            let on = kinds.iter().filter(|(_, cpu)| event.on(*cpu).is_some()).count();
            (1..kinds.len()).contains(&on)
        };
        for core in machine.cores().filter(|_| events.iter().any(is_confined)) {
            let (pmu, cpus) = (core.name.clone(), core.cpus.clone());
            let counter =
                Counter { pmu, encoding: Encoding::DUMMY, cpus, kind: CounterKind::Other };
            plan.clocks.push(plan.columns.len());
            plan.columns.push(Event::new("dummy", vec![counter]));
        }
        ensure!(
            plan.columns.len() <= MAX_EVENTS,
            "at most {} events can be counted",
            MAX_EVENTS - kinds.len()
        );

        let mut bundler = Bundler { event_of: (0..plan.columns.len()).collect(), plan };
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
        bundler.bind(metrics);

        let mut plan = bundler.plan;
        for (column, event) in events.iter().enumerate() {
            let is_loose = plan.bundles.iter().all(|bundle| !bundle.members.contains(&column));
            let is_read = event.scope == Scope::Cpu && !event.counters.is_empty();
            let original =
                events[..column].iter().position(|other| other.counters == event.counters);
            plan.aliases.extend(original.filter(|_| is_loose && is_read).map(|at| (column, at)));
        }
        for (column, event) in plan.columns.iter().enumerate() {
            if is_confined(event) && !plan.clocks.contains(&column) {
                let on =
                    kinds.iter().zip(&plan.clocks).filter(|((_, cpu), _)| event.on(*cpu).is_some());
                plan.confined.push((column, on.map(|(_, clock)| *clock).collect()));
            }
        }
        Ok(plan)
    }

    /// For each column that only some kinds of core count, the share of the time that was
    /// spent on those. `counted_ns` gives a column's counted time.
    pub fn confinement(&self, counted_ns: impl Fn(usize) -> u64) -> Vec<(usize, f64)> {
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
            event.counters.iter_mut().for_each(|counter| counter.encoding.exclude.guest = true);
            if event.counters.iter().any(|counter| counter.encoding.exclude.host) {
                (event.counters, event.unavailable) = (Vec::new(), Some(why.to_owned()));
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
            .filter(|&c| self.counter(c, cpu).is_some() && !is_alias(c))
            .collect()
    }

    /// The members of each bundle that `groups` count, but not all in one.
    pub fn split_bundles(&self, groups: &[impl AsRef<[usize]>]) -> Vec<Vec<usize>> {
        let groups = || groups.iter().map(AsRef::as_ref);
        let placed = |bundle: &Bundle| -> Vec<_> {
            bundle.members.iter().copied().filter(|c| groups().any(|it| it.contains(c))).collect()
        };
        let is_split = |members: &Vec<_>| {
            members.len() > 1 && !groups().any(|group| members.iter().all(|c| group.contains(c)))
        };
        self.bundles.iter().map(placed).filter(is_split).collect()
    }

    /// The `{groups}` that must fit on `cpu`, in the order of opening.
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
        let mut loose: BTreeSet<_> =
            countable.iter().filter(|c| !self.clocks.contains(c)).collect();
        let bundles = self.bundles.iter().map(|bundle| bundle.members.iter().copied());
        let mut queue: Vec<Vec<_>> =
            bundles.map(|all| all.filter(|c| loose.remove(c)).collect()).collect();
        queue.extend(loose.into_iter().map(|&column| vec![column]));
        // What needs no counter can join any group, so that goes last.
        let needs_pmu =
            |members: &[usize]| members.iter().any(|&c| self.columns[c].is_on_the_core_pmu());
        queue.retain(|members| !members.is_empty());
        queue.sort_by_key(|members| (!needs_pmu(members), Reverse(members.len())));

        let mut fits =
            |members: &[usize]| self.arrange(members, cpu).is_some_and(|group| fits(&group));
        let (mut queue, mut groups) = (VecDeque::from(queue), Vec::<(Vec<usize>, usize)>::new());
        'queue: while let Some(members) = queue.pop_front() {
            for (group, refusals) in &mut groups {
                if *refusals < MOST_REFUSALS || !needs_pmu(&members) {
                    if fits(&[&group[..], &members].concat()) {
                        group.extend(members);
                        continue 'queue;
                    }
                    *refusals += usize::from(members.len() == 1);
                }
            }
            if members.len() == 1 || fits(&members) {
                groups.push((members, 0));
            } else {
                members.into_iter().rev().for_each(|column| queue.push_front(vec![column]));
            }
        }
        if groups.is_empty() && countable.iter().any(|column| self.clocks.contains(column)) {
            groups.push((Vec::new(), 0));
        }
        groups.iter().filter_map(|(members, _)| self.arrange(members, cpu)).collect()
    }

    /// The groups for a PMU that we cannot try, supposing that it has few counters free.
    pub fn guess(&self, cpu: u32) -> Vec<Vec<usize>> {
        self.pack(cpu, &self.counted_columns(cpu), &mut |group| {
            let counters = group.iter().filter_map(|&column| self.counter(column, cpu));
            let mut general: Vec<Encoding> = Vec::new();
            for counter in counters.filter(|counter| counter.kind == CounterKind::General) {
                general.extend(Some(counter.encoding).filter(|new| !general.contains(new)));
            }
            general.len() <= self.sure_counters
        })
    }

    pub fn counter(&self, column: usize, cpu: u32) -> Option<&Counter> {
        self.columns[column].on(cpu)
    }

    /// Puts the leader first and adds the clock, unless that cannot make a group.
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
        group.sort_by_key(|&c| {
            (kind(c) != Some(CounterKind::Slots), kind(c) == Some(CounterKind::Other))
        });
        let mut slots = group.iter().filter(|&&column| kind(column) == Some(CounterKind::Slots));
        let has_one_leader = slots.all(|&column| encoding(column) == encoding(group[0]));
        group.extend(self.clocks.iter().filter(|&&clock| kind(clock).is_some()));
        (has_one_leader && group.len() <= SLOTS).then_some(group)
    }

    /// Whether some columns are in many groups.
    pub fn has_repeated_columns(&self) -> bool {
        let mut counters = self.columns.iter().flat_map(|event| &event.counters);
        !self.clocks.is_empty() || counters.any(|counter| counter.leader().is_some())
    }

    /// How many more columns any group with these will have.
    fn repeated_columns(&self, members: &[usize]) -> usize {
        let lacks_leader = self.count(members, CounterKind::SlotsShare) != 0
            && self.count(members, CounterKind::Slots) == 0;
        usize::from(lacks_leader) + self.clocks.len().min(1)
    }

    fn surely_fit(&self, members: &[usize]) -> bool {
        members.len() + self.repeated_columns(members) <= SLOTS
            && self.count(members, CounterKind::General) <= self.sure_counters
    }

    fn count(&self, members: &[usize], kind: CounterKind) -> usize {
        let is = |&&column: &&usize| self.columns[column].counters.iter().any(|c| c.kind == kind);
        members.iter().filter(is).count()
    }
}

struct Bundler {
    plan: Plan,
    /// The event that each column counts.
    event_of: Vec<usize>,
}

impl Bundler {
    /// Bundles the events of each ratio, and has the ratio read that bundle's columns.
    fn bind(&mut self, metrics: &mut [Metric]) {
        let mut ratios = Vec::new();
        for metric in metrics.iter_mut().filter(|metric| metric.scope == Scope::Cpu) {
            metric.value.visit(&mut |node| {
                if let Formula::Blend(parts) = node {
                    // Kinds of core that share their CPUs have no clocks, and give no value.
                    let clock =
                        |kind: usize| self.plan.clocks.get(kind).copied().unwrap_or(MAX_EVENTS);
                    parts.iter_mut().for_each(|(kind, _)| *kind = clock(*kind));
                }
            });
            self.find_ratios(&mut metric.value, &mut ratios);
        }
        // The large ones first, so that the small ones are often found in them.
        ratios.sort_by_key(|(events, _)| Reverse(events.len()));
        for (events, ratio) in ratios {
            let members = self.place(&events, false);
            let column = |event| members.iter().copied().find(|&c| self.event_of[c] == event);
            ratio.renumber(&mut |event| column(event).unwrap_or(event));
        }
    }

    /// The largest parts of a formula that can be counted at once, and their events.
    fn find_ratios<'a>(
        &self,
        formula: &'a mut Formula,
        ratios: &mut Vec<(Vec<usize>, &'a mut Formula)>,
    ) {
        let mut events = BTreeSet::new();
        formula.renumber(&mut |event| (events.insert(event), event).1);
        let events = Vec::from_iter(events);
        if matches!(formula, Formula::Blend(_)) || !self.plan.surely_fit(&events) {
            formula.parts().into_iter().for_each(|part| self.find_ratios(part, ratios));
        } else if events.len() > 1 {
            ratios.push((events, formula));
        }
    }

    /// Finds, extends or makes a bundle that has all of `events`, and returns its columns.
    fn place(&mut self, events: &[usize], strict: bool) -> Vec<usize> {
        let lacking = |bundle: &Bundle| -> Vec<usize> {
            let has = |event| bundle.members.iter().any(|&column| self.event_of[column] == event);
            events.iter().copied().filter(|&event| !has(event)).collect()
        };
        let suits = |(_, bundle, lacking): &(usize, &Bundle, Vec<usize>)| {
            let can_grow = !bundle.strict
                && lacking.len() < events.len()
                && self.plan.surely_fit(&[&bundle.members[..], lacking].concat());
            !strict && (lacking.is_empty() || can_grow)
        };
        let candidates = self.plan.bundles.iter().enumerate().map(|(at, b)| (at, b, lacking(b)));
        let best = candidates.filter(suits).min_by_key(|(.., lacking)| lacking.len());
        let (at, lacking) = best
            .map(|(at, _, lacking)| (at, lacking))
            .unwrap_or_else(|| (self.plan.bundles.len(), events.to_vec()));
        if at == self.plan.bundles.len() {
            self.plan.bundles.push(Bundle { members: Vec::new(), strict });
        }
        for event in lacking {
            let is_taken = self.plan.bundles.iter().any(|bundle| bundle.members.contains(&event));
            if !is_taken {
                self.plan.bundles[at].members.push(event);
            } else if self.plan.columns.len() < MAX_EVENTS {
                // With no room for a copy, the ratio makes do with the event's own column.
                self.plan.bundles[at].members.push(self.plan.columns.len());
                self.plan
                    .columns
                    .push(Event { required: false, ..self.plan.columns[event].clone() });
                self.event_of.push(event);
            }
        }
        self.plan.bundles[at].members.clone()
    }
}
