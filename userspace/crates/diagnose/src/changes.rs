//! What differs between two periods by more than it varies within them.
//!
//! Neighbouring intervals are alike, so their scatter says too little of the usual variation. Each period
//! is cut into a few batches instead, and their means are compared by Welch's t.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgmeter_model::{Key, LossKind, Period, Resource, UsualEvent, Workload};

use super::group::{BATCHES, Group, Instances};
use super::side::{Side, is_whole, leaders};
use super::thresholds::COSTLY;
use super::{Answer, NoDiagnosis, Searched, stable_name};

/// Less than this share of a CPU, or of one thread's time, is of no interest.
const LEAST_RATE: f64 = 0.005;

/// A culprit is new if it does this many times the harm that it did.
const NEW_CULPRIT_FACTOR: f64 = 4.0;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Figure {
    Cpu,
    Wait,
    WaitP99,
    Throttled,
    Stall(Resource),
    OomKills,
    /// The time for which its callers waited, and for which it waited for peers.
    RepliesOwed,
    RepliesAwaited,
    Ipc,
    /// Misses for each thousand instructions.
    Misses(UsualEvent),
    /// Time lost to the workload with this stable name.
    Culprit(Arc<str>, LossKind),
}

pub struct Comparison {
    /// The largest change first.
    pub changed: Vec<WorkloadChanges>,
    pub unchanged: usize,
    /// Whether both sides have instructions for any workload, and stalls.
    pub has_counters: bool,
    pub has_stalls: bool,
    /// How many workloads on each side are compared only as one sum, under the name `[overflow]`.
    pub folded_counts: [u64; 2],
    /// A workload of each stable name.
    pub workloads: BTreeMap<Arc<str>, Arc<Workload>>,
}

pub struct WorkloadChanges {
    pub name: Arc<str>,
    /// Before and after.
    pub instances: [Instances; 2],
    pub changes: Vec<Change>,
}

pub struct Change {
    pub figure: Figure,
    /// Times are in seconds a second, but for the 99th percentile. Kills are counted.
    pub before: f64,
    pub after: f64,
    /// About how many seconds a second it stands for. It ranks the changes.
    pub impact: f64,
    /// For a culprit, whether most of the blame on it after the change is a guess.
    pub is_guess: bool,
}

impl Comparison {
    pub fn of(sides: [&Side; 2]) -> Result<Self, NoDiagnosis> {
        let groups = || sides.iter().flat_map(|side| side.workloads.iter());
        let best = groups().filter_map(|(_, group)| group.quality).max();
        if let (Some(query), None) = (&sides[0].query, best) {
            return Err(NoDiagnosis::NotFound {
                query: query.text.clone(),
                searched: Searched::All,
                busiest: Vec::new(),
            });
        }
        let mut names = BTreeSet::from_iter(
            groups().filter(|(_, it)| it.quality == best).map(|(name, _)| name),
        );
        let groups_of = |name: &str| sides.map(|side| side.workloads.get(name));
        let mut overflow = None;
        if let Some(leaders) = leaders(sides) {
            // Both sides must fold by one rule, or their sums would differ for that reason alone.
            let is_on_both_sides = |name: &str| groups_of(name).iter().all(Option::is_some);
            names.retain(|name| {
                is_whole(name, sides) && (leaders.contains(name) || is_on_both_sides(name))
            });
            overflow = Some(sides.map(|side| side.overflow(best, &names)));
        }
        let overflow = overflow.filter(|sums| sums.iter().any(|sum| sum.instances.count() != 0));

        let overflow_name = Arc::from(Workload::new(Key::Overflow).id());
        let mut compared = Vec::from_iter(names.iter().map(|name| (*name, groups_of(name))));
        compared.extend(overflow.as_ref().map(|sums| (&overflow_name, sums.each_ref().map(Some))));
        let changes =
            compared.iter().filter_map(|(name, groups)| WorkloadChanges::of(name, *groups, sides));
        let mut changed = Vec::from_iter(changes);
        changed.sort_by(|a, b| b.changes[0].impact.total_cmp(&a.changes[0].impact));
        let example =
            |(name, group): (&Arc<str>, &Group)| Some((name.clone(), group.example.clone()?));
        Ok(Self {
            unchanged: compared.len() - changed.len(),
            changed,
            folded_counts: overflow
                .as_ref()
                .map_or([0; 2], |sums| sums.each_ref().map(|sum| sum.instances.count())),
            has_counters: sides.iter().all(|side| {
                side.workloads.iter().any(|(_, it)| it.sums.contains_key(&Figure::Ipc))
            }),
            has_stalls: sides.iter().all(|side| side.has_stalls()),
            workloads: groups().filter_map(example).collect(),
        })
    }

