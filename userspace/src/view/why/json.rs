//! A verdict for scripts.

use cgmeter_diagnose::{Cause, Diagnosis, Episode, Evidence, Verdict, Victim};
use cgmeter_model::{Findings, Limit, Row, Workload, seconds};
use serde_json::{Value, json};

use super::Report;
use crate::view::figures::{period_json, time};
use crate::view::json::{blame_part, interference, merge, processes, resources, stalls};
use crate::view::replies;

impl Report<'_> {
    pub fn to_json(&self) -> Value {
        let Diagnosis { subject, causes, evidence, victims, coverage, .. } = self.diagnosis;
        let total = &evidence.total;
        let Row { usage, details, .. } = total;
        let blame =
            total.blame(usize::MAX).into_iter().map(|part| blame_part(part, Workload::title));
        let has_stalls = coverage.measures_stalls || usage.stall_ns() != 0;
        let if_measured = |value: Value| if has_stalls { value } else { Value::Null };
        let if_shown = |value| if coverage.is_withheld { Value::Null } else { if_measured(value) };
        let culprit = self.cause().and_then(|cause| cause.culprit.as_ref()).map(|culprit| {
            let busiest = if_shown(processes(self.diagnosis.processes_of(culprit)));
            named(culprit, json!({ "processes": busiest }))
        });
        let victims = victims.iter().map(|Victim { workload, verdict, lost_ns, .. }| {
            named(workload, json!({ "verdict": verdict.name(), "seconds": seconds(*lost_ns) }))
        });
        let causes = causes.iter().zip(&self.diagnosis.advice).map(|(cause, advice)| {
            let mut object = cause_json(cause);
            let next_step = self.step_against(cause, advice);
            merge(
                &mut object,
                json!({ "next_step": next_step, "advice": self.advice_json(advice) }),
            );
            object
        });
        let episodes = self.diagnosis.episodes.iter().map(episode_json);
        let mut report = json!({
            "time": time(evidence.end_unix_ns),
            "interval_s": seconds(total.span.ns()),
            "cgroup": subject.id.starts_with('/').then_some(&subject.id),
            "kind": subject.kind,
            "name": subject.title,
            "verdict": self.cause().map_or("none", |cause| cause.verdict.name()),
            "culprit": culprit,
            "summary": self.summary(),
            "next_step": self.next_step(),
            "advice": self.advice_json(self.advice()),
            "root": self.root_json(),
            "standing": self.diagnosis.usual_cpus.map(|_| self.cause().is_some_and(|cause| cause.is_standing)),
            "usual_cpus": self.diagnosis.usual_cpus,
            "causes": Value::from_iter(causes),
            "victims": Value::from_iter(victims),
            "episodes": coverage.is_searched.then(|| Value::from_iter(episodes)),
            "gaps": self.gaps.map(|gaps| Value::from_iter(gaps.iter().copied().map(period_json))),
            "cpu_s": seconds(usage.cpu_ns()),
            "wait_s": seconds(usage.wait_ns()),
            "waits": usage.wait_count(),
            "wait_p50_s": evidence.wait_quantile_ns(0.5).map(seconds),
            "wait_p99_s": evidence.wait_quantile_ns(0.99).map(seconds),
            "wait_max_s": evidence.longest_wait_ns().map(seconds),
            "wait_coverage": usage.wait_coverage(),
            "blame": Value::from_iter(blame),
            "stalls": if_measured(stalls(total, usize::MAX, Workload::title)),
            "oom_kills": if_measured(evidence.oom_kills().into()),
            "processes": if_shown(processes(&details.processes)),
            "interference": interference(total, Workload::title),
            "evidence": evidence_json(evidence, !coverage.look_gaps.stacks),
            "host_steal_s": evidence.steal_ns.map(seconds),
            "host_interrupt_s": evidence.interrupt_ns.map(seconds),
            "ipc": evidence.ipc,
            "mpki": evidence.mpki,
            "cache_misses": evidence.misses,
            "cache_level": evidence.cache_level,
            "llc_misses": evidence.llc_misses,
            "notes": self.notes(),
        });
        report["replies"] = self.replies_json().into();
        merge(&mut report["evidence"], self.crowding_json());
        merge(&mut report["evidence"], self.states_json());
        if coverage.is_withheld {
            report["evidence"]["stack"] = Value::Null;
        }
        if evidence.has_sources {
            report["resources"] = resources(usage);
        }
        report
    }

    fn replies_json(&self) -> Option<Value> {
        let Diagnosis { evidence, usual_owed, coverage, .. } = self.diagnosis;
        let mut object = replies::to_json(&evidence.total, Workload::title);
        let span_s = seconds(evidence.total.span.ns());
        object["usual_owed_s"] = usual_owed.waiting.map(|waiting| waiting * span_s).into();
        object["usual_reply_s"] = usual_owed.reply_ns.map(|ns| seconds(ns as u64)).into();
        coverage.measures_replies.then_some(object)
    }

    /// Where the chain of causes ends: the verdict there, and the workload that is behind it.
    pub(super) fn root_json(&self) -> Option<Value> {
        let (root, held_back) = self.cause()?.root();
        let workload =
            root.culprit.as_ref().or(held_back).unwrap_or(&self.diagnosis.evidence.most_harmed);
        let members = json!({ "verdict": root.verdict.name(), "peer": root.peer(), "basis": root.basis().name() });
        if root.culprit.is_none()
            && root.awaited.as_ref().is_some_and(|on| on.peer.workload().is_none())
        {
            let mut elsewhere = json!({ "cgroup": null, "name": null });
            merge(&mut elsewhere, members);
            return Some(elsewhere);
        }
        Some(named(workload, members))
    }
}

