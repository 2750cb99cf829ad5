//! Asks a run's recording, and marks those answers and the live ones. It needs no root.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::cases::Case;
use super::grade::{Grade, Grader, Mark};
use super::questions::{Answer, ask_recording, time};
use super::run::{Outcome, Run, Times, recording_in};
use super::write_json;

/// Text about the host must fit a terminal of this width.
const MOST_COLUMNS: usize = 100;

/// The worst mark of each way of asking.
pub struct Marks {
    pub live: Mark,
    pub recorded: Mark,
}

/// The questions that have been put to a recording, by their arguments.
pub struct Recording<'a> {
    path: &'a Path,
    times: Times,
    answers: BTreeMap<String, Answer>,
}

/// Marks each of the cases, and leaves the recording's answers in the run's folder.
pub fn mark(folder: &Path, run: &Run, cases: &[(&Case, &Outcome)]) -> Result<Vec<Marks>> {
    let path = recording_in(folder);
    let mut recording = Recording::new(&path, run.times);
    let mut marks = Vec::new();
    for (case, outcome) in cases {
        let grader = Grader { expected: &case.expected, cgroup: &outcome.cgroup };
        let live = Mark::worst([
            of_question("by name", outcome.live_by_name.grade(&grader)),
            of_question("the host", run.live_about_the_host.grade(&grader)),
        ]);
        marks.push(Marks { live, recorded: recording.mark(&grader)? });
    }
    write_json(&folder.join("answers.json"), &recording.answers)?;
    Ok(marks)
}

impl<'a> Recording<'a> {
    pub fn new(path: &'a Path, times: Times) -> Self {
        Self { path, times, answers: BTreeMap::new() }
    }

    /// Asks about the fault's time and about all of the recording, by name and about the host.
    pub fn mark(&mut self, grader: &Grader) -> Result<Mark> {
        let Times { recording_start_unix_s, fault } = self.times;
        let middle = time(fault.start_unix_s + fault.seconds() / 2.0);
        let subject = format!("{}/{}", grader.cgroup, grader.expected.subject);
        let mut marks = Vec::new();
        // With no end, the answer would come to note the time since the recording as a gap.
        let whole = format!("{} --until {}", time(recording_start_unix_s), time(fault.end_unix_s));
        for (flag, time) in [("--at", middle), ("--since", whole)] {
            let when = format!("{flag} {time} --duration {:.0}ms", 1e3 * fault.seconds());
            let by_name = self.ask(format!("{subject} {when} --format json"))?;
            let about_the_host = self.ask(format!("{when} --format json"))?;
            let text = mark_text(&self.ask(when)?, about_the_host.lines().is_empty());
            marks.extend([
                of_question(&format!("by name, {flag}"), by_name.grade(grader)),
                of_question(&format!("the host, {flag}"), about_the_host.grade(grader)),
                of_question(&format!("the host's text, {flag}"), text),
            ]);
        }
        Ok(Mark::worst(marks))
    }

    fn ask(&mut self, args: String) -> Result<Answer> {
        if let Some(known) = self.answers.get(&args) {
            return Ok(known.clone());
        }
        let answer = ask_recording(self.path, &args)?;
        self.answers.insert(args, answer.clone());
        Ok(answer)
    }
}

/// `is_quiet` says that the same question listed nothing as JSON, not even an outsider.
pub fn mark_text(answer: &Answer, is_quiet: bool) -> Mark {
    let Answer::Text(lines) = answer else { return Mark::new(Grade::Missed, "it failed") };
    let columns = lines.iter().map(|line| line.chars().count()).max().unwrap_or(0);
    if columns > MOST_COLUMNS {
        Mark::new(Grade::Partly, format!("it takes {columns} columns"))
    } else if is_quiet && lines.len() != 1 {
        Mark::new(Grade::Partly, format!("it takes {} lines to say that all is well", lines.len()))
    } else {
        Mark::default()
    }
}

fn of_question(question: &str, mark: Mark) -> Mark {
    Mark::new(mark.grade, format!("{question}: {}", mark.reason))
}
