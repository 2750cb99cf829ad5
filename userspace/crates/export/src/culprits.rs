//! The few culprits that have a series of their own in one workload's blame.
//!
//! A culprit keeps its slot, and its total only grows, until it has gone quiet or a much
//! heavier one needs the slot. What those without a slot do is `other_workloads`.

use std::collections::BTreeMap;

use cgmeter_model::{Field, RelationKind, Resource, Row, Usage, Workload};

/// How much of a slot's weight is left after each interval of waiting.
const DECAY: f64 = 0.75;

/// A newcomer must outweigh the lightest slot this many times, so that equals do not
/// displace each other by turns.
const MARGIN: f64 = 2.0;

/// A slot lighter than this, in nanoseconds, has been quiet for tens of intervals.
const QUIET: f64 = 100.0;

/// Those of each kind of harm that it has come to.
#[derive(Default)]
pub struct ExportedCulprits(BTreeMap<Harm, CulpritSlots>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Wait,
    Stall(Resource),
    Interference,
}

#[derive(Default)]
struct CulpritSlots {
    slots: Vec<CulpritSlot>,
}

/// All that a series says of a culprit. Workloads that share it share a slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CulpritLabel {
    pub name: String,
    pub namespace: Option<String>,
    pub harm: Harm,
}

struct CulpritSlot {
    series: CulpritSeries,
    /// The part of the total that the receiver has.
    delivered_ns: u64,
    /// A running mean of the wait caused in an interval.
    weight: f64,
}

/// One culprit's series. It has a start of its own, as a culprit can leave and return.
#[derive(Clone, Debug)]
pub struct CulpritSeries {
    pub label: CulpritLabel,
    pub start_mono_ns: u64,
    pub total_ns: u64,
    pub needs_zero: bool,
    /// Whether it has lost its slot.
    pub is_stale: bool,
}

impl ExportedCulprits {
    /// Adds a row's culprits. What finds no slot among `limit` goes into `unsent`, as other workloads'.
    pub fn add(&mut self, row: &Row, limit: usize, start_mono_ns: u64, unsent: &mut Usage) {
        let mut add = |harm: Harm, culprits: &mut dyn Iterator<Item = (&Workload, u64)>| {
            let culprits =
                Vec::from_iter(culprits.map(|(it, ns)| (CulpritLabel::of(it, harm), ns)));
            if !culprits.is_empty() || self.0.contains_key(&harm) {
                match self.0.entry(harm).or_default().add(culprits, limit, start_mono_ns) {
                    0 => {}
                    unnamed_ns => unsent.increase(harm.others(), unnamed_ns),
                }
            }
        };
        add(Harm::Wait, &mut row.culprits.iter().map(|it| (&*it.workload, it.wait_ns)));
        for resource in Resource::ALL {
            let related = row.details.related(RelationKind::Stall(resource));
            add(Harm::Stall(resource), &mut related.map(|it| (&*it.workload, it.ns)));
        }
        add(Harm::Interference, &mut row.details.slowdowns().map(|it| (&*it.workload, it.ns)));
    }

    pub fn series(&self) -> Vec<CulpritSeries> {
        self.0.values().flat_map(CulpritSlots::series).collect()
    }

    /// The receiver has these.
    pub fn confirm(&mut self, series: &[CulpritSeries]) {
        self.0.values_mut().for_each(|slots| slots.confirm(series));
    }

    /// Begins each series anew, with what has not been delivered.
    pub fn restart(&mut self, start_mono_ns: u64) {
        self.0.values_mut().for_each(|slots| slots.restart(start_mono_ns));
    }

    pub fn skip_initial_zeros(&mut self) {
        self.0
            .values_mut()
            .flat_map(|it| &mut it.slots)
            .for_each(|slot| slot.series.needs_zero = false);
    }
}

impl Harm {
    /// The field for what culprits with no series do.
    pub fn others(self) -> Field {
        match self {
            Self::Wait => Field::BlameOthersNs,
            Self::Stall(resource) => resource.others(),
            Self::Interference => Field::InterferenceOthersNs,
        }
    }
}

impl CulpritSlots {
    /// Adds an interval's culprits, heaviest first, and returns the wait that found no
    /// slot among `limit`. A new series would begin at `start_mono_ns`.
    fn add(&mut self, culprits: Vec<(CulpritLabel, u64)>, limit: usize, start_mono_ns: u64) -> u64 {
        self.slots.iter_mut().for_each(|slot| slot.weight *= DECAY);
        // Those who have a slot get this interval's weight first, before any newcomer is compared
        // with them.
        let newcomers: Vec<_> =
            culprits.into_iter().filter(|(label, ns)| !self.add_to_slot(label, *ns)).collect();
        for slot in self.slots.iter_mut().filter(|slot| slot.weight < QUIET) {
            slot.series.is_stale = true;
        }
        let mut unnamed_ns = 0;
        for (label, wait_ns) in newcomers {
            if self.slots.iter().all(|slot| slot.series.label != label)
                && self.make_room(wait_ns, limit)
            {
                let series = CulpritSeries {
                    label: label.clone(),
                    start_mono_ns,
                    total_ns: 0,
                    needs_zero: true,
                    is_stale: false,
                };
                self.slots.push(CulpritSlot {
                    series,
                    delivered_ns: 0,
                    weight: wait_ns as f64 * DECAY,
                });
            }
            unnamed_ns += if self.add_to_slot(&label, wait_ns) { 0 } else { wait_ns };
        }
        unnamed_ns
    }

