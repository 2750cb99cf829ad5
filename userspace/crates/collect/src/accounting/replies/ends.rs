//! Reads off each end of a pass whether it owes a reply or waits for one, and where that request is.

use cgmeter_abi::CgroupId;
use cgmeter_abi::files::{HANDSHAKE_SEGMENTS, OpenEnd, Queues, TcpState, last, reader};
use cgmeter_model::Peer;
use foldhash::{HashMap, HashSet};

use super::memory::Memory;
use super::sample::Sample;
use super::waits::{Call, Found, HELD_NS, Hold, Place, Request, Wait};
use super::{IN_USE_NS, Pass};
use crate::accounting::connections::{remote_address, stays_within};

const SECOND_NS: u64 = 1_000_000_000;

/// A connection with this much to send is in a transfer, and waits for no one reply.
const BULK_BYTES: u32 = 64 << 10;
/// A reader that takes this much keeps up with any ordinary log.
const BRISK_BYTES_PER_SECOND: u64 = 256 << 10;
/// Linux acknowledges within 40 ms. On one host, whatever takes longer to arrive is held up.
const IN_TRANSIT_NS: u64 = 60_000_000;
/// A resolver gives up on a query within this time, so an older socket is one that it keeps open.
const LONGEST_QUERY_NS: u64 = 10 * SECOND_NS;

struct EndReader<'a, 'b> {
    pass: &'b Pass<'a>,
    memory: &'b mut Memory,
    sample: &'b mut Sample,
    found: Found<'a>,
    /// The positions of the TCP requests, by their connections' ids.
    requests_by_id: HashMap<u64, usize>,
    /// The workloads that surely owe one of those.
    owing: HashSet<CgroupId>,
}

impl<'a> Found<'a> {
    /// What needs no settling goes straight into `sample`: listen queues, losses and finished replies.
    pub fn among(pass: &Pass<'a>, memory: &mut Memory, sample: &mut Sample) -> Self {
        // Forked workers share their sockets. The last to hold one is the likeliest to use it, as the
        // first is often a supervisor.
        let mut seen = HashSet::default();
        let ends =
            Vec::from_iter(pass.ends.iter().rev().filter(|end| seen.insert((end.kind, end.id))));
        let mut reader = EndReader {
            pass,
            memory,
            sample,
            found: Self::default(),
            requests_by_id: HashMap::default(),
            owing: HashSet::default(),
        };
        let with_owner = |end: &&'a OpenEnd| (*end, (pass.owner_of)(end.cgroup));
        for (end, workload) in ends.iter().map(with_owner) {
            match (end.kind, workload) {
                (OpenEnd::TCP_ACCEPTED, _) => reader.read_accepted(end, workload),
                (OpenEnd::TCP_LISTENER | OpenEnd::UNIX_LISTENER, Some(workload)) => {
                    let drops = reader.memory.new_drops(end);
                    reader.sample.add_listener(workload, end.listener.length, drops);
                }
                _ => {}
            }
        }
        for (end, workload) in ends.iter().map(with_owner) {
            let Some(workload) = workload else { continue };
            match end.kind {
                OpenEnd::TCP_OPENED => reader.read_opened(end, workload),
                OpenEnd::DNS_CLIENT => reader.read_query(end, workload),
                OpenEnd::UNIX_CONNECTED | OpenEnd::PIPE_WRITER => reader.read_local(end, workload),
                _ => {}
            }
        }
        reader.found
    }
}

