//! Which quota throttled a workload, and who used it up.

use cgmeter_model::{Field, Key, Limit, Relation, RelationKind, Row, rescale};

/// A sibling is to blame if it took over this many thirds of the CPU time under a shared quota.
/// Siblings that share it about evenly are not.
const CULPRIT_THIRDS: u64 = 2;

/// Tells the row at `position` which quota throttled it, and which other workload used up most of that
/// quota, if one did. `limits` are the quotas of its cgroup and its ancestors that may have run out,
/// innermost first. The rows are in the order of their keys.
pub fn explain(rows: &mut [Row], position: usize, limits: Vec<Limit>) {
    let used_ns = |limit: &Limit| below(rows, limit).map(|row| row.usage.cpu_ns()).sum::<u64>();
    // Of two that are as full, the inner one runs out first.
    let limits = limits.into_iter().rev().map(|limit| (used_ns(&limit), limit));
    let fullness = |(ns, limit): &(u64, Limit)| *ns as f64 / limit.amount;
    let Some((all_ns, limit)) = limits.max_by(|a, b| fullness(a).total_cmp(&fullness(b))) else {
        return;
    };
    let own = &rows[position];
    let culprit_least_ns = all_ns / 3 * CULPRIT_THIRDS;
    let is_to_blame =
        |row: &&Row| row.workload.key != own.workload.key && row.usage.cpu_ns() > culprit_least_ns;
    let sibling = below(rows, &limit).find(is_to_blame).map(|row| {
        let ns = rescale(own.usage.or_zero(Field::BlameThrottledNs), row.usage.cpu_ns(), all_ns);
        Relation { kind: RelationKind::Quota, workload: row.workload.clone(), ns, count: 0 }
    });
    let details = &mut rows[position].details;
    if let Some(sibling) = sibling {
        details.relate(sibling);
    }
    details.findings_mut().cpu_limit = Some(limit);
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
    use cgmeter_model::LimitUnit;
    use cgmeter_testing::sample::{cgroup, row};

    use super::*;

    /// The CPU time and the quota of `/pod/app`, beside a sidecar, in a pod that has one CPU. Expects
    /// whose limit it is, and any culprit.
    fn check(app: (u64, f64), sidecar_ns: u64, expected: (&str, Option<&str>)) {
        let mut rows = [("/pod/app", app.0), ("/pod/sidecar", sidecar_ns), ("/podcast", 9000)].map(
            |(path, ns)| row(cgroup(path), &[(Field::CpuNs, ns), (Field::BlameThrottledNs, 500)]),
        );
        let limit = |(path, amount): (&str, f64)| Limit {
            cgroup: path.into(),
            file: String::new(),
            amount,
            unit: LimitUnit::Cpus,
        };
        explain(&mut rows, 0, [("/pod/app", app.1), ("/pod", 1.0)].map(limit).into());
        let details = &mut rows[0].details;
        let found = details.findings_mut().cpu_limit.take().unwrap().cgroup.to_string();
        let culprit = details.relations.first().map(|relation| &*relation.workload.name);
        assert_eq!((&*found, culprit), expected);
    }

    #[test]
    fn the_fullest_quota_is_the_one_and_only_a_sibling_that_took_most_is_to_blame() {
        check((100, 1.0), 900, ("/pod", Some("sidecar")));
        check((500, 1.0), 500, ("/pod", None));
        check((100, 0.1), 700, ("/pod/app", None));
        check((1000, 1.0), 0, ("/pod/app", None));
    }
}
