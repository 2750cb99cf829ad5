//! Made-up passes, with jiffies of a millisecond. Each cgroup is a workload, but for 9, which is left out.

use std::net::Ipv4Addr;

use bytemuck::Zeroable;
use cgmeter_abi::files::{ListenQueue, Queues, TcpState, UnixEnd, last, reader};
use cgmeter_abi::threads::SampledThread;
use cgmeter_model::{Peer, Replies};

use super::*;

const CLIENT: u64 = 1;
const PROXY: u64 = 2;
const SERVER: u64 = 3;
const LEFT_OUT: u64 = 9;

const MS: u64 = 1_000_000;

fn end(cgroup: u64, kind: u32, id: u64) -> OpenEnd {
    OpenEnd { cgroup: CgroupId(cgroup), tgid: cgroup as u32, kind, id, ..OpenEnd::zeroed() }
}

/// A call to 192.0.2.7:5432, which was sent `age_ms` ago on a connection that has had many.
fn call(cgroup: u64, id: u64, age_ms: u32) -> OpenEnd {
    let mut end = end(cgroup, OpenEnd::TCP_OPENED, id);
    end.inet.remote_address = bytemuck::cast(Ipv4Addr::new(192, 0, 2, 7).to_ipv6_mapped().octets());
    end.inet.remote_port = 5432;
    end.queues.reader = reader::IDLE_EPOLL;
    end.tcp = TcpState {
        last: last::SENT,
        sent_jiffies_ago: age_ms,
        received_jiffies_ago: age_ms + 5,
        segments_sent: 100,
        segments_received: 99,
        ..TcpState::default()
    };
    end
}

/// The other end of such a call.
fn request(cgroup: u64, id: u64, age_ms: u32, reader: u8) -> OpenEnd {
    let tcp = TcpState {
        last: last::RECEIVED,
        received_jiffies_ago: age_ms,
        sent_jiffies_ago: age_ms + 5,
        segments_sent: 99,
        segments_received: 100,
        ..TcpState::default()
    };
    OpenEnd {
        tcp,
        queues: Queues { reader, ..Queues::default() },
        ..end(cgroup, OpenEnd::TCP_ACCEPTED, id)
    }
}

fn changed(mut end: OpenEnd, change: impl FnOnce(&mut OpenEnd)) -> OpenEnd {
    change(&mut end);
    end
}

/// The sample of the last of some passes, which are half a second apart.
fn sample(passes: &[&[OpenEnd]]) -> Sample {
    let mut sampler = Sampler::default();
    let samples = passes.iter().zip(1..).map(|(ends, number)| {
        sampler.sample(&Pass {
            ends,
            servers: &Servers::among(ends),
            owner_of: &|id| (id.0 != LEFT_OUT).then_some(id),
            tick_ns: MS,
            now_ns: number * 500 * MS,
        })
    });
    Vec::from_iter(samples).pop().unwrap()
}

fn replies(sample: &Sample, cgroup: u64) -> Replies<CgroupId> {
    sample.workloads.get(&CgroupId(cgroup)).map(|own| own.replies.clone()).unwrap_or_default()
}

/// Expects for each workload how many replies it owes, holds and waits for.
#[track_caller]
fn check(passes: &[&[OpenEnd]], expected: &[(u64, [u64; 3])]) {
    let sample = sample(passes);
    for (cgroup, counts) in expected {
        let Replies { owed, awaited, .. } = replies(&sample, *cgroup);
        let awaited_ns = awaited.iter().map(|awaited| awaited.waits.ns).sum();
        assert_eq!([owed.ns, owed.held_ns, awaited_ns].map(|ns| ns / ONE), *counts, "of {cgroup}");
    }
}

#[test]
fn a_request_is_owed_once_however_many_workers_share_its_socket() {
    let shared = request(SERVER, 7, 30, reader::NOBODY);
    check(&[&[call(CLIENT, 7, 30), shared, shared]], &[(SERVER, [1, 0, 0]), (CLIENT, [0, 0, 1])]);
}

#[test]
fn a_workload_does_not_wait_for_itself() {
    check(&[&[call(SERVER, 7, 30), request(SERVER, 7, 30, reader::NOBODY)]], &[(SERVER, [0; 3])]);
}

