//! `top`'s state, and what keys and intervals do to it. It owns no terminal.

mod columns;
mod detail;
mod header;
mod list;
mod past;
mod sparklines;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use cgmeter_model::{FoldedUsage, Interval, Key, Row, Scope, Workload};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Color;

use self::columns::TopColumn;
use self::past::TravelState;
pub use self::past::{Arrival, Travel};
use self::sparklines::Sparklines;
use super::namesakes::Namesakes;

#[derive(Default)]
pub struct App {
    /// The agent's address or the recording's path, unless the figures are our own.
    source: Option<String>,
    colour: bool,
    interval: Interval,
    /// While paused or in the past, the newest interval, if that is not the one shown.
    paused: Option<Option<Interval>>,
    travel: TravelState,
    error: Option<String>,
    /// For how many intervals in a row each of the notes has been there.
    note_ages: HashMap<String, u32>,
    sparklines: Sparklines,
    folded: FoldedUsage,
    /// The columns that have ever had a value.
    columns: Vec<TopColumn>,
    sort: TopColumn,
    ascending: bool,
    filter: String,
    /// Positions among the interval's rows, filtered and sorted.
    order: Vec<usize>,
    cursor: usize,
    /// The workload that the cursor stays on, once the user has moved it.
    chosen: Option<Key>,
    /// The first row and the first scrollable column on the screen, and how many rows fit.
    top_row: usize,
    first_extra: usize,
    page: usize,
    mode: Mode,
}

#[derive(Clone, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    List,
    Filtering,
    /// With the time as typed so far.
    GoingTo(String),
    /// Keeps the workload as last seen, for the intervals in which it does nothing.
    Detail(Arc<Workload>),
    /// With the first line that is shown.
    Help(u16),
    Quit,
}

impl App {
    pub fn new(source: Option<String>, colour: bool) -> Self {
        Self { source, colour, page: 1, ..Self::default() }
    }

    pub fn has_quit(&self) -> bool {
        self.mode == Mode::Quit
    }

    pub fn receive(&mut self, interval: Result<Interval>) {
        self.error = interval.as_ref().err().map(|err| format!("{err:#}"));
        match (interval, &mut self.paused) {
            (Ok(interval), Some(newest)) => *newest = Some(interval),
            (Ok(interval), None) => self.show(interval),
            (Err(_), _) => {}
        }
    }

    fn show(&mut self, mut interval: Interval) {
        keep_shown_rows(self.folded.advance(&interval), &mut interval);
        rename_namesakes(&mut interval.rows);
        let aged = |note: &String| (note.clone(), 1 + self.note_ages.get(note).unwrap_or(&0));
        self.note_ages = interval.health.notes.iter().map(aged).collect();
        self.sparklines.extend(&interval);
        // A column goes by its event's position, which a restart may have changed.
        if !interval.has_schema_of(&self.interval) {
            self.columns.clear();
        }
        self.columns = TopColumn::measured(&interval, &self.columns);
        if !self.columns.contains(&self.sort) && !self.interval.has_schema_of(&interval) {
            self.sort = TopColumn::default();
        }
        self.interval = interval;
        self.arrange();
    }

