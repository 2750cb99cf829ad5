//! What a workload's tasks did, until it becomes the details of a row.

use std::cmp::Reverse;

use cgmeter_abi::stalls::{ActiveTask, ExitedDetail};
use cgmeter_abi::states::policy;
use cgmeter_model::round_estimate;

use crate::probe::name_of;
use cgmeter_model::{Field, Loss, MOST_PROCESSES, Process, Row, TaskSummary, Threads};

/// Once twice this many processes are known, only this many of the busiest are kept.
const KEPT_PROCESSES: usize = 128;

/// A process that ran and waited for less than one part in this many of the time is not listed.
const LEAST_ACTIVE_PART: u64 = 1000;

/// Threads are counted for a workload that waited for itself for one part in this many of the time.
const LEAST_OWN_WAIT_PART: u64 = 100;

/// The busiest thread is noted if it ran for one part in this many of the time.
const LEAST_BUSY_THREAD_PART: u64 = 4;

/// Less wait than this under steal cannot change a verdict, and is not worth recording.
const LEAST_WAIT_UNDER_STEAL_NS: u64 = 500_000;

/// A row lists at most this many ways in which its processes died, and counts the rest together.
const MOST_ENDINGS: usize = 8;

#[derive(Default)]
pub struct Tasks {
    /// A process can be here more than once.
    processes: Vec<TaskTimes>,
    threads: Option<Threads>,
    busiest_thread: BusiestThread,
    longest_wait_ns: Option<u64>,
    /// How much of their wait steal could account for.
    pub wait_under_steal_ns: u64,
    /// Most workloads have none.
    summary: Option<Box<TaskSummary>>,
    losses: Vec<Loss>,
}

/// The CPU time of the busiest thread of each reading, summed. One reading can bring several cgroups.
#[derive(Clone, Copy, Default)]
struct BusiestThread {
    earlier_ns: u64,
    latest_ns: u64,
    latest_read_mono_ns: u64,
}

struct TaskTimes {
    /// The process's id, or zero, and its `comm`.
    process: (u32, [u64; 2]),
    cpu_ns: u64,
    wait_ns: u64,
    real_time_ns: u64,
}

impl Tasks {
    /// Describes one cgroup's tasks in one reading, on a host with so many CPUs.
    pub fn living(tasks: &[ActiveTask], cpus: u32, read_mono_ns: u64) -> Self {
        let allowed_cpus = tasks.iter().map(|task| task.allowed_cpus.min(cpus)).max().unwrap_or(0);
        let threads = Some(Threads { active: tasks.len() as u32, allowed_cpus });
        let processes = Vec::with_capacity(tasks.len());
        let latest_ns = tasks.iter().map(|task| task.cpu_ns).max().unwrap_or(0);
        let busiest_thread =
            BusiestThread { earlier_ns: 0, latest_ns, latest_read_mono_ns: read_mono_ns };
        let mut living = Self { processes, threads, busiest_thread, ..Self::default() };
        for task in tasks {
            living.add_times((task.tgid, task.comm), task.policy, [task.cpu_ns, task.wait_ns]);
            if task.is_agent != 0 {
                let summary = living.summary.get_or_insert_default();
                summary.agent_cpu_ns += task.cpu_ns;
                summary.agent_wait_ns += task.wait_ns;
            }
        }
        living
    }

    pub fn exited(detail: ExitedDetail, comm: [u64; 2], times_ns: [u64; 2]) -> Self {
        let mut exited = Self::default();
        exited.add_times((detail.tgid, comm), detail.policy, times_ns);
        exited
    }

    pub fn summarised(summary: TaskSummary) -> Self {
        Self { summary: Some(summary.into()), ..Self::default() }
    }

    pub fn lost(loss: Loss) -> Self {
        Self { losses: vec![loss], ..Self::default() }
    }

