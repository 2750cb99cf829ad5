//! What `/proc` says of processes: their cgroups, and who holds the file locks that they wait for.

use std::fs;
use std::io::{self, Read};

use cgmeter_model::{CgroupPath, Process};

/// The most of `/proc/locks` that is read, which is about two thousand locks.
const MOST_LOCKS_BYTES: u64 = 128 << 10;

/// The cgroups of the processes with this id or name, in the hierarchy that has this id.
pub fn cgroups_of(pid_or_name: &str, hierarchy_id: u32) -> Vec<CgroupPath> {
    let is_named = |pid: &u32| {
        let comm = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        comm.strip_suffix(b"\n") == Some(Process::comm_of(pid_or_name))
            && *pid != std::process::id()
    };
    let pids = match pid_or_name.parse() {
        Ok(pid) => vec![pid],
        Err(_) => {
            let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
            entries
                .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
                .filter(is_named)
                .collect()
        }
    };
    let cgroup_of = |pid: u32| {
        let memberships = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
        let prefix = format!("{hierarchy_id}:");
        let mut lines = memberships.split(|byte| *byte == b'\n');
        let line = lines.find_map(|line| line.strip_prefix(prefix.as_bytes()))?;
        let path = line.splitn(2, |byte| *byte == b':').nth(1)?.strip_prefix(b"/")?;
        Some(CgroupPath::root().join(path))
    };
    pids.into_iter().filter_map(cgroup_of).collect()
}

/// A file lock that some process waits for.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedLock {
    /// The file's device and inode, such as `fe:00:6`.
    pub file: String,
    /// A lock of an open file belongs to no process.
    pub holder_pid: Option<u32>,
}

/// The lock that each waiting process wants. Reading them keeps every other process from locking
/// for a moment, so this is only for when one is known to wait.
pub fn wanted_locks() -> Vec<(u32, WantedLock)> {
    // The kernel goes through the list from its start for each page.
    let file = fs::File::open("/proc/locks").map(|file| file.take(MOST_LOCKS_BYTES));
    parse_locks(&file.and_then(io::read_to_string).unwrap_or_default())
}

/// A lock's waiters follow it, each after an arrow. A lock of an open file has the pid -1.
fn parse_locks(text: &str) -> Vec<(u32, WantedLock)> {
    let mut wanted = Vec::new();
    let mut holder_pid = None;
    for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        let mut words = line.split_whitespace().filter(|word| *word != "->");
        let pid: Option<u32> = words.nth(4).and_then(|pid| pid.parse().ok());
        if !line.contains("->") {
            holder_pid = pid;
        } else if let Some(waiter_pid) = pid
            && let Some(file) = words.next()
        {
            wanted.push((waiter_pid, WantedLock { file: file.to_owned(), holder_pid }));
        }
    }
    wanted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_waiter_gets_the_holder_of_its_own_lock() {
        let text = "1: POSIX  ADVISORY  WRITE 10 fe:00:5 0 EOF\n\
                    2: FLOCK  ADVISORY  WRITE 20 fe:00:6 0 EOF\n\
                    2: -> FLOCK  ADVISORY  WRITE 21 fe:00:6 0 EOF\n\
                    2:  -> FLOCK  ADVISORY  READ 22 fe:00:6 0 EOF\n\
                    3: OFDLCK ADVISORY  WRITE -1 fe:00:7 0 EOF\n\
                    3: -> POSIX  ADVISORY  WRITE 31 fe:00:7 0 EOF\n";
        let lock = |file: &str, holder_pid| WantedLock { file: file.to_owned(), holder_pid };
        let held = lock("fe:00:6", Some(20));
        assert_eq!(
            parse_locks(text),
            [(21, held.clone()), (22, held), (31, lock("fe:00:7", None))]
        );
    }
}
