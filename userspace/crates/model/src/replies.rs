//! Who waits for whom: the replies that a workload owed, those that it waited for, and what its threads
//! did meanwhile.
//!
//! All of it is sampled. Times are summed over connections or threads, so by Little's law a time divided
//! by the span is how many were waiting.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Workload, rescale, round_estimate};

/// The most peers that a row names, and the most groups of threads.
pub const MOST_PEERS: usize = 8;
pub const MOST_THREAD_GROUPS: usize = 12;

const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound(deserialize = "W: Deserialize<'de>"))]
pub struct Replies<W = Arc<Workload>> {
    #[serde(skip_serializing_if = "is_default")]
    pub owed: Waits,
    /// The part of the unread time that was spent in a listen queue.
    #[serde(skip_serializing_if = "is_default")]
    pub unaccepted_ns: u64,
    /// The longest comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub awaited: Vec<Awaited<W>>,
    /// Those of the processes that owed replies, while they did. The longest comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<ThreadTime>,
    /// For how long that was.
    #[serde(skip_serializing_if = "is_default")]
    pub threads_seen_ns: u64,
    /// While it sent in bulk to another host, by how much its round trip was over the least.
    #[serde(skip_serializing_if = "is_default")]
    pub bulk_queueing: Mean,
}

/// The waits for replies on some connections, from either end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Waits {
    #[serde(skip_serializing_if = "is_default")]
    pub ns: u64,
    /// The next four are parts of `ns`, and do not overlap. In the rest the server had the request, and
    /// was at work or was on another host.
    ///
    /// The server had yet to accept the connection, or to read the request.
    #[serde(skip_serializing_if = "is_default")]
    pub unread_ns: u64,
    /// The server had read the request, and slept until the next one.
    #[serde(skip_serializing_if = "is_default")]
    pub idle_ns: u64,
    /// A packet had been lost, or stood in a queue of this host.
    #[serde(skip_serializing_if = "is_default")]
    pub network_ns: u64,
    /// Another host had not acknowledged the request. It was on its way, or the acknowledgement was delayed.
    #[serde(skip_serializing_if = "is_default")]
    pub unacknowledged_ns: u64,
    /// No part of `ns`. These had looked like a wait for seconds, with nothing at work on them. A long
    /// poll and an idle connection look so too, so it is not known whether anybody waited.
    #[serde(skip_serializing_if = "is_default")]
    pub held_ns: u64,
    /// For how long there was any wait that was slow, or that keeps no times, and how many passes found one.
    #[serde(skip_serializing_if = "is_default")]
    pub lasted_ns: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub passes: u64,
    /// How long a reply took, over the connections that were in use. Only TCP keeps times.
    #[serde(skip_serializing_if = "is_default")]
    pub reply: Mean,
}

/// A workload's waits for one peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Awaited<W = Arc<Workload>> {
    pub peer: Peer<W>,
    pub waits: Waits,
    /// The time that its own callers waited while it had a call to this peer that was no older than
    /// their requests, or was stuck.
    #[serde(default, skip_serializing_if = "is_default")]
    pub beside_owed_ns: u64,
    /// The part of that in which each caller could be matched with a call of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub matched_owed_ns: u64,
    /// The part of the wait in which the peer would take no more of what it was sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub full_ns: u64,
    /// TCP's smoothed round trip. It includes any time for which the peer delays its acknowledgements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rtt: Mean,
    /// The least round trip of the last minutes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub min_rtt: Mean,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retransmits: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Peer<W = Arc<Workload>> {
    Workload(W),
    /// No process of this host was found at that address.
    Address(SocketAddr),
    /// Those that were left out, or were too many.
    Others,
}

/// The time that the threads of one name spent in one way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadTime {
    /// A number at its end is replaced by `*`. It is empty if it was withheld, or there were too many.
    pub name: String,
    /// The system call in which they slept, or `None` if they ran or waited for a CPU.
    pub call: Option<Cow<'static, str>>,
    /// Whether only another thread or process could end that sleep, as it had no timeout and was for no I/O.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_for_another: bool,
    pub ns: u64,
}

/// The mean of a length of time, over the time for which it was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mean {
    pub ns: u64,
    pub seen_ns: u64,
}

impl<W> Default for Replies<W> {
    fn default() -> Self {
        Self {
            owed: Waits::default(),
            unaccepted_ns: 0,
            awaited: Vec::new(),
            threads: Vec::new(),
            threads_seen_ns: 0,
            bulk_queueing: Mean::default(),
        }
    }
}

impl Replies {
    pub fn add(&mut self, later: &Self) {
        self.add_by(later, |one, other| one.key == other.key);
        self.sort();
    }
}

