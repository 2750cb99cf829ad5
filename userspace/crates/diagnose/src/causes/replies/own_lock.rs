//! Threads that have taken requests, and then wait for each other.
//!
//! An idle worker sleeps just as one that waits for a lock does. The requests tell them apart: each that
//! has been read is with some thread. If too few threads run or sleep on a timer to have them all, the
//! rest are with those that wait.

use std::collections::BTreeMap;

use super::Case;
use crate::thresholds::{FULL, LEAST_WAITING, MOST, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow};

/// The time of the threads of one name.
#[derive(Default)]
struct Pool {
    waiting_ns: u64,
    working_ns: u64,
}

pub fn cause(case: &Case<'_, '_>) -> Option<Cause> {
    let Evidence { replies, total, .. } = case.evidence;
    let mut pools = BTreeMap::<&str, Pool>::new();
    for threads in &replies.threads {
        let pool = pools.entry(&threads.name).or_default();
        *if threads.is_for_another { &mut pool.waiting_ns } else { &mut pool.working_ns } +=
            threads.ns;
    }
    let taken_ns = replies.owed.at_work_ns();
    let are_all_in_hand =
        pools.values().any(|pool| pool.working_ns as f64 >= FULL * taken_ns as f64);
    let stuck = |pool: &Pool| pool.waiting_ns.min(taken_ns.saturating_sub(pool.working_ns));
    // One pass can catch an idle event loop awake, and so take all that it holds for work.
    let is_beyond_chance = |ns: &u64| total.share(*ns) >= LEAST_WAITING;
    let stuck_ns = pools.values().map(stuck).max().filter(is_beyond_chance)? as f64;
    let is_most = stuck_ns >= MOST * taken_ns as f64
        && stuck_ns >= QUEUE_LENGTH * replies.threads_seen_ns as f64;
    (is_most && !are_all_in_hand && case.is_news(case.slowness)).then(|| case.cause(Slow::OwnLock))
}
