//! What an answer covers, and what it does not.

use cgmeter_diagnose::{Coverage, Diagnosis};

use super::Report;
use crate::view::figures::{duration, is_partial, percent};

impl Report<'_> {
    pub(super) fn notes(&self) -> Vec<String> {
        let Diagnosis { evidence, coverage, .. } = self.diagnosis;
        let mut notes = Vec::new();
        if self.cause().is_none() {
            notes.push(what_was_covered(coverage, evidence.looked_ns));
        }
        if let Some(share) = evidence.total.usage.wait_coverage()
            && is_partial(share)
        {
            notes.push(format!(
                "cgmeter reached its overhead budget, so it sampled {} of the waits. The lengths and \
                 causes of waits under 1 ms are estimates. The totals and the longer waits are exact.",
                percent(share)
            ));
        }
        if let Some(age_ns) = evidence.findings.look_age_ns {
            notes.push(format!(
                "The causes of its stalls come from a closer look {} earlier. The stalls have been \
                 much the same since.",
                duration(age_ns)
            ));
        }
        if let Some(wait_ns) = self.diagnosis.behind_the_meter_ns {
            let waited = duration(wait_ns);
            notes.push(format!("It waited {waited} behind others, mostly behind cgmeter itself."));
        }
        notes.extend(self.interference_notes());
        notes.extend_from_slice(&coverage.notes);
        notes
    }
}

/// Says which causes were looked for, so that an all-clear is not taken for more than it is.
pub fn what_was_covered(coverage: &Coverage, looked_ns: u64) -> String {
    const ALWAYS: &str =
        "This covers CPUs, quotas, disks, memory, interrupts, steal and uninterruptible sleep";
    if !coverage.measures_stalls {
        "This covers only waits for a CPU. For some or all of the time, the agent or its kernel \
         could not show stalls."
            .to_owned()
    } else if looked_ns == 0 {
        format!(
            "{ALWAYS}. To cover file locks, asynchronous I/O and calls to other workloads too, run \
             `cgmeter why` without --from."
        )
    } else {
        format!(
            "{ALWAYS}. A closer look of {} also covered file locks, and calls to other workloads \
             on this host.",
            duration(looked_ns)
        )
    }
}

/// If progress was not sampled, an answer about the whole host says so, and why.
pub fn no_progress_note(coverage: &Coverage) -> Option<String> {
    let reason = coverage.no_progress.as_ref()?;
    Some(format!("Whether neighbours slow a workload while it runs is not known: {reason}."))
}
