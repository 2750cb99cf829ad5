//! Connections that are not accepted as fast as they come.

use cgmeter_model::{Field, seconds};

use super::Case;
use crate::thresholds::{MOST, QUEUE_LENGTH};
use crate::{Cause, Evidence, Slow};

pub fn cause(case: &Case<'_, '_>) -> Option<Cause> {
    let Evidence { total, replies, judged_ns, .. } = case.evidence;
    let unaccepted_ns = replies.unaccepted_ns as f64;
    let has_a_queue = unaccepted_ns >= QUEUE_LENGTH * total.span.ns() as f64
        && unaccepted_ns >= MOST * replies.owed.ns as f64;
    // A caller tries again only after a second, so one drop in each second keeps one waiting.
    let drops = total.usage.or_zero(Field::ListenDrops) as f64;
    let overflows = replies.unaccepted_ns != 0 && drops >= QUEUE_LENGTH * seconds(*judged_ns);
    (has_a_queue || overflows).then(|| case.cause(Slow::Backlog))
}
