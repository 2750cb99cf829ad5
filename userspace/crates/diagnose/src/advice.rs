//! What to do about a cause, with a value that is computed from what was seen.
//!
//! Advice gives the victim more wherever that can work. It restrains another workload only if that
//! other has no callers, is not throttled, and is not set up to come first.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{
    CgroupPath, Limit, LimitUnit, Pause, PausedBy, RelationKind, Resource, ResourceId, Workload,
    seconds,
};

use super::causes::{self, Crowding};
use super::intent::{self, Weights};
use super::judge::Judge;
use super::thresholds::{CLEARLY_MORE, COSTLY, FULL, HEADROOM, LARGEST_STEP, LEAST_LOSS, MOST};
use super::{Cause, Evidence, JOBS, State, Verdict};

/// The default and the largest `cpu.weight`, and the same for `cpu.shares`.
const WEIGHTS: (u64, u64) = (100, 10_000);
const SHARES: (u64, u64) = (1024, 262_144);

const MIB: f64 = 1_048_576.0;

#[derive(Clone, Debug)]
pub struct Advice {
    /// The workload that it is about.
    pub workload: Arc<Workload>,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// `to` is in the limit's unit. `device` is that of a limit on I/O.
    RaiseLimit {
        limit: Limit,
        to: f64,
        device: Option<String>,
    },
    /// `from` is `None` if the workload has no group of the `cpu` controller yet.
    RaiseWeight {
        cgroup: CgroupPath,
        from: Option<u64>,
        to: u64,
    },
    /// Let it run on these CPUs. With no cpuset, its own affinity confines it.
    UseCpus {
        cpus: Vec<u32>,
        cpuset: Option<CgroupPath>,
    },
    /// With no `frozen_cgroup`, it is the workload that is to be thawed or continued.
    Resume {
        by: PausedBy,
        frozen_cgroup: Option<CgroupPath>,
    },
    /// Have it give way to any other workload, with `cpu.idle`.
    Yield {
        cgroup: CgroupPath,
    },
    LimitRequests {
        device: String,
        per_second: u64,
    },
    /// No setting is known to help, or to be safe.
    Inspect,
}

impl Step {
    /// As JSON has it.
    pub fn action(&self) -> &'static str {
        match self {
            Self::RaiseLimit { .. } | Self::RaiseWeight { .. } | Self::Resume { .. } => "relieve",
            Self::Yield { .. } | Self::LimitRequests { .. } => "restrain",
            Self::UseCpus { .. } => "move",
            Self::Inspect => "inspect",
        }
    }
}

/// There is at least one piece. The best comes first.
pub fn against(judge: &Judge<'_>, evidence: &Evidence, cause: &Cause) -> Vec<Advice> {
    if let (root, Some(held_back)) = cause.root() {
        return against(judge, &judge.evidence_of(held_back), root);
    }
    let findings = &evidence.findings;
    let own = |step: Option<Step>| {
        Vec::from_iter(step.map(|step| Advice { workload: evidence.most_harmed.clone(), step }))
    };
    let advice = match &cause.verdict {
        Verdict::Frozen => {
            let pause = evidence.tasks.pause.clone().filter(|pause| pause.by != PausedBy::Tracer);
            own(pause.map(|Pause { by, frozen_cgroup, .. }| Step::Resume { by, frozen_cgroup }))
        }
        // More tasks would only feed a leak.
        Verdict::Pids if cause.culprit.is_none() && findings.zombies.is_none() => {
            own(raise_pids(evidence))
        }
        Verdict::Quota => {
            own(findings.cpu_limit.as_ref().and_then(|limit| raise_quota(judge, evidence, limit)))
        }
        Verdict::OwnThreads => own(use_spare_cpus(&Crowding::of(judge, evidence, &[]))),
        Verdict::Neighbour { .. } => against_neighbours(judge, evidence, cause),
        Verdict::Stall(Resource::Memory) => own(raise_memory(judge, evidence)),
        Verdict::Stall(Resource::Disk) if findings.disk_limit.is_some() => {
            own(raise_io(judge, evidence, cause))
        }
        Verdict::Stall(Resource::Disk) => Vec::from_iter(limit_requests(judge, evidence, cause)),
        Verdict::Interference => Vec::from_iter(move_away(evidence, cause)),
        _ => Vec::new(),
    };
    if !advice.is_empty() {
        return advice;
    }
    let workload = cause.culprit.as_ref().unwrap_or(&evidence.most_harmed).clone();
    vec![Advice { workload, step: Step::Inspect }]
}

