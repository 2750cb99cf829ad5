//! One workload: its past, its waits, who delays it and whom it delays.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Interval, Key, Process, RelationKind, Row, Usage, Workload};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Sparkline};

use super::App;
use super::columns::losses;
use super::list::shortened;
use super::sparklines::Step;
use crate::view::figures::{self, bar, count, duration, percent};

pub const TOP_DOWN: [&str; 4] = ["retiring", "bad_speculation", "frontend_bound", "backend_bound"];

pub fn draw(app: &App, workload: &Arc<Workload>, screen: &mut ratatui::Frame<'_>, area: Rect) {
    let interval = &app.interval;
    let inactive = Row::new(workload.clone(), interval.span, Usage::default());
    let row = app.row_of(&workload.key).unwrap_or(&inactive);
    let resources = figures::resources(&row.usage);
    let resources = resources.chunks(usize::from(area.width / 26).max(1));
    let resources = Vec::from_iter(resources.map(|line| Line::from(line.join(", "))));
    let resources_height = if resources.is_empty() { 0 } else { 1 + resources.len() as u16 };
    let heights = [Length(2), Length(4), Fill(1), Length(resources_height.min(area.height / 3))];
    let [heading, past, rest, bottom] = Layout::vertical(heights).areas(area);
    screen.render_widget(Paragraph::new(resources).block(section("Resources".to_owned())), bottom);
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).spacing(2).areas(rest);

    let kind = format!("  {}", escape_controls(&workload.kind));
    let title =
        Line::from_iter([escape_controls(&workload.title()).into_owned().bold(), kind.into()]);
    let path = shortened(escape_controls(&workload.id()).into_owned(), area.width.into());
    screen.render_widget(Text::from_iter([title, Line::from(path).dim()]), heading);
    draw_past(app, &workload.key, screen, past);

    let shares =
        TOP_DOWN.map(|name| Some((name.to_owned(), row.metric_named(&interval.schema, name)?)));
    let top_down: Vec<_> =
        shares.into_iter().flatten().map(|(name, share)| (name, share, percent(share))).collect();
    let top_down_height = if top_down.is_empty() { 0 } else { 1 + top_down.len() as u16 };
    let [waits, slots] = Layout::vertical([Fill(1), Length(top_down_height)]).areas(left);
    let histogram = histogram(interval, row, waits.height.saturating_sub(1).into());
    let title = match row.usage.wait_coverage().filter(|share| figures::is_partial(*share)) {
        Some(share) => format!("Waits by length, {} sampled", percent(share)),
        None => "Waits by length".to_owned(),
    };
    draw_bars(screen, waits, &title, Color::Yellow, histogram);
    draw_bars(screen, slots, "Top-down", Color::Green, top_down);

    let processes = &row.details.processes;
    let processes_height = if processes.is_empty() { 0 } else { 1 + processes.len() as u16 };
    let heights = [Fill(1), Fill(1), Length(processes_height.min(right.height / 3))];
    let [delays_it, it_delays, busiest] = Layout::vertical(heights).areas(right);
    let process = |Process { pid, comm, cpu_ns, .. }: &Process| {
        (format!("{comm} {}", pid.map_or("(exited)".to_owned(), |pid| pid.to_string())), *cpu_ns)
    };
    draw_bars(
        screen,
        busiest,
        "Processes",
        Color::Green,
        timed(processes.iter().map(process).collect()),
    );
    draw_bars(screen, delays_it, "Who delays it", Color::Red, timed(losses(row)));
    draw_bars(
        screen,
        it_delays,
        "Whom it delays",
        Color::Magenta,
        timed(victims(interval, &workload.key)),
    );
}

