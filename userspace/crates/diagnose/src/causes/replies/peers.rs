//! Follows a workload's waits for replies to the peer that is slow, and on to the end of the chain.

use std::sync::Arc;

use cgmeter_model::{Awaited, Waits, Workload};

use super::{Case, network};
use crate::causes::dependency::{Callee, ask_callee};
use crate::slowness::{Slowness, UsualWaits, reply_ns};
use crate::thresholds::{COSTLY, FULL, HUNG_REPLY_NS, MOST, PLAINLY_SLOW_REPLY_NS, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow, Verdict};

/// A workload's waits for one peer, beside their past.
pub struct PeerWaits<'a> {
    pub awaited: &'a Awaited,
    pub usual: UsualWaits,
    pub slowness: Slowness,
}

/// The peer that accounts for the replies which the workload owes.
pub fn awaited_for_callers(case: &Case<'_, '_>) -> Option<Cause> {
    let Evidence { replies, .. } = case.evidence;
    let accepted_ns = replies.owed.ns.saturating_sub(replies.unaccepted_ns) as f64;
    let peers = Vec::from_iter(awaited(case).filter(|peer| {
        let is_for_callers = peer.awaited.beside_owed_ns != 0;
        // A peer that is as it always was has not made the callers slower.
        is_for_callers && (peer.slowness != Slowness::Usual || case.slowness != Slowness::Risen)
    }));
    // The calls may be spread over replicas, of which the first then stands for all.
    let matched_ns: u64 = peers.iter().map(|peer| peer.awaited.matched_owed_ns).sum();
    let are_matched = matched_ns as f64 >= MOST * accepted_ns;
    let mut suspects = peers.iter().filter(|peer| are_matched || has_a_queue_behind(case, peer));
    let cause = suspects.find_map(|peer| follow(case, peer, true))?;
    Some(Cause { lost_ns: replies.owed.ns, ..cause })
}

/// A peer on another host that used to answer at once, and on whose connections all has now been still for
/// seconds. That is how a hung pool looks to an agent that did not see its calls begin. Long polls whose
/// queue has drained look the same, so it is a guess.
pub fn gone_silent(case: &Case<'_, '_>) -> Option<Cause> {
    let Case { judge, evidence, .. } = case;
    if !(case.is_slower_than_ever() && case.is_mostly_idle()) {
        return None;
    }
    let past = judge.usual.of(&evidence.most_harmed);
    let silent = evidence.replies.awaited.iter().find(|Awaited { peer, waits, .. }| {
        let usual_ns = UsualWaits::of_peer(past.as_ref(), peer).reply_ns;
        peer.address().is_some()
            && evidence.total.share(waits.held_ns) >= QUEUE_LENGTH
            && usual_ns.is_some_and(|ns| ns < PLAINLY_SLOW_REPLY_NS as f64)
    })?;
    Some(Cause { is_guess: true, awaited: Some(silent.clone().into()), ..case.cause(Slow::Peer) })
}

/// The peer that a workload with no callers is held up by.
pub fn awaited_by_itself(case: &Case<'_, '_>) -> Option<Cause> {
    let mut slow = awaited(case).filter(|peer| peer.slowness != Slowness::NotSlow);
    slow.find_map(|peer| follow(case, &peer, false))
}

/// The peers for which something waits for much of the time.
fn awaited<'a>(case: &'a Case<'_, '_>) -> impl Iterator<Item = PeerWaits<'a>> {
    let Case { judge, evidence, .. } = case;
    let past = judge.usual.of(&evidence.most_harmed);
    let is_much = |awaited: &&Awaited| evidence.total.share(awaited.waits.ns) >= COSTLY;
    evidence.replies.awaited.iter().filter(is_much).map(move |awaited| {
        let usual = UsualWaits::of_peer(past.as_ref(), &awaited.peer);
        PeerWaits { awaited, usual, slowness: Slowness::of(evidence, &awaited.waits, &usual) }
    })
}

/// Whether many callers queue for a few calls, as they do for a pool, a pipelined connection or a log.
/// A side thread's calls also go on while they wait, but are far fewer than their requests.
fn has_a_queue_behind(
    case: &Case<'_, '_>,
    PeerWaits { awaited, slowness, .. }: &PeerWaits<'_>,
) -> bool {
    let Evidence { replies, .. } = case.evidence;
    let accepted_ns = replies.owed.ns.saturating_sub(replies.unaccepted_ns) as f64;
    if *slowness == Slowness::NotSlow || (awaited.beside_owed_ns as f64) < MOST * accepted_ns {
        return false;
    }
    // By Little's law, those that wait divided by how long each waits is the rate.
    let rate = |waits: &Waits| Some(waits.ns as f64 / reply_ns(waits)?.max(1) as f64);
    let has_a_call_for_each = rate(&awaited.waits)
        .zip(rate(&replies.owed))
        .is_some_and(|(calls, requests)| calls >= MOST * requests);
    let is_hung = reply_ns(&awaited.waits).is_none_or(|ns| ns >= HUNG_REPLY_NS);
    let has_risen_too = *slowness == Slowness::Risen && (is_hung || case.is_mostly_idle());
    // An event loop that cannot write does nothing else.
    let is_blocked = is_full(awaited) && awaited.beside_owed_ns as f64 >= FULL * accepted_ns;
    has_a_call_for_each || has_risen_too || is_blocked || is_idle_for(case, awaited)
}

