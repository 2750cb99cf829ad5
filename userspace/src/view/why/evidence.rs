//! One workload's report for people: the sentence, the lines of evidence and the next step.

use std::fmt;

use cgmeter_diagnose::{Cause, Diagnosis, Evidence, Slow, Verdict};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Blamed, CacheLevel, Process, Resource};

use super::Report;
use crate::view::figures::{self, bar, count, duration, percent, quantile_in_words};
use crate::view::resources;
use crate::view::times::{self, moment};

// These limits keep the text to about one screen.
const MOST_VICTIMS: usize = 6;
const MOST_PROCESSES_IN_LINE: usize = 3;
const MOST_EPISODES: usize = 10;
const RESOURCES_IN_LINE: usize = 3;

const SHARE_BAR_WIDTH: usize = 20;

/// A smaller share would round to 0%, so it is not listed.
pub(super) const LEAST_SHARE: f64 = 0.005;

/// A heading, and the lines beside it. A section with no lines is left out.
pub(super) type Section = (&'static str, Vec<String>);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", escape_controls(&self.summary()))?;
        // The bar is of its time awake, which says nothing of a workload that is slow while it sleeps.
        let is_slow_asleep = self.cause().is_some_and(|cause| {
            cause.is_of_replies() && !matches!(cause.verdict, Verdict::Slow(Slow::Saturated))
        });
        if !is_slow_asleep {
            self.write_bar(f)?;
        }
        let mut sections = self.sections();
        sections.push(("Episodes", self.episodes(MOST_EPISODES)));
        for note in self.notes() {
            sections.push(("Note", vec![note]));
        }
        for (heading, lines) in sections {
            for (index, line) in lines.iter().enumerate() {
                let heading = if index == 0 { heading } else { "" };
                writeln!(f, "  {heading:<10}  {}", escape_controls(line))?;
            }
        }
        writeln!(f, "\nNext: {}", escape_controls(&self.next_step()))
    }
}

