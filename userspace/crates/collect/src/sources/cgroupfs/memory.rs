//! The files of the `memory` controller: usage, paging and limits.

use cgmeter_model::Field::*;
use cgmeter_model::{CgroupPath, Limit, LimitUnit, MemoryState, Usage};

use super::{CgroupDir, flat_keyed, limit};
use crate::workload::Controller;

/// Version 1 writes "no limit" as the most pages that a signed 64-bit size can hold.
pub const UNLIMITED_BYTES: u64 = 1 << 62;

/// The limit at which version 2 throttles and reclaims, but does not kill.
const HIGH_LIMIT_FILE: &str = "memory.high";

#[derive(Clone)]
pub struct MemoryFiles(pub(super) Option<Controller>);

#[derive(Debug, PartialEq)]
pub struct MemoryLimit {
    pub limit: Limit,
    pub used_bytes: u64,
    /// Its `reclaims` are all that the limit has ever caused.
    pub state: MemoryState,
}

/// A cgroup's running total of the evicted bytes that it has read back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RefaultTotal {
    Counted(u64),
    /// Version 1 has no such count on Linux 5.15. It does count the bytes that were charged and
    /// those that were given up, and a page that comes back is among both.
    AtMost {
        charged_bytes: u64,
        uncharged_bytes: u64,
    },
}

impl RefaultTotal {
    /// `host_pages` is how many pages all cgroups together have read back in the same time.
    pub fn bytes_since(self, earlier: Self, host_pages: Option<u64>) -> Option<u64> {
        match (self, earlier) {
            (Self::Counted(now), Self::Counted(before)) => now.checked_sub(before),
            (
                Self::AtMost { charged_bytes, uncharged_bytes },
                Self::AtMost { charged_bytes: charged_before, uncharged_bytes: uncharged_before },
            ) => {
                let charged = charged_bytes.checked_sub(charged_before)?;
                let uncharged = uncharged_bytes.checked_sub(uncharged_before)?;
                Some(charged.min(uncharged).min(pages_to_bytes(host_pages?)))
            }
            _ => None,
        }
    }
}

impl MemoryFiles {
    /// Sets a cgroup's resident memory in `totals`, and its paging since it was made.
    pub fn read_totals(&self, path: &CgroupPath, totals: &mut Usage) -> Option<()> {
        let dir = CgroupDir::of(&self.0, path)?;
        let stat = dir.read("memory.stat")?;
        // The file is long and several keys are wanted, so it is split only once.
        let entries: Vec<_> = stat.lines().filter_map(|line| line.split_once(' ')).collect();
        let value = |v2_key, v1_key| {
            let wanted = if dir.is_v1 { v1_key } else { v2_key };
            let (_, number) = entries.iter().find(|(key, _)| *key == wanted)?;
            number.parse::<u64>().ok()
        };
        let anon = value("anon", "total_rss");
        let mapped = value("file_mapped", "total_mapped_file");
        totals.set(RssBytes, anon.zip(mapped).map(|(anon, mapped)| anon.saturating_add(mapped)));

        let faults = value("pgfault", "total_pgfault");
        let major = value("pgmajfault", "total_pgmajfault");
        totals.set(MajorFaults, major);
        totals.set(MinorFaults, faults.zip(major).map(|(all, major)| all.saturating_sub(major)));

        // Version 1 does not count swapping.
        totals.set(SwapInBytes, value("pswpin", "").map(pages_to_bytes));
        totals.set(SwapOutBytes, value("pswpout", "").map(pages_to_bytes));
        Some(())
    }

    /// The memory that is charged to a cgroup, page cache included.
    pub fn used_bytes(&self, path: &CgroupPath) -> Option<u64> {
        let dir = CgroupDir::of(&self.0, path)?;
        dir.number(if dir.is_v1 { "memory.usage_in_bytes" } else { "memory.current" })
    }

    /// The cgroup's own limit at which the OOM killer acts, if it has one.
    pub fn hard_limit_bytes(&self, path: &CgroupPath) -> Option<u64> {
        let dir = CgroupDir::of(&self.0, path)?;
        limit_bytes(&dir, hard_limit_file(dir.is_v1))
    }

