//! `top`'s state, and what each new interval does to it. It owns no terminal.

mod columns;
mod detail;
mod header;
mod keys;
mod list;
mod past;
mod sparklines;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use cgmeter_model::{FoldedUsage, Interval, Key, Row, Scope, Workload};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Color;
use ratatui::text::Text;
use ratatui::widgets::Paragraph;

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
    /// Whether new intervals are kept off the screen, as they also are while the past is shown.
    is_paused: bool,
    /// The newest interval that was kept off the screen.
    held: Option<Interval>,
    travel: TravelState,
    error: Option<String>,
    /// For how many intervals in a row each note has been present.
    note_ages: HashMap<String, u32>,
    sparklines: Sparklines,
    folded: FoldedUsage,
    /// The columns that have ever had a value.
    columns: Vec<TopColumn>,
    sort: TopColumn,
    ascending: bool,
    filter: String,
    /// The positions of the interval's rows that pass the filter, in sorted order.
    order: Vec<usize>,
    /// The position in `order` of the selected row.
    cursor: usize,
    /// The workload that the cursor stays on, once the user has moved it.
    chosen: Option<Key>,
    /// The position in `order` of the first row on the screen.
    top_row: usize,
    /// How many columns after the name have been scrolled off to the left.
    scrolled_columns: usize,
    /// How many rows fit on the screen.
    page_rows: usize,
    mode: Mode,
}

#[derive(Clone, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    List,
    Filtering,
    /// The user is typing a time, and has got this far.
    GoingTo(String),
    /// One workload is open. It is kept here because an interval in which it does nothing lacks it.
    Detail(Arc<Workload>),
    /// The help is open, and scrolled to this line.
    Help(u16),
    Quit,
}

impl App {
    pub fn new(source: Option<String>, colour: bool) -> Self {
        Self { source, colour, page_rows: 1, ..Self::default() }
    }

    pub fn has_quit(&self) -> bool {
        self.mode == Mode::Quit
    }

    pub fn receive(&mut self, interval: Result<Interval>) {
        self.error = None;
        match interval {
            Ok(interval) if self.is_paused => self.held = Some(interval),
            Ok(interval) => self.show(interval),
            Err(err) => self.error = Some(format!("{err:#}")),
        }
    }

    fn show(&mut self, mut interval: Interval) {
        keep_shown_rows(self.folded.advance(&interval), &mut interval);
        rename_namesakes(&mut interval.rows);
        let with_age = |note: &String| (note.clone(), 1 + self.note_ages.get(note).unwrap_or(&0));
        self.note_ages = interval.health.notes.iter().map(with_age).collect();
        self.sparklines.extend(&interval);
        // A column knows its event by position, which a restart of the agent may have changed.
        if !interval.has_schema_of(&self.interval) {
            self.columns.clear();
        }
        self.columns = TopColumn::measured(&interval, &self.columns);
        if !self.columns.contains(&self.sort) && !self.interval.has_schema_of(&interval) {
            self.sort = TopColumn::default();
        }
        self.interval = interval;
        self.filter_and_sort();
    }

