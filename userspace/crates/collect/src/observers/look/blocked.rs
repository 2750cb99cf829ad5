//! The sleeps on file locks and on FUSE that an interval's looks have found, and who held those locks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cgmeter_model::{Key, Loss, Party, ResourceId, Row, Use};

use crate::accounting::stalls::{SeenResource, SeenResources};
use crate::observers::position_of;
use crate::workload::PendingWorkload;

/// The most locks that are told apart in an interval, and the most holders of each.
const MOST_LOCKS: usize = 64;
const MOST_HOLDERS: usize = 4;

#[derive(Default)]
pub struct BlockedSleeps {
    losses: HashMap<Key, Vec<Loss>>,
    /// By the lock's file, its holders. Their amounts are the time for which others waited.
    locks: BTreeMap<String, Vec<Use<Arc<PendingWorkload>>>>,
}

impl BlockedSleeps {
    pub fn add_on_fuse(&mut self, sleeper: Key, ns: u64) {
        self.add(sleeper, ResourceId::new(ResourceId::FILE_SYSTEM, "fuse"), ns);
    }

    /// `file` is empty if `/proc/locks` did not show the lock.
    pub fn add_on_lock(
        &mut self,
        sleeper: Key,
        file: &str,
        holder: Option<&Arc<PendingWorkload>>,
        ns: u64,
    ) {
        let has_room = self.locks.len() < MOST_LOCKS || self.locks.contains_key(file);
        let file = if has_room { file } else { "" };
        self.add(sleeper, ResourceId::new(ResourceId::FILE_LOCK, file), ns);
        if file.is_empty() {
            return;
        }
        let holders = self.locks.entry(file.to_owned()).or_default();
        let known = holders.iter().position(|known| match (&known.party, holder) {
            (Party::Workload(known), Some(holder)) => known.path == holder.path,
            (Party::Unknown, None) => true,
            _ => false,
        });
        match known {
            Some(position) => holders[position].amount += ns,
            None if holders.len() < MOST_HOLDERS => {
                holders.push(Use::new(holder.cloned().map_or(Party::Unknown, Party::Workload), ns));
            }
            None => {}
        }
    }

    /// Gives the rows the sleeps that were seen in `looked_ns`, and forgets them.
    pub fn move_to_rows(
        &mut self,
        rows: &mut [Row],
        looked_ns: u64,
        resources: &mut SeenResources,
    ) {
        let observed_ns = Some(looked_ns);
        for (key, losses) in self.losses.drain() {
            if let Some(position) = position_of(rows, &key) {
                let losses = losses.into_iter().map(|loss| Loss { observed_ns, ..loss });
                rows[position].details.losses.extend(losses);
            }
        }
        for (file, mut users) in std::mem::take(&mut self.locks) {
            users.sort_by_key(|user| std::cmp::Reverse(user.amount));
            let lock = SeenResource::new(ResourceId::new(ResourceId::FILE_LOCK, file));
            resources.add(&SeenResource { observed_ns, users, ..lock });
        }
    }

    fn add(&mut self, sleeper: Key, on: ResourceId, ns: u64) {
        Loss { on, ns, ..Loss::default() }.add_to(self.losses.entry(sleeper).or_default());
    }
}
