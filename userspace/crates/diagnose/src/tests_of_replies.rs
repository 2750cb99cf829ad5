//! What accounts for slow replies, on a made-up host.

use std::time::Duration;

use cgmeter_model::Field::{self, *};
use cgmeter_model::{Awaited, Mean, Peer, Replies, ThreadTime, Waits};
use cgmeter_testing::history::interval;
use cgmeter_testing::sample::{self, cgroup};

use super::*;

const MS: u64 = 1_000_000;
const DB: &str = "10.0.3.7:5432";

/// One workload in a window of ten seconds. Times are in CPUs, threads or callers.
#[derive(Clone)]
struct Load(Row);

fn ns(share: f64) -> u64 {
    (share * 10e9) as u64
}

/// So many wait at a time, each for `ms`, on connections that are always in use.
fn waits(waiting: f64, ms: u64) -> Waits {
    let reply = Mean { ns: ms * MS, seen_ns: ns(waiting.max(1.0)) };
    Waits {
        ns: ns(waiting),
        reply,
        lasted_ns: ns(waiting.min(1.0)),
        passes: 20,
        ..Waits::default()
    }
}

fn idle(waits: Waits) -> Waits {
    Waits { idle_ns: waits.ns, ..waits }
}

fn workload(name: &str) -> Load {
    Load(sample::row(cgroup(&format!("/{name}")), &[(CpuNs, ns(0.1)), (VoluntarySwitches, 1000)]))
}

impl Load {
    fn with(mut self, field: Field, value: u64) -> Self {
        self.0.usage.set(field, value);
        self
    }

    fn change(mut self, change: impl FnOnce(&mut Replies)) -> Self {
        change(self.0.details.replies.get_or_insert_default());
        self
    }

    fn owing(self, owed: Waits) -> Self {
        self.with(ReplyOwedNs, owed.ns).change(|replies| replies.owed = owed)
    }

    /// `peer` is an address, or the name of a workload. It must come after [`Self::owing`].
    fn awaiting(self, peer: &str, waits: Waits) -> Self {
        let peer = peer
            .parse()
            .map_or_else(|_| Peer::Workload(cgroup(&format!("/{peer}"))), Peer::Address);
        self.with(ReplyWaitNs, waits.ns).change(|replies| {
            let rtt = Mean { ns: MS / 3, seen_ns: ns(1.0) };
            replies.awaited.push(Awaited {
                waits,
                beside_owed_ns: replies.owed.ns,
                matched_owed_ns: replies.owed.ns.min(waits.ns),
                rtt,
                min_rtt: rtt,
                ..Awaited::new(peer)
            });
        })
    }

    /// So many threads wait for another, and so many sleep on a timer.
    fn with_threads(self, waiting: f64, timed: f64) -> Self {
        let group = |(is_for_another, threads)| ThreadTime {
            name: "pool-*".into(),
            call: Some("futex".into()),
            is_for_another,
            ns: ns(threads),
        };
        self.change(|replies| {
            replies.threads = [(true, waiting), (false, timed)].map(group).into();
            replies.threads_seen_ns = ns(1.0);
        })
    }

    fn flat_out(mut self) -> Self {
        self.0.details.tasks_mut().busiest_thread_ns = ns(0.98);
        self.with(CpuNs, ns(0.98))
    }

    fn throttled(self) -> Self {
        self.with(WaitNs, ns(0.9)).with(BlameThrottledNs, ns(0.9))
    }
}

fn window(at: u64, loads: &[Load]) -> Interval {
    let mut interval = interval(at, loads.iter().map(|load| load.0.clone()).collect());
    interval.health.measures_replies = true;
    interval.health.cpus = 4;
    interval
}

/// Judges the host after a minute of `past`, unless that is empty. Each victim is expected as
/// "NAME VERDICT CULPRIT", in the order of their names.
#[track_caller]
fn check(past: &[Load], now: &[Load], expected: &[&str]) {
    let mut usual = Usual::default();
    for at in (0..6).filter(|_| !past.is_empty()) {
        usual.learn(&window(at, past));
    }
    let mut diagnoser = Diagnoser::new(None);
    diagnoser.add_interval(window(6, now));
    let words = |diagnosis: &Diagnosis| {
        let cause = &diagnosis.causes[0];
        let culprit = cause.culprit.as_ref().map(|culprit| culprit.name.clone());
        let culprit = culprit.or(cause.peer().map(|peer| peer.to_string())).unwrap_or("-".into());
        format!("{} {} {culprit}", diagnosis.subject.title, cause.verdict.name())
    };
    let mut found = Vec::from_iter(diagnoser.conclude(&usual).unwrap().diagnoses.iter().map(words));
    found.sort();
    assert_eq!(found, expected);
}

