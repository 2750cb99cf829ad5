//! Waits for a CPU: for a quota, behind neighbours, and behind the workload's own threads.

use std::cmp::Reverse;

use cgmeter_model::{
    CgroupPath, Confinement, Culprit, Field, MOST_CULPRITS, RelationKind, rescale,
};

use super::{calls, is_harm, rivalry};
use crate::cpu_load::confinement_of;
use crate::intent::{self, Weights};
use crate::judge::Judge;
use crate::thresholds::{
    BRIEF_WAIT_NS, COSTLY, CULPRIT_SHARE, FULL, LONG_WAIT_NS, MOST, NOTICEABLE, OVERSUBSCRIBED,
};
use crate::{Cause, Evidence, State, Verdict};

/// The state of the CPUs that a workload may use, and its standing there.
#[derive(Clone, Debug, Default)]
pub struct Crowding {
    /// How busy they were with work that does not yield.
    pub busy_share: Option<f64>,
    /// The same in CPUs.
    pub busy_cpus: Option<f64>,
    pub confinement: Option<Confinement>,
    /// Those that it may not use, and that had room for it.
    pub spare_cpus: Vec<u32>,
    /// Against the neighbour that held it back, if one did.
    pub weights: Option<Weights>,
    /// The weight of the same group in the past, if that was higher.
    pub former_weight: Option<u64>,
    pub yields: bool,
}

/// The waits of at least some length, by whom they were behind.
struct Queued {
    /// The longest comes first.
    rivals: Vec<Culprit>,
    unnamed_ns: u64,
    own_ns: u64,
    unknown_ns: u64,
}

impl Crowding {
    pub fn of(judge: &Judge<'_>, evidence: &Evidence, causes: &[Cause]) -> Self {
        let total = &evidence.total;
        let confinement = confinement_of(total);
        let neighbour =
            causes.iter().find(|cause| matches!(cause.verdict, Verdict::Neighbour { .. }));
        let weights = neighbour.and_then(|cause| {
            let first = total.culprits.first().map(|rival| &rival.workload);
            let rival = cause.culprit.as_ref().or(first).map(|rival| judge.evidence_of(rival));
            Weights::between(total, rival.as_ref().map(|rival| &rival.total))
        });
        let load = judge.load().busy_and_allowed(total);
        Self {
            busy_share: load.map(|(busy, allowed)| busy / allowed as f64),
            busy_cpus: load.map(|(busy, _)| busy),
            confinement: confinement.cloned(),
            spare_cpus: judge.load().spare_elsewhere(total),
            former_weight: weights
                .as_ref()
                .and_then(|now| rivalry::former_weight(judge, evidence, now)),
            weights,
            yields: intent::yields(total),
        }
    }

    /// If idle time was not measured, that cannot be ruled out.
    pub fn is_full(&self) -> bool {
        self.busy_share.is_none_or(|share| share >= FULL)
    }

    pub fn is_confined_needlessly(&self) -> bool {
        !self.spare_cpus.is_empty()
    }
}

pub fn causes(judge: &Judge<'_>, evidence: &Evidence) -> Vec<Cause> {
    let mut causes = Vec::from_iter(quota(evidence));
    if !is_harm(evidence, evidence.time_in(State::Waiting), NOTICEABLE) {
        return causes;
    }
    let crowding = Crowding::of(judge, evidence, &[]);
    let neighbour = neighbour(judge, evidence, &crowding);
    causes.extend(neighbour.filter(|cause| match cause.verdict {
        Verdict::Neighbour { .. } => rivalry::is_victim(judge, evidence, cause, &crowding),
        _ => true,
    }));
    causes.extend(own_threads(judge, evidence, &crowding));
    causes
}

fn quota(evidence: &Evidence) -> Option<Cause> {
    let throttled_ns = evidence.without_the_agent(evidence.time_in(State::Throttled));
    // A sibling has a part only of the intervals in which it used most of the quota.
    let siblings = evidence.total.details.related(RelationKind::Quota);
    let sibling = siblings
        .max_by_key(|sibling| sibling.ns)
        .filter(|sibling| sibling.ns as f64 >= CULPRIT_SHARE * throttled_ns as f64);
    is_harm(evidence, throttled_ns, NOTICEABLE)
        .then(|| Cause::new(Verdict::Quota, throttled_ns, sibling.map(|sibling| &sibling.workload)))
}

