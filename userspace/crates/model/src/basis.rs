//! The kinds of time that a row can blame on another workload, and how sure each blame is.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{Blamed, Field, RelationKind, Resource, Row, Workload};

/// What a figure or a culprit rests on. The surest comes first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Basis {
    /// The kernel counted it.
    Exact,
    /// It was seen for a part of the time, which stands for the rest.
    Sampled,
    /// It was not seen itself, and is the likeliest reading of what was.
    Inferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LossKind {
    Wait,
    /// A part of the time throttled, under a quota that the culprit used up.
    Quota,
    Stall(Resource),
    /// Sleep on a file lock, which is no part of a stall.
    Lock,
    /// A wait for a reply, which is no loss to the scheduler.
    Reply,
    Interference,
}

impl Basis {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl LossKind {
    pub fn all() -> impl Iterator<Item = Self> {
        let stalls = Resource::ALL.map(Self::Stall);
        [Self::Wait, Self::Quota].into_iter().chain(stalls).chain([
            Self::Lock,
            Self::Reply,
            Self::Interference,
        ])
    }

    /// The field that holds the time of the culprits that are not named.
    pub fn others(self) -> Field {
        match self {
            Self::Wait => Field::BlameOthersNs,
            Self::Quota => Field::BlameThrottledNs,
            Self::Stall(resource) => resource.others(),
            Self::Lock => Field::LockOthersNs,
            Self::Reply => Field::ReplyWaitNs,
            Self::Interference => Field::InterferenceOthersNs,
        }
    }
}

impl Row {
    /// The workloads that are blamed for one kind of loss, each with the nanoseconds that it caused.
    pub fn culprits_of(&self, loss: LossKind) -> Vec<(&Arc<Workload>, u64)> {
        let related = |kind| {
            let relations = self.details.related(kind);
            relations.map(|relation| (&relation.workload, relation.ns)).collect()
        };
        match loss {
            LossKind::Wait => {
                self.culprits.iter().map(|culprit| (&culprit.workload, culprit.wait_ns)).collect()
            }
            LossKind::Quota => related(RelationKind::Quota),
            LossKind::Stall(resource) => related(RelationKind::Stall(resource)),
            LossKind::Lock => related(RelationKind::Lock),
            LossKind::Reply => {
                let peers = self.details.awaited_workloads().map(|(peer, on)| (peer, on.waits.ns));
                peers.filter(|(_, ns)| *ns != 0).collect()
            }
            LossKind::Interference => {
                self.details.slowdowns().map(|slowed| (&slowed.workload, slowed.ns)).collect()
            }
        }
    }

    /// What the blame on those culprits rests on.
    pub fn basis_of(&self, loss: LossKind) -> Basis {
        let findings = self.details.findings.as_ref();
        match loss {
            LossKind::Quota => Basis::Exact,
            LossKind::Stall(resource)
                if findings.is_some_and(|findings| findings.guessed.contains(&resource)) =>
            {
                Basis::Inferred
            }
            _ => Basis::Sampled,
        }
    }

    /// What one part of the stall on `resource` rests on.
    pub fn stall_basis(&self, resource: Resource, blamed: Blamed<'_>) -> Basis {
        match blamed {
            // The kernel counts these for each CPU, and not for each workload.
            _ if matches!(resource, Resource::Interrupts | Resource::Steal) => Basis::Inferred,
            Blamed::Cause(field) if field == resource.unknown() => Basis::Exact,
            Blamed::Cause(field) if field != resource.others() => Basis::Sampled,
            _ => self.basis_of(LossKind::Stall(resource)),
        }
    }
}
