//! Holds every observer, gives each its part of a reading, and passes on what one needs of another.
//! When each of these steps is taken is for the collector to say.

mod looks;
mod sockets;

use std::path::Path;

use anyhow::Result;
use cgmeter_abi::stalls::{ActiveTask, ExitedDetail, SumKey};
use cgmeter_model::{ResourceUse, Row, Span};

use super::calls::Calls;
use super::drops::DropWatch;
use super::frozen::FrozenCounters;
use super::host_totals::HostWatch;
use super::hybrid::HybridWatch;
use super::idle::IdleCpus;
use super::interrupts::InterruptWatch;
use super::look::{Look, LookPolicy, Pace};
use super::notes::Notes;
use super::oom_kills::OomKills;
use super::progress::ProgressTurns;
use super::quotas::Quotas;
use super::replies::ReplyWatch;
use super::stalls::{Stalls, is_stalled_or_killed};
use super::states::States;
use crate::accounting::interrupts::wait_under_steal_ns;
use crate::accounting::stalls::SeenResources;
use crate::accounting::{Accounts, Tasks};
use crate::probe::{Probe, host, mono_ns};
use crate::sources::cgroupfs::CgroupFs;
use crate::workload::{Hierarchy, Tree};

pub struct Observers {
    pub quotas: Quotas,
    stalls: Stalls,
    oom_kills: OomKills,
    pub interrupts: InterruptWatch,
    pub look: Look,
    pub pace: Pace,
    calls: Calls,
    pub replies: ReplyWatch,
    pub progress: ProgressTurns,
    pub frozen: FrozenCounters,
    pub host: HostWatch,
    pub idle: IdleCpus,
    pub states: States,
    /// `None` unless we follow cgroup2 on a host that also mounts version 1.
    pub hybrid: Option<HybridWatch>,
    pub drops: DropWatch,
    pub notes: Notes,
}

impl Observers {
    pub fn new(
        probe: &Probe,
        hierarchy: &Hierarchy,
        cgroupfs: &CgroupFs,
        looks: LookPolicy,
        sysfs_root: &Path,
    ) -> Self {
        Self {
            quotas: Quotas::new(cgroupfs.cpu.clone()),
            stalls: Stalls::new(mono_ns()),
            oom_kills: OomKills::new(cgroupfs.memory.clone()),
            interrupts: InterruptWatch::new(probe.abilities.kernel),
            look: Look::new(looks, cgroupfs.clone()),
            pace: Pace::new(mono_ns(), looks == LookPolicy::Always),
            calls: Calls::default(),
            replies: ReplyWatch::new(looks == LookPolicy::Always),
            progress: ProgressTurns::new(looks, sysfs_root),
            frozen: FrozenCounters::default(),
            host: HostWatch::default(),
            idle: IdleCpus::default(),
            states: States::new(cgroupfs),
            hybrid: HybridWatch::of(hierarchy),
            drops: DropWatch::default(),
            notes: Notes::new(sysfs_root),
        }
    }

    /// Gives each of the kernel's sums to whoever follows its kind. A look in progress sees them all.
    pub fn charge_sums(
        &mut self,
        probe: &Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        sums: Vec<(SumKey, [u64; 2])>,
        now_ns: u64,
    ) {
        for (sum, amounts @ [amount, count]) in sums {
            self.look.observe(tree, sum, amounts);
            match sum.kind {
                SumKey::EXITED => {
                    let tasks = Tasks::exited(ExitedDetail::unpack(sum.detail), sum.words, amounts);
                    accounts.add_tasks(tree, sum.cgroup, tasks, now_ns);
                }
                SumKey::LONGEST_WAIT => {
                    accounts.add_tasks(tree, sum.cgroup, Tasks::waited(amount), now_ns);
                }
                SumKey::WAKEUPS if probe.progress.is_ok() => {
                    self.progress.observe_wakeups(tree, sum, count);
                }
                SumKey::KILLED_AT => self.oom_kills.observe(tree, sum, now_ns),
                _ => {
                    if let Some(usage) = self.stalls.observe(tree, sum, amounts) {
                        accounts.charge(tree, sum.cgroup, usage, now_ns);
                    }
                }
            }
        }
    }