impl<'a> EndReader<'a, '_> {
    fn read_accepted(&mut self, end: &'a OpenEnd, workload: Option<CgroupId>) {
        let tcp = &end.tcp;
        let age_ns = self.pass.ns(tcp.received_jiffies_ago);
        if let Some(workload) = workload {
            self.count_traffic(end, workload);
        }
        if tcp.segments_received == 0 || self.is_one_way(end) {
            return;
        }
        let wait = if tcp.last == last::RECEIVED {
            let hold = self.hold_of_request(end, age_ns);
            Wait { place: place_at(end.queues), age_ns: Some(age_ns), hold }
        } else if tcp.last == last::HANDSHAKE_OR_REPLY && !is_delayed(end) {
            // A server that has answered goes back to reading.
            let has_answered = end.queues.reader != reader::NOBODY;
            let hold = if has_answered { Hold::MaybeAnswered } else { Hold::No };
            Wait { place: place_at(end.queues), age_ns: Some(age_ns), hold }
        } else if is_delayed(end) && tcp.unacknowledged_bytes < BULK_BYTES && age_ns < HELD_NS {
            // The caller waits for a reply that has been written.
            Wait { place: Place::Network, age_ns: Some(age_ns), hold: Hold::No }
        } else {
            if tcp.last == last::SENT && age_ns <= IN_USE_NS {
                self.memory.forget_holding(end);
                let took_ns = self.pass.ns(tcp.turnaround_jiffies());
                workload.inspect(|workload| self.sample.add_finished_reply(*workload, took_ns));
            }
            return;
        };
        self.owing.extend(workload.filter(|_| wait.hold == Hold::No));
        self.requests_by_id.insert(end.id, self.found.requests.len());
        self.found.requests.push(Request { end, workload, wait });
    }

    /// A connection that has always looked like a wait is no news. So one that was held stays so from
    /// the start of each message, until it is used for one reply after another.
    fn hold_of_request(&mut self, end: &OpenEnd, age_ns: u64) -> Hold {
        let may_have_slept =
            end.queues.reader == reader::BUSY_EPOLL && !self.memory.knows_idle_loops();
        let known = self.memory.of(end);
        let [sent, received] = [end.tcp.segments_sent, end.tcp.segments_received];
        if let Some([sent_before, received_before]) = known.segments.replace([sent, received]) {
            let replies = sent.wrapping_sub(sent_before);
            let is_a_stream = replies == 0 && received != received_before && end.queues.is_idle();
            known.is_held = is_a_stream || (known.is_held && replies <= 1);
        }
        if end.queues.has_unread == 0 && (known.is_held || (may_have_slept && age_ns >= HELD_NS)) {
            Hold::Yes
        } else if end.queues.is_idle() && age_ns >= HELD_NS {
            Hold::Maybe
        } else {
            Hold::No
        }
    }

    fn read_opened(&mut self, end: &'a OpenEnd, workload: CgroupId) {
        // A listener with a backlog of zero leaves nothing that marks its connections as accepted.
        if self.pass.servers.listener_of(&end.inet).is_some() {
            return;
        }
        let tcp = &end.tcp;
        let server = self.server_of(end).or_else(|| self.listener_behind_translation(end));
        if let Some(accepted) = server.filter(|server| server.kind == OpenEnd::TCP_ACCEPTED) {
            self.memory.note_accepted(&end.inet, &accepted.inet);
        }
        let peer = self.peer_of(end, workload, server);
        let retransmits = self.count_traffic(end, workload);
        let request = self.requests_by_id.get(&end.id).copied();
        if let Some(at) = request.filter(|_| peer.is_none()) {
            self.found.requests[at].workload = None;
        }
        if end.queues.is_full != 0 {
            if !self.is_in_a_transfer(end, workload) {
                self.add_call(end, workload, server, Place::Unread);
            }
            return;
        }
        if self.is_one_way(end) {
            return;
        }
        let age_ns = self.pass.ns(tcp.sent_jiffies_ago);
        if let Some(peer) = &peer {
            let is_answered = tcp.last == last::RECEIVED || tcp.last == last::HANDSHAKE_OR_REPLY;
            let has_finished = is_answered && age_ns <= IN_USE_NS;
            let took_ns = self.pass.ns(tcp.turnaround_jiffies());
            let took_ns = Some(took_ns).filter(|_| has_finished && tcp.segments_sent != 0);
            self.sample.add_connection(workload, peer, tcp, retransmits, took_ns);
        }
        let is_asking =
            tcp.last == last::SENT || (tcp.last == last::HANDSHAKE_OR_REPLY && request.is_some());
        if !is_asking || tcp.unacknowledged_bytes >= BULK_BYTES {
            return;
        }
        let wait = match (request, server) {
            (Some(at), _) => self.found.requests[at].wait,
            (None, Some(listener)) if listener.kind == OpenEnd::TCP_LISTENER => {
                wait_at_listener(end, listener, age_ns)
            }
            // Its server has not got the request, or it has not got the reply.
            (None, Some(server))
                if age_ns.min(self.pass.ns(server.tcp.sent_jiffies_ago)) >= IN_TRANSIT_NS
                    && server.tcp.last == last::SENT
                    && (tcp.unacknowledged_bytes != 0 || server.tcp.unacknowledged_bytes != 0) =>
            {
                Wait { place: Place::Network, age_ns: Some(age_ns), hold: Hold::No }
            }
            (None, _) => self.wait_elsewhere(end, age_ns),
        };
        self.found.calls.push(Call { end, workload, peer, wait, request, is_abandoned: false });
    }

    /// A thread that sleeps on the socket is waiting, whatever for. An event loop may have forgotten it.
    fn wait_elsewhere(&mut self, end: &OpenEnd, age_ns: u64) -> Wait {
        let is_connecting = end.tcp.is_connecting != 0;
        let place = if is_delayed(end) {
            Place::Network
        } else if end.tcp.unacknowledged_bytes != 0 {
            Place::Unacknowledged
        } else {
            Place::AtWork
        };
        let is_in_doubt = place == Place::AtWork && end.queues.reader != reader::THREAD;
        let hold = if is_in_doubt && age_ns >= HELD_NS { self.hold_of_call(end) } else { Hold::No };
        // A SYN sets no time.
        Wait { place, age_ns: (!is_connecting).then_some(age_ns), hold }
    }

    /// As for a request, a connection that was held stays so until it is used for one reply after another.
    fn hold_of_call(&mut self, end: &OpenEnd) -> Hold {
        let known = self.memory.of(end);
        let [sent, received] = [end.tcp.segments_sent, end.tcp.segments_received];
        if let Some([sent_before, _]) = known.segments.replace([sent, received]) {
            known.is_held &= sent.wrapping_sub(sent_before) <= 1;
        }
        if known.is_held { Hold::Yes } else { Hold::Maybe }
    }

    /// Most resolvers have a socket for each query. Those that keep one open do not sleep on it alone.
    fn read_query(&mut self, end: &'a OpenEnd, workload: CgroupId) {
        let first_seen_ns = self.memory.of(end).first_seen_mono_ns;
        let is_new = first_seen_ns.is_some_and(|ns| self.pass.now_ns - ns < LONGEST_QUERY_NS);
        let is_awaited = match end.queues.reader {
            reader::THREAD => true,
            reader::NOBODY => false,
            _ => is_new,
        };
        if is_awaited && end.queues.has_unread == 0 {
            // An idle server has not got the query, or has passed it on. It is not the one that is slow.
            let server = self.server_of(end).filter(|server| !server.queues.is_idle());
            let place = server.map_or(Place::AtWork, |server| place_at(server.queues));
            self.add_call(end, workload, server, place);
        }
    }

    /// Reads the calling end of a Unix socket, or the writing end of a pipe.
    fn read_local(&mut self, end: &'a OpenEnd, workload: CgroupId) {
        let Some(server) = self.server_of(end) else { return };
        let (own, other) = (end.queues, end.peer_queues);
        if own.is_full != 0 {
            // A Unix socket does not count what it carries.
            if end.kind == OpenEnd::UNIX_CONNECTED || !self.is_in_a_transfer(end, workload) {
                self.add_call(end, workload, Some(server), Place::Unread);
            }
        } else if own.is_held_by(other) {
            self.memory.of(end).is_held = true;
        } else if own.waits_for(other) {
            // A long poll looks like a wait whenever its server is busy with anything.
            let known = self.memory.of(end);
            known.is_held &= other.has_unread == 0;
            if !known.is_held {
                self.add_call(end, workload, Some(server), place_at(other));
            }
        }
    }

    /// Adds a call that keeps no times, and its request, which the server's end alone would not show.
    fn add_call(
        &mut self,
        end: &'a OpenEnd,
        workload: CgroupId,
        server: Option<&'a OpenEnd>,
        place: Place,
    ) {
        let wait = Wait { place, age_ns: None, hold: Hold::No };
        let peer = self.peer_of(end, workload, server);
        let is_counted = |server: &OpenEnd| match server.kind {
            OpenEnd::TCP_LISTENER | OpenEnd::UNIX_LISTENER => true,
            OpenEnd::TCP_ACCEPTED => self.requests_by_id.contains_key(&server.id),
            _ => false,
        };
        if let Some(server) = server.filter(|server| peer.is_some() && !is_counted(server)) {
            let workload = (self.pass.owner_of)(server.cgroup);
            self.found.requests.push(Request { end: server, workload, wait });
        }
        self.found.calls.push(Call {
            end,
            workload,
            peer,
            wait,
            request: None,
            is_abandoned: false,
        });
    }

    /// Whether a server has never said more than a handshake, and its caller has gone on sending since.
    fn is_one_way(&self, OpenEnd { kind, tcp, .. }: &OpenEnd) -> bool {
        let sent = tcp.segments_sent.saturating_sub(tcp.retransmits);
        let (callers, servers) = match *kind {
            OpenEnd::TCP_ACCEPTED => (tcp.segments_received, sent),
            _ => (sent, tcp.segments_received),
        };
        servers <= HANDSHAKE_SEGMENTS
            && callers > 2 * (servers + 1)
            && self.pass.ns(tcp.turnaround_jiffies()) >= SECOND_NS
    }

    /// Whether a writer that finds no room is only in a transfer, which goes as fast as its reader can.
    /// That is no harm unless it has callers.
    fn is_in_a_transfer(&mut self, end: &OpenEnd, workload: CgroupId) -> bool {
        let is_brisk =
            self.memory.drain_rate(end).is_none_or(|rate| rate >= BRISK_BYTES_PER_SECOND);
        is_brisk && !self.owing.contains(&workload)
    }

    /// Counts a connection's new retransmits, which it returns, and notes if it sends in bulk.
    fn count_traffic(&mut self, end: &OpenEnd, workload: CgroupId) -> u64 {
        let TcpState { unacknowledged_bytes, rtt_us, min_rtt_us, .. } = end.tcp;
        let retransmits = self.memory.new_retransmits(end);
        if retransmits != 0 {
            self.sample.of(workload).retransmits += retransmits;
        }
        if unacknowledged_bytes >= BULK_BYTES && end.queues.is_full == 0 && !stays_within(&end.inet)
        {
            self.sample.add_bulk(workload, 1000 * u64::from(rtt_us.saturating_sub(min_rtt_us)));
        }
        retransmits
    }

    /// A descriptor that the caller's own cgroup holds too was only inherited there.
    fn server_of(&self, end: &OpenEnd) -> Option<&'a OpenEnd> {
        let holders = self.pass.servers.of(end);
        holders.iter().rfind(|holder| holder.cgroup != end.cgroup).or(holders.last()).copied()
    }

    /// A service's address may also lead to other hosts. So a new connection to it is put down to the
    /// listener that it has led to before only while that has a queue.
    fn listener_behind_translation(&self, end: &OpenEnd) -> Option<&'a OpenEnd> {
        let listener = self.pass.servers.listener_of(self.memory.last_accepted(&end.inet)?)?;
        (listener.listener.length != 0 && end.tcp.segments_received == 0).then_some(listener)
    }

    /// A server that is left out goes by its address, if it has one.
    fn peer_of(
        &self,
        end: &OpenEnd,
        workload: CgroupId,
        server: Option<&OpenEnd>,
    ) -> Option<Peer<CgroupId>> {
        match server.and_then(|server| (self.pass.owner_of)(server.cgroup)) {
            Some(server) if server == workload => None,
            Some(server) => Some(Peer::Workload(server)),
            None if end.inet.remote_port != 0 => Some(Peer::Address(remote_address(&end.inet))),
            None => Some(Peer::Others),
        }
    }
}