    /// Makes the changes agree with the verdicts on the time after. A hog waits behind its victims too, so
    /// a workload has culprits only if it was held back, and a newcomer that was not is only new.
    /// If the comparison `is_of_one` workload, the incidents of others are dropped.
    pub fn keep_to(&mut self, after: &mut Answer, is_of_one: bool) {
        let seen = Period::before(after.coverage.end_unix_ns, after.coverage.length_ns);
        let name_of = |workload: &Workload| stable_name::of(workload, seen);
        let held_back =
            after.diagnoses.iter().map(|diagnosis| name_of(&diagnosis.subject.workload));
        let held_back = BTreeSet::from_iter(held_back);
        for WorkloadChanges { name, instances, changes } in &mut self.changed {
            if held_back.contains(&**name) {
                continue;
            }
            let is_new = instances[0].count() == 0;
            changes.retain(|change| match change.figure {
                Figure::Culprit(..) => false,
                Figure::Wait | Figure::WaitP99 => !is_new,
                _ => true,
            });
        }
        let count = self.changed.len();
        self.changed.retain(|workload| !workload.changes.is_empty());
        self.unchanged += count - self.changed.len();
        self.changed.sort_by(|a, b| b.changes[0].impact.total_cmp(&a.changes[0].impact));

        let is_compared =
            |workload: &Workload| self.changed.iter().any(|one| *one.name == name_of(workload));
        after.incidents.retain(|incident| {
            let is_wanted =
                !is_of_one || incident.victims.iter().any(|victim| is_compared(&victim.workload));
            is_wanted && !incident.is_standing
        });
    }
}

impl WorkloadChanges {
    fn of(name: &Arc<str>, groups: [Option<&Group>; 2], sides: [&Side; 2]) -> Option<Self> {
        let figures = groups.iter().flatten().flat_map(|group| group.sums.keys());
        let figures = figures.filter(|figure| match figure {
            // What was lost to a folded workload is not known in full.
            Figure::Culprit(culprit, _) => is_whole(culprit, sides),
            _ => true,
        });
        let figures = BTreeSet::from_iter(figures.chain([&Figure::WaitP99]));
        let mut changes = Vec::from_iter(
            figures.into_iter().filter_map(|figure| Change::of(groups, figure, sides)),
        );
        changes.sort_by(|a, b| b.impact.total_cmp(&a.impact));
        let instances =
            groups.map(|group| group.map(|group| group.instances.clone()).unwrap_or_default());
        (!changes.is_empty()).then(|| Self { name: name.clone(), instances, changes })
    }
}

impl Change {
    fn of(groups: [Option<&Group>; 2], figure: &Figure, sides: [&Side; 2]) -> Option<Self> {
        let [(each_before, before), (each_after, after)] =
            [sides[0].values(groups[0], figure)?, sides[1].values(groups[1], figure)?];
        let (step, share) = ((after - before).abs(), (after - before).abs() / before.max(after));
        let most = |figure| {
            sides
                .iter()
                .zip(groups)
                .filter_map(|(side, group)| side.values(group, &figure))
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
            Figure::Culprit(_, LossKind::Reply) => {
                (after >= NEW_CULPRIT_FACTOR * before && step >= COSTLY, step.min(1.0))
            }
            Figure::Culprit(..) => {
                (after >= NEW_CULPRIT_FACTOR * before && step >= LEAST_RATE, step)
            }
            // A few samples a second cannot tell a smaller change. Many callers can wait for one thread.
            Figure::RepliesOwed | Figure::RepliesAwaited => {
                (share >= COSTLY && step >= COSTLY, step.min(1.0))
            }
            _ => (share >= 0.1 && step >= LEAST_RATE, step),
        };
        let is_real =
            *figure == Figure::OomKills || is_beyond_the_variation(&each_before, &each_after);
        let is_guess = groups[1].is_some_and(|group| group.is_guess(figure));
        let change = || Self { figure: figure.clone(), before, after, impact, is_guess };
        (is_large && is_real).then(change)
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
