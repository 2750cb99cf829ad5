//! Which of two workloads that wait behind each other is the victim.
//!
//! On full CPUs everyone waits, and the hog waits most, as it always wants more. So waiting alone
//! makes no victim.

use std::sync::Arc;

use cgmeter_model::{CgroupPath, Setup};

use super::cpu::{self, Crowding};
use crate::cpu_load::confinement_of;
use crate::intent::{self, Weights};
use crate::judge::Judge;
use crate::thresholds::{BATCH_RUN_NS, CLEARLY_MORE, LEAST_LOSS, LEAST_USE, RISE};
use crate::usual::Figures;
use crate::{Cause, Evidence, State};

/// Whether a workload that waits behind neighbours neither brought that about, nor was set up to.
pub fn is_victim(judge: &Judge<'_>, own: &Evidence, cause: &Cause, crowding: &Crowding) -> bool {
    let is_own_batch = is_batch(judge, own);
    if crowding.is_confined_needlessly() && !is_own_batch {
        return true;
    }
    let others_cpus = others_cpus(judge, own, crowding);
    // With CPU to spare, a large workload can still be held up by the bursts of a small one.
    let is_the_hog = crowding.is_full() && own.cpus() >= CLEARLY_MORE * others_cpus;
    let first = own.total.culprits.first().map(|rival| &rival.workload);
    let Some(rival) = cause.culprit.as_ref().or(first) else { return !is_the_hog };
    let rival = judge.evidence_of(rival);
    let is_rival_batch = is_batch(judge, &rival);

    // The root cgroup has the kernel's threads, whose brief runs would make any job there seem a service.
    let is_rival_root = rival.most_harmed.path().is_some_and(CgroupPath::is_root);
    // A job is meant to take what a service leaves, and no more.
    if is_own_batch && !is_rival_batch && !is_rival_root && own.cpus() >= others_cpus {
        return false;
    }
    if is_rival_batch && serves(judge, own) {
        return true;
    }
    let has_own_grown = has_grown(judge, own, &rival);
    let has_rival_grown = has_grown(judge, &rival, own);
    if has_rival_grown && !has_own_grown {
        return true;
    }
    // A service whose load has grown beside a steady job is no newcomer in this sense.
    let is_newcomer = has_own_grown && !has_rival_grown && (is_own_batch || !is_rival_batch);
    let is_meant_to_lose = is_own_batch && is_outweighed_as_before(judge, own, &rival);
    if is_newcomer {
        return own.cpus() < rival.cpus() && !is_meant_to_lose && !holds_back(judge, own, &rival);
    }
    !(is_the_hog || (is_meant_to_lose && waits_as_usual(judge, own)))
}

/// Whether it is known to have callers.
pub fn serves(judge: &Judge<'_>, evidence: &Evidence) -> bool {
    evidence.tasks.has_callers || judge.is_called(&evidence.most_harmed)
}

/// Whether it hardly runs, or has no callers and usually does not, as with a login session. Whatever
/// it does now and then keeps nobody waiting.
pub fn keeps_house(judge: &Judge<'_>, evidence: &Evidence) -> bool {
    // One that the host's past lacks was asleep throughout it, or is new.
    let usual_cpus = judge.usual.since_unix_ns().map(|_| {
        judge.usual.of(&evidence.most_harmed).map_or(0.0, |past| past.level(|then| then.cpus))
    });
    let is_an_errand = usual_cpus
        .is_some_and(|usual| usual < LEAST_LOSS && evidence.cpus() > CLEARLY_MORE * usual);
    evidence.cpus() < LEAST_USE || (is_an_errand && !serves(judge, evidence))
}

/// Whether it may use fewer CPUs than it did.
pub fn has_lost_cpus(judge: &Judge<'_>, evidence: &Evidence) -> bool {
    let Some(now) = confinement_of(&evidence.total) else { return false };
    let had_more = |setup: &Arc<Setup>| {
        let is_known = setup.nice.is_some();
        is_known && setup.confinement.as_ref().is_none_or(|then| then.cpus.len() > now.cpus.len())
    };
    let past = judge.usual.of(&evidence.most_harmed);
    past.is_some_and(|past| past.each().filter_map(|then| then.setup.as_ref()).any(had_more))
}

