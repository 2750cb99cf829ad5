//! Lists the cgroups of a hierarchy. It goes by descriptors, as a path can exceed `PATH_MAX`, and
//! holds no more than three however deep they nest.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use cgmeter_abi::{CgroupId, NAME_BYTES};
use rustix::fs::{FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::ROOT;

#[derive(Default)]
pub struct Listing {
    /// Each cgroup comes after its parent.
    pub entries: Vec<ListedCgroup>,
    /// The cgroups whose children we may not list.
    pub denied: Vec<CgroupId>,
}

/// One cgroup below the root.
pub struct ListedCgroup {
    pub id: CgroupId,
    pub parent: CgroupId,
    pub name: Vec<u8>,
}

impl Listing {
    pub fn below(root: BorrowedFd<'_>) -> Result<Self> {
        let mut listing = Self::default();
        let mut dir = open_dir(root, c".")?;
        // For `dir` and each cgroup above it, the children that are yet to be visited.
        let mut levels = vec![children(dir.as_fd(), ROOT)?];
        while let Some(unvisited) = levels.last_mut() {
            let Some(entry) = unvisited.pop() else {
                levels.pop();
                if !levels.is_empty() {
                    // This works even if the cgroup has been removed since.
                    dir = open_dir(dir.as_fd(), c"..").context("leaving a cgroup")?;
                }
                continue;
            };
            match enter(dir.as_fd(), &entry) {
                Ok(Some((child, children))) => {
                    dir = child;
                    levels.push(children);
                }
                // It has no children, or has just been removed.
                Ok(None) | Err(Errno::NOENT | Errno::NODEV | Errno::NAMETOOLONG) => {}
                Err(Errno::ACCESS) => listing.denied.push(entry.id),
                Err(err) => {
                    let name = entry.name.escape_ascii();
                    return Err(err).context(format!("listing the cgroup {name}"));
                }
            }
            listing.entries.push(entry);
        }
        Ok(listing)
    }
}

/// Opens a cgroup and lists its children, if it has any.
fn enter(
    parent: BorrowedFd<'_>,
    entry: &ListedCgroup,
) -> rustix::io::Result<Option<(OwnedFd, Vec<ListedCgroup>)>> {
    let dir = open_dir(parent, entry.name.as_slice())?;
    let children = children(dir.as_fd(), entry.id)?;
    if children.is_empty() {
        return Ok(None);
    }
    // The walk leaves by `..`, which fails in a directory that we may read but not search.
    open_dir(dir.as_fd(), c"..")?;
    Ok(Some((dir, children)))
}

/// Lists the cgroups directly below `dir`.
fn children(dir: BorrowedFd<'_>, parent: CgroupId) -> rustix::io::Result<Vec<ListedCgroup>> {
    // cgroupfs ignores `NAME_MAX`, and a buffer too small for one name ends the listing.
    let mut buffer = Vec::with_capacity(4 * NAME_BYTES);
    let mut listing = RawDir::new(dir, buffer.spare_capacity_mut());
    let mut found = Vec::new();
    while let Some(entry) = listing.next().transpose()? {
        let name = entry.file_name();
        if entry.file_type() == FileType::Directory && ![c".", c".."].contains(&name) {
            found.push(ListedCgroup {
                id: CgroupId(entry.ino()),
                parent,
                name: name.to_bytes().to_vec(),
            });
        }
    }
    Ok(found)
}

pub fn open_dir(at: BorrowedFd<'_>, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(at, name, flags, Mode::empty())
}