/// The incidents in these windows, each as its verdict and its length in windows.
fn incidents(windows: &[Load]) -> Vec<(&'static str, u64)> {
    let mut search = Search::new(None, Duration::from_secs(10), Usual::default());
    for (at, load) in (0..).zip(windows) {
        search.add_interval(window(at, std::slice::from_ref(load)));
    }
    search.end_window();
    let summary = |incident: &Incident| {
        (incident.worst.causes[0].verdict.name(), incident.period.ns() / ns(1.0))
    };
    search.conclude().unwrap().incidents.iter().map(summary).collect()
}

fn calling_the_db(waiting: f64, ms: u64) -> Load {
    workload("api").owing(waits(waiting, ms)).awaiting(DB, waits(waiting, ms))
}

#[test]
fn a_peer_elsewhere_is_named_if_it_has_slowed_or_with_no_past_if_it_is_plainly_slow() {
    let named = ["api dependency 10.0.3.7:5432"];
    check(&[calling_the_db(0.1, 1)], &[calling_the_db(3.0, 30)], &named);
    check(&[], &[calling_the_db(7.0, 200)], &named);
    check(&[], &[calling_the_db(7.0, 50)], &[]);
    check(&[calling_the_db(7.0, 200)], &[calling_the_db(7.0, 200)], &[]);
    assert_eq!(incidents(&[calling_the_db(7.0, 200), calling_the_db(7.0, 200)]), []);
}

#[test]
fn more_callers_are_no_harm_and_slower_replies_are() {
    let api = |waiting, ms| workload("api").owing(waits(waiting, ms));
    check(&[api(1.0, 50)], &[api(9.0, 50)], &[]);
    check(&[api(8.0, 2)], &[api(8.0, 50)], &["api unknown -"]);
}

#[test]
fn waits_that_keep_no_times_are_compared_for_the_work_done() {
    let api = |waiting, cpus| {
        workload("api")
            .with(CpuNs, ns(cpus))
            .owing(Waits { reply: Mean::default(), ..waits(waiting, 0) })
    };
    check(&[api(1.0, 0.1)], &[api(4.0, 0.4)], &[]);
    check(&[api(1.0, 0.1)], &[api(4.0, 0.1)], &["api unknown -"]);
}

#[test]
fn what_an_idle_server_holds_is_no_incident_for_it_or_for_a_consumer() {
    let both = |waiting, ms| {
        let polls = idle(waits(waiting, ms));
        [workload("broker").owing(polls), workload("consumer").awaiting("broker", polls)]
    };
    check(&both(0.1, 1), &both(8.0, 500), &[]);
    let [broker, consumer] = both(8.0, 500);
    check(&[], &[broker.throttled(), consumer], &["broker quota -"]);
}

#[test]
fn a_side_threads_calls_are_no_cause_and_a_pools_are() {
    let store = workload("store").throttled();
    let orders = workload("orders").owing(waits(8.0, 80)).with_threads(7.0, 1.0);
    let beside = orders.clone().awaiting("store", waits(1.0, 60));
    check(&[], &[beside, store.clone()], &["orders own_lock -", "store quota -"]);
    let behind = orders.awaiting("store", waits(1.0, 10));
    check(&[], &[behind, store.clone()], &["orders dependency store", "store quota -"]);
    let unharmed = workload("orders").owing(waits(0.1, 1)).awaiting("store", waits(1.0, 60));
    check(&[], &[unharmed, store], &["store quota -"]);
}

#[test]
fn idle_workers_are_no_lock_if_others_have_all_the_requests() {
    let api = workload("api").owing(waits(4.0, 50));
    check(&[], &[api.clone().with_threads(4.0, 4.0)], &[]);
    check(&[], &[api.with_threads(3.0, 1.0)], &["api own_lock -"]);
}

#[test]
fn a_busy_thread_is_saturated_only_if_callers_queue_for_it() {
    let api = |waiting| workload("api").flat_out().owing(waits(waiting, 50));
    check(&[], &[api(1.0)], &[]);
    check(&[], &[api(6.0)], &["api saturated -"]);
    check(&[], &[api(6.0).throttled()], &["api quota -"]);
}

#[test]
fn the_caller_that_is_always_being_served_is_the_culprit_and_no_victim() {
    let queued = Waits { unread_ns: ns(3.0), ..waits(4.0, 50) };
    let now = [
        workload("redis").flat_out().owing(waits(5.0, 50)),
        workload("app").awaiting("redis", queued),
        workload("scanner").awaiting("redis", waits(1.0, 50)),
    ];
    check(&[], &now, &["app dependency redis", "redis saturated scanner"]);
}

