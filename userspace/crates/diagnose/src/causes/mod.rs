//! Finds all that held one workload back, and puts the causes in order. Each kind has a file.

mod cpu;
mod dependency;
mod replies;
mod rivalry;
mod stalls;
mod states;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use cgmeter_model::{Key, Resource};

pub use self::cpu::Crowding;
pub use self::dependency::KnownCallees;
use self::dependency::calls;
pub use self::replies::slowness;
pub use self::rivalry::{is_batch, serves};
pub use self::states::crashes;
use super::judge::Judge;
use super::thresholds::{COSTLY, LEAST_LOSS, RISE};
use super::usual::{Figures, WorkloadPast};
use super::{Cause, Evidence, Verdict};

/// The worst comes first. `chain` has the workload, and those that wait for it.
pub fn all(judge: &Judge<'_>, evidence: &Evidence, chain: &BTreeSet<Key>) -> Vec<Cause> {
    let mut causes = states::causes(judge, evidence);
    causes.extend(cpu::causes(judge, evidence));
    causes.extend(stalls::causes(judge, evidence));
    if !causes.is_empty()
        && let Some(past) = judge.usual.of(&evidence.most_harmed)
    {
        let now = evidence.figures();
        for cause in &mut causes {
            cause.is_standing = is_standing(&cause.verdict, &now, &past);
        }
    }
    // What stops a workload outright comes first, and then what has changed.
    causes.sort_by_key(|cause| {
        (cause.is_standing, Reverse((is_fatal(cause, evidence), cause.lost_ns)))
    });

    let of_replies = replies::cause(judge, evidence, &causes, chain);
    if let Some(slow) = of_replies.or_else(|| dependency::by_wakeups(judge, evidence, chain)) {
        // A workload with a trouble of its own is late to call, and so waits no more than usual.
        let slow_ns = slow.lost_ns.min(evidence.total.span.ns());
        let is_lesser = |cause: &Cause| {
            let is_small = (cause.lost_ns as f64) < COSTLY * slow_ns as f64;
            let is_a_part = cause.is_own_doing() && slow.is_own_doing();
            !is_fatal(cause, evidence) && (is_small || is_a_part)
        };
        let at = causes.iter().position(is_lesser).unwrap_or(causes.len());
        causes.insert(at, slow);
    }
    causes
}

/// Whether the workload lost enough of the time, and this share of its time awake.
fn is_harm(evidence: &Evidence, lost_ns: u64, least_share_awake: f64) -> bool {
    lost_ns as f64 >= LEAST_LOSS * evidence.judged_ns as f64
        && lost_ns as f64 >= least_share_awake * evidence.active_ns() as f64
}

pub fn is_fatal(cause: &Cause, evidence: &Evidence) -> bool {
    match cause.verdict {
        Verdict::Frozen | Verdict::Crash | Verdict::Pids => true,
        Verdict::Stall(Resource::Memory) => evidence.oom_kills() != 0,
        _ => false,
    }
}

fn is_standing(verdict: &Verdict, now: &Figures, past: &WorkloadPast<'_>) -> bool {
    let is_usual = |figure: &dyn Fn(&Figures) -> f32, least: f64| {
        let usual = past.standing_level(figure);
        usual > least && f64::from(figure(now)) < RISE * usual
    };
    match verdict {
        Verdict::Frozen => is_usual(&|figures| figures.paused, LEAST_LOSS),
        Verdict::Crash => is_usual(&|figures| figures.deaths, 0.0),
        Verdict::Pids => is_usual(&|figures| figures.refusals, 0.0),
        Verdict::Quota => is_usual(&|figures| figures.throttled, LEAST_LOSS),
        Verdict::OwnThreads | Verdict::Neighbour { .. } | Verdict::Unknown => {
            is_usual(&|figures| figures.queued, LEAST_LOSS)
        }
        Verdict::Stall(Resource::Memory) if now.kills > 0.0 => {
            is_usual(&|figures| figures.kills, 0.0)
        }
        // A workload that always waits for its disk loses no more time when that slows down.
        Verdict::Stall(Resource::Disk) if stalls::has_disk_slowed(now, past) => false,
        Verdict::Stall(resource) => is_usual(&|figures| figures.stalled(*resource), LEAST_LOSS),
        Verdict::Interference => is_usual(&|figures| figures.slowed, 0.0),
        // These are compared with the past as they are found.
        Verdict::Dependency(_) | Verdict::Slow(_) => false,
    }
}
