//! Follows a workload's calls to one that is held back.
//!
//! Sleep is no symptom: a server sleeps until its client wakes it, and the client until the server
//! does. So sleep counts only on a workload that this one calls, and only for as long as that one was
//! itself held back.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{Key, RelationKind, Workload};
use foldhash::HashMap;

use crate::judge::Judge;
use crate::thresholds::{COSTLY, MOST};
use crate::{Cause, Evidence, Verdict};

/// It bounds the work. A longer chain ends with no cause.
const LONGEST_CHAIN: usize = 6;

pub enum Callee {
    Healthy,
    /// With its worst cause.
    HeldBack(Cause),
    /// It waits for one of those that wait for it, or is held back by one, or the chain is too long.
    NotToBeFollowed,
}

/// The worst cause of each callee so far. Without it, a mesh of services would be followed down every path.
#[derive(Default)]
pub struct KnownCallees {
    whole: HashMap<Key, Option<Cause>>,
    /// Those whose search was cut by a loop or by the chain's length. That depends on who asked.
    cut: HashMap<Key, Option<Cause>>,
    /// How often a search has been cut, or has used a result that was.
    cuts: u64,
}

impl KnownCallees {
    pub fn begin_subject(&mut self) {
        self.cut.clear();
    }

    fn recall(&mut self, callee: &Key) -> Option<Option<Cause>> {
        let cut = self.cut.get(callee);
        self.cuts += u64::from(cut.is_some());
        cut.or(self.whole.get(callee)).cloned()
    }

    fn remember(&mut self, callee: &Key, worst: Option<Cause>, cuts_before: u64) {
        let known = if self.cuts == cuts_before { &mut self.whole } else { &mut self.cut };
        known.insert(callee.clone(), worst);
    }
}

/// `chain` has the workload, and those that wait for it.
pub fn ask_callee(
    judge: &Judge<'_>,
    evidence: &Evidence,
    callee: &Arc<Workload>,
    chain: &BTreeSet<Key>,
) -> Callee {
    let mut chain = chain.clone();
    if !chain.insert(callee.key.clone()) || chain.len() > LONGEST_CHAIN + evidence.member_count {
        judge.callees.borrow_mut().cuts += 1;
        return Callee::NotToBeFollowed;
    }
    let known = judge.callees.borrow_mut().recall(&callee.key);
    let worst = known.unwrap_or_else(|| {
        let cuts_before = judge.callees.borrow().cuts;
        let worst = super::all(judge, &judge.evidence_of(callee), &chain).into_iter().next();
        judge.callees.borrow_mut().remember(&callee.key, worst.clone(), cuts_before);
        worst
    });
    match worst {
        Some(Cause { culprit: Some(culprit), .. }) if chain.contains(&culprit.key) => {
            judge.callees.borrow_mut().cuts += 1;
            Callee::NotToBeFollowed
        }
        Some(cause) => Callee::HeldBack(cause),
        None => Callee::Healthy,
    }
}

/// A dependency that only wakeups show, as one on a request through a pipe, or in an older recording.
pub fn by_wakeups(judge: &Judge<'_>, evidence: &Evidence, chain: &BTreeSet<Key>) -> Option<Cause> {
    let follow = |(callee, slept_ns): (&Arc<Workload>, u64)| {
        let Callee::HeldBack(cause) = ask_callee(judge, evidence, callee, chain) else {
            return None;
        };
        // A database that waits for its own I/O is at work.
        let is_held_back =
            !cause.is_own_doing() && !matches!(cause.verdict, Verdict::Unknown | Verdict::Slow(_));
        let lost_ns = slept_ns.min(cause.lost_ns);
        let accounts_for_it = lost_ns as f64 >= MOST * slept_ns as f64;
        (is_held_back && accounts_for_it).then(|| Cause {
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
