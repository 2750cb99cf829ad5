//! Polls the events that count for a whole package, such as uncore boxes and RAPL. They
//! cannot be charged to a cgroup, so no context switch reads them.

use std::collections::BTreeMap;

use cgmeter_events::Plan;
use cgmeter_model::{EventCount, Scope, Usage};
use log::warn;

use super::availability::Uncountable;
use super::perf::{PerfGroup, Times};

pub struct Packages {
    columns: usize,
    /// By package and column: one for each box and each CPU that it is read on.
    counters_of_boxes: BTreeMap<(u32, usize), Vec<BoxCounters>>,
}

/// Each box's count and times, in the order of [`Packages`]'s counters.
#[derive(Default)]
pub struct BoxReadings(Vec<BoxDelta>);

/// `None` if the box could not be read.
type BoxDelta = Option<(u64, Times)>;

struct BoxCounters {
    /// `None` if it could not be opened, which makes the sum unknown.
    group: Option<PerfGroup>,
    last: (u64, Times),
}

impl Packages {
    /// Starts the package events that can be counted. The kernel multiplexes those that do not fit a box.
    pub fn start(plan: &Plan, uncountable: &[Option<Uncountable>]) -> Self {
        let mut counters_of_boxes = BTreeMap::<_, Vec<_>>::new();
        let polled =
            plan.columns.iter().enumerate().filter(|(_, event)| event.scope == Scope::Package);
        for (column, event) in polled.filter(|(column, _)| uncountable[*column].is_none()) {
            for counter in &event.counters {
                for &cpu in counter.cpus.iter().flatten() {
                    let group = PerfGroup::of(&[counter.encoding], cpu, false)
                        .and_then(|group| group.enable(true).map(|()| group))
                        .inspect_err(|err| {
                            warn!("cannot count {event} on {} of CPU {cpu}: {err}", counter.pmu);
                        });
                    let package = plan.packages.get(&cpu).copied().unwrap_or(0);
                    let counters = BoxCounters { group: group.ok(), last: Default::default() };
                    counters_of_boxes.entry((package, column)).or_default().push(counters);
                }
            }
        }
        Self { columns: plan.columns.len(), counters_of_boxes }
    }

    /// Reads every box. This changes no state, so a reading that is thrown away loses no counts.
    pub fn read(&self) -> BoxReadings {
        let counters_of_boxes = self.counters_of_boxes.values().flatten();
        BoxReadings(counters_of_boxes.map(|counters| counters.group.as_ref()?.read()).collect())
    }

    /// Each package's estimates since the last readings that were passed here. Its usage has
    /// nothing but events, and their counted time is out of the interval's length.
    pub fn usages(&mut self, readings: BoxReadings, interval_ns: u64) -> BTreeMap<u32, Usage> {
        let mut usages = BTreeMap::<_, Usage>::new();
        let mut readings = readings.0.into_iter();
        for (&(package, column), counters_of_boxes) in &mut self.counters_of_boxes {
            let deltas: Vec<_> = counters_of_boxes
                .iter_mut()
                .map(|counters| counters.delta(readings.next()?))
                .collect();
            let Usage { events, charged_ns, .. } = usages.entry(package).or_default();
            *charged_ns = interval_ns;
            events.resize(self.columns, EventCount::default());
            events[column] = sum(&deltas, interval_ns).unwrap_or_default();
        }
        usages
    }
}

impl BoxCounters {
    fn delta(&mut self, reading: BoxDelta) -> BoxDelta {
        let (count, times) = reading?;
        let (last_count, last) = std::mem::replace(&mut self.last, (count, times));
        let enabled_ns = times.enabled_ns.checked_sub(last.enabled_ns)?;
        let running_ns = times.running_ns.checked_sub(last.running_ns)?;
        Some((count.checked_sub(last_count)?, Times { enabled_ns, running_ns }))
    }
}

/// Scales each box by its own running time. If any box did not run, the sum is unknown.
fn sum(deltas: &[BoxDelta], interval_ns: u64) -> Option<EventCount> {
    let mut totals = EventCount::new(0, interval_ns);
    for delta in deltas {
        let (count, Times { enabled_ns, running_ns }) = (*delta)?;
        let scale = |value: u64, numerator: u64, denominator: u64| {
            u64::try_from(
                (u128::from(value) * u128::from(numerator)).checked_div(denominator.into())?,
            )
            .ok()
        };
        totals.count = totals.count.checked_add(scale(count, enabled_ns, running_ns)?)?;
        totals.counted_ns = totals.counted_ns.min(scale(interval_ns, running_ns, enabled_ns)?);
    }
    Some(totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each box's count, and for how many of 100 ns it ran.
    fn check(boxes: &[(u64, u64)], expected: Option<(u64, u64)>) {
        let delta = |&(count, running_ns)| Some((count, Times { enabled_ns: 100, running_ns }));
        let totals = sum(&boxes.iter().map(delta).collect::<Vec<_>>(), 100);
        assert_eq!(totals.map(|totals| (totals.count, totals.counted_ns)), expected);
    }

    #[test]
    fn boxes_are_scaled_one_by_one_and_a_missing_one_spoils_the_sum() {
        check(&[(7, 100), (5, 100)], Some((12, 100)));
        check(&[(7, 100), (5, 25)], Some((27, 25)));
        check(&[(7, 100), (0, 0)], None);
    }
}
