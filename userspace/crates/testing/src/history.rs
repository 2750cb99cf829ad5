//! Made-up intervals that follow each other, ten seconds each, from 10:00 UTC on 25 December 2026.

use std::sync::Arc;

use cgmeter_model::Field::*;
use cgmeter_model::{Culprit, Health, Interval, Period, Row, Span, WallClock, Workload};

use super::sample;

pub const SECOND: u64 = 1_000_000_000;
const START_UNIX_NS: u64 = 1_798_192_800 * SECOND;

/// In seconds from the start.
pub fn period(start_s: u64, end_s: u64) -> Period {
    Period::new(START_UNIX_NS + start_s * SECOND, START_UNIX_NS + end_s * SECOND)
}

/// The first has the position 0.
pub fn interval(at: u64, mut rows: Vec<Row>) -> Interval {
    thread_local!(static SAMPLE: Interval = Interval { rows: Vec::new(), ..sample::interval() });
    let span = Span { start_mono_ns: 10 * SECOND * at, end_mono_ns: 10 * SECOND * (at + 1) };
    rows.iter_mut().for_each(|row| row.span = span);
    let (clock, health) = (
        WallClock::new(0, START_UNIX_NS),
        Health { cpus: 2, measures_stalls: true, ..Health::default() },
    );
    Interval { number: at + 1, span, clock, rows, health, ..SAMPLE.with(Interval::clone) }
}

/// It runs on so many CPUs, and so many of its threads wait behind the culprit, 4 ms at a time.
pub fn busy(workload: &Arc<Workload>, cpus: f64, behind: Option<(&Arc<Workload>, f64)>) -> Row {
    let ns = |share: f64| (share * 10e9) as u64;
    let wait_ns = behind.map_or(0, |(_, threads)| ns(threads));
    let mut row = sample::row(workload.clone(), &[(CpuNs, ns(cpus)), (WaitNs, wait_ns)]);
    row.culprits.extend(behind.map(|(culprit, _)| Culprit { workload: culprit.clone(), wait_ns }));
    row.usage.waits = [vec![0; 48], vec![wait_ns / 4_000_000]].concat();
    row
}

/// The interval `number` of an agent that started at the clock's zero.
pub fn nth(number: u64, length_ns: u64, rows: Vec<Row>) -> Interval {
    thread_local!(static SAMPLE: Interval = sample::interval());
    let span = Span { start_mono_ns: (number - 1) * length_ns, end_mono_ns: number * length_ns };
    Interval { number, span, rows, ..SAMPLE.with(Interval::clone) }
}