    pub fn press(&mut self, key: KeyEvent) {
        use KeyCode::{
            Backspace, Char, Down, End, Enter, Esc, F, Home, Left, PageDown, PageUp, Right, Up,
        };
        let (sort, filter) = ((self.sort, self.ascending), self.filter.clone());
        self.travel.remark = None;
        match (&mut self.mode, key.code) {
            (_, Char('c' | '\\')) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                self.mode = Mode::Quit
            }
            (Mode::GoingTo(text), Char(typed)) => text.push(typed),
            (Mode::GoingTo(text), Backspace) => drop(text.pop()),
            (Mode::GoingTo(_), Enter) => self.go_to_the_typed_time(),
            (Mode::GoingTo(_), Esc) => self.mode = Mode::List,
            (Mode::Filtering, Char(typed)) => self.filter.push(typed),
            (Mode::Filtering, Backspace) => drop(self.filter.pop()),
            (Mode::Filtering | Mode::List, Esc) => {
                (self.mode, self.filter) = (Mode::List, String::new())
            }
            (Mode::Help(line), Down | PageDown) => *line = line.saturating_add(3),
            (Mode::Help(line), Up | PageUp) => *line = line.saturating_sub(3),
            (Mode::Help(_), _) | (Mode::Filtering, Enter) => self.mode = Mode::List,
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
            (_, Char('/' | '\\') | F(3 | 4)) => self.mode = Mode::Filtering,
            (_, Enter) => {
                self.mode =
                    self.selected().map_or(Mode::List, |row| Mode::Detail(row.workload.clone()))
            }
            (_, Up | Char('k')) => self.move_to(self.cursor.saturating_sub(1)),
            (_, Down | Char('j')) => self.move_to(self.cursor + 1),
            (_, PageUp) => self.move_to(self.cursor.saturating_sub(self.page)),
            (_, PageDown) => self.move_to(self.cursor + self.page),
            (_, Home) => (self.cursor, self.chosen) = (0, None),
            (_, End) => self.move_to(usize::MAX),
            (_, Left) => self.first_extra = self.first_extra.saturating_sub(1),
            (_, Right) => {
                self.first_extra = (self.first_extra + 1).min(self.columns.len().saturating_sub(2))
            }
            (_, Char('>' | '.') | F(6)) => self.sort_by_next(1),
            (_, Char('<' | ',')) => self.sort_by_next(self.columns.len().saturating_sub(1)),
            (_, Char('I')) => self.ascending = !self.ascending,
            (_, Char('P')) => self.sort_by(TopColumn::Cpu),
            (_, Char('W')) => self.sort_by(TopColumn::Wait),
            (_, Char('T')) => self.sort_by(TopColumn::Throttled),
            (_, Char('S')) => self.sort_by(TopColumn::Stall),
            (_, Char('N')) => self.sort_by(TopColumn::Name),
            _ => {}
        }
        if (sort, &filter) != ((self.sort, self.ascending), &self.filter) {
            (self.cursor, self.chosen) = (0, None);
            self.arrange();
        }
    }

    pub fn draw(&mut self, screen: &mut ratatui::Frame<'_>) {
        let summary = header::summary(self, screen.area().width);
        let heights =
            [Constraint::Length(summary.len() as u16), Constraint::Fill(1), Constraint::Length(1)];
        let [top, body, bottom] = Layout::vertical(heights).areas(screen.area());
        screen.render_widget(ratatui::text::Text::from(summary), top);
        match self.mode.clone() {
            Mode::Detail(workload) => detail::draw(self, &workload, screen, body),
            Mode::Help(line) => {
                let help = header::help(self, body.width);
                let line = line.min((help.height() as u16).saturating_sub(body.height));
                self.mode = Mode::Help(line);
                screen
                    .render_widget(ratatui::widgets::Paragraph::new(help).scroll((line, 0)), body);
            }
            _ => list::draw(self, screen, body),
        }
        screen.render_widget(header::keys(self), bottom);
        if !self.colour {
            for cell in &mut screen.buffer_mut().content {
                cell.set_fg(Color::Reset).set_bg(Color::Reset);
            }
        }
    }

    fn row_of(&self, key: &Key) -> Option<&Row> {
        self.interval.rows.iter().find(|row| row.workload.key == *key)
    }

    fn selected(&self) -> Option<&Row> {
        self.interval.rows.get(*self.order.get(self.cursor)?)
    }

    fn move_to(&mut self, row: usize) {
        self.cursor = row.min(self.order.len().saturating_sub(1));
        self.chosen = self.selected().map(|row| row.workload.key.clone());
    }

    fn toggle_pause(&mut self) {
        if self.paused.is_some() { self.return_to_live() } else { self.paused = Some(None) }
    }

    fn sort_by(&mut self, column: TopColumn) {
        (self.sort, self.ascending) = (column, column.is_text());
    }

    fn sort_by_next(&mut self, step: usize) {
        if let Some(at) = self.columns.iter().position(|column| *column == self.sort) {
            self.sort_by(self.columns[(at + step) % self.columns.len()]);
        }
    }

    fn arrange(&mut self) {
        let filter = self.filter.to_lowercase();
        let shown = |(_, row): &(usize, &Row)| {
            let has = |text: &str| text.to_lowercase().contains(&filter);
            row.workload.key != Key::Idle
                && (filter.is_empty() || has(&row.workload.title()) || has(&row.workload.id()))
        };
        let shown = self.interval.rows.iter().enumerate().filter(shown);
        let mut rows: Vec<_> =
            shown.map(|(at, row)| (self.sort.value(&self.interval, row), at)).collect();
        // What was not measured goes last either way.
        rows.sort_by(|(a, _), (b, _)| match (a, b) {
            (Some(a), Some(b)) if self.ascending => a.compare(b),
            (Some(a), Some(b)) => b.compare(a),
            _ => b.is_some().cmp(&a.is_some()),
        });
        self.order = rows.into_iter().map(|(_, at)| at).collect();
        let is_chosen =
            |at: &usize| Some(&self.interval.rows[*at].workload.key) == self.chosen.as_ref();
        let kept = self.cursor.min(self.order.len().saturating_sub(1));
        self.cursor = self.order.iter().position(is_chosen).unwrap_or(kept);
    }
}

/// Leaves one row for each workload that did something, the busiest first. A workload with only a
/// late row, such as a container that ended before it had its name, is shown by that.
fn keep_shown_rows(folded: Vec<Row>, Interval { rows, late_rows, .. }: &mut Interval) {
    for part in folded {
        match rows.iter_mut().find(|row| row.workload.key == part.workload.key) {
            Some(row) => row.add(&part),
            None => rows.push(part),
        }
    }
    let mut seen = HashSet::new();
    rows.append(late_rows);
    rows.retain(|row| {
        let has_figures = row.usage.is_active() || row.activity_ns() != 0;
        has_figures && row.workload.scope() == Scope::Cpu && seen.insert(row.workload.key.clone())
    });
    rows.sort_by_key(|row| Reverse(row.activity_ns()));
}