/// Long waits count anywhere. Shorter ones count only on full CPUs.
/// It does not ask whether the workload is the stronger party.
pub fn neighbour(judge: &Judge<'_>, evidence: &Evidence, crowding: &Crowding) -> Option<Cause> {
    let long = Queued::of(judge, evidence, LONG_WAIT_NS);
    let is_unexplained = is_harm(evidence, long.unknown_ns, NOTICEABLE)
        && long.unknown_ns > long.behind_others_ns() + long.own_ns;
    if is_unexplained {
        return Some(Cause::new(Verdict::Unknown, long.unknown_ns, None));
    }
    // Each way of counting comes with the share of its time awake that the workload must have lost.
    let mut countings = Vec::new();
    if crowding.is_full() {
        let queued = Queued::of(judge, evidence, BRIEF_WAIT_NS);
        let keeps_house = rivalry::keeps_house(judge, evidence)
            && evidence.total.share(queued.behind_others_ns()) < COSTLY;
        if !keeps_house {
            // A service's callers queue up behind each wait, which multiplies it.
            let least = if rivalry::is_batch(judge, evidence) { COSTLY } else { NOTICEABLE };
            countings.push((queued, least));
        }
    }
    countings.push((long, NOTICEABLE));
    countings.retain(|(queued, least)| is_harm(evidence, queued.behind_others_ns(), *least));
    let harm_ns = countings.first()?.0.behind_others_ns();

    // Whoever held a CPU while the hypervisor had it kept nobody waiting.
    let under_steal_ns = evidence.findings.wait_under_steal_ns;
    countings.retain(|(queued, least)| {
        is_harm(evidence, queued.behind_others_ns().saturating_sub(under_steal_ns), *least)
    });
    let Some((queued, _)) = countings.first() else {
        return Some(Cause::new(Verdict::Unknown, harm_ns, None));
    };

    let lost_ns = queued.behind_others_ns();
    let share_of = |rival: &Culprit| rival.wait_ns as f64 / lost_ns as f64;
    let stands_out =
        |rival: &&Culprit| share_of(rival) >= CULPRIT_SHARE && rival.wait_ns > under_steal_ns;
    let suspects = || queued.rivals.iter().filter(stands_out);
    let has_grown =
        |rival: &&Culprit| rivalry::has_grown(judge, &judge.evidence_of(&rival.workload), evidence);
    let culprit = suspects().find(has_grown).or_else(|| suspects().next());
    // A full list of culprits leaves out only those that are lighter than all of them.
    let has_room_for_names = evidence.total.culprits.len() < MOST_CULPRITS;
    let verdict = Verdict::Neighbour {
        first_share: culprit.or(queued.rivals.first()).map_or(0.0, share_of),
        is_mostly_unnamed: has_room_for_names && queued.unnamed_ns as f64 > MOST * lost_ns as f64,
    };
    Some(Cause::new(verdict, lost_ns, culprit.map(|rival| &rival.workload)))
}

/// Threads that take turns on the CPUs that they fill lose no throughput. That is trouble only if they
/// are far too many, or are kept from CPUs that are idle.
fn own_threads(judge: &Judge<'_>, evidence: &Evidence, crowding: &Crowding) -> Option<Cause> {
    if !crowding.is_full() || crowding.yields {
        return None;
    }
    let own_ns = Queued::of(judge, evidence, BRIEF_WAIT_NS).own_ns;
    let cpu_ns = evidence.total.usage.cpu_ns();
    let is_oversubscribed = (own_ns + cpu_ns) as f64 > OVERSUBSCRIBED * cpu_ns as f64;
    let beyond_steal_ns = own_ns.saturating_sub(evidence.findings.wait_under_steal_ns);
    // A job that has always been pinned is meant to keep out of the way.
    let is_pinned_amiss = crowding.is_confined_needlessly()
        && (!rivalry::is_batch(judge, evidence) || rivalry::has_lost_cpus(judge, evidence));
    let is_trouble = is_oversubscribed || is_pinned_amiss;
    (is_trouble && is_harm(evidence, beyond_steal_ns, COSTLY))
        .then(|| Cause::new(Verdict::OwnThreads, own_ns, None))
}

impl Queued {
    /// Blame is not kept by the length of a wait. Waits with no cause are mostly the brief ones for a CPU
    /// to wake, so the longer waits are first shared among the known causes.
    fn of(judge: &Judge<'_>, evidence: &Evidence, shortest_ns: u64) -> Self {
        let total = &evidence.total;
        let usage = &total.usage;
        let counted_ns = evidence.without_the_agent(evidence.queued_ns_over(shortest_ns));
        let unknown_ns = usage.or_zero(Field::BlameUnknownNs);
        // A workload that it calls holds the CPU to do its work. A job waits for no replies, though it
        // may well have a pipe to the reader of its log.
        let awaits_replies = !rivalry::is_batch(judge, evidence);
        let is_callee = |rival: &&Culprit| awaits_replies && calls(evidence, &rival.workload);
        let (callees, others): (Vec<_>, Vec<_>) = total.culprits.iter().partition(is_callee);
        let behind_callees_ns: u64 = callees.iter().map(|callee| callee.wait_ns).sum();
        let known_ns =
            evidence.time_in(State::Waiting).saturating_sub(unknown_ns + behind_callees_ns);
        let counted = |ns: u64| rescale(ns, counted_ns.min(known_ns), known_ns);

        let yields_by_design =
            intent::yields(total) && !rivalry::has_begun_to_yield(judge, evidence);
        let mut rivals = Vec::new();
        for Culprit { workload, wait_ns } in others {
            let of_rival = judge.evidence_of(workload);
            if yields_by_design && !intent::yields(&of_rival.total) {
                continue;
            }
            // The time behind `ksoftirqd` is lost to interrupts.
            let is_root = workload.path().is_some_and(CgroupPath::is_root);
            let softirq_ns = if is_root { usage.or_zero(Field::StalledWaitNs) } else { 0 };
            let wait_ns = counted(wait_ns.saturating_sub(softirq_ns));
            let agent_ns =
                rescale(wait_ns, of_rival.tasks.agent_cpu_ns, of_rival.total.usage.cpu_ns());
            if wait_ns > agent_ns {
                rivals.push(Culprit { workload: workload.clone(), wait_ns: wait_ns - agent_ns });
            }
        }
        rivals.sort_by_key(|rival| Reverse(rival.wait_ns));
        Self {
            rivals,
            unnamed_ns: if yields_by_design {
                0
            } else {
                counted(usage.or_zero(Field::BlameOthersNs))
            },
            own_ns: counted(usage.or_zero(Field::BlameSelfNs)),
            unknown_ns: if yields_by_design {
                0
            } else {
                counted_ns.saturating_sub(known_ns + behind_callees_ns)
            },
        }
    }

    fn behind_others_ns(&self) -> u64 {
        self.rivals.iter().map(|rival| rival.wait_ns).fold(self.unnamed_ns, u64::saturating_add)
    }
}
