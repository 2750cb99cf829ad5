//! The next step for each verdict, with the setting that it takes.

use cgmeter_diagnose::{Cause, Diagnosis, State, Verdict};
use cgmeter_model::{Field, Limit, LimitUnit, Process, Resource, Workload};

use super::Report;
use super::words::{is_own, on_cpus};
use crate::view::figures::{listed, percent};

/// Steal or interrupts above this share of the host are worth looking into.
const NOTABLE: f64 = 0.05;

/// With this share of a neighbour's CPU time in real-time processes, they get advice of their own, and
/// with all but this share, the only advice.
const REAL_TIME: f64 = 0.1;

impl Report<'_> {
    pub fn next_step(&self) -> String {
        let Diagnosis { subject, evidence, victims, .. } = self.diagnosis;
        match self.cause() {
            _ if self.is_aggressor() => {
                let harm = victims.iter().find(|it| !matches!(it.verdict, Verdict::Dependency(_)));
                let (name, processes) = (self.name(), &evidence.total.details.processes);
                let remedy = harm.map(|it| {
                    let usual = self.restrain(&subject.workload, &name, &it.verdict);
                    allowing_for_real_time(usual, &it.verdict, &name, processes)
                });
                format!("To relieve {}: {}.", self.victims(), remedy.unwrap_or_default())
            }
            Some(cause) => self.step_against(cause),
            None => self.where_else(),
        }
    }

    pub(super) fn step_against(&self, cause: &Cause) -> String {
        capitalised(&self.remedy(cause)) + "."
    }

    fn remedy(&self, cause: &Cause) -> String {
        let (evidence, findings) = (&self.diagnosis.evidence, &self.diagnosis.evidence.findings);
        let limit = match cause.verdict {
            Verdict::Quota => findings.cpu_limit.as_ref(),
            Verdict::Stall(Resource::Disk) => findings.disk_limit.as_ref(),
            Verdict::Stall(Resource::Memory) => findings.memory_limit.as_ref(),
            _ => None,
        };
        let raise = limit.map(|it| format!("raise {}", self.setting(it)));
        let Some(culprit) = &cause.culprit else {
            let wanted = evidence
                .total
                .share(evidence.time_in(State::Running) + evidence.time_in(State::Throttled));
            return match (&cause.verdict, raise) {
                (Verdict::Quota, Some(raise)) => {
                    format!("{raise}. Its threads wanted up to {wanted:.2} CPUs")
                }
                (_, Some(raise)) => raise,
                (verdict, None) => self.remedy_with_no_culprit(verdict),
            };
        };
        if let (Verdict::Interference, Some(remedy)) = (&cause.verdict, self.slowdown_remedy(cause))
        {
            return remedy;
        }
        let (name, processes) = (self.title(culprit), self.diagnosis.processes_of(culprit));
        let restrain = match (&cause.verdict, &*culprit.kind) {
            (Verdict::Dependency(_), _) => {
                let own = self.name();
                let first = cause.first_culprit().filter(|first| first.key != culprit.key);
                let first =
                    first.map(|it| format!(", or look at {}, where it begins", self.title(it)));
                return format!(
                    "ask `cgmeter why {name}`{}. If {name} is the caller and not {own}, that sleep does {own} no harm",
                    first.unwrap_or_default()
                );
            }
            // The root cgroup takes no limits.
            (Verdict::Neighbour { .. } | Verdict::Stall(Resource::Disk), "root") => {
                let mut busiest =
                    Vec::from_iter(processes.iter().take(2).map(|it| it.comm.clone()));
                busiest.dedup();
                format!(
                    "look at {} in the root cgroup. A process there can be moved to a cgroup with limits, and a kernel thread to other CPUs",
                    Some(listed(busiest))
                        .filter(|it| !it.is_empty())
                        .unwrap_or("what runs".to_owned())
                )
            }
            (verdict, _) => self.restrain(culprit, &name, verdict),
        };
        let usual = match (raise, &cause.verdict) {
            (Some(raise), _) => format!("{restrain}, or {raise}"),
            (None, Verdict::Neighbour { .. }) if culprit.kind != "root" => {
                format!("{restrain}, or {}", self.raise_weight())
            }
            (None, _) => restrain,
        };
        allowing_for_real_time(usual, &cause.verdict, &name, processes)
    }

    fn remedy_with_no_culprit(&self, verdict: &Verdict) -> String {
        let (evidence, findings) = (&self.diagnosis.evidence, &self.diagnosis.evidence.findings);
        let is_own = evidence.total.usage.or_zero(Field::DiskSelfNs)
            > evidence.total.usage.or_zero(Field::DiskStallNs) / 2;
        match verdict {
            Verdict::Quota => {
                return format!("raise or remove the limit ({}, CPUQuota=, limits.cpu) on it or on a cgroup above it", self.quota_file());
            }
            Verdict::OwnThreads => "give it more CPUs (cpuset.cpus, affinity), or run fewer threads",
            Verdict::Neighbour { named: 0, .. } => "measure without --include and --exclude, and with a larger --max-workloads",
            Verdict::Neighbour { .. } => {
                return format!("its CPUs are full, and limiting one neighbour would do little. Move some to another host, or {}", self.raise_weight());
            }
            Verdict::Unknown if findings.wait_under_steal_ns > evidence.total.usage.wait_ns() / 4 => {
                "the hypervisor took its CPUs for long enough to account for these waits, so no workload is blamed. Look at the other guests of its host"
            }
            Verdict::Unknown | Verdict::Dependency(_) | Verdict::Interference => {
                "a CPU that it may use was idle, or the waits were too long ago to look up. See whether the host is full with `cgmeter top`"
            }
            Verdict::Stall(Resource::Disk) if is_own => "if that is too slow, it needs a faster disk, or fewer reads and syncs",
            Verdict::Stall(Resource::Disk) if findings.disk.as_ref().is_some_and(|it| it.unowned_in_flight > it.own_in_flight + it.others_in_flight) => {
                "most requests are writeback, whose owner shows only with cgroup v2's io and memory controllers. Find who writes with `pidstat -d 1`"
            }
            Verdict::Stall(Resource::Disk) => "see whether the disk is saturated with `iostat -x`, and who else uses it with `cgmeter top --source block`",
            Verdict::Stall(Resource::Memory) => "no limit of its own was found reached. See whether the host is short of memory (MemAvailable in /proc/meminfo), and after a kill, the kernel's log",
            Verdict::Stall(Resource::Kernel) => "find the blocked thread with `ps -eLo pid,stat,wchan:30,comm`, and what it waits for in /proc/PID/stack and `lslocks`",
            Verdict::Stall(Resource::Interrupts) => {
                let source = match findings.softirq.as_deref() {
                    Some("NET_RX" | "NET_TX") => "find the traffic with `sar -n DEV 1`, and steer it elsewhere (/proc/irq/*/smp_affinity_list, /sys/class/net/*/queues/*/rps_cpus)",
                    _ => "find the source in /proc/interrupts and /proc/softirqs, and steer it elsewhere (/proc/irq/*/smp_affinity_list)",
                };
                return format!("{source}, or do not run this workload{} (cpuset.cpus)", on_cpus(findings));
            }
            Verdict::Stall(Resource::Steal) => "the cause is outside this machine. Look at the other guests of its host, or at this one's CPU allowance",
        }
        .to_owned()
    }

    /// With an all-clear.
    fn where_else(&self) -> String {
        let Diagnosis { evidence, busy_waker, coverage, .. } = self.diagnosis;
        let notable = |ns: Option<u64>| {
            Some(ns? as f64 / evidence.capacity_ns as f64).filter(|it| *it >= NOTABLE)
        };
        if let Some(waker) = busy_waker.as_ref().map(|it| self.title(it)) {
            format!(
                "This is a guess: it mostly sleeps until {waker} wakes it, and a process there uses a whole CPU or more. See `cgmeter why {waker}`."
            )
        } else if let Some(share) = notable(evidence.steal_ns).map(percent) {
            format!(
                "The hypervisor took {share} of this host's CPU time; look at the other guests."
            )
        } else if let Some(share) =
            notable(evidence.interrupt_ns).filter(|_| !coverage.measures_stalls).map(percent)
        {
            format!(
                "Interrupts took {share} of this host's CPU time; see /proc/interrupts and /proc/softirqs."
            )
        } else if coverage.measures_stalls {
            "If it is slow, look at its own code and locks, and at the services that it calls on other hosts.".to_owned()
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
        let setting = managed_by(
            &self.diagnosis.subject.workload,
            ["resources.requests.cpu", "--cpu-shares", "CPUWeight=", file],
        );
        format!("raise the share of {} ({setting})", self.name())
    }

    /// The file that holds a limit, after the setting that writes it if that is known.
    pub(super) fn setting(&self, limit: &Limit) -> String {
        let workload = &self.diagnosis.subject.workload;
        let file = format!("{} of {}", limit.file, limit.cgroup);
        let settings = match limit.unit {
            LimitUnit::Cpus => ["resources.limits.cpu", "--cpus", "CPUQuota="],
            LimitUnit::Bytes if limit.file == "memory.high" => ["", "", "MemoryHigh="],
            LimitUnit::Bytes => ["resources.limits.memory", "--memory", "MemoryMax="],
            LimitUnit::ReadsPerSecond => ["", "--device-read-iops", "IOReadIOPSMax="],
            LimitUnit::WritesPerSecond => ["", "--device-write-iops", "IOWriteIOPSMax="],
            LimitUnit::ReadBytesPerSecond => ["", "--device-read-bps", "IOReadBandwidthMax="],
            LimitUnit::WriteBytesPerSecond => ["", "--device-write-bps", "IOWriteBandwidthMax="],
        };
        let ([kubernetes, runtime, systemd], above) = (settings, limit.cgroup.name());
        let is_pod = workload.attribute("cgmeter.pod.qos").is_some()
            && workload.path().and_then(|it| it.ancestors().nth(1)).as_ref() == Some(&limit.cgroup);
        match managed_by(workload, [kubernetes, runtime, systemd, ""]) {
            "" if is_own(limit, workload) => file,
            setting if is_own(limit, workload) => format!("{setting} ({file})"),
            _ if is_pod && !kubernetes.is_empty() => format!("the pod's {kubernetes} ({file})"),
            _ if above.ends_with(".slice") && !above.starts_with("kubepods") => {
                format!("{systemd} of {above} ({file})")
            }
            _ => file,
        }
    }

    /// What to do about a workload that holds others back in this way.
    fn restrain(&self, workload: &Workload, name: &str, verdict: &Verdict) -> String {
        let v1 = self.diagnosis.coverage.v1_controllers;
        let memory = if v1.memory { "memory.limit_in_bytes" } else { "memory.max" };
        let io = if v1.io {
            "blkio.throttle.write_bps_device, blkio.throttle.read_bps_device"
        } else {
            "io.max"
        };
        let limit = |what, settings| {
            format!("limit the {what} of {name} ({})", managed_by(workload, settings))
        };
        let cpu =
            || limit("CPU", ["resources.limits.cpu", "--cpus", "CPUQuota=", self.quota_file()]);
        match verdict {
            Verdict::Stall(Resource::Disk) => {
                let flags = "--device-write-bps, --device-read-bps";
                limit("I/O", [io, flags, "IOWriteBandwidthMax=, IOReadBandwidthMax=", io])
            }
            Verdict::Stall(Resource::Memory) => {
                limit("memory", ["resources.limits.memory", "--memory", "MemoryMax=", memory])
            }
            Verdict::Stall(_) => {
                format!("find out why {name} keeps the lock; `lslocks` shows the file")
            }
            Verdict::Quota => cpu(),
            _ => cpu() + " or move it to other CPUs",
        }
    }
}