impl<W: Clone> Replies<W> {
    /// It leaves the lists unsorted.
    pub fn add_by(&mut self, later: &Self, is_same: impl Fn(&W, &W) -> bool) {
        self.owed.add(&later.owed);
        self.unaccepted_ns = self.unaccepted_ns.saturating_add(later.unaccepted_ns);
        self.threads_seen_ns = self.threads_seen_ns.saturating_add(later.threads_seen_ns);
        self.bulk_queueing.add(later.bulk_queueing);
        for more in &later.awaited {
            self.add_awaited(more, &is_same);
        }
        for more in &later.threads {
            more.add_to(&mut self.threads);
        }
    }

    /// The same with each workload in another form. One for which `convert` fails joins [`Peer::Others`].
    pub fn naming<T: Clone>(&self, mut convert: impl FnMut(&W) -> Option<T>) -> Replies<T> {
        let Self { owed, unaccepted_ns, awaited, threads, threads_seen_ns, bulk_queueing } = self;
        let mut named = Replies {
            owed: *owed,
            unaccepted_ns: *unaccepted_ns,
            awaited: Vec::with_capacity(awaited.len()),
            threads: threads.clone(),
            threads_seen_ns: *threads_seen_ns,
            bulk_queueing: *bulk_queueing,
        };
        for awaited in awaited {
            let peer = match &awaited.peer {
                Peer::Workload(workload) => convert(workload).map_or(Peer::Others, Peer::Workload),
                Peer::Address(address) => Peer::Address(*address),
                Peer::Others => Peer::Others,
            };
            named.add_awaited(&awaited.of(peer), |_, _| false);
        }
        named
    }

    /// For the sum of several workloads. Their waits for each other are neither awaited nor owed.
    pub fn leave_out_waits_for(&mut self, is_own: impl Fn(&W) -> bool) {
        let is_within = |awaited: &mut Awaited<W>| awaited.peer.workload().is_some_and(&is_own);
        let lasted_ns = self.owed.lasted_ns;
        for Awaited { mut waits, .. } in self.awaited.extract_if(.., is_within) {
            for (owed_ns, own_ns) in self.owed.times().into_iter().zip(waits.times()) {
                *owed_ns = owed_ns.saturating_sub(*own_ns);
            }
        }
        self.owed.lasted_ns = lasted_ns.min(self.owed.ns);
    }

    /// Keeps the longest of each list. The other peers are summed.
    pub fn keep_longest(&mut self, peers: usize, thread_groups: usize) {
        self.sort();
        self.threads.truncate(thread_groups);
        for rest in self.awaited.split_off(peers.min(self.awaited.len())) {
            self.add_awaited(&rest.of(Peer::Others), |_, _| false);
        }
        self.sort();
    }

    /// Applies `change` to every sum.
    pub fn map_sums(&mut self, change: impl Fn(u64) -> u64) {
        self.map_times(&change);
        self.map_counts(&change);
    }

    /// Applies `change` to every count.
    pub fn map_counts(&mut self, change: impl Fn(u64) -> u64) {
        self.owed.passes = change(self.owed.passes);
        for awaited in &mut self.awaited {
            awaited.waits.passes = change(awaited.waits.passes);
            awaited.retransmits = change(awaited.retransmits);
        }
    }

    /// Drops the low bits of every time, which are noise and do not compress.
    pub fn round(&mut self) {
        self.map_times(round_estimate);
        let of_peers = self
            .awaited
            .iter_mut()
            .flat_map(|awaited| [&mut awaited.waits.reply, &mut awaited.rtt, &mut awaited.min_rtt]);
        for mean in of_peers.chain([&mut self.owed.reply, &mut self.bulk_queueing]) {
            mean.ns = round_estimate(mean.ns);
        }
    }

    /// Applies `change` to every sum of time.
    pub fn map_times(&mut self, change: impl Fn(u64) -> u64) {
        let own =
            [&mut self.unaccepted_ns, &mut self.threads_seen_ns, &mut self.bulk_queueing.seen_ns];
        let of_peers = self.awaited.iter_mut().flat_map(|awaited| {
            let Awaited { waits, beside_owed_ns, matched_owed_ns, full_ns, rtt, min_rtt, .. } =
                awaited;
            let more =
                [beside_owed_ns, matched_owed_ns, full_ns, &mut rtt.seen_ns, &mut min_rtt.seen_ns];
            waits.times().into_iter().chain(more)
        });
        let of_threads = self.threads.iter_mut().map(|threads| &mut threads.ns);
        for ns in self.owed.times().into_iter().chain(own).chain(of_peers).chain(of_threads) {
            *ns = change(*ns);
        }
    }