#[test]
fn a_peer_elsewhere_or_left_out_goes_by_its_address() {
    let address = Peer::Address("192.0.2.7:5432".parse().unwrap());
    let ends = [call(CLIENT, 7, 30), request(LEFT_OUT, 7, 30, reader::NOBODY)];
    for ends in [&ends[..1], &ends] {
        assert_eq!(replies(&sample(&[ends]), CLIENT).awaited[0].peer, address);
    }
}

#[test]
fn an_idle_server_holds_an_old_request_and_a_stuck_one_owes_it() {
    let pair = |age_ms, reader| [call(CLIENT, 7, age_ms), request(SERVER, 7, age_ms, reader)];
    check(&[&pair(5000, reader::IDLE_EPOLL)], &[(SERVER, [0, 1, 0]), (CLIENT, [0; 3])]);
    // A loop is given a few passes in which to be found asleep.
    let stuck = pair(5000, reader::BUSY_EPOLL);
    check(&[&stuck], &[(SERVER, [0, 1, 0]), (CLIENT, [0; 3])]);
    check(&[&stuck[..]; 9], &[(SERVER, [1, 0, 0]), (CLIENT, [0, 0, 1])]);
    check(&[&pair(500, reader::IDLE_EPOLL)], &[(SERVER, [1, 0, 0]), (CLIENT, [0, 0, 1])]);
}

#[test]
fn a_connection_stays_held_through_its_pings_and_until_it_is_used() {
    let held = request(SERVER, 7, 5000, reader::IDLE_EPOLL);
    let after = |exchanges| {
        changed(request(SERVER, 7, 10, reader::BUSY_EPOLL), |end| {
            end.tcp.segments_sent += exchanges;
            end.tcp.segments_received += exchanges;
        })
    };
    check(&[&[held], &[after(1)]], &[(SERVER, [0, 1, 0])]);
    check(&[&[held], &[after(9)]], &[(SERVER, [1, 0, 0])]);
}

#[test]
fn idle_proxies_owe_their_requests_only_while_the_end_of_the_chain_is_stuck() {
    let chain = |reader| {
        [
            call(CLIENT, 7, 5000),
            request(PROXY, 7, 5000, reader::IDLE_EPOLL),
            call(PROXY, 8, 4990),
            request(SERVER, 8, 4990, reader),
        ]
    };
    check(&[&chain(reader::NOBODY)], &[(CLIENT, [0, 0, 1]), (PROXY, [1, 0, 1])]);
    check(&[&chain(reader::IDLE_EPOLL)], &[(CLIENT, [0; 3]), (PROXY, [0, 1, 0])]);
}

#[test]
fn an_old_call_to_another_host_is_a_wait_only_if_it_was_made_for_a_request() {
    let request = request(PROXY, 7, 9000, reader::IDLE_EPOLL);
    check(&[&[request, call(PROXY, 8, 8990)]], &[(PROXY, [1, 0, 1])]);
    check(&[&[request, call(PROXY, 8, 3000)]], &[(PROXY, [0, 1, 0])]);
}

#[test]
fn a_pool_whose_callers_have_given_up_is_still_waited_for() {
    let asked = [
        request(PROXY, 1, 3000, reader::IDLE_EPOLL),
        request(PROXY, 2, 3000, reader::IDLE_EPOLL),
        call(PROXY, 8, 2990),
        call(PROXY, 9, 2990),
    ];
    let queued =
        [request(PROXY, 3, 2500, reader::IDLE_EPOLL), call(PROXY, 8, 9000), call(PROXY, 9, 9000)];
    check(&[&asked, &queued], &[(PROXY, [1, 0, 2])]);
    assert_eq!(replies(&sample(&[&asked, &queued]), PROXY).awaited[0].beside_owed_ns, ONE);
    check(&[&asked, &queued[..2]], &[(PROXY, [0, 1, 0])]);
    check(&[&queued], &[(PROXY, [0, 1, 0])]);
    let by_chance = [asked[0], call(PROXY, 8, 2500), call(PROXY, 9, 2400)];
    check(&[&by_chance, &queued], &[(PROXY, [0, 1, 0])]);
}