    pub fn draw(&mut self, screen: &mut ratatui::Frame<'_>) {
        let summary = header::summary(self, screen.area().width);
        let heights =
            [Constraint::Length(summary.len() as u16), Constraint::Fill(1), Constraint::Length(1)];
        let [top, body, bottom] = Layout::vertical(heights).areas(screen.area());
        screen.render_widget(Text::from(summary), top);
        match self.mode.clone() {
            Mode::Detail(workload) => detail::draw(self, &workload, screen, body),
            Mode::Help(line) => {
                let help = header::help(self, body.width);
                let last_start = (help.height() as u16).saturating_sub(body.height);
                let line = line.min(last_start);
                self.mode = Mode::Help(line);
                screen.render_widget(Paragraph::new(help).scroll((line, 0)), body);
            }
            _ => list::draw(self, screen, body),
        }
        screen.render_widget(header::key_hints(self), bottom);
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

    /// Puts the rows in order. The cursor stays on the chosen workload, or else where it was.
    fn filter_and_sort(&mut self) {
        let filter = self.filter.to_lowercase();
        let passes = |workload: &Workload| {
            let has_filter = |text: String| text.to_lowercase().contains(&filter);
            filter.is_empty() || has_filter(workload.title()) || has_filter(workload.id())
        };
        let mut rows = Vec::new();
        for (index, row) in self.interval.rows.iter().enumerate() {
            if row.workload.key != Key::Idle && passes(&row.workload) {
                rows.push((self.sort.value(&self.interval, row), index));
            }
        }
        rows.sort_by(|(left, _), (right, _)| match (left, right) {
            (Some(left), Some(right)) if self.ascending => left.compare(right),
            (Some(left), Some(right)) => right.compare(left),
            // A row without a value goes last in either direction.
            _ => right.is_some().cmp(&left.is_some()),
        });
        self.order = rows.into_iter().map(|(_, index)| index).collect();

        let is_chosen =
            |index: &usize| Some(&self.interval.rows[*index].workload.key) == self.chosen.as_ref();
        let last_row = self.order.len().saturating_sub(1);
        self.cursor = self.order.iter().position(is_chosen).unwrap_or(self.cursor.min(last_row));
    }
}

/// Leaves one row for each workload that did something, the busiest first. A late row is kept only
/// if its workload has no other, as when a container ended before its name was known.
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
    let rename = |workload: &mut Arc<Workload>| {
        let title = namesakes.title(workload);
        if title != workload.title() {
            Arc::make_mut(workload).name = title;
        }
    };
    for row in rows {
        rename(&mut row.workload);
        for culprit in &mut row.culprits {
            rename(&mut culprit.workload);
        }
        for relation in &mut row.details.relations {
            rename(&mut relation.workload);
        }
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Field;
    use cgmeter_testing::incidents;
    use cgmeter_testing::sample::{self, interval};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;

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
        traffic.name = "reads".to_owned();
        traffic.usual = None;
        traffic.scale = 1e-9;
        traffic.unit = "GB".to_owned();
        let interval = Interval { schema: schema.into(), ..interval() };
        let screen = screen(&mut app(interval, ""), 120, 24);
        let ends = |end| screen.lines().any(|line| line.ends_with(end));
        assert!(ends("reads GB/s") && ends(" 1.50"), "{screen}");
    }

    #[test]
    fn waits_of_no_length_are_shown_as_a_bound() {
        let mut interval = interval();
        interval.rows[0].usage.waits[0] = 1_000_000;
        let screen = screen(&mut app(interval, ""), 80, 24);
        assert!(screen.contains(" <1µs "), "{screen}");
    }

    #[test]
    fn a_wait_for_replies_hides_no_neighbour() {
        let culprit = |ms_behind_backup| {
            let mut interval = incidents::waiting_for_a_peer();
            let api = interval.rows.remove(0);
            interval.rows.push(incidents::behind(api, "/backup", ms_behind_backup));
            screen(&mut app(interval, ""), 120, 24)
        };
        assert!(culprit(5).contains(" reply: 10.0.3.7:5432 "), "{}", culprit(5));
        assert!(culprit(300).contains(" backup "), "{}", culprit(300));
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
        interval.rows = vec![own];
        interval.late_rows[0].folded = true;
        let row = app(interval, "").selected().unwrap().clone();
        assert!((row.share(row.usage.cpu_ns()) - expected).abs() < 1e-6);
    }

    #[test]
    fn an_opened_workload_shows_what_the_sources_gave() {
        let mut interval = interval();
        interval.rows[0].usage.set(Field::ReadBytes, 4_100_000);
        interval.rows[0].usage.set(Field::IoFullNs, 250_000_000);
        let screen = screen(&mut app(interval, "\n"), 80, 24);
        assert!(screen.contains("full I/O pressure 25%, 4.10MB read from disk"), "{screen}");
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
