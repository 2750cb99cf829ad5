//! Follows CPU quotas: how long each workload's own quota throttled it, and which quotas ran out
//! above a throttled workload.

use cgmeter_model::{
    CgroupPath, Field, Key, Limit, Loss, ResourceId, ResourceUse, Row, Span, rescale,
};
use foldhash::{HashMap, HashSet};

use super::position_of;
use crate::accounting::quota;
use crate::sources::cgroupfs::{CpuFiles, Throttling};

/// A workload's quotas are looked up once it is throttled for one part in this many of an interval.
const LEAST_THROTTLED_PART: u64 = 200;

/// The most workloads in an interval whose quotas are looked up.
const MOST_EXPLAINED: usize = 128;

/// Quotas by their cgroups, each with the number of periods in which it has run out.
type KnownQuotas = HashMap<CgroupPath, (Limit, u64)>;

pub struct Quotas {
    files: CpuFiles,
    /// Each workload's totals when they were last read, or `None` if it had no quota then.
    last: HashMap<CgroupPath, Option<Throttling>>,
    /// The quotas that were looked up for the last interval.
    looked_up: KnownQuotas,
    /// The workloads whose next reading is only a baseline.
    after_gap: HashSet<Key>,
}

impl Quotas {
    pub fn new(files: CpuFiles) -> Self {
        Self {
            files,
            last: HashMap::default(),
            looked_up: HashMap::default(),
            after_gap: HashSet::default(),
        }
    }

    /// Keeps the past of a workload that is older than the agent out of its first row.
    pub fn take_baseline(&mut self, path: &CgroupPath) {
        if let Some(totals) = self.files.throttling(path) {
            self.last.insert(path.clone(), Some(totals));
        }
    }

    /// Takes in the workloads that have been in `overflow`. Their totals have grown meanwhile, and may
    /// have been reported in part before that.
    pub fn note_gaps(&mut self, workloads: Vec<Key>) {
        self.after_gap.extend(workloads);
    }

    /// Gives each row what its own quota has done. A workload's first reading goes back to its start,
    /// so its late row gets a share of that. `rows` are in the order of their keys.
    pub fn add_throttling(&mut self, rows: &mut [Row], late_rows: &mut [Row]) {
        for row in rows.iter_mut() {
            self.add_to_row(row);
        }
        for late in late_rows.iter_mut().filter(|late| !late.folded) {
            match position_of(rows, &late.workload.key) {
                Some(position) => share(&mut rows[position], late),
                None => self.add_to_row(late),
            }
        }
    }

    fn add_to_row(&mut self, row: &mut Row) {
        let Some(path) = row.workload.path() else { return };
        let is_after_gap = self.after_gap.remove(&row.workload.key);
        if row.ended {
            self.last.remove(path);
            return;
        }
        if is_after_gap {
            self.last.insert(path.clone(), self.files.throttling(path));
            return;
        }
        // A workload that had no quota is read again only once it has been throttled.
        let had_no_quota = self.last.get(path) == Some(&None);
        if had_no_quota && row.usage.or_zero(Field::BlameThrottledNs) == 0 {
            return;
        }
        let now = self.files.throttling(path);
        let before = self.last.insert(path.clone(), now).flatten().unwrap_or_default();
        let Some(now) = now else { return };
        // A total that falls is that of a new cgroup with the same path.
        let delta = |now: u64, before: u64| now.checked_sub(before).unwrap_or(now);
        row.usage.set(Field::QuotaThrottledNs, delta(now.throttled_ns, before.throttled_ns));
        row.usage.set(
            Field::QuotaThrottledPeriods,
            delta(now.throttled_periods, before.throttled_periods),
        );
    }

    /// Gives the most throttled rows of the interval `span` their losses, and returns the quotas that
    /// ran out above them.
    pub fn add_losses(&mut self, rows: &mut [Row], span: Span) -> Vec<ResourceUse> {
        let mut throttled: Vec<(u64, usize)> = rows
            .iter()
            .enumerate()
            .map(|(position, row)| (row.usage.or_zero(Field::BlameThrottledNs), position))
            .filter(|(throttled_ns, _)| *throttled_ns > span.ns() / LEAST_THROTTLED_PART)
            .collect();
        throttled.sort_unstable();
        let before = std::mem::take(&mut self.looked_up);
        let mut quotas = Vec::new();
        for (ns, position) in throttled.into_iter().rev().take(MOST_EXPLAINED) {
            let Some(path) = rows[position].workload.path() else { continue };
            let mut exhausted = Vec::new();
            for (limit, periods) in self.quotas_above(path, &before) {
                let is_new =
                    self.looked_up.insert(limit.cgroup.clone(), (limit.clone(), periods)).is_none();
                // A quota whose count has not moved did not run out in this interval.
                if before.get(&limit.cgroup).is_none_or(|(_, earlier)| *earlier != periods) {
                    exhausted.push(limit.cgroup.to_string());
                    if is_new {
                        quotas.push(quota::use_of(rows, limit));
                    }
                }
            }
            let instance = if exhausted.len() == 1 { exhausted.remove(0) } else { String::new() };
            let on = ResourceId::new(ResourceId::QUOTA, instance);
            rows[position].details.losses.push(Loss { on, ns, ..Loss::default() });
        }
        quotas
    }

