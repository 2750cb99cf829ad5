//! Follows who waits for whom. Each sample of the sockets stands for the time until the next, so an
//! interval has figures even if no pass fell within it.

mod pace;

use std::sync::Arc;

use cgmeter_abi::CgroupId;
use cgmeter_model::{Field, MOST_PEERS, MOST_THREAD_GROUPS, Replies, Row, Usage, rescale};
use foldhash::HashMap;

use self::pace::SocketPace;
use super::{included, position_of};
use crate::accounting::Accounts;
use crate::accounting::connections::Servers;
use crate::accounting::look_budget::ROUND_NS;
use crate::accounting::replies::{IN_USE_NS, ONE, Pass, Sample, Sampler};
use crate::probe::OpenEnds;
use crate::workload::{PendingWorkload, Tree};

/// Once a workload has waited for twice this many peers in an interval, only this many are kept apart.
const KEPT_PEERS: usize = 64;

/// Slow replies have risen if there are this many times as many as lately.
const RISE: f64 = 3.0;
/// "Lately" is a moving average over about this long.
const LATELY_NS: u64 = 60_000_000_000;

pub struct ReplyWatch {
    pub pace: SocketPace,
    /// Whether the last pass had to leave some ends out.
    pub is_cut_short: bool,
    /// Whether a pass has failed or been cut short in this interval.
    has_gap: bool,
    sampler: Sampler,
    /// It is `None` before the first pass, and after one that failed or was cut short.
    latest: Option<Sample>,
    passed_mono_ns: Option<u64>,
    listed_idle_mono_ns: Option<u64>,
    charged_until_mono_ns: u64,
    /// The sums of this interval, by each workload's topmost cgroup.
    sums: HashMap<CgroupId, Replies<CgroupId>>,
    /// Those of every cgroup that the sums or the latest sample have. One may be gone when its row is made.
    workloads: HashMap<CgroupId, Arc<PendingWorkload>>,
    /// How many slow replies each workload has lately owed at a time.
    slow_lately: HashMap<CgroupId, f64>,
    /// How long that average is over, so far.
    followed_ns: u64,
}

#[derive(Clone, Copy)]
pub struct PassPlan {
    /// An idle connection is listed if it has carried data within this time.
    pub recent_ns: u64,
    pub lists_idle: bool,
}

impl ReplyWatch {
    pub fn new(is_continuous: bool) -> Self {
        Self {
            pace: SocketPace::new(is_continuous),
            is_cut_short: false,
            has_gap: false,
            sampler: Sampler::default(),
            latest: None,
            passed_mono_ns: None,
            listed_idle_mono_ns: None,
            charged_until_mono_ns: 0,
            sums: HashMap::default(),
            workloads: HashMap::default(),
            slow_lately: HashMap::default(),
            followed_ns: 0,
        }
    }

    /// The first interval begins at this time.
    pub fn begin(&mut self, now_ns: u64) {
        self.charged_until_mono_ns = now_ns;
    }

    /// Whether whole samples stand for all of the interval that is ending.
    pub fn end_interval(&mut self) -> bool {
        let is_whole = self.is_whole();
        self.has_gap &= self.latest.is_none();
        is_whole
    }

    pub fn is_whole(&self) -> bool {
        self.latest.is_some() && !self.has_gap
    }

    pub fn has_waits(&self) -> bool {
        self.latest.as_ref().is_some_and(Sample::has_waits)
    }

    pub fn miss_sample(&mut self) {
        self.latest = None;
        self.has_gap = true;
    }

    /// Idle pipes and Unix sockets say only who calls whom, for which once a round is enough.
    pub fn plan_pass(&mut self, now_ns: u64) -> PassPlan {
        let lists_idle = self.listed_idle_mono_ns.is_none_or(|ns| now_ns - ns >= ROUND_NS);
        if lists_idle {
            self.listed_idle_mono_ns = Some(now_ns);
        }
        let recent_ns =
            self.passed_mono_ns.replace(now_ns).map_or(ONE, |ns| now_ns - ns).max(IN_USE_NS);
        PassPlan { recent_ns, lists_idle }
    }

    /// A pass that was cut short gives none, since a server that it has left out would seem to be elsewhere.
    pub fn sample(
        &mut self,
        tree: &Tree,
        found: &OpenEnds,
        servers: &Servers<'_>,
        now_ns: u64,
    ) -> Option<Sample> {
        self.pace.open_files = found.open_files;
        self.is_cut_short = !found.has_all;
        if self.is_cut_short {
            self.miss_sample();
            return None;
        }
        let owner_of = |id| included(tree, id).map(|cgroup| cgroup.owner);
        Some(self.sampler.sample(&Pass {
            ends: &found.ends,
            servers,
            owner_of: &owner_of,
            tick_ns: found.tick_ns,
            now_ns,
        }))
    }

