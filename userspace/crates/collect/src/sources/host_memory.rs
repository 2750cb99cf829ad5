//! What `/proc` says of the host's memory as a whole.

use super::files;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostMemory {
    pub total_bytes: u64,
    /// Unlike what is free, this includes the caches that the kernel can drop.
    pub available_bytes: u64,
}

/// Running totals since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostPaging {
    /// Direct reclaims for want of the host's memory. Those at a cgroup's limit are not among them.
    pub reclaims: Option<u64>,
    pub refaulted_pages: Option<u64>,
}

impl HostMemory {
    pub fn read() -> Option<Self> {
        Self::parse(&files::read("/proc/meminfo").ok()?)
    }

    fn parse(meminfo: &str) -> Option<Self> {
        let bytes = |key| {
            let rest = meminfo.lines().find_map(|line| line.strip_prefix(key))?;
            rest.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
        };
        Some(Self { total_bytes: bytes("MemTotal:")?, available_bytes: bytes("MemAvailable:")? })
    }
}

impl HostPaging {
    pub fn read() -> Self {
        Self::parse(&files::read("/proc/vmstat").unwrap_or_default())
    }

    pub fn since(self, earlier: Self) -> Self {
        let growth = |now: Option<u64>, before: Option<u64>| now?.checked_sub(before?);
        Self {
            reclaims: growth(self.reclaims, earlier.reclaims),
            refaulted_pages: growth(self.refaulted_pages, earlier.refaulted_pages),
        }
    }

    fn parse(vmstat: &str) -> Self {
        let sum_of = |prefix| {
            let lines = vmstat.lines().filter(|line| line.starts_with(prefix));
            let values = lines.filter_map(|line| line.split_once(' ')?.1.parse::<u64>().ok());
            values.reduce(u64::saturating_add)
        };
        Self { reclaims: sum_of("allocstall_"), refaulted_pages: sum_of("workingset_refault_") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warm_cache_is_available_and_every_zones_reclaims_count() {
        let memory = HostMemory::parse("MemTotal:   100 kB\nMemFree:  1 kB\nMemAvailable: 80 kB\n");
        assert_eq!(memory, Some(HostMemory { total_bytes: 102_400, available_bytes: 81_920 }));
        let paging = HostPaging::parse("allocstall_dma 1\nallocstall_normal 4\npgfault 9\n");
        assert_eq!(paging, HostPaging { reclaims: Some(5), refaulted_pages: None });
    }
}
