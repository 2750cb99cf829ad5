//! Connections that are not accepted as fast as they come.

use cgmeter_model::{Field, seconds};

use super::Case;
use crate::thresholds::{MOST, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow};

pub fn cause(case: &Case<'_, '_>) -> Option<Cause> {
    let Evidence { total, replies, .. } = case.evidence;
    let has_a_queue = total.share(replies.unaccepted_ns) >= QUEUE_LENGTH
        && replies.unaccepted_ns as f64 >= MOST * replies.owed.ns as f64;
    (has_a_queue || overflows(case.evidence)).then(|| case.cause(Slow::Backlog))
}

/// A caller that is dropped waits unseen, and tries again only after a second. So one drop in each second
/// keeps one waiting.
pub fn overflows(Evidence { total, replies, judged_ns, .. }: &Evidence) -> bool {
    let drops = total.usage.or_zero(Field::ListenDrops) as f64;
    replies.unaccepted_ns != 0 && drops >= QUEUE_LENGTH * seconds(*judged_ns)
}
