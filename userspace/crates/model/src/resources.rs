//! What was seen of the things that workloads share: who lost time on which, and who used it.
//!
//! These are observations. Who is to blame is for `cgmeter-diagnose` to say, when they are read.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Limit, Workload};

/// One instance of a resource, such as the disk `vda`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceId {
    /// One of the constants below. It is a name, so that a new kind needs no new format.
    pub kind: Cow<'static, str>,
    /// It is empty if it was not seen which one it was.
    pub instance: String,
}

impl ResourceId {
    /// Named as in `/proc/diskstats`.
    pub const DISK: &str = "disk";
    /// The tasks under a `pids.max`. The instance is the cgroup that has that limit.
    pub const PIDS: &str = "pids";

    pub fn new(kind: &'static str, instance: impl Into<String>) -> Self {
        Self { kind: kind.into(), instance: instance.into() }
    }
}

/// What a workload lost on one resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loss {
    pub on: ResourceId,
    pub ns: u64,
    /// How many times it waited, or was refused.
    pub count: u64,
    /// For how long this was watched, if not for all of the row's span.
    pub observed_ns: Option<u64>,
}

/// Who used one resource, in one interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceUse<W = Arc<Workload>> {
    pub id: ResourceId,
    /// For how long it was watched, if not for all of the interval.
    #[serde(default)]
    pub observed_ns: Option<u64>,
    #[serde(default)]
    pub limit: Option<Limit>,
    /// How long a request took on average.
    #[serde(default)]
    pub latency_ns: Option<u64>,
    /// The heaviest comes first.
    pub users: Vec<Use<W>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Use<W = Arc<Workload>> {
    pub party: Party<W>,
    /// In the unit of the resource's kind, such as tasks, or nanoseconds in flight.
    pub amount: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Party<W = Arc<Workload>> {
    Workload(W),
    /// Workloads that are not named, as they were left out or were too many.
    Others,
    /// The kernel itself, or an owner that it does not show.
    Unknown,
}

impl Loss {
    /// Adds this to the loss on the same resource, or else to the list.
    pub fn add_to(&self, losses: &mut Vec<Self>) {
        let Some(known) = losses.iter_mut().find(|known| known.on == self.on) else {
            return losses.push(self.clone());
        };
        known.ns = known.ns.saturating_add(self.ns);
        known.count = known.count.saturating_add(self.count);
        known.observed_ns =
            known.observed_ns.zip(self.observed_ns).map(|(sum, more)| sum.saturating_add(more));
    }
}

impl<W> ResourceUse<W> {
    /// The same with each workload in another form, such as its number in a recording. `None` if
    /// `convert` fails for any of them.
    pub fn with<T>(&self, mut convert: impl FnMut(&W) -> Option<T>) -> Option<ResourceUse<T>> {
        let mut users = Vec::with_capacity(self.users.len());
        for Use { party, amount } in &self.users {
            let party = match party {
                Party::Workload(workload) => Party::Workload(convert(workload)?),
                Party::Others => Party::Others,
                Party::Unknown => Party::Unknown,
            };
            users.push(Use { party, amount: *amount });
        }
        Some(ResourceUse {
            id: self.id.clone(),
            observed_ns: self.observed_ns,
            limit: self.limit.clone(),
            latency_ns: self.latency_ns,
            users,
        })
    }
}
