//! Gathers what a closer look sees while its extra hooks are attached, and explains stalls with it.
//! [`Observers`](super::Observers) attaches the hooks, and [`Pace`] decides when.

mod blocked;
mod circumstances;
mod disk_use;
mod pace;
mod scan;
mod sleeps;
mod stacks;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{Key, LookGaps, RelationKind, Row, rescale};

use self::blocked::BlockedSleeps;
use self::circumstances::{Baseline, Survey};
use self::disk_use::StackedBaseline;
pub use self::pace::{LookPlan, Pace, Scan};
pub use self::scan::{is_any_blocked, is_any_held, is_any_newly_stuck};
use self::sleeps::Sleeps;
use super::included;
use crate::accounting::look_budget::BRIEF_LOOK_NS;
use crate::accounting::stalls::{
    Episodes, LOOK_NS, Observed, SeenResources, Sighting, Snapshot, Softirqs,
};
pub use crate::probe::LookPolicy;
use crate::probe::name_of;
use crate::sources::cgroupfs::CgroupFs;
use crate::sources::disks::{self, BlockDevices};
use crate::sources::host_memory::HostPaging;
use crate::sources::procfs::WantedLock;
use crate::workload::Tree;

/// The least time between two samples of the stalled tasks' stacks.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

/// The pause after a sample is this many times as long as the sample took, so a look at a large host
/// takes fewer samples and no more time.
const REST_FACTOR: u32 = 20;

/// The most workloads that one look explains.
const MOST_EXPLAINED: usize = 64;

/// How long what a look has seen of softirqs is used for.
const SOFTIRQS_VALID_NS: u64 = 90_000_000_000;

/// How long it is until interrupts, or wakeups that could not be seen, can call for another look.
const FRESH_NS: u64 = 60_000_000_000;

/// How long a look must have lasted for its softirqs to be preferred to those of the one before.
const SOFTIRQS_LEAST_LOOK_NS: u64 = LOOK_NS / 8;

pub struct Look {
    policy: LookPolicy,
    cgroupfs: CgroupFs,
    /// The look in progress. Under [`LookPolicy::Always`] each is followed at once by another.
    current: Option<Window>,
    past: Option<PastLook>,
    sleeps: Sleeps,
    blocked: BlockedSleeps,
    /// Where the block devices are described.
    sysfs_root: PathBuf,
    /// How long the hooks have been attached since the start.
    total_ns: u64,
    /// What `total_ns` was when the last interval ended.
    reported_ns: u64,
    /// What has been missing since then, while any hooks were attached.
    interval_gaps: LookGaps,
    /// Whether the stacks have been scanned since then.
    has_scanned: bool,
    /// The waits for asynchronous I/O that looks have seen since then.
    async_io_ns: HashMap<CgroupId, u64>,
}

/// How long the hooks have been attached.
#[derive(Debug, PartialEq)]
pub struct LookTime {
    pub interval_ns: u64,
    pub total_ns: u64,
    /// What was missing in the interval.
    pub gaps: LookGaps,
    pub has_scanned: bool,
}

/// One look.
#[derive(Default)]
struct Window {
    began_mono_ns: u64,
    is_brief: bool,
    /// The time up to which it is included in [`Look::total_ns`].
    counted_to_mono_ns: u64,
    /// The parts that it lacks throughout.
    gaps: LookGaps,
    observed: Observed,
    baselines: HashMap<Key, Baseline>,
    /// When every task's stack was last sampled.
    sampled_all_mono_ns: u64,
    /// The file lock that each process waits for. This and the next two are read on first need.
    wanted_locks: Option<HashMap<u32, WantedLock>>,
    host_paging: Option<HostPaging>,
    stacked: Option<StackedBaseline>,
}

impl Window {
    fn ends_mono_ns(&self) -> u64 {
        self.began_mono_ns + if self.is_brief { BRIEF_LOOK_NS } else { LOOK_NS }
    }
}

