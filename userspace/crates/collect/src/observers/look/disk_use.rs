//! Says which disk a stalled workload used during a look, and who else did.
//!
//! dm-crypt's work queues and RAID 5 make requests of their own, which belong to no cgroup. Who
//! wrote to such a device is then known only from each cgroup's `io.stat`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cgmeter_model::{DiskTraffic, Key, MOST_CULPRITS, Party, ResourceId, Use, rescale};

use super::Window;
use crate::accounting::stalls::{Observed, Requests, SeenResource};
use crate::sources::cgroupfs::IoFiles;
use crate::sources::disks::{BlockDevice, BlockDevices};
use crate::workload::{PendingWorkload, Tree};

/// Reading every workload's `io.stat` is worth it once a disk has had requests with no owner in flight
/// for this long.
const WORTH_READING_NS: u64 = 200_000_000;

/// Each workload's totals when a look began to follow the stacked devices.
pub struct StackedBaseline {
    mono_ns: u64,
    /// The bytes that had been sent to each stacked device and had not been seen below it, by the
    /// device's name. Only its growth means anything.
    workloads: Vec<(Arc<PendingWorkload>, HashMap<String, i128>)>,
}

pub struct DiskSurvey<'a> {
    observed: &'a Observed,
    devices: &'a BlockDevices,
    looked_ns: u64,
    /// By the disk's name, each workload's [`DiskTraffic::stacked_bytes`].
    stacked_bytes: HashMap<&'a str, HashMap<Key, u64>>,
    /// The workloads that have stacked bytes. Some have made no request that the look saw.
    stacked_users: HashMap<Key, &'a Arc<PendingWorkload>>,
    /// By the disk's name, the stalled workloads that waited for it, and their refaults.
    victims: BTreeMap<String, HashMap<Key, Option<u64>>>,
}

impl Window {
    /// Begins to follow the stacked devices, once a disk below one is busy with requests of no owner.
    pub(super) fn follow_stacked_devices(
        &mut self,
        tree: &Tree,
        io: &IoFiles,
        read_devices: impl FnOnce() -> BlockDevices,
        now_ns: u64,
    ) {
        let is_busy = |users: &HashMap<Key, Requests>| unowned(users).ns >= WORTH_READING_NS;
        if self.stacked.is_some() || !self.observed.disks.values().any(is_busy) {
            return;
        }
        let devices = read_devices();
        let mut below = devices.0.iter().flat_map(|device| &device.built_on);
        let mut workloads = Vec::new();
        if below.any(|disk| self.observed.disks.get(disk).is_some_and(is_busy)) {
            for cgroup in tree.innermost_workloads() {
                let unseen = unseen_bytes(&cgroup.pending, &self.observed, &devices, io);
                workloads.push((cgroup.pending.clone(), unseen));
            }
        }
        self.stacked = Some(StackedBaseline { mono_ns: now_ns, workloads });
    }
}

impl<'a> DiskSurvey<'a> {
    pub(super) fn new(
        window: &'a Window,
        devices: &'a BlockDevices,
        io: &IoFiles,
        now_ns: u64,
    ) -> Self {
        let mut survey = Self {
            observed: &window.observed,
            devices,
            looked_ns: now_ns - window.began_mono_ns,
            stacked_bytes: HashMap::new(),
            stacked_users: HashMap::new(),
            victims: BTreeMap::new(),
        };
        if let Some(baseline) = &window.stacked {
            survey.add_stacked_bytes(baseline, io, now_ns);
        }
        survey
    }

    fn add_stacked_bytes(&mut self, baseline: &'a StackedBaseline, io: &IoFiles, now_ns: u64) {
        for (workload, before) in &baseline.workloads {
            for (name, now) in unseen_bytes(workload, self.observed, self.devices, io) {
                let growth = now - before.get(&name).copied().unwrap_or(0);
                let Ok(bytes @ 1..) = u64::try_from(growth) else { continue };
                let bytes = rescale(bytes, self.looked_ns, now_ns.saturating_sub(baseline.mono_ns));
                self.stacked_users.insert(workload.key(), workload);
                for disk in self.devices.named(&name).into_iter().flat_map(|top| &top.built_on) {
                    // Each layer of a stack counts the same bytes.
                    let users = self.stacked_bytes.entry(disk).or_default();
                    let known = users.entry(workload.key()).or_default();
                    *known = bytes.max(*known);
                }
            }
        }
    }

    /// The disk on which the workload's requests spent most time.
    pub fn used_most_by(&self, key: &Key) -> Option<String> {
        let times = self.observed.disks.keys().map(|disk| (self.weight_on(disk, key), disk));
        times.filter(|(ns, _)| *ns != 0).max().map(|(_, disk)| disk.clone())
    }

    /// A workload that waits for a journal or for writeback may have no requests of its own. Its disk
    /// is known all the same if no other can have been at such work.
    pub fn only_one_with_a_journal(&self) -> Option<String> {
        let disks = &self.observed.disks;
        let is_stuck = |device: &BlockDevice| {
            device.has_requests_in_flight
                && device.built_on.is_empty()
                && !disks.contains_key(&device.name)
        };
        let mut with_a_journal = disks.iter().filter(|(_, users)| unowned(users).count != 0);
        let (first, _) = with_a_journal.next()?;
        let is_the_only_one =
            with_a_journal.next().is_none() && !self.devices.0.iter().any(is_stuck);
        is_the_only_one.then(|| first.clone())
    }

