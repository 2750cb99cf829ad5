//! The view of a `tcp_sock`.

use cgmeter_abi::files::{FileOffsets, HANDSHAKE_SEGMENTS, ListenQueue, Queues, TcpState, last};

use super::object::read;
use super::sock::{Sock, SockState};
use crate::config::CONFIG;

static FIELDS: &FileOffsets = &CONFIG.files;

/// `srtt_us` is kept with this many bits of fraction.
const SRTT_SHIFT: u32 = 3;

#[derive(Clone, Copy)]
pub struct TcpSock(pub Sock);

/// How long ago a connection last carried data each way. Keepalives and acknowledgements do not count.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub now_jiffies: u32,
    pub sent_jiffies_ago: u32,
    pub received_jiffies_ago: u32,
}

impl Sock {
    #[inline(always)]
    pub fn tcp(self) -> Option<TcpSock> {
        self.tcp_flow().map(TcpSock)
    }
}

impl TcpSock {
    /// An accepted socket starts as a copy of its listener, with that one's backlog.
    #[inline(always)]
    pub fn was_accepted(self) -> bool {
        self.word(&FIELDS.sock_max_ack_backlog) != 0
    }

    #[inline(always)]
    pub fn listen_queue(self) -> ListenQueue {
        ListenQueue {
            length: self.word(&FIELDS.sock_ack_backlog),
            drops: self.word(&FIELDS.sock_drops),
        }
    }

    #[inline(always)]
    pub fn traffic(self, now_jiffies: u32) -> Traffic {
        Traffic {
            now_jiffies,
            sent_jiffies_ago: self.age(&FIELDS.tcp_lsndtime, now_jiffies),
            received_jiffies_ago: self.age(&FIELDS.tcp_lrcvtime, now_jiffies),
        }
    }

    /// One of [`last`].
    ///
    /// The two times are often equal, since a busy caller sends its next request in the jiffy of the last
    /// reply. The acknowledgement then tells. `snd_wl1` is the sequence number of the latest segment that
    /// came. It equals `rcv_nxt` only if that segment had no data, and so answered what was sent since.
    /// The answer to a keepalive sets it too, and is told by how late it came.
    #[inline(always)]
    pub fn did_last(self, state: SockState, traffic: Traffic, jiffies_per_second: u32) -> u8 {
        let Traffic { now_jiffies, sent_jiffies_ago, received_jiffies_ago } = traffic;
        if !state.is_established() {
            return if state.is_connecting() { last::SENT } else { last::UNKNOWN };
        }
        // The handshake sets both times, so a side that has carried no data cannot be the last.
        let (has_sent, has_received) = match sent_jiffies_ago.cmp(&received_jiffies_ago) {
            core::cmp::Ordering::Less => (self.word(&FIELDS.tcp_data_segs_out) != 0, false),
            core::cmp::Ordering::Greater => (false, self.word(&FIELDS.tcp_data_segs_in) != 0),
            core::cmp::Ordering::Equal => (
                self.word(&FIELDS.tcp_data_segs_out) != 0,
                self.word(&FIELDS.tcp_data_segs_in) != 0,
            ),
        };
        match (has_sent, has_received) {
            (false, false) => return last::UNKNOWN,
            (true, false) => return last::SENT,
            (false, true) => return last::RECEIVED,
            (true, true) => {}
        }
        if self.unacknowledged_bytes() != 0 {
            return last::SENT;
        }
        let rcv_nxt = self.word(&FIELDS.tcp_rcv_nxt);
        if self.word(&FIELDS.tcp_snd_wl1) != rcv_nxt {
            return last::RECEIVED;
        }
        // No keepalive goes out in under a second, and no acknowledgement is delayed for half of one.
        let acknowledged_jiffies_ago = self.age(&FIELDS.tcp_rcv_tstamp, now_jiffies);
        if sent_jiffies_ago.saturating_sub(acknowledged_jiffies_ago) < jiffies_per_second * 3 / 4 {
            last::SENT
        } else if self.word(&FIELDS.tcp_copied_seq) != rcv_nxt {
            last::RECEIVED
        } else if self.was_acknowledged_late() {
            last::SENT
        } else {
            last::UNKNOWN
        }
    }

    /// Whether what it last sent was acknowledged after more than the longest jiffy. In a tie, no data
    /// can have come with that. Keepalives leave both times alone.
    #[inline(always)]
    fn was_acknowledged_late(self) -> bool {
        const TWO_LONGEST_JIFFIES_US: u64 = 20_000;
        let sent_us: u64 = read(self.0.0, &FIELDS.tcp_first_tx_mstamp);
        read::<u64>(self.0.0, &FIELDS.tcp_delivered_mstamp).saturating_sub(sent_us)
            > TWO_LONGEST_JIFFIES_US
    }

