//! The one place where a window of intervals becomes verdicts, for every command.

use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use cgmeter_model::{
    Awaited, Field, Interval, Key, Period, RelationKind, ResourceId, Row, Workload,
};
use foldhash::{HashMap, HashSet};

use super::causes::{self, Crowding, KnownCallees};
use super::cpu_load::CpuLoad;
use super::thresholds::{COSTLY, LEAST_LOSS, LEAST_WAITING};
use super::{
    Candidate, Cause, Coverage, Diagnosis, Evidence, Slow, Usual, UsualWaits, Verdict, Victim,
    advice, intent,
};

pub struct Judge<'a> {
    /// The rows of each are in the order of their keys.
    pub window: &'a [Interval],
    pub usual: &'a Usual,
    /// A window that was cut short is judged as if it were this long, so that a moment is no incident.
    least_length_ns: u64,
    load: OnceCell<CpuLoad<'a>>,
    called: OnceCell<HashSet<&'a Key>>,
    evidence_by_key: RefCell<HashMap<Key, Rc<Evidence>>>,
    pub(crate) callees: RefCell<KnownCallees>,
}

/// A workload, or a pod, with what held it back.
pub struct Judged {
    pub subject: Candidate,
    pub evidence: Rc<Evidence>,
    /// The worst comes first. With none it is healthy.
    pub causes: Vec<Cause>,
}

impl<'a> Judge<'a> {
    pub fn new(window: &'a [Interval], usual: &'a Usual, least_length_ns: u64) -> Self {
        Self {
            window,
            usual,
            least_length_ns,
            load: OnceCell::new(),
            called: OnceCell::new(),
            evidence_by_key: RefCell::default(),
            callees: RefCell::default(),
        }
    }

    pub fn period(&self) -> Period {
        self.window.iter().map(Interval::period).reduce(Period::union).unwrap_or_default()
    }

