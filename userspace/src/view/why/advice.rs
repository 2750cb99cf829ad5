//! The next step for each verdict.

use cgmeter_diagnose::{Cause, Diagnosis, State, Verdict};
use cgmeter_model::{Field, Limit, Process, Resource, Workload};

use super::Report;
use super::settings::{CPU_LIMIT, MEMORY_LIMIT, Settings};
use super::words::on_interrupted_cpus;
use crate::view::figures::{listed, percent};

/// Steal or interrupts above this share of the host are worth looking into.
const NOTABLE_HOST_SHARE: f64 = 0.05;

/// Real-time processes get advice of their own once they have this share of a neighbour's CPU time.
const SOME_REAL_TIME_SHARE: f64 = 0.1;

/// Above this share, a quota would restrain too little of the neighbour to be worth advising.
const ONLY_REAL_TIME_SHARE: f64 = 1.0 - SOME_REAL_TIME_SHARE;

/// How many of the root cgroup's busiest processes to name.
const MOST_ROOT_PROCESSES: usize = 2;

impl Report<'_> {
    pub fn next_step(&self) -> String {
        if self.is_mainly_a_culprit() {
            let remedy = self.remedy_for_victims().unwrap_or_default();
            format!("To relieve {}: {remedy}.", self.victim_names())
        } else if let Some(cause) = self.cause() {
            self.step_against(cause)
        } else if self.may_be_all_in_overflow() {
            "Measure with a larger --max-workloads.".to_owned()
        } else {
            self.step_after_all_clear()
        }
    }

    pub(super) fn step_against(&self, cause: &Cause) -> String {
        let remedy = match &cause.culprit {
            Some(culprit) => self.remedy_with_culprit(cause, culprit),
            None => self.remedy_without_culprit(&cause.verdict),
        };
        capitalised(&remedy) + "."
    }

    /// How to restrain the subject, going by the verdict of its first direct victim.
    fn remedy_for_victims(&self) -> Option<String> {
        let Diagnosis { subject, evidence, victims, .. } = self.diagnosis;
        let victim =
            victims.iter().find(|victim| !matches!(victim.verdict, Verdict::Dependency(_)))?;
        let name = self.name();
        let usual = self.restrain(&subject.workload, &name, &victim.verdict);
        let processes = &evidence.total.details.processes;
        let withheld_share = evidence.withheld_real_time_share();
        Some(allowing_for_real_time(usual, &victim.verdict, &name, processes, withheld_share))
    }

    fn remedy_with_culprit(&self, cause: &Cause, culprit: &Workload) -> String {
        let verdict = &cause.verdict;
        if matches!(verdict, Verdict::Interference)
            && let Some(remedy) = self.slowdown_remedy(cause)
        {
            return remedy;
        }
        if matches!(verdict, Verdict::Dependency(_)) {
            return self.dependency_remedy(cause, culprit);
        }
        let name = self.title(culprit);
        let processes = self.diagnosis.processes_of(culprit);
        let is_root = culprit.kind == "root";
        let is_neighbour = matches!(verdict, Verdict::Neighbour { .. });
        let is_disk = matches!(verdict, Verdict::Stall(Resource::Disk));
        let mut usual = if is_root && (is_neighbour || is_disk) {
            root_cgroup_remedy(processes)
        } else {
            self.restrain(culprit, &name, verdict)
        };
        if let Some(limit) = self.limit_behind(verdict) {
            usual += &format!(", or raise {}", self.setting_of(limit));
        } else if is_neighbour && !is_root {
            usual += &format!(", or {}", self.raise_weight());
        }
        let withheld_share = self.diagnosis.withheld_real_time_share_of(culprit);
        allowing_for_real_time(usual, verdict, &name, processes, withheld_share)
    }

    fn dependency_remedy(&self, cause: &Cause, culprit: &Workload) -> String {
        let subject = self.name();
        let name = self.title(culprit);
        let mut remedy = format!("ask `cgmeter why {name}`");
        if let Some(first) = cause.first_culprit()
            && first.key != culprit.key
        {
            remedy += &format!(", or look at {}, where the delay begins", self.title(first));
        }
        format!(
            "{remedy}. If {subject} only waits for {name} to send it work, this sleep does no harm"
        )
    }

    /// The limit that the subject ran into, if one explains the verdict.
    fn limit_behind(&self, verdict: &Verdict) -> Option<&Limit> {
        let findings = &self.diagnosis.evidence.findings;
        match verdict {
            Verdict::Quota => findings.cpu_limit.as_ref(),
            Verdict::Stall(Resource::Disk) => findings.disk_limit.as_ref(),
            Verdict::Stall(Resource::Memory) => findings.memory_limit.as_ref(),
            _ => None,
        }
    }

    fn remedy_without_culprit(&self, verdict: &Verdict) -> String {
        let evidence = &self.diagnosis.evidence;
        if let Some(limit) = self.limit_behind(verdict) {
            let mut remedy = format!("raise {}", self.setting_of(limit));
            if matches!(verdict, Verdict::Quota) {
                let wanted_ns =
                    evidence.time_in(State::Running) + evidence.time_in(State::Throttled);
                let wanted_cpus = evidence.total.share(wanted_ns);
                remedy += &format!(". Its threads wanted up to {wanted_cpus:.2} CPUs");
            }
            return remedy;
        }
        match verdict {
            Verdict::Quota => format!(
                "raise or remove the limit ({}, CPUQuota=, limits.cpu) on it or on a cgroup above it",
                self.quota_file()
            ),
            Verdict::OwnThreads => {
                "give it more CPUs (cpuset.cpus, affinity), or run fewer threads".to_owned()
            }
            Verdict::Neighbour { named: 0, .. } => {
                "measure without --include and --exclude, and with a larger --max-workloads"
                    .to_owned()
            }
            Verdict::Neighbour { .. } => format!(
                "its CPUs are full, and limiting one neighbour would do little. Move some to \
                 another host, or {}",
                self.raise_weight()
            ),
            Verdict::Unknown if self.steal_explains_waits() => {
                "the hypervisor took its CPUs for long enough to account for these waits, so no \
                 workload is blamed. Look at the other guests of its host"
                    .to_owned()
            }
            Verdict::Unknown | Verdict::Dependency(_) | Verdict::Interference => {
                "a CPU that it may use was idle, or the waits were too long ago to look up. See \
                 whether the host is full with `cgmeter top`"
                    .to_owned()
            }
            Verdict::Stall(Resource::Disk) => self.disk_remedy().to_owned(),
            Verdict::Stall(Resource::Memory) => {
                "it was not seen to reach a memory limit of its own. See whether the host is short \
                 of memory (MemAvailable in /proc/meminfo). After a kill, read the kernel's log"
                    .to_owned()
            }
            Verdict::Stall(Resource::Kernel) => {
                "find the blocked thread with `ps -eLo pid,stat,wchan:30,comm`, and what it waits \
                 for in /proc/PID/stack and `lslocks`"
                    .to_owned()
            }
            Verdict::Stall(Resource::Interrupts) => self.interrupts_remedy(),
            Verdict::Stall(Resource::Steal) => {
                "the cause is outside this machine. Look at the other guests of its host, or at \
                 this one's CPU allowance"
                    .to_owned()
            }
        }
    }

    /// Whether steal could account for enough of the wait to be the likeliest cause.
    fn steal_explains_waits(&self) -> bool {
        let evidence = &self.diagnosis.evidence;
        let quarter_of_wait_ns = evidence.total.usage.wait_ns() / 4;
        evidence.findings.wait_under_steal_ns > quarter_of_wait_ns
    }

    fn disk_remedy(&self) -> &'static str {
        let disk = self.diagnosis.evidence.findings.disk.as_ref();
        let is_mostly_unowned = disk.is_some_and(|disk| {
            disk.unowned_in_flight > disk.own_in_flight + disk.others_in_flight
        });
        if self.is_most_of_disk_stall(Field::DiskSelfNs) {
            "if that is too slow, it needs a faster disk, or fewer reads and syncs"
        } else if is_mostly_unowned {
            "most requests are writeback, whose owner shows only with cgroup v2's io and memory \
             controllers. Find who writes with `pidstat -d 1`"
        } else {
            "see whether the disk is saturated with `iostat -x`, and who else uses it with \
             `cgmeter top --source block`"
        }
    }

    fn interrupts_remedy(&self) -> String {
        let findings = &self.diagnosis.evidence.findings;
        let is_network = matches!(findings.softirq.as_deref(), Some("NET_RX" | "NET_TX"));
        let steer = if is_network {
            "find the traffic with `sar -n DEV 1`, and steer it elsewhere \
             (/proc/irq/*/smp_affinity_list, /sys/class/net/*/queues/*/rps_cpus)"
        } else {
            "find the source in /proc/interrupts and /proc/softirqs, and steer it elsewhere \
             (/proc/irq/*/smp_affinity_list)"
        };
        format!(
            "{steer}, or do not run this workload{} (cpuset.cpus)",
            on_interrupted_cpus(findings)
        )
    }

    fn step_after_all_clear(&self) -> String {
        let Diagnosis { evidence, busy_waker, coverage, .. } = self.diagnosis;
        let notable_percent = |ns: Option<u64>| {
            let share = ns? as f64 / evidence.capacity_ns as f64;
            (share >= NOTABLE_HOST_SHARE).then(|| percent(share))
        };
        if let Some(waker) = busy_waker {
            let waker = self.title(waker);
            format!(
                "This is a guess: it mostly sleeps until {waker} wakes it, and a process there \
                 uses a whole CPU or more. See `cgmeter why {waker}`."
            )
        } else if let Some(share) = notable_percent(evidence.steal_ns) {
            format!(
                "The hypervisor took {share} of this host's CPU time; look at the other guests."
            )
        } else if coverage.measures_stalls {
            "If it is slow, look at its own code and locks, and at the services that it calls on \
             other hosts."
                .to_owned()
        } else if let Some(share) = notable_percent(evidence.interrupt_ns) {
            format!(
                "Interrupts took {share} of this host's CPU time; see /proc/interrupts and \
                 /proc/softirqs."
            )
        } else {
            "If it is slow, look at I/O, memory, locks and the services that it calls.".to_owned()
        }
    }

    fn quota_file(&self) -> &'static str {
        if self.diagnosis.coverage.v1_controllers.cpu { "cpu.cfs_quota_us" } else { "cpu.max" }
    }

    fn raise_weight(&self) -> String {
        let file =
            if self.diagnosis.coverage.v1_controllers.cpu { "cpu.shares" } else { "cpu.weight" };
        let settings = Settings {
            kubernetes: Some("resources.requests.cpu"),
            runtime: Some("--cpu-shares"),
            systemd: "CPUWeight=",
        };
        let setting = settings.of(&self.diagnosis.subject.workload).unwrap_or(file);
        format!("raise the share of {} ({setting})", self.name())
    }

    /// What to do about a culprit whose victim has this verdict.
    fn restrain(&self, culprit: &Workload, name: &str, verdict: &Verdict) -> String {
        let v1 = self.diagnosis.coverage.v1_controllers;
        let limit = |resource: &str, settings: Settings, file: &'static str| {
            format!("limit the {resource} of {name} ({})", settings.of(culprit).unwrap_or(file))
        };
        match verdict {
            Verdict::Stall(Resource::Disk) => {
                let settings = Settings {
                    kubernetes: None,
                    runtime: Some("--device-write-bps, --device-read-bps"),
                    systemd: "IOWriteBandwidthMax=, IOReadBandwidthMax=",
                };
                let file = if v1.io {
                    "blkio.throttle.write_bps_device, blkio.throttle.read_bps_device"
                } else {
                    "io.max"
                };
                limit("I/O", settings, file)
            }
            Verdict::Stall(Resource::Memory) => {
                let file = if v1.memory { "memory.limit_in_bytes" } else { "memory.max" };
                limit("memory", MEMORY_LIMIT, file)
            }
            Verdict::Stall(_) => {
                format!("find out why {name} keeps the lock; `lslocks` shows the file")
            }
            Verdict::Quota => limit("CPU", CPU_LIMIT, self.quota_file()),
            _ => limit("CPU", CPU_LIMIT, self.quota_file()) + " or move it to other CPUs",
        }
    }
}