/// Whether it works through a job, and so keeps no caller waiting. A service that has fallen behind
/// never sleeps either, so its past decides if it has one.
pub fn is_batch(judge: &Judge<'_>, evidence: &Evidence) -> bool {
    let while_busy = |then: &Figures| then.run_ns.filter(|_| f64::from(then.cpus) >= LEAST_USE);
    let usual_ns =
        judge.usual.of(&evidence.most_harmed).and_then(|past| past.level_if_seen(while_busy));
    let run_ns = usual_ns.or_else(|| evidence.figures().run_ns.map(f64::from));
    run_ns.is_some_and(|ns| ns >= BATCH_RUN_NS as f64) && !serves(judge, evidence)
}

/// Whether `one` uses clearly more CPU than it did when `other` was last calm, as a newcomer does.
pub fn has_grown(judge: &Judge<'_>, one: &Evidence, other: &Evidence) -> bool {
    let calm_below =
        [one, other].map(|evidence| (f64::from(evidence.figures().queued) / RISE).max(LEAST_LOSS));
    let former_cpus =
        judge.usual.cpus_when_calm([&one.most_harmed, &other.most_harmed], calm_below);
    former_cpus.is_some_and(|former_cpus| one.cpus() > CLEARLY_MORE * former_cpus)
}

/// Whether it was busy without `cpu.idle` or `SCHED_IDLE` for most of its past.
pub fn has_begun_to_yield(judge: &Judge<'_>, evidence: &Evidence) -> bool {
    let past = judge.usual.of(&evidence.most_harmed);
    let was_service = !is_batch(judge, evidence);
    was_service
        && past
            .is_some_and(|past| past.level(|then| if then.yields { 0.0 } else { then.cpus }) > 0.0)
}

/// The weight that its group had, if that was clearly higher.
pub fn former_weight(judge: &Judge<'_>, evidence: &Evidence, now: &Weights) -> Option<u64> {
    let past = judge.usual.of(&evidence.most_harmed)?;
    let weights =
        past.each().filter_map(|then| intent::weight_of(then.setup.as_ref()?, &now.cgroup));
    weights.max().filter(|weight| *weight as f64 >= CLEARLY_MORE * now.own as f64)
}

/// How many of the CPUs that it may use the others kept busy.
fn others_cpus(judge: &Judge<'_>, own: &Evidence, crowding: &Crowding) -> f64 {
    if let Some(busy_cpus) = crowding.busy_cpus {
        return busy_cpus - own.cpus();
    }
    let rivals = own.total.culprits.iter().map(|rival| judge.evidence_of(&rival.workload).cpus());
    // Those that have no row kept a CPU busy for as long as one thread waited behind them.
    let waited = own.total.share(own.time_in(State::Waiting));
    rivals.sum::<f64>().max(waited.min(1.0))
}

fn is_outweighed_as_before(judge: &Judge<'_>, own: &Evidence, rival: &Evidence) -> bool {
    let weights = Weights::between(&own.total, Some(&rival.total));
    weights.is_some_and(|weights| {
        weights.favour_the_rival() && former_weight(judge, own, &weights).is_none()
    })
}

fn waits_as_usual(judge: &Judge<'_>, own: &Evidence) -> bool {
    judge.usual.of(&own.most_harmed).is_some_and(|past| {
        let usual = past.level(|figures| figures.queued);
        usual > LEAST_LOSS && f64::from(own.figures().queued) < RISE * usual
    })
}

fn holds_back(judge: &Judge<'_>, own: &Evidence, rival: &Evidence) -> bool {
    let cause = cpu::neighbour(judge, rival, &Crowding::of(judge, rival, &[]));
    cause.is_some_and(|cause| cause.blames(&own.most_harmed))
}
