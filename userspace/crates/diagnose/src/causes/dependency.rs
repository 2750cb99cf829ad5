//! Follows a workload's calls to one that is held back.
//!
//! Sleep is no symptom: a server sleeps until its client wakes it, and the client until the server
//! does. So sleep counts only on a workload that this one calls, and only for as long as that one was
//! itself held back.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{Key, RelationKind, Workload};

use crate::judge::Judge;
use crate::thresholds::{COSTLY, FULL, MOST};
use crate::{Cause, Evidence, Verdict};

/// It bounds the work. A longer chain ends with no cause.
const LONGEST_CHAIN: usize = 6;

/// `chain` has the workload, and those that wait for it.
pub fn cause(judge: &Judge<'_>, evidence: &Evidence, chain: &BTreeSet<Key>) -> Option<Cause> {
    let follow = |(callee, slept_ns): (&Arc<Workload>, u64)| {
        let mut chain = chain.clone();
        if !chain.insert(callee.key.clone()) || chain.len() > LONGEST_CHAIN + evidence.member_count
        {
            return None;
        }
        let cause = super::all(judge, &judge.evidence_of(callee), &chain).into_iter().next()?;
        let is_circular =
            cause.culprit.as_ref().is_some_and(|culprit| chain.contains(&culprit.key));
        // A database that waits for its own I/O is at work.
        let is_held_back = !cause.is_own_doing() && !matches!(cause.verdict, Verdict::Unknown);
        let lost_ns = slept_ns.min(cause.lost_ns);
        let accounts_for_it = lost_ns as f64 >= MOST * slept_ns as f64;
        (is_held_back && !is_circular && accounts_for_it).then(|| Cause {
            is_standing: cause.is_standing,
            ..Cause::new(Verdict::Dependency(cause.into()), lost_ns, Some(callee))
        })
    };
    awaited(evidence).find_map(follow)
}

/// Whether the workload sends the other work.
pub fn calls(evidence: &Evidence, other: &Workload) -> bool {
    evidence.total.details.related(RelationKind::Call).any(|call| call.workload.key == other.key)
}

/// A workload that it mostly waits for, and in which a process runs flat out.
pub fn busy_callee(judge: &Judge<'_>, evidence: &Evidence) -> Option<Arc<Workload>> {
    let is_busy = |callee: &&Arc<Workload>| {
        let total = &judge.evidence_of(callee).total;
        total.details.processes.first().is_some_and(|busiest| total.share(busiest.cpu_ns) >= FULL)
    };
    awaited(evidence).map(|(callee, _)| callee).find(is_busy).cloned()
}

/// Those that it calls and that ended much of its sleep, and how much. However many threads slept,
/// that is no more than the whole time. The call of one side thread among many is not much.
fn awaited(evidence: &Evidence) -> impl Iterator<Item = (&Arc<Workload>, u64)> {
    let Evidence { total, tasks, .. } = evidence;
    total.details.related(RelationKind::Wakeup).filter_map(|wakeups| {
        let slept_ns = evidence.beyond_the_look(wakeups.ns).min(total.span.ns());
        let is_much = total.share(slept_ns) >= COSTLY
            && wakeups.ns as f64 >= COSTLY * tasks.woken_sleep_ns as f64;
        (is_much && calls(evidence, &wakeups.workload)).then_some((&wakeups.workload, slept_ns))
    })
}