/// The quota under which the threads of all who share it could have run whenever they were throttled.
/// It stops short of filling the CPUs, since the quota may be what protects the others.
fn raise_quota(judge: &Judge<'_>, evidence: &Evidence, limit: &Limit) -> Option<Step> {
    let rows = judge.window.iter().flat_map(|interval| &interval.rows);
    let sharing =
        rows.filter(|row| row.workload.path().is_some_and(|path| limit.cgroup.contains(path)));
    let [used_ns, throttled_ns] = sharing.fold([0, 0], |[used_ns, throttled_ns], row| {
        [used_ns + row.usage.cpu_ns(), throttled_ns + State::Throttled.time_in(&row.usage, 0)]
    });
    let share = |ns| evidence.total.share(ns);
    let (busy_cpus, allowed) =
        judge.load().busy_and_allowed(&evidence.total).unwrap_or((0.0, evidence.cpu_count));
    let room_cpus = FULL * allowed as f64 - (busy_cpus - share(used_ns)).max(0.0);
    // A mean hides the bursts that ran into the quota.
    let wanted_cpus = (HEADROOM * share(used_ns + throttled_ns)).max(CLEARLY_MORE * limit.amount);
    let to = (10.0 * wanted_cpus.min(room_cpus)).ceil() / 10.0;
    (to >= HEADROOM * limit.amount).then(|| Step::RaiseLimit {
        limit: limit.clone(),
        to,
        device: None,
    })
}

/// What it was denied cannot all be seen, so the limit is at least doubled. It takes no more than half
/// of what the host has available.
fn raise_memory(judge: &Judge<'_>, evidence: &Evidence) -> Option<Step> {
    let limit = evidence.findings.memory_limit.clone()?;
    let wanted_bytes = evidence.findings.wanted_memory_bytes.unwrap_or(0) as f64;
    let resources = judge.window.iter().flat_map(|interval| &interval.resources);
    let of_the_host =
        resources.filter(|seen| seen.id.kind == ResourceId::MEMORY && seen.limit.is_none());
    let available_bytes =
        of_the_host.filter_map(|host| host.memory?.capacity_bytes.checked_sub(host.used?)).min();
    let most_bytes = available_bytes.map_or(f64::MAX, |bytes| limit.amount + MOST * bytes as f64);
    let bytes = (HEADROOM * wanted_bytes).max(CLEARLY_MORE * limit.amount).min(most_bytes);
    let to = (bytes / MIB).ceil() * MIB;
    (to >= HEADROOM * limit.amount).then_some(Step::RaiseLimit { limit, to, device: None })
}

/// It makes room for one second's refusals, but not for a fork bomb.
fn raise_pids(evidence: &Evidence) -> Option<Step> {
    let limit = evidence.findings.pids_limit.clone()?;
    let (_, refusals) = evidence.total.details.lost_on(ResourceId::PIDS);
    let wanted = limit.amount + refusals as f64 / seconds(evidence.total.span.ns());
    let [least, most] = [CLEARLY_MORE, LARGEST_STEP].map(|factor| (factor * limit.amount).max(1.0));
    Some(Step::RaiseLimit { limit, to: wanted.clamp(least, most).ceil(), device: None })
}

/// Without the limit, its requests would be at the device for all the time that it is now stalled.
/// One with no callers may want the whole disk, and its limit may be what protects the others.
fn raise_io(judge: &Judge<'_>, evidence: &Evidence, cause: &Cause) -> Option<Step> {
    let limit = evidence.findings.disk_limit.clone()?;
    let disk = evidence.findings.disk.as_ref()?;
    let is_rate = !matches!(limit.unit, LimitUnit::LatencySeconds | LimitUnit::Percent);
    if !is_rate || disk.own_in_flight <= 0.0 {
        return None;
    }
    let factor = evidence.total.share(cause.lost_ns) / disk.own_in_flight;
    let most = if causes::serves(judge, evidence) { f64::MAX } else { LARGEST_STEP };
    let to = (limit.amount * (HEADROOM * factor).clamp(CLEARLY_MORE, most)).ceil();
    Some(Step::RaiseLimit { limit, to, device: Some(disk.device.clone()?) })
}

/// A queue drains only once its filler asks for clearly less than the disk can do, which is what it gets now.
fn limit_requests(judge: &Judge<'_>, evidence: &Evidence, cause: &Cause) -> Option<Advice> {
    let culprit = cause.culprit.as_ref().filter(|_| !cause.is_guess)?;
    let disk = evidence.findings.disk.as_ref()?;
    let of_culprit = judge.evidence_of(culprit);
    if !may_restrain(judge, evidence, &of_culprit) || of_culprit.findings.disk_limit.is_some() {
        return None;
    }
    let per_second = (COSTLY * disk.rival_requests_per_second?).ceil() as u64;
    let step = Step::LimitRequests { device: disk.device.clone()?, per_second };
    Some(Advice { workload: culprit.clone(), step })
}

fn move_away(evidence: &Evidence, cause: &Cause) -> Option<Advice> {
    let slowdown =
        evidence.total.details.slowdowns().find(|slowdown| cause.blames(&slowdown.workload))?;
    let cpus = slowdown.estimate.other_cpus.clone();
    let cpuset = Some(slowdown.workload.path()?.clone());
    (!cpus.is_empty()).then(|| Advice {
        workload: slowdown.workload.clone(),
        step: Step::UseCpus { cpus, cpuset },
    })
}

