//! Gathers the verdicts of one window after another into incidents: one root cause, for one stretch of
//! time, with all of its victims.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use cgmeter_model::{CgroupPath, Key, Limit, Period, Resource, Workload};

use super::cpu_load::confinement_of;
use super::judge::{Judge, Judged};
use super::thresholds::{CALM_WINDOWS, MANY, RISE};
use super::{Coverage, Diagnosis, Severity, Slow, Verdict, intent, stable_name};

/// These bound the memory. Past twice the first, the mildest incidents are forgotten.
const MOST_INCIDENTS: usize = 500;
const MOST_VICTIMS: usize = 50;

/// Windows differ in length, and in where they meet, by less than this.
const SLACK_NS: u64 = 500_000_000;

#[derive(Debug)]
pub struct Incident {
    pub period: Period,
    /// Whether it is the usual state, or keeps coming back.
    pub is_standing: bool,
    /// How many separate times it happened.
    pub occurrences: usize,
    /// The workload that the root cause hit hardest, in its worst window.
    pub worst: Diagnosis,
    /// Those that lost most come first.
    pub victims: Vec<IncidentVictim>,
    pub has_more_victims: bool,
    root: Root,
    /// The length of the windows that showed it, without the calm ones between them.
    shown_ns: u64,
    /// Whether it was there in the first window, with no past to tell when it began.
    began_unseen: bool,
    /// Whether it was usual while it went on, so that a rise above it is another incident. It is
    /// standing only if it also was before the search, or never ended.
    is_baseline: bool,
}

#[derive(Debug)]
pub struct IncidentVictim {
    pub workload: Arc<Workload>,
    /// The next in the chain, if it suffers only by waiting for that.
    pub waits_for: Option<Arc<Workload>>,
    /// It is summed over threads, or if it `is_of_replies` over connections.
    pub lost_ns: u64,
    pub is_of_replies: bool,
    pub ran_ns: u64,
}

/// The start of an incident, and the workload that it hit hardest then.
#[derive(Clone)]
pub struct Onset {
    pub period: Period,
    pub workload: Key,
}

#[derive(Default)]
pub struct Incidents {
    /// In the order in which they began.
    all: Vec<Incident>,
    first_window: Option<Period>,
    last_window: Period,
    pub has_forgotten: bool,
}

/// What the victims of one incident share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Root {
    verdict: &'static str,
    source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// The stable name of the culprit, or else of the victim.
    Workload(String),
    /// The cgroup of a limit or a freeze that the victims share.
    Shared(CgroupPath),
    /// Too many workloads are confined to these.
    Cpus(Vec<u32>),
    Peer(SocketAddr),
    Host,
}

impl Incidents {
    /// Returns the worst incident that began in this window.
    pub fn add_window(
        &mut self,
        judge: &Judge<'_>,
        held_back: &[Judged],
        coverage: &Coverage,
    ) -> Option<Onset> {
        let period = judge.period();
        self.first_window.get_or_insert(period);
        self.last_window = period;
        let mut by_root = BTreeMap::<Root, Vec<&Judged>>::new();
        let rivals = BTreeMap::from_iter(held_back.iter().filter_map(|judged| {
            let cause = judged
                .causes
                .first()
                .filter(|cause| matches!(cause.verdict, Verdict::Neighbour { .. }))?;
            Some((&judged.subject.workload.key, &cause.culprit.as_ref()?.key))
        }));
        for judged in held_back {
            // Two that are each other's victims share one trouble, and neither is its cause.
            let own = &judged.subject.workload.key;
            let is_mutual = rivals.get(own).and_then(|rival| rivals.get(rival)) == Some(&own);
            by_root.entry(Root::of(judge, judged, is_mutual)).or_default().push(judged);
        }
        let mut onset: Option<(Severity, Onset)> = None;
        for (root, victims) in by_root {
            // One that only waits for another victim cannot show the root cause's evidence.
            let rank = |judged: &&&Judged| (judged.causes[0].root().1.is_none(), severity(judged));
            let Some(&worst) = victims.iter().max_by_key(rank) else { continue };
            let is_usual = worst.causes[0].is_standing;
            let at = self.ongoing(&root, period, is_usual).unwrap_or_else(|| {
                if !is_usual && onset.as_ref().is_none_or(|(known, _)| severity(worst) > *known) {
                    let workload = worst.subject.workload.key.clone();
                    onset = Some((severity(worst), Onset { period, workload }));
                }
                self.all.push(Incident::begin(root, judge, worst, coverage));
                self.all.len() - 1
            });
            let incident = &mut self.all[at];
            incident.is_baseline |= incident.began_unseen && is_usual;
            incident.extend(judge, worst, &victims, coverage);
        }
        self.forget_the_mildest();
        onset.map(|(_, onset)| onset)
    }

