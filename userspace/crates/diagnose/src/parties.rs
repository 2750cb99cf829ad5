//! What takes more than one workload's evidence: dependencies, victims, and a culprit's processes.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use cgmeter_model::{
    Details, Field, Interval, Key, Process, ProcessSums, Relation, RelationKind, Resource, Row,
    Workload,
};

use super::query::rows_of;
use super::{Candidate, Cause, Evidence, Verdict, verdict};

/// How many wakers to follow, each the waker of the one before.
const LONGEST_CHAIN: usize = 3;

/// A workload can depend on one that has ended its sleeps for this share of the time, and this often.
const LEAST_SLEEP: f64 = 0.25;
const LEAST_WAKEUPS: u64 = 3;

const USUAL_METER_CPUS: f64 = 0.5;

/// With this share of a CPU, one thread can do no more.
const SATURATED: f64 = 0.95;

#[derive(Debug)]
pub struct Victim {
    pub workload: Arc<Workload>,
    pub verdict: Verdict,
    /// What it lost to the subject.
    pub lost_ns: u64,
}

/// Adds to `kept` whoever has held the subjects back, and whoever they have.
pub fn keep_related(
    kept: &mut HashMap<Key, Arc<Workload>>,
    subjects: Vec<&Row>,
    interval: &Interval,
) {
    let keys: HashSet<_> = subjects.iter().map(|row| &row.workload.key).collect();
    let victims = interval.rows.iter().filter(|row| parties(row).any(|it| keys.contains(&it.key)));
    kept.extend(victims.map(|row| (row.workload.key.clone(), row.workload.clone())));
    let mut rows = subjects;
    for _ in 0..=LONGEST_CHAIN {
        kept.extend(
            rows.iter().flat_map(|row| parties(row)).map(|it| (it.key.clone(), it.clone())),
        );
        let wakers = rows.iter().flat_map(|row| row.details.related(RelationKind::Wakeup));
        let wakers: HashSet<_> = wakers.map(|it| &it.workload.key).collect();
        rows = interval.rows.iter().filter(|row| wakers.contains(&row.workload.key)).collect();
    }
}

/// All that held the subject back, the worst first.
pub fn causes(subject: &Candidate, evidence: &Evidence, intervals: &[Interval]) -> Vec<Cause> {
    with_dependency(evidence, intervals, &subject.members, LONGEST_CHAIN)
}

/// Sleep is no symptom: a server sleeps until its client wakes it, and the client until the server
/// does. So a waker counts only if it was itself held back meanwhile, and not by those in `chain`.
fn with_dependency(
    evidence: &Evidence,
    intervals: &[Interval],
    chain: &BTreeSet<Key>,
    depth: usize,
) -> Vec<Cause> {
    let mut causes = Cause::all(evidence);
    causes.retain(|cause| !is_by_the_meter(cause, evidence, intervals));
    let follow = |(waker, slept_ns): (&Relation, u64)| {
        let mut chain = chain.clone();
        let waker = chain.insert(waker.workload.key.clone()).then_some(&waker.workload)?;
        let of_waker = Evidence::gather(&Candidate::of(waker), intervals);
        let cause = with_dependency(&of_waker, intervals, &chain, depth.checked_sub(1)?)
            .into_iter()
            .next()?;
        let is_circular = cause.culprit.as_ref().is_some_and(|it| chain.contains(&it.key));
        let is_held_back = match cause.verdict {
            Verdict::Unknown => false,
            // A database that waits for its own I/O is at work.
            Verdict::Stall(Resource::Disk) => {
                of_waker.total.usage.or_zero(Field::DiskSelfNs) < cause.lost_ns / 2
            }
            _ => true,
        };
        let lost_ns = slept_ns.min(cause.lost_ns);
        (is_held_back && !is_circular && lost_ns >= slept_ns / 2)
            .then(|| Cause::new(Verdict::Dependency(cause.into()), lost_ns, Some(waker)))
    };
    if let Some(dependency) = wakers(evidence).find_map(follow) {
        // One that has a trouble of its own sleeps on others no more than usual.
        let at = causes
            .iter()
            .position(|it| 4 * it.lost_ns < dependency.lost_ns && evidence.oom_kills() == 0);
        causes.insert(at.unwrap_or(causes.len()), dependency);
    }
    causes
}

/// Whether the neighbour is only cgmeter at its usual work, which a workload that wants little CPU can
/// notice.
pub fn is_by_the_meter(cause: &Cause, evidence: &Evidence, intervals: &[Interval]) -> bool {
    let neighbour =
        cause.culprit.as_ref().filter(|_| matches!(cause.verdict, Verdict::Neighbour { .. }));
    let meter_cpu_ns = neighbour.and_then(|neighbour| cpu_ns_of_the_meter(neighbour, intervals));
    meter_cpu_ns.is_some_and(|ns| evidence.total.share(ns) < USUAL_METER_CPUS)
}