    pub fn load(&self) -> &CpuLoad<'a> {
        self.load.get_or_init(|| CpuLoad::of(self.window))
    }

    /// Whether any workload was seen to send it work.
    pub fn is_called(&self, workload: &Workload) -> bool {
        let called = self.called.get_or_init(|| {
            let rows = self.window.iter().flat_map(|interval| &interval.rows);
            let calls = rows.flat_map(|row| row.details.related(RelationKind::Call));
            calls.map(|call| &call.workload.key).collect()
        });
        called.contains(&workload.key)
    }

    /// The workloads that waited for its replies, each with those waits.
    pub fn callers_of(&self, server: &Workload) -> Vec<(Arc<Workload>, Awaited)> {
        let is_server = |peer: &Workload| peer.key == server.key;
        let rows = self.window.iter().flat_map(|interval| &interval.rows);
        let calling =
            rows.filter(|row| row.details.awaited_workloads().any(|(peer, _)| is_server(peer)));
        let callers = BTreeMap::from_iter(calling.map(|row| (&row.workload.key, &row.workload)));
        let with_waits = |caller: &Arc<Workload>| {
            let evidence = self.evidence_of(caller);
            let (_, awaited) =
                evidence.total.details.awaited_workloads().find(|(peer, _)| is_server(peer))?;
            Some((caller.clone(), awaited.clone()))
        };
        callers.into_values().filter_map(with_waits).collect()
    }

    /// Whether this window is all that is known of the host. The first window of a search has no past
    /// either, but those after it will show what is usual.
    pub fn has_only_the_present(&self) -> bool {
        self.usual.since_unix_ns().is_none() && self.least_length_ns == 0
    }

    pub fn evidence_of(&self, workload: &Arc<Workload>) -> Rc<Evidence> {
        let mut known = self.evidence_by_key.borrow_mut();
        let gather = || self.gather(&Candidate::of(workload)).into();
        known.entry(workload.key.clone()).or_insert_with(gather).clone()
    }

    pub fn subject(&self, subject: Candidate) -> Judged {
        let evidence = match subject.members.len() {
            1 => self.evidence_of(&subject.workload),
            _ => self.gather(&subject).into(),
        };
        self.callees.borrow_mut().begin_subject();
        let causes = causes::all(self, &evidence, &subject.members);
        Judged { subject, evidence, causes }
    }

    /// Every workload that was held back. A culprit is left out if it only gets in its own way, or waits
    /// for a CPU behind one whose disk or memory it takes.
    pub fn host(&self) -> Vec<Judged> {
        let mut held_back = self.held_back_among(may_be_held_back);
        // Nobody is paged for what may be a long poll, though a question about that workload gets the guess.
        held_back.retain(|Judged { causes, .. }| {
            let (root, _) = causes[0].root();
            !(root.is_guess && matches!(root.verdict, Verdict::Slow(Slow::Peer)))
        });
        let mut depended_on = HashSet::default();
        let mut culprits = HashSet::default();
        let mut culprits_and_stalled = HashSet::default();
        for Judged { subject, causes, .. } in &held_back {
            let Some(culprit) = &causes[0].culprit else { continue };
            culprits.insert(culprit.key.clone());
            depended_on.extend(causes[0].root().1.map(|workload| workload.key.clone()));
            if matches!(causes[0].verdict, Verdict::Stall(_)) {
                culprits_and_stalled.insert((culprit.key.clone(), subject.workload.key.clone()));
            }
        }
        held_back.retain(|Judged { subject, causes, .. }| {
            let own = &subject.workload.key;
            let is_behind_its_victim = matches!(causes[0].verdict, Verdict::Neighbour { .. })
                && causes[0].culprit.as_ref().is_some_and(|rival| {
                    culprits_and_stalled.contains(&(own.clone(), rival.key.clone()))
                });
            let is_only_a_culprit =
                culprits.contains(own) && (causes[0].is_own_doing() || is_behind_its_victim);
            !is_only_a_culprit || depended_on.contains(own)
        });
        held_back
    }

    /// Adds the advice, and all else that an answer shows but its victims.
    pub fn diagnose(&self, judged: &Judged, coverage: &Coverage) -> Diagnosis {
        let Judged { subject, evidence, causes } = judged;
        let culprits = causes.iter().filter_map(|cause| cause.culprit.as_ref());
        let with_processes = |culprit: &Arc<Workload>| {
            (culprit.key.clone(), self.evidence_of(culprit).total.details.processes.clone())
        };
        let root = causes.first().and_then(|cause| {
            let (root, held_back) = cause.root();
            let subject = Candidate::of(held_back?);
            let evidence = self.evidence_of(&subject.workload);
            Some(self.diagnose(&Judged { subject, evidence, causes: vec![root.clone()] }, coverage))
        });
        let past = self.usual.of(&evidence.most_harmed);
        Diagnosis {
            subject: subject.clone(),
            other_matches: Vec::new(),
            advice: causes.iter().map(|cause| advice::against(self, evidence, cause)).collect(),
            causes: causes.clone(),
            evidence: evidence.clone(),
            crowding: Crowding::of(self, evidence, causes),
            crashes: causes::crashes(self, evidence),
            slowness: causes::slowness(self, evidence),
            usual_owed: UsualWaits::of_owed(past.as_ref()),
            usual_cpus: past.as_ref().map(|past| past.level(|figures| figures.cpus)),
            usual_disk_stall_ns: past
                .and_then(|past| past.level_if_seen(|figures| figures.disk_stall_ns)),
            root: root.map(Box::new),
            culprit_processes: culprits.clone().map(with_processes).collect(),
            has_real_time_culprit: culprits
                .clone()
                .any(|culprit| intent::is_real_time(&self.evidence_of(culprit).total)),
            victims: Vec::new(),
            first_victim: None,
            episodes: Vec::new(),
            coverage: coverage.clone(),
        }
    }

    /// Finds those that the diagnosis's subject held back.
    pub fn add_victims(&self, diagnosis: &mut Diagnosis) {
        let members = &diagnosis.subject.members;
        let is_subject = |workload: &Workload| members.contains(&workload.key);
        let may_be_victim =
            |row: &Row| !is_subject(&row.workload) && parties(row).any(|party| is_subject(party));
        let lost_to_subject = |evidence: &Evidence, cause: &Cause| {
            let is_culprit = cause.culprit.as_deref().is_some_and(is_subject);
            if !matches!(cause.verdict, Verdict::Neighbour { .. }) {
                return is_culprit.then_some(cause.lost_ns);
            }
            let behind = evidence.total.culprits.iter().filter(|rival| is_subject(&rival.workload));
            let behind_ns = behind.map(|rival| rival.wait_ns).sum::<u64>().min(cause.lost_ns);
            (is_culprit || behind_ns as f64 >= COSTLY * cause.lost_ns as f64).then_some(behind_ns)
        };
        let mut victims = Vec::new();
        for Judged { subject, evidence, causes } in self.held_back_among(may_be_victim) {
            let found = causes
                .into_iter()
                .find_map(|cause| Some((lost_to_subject(&evidence, &cause)?, cause)));
            if let Some((lost_ns, cause)) = found {
                victims.push((lost_ns, Judged { subject, evidence, causes: vec![cause] }));
            }
        }
        victims.sort_by_key(|(lost_ns, _)| Reverse(*lost_ns));
        // The root cgroup's kernel threads wait behind any busy workload.
        let first = victims.iter().map(|(_, victim)| victim).find(|victim| {
            victim.causes[0].root().1.is_none() && victim.subject.workload.kind != "root"
        });
        diagnosis.first_victim =
            first.map(|victim| self.diagnose(victim, &diagnosis.coverage).into());
        for (lost_ns, Judged { subject, causes, .. }) in victims {
            let verdict = causes[0].verdict.clone();
            diagnosis.victims.push(Victim { workload: subject.workload, verdict, lost_ns });
        }
    }

    fn gather(&self, subject: &Candidate) -> Evidence {
        let mut evidence = Evidence::gather(subject, self.window);
        evidence.judged_ns = evidence.judged_ns.max(self.least_length_ns);
        evidence
    }

    /// Judges the workloads that have a row which `is_wanted`, in the order of their keys.
    fn held_back_among(&self, is_wanted: impl Fn(&Row) -> bool) -> Vec<Judged> {
        let rows = self.window.iter().flat_map(|interval| &interval.rows);
        let mut seen = BTreeSet::new();
        let mut held_back = Vec::new();
        for row in rows.filter(|row| row.workload.path().is_some() && is_wanted(row)) {
            if seen.insert(&row.workload.key) {
                let judged = self.subject(Candidate::of(&row.workload));
                held_back.extend((!judged.causes.is_empty()).then_some(judged));
            }
        }
        held_back.sort_by(|a, b| a.subject.workload.key.cmp(&b.subject.workload.key));
        held_back
    }
}

