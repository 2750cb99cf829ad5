//! One workload's report for people: the sentence, the lines of evidence and the next step.

use std::fmt;

use cgmeter_diagnose::{Diagnosis, Evidence, State, Verdict};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Blamed, CacheLevel, Process, RelationKind, Resource};

use super::Report;
use super::words::{amount, cpus, on_cpus};
use crate::view::figures::{self, bar, bytes, count, duration, listed, percent};
use crate::view::times::{self, clock, moment};

/// The most lines of victims, times of bursts, and processes in a line.
const SHOWN: usize = 6;
const SHOWN_PROCESSES: usize = 3;
const SHOWN_EPISODES: usize = 10;

/// A smaller share would be shown as none.
pub(super) const LEAST_SHARE: f64 = 0.005;

/// A heading, and the lines beside it. With no lines it is left out.
type Section = (&'static str, Vec<String>);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", escape_controls(&self.summary()))?;
        self.write_bar(f)?;
        for (heading, lines) in self
            .sections()
            .into_iter()
            .chain([("Episodes", self.episodes(SHOWN_EPISODES)), ("Note", self.notes())])
        {
            for (index, line) in lines.iter().enumerate() {
                let heading = if index == 0 || heading == "Note" { heading } else { "" };
                writeln!(f, "  {heading:<10}  {}", escape_controls(line))?;
            }
        }
        writeln!(f, "\nNext: {}", escape_controls(&self.next_step()))
    }
}