/// cgmeter's CPU time, if it is the workload's busiest process.
fn cpu_ns_of_the_meter(workload: &Arc<Workload>, intervals: &[Interval]) -> Option<u64> {
    let mut meter_ns = 0_u64;
    let mut other_ns = 0_u64;
    for row in intervals.iter().flat_map(|interval| rows_of(&workload.key, interval)) {
        let sums = ProcessSums::of(&row.details.processes).plus(withheld_processes(row));
        let has_meter = sums.meter_cpu_ns != 0;
        let others_ns = if has_meter { sums.beside_meter_cpu_ns } else { row.usage.cpu_ns() };
        meter_ns = meter_ns.saturating_add(sums.meter_cpu_ns);
        other_ns = other_ns.saturating_add(others_ns);
    }
    (meter_ns > other_ns).then_some(meter_ns)
}

pub fn withheld_real_time_share(workload: &Arc<Workload>, intervals: &[Interval]) -> f64 {
    let rows = || intervals.iter().flat_map(|interval| rows_of(&workload.key, interval));
    let real_time_ns: f64 = rows().map(|row| withheld_processes(row).real_time_ns as f64).sum();
    let cpu_ns: f64 = rows().map(|row| row.usage.cpu_ns() as f64).sum();
    real_time_ns / cpu_ns.max(1.0)
}

fn withheld_processes(row: &Row) -> ProcessSums {
    row.details.findings.as_ref().map(|findings| findings.withheld_processes).unwrap_or_default()
}

pub fn busy_waker(evidence: &Evidence, intervals: &[Interval]) -> Option<Arc<Workload>> {
    let is_busy = |it: &&Arc<Workload>| {
        processes(it, intervals)
            .first()
            .is_some_and(|it| evidence.total.share(it.cpu_ns) >= SATURATED)
    };
    wakers(evidence).map(|(waker, _)| &waker.workload).find(is_busy).cloned()
}

pub fn processes(workload: &Arc<Workload>, intervals: &[Interval]) -> Vec<Process> {
    let mut total = Details::default();
    let rows = intervals.iter().flat_map(|interval| rows_of(&workload.key, interval));
    rows.for_each(|row| total.add(&row.details));
    total.processes
}

/// Those among `others` that the subject held back, the worst first.
pub fn victims<'a>(
    subject: &Candidate,
    others: impl Iterator<Item = &'a Arc<Workload>>,
    intervals: &[Interval],
) -> Vec<Victim> {
    let is_subject = |workload: &Workload| subject.members.contains(&workload.key);
    let victim = |workload: &Arc<Workload>| {
        let other = Candidate::of(workload);
        let evidence = Evidence::gather(&other, intervals);
        if evidence.is_of_the_meter() {
            return None;
        }
        causes(&other, &evidence, intervals).into_iter().find_map(
            |Cause { verdict, lost_ns, culprit, .. }| {
                let lost_ns = match verdict {
                    Verdict::Neighbour { .. } => {
                        let rivals = verdict::rivals(&evidence)
                            .into_iter()
                            .filter(|it| is_subject(&it.workload));
                        Some(rivals.map(|it| it.wait_ns).sum()).filter(|ns| *ns > lost_ns / 5)?
                    }
                    _ => culprit.is_some_and(|it| is_subject(&it)).then_some(lost_ns)?,
                };
                Some(Victim { workload: workload.clone(), verdict, lost_ns })
            },
        )
    };
    let others = others.filter(|it| !is_subject(it) && it.path().is_some());
    let mut victims = Vec::from_iter(others.filter_map(victim));
    victims.sort_by_key(|it| (Reverse(it.lost_ns), it.workload.key.clone()));
    victims
}

/// Those that ended much of its sleep, and how much. However many threads slept, it is no more than
/// the whole time.
fn wakers(evidence: &Evidence) -> impl Iterator<Item = (&Relation, u64)> {
    let wakers =
        evidence.total.details.related(RelationKind::Wakeup).filter(|it| it.count >= LEAST_WAKEUPS);
    let slept =
        wakers.map(|it| (it, evidence.beyond_the_look(it.ns).min(evidence.total.span.ns())));
    slept.filter(|(_, ns)| evidence.total.share(*ns) >= LEAST_SLEEP)
}

fn parties(row: &Row) -> impl Iterator<Item = &Arc<Workload>> {
    row.culprits
        .iter()
        .map(|it| &it.workload)
        .chain(row.details.relations.iter().map(|it| &it.workload))
        .chain(row.details.slowdowns().map(|it| &it.workload))
}
