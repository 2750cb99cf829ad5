//! What to look at when no setting is known to help.

use cgmeter_diagnose::thresholds::{COSTLY, LEAST_LOSS};
use cgmeter_diagnose::{Cause, Diagnosis, Verdict};
use cgmeter_model::{LimitUnit, Resource, Workload};

use super::Report;
use super::settings::setting_of;
use super::words::on_interrupted_cpus;
use crate::view::figures::percent;

impl Report<'_> {
    pub(super) fn what_to_inspect(&self, cause: &Cause) -> String {
        let Diagnosis { evidence, subject, coverage, .. } = self.diagnosis;
        let findings = &evidence.findings;
        let name = self.name();
        match (&cause.verdict, cause.culprit.as_deref()) {
            (Verdict::Frozen, _) => {
                "find its tracer under TracerPid in /proc/PID/status, and let it go on".to_owned()
            }
            (Verdict::Crash, _) => {
                format!("read the log of {name}, and look for a core dump (`coredumpctl`)")
            }
            (Verdict::Pids, _) if findings.zombies.is_some() => {
                "restart the parent that leaves the zombies (`ps -eo ppid,stat | grep Z`), and have \
                 it reap them"
                    .to_owned()
            }
            (Verdict::Pids, Some(culprit)) => {
                format!("find out why {} has so many tasks", self.title(culprit))
            }
            (Verdict::Pids, None) => "raise pids.max on it, or on a cgroup above it".to_owned(),
            (Verdict::Quota, _) if findings.cpu_limit.is_some() => {
                "its CPUs have no room for a higher limit. Move it, or what runs beside it, to another host".to_owned()
            }
            (Verdict::Quota, _) => {
                let file = if coverage.v1_controllers.cpu { "cpu.cfs_quota_us" } else { "cpu.max" };
                format!(
                    "raise the limit ({file}, CPUQuota=, limits.cpu) on it or on a cgroup above it"
                )
            }
            (Verdict::OwnThreads, _) => "run fewer threads, or give it more CPUs".to_owned(),
            (Verdict::Neighbour { is_mostly_unnamed: true, .. }, _) => {
                "measure without --include and --exclude, and with a larger --max-workloads"
                    .to_owned()
            }
            (Verdict::Neighbour { .. }, culprit) => self.inspect_neighbours(culprit),
            (Verdict::Unknown, _)
                if findings.wait_under_steal_ns as f64 > COSTLY * cause.lost_ns as f64 =>
            {
                "the hypervisor took its CPUs for long enough to account for these waits, so no \
                 workload is blamed. Look at the other guests of its host"
                    .to_owned()
            }
            (Verdict::Unknown, _) => {
                "a CPU that it may use was idle, or the waits were too long ago to look up. See \
                 whether the host is full with `cgmeter top`"
                    .to_owned()
            }
            (Verdict::Slow(slow), _) => self.inspect_slow(*slow, cause),
            (Verdict::Interference, _) => self.slowdown_remedy(cause).unwrap_or_default(),
            (Verdict::Dependency(_), callee) => {
                format!(
                    "ask `cgmeter why {}`",
                    callee.map(|callee| self.title(callee)).unwrap_or_default()
                )
            }
            (Verdict::Stall(Resource::Disk | Resource::Kernel), None)
                if let Some(kind) = &findings.file_system =>
            {
                format!(
                    "look at the server of its {kind} mounts (`findmnt`); no local disk is to blame"
                )
            }
            (Verdict::Stall(Resource::Disk), _) if let Some(limit) = &findings.disk_limit => {
                let setting = format!("{} of {}", limit.file, limit.cgroup);
                match limit.unit {
                    LimitUnit::LatencySeconds => format!(
                        "the kernel holds it back to protect {}. If it should not, raise the target in {setting}", limit.cgroup.name()),
                    LimitUnit::Percent => format!("raise io.weight of {name}, or see whether {setting} understates the disk"),
                    _ => format!("raise {}", setting_of(limit, &subject.workload)),
                }
            }
            (Verdict::Stall(Resource::Disk), Some(culprit)) => format!(
                "see what {} reads and writes, and whether that can wait or use another disk",
                self.title(culprit)
            ),
            (Verdict::Stall(Resource::Disk), None) => self.inspect_disk(cause).to_owned(),
            (Verdict::Stall(Resource::Memory), Some(culprit)) => format!(
                "find out why {} holds so much memory, or move one of them to another host",
                self.title(culprit)
            ),
            (Verdict::Stall(Resource::Memory), None) if findings.memory_limit.is_some() => {
                "the host has no memory for a higher limit. Have it use less, or move it to a larger host".to_owned()
            }
            (Verdict::Stall(Resource::Memory), None) => {
                "it was not seen to reach a memory limit of its own. See whether the host is short \
                 of memory (MemAvailable in /proc/meminfo). After a kill, read the kernel's log"
                    .to_owned()
            }
            (Verdict::Stall(Resource::Kernel), Some(culprit)) => {
                format!(
                    "find out why {} keeps the lock; `lslocks` shows the file",
                    self.title(culprit)
                )
            }
            (Verdict::Stall(Resource::Kernel), None) if findings.is_file_lock => {
                "find the file and the lock's holder with `lslocks`".to_owned()
            }
            (Verdict::Stall(Resource::Kernel), None) => {
                "find the blocked thread with `ps -eLo pid,stat,wchan:30,comm`, and what it waits \
                 for in /proc/PID/stack"
                    .to_owned()
            }
            (Verdict::Stall(Resource::Interrupts), _) => self.inspect_interrupts(),
            (Verdict::Stall(Resource::Steal), _) => {
                "the cause is outside this machine. Look at the other guests of its host, or at \
                 this one's CPU allowance"
                    .to_owned()
            }
        }
    }

    pub(super) fn step_after_all_clear(&self) -> String {
        let Diagnosis { evidence, coverage, .. } = self.diagnosis;
        let notable_percent = |ns: Option<u64>| {
            let share = ns? as f64 / evidence.capacity_ns as f64;
            (share >= LEAST_LOSS).then(|| percent(share))
        };
        if let Some(share) = notable_percent(evidence.steal_ns) {
            format!("If it is slow, note that the hypervisor took {share} of this host's CPU time.")
        } else if coverage.measures_stalls && coverage.measures_replies {
            "If it is slow, look at its own code with a profiler, and at its own traces.".to_owned()
        } else if coverage.measures_stalls {
            "If it is slow, look at its own code and locks, and at the services that it calls."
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

    fn inspect_neighbours(&self, culprit: Option<&Workload>) -> String {
        let name = self.name();
        if self.diagnosis.crowding.yields {
            return format!(
                "{name} now gives way to all others. If it should not, undo cpu.idle or SCHED_IDLE"
            );
        }
        let is_in_a_pod =
            self.diagnosis.evidence.most_harmed.attribute("cgmeter.pod.qos").is_some();
        if is_in_a_pod && !self.diagnosis.has_real_time_culprit {
            return format!("raise resources.requests.cpu of {name}, or move it to another node");
        }
        let Some(culprit) = culprit else {
            return "its CPUs are wanted by many. Move some of them to another host".to_owned();
        };
        let title = self.title(culprit);
        let processes = self.diagnosis.processes_of(culprit);
        if self.diagnosis.has_real_time_culprit {
            let busiest = processes.iter().max_by_key(|process| process.real_time_ns);
            let comm = busiest.map_or("what runs", |process| &process.comm);
            format!(
                "no CPU quota or weight restrains {comm} in {title}, as it is real-time. Keep it and \
                 {name} on different CPUs (cpuset.cpus)"
            )
        } else {
            let comm = processes.first().map_or("what runs", |process| &process.comm);
            format!("look at {comm} in {title}, or move one of them to another host")
        }
    }

    fn inspect_disk(&self, cause: &Cause) -> &'static str {
        let disk = self.diagnosis.evidence.findings.disk.as_ref();
        let is_mostly_unowned = disk.is_some_and(|disk| {
            disk.unowned_in_flight > disk.own_in_flight + disk.others_in_flight
        });
        if cause.is_own_io {
            "if that is too slow, it needs a faster disk, or fewer reads and syncs"
        } else if is_mostly_unowned {
            "the kernel made most requests on behalf of a workload that cannot be seen, as for \
             writeback, encryption or RAID. Find who writes with `pidstat -d 1`"
        } else {
            "see whether the disk is saturated with `iostat -x`, and who else uses it with \
             `cgmeter top --source block`"
        }
    }

    fn inspect_interrupts(&self) -> String {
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
}
