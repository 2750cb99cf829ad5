//! Names the `pids.max` that refused a workload's forks, and any other workload that holds most of it.

use cgmeter_model::{Interval, Party, Relation, RelationKind, ResourceId, ResourceUse, Row, Use};

use crate::thresholds::MOST;

pub fn attribute(interval: &mut Interval) {
    let Interval { rows, late_rows, resources, .. } = interval;
    for row in rows.iter_mut().chain(late_rows) {
        let refusals = row.details.losses.iter().filter(|loss| loss.on.kind == ResourceId::PIDS);
        let mut limits = Vec::from_iter(refusals.filter_map(|loss| {
            Some((loss.count, resources.iter().find(|resource| resource.id == loss.on)?))
        }));
        // The limit that refused most comes last, so it is the one that stays in the findings.
        limits.sort_by_key(|(count, _)| *count);
        for (count, resource) in limits {
            explain(row, resource, count);
        }
    }
}

fn explain(row: &mut Row, resource: &ResourceUse, count: u64) {
    let Some(limit) = &resource.limit else { return };
    row.details.findings_mut().pids_limit = Some(limit.clone());
    // There are more tasks than the limit allows if it has been lowered, or if some were moved in.
    let tasks: f64 = resource.users.iter().map(|user| user.amount as f64).sum();
    let most = MOST * tasks.max(limit.amount);
    row.details.findings_mut().zombies = resource.zombies.filter(|count| *count as f64 > most);
    for Use { party, amount, .. } in &resource.users {
        if let Party::Workload(holder) = party
            && holder.key != row.workload.key
            && *amount as f64 > most
        {
            let workload = holder.clone();
            row.details.relate(Relation { kind: RelationKind::Pids, workload, ns: 0, count });
        }
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::{Limit, LimitUnit, Loss};
    use cgmeter_testing::sample;

    use super::*;

    fn limit() -> Option<Limit> {
        Some(Limit {
            period_us: None,
            cgroup: "/pod".into(),
            file: "pids.max".into(),
            amount: 100.0,
            unit: LimitUnit::Tasks,
        })
    }

    /// Who is blamed for 7 refusals of `api` under a limit of 100, if it and `batch` have these tasks.
    fn culprits(api: u64, batch: u64) -> Vec<(String, u64)> {
        let id = ResourceId::new(ResourceId::PIDS, "/pod");
        let mut row = sample::row(sample::cgroup("/pod/api"), &[]);
        row.details.losses.push(Loss { on: id.clone(), count: 7, ..Loss::default() });
        let user = |(path, amount)| Use::new(Party::Workload(sample::cgroup(path)), amount);
        let users = [("/pod/api", api), ("/pod/batch", batch)].map(user).into();
        let resource = ResourceUse { limit: limit(), users, ..ResourceUse::new(id) };
        let mut interval =
            Interval { rows: vec![row], resources: vec![resource], ..Interval::default() };
        attribute(&mut interval);
        let details = &mut interval.rows[0].details;
        assert_eq!(details.findings_mut().pids_limit, limit());
        let relations = details.related(RelationKind::Pids);
        relations.map(|relation| (relation.workload.name.clone(), relation.count)).collect()
    }

    #[test]
    fn zombies_are_a_finding_only_if_they_take_most_of_the_limit() {
        let found = |zombies| {
            let mut row = sample::row(sample::cgroup("/pod/api"), &[]);
            let id = ResourceId::new(ResourceId::PIDS, "/pod");
            explain(&mut row, &ResourceUse { limit: limit(), zombies, ..ResourceUse::new(id) }, 7);
            row.details.findings_mut().zombies
        };
        assert_eq!([Some(99), Some(3), None].map(found), [Some(99), None, None]);
    }

    #[test]
    fn only_another_workload_that_holds_most_of_the_limit_is_blamed() {
        assert_eq!(culprits(10, 90), [("batch".to_owned(), 7)]);
        for (api, batch) in [(90, 10), (50, 50), (2, 30), (80, 60)] {
            assert_eq!(culprits(api, batch), []);
        }
    }
}
