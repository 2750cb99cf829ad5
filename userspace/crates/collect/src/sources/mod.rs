//! The opt-in sources: what a workload did besides using a CPU.
//!
//! Each may be absent, may fail and may recover, without touching the others. All of
//! them work on [`Subtrees`], the hierarchy cut into disjoint parts, so nothing is counted twice.

mod cgroup;
pub(crate) mod cgroupfs;
pub(crate) mod disks;
mod files;
pub(crate) mod host_memory;
mod kernel;
mod libvirt;
mod network;
pub mod procfs;
mod resctrl;
mod status;
mod subtrees;
pub mod topology;

use std::path::PathBuf;
use std::time::Duration;

use cgmeter_abi::{CgroupId, Config};
use cgmeter_model::{Field, Source, SourceStatus, Usage};

use self::cgroup::CgroupSource;
use self::cgroupfs::CgroupFs;
#[cfg(test)]
pub(crate) use self::files::write as write_files;
use self::kernel::Kernel;
use self::libvirt::Libvirt;
use self::network::Network;
use self::resctrl::Resctrl;
use self::status::Statuses;
use self::subtrees::Subtrees;
#[cfg(test)]
pub(crate) use self::subtrees::tree as fake_tree;
use crate::workload::{Hierarchy, Tree};

#[derive(Clone, Default)]
pub struct SourceSettings {
    pub enabled: Vec<Source>,
    pub proc_root: PathBuf,
    pub sysfs_root: PathBuf,
    /// The sockets are tried in this order.
    pub libvirt_sockets: Vec<PathBuf>,
    pub resctrl_root: PathBuf,
    pub resctrl_create: bool,
    /// The time between intervals, if it is regular.
    pub interval: Option<Duration>,
}

pub struct Sources {
    kernel: Kernel,
    cgroup: Option<CgroupSource>,
    network: Option<Network>,
    libvirt: Option<Libvirt>,
    resctrl: Option<Resctrl>,
    statuses: Statuses,
}

impl Sources {
    /// Returns `None` if no source is enabled. The first [`read`](Self::read) is the baseline.
    pub fn start(
        settings: &SourceSettings,
        hierarchy: &Hierarchy,
        config: &Config,
        max_cgroups: u32,
    ) -> Option<Self> {
        if settings.enabled.is_empty() {
            return None;
        }
        let is_on = |source| settings.enabled.contains(&source);
        Some(Self {
            kernel: Kernel::start(settings, config, max_cgroups),
            cgroup: is_on(Source::Cgroup)
                .then(|| CgroupSource::new(CgroupFs::new(hierarchy), &settings.sysfs_root)),
            network: is_on(Source::Network).then(|| Network::new(&settings.proc_root)),
            libvirt: is_on(Source::Libvirt).then(|| Libvirt::new(settings)),
            resctrl: is_on(Source::Resctrl).then(|| Resctrl::new(settings)),
            statuses: Statuses::default(),
        })
    }

    /// What has happened since the last reading, by the top cgroup of each workload that
    /// has tasks or did something.
    pub fn read(&mut self, tree: &Tree, mono_ns: u64, last: bool) -> Vec<(CgroupId, Usage)> {
        let mut subtrees = Subtrees::of(tree);
        let listing = self.kernel.read(&mut subtrees, &mut self.statuses);
        if let Some(cgroup) = &mut self.cgroup {
            let lack = cgroup.read(&mut subtrees, self.kernel.times_requests());
            self.statuses.set(Source::Cgroup, Ok(lack));
        }
        if let Some(network) = &mut self.network {
            let outcome = listing.clone().and_then(|()| network.read(&mut subtrees, mono_ns));
            self.statuses.set(Source::Network, outcome);
        }
        if let Some(resctrl) = &mut self.resctrl {
            let outcome = listing.and_then(|()| resctrl.read(&mut subtrees));
            self.statuses.set(Source::Resctrl, outcome);
        }
        if let Some(libvirt) = &mut self.libvirt {
            let is_counted =
                |name: &str| self.network.as_ref().is_some_and(|net| net.has_tap(name));
            self.statuses.set(Source::Libvirt, libvirt.read(&mut subtrees, last, is_counted));
        }
        subtrees.into_usages(mono_ns)
    }

    /// Stops measuring a cgroup that the tree is about to forget, and returns its usage since the
    /// last reading.
    pub fn retire(&mut self, tree: &Tree, id: CgroupId) -> Usage {
        let mut usage = self.kernel.retire(id);
        if let Some(cgroup) = &mut self.cgroup {
            cgroup.retire(tree, id, &mut usage);
        }
        let domain = tree.get(id).and_then(|cgroup| libvirt::domain_of(&cgroup.path));
        if self.libvirt.is_some() && domain.is_some() {
            // A VM's disk fields are its guest's view, which libvirt gives.
            for field in Field::DISK.iter() {
                usage.set(*field, None);
            }
        }
        if usage.has_advanced() { usage } else { Usage::default() }
    }

    /// Each enabled source's state at the last reading.
    pub fn statuses(&self) -> Vec<SourceStatus> {
        self.statuses.to_vec()
    }
}
