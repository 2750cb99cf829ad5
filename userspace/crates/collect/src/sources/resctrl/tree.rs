//! The resctrl file system, as the kernel's `Documentation/filesystems/resctrl.rst` lays it out.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::sources::files;

/// A group other than the default one.
pub struct ResctrlGroup {
    pub dir: PathBuf,
    /// The control group that it is, or is inside.
    pub control: PathBuf,
}

impl ResctrlGroup {
    /// Whether it is a control group, whose tasks and figures include those of the monitoring groups in it.
    pub fn is_control(&self) -> bool {
        self.dir == self.control
    }

    pub fn tasks(&self) -> Vec<u32> {
        let text = files::read(self.dir.join("tasks")).unwrap_or_default();
        text.split_ascii_whitespace().flat_map(str::parse).collect()
    }
}

/// How many groups the CPU can tell apart, the default one included.
pub fn monitoring_ids(root: &Path) -> Option<u64> {
    files::number(root.join("info/L3_MON/num_rmids"))
}

/// Each control group comes before the groups in it.
pub fn groups(root: &Path) -> Vec<ResctrlGroup> {
    let is_reserved =
        |dir: &PathBuf| ["info", "mon_data", "mon_groups"].iter().any(|name| dir.ends_with(name));
    let controls = folders(root).filter(|dir| !is_reserved(dir)).chain([root.to_owned()]);
    let family = |control: PathBuf| {
        let dirs = [control.clone()].into_iter().chain(folders(&control.join("mon_groups")));
        dirs.map(move |dir| ResctrlGroup { dir, control: control.clone() })
    };
    controls.flat_map(family).filter(|group| group.dir != root).collect()
}

/// Each event's sum over the caches. It is `None` if any says `Unavailable`, `Unassigned`
/// or `Error`, as the rest would pass for the whole.
pub fn measure<const N: usize>(group: &Path, events: [&str; N]) -> [Option<u64>; N] {
    let is_cache = |dir: &PathBuf| name(dir).starts_with("mon_L3_");
    let caches: Vec<_> = folders(&group.join("mon_data")).filter(is_cache).collect();
    events.map(|event| {
        let values = caches.iter().map(|cache| files::number(cache.join(event)));
        values.reduce(|sum, value| sum?.checked_add(value?))?
    })
}

/// Moves threads into a group. Those that they start afterwards are born in it.
pub fn assign(group: &Path, tids: &[u32]) -> io::Result<()> {
    let mut tasks = File::options().append(true).create(true).open(group.join("tasks"))?;
    for tid in tids {
        match tasks.write_all(format!("{tid}\n").as_bytes()) {
            Err(err) if err.raw_os_error() != Some(libc::ESRCH) => return Err(err),
            _ => {}
        }
    }
    Ok(())
}

/// Removes a group, whose tasks return to the control group. The kernel takes a group's files away
/// with it, but in a copy of the tree they must be removed too.
pub fn remove(group: &Path) -> io::Result<()> {
    fs::remove_dir(group).or_else(|_| fs::remove_dir_all(group))
}

pub fn name(dir: &Path) -> &str {
    dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn folders(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}
