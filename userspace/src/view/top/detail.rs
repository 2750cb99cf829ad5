//! One workload: its past, its waits, who delays it and whom it delays.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Interval, Key, LossKind, Process, RelationKind, Row, Usage, Workload};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Sparkline};

use super::App;
use super::columns::{TopColumn, losses};
use super::list::shortened;
use super::sparklines::Step;
use crate::view::figures::{bar, count, duration, is_partial, percent};
use crate::view::resources;

pub const TOP_DOWN: [&str; 4] = ["retiring", "bad_speculation", "frontend_bound", "backend_bound"];

/// The room for one phrase about a resource, with its comma. Nearly every phrase fits in it.
const PHRASE_WIDTH: u16 = 26;

/// The room for the figure after a bar, such as `2.53ms`, with a space before it.
const FIGURE_WIDTH: usize = 7;

/// A sparkline takes whole numbers, so its values are multiplied by this to keep their decimals.
const SPARKLINE_SCALE: f32 = 1000.0;

struct Bar {
    label: String,
    /// How much of the bar to fill.
    share: f64,
    figure: String,
}

pub fn draw(app: &App, workload: &Arc<Workload>, screen: &mut Frame<'_>, area: Rect) {
    let interval = &app.interval;
    let inactive = Row::new(workload.clone(), interval.span, Usage::default());
    let row = app.row_of(&workload.key).unwrap_or(&inactive);
    let resource_lines = resource_lines(row, area.width);
    let resources_height = section_height(resource_lines.len()).min(area.height / 3);
    let heights = [Length(2), Length(4), Fill(1), Length(resources_height)];
    let [heading, past, middle, bottom] = Layout::vertical(heights).areas(area);
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).spacing(2).areas(middle);

    screen.render_widget(Paragraph::new(resource_lines).block(section("Resources")), bottom);
    draw_heading(workload, screen, heading);
    draw_past(app, &workload.key, screen, past);
    draw_waits_and_top_down(interval, row, screen, left);
    draw_delays_and_processes(interval, row, screen, right);
}

fn resource_lines(row: &Row, width: u16) -> Vec<Line<'static>> {
    let phrases_in_line = usize::from(width / PHRASE_WIDTH).max(1);
    let phrases = resources::phrases(row, 1);
    phrases.chunks(phrases_in_line).map(|line| Line::from(line.join(", "))).collect()
}

fn draw_heading(workload: &Workload, screen: &mut Frame<'_>, area: Rect) {
    let name = escape_controls(&workload.title()).into_owned();
    let kind = format!("  {}", escape_controls(&workload.kind));
    let title = Line::from_iter([name.bold(), kind.into()]);
    let path = shortened(escape_controls(&workload.id()).into_owned(), area.width.into());
    screen.render_widget(Text::from_iter([title, Line::from(path).dim()]), area);
}

fn draw_past(app: &App, key: &Key, screen: &mut Frame<'_>, area: Rect) {
    type Series = (&'static str, Color, fn(&Step) -> f32);
    let mut series: Vec<Series> = vec![
        ("CPU%", Color::Green, |step| step.cpu_percent),
        ("WAIT%", Color::Yellow, |step| step.wait_percent),
    ];
    if app.columns.contains(&TopColumn::Stall) {
        series.push(("STALL%", Color::Red, |step| step.stall_percent));
    }
    if app.columns.contains(&TopColumn::Ipc) {
        series.push(("IPC", Color::Cyan, |step| step.ipc));
    }
    let areas = Layout::horizontal(series.iter().map(|_| Fill(1))).spacing(2).split(area);
    for ((name, colour, value_of), area) in series.into_iter().zip(areas.iter()) {
        let steps = app.sparklines.last(key, area.width.into());
        let values: Vec<_> = steps.iter().map(value_of).collect();
        let peak = values.iter().copied().fold(0.0, f32::max);
        let now = match values.last() {
            Some(now) if !now.is_nan() => format!("{now:.1}"),
            _ => "-".to_owned(),
        };
        let heights = values.iter().map(|value| (value * SPARKLINE_SCALE) as u64);
        let block = section(&format!("{name} {now}, peak {peak:.1}"));
        screen.render_widget(Sparkline::default().data(heights).fg(colour).block(block), *area);
    }
}

fn draw_waits_and_top_down(interval: &Interval, row: &Row, screen: &mut Frame<'_>, area: Rect) {
    let mut top_down = Vec::new();
    for name in TOP_DOWN {
        if let Some(share) = row.metric_named(&interval.schema, name) {
            top_down.push(Bar { label: name.to_owned(), share, figure: percent(share) });
        }
    }
    let heights = [Fill(1), Length(section_height(top_down.len()))];
    let [waits_area, top_down_area] = Layout::vertical(heights).areas(area);
    let histogram = histogram(interval, row, waits_area.height.saturating_sub(1).into());
    let title = match row.usage.wait_coverage() {
        Some(share) if is_partial(share) => format!("Waits by length, {} sampled", percent(share)),
        _ => "Waits by length".to_owned(),
    };
    draw_bars(screen, waits_area, &title, Color::Yellow, histogram);
    draw_bars(screen, top_down_area, "Top-down", Color::Green, top_down);
}

fn draw_delays_and_processes(interval: &Interval, row: &Row, screen: &mut Frame<'_>, area: Rect) {
    let label_and_time = |Process { pid, comm, cpu_ns, .. }: &Process| match pid {
        Some(pid) => (format!("{comm} {pid}"), *cpu_ns),
        None => (format!("{comm} (exited)"), *cpu_ns),
    };
    let processes = time_bars(row.details.processes.iter().map(label_and_time).collect());
    let culprits = time_bars(losses(row));
    let victims = time_bars(victims(interval, &row.workload.key));
    let processes_height = section_height(processes.len()).min(area.height / 3);
    let heights = [Fill(1), Fill(1), Length(processes_height)];
    let [culprits_area, victims_area, processes_area] = Layout::vertical(heights).areas(area);
    draw_bars(screen, processes_area, "Processes", Color::Green, processes);
    draw_bars(screen, culprits_area, "Who delays it", Color::Red, culprits);
    draw_bars(screen, victims_area, "Whom it delays", Color::Magenta, victims);
}

fn draw_bars(screen: &mut Frame<'_>, area: Rect, title: &str, colour: Color, bars: Vec<Bar>) {
    let label_and_bar_width = usize::from(area.width).saturating_sub(FIGURE_WIDTH + 1);
    let label_lengths = bars.iter().map(|bar| escape_controls(&bar.label).chars().count());
    // The bars keep at least a third of the room.
    let label_width = label_lengths.max().unwrap_or(0).min(label_and_bar_width * 2 / 3);
    let line = |Bar { label, share, figure }: Bar| {
        let label = shortened(escape_controls(&label).into_owned(), label_width);
        Line::from_iter([
            format!("{label:<label_width$} ").into(),
            bar(share, label_and_bar_width - label_width).fg(colour),
            format!("{figure:>FIGURE_WIDTH$}").into(),
        ])
    };
    let mut lines: Vec<_> = bars.into_iter().take(area.height.into()).map(line).collect();
    if lines.is_empty() {
        lines.push("none in this interval".dim().into());
    }
    screen.render_widget(Paragraph::new(lines).block(section(title)), area);
}

fn section(title: &str) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Color::DarkGray)
        .title(format!("{title} ").reset().bold())
}

