//! Takes closer looks: attaches their hooks, gathers what they see, and has it explained.

mod circumstances;
mod stacks;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::SumKey;
use cgmeter_model::{Details, Key, Relation, RelationKind, Row};
use log::debug;

use self::circumstances::Baseline;
use super::Collector;
use crate::accounting::stalls::{Causes, Episodes, LOOK_NS, Observed, Softirqs};
use crate::probe::mono_ns;
use crate::workload::{PendingWorkload, Tree};

/// The least time between two samples of the stalled tasks' stacks.
const STEP: Duration = Duration::from_millis(100);

/// After a step the thread rests this many times as long as it took, so a look at a large host takes
/// fewer samples and no more time.
const REST: u32 = 20;

/// The most workloads that one look explains.
const MOST_EXPLAINED: usize = 64;

/// How long what a look has seen of softirqs is good for, and when another is due.
const SOFTIRQS_VALID_NS: u64 = 90_000_000_000;
const SOFTIRQS_FRESH_NS: u64 = 60_000_000_000;

/// A row keeps this many wakers, each of which has ended sleep for a twentieth of the look.
const MOST_WAKERS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LookPolicy {
    Never,
    WhenStalled,
    Always,
}

pub struct Look {
    pub policy: LookPolicy,
    pub episodes: Episodes,
    pub wants_softirqs: bool,
    current: Option<Window>,
    /// From the last look that ended, with when that was and how long it had been.
    softirqs: Option<(Softirqs, u64, u64)>,
    /// What the interval's looks have seen of interruptible sleeps.
    sleeps: HashMap<Key, Sleeps>,
    /// How long the hooks have been attached: in all, and as of the last interval.
    total_ns: u64,
    reported_ns: u64,
}

/// One look. Under [`LookPolicy::Always`] each is followed by another.
#[derive(Default)]
struct Window {
    began_ns: u64,
    /// How far it is in [`Look::total_ns`].
    counted_ns: u64,
    observed: Observed,
    baselines: HashMap<Key, Baseline>,
    /// When every task's stack was last sampled.
    sampled_all_ns: u64,
    /// Each process that waits for a file lock, and the one that holds it.
    lock_holders: Option<HashMap<u32, u32>>,
}

#[derive(Default)]
struct Sleeps {
    ended_by: Vec<Relation<Arc<PendingWorkload>>>,
    /// Whether it has sent packets to this host.
    has_sent: bool,
    blocked_ns: u64,
    stack: Vec<String>,
}

impl Look {
    pub fn new(policy: LookPolicy) -> Self {
        let (wants_softirqs, current, softirqs, sleeps, total_ns, reported_ns) = Default::default();
        let episodes = Episodes::new(mono_ns());
        Self { policy, episodes, wants_softirqs, current, softirqs, sleeps, total_ns, reported_ns }
    }

    pub fn is_on(&self) -> bool {
        self.current.is_some()
    }

    pub fn observe(&mut self, tree: &Tree, sum: SumKey, amounts @ [amount, count]: [u64; 2]) {
        let Some(Window { observed, .. }) = &mut self.current else { return };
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
                *observed.stalled_ns.entry(key).or_default() += amount
            }
            SumKey::SOFTIRQ_ON_CPU => {
                observed.softirqs.add_on_cpu(sum.words[0] as u32, sum.detail, amount)
            }
            SumKey::SOFTIRQS => {
                if count != 0 {
                    self.sleeps.entry(key.clone()).or_default().has_sent = true;
                }
                observed.softirqs.add(key, amounts);
            }
            SumKey::WAKEUPS => {
                let waker =
                    tree.get(CgroupId(sum.words[0])).filter(|it| it.included && it.key() != key);
                if let Some(waker) = waker {
                    self.sleeps.entry(key).or_default().add(
                        RelationKind::Wakeup,
                        &waker.pending,
                        amount,
                        count,
                    );
                }
            }
            kind @ (SumKey::REQUESTS | SumKey::REQUEST_BYTES) => {
                let requests =
                    observed.disks.entry(sum.detail).or_default().entry(key).or_default();
                *(if kind == SumKey::REQUESTS { &mut requests.ns } else { &mut requests.bytes }) +=
                    amount;
                requests.count += count;
            }
            _ => {}
        }
    }

    /// The latest that is known of softirqs, and over how long it was seen.
    pub fn softirqs(&self) -> Option<(&Softirqs, u64)> {
        let now_ns = mono_ns();
        let past =
            self.softirqs.as_ref().filter(|(_, at_ns, _)| now_ns - at_ns < SOFTIRQS_VALID_NS);
        let present = self.current.as_ref().map(|it| (&it.observed.softirqs, now_ns - it.began_ns));
        let present = present.filter(|(_, looked_ns)| past.is_none() || *looked_ns > LOOK_NS / 8);
        present.or(past.map(|(softirqs, _, looked_ns)| (softirqs, *looked_ns)))
    }

    /// Gives the interval's rows what has been seen of their sleeps.
    pub fn add_sleeps(&mut self, rows: &mut [Row], now_ns: u64) {
        self.count_time();
        let least_ns = (self.total_ns - self.reported_ns) / 20;
        let wakers = self.sleeps.iter().flat_map(|(key, it)| {
            it.ended_by.iter().map(move |it| (it.workload.key(), key.clone()))
        });
        let wakers: HashSet<_> = wakers.collect();
        for (key, mut sleeps) in self.sleeps.drain() {
            // One that has asked nothing of its waker, as a log's reader has not, is not waiting for it.
            let has_asked = |other: Key| sleeps.has_sent || wakers.contains(&(key.clone(), other));
            sleeps
                .ended_by
                .retain(|it| it.kind != RelationKind::Wakeup || has_asked(it.workload.key()));
            if let Ok(at) = rows.binary_search_by_key(&&key, |row| &row.workload.key) {
                sleeps.describe(&mut rows[at].details, least_ns, now_ns);
            }
        }
    }

    /// How long the hooks have been attached: since the last call, and in all.
    pub fn take_time_ns(&mut self) -> (u64, u64) {
        (self.total_ns - std::mem::replace(&mut self.reported_ns, self.total_ns), self.total_ns)
    }

    pub fn total_time_ns(&mut self) -> u64 {
        self.count_time();
        self.total_ns
    }

    fn count_time(&mut self) {
        if let Some(window) = &mut self.current {
            let now_ns = mono_ns();
            self.total_ns += now_ns - std::mem::replace(&mut window.counted_ns, now_ns);
        }
    }
}

