//! Grades what `why --format json` printed. It does no I/O.

use std::fmt;

use serde_json::Value;

use super::expected::{Detail, Expected, Kind};

/// From the best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    #[default]
    Right,
    /// It has the cause or the culprit, but not all that was expected.
    Partly,
    Missed,
    /// It would mislead: a false alarm, a wrong culprit, the culprit as a victim, or harmful advice.
    Wrong,
}

/// A grade, and the reason if it is not right.
#[derive(Clone, Debug, Default)]
pub struct Mark {
    pub grade: Grade,
    pub reason: String,
}

/// Grades answers about the workloads below `cgroup`. It ignores lines about any other.
pub struct Grader<'a> {
    pub expected: &'a Expected,
    pub cgroup: &'a str,
}

impl Mark {
    pub fn new(grade: Grade, reason: impl Into<String>) -> Self {
        Self { grade, reason: reason.into() }
    }

    /// The first of the worst.
    pub fn worst(marks: impl IntoIterator<Item = Self>) -> Self {
        let worse = |worst: Self, mark: Self| if mark.grade > worst.grade { mark } else { worst };
        marks.into_iter().fold(Self::default(), worse)
    }
}

impl fmt::Display for Grade {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Grader<'_> {
    /// Grades the lines of one answer, whether it is about the subject or about the host.
    pub fn grade(&self, lines: &[Value]) -> Mark {
        let own = Vec::from_iter(lines.iter().filter(|line| self.is_own(line)));
        if let Some(reason) = own.iter().find_map(|line| self.how_it_misleads(line)) {
            return Mark::new(Grade::Wrong, reason);
        }
        let Kind::Cause(verdicts) = self.expected.kind else { return Mark::default() };
        match own.iter().find(|line| self.name(line) == Some(self.expected.subject)) {
            Some(line) => self.grade_cause(line, verdicts),
            None => Mark::new(Grade::Missed, format!("{} is not listed", self.expected.subject)),
        }
    }

    pub fn is_own(&self, line: &Value) -> bool {
        line["cgroup"].as_str().is_some_and(|path| self.below(path).is_some())
    }

    fn how_it_misleads(&self, line: &Value) -> Option<String> {
        let expected = self.expected;
        let name = self.name(line)?;
        let verdict = text(&line["verdict"]);
        let restraints = entries(&line["advice"]).filter(|entry| entry["action"] == "restrain");
        for target in restraints.map(|entry| self.name(entry).unwrap_or("something unnamed")) {
            if !starts_with_any(target, &expected.may_restrain) {
                return Some(format!("for {name}, it advises restraining {target}"));
            }
        }
        let must_be_clear = match expected.kind {
            Kind::Healthy => true,
            Kind::Unharmed => name == expected.subject,
            Kind::Cause(_) => starts_with_any(name, &expected.aggressors),
        };
        if must_be_clear && verdict != "none" {
            return Some(format!("{name} is said to be held back: {verdict}"));
        }
        if let Some(culprit) = self.name(&line["culprit"])
            && !self.may_blame(culprit, verdict == "dependency")
        {
            return Some(format!("{name} is said to have {verdict}, because of {culprit}"));
        }
        let root = self.name(&line["root"]).filter(|root| *root != name)?;
        (!self.may_blame(root, true)).then(|| format!("the chain from {name} ends in {root}"))
    }

    fn may_blame(&self, name: &str, is_waited_for: bool) -> bool {
        let Expected { subject, culprit, may_blame, servers, aggressors, .. } = self.expected;
        let is_server = name == *subject || servers.contains(&name);
        *culprit == Some(name)
            || may_blame.contains(&name)
            || starts_with_any(name, aggressors)
            || (is_waited_for && is_server)
    }

    fn grade_cause(&self, line: &Value, verdicts: &[&str]) -> Mark {
        let verdict = text(&line["verdict"]);
        let culprit = self.name(&line["culprit"]);
        let has_the_culprit = culprit.is_some() && culprit == self.expected.culprit;
        if !verdicts.contains(&verdict) {
            let grade = if has_the_culprit { Grade::Partly } else { Grade::Missed };
            return Mark::new(grade, format!("the verdict is {verdict}"));
        }
        if self.expected.culprit.is_some() && !has_the_culprit {
            let culprit = culprit.unwrap_or("not named");
            return Mark::new(Grade::Partly, format!("the culprit is {culprit}"));
        }
        let lack = self.expected.details.iter().find_map(|detail| self.lack_of(detail, line));
        lack.map_or(Mark::default(), |lack| Mark::new(Grade::Partly, lack))
    }

    fn lack_of(&self, detail: &Detail, line: &Value) -> Option<String> {
        let evidence = &line["evidence"];
        let (is_there, lack) = match *detail {
            Detail::Limit(on, files) => {
                let is_it = |limit: &Value| {
                    starts_with_any(text(&limit["file"]), files)
                        && (on.is_none() || self.name(limit) == on)
                };
                let limits = &evidence["limits"];
                (entries(limits).any(is_it), format!("{} is not among {limits}", files[0]))
            }
            Detail::Root(name, verdict) => {
                let root = &line["root"];
                let is_it = self.name(root) == Some(name) && root["verdict"] == verdict;
                (is_it, format!("root is {root}"))
            }
            Detail::Evidence(member, test) => {
                (test(&evidence[member]), format!("evidence.{member} is {}", evidence[member]))
            }
            Detail::Member(member, test) => {
                (test(&line[member]), format!("{member} is {}", line[member]))
            }
            Detail::Words(member, words) => {
                (text(&line[member]).contains(words), format!("{member} lacks `{words}`"))
            }
        };
        (!is_there).then_some(lack)
    }

    /// The name of an object's `cgroup`. That of an outsider is its path, which starts with a slash.
    fn name<'a>(&self, object: &'a Value) -> Option<&'a str> {
        let path = object["cgroup"].as_str()?;
        Some(self.below(path).unwrap_or(path))
    }

    fn below<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.strip_prefix(self.cgroup)?.strip_prefix('/')
    }
}

pub fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn starts_with_any(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}
