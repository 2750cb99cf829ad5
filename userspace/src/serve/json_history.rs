//! The history for scripts: a line of JSON for each interval, whose `records` are the rows that
//! `stat --format json` prints.

use std::iter;
use std::mem::take;
use std::vec;

use cgmeter_diagnose::attribute;
use cgmeter_model::{Interval, MOST_CULPRITS, Row};
use cgmeter_store::Replay;
use serde_json::json;

use crate::view::{Format, Printer};

/// The server turns to its other work between two pieces of an answer, so a piece must be quick to make.
const ROWS_PER_PIECE: usize = 16;

/// The text of the lines, in pieces. An interval is decoded only when its first piece is asked for.
pub fn pieces(intervals: Replay) -> impl Iterator<Item = String> {
    intervals.map_while(Result::ok).flat_map(|mut interval| {
        attribute(&mut interval);
        let opening = iter::once(opening(&interval));
        opening.chain(Records::new(interval)).chain(["]}\n".to_owned()])
    })
}

/// The start of an interval's line, up to its first record.
fn opening(interval: &Interval) -> String {
    let health = &interval.health;
    let members = json!({
        "number": interval.number,
        "end_unix_ns": interval.end_unix_ns(),
        "interval_ns": interval.span.ns(),
        "cpus": health.cpus,
        "steal_ns": health.host.map(|host| host.steal_ns),
        "interrupt_ns": health.host.map(|host| host.interrupt_ns),
        "cache_level": interval.schema.cache_level(),
        "notes": health.notes,
    });
    let mut text = cgmeter_model::text::escape_json(&members.to_string()).into_owned();
    // The object stays open for one more member.
    text.pop();
    text + r#","records":["#
}

/// One interval's records with commas between them, a few in each piece.
struct Records {
    /// The interval, with only the rows of the current piece.
    piece: Interval,
    late_rows: vec::IntoIter<Row>,
    rows: vec::IntoIter<Row>,
    needs_comma: bool,
}

impl Records {
    fn new(mut interval: Interval) -> Self {
        let late_rows = take(&mut interval.late_rows).into_iter();
        let rows = take(&mut interval.rows).into_iter();
        Self { piece: interval, late_rows, rows, needs_comma: false }
    }
}

impl Iterator for Records {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        // As in `stat`, the late rows come first.
        self.piece.late_rows = self.late_rows.by_ref().take(ROWS_PER_PIECE).collect();
        let room = ROWS_PER_PIECE - self.piece.late_rows.len();
        self.piece.rows = self.rows.by_ref().take(room).collect();
        if self.piece.late_rows.is_empty() && self.piece.rows.is_empty() {
            return None;
        }
        // It renders into memory, which cannot fail.
        let lines = Printer::new(Format::Json, MOST_CULPRITS).render(&self.piece).ok()?;
        let mut text = String::with_capacity(lines.len());
        for record in String::from_utf8_lossy(&lines).lines() {
            if self.needs_comma {
                text.push(',');
            }
            text.push_str(record);
            self.needs_comma = true;
        }
        Some(text)
    }
}