    /// In the order in which they began.
    pub fn finish(self) -> Vec<Incident> {
        let Self { mut all, first_window, last_window, .. } = self;
        explain_by_their_neighbours(&mut all);
        let is_one_window = first_window == Some(last_window);
        let mut lengths_ns = BTreeMap::<Root, Vec<u64>>::new();
        for incident in &mut all {
            let never_ended = incident.period.end_unix_ns >= last_window.start_unix_ns;
            incident.is_standing |= incident.began_unseen && never_ended && !is_one_window;
            lengths_ns.entry(incident.root.clone()).or_default().push(incident.period.ns());
        }
        lengths_ns.values_mut().for_each(|lengths_ns| lengths_ns.sort_unstable());
        // One that lasts far longer than the others of its root is news all the same.
        let recurs = |incident: &Incident| {
            let lengths_ns = &lengths_ns[&incident.root];
            let median_ns = lengths_ns[lengths_ns.len() / 2];
            lengths_ns.len() >= MANY && incident.period.ns() as f64 <= RISE * median_ns as f64
        };
        let mut merged = Vec::<Incident>::new();
        for mut incident in all {
            incident.is_standing |= recurs(&incident);
            let is_one_problem = |earlier: &&mut Incident| {
                earlier.root == incident.root && earlier.is_standing && incident.is_standing
            };
            match merged.iter_mut().find(is_one_problem) {
                Some(earlier) => earlier.absorb(incident),
                None => merged.push(incident),
            }
        }
        for incident in &mut merged {
            incident
                .victims
                .sort_by_key(|victim| (victim.waits_for.is_some(), Reverse(victim.lost_ns)));
        }
        merged
    }

    /// The position of the incident that a window continues. A rise above the usual state is an incident
    /// of its own, through which that state goes on.
    fn ongoing(&mut self, root: &Root, window: Period, is_usual: bool) -> Option<usize> {
        let position = |is_baseline: bool| {
            self.all.iter().rposition(|incident| {
                incident.is_baseline == is_baseline
                    && incident.root == *root
                    && goes_on(incident.period, window)
            })
        };
        let (baseline, other) = (position(true), position(false));
        if let Some(at) = baseline {
            self.all[at].period = self.all[at].period.union(window);
        }
        baseline.filter(|_| is_usual).or(other)
    }

    fn forget_the_mildest(&mut self) {
        if self.all.len() > 2 * MOST_INCIDENTS {
            self.all.sort_by_cached_key(|incident| Reverse(incident.rank()));
            self.all.truncate(MOST_INCIDENTS);
            self.all.sort_by_key(|incident| incident.period.start_unix_ns);
            self.has_forgotten = true;
        }
    }
}

