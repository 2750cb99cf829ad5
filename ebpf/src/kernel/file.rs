//! The views of an open `file`, and of the `sock` behind one.

use super::object::{Object, read};
use crate::config::{CONFIG, load};

// These are macros, so BTF does not have them. They are the same on every supported architecture.
const S_IFMT: u16 = 0o170_000;
const S_IFSOCK: u16 = 0o140_000;
const S_IFIFO: u16 = 0o010_000;
const FMODE_READ: u32 = 1;
const FMODE_WRITE: u32 = 2;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: u16 = 1;
const SOCK_SEQPACKET: u16 = 5;
const IPPROTO_TCP: u16 = 6;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

#[derive(Clone, Copy)]
pub struct File(pub Object);

impl File {
    /// The address of its pipe, if it is an end of one or of a FIFO.
    #[inline(always)]
    pub fn pipe(self) -> Option<u64> {
        self.private_data_if(S_IFIFO)
    }

    #[inline(always)]
    pub fn sock(self) -> Option<Sock> {
        self.private_data_if(S_IFSOCK).map(|socket| Sock(read(socket, &CONFIG.files.socket_sk)))
    }

    #[inline(always)]
    pub fn is_readable(self) -> bool {
        self.0.field::<u32>(&CONFIG.files.file_mode) & FMODE_READ != 0
    }

    #[inline(always)]
    pub fn is_writable(self) -> bool {
        self.0.field::<u32>(&CONFIG.files.file_mode) & FMODE_WRITE != 0
    }

    /// A file that was opened with `O_PATH` has its type, and no data.
    #[inline(always)]
    fn private_data_if(self, file_type: u16) -> Option<u64> {
        let mode: u16 = self.0.follow(&CONFIG.files.file_inode).field(&CONFIG.files.inode_mode);
        if mode & S_IFMT != file_type {
            return None;
        }
        let data = read(self.0.address(), &CONFIG.files.file_private_data);
        (data != 0).then_some(data)
    }
}

/// A `sock`, known by its address. It is read through a helper, because the verifier of Linux 7.3
/// does not trust `socket->sk`, and so refuses to cast it to a `tcp_sock`. No lock is held, so two
/// fields can be of different moments.
#[derive(Clone, Copy)]
pub struct Sock(pub u64);

impl Sock {
    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        matches!(self.family(), AF_INET | AF_INET6)
            && read::<u16>(self.0, &CONFIG.files.sock_protocol) == IPPROTO_TCP
            && read::<u16>(self.0, &CONFIG.files.sock_type) == SOCK_STREAM
    }

    /// Whether it is a Unix socket of a type that has connections.
    #[inline(always)]
    pub fn is_unix_stream(self) -> bool {
        load(&CONFIG.files.unix_peer) != 0
            && self.family() == AF_UNIX
            && matches!(read(self.0, &CONFIG.files.sock_type), SOCK_STREAM | SOCK_SEQPACKET)
    }

    /// Unix sockets use TCP's states too.
    #[inline(always)]
    pub fn is_listening(self) -> bool {
        read::<u8>(self.0, &CONFIG.files.sock_state) == TCP_LISTEN
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        read::<u8>(self.0, &CONFIG.files.sock_state) == TCP_CLOSE
    }

    /// An accepted TCP socket starts as a copy of its listener, with that one's backlog.
    #[inline(always)]
    pub fn was_accepted(self) -> bool {
        read::<u32>(self.0, &CONFIG.files.sock_max_ack_backlog) != 0
    }

    #[inline(always)]
    pub fn namespace(self) -> u64 {
        if load(&CONFIG.files.sock_net) == 0 { 0 } else { read(self.0, &CONFIG.files.sock_net) }
    }

    #[inline(always)]
    pub fn local_address(self) -> [u32; 4] {
        self.address(&CONFIG.files.sock_rcv_saddr, &CONFIG.files.sock_v6_rcv_saddr)
    }

    #[inline(always)]
    pub fn remote_address(self) -> [u32; 4] {
        self.address(&CONFIG.files.sock_daddr, &CONFIG.files.sock_v6_daddr)
    }

    #[inline(always)]
    pub fn local_port(self) -> u16 {
        read(self.0, &CONFIG.files.sock_num)
    }

    #[inline(always)]
    pub fn remote_port(self) -> u16 {
        u16::from_be(read(self.0, &CONFIG.files.sock_dport))
    }

    /// The sequence number from which `bytes_acked` counts. That of an accepted socket leaves out
    /// its SYN, and that of an opened one does not.
    #[inline(always)]
    pub fn first_sent(self) -> u32 {
        let acked: u64 = read(self.0, &CONFIG.files.tcp_bytes_acked);
        read::<u32>(self.0, &CONFIG.files.tcp_snd_una).wrapping_sub(acked as u32)
    }

    /// The sequence number that follows the peer's SYN.
    #[inline(always)]
    pub fn first_received(self) -> u32 {
        let received: u64 = read(self.0, &CONFIG.files.tcp_bytes_received);
        read::<u32>(self.0, &CONFIG.files.tcp_rcv_nxt).wrapping_sub(received as u32)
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
