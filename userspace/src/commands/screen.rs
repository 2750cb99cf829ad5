//! Puts `top`'s pictures on the terminal, and leaves the terminal as it was found.
//!
//! ratatui only draws into memory here. Its own handling of a terminal cannot do without a size
//! or a cursor, and panics if the terminal has gone.

use std::io::{self, Write};
use std::{env, panic};

use cgmeter_model::text::is_control;
use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::{Buffer, Cell};
use ratatui::crossterm::cursor::{Hide, Show};
use ratatui::crossterm::terminal::{
    Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode,
};
use ratatui::crossterm::{execute, queue};
use ratatui::layout::{Rect, Size};
use ratatui::style::Modifier;
use ratatui::text::Span;
use ratatui::{Terminal, TerminalOptions, Viewport};

use super::terminal;
use crate::charset::{Charset, ascii_look_alike};
use crate::view::top::App;

/// On a dumb terminal, this follows the selected row.
const SELECTION_MARK: &str = " <";

pub struct Screen {
    /// A dumb terminal takes no escape sequences, so each picture is printed below the last.
    is_dumb: bool,
    /// What the terminal shows. It is `None` while the terminal is in its own modes.
    shown: Option<Buffer>,
}

impl Screen {
    /// The terminal is taken over at the first [`Self::draw`].
    pub fn new() -> Self {
        let is_dumb = env::var_os("TERM").is_some_and(|name| name == "dumb" || name == "unknown");
        // A panic aborts, and so drops nothing.
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            restore(is_dumb);
            report_panic(panic);
        }));
        Self { is_dumb, shown: None }
    }

    pub fn is_taken_over(&self) -> bool {
        self.shown.is_some()
    }

    /// In the background this does nothing, as the terminal is another job's.
    pub fn draw(&mut self, app: &mut App) -> io::Result<()> {
        let mut text = Vec::new();
        if !self.is_taken_over() {
            if terminal::is_in_the_background() {
                return Ok(());
            }
            enable_raw_mode()?;
            if !self.is_dumb {
                queue!(text, EnterAlternateScreen, Hide)?;
            }
        }
        let shown = self.shown.get_or_insert_default();
        let mut size = terminal::size();
        if self.is_dumb {
            size.width = size.width.saturating_sub(SELECTION_MARK.len() as u16);
        }
        let picture = render(app, size)?;
        if !self.is_dumb {
            write_changes(&mut text, shown, &picture)?;
        } else if picture != *shown {
            write_lines(&mut text, &picture)?;
        }
        *shown = picture;
        let mut stdout = io::stdout().lock();
        stdout.write_all(&text)?;
        stdout.flush()
    }

    /// Gives the terminal back, until the next [`Self::draw`].
    pub fn release(&mut self) {
        if self.shown.take().is_some() {
            restore(self.is_dumb);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.release();
    }
}

/// Each step fails only if the terminal has gone.
fn restore(is_dumb: bool) {
    let _ = disable_raw_mode();
    if !is_dumb {
        let _ = execute!(io::stdout(), LeaveAlternateScreen, Show);
    }
}

fn render(app: &mut App, size: Size) -> io::Result<Buffer> {
    let options = TerminalOptions { viewport: Viewport::Fixed(Rect::from(size)) };
    let mut in_memory = Terminal::with_options(CrosstermBackend::new(io::sink()), options)?;
    app.draw(&mut in_memory.get_frame());
    let mut picture = std::mem::take(in_memory.current_buffer_mut());
    picture.content.iter_mut().for_each(make_showable);
    Ok(picture)
}

/// A cell has no room for an escape, so what cannot be shown becomes a question mark.
fn make_showable(cell: &mut Cell) {
    let symbol = cell.symbol();
    if symbol.contains(is_control) {
        cell.set_char('?');
    } else if Charset::current() == Charset::Ascii && !symbol.is_ascii() {
        let alike = symbol.parse().ok().and_then(ascii_look_alike);
        cell.set_char(alike.unwrap_or('?'));
    }
}

fn write_changes(text: &mut Vec<u8>, shown: &mut Buffer, picture: &Buffer) -> io::Result<()> {
    if shown.area != picture.area {
        queue!(text, Clear(ClearType::All))?;
        *shown = Buffer::empty(picture.area);
    }
    CrosstermBackend::new(text).draw(shown.diff_iter(picture))
}

/// Writes an empty line, and then the picture's lines that are not empty.
fn write_lines(text: &mut Vec<u8>, picture: &Buffer) -> io::Result<()> {
    write!(text, "\r\n")?;
    for cells in picture.content.chunks(picture.area.width.max(1).into()) {
        let mut line = String::new();
        let mut column = 0;
        while let Some(cell) = cells.get(column) {
            line += cell.symbol();
            // A wide character covers the next cell too.
            column += Span::raw(cell.symbol()).width().max(1);
        }
        let is_selected = cells[0].modifier.contains(Modifier::REVERSED);
        let mark = if is_selected { SELECTION_MARK } else { "" };
        if !line.trim_end().is_empty() {
            write!(text, "{}{mark}\r\n", line.trim_end())?;
        }
    }
    Ok(())
}