    pub fn has_heavier_user(&self, disk: &str, key: &Key) -> bool {
        let own_ns = self.weight_on(disk, key);
        let mut others = self.users_of(disk).into_iter().filter(|user| **user != Key::Unattributed);
        others.any(|other| self.weight_on(disk, other) > own_ns)
    }

    pub fn add_victim(&mut self, disk: &str, key: &Key, refault_bytes: Option<u64>) {
        self.victims.entry(disk.to_owned()).or_default().insert(key.clone(), refault_bytes);
    }

    /// The disks that a victim waited for.
    pub fn finish(self) -> Vec<SeenResource> {
        self.victims.iter().map(|(disk, victims)| self.describe(disk, victims)).collect()
    }

    fn describe(&self, disk: &str, victims: &HashMap<Key, Option<u64>>) -> SeenResource {
        let mut keys = self.users_of(disk);
        keys.extend(victims.keys());
        keys.sort_by_cached_key(|key| (Reverse(self.weight_on(disk, key)), *key));
        keys.dedup();

        let mut users = Vec::new();
        let mut others_ns = 0;
        let mut others = DiskTraffic::default();
        let mut all = Requests::default();
        for (rank, key) in keys.into_iter().enumerate() {
            let Requests { ns, count, bytes } = self.requests_on(disk, key);
            all.ns += ns;
            all.count += count;
            let stalled_ns = self.observed.stalled_ns.get(key).copied().unwrap_or(0);
            let traffic = DiskTraffic {
                requests: count,
                bytes,
                stacked_bytes: self.stacked_on(disk, key),
                stalled_ns: victims.contains_key(key).then_some(stalled_ns),
                refault_bytes: victims.get(key).copied().flatten(),
            };
            let workload =
                self.observed.workloads.get(key).or(self.stacked_users.get(key).copied());
            let party = match workload {
                _ if *key == Key::Unattributed => Party::Unknown,
                Some(workload) if rank < MOST_CULPRITS || victims.contains_key(key) => {
                    Party::Workload(workload.clone())
                }
                _ => {
                    others_ns += ns;
                    others.requests += count;
                    others.bytes += bytes;
                    others.stacked_bytes += traffic.stacked_bytes;
                    continue;
                }
            };
            users.push(Use { party, amount: ns, traffic: Some(traffic) });
        }
        if others != DiskTraffic::default() {
            users.push(Use { party: Party::Others, amount: others_ns, traffic: Some(others) });
        }
        users.sort_by_key(|user| Reverse(user.amount));
        SeenResource {
            observed_ns: Some(self.looked_ns),
            latency_ns: all.ns.checked_div(all.count),
            used: Some(all.ns),
            device: self.devices.named(disk).map(|device| device.number.clone()),
            users,
            ..SeenResource::new(ResourceId::new(ResourceId::DISK, disk))
        }
    }

    /// A key can come twice.
    fn users_of(&self, disk: &str) -> Vec<&Key> {
        let seen = self.observed.disks.get(disk).into_iter().flat_map(HashMap::keys);
        seen.chain(self.stacked_bytes.get(disk).into_iter().flat_map(HashMap::keys)).collect()
    }

    /// Ranks a disk's users: the time of their requests, and of those that may have been made for them.
    fn weight_on(&self, disk: &str, key: &Key) -> u64 {
        let unowned = self.requests_on(disk, &Key::Unattributed);
        let stacked_bytes = self.stacked_on(disk, key).min(unowned.bytes);
        self.requests_on(disk, key).ns + rescale(unowned.ns, stacked_bytes, unowned.bytes)
    }

    fn requests_on(&self, disk: &str, key: &Key) -> Requests {
        self.observed.disks.get(disk).and_then(|users| users.get(key)).copied().unwrap_or_default()
    }

    fn stacked_on(&self, disk: &str, key: &Key) -> u64 {
        self.stacked_bytes.get(disk).and_then(|users| users.get(key)).copied().unwrap_or(0)
    }
}

fn unowned(users: &HashMap<Key, Requests>) -> Requests {
    users.get(&Key::Unattributed).copied().unwrap_or_default()
}

/// For each stacked device that a workload has used, all that it has ever sent there, less what this
/// look has seen of its requests to the disks below.
fn unseen_bytes(
    workload: &PendingWorkload,
    observed: &Observed,
    devices: &BlockDevices,
    io: &IoFiles,
) -> HashMap<String, i128> {
    let key = workload.key();
    let seen_on = |disk| Some(observed.disks.get(disk)?.get(&key)?.bytes);
    let mut unseen = HashMap::new();
    for (number, sent_bytes) in io.bytes_by_device(&workload.path) {
        if let Some(top) = devices.numbered(&number).filter(|top| !top.built_on.is_empty()) {
            let seen_bytes: u64 = top.built_on.iter().filter_map(seen_on).sum();
            unseen.insert(top.name.clone(), i128::from(sent_bytes) - i128::from(seen_bytes));
        }
    }
    unseen
}
