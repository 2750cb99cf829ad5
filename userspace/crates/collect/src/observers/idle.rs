//! Follows how long each CPU is idle.

use std::collections::{BTreeMap, HashMap};

use cgmeter_model::Span;

use crate::probe::host::CpuTimes;

const MS: u64 = 1_000_000;

#[derive(Default)]
pub struct IdleCpus {
    /// The CPUs that have been online since the interval began, or `None` before its first reading.
    idle_ns: Option<BTreeMap<u32, u64>>,
}

impl IdleCpus {
    /// Takes in how much each CPU's times have grown since the last reading.
    pub fn observe(&mut self, deltas: &HashMap<u32, CpuTimes>) {
        let sums = self.idle_ns.get_or_insert_with(|| deltas.keys().map(|cpu| (*cpu, 0)).collect());
        sums.retain(|cpu, _| deltas.contains_key(cpu));
        for (cpu, idle_ns) in sums {
            *idle_ns += deltas[cpu].idle_ns;
        }
    }

    /// The kernel gives whole hundredths of a second, which compress well, and can exceed the span.
    pub fn end_interval(&mut self, span: Span) -> Vec<(u32, u64)> {
        let most_ns = span.ns() / MS * MS;
        self.idle_ns.take().into_iter().flatten().map(|(cpu, ns)| (cpu, ns.min(most_ns))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cpus_that_were_online_throughout_are_listed() {
        let times = |(cpu, ms)| (cpu, CpuTimes { idle_ns: ms * MS, steal_ns: 0, interrupt_ns: 0 });
        let mut idle = IdleCpus::default();
        idle.observe(&[(7, 250), (0, 10), (1, 250)].map(times).into());
        idle.observe(&[(7, 260), (0, 20), (2, 250)].map(times).into());
        let span = Span { start_mono_ns: 0, end_mono_ns: 500 * MS + 123 };
        assert_eq!(idle.end_interval(span), [(0, 30 * MS), (7, 500 * MS)]);
        assert_eq!(idle.end_interval(span), []);
    }
}
