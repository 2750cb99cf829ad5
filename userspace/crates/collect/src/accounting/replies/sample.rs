//! Each workload's waits at one moment.

use cgmeter_abi::CgroupId;
use cgmeter_abi::files::TcpState;
use cgmeter_model::{Awaited, Mean, Peer, Replies, Waits};
use foldhash::{HashMap, HashSet};

use super::waits::{Found, Hold, Place, Wait};
use super::{IN_USE_NS, Pass};

/// What one connection or thread adds to a sample. The sums are those of one second.
pub const ONE: u64 = 1_000_000_000;

/// A reply that has been owed for this long is slow enough to ask what the threads are doing.
const SLOW_NS: u64 = 8_000_000;

/// A workload's further peers in one pass are summed. A crawler has thousands.
const MOST_PEERS: usize = 64;

#[derive(Default)]
pub struct Sample {
    /// By each workload's topmost cgroup.
    pub workloads: HashMap<CgroupId, WorkloadSample>,
}

#[derive(Default)]
pub struct WorkloadSample {
    pub replies: Replies<CgroupId>,
    /// These two are counts since the last pass.
    pub listen_drops: u64,
    pub retransmits: u64,
    /// How many replies it has owed for long, or for a time that is not known, while it was not idle.
    pub slow_replies: u64,
    /// The processes that owe them.
    pub(super) owing: Vec<u32>,
    /// The age of the oldest request that it has accepted. It is `u64::MAX` if one keeps no times.
    pub(super) oldest_request_ns: u64,
}

impl Sample {
    pub fn has_waits(&self) -> bool {
        self.workloads.values().any(|WorkloadSample { replies, .. }| {
            replies.owed.ns != 0 || replies.awaited.iter().any(|awaited| awaited.waits.ns != 0)
        })
    }

    /// Its workloads, and their peers.
    pub fn cgroups(&self) -> HashSet<CgroupId> {
        let awaited = self.workloads.values().flat_map(|own| &own.replies.awaited);
        let peers = awaited.filter_map(|awaited| awaited.peer.workload());
        peers.chain(self.workloads.keys()).copied().collect()
    }

    pub(super) fn of(&mut self, workload: CgroupId) -> &mut WorkloadSample {
        self.workloads.entry(workload).or_default()
    }

    pub(super) fn add_listener(&mut self, workload: CgroupId, length: u32, drops: u64) {
        if length != 0 || drops != 0 {
            let own = self.of(workload);
            let ns = u64::from(length) * ONE;
            own.listen_drops += drops;
            own.replies.unaccepted_ns += ns;
            add_once(
                &mut own.replies.owed,
                Waits { ns, unread_ns: ns, passes: (ns != 0).into(), ..Waits::default() },
            );
        }
    }

    pub(super) fn add_finished_reply(&mut self, workload: CgroupId, took_ns: u64) {
        self.of(workload).replies.owed.reply.add(once(took_ns));
    }

    /// Takes in a connection that the workload opened, and how long its last call took if that is over.
    pub(super) fn add_connection(
        &mut self,
        workload: CgroupId,
        peer: &Peer<CgroupId>,
        tcp: &TcpState,
        retransmits: u64,
        took_ns: Option<u64>,
    ) {
        let awaited = self.of(workload).awaited(peer);
        awaited.retransmits += retransmits;
        awaited.waits.reply.add(took_ns.map(once).unwrap_or_default());
        if tcp.rtt_us != 0 {
            awaited.rtt.add(once(1000 * u64::from(tcp.rtt_us)));
            // A connection that was opened behind a queue has never seen the path without it.
            let min_rtt_ns = 1000 * u64::from(tcp.min_rtt_us);
            awaited.min_rtt =
                once(awaited.min_rtt.get().map_or(min_rtt_ns, |ns| ns.min(min_rtt_ns)));
        }
    }

    /// A workload with several transfers counts once, with the longest queue.
    pub(super) fn add_bulk(&mut self, workload: CgroupId, queueing_ns: u64) {
        let bulk = &mut self.of(workload).replies.bulk_queueing;
        *bulk = once(bulk.ns.max(queueing_ns));
    }

