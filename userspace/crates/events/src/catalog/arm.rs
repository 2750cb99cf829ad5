//! Reads the specification of one core, in the JSON of Arm's Telemetry Solution.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::Error;

use super::entry::CatalogEntry;
use crate::syntax;

#[derive(Deserialize)]
struct Specification {
    product_configuration: Product,
    #[serde(default)]
    events: BTreeMap<String, ArmEvent>,
    #[serde(default)]
    metrics: BTreeMap<String, ArmMetric>,
    #[serde(default)]
    groups: Groups,
}

#[derive(Deserialize)]
struct Product {
    part_num: String,
}

#[derive(Deserialize)]
struct ArmEvent {
    code: String,
    #[serde(default)]
    title: String,
}

#[derive(Deserialize)]
struct ArmMetric {
    formula: String,
    #[serde(default)]
    title: String,
    #[serde(default)]
    units: String,
}

#[derive(Default, Deserialize)]
struct Groups {
    #[serde(default)]
    metrics: BTreeMap<String, MetricGroup>,
}

#[derive(Deserialize)]
struct MetricGroup {
    metrics: Vec<String>,
}

pub fn parse(text: &str) -> serde_json::Result<Vec<CatalogEntry>> {
    let specification: Specification = serde_json::from_str(text)?;
    specification.entries().map_err(|err| Error::custom(format!("{err:#}")))
}

impl Specification {
    fn entries(&self) -> Result<Vec<CatalogEntry>> {
        let part = &self.product_configuration.part_num;
        let part = syntax::number(part).with_context(|| format!("`{part}` is no part_num"))?;
        let entry = |name: &String, fields: &[(&str, &str)]| {
            let mut entry = CatalogEntry::default();
            entry.arm_part = Some(part);
            for (field, value) in fields {
                entry.set(field, value).with_context(|| name.clone())?;
            }
            Ok(entry)
        };
        let events = self.events.iter().map(|(name, ArmEvent { code, title })| {
            entry(name, &[("EventName", name), ("EventCode", code), ("BriefDescription", title)])
        });
        let metrics = self.metrics.iter().map(|(name, ArmMetric { formula, title, units })| {
            let groups =
                self.groups.metrics.iter().filter(|(_, group)| group.metrics.contains(name));
            let groups = Vec::from_iter(groups.map(|(group, _)| group.as_str())).join(";");
            let fields = [
                ("MetricName", &**name),
                ("MetricExpr", formula),
                ("BriefDescription", title),
                ("MetricGroup", &groups),
                ("ScaleUnit", &format!("1 {units}")),
            ];
            entry(name, &fields)
        });
        events.chain(metrics).collect()
    }
}
