//! Reads the intervals of version 1, from a recording or from an older agent, into today's model.
//! Nothing writes them.

mod columns;
mod numbers;

use std::sync::Arc;

use anyhow::{Context, Result};
use cgmeter_model::{Details, Interval, Relation, RelationKind, Schema};

use self::columns::Columns;
use crate::definition::Lookup;
use crate::limits::{Limits, TooLarge};

pub type Stored = Interval<Columns>;

pub fn check(stored: &Stored, limits: Limits) -> Result<(), TooLarge> {
    limits.check_rows(stored.rows.len() + stored.late_rows.len())?;
    for lists in stored.rows.lists().chain(stored.late_rows.lists()) {
        limits.check_rows(lists.rows())?;
        limits.check_items(lists.items().len())?;
    }
    Ok(())
}

pub fn migrate(
    stored: &Stored,
    schema: &Arc<Schema>,
    lookup: &mut impl Lookup,
) -> Result<Interval> {
    let mut rows_of = |columns: &Columns| {
        let mut rows = columns.rows(lookup).context("a row is incomplete")?;
        rows.iter_mut().for_each(|row| migrate_details(&mut row.details));
        anyhow::Ok(rows)
    };
    Ok(Interval {
        number: stored.number,
        span: stored.span,
        clock: stored.clock,
        schema: schema.clone(),
        rows: rows_of(&stored.rows)?,
        late_rows: rows_of(&stored.late_rows)?,
        // Its collector chose the culprits of stalls, and did not keep who used what.
        resources: Vec::new(),
        is_attributed: true,
        health: stored.health.clone(),
    })
}

fn migrate_details(details: &mut Details) {
    let real_times_ns = details.processes.iter().map(|process| process.real_time_ns);
    let real_time_ns = real_times_ns.fold(0, u64::saturating_add);
    if real_time_ns != 0 {
        details.tasks_mut().real_time_ns = real_time_ns;
    }
    // Its collector kept a wakeup only if it believed that the sleeper had asked for something.
    let call_of = |wakeup: &Relation| Relation {
        kind: RelationKind::Call,
        workload: wakeup.workload.clone(),
        ns: 0,
        count: 0,
    };
    let calls = Vec::from_iter(details.related(RelationKind::Wakeup).map(call_of));
    details.relations.extend(calls);
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::incidents;

    use super::*;

    #[test]
    fn the_real_time_of_the_processes_becomes_that_of_the_tasks() {
        let mut details = incidents::row("/audio", &[]).details;
        details.processes[0].real_time_ns = 4;
        details.processes.push(details.processes[0].clone());
        migrate_details(&mut details);
        assert_eq!(details.tasks.unwrap().real_time_ns, 8);
    }
}
