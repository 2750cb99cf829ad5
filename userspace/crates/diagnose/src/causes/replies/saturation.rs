//! A thread, or all of a workload's CPUs, running flat out while its callers queue.

use std::sync::Arc;

use cgmeter_model::{Awaited, Peer, Workload};

use super::{Case, own_lock};
use crate::slowness::{Slowness, UsualWaits, reply_ns};
use crate::thresholds::{COSTLY, FULL, HEADROOM, MOST, PLAINLY_SLOW_REPLY_NS, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow};

/// `taken_ns` is what others and limits have taken from it.
pub fn cause(case: &Case<'_, '_>, taken_ns: u64) -> Option<Cause> {
    let evidence @ Evidence { total, tasks, replies, .. } = case.evidence;
    let past = case.judge.usual.of(&evidence.most_harmed);
    let has_grown = past.map(|past| evidence.cpus() >= HEADROOM * past.level(|then| then.cpus));
    // One that does no more work than before falls behind because of what was taken.
    let most_taken = if has_grown == Some(false) { 0.0 } else { COSTLY };
    if taken_ns as f64 > most_taken * total.usage.cpu_ns() as f64 {
        return None;
    }
    let load = case.judge.load().busy_and_allowed(total);
    let allowed_cpus = load.map_or(evidence.cpu_count, |(_, allowed)| allowed);
    let busiest = total.share(tasks.busiest_thread_ns);
    let is_flat_out = busiest >= FULL || evidence.cpus() >= FULL * allowed_cpus as f64;
    // A collector that stops the world for a quarter of the time has all callers queue for each pause.
    let runs_while_they_wait = replies.threads.iter().any(|threads| {
        threads.call.is_none() && threads.ns as f64 >= MOST * replies.threads_seen_ns as f64
    });
    let is_busy = busiest >= if runs_while_they_wait { COSTLY } else { MOST };
    // Requests that each have a running thread to themselves are just being computed.
    let has_a_queue =
        evidence.callers() >= QUEUE_LENGTH * evidence.cpus().max(1.0) && !case.is_mostly_idle();
    let is_plainly_slow = reply_ns(&replies.owed) >= Some(PLAINLY_SLOW_REPLY_NS);
    let is_in_the_way = match case.slowness {
        Slowness::Risen => is_flat_out || (is_busy && has_grown == Some(true)),
        Slowness::Uncompared => has_a_queue && (is_flat_out || (is_busy && is_plainly_slow)),
        Slowness::Usual | Slowness::NotSlow => has_a_queue && is_flat_out,
    };
    // A thread that has always run flat out, as a poller does, explains no rise that a lock explains.
    let is_beside_a_lock = has_grown == Some(false) && own_lock::cause(case).is_some();
    (is_in_the_way && !is_beside_a_lock).then(|| {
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
