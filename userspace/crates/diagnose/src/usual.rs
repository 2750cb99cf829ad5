//! What is normal for each workload, learnt from samples of the intervals before a window.
//!
//! The samples are at fixed times of the clock, dense for the last minute and sparse for the last day.
//! So a search that passes through the intervals keeps the same ones that a question about one moment
//! looks up, and both judge that moment alike.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{
    Field, Interval, Key, Period, Resource, ResourceId, Row, Schema, Setup, Workload,
};
use foldhash::HashMap;

use super::evidence::{State, blocked_ns, queued_ns_over};
use super::slowness::ReplyFigures;
use super::thresholds::{BRIEF_WAIT_NS, SETTLED_NS, USUAL_QUANTILE};
use super::{JOBS, intent, stable_name};

const SECOND_NS: u64 = 1_000_000_000;

/// The time between samples, and how many are kept at that spacing.
const SPACINGS: [(u64, u64); 4] =
    [(10 * SECOND_NS, 6), (60 * SECOND_NS, 10), (600 * SECOND_NS, 6), (7200 * SECOND_NS, 12)];

/// A sample keeps the busiest workloads, which bounds the memory at some 30 MiB.
const MOST_WORKLOADS: usize = 4000;

#[derive(Default)]
pub struct Usual {
    /// The oldest comes first.
    samples: Vec<Sample>,
    learnt_to_unix_ns: u64,
}

struct Sample {
    /// It is the first interval to end after any time from here to its own end.
    stands_from_unix_ns: u64,
    period: Period,
    workloads: HashMap<Key, (Arc<Workload>, Figures)>,
    by_stable_name: OnceCell<HashMap<String, Key>>,
}

/// One workload in one stretch of time. Times are shares of that stretch, and counts are per second.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub cpus: f32,
    /// In waits for a CPU that were not brief, and not for a quota.
    pub queued: f32,
    pub throttled: f32,
    stalled: [f32; Resource::ALL.len()],
    pub slowed: f32,
    pub paused: f32,
    pub deaths: f32,
    pub kills: f32,
    pub refusals: f32,
    /// How long it ran between two sleeps, and how long each stall on a disk was.
    pub run_ns: Option<f32>,
    pub disk_stall_ns: Option<f32>,
    pub yields: bool,
    pub setup: Option<Arc<Setup>>,
    /// Only a sample of the past has them, and only if they were measured.
    pub replies: Option<ReplyFigures>,
}

/// One workload's past, from the first sample that has it.
pub struct WorkloadPast<'a> {
    /// Each with the time that it stands for. One is `None` if the workload did nothing then.
    samples: Vec<(Option<&'a Figures>, u64)>,
    /// The position of the first among all samples.
    first: usize,
}

impl Usual {
    /// To judge a window that starts at `unix_ns`, [`learn`](Self::learn) the first interval that ends
    /// after each of these times, in order, unless it ends within the window.
    pub fn times_to_sample(unix_ns: u64) -> Vec<u64> {
        let of_spacing = |(step_ns, count): (u64, u64)| {
            (0..count).filter_map(move |back| {
                (unix_ns / step_ns).checked_sub(back).map(|steps| steps * step_ns)
            })
        };
        BTreeSet::from_iter(SPACINGS.into_iter().flat_map(of_spacing)).into_iter().collect()
    }

    pub fn learn(&mut self, interval: &Interval) {
        let period = interval.period();
        let end_unix_ns = period.end_unix_ns;
        if end_unix_ns == self.learnt_to_unix_ns {
            return;
        }
        let mut stands_from_unix_ns = std::mem::replace(&mut self.learnt_to_unix_ns, end_unix_ns);
        if stands_from_unix_ns > end_unix_ns {
            // The clock was set back.
            self.samples.retain(|sample| sample.period.end_unix_ns < end_unix_ns);
            stands_from_unix_ns = period.start_unix_ns;
        }
        self.samples.retain(|sample| {
            is_wanted(
                Period::new(sample.stands_from_unix_ns, sample.period.end_unix_ns),
                end_unix_ns,
            )
        });
        if is_wanted(Period::new(stands_from_unix_ns, end_unix_ns), end_unix_ns) {
            self.samples.push(Sample::of(interval, stands_from_unix_ns));
        }
    }

    /// How far back the samples go, if there are any.
    pub fn since_unix_ns(&self) -> Option<u64> {
        self.samples.first().map(|sample| sample.period.start_unix_ns)
    }

