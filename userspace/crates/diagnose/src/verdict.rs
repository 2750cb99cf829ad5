//! What one workload's own evidence comes to.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, Culprit, Field, RelationKind, Resource, Workload};

use super::{Evidence, State};

/// Waiting matters if it is this share of the time that the workload wants a CPU, and
/// either that share of the whole time or that long on average.
const SHARE_OF_DEMAND: f64 = 0.05;
const SHARE_OF_TIME: f64 = 0.02;
const MEAN_NS: u64 = 500_000;

/// A stall matters if it is these shares of the time in which the workload is not asleep, and of the
/// whole time.
const STALL_SHARE_OF_ACTIVITY: f64 = 0.15;
const STALL_SHARE_OF_TIME: f64 = 0.04;

/// So does one that others or a limit cause for this share of the time, since many busy threads can
/// depend on one that is stalled.
const BLAMED_SHARE_OF_TIME: f64 = 0.25;

/// A slowdown matters if it costs this share of the running time.
const SLOWED_SHARE: f64 = 0.01;

/// Among several that did it, one is the culprit only with this share.
const CULPRIT_SHARE: f64 = 0.3;

#[derive(Clone, Debug)]
pub struct Cause {
    pub verdict: Verdict,
    pub lost_ns: u64,
    pub culprit: Option<Arc<Workload>>,
    /// Whether the culprit is only the likeliest.
    pub is_guess: bool,
    /// Whether it is a stall on a disk that mostly has the workload's own requests.
    pub is_own_io: bool,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Quota,
    OwnThreads,
    /// How many neighbours have names, and the share of the wait behind all that the first accounts for.
    Neighbour {
        named: usize,
        first_share: f64,
    },
    Unknown,
    Stall(Resource),
    /// It runs slower while the culprit runs on another CPU.
    Interference,
    /// It sleeps until the culprit wakes it, and this is what holds that back.
    Dependency(Box<Cause>),
}

impl Cause {
    /// All that matter but a dependency, the worst first.
    pub fn all(evidence: &Evidence) -> Vec<Self> {
        let mut causes = waits(evidence);
        causes.extend(Resource::ALL.into_iter().filter_map(|resource| stall(evidence, resource)));
        let slowdowns = evidence.total.details.slowdowns();
        let notable = slowdowns
            .filter(|it| it.ns as f64 >= SLOWED_SHARE * evidence.total.usage.cpu_ns() as f64);
        causes
            .extend(notable.map(|it| Self::new(Verdict::Interference, it.ns, Some(&it.workload))));
        let is_kill = |it: &Self| {
            matches!(it.verdict, Verdict::Stall(Resource::Memory)) && evidence.oom_kills() != 0
        };
        causes.sort_by_key(|cause| Reverse((is_kill(cause), cause.lost_ns)));
        causes
    }

    /// The culprit, or for a dependency whoever holds that back, if anyone does.
    pub fn first_culprit(&self) -> Option<&Arc<Workload>> {
        let inner = if let Verdict::Dependency(inner) = &self.verdict {
            inner.first_culprit()
        } else {
            None
        };
        inner.or(self.culprit.as_ref())
    }

    pub fn new(verdict: Verdict, lost_ns: u64, culprit: Option<&Arc<Workload>>) -> Self {
        Self { verdict, lost_ns, culprit: culprit.cloned(), is_guess: false, is_own_io: false }
    }
}

impl Verdict {
    /// As JSON has it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Quota => "quota",
            Self::OwnThreads => "own_threads",
            Self::Neighbour { .. } => "neighbour",
            Self::Unknown => "unknown",
            Self::Stall(Resource::Kernel) => "blocked",
            Self::Stall(resource) => resource.name(),
            Self::Interference => "interference",
            Self::Dependency(_) => "dependency",
        }
    }
}

