//! Sums over more brief workloads than there is room for. Long paths fill that room with few of them.

use std::time::Duration;

use cgmeter_model::{Culprit, IntervalTotal, LEADERS, Pinned};
use cgmeter_testing::history::{SECOND, busy, interval, period};
use cgmeter_testing::sample::{cgroup, with_attributes};

use super::*;

const INTERVALS: u64 = 60;
const JOBS_PER_INTERVAL: u64 = 200;
const JOBS: u64 = INTERVALS * JOBS_PER_INTERVAL;

fn job_path(number: u64) -> String {
    format!("/jobs/{number}/{}", "n".repeat(4000))
}

/// Each job waits behind `/hog`, and `/web` waits behind one job in each interval. `/cron` runs and
/// ends in each, and always does less than a job. `/quiet` does least of all, first and last.
fn churn(job: fn(u64) -> Arc<Workload>) -> impl Iterator<Item = Interval> {
    let [hog, web, cron, quiet] = ["/hog", "/web", "/cron", "/quiet"].map(cgroup);
    let ended = |row| Row { ended: true, ..row };
    (0..INTERVALS).map(move |at| {
        let numbers = at * JOBS_PER_INTERVAL..(at + 1) * JOBS_PER_INTERVAL;
        let jobs = numbers.map(|number| ended(busy(&job(number), 0.5, Some((&hog, 0.125)))));
        let mut rows = Vec::from_iter(jobs);
        rows.push(busy(&web, 0.0625, Some((&rows[0].workload, 0.0625))));
        rows.push(busy(&hog, 1.0, None));
        rows.push(ended(busy(&cron, if at < 50 { 0.001 } else { 0.25 }, None)));
        if at == 0 || at == INTERVALS - 1 {
            rows.push(ended(busy(&quiet, 0.001, None)));
        }
        interval(at, rows)
    })
}

fn distinct_jobs() -> impl Iterator<Item = Interval> {
    churn(|number| cgroup(&job_path(number)))
}

/// The CPU time, the wait, and the parts that the wait is blamed on.
fn sums_ns<'a>(rows: impl Iterator<Item = &'a Row>) -> [u64; 3] {
    rows.fold([0; 3], |[cpu_ns, wait_ns, blamed_ns], row| {
        let parts_ns: u64 = row.blame(usize::MAX).iter().map(|(_, ns)| ns).sum();
        [cpu_ns + row.usage.cpu_ns(), wait_ns + row.usage.wait_ns(), blamed_ns + parts_ns]
    })
}

#[test]
fn a_folded_total_is_exact_and_so_is_a_leader_that_began_quietly() {
    let intervals = Vec::from_iter(distinct_jobs());
    let sum = |pinned| {
        let mut total = IntervalTotal::keeping(pinned);
        for interval in &intervals {
            total.add(interval.clone());
        }
        total
    };
    let total = sum(sum(Pinned::default()).leaders_to_sum_again().unwrap());
    let folded_count = total.folded_count();
    let total = total.finish().unwrap();

    let all_rows = || intervals.iter().flat_map(Interval::all_rows);
    assert_eq!(sums_ns(total.rows.iter()), sums_ns(all_rows()));
    let named = total.rows.iter().filter(|row| row.workload.path().is_some()).count();
    assert!(named >= LEADERS && folded_count > JOBS / 4);
    assert_eq!(named as u64 + folded_count, JOBS + 4);
    for path in ["/cron", "/web", "/hog"] {
        let is_its = |row: &&Row| row.workload.key == Key::Cgroup(path.into());
        assert_eq!(sums_ns(total.rows.iter().filter(is_its)), sums_ns(all_rows().filter(is_its)));
    }
}

