//! How much neighbours slowed a workload while it ran, or why that cannot be told.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Workload;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interference<W = Arc<Workload>> {
    /// The CPU time that the estimates stand for. It is zero if there were too few samples.
    pub examined_ns: u64,
    /// Whether progress was measured per cycle, which a change of frequency does not affect.
    pub is_per_cycle: bool,
    /// The slowdown that cost the most time comes first.
    pub slowdowns: Vec<Slowdown<W>>,
    /// Neighbours that are neither blamed nor cleared.
    pub undecided: Vec<(Doubt, W)>,
    /// Whether the workload is slower beside something that cannot be named: the root cgroup, a cgroup
    /// that is not measured, or two that always run together.
    pub has_unnamed_culprit: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slowdown<W = Arc<Workload>> {
    pub workload: W,
    /// The running time that this neighbour cost the victim.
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
    /// The CPUs on which the neighbour would not share that part. Isolated ones are left out.
    pub other_cpus: Vec<u32>,
    /// The neighbour's `llc-misses` in a second of running.
    pub misses_per_second: Option<f64>,
    /// The factor by which the victim's own `llc-misses` rise while the neighbour runs.
    pub misses_factor: Option<f64>,
}

/// The part of the processor that a victim shares with its neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedPart {
    Core,
    Cache,
    Package,
}

/// Why a neighbour is neither blamed nor cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The neighbour never stopped, so there is no time without it to compare with.
    AlwaysRuns,
    /// The victim is slower while it runs, but one wakes the other: a call or a lock would explain that.
    Coupled,
    /// The victim is slower while it runs, and no closer look has yet shown whether one wakes the other.
    Unconfirmed,
    /// The victim is slower while it runs on another core, but `llc-misses` show no cause for that.
    NoMisses,
}

impl Interference {
    /// Times add up. Of two estimates for one neighbour the later is kept, as it rests on more samples.
    pub fn add(&mut self, later: &Self) {
        self.examined_ns += later.examined_ns;
        self.is_per_cycle = later.is_per_cycle;
        self.has_unnamed_culprit |= later.has_unnamed_culprit;
        for more in &later.slowdowns {
            match self.slowdowns.iter_mut().find(|known| known.workload.key == more.workload.key) {
                Some(known) => *known = Slowdown { ns: known.ns + more.ns, ..more.clone() },
                None => self.slowdowns.push(more.clone()),
            }
        }
        self.slowdowns.sort_by_key(|slowdown| Reverse(slowdown.ns));
        self.undecided.retain(|(_, neighbour)| !later.mentions(neighbour));
        self.undecided.extend(later.undecided.iter().cloned());
    }

    fn mentions(&self, neighbour: &Workload) -> bool {
        self.slowdowns.iter().any(|slowdown| slowdown.workload.key == neighbour.key)
            || self.undecided.iter().any(|(_, workload)| workload.key == neighbour.key)
    }
}

impl<W> Interference<W> {
    /// The same with each workload in another form, such as its number in a recording. `None` if
    /// `convert` fails for any of them.
    pub fn with<T>(&self, mut convert: impl FnMut(&W) -> Option<T>) -> Option<Interference<T>> {
        let mut slowdowns = Vec::with_capacity(self.slowdowns.len());
        for Slowdown { workload, ns, estimate } in &self.slowdowns {
            slowdowns.push(Slowdown {
                workload: convert(workload)?,
                ns: *ns,
                estimate: estimate.clone(),
            });
        }
        let mut undecided = Vec::with_capacity(self.undecided.len());
        for (doubt, workload) in &self.undecided {
            undecided.push((*doubt, convert(workload)?));
        }
        Some(Interference {
            examined_ns: self.examined_ns,
            is_per_cycle: self.is_per_cycle,
            has_unnamed_culprit: self.has_unnamed_culprit,
            slowdowns,
            undecided,
        })
    }
}