/// The height of a section with its title. A section that has no lines takes no room.
fn section_height(lines: usize) -> u16 {
    if lines == 0 { 0 } else { 1 + lines as u16 }
}

/// Makes a bar for each labelled time, filled by its share of their sum.
fn time_bars(parts: Vec<(String, u64)>) -> Vec<Bar> {
    let total_ns: f64 = parts.iter().map(|(_, ns)| *ns as f64).sum();
    let to_bar =
        |(label, ns)| Bar { label, share: ns as f64 / total_ns.max(1.0), figure: duration(ns) };
    parts.into_iter().map(to_bar).collect()
}

/// The title of each workload that lost time to `culprit`, and that time, the longest first.
fn victims(interval: &Interval, culprit: &Key) -> Vec<(String, u64)> {
    let mut victims = Vec::new();
    for row in &interval.rows {
        if let Some(ns) = ns_lost_to(row, culprit) {
            victims.push((row.workload.title(), ns));
        }
    }
    victims.sort_by_key(|(_, ns)| Reverse(*ns));
    victims
}

/// This is `None` if the row blames `culprit` for nothing.
fn ns_lost_to(row: &Row, culprit: &Key) -> Option<u64> {
    let waits = row.culprits.iter().map(|wait| (&wait.workload, wait.wait_ns));
    let slowdowns = row.details.slowdowns().map(|slowdown| (&slowdown.workload, slowdown.ns));
    let stalls = row
        .details
        .relations
        .iter()
        .filter(|relation| !matches!(relation.kind, RelationKind::Wakeup | RelationKind::Call))
        .map(|relation| (&relation.workload, relation.ns));
    let losses = waits.chain(slowdowns).chain(stalls).chain(row.culprits_of(LossKind::Reply));
    losses
        .filter(|(blamed, _)| blamed.key == *culprit)
        .map(|(_, ns)| ns)
        .reduce(u64::saturating_add)
}

/// Covers the range of buckets that have waits, and merges as few as will fit in `most_bars`.
fn histogram(interval: &Interval, row: &Row, most_bars: usize) -> Vec<Bar> {
    let waits = &row.usage.waits;
    let Some(first) = waits.iter().position(|count| *count != 0) else { return Vec::new() };
    let last = waits.iter().rposition(|count| *count != 0).unwrap_or(first);
    let occupied = &waits[first..=last];
    let buckets_in_bar = occupied.len().div_ceil(most_bars.max(1));
    let counts: Vec<u64> =
        occupied.chunks(buckets_in_bar).map(|merged| merged.iter().sum()).collect();
    let largest = counts.iter().copied().max().unwrap_or(1) as f64;
    let mut bars = Vec::new();
    for (index, waits) in counts.into_iter().enumerate() {
        let last_bucket = first + (index + 1) * buckets_in_bar - 1;
        let label = match interval.schema.buckets.bounds_ns().get(last_bucket) {
            Some(bound_ns) => format!("≤{:>6}", duration(*bound_ns)),
            None => " longer".to_owned(),
        };
        bars.push(Bar { label, share: waits as f64 / largest, figure: count(waits) });
    }
    bars
}