/// Spares judging most rows. A workload that is held back in a window has such a row in it.
pub fn may_be_held_back(row @ Row { usage, details, workload, .. }: &Row) -> bool {
    let tasks = details.tasks.as_ref();
    row.share(usage.wait_ns().saturating_add(usage.stall_ns())) >= LEAST_LOSS
        || workload.kind == super::JOBS
        || usage.get(Field::OomKills).is_some()
        || tasks.is_some_and(|tasks| tasks.pause.is_some() || !tasks.deaths.is_empty())
        || details.findings.as_ref().is_some_and(|findings| findings.blocked_ns != 0)
        || details.lost_on(ResourceId::PIDS).1 != 0
        || details.slowdowns().next().is_some()
        || !details.relations.is_empty()
        || [Field::ReplyOwedNs, Field::ReplyWaitNs]
            .into_iter()
            .any(|field| row.share(usage.or_zero(field)) >= LEAST_WAITING)
        || usage.get(Field::ListenDrops).is_some()
}

fn parties(row: &Row) -> impl Iterator<Item = &Arc<Workload>> {
    let culprits = row.culprits.iter().map(|culprit| &culprit.workload);
    let related = row.details.relations.iter().map(|relation| &relation.workload);
    let peers = row.details.awaited_workloads().map(|(peer, _)| peer);
    culprits
        .chain(related)
        .chain(peers)
        .chain(row.details.slowdowns().map(|slowdown| &slowdown.workload))
}
