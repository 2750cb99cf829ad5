//! What a search keeps of one workload: its worst window, and its episodes.

use std::cmp::Reverse;

use cgmeter_model::{Period, WallClock};

use super::{Candidate, Cause, Diagnosis, Episode, Evidence, Verdict};

/// Past twice this, only the worst episodes are kept.
const MOST_EPISODES: usize = 50;

/// An incident is an episode that costs this share of the time, or a kill.
const INCIDENT_SHARE: f64 = 0.1;

pub struct Subject {
    pub candidate: Candidate,
    pub worst: WorstWindow,
    pub episodes: Vec<Episode>,
    /// Its last window that was part of an incident, and the verdict then.
    pub incident: Option<(Period, &'static str)>,
    /// The number of the last window at whose end it still ran.
    pub running_in: Option<u64>,
}

#[derive(Default)]
pub struct WorstWindow {
    /// Whether it had a kill, whether anything held it back, and its harm for each second.
    pub rank: (bool, bool, u64),
    pub period: Period,
    pub clock: WallClock,
    pub reported_unix_ns: u64,
    /// Only for the whole host, where it would take too long to go back to each.
    pub diagnosis: Option<Box<Diagnosis>>,
}

impl Subject {
    pub fn lost_ns(&self) -> u64 {
        self.episodes.iter().map(|episode| episode.lost_ns).sum()
    }

    /// Returns whether earlier episodes had to make room.
    pub fn add_episode(
        &mut self,
        period: Period,
        cause: &Cause,
        evidence: &Evidence,
        calm_ns: u64,
    ) -> bool {
        let (lost_ns, oom_kills) = (cause.lost_ns, evidence.oom_kills());
        // A database's own I/O and a neighbour's are two things. Among neighbours, one may or may not stand out.
        let kind = |it: &Cause| {
            (
                it.verdict.name(),
                it.culprit.is_some() || matches!(it.verdict, Verdict::Neighbour { .. }),
            )
        };
        let goes_on = |last: &&mut Episode| {
            kind(&last.cause) == kind(cause) && is_soon_after(last.period, period, calm_ns)
        };
        if let Some(last) = self.episodes.last_mut().filter(goes_on) {
            let culprits = last.cause.culprit.as_ref().zip(cause.culprit.as_ref());
            last.has_other_culprits |= culprits.is_some_and(|(a, b)| a.key != b.key);
            (last.period, last.lost_ns, last.oom_kills) =
                (last.period.union(period), last.lost_ns + lost_ns, last.oom_kills + oom_kills);
            if lost_ns > last.cause.lost_ns {
                last.cause = cause.clone();
            }
            return false;
        }
        let is_full = self.episodes.len() >= 2 * MOST_EPISODES;
        if is_full {
            self.episodes = worst_first(std::mem::take(&mut self.episodes));
            self.episodes.truncate(MOST_EPISODES);
        }
        let (workload, cause) = (self.candidate.workload.clone(), cause.clone());
        self.episodes.push(Episode {
            period,
            workload,
            cause,
            lost_ns,
            oom_kills,
            has_other_culprits: false,
        });
        is_full
    }

    pub fn starts_an_incident(
        &mut self,
        period: Period,
        cause: &Cause,
        evidence: &Evidence,
        calm_ns: u64,
    ) -> bool {
        if evidence.total.share(cause.lost_ns) < INCIDENT_SHARE && evidence.oom_kills() == 0 {
            return false;
        }
        let last = self.incident.replace((period, cause.verdict.name()));
        last.is_none_or(|(last, verdict)| {
            verdict != cause.verdict.name() || !is_soon_after(last, period, calm_ns)
        })
    }
}

fn is_soon_after(earlier: Period, later: Period, calm_ns: u64) -> bool {
    later.end_unix_ns > earlier.end_unix_ns
        && later.start_unix_ns <= earlier.end_unix_ns.saturating_add(calm_ns)
}

pub fn worst_first(mut episodes: Vec<Episode>) -> Vec<Episode> {
    episodes.sort_by_key(|it| Reverse((it.oom_kills, it.lost_ns)));
    episodes
}
