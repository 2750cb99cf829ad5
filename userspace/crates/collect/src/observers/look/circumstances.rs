//! Describes the stalled workloads during a look: where they slept, the limits that apply to them,
//! and the memory that they draw on.

use std::collections::BTreeMap;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, Key, Party, Resource, ResourceId, Use, rescale, seconds};

use super::Window;
use super::disk_use::DiskSurvey;
use crate::accounting::stalls::{Episodes, SeenResource, Sighting, place_of};
use crate::observers::memory_scopes::{self, Holders};
use crate::probe::mono_ns;
use crate::sources::cgroupfs::{CgroupFs, DiskLimit, MemoryLimit, RefaultTotal};
use crate::sources::disks::BlockDevices;
use crate::sources::host_memory::HostPaging;
use crate::workload::{PendingWorkload, Tree};

/// The shortest time over which a rate is taken. Over less, one request would seem to be a high rate.
const SHORTEST_RATE_NS: u64 = 200_000_000;

/// How many of a stack's functions are kept in a row.
pub const SHOWN_FRAMES: usize = 6;

/// A workload's running totals when the look first found it stalled.
pub struct Baseline {
    mono_ns: u64,
    refaults: Option<RefaultTotal>,
    host_paging: HostPaging,
    request_bytes: u64,
    disk_limits: Vec<DiskLimit>,
    memory_limits: Vec<MemoryLimit>,
}

/// A limit on a rate, and what was counted against it in `observed_ns`.
pub struct LimitUse {
    limit: DiskLimit,
    used: u64,
    observed_ns: u64,
}

/// One round of reading the stalled workloads' files.
pub struct Survey<'a> {
    tree: &'a Tree,
    cgroupfs: &'a CgroupFs,
    window: &'a Window,
    devices: &'a BlockDevices,
    host_paging: HostPaging,
    disks: DiskSurvey<'a>,
    disk_limits: Vec<SeenResource>,
    memory_scopes: BTreeMap<ResourceId, SeenResource>,
    holders: Holders,
}

impl Window {
    /// Reads a workload's running totals, unless this look has done so already.
    pub(super) fn take_baseline(&mut self, key: Key, cgroupfs: &CgroupFs) {
        let Key::Cgroup(path) = key.clone() else { return };
        self.baselines.entry(key).or_insert_with_key(|key| Baseline {
            mono_ns: mono_ns(),
            refaults: cgroupfs.memory.refaults(&path),
            host_paging: *self.host_paging.get_or_insert_with(HostPaging::read),
            request_bytes: self.observed.bytes_of(key),
            disk_limits: cgroupfs.io.limits(&path),
            memory_limits: cgroupfs.memory.limits(&path, false),
        });
    }
}

impl Baseline {
    /// How far each of the workload's limits on a rate has been used since the baseline.
    pub fn disk_limit_uses(&self, path: &CgroupPath, cgroupfs: &CgroupFs) -> Vec<LimitUse> {
        if self.disk_limits.is_empty() {
            return Vec::new();
        }
        let observed_ns = (mono_ns() - self.mono_ns).max(SHORTEST_RATE_NS);
        let with_use = |now: DiskLimit| {
            let is_same =
                |before: &&DiskLimit| before.limit == now.limit && before.device == now.device;
            let used = now.total.saturating_sub(self.disk_limits.iter().find(is_same)?.total);
            Some(LimitUse { limit: now, used, observed_ns })
        };
        cgroupfs.io.limits(path).into_iter().filter_map(with_use).collect()
    }
}

impl LimitUse {
    pub fn share(&self) -> f64 {
        self.used as f64 / seconds(self.observed_ns) / self.limit.limit.amount
    }
}

