//! A table for people: the busiest workload first, and no column that is wholly absent.

use std::cmp::Reverse;
use std::io::{self, Write};

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Field, Interval, Resource, Row, Schema, Scope, seconds};

use super::figures::{bytes, count, duration, is_partial};
use super::{active, end_time, events};

/// What the table shows of the opt-in sources. JSON has all of their fields.
const RESOURCES: [(&str, Field); 6] = [
    ("RSS", Field::RssBytes),
    ("READ", Field::ReadBytes),
    ("WRITTEN", Field::WriteBytes),
    ("RECEIVED", Field::RxBytes),
    ("SENT", Field::TxBytes),
    ("LLC", Field::LlcBytes),
];

struct TableColumn {
    heading: String,
    cells: Vec<Option<String>>,
}

pub fn write(out: &mut Vec<u8>, interval: &Interval, first: bool) -> io::Result<()> {
    let schema = &interval.schema;
    let (mut rows, packages): (Vec<_>, Vec<_>) =
        active(interval.all_rows()).partition(|row| row.workload.scope() == Scope::Cpu);
    rows.sort_by_key(|it| {
        (it.span != interval.span, it.workload.is_host(), Reverse(it.usage.cpu_ns()))
    });

    let (gap, interval_s) = (if first { "" } else { "\n" }, seconds(interval.span.ns()));
    write!(out, "{gap}{}, over {interval_s:.2} s", end_time(interval, interval.span))?;
    let is_counted = |at: &usize| rows.iter().any(|row| row.usage.event(*at).is_some());
    let mut shown = (0..schema.events.len()).filter(is_counted).map(|at| &schema.events[at]);
    if let Some(level) = shown.find_map(|event| event.cache_level) {
        write!(out, "; cache-misses are of {}", level.in_words())?;
    }
    writeln!(out)?;

    let columns = columns(schema, &rows);
    let widths: Vec<_> = columns.iter().map(TableColumn::width).collect();
    for (column, width) in columns.iter().zip(&widths) {
        write!(out, "{:>width$}  ", column.heading)?;
    }
    writeln!(out, "WORKLOAD")?;
    for (index, row) in rows.iter().enumerate() {
        for (column, width) in columns.iter().zip(&widths) {
            write!(out, "{:>width$}  ", column.cells[index].as_deref().unwrap_or("-"))?;
        }
        write!(out, "{}", escape_controls(&row.workload.id()))?;
        if row.span != interval.span {
            write!(out, " (earlier, over {:.2} s)", seconds(row.span.ns()))?;
        }
        writeln!(out)?;
    }
    packages.into_iter().try_for_each(|package| write_package(out, schema, package))
}

fn columns(schema: &Schema, rows: &[&Row]) -> Vec<TableColumn> {
    let mut columns = Vec::new();
    let mut add = |heading: &str, cell: &dyn Fn(&Row) -> Option<String>| {
        let cells: Vec<_> = rows.iter().map(|row| cell(row)).collect();
        if cells.iter().any(Option::is_some) {
            columns.push(TableColumn { heading: escape_controls(heading).into_owned(), cells });
        }
    };
    let percent = |row: &Row, ns| Some(format!("{:.1}", 100.0 * row.share(ns)));
    let quantile = |row: &Row, q| schema.buckets.quantile_ns(&row.usage.waits, q).map(duration);
    add("CPU%", &|row| percent(row, row.usage.cpu_ns()));
    add("WAIT%", &|row| percent(row, row.usage.wait_ns()));
    for resource in Resource::ALL {
        let heading = format!("{}%", resource.name().to_uppercase());
        // Any host has a trace of each.
        if rows.iter().any(|row| row.share(row.usage.or_zero(resource.total())) >= 0.005) {
            add(&heading, &|row| percent(row, row.usage.or_zero(resource.total())));
        }
    }
    add("KILLS", &|row| row.usage.get(Field::OomKills).map(count));
    add("P50", &|row| quantile(row, 0.5));
    add("P99", &|row| Some(quantile(row, 0.99)? + &coverage_note(row.usage.wait_coverage()?)));
    add("SWITCHES", &|row| Some(count(row.usage.switches())));
    for (heading, field) in RESOURCES {
        add(heading, &|row| row.usage.get(field).map(bytes));
    }
    for (index, event) in schema.events.iter().enumerate() {
        add(&event.name, &|Row { usage, .. }| {
            let totals = usage.event(index)?;
            Some(events::brief_amount(event, totals.count) + &coverage_note(usage.coverage(totals)))
        });
    }
    for (index, metric) in schema.metrics_of(Scope::Cpu) {
        add(&metric.name, &|row| row.metric(schema, index).map(|value| format!("{value:.2}")));
    }
    columns
}

/// One line for each of its figures.
fn write_package(out: &mut Vec<u8>, schema: &Schema, package: &Row) -> io::Result<()> {
    let mut line = |value: Option<f64>, unit: &str, name: &str, note: &str| {
        let Some(value) = value else { return Ok(()) };
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        let (unit, name) = (escape_controls(unit), escape_controls(name));
        writeln!(out, "{} {value:>18.decimals$} {unit:<7} {name}{note}", package.workload.id())
    };
    for (index, event) in schema.events.iter().enumerate() {
        let Some((count, coverage)) = events::counted(event, &package.usage, index) else {
            continue;
        };
        line(count.as_f64(), &event.unit, &event.name, &coverage_note(coverage))?;
    }
    for (index, metric) in schema.metrics_of(Scope::Package) {
        line(package.metric(schema, index), &metric.unit, &metric.name, " (metric)")?;
    }
    Ok(())
}

/// What follows a count that is an estimate.
fn coverage_note(coverage: f64) -> String {
    if is_partial(coverage) { format!(" ({:.0}%)", coverage * 100.0) } else { String::new() }
}

impl TableColumn {
    fn width(&self) -> usize {
        let texts = self.cells.iter().flatten().chain([&self.heading]);
        texts.map(|text| text.chars().count()).max().unwrap_or(0)
    }
}
