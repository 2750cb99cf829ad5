//! Who used the CPU time under a quota.

use std::cmp::Reverse;

use cgmeter_model::{Key, Limit, Party, ResourceId, ResourceUse, Row, Use};

/// The most workloads that are named as users of one quota.
const MOST_USERS: usize = 3;

/// Describes the quota `limit`, which ran out. The rows are in the order of their keys.
pub fn use_of(rows: &[Row], limit: Limit) -> ResourceUse {
    let mut busiest = Vec::from_iter(below(rows, &limit));
    let used_ns = busiest.iter().map(|row| row.usage.cpu_ns()).sum();
    busiest.sort_by_key(|row| Reverse(row.usage.cpu_ns()));
    let user = |row: &Row| Use::new(Party::Workload(row.workload.clone()), row.usage.cpu_ns());
    let users = busiest.into_iter().take(MOST_USERS).map(user).collect();
    let quota = ResourceUse::new(ResourceId::new(ResourceId::QUOTA, limit.cgroup.to_string()));
    ResourceUse { limit: Some(limit), used: Some(used_ns), users, ..quota }
}

/// The rows of the workloads that share a limit.
fn below<'a>(rows: &'a [Row], Limit { cgroup, .. }: &'a Limit) -> impl Iterator<Item = &'a Row> {
    let from = rows.partition_point(|row| row.workload.key < Key::Cgroup(cgroup.clone()));
    let starts_alike = |row: &&Row| {
        row.workload.path().is_some_and(|path| path.as_bytes().starts_with(cgroup.as_bytes()))
    };
    rows[from..]
        .iter()
        .take_while(starts_alike)
        .filter(|row| row.workload.path().is_some_and(|path| cgroup.contains(path)))
}

#[cfg(test)]
mod tests {
    use cgmeter_model::{Field, LimitUnit};
    use cgmeter_testing::sample::{cgroup, row};

    use super::*;

    #[test]
    fn only_the_workloads_below_a_quota_are_its_users() {
        let rows = [("/pod/app", 100), ("/pod/sidecar", 900), ("/podcast", 9000)]
            .map(|(path, ns)| row(cgroup(path), &[(Field::CpuNs, ns)]));
        let limit = Limit {
            period_us: None,
            cgroup: "/pod".into(),
            file: String::new(),
            amount: 1.0,
            unit: LimitUnit::Cpus,
        };
        let quota = use_of(&rows, limit);
        let users = quota.users.iter().map(|user| (&*user.workload().unwrap().name, user.amount));
        assert_eq!(Vec::from_iter(users), [("sidecar", 900), ("app", 100)]);
        assert_eq!(quota.used, Some(1000));
    }
}
