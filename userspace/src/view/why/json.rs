//! A verdict for scripts.

use cgmeter_diagnose::{Cause, Diagnosis, Episode, Evidence, Verdict, Victim};
use cgmeter_model::{Findings, Limit, Row, Workload, seconds};
use serde_json::{Value, json};

use super::Report;
use crate::view::figures::{period_json, time};
use crate::view::json::{interference, merge, part, processes, resources, stalls};

impl Report<'_> {
    pub fn to_json(&self) -> Value {
        let Diagnosis { subject, causes, evidence, victims, coverage, .. } = self.diagnosis;
        let total @ Row { usage, details, .. } = &evidence.total;
        let blame = total.blame(usize::MAX).into_iter().map(|it| part(it, Workload::title));
        let measured = |value: Value| {
            if coverage.measures_stalls || usage.stall_ns() != 0 { value } else { Value::Null }
        };
        let culprit = self.cause().and_then(|cause| cause.culprit.as_ref());
        let culprit = culprit.map(|it| {
            named(it, json!({ "processes": measured(processes(self.diagnosis.processes_of(it))) }))
        });
        let victims = victims.iter().map(|Victim { workload, verdict, lost_ns }| {
            named(workload, json!({ "verdict": verdict.name(), "seconds": seconds(*lost_ns) }))
        });
        let with_remedy = |it| {
            let mut object = cause(it);
            merge(&mut object, json!({ "next_step": self.step_against(it) }));
            object
        };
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
            "causes": Value::from_iter(causes.iter().map(with_remedy)),
            "victims": Value::from_iter(victims),
            "episodes": coverage.is_searched.then(|| Value::from_iter(self.diagnosis.episodes.iter().map(episode))),
            "gaps": self.gaps.map(|gaps| Value::from_iter(gaps.iter().copied().map(period_json))),
            "cpu_s": seconds(usage.cpu_ns()),
            "wait_s": seconds(usage.wait_ns()),
            "waits": usage.wait_count(),
            "wait_p50_s": evidence.wait_quantile_ns(0.5).map(seconds),
            "wait_p99_s": evidence.wait_quantile_ns(0.99).map(seconds),
            "wait_max_s": evidence.longest_wait_ns().map(seconds),
            "wait_coverage": usage.wait_coverage(),
            "blame": Value::from_iter(blame),
            "stalls": measured(stalls(total, usize::MAX, Workload::title)),
            "oom_kills": measured(evidence.oom_kills().into()),
            "processes": measured(processes(&details.processes)),
            "interference": interference(total, Workload::title),
            "evidence": findings(evidence),
            "host_steal_s": evidence.steal_ns.map(seconds),
            "host_interrupt_s": evidence.interrupt_ns.map(seconds),
            "ipc": evidence.ipc,
            "mpki": evidence.mpki,
            "cache_misses": evidence.misses,
            "cache_level": evidence.cache_level,
            "llc_misses": evidence.llc_misses,
            "notes": self.notes(),
        });
        if evidence.has_sources {
            report["resources"] = resources(usage);
        }
        report
    }
}

fn named(workload: &Workload, more: Value) -> Value {
    let mut object =
        json!({ "cgroup": workload.path().map(ToString::to_string), "name": workload.title() });
    merge(&mut object, more);
    object
}

fn cause(Cause { verdict, lost_ns, culprit, is_guess, .. }: &Cause) -> Value {
    json!({
        "verdict": verdict.name(),
        "seconds": seconds(*lost_ns),
        "culprit": culprit.as_ref().map(|it| named(it, Value::Null)),
        "guess": is_guess,
        "because": if let Verdict::Dependency(inner) = verdict { cause(inner) } else { Value::Null },
    })
}

fn episode(it: &Episode) -> Value {
    let mut episode = named(&it.workload, period_json(it.period));
    merge(&mut episode, cause(&Cause { lost_ns: it.lost_ns, ..it.cause.clone() }));
    merge(
        &mut episode,
        json!({ "other_culprits": it.has_other_culprits, "oom_kills": it.oom_kills }),
    );
    episode
}

fn findings(Evidence { findings, looked_ns, bursts_unix_ns, .. }: &Evidence) -> Value {
    let Findings { cpu_limit, memory_limit, disk_limit, disk, .. } = findings;
    let limit = |Limit { cgroup, file, amount, unit }: &Limit| json!({ "cgroup": cgroup.to_string(), "file": file, "amount": amount, "unit": unit });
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
        "limits": Value::from_iter([cpu_limit, memory_limit, disk_limit].into_iter().flatten().map(limit)),
        "threads": findings.threads,
        "disk": disk,
        "refault_share": findings.refault_share,
        "softirq": findings.softirq,
        "interrupted_cpus": findings.interrupted_cpus,
        "stack": findings.stack,
        "blocked_s": (*looked_ns != 0).then(|| seconds(findings.blocked_ns)),
    })
}
