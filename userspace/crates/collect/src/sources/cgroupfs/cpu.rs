//! The files of the `cpu` controller: quotas, and how often they ran out.

use cgmeter_model::{CgroupPath, Limit, LimitUnit};

use super::{CgroupDir, flat_keyed, limit};
use crate::workload::Controller;

#[derive(Clone)]
pub struct CpuFiles(pub(super) Option<Controller>);

/// What a cgroup's own quota has done since the cgroup was made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Throttling {
    pub throttled_ns: u64,
    pub throttled_periods: u64,
}

impl CpuFiles {
    /// Returns `None` for a cgroup that has never had a quota.
    pub fn throttling(&self, path: &CgroupPath) -> Option<Throttling> {
        parse_throttling(&CgroupDir::of(&self.0, path)?.read("cpu.stat")?)
    }

    /// The quotas of a cgroup and its ancestors that have ever run out, innermost first. Each comes
    /// with the number of periods in which it did.
    pub fn exhausted_quotas(&self, path: &CgroupPath) -> Vec<(Limit, u64)> {
        path.ancestors().filter_map(|cgroup| self.exhausted_quota(&cgroup)).collect()
    }

    fn exhausted_quota(&self, cgroup: &CgroupPath) -> Option<(Limit, u64)> {
        let dir = CgroupDir::of(&self.0, cgroup)?;
        // With no quota, version 1 says `-1` and version 2 `max`. Neither parses.
        let (file, quota_us, period_us) = if dir.is_v1 {
            let file = "cpu.cfs_quota_us";
            (file, dir.number(file)?, dir.number("cpu.cfs_period_us")?)
        } else {
            let file = "cpu.max";
            let text = dir.read(file)?;
            let (quota, period) = text.trim().split_once(' ')?;
            (file, quota.parse().ok()?, period.parse().ok()?)
        };
        let throttled_periods = flat_keyed(&dir.read("cpu.stat")?, "nr_throttled")?;
        if throttled_periods == 0 {
            return None;
        }
        let cpus = quota_us as f64 / period_us as f64;
        let quota =
            Limit { period_us: Some(period_us), ..limit(cgroup, file, cpus, LimitUnit::Cpus) };
        Some((quota, throttled_periods))
    }
}

fn parse_throttling(stat: &str) -> Option<Throttling> {
    // The kernel counts periods only under a quota.
    if flat_keyed(stat, "nr_periods")? == 0 {
        return None;
    }
    let throttled_ns = match flat_keyed(stat, "throttled_usec") {
        Some(v2_us) => v2_us.saturating_mul(1000),
        None => flat_keyed(stat, "throttled_time")?,
    };
    Some(Throttling { throttled_ns, throttled_periods: flat_keyed(stat, "nr_throttled")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_read_the_same_and_no_quota_is_absent() {
        let expected = Some(Throttling { throttled_ns: 7000, throttled_periods: 2 });
        let v1 = "nr_periods 3\nnr_throttled 2\nthrottled_time 7000\n";
        let v2 = "usage_usec 1\nnr_periods 3\nnr_throttled 2\nthrottled_usec 7\n";
        assert_eq!(parse_throttling(v1), expected);
        assert_eq!(parse_throttling(v2), expected);
        assert_eq!(parse_throttling("nr_periods 0\nnr_throttled 0\nthrottled_usec 0\n"), None);
        assert_eq!(parse_throttling("usage_usec 1\n"), None);
    }
}
