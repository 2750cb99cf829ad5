//! The sentence for a verdict, and for the lack of one.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::thresholds::{COSTLY, LEAST_LOSS};
use cgmeter_diagnose::{Cause, Diagnosis, Episode, Verdict};
use cgmeter_model::{CgroupPath, Field, Findings, Limit, LimitUnit, Resource, Workload};

use super::Report;
use super::replies::is_a_slow_reader;
use crate::view::figures::{bytes, count, duration, listed, plural};

/// The most victims to name in a sentence.
const MOST_NAMED_VICTIMS: usize = 3;

/// It follows the time that an all-clear covers.
pub const NO_PAST: &str = ", with no past to compare with";

impl Report<'_> {
    pub fn summary(&self) -> String {
        let Diagnosis { evidence, coverage, .. } = self.diagnosis;
        let name = self.name();
        let is_waiting = !self.unjudged_waits_notes().is_empty();
        let state = match self.cause() {
            Some(cause) => self.describe(cause),
            None if self.may_be_all_in_overflow() => {
                "has no figures of its own: it was asleep, or is summed in `overflow`".to_owned()
            }
            None if evidence.active_ns() == 0 && !is_waiting => "was asleep throughout".to_owned(),
            None if self.diagnosis.crowding.yields => {
                "is healthy: it gives way to other workloads, as it was set up to".to_owned()
            }
            None if evidence.total.share(evidence.total.usage.wait_ns()) >= COSTLY
                && self.diagnosis.crowding.is_confined_needlessly()
                && let Some(pinning) = self.setup_to_blame() =>
            {
                format!("is healthy if it is meant to be pinned: {pinning}")
            }
            None if evidence
                .total
                .share(evidence.total.usage.wait_ns() + evidence.total.usage.stall_ns())
                >= LEAST_LOSS =>
            {
                "is healthy: its waits are those of normal work".to_owned()
            }
            None if coverage.measures_stalls => {
                "is healthy: nothing that was measured held it back".to_owned()
            }
            None => "has no run-queue contention to speak of".to_owned(),
        };
        if let Some(symptom) = self.cause().and_then(|_| self.symptom()) {
            format!("{name} {symptom}. It {state}.")
        } else if !self.is_mainly_a_culprit() {
            format!("{name} {state}.")
        } else if self.cause().is_some() {
            format!("{name} holds back {}, and {state}.", self.victim_names())
        } else {
            format!("{name} holds back {}, and is not held back itself.", self.victim_names())
        }
    }

    /// The whole answer about a healthy workload.
    pub(super) fn all_clear_line(&self) -> String {
        let Diagnosis { evidence, coverage, usual_cpus, .. } = self.diagnosis;
        let summary = self.summary();
        let length = duration(if coverage.is_searched {
            coverage.length_ns
        } else {
            evidence.total.span.ns()
        });
        let past = if usual_cpus.is_some() || coverage.is_searched { "" } else { NO_PAST };
        format!("{} ({length}{past}).", summary.strip_suffix('.').unwrap_or(&summary))
    }

    pub(super) fn may_be_all_in_overflow(&self) -> bool {
        let evidence = &self.diagnosis.evidence;
        evidence.active_ns() == 0 && evidence.maybe_in_overflow_ns != 0
    }

    /// Whether the report should lead with what the subject does to others.
    pub(super) fn is_mainly_a_culprit(&self) -> bool {
        self.first_victim().is_some()
    }

    pub(super) fn victim_names(&self) -> String {
        let victims = &self.diagnosis.victims;
        let named = victims.iter().take(MOST_NAMED_VICTIMS);
        let mut names: Vec<_> = named.map(|victim| self.title(&victim.workload)).collect();
        if victims.len() > MOST_NAMED_VICTIMS {
            names.push(format!("{} more", victims.len() - MOST_NAMED_VICTIMS));
        }
        listed(names)
    }

    /// The words that follow the subject's name in the verdict.
    pub(super) fn describe(&self, cause: &Cause) -> String {
        let evidence = &self.diagnosis.evidence;
        let findings = &evidence.findings;
        let held = if evidence.is_starved() { "is starved" } else { "is held back" };
        match &cause.verdict {
            Verdict::Frozen => self.describe_pause(),
            Verdict::Crash => self.describe_crashes(),
            Verdict::Pids => self.describe_refusals(cause),
            Verdict::Quota => {
                let quota = match &findings.cpu_limit {
                    Some(limit) => self.describe_limit(limit, "CPU quota"),
                    None => "a CPU quota".to_owned(),
                };
                match self.culprit_title(cause) {
                    Some(culprit) => format!("{held} by {quota}, which {culprit} uses up"),
                    None => format!("{held} by {quota}"),
                }
            }
            Verdict::OwnThreads => match findings.threads {
                Some(threads) => format!(
                    "is held back by its own threads: {} share {}",
                    threads.active,
                    cpus(threads.allowed_cpus.into())
                ),
                None => "is held back by its own threads, which wait for each other".to_owned(),
            },
            Verdict::Neighbour { .. } => format!("{held} {}", self.describe_neighbours(cause)),
            Verdict::Unknown => "waits long for a CPU, for no cause that was seen".to_owned(),
            Verdict::Stall(Resource::Disk) => self.describe_disk_stall(cause),
            Verdict::Stall(Resource::Memory) => self.describe_memory_stall(cause),
            Verdict::Stall(Resource::Kernel) => {
                if let Some(file_system) = &findings.file_system {
                    return format!("waits for a {file_system} file system");
                }
                let mut words = "is blocked in the kernel".to_owned();
                if let Some(function) = findings.stack.first() {
                    words += &format!(", in {function}");
                }
                if let Some(culprit) = self.culprit_title(cause) {
                    words += &format!(", on a file lock that {culprit} holds");
                }
                words
            }
            Verdict::Stall(Resource::Interrupts) => {
                let mut words = "loses its CPU to interrupts".to_owned();
                if let Some(softirq) = &findings.softirq {
                    words += &format!(", mostly the {softirq} softirq");
                }
                words + &on_interrupted_cpus(findings)
            }
            Verdict::Stall(Resource::Steal) => "loses its CPU to the hypervisor".to_owned(),
            Verdict::Interference => self.describe_slowdown(cause),
            Verdict::Dependency(_) => self.describe_briefly(cause),
            Verdict::Slow(slow) => self.describe_slow(*slow, cause),
        }
    }

    fn describe_disk_stall(&self, cause: &Cause) -> String {
        let findings = &self.diagnosis.evidence.findings;
        let culprit = self.culprit_title(cause);
        if let Some(limit) = &findings.disk_limit {
            let limit = self.describe_limit(limit, "I/O limit");
            return match culprit {
                Some(culprit) => format!("is stalled by {limit}, used up by {culprit}"),
                None => format!("is stalled by {limit}"),
            };
        }
        if let Some(file_system) = findings.file_system.as_ref().filter(|_| culprit.is_none()) {
            return format!("waits for a {file_system} file system");
        }
        let disk = match &findings.disk {
            Some(disk) => format!("the disk {}", disk.name),
            None => "a disk".to_owned(),
        };
        if let Some(culprit) = culprit {
            format!("is stalled on {disk}, {}kept busy by {culprit}", probably(cause))
        } else if self.is_most_of_disk_stall(Field::DiskSelfNs) {
            format!("is stalled on {disk}, by its own I/O")
        } else if self.is_most_of_disk_stall(Field::DiskOthersNs) {
            format!("is stalled on {disk}, kept busy by several others")
        } else {
            format!("is stalled on {disk}")
        }
    }

    pub(super) fn is_most_of_disk_stall(&self, part: Field) -> bool {
        let usage = &self.diagnosis.evidence.total.usage;
        usage.or_zero(part) > usage.or_zero(Field::DiskStallNs) / 2
    }

    fn describe_memory_stall(&self, cause: &Cause) -> String {
        let evidence = &self.diagnosis.evidence;
        let mut words = match evidence.oom_kills() {
            0 => "is short of memory".to_owned(),
            1 => "had a process killed for lack of memory".to_owned(),
            kills => format!("had {kills} processes killed for lack of memory"),
        };
        if let Some(limit) = &evidence.findings.memory_limit {
            words += &format!(" at {}", self.describe_limit(limit, "limit"));
        }
        if let Some(culprit) = self.culprit_title(cause) {
            words += &format!(", {}because {culprit} holds most of it", probably(cause));
        }
        words
    }

    /// Gives a sentence such as "It is short of memory, because of etl, and its threads lose 3m."
    pub fn describe_episode(&self, episode: &Episode) -> String {
        let Episode { workload, cause, lost_ns, oom_kills, has_other_culprits, .. } = episode;
        let is_subject = self.diagnosis.subject.members.contains(&workload.key);
        let who = if is_subject { "It".to_owned() } else { self.title(workload) };
        let others =
            if *has_other_culprits && cause.culprit.is_some() { " and others" } else { "" };
        let harm = match oom_kills {
            0 if *lost_ns == 0 => {
                return format!("{who} {}{others}.", self.describe_briefly(cause));
            }
            0 if cause.is_of_replies() => {
                format!("the waits for replies come to {}", duration(*lost_ns))
            }
            0 => format!("its threads lose {}", duration(*lost_ns)),
            1 => "has a process killed".to_owned(),
            kills => format!("has {kills} processes killed"),
        };
        format!("{who} {}{others}, and {harm}.", self.describe_briefly(cause))
    }

    /// Like [`Self::describe`], but it uses no evidence, so it suits another workload or time.
    fn describe_briefly(&self, cause: &Cause) -> String {
        let culprit = self.culprit_title(cause);
        let state = match &cause.verdict {
            Verdict::Dependency(inner) => {
                let culprit = culprit.unwrap_or_default();
                if is_a_slow_reader(cause, inner) {
                    return format!(
                        "is waiting for {culprit}, which does not empty its pipe or socket fast enough"
                    );
                }
                return format!("is waiting for {culprit}, which {}", self.describe_briefly(inner));
            }
            Verdict::Slow(slow) => return self.describe_slow_briefly(*slow, cause),
            Verdict::Frozen => "is frozen or stopped",
            Verdict::Crash => "keeps crashing",
            Verdict::Pids => "is refused new tasks",
            Verdict::Interference => "is slowed while it runs",
            Verdict::Quota => "is held back by its CPU quota",
            Verdict::OwnThreads => "is held back by its own threads",
            Verdict::Neighbour { .. } | Verdict::Unknown => "waits for a CPU",
            Verdict::Stall(_) if cause.is_own_io => "is stalled on a disk by its own I/O",
            Verdict::Stall(Resource::Disk) => "is stalled on a disk",
            Verdict::Stall(Resource::Memory) => "is short of memory",
            Verdict::Stall(Resource::Kernel) => "is blocked in the kernel",
            Verdict::Stall(Resource::Interrupts) => "loses its CPU to interrupts",
            Verdict::Stall(Resource::Steal) => "loses its CPU to the hypervisor",
        };
        match culprit {
            Some(culprit) => format!("{state}, {}because of {culprit}", probably(cause)),
            None => state.to_owned(),
        }
    }

    /// Gives words such as "its own CPU quota of 0.5 CPUs".
    pub(super) fn describe_limit(&self, limit: &Limit, noun: &str) -> String {
        if is_own(limit, &self.diagnosis.subject.workload) {
            format!("its own {noun} of {}", amount(limit))
        } else {
            format!("the {noun} of {} on {}", amount(limit), limit.cgroup.name())
        }
    }

    pub(super) fn culprit_title(&self, cause: &Cause) -> Option<String> {
        cause.culprit.as_ref().map(|culprit| self.title(culprit))
    }
}

