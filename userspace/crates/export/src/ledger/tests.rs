//! Sends intervals through the ledger to a receiver that checks the rules.

use cgmeter_model::{Culprit, Field, Span};
use proptest::prelude::*;

use super::*;

const INTERVAL_NS: u64 = 10 * TICK_NS;

/// The `n`th interval, with each row's path, CPU time and whether it ended.
fn interval(n: u64, clock_offset_ns: u64, rows: &[(&str, u64, bool)]) -> Interval {
    let span = Span { start_mono_ns: n * INTERVAL_NS, end_mono_ns: (n + 1) * INTERVAL_NS };
    let row = |&(path, cpu_ns, ended): &(&str, u64, bool)| {
        let workload = |path: &str| Arc::new(Workload::new(Key::Cgroup(path.into())));
        // The wait is in proportion to the CPU time, which also chooses the culprit.
        let culprit =
            Culprit { workload: workload(&format!("/{}", cpu_ns / 20)), wait_ns: cpu_ns * TICK_NS };
        let row = Row::new(workload(path), span, Usage::of(cpu_ns, 0));
        Row { ended, culprits: vec![culprit], ..row }
    };
    Interval {
        span,
        clock: WallClock::new(0, clock_offset_ns),
        rows: rows.iter().map(row).collect(),
        ..Interval::default()
    }
}

/// A back end that knows a series by its key and start time, and checks the rules.
#[derive(Default)]
struct Receiver {
    series: HashMap<(Key, u64), u64>,
    last_mono_ns: HashMap<Key, u64>,
    blame: HashMap<(Key, u64, String), u64>,
}

impl Receiver {
    fn store(&mut self, export: &PendingExport) {
        let key = export.workload.key.clone();
        let start_ns = export.clock.unix_ns(export.start_mono_ns);
        let is_new = !self.series.contains_key(&(key.clone(), start_ns));
        let value = self.series.entry((key.clone(), start_ns)).or_default();
        assert!(export.total.cpu_ns() >= *value, "a total ran backwards");
        *value = export.total.cpu_ns();
        let others = (export.start_mono_ns, "", export.total.or_zero(Field::BlameOthersNs));
        let named = export
            .culprits
            .iter()
            .map(|series| (series.start_mono_ns, &*series.label.name, series.total_ns));
        for (start_ns, name, total_ns) in named.chain([others]) {
            let series = (key.clone(), export.clock.unix_ns(start_ns), name.to_owned());
            assert!(self.blame.insert(series, total_ns) <= Some(total_ns), "blame ran backwards");
        }
        let end_ns = export.end_mono_ns + if export.is_stale { TICK_NS } else { 0 };
        let last_ns = self.last_mono_ns.insert(key, end_ns).unwrap_or_default();
        assert!(!is_new || export.start_mono_ns >= last_ns, "two series overlap");
        assert!(export.start_mono_ns < export.end_mono_ns);
    }
}

#[test]
fn a_brief_workload_has_a_zero_and_its_value_and_an_interval_later_a_stale_marker() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    ledger.absorb(&interval(0, 0, &[("/brief", 5, true)]));
    for (n, expected) in [(1, (true, 5, false)), (2, (false, 5, true))] {
        let export = ledger.check_out().unwrap();
        assert_eq!((export.needs_zero, export.total.cpu_ns(), export.is_stale), expected);
        ledger.confirm(&export);
        ledger.absorb(&interval(n, 0, &[]));
    }
    assert!(ledger.check_out().is_none());
}

#[test]
fn a_full_ledger_still_takes_the_workloads_that_it_has() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 2, 1);
    for n in 0..2 {
        ledger.absorb(&interval(n, 0, &[("/a", 1, false), ("/b", 2, false), ("/c", 4, false)]));
    }
    assert_eq!((ledger.due(), ledger.overflowed()), (3, 2));
    let mut totals =
        Vec::from_iter(std::iter::from_fn(|| Some(ledger.check_out()?.total.cpu_ns())));
    totals.sort_unstable();
    assert_eq!((totals, ledger.due()), (vec![2, 4, 8], 0));
}

