//! The plain states: frozen, dying over and over, and refused new tasks.

use cgmeter_model::{Deaths, Ending, PausedBy, RelationKind, ResourceId};

use crate::thresholds::{LEAST_LOSS, MOST, SERVER_LIFE_NS};
use crate::{Cause, Evidence, Verdict};

/// `SIGILL`, `SIGTRAP`, `SIGABRT`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`, which a program brings on itself.
const FAULTS: [u8; 7] = [4, 5, 6, 7, 8, 11, 31];
const SIGKILL: u8 = 9;

pub fn causes(evidence: &Evidence) -> Vec<Cause> {
    let mut causes = Vec::new();
    // A job that its user has suspended, or a stopped helper beside a working server, harms nobody.
    if let Some(pause) = evidence.tasks.pause
        && pause.by != PausedBy::JobControl
        && pause.cpu_share >= MOST
        && evidence.total.share(pause.ns) >= LEAST_LOSS
    {
        causes.push(Cause::new(Verdict::Frozen, pause.ns, None));
    }
    // What the OOM killer leaves behind often fails in turn.
    if evidence.oom_kills() == 0 && crashes(evidence).next().is_some() {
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
pub fn crashes(evidence: &Evidence) -> impl Iterator<Item = &Deaths> {
    evidence.tasks.deaths.iter().filter(|deaths| match deaths.ending {
        Ending::Signal(signal) if FAULTS.contains(&signal) => true,
        Ending::Signal(SIGKILL) | Ending::Status(_) => keeps_failing(deaths, evidence),
        // Any other signal asks a process to end.
        Ending::Signal(_) => false,
    })
}

/// A script's commands and a probe fail all day, and a shutdown can end with any status. So it must
/// happen again, to the processes that do the workload's work.
fn keeps_failing(deaths: &Deaths, evidence: &Evidence) -> bool {
    let is_repeated = deaths.occasions > 1;
    let are_servers =
        !deaths.are_children || deaths.lived_ns / deaths.count.max(1) >= SERVER_LIFE_NS;
    let did_the_work = deaths.cpu_ns as f64 >= MOST * evidence.total.usage.cpu_ns() as f64;
    is_repeated && are_servers && did_the_work
}
