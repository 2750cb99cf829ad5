//! How much each CPU had to spare in a window.

use std::collections::BTreeMap;

use cgmeter_model::{Confinement, Interval, Row};

use super::intent;
use super::thresholds::{FULL, MOST};

/// The share of each CPU that was idle, or held by a workload that yields it on demand.
/// It is empty if idle time was not measured by CPU.
pub struct CpuLoad(BTreeMap<u32, f64>);

impl CpuLoad {
    pub fn of(intervals: &[Interval]) -> Self {
        let length_ns: u64 = intervals.iter().map(|interval| interval.span.ns()).sum();
        let share = |ns: u64| ns as f64 / length_ns.max(1) as f64;
        let mut spare = BTreeMap::<u32, f64>::new();
        for (cpu, idle_ns) in intervals.iter().flat_map(|one| &one.health.idle_ns_by_cpu) {
            *spare.entry(*cpu).or_default() += share(*idle_ns);
        }
        let rows = intervals.iter().flat_map(|interval| &interval.rows);
        for row in rows.filter(|row| intent::yields(row)) {
            let confinement = confinement_of(row);
            let count = confinement.map_or(spare.len(), |confined| confined.cpus.len());
            for (_, spare) in spare.iter_mut().filter(|(cpu, _)| allows(confinement, **cpu)) {
                *spare += share(row.usage.cpu_ns()) / count as f64;
            }
        }
        Self(spare)
    }

    /// How busy the CPUs were that a workload may use, from 0 to 1.
    pub fn busy_share(&self, confinement: Option<&Confinement>) -> Option<f64> {
        let (busy, count) = self.busy_cpus_and_count(confinement)?;
        Some(busy / count as f64)
    }

    /// How many CPUs' worth of work ran on them.
    pub fn busy_cpus(&self, confinement: Option<&Confinement>) -> Option<f64> {
        self.busy_cpus_and_count(confinement).map(|(busy, _)| busy)
    }

    /// The CPUs that a confined workload may not use, and that had room for `wanted_cpus` of work or
    /// were mostly idle.
    pub fn spare_elsewhere(&self, confinement: Option<&Confinement>, wanted_cpus: f64) -> Vec<u32> {
        let least_spare = wanted_cpus.clamp(1.0 - FULL, MOST);
        let is_spare =
            |(cpu, spare): &(&u32, &f64)| !allows(confinement, **cpu) && **spare >= least_spare;
        self.0.iter().filter(is_spare).map(|(cpu, _)| *cpu).collect()
    }

    fn busy_cpus_and_count(&self, confinement: Option<&Confinement>) -> Option<(f64, usize)> {
        let allowed = self.0.iter().filter(|(cpu, _)| allows(confinement, **cpu));
        let each = allowed.map(|(_, spare)| ((1.0 - spare).max(0.0), 1));
        each.reduce(|(busy, count), (more, one)| (busy + more, count + one))
    }
}

pub fn confinement_of(row: &Row) -> Option<&Confinement> {
    row.details.setup.as_ref()?.confinement.as_ref()
}

fn allows(confinement: Option<&Confinement>, cpu: u32) -> bool {
    confinement.is_none_or(|confined| confined.cpus.binary_search(&cpu).is_ok())
}