impl Report<'_> {
    pub fn sections(&self) -> Vec<Section> {
        let evidence = &self.diagnosis.evidence;
        let mut sections = vec![
            ("Workload", self.subject_lines()),
            ("Measured", vec![self.measured_line()]),
            ("Waits for", self.chain_lines()),
            ("Culprit", self.culprit_lines()),
            ("Also", self.lesser_cause_lines()),
            ("Victims", self.victim_lines()),
        ];
        sections.extend(self.reply_sections());
        sections.extend(self.blame_sections());
        sections.extend(self.finding_sections());
        sections.extend([
            ("Ran", vec![ran_line(self.diagnosis)]),
            ("Waited", Vec::from_iter(waited_line(evidence))),
            ("Resources", resource_lines(evidence)),
            ("Host", Vec::from_iter(host_line(evidence))),
            ("Counters", Vec::from_iter(counters_line(evidence))),
        ]);
        sections
    }

    /// One line for each of the worst episodes, in the order of time.
    pub fn episodes(&self, most: usize) -> Vec<String> {
        let all = &self.diagnosis.episodes;
        let mut worst: Vec<_> = all.iter().take(most).collect();
        worst.sort_by_key(|episode| episode.period.start_unix_ns);
        let mut lines = Vec::new();
        for episode in worst {
            let period = times::period(episode.period);
            lines.push(format!("{period}: {}", self.describe_episode(episode)));
        }
        if all.len() > most {
            lines.push(format!("and {} milder ones", all.len() - most));
        }
        lines
    }

    fn subject_lines(&self) -> Vec<String> {
        let Diagnosis { subject, evidence, .. } = self.diagnosis;
        let mut lines = vec![subject.id.clone()];
        lines.extend(self.processes_line(&evidence.total.details.processes));
        lines
    }

    fn measured_line(&self) -> String {
        let Diagnosis { evidence, coverage, .. } = self.diagnosis;
        let length = duration(evidence.total.span.ns());
        let mut line = format!("{length} up to {}", moment(evidence.end_unix_ns));
        if coverage.is_searched {
            line += &format!(", the worst of {}", duration(coverage.length_ns));
        }
        if self.cause().is_some_and(|cause| cause.is_standing) {
            line += "; it is usually like this";
        }
        line
    }

    /// In a chain, the culprit is that of its end. Those that only pass the delay on are listed apart.
    fn culprit_lines(&self) -> Vec<String> {
        if let Some(root) = self.root() {
            return root.culprit_lines();
        }
        let mut lines = Vec::new();
        if let Some(cause) = self.cause()
            && let Some(culprit) = &cause.culprit
        {
            lines.push(culprit.id() + if cause.is_guess { " (a guess)" } else { "" });
            lines.extend(self.processes_line(self.diagnosis.processes_of(culprit)));
        }
        lines
    }

    fn chain_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut cause = self.cause();
        while let Some(
            step @ Cause { verdict: Verdict::Dependency(inner), culprit: Some(callee), .. },
        ) = cause
        {
            lines.push(format!("{} ({})", callee.id(), step.basis().name()));
            cause = Some(inner);
        }
        lines.extend(self.root().map(|root| root.summary()));
        lines
    }

    /// The causes after the first. Only the first has a step in the text, as two steps may conflict.
    fn lesser_cause_lines(&self) -> Vec<String> {
        let line = |cause: &Cause| match cause.lost_ns {
            ns if ns == 0 || cause.is_of_replies() => format!("It {}.", self.describe(cause)),
            ns => {
                format!("It {}. Its threads lost {} to that.", self.describe(cause), duration(ns))
            }
        };
        self.diagnosis.causes.iter().skip(1).map(line).collect()
    }

    fn victim_lines(&self) -> Vec<String> {
        let victims = &self.diagnosis.victims;
        let mut lines = Vec::new();
        for victim in victims.iter().take(MOST_VICTIMS) {
            let name = self.title(&victim.workload);
            let lost = duration(victim.lost_ns);
            let verdict = victim.verdict.name();
            lines.push(match victim.verdict {
                Verdict::Dependency(_) | Verdict::Slow(_) => {
                    format!("{name} waited {lost} for replies ({verdict})")
                }
                _ => format!("the threads of {name} lost {lost} ({verdict})"),
            });
        }
        if victims.len() > MOST_VICTIMS {
            lines.push(format!("and {} more", victims.len() - MOST_VICTIMS));
        }
        lines
    }

    /// A wait or a stall is split by blame only if it is among the causes. The shares of a
    /// negligible one would mislead.
    fn blame_sections(&self) -> Vec<Section> {
        let Diagnosis { causes, evidence, .. } = self.diagnosis;
        let mut sections = Vec::new();
        let waits_for_a_cpu = causes.iter().any(|cause| {
            matches!(
                cause.verdict,
                Verdict::Quota | Verdict::OwnThreads | Verdict::Neighbour { .. } | Verdict::Unknown
            )
        });
        if waits_for_a_cpu {
            sections.push(("Behind", self.share_lines(evidence.total.blame(self.most_culprits))));
        }
        for (heading, resource) in [("Disk", Resource::Disk), ("Memory", Resource::Memory)] {
            // A kill takes no time that could be shared out.
            if self.is_stalled_on(resource) && evidence.total.usage.or_zero(resource.total()) != 0 {
                let parts = evidence.total.stall_blame(resource, self.most_culprits);
                sections.push((heading, self.share_lines(parts)));
            }
        }
        sections
    }

    pub(super) fn is_stalled_on(&self, resource: Resource) -> bool {
        self.has_cause(|verdict| matches!(verdict, Verdict::Stall(stalled) if *stalled == resource))
    }

    pub(super) fn has_cause(&self, is_wanted: impl Fn(&Verdict) -> bool) -> bool {
        self.diagnosis.causes.iter().any(|cause| is_wanted(&cause.verdict))
    }

    /// The lines add up to the whole, as the last one sums the parts that are too small to list.
    fn share_lines(&self, parts: Vec<(Blamed<'_>, u64)>) -> Vec<String> {
        let total_ns: u64 = parts.iter().map(|(_, ns)| ns).sum();
        let line = |share: f64, label: &str| {
            format!("{:>4} {} {label}", percent(share), bar(share, SHARE_BAR_WIDTH))
        };
        let mut lines = Vec::new();
        let mut rest_share = 0.0;
        for (blamed, ns) in parts {
            let share = ns as f64 / total_ns as f64;
            if share < LEAST_SHARE {
                rest_share += share;
            } else if let Blamed::Culprit(culprit) = blamed {
                lines.push(line(share, &self.title(culprit)));
            } else {
                lines.push(line(share, &figures::blamed(blamed)));
            }
        }
        if rest_share >= LEAST_SHARE {
            lines.push(line(rest_share, "(the rest)"));
        }
        lines
    }

    fn processes_line(&self, processes: &[Process]) -> Option<String> {
        let describe = |Process { pid, comm, cpu_ns, real_time_ns, .. }: &Process| {
            let is_mostly_real_time = *real_time_ns > cpu_ns / 2;
            let policy = if is_mostly_real_time { ", real-time" } else { "" };
            let pid = pid.map_or("exited".to_owned(), |pid| format!("pid {pid}"));
            let cpus = self.diagnosis.evidence.total.share(*cpu_ns);
            format!("{comm} ({pid}{policy}, {cpus:.2} CPUs)")
        };
        comma_separated(processes.iter().take(MOST_PROCESSES_IN_LINE).map(describe).collect())
    }
}

