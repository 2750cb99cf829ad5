//! Made-up intervals that follow each other, ten seconds each, from 10:00 UTC on 25 December 2026.

use std::sync::Arc;

use cgmeter_model::Field::*;
use cgmeter_model::{Culprit, Health, Interval, Period, Row, Span, WallClock, Workload};

use super::sample;

pub const SECOND: u64 = 1_000_000_000;
const START_UNIX_NS: u64 = 1_798_192_800 * SECOND;

/// The period between two times, which are in seconds from the start.
pub fn period(start_s: u64, end_s: u64) -> Period {
    Period::new(START_UNIX_NS + start_s * SECOND, START_UNIX_NS + end_s * SECOND)
}

/// The interval at position `at`, counting from 0. Its rows get its span.
pub fn interval(at: u64, mut rows: Vec<Row>) -> Interval {
    thread_local!(static SAMPLE: Interval = Interval { rows: Vec::new(), ..sample::interval() });
    let span = Span { start_mono_ns: 10 * SECOND * at, end_mono_ns: 10 * SECOND * (at + 1) };
    for row in &mut rows {
        row.span = span;
    }
    let clock = WallClock::new(0, START_UNIX_NS);
    let health =
        Health { cpus: 2, measures_stalls: true, measures_states: true, ..Health::default() };
    Interval { number: at + 1, span, clock, rows, health, ..SAMPLE.with(Interval::clone) }
}

/// Ten seconds of a workload that keeps `cpus` CPUs busy. `behind` gives a culprit, and how many of the
/// workload's threads wait behind it on average. Each wait takes 4 ms.
pub fn busy(workload: &Arc<Workload>, cpus: f64, behind: Option<(&Arc<Workload>, f64)>) -> Row {
    const EACH_WAIT_NS: u64 = 4_000_000;
    const EACH_RUN_NS: u64 = 1_000_000;
    const WAIT_BUCKET: usize = 48;
    let ns = |share: f64| (share * 10e9) as u64;
    let wait_ns = behind.map_or(0, |(_, threads)| ns(threads));
    let mut row = sample::row(workload.clone(), &[(CpuNs, ns(cpus)), (WaitNs, wait_ns)]);
    if let Some((culprit, _)) = behind {
        row.culprits.push(Culprit { workload: culprit.clone(), wait_ns });
    }
    row.usage.set(VoluntarySwitches, ns(cpus) / EACH_RUN_NS);
    row.usage.waits = [vec![0; WAIT_BUCKET], vec![wait_ns / EACH_WAIT_NS]].concat();
    row
}

/// The interval `number` of an agent that started at the clock's zero.
pub fn nth(number: u64, length_ns: u64, rows: Vec<Row>) -> Interval {
    thread_local!(static SAMPLE: Interval = sample::interval());
    let span = Span { start_mono_ns: (number - 1) * length_ns, end_mono_ns: number * length_ns };
    Interval { number, span, rows, ..SAMPLE.with(Interval::clone) }
}
