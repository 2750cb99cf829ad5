//! Lists the ends of the connections and pipes that the host's processes hold open. It attaches no
//! hook and interrupts no CPU.

use std::io::Read;

use anyhow::{Context, Result};
use cgmeter_abi::files::{EndsQuery, FileOffsets, OpenEnd};
use foldhash::HashSet;
use rustix::time::{ClockId, clock_getres};

use super::Probe;
use super::btf::KernelTypes;
use super::records::Records;

pub const LIST_ENDS: &str = "list_ends";

/// A pass stops at this many, which take 16 MiB.
const MOST_ENDS: usize = 100_000;
/// How many more are read each time that room has been made.
const FURTHER_ENDS: usize = MOST_ENDS / 4;

const SECOND_NS: u64 = 1_000_000_000;

pub struct OpenEnds {
    pub ends: Vec<OpenEnd>,
    /// False if the pass was cut short.
    pub has_all: bool,
    /// How many descriptors it has visited, of any kind.
    pub open_files: u32,
    /// The length of a jiffy.
    pub tick_ns: u64,
}

impl Probe {
    pub fn can_list_ends(&self) -> bool {
        self.look.lists_ends
    }

    /// Lists the listeners, the ends that wait, and the TCP connections that have carried data in the
    /// last `recent_ns`. With `lists_idle` it adds all pipes and Unix sockets.
    pub fn list_ends(&mut self, recent_ns: u64, lists_idle: bool) -> Result<OpenEnds> {
        // The coarse clock moves on once in each jiffy.
        let tick_ns = (clock_getres(ClockId::MonotonicCoarse).tv_nsec as u64).max(1);
        let query = EndsQuery {
            recent_jiffies: (recent_ns / tick_ns + 1).try_into().unwrap_or(u32::MAX),
            jiffies_per_second: (SECOND_NS / tick_ns) as u32,
            lists_idle: lists_idle.into(),
            open_files: 0,
        };
        self.look.ends_query.set(0, bytemuck::bytes_of(&query)).context("listing sockets")?;
        let (ends, has_all) = read_ends(self.programs.begin_iterating(LIST_ENDS)?)?;
        let EndsQuery { open_files, .. } =
            self.look.ends_query.get(0).context("listing sockets")?;
        Ok(OpenEnds { ends, has_all, open_files, tick_ns })
    }
}

/// Returns the ends, and whether those are all.
///
/// Forked workers each have a descriptor for every socket of their parent. With `reuseport` nginx has a
/// listener for each CPU, and so the square of that many descriptors. Only distinct ends count against
/// the limit.
fn read_ends(mut records: Records<impl Read>) -> Result<(Vec<OpenEnd>, bool)> {
    let mut ends = records.take::<OpenEnd>(MOST_ENDS)?;
    let mut has_all = ends.len() < MOST_ENDS;
    while !has_all {
        // The last holder is kept, as the first is often a supervisor.
        let mut seen = HashSet::default();
        ends.reverse();
        ends.retain(|end| seen.insert((end.kind, end.id, end.cgroup)));
        ends.reverse();
        if ends.len() >= MOST_ENDS {
            break;
        }
        let more = records.take::<OpenEnd>(FURTHER_ENDS)?;
        has_all = more.len() < FURTHER_ENDS;
        ends.extend(more);
    }
    Ok((ends, has_all))
}

