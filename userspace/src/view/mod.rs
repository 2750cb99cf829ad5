//! Intervals as people and scripts read them.

pub mod continuity;
mod csv;
pub mod diff;
mod events;
pub mod figures;
pub mod folded;
mod json;
mod namesakes;
pub mod profile;
mod replies;
pub mod report;
mod resources;
mod states;
mod table;
pub mod times;
pub mod top;
pub mod why;

use std::io;

use cgmeter_model::text::{escape_json, escape_within_lines};
use cgmeter_model::{Interval, Row, Schema, Span};

use crate::charset::Charset;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

impl Format {
    /// The bytes to write for `text`, which is in this format. They have no control but the line
    /// break, and a table is in the locale's characters. Only whoever lays out the lines can keep a
    /// name from breaking one.
    pub fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Table => Charset::current().fit(&escape_within_lines(text)).as_bytes().into(),
            Self::Json => escape_json(text).as_bytes().into(),
            Self::Csv => escape_within_lines(text).as_bytes().into(),
        }
    }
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
        Ok(self.format.encode(&String::from_utf8_lossy(&text)))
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
    use std::sync::Arc;

    use cgmeter_model::{AttributeValue, DerivedMetric, Key, Scope, Workload};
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
    fn a_quantile_beyond_the_buckets_is_shown_as_a_bound() {
        for (format, expected) in [
            (Format::Table, " <1µs  >32.0s "),
            (Format::Json, r#""wait_p50_s":1e-6,"wait_p99_s":32.0,"#),
            (Format::Csv, ",0.000001,32,"),
        ] {
            let text = render(format, &crate::testing::with_extreme_waits());
            assert!(text.contains(expected), "{text}");
        }
    }

    /// A recording or another agent can put any text in any of these places.
    #[test]
    fn stored_text_stays_text_in_each_format() {
        let text = "x\nforged\r\x1b\x7f\u{9b}\u{200f}\u{2028}\u{202e}";
        let mut interval = sample::interval();
        let schema = Arc::make_mut(&mut interval.schema);
        schema.events[0].name = text.to_owned();
        schema.events[0].unit = text.to_owned();
        schema
            .metrics
            .push(DerivedMetric { scope: Scope::Package, ..sample::constant_metric(text, 1.0) });
        let named = |key| {
            let attributes = vec![(text.into(), AttributeValue::Text(text.into()))];
            Workload { name: text.into(), kind: text.into(), attributes, ..Workload::new(key) }
        };
        interval.rows.push(interval.rows[0].clone());
        interval.rows[0].workload = named(Key::Cgroup(text.into())).into();
        interval.rows[4].workload = named(Key::Package(0)).into();

        for format in [Format::Table, Format::Json, Format::Csv] {
            for line in render(format, &interval).split('\n') {
                let is_plain = line.chars().all(|c| matches!(c, ' '..='~' | 'µ'));
                assert!(is_plain && !line.starts_with("forged"), "{line:?}");
            }
        }
        let json = render(Format::Json, &interval);
        let row: serde_json::Value = serde_json::from_str(json.lines().next().unwrap()).unwrap();
        assert_eq!([&row["name"], &row["attributes"][text]], [text, text]);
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