#[test]
fn a_listen_queue_is_the_cause_unless_the_workers_wait_for_a_peer() {
    let owed = Waits { ns: ns(20.0), unread_ns: ns(16.0), ..waits(4.0, 200) };
    let api = workload("api").owing(owed).change(|replies| replies.unaccepted_ns = ns(16.0));
    check(&[], std::slice::from_ref(&api), &["api backlog -"]);
    let behind_the_db = api.awaiting(DB, waits(4.0, 200));
    check(&[calling_the_db(0.1, 1)], &[behind_the_db], &["api dependency 10.0.3.7:5432"]);
}

#[test]
fn a_round_trip_that_a_delayed_acknowledgement_could_explain_needs_a_sender_with_the_same_queue() {
    let api = |rtt_ms| {
        calling_the_db(4.0, rtt_ms).change(|replies| {
            replies.awaited[0].waits.unacknowledged_ns = ns(4.0);
            replies.awaited[0].rtt.ns = rtt_ms * MS;
        })
    };
    let backup = |queue_ms| {
        workload("backup")
            .change(|replies| replies.bulk_queueing = Mean { ns: queue_ms * MS, seen_ns: ns(1.0) })
    };
    let past = [calling_the_db(0.1, 1)];
    check(&past, &[api(30), backup(28)], &["api network backup"]);
    check(&past, &[api(30), backup(1)], &["api dependency 10.0.3.7:5432"]);
    check(&past, &[api(150)], &["api network 10.0.3.7:5432"]);
}

#[test]
fn workloads_that_wait_for_each_other_end_the_chain() {
    let waiting = |own, other| workload(own).owing(waits(4.0, 50)).awaiting(other, waits(4.0, 50));
    check(&[], &[waiting("a", "b"), waiting("b", "a")], &[]);
}

#[test]
fn the_unexplained_edge_of_an_incident_is_a_part_of_it() {
    let calm = workload("api").owing(waits(0.1, 1));
    let edge = workload("api").owing(waits(2.0, 40));
    let locked = workload("api").owing(waits(8.0, 80)).with_threads(7.0, 1.0);
    let windows = [calm.clone(), calm, edge.clone(), locked.clone(), locked, edge];
    assert_eq!(incidents(&windows), [("own_lock", 4)]);
}

#[test]
fn with_no_past_a_quick_peer_is_not_blamed_for_the_queue_in_front_of_it() {
    let api = workload("api").owing(waits(8.0, 160)).with_threads(7.0, 1.0);
    check(&[], &[api.awaiting(DB, waits(1.0, 20))], &["api own_lock -"]);
}

#[test]
fn a_wait_that_may_be_a_long_poll_of_another_host_is_no_incident_and_one_for_dns_is() {
    let worker = |peer, waiting, ms| workload("worker").awaiting(peer, waits(waiting, ms));
    check(&[worker(DB, 0.1, 1)], &[worker(DB, 1.0, 500)], &[]);
    let dns = "10.0.0.2:53";
    check(&[worker(dns, 0.1, 1)], &[worker(dns, 1.0, 500)], &["worker dependency 10.0.0.2:53"]);
}

#[test]
fn a_mesh_of_services_is_not_followed_down_every_path() {
    // Every path through these 7 layers of 8 would be 2 million.
    let service = |number: usize| {
        let callees = (0..8).map(|at| format!("s{}", (number / 8 + 1) * 8 + at));
        let own = workload(&format!("s{number}")).owing(waits(4.0, 50));
        callees.fold(own, |own, callee| own.awaiting(&callee, waits(4.0, 50)))
    };
    check(&[], &Vec::from_iter((0..56).map(service)), &[]);
}

#[test]
fn a_hiccup_that_a_sample_fell_into_is_no_incident() {
    let past = [workload("api").owing(waits(0.1, 1))];
    let api = |lasted, passes, ms| {
        [workload("api").owing(Waits { lasted_ns: ns(lasted), passes, ..waits(10.0, ms) })]
    };
    check(&past, &api(0.1, 2, 200), &[]);
    check(&past, &api(0.5, 1, 200), &[]);
    check(&past, &api(0.5, 1, 3000), &["api unknown -"]);
    check(&past, &api(0.5, 9, 200), &["api unknown -"]);
}