/// The root cgroup takes no limits, so the advice is about its processes.
fn root_cgroup_remedy(processes: &[Process]) -> String {
    let busiest = processes.iter().take(MOST_ROOT_PROCESSES);
    let mut names: Vec<_> = busiest.map(|process| process.comm.clone()).collect();
    names.dedup();
    let names = listed(names);
    let suspects = if names.is_empty() { "what runs" } else { &names };
    format!(
        "look at {suspects} in the root cgroup. A process there can be moved to a cgroup with \
         limits, and a kernel thread to other CPUs"
    )
}

/// Adds to the `usual` remedy, or replaces it, if a neighbour's `processes` are real-time. If they
/// are withheld, `withheld_share` says how much of their CPU time was.
fn allowing_for_real_time(
    usual: String,
    verdict: &Verdict,
    culprit: &str,
    processes: &[Process],
    withheld_share: f64,
) -> String {
    let real_time_ns: f64 = processes.iter().map(|process| process.real_time_ns as f64).sum();
    let cpu_ns: f64 = processes.iter().map(|process| process.cpu_ns as f64).sum();
    let share = if processes.is_empty() { withheld_share } else { real_time_ns / cpu_ns.max(1.0) };
    if share < SOME_REAL_TIME_SHARE || !matches!(verdict, Verdict::Neighbour { .. }) {
        return usual;
    }
    let busiest = processes.iter().max_by_key(|process| process.real_time_ns);
    let comm = busiest.map_or("what runs", |process| &process.comm);
    // The command has no real PID, as the answer may be about another time or host.
    let remedy = format!(
        "no CPU quota or weight restrains {comm} in {culprit}, as it is real-time. Give it CPUs of \
         its own (cpuset.cpus), or the normal policy (`chrt --all-tasks --other --pid 0 PID`)"
    );
    if share > ONLY_REAL_TIME_SHARE { remedy } else { format!("{usual}. But {remedy}") }
}

fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}
