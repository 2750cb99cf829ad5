//! Where a workload's time went, as one bar. Each part has a character of its own, so it needs no colour.

use std::fmt;

use cgmeter_diagnose::{Diagnosis, State, Verdict};
use cgmeter_model::Resource;
use cgmeter_model::text::escape_controls;

use super::Report;
use super::evidence::LEAST_SHARE;
use crate::view::figures::{duration, percent};

const WIDTH: usize = 60;

impl Report<'_> {
    /// Sleep is left out, unless it was spent on a workload that was itself held back, and then it
    /// counts for no more than that one lost.
    pub(super) fn write_bar(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Diagnosis { evidence, causes, .. } = self.diagnosis;
        let states = State::all().map(|state| {
            let (mark, words) = mark_and_words(state);
            (mark, words.to_owned(), evidence.time_in(state))
        });
        let dependency = causes.iter().find(|it| matches!(it.verdict, Verdict::Dependency(_)));
        let dependency = dependency.and_then(|it| {
            Some(('W', format!("waiting for {}", self.title(it.culprit.as_ref()?)), it.lost_ns))
        });
        let whole = if dependency.is_some() { "in all, other sleep aside" } else { "not asleep" };
        let parts = Vec::from_iter(states.chain(dependency));
        let all_ns = parts.iter().map(|(.., ns)| *ns).fold(0, u64::saturating_add);
        if all_ns == 0 {
            return Ok(());
        }
        let (mut so_far, mut bar, mut legend) = (0.0, Vec::new(), Vec::new());
        for (mark, words, ns) in parts {
            let share = ns as f64 / all_ns as f64;
            so_far += share;
            bar.resize((WIDTH as f64 * so_far.min(1.0)).round() as usize, mark);
            legend.extend(
                (share >= LEAST_SHARE).then(|| format!("{mark} {} {words}", percent(share))),
            );
        }
        // A workload that is nearly always asleep has large shares of very little.
        writeln!(f, "  {}  {} {whole}", String::from_iter(bar), duration(all_ns))?;
        writeln!(f, "  {}\n", escape_controls(&legend.join("   ")))
    }
}

pub fn mark_and_words(state: State) -> (char, &'static str) {
    match state {
        State::Running => ('█', "running"),
        State::Waiting => ('░', "waiting for a CPU"),
        State::Throttled => ('T', "throttled"),
        State::Stalled(Resource::Disk) => ('D', "stalled on disk"),
        State::Stalled(Resource::Memory) => ('M', "stalled on memory"),
        State::Stalled(Resource::Kernel) => ('K', "blocked in the kernel"),
        State::Stalled(Resource::Interrupts) => ('I', "taken by interrupts"),
        State::Stalled(Resource::Steal) => ('S', "taken by the hypervisor"),
    }
}