/// `processes` are those of the culprit `name`. The command has no PID, as the answer may be about
/// another time or host.
fn allowing_for_real_time(
    usual: String,
    verdict: &Verdict,
    name: &str,
    processes: &[Process],
) -> String {
    let sum = |ns: fn(&Process) -> u64| processes.iter().map(|it| ns(it) as f64).sum::<f64>();
    let share = sum(|it| it.real_time_ns) / sum(|it| it.cpu_ns).max(1.0);
    let is_cause = share >= REAL_TIME && matches!(verdict, Verdict::Neighbour { .. });
    let busiest = processes.iter().max_by_key(|it| it.real_time_ns).filter(|_| is_cause);
    let Some(Process { comm, .. }) = busiest else { return usual };
    let remedy = format!(
        "no CPU quota or weight restrains {comm} in {name}, as it is real-time. Give it CPUs of its own (cpuset.cpus), or the normal policy (`chrt --all-tasks --other --pid 0 PID`)"
    );
    if share > 1.0 - REAL_TIME { remedy } else { format!("{usual}. But {remedy}") }
}

/// Chooses among the settings of Kubernetes, a container runtime, systemd and a bare cgroup.
fn managed_by(
    workload: &Workload,
    [kubernetes, runtime, systemd, bare]: [&'static str; 4],
) -> &'static str {
    match &*workload.kind {
        _ if workload.attribute("cgmeter.pod.qos").is_some() => kubernetes,
        "container" => runtime,
        "service" | "scope" | "slice" => systemd,
        _ => bare,
    }
}

fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}