    /// Lets a new sample take the place of the last. Returns whether some workload's slow replies have risen.
    pub fn observe(
        &mut self,
        tree: &Tree,
        accounts: &mut Accounts,
        mut sample: Sample,
        now_ns: u64,
    ) -> bool {
        let elapsed_ns = now_ns.saturating_sub(self.charged_until_mono_ns);
        self.charge_until(tree, accounts, now_ns);
        for (id, own) in &mut sample.workloads {
            let peers = own.replies.awaited.iter().filter_map(|awaited| awaited.peer.workload());
            for id in peers.chain([id]) {
                if let Some(cgroup) = tree.get(*id) {
                    self.workloads.insert(*id, cgroup.pending.clone());
                }
            }
            let counts =
                [(Field::ListenDrops, own.listen_drops), (Field::Retransmits, own.retransmits)];
            charge(tree, accounts, *id, counts, now_ns);
        }
        let has_risen = self.follow_slow_replies(&sample, elapsed_ns);
        self.latest = Some(sample);
        has_risen
    }

    /// Charges the latest sample for the time up to `now_ns`. The first also stands for the time before it.
    pub fn charge_until(&mut self, tree: &Tree, accounts: &mut Accounts, now_ns: u64) {
        let Some(latest) = &mut self.latest else {
            if self.has_gap {
                self.charged_until_mono_ns = now_ns;
            }
            return;
        };
        let elapsed_ns = now_ns.saturating_sub(self.charged_until_mono_ns);
        self.charged_until_mono_ns += elapsed_ns;
        for (id, own) in &mut latest.workloads {
            let mut part = own.replies.clone();
            part.map_times(|ns| rescale(ns, elapsed_ns, ONE));
            // A count is added once, however many intervals the sample reaches into.
            own.replies.map_counts(|_| 0);
            let waited_ns = part.awaited.iter().map(|awaited| awaited.waits.ns).sum();
            let times = [(Field::ReplyOwedNs, part.owed.ns), (Field::ReplyWaitNs, waited_ns)];
            charge(tree, accounts, *id, times, now_ns);
            let sum = self.sums.entry(*id).or_default();
            sum.add_by(&part, PartialEq::eq);
            if sum.awaited.len().max(sum.threads.len()) > 2 * KEPT_PEERS {
                sum.keep_longest(KEPT_PEERS, KEPT_PEERS);
            }
        }
    }

    /// Describes the interval's sums in the rows, and forgets them. A peer is named if its name is known
    /// by `named_by_ns`.
    pub fn move_to_rows(&mut self, rows: &mut [Row], named_by_ns: u64) {
        for (id, sum) in self.sums.drain() {
            let own = self.workloads.get(&id);
            let Some(at) = own.and_then(|own| position_of(rows, &own.key())) else { continue };
            let named = sum.naming(|peer| self.workloads.get(peer)?.workload(named_by_ns));
            let replies = rows[at].details.replies.get_or_insert_default();
            replies.add(&named);
            replies.keep_longest(MOST_PEERS, MOST_THREAD_GROUPS);
            replies.round();
        }
        let latest = self.latest.as_ref().map(Sample::cgroups).unwrap_or_default();
        self.workloads.retain(|id, _| latest.contains(id));
    }

    fn follow_slow_replies(&mut self, sample: &Sample, elapsed_ns: u64) -> bool {
        self.followed_ns = (self.followed_ns + elapsed_ns).clamp(1, LATELY_NS);
        let weight = (elapsed_ns as f64 / self.followed_ns as f64).min(1.0);
        let mut has_risen = false;
        self.slow_lately.retain(|_, lately| {
            *lately *= 1.0 - weight;
            *lately > f64::from(f32::EPSILON)
        });
        for (id, own) in sample.workloads.iter().filter(|(_, own)| own.slow_replies != 0) {
            let lately = self.slow_lately.entry(*id).or_default();
            *lately += weight * own.slow_replies as f64;
            // One slow reply is an everyday event.
            has_risen |= own.slow_replies as f64 >= RISE * lately.max(1.0);
        }
        has_risen
    }
}

/// A field is left absent until it has occurred.
fn charge(
    tree: &Tree,
    accounts: &mut Accounts,
    id: CgroupId,
    amounts: [(Field, u64); 2],
    now_ns: u64,
) {
    if amounts.iter().any(|(_, amount)| *amount != 0) {
        let usage = Usage::from_iter(amounts.into_iter().filter(|(_, amount)| *amount != 0));
        accounts.charge(tree, id, usage, now_ns);
    }
}
