//! Where a workload's time went, as one bar. Each part has a character of its own, so the bar
//! needs no colour.

use std::fmt;

use cgmeter_diagnose::{State, Verdict};
use cgmeter_model::Resource;
use cgmeter_model::text::escape_controls;

use super::Report;
use super::evidence::LEAST_SHARE;
use crate::view::figures::{duration, percent};

const WIDTH: usize = 60;

/// One stretch of the bar.
struct Segment {
    mark: char,
    words: String,
    ns: u64,
}

impl Report<'_> {
    /// The bar leaves out sleep, except for sleep on a workload that was itself held back.
    pub(super) fn write_bar(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut segments = Vec::new();
        for state in State::all() {
            let ns = self.diagnosis.evidence.time_in(state);
            segments.push(Segment { mark: mark(state), words: state_words(state).to_owned(), ns });
        }
        let dependency = self.dependency_segment();
        let total_words =
            if dependency.is_some() { "in all, not counting other sleep" } else { "not asleep" };
        segments.extend(dependency);
        let total_ns = segments.iter().map(|segment| segment.ns).fold(0, u64::saturating_add);
        if total_ns == 0 {
            return Ok(());
        }

        let mut bar = Vec::new();
        let mut legend = Vec::new();
        let mut share_so_far = 0.0;
        for Segment { mark, words, ns } in segments {
            let share = ns as f64 / total_ns as f64;
            share_so_far += share;
            bar.resize((WIDTH as f64 * share_so_far.min(1.0)).round() as usize, mark);
            if share >= LEAST_SHARE {
                legend.push(format!("{mark} {} {words}", percent(share)));
            }
        }
        // The total is shown because a workload that mostly sleeps has large shares of very little.
        writeln!(f, "  {}  {} {total_words}", String::from_iter(bar), duration(total_ns))?;
        writeln!(f, "  {}\n", escape_controls(&legend.join("   ")))
    }

    /// The sleep on another workload. It counts for no more than the time which that workload lost.
    fn dependency_segment(&self) -> Option<Segment> {
        let mut causes = self.diagnosis.causes.iter();
        let cause = causes.find(|cause| matches!(cause.verdict, Verdict::Dependency(_)))?;
        let words = format!("waiting for {}", self.title(cause.culprit.as_ref()?));
        Some(Segment { mark: 'W', words, ns: cause.lost_ns })
    }
}

fn mark(state: State) -> char {
    match state {
        State::Running => '█',
        State::Waiting => '░',
        State::Throttled => 'T',
        State::Stalled(Resource::Disk) => 'D',
        State::Stalled(Resource::Memory) => 'M',
        State::Stalled(Resource::Kernel) => 'K',
        State::Stalled(Resource::Interrupts) => 'I',
        State::Stalled(Resource::Steal) => 'S',
    }
}

pub fn state_words(state: State) -> &'static str {
    match state {
        State::Running => "running",
        State::Waiting => "waiting for a CPU",
        State::Throttled => "throttled",
        State::Stalled(Resource::Disk) => "stalled on disk",
        State::Stalled(Resource::Memory) => "stalled on memory",
        State::Stalled(Resource::Kernel) => "blocked in the kernel",
        State::Stalled(Resource::Interrupts) => "taken by interrupts",
        State::Stalled(Resource::Steal) => "taken by the hypervisor",
    }
}