fn ran_line(Diagnosis { evidence, usual_cpus, .. }: &Diagnosis) -> String {
    let ran = duration(evidence.total.usage.cpu_ns());
    let usual =
        usual_cpus.map(|cpus| format!(", where it usually uses {cpus:.2}")).unwrap_or_default();
    format!("{ran}, on {:.2} CPUs on average{usual}", evidence.cpus())
}

fn waited_line(evidence: &Evidence) -> Option<String> {
    let usage = &evidence.total.usage;
    if usage.wait_ns() == 0 {
        return None;
    }
    let waited = duration(usage.wait_ns());
    if usage.wait_count() == 0 {
        return Some(format!("{waited} for a CPU, and is still waiting"));
    }
    let mut line = format!("{waited} for a CPU, in {} waits", count(usage.wait_count()));
    let longest_ns = evidence.longest_wait_ns();
    for (name, rank) in [("median", 0.5), ("p99", 0.99)] {
        if let Some(length_ns) = evidence.wait_quantile_ns(rank) {
            // A quantile is the middle of its bucket, which the longest wait may not reach.
            let length_ns = length_ns.min(longest_ns.unwrap_or(u64::MAX));
            line += &format!(", {name} {}", quantile_in_words(length_ns));
        }
    }
    let exact_longest = evidence.total.details.longest_wait_ns.map(duration);
    if let Some(longest) = exact_longest.or(longest_ns.map(quantile_in_words)) {
        line += &format!(", longest {longest}");
    }
    Some(line)
}

fn resource_lines(evidence: &Evidence) -> Vec<String> {
    let phrases = resources::phrases(&evidence.total, evidence.member_count);
    phrases.chunks(RESOURCES_IN_LINE).map(|line| line.join(", ")).collect()
}

fn host_line(evidence: &Evidence) -> Option<String> {
    let of_host = |ns: u64| percent(ns as f64 / evidence.capacity_ns as f64);
    let steal = of_host(evidence.steal_ns?);
    let interrupts = of_host(evidence.interrupt_ns?);
    Some(format!("{steal} steal, {interrupts} interrupts, over all CPUs"))
}

fn counters_line(evidence: &Evidence) -> Option<String> {
    let Evidence { ipc, mpki, misses, cache_level, llc_misses, .. } = *evidence;
    let mut parts = Vec::new();
    if let Some(ipc) = ipc {
        parts.push(format!("IPC {ipc:.2}"));
    }
    if let Some(misses) = misses {
        let level = cache_level.map_or("cache", Into::into);
        parts.push(format!("{} {level} misses", count(misses)));
    }
    if let Some(mpki) = mpki {
        parts.push(format!("{mpki:.2} per thousand instructions"));
    }
    let has_shown_llc = misses.is_some() && cache_level == Some(CacheLevel::Llc);
    if let Some(llc_misses) = llc_misses
        && !has_shown_llc
    {
        parts.push(format!("{} LLC misses", count(llc_misses)));
    }
    comma_separated(parts)
}

fn comma_separated(parts: Vec<String>) -> Option<String> {
    if parts.is_empty() { None } else { Some(parts.join(", ")) }
}
