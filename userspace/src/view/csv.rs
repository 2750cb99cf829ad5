//! One CSV record per row. What was not measured is an empty cell.

use std::io;

use cgmeter_model::text::escape_cell;
use cgmeter_model::{Field, Interval, Row, Schema, seconds};

use super::{active, end_time, events};

/// The columns before the events and metrics. Scripts go by their positions, so any other field
/// comes at the end.
const LEADING: [&str; 12] = [
    "time",
    "cgroup",
    "name",
    "kind",
    "interval_s",
    "cpu_s",
    "wait_s",
    "waits",
    "wait_p50_s",
    "wait_p99_s",
    "voluntary_switches",
    "involuntary_switches",
];

pub fn write(out: &mut Vec<u8>, interval: &Interval, is_first: bool) -> io::Result<()> {
    let schema = &interval.schema;
    let mut csv = csv::Writer::from_writer(out);
    let trailing: Vec<_> = Field::ALL
        .iter()
        .filter_map(|field| field.csv())
        .filter(|heading| !LEADING.contains(heading))
        .chain(["wait_coverage", "wait_max_s", "reply_owed_s", "reply_wait_s"])
        .collect();
    if is_first {
        let headings = LEADING.map(String::from).into_iter().chain(event_headings(schema));
        csv.write_record(headings.chain(trailing.iter().map(ToString::to_string)))?;
    }
    for row in active(interval.all_rows()) {
        let cell_under = |heading: &&str| cell(interval, row, heading).unwrap_or_default();
        let cells = LEADING.iter().map(cell_under).chain(event_cells(schema, row));
        csv.write_record(cells.chain(trailing.iter().map(cell_under)))?;
    }
    csv.flush()
}

fn cell(interval: &Interval, row: &Row, heading: &str) -> Option<String> {
    let Row { workload, span, usage, .. } = row;
    let time = |ns| seconds(ns).to_string();
    Some(match heading {
        "time" => end_time(interval, *span),
        "cgroup" => escape_cell(&workload.path()?.to_string()),
        "name" => escape_cell(&workload.name),
        "kind" => escape_cell(&workload.kind),
        "interval_s" => time(span.ns()),
        "waits" => usage.get(Field::WaitNs).map(|_| usage.wait_count())?.to_string(),
        "wait_p50_s" => time(interval.schema.buckets.quantile_ns(&usage.waits, 0.5)?),
        "wait_p99_s" => time(interval.schema.buckets.quantile_ns(&usage.waits, 0.99)?),
        "wait_max_s" => time(row.longest_wait_ns(&interval.schema)?),
        "reply_owed_s" => time(interval.figure(row, Field::ReplyOwedNs)?),
        "reply_wait_s" => time(interval.figure(row, Field::ReplyWaitNs)?),
        "wait_coverage" => usage.wait_coverage()?.to_string(),
        _ => {
            let field = *Field::ALL.iter().find(|field| field.csv() == Some(heading))?;
            let value = interval.figure(row, field)?;
            if field.unit() == "s" { time(value) } else { value.to_string() }
        }
    })
}

/// The headings between the leading and the trailing columns.
pub fn event_headings(schema: &Schema) -> Vec<String> {
    let mut headings = Vec::new();
    for event in &schema.events {
        headings.push(event.name.clone());
        headings.push(format!("{}_coverage", event.name));
    }
    for metric in &schema.metrics {
        let is_name_taken = schema.events.iter().any(|event| event.name == metric.name);
        let suffix = if is_name_taken { "_metric" } else { "" };
        headings.push(format!("{}{suffix}", metric.name));
    }
    if schema.cache_level().is_some() {
        headings.push("cache_level".to_owned());
    }
    headings.iter().map(|heading| escape_cell(heading)).collect()
}

/// The cells under [`event_headings`].
fn event_cells(schema: &Schema, row: &Row) -> Vec<String> {
    let mut cells = Vec::new();
    for (index, event) in schema.events.iter().enumerate() {
        match events::amount_and_coverage(event, &row.usage, index) {
            Some((amount, coverage)) => cells.extend([amount.to_string(), coverage.to_string()]),
            None => cells.extend([String::new(), String::new()]),
        }
    }
    for (index, metric) in schema.metrics.iter().enumerate() {
        let is_in_scope = metric.scope == row.workload.scope();
        match row.metric(schema, index) {
            Some(value) if is_in_scope => cells.push(value.to_string()),
            _ => cells.push(String::new()),
        }
    }
    if let Some(level) = schema.cache_level() {
        cells.push(level.to_string());
    }
    cells
}
