//! Notices events that the PMU accepts but does not count.

use cgmeter_events::Event;
use cgmeter_model::Usage;

use crate::accounting::frozen_events;

#[derive(Default)]
pub struct FrozenCounters {
    /// The raw sum of everything but idle since the start.
    lifetime: Usage,
}

impl FrozenCounters {
    /// Takes in an interval's raw sum of everything but idle, and returns whether each event is frozen.
    pub fn check(&mut self, events: &[Event], busy: &Usage) -> Vec<bool> {
        self.lifetime.add(busy);
        frozen_events(events, busy, &self.lifetime)
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::EventCount;

    use super::*;

    #[test]
    fn an_event_that_has_counted_once_is_believed_when_it_reads_zero() {
        const SECOND: u64 = 1_000_000_000;
        let events = cgmeter_testing::select(&["cache-misses".into()]).unwrap().events;
        let mut frozen = FrozenCounters::default();
        let verdicts = [0, 7, 0].map(|count| {
            let mut busy = Usage::of(SECOND, 0);
            busy.events = [EventCount::new(count, SECOND)].into_iter().collect();
            frozen.check(&events, &busy)[0]
        });
        assert_eq!(verdicts, [true, false, false]);
    }
}
