//! What an interval's looks have seen of interruptible sleeps: who ended them, and where tasks were blocked.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_model::{Details, Key, Relation, RelationKind, Row};

use crate::observers::position_of;
use crate::workload::PendingWorkload;

/// The most workloads that a row names as having ended its sleeps. The holders of locks come first.
const MOST_WAKERS: usize = 8;

/// Each of them must have ended sleeps that add up to one part in this many of the time looked.
const LEAST_WAKER_PART: u64 = 100;

#[derive(Default)]
pub struct Sleeps(HashMap<Key, WorkloadSleeps>);

#[derive(Default)]
pub struct WorkloadSleeps {
    /// The workloads that woke it, or that held a file lock for which it waited.
    ended_by: Vec<Relation<Arc<PendingWorkload>>>,
    /// All of its sleep that any task ended, its own included.
    pub woken_ns: u64,
    /// The time asleep on a file lock or on FUSE.
    pub blocked_ns: u64,
    /// The kernel stack of the latest such sleep.
    pub stack: Vec<String>,
}

impl Sleeps {
    pub fn of(&mut self, key: Key) -> &mut WorkloadSleeps {
        self.0.entry(key).or_default()
    }

    /// Describes the sleeps that were seen in `looked_ns` in the rows, and forgets them.
    pub fn move_to_rows(&mut self, rows: &mut [Row], looked_ns: u64, named_by_ns: u64) {
        for (key, sleeps) in self.0.drain() {
            if let Some(position) = position_of(rows, &key) {
                sleeps.describe(
                    &mut rows[position].details,
                    looked_ns / LEAST_WAKER_PART,
                    named_by_ns,
                );
            }
        }
    }
}

impl WorkloadSleeps {
    /// Adds `count` sleeps of `ns` in all, which the workload `other` ended.
    pub fn add(&mut self, kind: RelationKind, other: &Arc<PendingWorkload>, ns: u64, count: u64) {
        let known = self
            .ended_by
            .iter_mut()
            .find(|relation| relation.kind == kind && relation.workload.path == other.path);
        match known {
            Some(relation) => {
                relation.ns += ns;
                relation.count += count;
            }
            None => self.ended_by.push(Relation { kind, workload: other.clone(), ns, count }),
        }
    }

    fn describe(mut self, details: &mut Details, least_ns: u64, named_by_ns: u64) {
        self.ended_by
            .sort_by_key(|relation| (relation.kind != RelationKind::Lock, Reverse(relation.ns)));
        for relation in self.ended_by.iter().take(MOST_WAKERS) {
            if relation.ns >= least_ns
                && let Some(workload) = relation.workload.workload(named_by_ns)
            {
                details.relate(relation.with(workload));
            }
        }
        if self.woken_ns != 0 {
            details.tasks_mut().woken_sleep_ns = self.woken_ns;
        }
        if self.blocked_ns != 0 {
            let findings = details.findings_mut();
            findings.blocked_ns = self.blocked_ns;
            findings.stack = self.stack;
        }
    }
}
