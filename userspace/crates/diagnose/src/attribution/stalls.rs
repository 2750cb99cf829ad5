//! Replaces the stalls that the kernel measured with what they were for, and splits those by cause.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{
    Field, Findings, Loss, Relation, RelationKind, Resource, ResourceId, ResourceUse, Row,
    Workload, round_estimate,
};

use super::{disk, memory};
use crate::thresholds::{LEAST_EXPLAINED, MOST};

/// The stalls that the kernel tells apart, each with the kind of its losses.
const MEASURED: [(Resource, &str); 3] = [
    (Resource::Disk, ResourceId::DISK),
    (Resource::Memory, ResourceId::MEMORY),
    (Resource::Kernel, ResourceId::KERNEL),
];

/// One part of a stall.
#[derive(Clone)]
pub struct Part {
    pub resource: Resource,
    pub owner: Owner,
    pub share: f64,
}

#[derive(Clone)]
pub enum Owner {
    /// One of the resource's [causes](Resource::causes).
    Cause(Field),
    Culprit {
        workload: Arc<Workload>,
        is_guess: bool,
    },
}

/// Whom one look blames for a stall on one resource, and what it found.
pub struct Blame {
    /// Their shares add up to one.
    pub parts: Vec<Part>,
    pub findings: Findings,
}

/// The time that has been given to each part so far.
#[derive(Default)]
struct Charges(Vec<(Part, u64)>);

pub fn attribute(row: &mut Row, resources: &[ResourceUse]) {
    give_the_rest_to_unknown(row, Resource::Steal);
    give_the_rest_to_unknown(row, Resource::Interrupts);
    let mut unexplained_ns = MEASURED.map(|(resource, _)| row.usage.or_zero(resource.total()));
    let kill = memory::blame_for_kill(row, resources);
    if unexplained_ns == [0; 3] && kill.is_none() {
        return;
    }

    let mut charges = Charges::default();
    let mut weightiest: Option<(f64, Findings)> = None;
    for look in BTreeSet::from_iter(row.details.losses.iter().filter_map(|loss| loss.look)) {
        let first_charge = charges.0.len();
        let findings =
            charge_look(row, resources, look, kill.as_ref(), &mut unexplained_ns, &mut charges);
        // The findings of an incident outweigh those of the ordinary stalls before and after it.
        let weigh = |(part, ns): &(Part, u64)| {
            if part.is_imposed() { *ns as f64 } else { *ns as f64 * LEAST_EXPLAINED }
        };
        let weight: f64 = charges.0[first_charge..].iter().map(weigh).sum();
        if weight > weightiest.as_ref().map_or(0.0, |(most, _)| *most) {
            weightiest = Some((weight, findings));
        }
    }
    for ((resource, _), ns) in MEASURED.into_iter().zip(unexplained_ns) {
        match &kill {
            Some(kill) if resource == Resource::Memory => charges.add(&kill.parts, ns),
            _ => charges.add(&[Part::whole(resource, resource.unknown())], ns),
        }
    }

    let mut findings = weightiest.map(|(_, findings)| findings).unwrap_or_default();
    if let Some(kill) = kill {
        findings.add(&kill.findings);
        // A kill has its culprit even if no stall came before it.
        charges.0.extend(kill.parts.into_iter().map(|part| (part, 0)));
    }
    let guessed = charges.guessed();
    if findings != Findings::default() || !guessed.is_empty() {
        row.details.findings_mut().add(&findings);
        row.details.findings_mut().guessed = guessed;
    }
    charges.replace_stalls(row);
}

