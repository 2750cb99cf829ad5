//! The types for the pass over open sockets and pipes.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

pub const DNS_PORT: u16 = 53;

/// The most segments in which a server does its part of a handshake, such as that of TLS.
pub const HANDSHAKE_SEGMENTS: u32 = 8;

/// What the agent asks of the next pass.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct EndsQuery {
    /// A TCP connection that waits for nothing is listed only if it has carried data in this time.
    pub recent_jiffies: u32,
    pub jiffies_per_second: u32,
    /// Nonzero to list the pipes and Unix sockets that wait for nothing. They keep no times.
    pub lists_idle: u32,
    /// The pass sets this to the number of descriptors that it has visited.
    pub open_files: u32,
}

/// What the `list_ends` iterator reports for one end of a connection or a pipe, or for a listener.
/// An end is reported once for each descriptor that a process has for it.
///
/// Kernel addresses in it serve only to tell objects apart.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct OpenEnd {
    pub cgroup: CgroupId,
    /// For a TCP connection, the initial sequence numbers of both directions, which are the same at
    /// both ends whatever translates their addresses. For anything else, it is made of its address.
    pub id: u64,
    /// One of the constants below.
    pub kind: u32,
    pub tgid: u32,
    pub queues: Queues,
    /// Those of the other end of a Unix socket.
    pub peer_queues: Queues,
    pub inet: InetEnd,
    pub unix: UnixEnd,
    pub tcp: TcpState,
    pub listener: ListenQueue,
    /// How much the other end of a pipe or a TCP connection has taken, from some arbitrary start.
    pub taken_bytes: u32,
    pub padding: u32,
}

impl OpenEnd {
    pub const TCP_LISTENER: u32 = 1;
    pub const TCP_ACCEPTED: u32 = 2;
    pub const TCP_OPENED: u32 = 3;
    pub const UNIX_LISTENER: u32 = 4;
    pub const UNIX_CONNECTED: u32 = 5;
    pub const PIPE_READER: u32 = 6;
    pub const PIPE_WRITER: u32 = 7;
    /// A UDP socket that is bound to [`DNS_PORT`].
    pub const DNS_SERVER: u32 = 8;
    /// A UDP socket that is connected to that port.
    pub const DNS_CLIENT: u32 = 9;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Queues {
    /// One of [`reader`].
    pub reader: u8,
    /// Nonzero if data has arrived that has not been read.
    pub has_unread: u8,
    /// Nonzero if the other end takes no more, and a writer waits for room. Both ends of a pipe have it.
    pub is_full: u8,
    pub padding: u8,
}

/// Who would be woken if data came to a socket.
pub mod reader {
    pub const NOBODY: u8 = 0;
    /// It is in an epoll set, in which no thread sleeps now.
    pub const BUSY_EPOLL: u8 = 1;
    pub const IDLE_EPOLL: u8 = 2;
    /// A thread sleeps on it, in `read`, `poll` or the like.
    pub const THREAD: u8 = 3;
}

impl Queues {
    #[inline(always)]
    pub fn new(reader: u8, has_unread: bool, is_full: bool) -> Self {
        Self { reader, has_unread: has_unread.into(), is_full: is_full.into(), padding: 0 }
    }

    /// Whether a caller blocks on a Unix socket while its server's event loop sleeps, as in a long poll.
    #[inline(always)]
    pub fn is_held_by(self, server: Self) -> bool {
        self.reader == reader::THREAD
            && server.reader == reader::IDLE_EPOLL
            && server.has_unread == 0
    }

    /// Whether its owner has read all that came, and sleeps until more does.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.reader >= reader::IDLE_EPOLL && self.has_unread == 0
    }

