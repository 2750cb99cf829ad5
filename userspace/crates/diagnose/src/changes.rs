//! What differs between two periods by more than it varies within them.
//!
//! Neighbouring intervals are alike, so their scatter says too little of the usual variation. Each period
//! is cut into a few batches instead, and their means are compared by Welch's t.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgmeter_model::UsualEvent::{self, CacheMisses, Cycles, Instructions, LlcMisses};
use cgmeter_model::{
    Buckets, Field, Interval, Period, RelationKind, Resource, Row, TimeAxis, Workload,
};
use foldhash::HashMap;

use super::query::WorkloadQuery;
use super::{Candidate, MatchQuality, NoDiagnosis, Searched, stable_name};

const BATCHES: usize = 10;

/// Less than this share of a CPU, or of one thread's time, is of no interest.
const LEAST_RATE: f64 = 0.005;

/// A culprit is new if it does this many times the harm that it did.
const NEW_CULPRIT_FACTOR: f64 = 4.0;

/// One of the two periods.
pub struct Side {
    axis: TimeAxis,
    batches: [Batch; BATCHES],
    /// By stable name.
    workloads: BTreeMap<Arc<str>, Group>,
    names: HashMap<Arc<Workload>, Arc<str>>,
    query: Option<WorkloadQuery>,
    /// Those that any agent's buckets can be summed to.
    buckets: Buckets,
}

#[derive(Clone, Copy, Default)]
struct Batch {
    length_ns: u64,
    /// The part of it in which stalls were measured.
    with_stalls_ns: u64,
}

/// A workload with its replicas and restarts.
struct Group {
    instances: BTreeMap<String, Arc<Workload>>,
    quality: Option<MatchQuality>,
    /// For each batch, a figure's sum and, for a ratio, what that is divided by.
    sums: HashMap<Figure, [(u64, u64); BATCHES]>,
    waits: [Vec<u64>; BATCHES],
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Figure {
    Cpu,
    Wait,
    WaitP99,
    Throttled,
    Stall(Resource),
    OomKills,
    Ipc,
    /// Misses for each thousand instructions.
    Misses(UsualEvent),
    /// Time lost to the workload with this stable name: waiting for a CPU, or stalled.
    Culprit(Arc<str>, Option<Resource>),
}

pub struct Comparison {
    /// The largest change first.
    pub changed: Vec<WorkloadChanges>,
    pub unchanged: usize,
    /// Whether both sides have instructions for any workload, and stalls.
    pub has_counters: bool,
    pub has_stalls: bool,
    /// A workload of each stable name.
    pub workloads: BTreeMap<Arc<str>, Arc<Workload>>,
}

pub struct WorkloadChanges {
    pub name: Arc<str>,
    /// The ids of its instances, before and after.
    pub instances: [Vec<String>; 2],
    pub changes: Vec<Change>,
}

pub struct Change {
    pub figure: Figure,
    /// Times are in seconds a second, but for the 99th percentile. Kills are counted.
    pub before: f64,
    pub after: f64,
    /// About how many seconds a second it stands for. It ranks the changes.
    pub impact: f64,
}

impl Side {
    /// With fewer batches than this, nothing can be said of the usual variation.
    pub const LEAST_INTERVALS: usize = 3;

    pub fn new(axis: impl Into<TimeAxis>, query: Option<&str>) -> Self {
        let (batches, workloads, names) = Default::default();
        let (query, buckets) =
            (query.map(WorkloadQuery::new), Buckets::new(&[]).unwrap_or_default());
        Self { axis: axis.into(), batches, workloads, names, query, buckets }
    }

    pub fn is_long_enough(&self) -> bool {
        self.batches.iter().filter(|batch| batch.length_ns != 0).count() >= Self::LEAST_INTERVALS
    }

