//! Sums what the intervals say of one workload, or of the several that make up a pod.

use std::sync::Arc;

use cgmeter_model::UsualEvent::{self, CacheMisses, Cycles, Instructions, LlcMisses};
use cgmeter_model::{
    CacheLevel, Doubt, Field, Findings, Interval, Key, RelationKind, Replies, Resource, Row,
    Schema, Span, TaskSummary, Usage, Workload, rescale,
};

use super::Candidate;
use super::query::rows_of;
use super::thresholds::LEAST_LOSS;
use super::usual::Figures;

#[derive(Debug)]
pub struct Evidence {
    /// The sum of the subject's rows. Its span is as long as the intervals together.
    pub total: Row,
    /// Among the containers of a pod, the one that lost most.
    pub most_harmed: Arc<Workload>,
    /// That of `total`, or an empty one.
    pub tasks: TaskSummary,
    /// The same for its replies. It leaves out the waits of its members for each other.
    pub replies: Replies,
    /// Whether its cgroup was removed at any time.
    pub has_ended: bool,
    /// The time that a loss is compared with. It is the span, unless the window was cut short.
    pub judged_ns: u64,
    pub cpu_count: usize,
    pub end_unix_ns: u64,
    /// That of the last interval.
    schema: Arc<Schema>,
    /// If it was held back only now and then, when each time began.
    pub bursts_unix_ns: Vec<u64>,
    /// Those of the rows in which others or a limit did most to it.
    pub findings: Findings,
    /// How much of the time a closer look covered.
    pub looked_ns: u64,
    /// For how much of the time it had no row while there was one for `overflow`. It may have been
    /// asleep then, or summed there.
    pub maybe_in_overflow_ns: u64,
    /// Of the whole host, as is the capacity that they are a part of.
    pub steal_ns: Option<u64>,
    pub interrupt_ns: Option<u64>,
    pub capacity_ns: u64,
    pub ipc: Option<f64>,
    pub mpki: Option<f64>,
    pub misses: Option<u64>,
    /// The cache that those two are about.
    pub cache_level: Option<CacheLevel>,
    pub llc_misses: Option<u64>,
    /// Whether any opt-in source was on.
    pub has_sources: bool,
    /// How many workloads `total` adds up, such as the containers of a pod.
    pub member_count: usize,
}

/// What a thread that is not asleep can be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Waiting,
    Throttled,
    Stalled(Resource),
}

impl Evidence {
    pub fn gather(subject: &Candidate, intervals: &[Interval]) -> Self {
        let end_mono_ns = intervals.iter().map(|interval| interval.span.ns()).sum();
        let span = Span { start_mono_ns: 0, end_mono_ns };
        let mut total = Row::new(subject.workload.clone(), span, Usage::default());
        let mut rows = Vec::from_iter(
            intervals.iter().flat_map(|it| subject.rows(it).map(|row| (&*it.schema, row))),
        );
        rows.sort_by_cached_key(|(_, row)| harm_ns(row));
        rows.iter().for_each(|(_, row)| total.add(row));
        // A pod's containers are not each other's neighbours.
        for own in total.culprits.extract_if(.., |it| subject.members.contains(&it.workload.key)) {
            total.usage.increase(Field::BlameSelfNs, own.wait_ns);
        }
        for own in
            total.details.relations.extract_if(.., |it| subject.members.contains(&it.workload.key))
        {
            if let RelationKind::Stall(resource) = own.kind {
                total.usage.increase(resource.own(), own.ns);
            }
        }
        let cpu_ns = total.usage.cpu_ns();
        if let Some(found) = &mut total.details.interference {
            let is_explained = |key: &Key| {
                found.undecided.iter().any(|(doubt, it)| {
                    matches!(doubt, Doubt::Coupled | Doubt::NoMisses) && it.key == *key
                })
            };
            found.slowdowns.retain(|it| {
                !subject.members.contains(&it.workload.key) && !is_explained(&it.workload.key)
            });
            // The first estimate comes after a turn, and stands for the time before it too.
            found
                .slowdowns
                .iter_mut()
                .for_each(|it| it.ns = rescale(it.ns, cpu_ns, found.examined_ns.max(cpu_ns / 4)));
        }
        total.culprits.retain(|culprit| culprit.wait_ns != 0);

        let mut replies = total.details.replies.as_deref().cloned().unwrap_or_default();
        replies.leave_out_waits_for(|peer| subject.members.contains(&peer.key));
        let mut tasks = total.details.tasks.as_deref().cloned().unwrap_or_default();
        tasks.busiest_thread_ns = busiest_thread_ns(subject, intervals);
        let last = intervals.last();
        let sums = |events| sums(&rows, events);
        let ratio =
            |events| sums(events).filter(|it| it.1 != 0).map(|it| it.0 as f64 / it.1 as f64);
        Self {
            most_harmed: rows.last().map_or(&subject.workload, |(_, row)| &row.workload).clone(),
            tasks,
            replies,
            has_ended: rows.iter().any(|(_, row)| row.ended),
            judged_ns: end_mono_ns,
            cpu_count: last.map_or(0, |last| last.health.cpus),
            end_unix_ns: last.map_or(0, Interval::end_unix_ns),
            schema: last.map(|last| last.schema.clone()).unwrap_or_default(),
            bursts_unix_ns: bursts_unix_ns(subject, intervals),
            findings: total.details.findings.take().map(|it| *it).unwrap_or_default(),
            looked_ns: intervals.iter().map(|interval| interval.health.looked_ns).sum(),
            maybe_in_overflow_ns: maybe_in_overflow_ns(subject, intervals),
            steal_ns: intervals.iter().map(|it| Some(it.health.host?.steal_ns)).sum(),
            interrupt_ns: intervals.iter().map(|it| Some(it.health.host?.interrupt_ns)).sum(),
            capacity_ns: intervals.iter().map(|it| it.health.cpus as u64 * it.span.ns()).sum(),
            ipc: ratio([Instructions, Cycles]),
            mpki: ratio([CacheMisses, Instructions]).map(|ratio| 1000.0 * ratio),
            misses: sums([CacheMisses; 2]).map(|(misses, _)| misses),
            cache_level: last.and_then(|last| last.schema.cache_level()),
            llc_misses: sums([LlcMisses; 2]).map(|(misses, _)| misses),
            member_count: subject.members.len(),
            has_sources: last.is_some_and(|last| !last.health.sources.is_empty()),
            total,
        }
    }

