//! The sources `tasks` and `block`, which are BPF programs, and the list of tasks that others need.

use std::path::PathBuf;

use cgmeter_abi::profile::SourceTotals;
use cgmeter_abi::{CgroupId, Config};
use cgmeter_model::Field::*;
use cgmeter_model::Usage;

use super::status::Statuses;
use super::subtrees::Subtrees;
use super::{Source, SourceSettings, files};
use crate::probe::{UsageProbe, Wanted};

pub struct Kernel {
    wanted: Wanted,
    probe: Result<UsageProbe, String>,
    delayacct: PathBuf,
    /// Why delays are not being recorded, as of the last reading.
    no_delays: Option<&'static str>,
    missed_exits: u64,
    untimed_requests: u64,
}

impl Kernel {
    pub fn start(settings: &SourceSettings, config: &Config, max_cgroups: u32) -> Self {
        let is_on = |source| settings.enabled.contains(&source);
        // Whatever the sources, the list of tasks shows which cgroups have tasks.
        let wanted = Wanted { tasks: is_on(Source::Tasks), block: is_on(Source::Block) };
        Self {
            wanted,
            probe: UsageProbe::start(config, wanted, max_cgroups).map_err(|err| format!("{err:#}")),
            delayacct: settings.proc_root.join("sys/kernel/task_delayacct"),
            no_delays: None,
            missed_exits: 0,
            untimed_requests: 0,
        }
    }

    /// Gives each subtree its tasks and its usage. Fails if the tasks cannot be listed.
    pub fn read(&mut self, subtrees: &mut Subtrees, statuses: &mut Statuses) -> Result<(), String> {
        let listing =
            self.with_probe(UsageProbe::list_tasks).map(|tasks| subtrees.add_tasks(tasks));
        self.no_delays = self.why_no_delays();
        let deltas = self.with_probe(UsageProbe::read);

        if self.times_requests() {
            // A subtree that has tasks and made no requests gets zeros, since they were measured.
            for subtree in subtrees.list.iter_mut().filter(|subtree| subtree.has_tasks) {
                subtree.usage.add(&self.usage(&SourceTotals::default()));
            }
        }
        let mut lacks_delays = false;
        for (id, delta) in deltas.iter().flatten() {
            self.missed_exits += delta.missed_exits;
            self.untimed_requests += delta.untimed_requests;
            let usage = self.usage(delta);
            if let Some(subtree) = subtrees.holding(*id) {
                lacks_delays |=
                    subtree.is_container_or_vm() && delta.visits_with_delays < delta.visits;
                subtree.usage.add(&usage);
            } else {
                subtrees.unattributed.add(&usage);
                // I/O can outlive its cgroup, and the kernel then makes new totals for that cgroup.
                if *id != CgroupId::UNATTRIBUTED {
                    subtrees.unattributed.add(&self.retire(*id));
                }
            }
        }

        let reading = deltas.map(drop);
        let [exits, completions] = self.probe.as_ref().map(UsageProbe::skipped).unwrap_or_default();
        if self.wanted.tasks {
            let lack = self.no_delays.or(lacks_delays.then_some(
                "tasks that began before kernel.task_delayacct was set have no delays; restart \
                 them, or boot with `delayacct`",
            ));
            let outcome = listing.clone().and(reading.clone()).map(|()| lack.map(str::to_owned));
            statuses.set(Source::Tasks, outcome).dropped = self.missed_exits + exits;
        }
        if self.wanted.block {
            let refused = self.probe.as_ref().ok().and_then(|probe| probe.block_error.clone());
            let outcome = match refused {
                Some(why) => Err(why),
                None => reading.map(|()| None),
            };
            statuses.set(Source::Block, outcome).dropped = self.untimed_requests + completions;
        }
        listing.map_err(|why| format!("it needs the list of tasks, but {why}"))
    }

    pub fn retire(&mut self, id: CgroupId) -> Usage {
        let delta = self.probe.as_mut().ok().and_then(|probe| probe.retire(id));
        delta.map(|delta| self.usage(&delta)).unwrap_or_default()
    }

    fn with_probe<T>(
        &mut self,
        act: fn(&mut UsageProbe) -> anyhow::Result<T>,
    ) -> Result<T, String> {
        act(self.probe.as_mut().map_err(|why| why.clone())?).map_err(|err| format!("{err:#}"))
    }

    pub fn times_requests(&self) -> bool {
        self.wanted.block && self.probe.as_ref().is_ok_and(|probe| probe.block_error.is_none())
    }

    fn why_no_delays(&self) -> Option<&'static str> {
        if self.probe.as_ref().is_ok_and(|probe| !probe.kernel_has_delays) {
            return Some("I/O, swap and reclaim delays need CONFIG_TASK_DELAY_ACCT=y");
        }
        match files::number(&self.delayacct) {
            Some(1..) => None,
            Some(0) => Some(
                "kernel.task_delayacct is off, so there are no I/O, swap or reclaim delays; set it \
                 to 1 before the workloads start",
            ),
            None => Some("kernel.task_delayacct is unreadable, so no delays; check --proc-root"),
        }
    }

    fn usage(&self, delta: &SourceTotals) -> Usage {
        let SourceTotals { tasks, transfers: [reads, writes], transferred_bytes, flushes, .. } =
            delta;
        let mut usage = Vec::new();
        if delta.visits != 0 {
            usage.extend([(Runs, tasks.runs), (RealNs, tasks.real_ns)]);
            usage.push((VirtualNs, tasks.virtual_ns));
        }
        if delta.visits_with_delays != 0 && self.no_delays.is_none() {
            let [io, swap, reclaim] = tasks.delays;
            usage.extend([(IoDelays, io.count), (IoDelayNs, io.ns)]);
            usage.extend([(SwapDelays, swap.count), (SwapDelayNs, swap.ns)]);
            usage.extend([(ReclaimDelays, reclaim.count), (ReclaimDelayNs, reclaim.ns)]);
        }
        if self.times_requests() {
            usage.extend([(Reads, reads.count), (ReadBytes, transferred_bytes[0])]);
            usage.extend([(Writes, writes.count), (WriteBytes, transferred_bytes[1])]);
            usage.extend([(ReadNs, reads.ns), (WriteNs, writes.ns)]);
            usage.extend([(Flushes, flushes.count), (FlushNs, flushes.ns)]);
        }
        usage.into_iter().collect()
    }
}
