//! Lists the ends of the connections and pipes that processes hold open, in every network
//! namespace. The agent pairs them up.

use cgmeter_abi::files::{OpenEnd, TcpEnd, UnixEnd};

use crate::kernel::{FileIter, Sock};

/// The kernel calls this for each descriptor, and once for all threads that share it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
extern "C" fn list_ends(iter: &FileIter) -> i32 {
    let Some(task) = iter.tasks.task() else { return 0 };
    let Some(file) = iter.file() else { return 0 };
    let mut end = OpenEnd {
        cgroup: task.owner(),
        kind: 0,
        id: 0,
        tcp: TcpEnd {
            namespace: 0,
            local_address: [0; 4],
            remote_address: [0; 4],
            local_port: 0,
            remote_port: 0,
        },
        unix: UnixEnd { peer: 0, name: 0, peer_name: 0 },
    };
    if let Some(pipe) = file.pipe() {
        end.id = pipe;
        // A FIFO's reader often opens it for writing too, so as never to see its end.
        if file.is_readable() {
            end.kind = OpenEnd::PIPE_READER;
        } else if file.is_writable() {
            end.kind = OpenEnd::PIPE_WRITER;
        }
    } else if let Some(sock) = file.sock().filter(|sock| !sock.is_closed()) {
        if sock.is_tcp() {
            describe_tcp(sock, &mut end);
        } else if sock.is_unix_stream() {
            describe_unix(sock, &mut end);
        }
    }
    if end.kind != 0 {
        iter.tasks.write(&end);
    }
    0
}

#[inline(always)]
fn describe_tcp(sock: Sock, end: &mut OpenEnd) {
    end.tcp = TcpEnd {
        namespace: sock.namespace(),
        local_address: sock.local_address(),
        remote_address: sock.remote_address(),
        local_port: sock.local_port().into(),
        remote_port: sock.remote_port().into(),
    };
    let id = |callers: u32, servers: u32| u64::from(callers) << u32::BITS | u64::from(servers);
    if sock.is_listening() {
        end.kind = OpenEnd::TCP_LISTENER;
    } else if sock.was_accepted() {
        end.kind = OpenEnd::TCP_ACCEPTED;
        end.id = id(sock.first_received(), sock.first_sent());
    } else {
        end.kind = OpenEnd::TCP_OPENED;
        end.id = id(sock.first_sent().wrapping_add(1), sock.first_received());
    }
}

#[inline(always)]
fn describe_unix(sock: Sock, end: &mut OpenEnd) {
    end.id = sock.0;
    end.unix.name = sock.unix_name();
    if sock.is_listening() {
        end.kind = OpenEnd::UNIX_LISTENER;
    } else if let Some(peer) = sock.unix_peer() {
        end.kind = OpenEnd::UNIX_CONNECTED;
        end.unix.peer = peer.0;
        end.unix.peer_name = peer.unix_name();
    }
}
