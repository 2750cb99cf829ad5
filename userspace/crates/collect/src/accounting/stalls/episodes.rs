//! Follows each workload's stalls: when they begin or change, which calls for a closer look, and
//! which look explains which of them.

use std::collections::HashMap;
use std::sync::Arc;

use cgmeter_model::{Key, Resource};

use super::{MEASURED, Sighting, StallRecord};
use crate::accounting::look_budget::{LOOK_NS, Urgency};

const SECOND: u64 = 1_000_000_000;

/// How long a workload that has had a look must leave the last one to others.
const PAUSE_NS: u64 = 30 * SECOND;

/// How long causes are good for, while the stalls go on unchanged.
const REFRESH_NS: u64 = 60 * SECOND;

/// An episode begins with a stall of one part in this many of the time.
const LEAST_PART: u64 = 10;

/// It ends after this long without. A stall that does not end is seen only at each reading.
const QUIET_NS: u64 = 3 * SECOND;
const QUIET_WHILE_HUNG_NS: u64 = 25 * SECOND;

/// A look that ends within this time of an episode's start has seen too little to rule anything out.
const PREMATURE_NS: u64 = SECOND;

/// Another begins if the mean length of a stall changes by this factor.
const CHANGE: u64 = 3;

pub struct Episodes {
    watched: HashMap<Key, Watched>,
    checked_ns: u64,
}

#[derive(Default)]
struct Watched {
    /// Since the last check: the stalls by [`MEASURED`], how many ended, and whether it was killed.
    recent_ns: [u64; 3],
    ended: u64,
    was_killed: bool,
    /// The part of `recent_ns` that was in an interval which has ended.
    closed_ns: [u64; 3],
    /// What `recent_ns` was at the last check that found any.
    checked_ns: [u64; 3],
    /// The stalls that no look has explained yet.
    unexplained_ns: [u64; 3],
    episode: Option<Episode>,
    explanation: Option<Explanation>,
    /// The interval's stalls so far.
    interval: StallRecord,
    /// When a look was last taken for its sake.
    served_ns: Option<u64>,
}

struct Episode {
    began_ns: u64,
    /// The longest among [`MEASURED`].
    kind: Option<usize>,
    /// `None` while none has ended.
    mean_ns: Option<u64>,
    last_stalled_ns: u64,
    has_kill: bool,
    /// Whether it has had a kill, or at its last check a stall of half of the time.
    is_serious: bool,
}

struct Explanation {
    sighting: Arc<Sighting>,
    at_ns: u64,
    looked_ns: u64,
}

impl Episodes {
    pub fn new(now_ns: u64) -> Self {
        Self { watched: HashMap::new(), checked_ns: now_ns }
    }

    pub fn add_stalls(&mut self, key: Key, resource: Resource, ns: u64, ended: u64) {
        let watched = self.watched.entry(key).or_default();
        watched.ended += ended;
        if resource == Resource::Disk {
            watched.interval.disk_stalls += ended;
        }
        if let Some(at) = MEASURED.iter().position(|it| *it == resource) {
            watched.recent_ns[at] += ns;
        }
    }

    pub fn add_kill(&mut self, key: Key) {
        self.watched.entry(key).or_default().was_killed = true;
    }

    /// To be called about once a second.
    pub fn check(&mut self, now_ns: u64) {
        let elapsed_ns = now_ns - std::mem::replace(&mut self.checked_ns, now_ns);
        self.watched.values_mut().for_each(|watched| watched.check(now_ns, elapsed_ns));
    }

    /// How urgently any workload's stalls call for a whole look, if they do.
    pub fn urgency(&self, now_ns: u64) -> Option<Urgency> {
        self.watched.values().filter_map(|watched| watched.urgency(now_ns)).min()
    }

    /// Notes that a whole look begins, for the sake of all that are unexplained.
    pub fn note_look(&mut self, now_ns: u64) {
        for watched in self.watched.values_mut().filter(|watched| watched.is_unexplained()) {
            watched.served_ns = Some(now_ns);
        }
    }

    pub fn is_going_on(&self, key: &Key) -> bool {
        self.watched.get(key).is_some_and(|watched| watched.episode.is_some())
    }

    pub fn is_any_going_on(&self) -> bool {
        self.watched.values().any(|watched| watched.episode.is_some())
    }

    /// Those that a look should explain, the worst first.
    pub fn stalled(&self) -> Vec<Key> {
        let rank = |it: &Watched| {
            (
                it.was_killed || it.episode.is_some(),
                it.recent_ns.iter().chain(&it.unexplained_ns).sum::<u64>(),
            )
        };
        let ranked = self.watched.iter().map(|(key, watched)| (rank(watched), key));
        let mut ranked = Vec::from_iter(
            ranked.filter(|((is_in_episode, ns), _)| *is_in_episode || *ns >= SECOND / 200),
        );
        ranked.sort_unstable_by(|a, b| b.cmp(a));
        ranked.into_iter().map(|(_, key)| key.clone()).collect()
    }

    /// Whether the workload has lately been stalled on memory.
    pub fn has_memory_stalls(&self, key: &Key) -> bool {
        let Some(watched) = self.watched.get(key) else { return false };
        let [_, memory_ns, _] =
            plus(plus(watched.recent_ns, watched.unexplained_ns), watched.checked_ns);
        memory_ns != 0
    }