fn draw_past(app: &App, key: &Key, screen: &mut ratatui::Frame<'_>, area: Rect) {
    type Series = (&'static str, Color, fn(&Step) -> f32);
    let mut all: Vec<Series> = vec![
        ("CPU%", Color::Green, |step| step.cpu_percent),
        ("WAIT%", Color::Yellow, |step| step.wait_percent),
    ];
    if app.columns.contains(&super::TopColumn::Stall) {
        all.push(("STALL%", Color::Red, |step| step.stall_percent));
    }
    if app.columns.contains(&super::TopColumn::Ipc) {
        all.push(("IPC", Color::Cyan, |step| step.ipc));
    }
    let areas = Layout::horizontal(all.iter().map(|_| Fill(1))).spacing(2).split(area);
    for ((name, colour, value), area) in all.into_iter().zip(areas.iter()) {
        let values: Vec<_> =
            app.sparklines.last(key, area.width.into()).iter().map(value).collect();
        let peak = values.iter().copied().fold(0.0, f32::max);
        let now = values
            .last()
            .filter(|now| !now.is_nan())
            .map_or("-".to_owned(), |now| format!("{now:.1}"));
        let sparkline =
            Sparkline::default().data(values.iter().map(|value| (value * 1000.0) as u64));
        screen.render_widget(
            sparkline.fg(colour).block(section(format!("{name} {now}, peak {peak:.1}"))),
            *area,
        );
    }
}

/// A label, the share of the bar to fill, and the figure.
type Bar = (String, f64, String);

fn draw_bars(
    screen: &mut ratatui::Frame<'_>,
    area: Rect,
    title: &str,
    colour: Color,
    bars: Vec<Bar>,
) {
    const FIGURE: usize = 7;
    let room = usize::from(area.width).saturating_sub(FIGURE + 1);
    let longest =
        bars.iter().map(|(label, ..)| escape_controls(label).chars().count()).max().unwrap_or(0);
    let labels = longest.min(room * 2 / 3);
    let line = |(label, share, figure): Bar| {
        let label = shortened(escape_controls(&label).into_owned(), labels);
        let parts = [
            format!("{label:<labels$} ").into(),
            bar(share, room - labels).fg(colour),
            format!("{figure:>FIGURE$}").into(),
        ];
        Line::from_iter(parts)
    };
    let mut lines: Vec<_> = bars.into_iter().take(area.height.into()).map(line).collect();
    if lines.is_empty() {
        lines.push("none in this interval".dim().into());
    }
    screen.render_widget(Paragraph::new(lines).block(section(title.to_owned())), area);
}

fn section(title: String) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Color::DarkGray)
        .title((title + " ").reset().bold())
}

fn timed(parts: Vec<(String, u64)>) -> Vec<Bar> {
    let all_ns: f64 = parts.iter().map(|(_, ns)| *ns as f64).sum();
    parts.into_iter().map(|(name, ns)| (name, ns as f64 / all_ns.max(1.0), duration(ns))).collect()
}

fn victims(interval: &Interval, key: &Key) -> Vec<(String, u64)> {
    let delayed = |victim: &Row| {
        let slowed = victim.details.slowdowns().map(|it| (&it.workload, it.ns));
        let waits = victim.culprits.iter().map(|it| (&it.workload, it.wait_ns)).chain(slowed);
        let stalls = victim.details.relations.iter().filter(|it| it.kind != RelationKind::Wakeup);
        let parts =
            waits.chain(stalls.map(|it| (&it.workload, it.ns))).filter(|it| it.0.key == *key);
        Some((victim.workload.title(), parts.map(|(_, ns)| ns).reduce(u64::saturating_add)?))
    };
    let mut victims: Vec<_> = interval.rows.iter().filter_map(delayed).collect();
    victims.sort_by_key(|(_, ns)| Reverse(*ns));
    victims
}

/// The occupied range of buckets, merged as little as will fit in `rows`.
fn histogram(interval: &Interval, row: &Row, rows: usize) -> Vec<Bar> {
    let buckets = || row.usage.waits.iter().copied().enumerate().filter(|(_, waits)| *waits != 0);
    let Some((first, last)) = buckets().map(|it| it.0).min().zip(buckets().map(|it| it.0).max())
    else {
        return Vec::new();
    };
    let width = (last + 1 - first).div_ceil(rows.max(1));
    let mut counts = vec![0_u64; (last - first) / width + 1];
    buckets().for_each(|(bucket, waits)| counts[(bucket - first) / width] += waits);
    let most = counts.iter().copied().max().unwrap_or(1) as f64;
    let label =
        |row: usize| match interval.schema.buckets.bounds_ns().get(first + (row + 1) * width - 1) {
            Some(bound_ns) => format!("≤{:>6}", duration(*bound_ns)),
            None => " longer".to_owned(),
        };
    counts
        .into_iter()
        .enumerate()
        .map(|(row, waits)| (label(row), waits as f64 / most, count(waits)))
        .collect()
}