/// What is kept of the last look that ended.
struct PastLook {
    gaps: LookGaps,
    softirqs: Softirqs,
    ended_mono_ns: u64,
    looked_ns: u64,
}

/// How long to wait after a sample that took so long.
pub fn pause_after(sample_took: Duration) -> Duration {
    SHORTEST_PAUSE.max(REST_FACTOR * sample_took)
}

impl Look {
    pub fn new(policy: LookPolicy, cgroupfs: CgroupFs) -> Self {
        Self {
            policy,
            cgroupfs,
            current: None,
            past: None,
            sleeps: Sleeps::default(),
            blocked: BlockedSleeps::default(),
            sysfs_root: "/sys".into(),
            total_ns: 0,
            reported_ns: 0,
            interval_gaps: LookGaps::default(),
            has_scanned: false,
            async_io_ns: HashMap::new(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.current.is_some()
    }

    /// Whether the hooks stay attached from start to end.
    pub fn is_continuous(&self) -> bool {
        self.policy == LookPolicy::Always
    }

    /// Whether a look may be begun on demand now.
    pub fn may_begin(&self) -> bool {
        self.policy == LookPolicy::WhenStalled && !self.is_on()
    }

    pub fn begin(&mut self, now_ns: u64, gaps: LookGaps) {
        self.current = Some(Window {
            gaps,
            began_mono_ns: now_ns,
            counted_to_mono_ns: now_ns,
            sampled_all_mono_ns: now_ns,
            ..Window::default()
        });
    }

    pub fn begin_brief(&mut self, now_ns: u64, gaps: LookGaps) {
        self.begin(now_ns, gaps);
        if let Some(window) = &mut self.current {
            window.is_brief = true;
        }
    }

    pub fn is_brief(&self) -> bool {
        self.current.as_ref().is_some_and(|window| window.is_brief)
    }

    /// What the look in progress cannot see.
    pub fn gaps(&self) -> LookGaps {
        self.current.as_ref().map_or(LookGaps::ALL, |window| window.gaps)
    }

    /// Notes that a pass over the tasks' stacks has failed.
    pub fn miss_stacks(&mut self) {
        self.interval_gaps.stacks = true;
    }

    /// Notes that it is not known who calls whom.
    pub fn miss_calls(&mut self) {
        self.interval_gaps.calls = true;
    }

    /// Notes that the stacks have been scanned, with no look.
    pub fn note_scan(&mut self) {
        self.has_scanned = true;
    }

    /// Notes a wait for asynchronous I/O that has been seen, and charged.
    pub fn note_async_io(&mut self, id: CgroupId, ns: u64) {
        *self.async_io_ns.entry(id).or_default() += ns;
    }

    /// Estimates the waits for asynchronous I/O in the part of an interval that no look has covered.
    pub fn take_unseen_async_io(&mut self, interval_ns: u64, now_ns: u64) -> Vec<(CgroupId, u64)> {
        let looked_ns = self.total_time_ns(now_ns) - self.reported_ns;
        let seen = std::mem::take(&mut self.async_io_ns);
        // The tail of a look has too few samples to stand for the rest.
        if self.is_continuous() || looked_ns < BRIEF_LOOK_NS {
            return Vec::new();
        }
        let unseen_ns = interval_ns.saturating_sub(looked_ns);
        let unseen =
            |(id, ns): (CgroupId, u64)| (id, rescale(ns.min(looked_ns), unseen_ns, looked_ns));
        seen.into_iter().map(unseen).collect()
    }

    /// How long the look in progress has lasted, or zero if there is none.
    pub fn age_ns(&self, now_ns: u64) -> u64 {
        self.current.as_ref().map_or(0, |window| now_ns - window.began_mono_ns)
    }

    /// How long the look in progress has yet to last, if there is one.
    pub fn time_left(&self, now_ns: u64) -> Option<Duration> {
        let end_ns = self.current.as_ref()?.ends_mono_ns();
        Some(Duration::from_nanos(end_ns.saturating_sub(now_ns)))
    }

    /// Ends the look in progress, and begins the next if looks are continuous.
    pub fn end(&mut self, now_ns: u64) {
        self.count_time(now_ns);
        let Some(window) = self.current.take() else { return };
        self.past = Some(PastLook {
            gaps: window.gaps,
            softirqs: window.observed.softirqs,
            ended_mono_ns: now_ns,
            looked_ns: now_ns - window.began_mono_ns,
        });
        if self.is_continuous() {
            self.begin(now_ns, window.gaps);
        }
    }

    /// Takes in one of the kernel's sums, if a look is in progress. [`SumKey`] says what each kind holds.
    pub fn observe(&mut self, tree: &Tree, sum: SumKey, amounts @ [amount, count]: [u64; 2]) {
        let Some(Window { observed, gaps, .. }) = &mut self.current else { return };
        // The first hooks of a part can have run before a later one failed to attach.
        let is_incomplete = match sum.kind {
            SumKey::SOFTIRQS | SumKey::SOFTIRQ_ON_CPU => gaps.softirqs,
            SumKey::REQUESTS | SumKey::REQUEST_BYTES => gaps.disks,
            _ => false,
        };
        if is_incomplete {
            return;
        }
        let key = match tree.get(sum.cgroup) {
            Some(cgroup) if cgroup.included => {
                observed.workloads.entry(cgroup.key()).or_insert_with(|| cgroup.pending.clone());
                cgroup.key()
            }
            Some(_) => Key::Overflow,
            None => Key::Unattributed,
        };
        match sum.kind {
            SumKey::DISK_STALL | SumKey::KERNEL_STALL => {
                *observed.stalled_ns.entry(key).or_default() += amount;
            }
            SumKey::SOFTIRQ_ON_CPU => {
                let cpu = sum.words[0] as u32;
                observed.softirqs.add_on_cpu(cpu, sum.detail, amount);
            }
            SumKey::SOFTIRQS => observed.softirqs.add(key, amounts),
            SumKey::WAKEUPS if matches!(key, Key::Cgroup(_)) => {
                self.sleeps.of(key.clone()).woken_ns += amount;
                if let Some(waker) = included(tree, CgroupId(sum.words[0]))
                    && waker.key() != key
                {
                    self.sleeps.of(key).add(RelationKind::Wakeup, &waker.pending, amount, count);
                }
            }
            SumKey::REQUESTS | SumKey::REQUEST_BYTES => {
                let disk = disks::visible_name(name_of(sum.words));
                let requests = observed.disks.entry(disk).or_default().entry(key).or_default();
                if sum.kind == SumKey::REQUESTS {
                    requests.ns += amount;
                } else {
                    requests.bytes += amount;
                }
                requests.count += count;
            }
            _ => {}
        }
    }

    /// Reads the running totals of the stalled workloads that this look has not yet met.
    pub fn take_baselines(&mut self, episodes: &Episodes) {
        let Some(window) = &mut self.current else { return };
        for key in episodes.stalled().into_iter().take(MOST_EXPLAINED) {
            window.take_baseline(key, &self.cgroupfs);
        }
    }

    /// Begins to follow who uses the stacked block devices, if the look in progress has need of that.
    pub fn follow_stacked_devices(&mut self, tree: &Tree, now_ns: u64) {
        if let Some(window) = &mut self.current {
            let read_devices = || BlockDevices::read(&self.sysfs_root);
            window.follow_stacked_devices(tree, &self.cgroupfs.io, read_devices, now_ns);
        }
    }

    /// Gives `episodes` what the look has seen so far of each stalled workload.
    pub fn explain(&self, tree: &Tree, episodes: &mut Episodes, now_ns: u64) {
        let Some(window) = &self.current else { return };
        let looked_ns = now_ns - window.began_mono_ns;
        let mut stalled = episodes.stalled();
        stalled.truncate(MOST_EXPLAINED);
        stalled.retain(|key| {
            // Once its cgroup is gone no file says anything of it, so what was known before is better.
            let is_gone = !matches!(key, Key::Cgroup(path) if tree.has_living(path));
            episodes.is_improved_by(key, if is_gone { 0 } else { looked_ns })
        });
        if stalled.is_empty() {
            return;
        }
        let devices = BlockDevices::read(&self.sysfs_root);
        let mut survey = Survey::new(tree, &self.cgroupfs, window, &devices, now_ns);
        let sightings = Vec::from_iter(stalled.iter().map(|key| survey.describe(key, episodes)));
        let snapshot = Snapshot::new(survey.finish());
        for (key, sighting) in stalled.into_iter().zip(sightings) {
            let sighting = Sighting { snapshot: snapshot.clone(), ..sighting };
            episodes.explain(key, sighting, now_ns, looked_ns);
        }
    }

    /// Gives the interval's rows their sleeps on file locks and on FUSE.
    pub fn add_blocked(&mut self, rows: &mut [Row], resources: &mut SeenResources, now_ns: u64) {
        let looked_ns = self.total_time_ns(now_ns) - self.reported_ns;
        self.blocked.move_to_rows(rows, looked_ns, resources);
    }

    /// Whether a look has seen the softirqs, or tried to, so recently that another would add little.
    pub fn has_fresh_softirqs(&self, now_ns: u64) -> bool {
        self.past.as_ref().is_some_and(|past| now_ns - past.ended_mono_ns < FRESH_NS)
    }

    /// Whether a look could not see wakeups, so recently that another would hardly see them either.
    pub fn has_just_missed_wakeups(&self, now_ns: u64) -> bool {
        let past = self.past.as_ref();
        past.is_some_and(|past| past.gaps.wakeups && now_ns - past.ended_mono_ns < FRESH_NS)
    }

    /// The latest that is known of softirqs, and over how many nanoseconds it was seen.
    pub fn softirqs(&self, now_ns: u64) -> Option<(&Softirqs, u64)> {
        let past = self
            .past
            .as_ref()
            .filter(|past| !past.gaps.softirqs && now_ns - past.ended_mono_ns < SOFTIRQS_VALID_NS);
        if let Some(window) = self.current.as_ref().filter(|window| !window.gaps.softirqs) {
            let looked_ns = now_ns - window.began_mono_ns;
            if past.is_none() || looked_ns > SOFTIRQS_LEAST_LOOK_NS {
                return Some((&window.observed.softirqs, looked_ns));
            }
        }
        past.map(|past| (&past.softirqs, past.looked_ns))
    }

    /// Gives the interval's rows what has been seen of their sleeps. Another workload is named if its
    /// name is known by `named_by_ns`.
    pub fn add_sleeps(&mut self, rows: &mut [Row], named_by_ns: u64, now_ns: u64) {
        self.count_time(now_ns);
        self.sleeps.move_to_rows(rows, self.total_ns - self.reported_ns, named_by_ns);
    }

    /// Ends the interval's count of time, as of the last call of [`add_sleeps`](Self::add_sleeps).
    pub fn take_time(&mut self) -> LookTime {
        let interval_ns = self.total_ns - self.reported_ns;
        self.reported_ns = self.total_ns;
        LookTime {
            interval_ns,
            total_ns: self.total_ns,
            gaps: std::mem::take(&mut self.interval_gaps),
            has_scanned: std::mem::take(&mut self.has_scanned),
        }
    }

    /// How long the hooks have been attached since the start.
    pub fn total_time_ns(&mut self, now_ns: u64) -> u64 {
        self.count_time(now_ns);
        self.total_ns
    }

    fn count_time(&mut self, now_ns: u64) {
        if let Some(window) =
            self.current.as_mut().filter(|window| !window.gaps.has_nothing_attached())
        {
            self.interval_gaps = self.interval_gaps.union(window.gaps);
            self.total_ns += now_ns - window.counted_to_mono_ns;
            window.counted_to_mono_ns = now_ns;
        }
    }
}
