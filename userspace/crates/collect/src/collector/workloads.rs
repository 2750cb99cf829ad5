//! Keeps the cgroup tree in step with the kernel, and with it everything that is held for each
//! cgroup: its row in the probe, its state in the sources and its account.

use std::sync::Arc;

use anyhow::Result;
use cgmeter_abi::CgroupId;
use cgmeter_model::{CgroupPath, Key, SourceStatus};
use log::debug;

use super::Settings;
use crate::accounting::Accounts;
use crate::observers::Observers;
use crate::probe::{Change, Probe, mono_ns};
use crate::sources::{Sources, procfs};
use crate::workload::{Hierarchy, ListedCgroup, Namer, PendingWorkload, Tree};

pub struct Workloads {
    pub hierarchy: Hierarchy,
    pub tree: Tree,
    pub accounts: Accounts,
    /// A cgroup whose children we may not list, as of the last rescan.
    pub denied: Option<CgroupPath>,
    /// Whether the tree may have missed a change.
    pub needs_rescan: bool,
    namer: Namer,
    /// `None` if no opt-in source is enabled.
    sources: Option<Sources>,
}

impl Workloads {
    /// The tree has only the root until the first [`rescan`](Self::rescan).
    pub fn new(settings: Settings, hierarchy: Hierarchy, probe: &Probe) -> Result<Self> {
        Ok(Self {
            sources: Sources::start(
                &settings.sources,
                &hierarchy,
                &probe.config,
                probe.max_cgroups,
            ),
            hierarchy,
            tree: Tree::grouped(settings.filter, settings.group_by),
            namer: Namer::start(&settings.naming)?,
            accounts: Accounts::new(settings.policy),
            denied: None,
            needs_rescan: false,
        })
    }

    /// The workloads that exist, whether or not they do anything.
    pub fn pending(&self, probe: &Probe) -> Result<Vec<Arc<PendingWorkload>>> {
        let owners = probe.tracked()?.into_iter().filter_map(|id| {
            self.tree.get(id).filter(|cgroup| cgroup.included && cgroup.owner == id)
        });
        Ok(owners.map(|cgroup| cgroup.pending.clone()).collect())
    }

    /// The workloads of the processes that have this id or name.
    pub fn of_process(&self, pid_or_name: &str) -> Vec<Key> {
        // In `/proc/PID/cgroup`, cgroup2 has the id zero.
        let hierarchy_id = self.hierarchy.v1.map_or(0, |v1| v1.id);
        let paths = procfs::cgroups_of(pid_or_name, hierarchy_id);
        let cgroups = self.tree.iter().map(|(_, cgroup)| cgroup);
        cgroups.filter(|cgroup| paths.contains(&cgroup.path)).map(|cgroup| cgroup.key()).collect()
    }

    /// Applies the kernel's notices to the tree. Returns whether there were any, or whether tasks
    /// have moved and their CPUs have yet to be flushed.
    pub fn follow_changes(&mut self, probe: &mut Probe) -> bool {
        let changes = probe.changes();
        let has_changed = !changes.is_empty() || probe.has_moves();
        for change in changes {
            match change {
                Change::Made { id, parent, name, mono_ns } => {
                    probe.track(id);
                    let has_parent =
                        self.tree.add(&ListedCgroup { id, parent, name }, Some(mono_ns));
                    self.needs_rescan |= !has_parent;
                }
                Change::Removed { id, mono_ns } if self.tree.get(id).is_some() => {
                    self.tree.mark_removed(id, mono_ns);
                }
                Change::Removed { id, .. } => self.retire(probe, id),
            }
        }
        for pending in self.tree.take_awaiting_names() {
            self.namer.ask(pending);
        }
        has_changed
    }

    /// Makes the tree and the probe's rows agree with a walk of the whole hierarchy.
    pub fn rescan(&mut self, probe: &mut Probe) -> Result<()> {
        // The rows are listed first. A cgroup that has one and is then not found has been removed.
        let with_rows = probe.tracked()?;
        let listing = self.hierarchy.walk()?;
        debug!("found {} cgroups under {}", listing.entries.len(), self.hierarchy.mount.display());
        for entry in &listing.entries {
            probe.track(entry.id);
        }
        self.tree.reconcile(&listing, mono_ns());
        self.denied = listing.denied.iter().find_map(|id| Some(self.tree.get(*id)?.path.clone()));
        self.needs_rescan = false;
        self.follow_changes(probe);
        for id in with_rows {
            if self.tree.get(id).is_none() {
                self.retire(probe, id);
            }
        }
        Ok(())
    }

    /// Retires the cgroups that had been removed by the given time.
    pub fn retire_removed(
        &mut self,
        probe: &mut Probe,
        observers: &mut Observers,
        removed_by_mono_ns: u64,
    ) {
        while let Some(id) = self.tree.pop_removed(removed_by_mono_ns) {
            self.retire(probe, id);
            let sums = probe.sums_of_retired();
            observers.charge_sums(probe, &self.tree, &mut self.accounts, sums, mono_ns());
            self.tree.forget(id);
        }
    }

    /// Charges a cgroup's last usage. It must come before the tree forgets that cgroup's workload.
    fn retire(&mut self, probe: &mut Probe, id: CgroupId) {
        let now_ns = mono_ns();
        self.accounts.charge(&self.tree, id, probe.retire(id), now_ns);
        if let Some(sources) = &mut self.sources {
            self.accounts.charge(&self.tree, id, sources.retire(&self.tree, id), now_ns);
        }
        self.accounts.retire(&self.tree, id, now_ns);
    }

    /// Takes the sources' first reading, which is charged to nobody.
    pub fn take_source_baselines(&mut self, mono_ns: u64) {
        if let Some(sources) = &mut self.sources {
            sources.read(&self.tree, mono_ns, false);
        }
    }

    /// Charges what the sources have counted since their last reading.
    pub fn charge_sources(&mut self, mono_ns: u64, last: bool) {
        let Some(sources) = &mut self.sources else { return };
        for (id, usage) in sources.read(&self.tree, mono_ns, last) {
            self.accounts.charge(&self.tree, id, usage, mono_ns);
        }
    }

    pub fn source_statuses(&self) -> Vec<SourceStatus> {
        self.sources.as_ref().map(Sources::statuses).unwrap_or_default()
    }

    /// Gives the names that are still being looked up their last chance to arrive.
    pub fn finish_naming(&mut self) {
        self.namer.finish();
    }
}
