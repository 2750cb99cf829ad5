//! How much each CPU had to spare in a window, as one workload finds it.

use std::collections::{BTreeMap, BTreeSet};

use cgmeter_model::{Confinement, Interval, Row};

use super::intent;
use super::thresholds::{FULL, MOST};

pub struct CpuLoad<'a> {
    /// The share of the time for which each CPU was idle. It is empty if that was not measured.
    idle: BTreeMap<u32, f64>,
    length_ns: u64,
    /// The rows of the workloads that are set up to give way.
    yielding: Vec<&'a Row>,
    /// The sets of CPUs that cpusets give to some workloads.
    cpusets: BTreeSet<&'a [u32]>,
    isolated: BTreeSet<u32>,
}

impl<'a> CpuLoad<'a> {
    pub fn of(window: &'a [Interval]) -> Self {
        let length_ns = window.iter().map(|interval| interval.span.ns()).sum::<u64>().max(1);
        let mut idle = BTreeMap::<u32, f64>::new();
        for (cpu, idle_ns) in window.iter().flat_map(|interval| &interval.health.idle_ns_by_cpu) {
            *idle.entry(*cpu).or_default() += *idle_ns as f64 / length_ns as f64;
        }
        let rows = || window.iter().flat_map(|interval| &interval.rows);
        let in_cpusets =
            rows().filter_map(confinement_of).filter(|confined| confined.cpuset.is_some());
        Self {
            idle,
            length_ns,
            yielding: rows().filter(|row| intent::yields(row)).collect(),
            cpusets: in_cpusets.map(|confined| confined.cpus.as_slice()).collect(),
            isolated: window
                .iter()
                .flat_map(|interval| &interval.health.isolated_cpus)
                .copied()
                .collect(),
        }
    }

    /// How many of the CPUs that a workload may use were busy with work that does not give way to it,
    /// and how many it may use.
    pub fn busy_and_allowed(&self, own: &Row) -> Option<(f64, usize)> {
        let spare = self.spare_for(own);
        let allowed = spare.iter().filter(|(cpu, _)| allows(confinement_of(own), **cpu));
        let each = allowed.map(|(_, spare)| ((1.0 - spare).max(0.0), 1));
        each.reduce(|(busy, count), (more, one)| (busy + more, count + one))
    }

    /// As many of the CPUs that a confined workload may not use as would hold its work, the idlest first
    /// taken. Those that are set aside for others are left alone.
    pub fn spare_elsewhere(&self, own: &Row) -> Vec<u32> {
        let Some(confinement) = confinement_of(own) else { return Vec::new() };
        // The kubelet gives out a pod's CPUs, and takes back any change.
        if confinement.cpuset.is_some() && own.workload.attribute("cgmeter.pod.qos").is_some() {
            return Vec::new();
        }
        // One that has only isolated CPUs was put there on purpose.
        if confinement.cpus.iter().all(|cpu| self.isolated.contains(cpu)) {
            return Vec::new();
        }
        let is_apart = |cpus: &&&[u32]| !cpus.iter().any(|cpu| allows(Some(confinement), *cpu));
        let of_others = self.cpusets.iter().filter(is_apart).copied().flatten();
        let reserved = BTreeSet::from_iter(of_others.chain(&self.isolated));
        let mut wanted_cpus = own.share(own.usage.cpu_ns());
        let least_spare = wanted_cpus.clamp(1.0 - FULL, MOST);
        let mut spare = Vec::from_iter(self.spare_for(own).into_iter().filter(|(cpu, spare)| {
            !allows(Some(confinement), *cpu) && !reserved.contains(cpu) && *spare >= least_spare
        }));
        spare.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let mut taken = BTreeSet::new();
        for (cpu, spare) in spare {
            taken.insert(cpu);
            wanted_cpus -= spare;
            if wanted_cpus <= 0.0 {
                break;
            }
        }
        taken.into_iter().collect()
    }

    fn spare_for(&self, own: &Row) -> BTreeMap<u32, f64> {
        let mut spare = self.idle.clone();
        for row in self.yielding.iter().filter(|row| intent::gives_way_to(row, own)) {
            let confinement = confinement_of(row);
            let count = confinement.map_or(spare.len(), |confined| confined.cpus.len());
            for (_, spare) in spare.iter_mut().filter(|(cpu, _)| allows(confinement, **cpu)) {
                *spare += row.usage.cpu_ns() as f64 / self.length_ns as f64 / count as f64;
            }
        }
        spare
    }
}

pub fn confinement_of(row: &Row) -> Option<&Confinement> {
    row.details.setup.as_ref()?.confinement.as_ref()
}

fn allows(confinement: Option<&Confinement>, cpu: u32) -> bool {
    confinement.is_none_or(|confined| confined.cpus.binary_search(&cpu).is_ok())
}
