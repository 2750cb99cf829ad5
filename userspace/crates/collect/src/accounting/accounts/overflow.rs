//! Moves the accounts that get no place into `overflow`. [`Places`](super::Places) decides which.

use cgmeter_model::{Key, RelationKind, Row};

use super::{Account, Accounts};
use crate::workload::Tree;

/// At least this many accounts are opened between two searches for those that cannot get a place.
const LEAST_BETWEEN_TRIMS: usize = 1024;

impl Accounts {
    /// Makes these workloads the first to get places.
    pub fn focus_on(&mut self, subjects: &[Key]) {
        self.places.subjects = subjects.iter().cloned().collect();
    }

    /// Takes in the culprits that the observers have added to the rows, for the next interval's places.
    pub fn weigh_culprits(&mut self, rows: &[Row]) {
        for Row { details, .. } in rows {
            // A sleep that another workload ends need not be a delay.
            let delays = details.relations.iter().filter(|relation| {
                !matches!(relation.kind, RelationKind::Wakeup | RelationKind::Call)
            });
            for relation in delays {
                self.places.weigh_delay(&relation.workload.key, relation.ns);
            }
            for slowdown in details.slowdowns() {
                self.places.weigh_delay(&slowdown.workload.key, slowdown.ns);
            }
        }
    }

    /// The workloads that have got a place since the last call, after a time in `overflow`.
    pub fn take_promoted(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.places.promoted)
    }

    /// A workload that loses its place keeps its account for one last row, which ends its series.
    pub(super) fn allot_places(&mut self) {
        self.places.allot(self.open.keys().filter(|key| matches!(key, Key::Cgroup(_))));
        let placeless = Vec::from_iter(self.placeless().cloned());
        self.move_to_overflow(placeless);
    }

    /// Bounds the accounts in an interval in which any number of cgroups come and go. Those of the
    /// cgroups that still exist are bounded by the tree.
    pub(super) fn trim_if_due(&mut self, tree: &Tree) {
        if self.workloads() <= self.trim_at {
            return;
        }
        let gone = self.placeless().filter(|key| !exists(tree, key)).collect();
        self.move_to_overflow(self.places.hopeless(gone));
        self.forget_gone(tree);
    }

    /// Forgets the weights that are of no more use, and puts off the next trim.
    pub(super) fn forget_gone(&mut self, tree: &Tree) {
        self.places.retain(|key| self.open.contains_key(key) || exists(tree, key));
        // The gap grows with the accounts, so that the searches take a fixed time for each.
        let gap = LEAST_BETWEEN_TRIMS.max(self.workloads() / 2);
        self.trim_at = self.policy.max_workloads.max(self.workloads() + gap);
    }

    /// The workloads that have an account, but neither a place nor any series to end.
    fn placeless(&self) -> impl Iterator<Item = &Key> {
        let is_placeless = |(key, account): &(&Key, &Account)| {
            account.pending.is_some() && !account.is_reported && !self.places.has_place(key)
        };
        self.open.iter().filter(is_placeless).map(|(key, _)| key)
    }

    fn move_to_overflow(&mut self, keys: Vec<Key>) {
        for key in keys {
            if let Some(account) = self.open.remove(&key) {
                self.add_to_overflow(account.unreported);
            }
        }
    }
}

fn exists(tree: &Tree, key: &Key) -> bool {
    matches!(key, Key::Cgroup(path) if tree.has_path(path))
}