    /// Whether a look that has lasted `looked_ns` knows enough to replace what is known of a workload.
    pub fn is_improved_by(&self, key: &Key, looked_ns: u64) -> bool {
        let known = self.watched.get(key).and_then(|it| it.explanation.as_ref());
        known.is_none_or(|known| looked_ns >= known.looked_ns.min(LOOK_NS))
    }

    pub fn explain(&mut self, key: Key, sighting: Sighting, at_ns: u64, looked_ns: u64) {
        self.watched.entry(key).or_default().explanation =
            Some(Explanation { sighting: sighting.into(), at_ns, looked_ns });
    }

    /// The stalls of the interval that began at `start_ns` and ends now.
    pub fn close(&mut self, start_ns: u64, now_ns: u64) -> HashMap<Key, StallRecord> {
        let mut all = HashMap::new();
        self.watched.retain(|key, watched| {
            // What has come since the last check is this interval's, though the next check judges it.
            watched.unexplained_ns = plus(watched.unexplained_ns, watched.unclosed_ns());
            watched.closed_ns = watched.recent_ns;
            watched.attribute();
            let mut record = std::mem::take(&mut watched.interval);
            let at_ns = watched.explanation.as_ref().map(|it| it.at_ns);
            record.look_age_ns =
                at_ns.and_then(|ns| start_ns.checked_sub(ns)).filter(|ns| *ns > LOOK_NS);
            all.insert(key.clone(), record);
            let has_recent = watched.recent_ns != [0; 3] || watched.was_killed;
            has_recent
                || watched.episode.is_some()
                || watched.served_ns.is_some_and(|ns| now_ns - ns < PAUSE_NS)
        });
        all
    }
}

impl Watched {
    fn check(&mut self, now_ns: u64, elapsed_ns: u64) {
        self.unexplained_ns = plus(self.unexplained_ns, self.unclosed_ns());
        let (recent_ns, ended) = (self.recent_ns, self.ended);
        (self.recent_ns, self.closed_ns, self.ended) = Default::default();
        let total_ns: u64 = recent_ns.iter().sum();
        let has_kill = std::mem::take(&mut self.was_killed);
        if has_kill || total_ns > elapsed_ns / LEAST_PART {
            self.checked_ns = recent_ns;
            let is_serious = has_kill || total_ns > elapsed_ns / 2;
            let kind = (0..MEASURED.len()).find(|at| recent_ns[*at] > total_ns / 4 * 3);
            let new = Episode {
                began_ns: now_ns,
                kind,
                mean_ns: total_ns.checked_div(ended),
                last_stalled_ns: now_ns,
                has_kill,
                is_serious,
            };
            match &mut self.episode {
                Some(old) if old.is_like(&new) => {
                    (old.last_stalled_ns, old.is_serious) = (now_ns, is_serious || old.has_kill)
                }
                _ => {
                    // A look that is going on has seen the change itself, if too briefly for a guess.
                    self.explanation
                        .take_if(|it| now_ns - it.at_ns > elapsed_ns || it.sighting.is_partial);
                    self.episode = Some(new);
                }
            }
        }
        if self.explanation.is_some() {
            self.attribute();
        }
        self.episode.take_if(|it| {
            now_ns - it.last_stalled_ns > it.mean_ns.map_or(QUIET_WHILE_HUNG_NS, |_| QUIET_NS)
        });
        if self.episode.is_none() {
            self.explanation.take_if(|it| now_ns - it.at_ns > QUIET_NS);
        }
    }

    fn urgency(&self, now_ns: u64) -> Option<Urgency> {
        let episode = self.episode.as_ref()?;
        if !self.is_unexplained() {
            let age_ns = now_ns - self.explanation.as_ref()?.at_ns;
            return (age_ns >= REFRESH_NS).then_some(Urgency::Routine);
        }
        let has_paused = self.served_ns.is_none_or(|ns| now_ns - ns >= PAUSE_NS);
        Some(if episode.is_serious && has_paused { Urgency::Serious } else { Urgency::New })
    }

    fn is_unexplained(&self) -> bool {
        let Some(episode) = &self.episode else { return false };
        self.explanation.as_ref().is_none_or(
            |Explanation { sighting, at_ns, looked_ns, .. }| {
                let is_premature = *at_ns < episode.began_ns + PREMATURE_NS;
                let is_from_brief_look = *looked_ns < LOOK_NS;
                is_from_brief_look
                    || (is_premature && (sighting.is_partial || !sighting.is_telling))
            },
        )
    }

    fn unclosed_ns(&self) -> [u64; 3] {
        std::array::from_fn(|at| self.recent_ns[at] - self.closed_ns[at])
    }

    fn attribute(&mut self) {
        let sighting = self.explanation.as_ref().map(|explanation| &explanation.sighting);
        self.interval.add(sighting, std::mem::take(&mut self.unexplained_ns));
    }
}

impl Episode {
    fn is_like(&self, other: &Self) -> bool {
        let means_ns = self.mean_ns.zip(other.mean_ns);
        (self.has_kill || !other.has_kill)
            && self.kind.zip(other.kind).is_none_or(|(a, b)| a == b)
            && means_ns.is_none_or(|(a, b)| a.max(b) <= CHANGE * a.min(b))
    }
}

fn plus(a: [u64; 3], b: [u64; 3]) -> [u64; 3] {
    std::array::from_fn(|at| a[at] + b[at])
}
