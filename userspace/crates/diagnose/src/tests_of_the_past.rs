//! Episodes, changes and timelines, in made-up histories.

use std::collections::BTreeMap;
use std::time::Duration;

use cgmeter_model::Field::*;
use cgmeter_model::{Buckets, EventCount, IntervalTotal, Resource, Span};
use cgmeter_testing::history::{SECOND, busy, interval, period};
use cgmeter_testing::sample::{cgroup, container};

use super::*;

const WINDOW: Duration = Duration::from_secs(10);

/// For an hour. `web` waits behind `backup` and then, after a deploy, worse and behind `etl`.
fn night() -> impl Iterator<Item = Interval> {
    let (backup, etl) = (cgroup("/backup"), cgroup("/etl"));
    let pods = ["web-7d9f8b6c5d-x2x4q", "web-5bf7c8d9b4-zzz99"].map(container);
    (0..360).map(move |at| {
        let behind = match at {
            30..40 if at != 34 => Some((&backup, 0.3)),
            200..206 => Some((&etl, if at == 203 { 0.9 } else { 0.6 })),
            _ => None,
        };
        let web = busy(&pods[usize::from(at >= 100)], 0.5, behind);
        interval(at, vec![web, busy(&backup, 0.1, None), busy(&etl, 0.2, None)])
    })
}

fn search(query: Option<&str>, intervals: impl Iterator<Item = Interval>) -> Search {
    let mut finder = Search::new(query, WINDOW, Usual::default());
    intervals.for_each(|interval| finder.add_interval(interval));
    finder.end_window();
    finder
}

#[test]
fn a_search_finds_the_worst_moment_and_each_episode_across_a_restart() {
    for query in ["web", "shop/web", "app"] {
        let found = search(Some(query), night()).conclude().unwrap().diagnoses.remove(0);
        assert_eq!(found.evidence.end_unix_ns, period(2030, 2040).end_unix_ns);
        assert!(found.subject.id.contains("zzz99"));
        let episodes = found
            .episodes
            .iter()
            .map(|it| (it.period, &*it.cause.culprit.as_ref().unwrap().name, it.lost_ns / SECOND));
        assert_eq!(
            Vec::from_iter(episodes),
            [(period(2000, 2060), "etl", 39), (period(300, 400), "backup", 27)]
        );
    }
    assert!(
        search(Some("etl"), night()).conclude().unwrap().diagnoses.remove(0).episodes.is_empty()
    );
    assert!(matches!(search(Some("we"), night()).conclude(), Err(NoDiagnosis::NotFound { .. })));
    assert!(matches!(search(Some("/"), night()).conclude(), Err(NoDiagnosis::Ambiguous { .. })));
}

#[test]
fn a_note_is_shown_once_for_any_window_that_holds_it_and_for_no_other() {
    let notes_of = |numbers: std::ops::Range<usize>| {
        let noted = night().enumerate().map(|(number, mut interval)| {
            if [5, 7].contains(&number) {
                interval.health.notes.push("some stalls are missing".to_owned());
            }
            interval
        });
        let window: Vec<_> = noted.take(numbers.end).skip(numbers.start).collect();
        let mut total = IntervalTotal::default();
        for interval in &window {
            total.add(interval.clone());
        }
        let notes = search(None, window.into_iter()).conclude().unwrap().coverage.notes;
        assert_eq!(total.finish().unwrap().health.notes, notes);
        notes.len()
    };
    assert_eq!([0..5, 0..20, 5..6, 8..20].map(notes_of), [0, 1, 1, 0]);
}

#[test]
fn a_search_of_the_host_has_only_those_that_were_held_back() {
    let diagnoses = search(None, night()).conclude().unwrap().diagnoses;
    let ends = diagnoses.iter().map(|it| it.evidence.end_unix_ns);
    assert_eq!(Vec::from_iter(ends), [period(0, 2040).end_unix_ns, period(0, 310).end_unix_ns]);
    assert_eq!(diagnoses[0].coverage.length_ns, 3600 * SECOND);
}

#[test]
fn an_incident_has_one_onset() {
    let (mut finder, mut onsets) = (Search::new(None, WINDOW, Usual::default()), Vec::new());
    for interval in night() {
        finder.add_interval(interval);
        onsets.extend(finder.onset.take().map(|onset| onset.period));
    }
    assert_eq!(onsets, [period(300, 310), period(2000, 2010)]);
}

#[test]
fn a_search_finds_what_came_in_a_late_row() {
    let span = Span { start_mono_ns: 0, end_mono_ns: 10 * SECOND };
    let late = Row { span, ..busy(&cgroup("/young"), 0.1, Some((&cgroup("/hog"), 0.9))) };
    let intervals = (0..4).map(|at| Interval {
        late_rows: Vec::from_iter((at == 3).then(|| late.clone())),
        ..interval(at, vec![])
    });
    let found = search(Some("young"), intervals).conclude().unwrap().diagnoses.remove(0);
    assert_eq!(found.episodes[0].period, period(0, 10));
}

