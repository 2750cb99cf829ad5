//! What a workload's stalls were on: from what a closer look has seen, to the losses in its row.

mod episodes;
mod observed;
mod sighting;
#[cfg(test)]
mod tests;

use cgmeter_model::Resource;

pub use self::episodes::Episodes;
pub use self::observed::{Blocked, Observed, Requests, Softirqs, place_of};
pub use self::sighting::{SeenResource, SeenResources, Sighting, Snapshot, StallRecord};
pub use super::look_budget::LOOK_NS;

/// What the kernel tells apart as a task goes to sleep.
const MEASURED: [Resource; 3] = [Resource::Disk, Resource::Memory, Resource::Kernel];