    /// The quotas on `path` and above it that have ever run out. Those of `before` that have been
    /// lifted are among them, since one can have throttled for most of the interval.
    fn quotas_above(&self, path: &CgroupPath, before: &KnownQuotas) -> Vec<(Limit, u64)> {
        let mut quotas = self.files.exhausted_quotas(path);
        for cgroup in path.ancestors() {
            if let Some((former, _)) = before.get(&cgroup)
                && quotas.iter().all(|(limit, _)| limit.cgroup != cgroup)
                && let Some(throttling) = self.files.throttling(&cgroup)
            {
                quotas.push((former.clone(), throttling.throttled_periods));
            }
        }
        quotas
    }
}

/// Moves a part of `row`'s quota fields to `late`, by how long each waited under the quota.
fn share(row: &mut Row, late: &mut Row) {
    let current_ns = row.usage.or_zero(Field::BlameThrottledNs);
    let late_ns = late.usage.or_zero(Field::BlameThrottledNs);
    for field in [Field::QuotaThrottledNs, Field::QuotaThrottledPeriods] {
        let Some(sum) = row.usage.get(field) else { continue };
        let late_part = rescale(sum, late_ns, current_ns + late_ns);
        row.usage.set(field, sum - late_part);
        late.usage.set(field, late_part);
    }
}

#[cfg(test)]
mod tests {
    use Field::{BlameThrottledNs, QuotaThrottledNs, QuotaThrottledPeriods};
    use cgmeter_testing::sample;

    use super::*;
    use crate::sources::cgroupfs::CgroupFs;
    use crate::sources::write_files;

    fn row(fields: &[(Field, u64)]) -> Row {
        sample::row(sample::cgroup("/a"), fields)
    }

    /// The cgroup `/a`, which has a quota of half a CPU.
    struct FakeQuota {
        dir: tempfile::TempDir,
        quotas: Quotas,
        /// The quotas that ran out in the last interval.
        exhausted: Vec<ResourceUse>,
    }

    impl FakeQuota {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            write_files(dir.path(), &[("a/cpu.max", "50000 100000\n")]);
            let quotas = Quotas::new(CgroupFs::at(dir.path(), false).cpu);
            Self { dir, quotas, exhausted: Vec::new() }
        }

        /// Ends an interval with so many throttled periods in all, and returns the row.
        fn close(&mut self, periods: u64, is_throttled: bool) -> Row {
            let stat = format!("nr_periods {periods}\nnr_throttled {periods}\nthrottled_usec 1\n");
            write_files(self.dir.path(), &[("a/cpu.stat", &stat)]);
            let span = row(&[]).span;
            let mut rows = [row(&[(BlameThrottledNs, if is_throttled { span.ns() } else { 0 })])];
            self.quotas.add_throttling(&mut rows, &mut []);
            self.exhausted = self.quotas.add_losses(&mut rows, span);
            let [row] = rows;
            row
        }
    }

    #[test]
    fn a_late_row_gets_the_throttling_of_its_own_time() {
        let mut own =
            row(&[(BlameThrottledNs, 1), (QuotaThrottledNs, 700), (QuotaThrottledPeriods, 35)]);
        let mut late = row(&[(BlameThrottledNs, 6)]);
        share(&mut own, &mut late);
        let quota = |row: Row| {
            [QuotaThrottledNs, QuotaThrottledPeriods].map(|field| row.usage.or_zero(field))
        };
        assert_eq!([own, late].map(quota), [[100, 5], [600, 30]]);
    }

    #[test]
    fn a_new_quota_is_read_once_it_throttles_and_a_falling_total_starts_again() {
        let mut host = FakeQuota::new();
        let readings = [(0, false), (4, false), (5, true), (8, false), (2, false)];
        let periods = readings.map(|(total, is_throttled)| {
            host.close(total, is_throttled).usage.get(QuotaThrottledPeriods)
        });
        assert_eq!(periods, [None, None, Some(5), Some(3), Some(2)]);
    }

    #[test]
    fn a_workload_that_returns_from_overflow_does_not_report_its_throttling_again() {
        let mut host = FakeQuota::new();
        assert_eq!(host.close(5, true).usage.get(QuotaThrottledPeriods), Some(5));
        host.quotas.add_throttling(&mut [Row { ended: true, ..row(&[]) }], &mut []);
        host.quotas.note_gaps(vec![row(&[]).workload.key.clone()]);
        let periods =
            [50, 53].map(|total| host.close(total, true).usage.get(QuotaThrottledPeriods));
        assert_eq!(periods, [None, Some(3)]);
    }

    #[test]
    fn a_quota_is_named_only_while_it_keeps_running_out() {
        let mut host = FakeQuota::new();
        let named = [3, 3, 4].map(|total| {
            host.close(total, true);
            Some(host.exhausted.pop()?.limit?.amount)
        });
        assert_eq!(named, [Some(0.5), None, Some(0.5)]);
    }

    #[test]
    fn a_lifted_quota_is_still_named_for_the_interval_in_which_it_last_ran_out() {
        let mut host = FakeQuota::new();
        host.close(3, true);
        write_files(host.dir.path(), &[("a/cpu.max", "max 100000\n")]);
        let named = [9, 9].map(|total| {
            host.close(total, true);
            Some(host.exhausted.pop()?.limit?.amount)
        });
        assert_eq!(named, [Some(0.5), None]);
    }
}