impl<'a> Survey<'a> {
    pub(super) fn new(
        tree: &'a Tree,
        cgroupfs: &'a CgroupFs,
        window: &'a Window,
        devices: &'a BlockDevices,
        now_ns: u64,
    ) -> Self {
        Self {
            tree,
            cgroupfs,
            window,
            devices,
            host_paging: HostPaging::read(),
            disks: DiskSurvey::new(window, devices, &cgroupfs.io, now_ns),
            disk_limits: Vec::new(),
            memory_scopes: BTreeMap::new(),
            holders: Holders::default(),
        }
    }

    /// The sighting has no snapshot yet. That comes from [`finish`](Self::finish), once all are described.
    pub fn describe(&mut self, key: &Key, episodes: &Episodes) -> Sighting {
        let mut sighting = self.where_it_slept(key);
        let Key::Cgroup(path) = key else { return sighting };
        let was_found_in = |kind| {
            let mut places = sighting.places.iter().filter_map(|(_, place, _)| place.as_ref());
            places.any(|place| place.kind == kind)
        };
        let waits_for_a_journal = was_found_in(ResourceId::DISK);
        let is_at_a_controller = was_found_in(ResourceId::DISK_LIMIT);
        let has_memory_stalls = was_found_in(ResourceId::MEMORY) || episodes.has_memory_stalls(key);

        let baseline = self.window.baselines.get(key);
        let refault_bytes = baseline.and_then(|baseline| self.refault_bytes(key, path, baseline));
        sighting.disk = self.disks.used_most_by(key);
        if sighting.disk.is_none() && waits_for_a_journal {
            sighting.disk = self.disks.only_one_with_a_journal();
            sighting.is_partial = sighting.disk.is_some();
        }
        if let Some(disk) = &sighting.disk {
            self.disks.add_victim(disk, key, refault_bytes);
            sighting.is_telling = self.disks.has_heavier_user(disk, key);
        }

        let limits_before = self.disk_limits.len();
        if let Some(victim) = self.window.observed.workloads.get(key) {
            let disk = sighting.disk.as_deref();
            self.add_rate_limit(victim, disk, baseline);
            if is_at_a_controller {
                self.add_controllers(victim, disk);
            }
        }
        sighting.is_telling |= self.disk_limits.len() > limits_before;
        if has_memory_stalls || refault_bytes.is_some_and(|bytes| bytes != 0) {
            sighting.is_telling |= self.add_memory_scopes(path, baseline);
        }
        sighting
    }

    pub fn finish(self) -> Vec<SeenResource> {
        let mut resources = self.disks.finish();
        resources.extend(self.disk_limits);
        resources.extend(self.memory_scopes.into_values());
        resources
    }

    fn where_it_slept(&self, key: &Key) -> Sighting {
        let mut samples_by_place = BTreeMap::<_, u64>::new();
        let mut commonest = (0, &[][..]);
        for ((measured, stack), samples) in
            self.window.observed.stacks.get(key).into_iter().flatten()
        {
            let place = place_of(stack);
            let is_blocked = *measured == Resource::Kernel
                && place.as_ref().is_none_or(|place| place.kind == ResourceId::FILE_SYSTEM);
            if is_blocked {
                commonest = commonest.max((*samples, stack));
            }
            *samples_by_place.entry((*measured, place)).or_default() += samples;
        }
        let places = samples_by_place.into_iter();
        Sighting {
            places: places.map(|((measured, place), samples)| (measured, place, samples)).collect(),
            stack: commonest.1.iter().take(SHOWN_FRAMES).cloned().collect(),
            ..Sighting::default()
        }
    }

    /// The bytes that a workload has read back, scaled from its baseline to the whole look.
    fn refault_bytes(&self, key: &Key, path: &CgroupPath, baseline: &Baseline) -> Option<u64> {
        let host_pages = self.host_paging.since(baseline.host_paging).refaulted_pages;
        let bytes =
            self.cgroupfs.memory.refaults(path)?.bytes_since(baseline.refaults?, host_pages)?;
        let all_request_bytes = self.window.observed.bytes_of(key);
        match all_request_bytes - baseline.request_bytes {
            0 => Some(bytes),
            request_bytes => Some(rescale(bytes, all_request_bytes, request_bytes)),
        }
    }