#[test]
fn a_call_is_not_held_for_what_its_connection_did_before() {
    let request = request(PROXY, 7, 3000, reader::IDLE_EPOLL);
    let earlier = call(PROXY, 8, 2990);
    let after = |calls| changed(earlier, |end| end.tcp.segments_sent += calls);
    check(&[&[earlier], &[request, after(1)]], &[(PROXY, [0, 1, 0])]);
    check(&[&[earlier], &[request, after(9)]], &[(PROXY, [1, 0, 1])]);
}

#[test]
fn retransmits_count_from_the_first_pass_that_finds_a_connection() {
    let with = |retransmits| [changed(call(CLIENT, 7, 1), |end| end.tcp.retransmits = retransmits)];
    let counted = |passes: &[&[OpenEnd]]| sample(passes).workloads[&CgroupId(CLIENT)].retransmits;
    assert_eq!([counted(&[&with(5)]), counted(&[&with(0), &with(5)])], [0, 5]);
}

#[test]
fn a_server_with_a_backlog_of_zero_does_not_wait_for_its_callers() {
    let ends = [end(SERVER, OpenEnd::TCP_LISTENER, 1), call(SERVER, 7, 30)];
    check(&[&ends.map(|end| changed(end, |end| end.inet.local_port = 80))], &[(SERVER, [0; 3])]);
}

#[test]
fn a_first_request_behind_a_handshake_is_owed_if_a_call_began_with_it() {
    let first = changed(request(PROXY, 7, 400, reader::IDLE_EPOLL), |end| {
        end.tcp.last = last::HANDSHAKE_OR_REPLY;
        [end.tcp.segments_received, end.tcp.segments_sent] = [3, 3];
    });
    check(&[&[first, call(PROXY, 8, 399)]], &[(PROXY, [1, 0, 1])]);
    check(&[&[first, call(PROXY, 8, 2)]], &[(PROXY, [0, 0, 1])]);
}

#[test]
fn a_one_way_stream_is_a_wait_only_when_it_is_full_and_drains_slowly() {
    let first_request = changed(call(CLIENT, 7, 1), |end| end.tcp.segments_received = 3);
    let log = changed(first_request, |end| end.tcp.received_jiffies_ago = 9000);
    let full = |taken_bytes| changed(OpenEnd { taken_bytes, ..log }, |end| end.queues.is_full = 1);
    check(&[&[first_request]], &[(CLIENT, [0, 0, 1])]);
    check(&[&[log]], &[(CLIENT, [0; 3])]);
    check(&[&[full(0)], &[full(4096)]], &[(CLIENT, [0, 0, 1])]);
    check(&[&[full(0)], &[full(10 << 20)]], &[(CLIENT, [0; 3])]);
}

#[test]
fn a_long_poll_on_a_unix_socket_is_no_wait_when_its_server_is_busy() {
    let pair = |server_reader| {
        let [callers, servers] =
            [reader::THREAD, server_reader].map(|kind| Queues::new(kind, false, false));
        let caller = OpenEnd {
            queues: callers,
            peer_queues: servers,
            unix: UnixEnd { peer: 8, name: 0, peer_name: 99 },
            ..end(CLIENT, OpenEnd::UNIX_CONNECTED, 7)
        };
        [caller, end(SERVER, OpenEnd::UNIX_CONNECTED, 8)]
    };
    check(&[&pair(reader::BUSY_EPOLL)], &[(CLIENT, [0, 0, 1]), (SERVER, [1, 0, 0])]);
    check(&[&pair(reader::IDLE_EPOLL), &pair(reader::BUSY_EPOLL)], &[(CLIENT, [0; 3])]);
}

#[test]
fn a_reply_that_has_been_sent_and_has_not_come_is_in_the_network() {
    let answered = changed(request(SERVER, 7, 150, reader::IDLE_EPOLL), |end| {
        end.tcp = TcpState {
            last: last::SENT,
            sent_jiffies_ago: 149,
            unacknowledged_bytes: 80,
            ..end.tcp
        };
    });
    let sample = sample(&[&[call(CLIENT, 7, 150), answered]]);
    assert_eq!(replies(&sample, CLIENT).awaited[0].waits.network_ns, ONE);
}

