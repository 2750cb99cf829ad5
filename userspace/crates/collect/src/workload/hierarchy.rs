//! Chooses the cgroup hierarchy to follow, and finds each controller's files.

use std::fmt;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cgmeter_abi::CgroupId;
use rustix::fs::CWD;

use super::identity::Kind;
use super::listing::{Listing, open_dir};
use super::mounts::{self, Mount};
use super::{CgroupPath, Filter, Tree};
use crate::probe::V1;

/// Every hierarchy's root has this id.
pub const ROOT: CgroupId = CgroupId(1);

/// The v1 controllers whose hierarchies can be followed, best first.
const V1_CONTROLLERS: [&str; 3] = ["cpu", "cpuacct", "perf_event"];

pub struct Hierarchy {
    pub mount: PathBuf,
    /// `None` for cgroup2.
    pub v1: Option<V1>,
    root: OwnedFd,
    /// Every mount that shows a whole hierarchy.
    whole: Vec<Mount>,
}

/// Where a controller keeps its files.
#[derive(Clone, Debug)]
pub struct Controller {
    pub mount: PathBuf,
    pub is_v1: bool,
}

impl Hierarchy {
    /// The hierarchy that holds the host's workloads, among those mounted at or below
    /// `under`. That is cgroup2, unless there is none or it lacks a container that v1 has.
    pub fn find(under: Option<&Path>) -> Result<Self> {
        let mountinfo = fs::read("/proc/self/mountinfo").context("reading the list of mounts")?;
        let mut visible = mounts::parse(&mountinfo);
        let stat = |mount: &Mount| fs::metadata(&mount.point).ok();
        // A mount that another covers is still listed, but its path leads to the other's device.
        visible.retain(|mount| stat(mount).is_some_and(|point| point.dev() == mount.device));
        let is_whole =
            |mount: &Mount| stat(mount).is_some_and(|point| CgroupId(point.ino()) == ROOT);
        let whole: Vec<_> = visible.iter().filter(|mount| is_whole(mount)).cloned().collect();
        if let Some(under) = under {
            let shown = under.display();
            let under = under.canonicalize().with_context(|| format!("cannot open {shown}"))?;
            visible.retain(|mount| mount.point.starts_with(&under));
            ensure!(
                !visible.is_empty(),
                "{shown} is not a cgroup mount, and holds none; --cgroup-root takes the top of a \
                 hierarchy, and --include a part of one"
            );
        }

        // Whole mounts go first, so that the searches below prefer them.
        visible.sort_by_key(|mount| !whole.contains(mount));
        let open = |mount: &Mount, controller| {
            ensure!(
                whole.contains(mount),
                "{} shows only part of the host's cgroups, as in a private cgroup namespace; run \
                 with `--cgroupns=host`, or mount the host's with `-v \
                 /sys/fs/cgroup:/host/sys/fs/cgroup:ro`",
                mount.point.display()
            );
            Self::open(&mount.point, controller, whole.clone())
        };
        let v2 = visible.iter().find(|mount| !mount.is_v1()).map(|mount| open(mount, None));
        let v1 = V1_CONTROLLERS.into_iter().filter_map(|controller| {
            Some(open(visible.iter().find(|mount| mount.has(controller))?, Some(controller)))
        });
        match (v2, v1.reduce(Result::or)) {
            (Some(v2), Some(Ok(v1))) if v1.has_container_missing_from(v2.as_ref().ok()) => Ok(v1),
            (Some(only), _) | (None, Some(only)) => only,
            (None, None) => bail!(
                "no cgroup2 file system is mounted{}, nor a v1 hierarchy of cpu, cpuacct or \
                 perf_event; mount one with `mount -t cgroup2 none DIR`",
                under.map(|under| format!(" at {}", under.display())).unwrap_or_default()
            ),
        }
    }

    fn open(mount: &Path, controller: Option<&'static str>, whole: Vec<Mount>) -> Result<Self> {
        let root =
            open_dir(CWD, mount).with_context(|| format!("cannot open {}", mount.display()))?;
        let v1 = controller.map(|controller| {
            let memberships = fs::read("/proc/self/cgroup").context("reading /proc/self/cgroup")?;
            let id = mounts::hierarchy_id(&String::from_utf8_lossy(&memberships), controller);
            let id = id.with_context(|| format!("/proc/self/cgroup lacks `{controller}`"))?;
            anyhow::Ok(V1 { id, controller })
        });
        Ok(Self { mount: mount.to_owned(), v1: v1.transpose()?, root, whole })
    }

    /// On a hybrid host that we follow by cgroup2, the v1 hierarchy that could be followed instead.
    pub fn v1_alternative(&self) -> Option<Self> {
        if self.v1.is_some() {
            return None;
        }
        let open = |controller| {
            let mount = self.whole.iter().find(|mount| mount.has(controller))?;
            Self::open(&mount.point, Some(controller), self.whole.clone()).ok()
        };
        V1_CONTROLLERS.into_iter().find_map(open)
    }

    /// Whether this hierarchy has a running container, VM or job that `v2` lacks. On a hybrid host,
    /// older runtimes leave their containers out of cgroup2.
    pub fn has_container_missing_from(&self, v2: Option<&Self>) -> bool {
        let mut tree = Tree::new(Filter::default());
        let listing = self.walk().unwrap_or_default();
        tree.reconcile(&listing, 0);
        listing.entries.iter().filter_map(|entry| tree.get(entry.id)).any(|cgroup| {
            let identity = &cgroup.pending.identity;
            let is_missing = || {
                let Some(v2) = v2 else { return true };
                matches!(identity.path.below(&v2.mount).try_exists(), Ok(false))
            };
            let processes = || fs::read(cgroup.path.below(&self.mount).join("cgroup.procs"));
            matches!(identity.kind, Kind::Container | Kind::Sandbox | Kind::Vm | Kind::Job)
                && is_missing()
                && processes().is_ok_and(|list| !list.is_empty())
        })
    }

    /// The v1 mount of the controller `name`, or else cgroup2, which has `cpu.stat` and
    /// the pressure files even without controllers. `io` and `blkio` mean the same.
    pub fn controller(&self, name: &str) -> Option<Controller> {
        let name = if name == "io" { "blkio" } else { name };
        self.whole.iter().find(|mount| mount.has(name)).map(Into::into).or_else(|| self.unified())
    }

    /// The cgroup2 mount, whichever hierarchy is followed.
    pub fn unified(&self) -> Option<Controller> {
        self.whole.iter().find(|mount| !mount.is_v1()).map(Into::into)
    }

    pub fn walk(&self) -> Result<Listing> {
        Listing::below(self.root.as_fd())
    }
}

impl fmt::Display for Hierarchy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.v1 {
            None => write!(f, "cgroup2 at {}", self.mount.display()),
            Some(v1) => write!(f, "cgroup v1 ({}) at {}", v1.controller, self.mount.display()),
        }
    }
}

impl Controller {
    /// The directory that a cgroup has here, if the hierarchies are laid out alike.
    pub fn dir(&self, path: &CgroupPath) -> PathBuf {
        path.below(&self.mount)
    }
}

impl From<&Mount> for Controller {
    fn from(mount: &Mount) -> Self {
        Self { mount: mount.point.clone(), is_v1: mount.is_v1() }
    }
}
