//! The observers. Each follows one subject, keeps what it has seen of it, and adds that to an
//! interval's rows or to its health.
//!
//! An observer knows nothing of the collector. It is handed the cgroup tree, a reading and the time,
//! so a test can drive it with no kernel. To add one, give it a field in [`Observers`], feed it in
//! `charge_sums` or `charge_tasks`, and let it write to the rows in `add_to_rows`.

pub mod calls;
mod deaths;
pub mod drops;
#[cfg(test)]
mod fake_kernel;
pub mod frozen;
pub mod host_totals;
pub mod hybrid;
mod idle;
pub mod interrupts;
pub mod look;
mod memory_scopes;
pub mod notes;
pub mod oom_kills;
mod pauses;
mod pids;
pub mod progress;
pub mod quotas;
pub mod replies;
mod setups;
pub mod stalls;
mod states;
mod wiring;

use cgmeter_abi::CgroupId;
use cgmeter_model::{Key, Row};

pub use self::wiring::Observers;
use crate::workload::{Cgroup, Tree};

/// Looks up a cgroup, unless the filter excludes it.
fn included(tree: &Tree, id: CgroupId) -> Option<&Cgroup> {
    tree.get(id).filter(|cgroup| cgroup.included)
}

/// The workload that a cgroup belongs to, unless the cgroup is unknown or excluded.
fn workload_of(tree: &Tree, id: CgroupId) -> Option<Key> {
    included(tree, id).map(Cgroup::key)
}

/// Finds a workload's row among rows that are in the order of their keys.
fn position_of(rows: &[Row], key: &Key) -> Option<usize> {
    rows.binary_search_by_key(&key, |row| &row.workload.key).ok()
}
