//! Applies `--include` and `--exclude` to stored intervals, as the collector does to those it measures.
//!
//! A stored row is a whole workload, so the patterns are tried on its path. A cgroup that was counted
//! as a part of a workload cannot be taken out of it again.

use std::collections::HashMap;

use anyhow::{Context, Result};
use cgmeter_collect::workload::Filter;
use cgmeter_diagnose::attribute;
use cgmeter_model::{CgroupPath, Field, Interval, Key, Party, Row, Workload};
use globset::Glob;
use log::warn;

use super::BadSettings;
use crate::cli::MeasureArgs;

/// The verdicts on paths are forgotten once there are this many more than twice an interval's rows.
const SPARE_VERDICTS: usize = 1000;

#[derive(Default)]
pub struct StoredFilter {
    /// It is `None` if there are no patterns.
    filter: Option<Filter>,
    is_admitted: HashMap<CgroupPath, bool>,
    /// The patterns that have matched no path yet, each as it was typed and as a filter by itself.
    unmatched: Vec<(String, Filter)>,
}

impl StoredFilter {
    pub fn of(args: &MeasureArgs) -> Result<Self> {
        Ok(Self::new(&args.include, &args.exclude).map_err(BadSettings)?)
    }

    pub fn new(include: &[Glob], exclude: &[Glob]) -> Result<Self> {
        let mut unmatched = Vec::new();
        for (flag, globs) in [("--include", include), ("--exclude", exclude)] {
            for glob in globs {
                let alone = Filter::new(std::slice::from_ref(glob), &[]).context(flag)?;
                unmatched.push((format!("{flag} {glob}"), alone));
            }
        }
        let filter = Filter::new(include, exclude).context("--include or --exclude")?;
        Ok(Self { filter: (!unmatched.is_empty()).then_some(filter), unmatched, ..Self::default() })
    }

    /// Attributes the interval first, as what is left out still took its share.
    pub fn apply(&mut self, mut interval: Interval) -> Interval {
        attribute(&mut interval);
        self.leave_out(interval)
    }

    /// Removes the rows that are left out. Such a workload is not named as a culprit or as the
    /// user of a resource either, and its waits do not count as caused by anyone.
    pub fn leave_out(&mut self, mut interval: Interval) -> Interval {
        if self.filter.is_none() {
            return interval;
        }
        let Interval { rows, late_rows, .. } = &mut interval;
        if self.is_admitted.len() > 2 * (rows.len() + late_rows.len()) + SPARE_VERDICTS {
            self.is_admitted.clear();
        }
        let mut uncaused_ns = HashMap::<Key, u64>::new();
        for list in [&mut *rows, &mut *late_rows] {
            let left_out = list.extract_if(.., |row| !self.admits(&row.workload));
            for culprit in left_out.flat_map(|row| row.culprits) {
                *uncaused_ns.entry(culprit.workload.key.clone()).or_default() += culprit.wait_ns;
            }
        }
        for row in rows.iter_mut().chain(late_rows) {
            row.name_only(|workload| self.admits(workload));
            if let Some(uncaused_ns) = uncaused_ns.get_mut(&row.workload.key) {
                take_from_caused(row, uncaused_ns);
            }
        }
        for user in interval.resources.iter_mut().flat_map(|resource| &mut resource.users) {
            if matches!(&user.party, Party::Workload(workload) if !self.admits(workload)) {
                user.party = Party::Others;
            }
        }
        interval
    }

    pub fn warn_of_unmatched(&self) {
        for (pattern, _) in &self.unmatched {
            warn!(
                "{pattern} matches no workload that was read; stored data has whole workloads, and \
                 not the cgroups inside them"
            );
        }
    }

    fn admits(&mut self, workload: &Workload) -> bool {
        let (Some(filter), Some(path)) = (&self.filter, workload.path()) else { return true };
        *self.is_admitted.entry(path.clone()).or_insert_with(|| {
            self.unmatched.retain(|(_, alone)| !alone.admits_path(path));
            filter.admits_path(path)
        })
    }
}

/// Takes as much of `ns` as it can from the wait that the row has caused.
fn take_from_caused(row: &mut Row, ns: &mut u64) {
    if let Some(caused_ns) = row.usage.get(Field::CausedNs) {
        let taken_ns = caused_ns.min(*ns);
        row.usage.set(Field::CausedNs, caused_ns - taken_ns);
        *ns -= taken_ns;
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::ResourceId;
    use cgmeter_testing::sample;

    use super::*;

    fn filtered(include: &[&str], exclude: &[&str]) -> (Interval, StoredFilter) {
        let globs = |texts: &[&str]| {
            Vec::from_iter(texts.iter().map(|text| Filter::parse_glob(text).unwrap()))
        };
        let mut filter = StoredFilter::new(&globs(include), &globs(exclude)).unwrap();
        (filter.apply(sample::with_late_row()), filter)
    }

    #[test]
    fn a_culprit_that_is_left_out_becomes_other_workloads() {
        let (interval, _) = filtered(&["/starved"], &[]);
        let ids = Vec::from_iter(interval.all_rows().map(|row| row.workload.id()));
        assert_eq!(ids, ["/starved", "[idle]"]);
        let starved = &interval.rows[0];
        assert!(starved.culprits.is_empty());
        assert_eq!(starved.usage.get(Field::BlameOthersNs), Some(starved.usage.wait_ns()));
    }

    #[test]
    fn a_user_of_a_resource_that_is_left_out_becomes_others() {
        let user = |path| Party::Workload(sample::cgroup(path));
        let users =
            ["/backup", "/db"].map(|path| serde_json::json!({ "party": user(path), "amount": 7 }));
        let resource =
            serde_json::json!({ "id": ResourceId::new(ResourceId::DISK, "vda"), "users": users });
        let resources = vec![serde_json::from_value(resource).unwrap()];
        let mut filter = StoredFilter::new(&[], &[Filter::parse_glob("/backup").unwrap()]).unwrap();
        let interval = filter.apply(Interval { resources, ..sample::interval() });
        let users =
            interval.resources[0].users.iter().map(|user| (user.party.clone(), user.amount));
        assert_eq!(Vec::from_iter(users), [(Party::Others, 7), (user("/db"), 7)]);
    }

    #[test]
    fn the_wait_of_a_victim_that_is_left_out_is_caused_by_nobody() {
        let (interval, filter) = filtered(&[], &["/starved", "/young/helper"]);
        assert_eq!(interval.rows[0].usage.get(Field::CausedNs), Some(0));
        let unmatched = Vec::from_iter(filter.unmatched.iter().map(|(pattern, _)| pattern));
        assert_eq!(unmatched, ["--exclude /young/helper"]);
    }
}
