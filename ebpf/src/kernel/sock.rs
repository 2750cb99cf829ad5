//! The view of a `sock`.

use cgmeter_abi::files::{InetEnd, Queues};

use super::object::read;
use super::wait_queue::{Reader, WaitQueue};
use crate::config::{CONFIG, load};

// These are macros, so BTF does not have them. They are the same on every supported architecture.
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: u16 = 1;
const SOCK_DGRAM: u16 = 2;
const SOCK_SEQPACKET: u16 = 5;
const IPPROTO_TCP: u16 = 6;
const IPPROTO_UDP: u16 = 17;
const IPPROTO_MPTCP: u16 = 262;
const TCP_ESTABLISHED: u8 = 1;
const TCP_SYN_SENT: u8 = 2;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

/// A `sock`, known by its address. It is read through a helper, because the verifier of Linux 7.3
/// does not trust `socket->sk`, and so refuses to cast it to a `tcp_sock`. No lock is held, so two
/// fields can be of different moments.
#[derive(Clone, Copy)]
pub struct Sock(pub u64);

/// Unix sockets use TCP's states too.
#[derive(Clone, Copy)]
pub struct SockState(u8);

impl Sock {
    /// It is false on a kernel that does not have Unix sockets built in.
    #[inline(always)]
    pub fn is_unix(self) -> bool {
        load(&CONFIG.files.unix_peer) != 0 && self.family() == AF_UNIX
    }

    /// Itself, if it is TCP. For MPTCP, with which Go listens by default, it is its first subflow.
    #[inline(always)]
    pub(super) fn tcp_flow(self) -> Option<Self> {
        if self.is_inet(IPPROTO_TCP, SOCK_STREAM) {
            return Some(self);
        }
        if load(&CONFIG.files.mptcp_first) == 0 || !self.is_inet(IPPROTO_MPTCP, SOCK_STREAM) {
            return None;
        }
        let first = read(self.0, &CONFIG.files.mptcp_first);
        (first != 0).then_some(Self(first))
    }

    #[inline(always)]
    pub fn is_udp(self) -> bool {
        self.is_inet(IPPROTO_UDP, SOCK_DGRAM)
    }

    #[inline(always)]
    pub fn has_connections(self) -> bool {
        matches!(read(self.0, &CONFIG.files.sock_type), SOCK_STREAM | SOCK_SEQPACKET)
    }

    #[inline(always)]
    pub fn state(self) -> SockState {
        SockState(read(self.0, &CONFIG.files.sock_state))
    }

    #[inline(always)]
    pub fn inet_end(self) -> InetEnd {
        let files = &CONFIG.files;
        InetEnd {
            namespace: if load(&files.sock_net) == 0 { 0 } else { read(self.0, &files.sock_net) },
            local_address: self.address(&files.sock_rcv_saddr, &files.sock_v6_rcv_saddr),
            remote_address: self.address(&files.sock_daddr, &files.sock_v6_daddr),
            local_port: self.local_port().into(),
            remote_port: self.remote_port().into(),
        }
    }

    #[inline(always)]
    pub fn local_port(self) -> u16 {
        read(self.0, &CONFIG.files.sock_num)
    }

    #[inline(always)]
    pub fn remote_port(self) -> u16 {
        u16::from_be(read(self.0, &CONFIG.files.sock_dport))
    }

    /// The other end of a Unix socket. It exists from `connect` on, before it has been accepted.
    #[inline(always)]
    pub fn unix_peer(self) -> Option<Self> {
        let peer = read(self.0, &CONFIG.files.unix_peer);
        (peer != 0).then_some(Self(peer))
    }

    #[inline(always)]
    pub fn unix_name(self) -> u64 {
        read(self.0, &CONFIG.files.unix_addr)
    }

    #[inline(always)]
    pub fn messages_received(self) -> u32 {
        read(self.0, &CONFIG.files.sock_receive_queue_len)
    }

    /// What a Unix socket has sent stays charged to it until the other end has read it.
    #[inline(always)]
    pub fn unix_queues(self) -> Queues {
        let is_full = self.bytes_on_their_way() >= read(self.0, &CONFIG.files.sock_sndbuf);
        Queues::new(self.reader().kind, self.messages_received() != 0, is_full)
    }

    /// UDP moves what it has received to a second queue, so only the memory tells.
    #[inline(always)]
    pub fn datagram_queues(self) -> Queues {
        Queues::new(
            self.reader().kind,
            read::<u32>(self.0, &CONFIG.files.sock_rmem_alloc) != 0,
            false,
        )
    }

    #[inline(always)]
    pub fn reader(self) -> Reader {
        let socket_wq = read(self.0, &CONFIG.files.sock_wq);
        WaitQueue::within(socket_wq, &CONFIG.files.socket_wq_list).reader()
    }

    /// The memory of the packets that it has sent and that this host still holds. The count starts at 1.
    #[inline(always)]
    pub(super) fn bytes_on_their_way(self) -> u32 {
        read::<u32>(self.0, &CONFIG.files.sock_wmem_alloc).saturating_sub(1)
    }

    #[inline(always)]
    fn is_inet(self, protocol: u16, socket_type: u16) -> bool {
        matches!(self.family(), AF_INET | AF_INET6)
            && read::<u16>(self.0, &CONFIG.files.sock_protocol) == protocol
            && read::<u16>(self.0, &CONFIG.files.sock_type) == socket_type
    }

    #[inline(always)]
    fn family(self) -> u16 {
        read(self.0, &CONFIG.files.sock_family)
    }

    #[inline(always)]
    fn address(self, v4: &'static u32, v6: &'static u32) -> [u32; 4] {
        const V4_MAPPED: u32 = 0xffff_u32.to_be();
        if self.family() == AF_INET6 {
            read(self.0, v6)
        } else {
            [0, 0, V4_MAPPED, read(self.0, v4)]
        }
    }
}

impl SockState {
    #[inline(always)]
    pub fn is_established(self) -> bool {
        self.0 == TCP_ESTABLISHED
    }

    #[inline(always)]
    pub fn is_connecting(self) -> bool {
        self.0 == TCP_SYN_SENT
    }

    #[inline(always)]
    pub fn is_listening(self) -> bool {
        self.0 == TCP_LISTEN
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.0 == TCP_CLOSE
    }
}
