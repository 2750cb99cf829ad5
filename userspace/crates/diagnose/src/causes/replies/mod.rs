//! Starts from the replies that a workload owes, and finds what accounts for them. For a workload with
//! no callers, it starts from those that it waits for.
//!
//! Slow replies alone prove little, since some services are slow by nature. So what was seen to go wrong,
//! such as a full queue, needs no past, and the rest needs a rise above it.

mod backlog;
mod network;
mod own_lock;
mod peers;
mod saturation;

use std::collections::BTreeSet;

use cgmeter_model::Key;

use crate::judge::Judge;
use crate::slowness::{Slowness, UsualWaits, reply_ns};
use crate::thresholds::{COSTLY, HUNG_REPLY_NS, LEAST_EXPLAINED, LEAST_LOSS, MOST, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow, Verdict};

/// One workload's replies, as each kind of cause is asked about them.
struct Case<'a, 'window> {
    judge: &'a Judge<'window>,
    evidence: &'a Evidence,
    /// That of the replies which it owes.
    slowness: Slowness,
    usual: UsualWaits,
    /// The workload, and those that wait for it.
    chain: &'a BTreeSet<Key>,
}

/// How slow the replies are that a workload owes.
pub fn slowness(judge: &Judge<'_>, evidence: &Evidence) -> Slowness {
    Slowness::of(evidence, &evidence.replies.owed, &usual_owed(judge, evidence))
}

fn usual_owed(judge: &Judge<'_>, evidence: &Evidence) -> UsualWaits {
    UsualWaits::of_owed(judge.usual.of(&evidence.most_harmed).as_ref())
}

/// `found` are the causes that the scheduler has shown.
pub fn cause(
    judge: &Judge<'_>,
    evidence: &Evidence,
    found: &[Cause],
    chain: &BTreeSet<Key>,
) -> Option<Cause> {
    if evidence.replies.owed.ns == 0 && evidence.replies.awaited.is_empty() {
        return None;
    }
    let usual = usual_owed(judge, evidence);
    let slowness = Slowness::of(evidence, &evidence.replies.owed, &usual);
    let case = Case { judge, evidence, slowness, usual, chain };
    if case.slowness == Slowness::NotSlow && !backlog::overflows(evidence) {
        // What a side thread waits for harms nobody, as long as the callers are served.
        return if serves_callers(evidence) { None } else { peers::awaited_by_itself(&case) };
    }
    let cause = network::on_the_way_to_callers(&case)
        .or_else(|| peers::awaited_for_callers(&case))
        .or_else(|| within(&case, found))
        .or_else(|| peers::gone_silent(&case))?;
    Some(Cause { is_standing: cause.is_standing || case.slowness == Slowness::Usual, ..cause })
}

/// Whether some connection that it accepted was in use for a good part of the time.
fn serves_callers(evidence: &Evidence) -> bool {
    evidence.total.share(evidence.replies.owed.reply.seen_ns) >= COSTLY
}

/// A cause within the workload. Each of these also follows from being held back, so it is given only if
/// nothing that held the workload back accounts for the replies.
fn within(case: &Case<'_, '_>, found: &[Cause]) -> Option<Cause> {
    let total = &case.evidence.total;
    let lost_ns = |of: &dyn Fn(&&Cause) -> bool| -> u64 {
        found.iter().filter(of).map(|cause| cause.lost_ns).sum()
    };
    let is_stopped = found.iter().any(|cause| super::is_fatal(cause, case.evidence));
    let taken_ns = lost_ns(&|cause| !cause.is_own_doing());
    if is_stopped || total.share(taken_ns) >= COSTLY {
        return None;
    }
    if let Some(cause) = saturation::cause(case, taken_ns) {
        return Some(cause);
    }
    let all_lost_ns = lost_ns(&|_| true);
    let is_accounted_for = all_lost_ns != 0
        && (total.share(all_lost_ns) >= COSTLY
            || all_lost_ns as f64 >= LEAST_EXPLAINED * work_ns(case.evidence) as f64);
    if is_accounted_for {
        return None;
    }
    own_lock::cause(case).or_else(|| backlog::cause(case)).or_else(|| unexplained(case))
}

/// The time that the work on its requests took. A queue multiplies a delay, so the queue is left out. A
/// busy event loop keeps its queue among the requests that it has read, and its work is its CPU time.
fn work_ns(Evidence { total, tasks, replies, .. }: &Evidence) -> u64 {
    let at_work_ns = replies.owed.at_work_ns();
    let has_a_busy_thread = total.share(tasks.busiest_thread_ns) >= MOST;
    if has_a_busy_thread { at_work_ns.min(total.usage.cpu_ns()) } else { at_work_ns }
}

/// An idle event loop may hold its requests on purpose, as it does for a long poll. A broker that does not
/// show as idle has held them before, in its quiet hours.
fn unexplained(case: &Case<'_, '_>) -> Option<Cause> {
    (case.is_slower_than_ever() && !case.is_mostly_idle()).then(|| case.cause(Slow::Unexplained))
}

impl Case<'_, '_> {
    fn cause(&self, slow: Slow) -> Cause {
        Cause::new(Verdict::Slow(slow), self.evidence.replies.owed.ns, None)
    }

    /// Whether its replies have risen, and far above even those of the slower times in its past.
    fn is_slower_than_ever(&self) -> bool {
        self.slowness == Slowness::Risen
            && self.usual.is_unlike_its_slow_times(&self.evidence.replies.owed)
    }

    fn is_mostly_idle(&self) -> bool {
        let owed = &self.evidence.replies.owed;
        owed.idle_ns as f64 >= MOST * owed.ns as f64
    }

    /// Whether waits that could be normal for this workload are to be taken as trouble. With no past at
    /// all, a person has asked, and gets the likeliest answer.
    fn is_news(&self, slowness: Slowness) -> bool {
        slowness == Slowness::Risen
            || (slowness == Slowness::Uncompared
                && (self.judge.has_only_the_present() || self.has_begun_to_hang()))
    }

    /// Whether callers queue and hang, where none used to wait. A past of few or brief connections shows
    /// that much, though not how long a reply took.
    fn has_begun_to_hang(&self) -> bool {
        self.usual.waiting.is_some_and(|waiting| waiting < LEAST_LOSS)
            && self.evidence.callers() >= QUEUE_LENGTH
            && reply_ns(&self.evidence.replies.owed) >= Some(HUNG_REPLY_NS)
    }
}
