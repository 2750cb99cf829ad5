//! The sentence for a verdict, and for the lack of one.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::{Cause, Diagnosis, Episode, Verdict, Victim};
use cgmeter_model::{Field, Findings, Limit, LimitUnit, Resource, Workload};

use super::Report;
use crate::view::figures::{bytes, count, duration, listed};

/// The most victims to name in a sentence.
const NAMED_VICTIMS: usize = 3;

/// A victim that has lost this share of the time belongs in the sentence.
const NOTABLE_LOSS: f64 = 0.02;

impl Report<'_> {
    pub fn summary(&self) -> String {
        let (Diagnosis { evidence, coverage, .. }, name) = (self.diagnosis, self.name());
        let state = match self.cause() {
            Some(cause) => self.describe(cause),
            None if evidence.active_ns() == 0 => "was asleep throughout".to_owned(),
            None if coverage.measures_stalls => {
                "is not held back by anything that was measured".to_owned()
            }
            None => "has no run-queue contention to speak of".to_owned(),
        };
        match (self.is_aggressor(), self.cause()) {
            (true, None) => {
                format!("{name} holds back {}, and is not held back itself.", self.victims())
            }
            (true, Some(_)) => format!("{name} holds back {}, and {state}.", self.victims()),
            (false, _) => format!("{name} {state}."),
        }
    }

    /// Whether what it does to others is the news. It is not if it has a trouble that others may only
    /// share, or if they lost little. The root cgroup's kernel threads wait behind any busy workload.
    pub(super) fn is_aggressor(&self) -> bool {
        let Diagnosis { victims, evidence, .. } = self.diagnosis;
        let is_harmed = |it: &Victim| {
            !matches!(it.verdict, Verdict::Dependency(_))
                && it.workload.kind != "root"
                && evidence.total.share(it.lost_ns) >= NOTABLE_LOSS
        };
        let is_own_doing = |cause: &Cause| match cause.verdict {
            Verdict::OwnThreads
            | Verdict::Quota
            | Verdict::Stall(Resource::Disk | Resource::Memory) => cause.culprit.is_none(),
            _ => false,
        };
        victims.iter().any(is_harmed) && self.cause().is_none_or(is_own_doing)
    }

    pub(super) fn victims(&self) -> String {
        let victims = &self.diagnosis.victims;
        let mut names =
            Vec::from_iter(victims.iter().take(NAMED_VICTIMS).map(|it| self.title(&it.workload)));
        names.extend(
            (victims.len() > NAMED_VICTIMS)
                .then(|| format!("{} more", victims.len() - NAMED_VICTIMS)),
        );
        listed(names)
    }

    /// What follows the subject's name.
    pub(super) fn describe(&self, cause: &Cause) -> String {
        let (evidence, findings) = (&self.diagnosis.evidence, &self.diagnosis.evidence.findings);
        let how = if evidence.is_starved() { "is starved" } else { "is held back" };
        let culprit = cause.culprit.as_ref().map(|it| self.title(it));
        match (&cause.verdict, culprit) {
            (Verdict::Quota, culprit) => {
                let limit = findings.cpu_limit.as_ref();
                let quota =
                    limit.map_or("a CPU quota".to_owned(), |it| self.whose(it, "CPU quota"));
                format!(
                    "{how} by {quota}{}",
                    culprit.map(|it| format!(", which {it} uses up")).unwrap_or_default()
                )
            }
            (Verdict::OwnThreads, _) => match findings.threads {
                Some(it) => format!(
                    "is held back by its own threads: {} share {}",
                    it.active,
                    cpus(it.allowed_cpus.into())
                ),
                None => "is held back by its own threads, which wait for each other".to_owned(),
            },
            (Verdict::Neighbour { first_share: 0.5.., .. }, Some(culprit)) => {
                format!("{how} by a neighbour, {culprit}")
            }
            (Verdict::Neighbour { .. }, Some(culprit)) => {
                format!("{how} by several neighbours, {culprit} most of all")
            }
            (Verdict::Neighbour { named: 0, .. }, None) => {
                format!("{how} by neighbours that cgmeter does not name")
            }
            (Verdict::Neighbour { .. }, None) => {
                format!("{how} by many neighbours, none of which stands out")
            }
            (Verdict::Unknown, _) => {
                "waits for a CPU, but mostly where the cause cannot be seen".to_owned()
            }
            (Verdict::Stall(resource), culprit) => self.describe_stall(
                *resource,
                culprit,
                if cause.is_guess { "probably " } else { "" },
            ),
            (Verdict::Interference, _) => self.describe_slowdown(cause),
            (Verdict::Dependency(inner), culprit) => {
                format!(
                    "is waiting for {}, which {}",
                    culprit.unwrap_or_default(),
                    self.describe_other(inner)
                )
            }
        }
    }

    fn describe_stall(&self, resource: Resource, culprit: Option<String>, doubt: &str) -> String {
        let findings = &self.diagnosis.evidence.findings;
        let (evidence, usage) = (&self.diagnosis.evidence, &self.diagnosis.evidence.total.usage);
        let is_mostly = |field| usage.or_zero(field) > usage.or_zero(resource.total()) / 2;
        match resource {
            Resource::Disk => {
                let disk = findings
                    .disk
                    .as_ref()
                    .map_or("a disk".to_owned(), |it| format!("the disk {}", it.name));
                match (culprit, &findings.disk_limit) {
                    (Some(culprit), Some(limit)) => format!(
                        "is stalled by {}, used up by {culprit}",
                        self.whose(limit, "I/O limit")
                    ),
                    (None, Some(limit)) => {
                        format!("is stalled by {}", self.whose(limit, "I/O limit"))
                    }
                    (Some(culprit), None) => {
                        format!("is stalled on {disk}, {doubt}kept busy by {culprit}")
                    }
                    _ if is_mostly(Field::DiskSelfNs) => {
                        format!("is stalled on {disk}, by its own I/O")
                    }
                    _ if is_mostly(Field::DiskOthersNs) => {
                        format!("is stalled on {disk}, kept busy by several others")
                    }
                    _ => format!("is stalled on {disk}"),
                }
            }
            Resource::Memory => {
                let what = match evidence.oom_kills() {
                    0 => "is short of memory".to_owned(),
                    1 => "had a process killed for lack of memory".to_owned(),
                    kills => format!("had {kills} processes killed for lack of memory"),
                };
                let limit = findings
                    .memory_limit
                    .as_ref()
                    .map(|it| format!(" at {}", self.whose(it, "limit")));
                let culprit = culprit.map(|it| format!(", {doubt}because {it} holds most of it"));
                format!("{what}{}{}", limit.unwrap_or_default(), culprit.unwrap_or_default())
            }
            Resource::Kernel => {
                let place =
                    findings.stack.first().map(|it| format!(", in {it}")).unwrap_or_default();
                let culprit = culprit.map(|it| format!(", on a file lock that {it} holds"));
                format!("is blocked in the kernel{place}{}", culprit.unwrap_or_default())
            }
            Resource::Interrupts => {
                let what = findings.softirq.as_ref().map(|it| format!(", mostly the {it} softirq"));
                format!(
                    "loses its CPU to interrupts{}{}",
                    what.unwrap_or_default(),
                    on_cpus(findings)
                )
            }
            Resource::Steal => "loses its CPU to the hypervisor".to_owned(),
        }
    }

    /// Such as "It is short of memory, because of etl, and loses 3m."
    pub fn describe_episode(&self, episode: &Episode) -> String {
        let Episode { workload, cause, lost_ns, oom_kills, has_other_culprits, .. } = episode;
        let is_subject = self.diagnosis.subject.members.contains(&workload.key);
        let who = if is_subject { "It".to_owned() } else { self.title(workload) };
        let others =
            if *has_other_culprits && cause.culprit.is_some() { " and others" } else { "" };
        let harm = match oom_kills {
            0 => format!("loses {}", duration(*lost_ns)),
            kills => format!("has {kills} killed"),
        };
        format!("{who} {}{others}, and {harm}.", self.describe_other(cause))
    }

    /// What follows the name of a workload whose evidence is not at hand.
    fn describe_other(&self, cause: &Cause) -> String {
        let Cause { verdict, culprit, is_guess, is_own_io, .. } = cause;
        let culprit = culprit.as_ref().map(|it| self.title(it));
        let state = match verdict {
            Verdict::Dependency(inner) => {
                return format!(
                    "is waiting for {}, which {}",
                    culprit.unwrap_or_default(),
                    self.describe_other(inner)
                );
            }
            Verdict::Interference => "is slowed while it runs",
            Verdict::Quota => "is held back by its CPU quota",
            Verdict::OwnThreads => "is held back by its own threads",
            Verdict::Neighbour { .. } | Verdict::Unknown => "waits for a CPU",
            Verdict::Stall(_) if *is_own_io => "is stalled on a disk by its own I/O",
            Verdict::Stall(Resource::Disk) => "is stalled on a disk",
            Verdict::Stall(Resource::Memory) => "is short of memory",
            Verdict::Stall(Resource::Kernel) => "is blocked in the kernel",
            Verdict::Stall(Resource::Interrupts) => "loses its CPU to interrupts",
            Verdict::Stall(Resource::Steal) => "loses its CPU to the hypervisor",
        };
        let doubt = if *is_guess { "probably " } else { "" };
        format!(
            "{state}{}",
            culprit.map(|it| format!(", {doubt}because of {it}")).unwrap_or_default()
        )
    }

    /// Such as "its own CPU quota of 0.5 CPUs".
    fn whose(&self, limit: &Limit, what: &str) -> String {
        match is_own(limit, &self.diagnosis.subject.workload) {
            true => format!("its own {what} of {}", amount(limit)),
            false => format!("the {what} of {} on {}", amount(limit), limit.cgroup.name()),
        }
    }
}