/// The window in which slow replies begin or end can have too little of them to show their cause. Such an
/// unexplained incident is a part of a longer one that it touches, and that has the same victim.
fn explain_by_their_neighbours(all: &mut Vec<Incident>) {
    let is_unexplained = |incident: &Incident| {
        matches!(incident.worst.causes[0].root().0.verdict, Verdict::Slow(Slow::Unexplained))
    };
    for at in (0..all.len()).rev() {
        let edge = &all[at];
        let explains = |other: &Incident| {
            let touches = other.period.start_unix_ns <= edge.period.end_unix_ns + SLACK_NS
                && edge.period.start_unix_ns <= other.period.end_unix_ns + SLACK_NS;
            let subject = &edge.worst.subject.workload.key;
            touches
                && !std::ptr::eq(other, edge)
                && !other.is_baseline
                && other.shown_ns + SLACK_NS >= edge.shown_ns
                && other.victims.iter().any(|victim| victim.workload.key == *subject)
                && (!is_unexplained(other) || other.worst.subject.workload.key != *subject)
        };
        if is_unexplained(edge)
            && let Some(whole) = all.iter().position(explains)
        {
            let edge = all.remove(at);
            let whole = &mut all[if whole > at { whole - 1 } else { whole }];
            whole.period = whole.period.union(edge.period);
            edge.victims.into_iter().for_each(|victim| whole.add_victim(victim));
        }
    }
    all.sort_by_key(|incident| incident.period.start_unix_ns);
}

/// Whether `window` comes soon enough after `earlier` to be a part of the same trouble.
pub fn goes_on(earlier: Period, window: Period) -> bool {
    let calm_ns = CALM_WINDOWS.saturating_mul(window.ns());
    window.end_unix_ns > earlier.start_unix_ns
        && window.start_unix_ns <= earlier.end_unix_ns.saturating_add(calm_ns)
}

impl Incident {
    /// Whether the CPUs are wanted by too many, of which no one is the cause.
    pub fn is_crowding(&self) -> bool {
        self.root.source == Source::Host
            && matches!(
                self.worst.causes[0].verdict,
                Verdict::Neighbour { is_mostly_unnamed: false, .. }
            )
    }

    /// For choosing which to show. The worst has the highest.
    pub fn rank(&self) -> (bool, u64) {
        let lost_ns = self.victims.iter().map(|victim| victim.lost_ns).fold(0, u64::saturating_add);
        (super::causes::is_fatal(&self.worst.causes[0], &self.worst.evidence), lost_ns)
    }

    fn begin(root: Root, judge: &Judge<'_>, worst: &Judged, coverage: &Coverage) -> Self {
        Self {
            period: judge.period(),
            is_standing: worst.causes[0].is_standing,
            occurrences: 1,
            worst: judge.diagnose(worst, coverage),
            victims: Vec::new(),
            has_more_victims: false,
            root,
            shown_ns: 0,
            is_baseline: worst.causes[0].is_standing,
            began_unseen: judge.usual.since_unix_ns().is_none(),
        }
    }

    fn extend(
        &mut self,
        judge: &Judge<'_>,
        worst: &Judged,
        victims: &[&Judged],
        coverage: &Coverage,
    ) {
        self.period = self.period.union(judge.period());
        self.shown_ns += judge.period().ns();
        let is_worse = severity(worst).regardless_of_the_past()
            > self.worst.severity().regardless_of_the_past();
        if is_worse && worst.causes[0].root().1.is_none() {
            self.worst = judge.diagnose(worst, coverage);
        }
        for Judged { subject, evidence, causes } in victims {
            let is_dependency = matches!(causes[0].verdict, Verdict::Dependency(_));
            self.add_victim(IncidentVictim {
                workload: subject.workload.clone(),
                waits_for: causes[0].culprit.clone().filter(|_| is_dependency),
                lost_ns: causes[0].lost_ns,
                is_of_replies: causes[0].is_of_replies(),
                ran_ns: evidence.total.usage.cpu_ns(),
            });
        }
    }

