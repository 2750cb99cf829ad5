//! Whose doing a stall on a disk is. A culprit must have used the disk that the victim waited for.

use std::sync::Arc;

use cgmeter_model::{
    DiskLoad, DiskTraffic, Field, Findings, Key, Limit, Party, Resource, ResourceId, ResourceUse,
    Workload, seconds,
};

use super::stalls::{Blame, Owner, Part};
use super::{is_use_by, seen_by};
use crate::thresholds::{FULL, LEAST_EXPLAINED, MOST, RIVALRY, SHALLOW_QUEUE};

/// What one look saw of the disk that a workload waited for.
#[derive(Default)]
pub struct Evidence<'a> {
    disk: Option<&'a ResourceUse>,
    /// The limits that apply to the workload.
    limits: Vec<&'a ResourceUse>,
    observed_s: f64,
    own: Load,
    /// The other workloads, the heaviest first. `None` is those that have no name.
    others: Vec<(Option<&'a Arc<Workload>>, Load)>,
    /// The mean number of requests in flight that cannot be traced to a workload.
    unowned_in_flight: f64,
}

#[derive(Clone, Copy, Default)]
struct Load {
    /// The mean number of its requests in flight.
    in_flight: f64,
    /// The part of those that a stacked device made for it, by its share of the bytes.
    inferred_in_flight: f64,
    traffic: DiskTraffic,
}

impl<'a> Evidence<'a> {
    pub fn gather(key: &Key, resources: &'a [ResourceUse], look: u32, name: Option<&str>) -> Self {
        let applies = |limit: &&ResourceUse| limit.users.iter().any(|user| is_use_by(user, key));
        let limits = seen_by(resources, Some(look), ResourceId::DISK_LIMIT).filter(applies);
        let mut evidence = Self { limits: limits.collect(), ..Self::default() };
        let mut disks = seen_by(resources, Some(look), ResourceId::DISK);
        if let Some(disk) = disks.find(|disk| Some(&*disk.id.instance) == name) {
            evidence.add_users(key, disk);
        }
        evidence
    }

    fn add_users(&mut self, key: &Key, disk: &'a ResourceUse) {
        self.disk = Some(disk);
        self.observed_s = seconds(disk.observed_ns.unwrap_or(0).max(1));
        let mut unowned = Load::default();
        let mut all_stacked_bytes = 0.0;
        for user in &disk.users {
            let traffic = user.traffic.unwrap_or_default();
            let in_flight = seconds(user.amount) / self.observed_s;
            let load = Load { in_flight, inferred_in_flight: 0.0, traffic };
            all_stacked_bytes += traffic.stacked_bytes as f64;
            match user.party {
                Party::Unknown => unowned = load,
                _ if is_use_by(user, key) => self.own = load,
                _ => self.others.push((user.workload(), load)),
            }
        }
        self.unowned_in_flight = unowned.in_flight;
        let all_bytes = all_stacked_bytes.max(unowned.traffic.bytes as f64).max(1.0);
        for load in self.others.iter_mut().map(|(_, load)| load).chain([&mut self.own]) {
            let share = load.traffic.stacked_bytes as f64 / all_bytes;
            load.inferred_in_flight = unowned.in_flight * share;
            load.in_flight += load.inferred_in_flight;
            self.unowned_in_flight = (self.unowned_in_flight - load.inferred_in_flight).max(0.0);
        }
        self.others.sort_by(|(_, a), (_, b)| b.in_flight.total_cmp(&a.in_flight));
    }

    pub fn refault_bytes(&self) -> Option<u64> {
        self.own.traffic.refault_bytes
    }

    /// The share of its traffic that only read back evicted pages, if that is enough to matter.
    pub fn refault_share(&self) -> Option<f64> {
        let bytes = self.own.bytes();
        let share = self.refault_bytes()? as f64 / bytes;
        (bytes > 0.0 && share >= LEAST_EXPLAINED).then_some(share.min(1.0))
    }

    pub fn blame(&self) -> Blame {
        let reached = self.reached_limit();
        let parts = match reached.and_then(|reached| reached.limit.as_ref()) {
            Some(limit) => vec![self.blame_under(limit)],
            None => self.blame_queue(),
        };
        Blame { parts, findings: self.findings(reached) }
    }

    /// For sleeps that were found at `io.latency` or `io.cost`. An empty name can be either.
    pub fn controller_findings(&self, controller: &str) -> Findings {
        let is_its_setting = |seen: &&ResourceUse| {
            let file = seen.limit.as_ref().map(|limit| &limit.file);
            seen.used.is_none() && file.is_some_and(|file| file.starts_with(controller))
        };
        self.findings(self.limits.iter().copied().find(is_its_setting))
    }

