//! The jobs of batch systems, each of which lays its cgroups out in its own way.

use super::{Component, Identity, Kind, is_number, is_uuid};

impl Component<'_> {
    pub(super) fn job(&self) -> Option<Identity> {
        self.nomad_task().or_else(|| self.slurm_job()).or_else(|| self.other_job())
    }

    fn nomad_task(&self) -> Option<Identity> {
        let is_nomad = |name: &str| name == "nomad.slice" || name == "nomad";
        if !is_nomad(self.parent) && !is_nomad(self.grandparent) {
            return None;
        }
        let (allocation, _task) = self.stem().split_once('.')?;
        is_uuid(allocation).then(|| self.job_of("nomad", self.stem()))
    }

    fn slurm_job(&self) -> Option<Identity> {
        let on_v2 = self.parent.ends_with("slurmstepd.scope");
        let on_v1 = self.grandparent.starts_with("slurm") && self.parent.starts_with("uid_");
        if !on_v2 && !on_v1 {
            return None;
        }
        let job = match self.name.strip_prefix("job_") {
            Some(number) if is_number(number) => number,
            _ if is_sluid(self.name) => self.name,
            _ => return None,
        };
        let unit = on_v2.then(|| self.parent.to_owned());
        Some(Identity { unit, ..self.job_of("slurm", job) })
    }

    /// PBS and Torque name a job `NUMBER.SERVER`, and HTCondor names it for its slot.
    fn other_job(&self) -> Option<Identity> {
        let is_numbered = self.name.starts_with(|c: char| c.is_ascii_digit());
        match self.parent {
            "jobid" if is_numbered && self.grandparent.starts_with("pbs") => {
                Some(self.job_of("pbs", self.name))
            }
            "torque" if is_numbered => Some(self.job_of("torque", self.name)),
            "htcondor" => {
                let stem = self.name.strip_suffix(".slice").unwrap_or(self.stem());
                Some(self.job_of("htcondor", &stem[stem.rfind("slot")?..]))
            }
            _ => None,
        }
    }

    /// A job has no unit. Some are named like units, but systemd has not made them.
    fn job_of(&self, runtime: &'static str, name: &str) -> Identity {
        Identity { unit: None, ..self.begin(Kind::Job, Some(runtime)).named(name) }
    }
}

/// Whether `name` is a SLUID, Slurm's other id for a job: an `s`, and then digits and capitals.
fn is_sluid(name: &str) -> bool {
    const DIGITS: usize = 13;
    let Some(digits) = name.strip_prefix('s') else { return false };
    digits.len() == DIGITS
        && digits.bytes().all(|digit| digit.is_ascii_digit() || digit.is_ascii_uppercase())
}
