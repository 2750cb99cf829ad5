//! Shares out each CPU's interrupts and steal, as `/proc/stat` has them, among the tasks that ran there.
//!
//! A task counts as having run where it last did. One that has exited counts nowhere.

use std::collections::HashMap;

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::ActiveTask;
use cgmeter_model::{Field, Usage, rescale};

use crate::probe::KernelFeatures;
use crate::probe::host::CpuTimes;

/// `/proc/stat` counts in steps of 10 ms, so one step does not show when the time was lost.
const TWO_STEPS_NS: u64 = 20_000_000;

/// A cgroup's share of one reading is kept from a tenth of such a step. Less is rounding, and would
/// give every idle workload these fields.
const RESOLUTION_NS: u64 = 1_000_000;

/// What one cgroup lost, and the CPUs on which it lost time to interrupts.
#[derive(Default)]
pub struct Taken {
    pub usage: Usage,
    pub interrupted_cpus: Vec<u32>,
}

/// Returns what each cgroup lost. `times` are each CPU's deltas over `elapsed_ns`, in which `tasks` ran.
pub fn share(
    times: &HashMap<u32, CpuTimes>,
    tasks: &[ActiveTask],
    elapsed_ns: u64,
    kernel: KernelFeatures,
) -> HashMap<CgroupId, Taken> {
    let mut by_cpu = HashMap::<u32, Vec<&ActiveTask>>::new();
    for task in tasks {
        if let Some(cpu_times) = times.get(&task.cpu)
            && cpu_times.interrupt_ns.max(cpu_times.steal_ns) != 0
        {
            by_cpu.entry(task.cpu).or_default().push(task);
        }
    }
    let mut taken = HashMap::<CgroupId, Taken>::new();
    for (cpu, tasks) in by_cpu {
        let CpuTimes { idle_ns, steal_ns, interrupt_ns } = times[&cpu];
        let (ksoftirqd, tasks): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|task| is_ksoftirqd(task));
        let cpu_ns_of = |tasks: &[&ActiveTask]| tasks.iter().map(|task| task.cpu_ns).sum::<u64>();
        // `/proc/stat` counts the time of `ksoftirqd` as softirq, though tasks only wait behind it.
        let threaded_ns = cpu_ns_of(&ksoftirqd).min(interrupt_ns);
        let all_direct_ns = interrupt_ns - threaded_ns;
        let busy_ns = cpu_ns_of(&tasks);
        let all_ns = (busy_ns + idle_ns).max(elapsed_ns.saturating_sub(interrupt_ns + steal_ns));
        for task in tasks {
            let behind_ns = rescale(task.wait_ns, threaded_ns, threaded_ns + busy_ns - task.cpu_ns);
            let behind_ns = behind_ns.min(threaded_ns);
            let direct_ns = rescale(all_direct_ns, task.cpu_ns, all_ns);
            let stolen_ns = rescale(steal_ns, task.cpu_ns, all_ns);
            let in_cpu_time_ns = direct_ns * u64::from(kernel.cpu_time_has_interrupts)
                + stolen_ns * u64::from(kernel.cpu_time_has_steal);
            let parts = [
                (Field::InterruptsStallNs, direct_ns + behind_ns),
                (Field::StealStallNs, stolen_ns),
                (Field::StalledCpuNs, in_cpu_time_ns),
                (Field::StalledWaitNs, behind_ns),
            ];
            let Taken { usage, interrupted_cpus } = taken.entry(task.cgroup).or_default();
            for (field, ns) in parts {
                if ns != 0 {
                    usage.increase(field, ns);
                }
            }
            if direct_ns + behind_ns != 0 && interrupted_cpus.last() != Some(&cpu) {
                interrupted_cpus.push(cpu);
            }
        }
    }
    taken.retain(|_, taken| taken.usage.stall_ns() >= RESOLUTION_NS);
    taken
}

/// How much of the wait of one cgroup's `tasks` the steal on their CPUs could account for.
///
/// A wait is timed by the run queue's clock, which goes on during steal, and is blamed on whoever held
/// the CPU. If the hypervisor takes the CPU just then, a wait of microseconds lasts as long as the steal.
/// So steal is not spread evenly over waits, and nothing less than all of it is a bound.
pub fn wait_under_steal_ns(
    times: &HashMap<u32, CpuTimes>,
    tasks: &[ActiveTask],
    elapsed_ns: u64,
) -> u64 {
    // By CPU. Only those with steal are here, so most hosts allocate nothing.
    let mut waits_ns = HashMap::<u32, u64>::new();
    for task in tasks {
        if times.get(&task.cpu).is_some_and(|times| times.steal_ns >= TWO_STEPS_NS) {
            *waits_ns.entry(task.cpu).or_default() += task.wait_ns;
        }
    }
    let mut total_ns = 0;
    for (cpu, wait_ns) in waits_ns {
        let steal_ns = times[&cpu].steal_ns;
        // Where several threads are waiting on average, each of them waits through the steal.
        let for_all_threads_ns = rescale(steal_ns, wait_ns, elapsed_ns).max(steal_ns);
        total_ns += wait_ns.min(for_all_threads_ns);
    }
    total_ns
}