/// A workload's cgroup and name, followed by the members of `more`.
pub fn named(workload: &Workload, more: Value) -> Value {
    let mut object =
        json!({ "cgroup": workload.path().map(ToString::to_string), "name": workload.title() });
    merge(&mut object, more);
    object
}

fn cause_json(cause: &Cause) -> Value {
    let Cause { verdict, lost_ns, culprit, is_guess, .. } = cause;
    let because = match verdict {
        Verdict::Dependency(inner) => cause_json(inner),
        _ => Value::Null,
    };
    json!({
        "verdict": verdict.name(),
        "seconds": seconds(*lost_ns),
        "culprit": culprit.as_ref().map(|culprit| named(culprit, Value::Null)),
        "peer": cause.peer(),
        "guess": is_guess,
        "basis": cause.basis().name(),
        "because": because,
    })
}

fn episode_json(episode: &Episode) -> Value {
    let Episode { period, workload, cause, lost_ns, oom_kills, has_other_culprits, .. } = episode;
    let mut object = named(workload, period_json(*period));
    merge(&mut object, cause_json(&Cause { lost_ns: *lost_ns, ..cause.clone() }));
    merge(
        &mut object,
        json!({ "other_culprits": has_other_culprits, "oom_kills": oom_kills, "standing": cause.is_standing }),
    );
    object
}

fn limit_json(Limit { cgroup, file, amount, unit, .. }: &Limit) -> Value {
    json!({ "cgroup": cgroup.to_string(), "file": file, "amount": amount, "unit": unit })
}

fn evidence_json(evidence: &Evidence, has_stacks: bool) -> Value {
    let Evidence { findings, looked_ns, bursts_unix_ns, .. } = evidence;
    let Findings { cpu_limit, memory_limit, disk_limit, pids_limit, disk, .. } = findings;
    let limits =
        [cpu_limit, memory_limit, disk_limit, pids_limit].into_iter().flatten().map(limit_json);
    let disk = disk.as_ref().map(|disk| {
        json!({
            "name": disk.name,
            "own_in_flight": disk.own_in_flight,
            "others_in_flight": disk.others_in_flight,
            "unowned_in_flight": disk.unowned_in_flight,
            "request_s": disk.request_ns.map(seconds),
        })
    });
    json!({
        "looked_s": seconds(*looked_ns),
        "bursts": Value::from_iter(bursts_unix_ns.iter().map(|ns| time(*ns))),
        "limits": Value::from_iter(limits),
        "threads": findings.threads,
        "disk": disk,
        "file_system": findings.file_system,
        "refault_share": findings.refault_share,
        "softirq": findings.softirq,
        "interrupted_cpus": findings.interrupted_cpus,
        "stack": findings.stack,
        "blocked_s": (*looked_ns != 0 && has_stacks).then(|| seconds(findings.blocked_ns)),
    })
}