    /// Takes in the tasks that are paused, or have run or waited in the `elapsed_ns` since the last reading.
    pub fn charge_tasks(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        mut tasks: Vec<ActiveTask>,
        elapsed_ns: u64,
        now_ns: u64,
    ) {
        let cpu_deltas = self.interrupts.cpu_deltas(host::cpu_times());
        self.idle.observe(&cpu_deltas);
        self.states.charge_listing(probe, tree, accounts, &tasks, elapsed_ns, now_ns);
        tasks.retain(|task| task.cpu_ns != 0 || task.wait_ns != 0);
        if probe.progress.is_ok() {
            self.progress.observe_load(tree, &tasks, probe.switches_by_cpu(), elapsed_ns);
        }
        for (id, usage) in self.interrupts.observe(tree, &cpu_deltas, &tasks, elapsed_ns) {
            accounts.charge(tree, id, usage, now_ns);
        }
        tasks.sort_unstable_by_key(|task| task.cgroup);
        for of_one_cgroup in tasks.chunk_by(|a, b| a.cgroup == b.cgroup) {
            let mut living = Tasks::living(of_one_cgroup, probe.cpu_count() as u32, now_ns);
            living.wait_under_steal_ns =
                wait_under_steal_ns(&cpu_deltas, of_one_cgroup, elapsed_ns);
            accounts.add_tasks(tree, of_one_cgroup[0].cgroup, living, now_ns);
        }
    }

    /// Has the look in progress read the totals of the stalled workloads that it has not yet met.
    pub fn take_look_baselines(&mut self) {
        self.look.take_baselines(&self.stalls.episodes);
    }

    pub fn sample_stacks(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        now_ns: u64,
    ) -> Result<()> {
        self.look.follow_stacked_devices(tree, now_ns);
        let Some(pass) = self.look.plan_stack_pass(now_ns) else { return Ok(()) };
        let tasks = probe
            .sample_stacks(pass.includes_all_tasks)
            .inspect_err(|_| self.look.miss_stacks())?;
        self.pace.budget.note_pass_size(tasks.len());
        self.notice_stuck_tasks(&tasks, tree);
        let function_at = |address| probe.function_at(address).map(str::to_owned);
        let async_io_stalls =
            self.look.observe_stacks(pass, &tasks, function_at, tree, accounts)?;
        for (sum, [ns, _]) in &async_io_stalls {
            self.look.note_async_io(sum.cgroup, *ns);
        }
        self.charge_sums(probe, tree, accounts, async_io_stalls, pass.mono_ns);
        Ok(())
    }

    /// A sentence for each way in which the size of this host limits the passes.
    pub fn pass_notes(&self) -> impl Iterator<Item = String> {
        self.stacks_note().into_iter().chain(self.socket_notes()).map(str::to_owned)
    }

    /// Explains the stalls by what the look in progress has seen so far.
    pub fn explain_stalls(&mut self, tree: &Tree) {
        self.look.explain(tree, &mut self.stalls.episodes, mono_ns());
    }

    /// Lets each observer add what it saw in the interval `span` to the rows, and returns who used
    /// the resources on which they lost time. Another workload is named if its name is known by `named_by_ns`.
    pub fn add_to_rows(
        &mut self,
        rows: &mut [Row],
        late_rows: &mut [Row],
        span: Span,
        named_by_ns: u64,
    ) -> Vec<ResourceUse> {
        self.notes.has_unnamed_pod = rows.iter().any(|row| row.workload.lacks_pod_name());
        self.quotas.add_throttling(rows, late_rows);

        let mut seen = SeenResources::new(named_by_ns);
        let records = self.stalls.end_interval(span, mono_ns());
        let softirqs = self.look.softirqs(mono_ns());
        for row in rows.iter_mut().chain(late_rows).filter(|row| is_stalled_or_killed(row)) {
            if let Some(record) = records.get(&row.workload.key) {
                record.add_losses(row, &mut seen);
            }
            self.interrupts.explain(row, softirqs);
            self.oom_kills.add_loss(row, &mut seen);
        }
        self.oom_kills.end_interval(mono_ns());
        self.interrupts.end_interval();

        self.look.add_blocked(rows, &mut seen, mono_ns());
        self.look.add_sleeps(rows, named_by_ns, mono_ns());
        let mut resources = seen.finish();
        resources.extend(self.quotas.add_losses(rows, span));
        self.progress.add_slowdowns(rows, named_by_ns, mono_ns());
        self.add_replies(rows, named_by_ns);
        resources
    }
}
