//! Turns perf's names for events and metrics into encodings, formulas and a plan of groups.
//! This crate opens no counter and reads no clock. It knows a machine only from a folder that is
//! laid out like sysfs.
//!
//! | Step | Modules |
//! |---|---|
//! | What exists | [`machine`], [`pmu`], [`generic`], [`builtin`], [`catalog`] |
//! | What the user wrote | [`syntax`], [`expr`], [`preset`], [`tool`] |
//! | What that means here | [`resolve`], [`compile`], [`expand`] |
//! | What to count, and with what | [`selection`], [`plan`] |

#![forbid(unsafe_code)]

mod builtin;
mod catalog;
mod compile;
mod cpuid;
mod expand;
mod expr;
mod generic;
mod listing;
mod machine;
mod plan;
mod pmu;
mod preset;
mod resolve;
mod selection;
mod syntax;
#[cfg(test)]
mod tests;
mod tool;

use std::fmt;

use cgmeter_model::{CacheLevel, DerivedMetric as Metric, Scope};
use serde::Serialize;

pub use self::catalog::Catalog;
pub use self::listing::ListedName;
pub use self::machine::{CpuIdentity, Machine};
pub use self::plan::Plan;
pub use self::pmu::cpu_list;
pub use self::preset::Preset;
pub use self::resolve::{NO_PMU, Resolver};
pub use self::selection::{Request, Selection};
pub use self::syntax::{event_list, metric_list};

/// One thing to count. Its position in the list of events identifies it everywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// The name as the user spelt it.
    pub name: String,
    pub description: String,
    /// What one count is worth, in `unit`. A plain count has no unit.
    pub scale: f64,
    pub unit: String,
    pub scope: Scope,
    /// One for each PMU that has the event: each kind of core, or each uncore box.
    pub counters: Vec<Counter>,
    /// Why there are no counters, if there are none.
    pub unavailable: Option<String>,
    /// The generic event that this is, however the PMU encodes it.
    pub generic: Option<Encoding>,
    /// Whether the user asked for it by name, so that doing without it is an error.
    pub required: bool,
    /// Whether it always occurs on a busy CPU, so that a count of zero means a faulty PMU.
    pub always_occurs: bool,
    /// For `cache-misses` in any form, the cache that it is about on this CPU.
    pub cache_level: Option<CacheLevel>,
}

/// An event on one PMU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter {
    pub pmu: String,
    pub encoding: Encoding,
    /// The CPUs to open it on, if not all.
    pub cpus: Option<Vec<u32>>,
    pub kind: CounterKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterKind {
    /// Competes for the core's general counters.
    General,
    /// Intel's `slots`, which has a counter to itself.
    Slots,
    /// A share of `slots`. It takes no counter, and opens only in a group that `slots` leads.
    SlotsShare,
    /// Not on the core's PMU.
    Other,
}

/// The part of a `perf_event_attr` that says what to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub pmu_type: u32,
    /// `config`, then `config1` to `config3`.
    pub config: [u64; 4],
    pub exclude: Exclude,
}

/// The modes in which not to count. By default none is excluded. If guests were, a VM's figures
/// would be only those of its emulator's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Exclude {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub host: bool,
    pub guest: bool,
}

/// Why a name gave nothing to count.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// No table has this name. The resolver later decides whether it is absent or invalid.
    #[error("unknown event `{0}`")]
    Unknown(String),
    /// It would work on another machine.
    #[error("{0}")]
    Absent(String),
    /// It is a mistake on any machine.
    #[error("{0}")]
    Invalid(String),
}

impl Event {
    fn new(name: &str, counters: Vec<Counter>) -> Self {
        Self {
            name: name.to_owned(),
            description: String::new(),
            scale: 1.0,
            unit: String::new(),
            scope: Scope::Cpu,
            counters,
            unavailable: None,
            generic: None,
            required: false,
            always_occurs: false,
            cache_level: None,
        }
    }

    /// The counter that charges this event to the task that runs on `cpu`. A package's event has
    /// none.
    pub fn on(&self, cpu: u32) -> Option<&Counter> {
        if self.scope != Scope::Cpu {
            return None;
        }
        let covers = |counter: &&Counter| counter.cpus.as_ref().is_none_or(|on| on.contains(&cpu));
        self.counters.iter().find(covers)
    }

    pub fn is_on_the_core_pmu(&self) -> bool {
        self.counters.iter().any(|counter| counter.kind != CounterKind::Other)
    }

    /// Whether the two count the same thing, under whatever names.
    fn counts_like(&self, other: &Self) -> bool {
        let is_same_generic = self.generic.is_some() && self.generic == other.generic;
        is_same_generic || (!self.counters.is_empty() && self.counters == other.counters)
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.name)
    }
}

impl Encoding {
    pub const CYCLES: Self = Self::new(generic::HARDWARE, 0);
    pub const INSTRUCTIONS: Self = Self::new(generic::HARDWARE, 1);
    const CACHE_MISSES: Self = Self::new(generic::HARDWARE, 3);
    /// No kernel knows this encoding. It only identifies `llc-misses` among the generic events.
    const LLC_MISSES: Self = Self::new(u32::MAX, 0);
    pub const DUMMY: Self = Self::new(generic::SOFTWARE, 9);

    const fn new(pmu_type: u32, config: u64) -> Self {
        let exclude =
            Exclude { user: false, kernel: false, hypervisor: false, host: false, guest: false };
        Self { pmu_type, config: [config, 0, 0, 0], exclude }
    }
}
