//! What the positions in a [`Usage`](super::Usage) mean.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use super::{Buckets, DerivedMetric};

/// The events, derived metrics and wait buckets that an agent measures. They are fixed for its life.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub events: Vec<EventInfo>,
    pub metrics: Vec<DerivedMetric>,
    pub buckets: Buckets,
    /// The host's name, so that a saved file says where it is from.
    #[serde(default)]
    pub node_name: Option<String>,
}

/// What an output needs to know of an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventInfo {
    /// The event's name, as the user spelt it.
    pub name: String,
    /// What one count is worth, in `unit`. A plain count has no unit.
    pub scale: f64,
    pub unit: String,
    pub scope: Scope,
    /// Which usual event this is. If several events are the same usual one, only the first is marked.
    pub usual: Option<UsualEvent>,
    /// For `cache-misses` in any form, the cache that it is about on this CPU.
    pub cache_level: Option<CacheLevel>,
}

/// The events that have metrics and columns of their own, however the user spelt them.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum UsualEvent {
    Cycles,
    Instructions,
    CacheMisses,
    LlcMisses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Counted on each CPU, and charged to the workload that is running there.
    Cpu,
    /// Counted for a whole package, and charged to nobody.
    Package,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum CacheLevel {
    L1d,
    L2,
    Llc,
}

impl Schema {
    pub fn position(&self, usual: UsualEvent) -> Option<usize> {
        self.events.iter().position(|event| event.usual == Some(usual))
    }

    /// The level of `cache-misses`, if that is among the events and its level is known.
    pub fn cache_level(&self) -> Option<CacheLevel> {
        self.events.iter().find_map(|event| event.cache_level)
    }

    /// The derived metrics of one scope, with their positions.
    pub fn metrics_of(&self, scope: Scope) -> impl Iterator<Item = (usize, &DerivedMetric)> {
        self.metrics.iter().enumerate().filter(move |(_, metric)| metric.scope == scope)
    }
}

impl EventInfo {
    /// What `count` is worth, in the event's unit.
    pub fn amount(&self, count: u64) -> f64 {
        count as f64 * self.scale
    }

    /// Its usual name if it has one, and otherwise the user's.
    pub fn usual_name(&self) -> String {
        self.usual.map_or_else(|| self.name.clone(), |usual| usual.to_string())
    }
}

impl CacheLevel {
    /// The cache's name, for use in a sentence.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::L1d => "the level 1 data cache",
            Self::L2 => "the level 2 cache",
            Self::Llc => "the last-level cache",
        }
    }
}
