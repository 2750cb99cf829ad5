//! Makes a plan's bundles, from the user's `{groups}` and from the ratios in the metrics.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use cgmeter_abi::MAX_EVENTS;
use cgmeter_model::Formula;

use super::{Bundle, Plan};
use crate::{Event, Metric, Scope};

/// A column that no usage has, so that a formula which reads it has no value.
const NO_COLUMN: usize = MAX_EVENTS;

pub struct Bundler {
    pub plan: Plan,
    /// The event that each column counts.
    event_of: Vec<usize>,
}

impl Bundler {
    pub fn new(plan: Plan) -> Self {
        Self { event_of: (0..plan.columns.len()).collect(), plan }
    }

    /// Bundles the events of each ratio, and has the ratio read that bundle's columns.
    pub fn bundle_ratios(&mut self, metrics: &mut [Metric]) {
        let mut ratios = Vec::new();
        for metric in metrics.iter_mut().filter(|metric| metric.scope == Scope::Cpu) {
            metric.value.visit(&mut |node| {
                let Formula::Blend(parts) = node else { return };
                // Each part has had the number of its kind of core, and gets that kind's clock.
                // Kinds of core that share their CPUs have no clocks, and give no value.
                for (kind, _) in parts {
                    *kind = self.plan.clocks.get(*kind).copied().unwrap_or(NO_COLUMN);
                }
            });
            self.find_ratios(&mut metric.value, &mut ratios);
        }
        // The large ones first, so that the small ones are often found in them.
        ratios.sort_by_key(|(events, _)| Reverse(events.len()));
        for (events, ratio) in ratios {
            let members = self.place(&events, false);
            let column =
                |event| members.iter().copied().find(|&column| self.event_of[column] == event);
            ratio.renumber(&mut |event| column(event).unwrap_or(event));
        }
    }

    /// The largest parts of a formula that can be counted at once, and their events.
    fn find_ratios<'a>(
        &self,
        formula: &'a mut Formula,
        ratios: &mut Vec<(Vec<usize>, &'a mut Formula)>,
    ) {
        let mut events = BTreeSet::new();
        // Renumbering each event to itself is a way to visit them all.
        formula.renumber(&mut |event| {
            events.insert(event);
            event
        });
        let events = Vec::from_iter(events);
        if matches!(formula, Formula::Blend(_)) || !self.plan.surely_fit(&events) {
            for part in formula.parts() {
                self.find_ratios(part, ratios);
            }
        } else if events.len() > 1 {
            ratios.push((events, formula));
        }
    }

    /// Finds, extends or makes a bundle that has all of `events`, and returns its columns.
    pub fn place(&mut self, events: &[usize], strict: bool) -> Vec<usize> {
        let existing = if strict { None } else { self.closest_bundle(events) };
        let (at, lacking) = existing.unwrap_or_else(|| {
            self.plan.bundles.push(Bundle { members: Vec::new(), strict });
            (self.plan.bundles.len() - 1, events.to_vec())
        });
        for event in lacking {
            if let Some(column) = self.free_column(event) {
                self.plan.bundles[at].members.push(column);
            }
        }
        self.plan.bundles[at].members.clone()
    }

    /// Of the bundles that have all of `events`, or have some and room for the rest, the position
    /// of the one that lacks the fewest, and those that it lacks.
    fn closest_bundle(&self, events: &[usize]) -> Option<(usize, Vec<usize>)> {
        let mut candidates = Vec::new();
        for (at, bundle) in self.plan.bundles.iter().enumerate() {
            let has = |event| bundle.members.iter().any(|&column| self.event_of[column] == event);
            let lacking: Vec<_> = events.iter().copied().filter(|&event| !has(event)).collect();
            let can_grow = !bundle.strict
                && lacking.len() < events.len()
                && self.plan.surely_fit(&[&bundle.members[..], &lacking].concat());
            if lacking.is_empty() || can_grow {
                candidates.push((at, lacking));
            }
        }
        candidates.into_iter().min_by_key(|(_, lacking)| lacking.len())
    }

    /// A column for `event` that no bundle has: its own, or else a new copy. It is `None` if there
    /// is no room for a copy, and the ratio then reads the event's own column from another bundle.
    fn free_column(&mut self, event: usize) -> Option<usize> {
        let is_taken = self.plan.bundles.iter().any(|bundle| bundle.members.contains(&event));
        if !is_taken {
            return Some(event);
        }
        if self.plan.columns.len() >= MAX_EVENTS {
            return None;
        }
        self.plan.columns.push(Event { required: false, ..self.plan.columns[event].clone() });
        self.event_of.push(event);
        Some(self.plan.columns.len() - 1)
    }
}
