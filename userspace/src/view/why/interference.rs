//! What is said of a neighbour that slows a workload while it runs.

use cgmeter_collect::probe::host::format_cpus;
use cgmeter_diagnose::Cause;
use cgmeter_model::{Doubt, SharedPart, Slowdown, SlowdownEstimate};

use super::Report;
use crate::view::figures::{count, duration, percent};

impl Report<'_> {
    /// What follows the subject's name.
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
        let Slowdown { workload, estimate: SlowdownEstimate { shared, other_cpus, .. }, .. } =
            self.slowdown_of(cause)?;
        let (culprit, own) = (self.title(workload), self.name());
        Some(match (&other_cpus[..], shared) {
            ([], SharedPart::Core) => format!(
                "{own} runs on every core, so give it and {culprit} whole cores of their own (cpuset.cpus)"
            ),
            ([], _) => format!(
                "all CPUs here are on {}, so move {culprit} to another host, or limit its CPU or its share of the cache (resctrl)",
                place(*shared)
            ),
            (cpus, _) => format!(
                "move {culprit} to CPU{} {} (cpuset.cpus), and keep {own} off {}",
                if cpus.len() == 1 { "" } else { "s" },
                format_cpus(cpus),
                if cpus.len() == 1 { "it" } else { "them" }
            ),
        })
    }

    pub(super) fn slowdown_lines(&self) -> Vec<String> {
        let lines = |Slowdown { workload, ns, estimate }: &Slowdown| {
            let SlowdownEstimate {
                share, low, high, shared, misses_per_second, misses_factor, ..
            } = *estimate;
            let (name, share) = (self.title(workload), percent(share));
            let [low, high] = [(100.0 * low).floor(), (100.0 * high).ceil()];
            let misses = [
                misses_per_second
                    .map(|rate| format!("{name} has {} llc-misses a second", count(rate as u64))),
                misses_factor.map(|factor| {
                    format!("this workload's own are then {factor:.1} times as many")
                }),
            ];
            let misses =
                misses.into_iter().flatten().reduce(|all, more| format!("{all}, and {more}"));
            [
                Some(format!(
                    "{share} ({low}% to {high}%) while {name} runs on {}, which cost {}",
                    place(shared),
                    duration(*ns)
                )),
                misses,
            ]
        };
        self.diagnosis.evidence.total.details.slowdowns().flat_map(lines).flatten().collect()
    }

    /// Why it cannot be told, and with an all-clear that it could.
    pub(super) fn interference_notes(&self) -> Vec<String> {
        let (is_clear, coverage) = (self.cause().is_none(), &self.diagnosis.coverage);
        let unknown =
            |why: &str| format!("Whether a neighbour slows it while it runs is not known: {why}.");
        let Some(found) = &self.diagnosis.evidence.total.details.interference else {
            let why = coverage
                .no_progress
                .as_deref()
                .unwrap_or("there were too few samples of its progress");
            return Vec::from_iter((is_clear && coverage.measures_stalls).then(|| unknown(why)));
        };
        let doubts = found.undecided.iter().map(|(doubt, workload)| match (doubt, self.title(workload)) {
            (Doubt::AlwaysRuns, name) => format!("{name} always runs beside it, or nearly, so there is too little time without {name} to compare with."),
            (Doubt::Coupled, name) => format!("It is slower while {name} runs, but one wakes the other. A call or a lock would explain that, so {name} is not blamed."),
            (Doubt::NoMisses, name) => format!("It is slower while {name} runs, but llc-misses show no cause. A lock in shared memory would explain that, so {name} is not blamed."),
            (Doubt::Unconfirmed, name) => format!("It is slower while {name} runs. No closer look has yet shown whether one calls the other."),
        });
        let conclusion = match (found.examined_ns, found.slowdowns.is_empty()) {
            (0, _) => is_clear.then(|| unknown("there were too few samples of its progress")),
            _ if found.has_unnamed_culprit => Some(
                "It is slower beside a neighbour that cannot be named: the root cgroup, one that is not measured, or one of two that always run together.".to_owned(),
            ),
            (_, true) => is_clear.then(|| {
                "Its progress was sampled, and no neighbour was shown to slow it.".to_owned()
            }),
            (_, false) => (!found.is_per_cycle).then(|| {
                "Cycles were not counted, so a lower clock frequency would look the same."
                    .to_owned()
            }),
        };
        conclusion.into_iter().chain(doubts).collect()
    }

    fn slowdown_of(&self, cause: &Cause) -> Option<&Slowdown> {
        let culprit = cause.culprit.as_ref()?;
        self.diagnosis.evidence.total.details.slowdowns().find(|it| it.workload.key == culprit.key)
    }
}

fn place(shared: SharedPart) -> &'static str {
    match shared {
        SharedPart::Core => "the same core",
        SharedPart::Cache => "the same cache",
        SharedPart::Package => "the same package",
    }
}
