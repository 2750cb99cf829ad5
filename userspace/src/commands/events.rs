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
use serde_json::json;

use super::BadSettings;
use crate::cli::{EventsCommand, ListArgs, ReportFormat, ResolveArgs};

pub fn events(command: &EventsCommand) -> Result<ExitCode> {
    let mut text = String::new();
    let complete = match command {
        EventsCommand::List(args) => list(&mut text, args).map(|()| true),
        EventsCommand::Resolve(args) => resolve(&mut text, args),
    }?;
    super::print_all(text)?;
    Ok(if complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list(out: &mut String, args: &ListArgs) -> Result<()> {
    let resolver = args.tables.resolver().map_err(BadSettings)?;
    let pattern = args.pattern.as_deref().unwrap_or_default().to_lowercase();
    let matches = |text: &str| {
        let text = text.to_lowercase();
        let after = |rest, part| Some(str::split_once(rest, part)?.1);
        pattern.split('*').try_fold(text.as_str(), after).is_some()
    };
    let listed = resolver.list(&|name, description| matches(name) || matches(description));
    let listed = listed.context("--catalog").map_err(BadSettings)?;
    if listed.is_empty() {
        info!("nothing matches `{pattern}`; --catalog adds a vendor's names");
    }
    if let ReportFormat::Json = args.format {
        return listed.iter().try_for_each(|entry| Ok(writeln!(out, "{}", json!(entry))?));
    }
    let row = |ListedName { name, kind, description, unit, scope, unavailable, .. }| {
        let kind =
            if scope == Some(Scope::Package) { format!("package {kind}") } else { kind.into() };
        let unit = if unit.is_empty() { unit } else { format!(" [{unit}]") };
        let why = unavailable.map(|why| format!(" (unavailable: {why})")).unwrap_or_default();
        [name, kind, [description, unit, why].concat().trim().to_owned()]
    };
    table(out, ["NAME", "KIND", "DESCRIPTION"], listed.into_iter().map(row).collect());
    Ok(())
}

/// Returns whether every name that the user gave was resolved.
fn resolve(out: &mut String, args: &ResolveArgs) -> Result<bool> {
    let resolver = args.events.tables.resolver().map_err(BadSettings)?;
    let asked = args.events.request();
    let (mut events, mut complete) = (Vec::new(), true);
    let (mut lists, mut metrics) = (Vec::new(), asked.metrics.to_vec());
    for name in if args.names.is_empty() { asked.events } else { &args.names } {
        match resolver.events_of(name) {
            Ok(named) => {
                events.extend(named.into_iter().map(|event| Event { required: true, ..event }));
                if resolver.means_metric(name) { &mut metrics } else { &mut lists }
                    .push(name.clone());
            }
            Err(err) => {
                error!("{err:#}");
                complete = false;
            }
        }
    }

    let only_names =
        (!events.is_empty() || !complete) && asked.metrics.is_empty() && asked.presets.is_empty();
    if args.plan || !only_names {
        let request = Request { events: &lists, metrics: &metrics, ..asked };
        let selection = resolver.select(&request).map_err(BadSettings)?;
        for (names, why) in selection.unavailable_metrics() {
            warn!("cannot work out {names}: {why}");
        }
        events = selection.events;
        if args.plan {
            plan(out, args, &resolver, &selection.plan)?;
        }
    }
    for event in &events {
        match (&event.unavailable, event.required) {
            (None, _) => {}
            (Some(why), true) => error!("cannot count {event}: {why}"),
            (Some(why), false) => warn!("cannot count {event}: {why}"),
        }
        complete &= event.unavailable.is_none() || !event.required;
    }
    if !args.plan {
        encodings(out, args.format, &events)?;
    }
    Ok(complete)
}

fn encodings(out: &mut String, format: ReportFormat, events: &[Event]) -> Result<()> {
    let mut rows = Vec::new();
    for event @ Event { name, scope, scale, unit, .. } in events {
        for Counter { pmu, encoding, cpus, .. } in &event.counters {
            let Encoding { pmu_type, config, exclude } = *encoding;
            let [config, config1, config2, config3] = config.map(|word| format!("{word:#x}"));
            let mut line = json!({
                "event": name, "pmu": pmu, "type": pmu_type, "config": config, "config1": config1,
                "config2": config2, "scope": scope,
            });
            // The rest only where they say something.
            let modes = json!(exclude);
            let modes = modes.as_object().into_iter().flatten().filter(|(_, on)| **on == true);
            let modes: Vec<_> = modes.map(|(mode, _)| mode).collect();
            let notes = [
                ("config3", (config3 != "0x0").then(|| json!(config3))),
                ("exclude", (!modes.is_empty()).then(|| json!(modes))),
                ("scale", (*scale != 1.0).then(|| json!(scale))),
                ("unit", (!unit.is_empty()).then(|| json!(unit))),
                ("cpus", cpus.as_ref().map(|cpus| json!(cpus))),
            ];
            let mut noted = Vec::new();
            for (key, value) in notes.into_iter().filter_map(|(key, value)| Some((key, value?))) {
                noted.push(format!("{key}={value}").replace(['"', '[', ']'], ""));
                line[key] = value;
            }
            if let ReportFormat::Json = format {
                writeln!(out, "{line}")?;
                continue;
            }
            let scope = line["scope"].as_str().unwrap_or_default().to_owned();
            let (name, pmu, pmu_type) = (name.clone(), pmu.clone(), pmu_type.to_string());
            rows.push([name, pmu, pmu_type, config, config1, config2, scope, noted.join(" ")]);
        }
    }
    table(out, ["EVENT", "PMU", "TYPE", "CONFIG", "CONFIG1", "CONFIG2", "SCOPE", ""], rows);
    Ok(())
}

/// Tries the groups on this host's PMU if it may, and otherwise supposes a small one.
fn plan(out: &mut String, args: &ResolveArgs, resolver: &Resolver, plan: &Plan) -> Result<()> {
    let tables = &args.events.tables;
    let is_this_host = tables.sysfs_root == Path::new("/sys") && tables.cpuid.is_none();
    let mut rows = Vec::new();
    let mut add = |pmu: &str, group: Option<usize>, fit: &str, names: Vec<&str>| {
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
            is_this_host.then(|| probe::try_groups(plan, &tables.sysfs_root, cpu)).flatten();
        let fit = if tried.is_some() { "tried" } else { "assumed" };
        let mut groups = tried.unwrap_or_else(|| plan.guess(cpu));
        for bundle in plan.split_bundles(&groups) {
            let names = Vec::from_iter(bundle.iter().map(|&c| plan.columns[c].to_string()));
            warn!("CPU {cpu} has too few free counters to count {} together", names.join(", "));
        }
        for &(alias, original) in &plan.aliases {
            groups.iter_mut().filter(|it| it.contains(&original)).for_each(|it| it.push(alias));
        }
        let placed = groups.concat();
        let left_out = plan
            .columns
            .iter()
            .enumerate()
            .filter(|(column, event)| event.on(cpu).is_some() && !placed.contains(column));
        let left_out: BTreeSet<_> = left_out.map(|(_, event)| event.to_string()).collect();
        if !left_out.is_empty() {
            warn!(
                "CPU {cpu} cannot count {}; `cgmeter doctor` says why",
                Vec::from_iter(left_out).join(", ")
            );
        }
        for (number, group) in (1..).zip(groups) {
            let names = group.iter().map(|&column| plan.columns[column].name.as_str());
            add(pmu, Some(number), fit, names.collect())?;
        }
    }
    let polled = plan.columns.iter().filter(|event| event.scope == Scope::Package);
    let polled: Vec<_> = polled.map(|event| event.name.as_str()).collect();
    if !polled.is_empty() {
        add("package", None, "polled", polled)?;
    }
    table(out, ["PMU", "GROUP", "FIT", "EVENTS"], rows);
    Ok(())
}

/// A cell that is wider than most pushes its own row along, and not the whole column.
fn table<const N: usize>(out: &mut String, headings: [&str; N], rows: Vec<[String; N]>) {
    const WIDEST: usize = 52;
    if rows.is_empty() {
        return;
    }
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(WIDEST));
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{:width$}  ", escape_controls(cell)));
        *out += cells.collect::<String>().trim_end();
        out.push('\n');
    }
}
