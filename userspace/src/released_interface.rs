//! What a release has offered must keep working. `released/interface.txt` lists those flags, fields
//! and metrics. A line leaves that list only with an upgrade step in `CHANGELOG.md`.

use std::collections::BTreeSet;
use std::ffi::OsString;

use cgmeter_diagnose::Diagnoser;
use cgmeter_export::metrics;
use cgmeter_model::fields::{METRICS, Origin};
use cgmeter_model::{EventCount, Field, Interval, Source, SourceState, SourceStatus};
use cgmeter_testing::{incidents, sample};
use clap::CommandFactory;
use serde_json::Value;

use crate::cli::{self, Cli};
use crate::serve::json_history;
use crate::view::why;
use crate::view::{Format, Printer};

/// Fails if a line of the list that starts with `kind` is not among `offered`.
fn check(kind: &str, offered: impl IntoIterator<Item = String>) {
    let offered = BTreeSet::from_iter(offered);
    let lines = include_str!("../released/interface.txt").lines();
    let released: Vec<_> =
        lines.filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' ')).collect();
    let gone: Vec<_> = released.iter().filter(|name| !offered.contains(**name)).collect();
    assert!(!released.is_empty() && gone.is_empty(), "these are gone: {gone:#?}");
}

/// `stat --format`, `stat --format=csv`, `stat -o` and so on, for a command and its subcommands.
fn flags_of(command: &clap::Command, name: &str) -> Vec<String> {
    let mut flags = vec![name.to_owned()];
    for arg in command.get_arguments() {
        let long = arg.get_long().unwrap_or_default();
        flags.push(format!("{name} --{long}"));
        if let Some(short) = arg.get_short() {
            flags.push(format!("{name} -{short}"));
        }
        for value in arg.get_possible_values() {
            flags.push(format!("{name} --{long}={}", value.get_name()));
        }
    }
    for subcommand in command.get_subcommands() {
        flags.extend(flags_of(subcommand, &format!("{name} {}", subcommand.get_name())));
    }
    flags
}

/// Every path to a key, such as `blame.cause`.
fn keys(json: &Value) -> Vec<String> {
    match json {
        Value::Object(object) => {
            let mut paths = Vec::new();
            for (key, value) in object {
                paths.push(key.clone());
                paths.extend(keys(value).into_iter().map(|inner| format!("{key}.{inner}")));
            }
            paths
        }
        Value::Array(items) => items.iter().flat_map(keys).collect(),
        _ => Vec::new(),
    }
}

fn keys_of_lines(text: &[u8]) -> Vec<String> {
    let objects = serde_json::Deserializer::from_slice(text).into_iter();
    objects.flat_map(|object| keys(&object.unwrap())).collect()
}

/// An interval whose first row has every field of the opt-in sources, and every default event.
fn full_interval() -> Interval {
    let mut interval = sample::interval();
    let usage = &mut interval.rows[0].usage;
    for field in Field::from_origin(Origin::OptInSource) {
        usage.set(field, 1);
    }
    usage.events.fill(EventCount::new(1, 1));
    interval.health.sources = vec![SourceStatus {
        source: Source::Cgroup,
        state: SourceState::Up,
        detail: String::new(),
        dropped: 0,
    }];
    interval
}

/// Between them, these intervals fill in the objects and lists that are otherwise null or empty.
fn varied_intervals() -> [Interval; 3] {
    [full_interval(), incidents::interval(), incidents::slowed()]
}

#[test]
fn every_command_flag_and_choice_is_still_there() {
    let mut command = Cli::command();
    command.build();
    check("flag", flags_of(&command, "cgmeter"));
}

#[test]
fn the_sample_settings_file_still_loads() {
    let args = ["cgmeter", "run", "--config", "released/cgmeter.toml"].map(OsString::from);
    cli::parse(&args, &|_| None).unwrap();
}

#[test]
fn stat_has_every_field_and_its_csv_columns_keep_their_places() {
    let render = |format, interval| Printer::new(format, 5).render(&interval).unwrap();
    let json = varied_intervals().map(|interval| render(Format::Json, interval)).concat();
    check("stat", keys_of_lines(&json));
    let csv = String::from_utf8(render(Format::Csv, full_interval())).unwrap();
    let header = csv.lines().next().unwrap().split(',').zip(1..);
    check("csv", header.map(|(heading, place)| format!("{place} {heading}")));
}

#[test]
fn why_has_every_field() {
    let mut offered = Vec::new();
    for interval in varied_intervals() {
        for row in &interval.rows {
            if row.workload.is_host() || !row.usage.is_active() {
                continue;
            }
            let mut diagnoser = Diagnoser::new(Some(&row.workload.id()));
            diagnoser.add_interval(interval.clone());
            offered.extend(keys(&why::json_of(diagnoser)));
        }
    }
    check("why", offered);
}

#[test]
fn the_history_has_every_field() {
    let intervals = Box::new([Ok(full_interval())].into_iter());
    let text = String::from_iter(json_history::pieces(intervals));
    check("history", keys_of_lines(text.as_bytes()));
}

#[test]
fn every_metric_keeps_its_type_unit_and_series() {
    let described = metrics::of_workloads().chain(metrics::of_agent()).map(|metric| {
        let kind = format!("{:?}", metric.kind).to_lowercase();
        let attribute = metric.attribute.unwrap_or_default();
        format!("{} {kind} [{}] [{attribute}]", metric.name, metric.unit)
    });
    check("metric", described);
    let fields = METRICS.iter().flat_map(|metric| metric.fields);
    let series =
        fields.filter_map(|field| Some(format!("{} {}", field.instrument().name, field.label()?)));
    check("series", series);
}
