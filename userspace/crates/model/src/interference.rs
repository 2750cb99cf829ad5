//! How much neighbours slowed a workload while it ran, or why that cannot be told.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Workload;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interference<W = Arc<Workload>> {
    /// The CPU time that the estimates stand for. It is zero if there were too few samples.
    pub examined_ns: u64,
    /// Whether progress was taken for each cycle, which a change of frequency leaves alone.
    pub is_per_cycle: bool,
    /// The costliest first.
    pub slowdowns: Vec<Slowdown<W>>,
    /// Neighbours that are neither blamed nor cleared.
    pub undecided: Vec<(Doubt, W)>,
    /// Whether it is slower beside the root cgroup, a cgroup that is not measured, or two that always run together.
    pub has_unnamed_culprit: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slowdown<W = Arc<Workload>> {
    pub workload: W,
    /// The running time that it cost.
    pub ns: u64,
    pub estimate: SlowdownEstimate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowdownEstimate {
    /// The share of its progress that the victim loses while the neighbour runs, and its 95% interval.
    pub share: f64,
    pub low: f64,
    pub high: f64,
    pub shared: SharedPart,
    /// The CPUs on which the neighbour would not share that part.
    pub other_cpus: Vec<u32>,
    /// The neighbour's `llc-misses` in a second of running, and how many times its own the victim then has.
    pub misses_per_second: Option<f64>,
    pub misses_factor: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedPart {
    Core,
    Cache,
    Package,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// It gave nothing to compare.
    AlwaysRuns,
    /// The victim is slower while it runs, but one wakes the other: a call or a lock would explain that.
    Coupled,
    /// The same, but no closer look has yet shown whether they do.
    Unconfirmed,
    /// The victim is slower while it runs on another core, but `llc-misses` show no cause for that.
    NoMisses,
}

impl Interference {
    /// Of two estimates the later stands, as it rests on more.
    pub fn add(&mut self, later: &Self) {
        self.examined_ns += later.examined_ns;
        self.is_per_cycle = later.is_per_cycle;
        self.has_unnamed_culprit |= later.has_unnamed_culprit;
        for more in &later.slowdowns {
            match self.slowdowns.iter_mut().find(|it| it.workload.key == more.workload.key) {
                Some(it) => *it = Slowdown { ns: it.ns + more.ns, ..more.clone() },
                None => self.slowdowns.push(more.clone()),
            }
        }
        self.slowdowns.sort_by_key(|it| Reverse(it.ns));
        let is_settled = |workload: &Workload| {
            later
                .slowdowns
                .iter()
                .map(|it| &it.workload)
                .chain(later.undecided.iter().map(|it| &it.1))
                .any(|it| it.key == workload.key)
        };
        self.undecided.retain(|(_, workload)| !is_settled(workload));
        self.undecided.extend(later.undecided.iter().cloned());
    }
}

impl<W> Interference<W> {
    /// The same with the workloads known in another way. `None` if one is not.
    pub fn with<T>(&self, mut other: impl FnMut(&W) -> Option<T>) -> Option<Interference<T>> {
        let slowdown = |it: &Slowdown<W>| {
            Some(Slowdown {
                workload: other(&it.workload)?,
                ns: it.ns,
                estimate: it.estimate.clone(),
            })
        };
        Some(Interference {
            examined_ns: self.examined_ns,
            is_per_cycle: self.is_per_cycle,
            has_unnamed_culprit: self.has_unnamed_culprit,
            slowdowns: self.slowdowns.iter().map(slowdown).collect::<Option<_>>()?,
            undecided: self
                .undecided
                .iter()
                .map(|(doubt, it)| Some((*doubt, other(it)?)))
                .collect::<Option<_>>()?,
        })
    }
}
