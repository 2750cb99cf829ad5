//! What the kernel says of each workload's own CPU quota, from `cpu.stat` in v1 or v2.

use std::fs;

use cgmeter_model::{CgroupPath, Field, Row, rescale};
use foldhash::HashMap;

use crate::workload::Controller;

/// The fields, and the kernel's sum for each.
type Quota = [(Field, u64); 2];

pub struct Quotas {
    cpu: Option<Controller>,
    /// Each workload's sums at the last look; `None` if it had no quota.
    last: HashMap<CgroupPath, Option<Quota>>,
}

impl Quotas {
    pub fn new(cpu: Option<Controller>) -> Self {
        Self { cpu, last: HashMap::default() }
    }

    /// For a workload that is older than the agent.
    pub fn take_baseline(&mut self, path: &CgroupPath) {
        if let Some(sums) = self.read(path) {
            self.last.insert(path.clone(), Some(sums));
        }
    }

    /// A workload's first reading goes back to its start, so its late row gets a share of that.
    /// `rows` are in the order of their keys.
    pub fn fill(&mut self, rows: &mut [Row], late_rows: &mut [Row]) {
        rows.iter_mut().for_each(|row| self.fill_one(row));
        for late in late_rows.iter_mut().filter(|late| !late.folded) {
            match rows.binary_search_by_key(&&late.workload.key, |row| &row.workload.key) {
                Ok(at) => share(&mut rows[at], late),
                Err(_) => self.fill_one(late),
            }
        }
    }

    /// Gives a row what its quota did since the last one. A workload that had no quota is
    /// looked at again only once it has been throttled.
    fn fill_one(&mut self, row: &mut Row) {
        let Some(path) = row.workload.path() else { return };
        if row.ended {
            self.last.remove(path);
        } else if self.last.get(path) != Some(&None)
            || row.usage.or_zero(Field::BlameThrottledNs) != 0
        {
            let now = self.read(path);
            let before = self.last.insert(path.clone(), now).flatten();
            for (at, (field, sum)) in now.into_iter().flatten().enumerate() {
                // Sums that fall are those of a new cgroup with the same path.
                let delta = before.and_then(|before| sum.checked_sub(before[at].1));
                row.usage.set(field, delta.unwrap_or(sum));
            }
        }
    }

    fn read(&self, path: &CgroupPath) -> Option<Quota> {
        parse(&fs::read_to_string(self.cpu.as_ref()?.dir(path).join("cpu.stat")).ok()?)
    }
}

/// Moves a part of `row`'s quota fields to `late`, by how long each waited under the quota.
fn share(row: &mut Row, late: &mut Row) {
    let [own_ns, late_ns] = [&row, &late].map(|it| it.usage.or_zero(Field::BlameThrottledNs));
    for field in [Field::QuotaThrottledNs, Field::QuotaThrottledPeriods] {
        let Some(sum) = row.usage.get(field) else { continue };
        let part = rescale(sum, late_ns, own_ns + late_ns);
        row.usage.set(field, sum - part);
        late.usage.set(field, part);
    }
}

/// Periods are counted only under a quota.
fn parse(stat: &str) -> Option<Quota> {
    let field =
        |key: &str| stat.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
    field("nr_periods ").filter(|periods| *periods != 0)?;
    let v2_ns = field("throttled_usec ").map(|us| us.saturating_mul(1000));
    Some([
        (Field::QuotaThrottledNs, v2_ns.or(field("throttled_time "))?),
        (Field::QuotaThrottledPeriods, field("nr_throttled ")?),
    ])
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::sample;

    use super::*;

    #[test]
    fn a_late_row_gets_the_throttling_of_its_own_time() {
        use Field::{BlameThrottledNs, QuotaThrottledNs, QuotaThrottledPeriods};
        let row = |fields: &[_]| sample::row(sample::cgroup("/a"), fields);
        let mut own =
            row(&[(BlameThrottledNs, 1), (QuotaThrottledNs, 700), (QuotaThrottledPeriods, 35)]);
        let mut late = row(&[(BlameThrottledNs, 6)]);
        share(&mut own, &mut late);
        let quota =
            |row: Row| [QuotaThrottledNs, QuotaThrottledPeriods].map(|it| row.usage.or_zero(it));
        assert_eq!([own, late].map(quota), [[100, 5], [600, 30]]);
    }

    #[test]
    fn both_versions_read_the_same_and_no_quota_is_absent() {
        let expected = Some([(Field::QuotaThrottledNs, 7000), (Field::QuotaThrottledPeriods, 2)]);
        assert_eq!(parse("nr_periods 3\nnr_throttled 2\nthrottled_time 7000\n"), expected);
        assert_eq!(
            parse("usage_usec 1\nnr_periods 3\nnr_throttled 2\nthrottled_usec 7\n"),
            expected
        );
        assert_eq!(parse("nr_periods 0\nnr_throttled 0\nthrottled_usec 0\n"), None);
        assert_eq!(parse("usage_usec 1\n"), None);
    }
}