    pub fn wait_quantile_ns(&self, quantile: f64) -> Option<u64> {
        self.schema.buckets.quantile_ns(&self.total.usage.waits, quantile)
    }

    pub fn longest_wait_ns(&self) -> Option<u64> {
        self.total.longest_wait_ns(&self.schema)
    }

    pub fn time_in(&self, state: State) -> u64 {
        state.time_in(&self.total.usage, self.beyond_the_look(self.findings.blocked_ns))
    }

    /// The time in which its threads were not merely asleep.
    pub fn active_ns(&self) -> u64 {
        State::all().map(|state| self.time_in(state)).fold(0, u64::saturating_add)
    }

    /// Scales what a closer look saw to the whole time.
    pub fn beyond_the_look(&self, amount: u64) -> u64 {
        rescale(amount, self.total.span.ns(), self.looked_ns)
    }

    /// How many CPUs it kept busy.
    pub fn cpus(&self) -> f64 {
        self.total.share(self.total.usage.cpu_ns())
    }

    /// How many callers it kept waiting at a time.
    pub fn callers(&self) -> f64 {
        self.total.share(self.replies.owed.ns)
    }

    pub fn figures(&self) -> Figures {
        let blocked_ns = self.beyond_the_look(self.findings.blocked_ns);
        Figures::of(&self.total, &self.schema, blocked_ns)
    }

    pub fn queued_ns_over(&self, shortest_ns: u64) -> u64 {
        queued_ns_over(&self.total, &self.schema, shortest_ns)
    }

    /// Takes the agent's own share off a part of the wait. Any busy host delays the agent.
    pub fn without_the_agent(&self, wait_ns: u64) -> u64 {
        wait_ns.saturating_sub(rescale(
            wait_ns,
            self.tasks.agent_wait_ns,
            self.total.usage.wait_ns(),
        ))
    }

    pub fn oom_kills(&self) -> u64 {
        self.total.usage.or_zero(Field::OomKills)
    }

    /// Whether it got next to none of the CPU time that it wanted.
    pub fn is_starved(&self) -> bool {
        self.total.usage.cpu_ns() < self.total.usage.wait_ns() / 100
    }
}

impl State {
    pub const COUNT: usize = 3 + Resource::ALL.len();

    /// The states do not overlap. `blocked_ns` is the sleep that only a closer look sees.
    pub fn time_in(self, usage: &Usage, blocked_ns: u64) -> u64 {
        let of = |field| usage.or_zero(field);
        match self {
            Self::Running => of(Field::CpuNs).saturating_sub(of(Field::StalledCpuNs)),
            Self::Waiting => of(Field::WaitNs)
                .saturating_sub(of(Field::BlameThrottledNs) + of(Field::StalledWaitNs)),
            Self::Throttled => of(Field::BlameThrottledNs),
            Self::Stalled(Resource::Kernel) => of(Field::KernelStallNs) + blocked_ns,
            Self::Stalled(resource) => of(resource.total()),
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Running, Self::Waiting, Self::Throttled]
            .into_iter()
            .chain(Resource::ALL.map(Self::Stalled))
    }
}

