//! Everything that can be named on one machine, for `events list`.

use std::collections::BTreeSet;

use clap::ValueEnum;
use serde::Serialize;

use super::compile::UserDefinitions;
use super::syntax::Spec;
use super::{Event, Failure, Metric, Preset, Resolver, Scope, builtin, generic};

#[derive(Debug, Default, Serialize)]
pub struct ListedName {
    /// As `-e`, `-M` or `--preset` takes it.
    pub name: String,
    pub kind: &'static str,
    pub description: String,
    pub unit: String,
    pub scope: Option<Scope>,
    /// An event's PMUs.
    pub pmus: Vec<String>,
    pub formula: Option<String>,
    /// What a preset or a group of metrics holds.
    pub members: Vec<String>,
    pub unavailable: Option<String>,
}

impl Resolver {
    /// What `wanted` accepts, given a name and a description.
    pub fn list(&self, wanted: &dyn Fn(&str, &str) -> bool) -> Result<Vec<ListedName>, Failure> {
        self.operands.set(0);
        let mut listed: Vec<_> = self.all_events().into_iter().map(ListedName::from).collect();
        listed.retain(|event| wanted(&event.name, &event.description));

        let metric_sources = || self.catalog.metrics.values().flatten();
        let builtin = builtin::METRICS.iter().map(|metric| (metric.name, metric.description));
        let mut seen = BTreeSet::new();
        for (name, description) in
            builtin.chain(metric_sources().map(|r| (&*r.name, &*r.description)))
        {
            if wanted(name, description) && seen.insert(name.to_lowercase()) {
                match self.metrics(name, UserDefinitions::default()) {
                    Ok(all) => {
                        listed.extend(all.into_iter().map(|one| ListedName::from(one.metric)))
                    }
                    Err(fault) => listed.push(ListedName {
                        name: name.to_owned(),
                        kind: "metric",
                        description: description.to_owned(),
                        unavailable: Some(fault.to_string()),
                        ..ListedName::default()
                    }),
                }
                self.check_operands()?;
            }
        }

        let groups: BTreeSet<_> =
            metric_sources().flat_map(|metric_source| &metric_source.groups).collect();
        for name in groups.into_iter().filter(|name| wanted(name, "")) {
            let members =
                metric_sources().filter(|metric_source| metric_source.groups.contains(name));
            let members = Vec::from_iter(members.map(|r| r.name.clone()).collect::<BTreeSet<_>>());
            let (name, description) = (name.clone(), members.join(", "));
            listed.push(ListedName {
                name,
                kind: "group",
                description,
                members,
                ..ListedName::default()
            });
        }

        for preset in Preset::value_variants() {
            let value = preset.to_possible_value().unwrap_or_else(|| "".into());
            let description = value.get_help().map(ToString::to_string).unwrap_or_default();
            let members = preset.events().into_iter().chain(preset.metrics().iter().copied());
            let members = members.map(String::from).collect();
            let name = value.get_name().to_owned();
            if wanted(&name, &description) {
                listed.push(ListedName {
                    name,
                    kind: "preset",
                    description,
                    members,
                    ..ListedName::default()
                });
            }
        }
        Ok(listed)
    }

    /// The generic events, then the others by name. Our own tables show only this CPU's.
    fn all_events(&self) -> Vec<Event> {
        let resolve = |text: &str| self.event(&Spec::parse(text).ok()?).ok();
        let mut names: Vec<_> = self.event_names().collect();
        names.sort_by_cached_key(|name| name.to_lowercase());
        names.dedup_by(|a, b| a.eq_ignore_ascii_case(b));

        let mut events: Vec<_> =
            generic::all().iter().filter_map(|generic| resolve(&generic.name)).collect();
        for name in names {
            let is_listed = self.catalog.events.contains_key(&name.to_lowercase());
            let bare = resolve(name).filter(|event| event.unavailable.is_none() || is_listed);
            // What the bare name does not reach needs its PMU's name.
            let reached = |pmu: &str| bare.iter().flat_map(|e| &e.counters).any(|c| c.pmu == pmu);
            let others = self.machine.pmus.iter().filter(|pmu| {
                pmu.events.contains_key(&name.to_lowercase()) && !reached(&pmu.name) && !is_listed
            });
            let families: BTreeSet<_> = others.map(|pmu| pmu.family()).collect();
            let qualified: Vec<_> =
                families.iter().filter_map(|pmu| resolve(&format!("{pmu}/{name}/"))).collect();
            events
                .extend(bare.filter(|event| event.generic.is_none()).into_iter().chain(qualified));
        }
        events
    }
}

impl From<Event> for ListedName {
    fn from(event: Event) -> Self {
        Self {
            scope: event.unavailable.is_none().then_some(event.scope),
            name: event.name,
            kind: "event",
            description: event.description,
            unit: event.unit,
            pmus: event.counters.into_iter().map(|counter| counter.pmu).collect(),
            unavailable: event.unavailable,
            ..Self::default()
        }
    }
}

impl From<Metric> for ListedName {
    fn from(metric: Metric) -> Self {
        Self {
            scope: metric.unavailable.is_none().then_some(metric.scope),
            name: metric.name,
            kind: "metric",
            description: metric.description,
            unit: metric.unit,
            formula: Some(metric.formula).filter(|formula| !formula.is_empty()),
            unavailable: metric.unavailable,
            ..Self::default()
        }
    }
}
