//! Charges stalls, interrupts and processes, and gives each row the causes of its stalls.

use std::collections::HashMap;

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::{ActiveTask, SumKey};
use cgmeter_model::{Field, Key, Resource, Row, Span, Usage};

use super::Collector;
use crate::accounting::stalls::Causes;
use crate::accounting::{Tasks, interrupts, quota};
use crate::probe::host::{self, CpuTimes};

/// The most workloads in an interval whose CPU quotas are read.
const MOST_THROTTLED: usize = 128;

/// Interrupts call for a closer look once they take one part in this many of a workload's CPU.
const NOTABLE_INTERRUPTS: u64 = 7;

impl Collector {
    /// Must come before cgroups are reaped, like the samples.
    pub(super) fn charge_sums(&mut self, sums: Vec<(SumKey, [u64; 2])>, now_ns: u64) {
        for (sum, amounts @ [amount, count]) in sums {
            self.look.observe(&self.tree, sum, amounts);
            let (resource, fields): (_, &[_]) = match sum.kind {
                SumKey::DISK_STALL => (Some(Resource::Disk), &[Field::DiskStallNs]),
                SumKey::MEMORY_STALL => (Some(Resource::Memory), &[Field::MemoryStallNs]),
                SumKey::KERNEL_STALL => (Some(Resource::Kernel), &[Field::KernelStallNs]),
                SumKey::RECLAIM => {
                    (Some(Resource::Memory), &[Field::MemoryStallNs, Field::StalledCpuNs])
                }
                SumKey::OOM_KILLS => (None, &[Field::OomKills]),
                SumKey::EXITED | SumKey::LONGEST_WAIT => {
                    let tasks = match sum.kind {
                        SumKey::EXITED => Tasks::exited(sum.detail, sum.words, amounts),
                        _ => Tasks::waited(amount),
                    };
                    self.accounts.add_tasks(&self.tree, sum.cgroup, tasks, now_ns);
                    continue;
                }
                SumKey::WAKEUPS if self.probe.progress.is_ok() => {
                    if let Some((woken, waker)) =
                        self.key_of(sum.cgroup).zip(self.key_of(CgroupId(sum.words[0])))
                    {
                        self.progress.conclusions.add_wakeups(woken, waker, count);
                    }
                    continue;
                }
                SumKey::KILLED_AT => {
                    if let Some(Key::Cgroup(path)) = self.key_of(sum.cgroup) {
                        let limit = self.limits.memory_at_kill(&path, sum.words);
                        self.kill_limits.extend(limit.map(|limit| (Key::Cgroup(path), limit)));
                    }
                    continue;
                }
                _ => continue,
            };
            let usage = Usage::from_iter(fields.iter().map(|field| (*field, amount)));
            self.accounts.charge(&self.tree, sum.cgroup, usage, now_ns);
            match (self.key_of(sum.cgroup), resource) {
                (Some(key), Some(resource)) => {
                    self.look.episodes.add_stalls(key, resource, amount, count)
                }
                (Some(key), None) => self.look.episodes.add_kill(key),
                (None, _) => {}
            }
        }
    }

    /// Takes in the tasks that have run since the last reading, which was `elapsed_ns` ago.
    pub(super) fn charge_tasks(
        &mut self,
        mut tasks: Vec<ActiveTask>,
        elapsed_ns: u64,
        now_ns: u64,
    ) {
        let before = std::mem::replace(&mut self.cpu_times, host::cpu_times());
        let delta = |(cpu, now): (&u32, &CpuTimes)| Some((*cpu, now.since(*before.get(cpu)?)));
        let times: HashMap<_, _> = self.cpu_times.iter().filter_map(delta).collect();
        for (id, taken) in
            interrupts::share(&times, &tasks, elapsed_ns, self.probe.abilities.kernel)
        {
            self.look.wants_softirqs |=
                taken.usage.or_zero(Field::InterruptsStallNs) > elapsed_ns / NOTABLE_INTERRUPTS;
            self.accounts.charge(&self.tree, id, taken.usage, now_ns);
            if let Some(key) = self.key_of(id) {
                self.interrupted_cpus.entry(key).or_default().extend(taken.interrupted_cpus);
            }
        }
        tasks.sort_unstable_by_key(|task| task.cgroup);
        for tasks in tasks.chunk_by(|a, b| a.cgroup == b.cgroup) {
            let mut living = Tasks::living(tasks, self.probe.cpu_count() as u32);
            living.wait_under_steal_ns = interrupts::wait_under_steal_ns(&times, tasks, elapsed_ns);
            self.accounts.add_tasks(&self.tree, tasks[0].cgroup, living, now_ns);
        }
    }

