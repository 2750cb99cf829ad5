//! What each key does to `top`'s state.

use ratatui::crossterm::event::KeyCode::{
    Backspace, Char, Down, End, Enter, Esc, F, Home, Left, PageDown, PageUp, Right, Up,
};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::columns::TopColumn;
use super::{App, Mode, Travel};

/// How many lines of the help one key scrolls.
const HELP_STEP: u16 = 3;

/// Scrolling to the right stops when only the name and one more column are left.
const LEAST_COLUMNS: usize = 2;

impl App {
    pub fn press(&mut self, key: KeyEvent) {
        let sort_before = (self.sort, self.ascending);
        let filter_before = self.filter.clone();
        self.travel.remark = None;
        self.press_in_mode(key);
        if (self.sort, self.ascending) != sort_before || self.filter != filter_before {
            self.move_to_the_top();
            self.filter_and_sort();
        }
    }

    /// The first arm that matches wins, so a mode's own keys come before the common ones.
    fn press_in_mode(&mut self, key: KeyEvent) {
        match (&mut self.mode, key.code) {
            (_, Char('c' | '\\')) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                self.mode = Mode::Quit;
            }

            (Mode::GoingTo(text), Char(typed)) => text.push(typed),
            (Mode::GoingTo(text), Backspace) => {
                text.pop();
            }
            (Mode::GoingTo(_), Enter) => self.go_to_the_typed_time(),
            (Mode::GoingTo(_), Esc) => self.mode = Mode::List,

            (Mode::Filtering, Char(typed)) => self.filter.push(typed),
            (Mode::Filtering, Backspace) => {
                self.filter.pop();
            }
            (Mode::Filtering, Enter) => self.mode = Mode::List,
            (Mode::Filtering | Mode::List, Esc) => {
                self.mode = Mode::List;
                self.filter.clear();
            }

            (Mode::Help(line), Down | PageDown) => *line = line.saturating_add(HELP_STEP),
            (Mode::Help(line), Up | PageUp) => *line = line.saturating_sub(HELP_STEP),
            (Mode::Help(_), _) => self.mode = Mode::List,

            (Mode::Detail(_), Esc | Enter | Backspace | Left) => self.mode = Mode::List,

            (_, Char('q') | F(10)) => self.mode = Mode::Quit,
            (_, Char('h' | '?') | F(1)) => self.mode = Mode::Help(0),
            (_, Char('Z' | 'z' | 'p' | ' ')) => self.toggle_pause(),
            (_, Char('[')) => self.ask_to_travel(Travel::Back),
            (_, Char(']')) => self.ask_to_travel(Travel::Forward),
            (_, Char('{')) => self.ask_to_travel(Travel::LeapBack),
            (_, Char('}')) => self.ask_to_travel(Travel::LeapForward),
            (_, Char('n')) => self.ask_to_travel(Travel::NextIncident),
            (_, Char('b')) => self.ask_to_travel(Travel::LastIncident),
            (_, Char('t')) => self.mode = Mode::GoingTo(String::new()),
            (_, Char('L' | 'l')) => self.return_to_live(),

            (Mode::Detail(_), _) => {}
            (_, code) => self.press_in_list(code),
        }
    }

    /// Handles the keys that act on the table, whenever the table is on the screen.
    fn press_in_list(&mut self, code: KeyCode) {
        match code {
            Char('/' | '\\') | F(3 | 4) => self.mode = Mode::Filtering,
            Enter => {
                self.mode = match self.selected() {
                    Some(row) => Mode::Detail(row.workload.clone()),
                    None => Mode::List,
                };
            }
            Up | Char('k') => self.move_to(self.cursor.saturating_sub(1)),
            Down | Char('j') => self.move_to(self.cursor + 1),
            PageUp => self.move_to(self.cursor.saturating_sub(self.page_rows)),
            PageDown => self.move_to(self.cursor + self.page_rows),
            Home => self.move_to_the_top(),
            End => self.move_to(usize::MAX),
            Left => self.scrolled_columns = self.scrolled_columns.saturating_sub(1),
            Right => {
                let most = self.columns.len().saturating_sub(LEAST_COLUMNS);
                self.scrolled_columns = (self.scrolled_columns + 1).min(most);
            }
            Char('>' | '.') | F(6) => self.sort_by_column_after(1),
            Char('<' | ',') => self.sort_by_column_after(self.columns.len().saturating_sub(1)),
            Char('I') => self.ascending = !self.ascending,
            Char('P') => self.sort_by(TopColumn::Cpu),
            Char('W') => self.sort_by(TopColumn::Wait),
            Char('T') => self.sort_by(TopColumn::Throttled),
            Char('S') => self.sort_by(TopColumn::Stall),
            Char('N') => self.sort_by(TopColumn::Name),
            _ => {}
        }
    }

    fn move_to(&mut self, row: usize) {
        self.cursor = row.min(self.order.len().saturating_sub(1));
        self.chosen = self.selected().map(|row| row.workload.key.clone());
    }

    /// The cursor then stays on the first row, whichever workload that is.
    fn move_to_the_top(&mut self) {
        self.cursor = 0;
        self.chosen = None;
    }

    fn toggle_pause(&mut self) {
        if self.is_paused {
            self.return_to_live();
        } else {
            self.is_paused = true;
        }
    }

    fn sort_by(&mut self, column: TopColumn) {
        self.sort = column;
        self.ascending = column.is_text();
    }

    /// Sorts by the column that is `steps` to the right of the present one, wrapping around.
    fn sort_by_column_after(&mut self, steps: usize) {
        if let Some(index) = self.columns.iter().position(|column| *column == self.sort) {
            self.sort_by(self.columns[(index + steps) % self.columns.len()]);
        }
    }
}
