//! One JSON object per row. What was not measured is `null`.

use std::io::{self, Write};

use cgmeter_model::fields::Origin;
use cgmeter_model::{
    Blamed, Field, Interval, MOST_PROCESSES, Process, Resource, Row, Scope, Slowdown, Usage,
    Workload, seconds,
};
use serde_json::{Map, Value, json};

use super::{active, end_time, events};

pub fn write(out: &mut Vec<u8>, interval: &Interval, culprits: usize) -> io::Result<()> {
    let schema = &interval.schema;
    for row @ Row { workload, usage, .. } in active(interval.all_rows()) {
        let attributes =
            workload.attributes.iter().map(|(key, it)| (key.to_string(), it.text().into()));
        let quantile = |quantile| schema.buckets.quantile_ns(&usage.waits, quantile).map(seconds);
        let metrics = schema.metrics_of(workload.scope());
        let metrics = metrics.map(|(at, it)| (it.name.clone(), row.metric(schema, at).into()));
        // The nulls keep the released fields in their places. The table of fields fills them in.
        let mut object = json!({
            "time": end_time(interval, row.span),
            "interval_s": seconds(row.span.ns()),
            "cgroup": workload.path().map(ToString::to_string),
            "kind": workload.kind,
            "name": workload.name,
            "attributes": attributes.collect::<Map<_, _>>(),
            "cpu_s": null,
            "wait_s": null,
            "waits": usage.get(Field::WaitNs).map(|_| usage.wait_count()),
            "wait_p50_s": quantile(0.5),
            "wait_p99_s": quantile(0.99),
            "wait_coverage": usage.wait_coverage(),
            "switches": null,
            "events": events::to_json(schema, row),
            "metrics": metrics.collect::<Map<_, _>>(),
            "blame": Vec::from_iter(row.blame(culprits).into_iter().map(|it| part(it, plain_name))),
            "wait_max_s": row.longest_wait_ns(schema).map(seconds),
            "stalls": interval.has_stalls_of(row).then(|| stalls(row, culprits, plain_name)),
            "processes": interval.has_stalls_of(row).then(|| processes(&row.details.processes)),
            "interference": interference(row, plain_name),
        });
        for (&field, name) in Field::ALL.iter().filter_map(|field| Some((field, field.json()?))) {
            insert(&mut object, name, value(field, interval.figure(row, field)));
        }
        if !interval.health.sources.is_empty() && workload.scope() == Scope::Cpu {
            object["resources"] = resources(usage);
        }
        writeln!(out, "{object}")?;
    }
    Ok(())
}

/// Every field of the opt-in sources, in its own unit.
pub fn resources(usage: &Usage) -> Value {
    Field::from_origin(Origin::OptInSource).map(|it| (it.name(), usage.get(it))).collect()
}

/// A field as JSON and CSV show it: a time in seconds, and anything else as a whole number.
fn value(field: Field, value: Option<u64>) -> Value {
    match value {
        Some(ns) if field.unit() == "s" => seconds(ns).into(),
        value => value.into(),
    }
}

/// An object within the row is `null` until one of its fields has a value.
fn insert(object: &mut Value, name: &str, value: Value) {
    match name.split_once('.') {
        None => object[name] = value,
        Some((outer, inner)) => {
            let outer = &mut object[outer];
            if !(outer.is_null() && value.is_null()) {
                outer[inner] = value;
            }
        }
    }
}

/// The parts of every stall. `name` gives what to call a culprit.
pub fn stalls(row: &Row, culprits: usize, name: fn(&Workload) -> String) -> Value {
    let parts_of = |resource: Resource| {
        row.stall_blame(resource, culprits).into_iter().map(move |it| {
            let mut stall = json!({ "resource": resource });
            merge(&mut stall, part(it, name));
            stall
        })
    };
    Resource::ALL.into_iter().flat_map(parts_of).collect()
}

/// `null` unless its progress has been sampled enough to say.
pub fn interference(row: &Row, name: fn(&Workload) -> String) -> Value {
    let slowdown = |Slowdown { workload, ns, estimate }: &Slowdown| {
        json!({
            "cgroup": workload.path().map(ToString::to_string),
            "name": name(workload),
            "slowdown": estimate.share,
            "low": estimate.low,
            "high": estimate.high,
            "seconds": seconds(*ns),
            "shared": estimate.shared,
            "llc_misses_per_s": estimate.misses_per_second,
            "llc_misses_factor": estimate.misses_factor,
        })
    };
    let found = row.details.interference.as_ref().filter(|it| it.examined_ns != 0);
    found.map(|it| Value::from_iter(it.slowdowns.iter().map(slowdown))).into()
}

pub fn processes(processes: &[Process]) -> Value {
    let process = |Process { pid, comm, cpu_ns, wait_ns, real_time_ns }: &Process| {
        let [cpu, wait, real_time] = [cpu_ns, wait_ns, real_time_ns].map(|ns| seconds(*ns));
        json!({ "pid": pid, "comm": comm, "cpu_s": cpu, "wait_s": wait, "real_time_s": real_time })
    };
    processes.iter().take(MOST_PROCESSES).map(process).collect()
}

/// One part of a wait or a stall.
pub fn part((blamed, ns): (Blamed<'_>, u64), name: fn(&Workload) -> String) -> Value {
    let mut part = json!({ "cause": blamed.cause() });
    if let Blamed::Culprit(workload) = blamed {
        part["cgroup"] = workload.path().map(ToString::to_string).into();
        part["name"] = name(workload).into();
    }
    part["seconds"] = seconds(ns).into();
    part
}

/// Adds the members of `more` to an object.
pub fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

fn plain_name(workload: &Workload) -> String {
    workload.name.clone()
}
