//! Time lost to disks, memory, the kernel, interrupts and steal, and to a neighbour on the same cache.

use std::sync::Arc;

use cgmeter_model::{Field, RelationKind, Resource, Workload};

use super::{is_harm, rivalry};
use crate::judge::Judge;
use crate::thresholds::{
    BRIEF_WAIT_NS, COSTLY, CULPRIT_SHARE, LEAST_USE, MOST, NOTICEABLE, RISE, SLOW_REQUEST_NS,
};
use crate::usual::{Figures, WorkloadPast};
use crate::{Cause, Evidence, State, Verdict};

pub fn causes(judge: &Judge<'_>, evidence: &Evidence) -> Vec<Cause> {
    // The agent sleeps in the kernel each time that it detaches a hook.
    let is_the_agent =
        evidence.tasks.agent_cpu_ns as f64 > MOST * evidence.total.usage.cpu_ns() as f64;
    let is_judged = |resource: &Resource| !(is_the_agent && *resource == Resource::Kernel);
    let stalls = Resource::ALL
        .into_iter()
        .filter(is_judged)
        .filter_map(|resource| stall(judge, evidence, resource));
    let least_slowdown_ns = LEAST_USE * evidence.total.usage.cpu_ns() as f64;
    let slowdowns = evidence.total.details.slowdowns();
    let slowdowns = slowdowns
        .filter(|slowdown| slowdown.ns as f64 >= least_slowdown_ns)
        .map(|slowdown| Cause::new(Verdict::Interference, slowdown.ns, Some(&slowdown.workload)));
    stalls.chain(slowdowns).collect()
}

/// Whether each stall on a disk takes far longer than it usually does.
pub fn has_disk_slowed(now: &Figures, past: &WorkloadPast<'_>) -> bool {
    let usual_ns = past.level_if_seen(|figures| figures.disk_stall_ns);
    now.disk_stall_ns.zip(usual_ns).is_some_and(|(now, usual)| f64::from(now) >= RISE * usual)
}

fn stall(judge: &Judge<'_>, evidence: &Evidence, resource: Resource) -> Option<Cause> {
    let Evidence { total, findings, .. } = evidence;
    // Delivering its own packets is a part of its work.
    let own_work_ns =
        if resource == Resource::Interrupts { total.usage.or_zero(resource.own()) } else { 0 };
    let lost_ns = evidence.time_in(State::Stalled(resource)).saturating_sub(own_work_ns);
    let was_killed = resource == Resource::Memory && evidence.oom_kills() != 0;
    if lost_ns == 0 && !was_killed {
        return None;
    }
    let culprit = culprit(evidence, resource, lost_ns);
    let is_at_limit = match resource {
        Resource::Disk => findings.disk_limit.is_some(),
        Resource::Memory => findings.memory_limit.is_some(),
        _ => false,
    };
    let least_share_awake = if is_at_limit || culprit.is_some() { NOTICEABLE } else { COSTLY };
    // Many busy threads can depend on one that a neighbour stalls.
    let is_one_thread_held = culprit.is_some() && total.share(lost_ns) >= COSTLY;
    if !(is_harm(evidence, lost_ns, least_share_awake) || is_one_thread_held || was_killed) {
        return None;
    }
    // Tools sleep in the kernel for a second or two as a matter of course, as each does that detaches a
    // BPF program or removes a namespace.
    let is_a_chore = resource == Resource::Kernel
        && culprit.is_none()
        && (lost_ns as f64) < MOST * evidence.judged_ns as f64
        && evidence.cpus() < COSTLY
        && !rivalry::serves(judge, evidence);
    if is_a_chore {
        return None;
    }
    let is_disk = resource == Resource::Disk;
    if is_disk && !is_at_limit && !is_disk_slow(judge, evidence, lost_ns, culprit.is_some()) {
        return None;
    }
    let is_mostly_own = total.usage.or_zero(Field::DiskSelfNs) as f64 > MOST * lost_ns as f64;
    Some(Cause {
        is_guess: culprit.is_some() && findings.guessed.contains(&resource),
        is_own_io: is_disk && culprit.is_none() && is_mostly_own,
        ..Cause::new(Verdict::Stall(resource), lost_ns, culprit)
    })
}

/// I/O at the device's usual speed is work, unless the device is slow and the workload does little else.
fn is_disk_slow(judge: &Judge<'_>, evidence: &Evidence, lost_ns: u64, is_crowded: bool) -> bool {
    let now = evidence.figures();
    let past = judge.usual.of(&evidence.most_harmed);
    let is_disk_bound = evidence.total.share(lost_ns) >= MOST;
    let stall_ns = now.disk_stall_ns.map(f64::from);
    if past.as_ref().is_some_and(|past| has_disk_slowed(&now, past)) {
        // The length of a brief stall varies severalfold by itself.
        return is_crowded || is_disk_bound || stall_ns >= Some(BRIEF_WAIT_NS as f64);
    }
    // A request that queues behind the workload's own says nothing of the device.
    let request_ns = evidence.findings.disk.as_ref().and_then(|disk| {
        let own_queue = if is_crowded { 1.0 } else { disk.own_in_flight.max(1.0) };
        Some(disk.request_ns? as f64 / own_queue)
    });
    let Some(request_ns) = request_ns.or(stall_ns) else { return is_crowded || is_disk_bound };
    let is_usual = past.is_some_and(|past| past.each().any(|then| then.disk_stall_ns.is_some()));
    let may_be_new = !is_usual && evidence.total.share(lost_ns) >= COSTLY;
    request_ns >= SLOW_REQUEST_NS as f64 && (is_crowded || is_disk_bound || may_be_new)
}

/// The workload that stands out among others, if those caused most of the part whose cause is known.
fn culprit(evidence: &Evidence, resource: Resource, lost_ns: u64) -> Option<&Arc<Workload>> {
    let total = &evidence.total;
    let lost_ns = lost_ns as f64;
    if resource == Resource::Kernel {
        let mut holders = total.details.related(RelationKind::Lock);
        let holder =
            holders.find(|held| evidence.beyond_the_look(held.ns) as f64 >= MOST * lost_ns);
        return holder.map(|held| &held.workload);
    }
    let named = || total.details.related(RelationKind::Stall(resource));
    let named_ns: u64 = named().map(|relation| relation.ns).sum();
    let others_ns = (named_ns + total.usage.or_zero(resource.others())) as f64;
    // A closer look may have covered only a part of the stall, but a sliver proves nothing.
    let known_ns = (lost_ns - total.usage.or_zero(resource.unknown()) as f64).max(COSTLY * lost_ns);
    let first = named().next()?;
    let is_to_blame = others_ns >= MOST * known_ns && first.ns as f64 >= CULPRIT_SHARE * others_ns;
    // A kill takes no time, so whoever held the memory is to blame for it.
    let took_the_memory = resource == Resource::Memory && evidence.oom_kills() != 0;
    (is_to_blame || took_the_memory).then_some(&first.workload)
}