/// With no queue, the server has closed its end or has long held it, and no pass lists it.
fn wait_at_listener(end: &OpenEnd, listener: &OpenEnd, age_ns: u64) -> Wait {
    let age_ns = (end.tcp.is_connecting == 0).then_some(age_ns);
    let (place, hold) = if listener.listener.length != 0 && end.tcp.segments_received == 0 {
        (Place::Unread, Hold::No)
    } else if is_delayed(end)
        || (end.tcp.unacknowledged_bytes != 0 && age_ns >= Some(IN_TRANSIT_NS))
    {
        (Place::Network, Hold::No)
    } else if age_ns >= Some(HELD_NS) {
        (Place::AtIdleServer, Hold::Yes)
    } else {
        (Place::AtWork, Hold::No)
    };
    Wait { place, age_ns, hold }
}

fn place_at(server: Queues) -> Place {
    if server.has_unread != 0 {
        Place::Unread
    } else if server.is_idle() {
        Place::AtIdleServer
    } else {
        Place::AtWork
    }
}

/// Whether what it has sent was lost, or has yet to leave this host.
fn is_delayed(OpenEnd { tcp, .. }: &OpenEnd) -> bool {
    let has_lost_its_syn = tcp.is_connecting != 0 && tcp.retransmits != 0;
    let is_held_up = tcp.is_recovering != 0 || tcp.is_queued_here != 0 || has_lost_its_syn;
    tcp.unacknowledged_bytes != 0 && is_held_up
}
