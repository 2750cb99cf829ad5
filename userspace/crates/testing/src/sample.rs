//! One interval for the tests of the outputs: a multiplexed workload with a hostile name,
//! one that it starves, one that has ended, and idle.

use std::sync::Arc;

use cgmeter_model::Field::*;
use cgmeter_model::fields::Origin;
use cgmeter_model::{
    AttributeValue, Buckets, Culprit, DerivedMetric, EventCount, Field, Formula, Health, Interval,
    Key, Row, Schema, Scope, Span, Usage, WAIT_BUCKETS, WallClock, Workload,
};

const SECOND: u64 = 1_000_000_000;
const SPAN: Span = Span { start_mono_ns: 100 * SECOND, end_mono_ns: 101 * SECOND };

pub fn schema() -> Schema {
    crate::select(&[]).unwrap().schema(Buckets::new(&[]).unwrap())
}

/// A derived metric that has the same value in every row.
pub fn constant_metric(name: &str, value: f64) -> DerivedMetric {
    DerivedMetric {
        name: name.to_owned(),
        unit: String::new(),
        description: String::new(),
        formula: String::new(),
        scope: Scope::Cpu,
        unavailable: None,
        value: Formula::Number(value),
    }
}

pub fn cgroup(path: &str) -> Arc<Workload> {
    Workload::new(Key::Cgroup(path.into())).into()
}

pub fn with_attributes(path: &str, attributes: &[(&'static str, &str)]) -> Arc<Workload> {
    let attributes =
        attributes.iter().map(|&(key, text)| (key.into(), AttributeValue::Text(text.into())));
    Workload { attributes: attributes.collect(), ..(*cgroup(path)).clone() }.into()
}

/// The container `app` of a pod in the namespace `shop`.
pub fn container(pod: &str) -> Arc<Workload> {
    let names =
        [("k8s.namespace.name", "shop"), ("k8s.pod.name", pod), ("k8s.container.name", "app")];
    let unnamed = with_attributes(&format!("/kubepods/{pod}/app"), &names);
    Workload { name: format!("{pod}/app"), kind: "container".into(), ..(*unnamed).clone() }.into()
}

/// A row like the collector's, in which each of the scheduler's fields is present, if only as zero.
pub fn row(workload: Arc<Workload>, fields: &[(Field, u64)]) -> Row {
    let zeros = Field::from_origin(Origin::Scheduler).map(|field| (field, 0));
    let mut usage: Usage = zeros.chain(fields.iter().copied()).collect();
    usage.charged_ns = usage.cpu_ns();
    Row::new(workload, SPAN, usage)
}

pub fn interval() -> Interval {
    let fields = [
        (CpuNs, 510_000_000),
        (WaitNs, 490_000_000),
        (FinishedWaitNs, 490_000_000),
        (VoluntarySwitches, 3),
        (InvoluntarySwitches, 137),
        (BlameThrottledNs, 400_000_000),
        (BlameSelfNs, 90_000_000),
        (CausedNs, SECOND),
        (QuotaThrottledNs, 200_000_000),
        (QuotaThrottledPeriods, 4),
    ];
    let mut busy = row(cgroup("/=a,\"b\"\x1b[2J"), &fields);
    busy.usage.waits = vec![0; WAIT_BUCKETS];
    // These buckets hold waits of about 2.5 ms and 7 ms.
    busy.usage.waits[46] = 130;
    busy.usage.waits[52] = 10;
    let event = |count| EventCount::new(count, 255_000_000);
    busy.usage.events = vec![event(1_500_000_000), event(1_800_000_000), EventCount::default()];
    let mut starved = row(cgroup("/starved"), &[(WaitNs, SECOND)]);
    starved.culprits.push(Culprit { workload: busy.workload.clone(), wait_ns: SECOND });
    let idle = row(Workload::new(Key::Idle).into(), &[(CpuNs, 1_490_000_000)]);
    Interval {
        resources: Vec::new(),
        is_attributed: true,
        number: 1,
        span: SPAN,
        clock: WallClock::new(SPAN.start_mono_ns, 1_798_192_800_000_000_000),
        schema: schema().into(),
        rows: vec![busy, starved, row(cgroup("/ended"), &[]), idle],
        late_rows: Vec::new(),
        health: Health { counting: vec![true, true, false], cpus: 2, ..Health::default() },
    }
}

/// The sample [`interval`], with a late row for a thread that ran throughout the 12 s before it.
pub fn with_late_row() -> Interval {
    let span = Span { start_mono_ns: 88 * SECOND, end_mono_ns: SPAN.start_mono_ns };
    let late = Row { span, ..row(cgroup("/young"), &[(CpuNs, span.ns())]) };
    Interval { late_rows: vec![late], ..interval() }
}
