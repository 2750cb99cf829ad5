//! `cgmeter events`: what can be counted, how it is encoded and how it would be grouped.
//! None of it needs privileges.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cgmeter_collect::probe;
use cgmeter_events::{Counter, Encoding, Event, ListedName, Plan, Request, Resolver};
use cgmeter_model::Scope;
use cgmeter_model::text::escape_controls;
use log::{error, info, warn};
use serde_json::{Value, json};

use super::BadSettings;
use crate::cli::{EventsCommand, ListArgs, ReportFormat, ResolveArgs};

/// The most characters that a table's column is padded to. A longer cell shifts the rest of its
/// own row, so that one long name does not widen the column for every row.
const MAX_COLUMN_WIDTH: usize = 52;

pub fn events(command: &EventsCommand) -> Result<ExitCode> {
    let mut text = String::new();
    let (has_succeeded, format) = match command {
        EventsCommand::List(args) => {
            list(&mut text, args)?;
            (true, args.format)
        }
        EventsCommand::Resolve(args) => (resolve(&mut text, args)?, args.format),
    };
    super::print_all(&text, format)?;
    Ok(if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list(out: &mut String, args: &ListArgs) -> Result<()> {
    let resolver = args.tables.resolver().map_err(BadSettings)?;
    let pattern = args.pattern.as_deref().unwrap_or_default().to_lowercase();
    let listed = resolver.list(&|name, description| {
        contains_pattern(name, &pattern) || contains_pattern(description, &pattern)
    });
    let listed = listed.context("--catalog").map_err(BadSettings)?;
    if listed.is_empty() {
        info!("nothing matches `{pattern}`; --catalog adds a vendor's names");
    }
    match args.format {
        ReportFormat::Json => {
            for entry in &listed {
                writeln!(out, "{}", json!(entry))?;
            }
        }
        ReportFormat::Table => {
            let rows = listed.into_iter().map(list_row).collect();
            write_table(out, ["NAME", "KIND", "DESCRIPTION"], rows);
        }
    }
    Ok(())
}

/// Whether `text`, in any case, contains `lowercase_pattern`, in which `*` stands for any text.
fn contains_pattern(text: &str, lowercase_pattern: &str) -> bool {
    let text = text.to_lowercase();
    let mut rest = text.as_str();
    for part in lowercase_pattern.split('*') {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    true
}

fn list_row(listed: ListedName) -> [String; 3] {
    let ListedName { name, kind, mut description, unit, scope, unavailable, .. } = listed;
    let kind = if scope == Some(Scope::Package) { format!("package {kind}") } else { kind.into() };
    if !unit.is_empty() {
        description += &format!(" [{unit}]");
    }
    if let Some(why) = unavailable {
        description += &format!(" (unavailable: {why})");
    }
    [name, kind, description.trim().to_owned()]
}

/// Returns whether every name that the user gave was resolved.
fn resolve(out: &mut String, args: &ResolveArgs) -> Result<bool> {
    let resolver = args.events.tables.resolver().map_err(BadSettings)?;
    let asked = args.events.request();
    let names = if args.names.is_empty() { asked.events } else { &args.names };
    let mut events = Vec::new();
    let mut lists = Vec::new();
    let mut metrics = asked.metrics.to_vec();
    let mut is_all_resolved = true;
    for name in names {
        match resolver.events_of(name) {
            Ok(named) => {
                events.extend(named.into_iter().map(|event| Event { required: true, ..event }));
                if resolver.means_metric(name) {
                    metrics.push(name.clone());
                } else {
                    lists.push(name.clone());
                }
            }
            Err(err) => {
                error!("{err:#}");
                is_all_resolved = false;
            }
        }
    }

    let has_names = !events.is_empty() || !is_all_resolved;
    let has_only_names = has_names && asked.metrics.is_empty() && asked.presets.is_empty();
    if args.plan || !has_only_names {
        let request = Request { events: &lists, metrics: &metrics, ..asked };
        let selection = resolver.select(&request).map_err(BadSettings)?;
        for (names, why) in selection.unavailable_metrics() {
            warn!("cannot work out {names}: {why}");
        }
        events = selection.events;
        if args.plan {
            write_plan(out, args, &resolver, &selection.plan)?;
        }
    }
    for event in &events {
        let Some(why) = &event.unavailable else { continue };
        if event.required {
            error!("cannot count {event}: {why}");
            is_all_resolved = false;
        } else {
            warn!("cannot count {event}: {why}");
        }
    }
    if !args.plan {
        write_encodings(out, args.format, &events)?;
    }
    Ok(is_all_resolved)
}

fn write_encodings(out: &mut String, format: ReportFormat, events: &[Event]) -> Result<()> {
    let mut rows = Vec::new();
    for event in events {
        for counter in &event.counters {
            let Encoding { pmu_type, config, .. } = counter.encoding;
            let [config, config1, config2, _] = config.map(|word| format!("{word:#x}"));
            let optional = optional_fields(event, counter);
            match format {
                ReportFormat::Json => {
                    let mut line = json!({
                        "event": event.name, "pmu": counter.pmu, "type": pmu_type, "config": config,
                        "config1": config1, "config2": config2, "scope": event.scope,
                    });
                    for (key, value) in optional {
                        line[key] = value;
                    }
                    writeln!(out, "{line}")?;
                }
                ReportFormat::Table => {
                    let scope = json!(event.scope).as_str().unwrap_or_default().to_owned();
                    let notes: Vec<_> = optional
                        .iter()
                        .map(|(key, value)| format!("{key}={value}").replace(['"', '[', ']'], ""))
                        .collect();
                    rows.push([
                        event.name.clone(),
                        counter.pmu.clone(),
                        pmu_type.to_string(),
                        config,
                        config1,
                        config2,
                        scope,
                        notes.join(" "),
                    ]);
                }
            }
        }
    }
    write_table(out, ["EVENT", "PMU", "TYPE", "CONFIG", "CONFIG1", "CONFIG2", "SCOPE", ""], rows);
    Ok(())
}

/// The fields of an encoding that are printed only if they differ from their defaults.
fn optional_fields(event: &Event, counter: &Counter) -> Vec<(&'static str, Value)> {
    let Encoding { config: [.., config3], exclude, .. } = counter.encoding;
    let mut fields = Vec::new();
    if config3 != 0 {
        fields.push(("config3", json!(format!("{config3:#x}"))));
    }
    let exclude = json!(exclude);
    let modes = exclude.as_object().into_iter().flatten();
    let excluded_modes: Vec<_> =
        modes.filter(|(_, is_excluded)| **is_excluded == true).map(|(mode, _)| mode).collect();
    if !excluded_modes.is_empty() {
        fields.push(("exclude", json!(excluded_modes)));
    }
    if event.scale != 1.0 {
        fields.push(("scale", json!(event.scale)));
    }
    if !event.unit.is_empty() {
        fields.push(("unit", json!(event.unit)));
    }
    if let Some(cpus) = &counter.cpus {
        fields.push(("cpus", json!(cpus)));
    }
    fields
}

/// Writes the groups in which the events would be counted. They are tried on this host's PMU if we
/// may open counters. Otherwise the grouping assumes a small PMU.
fn write_plan(
    out: &mut String,
    args: &ResolveArgs,
    resolver: &Resolver,
    plan: &Plan,
) -> Result<()> {
    let tables = &args.events.tables;
    let is_this_host = tables.sysfs_root == Path::new("/sys") && tables.cpuid.is_none();
    let mut rows = Vec::new();
    let mut add_group = |pmu: &str, group: Option<usize>, fit: &str, names: Vec<&str>| {
        if let ReportFormat::Json = args.format {
            let line = json!({ "pmu": pmu, "group": group, "fit": fit, "events": names });
            return writeln!(out, "{line}");
        }
        let group = group.map_or("-".to_owned(), |group| group.to_string());
        rows.push([pmu.to_owned(), group, fit.to_owned(), names.join(", ")]);
        Ok(())
    };
    for (pmu, cpu) in resolver.machine.kinds_of_core() {
        let tried =
            if is_this_host { probe::try_groups(plan, &tables.sysfs_root, cpu) } else { None };
        let fit = if tried.is_some() { "tried" } else { "assumed" };
        let mut groups = tried.unwrap_or_else(|| plan.guess(cpu));
        for bundle in plan.split_bundles(&groups) {
            let names: Vec<_> =
                bundle.iter().map(|&column| plan.columns[column].to_string()).collect();
            warn!("CPU {cpu} has too few free counters to count {} together", names.join(", "));
        }
        for &(alias, original) in &plan.aliases {
            for group in &mut groups {
                if group.contains(&original) {
                    group.push(alias);
                }
            }
        }
        warn_of_left_out(plan, cpu, &groups.concat());
        for (number, group) in (1..).zip(groups) {
            let names = group.iter().map(|&column| plan.columns[column].name.as_str());
            add_group(pmu, Some(number), fit, names.collect())?;
        }
    }
    let polled = plan.columns.iter().filter(|event| event.scope == Scope::Package);
    let polled: Vec<_> = polled.map(|event| event.name.as_str()).collect();
    if !polled.is_empty() {
        add_group("package", None, "polled", polled)?;
    }
    write_table(out, ["PMU", "GROUP", "FIT", "EVENTS"], rows);
    Ok(())
}

/// Warns of the events that are meant for `cpu`, but are in none of its groups.
fn warn_of_left_out(plan: &Plan, cpu: u32, grouped_columns: &[usize]) {
    let mut left_out = BTreeSet::new();
    for (column, event) in plan.columns.iter().enumerate() {
        if event.on(cpu).is_some() && !grouped_columns.contains(&column) {
            left_out.insert(event.to_string());
        }
    }
    if !left_out.is_empty() {
        let names = Vec::from_iter(left_out).join(", ");
        warn!("CPU {cpu} cannot count {names}; `cgmeter doctor` says why");
    }
}

/// Writes aligned columns. A table with no rows gets no headings either.
fn write_table<const N: usize>(out: &mut String, headings: [&str; N], mut rows: Vec<[String; N]>) {
    if rows.is_empty() {
        return;
    }
    rows.insert(0, headings.map(String::from));
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        widest.unwrap_or(0).min(MAX_COLUMN_WIDTH)
    });
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line += &format!("{:width$}  ", escape_controls(cell));
        }
        out.push_str(line.trim_end());
        out.push('\n');
    }
}
