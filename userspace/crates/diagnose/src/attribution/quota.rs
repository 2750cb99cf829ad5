//! Which quota throttled a workload, and who used it up.

use cgmeter_model::{Field, Relation, RelationKind, ResourceId, ResourceUse, Row, rescale};

use super::seen_by;
use crate::thresholds::{CLEARLY_MORE, MOST};

pub fn attribute(row: &mut Row, resources: &[ResourceUse]) {
    let (throttled_ns, _) = row.details.lost_on(ResourceId::QUOTA);
    let Some(path) = row.workload.path().filter(|_| throttled_ns != 0) else { return };
    let above = seen_by(resources, None, ResourceId::QUOTA).filter_map(|quota| {
        let limit = quota.limit.as_ref().filter(|limit| limit.cgroup.contains(path))?;
        Some((quota.used? as f64 / limit.amount, quota))
    });
    // Of two that are as full, the inner one runs out first.
    let fullest = above.max_by(|(a, a_quota), (b, b_quota)| {
        a.total_cmp(b).then(a_quota.id.instance.len().cmp(&b_quota.id.instance.len()))
    });
    let Some((_, quota)) = fullest else { return };

    let all_ns = quota.used.unwrap_or(0);
    let least_ns = (MOST * all_ns as f64).max(CLEARLY_MORE * row.usage.cpu_ns() as f64);
    let sibling = quota.users.iter().find(|user| user.amount as f64 > least_ns);
    if let Some(sibling) = sibling
        && let Some(workload) = sibling.workload().filter(|other| other.key != row.workload.key)
    {
        let throttled_ns = throttled_ns.min(row.usage.or_zero(Field::BlameThrottledNs));
        let ns = rescale(throttled_ns, sibling.amount.min(all_ns), all_ns);
        let workload = workload.clone();
        row.details.relate(Relation { kind: RelationKind::Quota, workload, ns, count: 0 });
    }
    row.details.findings_mut().cpu_limit.clone_from(&quota.limit);
}