fn waits(evidence: &Evidence) -> Vec<Cause> {
    let (total, usage) = (&evidence.total, &evidence.total.usage);
    let demand_ns = usage.cpu_ns() as f64 + usage.wait_ns() as f64;
    let is_much = |ns: u64| ns != 0 && ns as f64 >= SHARE_OF_DEMAND * demand_ns;
    let is_long = |ns: u64| ns / MEAN_NS >= usage.wait_count();
    let matters = |ns| is_much(ns) && (total.share(ns) >= SHARE_OF_TIME || is_long(ns));

    let rivals = rivals(evidence);
    let rivals_ns =
        rivals.iter().map(|it| it.wait_ns).sum::<u64>() + usage.or_zero(Field::BlameOthersNs);
    let first_share = rivals.first().map_or(0.0, |it| it.wait_ns as f64 / rivals_ns as f64);
    // Whoever held a CPU while the hypervisor had it kept nobody waiting, so a workload is blamed only
    // for more than the steal could account for.
    let under_steal_ns = evidence.findings.wait_under_steal_ns;
    let neighbour = rivals
        .first()
        .filter(|first| first_share >= CULPRIT_SHARE && first.wait_ns > under_steal_ns)
        .map(|first| &first.workload);
    let throttled_ns = usage.or_zero(Field::BlameThrottledNs);
    let sibling = total.details.related(RelationKind::Quota).find(|it| it.ns >= throttled_ns / 2);
    let mut causes = vec![
        Cause::new(Verdict::Quota, throttled_ns, sibling.map(|it| &it.workload)),
        Cause::new(Verdict::Neighbour { named: rivals.len(), first_share }, rivals_ns, neighbour),
        Cause::new(Verdict::OwnThreads, usage.or_zero(Field::BlameSelfNs), None),
    ];
    let (explained_ns, unknown_ns) =
        (causes.iter().map(|it| it.lost_ns).sum::<u64>(), usage.or_zero(Field::BlameUnknownNs));
    // Short waits with no cause are those for an idle CPU to wake.
    if unknown_ns > 2 * explained_ns && is_much(unknown_ns) && is_long(unknown_ns) {
        return vec![Cause::new(Verdict::Unknown, unknown_ns, None)];
    }
    causes.sort_by_key(|cause| Reverse(cause.lost_ns));
    let largest_ns = causes[0].lost_ns;
    // The largest cause stands for the others, which may each be too small to matter.
    let judged_ns =
        |cause: &Cause| if cause.lost_ns == largest_ns { explained_ns } else { cause.lost_ns };
    causes.retain(|cause| matters(judged_ns(cause)));
    let wait_matters = !causes.is_empty();
    causes.retain(|cause| {
        let is_quota = matches!(cause.verdict, Verdict::Quota);
        is_quota || (cause.lost_ns > under_steal_ns && matters(judged_ns(cause) - under_steal_ns))
    });
    if wait_matters && causes.is_empty() {
        return vec![Cause::new(Verdict::Unknown, explained_ns + unknown_ns, None)];
    }
    causes
}

/// Those that it waited behind, the longest first. That leaves out `ksoftirqd`, whose time is lost to
/// interrupts, and a workload that takes turns with it: a client waits for a moment behind the server
/// that has just woken it.
pub fn rivals(evidence: &Evidence) -> Vec<Culprit> {
    let (total, usage) = (&evidence.total, &evidence.total.usage);
    let takes_turns = |rival: &Culprit| {
        let mut wakers = total.details.related(RelationKind::Wakeup);
        let as_waker = wakers.find(|it| it.workload.key == rival.workload.key);
        let wakeups = as_waker.map(|it| evidence.beyond_the_look(it.count));
        wakeups.is_some_and(|it| it > usage.wait_count() / 4 && rival.wait_ns / MEAN_NS < it)
    };
    let mut rivals = total.culprits.clone();
    for root in rivals.iter_mut().filter(|it| it.workload.path().is_some_and(CgroupPath::is_root)) {
        root.wait_ns = root.wait_ns.saturating_sub(usage.or_zero(Field::StalledWaitNs));
    }
    rivals.retain(|rival| rival.wait_ns != 0 && !takes_turns(rival));
    rivals.sort_by_key(|rival| Reverse(rival.wait_ns));
    rivals
}

fn stall(evidence: &Evidence, resource: Resource) -> Option<Cause> {
    let (total, usage) = (&evidence.total, &evidence.total.usage);
    // Delivering its own packets is a part of its work.
    let own_work_ns =
        if resource == Resource::Interrupts { usage.or_zero(resource.own()) } else { 0 };
    let lost_ns = evidence.time_in(State::Stalled(resource)).saturating_sub(own_work_ns);
    let parts = total.stall_blame(resource, usize::MAX).into_iter();
    let blamed_ns =
        parts.filter(|(it, _)| !["self", "unknown"].contains(&it.cause())).map(|it| it.1).sum();
    let is_much = || lost_ns as f64 >= STALL_SHARE_OF_ACTIVITY * evidence.active_ns() as f64;
    let matters = (total.share(lost_ns) >= STALL_SHARE_OF_TIME && is_much())
        || total.share(blamed_ns) >= BLAMED_SHARE_OF_TIME;
    let was_killed = resource == Resource::Memory && evidence.oom_kills() != 0;
    if !(matters || was_killed) {
        return None;
    }
    let culprit = if resource == Resource::Kernel {
        total
            .details
            .related(RelationKind::Lock)
            .find(|it| evidence.beyond_the_look(it.ns) >= lost_ns / 2)
    } else {
        let named = || total.details.related(RelationKind::Stall(resource));
        let others_ns = named().map(|it| it.ns).sum::<u64>() + usage.or_zero(resource.others());
        // A closer look may have covered only a part of it.
        let known_ns = lost_ns.saturating_sub(usage.or_zero(resource.unknown())).max(lost_ns / 5);
        named().next().filter(|it| {
            others_ns >= known_ns / 2 && it.ns as f64 >= CULPRIT_SHARE * others_ns as f64
        })
    };
    let cause = Cause::new(Verdict::Stall(resource), lost_ns, culprit.map(|it| &it.workload));
    Some(Cause {
        is_guess: culprit.is_some() && evidence.findings.guessed.contains(&resource),
        is_own_io: resource == Resource::Disk
            && culprit.is_none()
            && usage.or_zero(resource.own()) > usage.or_zero(resource.total()) / 2,
        ..cause
    })
}
