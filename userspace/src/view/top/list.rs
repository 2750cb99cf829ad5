//! The table of workloads. Only the rows on the screen are formatted.

use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::App;
use super::columns::{CellValue, TopColumn};

/// The least widths of the name and of the culprit, which share whatever is spare.
const NAME_WIDTH: u16 = 20;
const CULPRIT_WIDTH: u16 = 14;

pub fn draw(app: &mut App, screen: &mut ratatui::Frame<'_>, area: Rect) {
    app.page = usize::from(area.height.saturating_sub(1)).max(1);
    let lowest = (app.cursor + 1).saturating_sub(app.page);
    app.top_row =
        app.top_row.min(app.order.len().saturating_sub(app.page)).clamp(lowest, app.cursor);
    let columns = fitting(app, area.width);

    let heading = |&(column, _): &(TopColumn, u16)| {
        let arrow = if app.ascending { "▲" } else { "▼" };
        let text = column.heading(&app.interval) + if column == app.sort { arrow } else { "" };
        aligned(column, text)
    };
    let rows = app.order.iter().enumerate().skip(app.top_row).take(app.page).map(|(row, &at)| {
        let cell = |&(column, width): &(TopColumn, u16)| {
            let value = column.value(&app.interval, &app.interval.rows[at]);
            let line = aligned(column, shortened(column.format(value.as_ref()), width.into()));
            if row == app.cursor { line } else { line.style(emphasis(column, value)) }
        };
        let cells = Row::new(columns.iter().map(cell));
        if row == app.cursor { cells.reversed() } else { cells }
    });
    let table = Table::new(rows, columns.iter().map(|(_, width)| Constraint::Length(*width)));
    screen.render_widget(table.header(Row::new(columns.iter().map(heading)).bold().cyan()), area);
}

/// The name, and as many columns as fit from where the user has scrolled to.
fn fitting(app: &App, width: u16) -> Vec<(TopColumn, u16)> {
    let scrolled = app.columns.iter().take(1).chain(app.columns.iter().skip(1 + app.first_extra));
    let (mut columns, mut spare) = (Vec::new(), width.saturating_add(1));
    for &column in scrolled {
        let needed = match column {
            TopColumn::Name => NAME_WIDTH.min(width),
            TopColumn::Culprit => CULPRIT_WIDTH,
            _ => (column.heading(&app.interval).chars().count().min(40) as u16 + 1).max(6),
        };
        let Some(left) = spare.checked_sub(needed + 1) else { break };
        columns.push((column, needed));
        spare = left;
    }
    for (_, width) in columns.iter_mut().filter(|(column, _)| column.is_text()) {
        let taken = spare * 3 / 5;
        (*width, spare) = (*width + taken, spare - taken);
    }
    columns
}

fn aligned(column: TopColumn, text: String) -> Line<'static> {
    if column.is_text() { Line::from(text) } else { Line::from(text).right_aligned() }
}

/// Cuts the middle, since generated names differ at their ends.
pub fn shortened(text: String, width: usize) -> String {
    let chars: Vec<_> = text.chars().collect();
    if chars.len() <= width || width == 0 {
        return text;
    }
    let (head, tail) = (&chars[..width / 2], &chars[chars.len() - (width - 1) / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}

fn emphasis(column: TopColumn, value: Option<CellValue>) -> Style {
    match (column, value) {
        (
            TopColumn::Wait | TopColumn::Throttled | TopColumn::Stall,
            Some(CellValue::Number(25.0..)),
        ) => Color::Red.into(),
        (
            TopColumn::Wait | TopColumn::Throttled | TopColumn::Stall,
            Some(CellValue::Number(5.0..)),
        ) => Color::Yellow.into(),
        (_, None | Some(CellValue::Number(..0.005))) => Style::new().dim(),
        _ => Style::new(),
    }
}
