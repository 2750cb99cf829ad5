//! Tells the requests that an idle server holds on purpose from those that it cannot answer.
//!
//! An event loop sleeps alike through a long poll, on an idle WebSocket, and while its own call to a hung
//! database is out. The last differs in that call: it began just after the request came, or it is stuck
//! for a reason that was seen.

use cgmeter_abi::CgroupId;
use foldhash::{HashMap, HashSet};

use super::memory::Memory;
use super::waits::{Call, Found, HELD_NS, Hold, Place, Wait};

/// A call that is made for a request begins within this time of it.
const LONGEST_LEAD_NS: u64 = 1_000_000_000;

/// It bounds the work. A request further up a chain stays held.
const LONGEST_CHAIN: usize = 6;

/// Decides each wait that [may be](Hold::Maybe) held. One that [may be answered](Hold::MaybeAnswered)
/// stays so, unless it turns out to be a wait.
pub fn settle(found: &mut Found<'_>, memory: &mut Memory) {
    let waits = found.requests.iter().map(|request| request.wait);
    if waits.chain(found.calls.iter().map(|call| call.wait)).all(|wait| !is_open(wait)) {
        return;
    }
    accept_calls_for_requests(found);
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

/// A call to another host is a wait if it was made for a request that has not been answered.
fn accept_calls_for_requests(found: &mut Found<'_>) {
    let open =
        found.requests.iter().filter(|request| matches!(request.wait.hold, Hold::No | Hold::Maybe));
    let ages = Ages::of(open.filter_map(|request| request.workload.zip(request.wait.age_ns)));
    for Call { workload, wait, request, .. } in &mut found.calls {
        if let (Hold::Maybe, None, Some(age_ns)) = (wait.hold, request, wait.age_ns)
            && ages.has_one_between(*workload, age_ns, age_ns + LONGEST_LEAD_NS)
        {
            wait.hold = Hold::No;
        }
    }
}

/// Accepts the requests of one more step up each chain, and returns whether there were any.
fn accept_requests_behind_calls(found: &mut Found<'_>) -> bool {
    let real = || found.calls.iter().filter(|call| call.wait.hold == Hold::No);
    let ages = Ages::of(real().filter_map(|call| Some((call.workload, call.wait.age_ns?))));
    // Requests can queue for a pool whose connections have all been stuck since before they came.
    let stuck = HashSet::from_iter(real().filter(|call| is_stuck(call)).map(|call| call.workload));
    let mut has_accepted = false;
    for request in &mut found.requests {
        let Some((workload, age_ns)) = request.workload.zip(request.wait.age_ns) else { continue };
        let has_a_call =
            |lead_ns| ages.has_one_between(workload, age_ns.saturating_sub(lead_ns), age_ns);
        let is_owed = match request.wait.hold {
            Hold::Maybe => stuck.contains(&workload) || has_a_call(LONGEST_LEAD_NS),
            // A busy server always has some call that began soon after a request which it has answered.
            Hold::MaybeAnswered => has_a_call(0),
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

/// Whether a call has waited long, and is seen to be no long poll.
fn is_stuck(Call { wait, request, .. }: &Call<'_>) -> bool {
    let is_seen = request.is_some() || matches!(wait.place, Place::Network | Place::Unread);
    is_seen && wait.age_ns >= Some(HELD_NS)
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