#[test]
fn a_listen_queue_is_owed_and_only_new_drops_count() {
    let listener = |drops| OpenEnd {
        listener: ListenQueue { length: 5, drops },
        ..end(SERVER, OpenEnd::TCP_LISTENER, 1)
    };
    let drops = |passes: &[&[OpenEnd]]| sample(passes).workloads[&CgroupId(SERVER)].listen_drops;
    check(&[&[listener(0)]], &[(SERVER, [5, 0, 0])]);
    assert_eq!(drops(&[&[listener(40)]]), 0);
    assert_eq!(drops(&[&[listener(40)], &[listener(43)]]), 3);
    assert_eq!(drops(&[&[listener(0)], &[listener(2)]]), 2);
}

#[test]
fn a_call_to_a_translated_address_is_in_the_queue_of_the_listener_that_it_led_to() {
    let on_port_80 = |end| changed(end, |end| end.inet.local_port = 80);
    let earlier = [call(CLIENT, 7, 1), on_port_80(request(SERVER, 7, 1, reader::NOBODY))];
    let new = changed(call(CLIENT, 8, 300), |end| end.tcp.segments_received = 0);
    let is_named = |length| {
        let listener = OpenEnd {
            listener: ListenQueue { length, drops: 0 },
            ..end(SERVER, OpenEnd::TCP_LISTENER, 1)
        };
        let sample = sample(&[&earlier, &[new, on_port_80(listener)]]);
        replies(&sample, CLIENT).awaited[0].peer == Peer::Workload(CgroupId(SERVER))
    };
    assert!(is_named(1) && !is_named(0));
}

#[test]
fn a_resolver_that_keeps_its_socket_open_is_not_waiting() {
    let query = |reader| {
        changed(call(CLIENT, 7, 0), |end| {
            end.kind = OpenEnd::DNS_CLIENT;
            end.queues.reader = reader;
        })
    };
    check(&[&[query(reader::THREAD)]], &[(CLIENT, [0, 0, 1])]);
    check(&[&[query(reader::IDLE_EPOLL)]], &[(CLIENT, [0; 3])]);
    check(&[&[], &[query(reader::IDLE_EPOLL)]], &[(CLIENT, [0, 0, 1])]);
}

#[test]
fn a_call_that_is_older_than_every_request_is_for_none_of_them() {
    let matched = |age_ms| {
        let ends = [request(PROXY, 7, 50, reader::NOBODY), call(PROXY, 8, age_ms)];
        replies(&sample(&[&ends]), PROXY).awaited[0].matched_owed_ns / ONE
    };
    assert_eq!([matched(40), matched(400)], [1, 0]);
}

#[test]
fn only_threads_that_fell_asleep_since_a_request_came_are_at_work_on_it() {
    let thread = |name: &[u8; 16], off_cpu_ms, timeout| SampledThread {
        name: bytemuck::cast(*name),
        off_cpu_ns: off_cpu_ms * MS,
        timeout,
        tgid: SERVER as u32,
        call: libc::SYS_futex as u16,
        ..SampledThread::zeroed()
    };
    let mut sample = sample(&[&[request(SERVER, 7, 100, reader::NOBODY)]]);
    sample.add_threads(&[
        thread(b"pool-1-thread-3\0", 90, 0),
        thread(b"pool-1-thread-7\0", 20, 0),
        thread(b"pool-1-thread-8\0", 900, 0),
        thread(b"timer\0\0\0\0\0\0\0\0\0\0\0", 5, 0x7f00),
    ]);
    let threads = replies(&sample, SERVER).threads;
    let found = threads.iter().map(|group| (&*group.name, group.is_for_another, group.ns / ONE));
    assert_eq!(Vec::from_iter(found), [("pool-1-thread-*", true, 2), ("timer", false, 1)]);
}

#[test]
fn threads_of_too_many_names_are_all_counted() {
    let thread = |number: u64| SampledThread {
        name: bytemuck::pod_read_unaligned(
            format!("{:\0<16}", format!("pool-{number}-worker")).as_bytes(),
        ),
        tgid: SERVER as u32,
        is_runnable: 1,
        ..SampledThread::zeroed()
    };
    let mut sample = sample(&[&[request(SERVER, 7, 100, reader::NOBODY)]]);
    sample.add_threads(&Vec::from_iter((0..100).chain([0]).map(thread)));
    let threads = replies(&sample, SERVER).threads;
    let count = |name| threads.iter().find(|group| group.name == name).unwrap().ns / ONE;
    assert_eq!([count("pool-0-worker"), count("")], [2, 36]);
}