    pub fn add_interval(&mut self, interval: &Interval) {
        let at = self.axis.part_with(interval.period().middle_unix_ns(), BATCHES);
        self.batches[at].length_ns += interval.span.ns();
        self.batches[at].with_stalls_ns +=
            interval.span.ns() * u64::from(interval.health.measures_stalls);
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
                    self.add_row(interval, &part, at);
                }
            }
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
        let stalled = details.relations.iter().filter_map(|it| match it.kind {
            RelationKind::Stall(resource) => Some((&it.workload, Some(resource), it.ns)),
            _ => None,
        });
        let name = self.name_of(workload);
        for (culprit, resource, ns) in
            row.culprits.iter().map(|it| (&it.workload, None, it.wait_ns)).chain(stalled)
        {
            let culprit = Some(self.name_of(culprit)).filter(|culprit| *culprit != name);
            amounts.extend(culprit.map(|culprit| (Figure::Culprit(culprit, resource), (ns, 0))));
        }

        let Some(group) = self.workloads.get_mut(&name) else { return };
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
        for (figure, (above, below)) in amounts {
            let sums = &mut group.sums.entry(figure).or_default()[at];
            *sums = (sums.0.saturating_add(above), sums.1.saturating_add(below));
        }
        let waits = schema.buckets.regroup(&usage.waits, self.buckets.bounds_ns());
        group.waits[at].resize(waits.len(), 0);
        group.waits[at].iter_mut().zip(waits).for_each(|(sum, more)| *sum += more);
    }

    /// It also makes the workload known to its group.
    fn name_of(&mut self, workload: &Arc<Workload>) -> Arc<str> {
        if let Some(name) = self.names.get(workload) {
            return name.clone();
        }
        let name = Arc::<str>::from(stable_name::of(workload, self.axis.period()));
        let group = self.workloads.entry(name.clone()).or_insert_with(|| {
            let (instances, quality, sums, waits) = Default::default();
            Group { instances, quality, sums, waits }
        });
        group.instances.insert(workload.id(), workload.clone());
        let by_name =
            self.query.as_ref().filter(|query| query.text == *name).map(|_| MatchQuality::Name);
        let found = self
            .query
            .as_ref()
            .and_then(|query| query.try_on(workload, true, &[], self.axis.period()));
        group.quality =
            group.quality.max(by_name).max(found.map(|Candidate { quality, .. }| quality));
        self.names.insert(workload.clone(), name.clone());
        name
    }

    /// The figure in each batch that has it, and over all of them.
    fn values(&self, name: &str, figure: &Figure) -> Option<(Vec<f64>, f64)> {
        let group = self.workloads.get(name);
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
                Figure::Stall(_) | Figure::Culprit(_, Some(_)) => {
                    sum(&|at| self.batches[at].with_stalls_ns)
                }
                _ => sum(&|at| self.batches[at].length_ns),
            };
            (below > 0.0).then(|| sum(&|at| sums[at].0) / below)
        };
        let each = Vec::from_iter((0..BATCHES).filter_map(|at| value(at..at + 1)));
        (each.len() >= Self::LEAST_INTERVALS).then_some(each).zip(value(0..BATCHES))
    }

    fn p99_s(&self, batches: &[Vec<u64>]) -> Option<f64> {
        let in_bucket = |bucket| batches.iter().filter_map(|waits| waits.get(bucket)).sum();
        let waits = Vec::from_iter((0..=self.buckets.bounds_ns().len()).map(in_bucket));
        self.buckets.quantile_ns(&waits, 0.99).map(cgmeter_model::seconds)
    }
}

impl Comparison {
    pub fn of(sides: [&Side; 2]) -> Result<Self, NoDiagnosis> {
        let groups = || sides.iter().flat_map(|side| &side.workloads);
        let best = groups().filter_map(|(_, group)| group.quality).max();
        if let (Some(query), None) = (&sides[0].query, best) {
            return Err(NoDiagnosis::NotFound {
                query: query.text.clone(),
                searched: Searched::All,
                busiest: Vec::new(),
            });
        }
        let names = BTreeSet::from_iter(
            groups().filter(|(_, it)| it.quality == best).map(|(name, _)| name),
        );
        let mut changed =
            Vec::from_iter(names.iter().filter_map(|name| WorkloadChanges::of(name, sides)));
        changed.sort_by(|a, b| b.changes[0].impact.total_cmp(&a.changes[0].impact));
        let example = |(name, group): (&Arc<str>, &Group)| {
            Some((name.clone(), group.instances.values().next()?.clone()))
        };
        Ok(Self {
            unchanged: names.len() - changed.len(),
            changed,
            has_counters: sides
                .iter()
                .all(|side| side.workloads.values().any(|it| it.sums.contains_key(&Figure::Ipc))),
            has_stalls: sides
                .iter()
                .all(|side| side.batches.iter().any(|it| it.with_stalls_ns != 0)),
            workloads: groups().filter_map(example).collect(),
        })
    }
}

