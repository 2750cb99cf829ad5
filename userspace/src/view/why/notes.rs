//! What an answer covers, and what it does not.

use cgmeter_diagnose::{Coverage, Diagnosis};
use cgmeter_model::LookGaps;

use super::Report;
use crate::view::figures::{duration, is_partial, percent};

/// The most workloads to name in a note.
const MOST_NAMED: usize = 3;

impl Report<'_> {
    /// The notes without which even an all-clear would mislead.
    pub(super) fn caveats(&self) -> Vec<String> {
        let Diagnosis { evidence, coverage, other_matches, .. } = self.diagnosis;
        let mut notes = Vec::from_iter(other_matches_note(other_matches));
        if self.cause().is_none() && !coverage.measures_stalls {
            notes.push(what_was_covered(coverage, evidence.looked_ns));
        }
        if self.cause().is_none() {
            notes.extend(self.unjudged_waits_notes());
        }
        if self.may_be_all_in_overflow() {
            notes.push(self.next_step());
        } else if evidence.maybe_in_overflow_ns != 0 {
            notes.push(format!(
                "For {} of this time it has no figures of its own: it was asleep, or is summed in \
                 `overflow`.",
                duration(evidence.maybe_in_overflow_ns)
            ));
        }
        notes
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let Diagnosis { evidence, coverage, usual_cpus, .. } = self.diagnosis;
        let mut notes = self.caveats();
        if self.cause().is_none() && coverage.measures_stalls {
            notes.push(what_was_covered(coverage, evidence.looked_ns));
        }
        if usual_cpus.is_none() {
            notes.push(
                no_past_note(coverage).unwrap_or("It has no past to compare with.").to_owned(),
            );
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
        notes.extend(self.interference_notes());
        notes.extend_from_slice(&coverage.notes);
        notes
    }
}

pub fn no_past_note(coverage: &Coverage) -> Option<&'static str> {
    (!coverage.has_past && !coverage.is_searched)
        .then_some("There is no past to compare with. `cgmeter run --record` keeps one.")
}

/// It stands in for the agent's own notes, where those are left out.
pub fn dropped_note(coverage: &Coverage) -> Option<String> {
    let how = if coverage.is_withheld { "with its token, --details" } else { "--details" };
    let note = format!("The agent had to drop some of what it measured; {how} says what.");
    coverage.has_dropped.then_some(note)
}

/// Says that the answer is about one of several workloads that the name stands for.
fn other_matches_note(titles: &[String]) -> Option<String> {
    if titles.is_empty() {
        return None;
    }
    let named = titles[..titles.len().min(MOST_NAMED)].join(", ");
    let rest = if titles.len() > MOST_NAMED { " and others" } else { "" };
    Some(format!("The name also stands for {named}{rest}. None fared worse than this one."))
}

/// Says which causes were looked for, so that an all-clear is not taken for more than it is.
pub fn what_was_covered(coverage: &Coverage, looked_ns: u64) -> String {
    if !coverage.measures_stalls {
        return "This covers only waits for a CPU. For some or all of the time, the agent or its \
                kernel could not show stalls."
            .to_owned();
    }
    let LookGaps { stacks: missed_stacks, calls, .. } = coverage.look_gaps;
    let has_looked = looked_ns != 0;
    let causes = [
        ("CPUs, limits, disks, memory, steal, uninterruptible sleep, softirqs", true),
        ("hard interrupts", !coverage.misses_hard_interrupts),
        ("freezes, crashes, refused forks", coverage.measures_states),
        ("file locks", has_looked && !missed_stacks || coverage.has_scanned_stacks),
        ("waits for replies", coverage.measures_replies && !calls),
    ];
    let list = |are_covered| {
        let causes = causes.iter().filter(|(_, is_covered)| *is_covered == are_covered);
        Vec::from_iter(causes.map(|(cause, _)| *cause)).join(", ")
    };
    let mut note = format!("This covers: {}.", list(true));
    if causes.iter().any(|(_, is_covered)| !is_covered) {
        note += &format!(" It does not cover: {}.", list(false));
    }
    note
}

/// If progress was not sampled, an answer about the whole host says so, and why.
pub fn no_progress_note(coverage: &Coverage) -> Option<String> {
    let reason = coverage.no_progress.as_ref()?;
    Some(format!("Whether neighbours slow a workload while it runs is not known: {reason}."))
}

#[cfg(test)]
mod tests {
    use cgmeter_diagnose::{Diagnoser, Usual};
    use cgmeter_model::Health;
    use cgmeter_testing::history::{busy, interval};
    use cgmeter_testing::sample::container;

    use crate::view::why::{Reports, json_of};

    #[test]
    fn an_all_clear_does_not_cover_what_the_agent_could_not_see() {
        let note = |change: fn(&mut Health)| {
            let mut interval = interval(0, vec![busy(&container("web"), 0.5, None)]);
            interval.health.measures_replies = true;
            change(&mut interval.health);
            let mut diagnoser = Diagnoser::new(Some("web"));
            diagnoser.add_interval(interval);
            let answer = json_of(diagnoser);
            let note = answer["notes"][0].as_str().unwrap();
            note.split_once("It does not cover: ").map(|(_, missed)| missed.to_owned())
        };
        assert_eq!(note(|health| health.looked_ns = 1), None);
        assert_eq!(note(|health| health.has_scanned_stacks = true), None);
        assert_eq!(note(|_| ()).unwrap(), "file locks.");
        let without_sockets = note(|health| health.measures_replies = false);
        assert_eq!(without_sockets.unwrap(), "file locks, waits for replies.");
        assert!(note(|health| health.measures_states = false).unwrap().starts_with("freezes"));
        assert!(note(|health| health.misses_hard_interrupts = true).unwrap().starts_with("hard"));
    }

    #[test]
    fn an_all_clear_is_one_line_unless_something_was_dropped() {
        for (has_dropped, lines) in [(false, 1), (true, 2)] {
            let reports = |query| {
                let mut interval = interval(0, vec![busy(&container("web"), 0.5, None)]);
                interval.health.has_dropped = has_dropped;
                let mut diagnoser = Diagnoser::new(query);
                diagnoser.add_interval(interval);
                Reports::new(diagnoser.conclude(&Usual::default()).unwrap(), Vec::new(), 5)
            };
            assert_eq!(reports(None).of_the_host(false).lines().count(), lines);
            assert_eq!(reports(Some("web")).of_the_workload(false).lines().count(), lines);
        }
    }

    #[test]
    fn an_answer_about_one_of_several_replicas_names_the_others() {
        let pods = [("vault-0", 0.1), ("vault-1", 0.7), ("vault-2", 0.2)];
        let rows = pods.map(|(pod, cpus)| busy(&container(pod), cpus, None));
        let mut diagnoser = Diagnoser::new(Some("vault"));
        diagnoser.add_interval(interval(0, rows.into()));
        let answer = json_of(diagnoser);
        assert_eq!(answer["name"], "shop/vault-1");
        let note =
            "The name also stands for shop/vault-0, shop/vault-2. None fared worse than this one.";
        assert_eq!(answer["notes"][0], note);
    }
}
