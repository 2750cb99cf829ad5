//! The plain states: frozen, dying over and over, and refused new tasks.

use cgmeter_model::{Deaths, Ending, PausedBy, RelationKind, ResourceId};

use crate::judge::Judge;
use crate::thresholds::{LEAST_LOSS, MOST, SERVER_LIFE_NS};
use crate::{Cause, Evidence, Verdict};

/// `SIGILL`, `SIGTRAP`, `SIGABRT`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`, which a program brings on itself.
const FAULTS: [u8; 7] = [4, 5, 6, 7, 8, 11, 31];
const SIGKILL: u8 = 9;

pub fn causes(judge: &Judge<'_>, evidence: &Evidence) -> Vec<Cause> {
    let mut causes = Vec::new();
    // A job that its user has suspended, or a stopped helper beside a working server, harms nobody.
    if let Some(pause) = &evidence.tasks.pause
        && pause.by != PausedBy::JobControl
        && pause.cpu_share >= MOST
        && evidence.total.share(pause.ns) >= LEAST_LOSS
    {
        causes.push(Cause::new(Verdict::Frozen, pause.ns, None));
    }
    // What the OOM killer leaves behind often fails in turn.
    if evidence.oom_kills() == 0 && !crashes(judge, evidence).is_empty() {
        causes.push(Cause::new(Verdict::Crash, 0, None));
    }
    let details = &evidence.total.details;
    let (_, refusals) = details.lost_on(ResourceId::PIDS);
    if refusals != 0 {
        let sibling = details.related(RelationKind::Pids).next();
        causes.push(Cause::new(Verdict::Pids, 0, sibling.map(|relation| &relation.workload)));
    }
    causes
}

/// The deaths that are not a part of its work.
pub fn crashes(judge: &Judge<'_>, evidence: &Evidence) -> Vec<Deaths> {
    let has_died_before = || {
        let past = judge.usual.of(&evidence.most_harmed);
        past.is_some_and(|past| past.each().any(|then| then.deaths > 0.0))
    };
    let is_crash = |deaths: &&Deaths| {
        let were_servers = deaths.lived_ns / deaths.count.max(1) >= SERVER_LIFE_NS;
        let did_the_work = deaths.cpu_ns as f64 >= MOST * evidence.total.usage.cpu_ns() as f64;
        match deaths.ending {
            // A test suite's brief children abort by design.
            Ending::Signal(signal) if FAULTS.contains(&signal) => were_servers || did_the_work,
            // A script's commands and a probe fail all day, and a shutdown can end with any status.
            Ending::Signal(SIGKILL) | Ending::Status(_) => {
                let took_the_cgroup_along = !deaths.are_children && evidence.has_ended;
                (were_servers || took_the_cgroup_along)
                    && did_the_work
                    && (deaths.occasions > 1 || has_died_before())
            }
            // Any other signal asks a process to end.
            Ending::Signal(_) => false,
        }
    };
    evidence.tasks.deaths.iter().filter(is_crash).copied().collect()
}