    /// Whether the caller has sent only a handshake and a request, and the server's last words followed
    /// within 50 ms.
    #[inline(always)]
    pub fn may_be_in_its_first_request(
        self,
        traffic: Traffic,
        was_accepted: bool,
        jiffies_per_second: u32,
    ) -> bool {
        if traffic.sent_jiffies_ago.abs_diff(traffic.received_jiffies_ago) > jiffies_per_second / 20
        {
            return false;
        }
        let (sent, received) =
            (self.word(&FIELDS.tcp_data_segs_out), self.word(&FIELDS.tcp_data_segs_in));
        let (callers, servers) = if was_accepted { (received, sent) } else { (sent, received) };
        (2..=4).contains(&callers) && (2..=HANDSHAKE_SEGMENTS).contains(&servers)
    }

    #[inline(always)]
    pub fn queues(self, reader: u8) -> Queues {
        let has_unread = self.word(&FIELDS.tcp_copied_seq) != self.word(&FIELDS.tcp_rcv_nxt);
        let has_unsent = self.word(&FIELDS.tcp_write_seq) != self.word(&FIELDS.tcp_snd_nxt);
        Queues::new(reader, has_unread, has_unsent && self.word(&FIELDS.tcp_snd_wnd) == 0)
    }

    #[inline(always)]
    pub fn describe(self, state: SockState, traffic: Traffic, did_last: u8) -> TcpState {
        let min_rtt_us = self.word(&FIELDS.tcp_rtt_min);
        TcpState {
            last: did_last,
            is_connecting: state.is_connecting().into(),
            is_recovering: (self.word(&FIELDS.tcp_retrans_out) != 0).into(),
            is_queued_here: (self.0.bytes_on_their_way() != 0).into(),
            sent_jiffies_ago: traffic.sent_jiffies_ago,
            received_jiffies_ago: traffic.received_jiffies_ago,
            segments_sent: self.word(&FIELDS.tcp_data_segs_out),
            segments_received: self.word(&FIELDS.tcp_data_segs_in),
            retransmits: self.word(&FIELDS.tcp_total_retrans),
            unacknowledged_bytes: self.unacknowledged_bytes(),
            rtt_us: self.word(&FIELDS.tcp_srtt_us) >> SRTT_SHIFT,
            min_rtt_us: if min_rtt_us == u32::MAX { 0 } else { min_rtt_us },
            padding: 0,
        }
    }

    /// The count of bytes that have been acknowledged, which wraps.
    #[inline(always)]
    pub fn taken_bytes(self) -> u32 {
        self.word(&FIELDS.tcp_snd_una)
    }

    /// The sequence number from which `bytes_acked` counts. That of an accepted socket leaves out
    /// its SYN, and that of an opened one does not.
    #[inline(always)]
    pub fn first_sent(self) -> u32 {
        let acked: u64 = read(self.0.0, &FIELDS.tcp_bytes_acked);
        self.word(&FIELDS.tcp_snd_una).wrapping_sub(acked as u32)
    }

    /// The sequence number that follows the peer's SYN.
    #[inline(always)]
    pub fn first_received(self) -> u32 {
        let received: u64 = read(self.0.0, &FIELDS.tcp_bytes_received);
        self.word(&FIELDS.tcp_rcv_nxt).wrapping_sub(received as u32)
    }

    /// `snd_una` is read first, so that it cannot have passed `write_seq`.
    #[inline(always)]
    fn unacknowledged_bytes(self) -> u32 {
        let snd_una = self.word(&FIELDS.tcp_snd_una);
        self.word(&FIELDS.tcp_write_seq).wrapping_sub(snd_una)
    }

    /// The time can be later than `now_jiffies`, which was read before it, and the agent may have lost its
    /// CPU in between.
    #[inline(always)]
    fn age(self, time: &'static u32, now_jiffies: u32) -> u32 {
        let age = now_jiffies.wrapping_sub(self.word(time));
        const MOST_JIFFIES_AHEAD: u32 = 100_000;
        if age > u32::MAX - MOST_JIFFIES_AHEAD { 0 } else { age }
    }

    #[inline(always)]
    fn word(self, field: &'static u32) -> u32 {
        read(self.0.0, field)
    }
}