    /// The limit on a rate that it came closest to, if it was at that limit.
    fn reached_limit(&self) -> Option<&'a ResourceUse> {
        let with_used_share = |seen: &&'a ResourceUse| {
            let rate = seen.used? as f64 / seconds(seen.observed_ns?);
            Some((rate / seen.limit.as_ref()?.amount, *seen))
        };
        let shares = self.limits.iter().filter_map(with_used_share);
        let (share, seen) = shares.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
        // The kernel grants whole requests in each slice, so a limit of 15 a second lets 10 through.
        let stalled_ns = self.own.traffic.stalled_ns.unwrap_or(0);
        let at_the_disk_s = (self.own.in_flight + self.unowned_in_flight) * self.observed_s;
        let waits_elsewhere = self.disk.is_none() || at_the_disk_s < MOST * seconds(stalled_ns);
        (share >= FULL || (share >= MOST && waits_elsewhere)).then_some(seen)
    }

    /// The sibling that uses up a shared limit, or else the limit itself.
    fn blame_under(&self, limit: &Limit) -> Part {
        let siblings = self.others.iter().filter_map(|(workload, load)| {
            let workload = (*workload)?;
            limit.cgroup.contains(workload.path()?).then_some((workload, load.bytes()))
        });
        match siblings.max_by(|(_, a), (_, b)| a.total_cmp(b)) {
            Some((sibling, bytes)) if bytes > RIVALRY * self.own.bytes() => Part {
                resource: Resource::Disk,
                owner: Owner::Culprit { workload: sibling.clone(), is_guess: false },
                share: 1.0,
            },
            _ => Part::whole(Resource::Disk, Field::DiskLimitNs),
        }
    }

    fn blame_queue(&self) -> Vec<Part> {
        let whole = |cause| vec![Part::whole(Resource::Disk, cause)];
        let own = self.own.in_flight;
        let others = self.others_in_flight();
        if !self.explains_the_stall() {
            return whole(Field::DiskUnknownNs);
        }
        let is_crowded = others >= MOST.max(RIVALRY * own);
        if !is_crowded {
            // A journal keeps only a few requests in flight. More are someone's writeback.
            let is_own = own >= others && self.unowned_in_flight < RIVALRY.max(own);
            return whole(if is_own { Field::DiskSelfNs } else { Field::DiskUnknownNs });
        }

        let was_seen_waiting = self.own.traffic.requests != 0 && own >= self.least_in_flight();
        let is_unsure = !was_seen_waiting || others < SHALLOW_QUEUE;
        let part = |owner, in_flight: f64| Part {
            resource: Resource::Disk,
            owner,
            share: in_flight / (own + others),
        };
        let mut parts = vec![part(Owner::Cause(Field::DiskSelfNs), own)];
        for (workload, load) in &self.others {
            let is_guess = is_unsure || load.inferred_in_flight > MOST * load.in_flight;
            let owner = workload.map_or(Owner::Cause(Field::DiskOthersNs), |workload| {
                Owner::Culprit { workload: workload.clone(), is_guess }
            });
            parts.push(part(owner, load.in_flight));
        }
        parts
    }

    /// A journal and some writeback make requests with no owner, for which it may have waited too.
    fn explains_the_stall(&self) -> bool {
        self.disk.is_some() && self.own.in_flight + self.unowned_in_flight >= self.least_in_flight()
    }

    /// The fewest requests in flight that could explain its stall. All its threads may wait for one.
    fn least_in_flight(&self) -> f64 {
        let stalled_threads = seconds(self.own.traffic.stalled_ns.unwrap_or(0)) / self.observed_s;
        LEAST_EXPLAINED * stalled_threads.min(1.0)
    }

    fn others_in_flight(&self) -> f64 {
        self.others.iter().fold(0.0, |sum, (_, load)| sum + load.in_flight)
    }

    /// A request is timed from when it has passed every limit, so the load has no wait at `limit`.
    fn findings(&self, limit: Option<&ResourceUse>) -> Findings {
        let seen_s = (self.own.in_flight - self.own.inferred_in_flight) * self.observed_s;
        let rival = self.others.iter().find(|(workload, _)| workload.is_some());
        let rival_requests = rival.map(|(_, load)| load.traffic.requests).filter(|all| *all != 0);
        let disk = self.disk.filter(|_| self.explains_the_stall());
        let load = limit.or(disk).map(|named| DiskLoad {
            name: named.id.instance.clone(),
            device: named.device.clone(),
            own_in_flight: self.own.in_flight,
            others_in_flight: self.others_in_flight(),
            unowned_in_flight: self.unowned_in_flight,
            request_ns: ((seen_s * 1e9).round() as u64).checked_div(self.own.traffic.requests),
            rival_requests_per_second: rival_requests.map(|all| all as f64 / self.observed_s),
        });
        Findings {
            disk: load,
            disk_limit: limit.and_then(|seen| seen.limit.clone()),
            refault_share: self.refault_share(),
            ..Findings::default()
        }
    }
}

impl Load {
    fn bytes(&self) -> f64 {
        self.traffic.bytes as f64 + self.traffic.stacked_bytes as f64
    }
}