    pub fn waited(ns: u64) -> Self {
        Self { longest_wait_ns: Some(ns), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
            && self.longest_wait_ns.is_none()
            && self.summary.is_none()
            && self.losses.is_empty()
    }

    pub fn add(&mut self, mut other: Self) {
        if let Some(later) = &other.summary {
            self.summary.get_or_insert_default().add(later);
        }
        for loss in &other.losses {
            loss.add_to(&mut self.losses);
        }
        if self.processes.len() < other.processes.len() {
            std::mem::swap(&mut self.processes, &mut other.processes);
        }
        self.longest_wait_ns = self.longest_wait_ns.max(other.longest_wait_ns);
        self.threads =
            self.threads.into_iter().chain(other.threads).max_by_key(|threads| threads.active);
        self.busiest_thread.add(other.busiest_thread);
        self.wait_under_steal_ns += other.wait_under_steal_ns;
        self.processes.append(&mut other.processes);
        if self.processes.len() > 2 * KEPT_PROCESSES {
            self.keep_busiest(KEPT_PROCESSES);
        }
    }

    /// Adds the busiest processes and the findings to a row, whose wait must already be split by cause.
    pub fn describe(mut self, row: &mut Row) {
        self.keep_busiest(MOST_PROCESSES);
        let busiest_thread_ns = self.busiest_thread.earlier_ns + self.busiest_thread.latest_ns;
        if busiest_thread_ns >= row.span.ns() / LEAST_BUSY_THREAD_PART {
            self.summary.get_or_insert_default().busiest_thread_ns = busiest_thread_ns;
        }
        row.details.tasks = self.summary.and_then(|summary| fit_to_row(summary, row));
        row.details.losses = self.losses;
        let Row { span, usage, details, .. } = row;
        let is_notable =
            |times: &TaskTimes| times.cpu_ns + times.wait_ns >= span.ns() / LEAST_ACTIVE_PART;
        let process = |TaskTimes { process: (tgid, comm), cpu_ns, wait_ns, real_time_ns }| {
            Process {
                pid: if tgid == 0 { None } else { Some(tgid) },
                comm: name_of(comm),
                // The tasks are listed a moment after the rows are read.
                cpu_ns: round_estimate(cpu_ns).min(usage.cpu_ns()),
                wait_ns: round_estimate(wait_ns).min(usage.wait_ns()),
                real_time_ns: round_estimate(real_time_ns).min(usage.cpu_ns()),
            }
        };
        details.processes = self.processes.into_iter().filter(is_notable).map(process).collect();
        details.longest_wait_ns = self.longest_wait_ns;
        let behind_nobody_ns =
            usage.or_zero(Field::BlameThrottledNs) + usage.or_zero(Field::BlameUnknownNs);
        let under_steal_ns =
            self.wait_under_steal_ns.min(usage.wait_ns().saturating_sub(behind_nobody_ns));
        if under_steal_ns >= LEAST_WAIT_UNDER_STEAL_NS {
            details.findings_mut().wait_under_steal_ns = under_steal_ns;
        }
        if usage.or_zero(Field::BlameSelfNs) > span.ns() / LEAST_OWN_WAIT_PART {
            details.findings_mut().threads = self.threads;
        }
    }

    fn add_times(&mut self, process: (u32, [u64; 2]), policy: u8, [cpu_ns, wait_ns]: [u64; 2]) {
        let real_time_ns = if policy == policy::REAL_TIME { cpu_ns } else { 0 };
        self.processes.push(TaskTimes { process, cpu_ns, wait_ns, real_time_ns });
        match policy {
            policy::REAL_TIME => self.summary.get_or_insert_default().real_time_ns += cpu_ns,
            policy::IDLE => self.summary.get_or_insert_default().idle_policy_ns += cpu_ns + wait_ns,
            _ => {}
        }
    }

    fn keep_busiest(&mut self, count: usize) {
        self.processes.sort_unstable_by_key(|times| times.process);
        self.processes.dedup_by(|more, sum| {
            let is_same = more.process == sum.process;
            if is_same {
                sum.cpu_ns += more.cpu_ns;
                sum.wait_ns += more.wait_ns;
                sum.real_time_ns += more.real_time_ns;
            }
            is_same
        });
        self.processes.sort_by_key(|times| Reverse((times.cpu_ns, times.wait_ns)));
        self.processes.truncate(count);
    }
}

/// Bounds a summary and rounds its times. Returns `None` if nothing is left of it.
fn fit_to_row(mut summary: Box<TaskSummary>, row: &Row) -> Option<Box<TaskSummary>> {
    let Row { usage, span, .. } = row;
    // The tasks are listed a moment after the rows are read.
    for (ns, most_ns) in [
        (&mut summary.agent_cpu_ns, usage.cpu_ns()),
        (&mut summary.agent_wait_ns, usage.wait_ns()),
        (&mut summary.real_time_ns, usage.cpu_ns()),
        (&mut summary.busiest_thread_ns, usage.cpu_ns().min(span.ns())),
        (&mut summary.idle_policy_ns, usage.cpu_ns() + usage.wait_ns()),
    ] {
        *ns = round_estimate(*ns).min(most_ns);
    }
    // The pauses of several workloads are added up in `overflow`.
    if let Some(pause) = &mut summary.pause {
        pause.ns = pause.ns.min(span.ns());
    }
    summary.deaths.sort_by_key(|deaths| Reverse(deaths.count));
    let rarest = summary.deaths.split_off(summary.deaths.len().min(MOST_ENDINGS));
    summary.other_deaths += rarest.iter().map(|deaths| deaths.count).sum::<u64>();
    for deaths in &mut summary.deaths {
        deaths.lived_ns = round_estimate(deaths.lived_ns);
        deaths.cpu_ns = round_estimate(deaths.cpu_ns);
    }
    (*summary != TaskSummary::default()).then_some(summary)
}

impl BusiestThread {
    fn add(&mut self, mut other: Self) {
        if other.latest_read_mono_ns > self.latest_read_mono_ns {
            std::mem::swap(self, &mut other);
        }
        self.earlier_ns += other.earlier_ns;
        if other.latest_read_mono_ns == self.latest_read_mono_ns {
            self.latest_ns = self.latest_ns.max(other.latest_ns);
        } else {
            self.earlier_ns += other.latest_ns;
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_model::{Deaths, Ending};
    use cgmeter_testing::sample;

    use super::*;

    #[test]
    fn the_most_frequent_endings_are_listed_and_the_rest_are_counted() {
        let mut tasks = Tasks::default();
        for status in 1..=10 {
            let deaths = vec![Deaths {
                ending: Ending::Status(status),
                are_children: true,
                count: status.into(),
                occasions: 1,
                lived_ns: 0,
                cpu_ns: 0,
            }];
            tasks.add(Tasks::summarised(TaskSummary { deaths, ..TaskSummary::default() }));
        }
        let mut row = sample::row(sample::cgroup("/cron"), &[]);
        tasks.describe(&mut row);
        let summary = row.details.tasks.unwrap();
        let counts = Vec::from_iter(summary.deaths.iter().map(|deaths| deaths.count));
        assert_eq!((counts, summary.other_deaths), (vec![10, 9, 8, 7, 6, 5, 4, 3], 3));
    }

    #[test]
    fn threads_in_several_cgroups_do_not_add_up_to_a_busy_one() {
        const CPU_NS: u64 = 1 << 27;
        let thread = ActiveTask { cpu_ns: CPU_NS, ..ActiveTask::zeroed() };
        let mut tasks = Tasks::default();
        for read_mono_ns in [1, 1, 1, 2, 2, 2] {
            tasks.add(Tasks::living(&[thread], 4, read_mono_ns));
        }
        let mut row = sample::row(sample::cgroup("/vm"), &[(Field::CpuNs, 6 * CPU_NS)]);
        tasks.describe(&mut row);
        assert_eq!(row.details.tasks.unwrap().busiest_thread_ns, 2 * CPU_NS);
    }

    #[test]
    fn only_a_wait_behind_a_workload_is_recorded_as_under_steal() {
        const MS: u64 = 1_000_000;
        let under_steal_ms = |unknown_ms: u64| {
            let mut tasks = Tasks::default();
            for _reading in 0..2 {
                tasks.add(Tasks { wait_under_steal_ns: 20 * MS, ..Tasks::default() });
            }
            let fields = [(Field::WaitNs, 50 * MS), (Field::BlameUnknownNs, unknown_ms * MS)];
            let mut row = sample::row(sample::cgroup("/web"), &fields);
            tasks.describe(&mut row);
            row.details.findings.map(|findings| findings.wait_under_steal_ns / MS)
        };
        assert_eq!([0, 45, 50].map(under_steal_ms), [Some(40), Some(5), None]);
    }

    #[test]
    fn the_busiest_processes_outlast_a_crowd_and_those_that_exited_count_by_name() {
        const MS: u64 = 1 << 20;
        let comm = bytemuck::cast(*b"cc\0 old name    ");
        let mut tasks = Tasks::default();
        for tgid in 1..1000 {
            tasks.add(Tasks::exited(ExitedDetail::unpack(0), comm, [MS / 8, 0]));
            tasks.add(Tasks::exited(
                ExitedDetail::unpack(tgid),
                comm,
                [if tgid == 7 { 9 * MS } else { 1 }, 0],
            ));
        }
        let mut row = sample::row(sample::cgroup("/build"), &[(Field::CpuNs, 200 * MS)]);
        tasks.describe(&mut row);
        let listed = row
            .details
            .processes
            .iter()
            .map(|process| (process.pid, &*process.comm, process.cpu_ns / MS));
        assert_eq!(Vec::from_iter(listed), [(None, "cc", 125), (Some(7), "cc", 9)]);
    }
}
