//! All that an answer says about one workload.

use std::rc::Rc;
use std::sync::Arc;

use cgmeter_model::{Deaths, Key, Process, Workload};
use foldhash::HashMap;

use super::thresholds::NOTICEABLE;
use super::{
    Advice, Candidate, Cause, Coverage, Crowding, Episode, Evidence, Slowness, State, UsualWaits,
    Verdict, causes,
};

#[derive(Debug)]
pub struct Diagnosis {
    pub subject: Candidate,
    /// The titles of the others that the query means, such as its replicas. They fared no worse.
    pub other_matches: Vec<String>,
    /// What held it back, the worst first. With none it is healthy.
    pub causes: Vec<Cause>,
    /// For each of the causes.
    pub advice: Vec<Vec<Advice>>,
    pub evidence: Rc<Evidence>,
    pub crowding: Crowding,
    /// The deaths of its processes that are not a part of its work.
    pub crashes: Vec<Deaths>,
    /// That of the replies which it owes.
    pub slowness: Slowness,
    pub usual_owed: UsualWaits,
    /// Both are `None` if the workload has no past.
    pub usual_cpus: Option<f64>,
    pub usual_disk_stall_ns: Option<f64>,
    /// If it waits for another workload, the diagnosis of the one at the end of the chain.
    pub root: Option<Box<Self>>,
    /// Those of each cause's culprit.
    pub(crate) culprit_processes: HashMap<Key, Vec<Process>>,
    /// Whether a culprit runs under a real-time policy.
    pub has_real_time_culprit: bool,
    /// The worst comes first.
    pub victims: Vec<Victim>,
    /// The worst of them that does not merely wait for it, with that one cause.
    pub first_victim: Option<Box<Self>>,
    /// If a period was searched, each time in it that the subject was held back, the worst first.
    pub episodes: Vec<Episode>,
    pub coverage: Coverage,
}

#[derive(Debug)]
pub struct Victim {
    pub workload: Arc<Workload>,
    pub verdict: Verdict,
    /// What it lost to the subject.
    pub lost_ns: u64,
}

/// Orders verdicts. A new cause comes before a standing one, and then the larger harm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Severity {
    is_held_back: bool,
    is_new: bool,
    is_fatal: bool,
    is_not_own_doing: bool,
    /// The share of its time that it lost, in millionths, and less if that was little time.
    harm: u32,
}

impl Diagnosis {
    /// The busiest first. There are none unless the workload is the culprit of one of the causes.
    pub fn processes_of(&self, culprit: &Workload) -> &[Process] {
        self.culprit_processes.get(&culprit.key).map_or(&[], Vec::as_slice)
    }

    pub fn severity(&self) -> Severity {
        Severity::of(&self.causes, &self.evidence)
    }
}

impl Severity {
    pub fn of(causes: &[Cause], evidence: &Evidence) -> Self {
        let Some(first) = causes.first() else { return Self::default() };
        let lost_ns = causes.iter().map(|cause| cause.lost_ns).fold(0, u64::saturating_add);
        let share =
            lost_ns as f64 / (lost_ns as f64 + evidence.time_in(State::Running) as f64).max(1.0);
        let weight = (evidence.total.share(lost_ns) / NOTICEABLE).min(1.0);
        Self {
            is_held_back: true,
            is_new: !first.is_standing,
            is_fatal: causes::is_fatal(first, evidence),
            is_not_own_doing: !first.is_own_doing(),
            harm: (1e6 * share * weight) as u32,
        }
    }

    pub fn is_held_back(self) -> bool {
        self.is_held_back
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { harm: (f64::from(self.harm) * factor) as u32, ..self }
    }

    /// An incident's worst window is wanted, however usual it had become by then.
    pub fn regardless_of_the_past(self) -> Self {
        Self { is_new: false, ..self }
    }
}