#[test]
fn a_step_of_the_clock_starts_a_new_series() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    let totals = [(0, 0), (1, 0), (2, 3_600_000_000_000)].map(|(n, offset_ns)| {
        ledger.absorb(&interval(n, offset_ns, &[("/web", 5, false)]));
        let export = ledger.check_out().unwrap();
        ledger.confirm(&export);
        (export.total.cpu_ns(), export.needs_zero)
    });
    assert_eq!(totals, [(5, true), (10, false), (5, true)]);
}

#[test]
fn a_gauge_is_never_of_late_usage_over_one_interval() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    let span = Span { start_mono_ns: 0, end_mono_ns: 5 * INTERVAL_NS };
    let late = Row { span, ..interval(0, 0, &[("/a", 50, false)]).rows.remove(0) };
    let mut check = |n, rows: &[_], is_late: bool, expected| {
        let late_rows = Vec::from_iter(is_late.then(|| late.clone()));
        ledger.absorb(&Interval { late_rows, ..interval(n, 0, rows) });
        let failed = ledger.check_out().unwrap();
        ledger.retry(failed);
        let export = ledger.check_out().unwrap();
        let (usage, span_ns) = export.for_gauges();
        assert_eq!([export.total.cpu_ns(), usage.cpu_ns(), span_ns / INTERVAL_NS], expected);
        ledger.confirm(&export);
    };
    check(5, &[], true, [50, 50, 5]);
    check(6, &[("/a", 10, false)], true, [110, 10, 1]);
    check(8, &[("/a", 7, false)], false, [117, 7, 2]);
}

#[test]
fn a_series_starts_when_its_late_usage_did() {
    let mut ledger = Ledger::new(Temporality::Delta, 10, 1);
    let late_rows = interval(2, 0, &[("/a", 50, false)]).rows;
    ledger.absorb(&Interval { late_rows, ..interval(5, 0, &[]) });
    assert_eq!(ledger.check_out().unwrap().start_mono_ns, 2 * INTERVAL_NS);
}

/// A job ends in each of five intervals. It has used 10 in each of the three before, and 1 in that.
#[test]
fn a_gauge_shows_folded_jobs_at_the_rate_at_which_they_ran() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    let gauge = |n| {
        let mut interval = interval(n, 0, &[("/jobs", 1, false)]);
        let span = Span { start_mono_ns: (n - 3) * INTERVAL_NS, end_mono_ns: n * INTERVAL_NS };
        let job = Row::new(interval.rows[0].workload.clone(), span, Usage::of(30, 0));
        if (4..9).contains(&n) {
            interval.late_rows.push(Row { folded: true, ..job });
        }
        ledger.absorb(&interval);
        let export = ledger.check_out().unwrap();
        ledger.confirm(&export);
        assert_eq!(export.for_gauges().1, INTERVAL_NS);
        export.for_gauges().0.cpu_ns()
    };
    assert_eq!(Vec::from_iter((3..12).map(gauge)), [1, 11, 21, 31, 31, 31, 21, 11, 1]);
}

#[test]
fn an_ended_workload_that_is_refused_twice_is_given_up() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    ledger.absorb(&interval(0, 0, &[("/bad", 5, false)]));
    let export = ledger.check_out().unwrap();
    ledger.confirm(&export);
    ledger.absorb(&interval(1, 0, &[("/bad", 5, true)]));
    for (n, given_up) in [(2, false), (3, true)] {
        let export = ledger.check_out().unwrap();
        assert_eq!(ledger.defer(export, true), given_up);
        ledger.absorb(&interval(n, 0, &[]));
    }
    assert!(ledger.check_out().is_none());
}