/// Charges the losses that one look stands for, and returns what it found.
fn charge_look(
    row: &Row,
    resources: &[ResourceUse],
    look: u32,
    kill: Option<&Blame>,
    unexplained_ns: &mut [u64; 3],
    charges: &mut Charges,
) -> Findings {
    let losses = || row.details.losses.iter().filter(|loss| loss.look == Some(look));
    let disk_name = losses().find_map(disk_of);
    let on_disk = disk::Evidence::gather(&row.workload.key, resources, look, disk_name);
    let of_look = memory::blame_for_stall(&row.workload, resources, look, on_disk.refault_bytes());
    let on_memory = kill.unwrap_or(&of_look);

    let mut findings = Findings::default();
    // A controller's limit is the finding, if any sleep was found at one.
    let mut controller_findings = Findings::default();
    for loss in losses() {
        let Some(at) = MEASURED.iter().position(|(_, kind)| loss.on.kind == *kind) else {
            continue;
        };
        let ns = loss.ns.min(unexplained_ns[at]);
        unexplained_ns[at] -= ns;
        let place = loss.found_in.as_ref().unwrap_or(&loss.on);
        match &*place.kind {
            ResourceId::DISK => {
                let blame = on_disk.blame();
                // With more memory it would read less, but a rival or a limit on the disk comes first.
                let is_imposed = blame.parts.iter().any(Part::is_imposed);
                let is_iowait = loss.on.kind == ResourceId::DISK;
                let refaults = on_disk.refault_share().filter(|_| is_iowait && !is_imposed);
                let refault_ns = (ns as f64 * refaults.unwrap_or(0.0)) as u64;
                if refault_ns != 0 {
                    charges.add(&on_memory.parts, refault_ns.min(ns));
                    findings.add(&on_memory.findings);
                }
                charges.add(&blame.parts, ns.saturating_sub(refault_ns));
                findings.add(&blame.findings);
            }
            ResourceId::DISK_LIMIT => {
                charges.add(&[Part::whole(Resource::Disk, Field::DiskLimitNs)], ns);
                controller_findings.add(&on_disk.controller_findings(&place.instance));
            }
            ResourceId::MEMORY => {
                charges.add(&on_memory.parts, ns);
                findings.add(&on_memory.findings);
            }
            _ => {
                let (measured, _) = MEASURED[at];
                charges.add(&[Part::whole(measured, measured.unknown())], ns);
            }
        }
    }
    findings.add(&controller_findings);
    findings
}

/// The disk that a loss names.
fn disk_of(loss: &Loss) -> Option<&str> {
    let mut ids = [&loss.on].into_iter().chain(&loss.found_in);
    let disk = ids.find(|id| id.kind == ResourceId::DISK && !id.instance.is_empty())?;
    Some(&disk.instance)
}

/// For the resources that have no culprits. The collector has set any part that is the row's own.
fn give_the_rest_to_unknown(row: &mut Row, resource: Resource) {
    let Some(total_ns) = row.usage.get(resource.total()) else { return };
    let known = resource.causes().filter(|cause| *cause != resource.unknown());
    let rest_ns = total_ns.saturating_sub(known.map(|cause| row.usage.or_zero(cause)).sum());
    row.usage.set(resource.unknown(), (rest_ns != 0).then_some(rest_ns));
}

impl Part {
    pub fn whole(resource: Resource, cause: Field) -> Self {
        Self { resource, owner: Owner::Cause(cause), share: 1.0 }
    }

    /// Whether another workload or a limit did it.
    fn is_imposed(&self) -> bool {
        match self.owner {
            Owner::Cause(cause) => cause != self.resource.own() && cause != self.resource.unknown(),
            Owner::Culprit { .. } => true,
        }
    }
}

impl Charges {
    /// Shares out `ns`. The largest part takes what is left, so rounding loses nothing.
    fn add(&mut self, parts: &[Part], ns: u64) {
        let mut parts = parts.to_vec();
        parts.sort_by(|a, b| a.share.total_cmp(&b.share));
        let largest = parts.pop();
        let mut rest_ns = ns;
        for part in parts {
            let part_ns = round_estimate((ns as f64 * part.share) as u64).min(rest_ns);
            rest_ns -= part_ns;
            self.0.extend((part_ns != 0).then_some((part, part_ns)));
        }
        self.0.extend(largest.filter(|_| rest_ns != 0).map(|part| (part, rest_ns)));
    }

    /// The resources on which most of what is blamed on workloads is a guess.
    fn guessed(&self) -> Vec<Resource> {
        let is_mostly_guessed = |resource: &Resource| {
            let mut named_ns = 0.0;
            let mut guessed_ns = None;
            for (part, ns) in self.0.iter().filter(|(part, _)| part.resource == *resource) {
                if let Owner::Culprit { is_guess, .. } = part.owner {
                    named_ns += *ns as f64;
                    if is_guess {
                        *guessed_ns.get_or_insert(0.0) += *ns as f64;
                    }
                }
            }
            guessed_ns.is_some_and(|guessed_ns| guessed_ns >= MOST * named_ns)
        };
        [Resource::Disk, Resource::Memory].into_iter().filter(is_mostly_guessed).collect()
    }

    fn replace_stalls(self, row: &mut Row) {
        for (resource, _) in MEASURED {
            row.usage.set(resource.total(), None);
        }
        for (Part { resource, owner, .. }, ns) in self.0 {
            if ns != 0 {
                row.usage.increase(resource.total(), ns);
            }
            match owner {
                Owner::Cause(_) if ns == 0 => {}
                Owner::Cause(cause) => row.usage.increase(cause, ns),
                Owner::Culprit { workload, .. } => {
                    let kind = RelationKind::Stall(resource);
                    row.details.relate(Relation { kind, workload, ns, count: 0 });
                }
            }
        }
    }
}
