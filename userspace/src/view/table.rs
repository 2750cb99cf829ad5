//! A table for people: the busiest workload first, and no column that is wholly absent.

use std::cmp::Reverse;
use std::io::{self, Write};

use cgmeter_model::text::escape_controls;
use cgmeter_model::{Field, Interval, Resource, Row, Schema, Scope, seconds};

use super::figures::{self, bytes, count, is_partial};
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

/// Every host has a trace of each kind of stall, so a stall gets a column only once a workload
/// loses this share of the time to it.
const LEAST_STALL_SHARE: f64 = 0.005;

/// How many callers wait for it at a time, and how many replies it waits for.
const REPLIES: [(&str, Field); 2] = [("OWES", Field::ReplyOwedNs), ("AWAITS", Field::ReplyWaitNs)];

/// Fewer would be shown as 0.0.
const LEAST_WAITING: f64 = 0.05;

struct TableColumn {
    heading: String,
    cells: Vec<Option<String>>,
}

pub fn write(out: &mut Vec<u8>, interval: &Interval, is_first: bool) -> io::Result<()> {
    let schema = &interval.schema;
    let (mut rows, packages): (Vec<_>, Vec<_>) =
        active(interval.all_rows()).partition(|row| row.workload.scope() == Scope::Cpu);
    rows.sort_by_key(|row| {
        let is_late = row.span != interval.span;
        (is_late, row.workload.is_host(), Reverse(row.usage.cpu_ns()))
    });

    if !is_first {
        writeln!(out)?;
    }
    write_title(out, interval, &rows)?;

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
    for package in packages {
        write_package(out, schema, package)?;
    }
    Ok(())
}

/// The line above the table gives the time, and says which cache the misses are of.
fn write_title(out: &mut Vec<u8>, interval: &Interval, rows: &[&Row]) -> io::Result<()> {
    let interval_s = seconds(interval.span.ns());
    write!(out, "{}, over {interval_s:.2} s", end_time(interval, interval.span))?;
    let is_counted = |index: usize| rows.iter().any(|row| row.usage.event(index).is_some());
    let events = interval.schema.events.iter().enumerate();
    let mut counted = events.filter(|(index, _)| is_counted(*index));
    if let Some(level) = counted.find_map(|(_, event)| event.cache_level) {
        write!(out, "; cache-misses are of {}", level.in_words())?;
    }
    writeln!(out)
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
    let quantile =
        |row: &Row, rank| schema.buckets.quantile_ns(&row.usage.waits, rank).map(figures::quantile);
    add("CPU%", &|row| percent(row, row.usage.cpu_ns()));
    add("WAIT%", &|row| percent(row, row.usage.wait_ns()));
    for resource in Resource::ALL {
        let heading = format!("{}%", resource.name().to_uppercase());
        let stall_ns = |row: &Row| row.usage.or_zero(resource.total());
        if rows.iter().any(|row| row.share(stall_ns(row)) >= LEAST_STALL_SHARE) {
            add(&heading, &|row| percent(row, stall_ns(row)));
        }
    }
    for (heading, field) in REPLIES {
        let waiting = |row: &Row| row.share(row.usage.or_zero(field));
        if rows.iter().any(|row| waiting(row) >= LEAST_WAITING) {
            add(heading, &|row| Some(format!("{:.1}", waiting(row))));
        }
    }
    add("PAUSED%", &|row| percent(row, row.usage.get(Field::PausedNs)?));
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

/// Writes one line for each figure of a CPU package.
fn write_package(out: &mut Vec<u8>, schema: &Schema, package: &Row) -> io::Result<()> {
    let id = escape_controls(&package.workload.id()).into_owned();
    let mut line = |value: Option<f64>, unit: &str, name: &str, note: &str| {
        let Some(value) = value else { return Ok(()) };
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        let unit = escape_controls(unit);
        let name = escape_controls(name);
        writeln!(out, "{id} {value:>18.decimals$} {unit:<7} {name}{note}")
    };
    for (index, event) in schema.events.iter().enumerate() {
        let Some((amount, coverage)) = events::amount_and_coverage(event, &package.usage, index)
        else {
            continue;
        };
        line(amount.as_f64(), &event.unit, &event.name, &coverage_note(coverage))?;
    }
    for (index, metric) in schema.metrics_of(Scope::Package) {
        line(package.metric(schema, index), &metric.unit, &metric.name, " (metric)")?;
    }
    Ok(())
}

/// A count that is an estimate is followed by its coverage.
fn coverage_note(coverage: f64) -> String {
    if is_partial(coverage) { format!(" ({:.0}%)", coverage * 100.0) } else { String::new() }
}

impl TableColumn {
    fn width(&self) -> usize {
        let texts = self.cells.iter().flatten().chain([&self.heading]);
        texts.map(|text| text.chars().count()).max().unwrap_or(0)
    }
}
