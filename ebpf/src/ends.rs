//! Lists the ends of the connections and pipes that processes hold open, in every network
//! namespace, with whose turn it is on each. The agent pairs them up.
//!
//! It runs a few times a second, and most sockets are idle. So those are passed over with as few reads
//! as can tell. It reads no payload.

use core::mem::MaybeUninit;

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::files::{DNS_PORT, EndsQuery, OpenEnd, Queues, last};

use crate::idle_loops;
use crate::kernel::{File, FileIter, Pipe, Sock, Task, TcpSock, jiffies};

/// An idle server that has held a connection for this long is not asked about it again.
const LONGEST_HELD_S: u32 = 60;

#[map]
static ENDS_QUERY: Array<EndsQuery> = Array::with_max_entries(1, 0);

/// The kernel calls this for each descriptor, and once for all threads that share it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
extern "C" fn list_ends(iter: &FileIter) -> i32 {
    let Some(query) = ENDS_QUERY.get_ptr_mut(0) else { return 0 };
    // SAFETY: a map value outlives the program's run, and the agent makes one pass at a time.
    let query = unsafe { &mut *query };
    let Some(task) = iter.tasks.task() else { return 0 };
    let Some(file) = iter.file() else { return 0 };
    query.open_files += 1;
    // It is cleared by words, as the compiler would call a `memset` that writes one byte at a time.
    let mut end = MaybeUninit::<OpenEnd>::uninit();
    for word in 0..size_of::<OpenEnd>() / size_of::<u64>() {
        // SAFETY: an `OpenEnd` is aligned as a `u64` is, and its size is a multiple of that.
        unsafe { end.as_mut_ptr().cast::<u64>().add(word).write_volatile(0) };
    }
    // SAFETY: it is plain integers, and all have been written.
    let end = unsafe { end.assume_init_mut() };
    describe(file, query, end);
    if end.kind != 0 && task.tgid() != Task::current().tgid() {
        end.cgroup = task.owner();
        end.tgid = task.tgid();
        iter.tasks.write(end);
    }
    0
}

/// Each of these leaves the kind at zero, unless the end is to be listed.
#[inline(always)]
fn describe(file: File, query: &EndsQuery, end: &mut OpenEnd) {
    if let Some(pipe) = file.pipe() {
        describe_pipe(file, pipe, query, end);
    } else if let Some(sock) = file.sock() {
        if sock.is_unix() {
            describe_unix(sock, query, end);
        } else if let Some(tcp) = sock.tcp() {
            describe_tcp(tcp, query, end);
        } else if sock.is_udp() {
            describe_udp(sock, end);
        }
    }
}

#[inline(always)]
fn describe_pipe(file: File, pipe: Pipe, query: &EndsQuery, end: &mut OpenEnd) {
    let is_full = pipe.holds_up_a_writer();
    if !is_full && query.lists_idle == 0 {
        return;
    }
    end.id = pipe.0;
    end.taken_bytes = pipe.taken_bytes();
    end.queues.is_full = is_full.into();
    // A FIFO's reader often opens it for writing too, so as never to see its end.
    if file.is_readable() {
        end.kind = OpenEnd::PIPE_READER;
    } else if file.is_writable() {
        end.kind = OpenEnd::PIPE_WRITER;
    }
}

#[inline(always)]
fn describe_tcp(tcp: TcpSock, query: &EndsQuery, end: &mut OpenEnd) {
    let sock = tcp.0;
    let state = sock.state();
    if state.is_closed() {
        return;
    }
    if state.is_listening() {
        end.kind = OpenEnd::TCP_LISTENER;
        end.id = sock.0;
        end.inet = sock.inet_end();
        end.listener = tcp.listen_queue();
        return;
    }
    let was_accepted = tcp.was_accepted();
    let traffic = tcp.traffic(jiffies());
    let quiet_jiffies = traffic.sent_jiffies_ago.min(traffic.received_jiffies_ago);
    let is_long_held = quiet_jiffies > LONGEST_HELD_S * query.jiffies_per_second;
    let mut did_last = tcp.did_last(state, traffic, query.jiffies_per_second);
    let has_a_request = did_last == if was_accepted { last::RECEIVED } else { last::SENT };
    if !has_a_request {
        if did_last != last::UNKNOWN
            && !is_long_held
            && tcp.may_be_in_its_first_request(traffic, was_accepted, query.jiffies_per_second)
        {
            did_last = last::HANDSHAKE_OR_REPLY;
        } else if quiet_jiffies > query.recent_jiffies {
            return;
        }
    }
    let reader =
        idle_loops::reader_since(sock.reader(), traffic.now_jiffies, traffic.received_jiffies_ago);
    end.queues = tcp.queues(reader);
    if was_accepted && is_long_held && end.queues.is_idle() {
        return;
    }
    end.inet = sock.inet_end();
    end.taken_bytes = tcp.taken_bytes();
    end.tcp = tcp.describe(state, traffic, did_last);
    let id = |callers: u32, servers: u32| u64::from(callers) << u32::BITS | u64::from(servers);
    if was_accepted {
        end.kind = OpenEnd::TCP_ACCEPTED;
        end.id = id(tcp.first_received(), tcp.first_sent());
    } else {
        end.kind = OpenEnd::TCP_OPENED;
        end.id = id(tcp.first_sent().wrapping_add(1), tcp.first_received());
    }
}

#[inline(always)]
fn describe_unix(sock: Sock, query: &EndsQuery, end: &mut OpenEnd) {
    if !sock.has_connections() {
        return;
    }
    end.id = sock.0;
    if sock.state().is_listening() {
        end.kind = OpenEnd::UNIX_LISTENER;
        end.unix.name = sock.unix_name();
        // Each connection waits there as one message.
        end.listener.length = sock.messages_received();
    } else if let Some(peer) = sock.unix_peer() {
        let (own, other) = (sock.unix_queues(), peer.unix_queues());
        let may_wait = |one: Queues, other: Queues| {
            one.is_full != 0 || one.waits_for(other) || one.is_held_by(other)
        };
        if query.lists_idle != 0 || may_wait(own, other) || may_wait(other, own) {
            end.kind = OpenEnd::UNIX_CONNECTED;
            end.queues = own;
            end.peer_queues = other;
            end.unix.peer = peer.0;
            end.unix.name = sock.unix_name();
            end.unix.peer_name = peer.unix_name();
        }
    }
}

#[inline(always)]
fn describe_udp(sock: Sock, end: &mut OpenEnd) {
    if sock.remote_port() == DNS_PORT {
        end.kind = OpenEnd::DNS_CLIENT;
    } else if sock.local_port() == DNS_PORT {
        end.kind = OpenEnd::DNS_SERVER;
    } else {
        return;
    }
    // The next query's socket often gets the same memory, but seldom the same port.
    end.id = sock.0 ^ u64::from(sock.local_port()) << 48;
    end.inet = sock.inet_end();
    end.queues = sock.datagram_queues();
}