fn rename_namesakes(rows: &mut [Row]) {
    let namesakes = Namesakes::among(rows.iter().map(|row| &*row.workload));
    for Row { workload, culprits, details, .. } in rows {
        let related = details.relations.iter_mut().map(|it| &mut it.workload);
        for workload in
            culprits.iter_mut().map(|it| &mut it.workload).chain(related).chain([workload])
        {
            let title = namesakes.title(workload);
            if title != workload.title() {
                Arc::make_mut(workload).name = title;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Field;
    use cgmeter_testing::sample::{self, interval};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn app(interval: Interval, keys: &str) -> App {
        let mut app = App::new(None, true);
        app.receive(Ok(interval));
        for key in keys.chars() {
            app.press(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into());
        }
        app
    }

    fn screen(app: &mut App, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|screen| app.draw(screen)).unwrap();
        let cells = terminal.backend().buffer().content.chunks(width.max(1).into());
        let lines = cells.map(|line| line.iter().map(|cell| cell.symbol()).collect::<String>());
        lines.map(|line| line.trim_end().to_owned() + "\n").collect()
    }

    #[test]
    fn each_screen_matches_its_golden_file() {
        let mut topdown = interval();
        for (name, share) in detail::TOP_DOWN.into_iter().zip([0.4, 0.1, 0.2, 0.3]) {
            let metric = sample::constant_metric(name, share);
            let metrics = &mut Arc::make_mut(&mut topdown.schema).metrics;
            metrics.push(metric);
        }
        let screens =
            [app(interval(), ""), app(topdown, "\n")].map(|mut app| screen(&mut app, 80, 24));
        cgmeter_testing::assert_golden("top.txt", &screens.concat());
    }

    #[test]
    fn an_event_is_shown_in_its_unit() {
        let mut schema = sample::schema();
        let traffic = &mut schema.events[0];
        (traffic.name, traffic.usual) = ("reads".to_owned(), None);
        (traffic.scale, traffic.unit) = (1e-9, "GB".to_owned());
        let interval = Interval { schema: schema.into(), ..interval() };
        let screen = screen(&mut app(interval, ""), 120, 24);
        let ends = |end| screen.lines().any(|line| line.ends_with(end));
        assert!(ends("reads GB/s") && ends(" 1.50"), "{screen}");
    }

    #[test]
    fn late_usage_is_a_share_of_its_own_span() {
        let screen = screen(&mut app(sample::with_late_row(), ""), 80, 24);
        let row = screen.lines().find(|line| line.starts_with("young")).unwrap();
        assert_eq!(row.split_whitespace().nth(1), Some("100.0"), "{screen}");
    }

    #[test]
    fn folded_usage_joins_the_row_of_its_ancestor() {
        let mut interval = sample::with_late_row();
        let own = sample::row(interval.late_rows[0].workload.clone(), &[(Field::CpuNs, 1 << 28)]);
        let expected = 1.0 + own.share(1 << 28);
        (interval.rows, interval.late_rows[0].folded) = (vec![own], true);
        let row = app(interval, "").selected().unwrap().clone();
        assert!((row.share(row.usage.cpu_ns()) - expected).abs() < 1e-6);
    }

    #[test]
    fn an_opened_workload_shows_what_the_sources_gave() {
        let mut interval = interval();
        interval.rows[0].usage.set(Field::ReadBytes, 4_100_000);
        interval.rows[0].usage.set(Field::IoFullNs, 250_000_000);
        let screen = screen(&mut app(interval, "\n"), 80, 24);
        assert!(screen.contains("io full time 250ms, read bytes 4.10MB"), "{screen}");
    }

    #[test]
    fn keys_sort_filter_and_pause() {
        let first = |app: &App| app.selected().unwrap().workload.name.clone();
        assert_ne!(first(&app(interval(), "")), "starved");
        for keys in ["W", "I", "j", "/STAR", "NI"] {
            assert_eq!(first(&app(interval(), keys)), "starved", "{keys}");
        }
        let mut paused = app(interval(), "Z");
        paused.receive(Ok(Interval { number: 2, ..interval() }));
        assert_eq!(paused.interval.number, 1);
        paused.press(KeyCode::Char('Z').into());
        assert_eq!(paused.interval.number, 2);
        assert!(app(interval(), "q").has_quit() && !app(interval(), "/q").has_quit());
    }

    #[test]
    fn the_last_of_ten_thousand_workloads_can_be_reached() {
        let row = |n| sample::row(sample::cgroup(&format!("/w{n}.")), &[(Field::CpuNs, n)]);
        let mut app = app(Interval { rows: (1..=10_000).map(row).collect(), ..interval() }, "");
        assert!(screen(&mut app, 80, 24).contains("w10000."));
        app.press(KeyCode::End.into());
        assert!(screen(&mut app, 80, 24).contains("w1."));
    }

    #[test]
    fn any_screen_fits_any_terminal() {
        for keys in ["", "\n", "h", "/none\n\n"] {
            for (width, height) in [(0, 0), (1, 1), (20, 5), (79, 9), (300, 100)] {
                let lines = screen(&mut app(interval(), keys), width, height).lines().count();
                assert_eq!(lines, usize::from(height));
            }
        }
    }
}
