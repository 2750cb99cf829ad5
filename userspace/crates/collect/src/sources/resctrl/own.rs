//! The monitoring groups that we make when asked to, and remove again.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cgmeter_abi::CgroupId;
use log::warn;

use super::tree::{self, ResctrlGroup};
use crate::sources::subtrees::Subtree;

/// The name of one of our groups is this, the agent's process id and a cgroup's id.
const PREFIX: &str = "cgmeter-";

#[derive(Default)]
pub struct OwnGroups(HashMap<CgroupId, OwnGroup>);

struct OwnGroup {
    dir: PathBuf,
    /// The threads that are known to be in it.
    tids: HashSet<u32>,
}

impl OwnGroups {
    /// Starts with no groups, and removes those that killed agents have left behind.
    pub fn after_sweeping(root: &Path, proc_root: &Path) -> Self {
        for group in tree::groups(root).iter().filter(|group| !group.is_control()) {
            let ids =
                tree::name(&group.dir).strip_prefix(PREFIX).and_then(|ids| ids.split_once('-'));
            let pid = ids.and_then(|(pid, id)| id.parse::<u64>().and(pid.parse::<u32>()).ok());
            let is_gone =
                |pid| pid == std::process::id() || !proc_root.join(format!("{pid}")).exists();
            if pid.is_some_and(is_gone) {
                remove(&group.dir);
            }
        }
        Self::default()
    }

    pub fn contains(&self, group: &ResctrlGroup) -> bool {
        tree::name(&group.dir).starts_with(PREFIX)
            && self.0.values().any(|own| own.dir == group.dir)
    }

    pub fn of(&self, id: CgroupId) -> Option<&Path> {
        Some(&self.0.get(&id)?.dir)
    }

    pub fn retain(&mut self, keep: impl Fn(CgroupId) -> bool) {
        self.0.retain(|id, _| keep(*id));
    }

    /// Makes sure that a subtree has a group inside `control`, with `tids` in it.
    pub fn gather(
        &mut self,
        subtree: &Subtree,
        control: &Path,
        tids: HashSet<u32>,
    ) -> io::Result<()> {
        let dir =
            control.join(format!("mon_groups/{PREFIX}{}-{}", std::process::id(), subtree.id.0));
        let mut group = match self.0.remove(&subtree.id).filter(|group| group.dir == dir) {
            Some(group) => group,
            None => fs::create_dir(&dir).map(|()| OwnGroup { dir, tids: HashSet::new() })?,
        };
        let newcomers: Vec<_> = tids.difference(&group.tids).copied().collect();
        if !newcomers.is_empty() {
            tree::assign(&group.dir, &newcomers)?;
        }
        group.tids = tids;
        self.0.insert(subtree.id, group);
        Ok(())
    }
}

impl Drop for OwnGroup {
    fn drop(&mut self) {
        remove(&self.dir);
    }
}

fn remove(dir: &Path) {
    match tree::remove(dir) {
        Err(err) if err.kind() != io::ErrorKind::NotFound => {
            warn!("cannot remove {}: {err}", dir.display());
        }
        _ => {}
    }
}