#[test]
fn a_renamed_workload_ends_its_series_and_starts_others() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    let mut sent = |n, name: &str, ended| {
        let mut interval = interval(n, 0, &[("/a", 5, ended)]);
        Arc::make_mut(&mut interval.rows[0].workload).name = name.to_owned();
        ledger.absorb(&interval);
        let exports = Vec::from_iter(std::iter::from_fn(|| ledger.check_out()));
        for export in &exports {
            ledger.confirm(export);
        }
        let summary = |export: &PendingExport| {
            (export.workload.renames, export.total.cpu_ns(), export.is_stale)
        };
        Vec::from_iter(std::collections::BTreeSet::from_iter(exports.iter().map(summary)))
    };
    assert_eq!(sent(0, "a", false), [(0, 5, false)]);
    assert_eq!(sent(1, "b", false), [(0, 5, true), (1, 5, false)]);
    assert_eq!(sent(2, "b", true), [(1, 10, false)]);
    // It was renamed while it was stopped.
    assert_eq!(sent(3, "c", false), [(1, 10, true), (2, 5, false)]);
}

#[test]
fn a_total_starts_anew_before_it_outgrows_otlp() {
    let mut ledger = Ledger::new(Temporality::Cumulative, 10, 1);
    for n in 0..3 {
        let mut huge = interval(n, 0, &[("/huge", 1, false)]);
        huge.rows[0].usage.set(Field::WaitNs, 3 << 60);
        ledger.absorb(&huge);
        let export = ledger.check_out().unwrap();
        assert_eq!((export.needs_zero, export.total.cpu_ns()), (n != 1, 1 + n % 2));
        ledger.confirm(&export);
    }
}

#[test]
fn past_its_capacity_the_ledger_keeps_the_usage_and_counts_the_loss_of_names() {
    let mut ledger = Ledger::new(Temporality::Delta, 1, 1);
    ledger.absorb(&interval(0, 0, &[("/a", 1, true), ("/b", 2, true), ("/c", 4, true)]));
    let exports = std::iter::from_fn(|| ledger.check_out());
    let mut sent: Vec<_> =
        exports.map(|export| (export.workload.name.clone(), export.total.cpu_ns())).collect();
    sent.sort();
    assert_eq!(sent, [("a".to_owned(), 1), ("overflow".to_owned(), 6)]);
    assert_eq!(ledger.overflowed(), 2);
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    /// Each step is an interval that arrives while an export is in flight, and that
    /// export's fate. Paths end and return, and the wall clock steps.
    #[test]
    fn whatever_happens_the_receiver_ends_with_exact_totals(
        temporality in prop::sample::select(vec![Temporality::Cumulative, Temporality::Delta]),
        steps in prop::collection::vec((0..3_usize, 0..100_u64, any::<bool>(), 0..4_u8, 0..10_u8), 1..80),
    ) {
        let mut ledger = Ledger::new(temporality, 10, 1);
        let mut receiver = Receiver::default();
        let mut offset_ns = 0;
        for (n, &(path, cpu_ns, ended, fate, step)) in (0..).zip(&steps) {
            let export = ledger.check_out();
            if step == 0 {
                offset_ns += 1 << 40;
            }
            ledger.absorb(&interval(n, offset_ns, &[(["/a", "/b", "/c"][path], cpu_ns, ended)]));
            match (export, fate) {
                (None, _) => {}
                (Some(export), 0) => ledger.retry(export),
                (Some(export), 1) => {
                    let was_invalid = ledger.accounts[&series_key(&export.workload)].was_invalid;
                    let invalid = ended && temporality == Temporality::Cumulative && !was_invalid;
                    prop_assert!(!ledger.defer(export, invalid));
                }
                (Some(export), _) => {
                    receiver.store(&export);
                    ledger.confirm(&export);
                }
            }
        }
        for n in (steps.len() as u64..).take(2) {
            ledger.absorb(&interval(n, offset_ns, &[]));
            while let Some(export) = ledger.check_out() {
                receiver.store(&export);
                ledger.confirm(&export);
            }
        }
        let charged: u64 = steps.iter().map(|step| step.1).sum();
        prop_assert_eq!(receiver.series.values().sum::<u64>(), charged);
        prop_assert_eq!(receiver.blame.values().sum::<u64>(), charged * TICK_NS);
        prop_assert!(ledger.accounts.values().all(|account| !account.ended));
    }
}