/// The time that a row spent in waits of at least `shortest_ns`, other than for a quota.
pub fn queued_ns_over(row: &Row, schema: &Schema, shortest_ns: u64) -> u64 {
    let usage = &row.usage;
    let queued_ns = State::Waiting.time_in(usage, 0);
    if row.share(queued_ns) < LEAST_LOSS {
        // That is too little to matter, so the histogram need not be read.
        return queued_ns;
    }
    let [briefer_ns, longer_ns] = schema.buckets.time_on_each_side(&usage.waits, shortest_ns);
    let unfinished_ns = usage.wait_ns().saturating_sub(usage.or_zero(Field::FinishedWaitNs));
    // The histogram gives only the proportion, as a bucket's middle is up to 9% off.
    let all_ns = briefer_ns.saturating_add(longer_ns).saturating_add(unfinished_ns);
    let brief_ns = rescale(usage.wait_ns(), briefer_ns, all_ns);
    queued_ns.saturating_sub(brief_ns)
}

/// A row's sleep on file locks and the like, scaled from a closer look to the whole interval.
pub fn blocked_ns(row: &Row, interval: &Interval) -> u64 {
    let seen_ns = row.details.findings.as_ref().map_or(0, |findings| findings.blocked_ns);
    rescale(seen_ns, row.span.ns(), interval.health.looked_ns)
}

/// Orders a workload's rows by how badly it was held back. A stall that is its own doing may be there
/// all day, so it counts for less than one that others or a limit caused.
pub fn harm_ns(Row { usage, details, span, .. }: &Row) -> u64 {
    let is_stall = |kind| matches!(kind, RelationKind::Stall(_) | RelationKind::Lock);
    let blamed = details.relations.iter().filter(|it| is_stall(it.kind)).map(|it| it.ns);
    let limits = [Field::DiskLimitNs, Field::MemoryLimitNs].map(|field| usage.or_zero(field));
    usage.wait_ns().saturating_sub(usage.or_zero(Field::BlameUnknownNs))
        + usage.stall_ns() / 4
        + details.slowdowns().map(|it| it.ns).sum::<u64>()
        + blamed.chain(limits).sum::<u64>() / 4 * 3
        + usage.or_zero(Field::OomKills).saturating_mul(span.ns())
}

fn maybe_in_overflow_ns(subject: &Candidate, intervals: &[Interval]) -> u64 {
    let is_in_doubt = |interval: &&Interval| {
        subject.rows(interval).next().is_none() && super::has_overflow(interval)
    };
    intervals.iter().filter(is_in_doubt).map(|interval| interval.span.ns()).sum()
}

/// Bursts are runs of intervals that are a third of them at most, and have most of the harm.
fn bursts_unix_ns(subject: &Candidate, intervals: &[Interval]) -> Vec<u64> {
    if intervals.len() < 3 {
        return Vec::new();
    }
    let harms =
        Vec::from_iter(intervals.iter().map(|it| (subject.rows(it).map(harm_ns).sum::<u64>(), it)));
    let worst_ns = harms.iter().map(|(ns, _)| *ns).max().unwrap_or(0);
    let is_bad = |(ns, _): &(u64, _)| *ns > worst_ns / 4;
    let (bad, good): (Vec<_>, Vec<_>) = harms.iter().copied().partition(is_bad);
    let sum_ns = |part: &[(u64, _)]| part.iter().map(|(ns, _)| ns).sum::<u64>();
    if 2 * bad.len() > good.len() || sum_ns(&bad) < 2 * sum_ns(&good) {
        return Vec::new();
    }
    let starts = harms.chunk_by(|a, b| is_bad(a) == is_bad(b)).map(|run| run[0]).filter(is_bad);
    starts.map(|(_, it)| it.clock.unix_ns(it.span.start_mono_ns)).collect()
}

/// The sums of two events, over the rows in which both were counted.
fn sums(rows: &[(&Schema, &Row)], events: [UsualEvent; 2]) -> Option<(u64, u64)> {
    let pairs = rows.iter().filter_map(|(schema, row)| {
        let [first, second] = events.map(|event| row.count(schema, event));
        first.zip(second)
    });
    pairs.reduce(|sums, more| (sums.0 + more.0, sums.1 + more.1))
}

/// The threads of a pod's containers do not add up to a busier one.
fn busiest_thread_ns(subject: &Candidate, intervals: &[Interval]) -> u64 {
    let of_member = |key| {
        let rows = intervals.iter().flat_map(|interval| rows_of(key, interval));
        rows.filter_map(|row| Some(row.details.tasks.as_ref()?.busiest_thread_ns)).sum()
    };
    subject.members.iter().map(of_member).max().unwrap_or(0)
}
