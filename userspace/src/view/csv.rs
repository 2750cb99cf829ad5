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

pub fn write(out: &mut Vec<u8>, interval: &Interval, first: bool) -> io::Result<()> {
    let (mut csv, schema) = (csv::Writer::from_writer(out), &interval.schema);
    let trailing = Field::ALL.iter().filter_map(|field| field.csv());
    let trailing: Vec<_> = trailing
        .filter(|heading| !LEADING.contains(heading))
        .chain(["wait_coverage", "wait_max_s"])
        .collect();
    if first {
        let headings = LEADING.map(String::from).into_iter().chain(event_headings(schema));
        csv.write_record(headings.chain(trailing.iter().map(ToString::to_string)))?;
    }
    for row in active(interval.all_rows()) {
        let cell = |heading: &&str| cell(interval, row, heading).unwrap_or_default();
        let cells = LEADING.iter().map(cell).chain(event_cells(schema, row));
        csv.write_record(cells.chain(trailing.iter().map(cell)))?;
    }
    csv.flush()
}

fn cell(
    interval: &Interval,
    row @ Row { workload, span, usage, .. }: &Row,
    heading: &str,
) -> Option<String> {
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
        "wait_coverage" => usage.wait_coverage()?.to_string(),
        _ => {
            let field = *Field::ALL.iter().find(|field| field.csv() == Some(heading))?;
            let value = interval.figure(row, field)?;
            if field.unit() == "s" { time(value) } else { value.to_string() }
        }
    })
}

/// A metric can have its event's name.
pub fn event_headings(schema: &Schema) -> impl Iterator<Item = String> {
    let names = || schema.events.iter().map(|event| &event.name);
    let events = names().flat_map(|name| [name.clone(), format!("{name}_coverage")]);
    let metrics =
        schema.metrics.iter().map(move |metric| match names().any(|it| *it == metric.name) {
            true => format!("{}_metric", metric.name),
            false => metric.name.clone(),
        });
    let level = schema.cache_level().map(|_| "cache_level".to_owned());
    events.chain(metrics).chain(level).map(|heading| escape_cell(&heading))
}

fn event_cells(schema: &Schema, row: &Row) -> impl Iterator<Item = String> {
    let events = schema.events.iter().enumerate().flat_map(|(index, event)| {
        let counted = events::counted(event, &row.usage, index);
        counted
            .map(|(count, coverage)| [count.to_string(), coverage.to_string()])
            .unwrap_or_default()
    });
    let metrics = schema.metrics.iter().enumerate().map(|(index, metric)| {
        let value = row.metric(schema, index).filter(|_| metric.scope == row.workload.scope());
        value.map(|value| value.to_string()).unwrap_or_default()
    });
    events.chain(metrics).chain(schema.cache_level().map(|level| level.to_string()))
}
