//! Sums one of the two periods that `diff` compares, for each stable name and each batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgmeter_model::UsualEvent::{CacheMisses, Cycles, Instructions, LlcMisses};
use cgmeter_model::{
    Basis, Buckets, Field, Interval, LossKind, Period, Pinned, Resource, Row, Shortlist, TimeAxis,
    Workload,
};
use foldhash::{HashMap, HashSet};

use super::group::{BATCHES, Group, InstanceLister};
use super::query::WorkloadQuery;
use super::{Candidate, Figure, MatchQuality, stable_name};

/// The room on each side for the workloads that have stopped. It holds some 6,000 of them.
const ROOM_BYTES: usize = 16 << 20;

/// Past this, the stable names that were looked up are forgotten.
const MOST_NAMES_BYTES: usize = 8 << 20;

/// One of the two periods.
pub struct Side {
    axis: TimeAxis,
    batches: [Batch; BATCHES],
    /// By stable name.
    pub(super) workloads: Shortlist<Arc<str>, Group>,
    /// The sums of the workloads that there was no room for, by how well they match the query.
    folded: BTreeMap<Option<MatchQuality>, Group>,
    names: HashMap<Arc<Workload>, Arc<str>>,
    names_bytes: usize,
    lister: InstanceLister,
    pub(super) query: Option<WorkloadQuery>,
    /// Those that any agent's buckets can be summed to.
    buckets: Buckets,
}

#[derive(Clone, Copy, Default)]
struct Batch {
    length_ns: u64,
    /// The part of it in which stalls were measured.
    with_stalls_ns: u64,
    with_replies_ns: u64,
}

impl Side {
    /// With fewer batches than this, nothing can be said of the usual variation.
    pub const LEAST_INTERVALS: usize = 3;

    pub fn new(axis: impl Into<TimeAxis>, query: Option<&str>) -> Self {
        Self::keeping(Pinned::default(), axis, query)
    }

    /// A side on which these workloads are sure to keep their own sums.
    pub fn keeping(pinned: Pinned, axis: impl Into<TimeAxis>, query: Option<&str>) -> Self {
        Self {
            axis: axis.into(),
            batches: Default::default(),
            workloads: Shortlist::new(ROOM_BYTES, pinned),
            folded: BTreeMap::new(),
            names: HashMap::default(),
            names_bytes: 0,
            lister: InstanceLister::default(),
            query: query.map(WorkloadQuery::new),
            buckets: Buckets::new(&[]).unwrap_or_default(),
        }
    }

    /// The busiest and the most delayed workloads of both sides, if one of them was folded on either.
    /// It can then be compared only if both sides are made again, [`keeping`](Self::keeping) these.
    pub fn leaders_to_sum_again(sides: [&Self; 2]) -> Option<Pinned> {
        let leaders = leaders(sides)?;
        leaders.iter().any(|name| !is_whole(name, sides)).then(|| Pinned::of(leaders))
    }

    pub fn is_long_enough(&self) -> bool {
        self.batches.iter().filter(|batch| batch.length_ns != 0).count() >= Self::LEAST_INTERVALS
    }

    pub(super) fn has_stalls(&self) -> bool {
        self.batches.iter().any(|batch| batch.with_stalls_ns != 0)
    }

    pub fn add_interval(&mut self, interval: &Interval) {
        let at = self.axis.part_with(interval.period().middle_unix_ns(), BATCHES);
        self.batches[at].length_ns += interval.span.ns();
        self.batches[at].with_stalls_ns +=
            interval.span.ns() * u64::from(interval.health.measures_stalls);
        self.batches[at].with_replies_ns +=
            interval.span.ns() * u64::from(interval.health.measures_replies);
        self.workloads.start_interval();
        interval.rows.iter().for_each(|row| self.add_row(interval, row, at));
        // Late usage belongs to the batches in which it happened, and what came before the period to none.
        for late in &interval.late_rows {
            let happened =
                Period::before(interval.clock.unix_ns(late.span.end_mono_ns), late.span.ns());
            for at in 0..BATCHES {
                let edge =
                    |at: usize| self.axis.unix_ns(self.axis.ns() / BATCHES as u64 * at as u64);
                let common = happened.intersection(Period::new(edge(at), edge(at + 1)));
                let start_mono_ns =
                    late.span.start_mono_ns + (common.start_unix_ns - happened.start_unix_ns);
                let span =
                    cgmeter_model::Span { start_mono_ns, end_mono_ns: start_mono_ns + common.ns() };
                if common.ns() != 0
                    && let Some(part) = late.within(span)
                {
                    self.add_row(interval, &Row { ended: late.ended, ..part }, at);
                }
            }
        }
        self.make_room(interval.rows.len());
    }

