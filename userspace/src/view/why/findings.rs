//! The lines of a report that back up its causes: limits, disk queues, stacks and the like.

use cgmeter_diagnose::thresholds::LEAST_LOSS;
use cgmeter_diagnose::{Cause, Diagnosis, Slow, State, Verdict};
use cgmeter_model::{RelationKind, Resource};

use super::evidence::Section;
use super::settings::setting_of;
use super::words::{amount, cpus, on_interrupted_cpus};
use super::{Report, state_words};
use crate::view::figures::{bytes, count, duration, listed, percent};
use crate::view::times::clock;

/// The most bursts whose times fit in a line.
const MOST_BURSTS: usize = 6;

impl Report<'_> {
    /// A finding is shown only if it bears on one of the causes.
    pub(super) fn finding_sections(&self) -> Vec<Section> {
        let mut sections = Vec::new();
        if self.cause().is_none() {
            return sections;
        }
        let findings = &self.diagnosis.evidence.findings;
        sections.push(("Limit", self.limit_lines()));
        sections.push(("CPUs", self.cpu_lines()));
        sections.push(("Deaths", self.death_lines()));
        sections.push(("Ruled out", self.ruled_out_lines()));
        sections.push(("Slowed", self.slowdown_lines()));
        if self.has_cause(|verdict| matches!(verdict, Verdict::OwnThreads)) {
            sections.push(("Threads", Vec::from_iter(self.threads_line())));
        }
        if self.is_stalled_on(Resource::Disk) {
            sections.push(("Requests", self.request_lines()));
        }
        if self.is_stalled_on(Resource::Memory) {
            sections.push(("Pages", self.page_lines()));
        }
        if self.is_stalled_on(Resource::Interrupts)
            && let Some(softirq) = &findings.softirq
        {
            sections.push(("Softirq", vec![format!("{softirq}{}", on_interrupted_cpus(findings))]));
        }
        if self.is_stalled_on(Resource::Kernel) && !findings.stack.is_empty() {
            sections.push(("Stack", vec![findings.stack.join(" < ")]));
        }
        let is_by_wakeups = |cause: &Cause| {
            matches!(cause.verdict, Verdict::Dependency(_)) && !cause.is_of_replies()
        };
        if self.diagnosis.causes.iter().any(is_by_wakeups) {
            sections.push(("Woken by", self.waker_lines()));
        }
        sections.push(("Bursts", Vec::from_iter(self.bursts_line())));
        sections
    }

    /// For a workload that is slow for no cause that was seen, what does not account for that.
    fn ruled_out_lines(&self) -> Vec<String> {
        let Diagnosis { evidence, crowding, causes, .. } = self.diagnosis;
        let mut lines = match causes.first().map(|cause| &cause.verdict) {
            Some(Verdict::Unknown) => Vec::new(),
            Some(Verdict::Slow(Slow::Unexplained)) => Vec::from_iter(self.ruled_out_peers()),
            _ => return Vec::new(),
        };
        if let Some(share) = crowding.busy_share.filter(|_| !crowding.is_full()) {
            lines.push(format!("full CPUs: those that it may use were {} busy", percent(share)));
        }
        let mut states = vec![State::Throttled];
        if self.diagnosis.coverage.measures_stalls {
            states.extend(
                [Resource::Disk, Resource::Memory, Resource::Interrupts].map(State::Stalled),
            );
        }
        for state in states {
            let ns = evidence.time_in(state);
            if evidence.total.share(ns) < LEAST_LOSS {
                lines.push(format!("being {}: {}", state_words(state), duration(ns)));
            }
        }
        lines
    }

    fn limit_lines(&self) -> Vec<String> {
        let findings = &self.diagnosis.evidence.findings;
        let mut lines = Vec::new();
        for (is_a_cause, limit) in [
            (self.has_cause(|verdict| matches!(verdict, Verdict::Quota)), &findings.cpu_limit),
            (self.is_stalled_on(Resource::Memory), &findings.memory_limit),
            (self.is_stalled_on(Resource::Disk), &findings.disk_limit),
            (self.has_cause(|verdict| matches!(verdict, Verdict::Pids)), &findings.pids_limit),
        ] {
            if is_a_cause && let Some(limit) = limit {
                lines.push(format!(
                    "{}: {}",
                    amount(limit),
                    setting_of(limit, &self.diagnosis.subject.workload)
                ));
            }
        }
        lines
    }

    fn threads_line(&self) -> Option<String> {
        let evidence = &self.diagnosis.evidence;
        let threads = evidence.findings.threads?;
        let runnable_ns = evidence.total.usage.cpu_ns() + evidence.time_in(State::Waiting);
        Some(format!(
            "On average {:.1} of its {} active threads were runnable. They may use {}.",
            evidence.total.share(runnable_ns),
            threads.active,
            cpus(threads.allowed_cpus.into())
        ))
    }

    fn request_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let Some(disk) = &self.diagnosis.evidence.findings.disk else { return lines };
        let name = &disk.name;
        if let Some(request_ns) = disk.request_ns {
            lines.push(format!("Its requests to {name} took {} on average.", duration(request_ns)));
        }
        let stall_ns = self.diagnosis.evidence.figures().disk_stall_ns;
        if let Some((now_ns, usual_ns)) = stall_ns.zip(self.diagnosis.usual_disk_stall_ns) {
            let [now, usual] = [now_ns as u64, usual_ns as u64].map(duration);
            lines.push(format!("Each stall took {now}, where it usually takes {usual}."));
        }
        lines.push(format!(
            "The average queue on {name} held {:.1} requests from this workload, {:.1} from others \
             and {:.1} with no known owner.",
            disk.own_in_flight, disk.others_in_flight, disk.unowned_in_flight
        ));
        lines
    }

    fn page_lines(&self) -> Vec<String> {
        let findings = &self.diagnosis.evidence.findings;
        let mut lines = Vec::new();
        if let Some(share) = findings.refault_share {
            let share = percent(share);
            lines
                .push(format!("{share} of its disk traffic read back pages that had been evicted"));
        }
        if let Some(held_bytes) = findings.culprit_memory_bytes {
            lines.push(format!("the culprit holds {}", bytes(held_bytes)));
        }
        lines
    }

    fn waker_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for wakeups in self.diagnosis.evidence.total.details.related(RelationKind::Wakeup) {
            lines.push(format!(
                "{}: {} times, after {} of sleep in all",
                self.title(&wakeups.workload),
                count(wakeups.count),
                duration(wakeups.ns)
            ));
        }
        lines
    }

    fn bursts_line(&self) -> Option<String> {
        let starts = &self.diagnosis.evidence.bursts_unix_ns;
        // They are bursts of waits for a CPU, and of stalls.
        if starts.is_empty() || self.cause().is_some_and(Cause::is_of_replies) {
            return None;
        }
        let times = starts.iter().take(MOST_BURSTS).map(|unix_ns| clock(*unix_ns)).collect();
        let later = if starts.len() > MOST_BURSTS { ", and more later" } else { "" };
        Some(format!("at {}{later}", listed(times)))
    }
}
