//! What an answer covers, and what it does not.

use cgmeter_diagnose::{Coverage, Diagnosis};

use super::Report;
use crate::view::figures::{duration, is_partial, percent};

impl Report<'_> {
    pub(super) fn notes(&self) -> Vec<String> {
        let Diagnosis { evidence, coverage, .. } = self.diagnosis;
        let sampled = evidence.total.usage.wait_coverage().filter(|it| is_partial(*it)).map(|share| {
            format!(
                "Past the overhead budget, the lengths and causes of waits under 1 ms come from a sample: \
                 {} of all waits. The totals and the longer waits are exact.",
                percent(share)
            )
        });
        let earlier = evidence.findings.look_age_ns.map(|ns| {
            format!("The causes of its stalls were seen {} earlier. The stalls have gone on alike since.", duration(ns))
        });
        let covered =
            self.cause().is_none().then(|| what_was_covered(coverage, evidence.looked_ns));
        let meter = self.diagnosis.behind_the_meter_ns.map(|ns| {
            format!("It waited {} behind others, mostly behind cgmeter itself.", duration(ns))
        });
        let own = [covered, sampled, earlier, meter].into_iter().flatten();
        own.chain(self.interference_notes()).chain(coverage.notes.clone()).collect()
    }
}

/// For an all-clear.
pub fn what_was_covered(coverage: &Coverage, looked_ns: u64) -> String {
    const ALWAYS: &str =
        "This covers CPUs, quotas, disks, memory, interrupts, steal and uninterruptible sleep";
    match (coverage.measures_stalls, looked_ns) {
        (false, _) => {
            "This covers only waits for a CPU. For some or all of the time, the agent or its kernel could not show stalls."
                .to_owned()
        }
        (true, 0) => format!(
            "{ALWAYS}. Waits for file locks, asynchronous I/O and other workloads take a closer look: run `cgmeter why` without --from."
        ),
        (true, _) => format!(
            "{ALWAYS}. A closer look of {} also covered file locks, and calls to other workloads on this host.",
            duration(looked_ns)
        ),
    }
}

/// For an answer about the whole host.
pub fn of_progress(coverage: &Coverage) -> Option<String> {
    Some(format!(
        "Whether neighbours slow a workload while it runs is not known: {}.",
        coverage.no_progress.as_ref()?
    ))
}
