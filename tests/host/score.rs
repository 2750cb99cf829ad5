//! The grading of `cargo xtask score`, and its corpus of recordings.

use std::thread;

use anyhow::{Result, ensure};
use cgmeter_tests::score::expected::{Detail, Expected, QUOTA_FILES};
use cgmeter_tests::score::grade::Grade::{self, Missed, Partly, Right, Wrong};
use cgmeter_tests::score::grade::Grader;
use cgmeter_tests::score::marks::mark_text;
use cgmeter_tests::score::meter::{Call, Figures, Period};
use cgmeter_tests::score::questions::Answer;
use cgmeter_tests::score::{cases, corpus};
use serde_json::{Value, json};

pub fn the_corpus_is_answered_rightly() -> Result<()> {
    let all = cases::all();
    let names = corpus::names()?;
    ensure!(!names.is_empty(), "tests/corpus has no recording; run `cargo xtask score --corpus`");
    let replay = |name: &String| {
        let mark = corpus::replay(cases::named(&all, name)?)?;
        ensure!(mark.grade == Right, "{}: {}", mark.grade, mark.reason);
        Ok(())
    };
    let mut failures = Vec::new();
    for names in names.chunks(2 * thread::available_parallelism()?.get()) {
        thread::scope(|scope| {
            let threads = Vec::from_iter(names.iter().map(|name| scope.spawn(|| replay(name))));
            for (name, thread) in names.iter().zip(threads) {
                if let Err(err) = thread.join().expect("a replay panicked") {
                    failures.push(format!("{name}: {err:#}"));
                }
            }
        });
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

pub fn answers_are_graded_by_what_they_would_do() -> Result<()> {
    let hog = Expected::cause("api", &["neighbour"]).because_of("batch");
    let victim = line("api", "neighbour", Some("batch"));
    let restrain = |name| json!([{ "action": "restrain", "cgroup": path(name) }]);
    check(&hog, &[with(&victim, "advice", restrain("batch"))], Right)?;
    check(&hog, &[victim.clone(), line("users", "dependency", Some("api"))], Right)?;
    check(&hog, &[victim.clone(), line("/case-2/api", "neighbour", Some("/"))], Right)?;
    check(&hog, &[line("api", "neighbour", None)], Partly)?;
    check(&hog, &[line("api", "disk", Some("batch"))], Partly)?;
    check(&hog, &[line("api", "none", None)], Missed)?;
    check(&hog, &[], Missed)?;
    check(&hog, &[line("api", "neighbour", Some("/"))], Wrong)?;
    check(&hog, &[victim.clone(), line("batch", "own_threads", None)], Wrong)?;
    check(&hog, &[victim.clone(), line("users", "neighbour", Some("api"))], Wrong)?;
    check(&hog, &[with(&victim, "advice", restrain("api"))], Wrong)?;
    check(&hog, &[with(&victim, "root", json!({ "cgroup": path("users") }))], Wrong)?;

    let quota = Expected::cause("api", &["quota"]).limit("api", QUOTA_FILES);
    let throttled = line("api", "quota", None);
    let limit_on = |name| json!({ "limits": [{ "cgroup": path(name), "file": "cpu.max" }] });
    let complete = with(&throttled, "evidence", limit_on("api"));
    check(&quota, std::slice::from_ref(&complete), Right)?;
    check(&quota, &[with(&throttled, "evidence", limit_on("pod"))], Partly)?;
    check(&quota.with(Detail::Words("summary", "throttled")), &[complete], Partly)?;

    let client = line("client", "quota", None);
    check(&Expected::healthy("api"), &[line("api", "none", None)], Right)?;
    check(&Expected::healthy("api"), std::slice::from_ref(&client), Wrong)?;
    check(&Expected::unharmed("api"), &[client], Right)?;
    check(&Expected::unharmed("api"), &[line("api", "unknown", None)], Wrong)?;

    let text = |columns, lines, is_quiet| {
        mark_text(&Answer::Text(vec!["█".repeat(columns); lines]), is_quiet).grade
    };
    let grades = [text(100, 1, true), text(100, 2, false), text(101, 1, false), text(9, 2, true)];
    ensure!(grades == [Right, Right, Partly, Partly], "text is graded {grades:?}");
    Ok(())
}

pub fn harm_and_recovery_are_judged_by_the_load() -> Result<()> {
    // The calls that were served and that failed in a second, and the time of each.
    let figures = |served: usize, failed: usize, seconds: f64| {
        let times = [vec![Some(seconds); served], vec![None; failed]].concat();
        let calls = times.into_iter().map(|seconds| Call { end_unix_s: 0.5, seconds });
        let too_late = Call { end_unix_s: 1.5, seconds: None };
        Figures::of(calls.chain([too_late]), Period { start_unix_s: 0.0, end_unix_s: 1.0 })
    };
    let calm = figures(100, 0, 0.004);
    let (slow, starved) = (figures(100, 0, 0.024), figures(20, 0, 0.004));
    ensure!(!figures(90, 0, 0.005).is_worse_than(&calm), "noise is taken for harm");
    for hurt in [slow, starved, figures(85, 15, 0.004), figures(0, 0, 0.0)] {
        ensure!(hurt.is_worse_than(&calm), "{hurt} is not taken for harm");
    }
    ensure!(calm.is_served_within(0.01) && !slow.is_served_within(0.01), "the promise is ignored");
    for (fault, after, expected) in [
        (slow, figures(100, 0, 0.009), 0.75),
        (slow, figures(10, 90, 0.004), 0.0),
        (starved, figures(40, 0, 0.004), 0.25),
    ] {
        let recovery = after.recovery(&calm, &fault);
        ensure!((recovery - expected).abs() < 1e-9, "{fault}, then {after}, is {recovery}");
    }
    Ok(())
}

fn check(expected: &Expected, lines: &[Value], grade: Grade) -> Result<()> {
    let mark = Grader { expected, cgroup: "/case" }.grade(lines);
    ensure!(mark.grade == grade, "{mark:?} is not {grade}, for {}", Value::from(lines));
    Ok(())
}

fn line(name: &str, verdict: &str, culprit: Option<&str>) -> Value {
    let culprit = culprit.map(|name| json!({ "cgroup": path(name) }));
    json!({ "cgroup": path(name), "verdict": verdict, "culprit": culprit })
}

fn with(line: &Value, member: &str, value: Value) -> Value {
    let mut line = line.clone();
    line[member] = value;
    line
}

fn path(name: &str) -> String {
    if name.starts_with('/') { name.to_owned() } else { format!("/case/{name}") }
}