#[test]
fn released_rows_name_every_workload_and_say_when_it_ran() {
    let intervals = Vec::from_iter(distinct_jobs());
    let mut total = IntervalTotal::default();
    let mut printed =
        Vec::from_iter(intervals.iter().filter_map(|one| total.add_and_release(one.clone())));
    let first = &printed[0].late_rows.iter().find(|row| row.usage.wait_ns() != 0).unwrap();
    assert_eq!(first.span.ns(), 10 * SECOND);
    assert!(period(0, 600).contains(printed[0].clock.unix_ns(first.span.end_mono_ns)));
    assert!(matches!(first.culprits[..], [Culprit { wait_ns: 1_250_000_000, .. }]));
    printed.extend(total.finish());

    let rows = || printed.iter().flat_map(Interval::all_rows);
    assert_eq!(sums_ns(rows()), sums_ns(intervals.iter().flat_map(Interval::all_rows)));
    let keys = foldhash::HashSet::from_iter(rows().map(|row| &row.workload.key));
    assert_eq!(keys.len() as u64, JOBS + 4);
}

#[test]
fn a_named_workload_is_exact_in_a_long_stretch_however_little_it_did() {
    let whole = period(0, 600);
    let mut long = Diagnoser::around(Some("cron"), whole.end_unix_ns, whole);
    distinct_jobs().for_each(|interval| long.add_interval(interval));
    assert!(long.folded_count() > Some(0) && !long.start_again());
    let diagnoses = long.conclude(&Usual::default()).unwrap().diagnoses;
    assert_eq!(diagnoses[0].evidence.total.usage.cpu_ns(), 25_500_000_000);
}

#[test]
fn a_search_keeps_a_mild_victim_that_lost_most_in_all_and_counts_the_rest() {
    let mut search = Search::new(None, Duration::from_secs(10), Usual::default());
    distinct_jobs().take(20).for_each(|interval| search.add_interval(interval));
    search.end_window();
    let forgotten_count = search.forgotten_count;
    let diagnoses = search.conclude().unwrap().diagnoses;
    let web = diagnoses.iter().find(|diagnosis| diagnosis.subject.id == "/web").unwrap();
    assert_eq!(web.episodes[0].period, period(0, 200));
    assert_eq!(diagnoses.len() as u64 + forgotten_count, 20 * JOBS_PER_INTERVAL + 1);
}

#[test]
fn a_forgotten_timeline_is_whole_after_a_second_reading() {
    let quiet = Key::Cgroup("/quiet".into());
    let mut timelines = Timelines::new(period(0, 600));
    for must_start_again in [true, false] {
        for interval in distinct_jobs() {
            timelines.add_interval(&interval);
            timelines.make_room(std::iter::empty);
        }
        assert_eq!(timelines.start_again_for(&[&quiet]), must_start_again);
    }
    let parts = timelines.of(&quiet).into_iter().flatten();
    assert_eq!(parts.filter(|part| part.seconds[0] > 0.0).count(), 4);
}

/// Compares a calm time, in which only `/hog` ran, with `after`.
fn compare_with_calm(after: impl Iterator<Item = Interval>) -> Comparison {
    let mut sides = [(); 2].map(|()| Side::new(period(0, 600), None));
    for at in 0..INTERVALS {
        sides[0].add_interval(&interval(at, vec![busy(&cgroup("/hog"), 1.0, None)]));
    }
    after.for_each(|interval| sides[1].add_interval(&interval));
    Comparison::of(sides.each_ref()).unwrap()
}

#[test]
fn a_storm_of_small_jobs_is_one_change() {
    let comparison = compare_with_calm(distinct_jobs().step_by(2));
    let storm = &comparison.changed[0];
    assert_eq!((&*storm.name, &storm.changes[0].figure), ("[overflow]", &Figure::Cpu));
    let [before, after] = comparison.folded_counts;
    assert!(before == 0 && (JOBS / 2 - 2 * LEADERS as u64..JOBS / 2).contains(&after), "{after}");
}

#[test]
fn the_instances_of_one_name_are_counted_past_those_that_are_listed() {
    let replica = |number| with_attributes(&job_path(number), &[("container.name", "job")]);
    let comparison = compare_with_calm(churn(replica).step_by(2));
    let [_, after] = &comparison.changed[0].instances;
    assert!(after.unlisted != 0 && after.count() == JOBS / 2);
    assert_eq!(comparison.changed[0].changes[0].after, 0.5 * JOBS_PER_INTERVAL as f64);
}
