//! Why a question has no answer.

use std::fmt;
use std::sync::Arc;

use cgmeter_model::Workload;
use cgmeter_model::text::escape_controls;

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
}

impl std::error::Error for NoDiagnosis {}

impl fmt::Display for NoDiagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoIntervals => write!(f, "the agent has not finished an interval yet"),
            Self::Ambiguous { query, candidates } => {
                writeln!(f, "`{query}` could be any of {} workloads:", candidates.len())?;
                for candidate in candidates.iter().take(LISTED) {
                    writeln!(
                        f,
                        "  {}  {}",
                        escape_controls(&candidate.title),
                        escape_controls(&candidate.id)
                    )?;
                }
                write!(f, "name one by its path")
            }
            Self::NotFound { query, searched, busiest } => {
                let among = match searched {
                    Searched::All => "",
                    Searched::Active => {
                        ", among those that ran or waited in this time (--since looks further back)"
                    }
                };
                write!(f, "no workload is called `{query}`, or has such a process{among}")?;
                let busiest = Vec::from_iter(busiest.iter().map(|it| it.title())).join(", ");
                if busiest.is_empty() { Ok(()) } else { write!(f, "; the busiest are {busiest}") }
            }
        }
    }
}
