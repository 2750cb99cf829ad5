//! What a read of the past lacked, in words.

use cgmeter_model::Period;
use cgmeter_store::Continuity;

use super::figures::duration;
use super::times;

/// The most periods or files to name in a note.
const NAMED: usize = 3;

pub fn notes(
    Continuity { asked, covered_ns, gaps, damaged, repeated, unreadable, .. }: &Continuity,
) -> Vec<String> {
    let mut notes = Vec::new();
    if !gaps.is_empty() {
        let is_bounded = asked.start_unix_ns != 0 && asked.end_unix_ns != Period::ALL.end_unix_ns;
        let of = is_bounded.then(|| format!(" of the {} asked for", duration(asked.ns())));
        notes.push(format!(
            "There is no data {}. This covers {}{}.",
            longest(gaps),
            duration(*covered_ns),
            of.unwrap_or_default()
        ));
    }
    if !damaged.is_empty() {
        notes.push(format!("The recording is damaged {}. That was skipped.", longest(damaged)));
    }
    if !repeated.is_empty() {
        notes.push(format!(
            "The clock was set back, so the times {} came twice.",
            longest(repeated)
        ));
    }
    notes.extend(
        unreadable
            .iter()
            .take(NAMED)
            .map(|reason| format!("A part of the recording cannot be read: {reason}.")),
    );
    notes.extend(
        (unreadable.len() > NAMED).then(|| format!("Nor can {} more.", unreadable.len() - NAMED)),
    );
    notes
}

fn longest(periods: &[Period]) -> String {
    let mut periods = periods.to_vec();
    periods.sort_by_key(|period| std::cmp::Reverse(period.ns()));
    let rest = periods.split_off(NAMED.min(periods.len()));
    periods.sort_by_key(|period| period.start_unix_ns);
    let mut parts =
        Vec::from_iter(periods.into_iter().map(|it| format!("from {}", times::period(it))));
    parts.extend((!rest.is_empty()).then(|| format!("in {} shorter stretches", rest.len())));
    super::figures::listed(parts)
}
