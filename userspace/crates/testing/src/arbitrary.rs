//! Intervals for property tests.

use std::sync::Arc;

use cgmeter_model::*;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;

use crate::history::{SECOND, nth};

fn any_workload() -> impl Strategy<Value = Arc<Workload>> {
    let path = vec(1..=u8::MAX, 1..4).prop_map(|name| Key::Cgroup(CgroupPath::root().join(&name)));
    let key = prop_oneof![4 => path, 1 => select(vec![Key::Idle, Key::Overflow, Key::Package(1)])];
    let text = ".{0,3}".prop_map(AttributeValue::Text);
    let value = prop_oneof![text, vec(".{0,3}", 0..3).prop_map(AttributeValue::List)];
    let attributes = vec((".{0,3}".prop_map(Into::into), value), 0..3);
    (key, ".{0,3}", attributes).prop_map(|(key, name, attributes)| {
        Workload { name, attributes, ..Workload::new(key) }.into()
    })
}

/// Zero, small numbers and the largest are where an encoding is most likely to go wrong.
fn any_number() -> impl Strategy<Value = u64> {
    prop_oneof![Just(0), 0..300_u64, any::<u64>(), Just(u64::MAX)]
}

fn any_usage() -> impl Strategy<Value = Usage> {
    let fields = btree_map(select(Field::ALL), any_number(), 0..12);
    let event = (any_number(), any_number()).prop_map(|(count, ns)| EventCount::new(count, ns));
    (fields, vec(any_number(), 0..6), vec(event, 0..4), any_number(), any_number()).prop_map(
        |(fields, waits, events, charged_ns, gauges_mono_ns)| {
            let mut usage = Usage::from_iter(fields);
            usage.waits = waits;
            usage.events = events;
            usage.charged_ns = charged_ns;
            usage.gauges_mono_ns = gauges_mono_ns;
            usage
        },
    )
}

fn any_rows() -> impl Strategy<Value = Vec<Row>> {
    let culprit = (any_workload(), any_number())
        .prop_map(|(workload, wait_ns)| Culprit { workload, wait_ns });
    let span = any::<[u64; 2]>()
        .prop_map(|[start_mono_ns, end_mono_ns]| Span { start_mono_ns, end_mono_ns });
    let process = (proptest::option::of(1..u32::MAX), ".{0,3}", any_number(), any_number())
        .prop_map(|(pid, comm, cpu_ns, real_time_ns)| Process {
            pid,
            comm,
            cpu_ns,
            wait_ns: !cpu_ns,
            real_time_ns,
        });
    let row = (
        any_workload(),
        span,
        any_usage(),
        vec(culprit, 0..3),
        vec(process, 0..4),
        any::<[bool; 2]>(),
    );
    let row = row.prop_map(|(workload, span, usage, culprits, processes, [ended, folded])| Row {
        culprits,
        details: Details { processes, ..Details::default() },
        ended,
        folded,
        ..Row::new(workload, span, usage)
    });
    vec(row, 0..4)
}

/// Up to three intervals of a second each, numbered from 1.
pub fn any_intervals() -> impl Strategy<Value = Vec<Interval>> {
    let health =
        (vec(".{0,5}", 0..2), any::<Option<u64>>(), any::<u64>(), vec(any::<bool>(), 0..3));
    let health = health.prop_map(|(notes, switches, steal_ns, counting)| Health {
        host: Some(HostTotals { steal_ns, switches, interrupt_ns: 1 }),
        drops: notes.iter().cloned().zip(1..).collect(),
        notes,
        counting,
        ..Health::default()
    });
    vec((any_rows(), any_rows(), health), 1..4).prop_map(|parts| {
        let numbered = (1..).zip(parts);
        let interval = |(number, (rows, late_rows, health))| Interval {
            late_rows,
            health,
            ..nth(number, SECOND, rows)
        };
        numbered.map(interval).collect()
    })
}