    /// `None` if the workload has no past, under its own path or one that it had before a restart.
    pub fn of(&self, workload: &Workload) -> Option<WorkloadPast<'_>> {
        let name = OnceCell::new();
        let former_name = || {
            let name = name.get_or_init(|| {
                let seen = Period::before(self.learnt_to_unix_ns, 0);
                Some(stable_name::of(workload, seen)).filter(|name| *name != workload.id())
            });
            name.as_deref()
        };
        let found = self.samples.iter().map(|sample| match sample.workloads.get(&workload.key) {
            Some((_, figures)) => Some(figures),
            None => sample.named(former_name()?),
        });
        let mut samples = Vec::from_iter(found.zip(self.weights_ns()));
        let first = samples.iter().position(|(figures, _)| figures.is_some())?;
        samples.drain(..first);
        Some(WorkloadPast { samples, first })
    }

    /// The CPUs that the first of two workloads used at the last times when the second existed, and each
    /// was [queued](Figures::queued) for less than its `calm_below`. It is zero for a newcomer.
    ///
    /// The usual level would not do, since by day every service uses more than it does at night.
    pub fn cpus_when_calm(&self, workloads: [&Workload; 2], calm_below: [f64; 2]) -> Option<f64> {
        let pasts = workloads.map(|workload| self.of(workload));
        let figures_at = |which: usize, at: usize| {
            let past = pasts[which].as_ref()?;
            past.samples.get(at.checked_sub(past.first)?)?.0
        };
        let is_calm = |at: &usize| {
            (0..2).all(|which| {
                figures_at(which, *at).is_none_or(|then| f64::from(then.queued) < calm_below[which])
            })
        };
        let (_, last_minute) = SPACINGS[0];
        let calm = (pasts[1].as_ref()?.first..self.samples.len()).rev().filter(is_calm);
        quantile(
            calm.take(last_minute as usize)
                .map(|at| (figures_at(0, at).map_or(0.0, |then| then.cpus), 1)),
        )
    }

    /// A sample stands for the time up to the next, or for less if the agent was not running.
    fn weights_ns(&self) -> impl Iterator<Item = u64> {
        let starts = self.samples.iter().map(|sample| sample.period.start_unix_ns);
        let next_starts = starts.skip(1).chain([self.learnt_to_unix_ns]);
        let (longest_ns, _) = SPACINGS[SPACINGS.len() - 1];
        self.samples.iter().zip(next_starts).map(move |(sample, next_unix_ns)| {
            next_unix_ns.saturating_sub(sample.period.start_unix_ns).clamp(1, longest_ns)
        })
    }
}

impl WorkloadPast<'_> {
    /// The usual level of a figure that is zero while the workload does nothing.
    pub fn level(&self, figure: impl Fn(&Figures) -> f32) -> f64 {
        let values = self.samples.iter().map(|(figures, ns)| (figures.map_or(0.0, &figure), *ns));
        quantile(values).unwrap_or(0.0)
    }

    /// The level at which a figure has stood for long enough to be no news. In a short past, that is
    /// the lowest since the host's past began.
    pub fn standing_level(&self, figure: impl Fn(&Figures) -> f32) -> f64 {
        if self.is_settled() {
            return self.level(figure);
        }
        let values = self.samples.iter().map(|(figures, _)| figures.map_or(0.0, &figure));
        if self.first == 0 { values.fold(f32::MAX, f32::min).into() } else { 0.0 }
    }

    /// The usual level of a figure that some samples lack.
    pub fn level_if_seen(&self, figure: impl Fn(&Figures) -> Option<f32>) -> Option<f64> {
        quantile(self.samples.iter().filter_map(|(figures, ns)| Some((figure((*figures)?)?, *ns))))
    }

    /// The level that such a figure reaches in its highest quarter. A short past may be mostly the
    /// incident itself, and gives the usual level.
    pub fn high_level_if_seen(&self, figure: impl Fn(&Figures) -> Option<f32>) -> Option<f64> {
        if self.is_settled() {
            self.level_if_seen(|then| figure(then).map(|value| -value)).map(|level| -level)
        } else {
            self.level_if_seen(figure)
        }
    }

    fn is_settled(&self) -> bool {
        self.samples.iter().map(|(_, ns)| ns).sum::<u64>() >= SETTLED_NS
    }

    pub fn each(&self) -> impl Iterator<Item = &Figures> {
        self.samples.iter().filter_map(|(figures, _)| *figures)
    }
}