    /// Adds the limit on a rate that the victim came closest to. A limit that it shares counts only
    /// on the way to its own disk.
    fn add_rate_limit(
        &mut self,
        victim: &Arc<PendingWorkload>,
        disk: Option<&str>,
        baseline: Option<&Baseline>,
    ) {
        let Some(baseline) = baseline else { return };
        let mut uses = baseline.disk_limit_uses(&victim.path, self.cgroupfs);
        uses.retain(|LimitUse { limit, used, .. }| {
            *used != 0 && (limit.limit.cgroup == victim.path || self.leads_to(&limit.device, disk))
        });
        let fullest = uses.into_iter().max_by(|a, b| a.share().total_cmp(&b.share()));
        if let Some(LimitUse { limit, used, observed_ns }) = fullest {
            self.disk_limits.push(SeenResource {
                limit: Some(limit.limit),
                used: Some(used),
                observed_ns: Some(observed_ns),
                ..self.disk_limit_on(limit.device, victim)
            });
        }
    }

    /// Adds the first setting of each controller that is on the way to the victim's disk.
    fn add_controllers(&mut self, victim: &Arc<PendingWorkload>, disk: Option<&str>) {
        let mut settings = self.cgroupfs.io.controller_settings(&victim.path);
        settings.retain(|(device, _)| self.leads_to(device, disk));
        settings.dedup_by_key(|(_, setting)| setting.unit);
        for (device, setting) in settings {
            let seen = self.disk_limit_on(device, victim);
            self.disk_limits.push(SeenResource { limit: Some(setting), ..seen });
        }
    }

    /// Whether the device with this number may be on the way to `disk`.
    fn leads_to(&self, number: &str, disk: Option<&str>) -> bool {
        self.devices.numbered(number).zip(disk).is_none_or(|(device, disk)| device.leads_to(disk))
    }

    fn disk_limit_on(&self, number: String, victim: &Arc<PendingWorkload>) -> SeenResource {
        let name = self.devices.numbered(&number).map_or(&number, |device| &device.name);
        let seen = SeenResource::new(ResourceId::new(ResourceId::DISK_LIMIT, name));
        let users = vec![Use::new(Party::Workload(victim.clone()), 0)];
        SeenResource { device: Some(number), users, ..seen }
    }

    /// Adds the memory that a workload draws on, up to the first limit that has made it reclaim.
    /// Returns whether there is such a limit, or any holder is named.
    fn add_memory_scopes(&mut self, path: &CgroupPath, baseline: Option<&Baseline>) -> bool {
        let mut scopes = Vec::new();
        let mut has_hit_a_limit = false;
        for mut now in self.cgroupfs.memory.limits(path, false) {
            let mut earlier = baseline.into_iter().flat_map(|baseline| &baseline.memory_limits);
            let before = earlier.find(|before| before.limit == now.limit);
            let totals = now.state.reclaims.zip(before.and_then(|before| before.state.reclaims));
            now.state.reclaims = totals.and_then(|(now, before)| now.checked_sub(before));
            has_hit_a_limit = now.state.reclaims.is_some_and(|reclaims| reclaims != 0);
            scopes.push(memory_scopes::under_limit(now));
            if has_hit_a_limit {
                break;
            }
        }
        if !has_hit_a_limit {
            let paging = baseline.map(|baseline| self.host_paging.since(baseline.host_paging));
            scopes.extend(memory_scopes::of_host(paging.and_then(|paging| paging.reclaims)));
        }
        let mut has_holders = false;
        for scope in scopes {
            let scope = self.memory_scopes.entry(scope.id.clone()).or_insert(scope);
            self.holders.add_to(scope, path, self.tree, &self.cgroupfs.memory);
            has_holders |= !scope.users.is_empty();
        }
        has_hit_a_limit || has_holders
    }
}