/// [`share`] takes all of a task's wait to have passed on a run queue. This takes off what passed under
/// a quota, and returns the time lost to interrupts that remains.
pub fn without_throttling(usage: &mut Usage) -> Option<u64> {
    let all_ns = usage.get(Field::InterruptsStallNs)?;
    let behind_ns = usage.or_zero(Field::StalledWaitNs);
    let on_run_queue_ns = usage.wait_ns().saturating_sub(usage.or_zero(Field::BlameThrottledNs));
    let excess_ns = behind_ns.saturating_sub(on_run_queue_ns);
    for (field, ns) in [(Field::InterruptsStallNs, all_ns), (Field::StalledWaitNs, behind_ns)] {
        let rest_ns = ns.saturating_sub(excess_ns);
        usage.set(field, if rest_ns == 0 { None } else { Some(rest_ns) });
    }
    usage.get(Field::InterruptsStallNs)
}

fn is_ksoftirqd(task: &ActiveTask) -> bool {
    task.is_kernel_thread != 0 && bytemuck::bytes_of(&task.comm).starts_with(b"ksoftirqd/")
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// A second on CPU 1, in milliseconds: its idle, interrupts and steal, and the CPU time and wait of
    /// `ksoftirqd` and two cgroups. Expects the first one's interrupts, steal, and wait among those.
    fn check(times: [u64; 3], tasks: [[u64; 2]; 3], expected: [u64; 3]) {
        let [idle_ns, interrupt_ns, steal_ns] = times.map(|ms| ms * MS);
        let task = |(id, [cpu, wait]): (u64, [u64; 2])| ActiveTask {
            cgroup: CgroupId(id),
            cpu_ns: cpu * MS,
            wait_ns: wait * MS,
            comm: bytemuck::cast(*b"ksoftirqd/1\0\0\0\0\0"),
            cpu: 1,
            is_kernel_thread: (id == 1).into(),
            ..bytemuck::Zeroable::zeroed()
        };
        let times = HashMap::from([(1, CpuTimes { idle_ns, steal_ns, interrupt_ns })]);
        let tasks: Vec<_> = (1..).zip(tasks).map(task).collect();
        let mut taken = share(&times, &tasks, 1000 * MS, KernelFeatures::default());
        let usage = taken.remove(&CgroupId(2)).unwrap_or_default().usage;
        let fields = [Field::InterruptsStallNs, Field::StealStallNs, Field::StalledWaitNs];
        assert_eq!(fields.map(|field| usage.or_zero(field) / MS), expected);
    }

    #[test]
    fn each_loses_by_how_long_it_ran_there() {
        check([0, 600, 0], [[0, 0], [400, 0], [0, 0]], [600, 0, 0]);
        check([0, 200, 200], [[0, 0], [150, 0], [450, 0]], [50, 50, 0]);
        check([600, 200, 0], [[0, 0], [200, 0], [0, 0]], [50, 0, 0]);
    }

    #[test]
    fn a_wait_behind_ksoftirqd_is_lost_to_interrupts() {
        check([0, 700, 0], [[500, 0], [500, 500], [0, 0]], [700, 0, 500]);
        check([0, 300, 0], [[300, 0], [400, 600], [300, 700]], [300, 0, 300]);
    }

    #[test]
    fn steal_can_account_for_a_wait_on_its_own_cpu_up_to_its_length() {
        // A second in which CPU 1 has this steal, and tasks wait for so long on these CPUs.
        let under_steal_ms = |steal_ms: u64, waits: &[(u32, u64)]| {
            let times = |steal_ns| CpuTimes { idle_ns: 0, steal_ns, interrupt_ns: 0 };
            let times = HashMap::from([(0, times(0)), (1, times(steal_ms * MS))]);
            let task = |&(cpu, wait_ms): &(u32, u64)| ActiveTask {
                cpu,
                wait_ns: wait_ms * MS,
                ..bytemuck::Zeroable::zeroed()
            };
            wait_under_steal_ns(&times, &Vec::from_iter(waits.iter().map(task)), 1000 * MS) / MS
        };
        assert_eq!(under_steal_ms(190, &[(1, 40)]), 40);
        assert_eq!(under_steal_ms(190, &[(0, 40)]), 0);
        assert_eq!(under_steal_ms(0, &[(1, 40)]), 0);
        assert_eq!(under_steal_ms(190, &[(1, 750)]), 190);
        assert_eq!(under_steal_ms(190, &[(1, 750); 4]), 570);
        // The 1% that many VMs always lose must not hide a neighbour.
        assert_eq!(under_steal_ms(10, &[(1, 20)]), 0);
    }

    #[test]
    fn small_losses_are_kept_too() {
        check([0, 40, 10], [[0, 0], [950, 0], [0, 0]], [40, 10, 0]);
    }
}