impl Window {
    fn new() -> Self {
        let began_ns = mono_ns();
        Self { began_ns, counted_ns: began_ns, sampled_all_ns: began_ns, ..Self::default() }
    }
}

impl Sleeps {
    fn add(&mut self, kind: RelationKind, other: &Arc<PendingWorkload>, ns: u64, count: u64) {
        match self.ended_by.iter_mut().find(|it| it.kind == kind && it.workload.path == other.path)
        {
            Some(it) => (it.ns, it.count) = (it.ns + ns, it.count + count),
            None => self.ended_by.push(Relation { kind, workload: other.clone(), ns, count }),
        }
    }

    fn describe(mut self, details: &mut Details, least_ns: u64, now_ns: u64) {
        self.ended_by.sort_by_key(|it| std::cmp::Reverse(it.ns));
        let notable = self.ended_by.iter().take(MOST_WAKERS).filter(|it| it.ns >= least_ns);
        notable
            .filter_map(|it| Some(it.with(it.workload.workload(now_ns)?)))
            .for_each(|it| details.relate(it));
        if self.blocked_ns != 0 {
            let findings = details.findings_mut();
            (findings.blocked_ns, findings.stack) = (self.blocked_ns, self.stack);
        }
    }
}

impl Collector {
    /// Begins a look if the stalls call for one.
    pub(super) fn watch_stalls(&mut self) {
        let (look, now_ns) = (&mut self.look, mono_ns());
        look.episodes.check(now_ns);
        let is_fresh =
            look.softirqs.as_ref().is_some_and(|(_, at_ns, _)| now_ns - at_ns < SOFTIRQS_FRESH_NS);
        let wants_softirqs = std::mem::take(&mut look.wants_softirqs) && !is_fresh;
        if look.policy == LookPolicy::WhenStalled
            && !look.is_on()
            && look
                .episodes
                .take_look(now_ns, wants_softirqs || self.progress.conclusions.wants_a_look())
        {
            self.begin_look();
        }
    }

    pub(super) fn begin_look(&mut self) {
        debug!("taking a closer look");
        let begun = self.probe.begin_look();
        self.look.current = self.log_and_continue(begun).map(|()| Window::new());
        self.take_baselines();
    }

    /// Takes a sample, and ends the look if it is due to. Returns how long to rest.
    pub(super) fn continue_look(&mut self) -> Duration {
        let began_ns = mono_ns();
        self.take_samples();
        let sampled = self.sample_stacks();
        self.log_and_continue(sampled);
        self.take_baselines();
        let rest = STEP.max(REST * Duration::from_nanos(mono_ns() - began_ns));
        let Some(window) = &self.look.current else { return rest };
        let left_ns = (window.began_ns + LOOK_NS).saturating_sub(mono_ns());
        if left_ns != 0 {
            return rest.min(Duration::from_nanos(left_ns));
        }
        let goes_on = self.look.policy == LookPolicy::Always;
        if !goes_on {
            self.probe.end_look();
            self.progress.conclusions.judge_wakeups(mono_ns() - window.began_ns);
            self.progress.conclusions.forget_wakeups();
        }
        self.explain_stalled();
        self.look.count_time();
        let ended = std::mem::replace(&mut self.look.current, goes_on.then(Window::new));
        self.look.softirqs =
            ended.map(|it| (it.observed.softirqs, it.counted_ns, it.counted_ns - it.began_ns));
        self.take_baselines();
        rest
    }

    /// Works out the causes of each stalled workload, from the look so far.
    pub(super) fn explain_stalled(&mut self) {
        let (Some(window), now_ns) = (&self.look.current, mono_ns()) else { return };
        let (looked_ns, mut largest) = (now_ns - window.began_ns, HashMap::new());
        for key in self.look.episodes.stalled().into_iter().take(MOST_EXPLAINED) {
            // Once its cgroup is gone, no file says anything of it.
            let is_gone = !matches!(&key, Key::Cgroup(path) if self.tree.has_living(path));
            if self.look.episodes.is_improved_by(&key, if is_gone { 0 } else { looked_ns }) {
                let circumstances = if is_gone {
                    Default::default()
                } else {
                    self.circumstances(&key, window, &mut largest)
                };
                let disk_name = |device| self.limits.disk_name(device);
                let causes =
                    Causes::of(&key, (&window.observed, looked_ns), circumstances, disk_name);
                self.look.episodes.explain(key, causes, now_ns, looked_ns);
            }
        }
    }
}