fn use_spare_cpus(crowding: &Crowding) -> Option<Step> {
    let confinement =
        crowding.confinement.as_ref().filter(|_| crowding.is_confined_needlessly())?;
    let cpus = BTreeSet::from_iter(confinement.cpus.iter().chain(&crowding.spare_cpus).copied());
    Some(Step::UseCpus { cpus: cpus.into_iter().collect(), cpuset: confinement.cpuset.clone() })
}

fn against_neighbours(judge: &Judge<'_>, evidence: &Evidence, cause: &Cause) -> Vec<Advice> {
    let crowding = Crowding::of(judge, evidence, std::slice::from_ref(cause));
    let own = |step| Advice { workload: evidence.most_harmed.clone(), step };
    if let Some(step) = use_spare_cpus(&crowding) {
        return vec![own(step)];
    }
    let culprit = cause.culprit.as_ref().map(|culprit| judge.evidence_of(culprit));
    // No weight counts against a real-time policy, or for a workload that yields.
    if crowding.yields
        || culprit.as_ref().is_some_and(|culprit| intent::is_real_time(&culprit.total))
    {
        return Vec::new();
    }
    let mut advice = Vec::from_iter(raise_weight(judge, evidence, &crowding).map(own));
    // A weight gives a larger share of the CPUs, but a task that wakes still waits for a slice to end.
    if let Some(culprit) = culprit
        && may_restrain(judge, evidence, &culprit)
        && causes::is_batch(judge, &culprit)
        && !causes::is_batch(judge, evidence)
        && let Some(cgroup) = group_to_restrain(evidence, &culprit)
    {
        advice.push(Advice { workload: culprit.most_harmed.clone(), step: Step::Yield { cgroup } });
    }
    advice
}

/// A workload waits for as long as it runs, times its rivals' weight over its own. The new weight
/// brings that down to an ordinary price. One that had been outweighed only gets its standing back.
fn raise_weight(judge: &Judge<'_>, evidence: &Evidence, crowding: &Crowding) -> Option<Step> {
    let is_v1 = judge.window.last()?.health.v1_controllers.cpu;
    let (default, most) = if is_v1 { SHARES } else { WEIGHTS };
    let (cgroup, from) = match &crowding.weights {
        Some(weights) => (weights.cgroup.clone(), Some(weights.own)),
        None => (evidence.most_harmed.path().filter(|path| !path.is_root())?.clone(), None),
    };
    // The kubelet takes back a change to the group of a QoS class, which is not the pod's to make.
    let own_path = evidence.most_harmed.path()?;
    let is_above_its_pod = evidence.most_harmed.attribute("cgmeter.pod.qos").is_some()
        && !own_path.ancestors().take(2).any(|ancestor| ancestor == cgroup);
    if evidence.most_harmed.kind == JOBS || is_above_its_pod {
        return None;
    }
    let to = match &crowding.weights {
        Some(weights) if weights.favour_the_rival() => weights.rival.max(crowding.former_weight)?,
        _ => {
            let own = from.unwrap_or(default) as f64;
            (rivals_weight(judge, evidence, default).max(own) / COSTLY) as u64
        }
    };
    let to = to.min(most);
    (to as f64 >= CLEARLY_MORE * from.unwrap_or(0) as f64).then_some(Step::RaiseWeight {
        cgroup,
        from,
        to,
    })
}

/// The sum of the weights that compete with the workload while it waits.
fn rivals_weight(judge: &Judge<'_>, evidence: &Evidence, default: u64) -> f64 {
    let weight_of = |rival: &Evidence| {
        let weight =
            Weights::between(&evidence.total, Some(&rival.total)).and_then(|weights| weights.rival);
        let runnable =
            rival.total.share(rival.total.usage.cpu_ns() + rival.time_in(State::Waiting));
        match weight {
            // A group has one weight, however many threads it runs. Each job has a group.
            Some(weight) if rival.most_harmed.kind != JOBS => weight as f64 * runnable.min(1.0),
            _ => weight.unwrap_or(default) as f64 * runnable,
        }
    };
    evidence.total.culprits.iter().map(|rival| weight_of(&judge.evidence_of(&rival.workload))).sum()
}

/// `cpu.idle` ranks a group below its siblings, so it must go on the culprit's own group, and that must
/// be the one that competes with the victim.
fn group_to_restrain(victim: &Evidence, culprit: &Evidence) -> Option<CgroupPath> {
    let group = Weights::between(&culprit.total, Some(&victim.total))?.cgroup;
    (culprit.most_harmed.path() == Some(&group)).then_some(group)
}

fn may_restrain(judge: &Judge<'_>, victim: &Evidence, culprit: &Evidence) -> bool {
    let is_throttled = culprit.total.share(culprit.time_in(State::Throttled)) >= LEAST_LOSS;
    let takes_limits = culprit.most_harmed.kind != JOBS && culprit.most_harmed.kind != "root";
    // One that wakes the victim may be serving it, even if no call was seen.
    let mut wakers = victim.total.details.related(RelationKind::Wakeup);
    let is_awaited = causes::serves(judge, culprit)
        || wakers.any(|waker| waker.workload.key == culprit.most_harmed.key);
    takes_limits && !is_throttled && !is_awaited && !intent::outranks(&culprit.total, &victim.total)
}
