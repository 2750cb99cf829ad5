//! Tells the requests that an idle server holds on purpose from those that it cannot answer.
//!
//! An event loop sleeps alike through a long poll, on an idle WebSocket, and while its own call to a hung
//! database is out. The last differs in that call: it began just after the request came, or it is stuck
//! for a reason that was seen.

use cgmeter_abi::CgroupId;
use foldhash::{HashMap, HashSet};

use super::memory::Memory;
use super::waits::{Call, Found, Hold, Wait};

/// A call that is made for a request begins within this time of it.
const LONGEST_LEAD_NS: u64 = 1_000_000_000;

/// Only a call that is this old is remembered. Few callers give up sooner.
const LONG_CALL_NS: u64 = 250_000_000;

/// One long poll can have begun just after some request by chance.
const LEAST_ABANDONED: usize = 2;

/// It bounds the work. A request further up a chain stays held.
const LONGEST_CHAIN: usize = 6;

/// Decides each wait that [may be](Hold::Maybe) held. One that [may be answered](Hold::MaybeAnswered)
/// stays so, unless it turns out to be a wait.
pub fn settle(found: &mut Found<'_>, memory: &mut Memory) {
    accept_calls_for_requests(found, memory);
    let waits = found.requests.iter().map(|request| request.wait);
    if waits.chain(found.calls.iter().map(|call| call.wait)).all(|wait| !is_open(wait)) {
        return;
    }
    accept_requests_behind_untimed_calls(found);
    for _ in 0..LONGEST_CHAIN {
        if !accept_requests_behind_calls(found) {
            break;
        }
    }
    for request in found.requests.iter_mut().filter(|request| request.wait.hold == Hold::Maybe) {
        request.wait.hold = Hold::Yes;
        memory.of(request.end).is_held = true;
    }
    for call in found.calls.iter_mut().filter(|call| call.wait.hold == Hold::Maybe) {
        call.wait.hold = Hold::Yes;
        memory.of(call.end).is_held = true;
    }
}

fn is_open(wait: Wait) -> bool {
    matches!(wait.hold, Hold::Maybe | Hold::MaybeAnswered)
}

/// A call that keeps no times cannot be matched by its start. Each accounts for one request, once all
/// that are surely owed have theirs.
fn accept_requests_behind_untimed_calls(found: &mut Found<'_>) {
    let mut spare_calls = HashMap::<CgroupId, usize>::default();
    for call in found.calls.iter().filter(|call| call.wait.age_ns.is_none() && call.peer.is_some())
    {
        *spare_calls.entry(call.workload).or_default() += 1;
    }
    let mut requests = Vec::from_iter(found.requests.iter_mut().filter(|request| {
        request.wait.hold != Hold::Yes
            && request.workload.is_some_and(|own| spare_calls.contains_key(&own))
    }));
    requests.sort_by_key(|request| (is_open(request.wait), request.wait.age_ns));
    for request in requests {
        let spare = request.workload.and_then(|own| spare_calls.get_mut(&own));
        if let Some(spare) = spare.filter(|spare| **spare != 0) {
            *spare -= 1;
            request.wait.hold = Hold::No;
        }
    }
}