    /// `rows` are those of the interval `span`.
    pub(super) fn explain(
        &mut self,
        rows: &mut [Row],
        late_rows: &mut [Row],
        span: Span,
        now_ns: u64,
    ) {
        let causes = self.look.episodes.close(span.start_mono_ns, crate::probe::mono_ns());
        let unknown = Causes::default();
        for row in rows
            .iter_mut()
            .chain(late_rows)
            .filter(|row| row.usage.stall_ns() != 0 || row.usage.get(Field::OomKills).is_some())
        {
            causes.get(&row.workload.key).unwrap_or(&unknown).apply(row, now_ns);
            row.usage.set(Field::StealUnknownNs, row.usage.get(Field::StealStallNs));
            self.explain_interrupts(row);
            if let Some(limit) = self.kill_limits.remove(&row.workload.key) {
                row.details.findings_mut().memory_limit.get_or_insert(limit);
            }
        }
        self.kill_limits.clear();
        self.interrupted_cpus.clear();
        self.look.add_sleeps(rows, now_ns);

        let throttled = |(at, row): (usize, &Row)| (row.usage.or_zero(Field::BlameThrottledNs), at);
        let mut throttled = Vec::from_iter(
            rows.iter().enumerate().map(throttled).filter(|it| it.0 > span.ns() / 200),
        );
        throttled.sort_unstable();
        let before = std::mem::take(&mut self.throttled_periods);
        for (_, at) in throttled.into_iter().rev().take(MOST_THROTTLED) {
            let mut limits =
                rows[at].workload.path().map(|path| self.limits.cpu(path)).unwrap_or_default();
            self.throttled_periods
                .extend(limits.iter().map(|(limit, periods)| (limit.cgroup.clone(), *periods)));
            limits.retain(|(limit, periods)| before.get(&limit.cgroup) != Some(periods));
            quota::explain(rows, at, limits.into_iter().map(|(limit, _)| limit).collect());
        }
    }

    fn explain_interrupts(&mut self, Row { workload, usage, details, span, .. }: &mut Row) {
        let Some(all_ns) = interrupts::without_throttling(usage) else { return };
        let softirqs = self.look.softirqs();
        let direct_ns = all_ns.saturating_sub(usage.or_zero(Field::StalledWaitNs));
        let own_share = softirqs.map_or(0.0, |(it, _)| it.own_share(&workload.key));
        let own_ns = ((direct_ns as f64 * own_share) as u64).min(all_ns);
        for (field, ns) in
            [(Field::InterruptsSelfNs, own_ns), (Field::InterruptsUnknownNs, all_ns - own_ns)]
        {
            usage.set(field, Some(ns).filter(|ns| *ns != 0));
        }
        if let Some(cpus) =
            self.interrupted_cpus.get(&workload.key).filter(|_| all_ns > span.ns() / 100)
        {
            let findings = details.findings_mut();
            findings.interrupted_cpus = cpus.iter().copied().collect();
            softirqs.into_iter().for_each(|(it, looked_ns)| it.name_busiest(findings, looked_ns));
        }
    }

    fn key_of(&self, id: CgroupId) -> Option<Key> {
        self.tree.get(id).filter(|cgroup| cgroup.included).map(|cgroup| cgroup.key())
    }
}
