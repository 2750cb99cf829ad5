//! A thread, or all of a workload's CPUs, running flat out while its callers queue.

use std::sync::Arc;

use cgmeter_model::{Awaited, Peer, Workload};

use super::Case;
use crate::slowness::{Slowness, UsualWaits};
use crate::thresholds::{COSTLY, FULL, MOST, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow};

pub fn cause(case: &Case<'_, '_>) -> Option<Cause> {
    let evidence @ Evidence { total, tasks, replies, .. } = case.evidence;
    let allowed_cpus = case
        .judge
        .load()
        .busy_and_allowed(total)
        .map_or(evidence.cpu_count, |(_, allowed)| allowed);
    let fills_its_cpus = evidence.cpus() >= FULL * allowed_cpus as f64;
    // A collector that stops the world for a quarter of the time has all callers queue for each pause.
    let runs_while_they_wait = replies.threads.iter().any(|threads| {
        threads.call.is_none() && threads.ns as f64 >= MOST * replies.threads_seen_ns as f64
    });
    let least_share = if runs_while_they_wait { COSTLY } else { MOST };
    let has_a_busy_thread = total.share(tasks.busiest_thread_ns) >= least_share;
    // Requests that each have a running thread to themselves are just being computed.
    let has_a_queue = total.share(replies.owed.ns) >= QUEUE_LENGTH * evidence.cpus().max(1.0);
    let has_risen = case.slowness == Slowness::Risen;
    let is_in_the_way = has_risen || (has_a_queue && !case.is_mostly_idle());
    ((fills_its_cpus || has_a_busy_thread) && is_in_the_way).then(|| {
        let culprit = greedy_caller(case);
        Cause { is_guess: culprit.is_some(), culprit, ..case.cause(Slow::Saturated) }
    })
}

/// The caller whose requests it is nearly always at work on, while those of others queue. A server can
/// read several requests before it answers any. Of several such callers, it is the one that is new.
fn greedy_caller(case: &Case<'_, '_>) -> Option<Arc<Workload>> {
    let Case { judge, evidence, .. } = case;
    let callers = judge.callers_of(&evidence.most_harmed);
    let is_served = |(_, Awaited { waits, .. }): &&(Arc<Workload>, Awaited)| {
        evidence.total.share(waits.at_work_ns()) >= MOST
            && waits.at_work_ns() as f64 >= FULL * waits.ns as f64
    };
    let mut suspects = Vec::from_iter(callers.iter().filter(is_served).map(|(caller, _)| caller));
    if suspects.len() > 1 && judge.usual.since_unix_ns().is_some() {
        let server = Peer::Workload(evidence.most_harmed.clone());
        suspects.retain(|caller| {
            UsualWaits::of_peer(judge.usual.of(caller).as_ref(), &server).reply_ns.is_none()
        });
    }
    let [suspect] = suspects[..] else { return None };
    let others = callers.iter().filter(|(caller, _)| caller.key != suspect.key);
    let others_ns = others.map(|(_, awaited)| awaited.waits.ns).sum();
    (evidence.total.share(others_ns) >= COSTLY).then(|| suspect.clone())
}