    fn absorb(&mut self, later: Self) {
        self.period = self.period.union(later.period);
        self.occurrences += later.occurrences;
        self.has_more_victims |= later.has_more_victims;
        if later.worst.severity().regardless_of_the_past()
            > self.worst.severity().regardless_of_the_past()
        {
            self.worst = later.worst;
        }
        for victim in later.victims {
            self.add_victim(victim);
        }
    }

    fn add_victim(&mut self, more: IncidentVictim) {
        if let Some(known) =
            self.victims.iter_mut().find(|known| known.workload.key == more.workload.key)
        {
            known.lost_ns = known.lost_ns.saturating_add(more.lost_ns);
            known.ran_ns = known.ran_ns.saturating_add(more.ran_ns);
        } else if self.victims.len() < MOST_VICTIMS {
            self.victims.push(more);
        } else {
            self.has_more_victims = true;
            let mildest = self.victims.iter_mut().min_by_key(|victim| victim.lost_ns);
            if let Some(mildest) = mildest.filter(|mildest| mildest.lost_ns < more.lost_ns) {
                *mildest = more;
            }
        }
    }
}

impl Root {
    fn of(judge: &Judge<'_>, judged: &Judged, is_mutual: bool) -> Self {
        let (cause, held_back) = judged.causes[0].root();
        let evidence =
            held_back.map_or(judged.evidence.clone(), |workload| judge.evidence_of(workload));
        let findings = &evidence.findings;
        let held_at = match cause.verdict {
            Verdict::Quota => cgroup_of(&findings.cpu_limit),
            Verdict::Pids => cgroup_of(&findings.pids_limit),
            Verdict::Stall(Resource::Memory) => cgroup_of(&findings.memory_limit),
            Verdict::Stall(Resource::Disk) => cgroup_of(&findings.disk_limit),
            Verdict::Frozen => {
                evidence.tasks.pause.as_ref().and_then(|pause| pause.frozen_cgroup.as_ref())
            }
            _ => None,
        };
        let is_neighbour = matches!(cause.verdict, Verdict::Neighbour { .. });
        // Services that are pinned together take turns as culprit. A job is one wherever its victims run.
        let culprit = cause.culprit.as_ref().filter(|_| !is_mutual);
        let is_behind_a_job = culprit.is_some_and(|culprit| {
            let culprit = judge.evidence_of(culprit);
            super::causes::is_batch(judge, &culprit) || intent::is_real_time(&culprit.total)
        });
        let is_pinned_amiss = is_neighbour
            && !is_behind_a_job
            && !judge.load().spare_elsewhere(&evidence.total).is_empty();
        let confinement = confinement_of(&evidence.total).filter(|_| is_pinned_amiss);
        let is_of_the_host = is_neighbour
            || matches!(
                cause.verdict,
                Verdict::Unknown | Verdict::Stall(Resource::Interrupts | Resource::Steal)
            );
        let named =
            |workload: &Workload| Source::Workload(stable_name::of(workload, judge.period()));
        let own = &evidence.most_harmed;
        let source = if let Some(cgroup) = held_at.filter(|cgroup| own.path() != Some(cgroup)) {
            Source::Shared(cgroup.clone())
        } else if let Some(confinement) = confinement {
            Source::Cpus(confinement.cpus.clone())
        } else if matches!(cause.verdict, Verdict::Slow(Slow::Saturated)) {
            // Whether one of its callers stands out can change from one window to the next.
            named(own)
        } else if let Some(culprit) = culprit {
            named(culprit)
        } else if let Some(address) = cause.peer() {
            Source::Peer(address)
        } else if is_of_the_host {
            Source::Host
        } else {
            named(own)
        };
        Self { verdict: cause.verdict.name(), source }
    }
}

fn cgroup_of(limit: &Option<Limit>) -> Option<&CgroupPath> {
    limit.as_ref().map(|limit| &limit.cgroup)
}

fn severity(judged: &Judged) -> Severity {
    Severity::of(&judged.causes, &judged.evidence)
}
