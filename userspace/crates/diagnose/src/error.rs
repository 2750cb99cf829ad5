//! Why a question has no answer.

use std::fmt;
use std::sync::Arc;

use cgmeter_model::Workload;

use crate::query::Candidate;

/// The most candidates to list in an error.
const LISTED: usize = 12;

#[derive(Debug)]
pub enum NoDiagnosis {
    NoIntervals,
    Ambiguous { query: String, candidates: Vec<Candidate> },
    NotFound { query: String, searched: Searched, busiest: Vec<Arc<Workload>> },
}

/// Which workloads the query was tried on.
#[derive(Clone, Copy, Debug)]
pub enum Searched {
    All,
    /// Those that ran or waited.
    Active,
    /// Those of them that were not summed as `overflow`.
    OutsideOverflow,
}

impl NoDiagnosis {
    /// The lines to show below the message, which itself is one line.
    pub fn listing(&self) -> Vec<String> {
        let Self::Ambiguous { candidates, .. } = self else { return Vec::new() };
        let line = |Candidate { title, id, .. }: &Candidate| format!("  {title}  {id}");
        candidates.iter().take(LISTED).map(line).collect()
    }
}

impl std::error::Error for NoDiagnosis {}

impl fmt::Display for NoDiagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoIntervals => write!(f, "the agent has not finished an interval yet"),
            Self::Ambiguous { query, candidates } => {
                let count = candidates.len();
                write!(f, "`{query}` could be any of {count} workloads; name one by its path")
            }
            Self::NotFound { query, searched, busiest } => {
                let among = match searched {
                    Searched::All => "",
                    Searched::Active => {
                        ", among those that ran or waited in this time (--since looks further back)"
                    }
                    Searched::OutsideOverflow => {
                        ", among those with rows of their own (it may be in `overflow`, which a \
                         larger --max-workloads avoids)"
                    }
                };
                write!(f, "no workload is called `{query}`, or has such a process{among}")?;
                let busiest = Vec::from_iter(busiest.iter().map(|it| it.title())).join(", ");
                if busiest.is_empty() { Ok(()) } else { write!(f, "; the busiest are {busiest}") }
            }
        }
    }
}