impl Figures {
    /// `blocked_ns` is the sleep that only a closer look sees.
    pub fn of(row: &Row, schema: &Schema, blocked_ns: u64) -> Self {
        let Row { usage, details, .. } = row;
        let share = |ns: u64| row.share(ns) as f32;
        let per_second = |count: u64| share(count.saturating_mul(SECOND_NS));
        let mean = |ns: u64, count: u64| (ns != 0).then(|| ns as f32 / count.max(1) as f32);
        let tasks = details.tasks.as_deref();
        let deaths = tasks.into_iter().flat_map(|tasks| &tasks.deaths);
        let (disk_ns, disk_stalls) = details.lost_on(ResourceId::DISK);
        let sleeps = usage.get(Field::VoluntarySwitches);
        Self {
            cpus: share(usage.cpu_ns()),
            queued: share(queued_ns_over(row, schema, BRIEF_WAIT_NS)),
            throttled: share(usage.or_zero(Field::BlameThrottledNs)),
            stalled: Resource::ALL.map(|on| share(State::Stalled(on).time_in(usage, blocked_ns))),
            slowed: share(details.slowdowns().map(|slowdown| slowdown.ns).sum()),
            paused: share(tasks.and_then(|tasks| tasks.pause.as_ref()).map_or(0, |pause| pause.ns)),
            deaths: per_second(deaths.map(|deaths| deaths.count).sum()),
            kills: per_second(usage.or_zero(Field::OomKills)),
            refusals: per_second(details.lost_on(ResourceId::PIDS).1),
            run_ns: sleeps.and_then(|sleeps| mean(usage.cpu_ns(), sleeps)),
            disk_stall_ns: mean(disk_ns, disk_stalls),
            yields: intent::yields(row),
            setup: details.setup.clone(),
            replies: None,
        }
    }

    pub fn stalled(&self, resource: Resource) -> f32 {
        self.stalled[resource as usize]
    }
}

impl Sample {
    fn of(interval: &Interval, stands_from_unix_ns: u64) -> Self {
        // A workload that has ended has no future, unless it is restarted after a failure.
        let has_deaths =
            |row: &Row| row.details.tasks.as_ref().is_some_and(|tasks| !tasks.deaths.is_empty());
        let is_lasting = |row: &&Row| {
            (!row.ended || has_deaths(row))
                && row.workload.path().is_some()
                && row.workload.kind != JOBS
        };
        let mut rows = Vec::from_iter(interval.rows.iter().filter(is_lasting));
        if rows.len() > MOST_WORKLOADS {
            rows.select_nth_unstable_by_key(MOST_WORKLOADS, |row| Reverse(row.activity_ns()));
            rows.truncate(MOST_WORKLOADS);
        }
        let entry = |row: &Row| {
            let figures = Figures {
                replies: interval.health.measures_replies.then(|| ReplyFigures::of(row)),
                ..Figures::of(row, &interval.schema, blocked_ns(row, interval))
            };
            (row.workload.key.clone(), (row.workload.clone(), figures))
        };
        Self {
            stands_from_unix_ns,
            period: interval.period(),
            workloads: rows.into_iter().map(entry).collect(),
            by_stable_name: OnceCell::new(),
        }
    }

    fn named(&self, stable_name: &str) -> Option<&Figures> {
        let by_stable_name = self.by_stable_name.get_or_init(|| {
            let mut keys = Vec::from_iter(self.workloads.keys());
            // Of several replicas, the same one must be taken each time.
            keys.sort_unstable();
            let named =
                |key: &Key| (stable_name::of(&self.workloads[key].0, self.period), key.clone());
            keys.into_iter().map(named).collect()
        });
        self.workloads.get(by_stable_name.get(stable_name)?).map(|(_, figures)| figures)
    }
}

/// Whether `stands_for` holds one of the [times to sample](Usual::times_to_sample) for `now_unix_ns`.
fn is_wanted(stands_for: Period, now_unix_ns: u64) -> bool {
    SPACINGS.into_iter().any(|(step_ns, count)| {
        let latest_steps = stands_for.end_unix_ns.saturating_sub(1) / step_ns;
        latest_steps * step_ns >= stands_for.start_unix_ns
            && latest_steps + count > now_unix_ns / step_ns
    })
}

/// The [`USUAL_QUANTILE`] of values with these weights.
fn quantile(values: impl Iterator<Item = (f32, u64)>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable_by(|(a, _), (b, _)| a.total_cmp(b));
    let all: u64 = values.iter().map(|(_, weight)| weight).sum();
    let mut below = 0;
    let reached = values.into_iter().find(|(_, weight)| {
        below += weight;
        below as f64 >= USUAL_QUANTILE * all as f64
    });
    reached.map(|(value, _)| value.into())
}
