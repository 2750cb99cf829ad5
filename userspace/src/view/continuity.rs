//! Notes on what was missing or damaged in a history or a recording.

use std::cmp::Reverse;

use cgmeter_model::{Period, TimeAxis};
use cgmeter_store::{ClockStep, Continuity, HostExtent};

use super::figures::{duration, listed};
use super::times;

/// The most periods, steps, hosts or files to describe in a note.
const MOST_NAMED: usize = 3;

/// Beyond those, this many files are given by their names alone.
const MOST_LISTED_FILES: usize = 100;

/// The times that were read.
pub fn when(continuity: &Continuity) -> String {
    let read = continuity.read.unwrap_or_default();
    let stretches = continuity.stretches.iter().filter(|stretch| stretch.overlaps(read));
    times::axis(&TimeAxis::new(stretches.map(|stretch| stretch.intersection(read)).collect()))
}

pub fn notes(continuity: &Continuity) -> Vec<String> {
    let Continuity { asked, covered_ns, gaps, damaged, unreadable, .. } = continuity;
    let mut notes = Vec::from_iter(hosts_note(continuity));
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
    notes.extend(clock_notes(continuity));
    for reason in unreadable.iter().take(MOST_NAMED) {
        notes.push(format!("A part of the recording cannot be read: {reason}."));
    }
    if unreadable.len() > MOST_NAMED {
        let more = unreadable.len() - MOST_NAMED;
        // A reason starts with the name of its file.
        let names =
            unreadable.iter().skip(MOST_NAMED).filter_map(|reason| reason.split(": ").next());
        let names = list_first(names.map(str::to_owned).collect(), MOST_LISTED_FILES);
        notes.push(format!("{more} more of the recording's parts cannot be read: {names}."));
    }
    notes
}

fn hosts_note(Continuity { host, other_hosts, .. }: &Continuity) -> Option<String> {
    let host = host.as_ref().filter(|_| !other_hosts.is_empty())?;
    let described = other_hosts.iter().rev().map(|HostExtent { name, stretches }| {
        let when = times::axis(&TimeAxis::new(stretches.clone()));
        format!("{} ({when})", name.as_deref().unwrap_or_default())
    });
    let others = list_first(described.collect(), MOST_NAMED);
    Some(format!(
        "The recording is of more than one host. This is about {host}, and leaves out {others}. To \
         read another, ask for a time that only it has, or give its files a folder of their own."
    ))
}

fn clock_notes(Continuity { steps, repeated, .. }: &Continuity) -> Vec<String> {
    let describe = |steps: Vec<&ClockStep>| {
        let described = steps.iter().map(|ClockStep { from_unix_ns, to_unix_ns }| {
            format!("from {} to {}", times::moment(*from_unix_ns), times::moment(*to_unix_ns))
        });
        list_first(described.collect(), MOST_NAMED)
    };
    let (forward, back): (Vec<_>, Vec<_>) =
        steps.iter().partition(|step| step.to_unix_ns > step.from_unix_ns);
    let mut notes = Vec::new();
    if !forward.is_empty() {
        notes.push(format!(
            "The clock jumped {}: it was set, or the host was suspended.",
            describe(forward)
        ));
    }
    if !repeated.is_empty() {
        let when = list_longest(repeated);
        notes.push(format!("The clock was set back, so the times {when} came twice."));
    } else if !back.is_empty() {
        notes.push(format!("The clock was set back {}.", describe(back)));
    }
    notes
}

fn list_first(mut items: Vec<String>, most: usize) -> String {
    if items.len() > most {
        let more = items.split_off(most).len();
        items.push(format!("{more} more"));
    }
    listed(items)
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
