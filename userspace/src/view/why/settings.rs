//! What Kubernetes, a container runtime and systemd call each of a cgroup's limits.

use cgmeter_model::{Limit, LimitUnit, Workload};

use super::words::is_own;

/// The settings that write one cgroup file. A manager that has no such setting is `None`.
#[derive(Clone, Copy)]
pub struct Settings {
    pub kubernetes: Option<&'static str>,
    pub runtime: Option<&'static str>,
    pub systemd: &'static str,
}

const CPU_LIMIT: Settings = Settings {
    kubernetes: Some("resources.limits.cpu"),
    runtime: Some("--cpus"),
    systemd: "CPUQuota=",
};

const MEMORY_LIMIT: Settings = Settings {
    kubernetes: Some("resources.limits.memory"),
    runtime: Some("--memory"),
    systemd: "MemoryMax=",
};

pub const CPU_WEIGHT: Settings = Settings {
    kubernetes: Some("resources.requests.cpu"),
    runtime: Some("--cpu-shares"),
    systemd: "CPUWeight=",
};

pub const CPU_SET: Settings =
    Settings { kubernetes: None, runtime: Some("--cpuset-cpus"), systemd: "AllowedCPUs=" };

impl Settings {
    /// The setting of whatever manages the workload. A bare cgroup has none.
    pub fn of(self, workload: &Workload) -> Option<&'static str> {
        if is_in_a_pod(workload) {
            return self.kubernetes;
        }
        match &*workload.kind {
            "container" => self.runtime,
            "service" | "scope" | "slice" => Some(self.systemd),
            _ => None,
        }
    }

    fn for_limit(limit: &Limit) -> Self {
        let io = |flag, systemd| Self { kubernetes: None, runtime: Some(flag), systemd };
        match limit.unit {
            LimitUnit::Cpus => CPU_LIMIT,
            LimitUnit::Bytes if limit.file == "memory.high" => {
                Self { kubernetes: None, runtime: None, systemd: "MemoryHigh=" }
            }
            LimitUnit::Bytes => MEMORY_LIMIT,
            LimitUnit::Tasks => {
                Self { kubernetes: None, runtime: Some("--pids-limit"), systemd: "TasksMax=" }
            }
            LimitUnit::LatencySeconds => {
                Self { kubernetes: None, runtime: None, systemd: "IODeviceLatencyTargetSec=" }
            }
            LimitUnit::Percent => Self { kubernetes: None, runtime: None, systemd: "IOWeight=" },
            LimitUnit::ReadsPerSecond => io("--device-read-iops", "IOReadIOPSMax="),
            LimitUnit::WritesPerSecond => io("--device-write-iops", "IOWriteIOPSMax="),
            LimitUnit::ReadBytesPerSecond => io("--device-read-bps", "IOReadBandwidthMax="),
            LimitUnit::WriteBytesPerSecond => io("--device-write-bps", "IOWriteBandwidthMax="),
        }
    }
}

/// Names the file that holds a limit. The setting that writes it comes first, if that is known.
pub fn setting_of(limit: &Limit, workload: &Workload) -> String {
    let file = format!("{} of {}", limit.file, limit.cgroup);
    match managed_setting_of(limit, workload) {
        Some(setting) => format!("{setting} ({file})"),
        None => file,
    }
}

/// What the manager of `workload` calls a limit that applies to it.
pub fn managed_setting_of(limit: &Limit, workload: &Workload) -> Option<String> {
    let settings = Settings::for_limit(limit);
    if is_own(limit, workload) {
        return settings.of(workload).map(str::to_owned);
    }
    let parent = workload.path().and_then(|path| path.ancestors().nth(1));
    let is_on_its_pod = is_in_a_pod(workload) && parent.as_ref() == Some(&limit.cgroup);
    let ancestor = limit.cgroup.name();
    if is_on_its_pod && let Some(setting) = settings.kubernetes {
        Some(format!("the pod's {setting}"))
    } else if ancestor.ends_with(".slice") && !ancestor.starts_with("kubepods") {
        Some(format!("{} of {ancestor}", settings.systemd))
    } else {
        None
    }
}

fn is_in_a_pod(workload: &Workload) -> bool {
    workload.attribute("cgmeter.pod.qos").is_some()
}
