//! What is above and below the table: the host's summary, the keys, and the help.

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Health, Key};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span, Text};

use super::{App, Mode};
use crate::view::figures::{duration, percent};
use crate::view::times::{clock, moment};

const HELP: &str = "
 ↑ ↓ PgUp PgDn Home End   choose a workload      Enter   open it; Esc goes back
 ← →                      scroll the columns     / \\ F4  filter; Esc clears
 < > F6                   sort by next column    I       reverse the order
 P W T S N                sort by CPU, wait, throttling, stalls or name
 Z p Space                pause                  q F10   quit
 [ ]  { }                 back or on: 1 interval, 5 minutes   t  go to a time
 b n                      the incident before, the next one   L  return to live

 CPU%          time on a CPU; 100 is one CPU
 IPC, MPKI     instructions per cycle; misses of the cache that the heading
               names (LLC is the last level) per thousand instructions
 WAIT%         time runnable but not running; 100 is one task always waiting
 P99           99% of single waits were shorter
 THR%          the part of WAIT% that passed under a CPU quota
 STALL%        time lost to disk, memory, the kernel, interrupts or steal
 SLOW%         the share of its running time lost to a neighbour on another CPU
 OWES, AWAITS  how many callers wait for it at a time; how many replies it awaits
 WAITS BEHIND  the largest cause of any of its waits: a workload, or one of
   (itself)    its own tasks held the CPU
   (quota)     its own quota, or that of a cgroup above it
   (limit)     a limit on its memory or I/O
   reply: X    its calls to X, if it loses little else
   (others)    workloads that are left out, or too many to name
   (unknown)   the CPU was waking from idle, or there is no sample";

/// For how many intervals a note stays above the table. After that it is in the help.
const NOTE_INTERVALS: u32 = 4;

/// More notes than this, or more lines of one message, would crowd out the table.
const MOST_NOTES: usize = 3;
const MOST_MESSAGE_LINES: usize = 3;

/// A key, and what it does.
type KeyHint = (&'static str, &'static str);

const LIST_KEYS: &[KeyHint] = &[
    ("F1", "Help"),
    ("Enter", "Open"),
    ("/", "Filter"),
    ("< >", "Sort"),
    ("Z", "Pause"),
    ("[", "Past"),
    ("q", "Quit"),
];
const PAST_KEYS: &[KeyHint] = &[
    ("F1", "Help"),
    ("[ ]", "Step"),
    ("b n", "Incidents"),
    ("t", "Time"),
    ("L", "Live"),
    ("q", "Quit"),
];
const DETAIL_KEYS: &[KeyHint] = &[("Esc", "Back"), ("Z", "Pause"), ("F1", "Help"), ("q", "Quit")];
const FILTER_KEYS: &[KeyHint] = &[("Enter", "Keep"), ("Esc", "Clear")];
const GO_TO_KEYS: &[KeyHint] = &[("Enter", "Go"), ("Esc", "Back")];
const HELP_KEYS: &[KeyHint] = &[("↑ ↓", "Scroll")];

pub fn summary(app: &App, width: u16) -> Vec<Line<'static>> {
    let mut lines = vec![title(app), host_totals(app).into()];
    if let Some(error) = &app.error {
        lines.extend(wrapped(error, width).map(Line::red));
    }
    if let Some(remark) = &app.travel.remark {
        lines.extend(wrapped(remark, width).map(Line::yellow));
    }
    if app.mode == Mode::List || app.mode == Mode::Filtering {
        let new_notes = app.interval.health.notes.iter().filter(|note| is_new(app, note));
        for note in new_notes.take(MOST_NOTES) {
            lines.extend(wrapped(note, width).map(Line::dim));
        }
    }
    lines
}

