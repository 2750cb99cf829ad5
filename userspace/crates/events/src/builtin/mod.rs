//! What works with no catalogue: the core designs that we know, the events that the
//! presets need on each, and the metrics.

mod always_occurs;
mod cache;
mod encodings;
mod topdown;

pub use self::always_occurs::{configs_that_always_occur, generic_always_occurs};
use self::cache::ARM_LIMITED;
pub use self::cache::{ARM_LLC_MISSES, LlcMisses, level_of_cache_misses};
use self::encodings::*;
use self::topdown::Formulas;
use super::cpuid;
use super::pmu::{Definition, Pmu};

/// The general counters that a group can count on having, on Intel's big cores and on cores that we
/// do not know. Many events of Intel's big cores can use only the first four counters.
pub const FEWEST_COUNTERS: usize = 4;

/// The other designs have six general counters, of which the NMI watchdog may hold one.
const OTHER_DESIGNS_COUNTERS: usize = 5;

/// A core's microarchitecture, such as Skylake or Zen 4.
#[derive(Clone, Copy, Debug)]
pub struct CoreDesign {
    /// The design's bit in the table of events, or 0 if the table does not have it.
    design_bit: DesignSet,
    /// The tables of formulas. If several define a name, the first one wins.
    formulas: &'static [Formulas],
    /// The pipeline's slots per cycle. It is `None` for Intel's big cores, whose formulas need
    /// none.
    width: Option<u64>,
}

pub struct BuiltinMetric {
    pub name: &'static str,
    pub unit: &'static str,
    pub description: &'static str,
    /// `None` if each design has its own.
    pub formula: Option<&'static str>,
}

/// The unit of the top-down metrics, which lie between 0 and 1.
const FRACTION: &str = "fraction";

const fn ratio(
    name: &'static str,
    [unit, formula, description]: [&'static str; 3],
) -> BuiltinMetric {
    BuiltinMetric { name, unit, description, formula: Some(formula) }
}

const fn share(name: &'static str, description: &'static str) -> BuiltinMetric {
    BuiltinMetric { name, unit: FRACTION, description, formula: None }
}

#[rustfmt::skip]
pub const METRICS: &[BuiltinMetric] = &[
    ratio("ipc", ["instructions/cycle", "instructions / cycles", "Instructions per cycle"]),
    ratio("cpi", ["cycles/instruction", "cycles / instructions", "Cycles per instruction"]),
    ratio("mpki", ["misses/1000 instructions", "1000 * cache-misses / instructions",
        "`cache-misses` per thousand instructions"]),
    share("frontend_bound", "Pipeline slots that the front end left empty"),
    share("bad_speculation", "Pipeline slots lost to work that was thrown away"),
    share("retiring", "Pipeline slots that did useful work"),
    share("backend_bound", "Pipeline slots that the back end could not accept"),
    share("smt_contention", "Pipeline slots that went to the core's other thread"),
    share("memory_bound", "Pipeline slots in which the back end waited for loads and stores"),
    share("core_bound", "Pipeline slots in which the back end waited for anything but memory"),
    share("l1_bound", "Cycles stalled on loads that did not miss the level 1 cache"),
    share("l2_bound", "Cycles stalled on loads from the level 2 cache"),
    share("l3_bound", "Cycles stalled on loads from the level 3 cache"),
    share("ext_memory_bound", "Cycles stalled on loads from beyond the caches"),
    share("ext_memory_bandwidth", "Cycles with four or more reads outstanding beyond the core"),
    share("ext_memory_latency", "Cycles with one to three reads outstanding beyond the core"),
];

pub fn metric(name: &str) -> Option<&'static BuiltinMetric> {
    METRICS.iter().find(|metric| metric.name.eq_ignore_ascii_case(name))
}

/// The events of every design, each with its description.
pub fn events() -> impl Iterator<Item = (&'static str, &'static str)> {
    EVENTS.iter().map(|(name, _, description)| (*name, *description))
}

impl CoreDesign {
    pub fn of(pmu: &Pmu) -> Option<Self> {
        let id = pmu.cpuid.as_deref().unwrap_or_default();
        let known = match cpuid::x86(&id.to_lowercase()) {
            Some(("genuineintel", 6, model)) => Self::intel(model, &pmu.name),
            Some(("authenticamd", family, model)) => Self::amd(family, model),
            _ => cpuid::arm(id).and_then(Self::arm),
        };
        // A newer core has level 1 too, if its driver names the architectural events.
        let publishes = |event| pmu.events.contains_key(event);
        let unknown = |formulas| Some(Self { design_bit: 0, formulas, width: None });
        match known {
            None if publishes("slots") => unknown(&[topdown::INTEL_SLOTS]),
            None if publishes("stall_slot") => unknown(&[topdown::ARM]),
            known => known,
        }
    }

