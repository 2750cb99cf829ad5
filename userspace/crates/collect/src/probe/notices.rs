//! The kernel's notices: changes in the cgroup tree, and moves of tasks.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use cgmeter_abi::{CgroupId, Notice};

use super::Probe;
use super::interrupts::Reason;

/// A change in the cgroup tree.
pub enum Change {
    Made { id: CgroupId, parent: CgroupId, name: Vec<u8>, mono_ns: u64 },
    Removed { id: CgroupId, mono_ns: u64 },
}

impl Probe {
    /// A descriptor that is readable when there are [`changes`](Self::changes).
    pub fn changes_fd(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }

    /// The changes in the cgroup tree since the last call. Moves of tasks are kept for
    /// [`flush_moved`](Self::flush_moved).
    pub fn changes(&mut self) -> Vec<Change> {
        self.logger.flush();
        let mut changes = Vec::new();
        let mut has_migrated_sleeper = false;
        while let Some(record) = self.notices.next() {
            let Some((head, name)) = record.split_at_checked(size_of::<Notice>()) else { continue };
            let Notice { kind, cgroup: id, parent, mono_ns, task, tgid } =
                bytemuck::pod_read_unaligned(head);
            let name = name.strip_suffix(b"\0").unwrap_or(name).to_vec();
            match kind {
                Notice::MKDIR => changes.push(Change::Made { id, parent, name, mono_ns }),
                Notice::RMDIR => changes.push(Change::Removed { id, mono_ns }),
                Notice::ATTACH if tgid != 0 => {
                    self.moves.processes.insert(tgid, id);
                }
                Notice::ATTACH => {
                    self.moves.threads.insert(task, id);
                }
                _ => has_migrated_sleeper = true,
            }
        }
        self.settling.has_moves |= !self.moves.is_empty();
        if has_migrated_sleeper {
            let followed = self.follow_sleep_evidence();
            self.errors.extend(followed.err());
        }
        changes
    }

    pub fn has_moves(&self) -> bool {
        !self.moves.is_empty()
    }

    /// Makes the CPUs that are running a moved task look up its cgroup afresh.
    pub fn flush_moved(&mut self) {
        let moves = std::mem::take(&mut self.moves);
        self.errors.extend(self.cpus.flush_moved(&mut self.programs, &moves).err());
    }

    /// Makes every CPU look up its task's cgroup afresh, since it is not known which were moved.
    pub fn flush_after_lost_notices(&mut self) {
        self.errors.extend(self.cpus.flush_all(&mut self.programs, Reason::Move).err());
    }

    /// How many times a task has been moved in the hierarchies that are not followed.
    pub fn moves_in_other_hierarchies(&self) -> Result<u64> {
        Ok(self.other_moves.get(0)?)
    }
}
