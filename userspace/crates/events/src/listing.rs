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
    /// The events, metrics, groups of metrics and presets that `wanted` accepts, given a name and
    /// a description.
    pub fn list(&self, wanted: &dyn Fn(&str, &str) -> bool) -> Result<Vec<ListedName>, Failure> {
        self.operands.set(0);
        let mut listed: Vec<_> = self.all_events().into_iter().map(ListedName::from).collect();
        listed.retain(|event| wanted(&event.name, &event.description));
        listed.extend(self.list_metrics(wanted)?);
        listed.extend(self.list_groups(wanted));
        let presets = Preset::value_variants().iter().copied().map(ListedName::from);
        listed.extend(presets.filter(|preset| wanted(&preset.name, &preset.description)));
        Ok(listed)
    }

    fn list_metrics(
        &self,
        wanted: &dyn Fn(&str, &str) -> bool,
    ) -> Result<Vec<ListedName>, Failure> {
        let built_in = builtin::METRICS.iter().map(|metric| (metric.name, metric.description));
        let sources = self.catalog.metrics.values().flatten();
        let from_catalog = sources.map(|source| (&*source.name, &*source.description));
        let mut seen = BTreeSet::new();
        let mut listed = Vec::new();
        for (name, description) in built_in.chain(from_catalog) {
            if !wanted(name, description) || !seen.insert(name.to_lowercase()) {
                continue;
            }
            match self.metrics(name, UserDefinitions::default()) {
                Ok(all) => {
                    listed
                        .extend(all.into_iter().map(|compiled| ListedName::from(compiled.metric)));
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
        Ok(listed)
    }

    fn list_groups(&self, wanted: &dyn Fn(&str, &str) -> bool) -> Vec<ListedName> {
        let sources = || self.catalog.metrics.values().flatten();
        let groups: BTreeSet<_> = sources().flat_map(|source| &source.groups).collect();
        let mut listed = Vec::new();
        for name in groups.into_iter().filter(|name| wanted(name, "")) {
            let in_group = sources().filter(|source| source.groups.contains(name));
            let members: BTreeSet<_> = in_group.map(|source| source.name.clone()).collect();
            let members = Vec::from_iter(members);
            listed.push(ListedName {
                name: name.clone(),
                kind: "group",
                description: members.join(", "),
                members,
                ..ListedName::default()
            });
        }
        listed
    }

    /// The generic events, then the others by name. Of the built-in events, it has only this CPU's.
    fn all_events(&self) -> Vec<Event> {
        let resolve = |text: &str| self.event(&Spec::parse(text).ok()?).ok();
        let mut names: Vec<_> = self.event_names().collect();
        names.sort_by_cached_key(|name| name.to_lowercase());
        names.dedup_by(|a, b| a.eq_ignore_ascii_case(b));

        let mut events: Vec<_> =
            generic::all().iter().filter_map(|generic| resolve(&generic.name)).collect();
        for name in names {
            let is_in_catalog = self.catalog.events.contains_key(&name.to_lowercase());
            let bare = resolve(name).filter(|event| event.unavailable.is_none() || is_in_catalog);
            // The PMUs that the bare name does not reach are listed as `pmu/name/`.
            let mut unreached = BTreeSet::new();
            for pmu in &self.machine.pmus {
                let mut counters = bare.iter().flat_map(|event| &event.counters);
                let is_reached = counters.any(|counter| counter.pmu == pmu.name);
                if !is_in_catalog && !is_reached && pmu.events.contains_key(&name.to_lowercase()) {
                    unreached.insert(pmu.family());
                }
            }
            if let Some(event) = bare
                && event.generic.is_none()
            {
                events.push(event);
            }
            events.extend(unreached.iter().filter_map(|pmu| resolve(&format!("{pmu}/{name}/"))));
        }
        events
    }
}

impl From<Preset> for ListedName {
    fn from(preset: Preset) -> Self {
        let value = preset.to_possible_value().unwrap_or_else(|| "".into());
        let members = preset.events().into_iter().chain(preset.metrics().iter().copied());
        Self {
            name: value.get_name().to_owned(),
            kind: "preset",
            description: value.get_help().map(ToString::to_string).unwrap_or_default(),
            members: members.map(String::from).collect(),
            ..Self::default()
        }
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
            formula: if metric.formula.is_empty() { None } else { Some(metric.formula) },
            unavailable: metric.unavailable,
            ..Self::default()
        }
    }
}
