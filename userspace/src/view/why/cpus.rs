//! What is said of a workload's neighbours on the CPUs, and of its weight and its cpuset there.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::thresholds::MOST;
use cgmeter_diagnose::{Cause, Crowding, JOBS, Verdict, Weights};
use serde_json::{Value, json};

use super::Report;
use crate::view::figures::{percent, plural};

impl Report<'_> {
    /// The words that follow "is held back".
    pub(super) fn describe_neighbours(&self, cause: &Cause) -> String {
        let Verdict::Neighbour { first_share, is_mostly_unnamed } = cause.verdict else {
            return String::new();
        };
        let are_jobs = cause.culprit.as_ref().is_some_and(|culprit| culprit.kind == JOBS);
        let by = match self.culprit_title(cause) {
            Some(culprit) if first_share < MOST => {
                format!("by several neighbours, {culprit} most of all")
            }
            Some(jobs) if are_jobs => format!("by {jobs}"),
            Some(culprit) => format!("by a neighbour, {culprit}"),
            None if is_mostly_unnamed => {
                "by workloads that were left out of the measurement".to_owned()
            }
            None => "by many neighbours, none of which stands out".to_owned(),
        };
        match self.setup_to_blame() {
            Some(setup) => format!("{by}: {setup}"),
            None => by,
        }
    }

    /// What in the workload's own setup lets neighbours hold it back, if anything does.
    pub(super) fn setup_to_blame(&self) -> Option<String> {
        let crowding @ Crowding { confinement, spare_cpus, weights, former_weight, .. } =
            &self.diagnosis.crowding;
        if let Some(confinement) =
            confinement.as_ref().filter(|_| crowding.is_confined_needlessly())
        {
            let by = if confinement.cpuset.is_some() { "cpuset" } else { "affinity" };
            let verb = if spare_cpus.len() == 1 { "has" } else { "have" };
            let [own, spare] = [&confinement.cpus, spare_cpus].map(|cpus| named(cpus));
            return Some(format!("its own {by} pins it to {own}, while {spare} {verb} idle time"));
        }
        let Weights { own, rival, .. } =
            weights.as_ref().filter(|weights| weights.favour_the_rival())?;
        let former =
            former_weight.map(|weight| format!(", down from {weight},")).unwrap_or_default();
        Some(format!("its weight is {own}{former} against {}", rival.unwrap_or_default()))
    }

    pub(super) fn cpu_lines(&self) -> Vec<String> {
        let Crowding { busy_share, confinement, weights, .. } = &self.diagnosis.crowding;
        let mut lines = Vec::new();
        if !self
            .has_cause(|verdict| matches!(verdict, Verdict::Neighbour { .. } | Verdict::OwnThreads))
        {
            return lines;
        }
        if let Some(share) = busy_share {
            let which = confinement.as_ref().map_or("all CPUs".to_owned(), |own| named(&own.cpus));
            lines.push(format!("It may use {which}: {} busy.", percent(*share)));
        }
        if let Some(Weights { cgroup, own, rival: Some(rival) }) = weights {
            lines.push(format!("The weight of {cgroup} is {own}, against its rival's {rival}."));
        }
        lines
    }

    pub(super) fn crowding_json(&self) -> Value {
        let Crowding {
            busy_share, confinement, spare_cpus, weights, former_weight, yields, ..
        } = &self.diagnosis.crowding;
        let weights = weights.as_ref().map(|Weights { cgroup, own, rival }| {
            json!({ "cgroup": cgroup.to_string(), "own": own, "rival": rival, "former": former_weight })
        });
        let cpuset = confinement.as_ref().and_then(|own| own.cpuset.as_ref());
        json!({
            "cpus": {
                "busy_share": busy_share,
                "allowed": confinement.as_ref().map(|own| &own.cpus),
                "cpuset": cpuset.map(ToString::to_string),
                "spare": spare_cpus,
            },
            "weights": weights,
            "yields": yields,
        })
    }
}

fn named(cpus: &[u32]) -> String {
    format!("CPU{} {}", plural(cpus.len() as u64), format_cpus(cpus))
}
