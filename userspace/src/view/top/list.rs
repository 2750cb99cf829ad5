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

/// A column of numbers is wide enough for a figure such as `2.53ms`.
const LEAST_NUMBER_WIDTH: u16 = 6;

/// An event's name can be very long, and must leave room for other columns.
const MOST_HEADING_CHARS: usize = 40;

/// A workload that loses this many percent of the time stands out in yellow, and then in red.
const NOTABLE_LOSS_PERCENT: f64 = 5.0;
const SEVERE_LOSS_PERCENT: f64 = 25.0;

/// A number below this is shown as zero, so it is dimmed.
const LEAST_NONZERO: f64 = 0.005;

pub fn draw(app: &mut App, screen: &mut ratatui::Frame<'_>, area: Rect) {
    scroll_to_the_cursor(app, area.height);
    let columns = columns_that_fit(app, area.width);

    let heading = |&(column, _): &(TopColumn, u16)| {
        let arrow = if app.ascending { "▲" } else { "▼" };
        let text = column.heading(&app.interval) + if column == app.sort { arrow } else { "" };
        aligned(column, text)
    };
    let visible = app.order.iter().enumerate().skip(app.top_row).take(app.page_rows);
    let rows = visible.map(|(position, &index)| {
        let is_selected = position == app.cursor;
        let cell = |&(column, width): &(TopColumn, u16)| {
            let value = column.value(&app.interval, &app.interval.rows[index]);
            let line = aligned(column, shortened(column.format(value.as_ref()), width.into()));
            if is_selected { line } else { line.style(emphasis(column, value)) }
        };
        let cells = Row::new(columns.iter().map(cell));
        if is_selected { cells.reversed() } else { cells }
    });
    let table = Table::new(rows, columns.iter().map(|(_, width)| Constraint::Length(*width)));
    screen.render_widget(table.header(Row::new(columns.iter().map(heading)).bold().cyan()), area);
}

/// Scrolls as little as keeps the cursor on the screen and the page full.
fn scroll_to_the_cursor(app: &mut App, height: u16) {
    let height_below_heading = height.saturating_sub(1);
    app.page_rows = usize::from(height_below_heading).max(1);
    let top_of_last_page = app.order.len().saturating_sub(app.page_rows);
    let top_with_cursor_last = (app.cursor + 1).saturating_sub(app.page_rows);
    app.top_row = app.top_row.min(top_of_last_page).clamp(top_with_cursor_last, app.cursor);
}

/// The name, and as many columns as fit from where the user has scrolled to, each with its width.
fn columns_that_fit(app: &App, width: u16) -> Vec<(TopColumn, u16)> {
    let name = app.columns.iter().take(1);
    let others = app.columns.iter().skip(1 + app.scrolled_columns);
    let mut columns = Vec::new();
    // Each column is charged for a space after it, which the last one does not need.
    let mut spare = width.saturating_add(1);
    for &column in name.chain(others) {
        let needed = match column {
            TopColumn::Name => NAME_WIDTH.min(width),
            TopColumn::Culprit => CULPRIT_WIDTH,
            _ => {
                let heading = column.heading(&app.interval).chars().count().min(MOST_HEADING_CHARS);
                let with_sort_arrow = heading as u16 + 1;
                with_sort_arrow.max(LEAST_NUMBER_WIDTH)
            }
        };
        let Some(left) = spare.checked_sub(needed + 1) else { break };
        columns.push((column, needed));
        spare = left;
    }
    // The name takes most of the spare width, and the culprit most of what is then left.
    for (_, width) in columns.iter_mut().filter(|(column, _)| column.is_text()) {
        let taken = spare * 3 / 5;
        *width += taken;
        spare -= taken;
    }
    columns
}

fn aligned(column: TopColumn, text: String) -> Line<'static> {
    if column.is_text() { Line::from(text) } else { Line::from(text).right_aligned() }
}

/// Cuts out the middle of a text that is too wide, since generated names differ at their ends.
pub fn shortened(text: String, width: usize) -> String {
    let chars: Vec<_> = text.chars().collect();
    if chars.len() <= width || width == 0 {
        return text;
    }
    let head = &chars[..width / 2];
    let tail = &chars[chars.len() - (width - 1) / 2..];
    head.iter().chain(&['…']).chain(tail).collect()
}

fn emphasis(column: TopColumn, value: Option<CellValue>) -> Style {
    let is_loss = matches!(column, TopColumn::Wait | TopColumn::Throttled | TopColumn::Stall);
    match value {
        Some(CellValue::Number(SEVERE_LOSS_PERCENT..)) if is_loss => Color::Red.into(),
        Some(CellValue::Number(NOTABLE_LOSS_PERCENT..)) if is_loss => Color::Yellow.into(),
        None | Some(CellValue::Number(..LEAST_NONZERO)) => Style::new().dim(),
        _ => Style::new(),
    }
}
