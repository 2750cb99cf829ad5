//! Advice in words, and as the file and the value that carry it out.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::{Advice, Cause, Step};
use cgmeter_model::{CgroupPath, Limit, LimitUnit, PausedBy};
use serde_json::{Value, json};

use super::Report;
use super::settings::{CPU_SET, CPU_WEIGHT, Settings, managed_setting_of, setting_of};
use super::words::{amount, name_unless_own};
use crate::view::figures::plural;

/// The kernel's default, for a recording of version 1, which has no periods.
const DEFAULT_PERIOD_US: u64 = 100_000;

/// A value to write to one of a cgroup's files. `affinity` and `signal` apply to its threads instead.
struct Change<'a> {
    cgroup: Option<&'a CgroupPath>,
    setting: &'a str,
    value: String,
}

impl Report<'_> {
    pub fn next_step(&self) -> String {
        self.next_step_with_paths(true)
    }

    /// A pod's path is longer than a line, so a list of incidents leaves paths out.
    pub(super) fn next_step_with_paths(&self, with_paths: bool) -> String {
        if let Some(root) = self.root() {
            return root.next_step_with_paths(with_paths);
        }
        if let Some(victim) = self.first_victim() {
            format!("To relieve {}: {}.", victim.name(), victim.first_remedy(with_paths))
        } else if self.cause().is_some() {
            sentence(&self.first_remedy(with_paths))
        } else if self.may_be_all_in_overflow() {
            "Measure with a larger --max-workloads.".to_owned()
        } else {
            self.step_after_all_clear()
        }
    }

    /// That for its first cause, or for its first direct victim if it is mainly a culprit.
    pub(super) fn advice(&self) -> &[Advice] {
        let diagnosis =
            self.diagnosis.first_victim.as_deref().filter(|_| self.is_mainly_a_culprit());
        diagnosis.unwrap_or(self.diagnosis).advice.first().map_or(&[], Vec::as_slice)
    }

    fn first_remedy(&self, with_paths: bool) -> String {
        let inspection = || self.cause().map(|cause| self.what_to_inspect(cause));
        self.remedy(self.advice(), with_paths).or_else(inspection).unwrap_or_default()
    }

    pub(super) fn step_against(&self, cause: &Cause, advice: &[Advice]) -> String {
        sentence(&self.remedy(advice, true).unwrap_or_else(|| self.what_to_inspect(cause)))
    }

    pub(super) fn advice_json(&self, advice: &[Advice]) -> Value {
        let mut objects = Vec::new();
        for piece @ Advice { workload, step } in advice {
            let object = |cgroup: Option<&CgroupPath>,
                          setting: Option<&str>,
                          value: Option<String>| {
                let name = name_unless_own(cgroup, workload).unwrap_or_else(|| workload.title());
                json!({
                    "action": step.action(),
                    "cgroup": cgroup.map(ToString::to_string),
                    "name": name,
                    "setting": setting,
                    "value": value,
                })
            };
            let changes = self.changes(piece);
            if changes.is_empty() {
                objects.push(object(workload.path(), None, None));
            }
            for Change { cgroup, setting, value } in changes {
                objects.push(object(cgroup, Some(setting), Some(value)));
            }
        }
        objects.into()
    }

    /// `None` if there is nothing to set.
    fn remedy(&self, advice: &[Advice], with_paths: bool) -> Option<String> {
        let mut steps = advice.iter().filter_map(|piece| self.step_in_words(piece, with_paths));
        let first = steps.next()?;
        Some(steps.fold(first, |words, more| format!("{words}. If that is not enough, {more}")))
    }

    fn step_in_words(&self, advice: &Advice, with_paths: bool) -> Option<String> {
        let Advice { workload, step } = advice;
        let name = self.title(workload);
        let mut changes = self.changes(advice).into_iter();
        let Change { cgroup, setting: file, value } = changes.next()?;
        let other_cgroup = name_unless_own(cgroup, workload);
        let of_cgroup = match (cgroup, &other_cgroup) {
            (Some(cgroup), _) if with_paths => format!("{file} of {cgroup}"),
            (_, Some(other)) => format!("{file} of {other}"),
            _ => file.to_owned(),
        };
        let managed = |settings: Settings| match settings.of(workload) {
            Some(setting) => format!("{of_cgroup}, set by {setting}"),
            None => of_cgroup.clone(),
        };
        Some(match step {
            Step::RaiseLimit { limit, to, .. } => {
                let to = amount(&Limit { amount: *to, ..limit.clone() });
                let setting = if with_paths {
                    setting_of(limit, workload)
                } else {
                    managed_setting_of(limit, workload).unwrap_or(of_cgroup)
                };
                format!("raise {setting} from {} to {to}", amount(limit))
            }
            Step::RaiseWeight { from: Some(from), to, .. } => {
                format!("raise the weight of {name} from {from} to {to} ({})", managed(CPU_WEIGHT))
            }
            Step::RaiseWeight { from: None, to, .. } => format!(
                "put {name} under the cpu controller, with a weight of {to} ({})",
                managed(CPU_WEIGHT)
            ),
            Step::UseCpus { cpus, cpuset } => {
                let how = if cpuset.is_some() {
                    managed(CPU_SET)
                } else {
                    "`taskset --all-tasks`".to_owned()
                };
                format!("run {name} on CPU{} {value} ({how})", plural(cpus.len() as u64))
            }
            Step::Resume { by: PausedBy::FreezerV1 | PausedBy::FreezerV2, .. } => {
                let name = other_cgroup.map_or(name, |other| format!("all of {other}"));
                format!(
                    "unless it was paused on purpose, thaw {name} (write {value} to {of_cgroup})"
                )
            }
            Step::Resume { .. } => format!("unless it was stopped on purpose, send {name} SIGCONT"),
            Step::Yield { .. } => {
                format!("have {name} give way to all others (write 1 to {of_cgroup})")
            }
            Step::LimitRequests { per_second, device } => {
                let files =
                    String::from_iter(changes.map(|other| format!("{} and ", other.setting)));
                format!(
                    "limit the I/O of {name} to {per_second} reads and writes a second on {device} \
                     ({files}{of_cgroup})"
                )
            }
            Step::Inspect => return None,
        })
    }

    fn changes<'a>(&self, Advice { workload, step }: &'a Advice) -> Vec<Change<'a>> {
        let v1 = self.diagnosis.coverage.v1_controllers;
        let on = |cgroup: &'a CgroupPath, setting, value: String| Change {
            cgroup: Some(cgroup),
            setting,
            value,
        };
        let own = |setting, value: &str| Change {
            cgroup: workload.path(),
            setting,
            value: value.to_owned(),
        };
        match step {
            Step::RaiseLimit { limit, to, device } => {
                vec![on(&limit.cgroup, &limit.file, limit_value(limit, *to, device.as_deref()))]
            }
            Step::RaiseWeight { cgroup, to, .. } => {
                vec![on(cgroup, if v1.cpu { "cpu.shares" } else { "cpu.weight" }, to.to_string())]
            }
            Step::UseCpus { cpus, cpuset: Some(cgroup) } => {
                vec![on(cgroup, "cpuset.cpus", format_cpus(cpus))]
            }
            Step::UseCpus { cpus, cpuset: None } => vec![own("affinity", &format_cpus(cpus))],
            Step::Resume { by, frozen_cgroup } => {
                let (setting, value) = match by {
                    PausedBy::FreezerV1 => ("freezer.state", "THAWED"),
                    PausedBy::FreezerV2 => ("cgroup.freeze", "0"),
                    _ => ("signal", "SIGCONT"),
                };
                let cgroup = frozen_cgroup.as_ref().or(workload.path());
                vec![Change { cgroup, setting, value: value.to_owned() }]
            }
            Step::Yield { cgroup } => vec![on(cgroup, "cpu.idle", "1".to_owned())],
            Step::LimitRequests { device, per_second } if v1.io => {
                let files = ["blkio.throttle.write_iops_device", "blkio.throttle.read_iops_device"];
                files.map(|file| own(file, &format!("{device} {per_second}"))).into()
            }
            Step::LimitRequests { device, per_second } => {
                vec![own("io.max", &format!("{device} riops={per_second} wiops={per_second}"))]
            }
            Step::Inspect => Vec::new(),
        }
    }
}

/// What to write to the limit's file, for it to allow `amount`.
fn limit_value(limit: &Limit, amount: f64, device: Option<&str>) -> String {
    let device = device.unwrap_or_default();
    let io = |key| match &*limit.file {
        "io.max" => format!("{device} {key}={amount:.0}"),
        _ => format!("{device} {amount:.0}"),
    };
    let period_us = limit.period_us.unwrap_or(DEFAULT_PERIOD_US) as f64;
    match limit.unit {
        LimitUnit::Cpus if limit.file == "cpu.max" => {
            format!("{:.0} {period_us}", amount * period_us)
        }
        LimitUnit::Cpus => format!("{:.0}", amount * period_us),
        LimitUnit::Bytes | LimitUnit::Tasks | LimitUnit::LatencySeconds | LimitUnit::Percent => {
            format!("{amount:.0}")
        }
        LimitUnit::ReadsPerSecond => io("riops"),
        LimitUnit::WritesPerSecond => io("wiops"),
        LimitUnit::ReadBytesPerSecond => io("rbps"),
        LimitUnit::WriteBytesPerSecond => io("wbps"),
    }
}

fn sentence(words: &str) -> String {
    let mut chars = words.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).chain(['.']).collect()
}