    /// Whether the caller on a Unix socket waits for a reply. Such a socket keeps no order of what was
    /// sent, so this goes by who is reading. A busy event loop may just as well owe nothing, and so
    /// counts only against a caller that blocks.
    #[inline(always)]
    pub fn waits_for(self, server: Self) -> bool {
        if self.has_unread != 0 || self.reader == reader::NOBODY {
            return false;
        }
        let is_blocked_on_a_busy_loop =
            self.reader == reader::THREAD && server.reader == reader::BUSY_EPOLL;
        server.has_unread != 0 || server.reader == reader::NOBODY || is_blocked_on_a_busy_loop
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct InetEnd {
    /// The address of its network namespace.
    pub namespace: u64,
    /// An IPv4 address is given as `::ffff:a.b.c.d`.
    pub local_address: [u32; 4],
    pub remote_address: [u32; 4],
    pub local_port: u32,
    pub remote_port: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct UnixEnd {
    /// The [`OpenEnd::id`] of the other end.
    pub peer: u64,
    /// The address of the name that it is bound to, or zero. An accepted socket shares its listener's.
    pub name: u64,
    pub peer_name: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct TcpState {
    /// One of [`last`].
    pub last: u8,
    /// Nonzero while it sends its SYN.
    pub is_connecting: u8,
    /// Nonzero while it sends again what was lost.
    pub is_recovering: u8,
    /// Nonzero if a packet of its own is still in a queue of this host.
    pub is_queued_here: u8,
    /// How long ago it last sent data, and last received any.
    pub sent_jiffies_ago: u32,
    pub received_jiffies_ago: u32,
    /// The segments with data, over its whole life.
    pub segments_sent: u32,
    pub segments_received: u32,
    pub retransmits: u32,
    /// What has been written and is not yet acknowledged, whether or not it has left.
    pub unacknowledged_bytes: u32,
    /// The smoothed round trip, and the least of the last minutes. They are zero if there is none yet.
    pub rtt_us: u32,
    pub min_rtt_us: u32,
    pub padding: u32,
}

impl TcpState {
    /// The time between the last data of one side and that of the other.
    #[inline(always)]
    pub fn turnaround_jiffies(&self) -> u32 {
        self.sent_jiffies_ago.abs_diff(self.received_jiffies_ago)
    }
}

/// What a TCP connection did last.
pub mod last {
    /// It has carried no data, is closing, or no longer shows the order.
    pub const UNKNOWN: u8 = 0;
    pub const SENT: u8 = 1;
    pub const RECEIVED: u8 = 2;
    /// The server spoke last, at once, and early in the connection. That was a reply, or only the end of
    /// a handshake: TLS 1.3 sends its tickets after the first request has come.
    pub const HANDSHAKE_OR_REPLY: u8 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ListenQueue {
    /// The connections that have yet to be accepted.
    pub length: u32,
    /// How many have ever been dropped, as they are when the queue is full. Only TCP counts that.
    pub drops: u32,
}

/// Byte offsets of the fields that `list_ends` reads, each named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FileOffsets {
    pub file_inode: u32,
    pub file_mode: u32,
    pub file_private_data: u32,
    pub inode_mode: u32,
    pub pipe_head: u32,
    pub pipe_tail: u32,
    pub pipe_max_usage: u32,
    pub pipe_writers_list: u32,
    pub socket_sk: u32,
    pub sock_family: u32,
    pub sock_state: u32,
    pub sock_type: u32,
    pub sock_protocol: u32,
    pub sock_ack_backlog: u32,
    pub sock_max_ack_backlog: u32,
    pub sock_drops: u32,
    pub sock_receive_queue_len: u32,
    pub sock_rmem_alloc: u32,
    pub sock_wmem_alloc: u32,
    pub sock_sndbuf: u32,
    pub sock_wq: u32,
    /// Zero without `CONFIG_NET_NS`.
    pub sock_net: u32,
    pub sock_num: u32,
    pub sock_dport: u32,
    pub sock_rcv_saddr: u32,
    pub sock_daddr: u32,
    /// This and the next are zero without `CONFIG_IPV6`.
    pub sock_v6_rcv_saddr: u32,
    pub sock_v6_daddr: u32,
    pub tcp_snd_una: u32,
    pub tcp_snd_nxt: u32,
    pub tcp_write_seq: u32,
    pub tcp_snd_wl1: u32,
    pub tcp_snd_wnd: u32,
    pub tcp_bytes_acked: u32,
    pub tcp_rcv_nxt: u32,
    pub tcp_copied_seq: u32,
    pub tcp_bytes_received: u32,
    pub tcp_lsndtime: u32,
    pub tcp_lrcvtime: u32,
    pub tcp_rcv_tstamp: u32,
    pub tcp_data_segs_out: u32,
    pub tcp_data_segs_in: u32,
    pub tcp_total_retrans: u32,
    pub tcp_retrans_out: u32,
    pub tcp_srtt_us: u32,
    pub tcp_rtt_min: u32,
    pub tcp_first_tx_mstamp: u32,
    pub tcp_delivered_mstamp: u32,
    /// Zero without `CONFIG_MPTCP`.
    pub mptcp_first: u32,
    /// This and the next are zero unless Unix sockets are built in.
    pub unix_peer: u32,
    pub unix_addr: u32,
    pub socket_wq_list: u32,
    pub wait_entry_link: u32,
    pub wait_entry_private: u32,
    pub eppoll_entry_wait: u32,
    pub eppoll_entry_item: u32,
    pub epitem_ep: u32,
    pub epitem_events: u32,
    pub eventpoll_sleepers_list: u32,
    pub eventpoll_pollers_list: u32,
}
