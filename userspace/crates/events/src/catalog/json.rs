//! Tables in JSON: perf's, of 2017 and of today, and Intel's, whose entries have the same fields.
//! Each value is checked as it is read, so that an error has the line of the faulty value.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::entry::CatalogEntry;
use super::{ParseError, arm};

/// The dialects that we do not read, each with a key of its top level, or of an entry, in lower
/// case.
#[rustfmt::skip]
const UNREAD: [(&str, &str); 9] = [
    ("metrics", "Intel's perfmon metrics; use the file in the folder `perf` beside it"),
    ("platform", "Intel's retirement latencies; perf's tables have them"),
    ("matrix_request", "Intel's off-core matrix; use the model's core events"),
    ("bitname", "Intel's list of FP_ARITH_INST bits; use the model's core events"),
    ("_type", "Arm's older PMU data; use the file from Arm's Telemetry Solution"),
    ("core", "cAdvisor's perf settings; give the events to -e"),
    ("uncore", "cAdvisor's perf settings; give the events to -e"),
    ("expression", "PerfSpect's metrics; give each to -M"),
    ("eventname", "a single entry of perf's; put it in a list, within [ and ]"),
];

/// A file of Intel's perfmon repository.
#[derive(Deserialize)]
struct Perfmon {
    #[serde(rename = "Events", alias = "events", alias = "EVENTS")]
    events: Vec<CatalogEntry>,
}

pub fn parse(text: &str) -> Result<Vec<CatalogEntry>, ParseError> {
    entries(text).map_err(|err| {
        let position = format!(" at line {} column {}", err.line(), err.column());
        (err.line().max(1), err.to_string().trim_end_matches(&position).to_owned())
    })
}

fn entries(text: &str) -> serde_json::Result<Vec<CatalogEntry>> {
    if !text.trim_start().starts_with('{') {
        return serde_json::from_str(text);
    }
    let keys: BTreeMap<String, IgnoredAny> = serde_json::from_str(text)?;
    let has = |wanted: &str| keys.keys().any(|key| key.eq_ignore_ascii_case(wanted));
    if has("product_configuration") {
        return arm::parse(text);
    }
    if has("events") && !has("_type") && !has("metrics") {
        return serde_json::from_str(text).map(|Perfmon { events }| events);
    }
    // perf's `metricgroups.json` describes groups, and defines nothing.
    let is_text = serde_json::from_str::<BTreeMap<String, String>>(text).is_ok();
    if is_text && !has("eventname") && !has("metricname") {
        return Ok(Vec::new());
    }
    let unknown = "this is no table of perf's, Intel's perfmon or Arm's Telemetry Solution";
    let dialect = keys.keys().find_map(|key| unread_dialect(key));
    Err(de::Error::custom(dialect.as_deref().unwrap_or(unknown)))
}

fn unread_dialect(key: &str) -> Option<String> {
    let (_, dialect) = UNREAD.iter().find(|(known, _)| key.eq_ignore_ascii_case(known))?;
    Some(format!("cgmeter does not read this dialect, {dialect}"))
}

impl<'de> Deserialize<'de> for CatalogEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for CatalogEntry {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event or a metric")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        // An entry of perf's `counter.json` only says how many counters a PMU has.
        let mut about_counters = false;
        let mut dialect = None;
        while let Some(field) = map.next_key::<String>()? {
            about_counters |= field.eq_ignore_ascii_case("CountersNumGeneric");
            dialect = dialect.or_else(|| unread_dialect(&field));
            map.next_value_seed(FieldValue { entry: &mut self, field: &field })?;
        }
        let is_metric = self.metric_name.is_some() && self.expression.is_some();
        if is_metric || self.event_name.is_some() || self.standard.is_some() || about_counters {
            return Ok(self);
        }
        let needs = "the entry that ends here needs an EventName, or a MetricName and a MetricExpr";
        Err(de::Error::custom(dialect.as_deref().unwrap_or(needs)))
    }
}

/// The value of one field. Tables quote their numbers, but people do not always.
struct FieldValue<'a> {
    entry: &'a mut CatalogEntry,
    field: &'a str,
}

impl<'de> DeserializeSeed<'de> for FieldValue<'_> {
    type Value = IgnoredAny;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<IgnoredAny, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Visitor<'_> for FieldValue<'_> {
    type Value = IgnoredAny;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a string or a number for {}", self.field)
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<IgnoredAny, E> {
        let set = self.entry.set(self.field, value);
        set.map(|()| IgnoredAny).map_err(|err| E::custom(format!("{}: {err}", self.field)))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<IgnoredAny, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<IgnoredAny, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<IgnoredAny, E> {
        self.visit_u64(value.into())
    }

    fn visit_unit<E: de::Error>(self) -> Result<IgnoredAny, E> {
        Ok(IgnoredAny)
    }
}