/// The word that marks a culprit as a guess, or nothing.
pub fn probably(cause: &Cause) -> &'static str {
    if cause.is_guess { "probably " } else { "" }
}

/// Whether a limit is set on the workload's own cgroup, and not on one above it.
pub fn is_own(limit: &Limit, workload: &Workload) -> bool {
    workload.path() == Some(&limit.cgroup)
}

pub fn amount(Limit { amount, unit, .. }: &Limit) -> String {
    let whole = *amount as u64;
    match unit {
        LimitUnit::Cpus => cpus(*amount),
        LimitUnit::Tasks => format!("{whole} tasks"),
        // People write limits on memory in MiB and GiB.
        LimitUnit::Bytes => bytesize::ByteSize(whole).display().iec().to_string(),
        LimitUnit::LatencySeconds => format!("a target of {} ms", amount * 1e3),
        LimitUnit::Percent => format!("{amount}% of the disk's cost model"),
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

/// Gives words such as " on CPU 3", or nothing if the CPUs are not known.
pub fn on_interrupted_cpus(findings: &Findings) -> String {
    let cpus = &findings.interrupted_cpus;
    if cpus.is_empty() {
        return String::new();
    }
    format!(" on CPU{} {}", plural(cpus.len() as u64), format_cpus(cpus))
}

/// The last part of a cgroup's path, if that cgroup is not the workload's own.
pub fn name_unless_own(cgroup: Option<&CgroupPath>, workload: &Workload) -> Option<String> {
    cgroup.filter(|cgroup| workload.path() != Some(cgroup)).map(CgroupPath::name)
}