    fn add_awaited(&mut self, more: &Awaited<W>, is_same: impl Fn(&W, &W) -> bool) {
        let has_its_peer = |known: &&mut Awaited<W>| match (&known.peer, &more.peer) {
            (Peer::Workload(one), Peer::Workload(other)) => is_same(one, other),
            (Peer::Address(one), Peer::Address(other)) => one == other,
            (Peer::Others, Peer::Others) => true,
            _ => false,
        };
        match self.awaited.iter_mut().find(has_its_peer) {
            Some(known) => known.add(more),
            None => self.awaited.push(more.clone()),
        }
    }

    fn sort(&mut self) {
        self.awaited.sort_by_key(|Awaited { waits, .. }| {
            Reverse((waits.ns, waits.reply.seen_ns, waits.held_ns))
        });
        self.threads.sort_by_key(|threads| Reverse(threads.ns));
    }
}

impl Waits {
    pub fn add(&mut self, more: &Self) {
        let mut reply = self.reply;
        reply.add(more.reply);
        for (sum, more) in self.times().into_iter().zip({ *more }.times().map(|ns| *ns)) {
            *sum = sum.saturating_add(more);
        }
        self.reply = reply;
        self.passes = self.passes.saturating_add(more.passes);
    }

    /// The part in which the server had read the request, and had not gone back to wait for more.
    pub fn at_work_ns(&self) -> u64 {
        let elsewhere = [self.unread_ns, self.idle_ns, self.network_ns, self.unacknowledged_ns];
        elsewhere.into_iter().fold(self.ns, u64::saturating_sub)
    }

    fn times(&mut self) -> [&mut u64; 8] {
        [
            &mut self.ns,
            &mut self.unread_ns,
            &mut self.idle_ns,
            &mut self.network_ns,
            &mut self.unacknowledged_ns,
            &mut self.held_ns,
            &mut self.lasted_ns,
            &mut self.reply.seen_ns,
        ]
    }
}

impl<W> Awaited<W> {
    pub fn new(peer: Peer<W>) -> Self {
        Self {
            peer,
            waits: Waits::default(),
            beside_owed_ns: 0,
            matched_owed_ns: 0,
            full_ns: 0,
            rtt: Mean::default(),
            min_rtt: Mean::default(),
            retransmits: 0,
        }
    }

    pub fn is_dns(&self) -> bool {
        self.peer.address().is_some_and(|address| address.port() == DNS_PORT)
    }

    /// The round trip of the network alone. A peer that acknowledges at once and replies later has shown
    /// that the smoothed one, which its earlier replies may have stretched, is not the network's.
    pub fn network_rtt_ns(&self) -> Option<u64> {
        let on_the_way_ns = self.waits.network_ns.saturating_add(self.waits.unacknowledged_ns);
        if on_the_way_ns > self.waits.ns / 2 { self.rtt.get() } else { self.min_rtt.get() }
    }

    /// The same figures for another peer.
    fn of<T>(&self, peer: Peer<T>) -> Awaited<T> {
        let mut other = Awaited::new(peer);
        other.add(self);
        other
    }

    fn add<T>(&mut self, more: &Awaited<T>) {
        self.waits.add(&more.waits);
        self.beside_owed_ns = self.beside_owed_ns.saturating_add(more.beside_owed_ns);
        self.matched_owed_ns = self.matched_owed_ns.saturating_add(more.matched_owed_ns);
        self.full_ns = self.full_ns.saturating_add(more.full_ns);
        self.rtt.add(more.rtt);
        self.min_rtt.add(more.min_rtt);
        self.retransmits = self.retransmits.saturating_add(more.retransmits);
    }
}

impl<W> Peer<W> {
    pub fn workload(&self) -> Option<&W> {
        match self {
            Self::Workload(workload) => Some(workload),
            Self::Address(_) | Self::Others => None,
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Address(address) => Some(*address),
            Self::Workload(_) | Self::Others => None,
        }
    }
}

impl ThreadTime {
    /// Adds this to the time of the same threads in the same call, or else to the list.
    pub fn add_to(&self, all: &mut Vec<Self>) {
        let is_same = |known: &&mut Self| {
            (&known.name, &known.call, known.is_for_another)
                == (&self.name, &self.call, self.is_for_another)
        };
        match all.iter_mut().find(is_same) {
            Some(known) => known.ns = known.ns.saturating_add(self.ns),
            None => all.push(self.clone()),
        }
    }
}

impl Mean {
    /// `None` if it was never seen.
    pub fn get(self) -> Option<u64> {
        (self.seen_ns != 0).then_some(self.ns)
    }

    pub fn add(&mut self, more: Self) {
        if self.seen_ns == 0 {
            *self = more;
        } else if more.seen_ns != 0 {
            let seen_ns = self.seen_ns.saturating_add(more.seen_ns);
            let [own_ns, more_ns] =
                [*self, more].map(|part| rescale(part.ns, part.seen_ns, seen_ns));
            *self = Self { ns: own_ns.saturating_add(more_ns), seen_ns };
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
