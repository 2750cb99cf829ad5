//! Intervals as people and scripts read them.

pub mod continuity;
mod csv;
pub mod diff;
mod events;
pub mod figures;
mod json;
mod namesakes;
pub mod profile;
pub mod report;
mod resources;
mod table;
pub mod times;
pub mod top;
pub mod why;

use std::io;

use cgmeter_model::{Interval, Row, Schema, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

pub struct Printer {
    format: Format,
    /// The most culprits to name for each workload.
    culprits: usize,
    has_started: bool,
    /// A profile's columns replace those of the usual CSV.
    pub profile: Option<profile::Profile>,
}

impl Printer {
    pub fn new(format: Format, culprits: usize) -> Self {
        Self { format, culprits, has_started: false, profile: None }
    }

    /// Whether `later` can go on in the same output as `earlier`. CSV has only one header, so
    /// its columns must stay the same.
    pub fn can_join(&self, earlier: &Schema, later: &Schema) -> bool {
        self.format != Format::Csv || csv::event_headings(earlier) == csv::event_headings(later)
    }

    /// Renders an interval in one piece, so that an interrupted file ends with a whole row.
    pub fn render(&mut self, interval: &Interval) -> io::Result<Vec<u8>> {
        let is_first = !self.has_started;
        self.has_started = true;
        let mut text = Vec::new();
        match self.format {
            Format::Table => table::write(&mut text, interval, is_first),
            Format::Json => json::write(&mut text, interval, self.culprits),
            Format::Csv if let Some(profile) = &self.profile => {
                profile.write(&mut text, interval, is_first)
            }
            Format::Csv => csv::write(&mut text, interval, is_first),
        }?;
        Ok(text)
    }
}

/// The rows in which something was measured.
fn active<'a>(rows: impl Iterator<Item = &'a Row>) -> impl Iterator<Item = &'a Row> {
    rows.filter(|row| row.usage.is_active())
}

/// The end of `span`, in RFC 3339.
fn end_time(interval: &Interval, span: Span) -> String {
    figures::time(interval.clock.unix_ns(span.end_mono_ns))
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::{assert_golden, sample};

    use super::*;

    fn render(format: Format, interval: &Interval) -> String {
        String::from_utf8(Printer::new(format, 5).render(interval).unwrap()).unwrap()
    }

    #[test]
    fn each_format_matches_its_golden_file() {
        assert_golden("stat.txt", &render(Format::Table, &sample::interval()));
        assert_golden("stat.jsonl", &render(Format::Json, &sample::interval()));
        assert_golden("stat.csv", &render(Format::Csv, &sample::interval()));
    }

    #[test]
    fn a_late_row_has_its_own_time_and_length() {
        let interval = sample::with_late_row();
        for (format, expected) in [
            (Format::Table, "\n100.0    0.0"),
            (Format::Table, "/young (earlier, over 12.00 s)"),
            (Format::Json, r#""2026-12-25T10:00:00.000Z","interval_s":12.0,"cgroup":"/young""#),
            (Format::Csv, "2026-12-25T10:00:00.000Z,/young,young,other,12,12,"),
        ] {
            let text = render(format, &interval);
            assert!(text.contains(expected), "{text}");
        }
    }
}
