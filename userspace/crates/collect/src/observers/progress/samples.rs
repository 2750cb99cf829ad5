//! The samples of progress from the latest turns, which were all on one cache.

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_abi::CgroupId;
use cgmeter_abi::progress::ProgressSample;
use cgmeter_interference::Run;

use crate::observers::included;
use crate::sources::topology::CacheDomain;
use crate::workload::{PendingWorkload, Tree};

/// The most runs that an estimate rests on.
pub const MOST_RUNS: usize = 200_000;

/// The samples start afresh after this many cgroups, so that those which come and go cannot use up the numbers.
const MOST_CGROUPS: usize = 4096;

/// The number that stands for all the workloads that cannot be named.
const UNNAMED: u16 = 0;

#[derive(Default)]
pub struct Samples {
    pub domain: Option<CacheDomain>,
    pub turns: Vec<Turn>,
    pub runs: Vec<Run>,
    /// The workloads, by their numbers in the runs. The entry for [`UNNAMED`] is `None`.
    pub workloads: Vec<Option<Arc<PendingWorkload>>>,
    pub numbers: HashMap<CgroupId, u16>,
}

pub struct Turn {
    pub began_mono_ns: u64,
    pub length_ns: u64,
}

impl Samples {
    /// Drops the oldest turns, to make room for another on `domain`.
    pub fn make_room(&mut self, domain: CacheDomain, turns_to_keep: usize) {
        if self.domain.as_ref() != Some(&domain) || self.numbers.len() > MOST_CGROUPS {
            *self = Self { domain: Some(domain), workloads: vec![None], ..Self::default() };
        }
        while !self.turns.is_empty()
            && (self.turns.len() > turns_to_keep || self.runs.len() > MOST_RUNS / 2)
        {
            self.turns.remove(0);
            let kept_from_ns = self.turns.first().map_or(u64::MAX, |turn| turn.began_mono_ns);
            self.runs.retain(|run| run.start_ns + u64::from(run.ns) >= kept_from_ns);
        }
    }

    pub fn add(&mut self, tree: &Tree, cpu: u32, sample: &ProgressSample) {
        let Some(domain) = &self.domain else { return };
        let Ok(cpu_position) = domain.cpus.binary_search(&cpu) else { return };
        let workload = self.number_of(tree, sample.cgroup);
        let [progress, cycles, misses] = sample
            .counts
            .map(|count| if count == ProgressSample::UNCOUNTED { None } else { Some(count) });
        self.runs.push(Run {
            start_ns: sample.start_mono_ns,
            ns: sample.ns,
            thread: sample.pid,
            workload,
            cpu: cpu_position as u16,
            is_first: sample.is_first != 0,
            progress,
            cycles,
            misses,
        });
    }

    /// The number of a cgroup's workload, which is given one if it has none yet.
    fn number_of(&mut self, tree: &Tree, id: CgroupId) -> u16 {
        *self.numbers.entry(id).or_insert_with(|| {
            let pending = included(tree, id).map(|cgroup| &cgroup.pending);
            let path = pending.map(|pending| &pending.path);
            let known = self
                .workloads
                .iter()
                .position(|known| known.as_ref().map(|workload| &workload.path) == path);
            let number = known.unwrap_or_else(|| {
                self.workloads.push(pending.cloned());
                self.workloads.len() - 1
            });
            number.try_into().unwrap_or(UNNAMED)
        })
    }
}
