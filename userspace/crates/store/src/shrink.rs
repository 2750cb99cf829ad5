//! Makes an interval that is too large to store smaller, and keeps its totals.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::{Field, Interval, Key, RelationKind, Row, Usage, Workload};
use foldhash::HashSet;

const NOTE: &str = "This interval was too large to store whole, so the workloads that ran and \
    waited least are counted in `overflow`.";

/// The interval with at most `kept` cgroups among its rows, and as many among its late rows.
pub fn shrunk(interval: &Interval, kept: usize) -> Interval {
    let mut health = interval.health.clone();
    health.notes.push(NOTE.to_owned());
    let rows = with_overflow(&interval.rows, kept);
    let with_rows = HashSet::from_iter(rows.iter().map(|row| &row.workload.key));
    let if_kept =
        |workload: &Arc<Workload>| with_rows.contains(&workload.key).then(|| workload.clone());
    let resources = interval.resources.iter().take(kept).map(|resource| resource.naming(if_kept));
    Interval {
        resources: resources.collect(),
        rows,
        late_rows: with_overflow(&interval.late_rows, kept),
        schema: interval.schema.clone(),
        health,
        ..*interval
    }
}

/// The host's own rows, the `kept` cgroups that ran and waited most, and the sum of the others.
fn with_overflow(rows: &[Row], kept: usize) -> Vec<Row> {
    let mut cgroups = Vec::from_iter(rows.iter().filter(|row| row.workload.path().is_some()));
    cgroups.sort_by_cached_key(|Row { usage, .. }| {
        Reverse(usage.cpu_ns().saturating_add(usage.wait_ns()).saturating_add(usage.stall_ns()))
    });
    let mut summed = cgroups.split_off(kept.min(cgroups.len()));
    summed.extend(rows.iter().filter(|row| row.workload.key == Key::Overflow));
    let of_host = rows.iter().filter(|row| row.workload.is_host());
    cgroups.into_iter().chain(of_host).cloned().chain(overflow(&summed)).collect()
}

/// The sum names no culprits, as each would need a definition.
fn overflow(rows: &[&Row]) -> Option<Row> {
    let span = rows.iter().map(|row| row.span).reduce(|span, more| span.union(more))?;
    let mut usage = Usage::default();
    for row in rows {
        usage.add(&row.usage);
        for culprit in &row.culprits {
            usage.increase(Field::BlameOthersNs, culprit.wait_ns);
        }
        for relation in &row.details.relations {
            if let RelationKind::Stall(resource) = relation.kind {
                usage.increase(resource.others(), relation.ns);
            }
        }
    }
    Some(Row::new(Workload::new(Key::Overflow).into(), span, usage))
}