impl Report<'_> {
    pub fn sections(&self) -> Vec<Section> {
        [self.parties(), self.findings(), self.figures(), self.host_and_counters()].concat()
    }

    /// The worst, in the order of time.
    pub fn episodes(&self, most: usize) -> Vec<String> {
        let all = &self.diagnosis.episodes;
        let mut shown = Vec::from_iter(all.iter().take(most));
        shown.sort_by_key(|episode| episode.period.start_unix_ns);
        let lines = shown
            .into_iter()
            .map(|it| format!("{}: {}", times::period(it.period), self.describe_episode(it)));
        lines
            .chain((all.len() > most).then(|| format!("and {} milder ones", all.len() - most)))
            .collect()
    }

    fn parties(&self) -> Vec<Section> {
        let Diagnosis { subject, causes, evidence, victims, coverage, .. } = self.diagnosis;
        let worst = coverage
            .is_searched
            .then(|| format!(", the worst of {}", duration(coverage.length_ns)));
        let (length, end) = (duration(evidence.total.span.ns()), moment(evidence.end_unix_ns));
        let culprit =
            self.cause().and_then(|cause| Some((cause.culprit.as_ref()?, cause.is_guess)));
        let culprit = culprit.into_iter().flat_map(|(it, is_guess)| {
            let id = it.id() + if is_guess { " (a guess)" } else { "" };
            [id].into_iter().chain(self.processes(self.diagnosis.processes_of(it)))
        });
        let also = causes.iter().skip(1).flat_map(|it| {
            [format!("It {} ({}).", self.describe(it), duration(it.lost_ns)), self.step_against(it)]
        });
        let victim_lines = victims.iter().take(SHOWN).map(|it| {
            format!(
                "{} lost {} ({})",
                self.title(&it.workload),
                duration(it.lost_ns),
                it.verdict.name()
            )
        });
        let more = (victims.len() > SHOWN).then(|| format!("and {} more", victims.len() - SHOWN));
        let mut sections = vec![
            (
                "Workload",
                [subject.id.clone()]
                    .into_iter()
                    .chain(self.processes(&evidence.total.details.processes))
                    .collect(),
            ),
            ("Measured", vec![format!("{length} up to {end}{}", worst.unwrap_or_default())]),
            ("Culprit", culprit.collect()),
            ("Also", also.collect()),
            ("Victims", victim_lines.chain(more).collect()),
        ];
        // Next to an all-clear, the shares of next to nothing would only mislead.
        if causes.iter().any(|it| {
            !matches!(
                it.verdict,
                Verdict::Stall(_) | Verdict::Dependency(_) | Verdict::Interference
            )
        }) {
            sections.push(("Behind", self.shares(evidence.total.blame(self.culprits))));
        }
        for (heading, resource) in [("Disk", Resource::Disk), ("Memory", Resource::Memory)] {
            if causes.iter().any(|it| matches!(it.verdict, Verdict::Stall(it) if it == resource)) {
                sections.push((
                    heading,
                    self.shares(evidence.total.stall_blame(resource, self.culprits)),
                ));
            }
        }
        sections
    }

    /// The lines add up to the whole, as the last has all that is too small for one of its own.
    fn shares(&self, parts: Vec<(Blamed<'_>, u64)>) -> Vec<String> {
        let all_ns = parts.iter().map(|(_, ns)| ns).sum::<u64>() as f64;
        let label = |blamed| {
            if let Blamed::Culprit(it) = blamed { self.title(it) } else { figures::blamed(blamed) }
        };
        let mut shares =
            Vec::from_iter(parts.into_iter().map(|(it, ns)| (label(it), ns as f64 / all_ns)));
        let rest: f64 =
            shares.extract_if(.., |(_, share)| *share < LEAST_SHARE).map(|it| it.1).sum();
        shares.extend((rest >= LEAST_SHARE).then(|| ("(the rest)".to_owned(), rest)));
        shares
            .into_iter()
            .map(|(label, share)| format!("{:>4} {} {label}", percent(share), bar(share, 20)))
            .collect()
    }

    fn processes(&self, processes: &[Process]) -> Option<String> {
        let describe = |Process { pid, comm, cpu_ns, real_time_ns, .. }: &Process| {
            let policy = if *real_time_ns > cpu_ns / 2 { ", real-time" } else { "" };
            let pid = pid.map_or("exited".to_owned(), |pid| format!("pid {pid}"));
            format!(
                "{comm} ({pid}{policy}, {:.2} CPUs)",
                self.diagnosis.evidence.total.share(*cpu_ns)
            )
        };
        let described = Vec::from_iter(processes.iter().take(SHOWN_PROCESSES).map(describe));
        (!described.is_empty()).then(|| described.join(", "))
    }

    fn findings(&self) -> Vec<Section> {
        let Diagnosis { evidence: evidence @ Evidence { findings, total, .. }, causes, .. } =
            self.diagnosis;
        if causes.is_empty() {
            return Vec::new();
        }
        let has = |name| causes.iter().any(|cause| cause.verdict.name() == name);
        let limits = [
            ("quota", &findings.cpu_limit),
            ("memory", &findings.memory_limit),
            ("disk", &findings.disk_limit),
        ];
        let limits =
            limits.into_iter().filter_map(|(name, limit)| limit.as_ref().filter(|_| has(name)));
        let threads = findings.threads.filter(|_| has("own_threads")).map(|it| {
            let runnable = total.share(total.usage.cpu_ns() + evidence.time_in(State::Waiting));
            format!(
                "{runnable:.1} of {} were runnable on average, and may use {}",
                it.active,
                cpus(it.allowed_cpus.into())
            )
        });
        let disk = findings.disk.as_ref().filter(|_| has("disk")).map(|it| {
            let each = it
                .request_ns
                .map(|ns| format!(", taking {} each", duration(ns)))
                .unwrap_or_default();
            format!(
                "{} had {:.1} of its requests in flight{each}, {:.1} of others' and {:.1} of the kernel's",
                it.name, it.own_in_flight, it.others_in_flight, it.unowned_in_flight
            )
        });
        let refaults = findings.refault_share.map(|it| {
            format!("{} of its disk traffic read back pages that had been evicted", percent(it))
        });
        let held =
            findings.culprit_memory_bytes.map(|it| format!("the culprit holds {}", bytes(it)));
        let softirq = findings
            .softirq
            .as_ref()
            .filter(|_| has("interrupts"))
            .map(|it| format!("{it}{}", on_cpus(findings)));
        let stack =
            (has("blocked") && !findings.stack.is_empty()).then(|| findings.stack.join(" < "));
        let wakers =
            total.details.related(RelationKind::Wakeup).filter(|_| has("dependency")).map(|it| {
                format!(
                    "{}: {} times, after {} of sleep in all",
                    self.title(&it.workload),
                    count(it.count),
                    duration(it.ns)
                )
            });
        let bursts =
            Vec::from_iter(evidence.bursts_unix_ns.iter().take(SHOWN).map(|ns| clock(*ns)));
        let later = if evidence.bursts_unix_ns.len() > SHOWN { ", and more later" } else { "" };
        vec![
            ("Limit", limits.map(|it| format!("{}: {}", amount(it), self.setting(it))).collect()),
            ("Slowed", self.slowdown_lines()),
            ("Threads", Vec::from_iter(threads)),
            ("Requests", Vec::from_iter(disk)),
            ("Pages", refaults.into_iter().chain(held).filter(|_| has("memory")).collect()),
            ("Softirq", Vec::from_iter(softirq)),
            ("Stack", Vec::from_iter(stack)),
            ("Woken by", wakers.collect()),
            (
                "Bursts",
                Vec::from_iter(
                    (!bursts.is_empty()).then(|| format!("at {}{later}", listed(bursts))),
                ),
            ),
        ]
    }

    fn figures(&self) -> Vec<Section> {
        let evidence @ Evidence { total, .. } = &self.diagnosis.evidence;
        let (cpu_ns, wait_ns) = (total.usage.cpu_ns(), total.usage.wait_ns());
        let lengths = [
            ("median", evidence.wait_quantile_ns(0.5)),
            ("p99", evidence.wait_quantile_ns(0.99)),
            ("longest", evidence.longest_wait_ns()),
        ];
        // A quantile is the middle of its bucket, which the longest wait may not reach.
        let most_ns = evidence.longest_wait_ns().unwrap_or(u64::MAX);
        let lengths = lengths
            .into_iter()
            .filter_map(|(name, ns)| Some(format!(", {name} {}", duration(ns?.min(most_ns)))));
        let waits = match total.usage.wait_count() {
            0 => format!("{} for a CPU, and waits still", duration(wait_ns)),
            waits => format!(
                "{} for a CPU, in {} waits{}",
                duration(wait_ns),
                count(waits),
                String::from_iter(lengths)
            ),
        };
        vec![
            (
                "Ran",
                vec![format!(
                    "{}, on {:.2} CPUs on average",
                    duration(cpu_ns),
                    total.share(cpu_ns)
                )],
            ),
            ("Waited", Vec::from_iter((wait_ns != 0).then_some(waits))),
            (
                "Resources",
                figures::resources(&total.usage).chunks(3).map(|line| line.join(", ")).collect(),
            ),
        ]
    }

    fn host_and_counters(&self) -> Vec<Section> {
        let Evidence {
            steal_ns,
            interrupt_ns,
            capacity_ns,
            ipc,
            mpki,
            misses,
            cache_level,
            llc_misses,
            ..
        } = self.diagnosis.evidence;
        let of_host = |ns| percent(ns as f64 / capacity_ns as f64);
        let host = steal_ns.zip(interrupt_ns).map(|it| {
            format!("{} steal, {} interrupts, over all CPUs", of_host(it.0), of_host(it.1))
        });
        let level = cache_level.map_or("cache", Into::into);
        let llc_misses =
            llc_misses.filter(|_| cache_level != Some(CacheLevel::Llc) || misses.is_none());
        let counters = [
            ipc.map(|ipc| format!("IPC {ipc:.2}")),
            misses.map(|misses| format!("{} {level} misses", count(misses))),
            mpki.map(|mpki| format!("{mpki:.2} per thousand instructions")),
            llc_misses.map(|misses| format!("{} LLC misses", count(misses))),
        ];
        let counters = counters.into_iter().flatten().reduce(|all, more| all + ", " + &more);
        vec![("Host", Vec::from_iter(host)), ("Counters", Vec::from_iter(counters))]
    }
}