pub fn is_own(limit: &Limit, workload: &Workload) -> bool {
    workload.path() == Some(&limit.cgroup)
}

pub fn amount(Limit { amount, unit, .. }: &Limit) -> String {
    let whole = *amount as u64;
    match unit {
        LimitUnit::Cpus => cpus(*amount),
        // Limits on memory are written in these units.
        LimitUnit::Bytes => bytesize::ByteSize(whole).display().iec().to_string(),
        LimitUnit::ReadsPerSecond => format!("{} reads a second", count(whole)),
        LimitUnit::WritesPerSecond => format!("{} writes a second", count(whole)),
        LimitUnit::ReadBytesPerSecond => format!("{} read a second", bytes(whole)),
        LimitUnit::WriteBytesPerSecond => format!("{} written a second", bytes(whole)),
    }
}

pub fn cpus(count: f64) -> String {
    if count == 1.0 {
        "1 CPU".to_owned()
    } else {
        format!("{} CPUs", (1000.0 * count).round() / 1000.0)
    }
}

/// Such as " on CPU 3", or nothing.
pub fn on_cpus(Findings { interrupted_cpus: cpus, .. }: &Findings) -> String {
    match cpus.len() {
        0 => String::new(),
        len => format!(" on CPU{} {}", if len == 1 { "" } else { "s" }, format_cpus(cpus)),
    }
}