fn title(app: &App) -> Line<'static> {
    let interval = &app.interval;
    let mut spans = vec!["cgmeter".bold()];
    if interval.span.ns() == 0 {
        spans.push("  waiting for the first interval".into());
    } else {
        // An interval from an agent or a recording may be of any day, so it gets its date.
        let format_time = if app.source.is_some() { moment } else { clock };
        let end = format_time(interval.end_unix_ns());
        spans.push(format!("  {end}, over {}", duration(interval.span.ns())).into());
    }
    if let Some(badge) = badge(app) {
        spans.extend(["  ".into(), badge.reversed()]);
    }
    // The source comes last, so that a long path cannot push the time off the screen.
    if let Some(source) = &app.source {
        spans.push(format!("  at {}", escape_controls(source)).into());
    }
    Line::from(spans)
}

/// Says why the screen is not live, if it is not.
fn badge(app: &App) -> Option<&'static str> {
    if app.is_travelling() {
        Some(" READING ")
    } else if app.travel.is_in_the_past {
        Some(" PAST ")
    } else if app.is_paused {
        Some(" PAUSED ")
    } else {
        None
    }
}

fn host_totals(app: &App) -> String {
    let interval = &app.interval;
    if interval.span.ns() == 0 {
        return String::new();
    }
    let Health { cpus, host, .. } = interval.health;
    let capacity_ns = (cpus as u64).saturating_mul(interval.span.ns());
    let of_host = |ns: u64| percent(ns as f64 / capacity_ns.max(1) as f64);
    let idle_ns = app.row_of(&Key::Idle).map_or(0, |idle| idle.usage.cpu_ns());
    let busy_ns = capacity_ns.saturating_sub(idle_ns);
    let mut totals = vec![format!("{cpus} CPUs, {} busy", of_host(busy_ns))];
    if let Some(host) = host {
        totals.push(format!("{} steal", of_host(host.steal_ns)));
        totals.push(format!("{} interrupts", of_host(host.interrupt_ns)));
    }
    let workloads = interval.rows.iter().filter(|row| row.workload.path().is_some()).count();
    totals.push(format!("{workloads} workloads"));
    let old_notes = interval.health.notes.iter().filter(|note| !is_new(app, note)).count();
    if old_notes != 0 {
        totals.push(format!("notes: {old_notes} (F1)"));
    }
    totals.join(", ")
}

fn is_new(app: &App, note: &str) -> bool {
    app.note_ages.get(note).is_none_or(|age| *age <= NOTE_INTERVALS)
}

/// The bottom line has a prompt, and the keys that matter most in the present mode.
pub fn key_hints(app: &App) -> Line<'static> {
    let filter = escape_controls(&app.filter);
    let kept_filter = if filter.is_empty() { String::new() } else { format!("Filter: {filter}  ") };
    let (prompt, hints) = match &app.mode {
        Mode::Filtering => (format!("Filter: {filter}█  "), FILTER_KEYS),
        Mode::GoingTo(text) => {
            let typed = escape_controls(text);
            (format!("Go to (10m, 03:00, 2026-12-25 03:00): {typed}█  "), GO_TO_KEYS)
        }
        Mode::Help(_) => ("Press any key to go back.  ".to_owned(), HELP_KEYS),
        _ if app.travel.is_in_the_past => (kept_filter, PAST_KEYS),
        Mode::Detail(_) => (String::new(), DETAIL_KEYS),
        _ => (kept_filter, LIST_KEYS),
    };
    let mut spans = vec![Span::from(prompt)];
    for &(key, action) in hints {
        spans.extend([key.bold().cyan(), format!(" {action}  ").into()]);
    }
    Line::from(spans)
}

pub fn help(app: &App, width: u16) -> Text<'static> {
    let notes =
        app.interval.health.notes.iter().flat_map(|note| wrapped(note, width)).map(Line::dim);
    notes.chain(Text::from(HELP).lines).collect()
}

/// Breaks a message between words, and drops what is past [`MOST_MESSAGE_LINES`].
fn wrapped(text: &str, width: u16) -> impl Iterator<Item = Line<'static>> {
    let mut lines = Vec::<String>::new();
    for word in escape_controls(text).split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width.into() => *line += &format!(" {word}"),
            _ => lines.push(word.to_owned()),
        }
    }
    lines.into_iter().take(MOST_MESSAGE_LINES).map(Line::from)
}
