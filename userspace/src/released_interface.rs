//! What the first release offered must keep working. `userspace/released` holds what that release
//! printed and shipped, and is never updated.

use std::collections::BTreeSet;
use std::ffi::OsString;

use cgmeter_diagnose::Diagnoser;
use cgmeter_export::metrics;
use cgmeter_model::fields::{METRICS, Origin};
use cgmeter_model::{EventCount, Field, Interval, Source, SourceState, SourceStatus};
use cgmeter_testing::sample;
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
        lines.filter_map(|it| it.strip_prefix(kind)?.strip_prefix(' ')).collect();
    let gone: Vec<_> = released.iter().filter(|it| !offered.contains(**it)).collect();
    assert!(!released.is_empty() && gone.is_empty(), "these are gone: {gone:#?}");
}

/// `stat --format`, `stat --format=csv`, `stat -o` and so on, for a command and those below it.
fn flags(command: &clap::Command, name: &str) -> Vec<String> {
    let mut flags = vec![name.to_owned()];
    for arg in command.get_arguments() {
        let long = arg.get_long().unwrap_or_default();
        flags.push(format!("{name} --{long}"));
        flags.extend(arg.get_short().map(|short| format!("{name} -{short}")));
        let values = arg.get_possible_values();
        flags.extend(values.iter().map(|value| format!("{name} --{long}={}", value.get_name())));
    }
    let below = |it: &clap::Command| self::flags(it, &format!("{name} {}", it.get_name()));
    flags.extend(command.get_subcommands().flat_map(below));
    flags
}

/// Every path to a key, such as `blame.cause`.
fn keys(json: &Value) -> Vec<String> {
    let within = |(key, value): (&String, &Value)| {
        let inner = keys(value).into_iter().map(|inner| format!("{key}.{inner}"));
        Vec::from_iter(inner.chain([key.clone()]))
    };
    match json {
        Value::Object(object) => object.iter().flat_map(within).collect(),
        Value::Array(items) => items.iter().flat_map(keys).collect(),
        _ => Vec::new(),
    }
}

fn keys_of_lines(text: &[u8]) -> Vec<String> {
    let objects = serde_json::Deserializer::from_slice(text).into_iter();
    objects.flat_map(|object| keys(&object.unwrap())).collect()
}

/// One in which the first row has every field and every default event.
fn full_interval() -> Interval {
    let mut interval = sample::interval();
    let usage = &mut interval.rows[0].usage;
    Field::from_origin(Origin::OptInSource).for_each(|field| usage.set(field, 1));
    usage.events.fill(EventCount::new(1, 1));
    let (source, state) = (Source::Cgroup, SourceState::Up);
    interval.health.sources =
        vec![SourceStatus { source, state, detail: String::new(), dropped: 0 }];
    interval
}

#[test]
fn every_command_flag_and_choice_is_still_there() {
    let mut command = Cli::command();
    command.build();
    check("flag", flags(&command, "cgmeter"));
}

#[test]
fn the_sample_settings_file_still_loads() {
    let args = ["cgmeter", "run", "--config", "released/cgmeter.toml"].map(OsString::from);
    cli::parse(&args, &|_| None).unwrap();
}

#[test]
fn stat_has_every_field_and_its_csv_columns_keep_their_places() {
    let render = |format| Printer::new(format, 5).render(&full_interval()).unwrap();
    check("stat", keys_of_lines(&render(Format::Json)));
    let csv = String::from_utf8(render(Format::Csv)).unwrap();
    let header = csv.lines().next().unwrap().split(',').zip(1..);
    check("csv", header.map(|(heading, place)| format!("{place} {heading}")));
}

#[test]
fn why_has_every_field() {
    let mut diagnoser = Diagnoser::new(Some("starved"));
    diagnoser.add_interval(full_interval());
    check("why", keys(&why::json_of(&diagnoser)));
}

#[test]
fn the_history_has_every_field() {
    let intervals = Box::new([Ok(full_interval())].into_iter());
    let text = String::from_iter(json_history::pieces(intervals));
    check("history", keys_of_lines(text.as_bytes()));
}

#[test]
fn every_metric_keeps_its_type_unit_and_series() {
    let described = metrics::of_workloads().chain(metrics::of_agent()).map(|it| {
        let (kind, attribute) = (format!("{:?}", it.kind).to_lowercase(), it.attribute);
        format!("{} {kind} [{}] [{}]", it.name, it.unit, attribute.unwrap_or_default())
    });
    check("metric", described);
    let fields = METRICS.iter().flat_map(|metric| metric.fields);
    check(
        "series",
        fields.filter_map(|it| Some(format!("{} {}", it.instrument().name, it.label()?))),
    );
}
