//! What is said of a workload that is frozen, crashes, or is refused new tasks.

use cgmeter_diagnose::Cause;
use cgmeter_model::{Deaths, Ending, PausedBy, ResourceId, seconds};
use serde_json::{Value, json};

use super::Report;
use super::words::name_unless_own;
use crate::view::figures::{count, duration, plural};

impl Report<'_> {
    pub(super) fn describe_pause(&self) -> String {
        let evidence = &self.diagnosis.evidence;
        let pause = evidence.tasks.pause.as_ref();
        let file = match pause.map(|pause| pause.by) {
            Some(PausedBy::FreezerV1) => "freezer.state",
            Some(PausedBy::FreezerV2) => "cgroup.freeze",
            Some(PausedBy::Tracer) => return "is stopped by a debugger or tracer".to_owned(),
            Some(PausedBy::Sigstop | PausedBy::JobControl) | None => {
                return "is stopped by a signal".to_owned();
            }
        };
        let frozen_cgroup = pause.and_then(|pause| pause.frozen_cgroup.as_ref());
        match name_unless_own(frozen_cgroup, &evidence.most_harmed) {
            Some(other) => format!("is frozen ({file} of {other})"),
            None => format!("is frozen ({file})"),
        }
    }

    pub(super) fn describe_crashes(&self) -> String {
        let Some(deaths) = self.diagnosis.crashes.iter().max_by_key(|deaths| deaths.count) else {
            return "keeps crashing".to_owned();
        };
        let how = ending_in_words(deaths.ending);
        if deaths.count == 1 {
            return format!("had a process crash, {how}");
        }
        let length = duration(self.diagnosis.evidence.total.span.ns());
        format!("keeps crashing {how}: {} times in {length}", count(deaths.count))
    }

    pub(super) fn describe_refusals(&self, cause: &Cause) -> String {
        let evidence = &self.diagnosis.evidence;
        let (_, refusals) = evidence.total.details.lost_on(ResourceId::PIDS);
        let mut words = format!("was refused {} new task{}", count(refusals), plural(refusals));
        if let Some(limit) = &evidence.findings.pids_limit {
            words += &format!(" at {}", self.describe_limit(limit, "limit"));
        }
        if let Some(culprit) = self.culprit_title(cause) {
            words += &format!(", most of which {culprit} holds");
        }
        if let Some(zombies) = evidence.findings.zombies {
            words += &format!(". Zombies take {} of them", count(zombies));
        }
        words
    }

    pub(super) fn death_lines(&self) -> Vec<String> {
        let line = |Deaths { ending, count, lived_ns, .. }: &Deaths| {
            let life = duration(lived_ns / count.max(&1));
            format!("{count} {}, after living for {life} on average", ending_in_words(*ending))
        };
        self.diagnosis.crashes.iter().map(line).collect()
    }

    pub(super) fn states_json(&self) -> Value {
        let evidence = &self.diagnosis.evidence;
        let deaths =
            self.diagnosis.crashes.iter().map(|Deaths { ending, count, .. }| match ending {
                Ending::Signal(signal) => {
                    json!({ "signal": signal_name(*signal), "status": null, "count": count })
                }
                Ending::Status(status) => {
                    json!({ "signal": null, "status": status, "count": count })
                }
            });
        let pause = evidence.tasks.pause.as_ref().map(|pause| {
            json!({ "by": pause.by, "seconds": seconds(pause.ns), "threads": pause.threads })
        });
        let zombies = evidence.findings.zombies;
        json!({ "deaths": Value::from_iter(deaths), "pause": pause, "zombies": zombies })
    }
}

fn ending_in_words(ending: Ending) -> String {
    match ending {
        Ending::Signal(signal) => format!("with {}", signal_name(signal)),
        Ending::Status(status) => format!("with exit status {status}"),
    }
}

fn signal_name(signal: u8) -> String {
    let name = signal_hook::low_level::signal_name(signal.into());
    name.map_or_else(|| format!("signal {signal}"), str::to_owned)
}
