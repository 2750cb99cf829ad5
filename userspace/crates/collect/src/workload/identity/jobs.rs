//! The jobs of batch systems, each of which lays its cgroups out in its own way.

use super::{Component, Identity, Kind, between, is_number, is_uuid};

impl Component<'_> {
    pub(super) fn job(&self) -> Option<Identity> {
        self.nomad_task().or_else(|| self.slurm_job()).or_else(|| self.other_job())
    }

    fn nomad_task(&self) -> Option<Identity> {
        [self.parent, self.grandparent].iter().find(|it| ["nomad.slice", "nomad"].contains(it))?;
        self.stem().split_once('.').filter(|(allocation, _)| is_uuid(allocation))?;
        Some(self.job_of("nomad", self.stem()))
    }

    fn slurm_job(&self) -> Option<Identity> {
        let unit = Some(self.parent).filter(|parent| parent.ends_with("slurmstepd.scope"));
        let on_v1 = self.grandparent.starts_with("slurm") && self.parent.starts_with("uid_");
        let is_sluid = self.name.len() == 14
            && between(self.name, "s", "").is_some_and(|digits| {
                digits.bytes().all(|digit| digit.is_ascii_digit() || digit.is_ascii_uppercase())
            });
        let number = self.name.strip_prefix("job_").filter(|number| is_number(number));
        let job = number.or(is_sluid.then_some(self.name)).filter(|_| unit.is_some() || on_v1)?;
        Some(Identity { unit: unit.map(str::to_owned), ..self.job_of("slurm", job) })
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

    /// Some are named like units, but systemd has not made them.
    fn job_of(&self, runtime: &'static str, name: &str) -> Identity {
        Identity { unit: None, ..self.begin(Kind::Job, Some(runtime)).named(name) }
    }
}