#[test]
fn a_late_row_that_reaches_into_a_window_counts_there_too() {
    let young = cgroup("/young");
    let span = Span { start_mono_ns: 0, end_mono_ns: 40 * SECOND };
    let mut finder = Search::new(Some("young"), Duration::from_secs(30), Usual::default());
    (0..4).for_each(|at| finder.add_interval(interval(at, vec![])));
    finder.add_interval(Interval {
        late_rows: vec![Row { span, ..busy(&young, 4.0, None) }],
        ..interval(4, vec![busy(&young, 1.0, Some((&cgroup("/hog"), 0.9)))])
    });
    finder.end_window();
    let total = &finder.conclude().unwrap().diagnoses[0].evidence.total;
    assert_eq!((total.span.ns(), total.usage.cpu_ns()), (20 * SECOND, 20 * SECOND));
}

#[test]
fn a_search_of_endless_jobs_keeps_the_worst_and_says_so() {
    let hog = cgroup("/hog");
    let job = |at: u64| {
        busy(&cgroup(&format!("/job-{at}")), 0.1, Some((&hog, if at == 77 { 0.9 } else { 0.2 })))
    };
    let finder =
        search(None, (0..60).map(|at| interval(at, (100 * at..100 * (at + 1)).map(job).collect())));
    assert!(finder.has_forgotten);
    let diagnoses = finder.conclude().unwrap().diagnoses;
    assert!(diagnoses.len() < 4200 && diagnoses[0].subject.id == "/job-77");
}

#[test]
fn a_moment_is_judged_within_one_schema() {
    let length_s = |at_s| {
        let mut diagnoser =
            Diagnoser::around(Some("etl"), period(0, at_s).end_unix_ns, period(10, 60));
        for mut interval in night().take(6) {
            if interval.number > 4 {
                Arc::make_mut(&mut interval.schema).buckets = Buckets::new(&[12_345]).unwrap();
            }
            diagnoser.add_interval(interval);
        }
        diagnoser.conclude(&Usual::default()).unwrap().coverage.length_ns / SECOND
    };
    assert_eq!([length_s(25), length_s(45)], [30, 20]);
}

/// Ten minutes on each side. `rows` is given whether it is after the change, and a source of noise.
fn compare(
    seed: u64,
    query: Option<&str>,
    mut rows: impl FnMut(bool, &mut fastrand::Rng) -> Vec<Row>,
) -> Comparison {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut sides = [period(0, 600), period(600, 1200)].map(|period| Side::new(period, query));
    (0..120).for_each(|at| {
        sides[usize::from(at >= 60)].add_interval(&interval(at, rows(at >= 60, &mut rng)))
    });
    Comparison::of(sides.each_ref()).unwrap()
}

fn deploy(is_after: bool, rng: &mut fastrand::Rng) -> Vec<Row> {
    let (etl, mut noise) = (cgroup("/etl"), || 0.8 + 0.4 * rng.f64());
    let pod = container(if is_after { "web-5bf7c8d9b4-zzz99" } else { "web-7d9f8b6c5d-x2x4q" });
    let mut web = busy(&pod, 0.4 * noise(), is_after.then(|| (&etl, 0.3 * noise())));
    let counts =
        [1e9, if is_after { 1.2e9 } else { 2e9 } * noise(), if is_after { 9e6 } else { 2e6 }];
    web.usage.events = counts.map(|count| EventCount::new(count as u64, SECOND)).into();
    let mut db = busy(&cgroup("/db"), 0.2 * noise(), None);
    db.usage.set(DiskStallNs, (if is_after { 1e9 } else { 0.2e9 } * noise()) as u64);
    let mut rows = vec![web, db, busy(&cgroup("/cache"), 0.3 * noise(), None)];
    rows.extend(is_after.then(|| busy(&etl, 0.9, None)));
    rows
}

#[test]
fn a_deploy_is_matched_across_its_pods_and_its_changes_are_ranked() {
    let comparison = compare(1, None, deploy);
    let figures = |it: &WorkloadChanges| {
        BTreeMap::from_iter(it.changes.iter().map(|it| (it.figure.clone(), it.after > it.before)))
    };
    let changed = Vec::from_iter(comparison.changed.iter().map(|it| (&*it.name, figures(it))));
    let misses = Figure::Misses(cgmeter_model::UsualEvent::CacheMisses);
    let web = [
        (Figure::Wait, true),
        (Figure::Ipc, false),
        (misses, true),
        (Figure::Culprit("/etl".into(), cgmeter_model::LossKind::Wait), true),
    ];
    let expected = [
        ("/etl", BTreeMap::from([(Figure::Cpu, true)])),
        ("shop/web/app", web.into()),
        ("/db", [(Figure::Stall(Resource::Disk), true)].into()),
    ];
    assert_eq!((changed, comparison.unchanged), (expected.into(), 1));
    for query in ["web", "web-7d9f8b6c5d-x2x4q", "shop/web/app"] {
        assert_eq!(
            Vec::from_iter(compare(1, Some(query), deploy).changed.iter().map(|it| &*it.name)),
            ["shop/web/app"]
        );
    }
}

