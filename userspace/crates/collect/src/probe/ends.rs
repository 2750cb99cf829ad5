//! Lists the ends of the connections and pipes that the host's processes hold open. It attaches no
//! hook and interrupts no CPU.

use anyhow::Result;
use cgmeter_abi::files::{FileOffsets, OpenEnd};

use super::Probe;
use super::btf::KernelTypes;

pub const LIST_ENDS: &str = "list_ends";

/// A pass stops at this many, which take 9 MiB.
const MOST_ENDS: usize = 100_000;

pub struct OpenEnds {
    pub ends: Vec<OpenEnd>,
    /// False if the pass was cut short.
    pub has_all: bool,
}

impl Probe {
    pub fn can_list_ends(&self) -> bool {
        self.look.lists_ends
    }

    pub fn list_ends(&mut self) -> Result<OpenEnds> {
        let ends = self.programs.iterate_at_most(LIST_ENDS, MOST_ENDS)?;
        Ok(OpenEnds { has_all: ends.len() < MOST_ENDS, ends })
    }
}

pub fn file_offsets(types: &KernelTypes) -> Result<FileOffsets> {
    let common = |field, size| types.offset("sock_common", field, size);
    let unix = |field| types.offset("unix_sock", field, 8);
    Ok(FileOffsets {
        file_inode: types.offset("file", "f_inode", 8)?,
        file_mode: types.offset("file", "f_mode", 4)?,
        file_private_data: types.offset("file", "private_data", 8)?,
        inode_mode: types.offset("inode", "i_mode", 2)?,
        socket_sk: types.offset("socket", "sk", 8)?,
        // A `sock` begins with its `sock_common`, and a `tcp_sock` or `unix_sock` with its `sock`.
        sock_family: common("skc_family", 2)?,
        sock_state: common("skc_state", 1)?,
        sock_type: types.offset("sock", "sk_type", 2)?,
        sock_protocol: types.offset("sock", "sk_protocol", 2)?,
        sock_max_ack_backlog: types.offset("sock", "sk_max_ack_backlog", 4)?,
        sock_net: common("skc_net.net", 8).unwrap_or(0),
        sock_num: common("skc_num", 2)?,
        sock_dport: common("skc_dport", 2)?,
        sock_rcv_saddr: common("skc_rcv_saddr", 4)?,
        sock_daddr: common("skc_daddr", 4)?,
        sock_v6_rcv_saddr: common("skc_v6_rcv_saddr", 16).unwrap_or(0),
        sock_v6_daddr: common("skc_v6_daddr", 16).unwrap_or(0),
        tcp_snd_una: types.offset("tcp_sock", "snd_una", 4)?,
        tcp_bytes_acked: types.offset("tcp_sock", "bytes_acked", 8)?,
        tcp_rcv_nxt: types.offset("tcp_sock", "rcv_nxt", 4)?,
        tcp_bytes_received: types.offset("tcp_sock", "bytes_received", 8)?,
        unix_peer: unix("peer").unwrap_or(0),
        unix_addr: unix("addr").unwrap_or(0),
        padding: 0,
    })
}
