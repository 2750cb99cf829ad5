//! Holds the observers of how workloads are set up and of the states of their tasks, and charges what
//! they find.

use cgmeter_abi::stalls::ActiveTask;
use cgmeter_model::{Field, ResourceUse, Row, TaskSummary, Usage};

use super::deaths::{DeathWatch, is_crash};
use super::pauses::Pauses;
use super::pids::PidsWatch;
use super::setups::Setups;
use crate::accounting::{Accounts, Tasks};
use crate::probe::{Mishaps, Probe};
use crate::sources::cgroupfs::CgroupFs;
use crate::workload::Tree;

pub struct States {
    setups: Setups,
    pauses: Pauses,
    deaths: DeathWatch,
    pids: PidsWatch,
}

impl States {
    pub fn new(cgroupfs: &CgroupFs) -> Self {
        Self {
            setups: Setups::new(cgroupfs.v1_controllers().cpu),
            pauses: Pauses::new(cgroupfs.freezer.clone()),
            deaths: DeathWatch::default(),
            pids: PidsWatch::default(),
        }
    }

    /// What happened before this belongs to no interval.
    pub fn take_baseline(&mut self, probe: &mut Probe) {
        probe.mishaps();
        self.pids.take_baseline(probe);
    }

    /// Takes in the tasks that were listed after `elapsed_ns`.
    pub fn charge_listing(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        tasks: &[ActiveTask],
        elapsed_ns: u64,
        now_ns: u64,
    ) {
        self.setups.observe(probe, tree, tasks, elapsed_ns);
        for (id, pause) in self.pauses.observe(probe, tree, tasks, elapsed_ns, now_ns) {
            accounts.charge(tree, id, Usage::from_iter([(Field::PausedNs, pause.ns)]), now_ns);
            let summary = TaskSummary { pause: Some(pause), ..TaskSummary::default() };
            accounts.add_tasks(tree, id, Tasks::summarised(summary), now_ns);
        }
    }

    /// Charges at once what cannot wait for a listing, as its cgroup may be retired before that.
    pub fn charge_mishaps(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        mishaps: Mishaps,
        now_ns: u64,
    ) {
        for (id, deaths) in self.deaths.observe(tree, mishaps.deaths) {
            if is_crash(deaths.ending) {
                let usage = Usage::from_iter([(Field::Crashes, deaths.count)]);
                accounts.charge(tree, id, usage, now_ns);
            }
            let summary = TaskSummary { deaths: vec![deaths], ..TaskSummary::default() };
            accounts.add_tasks(tree, id, Tasks::summarised(summary), now_ns);
        }
        self.pids.observe(mishaps.refusals);
        self.charge_refusals(probe, tree, accounts, false, now_ns);
    }

    /// Completes an interval's rows, and returns who used the limits that they ran into.
    pub fn end_interval(
        &mut self,
        tree: &Tree,
        rows: &mut [Row],
        late_rows: &mut [Row],
        named_by_ns: u64,
    ) -> Vec<ResourceUse> {
        self.setups.add_to_rows(tree, rows.iter_mut().chain(&mut *late_rows));
        self.pids.resources(rows.iter().chain(&*late_rows), named_by_ns)
    }

    /// Only `after_listing` is it known who has run, and so who may have been refused.
    pub fn charge_refusals(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
        after_listing: bool,
        now_ns: u64,
    ) {
        for (id, loss) in self.pids.take_losses(probe, tree, after_listing, now_ns) {
            let usage = Usage::from_iter([(Field::RefusedForks, loss.count)]);
            accounts.charge(tree, id, usage, now_ns);
            accounts.add_tasks(tree, id, Tasks::lost(loss), now_ns);
        }
    }
}