#[test]
fn a_change_that_comes_late_is_a_change() {
    let (web, etl, mut at) = (cgroup("/web"), cgroup("/etl"), 0..);
    let rows = |_, rng: &mut fastrand::Rng| {
        vec![busy(
            &web,
            0.5,
            Some((&etl, 0.01 * rng.f64() + if at.next() > Some(95) { 0.5 } else { 0.0 })),
        )]
    };
    assert!(compare(1, None, rows).changed[0].changes.iter().any(|it| it.figure == Figure::Wait));
}

#[test]
fn a_kill_is_worse_than_any_wait() {
    let killed = |mut interval: Interval| {
        interval.rows[0].usage.set(OomKills, (interval.number == 300).then_some(1));
        interval.rows[0]
            .usage
            .increase(WaitNs, if interval.number == 204 { 50 * SECOND } else { 0 });
        interval
    };
    assert_eq!(
        search(Some("web"), night().map(killed)).conclude().unwrap().diagnoses[0]
            .evidence
            .end_unix_ns,
        period(2990, 3000).end_unix_ns
    );
}

#[test]
fn a_moment_is_that_of_the_worst_replica() {
    let ([calm, slow], etl) =
        (["web-7d9f8b6c5d-bbbbb", "web-7d9f8b6c5d-ccccc"].map(container), cgroup("/etl"));
    let mut diagnoser = Diagnoser::around(Some("web"), period(0, 5).end_unix_ns, period(0, 10));
    diagnoser.add_interval(interval(
        0,
        vec![busy(&calm, 0.5, None), busy(&slow, 0.5, Some((&etl, 0.5)))],
    ));
    let diagnoses = diagnoser.conclude(&Usual::default()).unwrap().diagnoses;
    assert_eq!(
        Vec::from_iter(diagnoses.iter().map(|it| &*it.subject.id)),
        ["shop/web-7d9f8b6c5d-ccccc"]
    );
}

/// Each workload's load wanders by a third, and remembers half of its last interval's.
#[test]
fn the_usual_variation_is_no_change() {
    let (workloads, hog) =
        (Vec::from_iter((0..100).map(|at| cgroup(&format!("/w{at}")))), cgroup("/hog"));
    let mut false_alarms = 0;
    for seed in 0..10 {
        let mut drifts = [0.0; 100];
        let rows = |_, rng: &mut fastrand::Rng| {
            drifts.iter_mut().for_each(|drift| *drift = 0.5 * *drift + rng.f64() - 0.5);
            workloads
                .iter()
                .zip(drifts)
                .map(|(it, drift)| busy(it, 0.3 * (1.0 + drift), Some((&hog, 0.1 * (1.0 + drift)))))
                .collect()
        };
        false_alarms += compare(seed, None, rows).changed.len();
    }
    assert!(false_alarms <= 1, "{false_alarms} of 1,000");
}

#[test]
fn a_total_has_the_sums_of_its_intervals() {
    let mut total = IntervalTotal::default();
    night()
        .filter(|interval| !(50..60).contains(&interval.number))
        .for_each(|interval| total.add(interval));
    let total = total.finish().unwrap();
    assert_eq!(total.period(), period(100, 3600));
    let sums = total.rows.iter().map(|row| {
        (row.usage.cpu_ns() / SECOND, row.blame(16).iter().map(|it| it.1).sum::<u64>() / SECOND)
    });
    assert_eq!(Vec::from_iter(sums), [(350, 0), (700, 0), (1300, 39), (450, 27)]);
}

#[test]
fn a_timeline_has_rates_and_tells_a_gap_from_rest() {
    let (web, etl) = (cgroup("/web"), cgroup("/etl"));
    for length_s in [60, 6000] {
        let (mut timelines, count) = (Timelines::new(period(0, length_s)), length_s / 10);
        let rows =
            |at| Vec::from_iter((at < count / 3).then(|| busy(&web, 0.5, Some((&etl, 0.2)))));
        let recorded = (0..count).filter(|at| !(count / 3..2 * count / 3).contains(at));
        recorded.for_each(|at| timelines.add_interval(&interval(at, rows(at))));
        let rounded = |it: TimelinePart| {
            [it.seconds[0], it.seconds[1], it.waits[3] / 100.0].map(|it| (10.0 * it).round())
        };
        let expected =
            [Some([5.0, 2.0, 5.0]), None, Some([0.0; 3])].map(|it| [it; PARTS / 3]).concat();
        assert_eq!(timelines.of(&web.key).map(|part| part.map(rounded)).to_vec(), expected);
    }
}