/// Whether it is an idle event loop that has nothing else to wait for, and whose peer is not idle too.
fn is_idle_for(case: &Case<'_, '_>, awaited: &Awaited) -> bool {
    case.is_mostly_idle() && awaited.peer.workload().is_some() && !is_held_by_choice(awaited)
}

fn follow(case: &Case<'_, '_>, peer: &PeerWaits<'_>, is_for_callers: bool) -> Option<Cause> {
    let awaited = peer.awaited;
    let cause = match awaited.peer.workload() {
        _ if let Some(cause) = network::on_the_way_to(case, peer) => cause,
        Some(callee) => {
            let inner = match ask_callee(case.judge, case.evidence, callee, case.chain) {
                Callee::HeldBack(inner) if accounts_for(&inner, peer) => inner,
                Callee::HeldBack(_) | Callee::Healthy => unexplained(case, peer, is_for_callers)?,
                Callee::NotToBeFollowed => return None,
            };
            through(callee, inner)
        }
        None => Cause {
            // A consumer whose queue has drained looks the same.
            is_guess: !is_for_callers && !is_never_a_long_poll(awaited),
            ..is_plainly_slow(case, peer, is_for_callers)
                .then(|| Cause::new(Verdict::Slow(Slow::Peer), 0, None))?
        },
    };
    Some(Cause { lost_ns: awaited.waits.ns, awaited: Some(awaited.clone().into()), ..cause })
}

fn through(callee: &Arc<Workload>, inner: Cause) -> Cause {
    let is_standing = inner.is_standing;
    Cause { is_standing, ..Cause::new(Verdict::Dependency(inner.into()), 0, Some(callee)) }
}

/// Whether what ails a callee is why it is waited for.
fn accounts_for(inner: &Cause, PeerWaits { awaited, slowness, .. }: &PeerWaits<'_>) -> bool {
    let is_about_replies = matches!(inner.verdict, Verdict::Slow(_) | Verdict::Dependency(_));
    let is_in_the_way = is_about_replies || !is_held_by_choice(awaited);
    // A database that waits for its own I/O is at work.
    let is_its_nature = inner.is_own_doing() && !is_about_replies;
    is_in_the_way
        && match slowness {
            Slowness::Risen => true,
            Slowness::Usual => inner.is_standing && !is_its_nature,
            Slowness::Uncompared | Slowness::NotSlow => !is_its_nature,
        }
}

/// The cause of a callee in which nothing was found.
fn unexplained(case: &Case<'_, '_>, peer: &PeerWaits<'_>, is_for_callers: bool) -> Option<Cause> {
    let may_be_a_long_poll = !is_for_callers && is_held_by_choice(peer.awaited);
    (!may_be_a_long_poll && is_plainly_slow(case, peer, is_for_callers))
        .then(|| Cause::new(Verdict::Slow(Slow::Unexplained), peer.awaited.waits.ns, None))
}

/// Whether a peer is to be named although nothing is known to be wrong with it.
fn is_plainly_slow(case: &Case<'_, '_>, peer: &PeerWaits<'_>, is_for_callers: bool) -> bool {
    let PeerWaits { awaited, usual, slowness } = peer;
    let now_ns = reply_ns(&awaited.waits);
    if is_for_callers && case.slowness == Slowness::Risen {
        return *slowness != Slowness::NotSlow;
    }
    match slowness {
        // A consumer's long polls come and go with its queue.
        Slowness::Risen if !is_for_callers => {
            usual.is_unlike_its_slow_times(&awaited.waits)
                && (awaited.peer.workload().is_some() || now_ns < Some(HUNG_REPLY_NS))
        }
        Slowness::Risen => case.slowness != Slowness::Usual,
        _ if !case.is_news(*slowness) => false,
        _ if is_never_a_long_poll(awaited) => true,
        // Callers can also queue for a peer that is as quick as ever, if the pool in front of it has shrunk.
        _ => {
            is_for_callers
                && case.evidence.callers() >= QUEUE_LENGTH
                && now_ns.or(reply_ns(&case.evidence.replies.owed)) >= Some(PLAINLY_SLOW_REPLY_NS)
        }
    }
}

fn is_never_a_long_poll(awaited: &Awaited) -> bool {
    is_full(awaited) || awaited.is_dns()
}

fn is_full(awaited: &Awaited) -> bool {
    awaited.full_ns as f64 >= MOST * awaited.waits.ns as f64
}

fn is_held_by_choice(Awaited { waits, .. }: &Awaited) -> bool {
    waits.idle_ns as f64 >= MOST * waits.ns as f64
}
