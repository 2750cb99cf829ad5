//! What a search keeps of one workload: its worst window, and its episodes.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::{Period, Workload};

use super::incidents::goes_on;
use super::{Candidate, Cause, Diagnosis, Severity, Verdict};

/// Past twice this, only the worst episodes are kept.
const MOST_EPISODES: usize = 50;

pub struct Subject {
    pub candidate: Candidate,
    pub worst: Option<Box<Diagnosis>>,
    pub worst_rank: WindowRank,
    pub episodes: Vec<Episode>,
    /// The number of the last window at whose end it still ran.
    pub running_in: Option<u64>,
}

/// The verdict's severity, and then how much time the workload lost or cost others in each second.
pub type WindowRank = (Severity, u64);

/// A time in which one workload was held back in one way.
#[derive(Clone, Debug)]
pub struct Episode {
    pub period: Period,
    pub workload: Arc<Workload>,
    /// The first cause of its worst window.
    pub cause: Cause,
    pub lost_ns: u64,
    pub oom_kills: u64,
    /// Whether some of its windows had another culprit.
    pub has_other_culprits: bool,
}

impl Subject {
    pub fn new(candidate: Candidate) -> Self {
        Self {
            candidate,
            worst: None,
            worst_rank: WindowRank::default(),
            episodes: Vec::new(),
            running_in: None,
        }
    }

    pub fn lost_ns(&self) -> u64 {
        self.episodes.iter().map(|episode| episode.lost_ns).sum()
    }

    /// Returns whether earlier episodes had to make room.
    pub fn add_episode(&mut self, period: Period, cause: &Cause, oom_kills: u64) -> bool {
        let lost_ns = cause.lost_ns;
        // A database's own I/O and a neighbour's are two things. Among neighbours, one may or may not stand out.
        let kind = |cause: &Cause| {
            let is_of_others =
                cause.culprit.is_some() || matches!(cause.verdict, Verdict::Neighbour { .. });
            (cause.verdict.name(), is_of_others)
        };
        if let Some(last) = self.episodes.last_mut()
            && kind(&last.cause) == kind(cause)
            && goes_on(last.period, period)
        {
            let culprits = last.cause.culprit.as_ref().zip(cause.culprit.as_ref());
            last.has_other_culprits |= culprits.is_some_and(|(a, b)| a.key != b.key);
            last.period = last.period.union(period);
            last.lost_ns += lost_ns;
            last.oom_kills += oom_kills;
            if lost_ns > last.cause.lost_ns {
                last.cause = Cause { is_standing: last.cause.is_standing, ..cause.clone() };
            }
            return false;
        }
        let is_full = self.episodes.len() >= 2 * MOST_EPISODES;
        if is_full {
            self.episodes = worst_first(std::mem::take(&mut self.episodes));
            self.episodes.truncate(MOST_EPISODES);
        }
        self.episodes.push(Episode {
            period,
            workload: self.candidate.workload.clone(),
            cause: cause.clone(),
            lost_ns,
            oom_kills,
            has_other_culprits: false,
        });
        is_full
    }
}

pub fn worst_first(mut episodes: Vec<Episode>) -> Vec<Episode> {
    episodes.sort_by_key(|episode| Reverse((episode.oom_kills, episode.lost_ns)));
    episodes
}
