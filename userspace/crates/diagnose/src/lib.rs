//! From intervals to verdicts, with their evidence and advice. Nothing here does I/O or has any
//! wording: `view::why` has that.
//!
//! [`attribute`] shares out the losses of one interval. A `Judge` then decides, for a window of
//! intervals, which losses are harm and whose doing they are. A [`Diagnoser`] asks it about one window,
//! and a [`Search`] about one after another.

#![forbid(unsafe_code)]

mod advice;
mod attribution;
mod causes;
mod changes;
mod coverage;
mod cpu_load;
mod diagnoser;
mod diagnosis;
mod error;
mod evidence;
mod group;
mod incidents;
mod intent;
mod jobs;
mod judge;
mod pod_name;
mod query;
mod search;
mod side;
mod slowness;
mod stable_name;
mod subject;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_churn;
#[cfg(test)]
mod tests_of_names;
#[cfg(test)]
mod tests_of_principles;
#[cfg(test)]
mod tests_of_replies;
#[cfg(test)]
mod tests_of_the_past;
pub mod thresholds;
mod timeline;
mod usual;
mod verdict;
mod window;

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::{Interval, Key, Row, Workload};

pub use self::advice::{Advice, Step};
pub use self::attribution::attribute;
pub use self::causes::Crowding;
pub use self::changes::{Change, Comparison, Figure, WorkloadChanges};
pub use self::coverage::Coverage;
pub use self::diagnoser::Diagnoser;
pub use self::diagnosis::{Diagnosis, Severity, Victim};
pub use self::error::{NoDiagnosis, Searched};
pub use self::evidence::{Evidence, State};
pub use self::group::Instances;
pub use self::incidents::{Incident, IncidentVictim, Onset};
pub use self::intent::Weights;
pub use self::jobs::JOBS;
pub use self::query::{Candidate, MatchQuality};
pub use self::search::Search;
pub use self::side::Side;
pub use self::slowness::{Slowness, UsualWaits, reply_ns};
pub use self::subject::Episode;
pub use self::timeline::{PARTS, TimelinePart, Timelines, WAIT_BOUNDS_NS};
pub use self::usual::Usual;
pub use self::verdict::{Cause, Slow, Verdict};

/// How many workloads to suggest if none matches.
const SUGGESTED: usize = 6;

#[derive(Debug)]
pub struct Answer {
    /// The query's workload. With no query, all that were held back, the worst first.
    pub diagnoses: Vec<Diagnosis>,
    /// With no query, in the order in which they began.
    pub incidents: Vec<Incident>,
    pub coverage: Coverage,
}

/// `None` if no workload did anything.
fn busiest(interval: &Interval) -> Option<Vec<Arc<Workload>>> {
    let is_busy = |row: &&Row| row.activity_ns() != 0 && row.workload.path().is_some();
    let mut rows = Vec::from_iter(interval.all_rows().filter(is_busy));
    rows.sort_by_cached_key(|row| Reverse(row.activity_ns()));
    (!rows.is_empty()).then(|| rows.iter().take(SUGGESTED).map(|it| it.workload.clone()).collect())
}

/// Whether a workload with no row in the interval may still have been active.
fn has_overflow(interval: &Interval) -> bool {
    interval.all_rows().any(|row| row.workload.key == Key::Overflow)
}

fn is_present(row: &Row) -> bool {
    row.usage.is_active() || row.activity_ns() != 0 || judge::may_be_held_back(row)
}

fn has_run(Row { usage, .. }: &Row) -> bool {
    usage.cpu_ns() != 0 || usage.wait_ns() != 0
}