    /// Folds the lightest workloads, if there are too many. `running` is how many the last interval had.
    fn make_room(&mut self, running: usize) {
        let is_full = self.workloads.is_full();
        if is_full {
            for entry in self.workloads.drop_lightest() {
                let sum = self.folded.entry(entry.value.quality).or_default();
                sum.absorb(&entry.value, !entry.is_partial());
            }
            let kept = HashSet::from_iter(self.workloads.iter().map(|(name, _)| name.clone()));
            for (_, entry) in self.workloads.entries_mut() {
                entry.value.forget_culprits_but(&kept);
                entry.bytes = entry.value.bytes();
            }
        }
        // A workload joins its group when its name is looked up, so no name may outlast its group.
        if is_full || (self.names_bytes > MOST_NAMES_BYTES && self.names.len() > 2 * running) {
            self.names.clear();
            self.names_bytes = 0;
        }
    }

    fn add_row(
        &mut self,
        Interval { schema, .. }: &Interval,
        row @ Row { workload, usage, details, .. }: &Row,
        at: usize,
    ) {
        if workload.path().is_none() || !super::is_present(row) {
            return;
        }
        let fields = [
            (Figure::Cpu, Field::CpuNs),
            (Figure::Wait, Field::WaitNs),
            (Figure::Throttled, Field::BlameThrottledNs),
            (Figure::OomKills, Field::OomKills),
            (Figure::RepliesOwed, Field::ReplyOwedNs),
            (Figure::RepliesAwaited, Field::ReplyWaitNs),
        ];
        let fields =
            fields.into_iter().chain(Resource::ALL.map(|it| (Figure::Stall(it), it.total())));
        let mut amounts = Vec::from_iter(
            fields.filter_map(|(figure, field)| Some((figure, (usage.get(field)?, 0)))),
        );
        let ratios = [
            (Figure::Ipc, Instructions, Cycles),
            (Figure::Misses(CacheMisses), CacheMisses, Instructions),
            (Figure::Misses(LlcMisses), LlcMisses, Instructions),
        ];
        for (figure, above, below) in ratios {
            amounts.extend(
                row.count(schema, above).zip(row.count(schema, below)).map(|sums| (figure, sums)),
            );
        }
        let mut blamed = Vec::new();
        for loss in LossKind::all().filter(|loss| *loss != LossKind::Interference) {
            let culprits = row.culprits_of(loss).into_iter();
            blamed.extend(culprits.map(|(culprit, ns)| (culprit, loss, ns)));
        }
        let waits = schema.buckets.regroup(&usage.waits, self.buckets.bounds_ns());
        if self.drop_at_once(row) {
            for (culprit, _, ns) in blamed {
                let culprit = self.name_of(culprit);
                self.workloads.entry(&culprit, Group::default).add_busy_ns(ns);
            }
            let sum = self.folded.entry(None).or_default();
            sum.instances.unlisted += 1;
            sum.add_row(at, amounts, &waits);
            return;
        }
        let name = self.name_of(workload);
        for (culprit, loss, ns) in blamed {
            let culprit = self.name_of(culprit);
            if culprit != name {
                let figure = Figure::Culprit(culprit.clone(), loss);
                let victim = self.workloads.get(&name);
                let is_new = victim.is_none_or(|group| !group.sums.contains_key(&figure));
                let entry = self.workloads.entry(&culprit, Group::default);
                entry.add_busy_ns(ns);
                entry.mentions += usize::from(is_new) * Group::MENTIONS_PER_FIGURE;
                let inferred_ns = if row.basis_of(loss) == Basis::Inferred { ns } else { 0 };
                amounts.push((figure, (ns, inferred_ns)));
            }
        }

        let entry = self.workloads.entry_for(&name, row, Group::default);
        let group = &mut entry.value;
        if let Some(query) = self
            .query
            .as_ref()
            .filter(|it| details.processes.iter().any(|process| process.is_called(&it.text)))
        {
            group.quality = group.quality.max(
                query
                    .try_on(workload, true, &details.processes, self.axis.period())
                    .map(|it| it.quality),
            );
        }
        group.add_row(at, amounts, &waits);
        entry.is_favoured = group.quality.is_some();
        entry.bytes = entry.value.bytes();
    }

