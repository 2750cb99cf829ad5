//! Time lost on the way: to retransmits, in a queue, or to a round trip that has grown.

use std::sync::Arc;

use cgmeter_model::{Awaited, Workload};

use super::Case;
use super::peers::PeerWaits;
use crate::slowness::Slowness;
use crate::thresholds::{CLEARLY_MORE, COSTLY, MOST, RISE};
use crate::{Cause, Slow};

/// Linux delays an acknowledgement for 40 ms, and the round trip includes that. Only a longer one is
/// surely the network's.
const LONGEST_DELAYED_ACK_NS: u64 = 60_000_000;

/// A lost request that has no other behind it is sent again after at least this long.
const LEAST_RTO_NS: u64 = 200_000_000;

/// The workload has written its replies, and they do not get through.
pub fn on_the_way_to_callers(case: &Case<'_, '_>) -> Option<Cause> {
    let owed = &case.evidence.replies.owed;
    (owed.network_ns as f64 >= MOST * owed.ns as f64).then(|| {
        let culprit = owed.reply.get().and_then(|delay_ns| filler(case, delay_ns));
        cause(case, culprit)
    })
}

pub fn on_the_way_to(case: &Case<'_, '_>, peer: &PeerWaits<'_>) -> Option<Cause> {
    let Awaited { waits, rtt, min_rtt, retransmits, .. } = peer.awaited;
    let is_most = |ns: u64| ns as f64 >= MOST * waits.ns as f64;
    if peer.slowness == Slowness::NotSlow || !is_most(waits.network_ns + waits.unacknowledged_ns) {
        return None;
    }
    let former_rtt_ns = peer.usual.rtt_ns.unwrap_or(min_rtt.ns as f64);
    let has_grown = rtt.get().is_some_and(|ns| ns as f64 >= RISE * former_rtt_ns);
    let culprit = has_grown.then(|| filler(case, rtt.ns.saturating_sub(min_rtt.ns))).flatten();
    let is_the_network = is_most(waits.network_ns.max(retransmits.saturating_mul(LEAST_RTO_NS)))
        || culprit.is_some()
        || (has_grown && rtt.ns >= LONGEST_DELAYED_ACK_NS);
    is_the_network
        .then(|| Cause { is_standing: peer.slowness == Slowness::Usual, ..cause(case, culprit) })
}

fn cause(case: &Case<'_, '_>, culprit: Option<Arc<Workload>>) -> Cause {
    Cause { is_guess: culprit.is_some(), culprit, ..case.cause(Slow::Network) }
}

/// The one other workload that sends in bulk, and whose packets queue for about as long as the victim's.
/// Which link they take is not seen.
fn filler(case: &Case<'_, '_>, delay_ns: u64) -> Option<Arc<Workload>> {
    let Case { judge, evidence, .. } = case;
    let rows = judge.window.iter().flat_map(|interval| &interval.rows);
    let sending = rows.filter(|row| {
        row.details.replies.as_ref().is_some_and(|replies| replies.bulk_queueing.get().is_some())
    });
    let has_the_same_queue = |sender: &&Arc<Workload>| {
        let queueing = judge.evidence_of(sender).replies.bulk_queueing;
        let ratio = queueing.ns as f64 / delay_ns.max(1) as f64;
        evidence.total.share(queueing.seen_ns) >= COSTLY
            && (1.0 / CLEARLY_MORE..=CLEARLY_MORE).contains(&ratio)
    };
    let others =
        sending.map(|row| &row.workload).filter(|sender| sender.key != evidence.most_harmed.key);
    let mut suspects = others.filter(has_the_same_queue);
    let first = suspects.next()?;
    suspects.all(|other| other.key == first.key).then(|| first.clone())
}
