//! What a workload's stalls are really for, and whose doing they are.

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_model::round_estimate;
use cgmeter_model::{
    DiskLoad, Field, Findings, Key, Limit, MOST_CULPRITS, Relation, RelationKind, Resource, Row,
};

use super::MEASURED;
use super::observed::{Observed, Requests, resource_of};
use crate::workload::PendingWorkload;

/// Others are blamed for a disk only if they have this many times the workload's requests in flight,
/// and keep it busy for half of the time.
const DISK_RIVALRY: f64 = 3.0;
const BUSY_DISK: f64 = 0.5;

/// A disk may well serve this many requests at once and delay none.
const SHALLOW_QUEUE: f64 = 4.0;

/// A journal has fewer requests in flight than this. More that have no owner are someone's writeback.
const JOURNAL_QUEUE: f64 = 2.5;

/// The shares of the memory in question that make a workload its likely and its certain culprit.
const LIKELY_HOLDING: f64 = 0.5;
const CERTAIN_HOLDING: f64 = 0.7;

#[derive(Clone, Default)]
pub struct Causes {
    parts: Vec<Part>,
    pub findings: Findings,
}

#[derive(Clone)]
struct Part {
    /// What the kernel took it for.
    measured: Resource,
    actual: Resource,
    party: Party,
    /// Among the parts with the same `measured`.
    weight: f64,
}

#[derive(Clone)]
pub enum Party {
    /// One of the resource's [causes](Resource::causes).
    Cause(Field),
    Workload(Arc<PendingWorkload>),
}

/// What the files of a workload's cgroups said, during a look.
#[derive(Default)]
pub struct Circumstances {
    /// The limits that it is at.
    pub disk_limit: Option<Limit>,
    pub memory_limit: Option<Limit>,
    /// Of the memory under that limit, or else of the host's: who has most, how much, and what share.
    pub largest: Option<(Arc<PendingWorkload>, u64, f64)>,
    /// Its refaults, over the bytes of its block requests, if that is much.
    pub refault_share: Option<f64>,
}

type Shares = Vec<(Party, f64)>;

impl Causes {
    pub fn of(
        key: &Key,
        (observed, looked_ns): (&Observed, u64),
        circumstances: Circumstances,
    ) -> Self {
        let mut findings = Findings::default();
        let disk = blame_disk(key, observed, looked_ns, &circumstances, &mut findings);
        let memory = vec![(blame_memory(key, &circumstances, &mut findings), 1.0)];
        let kernel = vec![(Party::Cause(Field::KernelUnknownNs), 1.0)];
        let refaults = circumstances.refault_share;
        (findings.disk_limit, findings.memory_limit) =
            (circumstances.disk_limit, circumstances.memory_limit);
        findings.refault_share = refaults;

        // With more memory it would read less, but then a rival or a limit on the disk is the news.
        let is_crowded = disk.len() > 1 || findings.disk_limit.is_some();
        let refaults = refaults.filter(|_| !is_crowded).unwrap_or(0.0);
        let mut kinds = vec![
            (Resource::Disk, Resource::Disk, 1.0 - refaults),
            (Resource::Disk, Resource::Memory, refaults),
            (Resource::Memory, Resource::Memory, 1.0),
        ];
        let stacks = observed.stacks.get(key).into_iter().flatten();
        let samples = stacks.clone().map(|(_, samples)| samples).sum::<u64>() as f64;
        kinds.extend(
            stacks
                .clone()
                .map(|(stack, n)| (Resource::Kernel, resource_of(stack), *n as f64 / samples)),
        );
        let unexplained = stacks.filter(|(stack, _)| resource_of(stack) == Resource::Kernel);
        findings.stack =
            unexplained.max_by_key(|(_, n)| **n).map(|it| it.0.clone()).unwrap_or_default();

        let mut causes = Self { parts: Vec::new(), findings };
        for (measured, actual, weight) in kinds {
            let shares = match actual {
                Resource::Disk => &disk,
                Resource::Memory => &memory,
                _ => &kernel,
            };
            for (party, share) in shares {
                causes.add_part(Part {
                    measured,
                    actual,
                    party: party.clone(),
                    weight: weight * share,
                });
            }
        }
        causes
    }