    /// Whether the row can go straight to the folded sum. With a query, it must first be matched.
    fn drop_at_once(&mut self, row: &Row) -> bool {
        self.query.is_none()
            && row.ended
            && self.workloads.may_drop_at_once()
            && self
                .workloads
                .drop_at_once(&stable_name::of(&row.workload, self.axis.period()).into(), row)
    }

    /// It also makes the workload known to its group.
    fn name_of(&mut self, workload: &Arc<Workload>) -> Arc<str> {
        if let Some(name) = self.names.get(workload) {
            return name.clone();
        }
        let name = Arc::<str>::from(stable_name::of(workload, self.axis.period()));
        let entry = self.workloads.entry(&name, Group::default);
        let group = &mut entry.value;
        self.lister.add(group, workload);
        let by_name =
            self.query.as_ref().filter(|query| query.text == *name).map(|_| MatchQuality::Name);
        let found = self
            .query
            .as_ref()
            .and_then(|query| query.try_on(workload, true, &[], self.axis.period()));
        group.quality =
            group.quality.max(by_name).max(found.map(|Candidate { quality, .. }| quality));
        entry.is_favoured = group.quality.is_some();
        entry.bytes = entry.value.bytes();
        self.names_bytes += workload.footprint_bytes() + name.len();
        self.names.insert(workload.clone(), name.clone());
        name
    }

    /// The figure in each batch that has it, and over all of them.
    pub(super) fn values(&self, group: Option<&Group>, figure: &Figure) -> Option<(Vec<f64>, f64)> {
        let sums = group.and_then(|it| it.sums.get(figure)).copied().unwrap_or_default();
        let value = |batches: std::ops::Range<usize>| {
            let sum = |part: &dyn Fn(usize) -> u64| {
                batches.clone().map(|at| part(at) as f64).sum::<f64>()
            };
            let below = match figure {
                Figure::WaitP99 => return self.p99_s(&group?.waits[batches.clone()]),
                Figure::Ipc => sum(&|at| sums[at].1),
                Figure::Misses(_) => sum(&|at| sums[at].1) / 1000.0,
                Figure::OomKills => sum(&|at| self.batches[at].with_stalls_ns).min(1.0),
                Figure::Stall(_) | Figure::Culprit(_, LossKind::Stall(_)) => {
                    sum(&|at| self.batches[at].with_stalls_ns)
                }
                Figure::RepliesOwed
                | Figure::RepliesAwaited
                | Figure::Culprit(_, LossKind::Reply) => {
                    sum(&|at| self.batches[at].with_replies_ns)
                }
                _ => sum(&|at| self.batches[at].length_ns),
            };
            (below > 0.0).then(|| sum(&|at| sums[at].0) / below)
        };
        let each = Vec::from_iter((0..BATCHES).filter_map(|at| value(at..at + 1)));
        (each.len() >= Self::LEAST_INTERVALS).then_some(each).zip(value(0..BATCHES))
    }

    /// The sum of the workloads that match the query this well, other than those in `compared`.
    pub(super) fn overflow(
        &self,
        quality: Option<MatchQuality>,
        compared: &BTreeSet<&Arc<str>>,
    ) -> Group {
        let mut sum = Group::default();
        if let Some(folded) = self.folded.get(&quality) {
            sum.absorb(folded, true);
        }
        for (name, group) in self.workloads.iter() {
            if group.quality == quality && !compared.contains(name) {
                sum.absorb(group, self.workloads.is_whole(name));
            }
        }
        sum
    }

    fn p99_s(&self, batches: &[Vec<u64>]) -> Option<f64> {
        let in_bucket = |bucket| batches.iter().filter_map(|waits| waits.get(bucket)).sum();
        let waits = Vec::from_iter((0..=self.buckets.bounds_ns().len()).map(in_bucket));
        self.buckets.quantile_ns(&waits, 0.99).map(cgmeter_model::seconds)
    }
}

/// The leaders of both sides, or `None` if neither has folded anything.
pub fn leaders(sides: [&Side; 2]) -> Option<HashSet<&Arc<str>>> {
    let has_folded = sides.iter().any(|side| !side.folded.is_empty());
    has_folded.then(|| sides.into_iter().flat_map(|side| side.workloads.leaders()).collect())
}

pub fn is_whole(name: &Arc<str>, sides: [&Side; 2]) -> bool {
    sides.iter().all(|side| side.workloads.is_whole(name))
}
