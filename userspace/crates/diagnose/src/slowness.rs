//! Whether some waits for replies are slow, and how that compares with the past.

use std::net::SocketAddr;

use cgmeter_model::{Awaited, Key, Mean, Peer, Row, Waits};

use super::Evidence;
use super::thresholds::{
    COSTLY, HUNG_REPLY_NS, LEAST_LOSS, LEAST_WAITING, MOST, QUEUE_LENGTH, RISE, SLOW_REPLY_NS,
};
use super::usual::{Figures, WorkloadPast};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slowness {
    /// Too few wait, or too briefly, for it to matter.
    NotSlow,
    Usual,
    /// There is nothing like these waits in the past.
    Uncompared,
    Risen,
}

/// What the past keeps of one row's replies.
#[derive(Clone, Debug, Default)]
pub struct ReplyFigures {
    owed: WaitFigures,
    awaited: Box<[(PeerKey, WaitFigures)]>,
}

#[derive(Clone, Copy, Debug, Default)]
struct WaitFigures {
    waiting: f32,
    reply_ns: Option<f32>,
    rtt_ns: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
enum PeerKey {
    Workload(Key),
    Address(SocketAddr),
    Others,
}

/// What is usual for the replies that a workload owes, or for those of one peer. A figure is `None` if
/// the past does not have it.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsualWaits {
    /// How many wait at a time.
    pub waiting: Option<f64>,
    /// The same for each CPU that the workload uses, which does not change with its load.
    waiting_per_cpu: Option<f64>,
    pub reply_ns: Option<f64>,
    /// How long replies take in the slowest quarter of a long past.
    slow_reply_ns: Option<f64>,
    pub rtt_ns: Option<f64>,
}

impl Slowness {
    pub fn of(evidence: &Evidence, waits: &Waits, usual: &UsualWaits) -> Self {
        let waiting = evidence.total.share(waits.ns);
        // One slow request among many quick ones is an everyday event.
        let is_most_of_the_traffic = waits.ns as f64 >= COSTLY * waits.reply.seen_ns as f64;
        let throughout = waits.ns as f64 / evidence.judged_ns.max(1) as f64;
        let is_enough =
            throughout >= QUEUE_LENGTH || (throughout >= LEAST_WAITING && is_most_of_the_traffic);
        // A sample that falls into a hiccup finds all callers waiting, and stands for far longer than that.
        let is_hung = waits.reply.get() >= Some(HUNG_REPLY_NS);
        let has_lasted = waits.lasted_ns as f64 >= COSTLY * evidence.judged_ns as f64
            && (waits.passes > 1 || is_hung);
        if !(is_enough && has_lasted) {
            return Self::NotSlow;
        }
        // More callers make more waiting, so the length of a reply decides wherever it is known.
        let has_risen = match reply_ns(waits) {
            Some(now_ns) if now_ns < SLOW_REPLY_NS => return Self::NotSlow,
            Some(now_ns) => usual.reply_ns.map(|usual_ns| now_ns as f64 >= RISE * usual_ns),
            None => usual
                .waiting
                .zip(usual.waiting_per_cpu)
                .map(|(usual, per_cpu)| waiting >= RISE * usual.max(per_cpu * evidence.cpus())),
        };
        match has_risen {
            Some(true) => Self::Risen,
            Some(false) => Self::Usual,
            None => Self::Uncompared,
        }
    }
}

/// How long a reply takes, if most of these waits keep times.
pub fn reply_ns(waits: &Waits) -> Option<u64> {
    waits.reply.get().filter(|_| waits.reply.seen_ns as f64 >= MOST * waits.ns as f64)
}

impl UsualWaits {
    pub fn of_owed(past: Option<&WorkloadPast<'_>>) -> Self {
        Self::of(past, |replies| replies.owed)
    }

    pub fn of_peer(past: Option<&WorkloadPast<'_>>, peer: &Peer) -> Self {
        let wanted = PeerKey::of(peer);
        Self::of(past, |replies| {
            let found = replies.awaited.iter().find(|(peer, _)| *peer == wanted);
            found.map(|(_, figures)| *figures).unwrap_or_default()
        })
    }

    /// Whether these waits are far longer than even those of the slower times in the past.
    pub fn is_unlike_its_slow_times(&self, waits: &Waits) -> bool {
        reply_ns(waits).zip(self.slow_reply_ns).is_none_or(|(now, slow)| now as f64 >= RISE * slow)
    }

    fn of(past: Option<&WorkloadPast<'_>>, pick: impl Fn(&ReplyFigures) -> WaitFigures) -> Self {
        let Some(past) = past else { return Self::default() };
        let picked = |then: &Figures| then.replies.as_ref().map(&pick);
        let per_cpu = |then: &Figures| Some(picked(then)?.waiting / then.cpus.max(f32::EPSILON));
        Self {
            waiting: past.level_if_seen(|then| Some(picked(then)?.waiting)),
            waiting_per_cpu: past.level_if_seen(per_cpu),
            reply_ns: past.level_if_seen(|then| picked(then)?.reply_ns),
            slow_reply_ns: past.high_level_if_seen(|then| picked(then)?.reply_ns),
            rtt_ns: past.level_if_seen(|then| picked(then)?.rtt_ns),
        }
    }
}

impl ReplyFigures {
    pub fn of(row: &Row) -> Self {
        let Some(replies) = &row.details.replies else { return Self::default() };
        // A mean of one or two samples says nothing.
        let if_seen =
            |mean: Mean| (row.share(mean.seen_ns) >= LEAST_LOSS).then_some(mean.ns as f32);
        let figures = |waits: &Waits, rtt| WaitFigures {
            waiting: row.share(waits.ns) as f32,
            reply_ns: if_seen(waits.reply),
            rtt_ns: if_seen(rtt),
        };
        let of_peer =
            |Awaited { peer, waits, rtt, .. }: &Awaited| (PeerKey::of(peer), figures(waits, *rtt));
        Self {
            owed: figures(&replies.owed, Mean::default()),
            awaited: replies.awaited.iter().map(of_peer).collect(),
        }
    }
}

impl PeerKey {
    fn of(peer: &Peer) -> Self {
        match peer {
            Peer::Workload(workload) => Self::Workload(workload.key.clone()),
            Peer::Address(address) => Self::Address(*address),
            Peer::Others => Self::Others,
        }
    }
}
