//! Which parts of a recording are too old. An age is time that has passed, so a step of the wall clock
//! adds nothing to it.

use std::collections::BTreeMap;
use std::time::Duration;

use cgmeter_model::Period;
use log::warn;

use super::parts::Part;
use super::room::LEAST_PARTS;
use super::{file, read_file};
use crate::Block;

/// Between two runs of the agent, only the wall clock says how much time passed. A gap that is longer
/// than this is more likely a wrong clock than downtime, and counts for nothing. If it was real, the old
/// parts only stay a while longer.
const LONGEST_CREDIBLE_GAP_NS: u64 = 90 * 24 * 3600 * 1_000_000_000;

pub struct Ages {
    most: Duration,
    /// By each part's number, when its last interval ended on this run's monotonic clock. That is
    /// negative if it was before the boot.
    end_mono_ns: BTreeMap<u64, i128>,
    /// How long each part of an earlier run is. That run may have had a higher limit, or none.
    lengths: BTreeMap<u64, Duration>,
}

impl Ages {
    /// The ages of the parts that earlier runs have left. `first` is this run's first block.
    pub fn of_earlier_runs(parts: &[Part], first: &Block, most: Duration) -> Self {
        let mut ages = Self { most, end_mono_ns: BTreeMap::new(), lengths: BTreeMap::new() };
        let mut next_start_unix_ns = first.period.start_unix_ns;
        let mut age_ns = first.period.ns();
        for part in parts.iter().rev() {
            // A part that cannot be read is taken to end where the next begins.
            let periods = read_file(&part.path, |file| file.periods().map(Some));
            let periods = periods.ok().flatten().unwrap_or_default();
            let mut own_age_ns = age_ns;
            if let (Some(earliest), Some(last)) = (periods.first(), periods.last()) {
                let gap_ns = Period::new(last.end_unix_ns, next_start_unix_ns).ns();
                if gap_ns <= LONGEST_CREDIBLE_GAP_NS {
                    age_ns = age_ns.saturating_add(gap_ns);
                }
                // A clock that was behind and has been put right leaves a false gap.
                let by_the_clock_ns = first.period.end_unix_ns.checked_sub(last.end_unix_ns);
                own_age_ns = age_ns.min(by_the_clock_ns.unwrap_or(u64::MAX));
                // A part is from one run, so a gap within it is a step of the clock.
                let length_ns =
                    periods.iter().map(|period| period.ns()).fold(0, u64::saturating_add);
                ages.lengths.insert(part.number, Duration::from_nanos(length_ns));
                age_ns = age_ns.saturating_add(length_ns);
                next_start_unix_ns = earliest.start_unix_ns;
            }
            let end_mono_ns = i128::from(first.end_mono_ns) - i128::from(own_age_ns);
            ages.end_mono_ns.insert(part.number, end_mono_ns);
        }
        ages
    }

    pub fn note_write(&mut self, number: u64, last: &Block) {
        self.end_mono_ns.insert(number, last.end_mono_ns.into());
    }

    pub fn is_too_old(&mut self, part: &Part, now_mono_ns: u64) -> bool {
        self.of(part.number, now_mono_ns) > self.most
    }

    /// Removes the start of a part that reaches further back than one of this run could.
    pub fn trim(&mut self, part: &Part, now_mono_ns: u64) {
        let kept = self.most.saturating_sub(self.of(part.number, now_mono_ns));
        if let Some(length) = self.lengths.get_mut(&part.number)
            && *length > kept + longest_part(self.most)
        {
            *length = kept;
            // The recording must go on. The part goes as a whole in time.
            if let Err(err) = file::trim(&part.path, kept) {
                warn!("cannot drop the oldest intervals of {}: {err:#}", part.path.display());
            }
        }
    }

    /// The age of a part's last interval. That of a part that somebody has added counts from now.
    fn of(&mut self, number: u64, now_mono_ns: u64) -> Duration {
        let now_mono_ns = i128::from(now_mono_ns);
        let age_ns = now_mono_ns - *self.end_mono_ns.entry(number).or_insert(now_mono_ns);
        Duration::from_nanos(age_ns.clamp(0, u64::MAX.into()) as u64)
    }

    pub fn forget(&mut self, number: u64) {
        self.end_mono_ns.remove(&number);
        self.lengths.remove(&number);
    }
}

/// How long a part may be under a limit of `most_age`.
pub fn longest_part(most_age: Duration) -> Duration {
    most_age / LEAST_PARTS as u32
}
