//! Prints each run as it ends, and the tables at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use cgmeter_tests::score::advice::{self, Followed};
use cgmeter_tests::score::cases::Case;
use cgmeter_tests::score::corpus;
use cgmeter_tests::score::grade::{Grade, Mark};
use cgmeter_tests::score::marks::{self, Marks};
use cgmeter_tests::score::run::{Outcome, Run};

pub struct Tally<'a> {
    cases: Vec<&'a Case>,
    fills_the_corpus: bool,
    scores: BTreeMap<&'static str, Score>,
    /// For each kind of advice, whether it worked each time that it was followed.
    advice: BTreeMap<String, Vec<bool>>,
    failures: u32,
}

#[derive(Default)]
struct Score {
    live: Vec<Grade>,
    recorded: Vec<Grade>,
    void: usize,
}

impl<'a> Tally<'a> {
    pub fn new(cases: Vec<&'a Case>, fills_the_corpus: bool) -> Self {
        Self {
            cases,
            fills_the_corpus,
            scores: BTreeMap::new(),
            advice: BTreeMap::new(),
            failures: 0,
        }
    }

    /// Grades the chosen cases of the run in `folder`.
    pub fn add(&mut self, folder: &Path) -> Result<Run> {
        let run = Run::read(folder)?;
        let title = folder.file_name().unwrap_or_default().display();
        let chosen = |name: &str| self.cases.iter().copied().find(|case| case.name == name);
        for (name, reason) in run.skipped.iter().filter(|(name, _)| chosen(name).is_some()) {
            println!("{title}: {name}: skipped, as {reason}");
        }
        let cases = run.cases.iter().filter_map(|outcome| Some((chosen(&outcome.case)?, outcome)));
        let cases = Vec::from_iter(cases);
        if cases.is_empty() {
            return Ok(run);
        }
        let marks = marks::mark(folder, &run, &cases)?;
        let disturbance = run.is_disturbed.then(|| {
            format!("outsiders and steal took {:.0}% of the CPUs", 100.0 * run.outside_share)
        });
        for ((case, outcome), Marks { live, recorded }) in cases.into_iter().zip(marks) {
            let score = self.scores.entry(case.name).or_default();
            let heading = format!("{title}: {}", case.name);
            if let Some(reason) = disturbance.as_ref().or(outcome.void.as_ref()) {
                println!("{heading}: void, as {reason} ({})", load(outcome));
                score.void += 1;
                continue;
            }
            let grades = format!("live {}, recorded {}", live.grade, recorded.grade);
            println!("{heading}: {grades} ({})", load(outcome));
            print_reason("live", &live);
            print_reason("recorded", &recorded);
            score.live.push(live.grade);
            score.recorded.push(recorded.grade);
            if let Some(followed) = &outcome.advice {
                self.add_advice(followed);
            }
            if self.fills_the_corpus {
                corpus::add(folder, &run, outcome)?;
            }
        }
        Ok(run)
    }

    pub fn add_failure(&mut self, name: &str, err: &anyhow::Error) {
        println!("{name}: failed: {err:#}");
        self.failures += 1;
    }

    fn add_advice(&mut self, followed: &Followed) {
        let kinds = BTreeSet::from_iter(followed.entries.iter().map(advice::kind));
        let recovery = 100.0 * followed.recovery.unwrap_or(0.0);
        let result = match &followed.failure {
            Some(failure) => format!("failed: {failure}"),
            None => format!("worked: it won back {recovery:.0}%"),
        };
        println!("    advice to {} {result}", Vec::from_iter(kinds.clone()).join(" and "));
        for kind in kinds {
            self.advice.entry(kind).or_default().push(followed.failure.is_none());
        }
    }

    /// Returns whether something was graded, all of it was right, and nothing failed.
    pub fn print(&self) -> bool {
        println!("\n{:32}{:>10}{:>10}{:>7}{:>6}", "Right", "live", "recorded", "wrong", "void");
        let mut fitted = Score::default();
        let mut others = Score::default();
        for case in &self.cases {
            let Some(score) = self.scores.get(case.name) else { continue };
            score.print(case.name, if case.is_fitted { "fitted" } else { "" });
            let total = if case.is_fitted { &mut fitted } else { &mut others };
            total.live.extend(&score.live);
            total.recorded.extend(&score.recorded);
            total.void += score.void;
        }
        fitted.print("All that the rules were fitted to", "");
        others.print("All others", "");

        if !self.advice.is_empty() {
            println!("\n{:42}{:>10}", "Advice", "worked");
        }
        for (kind, results) in &self.advice {
            let worked = results.iter().filter(|has_worked| **has_worked).count();
            println!("{kind:42}{:>10}", format!("{worked}/{}", results.len()));
        }
        if self.failures > 0 {
            println!("\nRuns that could not be staged: {}", self.failures);
        }
        let worst = fitted.grades().chain(others.grades()).max();
        let has_advice_worked = self.advice.values().flatten().all(|has_worked| *has_worked);
        worst == Some(Grade::Right) && has_advice_worked && self.failures == 0
    }
}

impl Score {
    fn grades(&self) -> impl Iterator<Item = Grade> {
        self.live.iter().chain(&self.recorded).copied()
    }

    fn print(&self, name: &str, note: &str) {
        let right = |grades: &[Grade]| {
            let right = grades.iter().filter(|grade| **grade == Grade::Right).count();
            format!("{right}/{}", grades.len())
        };
        let (live, recorded) = (right(&self.live), right(&self.recorded));
        let wrong = self.grades().filter(|grade| *grade == Grade::Wrong).count();
        let line = format!("{name:34}{live:>8}{recorded:>10}{wrong:>7}{:>6}  {note}", self.void);
        println!("{}", line.trim_end());
    }
}

/// How the load fared, by its own clock.
fn load(outcome: &Outcome) -> String {
    match outcome.calm {
        Some(calm) => format!("{calm}; then {}", outcome.fault),
        None => outcome.fault.to_string(),
    }
}

fn print_reason(way: &str, mark: &Mark) {
    if mark.grade != Grade::Right {
        println!("    {way}, {}", mark.reason);
    }
}
