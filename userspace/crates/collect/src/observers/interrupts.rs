//! Follows the time that workloads lose to interrupts and to the hypervisor, and on which CPUs.

use std::collections::{BTreeSet, HashMap};

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::ActiveTask;
use cgmeter_model::{Field, Key, Row, Usage};

use super::workload_of;
use crate::accounting::interrupts;
use crate::accounting::stalls::Softirqs;
use crate::probe::KernelFeatures;
use crate::probe::host::CpuTimes;
use crate::workload::Tree;

/// Interrupts call for a closer look once they take one part in this many of a CPU from a cgroup.
const LOOK_PART: u64 = 7;

/// A row lists its interrupted CPUs once it has lost one part in this many of its span on them.
const LISTED_PART: u64 = 100;

pub struct InterruptWatch {
    kernel: KernelFeatures,
    /// Each CPU's line in `/proc/stat` at the last reading.
    cpu_times: HashMap<u32, CpuTimes>,
    /// The CPUs on which each workload has lost time to interrupts in this interval.
    interrupted_cpus: HashMap<Key, BTreeSet<u32>>,
    wants_look: bool,
}

impl InterruptWatch {
    pub fn new(kernel: KernelFeatures) -> Self {
        Self {
            kernel,
            cpu_times: HashMap::new(),
            interrupted_cpus: HashMap::new(),
            wants_look: false,
        }
    }

    pub fn take_baseline(&mut self, cpu_times: HashMap<u32, CpuTimes>) {
        self.cpu_times = cpu_times;
    }

    /// Takes in each CPU's times since boot, and returns how much they have grown since the last reading.
    pub fn cpu_deltas(&mut self, cpu_times: HashMap<u32, CpuTimes>) -> HashMap<u32, CpuTimes> {
        let before = std::mem::replace(&mut self.cpu_times, cpu_times);
        let delta = |(cpu, now): (&u32, &CpuTimes)| Some((*cpu, now.since(*before.get(cpu)?)));
        self.cpu_times.iter().filter_map(delta).collect()
    }

    /// Takes in each CPU's times, and the tasks that ran, in the `elapsed_ns` since the last reading.
    /// Returns what to charge to each cgroup.
    pub fn observe(
        &mut self,
        tree: &Tree,
        cpu_deltas: &HashMap<u32, CpuTimes>,
        tasks: &[ActiveTask],
        elapsed_ns: u64,
    ) -> Vec<(CgroupId, Usage)> {
        let mut charges = Vec::new();
        for (id, taken) in interrupts::share(cpu_deltas, tasks, elapsed_ns, self.kernel) {
            self.wants_look |=
                taken.usage.or_zero(Field::InterruptsStallNs) > elapsed_ns / LOOK_PART;
            if let Some(key) = workload_of(tree, id) {
                self.interrupted_cpus.entry(key).or_default().extend(taken.interrupted_cpus);
            }
            charges.push((id, taken.usage));
        }
        charges
    }

    /// Whether a cgroup has lost enough since the last call for a look at the softirqs to be worthwhile.
    pub fn take_wants_look(&mut self) -> bool {
        std::mem::take(&mut self.wants_look)
    }

    /// Notes the part of a row's interrupts that delivered its own packets, and where the rest was.
    /// `softirqs` is what a look has seen of them, and over how many nanoseconds.
    pub fn explain(&self, row: &mut Row, softirqs: Option<(&Softirqs, u64)>) {
        let Row { workload, usage, details, span, .. } = row;
        let Some(lost_ns) = interrupts::without_throttling(usage) else { return };
        // The rest passed on the run queue, behind `ksoftirqd`.
        let on_cpu_ns = lost_ns.saturating_sub(usage.or_zero(Field::StalledWaitNs));
        let own_share = softirqs.map_or(0.0, |(softirqs, _)| softirqs.own_share(&workload.key));
        let own_ns = ((on_cpu_ns as f64 * own_share) as u64).min(lost_ns);
        usage.set(Field::InterruptsSelfNs, (own_ns != 0).then_some(own_ns));

        if lost_ns > span.ns() / LISTED_PART
            && let Some(cpus) = self.interrupted_cpus.get(&workload.key)
        {
            let findings = details.findings_mut();
            findings.interrupted_cpus = cpus.iter().copied().collect();
            if let Some((softirqs, looked_ns)) = softirqs {
                softirqs.name_busiest(findings, looked_ns);
            }
        }
    }

    pub fn end_interval(&mut self) {
        self.interrupted_cpus.clear();
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::sample;

    use super::*;
    use crate::sources::fake_tree;

    const MS: u64 = 1_000_000;
    const NET_RX: u32 = 3;

    fn cpu_1(interrupt_ms: u64) -> HashMap<u32, CpuTimes> {
        [(1, CpuTimes { idle_ns: 0, steal_ns: 0, interrupt_ns: interrupt_ms * MS })].into()
    }

    #[test]
    fn heavy_interrupts_ask_for_one_look_and_are_split_by_what_it_saw() {
        let mut watch = InterruptWatch::new(KernelFeatures::default());
        watch.take_baseline(cpu_1(5000));
        let task = ActiveTask {
            cgroup: CgroupId(2),
            cpu_ns: 400 * MS,
            cpu: 1,
            ..bytemuck::Zeroable::zeroed()
        };
        let deltas = watch.cpu_deltas(cpu_1(5600));
        let charges = watch.observe(&fake_tree(&["/a"], None), &deltas, &[task], 1000 * MS);
        let lost = [(Field::InterruptsStallNs, 600 * MS)];
        assert_eq!(charges, [(CgroupId(2), Usage::from_iter(lost))]);
        assert_eq!([watch.take_wants_look(), watch.take_wants_look()], [true, false]);

        let mut row = sample::row(sample::cgroup("/a"), &lost);
        let mut softirqs = Softirqs::default();
        softirqs.add(row.workload.key.clone(), [400 * MS, 100 * MS]);
        softirqs.add_on_cpu(1, NET_RX, 300 * MS);
        watch.explain(&mut row, Some((&softirqs, 1000 * MS)));
        let parts = [Field::InterruptsSelfNs, Field::InterruptsStallNs];
        assert_eq!(parts.map(|field| row.usage.or_zero(field) / MS), [150, 600]);
        let findings = row.details.findings_mut();
        assert_eq!(findings.interrupted_cpus, [1]);
        assert_eq!(findings.softirq.as_deref(), Some("NET_RX"));
    }
}