pub fn file_offsets(types: &KernelTypes) -> Result<FileOffsets> {
    let common = |field, size| types.offset("sock_common", field, size);
    let unix = |field| types.offset("unix_sock", field, 8);
    let sock = |field, size| types.offset("sock", field, size);
    let tcp = |field| types.offset("tcp_sock", field, 4);
    let pipe = |field, size| types.offset("pipe_inode_info", field, size);
    let list = |structure, queue| types.offset(structure, &format!("{queue}.head.next"), 8);
    Ok(FileOffsets {
        pipe_head: pipe("head", 4)?,
        pipe_tail: pipe("tail", 4)?,
        pipe_max_usage: pipe("max_usage", 4)?,
        pipe_writers_list: list("pipe_inode_info", "wr_wait")?,
        file_inode: types.offset("file", "f_inode", 8)?,
        file_mode: types.offset("file", "f_mode", 4)?,
        file_private_data: types.offset("file", "private_data", 8)?,
        inode_mode: types.offset("inode", "i_mode", 2)?,
        socket_sk: types.offset("socket", "sk", 8)?,
        // A `sock` begins with its `sock_common`, and a `tcp_sock` or `unix_sock` with its `sock`.
        sock_family: common("skc_family", 2)?,
        sock_state: common("skc_state", 1)?,
        sock_type: sock("sk_type", 2)?,
        sock_protocol: sock("sk_protocol", 2)?,
        sock_ack_backlog: sock("sk_ack_backlog", 4)?,
        sock_max_ack_backlog: sock("sk_max_ack_backlog", 4)?,
        sock_drops: sock("sk_drops", 4)?,
        sock_receive_queue_len: sock("sk_receive_queue.qlen", 4)?,
        sock_rmem_alloc: sock("sk_backlog.rmem_alloc", 4)?,
        sock_wmem_alloc: sock("sk_wmem_alloc", 4)?,
        sock_sndbuf: sock("sk_sndbuf", 4)?,
        sock_wq: sock("sk_wq", 8)?,
        sock_net: common("skc_net.net", 8).unwrap_or(0),
        sock_num: common("skc_num", 2)?,
        sock_dport: common("skc_dport", 2)?,
        sock_rcv_saddr: common("skc_rcv_saddr", 4)?,
        sock_daddr: common("skc_daddr", 4)?,
        sock_v6_rcv_saddr: common("skc_v6_rcv_saddr", 16).unwrap_or(0),
        sock_v6_daddr: common("skc_v6_daddr", 16).unwrap_or(0),
        tcp_snd_una: tcp("snd_una")?,
        tcp_snd_nxt: tcp("snd_nxt")?,
        tcp_write_seq: tcp("write_seq")?,
        tcp_snd_wl1: tcp("snd_wl1")?,
        tcp_snd_wnd: tcp("snd_wnd")?,
        tcp_rcv_nxt: tcp("rcv_nxt")?,
        tcp_copied_seq: tcp("copied_seq")?,
        tcp_lsndtime: tcp("lsndtime")?,
        tcp_rcv_tstamp: tcp("rcv_tstamp")?,
        tcp_data_segs_out: tcp("data_segs_out")?,
        tcp_data_segs_in: tcp("data_segs_in")?,
        tcp_total_retrans: tcp("total_retrans")?,
        tcp_retrans_out: tcp("retrans_out")?,
        tcp_srtt_us: tcp("srtt_us")?,
        tcp_lrcvtime: tcp("inet_conn.icsk_ack.lrcvtime")?,
        tcp_rtt_min: tcp("rtt_min.s[0].v")?,
        tcp_first_tx_mstamp: types.offset("tcp_sock", "first_tx_mstamp", 8)?,
        tcp_delivered_mstamp: types.offset("tcp_sock", "delivered_mstamp", 8)?,
        mptcp_first: types.offset("mptcp_sock", "first", 8).unwrap_or(0),
        tcp_bytes_acked: types.offset("tcp_sock", "bytes_acked", 8)?,
        tcp_bytes_received: types.offset("tcp_sock", "bytes_received", 8)?,
        unix_peer: unix("peer").unwrap_or(0),
        unix_addr: unix("addr").unwrap_or(0),
        socket_wq_list: list("socket_wq", "wait")?,
        wait_entry_link: types.offset("wait_queue_entry", "entry.next", 8)?,
        wait_entry_private: types.offset("wait_queue_entry", "private", 8)?,
        eppoll_entry_wait: types.offset("eppoll_entry", "wait.flags", 4)?,
        eppoll_entry_item: types.offset("eppoll_entry", "base", 8)?,
        epitem_ep: types.offset("epitem", "ep", 8)?,
        epitem_events: types.offset("epitem", "event.events", 4)?,
        eventpoll_sleepers_list: list("eventpoll", "wq")?,
        eventpoll_pollers_list: list("eventpoll", "poll_wait")?,
    })
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// Reads the descriptors of so many workers, which share so many sockets. Returns how many of the
    /// last worker's were read, and whether the pass was whole.
    fn read(workers: u32, sockets: u64) -> (u64, bool) {
        let of_worker =
            |tgid| (0..sockets).map(move |id| OpenEnd { tgid, id, ..OpenEnd::zeroed() });
        let printed = Vec::from_iter((1..=workers).flat_map(of_worker));
        let (ends, has_all) = read_ends(Records(bytemuck::cast_slice::<_, u8>(&printed))).unwrap();
        (ends.iter().filter(|end| end.tgid == workers).count() as u64, has_all)
    }

    #[test]
    fn only_distinct_ends_cut_a_pass_short() {
        assert_eq!(read(256, 512), (512, true));
        assert_eq!(read(1, 130_000), (100_000, false));
    }
}