    /// Takes in stalls of these lengths, by [`MEASURED`], that had `causes` if those are known.
    pub(super) fn add(&mut self, causes: Option<&Self>, stalls_ns: [u64; 3]) {
        for (measured, ns) in MEASURED.into_iter().zip(stalls_ns) {
            for part in causes.unwrap_or(&Self::default()).parts_of(measured) {
                self.add_part(Part { weight: part.weight * ns as f64, ..part });
            }
        }
    }

    /// Whether another workload or a limit is among them.
    pub(super) fn is_telling(&self) -> bool {
        let is_other = |part: &Part| matches!(part.party, Party::Workload(_));
        self.parts.iter().any(is_other)
            || self.findings.disk_limit.is_some()
            || self.findings.memory_limit.is_some()
    }

    pub(super) fn is_guess(&self) -> bool {
        !self.findings.guessed.is_empty()
    }

    /// Replaces the stalls that the kernel measured with what they were for, and splits those by cause.
    pub fn apply(&self, row: &mut Row, now_ns: u64) {
        let stalls_ns = MEASURED.map(|it| row.usage.or_zero(it.total()));
        MEASURED.into_iter().for_each(|it| row.usage.set(it.total(), None));
        for (measured, total_ns) in MEASURED.into_iter().zip(stalls_ns).filter(|it| it.1 != 0) {
            let mut parts = self.parts_of(measured);
            parts.sort_by(|a, b| a.weight.total_cmp(&b.weight));
            let (largest, mut rest_ns) = (parts.len() - 1, total_ns);
            for (at, part) in parts.into_iter().enumerate() {
                // The largest takes what is left, so rounding loses nothing.
                let share_ns = round_estimate((total_ns as f64 * part.weight) as u64).min(rest_ns);
                let ns = if at == largest { rest_ns } else { share_ns };
                rest_ns -= ns;
                part.charge(row, ns, now_ns);
            }
        }
        let is_any = stalls_ns != [0; 3] || row.usage.get(Field::OomKills).is_some();
        if is_any && self.findings != Findings::default() {
            row.details.findings_mut().add(&self.findings);
        }
    }

    /// With weights that add up to one. There is always a part, if only an unknown one.
    fn parts_of(&self, measured: Resource) -> Vec<Part> {
        let own = self.parts.iter().filter(|part| part.measured == measured);
        let all: f64 = own.clone().map(|part| part.weight).sum();
        if all == 0.0 {
            return vec![Part {
                measured,
                actual: measured,
                party: Party::Cause(measured.unknown()),
                weight: 1.0,
            }];
        }
        own.map(|part| Part { weight: part.weight / all, ..part.clone() }).collect()
    }

    fn add_part(&mut self, more: Part) {
        let is_same = |it: &&mut Part| {
            (it.measured, it.actual) == (more.measured, more.actual)
                && match (&it.party, &more.party) {
                    (Party::Cause(a), Party::Cause(b)) => a == b,
                    (Party::Workload(a), Party::Workload(b)) => a.key() == b.key(),
                    _ => false,
                }
        };
        match self.parts.iter_mut().find(is_same) {
            Some(part) => part.weight += more.weight,
            None => self.parts.extend((more.weight > 0.0).then_some(more)),
        }
    }
}

impl Part {
    fn charge(self, row: &mut Row, ns: u64, now_ns: u64) {
        if ns == 0 {
            return;
        }
        row.usage.increase(self.actual.total(), ns);
        match self.party {
            Party::Cause(field) => row.usage.increase(field, ns),
            Party::Workload(pending) if let Some(workload) = pending.workload(now_ns) => {
                let kind = RelationKind::Stall(self.actual);
                row.details.relate(Relation { kind, workload, ns, count: 0 });
            }
            Party::Workload(_) => row.usage.increase(self.actual.others(), ns),
        }
    }
}