    /// Describes a hard limit whose size is already known. It reads no file.
    pub fn hard_limit_of_pages(&self, path: &CgroupPath, pages: u64) -> Option<Limit> {
        let file = hard_limit_file(self.0.as_ref()?.is_v1);
        let bytes = pages as f64 * rustix::param::page_size() as f64;
        Some(limit(path, file, bytes, LimitUnit::Bytes))
    }

    /// The lowest limit of a cgroup and of each ancestor that has one, innermost first. With
    /// `only_hard`, a limit that cannot kill is ignored.
    pub fn limits(&self, path: &CgroupPath, only_hard: bool) -> Vec<MemoryLimit> {
        path.ancestors().filter_map(|cgroup| self.lowest_limit(&cgroup, only_hard)).collect()
    }

    /// How many evicted bytes a cgroup has ever read back. If the controller is not enabled for
    /// it, the figure is that of the nearest ancestor for which it is.
    pub fn refaults(&self, path: &CgroupPath) -> Option<RefaultTotal> {
        let [file_key, anon_key] = if self.0.as_ref()?.is_v1 {
            ["total_workingset_refault_file", "total_workingset_refault_anon"]
        } else {
            ["workingset_refault_file", "workingset_refault_anon"]
        };
        let stat = path
            .ancestors()
            .find_map(|cgroup| CgroupDir::of(&self.0, &cgroup)?.read("memory.stat"))?;
        let bytes = |key| flat_keyed(&stat, key).map(pages_to_bytes);
        Some(match bytes(file_key).zip(bytes(anon_key)) {
            Some((file, anon)) => RefaultTotal::Counted(file.saturating_add(anon)),
            None => RefaultTotal::AtMost {
                charged_bytes: bytes("total_pgpgin")?,
                uncharged_bytes: bytes("total_pgpgout")?,
            },
        })
    }

    fn lowest_limit(&self, cgroup: &CgroupPath, only_hard: bool) -> Option<MemoryLimit> {
        let dir = CgroupDir::of(&self.0, cgroup)?;
        let hard_file = hard_limit_file(dir.is_v1);
        let files: &[&str] = if only_hard { &[hard_file] } else { &[hard_file, HIGH_LIMIT_FILE] };
        let (bytes, file) =
            files.iter().filter_map(|file| Some((limit_bytes(&dir, file)?, *file))).min()?;
        let used_bytes = self.used_bytes(cgroup)?;
        let state = if dir.is_v1 {
            let with_swap_bytes = dir.number("memory.memsw.usage_in_bytes");
            MemoryState {
                capacity_bytes: bytes,
                peak_bytes: dir.number("memory.max_usage_in_bytes"),
                swapped_bytes: with_swap_bytes.map(|all| all.saturating_sub(used_bytes)),
                // With a limit on memory and swap together, that one is tried first.
                reclaims: dir.number("memory.failcnt").map(|failures| {
                    failures.saturating_add(dir.number("memory.memsw.failcnt").unwrap_or(0))
                }),
                ooms: None,
            }
        } else {
            let events = dir.read("memory.events.local").unwrap_or_default();
            let event = if file == HIGH_LIMIT_FILE { "high" } else { "max" };
            MemoryState {
                capacity_bytes: bytes,
                peak_bytes: dir.number("memory.peak"),
                swapped_bytes: dir.number("memory.swap.current"),
                reclaims: flat_keyed(&events, event),
                ooms: flat_keyed(&events, "oom"),
            }
        };
        let limit = limit(cgroup, file, bytes as f64, LimitUnit::Bytes);
        Some(MemoryLimit { limit, used_bytes, state })
    }
}

fn hard_limit_file(is_v1: bool) -> &'static str {
    if is_v1 { "memory.limit_in_bytes" } else { "memory.max" }
}

fn limit_bytes(dir: &CgroupDir, file: &str) -> Option<u64> {
    dir.number(file).filter(|bytes| *bytes < UNLIMITED_BYTES)
}

pub fn pages_to_bytes(pages: u64) -> u64 {
    pages.saturating_mul(rustix::param::page_size() as u64)
}
