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
 WAITS BEHIND  the largest cause of its wait or stalls: a workload, or one of
   (itself)    its own tasks held the CPU
   (quota)     its own quota, or that of a cgroup above it
   (limit)     a limit on its memory or I/O
   (others)    workloads that are left out, or too many to name
   (unknown)   the CPU was waking from idle, or there is no sample";

/// For how many intervals a note stays above the table. After that it is in the help.
const NOTE_INTERVALS: u32 = 4;

pub fn summary(app: &App, width: u16) -> Vec<Line<'static>> {
    let interval = &app.interval;
    let mut first = vec!["cgmeter".bold()];
    if interval.span.ns() == 0 {
        first.push("  waiting for the first interval".into());
    } else {
        // What is read from elsewhere may be of any day.
        let time = if app.source.is_some() { moment } else { clock };
        first.push(
            format!("  {}, over {}", time(interval.end_unix_ns()), duration(interval.span.ns()))
                .into(),
        );
    }
    let states = [
        (app.is_travelling(), " READING "),
        (app.travel.is_in_the_past, " PAST "),
        (app.paused.is_some(), " PAUSED "),
    ];
    let state = states.into_iter().find(|(holds, _)| *holds);
    first.extend(state.into_iter().flat_map(|(_, state)| ["  ".into(), state.reversed()]));
    // A long path must not push the time off the screen.
    first.extend(
        app.source.as_ref().map(|source| format!("  at {}", escape_controls(source)).into()),
    );

    let Health { cpus, host, .. } = interval.health;
    let capacity_ns = (cpus as u64).saturating_mul(interval.span.ns());
    let of_host = |ns: u64| percent(ns as f64 / capacity_ns.max(1) as f64);
    let workloads = interval.rows.iter().filter(|row| row.workload.path().is_some()).count();
    let idle_ns = app.row_of(&Key::Idle).map_or(0, |idle| idle.usage.cpu_ns());
    let is_new = |note: &&String| app.note_ages.get(*note).is_none_or(|age| *age <= NOTE_INTERVALS);
    let old_notes = interval.health.notes.iter().filter(|note| !is_new(note)).count();
    let totals = [
        Some(format!("{cpus} CPUs, {} busy", of_host(capacity_ns.saturating_sub(idle_ns)))),
        host.map(|host| format!("{} steal", of_host(host.steal_ns))),
        host.map(|host| format!("{} interrupts", of_host(host.interrupt_ns))),
        Some(format!("{workloads} workloads")),
        (old_notes != 0).then(|| format!("notes: {old_notes} (F1)")),
    ];
    let totals: Vec<_> = totals.into_iter().flatten().filter(|_| interval.span.ns() != 0).collect();

    let mut lines = vec![Line::from(first), totals.join(", ").into()];
    lines.extend(app.error.iter().flat_map(|error| wrapped(error, width)).map(Line::red));
    lines.extend(
        app.travel.remark.iter().flat_map(|remark| wrapped(remark, width)).map(Line::yellow),
    );
    if app.mode == Mode::List || app.mode == Mode::Filtering {
        lines.extend(
            interval
                .health
                .notes
                .iter()
                .filter(is_new)
                .take(3)
                .flat_map(|note| wrapped(note, width))
                .map(Line::dim),
        );
    }
    lines
}

pub fn keys(app: &App) -> Line<'static> {
    let filter = escape_controls(&app.filter);
    let (text, keys): (_, &[_]) = match &app.mode {
        Mode::Filtering => (format!("Filter: {filter}█  "), &[("Enter", "Keep"), ("Esc", "Clear")]),
        Mode::GoingTo(text) => (
            format!("Go to (10m, 03:00, 2026-12-25 03:00): {}█  ", escape_controls(text)),
            &[("Enter", "Go"), ("Esc", "Back")],
        ),
        Mode::Help(_) => ("Press any key to go back.  ".to_owned(), &[("↑ ↓", "Scroll")]),
        _ if app.travel.is_in_the_past => (
            if filter.is_empty() { String::new() } else { format!("Filter: {filter}  ") },
            &[
                ("F1", "Help"),
                ("[ ]", "Step"),
                ("b n", "Incidents"),
                ("t", "Time"),
                ("L", "Live"),
                ("q", "Quit"),
            ],
        ),
        Mode::Detail(_) => {
            (String::new(), &[("Esc", "Back"), ("Z", "Pause"), ("F1", "Help"), ("q", "Quit")])
        }
        _ => (
            if filter.is_empty() { String::new() } else { format!("Filter: {filter}  ") },
            &[
                ("F1", "Help"),
                ("Enter", "Open"),
                ("/", "Filter"),
                ("< >", "Sort"),
                ("Z", "Pause"),
                ("[", "Past"),
                ("q", "Quit"),
            ],
        ),
    };
    let keys = keys.iter().flat_map(|(key, job)| [key.bold().cyan(), format!(" {job}  ").into()]);
    Line::from_iter(std::iter::once(Span::from(text)).chain(keys))
}

pub fn help(app: &App, width: u16) -> Text<'static> {
    let notes =
        app.interval.health.notes.iter().flat_map(|note| wrapped(note, width)).map(Line::dim);
    notes.chain(Text::from(HELP).lines).collect()
}

/// At most three lines, broken between words.
fn wrapped(text: &str, width: u16) -> impl Iterator<Item = Line<'static>> {
    let mut lines = Vec::<String>::new();
    for word in escape_controls(text).split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < width.into()) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.to_owned()),
        }
    }
    lines.into_iter().take(3).map(Line::from)
}
