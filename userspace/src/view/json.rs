//! One JSON object per row. What was not measured is `null`.

use std::io::{self, Write};

use cgmeter_model::fields::Origin;
use cgmeter_model::{
    Blamed, Field, Interval, LossKind, MOST_PROCESSES, Process, Relation, RelationKind, Resource,
    Row, Scope, Slowdown, Usage, Workload, seconds,
};
use serde_json::{Map, Value, json};

use super::{active, end_time, events, replies, states};

/// Gives the name by which an output calls a culprit.
pub type NameOf = fn(&Workload) -> String;

pub fn write(out: &mut Vec<u8>, interval: &Interval, most_culprits: usize) -> io::Result<()> {
    for row in active(interval.all_rows()) {
        writeln!(out, "{}", row_object(interval, row, most_culprits))?;
    }
    Ok(())
}

fn row_object(interval: &Interval, row: &Row, most_culprits: usize) -> Value {
    let schema = &interval.schema;
    let Row { workload, usage, .. } = row;
    let attributes =
        workload.attributes.iter().map(|(key, value)| (key.to_string(), value.text().into()));
    let quantile = |rank| schema.buckets.quantile_ns(&usage.waits, rank).map(seconds);
    let metrics = schema
        .metrics_of(workload.scope())
        .map(|(index, metric)| (metric.name.clone(), row.metric(schema, index).into()));
    let blame = row.blame(most_culprits).into_iter().map(|part| blame_part(part, plain_name));
    let has_stalls = interval.has_stalls_of(row);
    let has_processes = has_stalls && !interval.health.is_withheld;
    // The nulls keep the released fields in their places. The loop below fills them in.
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
        "blame": Vec::from_iter(blame),
        "wait_max_s": row.longest_wait_ns(schema).map(seconds),
        "stalls": has_stalls.then(|| stalls(row, most_culprits, plain_name)),
        "processes": has_processes.then(|| processes(&row.details.processes)),
        "interference": interference(row, plain_name),
        "replies": interval.has_replies_of(row).then(|| replies::to_json(row, plain_name)),
        "sleeps": has_stalls.then(|| sleeps(interval, row)),
    });
    for &field in Field::ALL {
        if let Some(name) = field.json() {
            insert(&mut object, name, field_value(field, interval.figure(row, field)));
        }
    }
    for (name, loss) in [("quota_siblings", LossKind::Quota), ("lock_holders", LossKind::Lock)] {
        if !row.culprits_of(loss).is_empty() {
            object[name] = culprits(row, loss, most_culprits);
        }
    }
    merge(&mut object, states::to_json(interval, row));
    if !interval.health.sources.is_empty() && workload.scope() == Scope::Cpu {
        object["resources"] = resources(usage);
    }
    object
}

/// What closer looks saw of a row's interruptible sleep, or `null` if the interval had none.
fn sleeps(interval: &Interval, Row { details, .. }: &Row) -> Value {
    let gaps = interval.health.look_gaps;
    if interval.health.looked_ns == 0 {
        return Value::Null;
    }
    let is_called = |waker: &Workload| {
        let mut calls = details.related(RelationKind::Call);
        let is_known_call = calls.any(|call| call.workload.key == waker.key);
        (is_known_call || !gaps.calls).then_some(is_known_call)
    };
    let waker = |Relation { workload, ns, count, .. }: &Relation| {
        json!({
            "cgroup": workload.path().map(ToString::to_string),
            "name": workload.name,
            "seconds": seconds(*ns),
            "count": count,
            "is_called": is_called(workload),
        })
    };
    let wakers = Vec::from_iter(details.related(RelationKind::Wakeup).map(waker));
    let blocked_ns = details.findings.as_ref().map_or(0, |findings| findings.blocked_ns);
    let woken_ns = details.tasks.as_ref().map_or(0, |tasks| tasks.woken_sleep_ns);
    json!({
        "looked_s": seconds(interval.health.looked_ns),
        "blocked_s": (!gaps.stacks).then(|| seconds(blocked_ns)),
        "woken_s": (!gaps.wakeups).then(|| seconds(woken_ns)),
        "wakers": (!gaps.wakeups).then_some(wakers),
    })
}

/// Every field of the opt-in sources, in its own unit.
pub fn resources(usage: &Usage) -> Value {
    Field::from_origin(Origin::OptInSource).map(|field| (field.name(), usage.get(field))).collect()
}

/// A field as JSON and CSV show it: a time in seconds, and anything else as a whole number.
fn field_value(field: Field, value: Option<u64>) -> Value {
    match value {
        Some(ns) if field.unit() == "s" => seconds(ns).into(),
        value => value.into(),
    }
}

/// A name with a dot is of a member of an inner object. That object stays `null` until one of its
/// members has a value.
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

/// The parts of every stall, by resource and by what they are blamed on.
pub fn stalls(row: &Row, most_culprits: usize, name_of: NameOf) -> Value {
    let mut stalls = Vec::new();
    for resource in Resource::ALL {
        for part in row.stall_blame(resource, most_culprits) {
            let mut stall = json!({ "resource": resource });
            merge(&mut stall, blame_part(part, name_of));
            stall["basis"] = row.stall_basis(resource, part.0).name().into();
            stalls.push(stall);
        }
    }
    Value::Array(stalls)
}

/// The workloads that are blamed for one kind of loss, the worst first.
fn culprits(row: &Row, loss: LossKind, most_culprits: usize) -> Value {
    let worst = row.culprits_of(loss).into_iter().take(most_culprits);
    let objects = worst.map(|(workload, ns)| {
        json!({
            "cgroup": workload.path().map(ToString::to_string),
            "name": plain_name(workload),
            "seconds": seconds(ns),
            "basis": row.basis_of(loss),
        })
    });
    objects.collect()
}

/// A row's slowdowns, or `null` if its progress has not been sampled enough to find any.
pub fn interference(row: &Row, name_of: NameOf) -> Value {
    let slowdown = |Slowdown { workload, ns, estimate }: &Slowdown| {
        json!({
            "cgroup": workload.path().map(ToString::to_string),
            "name": name_of(workload),
            "slowdown": estimate.share,
            "low": estimate.low,
            "high": estimate.high,
            "seconds": seconds(*ns),
            "shared": estimate.shared,
            "llc_misses_per_s": estimate.misses_per_second,
            "llc_misses_factor": estimate.misses_factor,
        })
    };
    match &row.details.interference {
        Some(found) if found.examined_ns != 0 => found.slowdowns.iter().map(slowdown).collect(),
        _ => Value::Null,
    }
}

pub fn processes(processes: &[Process]) -> Value {
    let object = |process: &Process| {
        json!({
            "pid": process.pid,
            "comm": process.comm,
            "cpu_s": seconds(process.cpu_ns),
            "wait_s": seconds(process.wait_ns),
            "real_time_s": seconds(process.real_time_ns),
        })
    };
    processes.iter().take(MOST_PROCESSES).map(object).collect()
}

/// One part of a wait or a stall.
pub fn blame_part((blamed, ns): (Blamed<'_>, u64), name_of: NameOf) -> Value {
    let mut part = json!({ "cause": blamed.cause() });
    if let Blamed::Culprit(workload) = blamed {
        part["cgroup"] = workload.path().map(ToString::to_string).into();
        part["name"] = name_of(workload).into();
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
