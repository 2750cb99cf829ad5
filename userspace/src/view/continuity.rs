//! Notes on what was missing or damaged in a history or a recording.

use std::cmp::Reverse;

use cgmeter_model::Period;
use cgmeter_store::Continuity;

use super::figures::{duration, listed};
use super::times;

/// The most periods or files to name in a note.
const MOST_NAMED: usize = 3;

pub fn notes(continuity: &Continuity) -> Vec<String> {
    let Continuity { asked, covered_ns, gaps, damaged, repeated, unreadable, .. } = continuity;
    let mut notes = Vec::new();
    if !gaps.is_empty() {
        let mut covered = duration(*covered_ns);
        let is_bounded = asked.start_unix_ns != 0 && asked.end_unix_ns != Period::ALL.end_unix_ns;
        if is_bounded {
            covered += &format!(" of the {} asked for", duration(asked.ns()));
        }
        notes.push(format!("There is no data {}. This covers {covered}.", list_longest(gaps)));
    }
    if !damaged.is_empty() {
        let when = list_longest(damaged);
        notes.push(format!("The recording is damaged {when}. That was skipped."));
    }
    if !repeated.is_empty() {
        let when = list_longest(repeated);
        notes.push(format!("The clock was set back, so the times {when} came twice."));
    }
    for reason in unreadable.iter().take(MOST_NAMED) {
        notes.push(format!("A part of the recording cannot be read: {reason}."));
    }
    if unreadable.len() > MOST_NAMED {
        let more = unreadable.len() - MOST_NAMED;
        notes.push(format!("{more} more of the recording's parts cannot be read."));
    }
    notes
}

/// Names the longest periods in the order of time, and counts the others.
fn list_longest(periods: &[Period]) -> String {
    let mut longest = periods.to_vec();
    longest.sort_by_key(|period| Reverse(period.ns()));
    longest.truncate(MOST_NAMED);
    longest.sort_by_key(|period| period.start_unix_ns);
    let mut parts: Vec<_> =
        longest.into_iter().map(|period| format!("from {}", times::period(period))).collect();
    if periods.len() > MOST_NAMED {
        parts.push(format!("in {} shorter stretches", periods.len() - MOST_NAMED));
    }
    listed(parts)
}