    /// One that has lost its slot is stale only once the receiver has its final value.
    fn series(&self) -> Vec<CulpritSeries> {
        let to_send = |CulpritSlot { series, delivered_ns, .. }: &CulpritSlot| CulpritSeries {
            is_stale: series.is_stale && series.total_ns == *delivered_ns,
            ..series.clone()
        };
        self.slots.iter().map(to_send).collect()
    }

    fn confirm(&mut self, all_series: &[CulpritSeries]) {
        self.slots.retain_mut(|slot| {
            let Some(sent) = all_series.iter().find(|sent| sent.label == slot.series.label) else {
                return true;
            };
            (slot.delivered_ns, slot.series.needs_zero) = (sent.total_ns, false);
            !sent.is_stale
        });
    }

    fn restart(&mut self, start_mono_ns: u64) {
        for CulpritSlot { series, delivered_ns, .. } in &mut self.slots {
            series.total_ns -= std::mem::take(delivered_ns);
            (series.start_mono_ns, series.needs_zero) = (start_mono_ns, true);
        }
    }

    /// Returns whether `label` has a slot to add to.
    fn add_to_slot(&mut self, label: &CulpritLabel, wait_ns: u64) -> bool {
        let mut slots = self.slots.iter_mut();
        let Some(slot) = slots.find(|slot| !slot.series.is_stale && slot.series.label == *label)
        else {
            return false;
        };
        slot.series.total_ns += wait_ns;
        slot.weight += wait_ns as f64 * (1.0 - DECAY);
        true
    }

    /// The displaced stay until their stale markers are delivered, so an outage must not
    /// be allowed to pile them up.
    fn make_room(&mut self, wait_ns: u64, limit: usize) -> bool {
        if self.slots.len() >= 2 * limit || (wait_ns as f64) < QUIET {
            return false;
        }
        let occupied: Vec<_> = self.slots.iter_mut().filter(|slot| !slot.series.is_stale).collect();
        if occupied.len() < limit {
            return true;
        }
        let lightest = occupied.into_iter().min_by(|a, b| a.weight.total_cmp(&b.weight));
        let displaced = lightest.filter(|slot| wait_ns as f64 > MARGIN * slot.weight);
        displaced.map(|slot| slot.series.is_stale = true).is_some()
    }
}

impl CulpritLabel {
    fn of(workload: &Workload, harm: Harm) -> Self {
        let namespace = workload.attribute("k8s.namespace.name").map(String::from);
        Self { name: workload.name.clone(), namespace, harm }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds one interval, in milliseconds, to two slots. Expects the wait
    /// left unnamed, then each series as `name total`, and any stale marker.
    fn check(slots: &mut CulpritSlots, culprits: &[(&str, u64)], unnamed: u64, expected: &[&str]) {
        const MS: u64 = 1_000_000;
        let culprit = |&(name, ms): &(&str, u64)| {
            (CulpritLabel { name: name.into(), namespace: None, harm: Harm::Wait }, ms * MS)
        };
        let culprits: Vec<_> = culprits.iter().map(culprit).collect();
        assert_eq!(slots.add(culprits, 2, 0), unnamed * MS);
        let all_series = slots.series();
        let describe = |series: &CulpritSeries| {
            format!(
                "{} {}{}",
                series.label.name,
                series.total_ns / MS,
                if series.is_stale { " stale" } else { "" }
            )
        };
        assert_eq!(all_series.iter().map(describe).collect::<Vec<_>>(), expected);
        slots.confirm(&all_series);
    }

    #[test]
    fn a_heavy_newcomer_displaces_the_quietest_and_an_equal_does_not() {
        let slots = &mut CulpritSlots::default();
        check(slots, &[("a", 30), ("b", 10), ("c", 9)], 9, &["a 30", "b 10"]);
        check(slots, &[("a", 30), ("c", 12), ("b", 10)], 12, &["a 60", "b 20"]);
        check(slots, &[("d", 90), ("a", 30)], 0, &["a 90", "b 20 stale", "d 90"]);
        check(slots, &[("b", 500)], 0, &["a 90 stale", "d 90", "b 500"]);
    }

    #[test]
    fn namesakes_share_a_series() {
        check(&mut CulpritSlots::default(), &[("web", 2), ("web", 1)], 0, &["web 3"]);
    }

    #[test]
    fn a_culprit_that_stays_quiet_is_let_go() {
        let slots = &mut CulpritSlots::default();
        check(slots, &[("a", 1)], 0, &["a 1"]);
        (0..32).for_each(|_| check(slots, &[], 0, &["a 1"]));
        check(slots, &[], 0, &["a 1 stale"]);
        check(slots, &[], 0, &[]);
    }
}