/// A long call to another host is a wait if it was made for a request. It stays one when that caller gives
/// up, since it still takes a place in a pool.
fn accept_calls_for_requests(found: &mut Found<'_>, memory: &mut Memory) {
    let is_long =
        |call: &&mut Call<'_>| call.request.is_none() && call.wait.age_ns >= Some(LONG_CALL_NS);
    let calls = Vec::from_iter(found.calls.iter_mut().filter(is_long));
    if calls.is_empty() {
        return;
    }
    let open = found.requests.iter().filter(|request| request.wait.hold != Hold::Yes);
    let (maybe_answered, unanswered): (Vec<_>, Vec<_>) =
        open.partition(|request| request.wait.hold == Hold::MaybeAnswered);
    let [maybe_answered, unanswered] = [maybe_answered, unanswered].map(|requests| {
        Ages::of(requests.iter().filter_map(|request| request.workload.zip(request.wait.age_ns)))
    });
    let mut abandoned = HashMap::<CgroupId, Vec<_>>::default();
    for call in calls {
        let (workload, age_ns) = (call.workload, call.wait.age_ns.unwrap_or_default());
        let follows =
            |ages: &Ages, lead_ns| ages.has_one_between(workload, age_ns, age_ns + lead_ns);
        let sent = Some(call.end.tcp.segments_sent);
        let known = memory.of(call.end);
        if !known.is_held && (follows(&unanswered, 0) || follows(&maybe_answered, 0)) {
            known.sent_for_a_request = sent;
        }
        if call.wait.hold != Hold::Yes && follows(&unanswered, LONGEST_LEAD_NS) {
            call.wait.hold = Hold::No;
        } else if known.sent_for_a_request == sent && !follows(&maybe_answered, 0) {
            abandoned.entry(workload).or_default().push(call);
        }
    }
    for call in abandoned.into_values().filter(|calls| calls.len() >= LEAST_ABANDONED).flatten() {
        call.wait.hold = Hold::No;
        call.is_abandoned = true;
    }
}

/// Accepts the requests of one more step up each chain, and returns whether there were any.
fn accept_requests_behind_calls(found: &mut Found<'_>) -> bool {
    let real = || found.calls.iter().filter(|call| call.wait.hold == Hold::No);
    let ages = Ages::of(real().filter_map(|call| Some((call.workload, call.wait.age_ns?))));
    // Requests can queue for a pool whose connections have all been stuck since before they came.
    let stuck = HashSet::from_iter(real().filter(|call| call.is_stuck()).map(|call| call.workload));
    let is_hung = |call: &&Call<'_>| call.is_abandoned && call.is_stuck();
    let hung = HashSet::from_iter(real().filter(is_hung).map(|call| call.workload));
    let mut has_accepted = false;
    for request in &mut found.requests {
        let Some((workload, age_ns)) = request.workload.zip(request.wait.age_ns) else { continue };
        let has_a_call =
            |lead_ns| ages.has_one_between(workload, age_ns.saturating_sub(lead_ns), age_ns);
        let is_owed = match request.wait.hold {
            Hold::Maybe => stuck.contains(&workload) || has_a_call(LONGEST_LEAD_NS),
            // A busy server always has some call that began soon after a request which it has answered.
            Hold::MaybeAnswered => hung.contains(&workload) || has_a_call(0),
            Hold::No | Hold::Yes => false,
        };
        if is_owed {
            request.wait.hold = Hold::No;
            has_accepted = true;
        }
    }
    for call in &mut found.calls {
        if let Some(at) = call.request {
            call.wait.hold = found.requests[at].wait.hold;
        }
    }
    has_accepted
}

/// The ages of some waits of each workload, in order.
struct Ages(HashMap<CgroupId, Vec<u64>>);

impl Ages {
    fn of(waits: impl Iterator<Item = (CgroupId, u64)>) -> Self {
        let mut ages = HashMap::<_, Vec<_>>::default();
        for (workload, age_ns) in waits {
            ages.entry(workload).or_default().push(age_ns);
        }
        ages.values_mut().for_each(|ages_ns| ages_ns.sort_unstable());
        Self(ages)
    }

    /// The ages are read at different moments of a pass, so each bound has some slack.
    fn has_one_between(&self, workload: CgroupId, least_ns: u64, most_ns: u64) -> bool {
        const SLACK_NS: u64 = 20_000_000;
        let ages_ns = self.0.get(&workload).map_or(&[][..], Vec::as_slice);
        let first = ages_ns.partition_point(|age_ns| age_ns + SLACK_NS < least_ns);
        ages_ns.get(first).is_some_and(|age_ns| *age_ns <= most_ns + SLACK_NS)
    }
}