impl WorkloadChanges {
    fn of(name: &Arc<str>, sides: [&Side; 2]) -> Option<Self> {
        let groups = sides.map(|side| side.workloads.get(name));
        let figures = groups.iter().flatten().flat_map(|group| group.sums.keys());
        let figures = BTreeSet::from_iter(figures.chain([&Figure::WaitP99]));
        let mut changes = Vec::from_iter(
            figures.into_iter().filter_map(|figure| Change::of(name, figure, sides)),
        );
        changes.sort_by(|a, b| b.impact.total_cmp(&a.impact));
        let instances =
            groups.map(|group| group.iter().flat_map(|it| it.instances.keys().cloned()).collect());
        (!changes.is_empty()).then(|| Self { name: name.clone(), instances, changes })
    }
}

impl Change {
    fn of(name: &str, figure: &Figure, sides: [&Side; 2]) -> Option<Self> {
        let [(each_before, before), (each_after, after)] =
            [sides[0].values(name, figure)?, sides[1].values(name, figure)?];
        let (step, share) = ((after - before).abs(), (after - before).abs() / before.max(after));
        let most = |figure| {
            sides
                .iter()
                .filter_map(|side| side.values(name, &figure))
                .fold(0.0, |most, it| it.1.max(most))
        };
        let (is_large, impact) = match figure {
            // One is one too many.
            Figure::OomKills => ((before == 0.0) != (after == 0.0), 1000.0),
            // A bucket is a fifth wider than the one below.
            Figure::WaitP99 => (share >= 0.4 && step >= 1e-4, share * most(Figure::Wait) / 2.0),
            Figure::Ipc => {
                (share >= 0.05 && most(Figure::Cpu) >= LEAST_RATE, share * most(Figure::Cpu))
            }
            Figure::Misses(_) => (
                share >= 0.1 && step >= 0.1 && most(Figure::Cpu) >= LEAST_RATE,
                share * most(Figure::Cpu) / 4.0,
            ),
            Figure::Culprit(..) => {
                (after >= NEW_CULPRIT_FACTOR * before && step >= LEAST_RATE, step)
            }
            _ => (share >= 0.1 && step >= LEAST_RATE, step),
        };
        let is_real =
            *figure == Figure::OomKills || is_beyond_the_variation(&each_before, &each_after);
        (is_large && is_real).then(|| Self { figure: figure.clone(), before, after, impact })
    }
}

/// Hundreds of figures are tried, so the bar is high: t must be 5.3 with ten batches, and 10 with three.
fn is_beyond_the_variation(before: &[f64], after: &[f64]) -> bool {
    let moments = |values: &[f64]| {
        let (count, mean) = (values.len() as f64, values.iter().sum::<f64>() / values.len() as f64);
        (
            mean,
            values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count,
        )
    };
    let ((mean_before, error_before), (mean_after, error_after)) =
        (moments(before), moments(after));
    let least_t = 4.0 + 12.0 / (before.len().min(after.len()) - 1) as f64;
    // A change that comes late or in bursts has a large variance of its own. Some batches then stand far out.
    let stands_out = |values: &[f64], usual: &[f64], (mean, error): (f64, f64)| {
        let is_far =
            |value: &&f64| (*value - mean).abs() > least_t * (error * usual.len() as f64).sqrt();
        usual.len() > BATCHES / 2 && values.iter().filter(is_far).count() >= Side::LEAST_INTERVALS
    };
    (mean_after - mean_before).abs() > least_t * (error_before + error_after).sqrt()
        || stands_out(after, before, (mean_before, error_before))
        || stands_out(before, after, (mean_after, error_after))
}