fn blame_disk(
    key: &Key,
    observed: &Observed,
    looked_ns: u64,
    circumstances: &Circumstances,
    findings: &mut Findings,
) -> Shares {
    let whole = |field| vec![(Party::Cause(field), 1.0)];
    let limit = circumstances.disk_limit.as_ref();
    // One that waits for a journal or for writeback has no requests of its own. The busiest disk is
    // then the likeliest.
    let disks = observed
        .disks
        .iter()
        .map(|(device, users)| (users.get(key).copied().unwrap_or_default(), device, users));
    let unowned =
        |users: &HashMap<Key, Requests>| users.get(&Key::Unattributed).copied().unwrap_or_default();
    // A few quick requests, as to a log, do not explain a long stall.
    let least_ns = observed.stalled_ns.get(key).map_or(0, |ns| ns / 8);
    let is_waited_for =
        |own: &Requests, users| own.count != 0 && own.ns + unowned(users).ns >= least_ns;
    let Some((own, device, users)) = disks.max_by_key(|(own, _, users)| {
        (is_waited_for(own, users).then_some(own.ns), users.values().map(|it| it.ns).sum::<u64>())
    }) else {
        return whole(if limit.is_some() { Field::DiskLimitNs } else { Field::DiskUnknownNs });
    };
    let in_flight = |requests: &Requests| requests.ns as f64 / looked_ns.max(1) as f64;
    let mut others =
        Vec::from_iter(users.iter().filter(|(it, _)| ![key, &Key::Unattributed].contains(it)));
    others.sort_by_key(|(_, requests)| std::cmp::Reverse(requests.ns));
    let (own_in_flight, others_in_flight) =
        (in_flight(&own), others.iter().fold(0.0, |sum, it| sum + in_flight(it.1)));
    let is_crowded = others_in_flight >= BUSY_DISK.max(DISK_RIVALRY * own_in_flight);
    let (is_used, unowned_in_flight) = (is_waited_for(&own, users), in_flight(&unowned(users)));
    if is_used || (limit.is_none() && (is_crowded || unowned_in_flight >= JOURNAL_QUEUE)) {
        let (name, request_ns) = (device.clone(), own.ns.checked_div(own.count));
        findings.disk = Some(DiskLoad {
            name,
            own_in_flight,
            others_in_flight,
            unowned_in_flight,
            request_ns,
            device: None,
            rival_requests_per_second: None,
        });
    }
    let party = |other| {
        observed
            .workloads
            .get(other)
            .cloned()
            .map_or(Party::Cause(Field::DiskOthersNs), Party::Workload)
    };

    if let Some(limit) = limit {
        let shares_it =
            |other: &Key| matches!(other, Key::Cgroup(path) if limit.cgroup.contains(path));
        let sibling = others.iter().find(|(it, requests)| {
            shares_it(it) && requests.bytes as f64 > DISK_RIVALRY * own.bytes as f64
        });
        return sibling.map_or(whole(Field::DiskLimitNs), |(it, _)| vec![(party(it), 1.0)]);
    }
    if !is_crowded {
        let is_own = is_used
            && own_in_flight >= others_in_flight
            && unowned_in_flight < JOURNAL_QUEUE.max(own_in_flight);
        return whole(if is_own { Field::DiskSelfNs } else { Field::DiskUnknownNs });
    }
    if !is_used || others_in_flight < SHALLOW_QUEUE {
        findings.guessed.push(Resource::Disk);
    }
    let share = |requests| in_flight(requests) / (own_in_flight + others_in_flight);
    let named = others.iter().enumerate().map(|(rank, (other, requests))| {
        (
            if rank < MOST_CULPRITS { party(other) } else { Party::Cause(Field::DiskOthersNs) },
            share(requests),
        )
    });
    named.chain([(Party::Cause(Field::DiskSelfNs), share(&own))]).collect()
}

fn blame_memory(key: &Key, circumstances: &Circumstances, findings: &mut Findings) -> Party {
    let has_limit = circumstances.memory_limit.is_some();
    match &circumstances.largest {
        Some((largest, bytes, share)) if *share >= LIKELY_HOLDING && largest.key() != *key => {
            findings.culprit_memory_bytes = Some(*bytes);
            // Nothing shows that the host's memory as a whole is what is short.
            if *share < CERTAIN_HOLDING || !has_limit {
                findings.guessed.push(Resource::Memory);
            }
            Party::Workload(largest.clone())
        }
        _ if has_limit => Party::Cause(Field::MemoryLimitNs),
        Some((_, _, share)) if *share >= LIKELY_HOLDING => Party::Cause(Field::MemorySelfNs),
        _ => Party::Cause(Field::MemoryUnknownNs),
    }
}
