//! Why a workload is stalled: from what a closer look has seen, to the parts of its row.

mod causes;
mod episodes;
mod observed;
#[cfg(test)]
mod tests;

use cgmeter_model::Resource;

pub use self::causes::{Causes, Circumstances};
pub use self::episodes::{Episodes, LOOK_NS};
pub use self::observed::{Blocked, Observed, Softirqs};

/// What the kernel tells apart as a task goes to sleep.
const MEASURED: [Resource; 3] = [Resource::Disk, Resource::Memory, Resource::Kernel];