    pub(super) fn add_waits(&mut self, found: &Found<'_>, pass: &Pass<'_>) {
        for request in &found.requests {
            let Some(workload) = request.workload else { continue };
            let Wait { place, age_ns, hold } = request.wait;
            if hold == Hold::MaybeAnswered {
                if age_ns <= Some(IN_USE_NS) {
                    self.add_finished_reply(
                        workload,
                        pass.ns(request.end.tcp.turnaround_jiffies()),
                    );
                }
                continue;
            }
            let own = self.of(workload);
            add_once(&mut own.replies.owed, waits_of(request.wait));
            if hold == Hold::No {
                let age_ns = age_ns.unwrap_or(u64::MAX);
                own.oldest_request_ns = own.oldest_request_ns.max(age_ns);
                if age_ns >= SLOW_NS && matches!(place, Place::Unread | Place::AtWork) {
                    own.slow_replies += 1;
                    own.owing.push(request.end.tgid);
                }
            }
        }
        for call in found.calls.iter().filter(|call| call.wait.hold != Hold::MaybeAnswered) {
            let Some(peer) = &call.peer else { continue };
            let own = self.of(call.workload);
            let Replies { owed, unaccepted_ns, .. } = own.replies;
            let owed_ns = owed.ns - unaccepted_ns;
            // A call that is made for a request is no older than that.
            let longest_ns = own.oldest_request_ns.saturating_add(pass.tick_ns);
            let awaited = own.awaited(peer);
            let waits = waits_of(call.wait);
            add_once(&mut awaited.waits, waits);
            if call.end.queues.is_full != 0 {
                awaited.full_ns += waits.ns;
            }
            if call.wait.age_ns.is_none_or(|age_ns| age_ns <= longest_ns) {
                awaited.beside_owed_ns = owed_ns;
                awaited.matched_owed_ns = (awaited.matched_owed_ns + ONE).min(owed_ns);
            } else if call.is_stuck() {
                // Later callers can queue for its connection.
                awaited.beside_owed_ns = owed_ns;
            }
        }
    }
}

impl WorkloadSample {
    fn awaited(&mut self, peer: &Peer<CgroupId>) -> &mut Awaited<CgroupId> {
        let all = &mut self.replies.awaited;
        let position = |peer: &Peer<CgroupId>| all.iter().position(|known| known.peer == *peer);
        let has_room = all.len() < MOST_PEERS;
        let known = position(peer).or_else(|| position(&Peer::Others).filter(|_| !has_room));
        let at = known.unwrap_or_else(|| {
            all.push(Awaited::new(if has_room { peer.clone() } else { Peer::Others }));
            all.len() - 1
        });
        &mut all[at]
    }
}

fn waits_of(Wait { place, age_ns, hold }: Wait) -> Waits {
    if hold != Hold::No {
        return Waits { held_ns: ONE, ..Waits::default() };
    }
    let if_at = |wanted| if place == wanted { ONE } else { 0 };
    // A wait is on average half over when it is sampled. For a long one that is too much of a guess.
    let took_ns = age_ns.map(|age_ns| age_ns + age_ns.min(ONE));
    Waits {
        ns: ONE,
        unread_ns: if_at(Place::Unread),
        idle_ns: if_at(Place::AtIdleServer),
        network_ns: if_at(Place::Network),
        unacknowledged_ns: if_at(Place::Unacknowledged),
        held_ns: 0,
        lasted_ns: 0,
        passes: age_ns.is_none_or(|age_ns| age_ns >= SLOW_NS).into(),
        reply: took_ns.map(once).unwrap_or_default(),
    }
}

/// However many slow waits a pass finds, it is one pass.
fn add_once(sum: &mut Waits, more: Waits) {
    sum.add(&more);
    sum.passes = sum.passes.min(1);
    sum.lasted_ns = sum.passes * ONE;
}

fn once(ns: u64) -> Mean {
    Mean { ns, seen_ns: ONE }
}
