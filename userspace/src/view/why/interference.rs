//! What is said of a neighbour that slows a workload while it runs.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::Cause;
use cgmeter_model::{Doubt, SharedPart, Slowdown};

use super::Report;
use crate::view::figures::{count, duration, percent};

const TOO_FEW_SAMPLES: &str = "there were too few samples of its progress";

impl Report<'_> {
    /// The words that follow the subject's name in the verdict.
    pub(super) fn describe_slowdown(&self, cause: &Cause) -> String {
        let Some(Slowdown { workload, estimate, .. }) = self.slowdown_of(cause) else {
            return "is slowed by a neighbour".to_owned();
        };
        format!(
            "loses {} of its speed while {} runs on {}",
            percent(estimate.share),
            self.title(workload),
            place(estimate.shared)
        )
    }

    pub(super) fn slowdown_remedy(&self, cause: &Cause) -> Option<String> {
        let Slowdown { workload, estimate, .. } = self.slowdown_of(cause)?;
        let culprit = self.title(workload);
        let subject = self.name();
        let cpus = format_cpus(&estimate.other_cpus);
        Some(match (estimate.other_cpus.len(), estimate.shared) {
            (0, SharedPart::Core) => format!(
                "{subject} runs on every core, so give it and {culprit} whole cores of their own \
                 (cpuset.cpus)"
            ),
            (0, shared) => format!(
                "all CPUs here are on {}, so move {culprit} to another host, or limit its CPU or \
                 its share of the cache (resctrl)",
                place(shared)
            ),
            (1, _) => {
                format!("move {culprit} to CPU {cpus} (cpuset.cpus), and keep {subject} off it")
            }
            _ => {
                format!("move {culprit} to CPUs {cpus} (cpuset.cpus), and keep {subject} off them")
            }
        })
    }

    pub(super) fn slowdown_lines(&self) -> Vec<String> {
        let details = &self.diagnosis.evidence.total.details;
        let mut lines = Vec::new();
        for Slowdown { workload, ns, estimate } in details.slowdowns() {
            let culprit = self.title(workload);
            let low_percent = (100.0 * estimate.low).floor();
            let high_percent = (100.0 * estimate.high).ceil();
            lines.push(format!(
                "{} ({low_percent}% to {high_percent}%) while {culprit} runs on {}, which cost {}",
                percent(estimate.share),
                place(estimate.shared),
                duration(*ns)
            ));
            if let Some(rate) = estimate.misses_per_second {
                lines.push(format!("{culprit} has {} llc-misses a second", count(rate as u64)));
            }
            if let Some(factor) = estimate.misses_factor {
                lines.push(format!(
                    "while {culprit} runs, this workload has {factor:.1} times as many llc-misses \
                     as otherwise"
                ));
            }
        }
        lines
    }

    /// Says what could not be decided about slowdowns. An all-clear also says whether they were
    /// looked for.
    pub(super) fn interference_notes(&self) -> Vec<String> {
        let coverage = &self.diagnosis.coverage;
        let is_all_clear = self.cause().is_none();
        let not_known =
            |why: &str| format!("Whether a neighbour slows it while it runs is not known: {why}.");
        let mut notes = Vec::new();
        let Some(found) = &self.diagnosis.evidence.total.details.interference else {
            if is_all_clear && coverage.measures_stalls {
                notes.push(not_known(coverage.no_progress.as_deref().unwrap_or(TOO_FEW_SAMPLES)));
            }
            return notes;
        };
        if found.examined_ns == 0 {
            if is_all_clear {
                notes.push(not_known(TOO_FEW_SAMPLES));
            }
        } else if found.has_unnamed_culprit {
            notes.push(
                "It is slower beside a neighbour that cannot be named: the root cgroup, one that is \
                 not measured, or one of two that always run together."
                    .to_owned(),
            );
        } else if found.slowdowns.is_empty() {
            if is_all_clear {
                notes.push(
                    "Its progress was sampled, and no neighbour was shown to slow it.".to_owned(),
                );
            }
        } else if !found.is_per_cycle {
            notes.push(
                "Cycles were not counted, so a lower clock frequency would look the same."
                    .to_owned(),
            );
        }
        for (doubt, neighbour) in &found.undecided {
            notes.push(describe_doubt(doubt, &self.title(neighbour)));
        }
        notes
    }

    fn slowdown_of(&self, cause: &Cause) -> Option<&Slowdown> {
        let culprit = cause.culprit.as_ref()?;
        let mut slowdowns = self.diagnosis.evidence.total.details.slowdowns();
        slowdowns.find(|slowdown| slowdown.workload.key == culprit.key)
    }
}

fn describe_doubt(doubt: &Doubt, neighbour: &str) -> String {
    match doubt {
        Doubt::AlwaysRuns => format!(
            "{neighbour} always runs beside it, or nearly, so there is too little time without \
             {neighbour} to compare with."
        ),
        Doubt::Coupled => format!(
            "It is slower while {neighbour} runs, but one wakes the other. A call or a lock would \
             explain that, so {neighbour} is not blamed."
        ),
        Doubt::NoMisses => format!(
            "It is slower while {neighbour} runs, but llc-misses show no cause. A lock in shared \
             memory would explain that, so {neighbour} is not blamed."
        ),
        Doubt::Unconfirmed => format!(
            "It is slower while {neighbour} runs. No closer look has yet shown whether one calls \
             the other."
        ),
    }
}

fn place(shared: SharedPart) -> &'static str {
    match shared {
        SharedPart::Core => "the same core",
        SharedPart::Cache => "the same cache",
        SharedPart::Package => "the same package",
    }
}