    fn intel(model: u32, pmu: &str) -> Option<Self> {
        use topdown::{INTEL_ATOM, INTEL_GUEST, INTEL_SLOTS, INTEL_STALLS};
        let (big, small) = match model {
            0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6 => (SKL, SKL),
            0x6a | 0x6c | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7 => (ICL, ICL),
            0x8f | 0xad | 0xae | 0xcf => (GLC, GLC),
            0x97 | 0x9a | 0xb7 | 0xba | 0xbf => (GLC, GRT),
            0xaa | 0xac | 0xb5 => (GLC, CMT),
            0xbd | 0xc5 | 0xc6 | 0xcc | 0xd5 => (LNC, SKT),
            0xbe => (GRT, GRT),
            0xaf | 0xb6 => (CMT, CMT),
            0xdd => (SKT, SKT),
            _ => return None,
        };
        let design_bit = match pmu {
            "cpu_atom" => small,
            "cpu_lowpower" => CMT,
            _ => big,
        };
        let (formulas, width): (&[Formulas], _) = match design_bit {
            SKL => (&[topdown::SKYLAKE, INTEL_STALLS], None),
            ICL => (&[topdown::ICE_LAKE, INTEL_GUEST, INTEL_STALLS, INTEL_SLOTS], None),
            GLC => (&[topdown::GOLDEN_COVE, INTEL_GUEST, INTEL_SLOTS, INTEL_STALLS], None),
            LNC => (&[topdown::LION_COVE, INTEL_GUEST, INTEL_SLOTS, INTEL_STALLS], None),
            GRT => (&[topdown::GRACEMONT, INTEL_ATOM], Some(5)),
            CMT => (&[INTEL_ATOM], Some(6)),
            _ => (&[INTEL_ATOM], Some(8)),
        };
        Some(Self { design_bit, formulas, width })
    }

    fn amd(family: u32, model: u32) -> Option<Self> {
        // AMD gives each design blocks of 16 model numbers.
        let width = match (family, model >> 4) {
            // Zen 3 lacks the events of the top-down method.
            (25, 0 | 2 | 4 | 5) => return None,
            (25, _) => 6,
            (26, 0 | 1 | 2 | 4 | 6 | 7) => 8,
            _ => return None,
        };
        Some(Self { design_bit: ZEN, formulas: &[topdown::ZEN], width: Some(width) })
    }

    fn arm((implementer, part): (u64, u64)) -> Option<Self> {
        use topdown::{ARM, NEOVERSE_3, NEOVERSE_N2_V2, NEOVERSE_V1};
        let (design_bit, formulas, width): (_, &[Formulas], _) = match (implementer, part) {
            (ARM_LIMITED, 0xd40) => (NEO, &[NEOVERSE_V1, ARM], 8),
            (ARM_LIMITED, 0xd49) => (NEO, &[NEOVERSE_N2_V2, ARM], 5),
            (ARM_LIMITED, 0xd4f) => (NEO, &[NEOVERSE_N2_V2, ARM], 8),
            (ARM_LIMITED, 0xd8e) => (NE3, &[NEOVERSE_3, ARM], 5),
            (ARM_LIMITED, 0xd83 | 0xd84) => (NE3, &[NEOVERSE_3, ARM], 10),
            _ => return None,
        };
        Some(Self { design_bit, formulas, width: Some(width) })
    }

    pub fn event(self, name: &str) -> Option<Definition> {
        let (name, description) = events().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        let config = self.config(name)?;
        Some(Definition {
            name: name.to_owned(),
            terms: format!("config={config:#x}"),
            description: description.to_owned(),
            ..Definition::default()
        })
    }

    fn config(self, name: &str) -> Option<u64> {
        let (_, configs, _) = EVENTS.iter().find(|(known, ..)| *known == name)?;
        configs
            .iter()
            .find(|(designs, _)| designs & self.design_bit != 0)
            .map(|(_, config)| *config)
    }

    /// Whether the table of events has a column for this design.
    pub fn has_events(self) -> bool {
        self.design_bit != 0
    }

    /// The formula of a top-down metric, or of one of the terms that those share.
    pub fn formula(self, name: &str) -> Option<&'static str> {
        let mut formulas = self.formulas.iter().copied().flatten();
        formulas.find(|(known, _)| *known == name).map(|(_, formula)| *formula)
    }

    pub fn width(self) -> Option<u64> {
        self.width
    }

    /// How many general counters a group can expect to find free.
    pub fn guaranteed_counters(self) -> usize {
        let is_big_intel_or_unknown = self.width.is_none();
        if is_big_intel_or_unknown { FEWEST_COUNTERS } else { OTHER_DESIGNS_COUNTERS }
    }
}
