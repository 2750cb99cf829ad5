//! The types for the pass over open sockets and pipes.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// What the `list_ends` iterator reports for one end of a connection or a pipe, or for a listener.
/// An end is reported once for each descriptor that a process has for it.
///
/// Kernel addresses in it serve only to tell objects apart within one pass.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct OpenEnd {
    pub cgroup: CgroupId,
    /// One of the constants below.
    pub kind: u64,
    /// For a pipe, its address. For a Unix socket, its own. For a TCP connection, the initial
    /// sequence numbers of both directions, which are the same at both ends whatever translates
    /// their addresses.
    pub id: u64,
    pub tcp: TcpEnd,
    pub unix: UnixEnd,
}

impl OpenEnd {
    pub const TCP_LISTENER: u64 = 1;
    pub const TCP_ACCEPTED: u64 = 2;
    pub const TCP_OPENED: u64 = 3;
    pub const UNIX_LISTENER: u64 = 4;
    pub const UNIX_CONNECTED: u64 = 5;
    pub const PIPE_READER: u64 = 6;
    pub const PIPE_WRITER: u64 = 7;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TcpEnd {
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

/// Byte offsets of the fields that `list_ends` reads, each named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FileOffsets {
    pub file_inode: u32,
    pub file_mode: u32,
    pub file_private_data: u32,
    pub inode_mode: u32,
    pub socket_sk: u32,
    pub sock_family: u32,
    pub sock_state: u32,
    pub sock_type: u32,
    pub sock_protocol: u32,
    pub sock_max_ack_backlog: u32,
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
    pub tcp_bytes_acked: u32,
    pub tcp_rcv_nxt: u32,
    pub tcp_bytes_received: u32,
    /// This and the next are zero unless Unix sockets are built in.
    pub unix_peer: u32,
    pub unix_addr: u32,
    pub padding: u32,
}