#[test]
fn a_busy_thread_that_does_no_more_than_before_is_not_the_cause() {
    let api = |cpus, waiting, ms| {
        let mut api = workload("api").with(CpuNs, ns(cpus)).owing(waits(waiting, ms));
        api.0.details.tasks_mut().busiest_thread_ns = ns(cpus);
        api
    };
    let throttled = api(0.6, 4.0, 40).with(WaitNs, ns(0.12)).with(BlameThrottledNs, ns(0.12));
    check(&[api(0.6, 1.0, 10)], std::slice::from_ref(&throttled), &["api quota -"]);
    check(&[api(0.2, 1.0, 10)], &[throttled], &["api saturated -"]);
    check(&[api(0.6, 3.0, 20)], &[api(0.6, 3.0, 20)], &[]);
}

#[test]
fn a_queue_that_overflows_in_bursts_is_harm_however_short_it_is_on_average() {
    let api =
        workload("api").owing(waits(0.2, 1)).change(|replies| replies.unaccepted_ns = ns(0.1));
    check(&[], &[api.clone().with(ListenDrops, 3)], &[]);
    check(&[], &[api.with(ListenDrops, 50)], &["api backlog -"]);
}

#[test]
fn a_thread_that_always_ran_flat_out_hides_no_lock() {
    let api = |waiting, ms| workload("api").flat_out().owing(waits(waiting, ms));
    check(&[api(0.1, 1)], &[api(8.0, 80).with_threads(7.0, 1.0)], &["api own_lock -"]);
    check(&[api(0.1, 1)], &[api(8.0, 80)], &["api saturated -"]);
}

#[test]
fn callers_that_hang_are_harm_though_the_past_has_no_time_of_a_reply() {
    let locked = |ms| [workload("api").owing(waits(30.0, ms)).with_threads(29.0, 1.0)];
    check(&[workload("api")], &locked(3000), &["api own_lock -"]);
    check(&[workload("api")], &locked(200), &[]);
    check(&[workload("api")], &[calling_the_db(7.0, 3000)], &["api dependency 10.0.3.7:5432"]);
}

#[test]
fn a_callees_cause_does_not_depend_on_who_asked_first() {
    let waiting = |own, other| workload(own).owing(waits(4.0, 50)).awaiting(other, waits(4.0, 50));
    let now = [waiting("a", "b").throttled(), waiting("b", "a"), waiting("c", "b")];
    check(&[], &now, &["a quota -", "b dependency a", "c dependency b"]);
}

#[test]
fn the_containers_of_a_pod_are_not_each_others_callers_and_their_threads_do_not_add_up() {
    let busy = |name, cpus| {
        let mut container = workload(name).with(CpuNs, ns(cpus)).owing(waits(4.0, 50));
        container.0.details.tasks_mut().busiest_thread_ns = ns(cpus);
        container
    };
    let containers = [busy("app", 0.5), busy("proxy", 0.4).awaiting("app", waits(4.0, 50))];
    let mut pod = Candidate::of(&containers[0].0.workload);
    pod.members.insert(containers[1].0.workload.key.clone());
    let evidence = Evidence::gather(&pod, &[window(0, &containers)]);
    assert_eq!((evidence.callers(), evidence.tasks.busiest_thread_ns), (4.0, ns(0.5)));
}

#[test]
fn a_peer_that_has_gone_silent_is_a_guess_for_those_who_ask() {
    let held = Waits { held_ns: ns(4.0), ..Waits::default() };
    let now = [workload("api").owing(idle(waits(7.0, 900))).awaiting(DB, held)];
    let asked = |past: Load| {
        let mut usual = Usual::default();
        (0..6).for_each(|at| usual.learn(&window(at, std::slice::from_ref(&past))));
        let intervals = [window(6, &now)];
        let judged =
            judge::Judge::new(&intervals, &usual, 0).subject(Candidate::of(&now[0].0.workload));
        judged.causes.first().map(|cause| (cause.peer().unwrap().to_string(), cause.is_guess))
    };
    assert_eq!(asked(calling_the_db(0.1, 2)), Some((DB.to_owned(), true)));
    assert_eq!(asked(workload("api").owing(waits(0.1, 2)).awaiting(DB, held)), None);
    check(&[calling_the_db(0.1, 2)], &now, &[]);
}

#[test]
fn an_idle_loop_that_one_pass_caught_awake_has_no_lock() {
    let polls = Waits { idle_ns: ns(18.8), ..waits(19.0, 1600) };
    let push = workload("push").owing(polls).with_threads(0.15, 0.0);
    let push = push.change(|replies| replies.threads_seen_ns = ns(0.02));
    check(&[workload("push")], std::slice::from_ref(&push), &[]);
    check(&[], &[push], &[]);
}
