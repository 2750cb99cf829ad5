//! One entry of a table, whatever its dialect: its fields, and the event or metric that they
//! define.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::MetricSource;
use crate::pmu::Definition;
use crate::{expr, syntax};

/// The numeric fields that are terms of the event, and the terms' names.
const TERMS: [(&str, &str); 17] = [
    ("eventcode", "event"),
    ("configcode", "config"),
    ("eventidcode", "eventid"),
    ("umask", "umask"),
    ("countermask", "cmask"),
    ("invert", "inv"),
    ("edgedetect", "edge"),
    ("anythread", "any"),
    ("portmask", "ch_mask"),
    ("fcmask", "fc_mask"),
    ("nodetype", "type"),
    ("rdwrmask", "rdwrmask"),
    ("enallcores", "enallcores"),
    ("enallslices", "enallslices"),
    ("sliceid", "sliceid"),
    ("threadmask", "threadmask"),
    ("equal", "eq"),
];

/// The numeric fields that are not a term by themselves.
const OTHER_NUMBERS: [&str; 6] =
    ["extsel", "umaskext", "msrindex", "msrvalue", "filter_value", "perpkg"];

/// The fields that can hold a number, and are known to have no part in the encoding of a count.
const NOT_ENCODED: &str = "aggregationmode collectpebsrecord counterhtoff countersnumfixed \
    countersnumgeneric data_la defaultshowevents deprecated ellc errata experimental \
    l1_hit_indication metricconstraint metricthreshold offcore offmodule pdir_counter pdistcounter \
    pebs pebscounters precise precise_store retirementlatencymax retirementlatencymin \
    sampleaftervalue speculative takenalone";

/// The values of `Unit` that differ from the name of their PMU, each with that name.
const PMUS: [(&str, &str); 12] = [
    ("cbo", "cbox"),
    ("sbo", "sbox"),
    ("qpi ll", "qpi"),
    ("upi ll", "upi"),
    ("imph-u", "arb"),
    ("dfpmc", "amd_df"),
    ("l3pmc", "amd_l3"),
    ("umcpmc", "amd_umc"),
    ("cpu-m-cf", "cpum_cf"),
    ("cpu-m-sf", "cpum_sf"),
    ("pai-crypto", "pai_crypto"),
    ("pai-ext", "pai_ext"),
];

/// Intel's tables give these events a fixed counter's pseudo-encoding. Linux wants the real one.
const FIXED: [(&str, &str); 6] = [
    ("inst_retired.any", "event=0xc0"),
    ("inst_retired.any_p", "event=0xc0"),
    ("cpu_clk_unhalted.thread", "event=0x3c"),
    ("cpu_clk_unhalted.core", "event=0x3c"),
    ("cpu_clk_unhalted.thread_any", "event=0x3c,any=1"),
    ("cpu_clk_unhalted.ref", "umask=0x3"),
];

// Intel's extra registers, by their numbers in `MSRIndex`.
const MSR_OFFCORE_RSP_0: u64 = 0x1a6;
const MSR_OFFCORE_RSP_1: u64 = 0x1a7;
const MSR_PEBS_LD_LAT_THRESHOLD: u64 = 0x3f6;
const MSR_PEBS_FRONTEND: u64 = 0x3f7;

/// No real `ScaleUnit` starts with a longer number, and each length costs a parse.
const MAX_SCALE_CHARS: usize = 32;

/// An event, a metric, or both.
#[derive(Clone, Debug, Default)]
pub struct CatalogEntry {
    pub event_name: Option<String>,
    pub metric_name: Option<String>,
    /// `ArchStdEvent`: the name of the architecture's entry that supplies the missing fields.
    pub standard: Option<String>,
    pub pmu: Option<String>,
    pub compat: Option<String>,
    /// The part number of the Arm core that it is for.
    pub arm_part: Option<u64>,
    pub brief: Option<String>,
    pub long: Option<String>,
    /// The numeric fields, by their names in lower case.
    pub numbers: BTreeMap<&'static str, u64>,
    filter: Option<String>,
    /// Whether `FILTER_VALUE` is for the second filter register of one of Intel's uncore boxes.
    has_filter1: bool,
    is_on_fixed_counter: bool,
    /// Why its fields do not give its encoding, if they do not.
    unencodable: Option<String>,
    pub expression: Option<String>,
    groups: Option<String>,
    scale_unit: Option<(f64, String)>,
    latency: Option<f64>,
    /// Whether it only describes one of the generic events, which we know already.
    is_generic: bool,
}

impl CatalogEntry {
    /// Takes the fields that this entry lacks from the architecture's standard entry.
    pub fn fill_from(&mut self, standard: &Self) {
        for (field, default) in [
            (&mut self.event_name, &standard.event_name),
            (&mut self.metric_name, &standard.metric_name),
            (&mut self.pmu, &standard.pmu),
            (&mut self.brief, &standard.brief),
            (&mut self.long, &standard.long),
            (&mut self.expression, &standard.expression),
            (&mut self.groups, &standard.groups),
        ] {
            if field.is_none() {
                field.clone_from(default);
            }
        }
        self.scale_unit = self.scale_unit.take().or_else(|| standard.scale_unit.clone());
        self.unencodable = self.unencodable.take().or_else(|| standard.unencodable.clone());
        for (&field, &number) in &standard.numbers {
            self.numbers.entry(field).or_insert(number);
        }
    }

    /// The event that the entry defines, if any.
    pub fn definition(&self) -> Option<Definition> {
        if self.is_generic {
            return None;
        }
        let name = self.event_name.clone()?;
        let fixed = FIXED.iter().find(|(fixed, _)| name.eq_ignore_ascii_case(fixed));
        let (scale, unit) = self.scale_unit.clone().unzip();
        Some(Definition {
            name,
            terms: fixed.map_or_else(|| self.terms(), |(_, terms)| (*terms).to_owned()),
            description: self.description(),
            scale,
            unit: unit.unwrap_or_default(),
            per_package: self.number("perpkg") != 0,
            uncountable: self.unencodable.clone(),
            latency: self.latency,
        })
    }

    /// The metric that the entry defines, if any.
    pub fn metric_source(&self) -> Option<MetricSource> {
        // A metric with no name of its own is attached to the event, and `ScaleUnit` is the
        // event's.
        let attached = self.metric_name.is_none();
        let (scale, unit) = if attached { (None, None) } else { self.scale_unit.clone().unzip() };
        let groups = self.groups.iter().flat_map(|groups| groups.split(';')).map(str::trim);
        Some(MetricSource {
            expression: self.expression.clone()?,
            name: self.metric_name.clone().or(self.event_name.clone())?,
            description: self.description(),
            scale,
            unit: unit.unwrap_or_default(),
            groups: groups.filter(|group| !group.is_empty()).map(str::to_owned).collect(),
            attached,
            ..MetricSource::default()
        })
    }

    fn description(&self) -> String {
        self.brief.clone().or_else(|| self.long.clone()).unwrap_or_default()
    }

    fn number(&self, field: &str) -> u64 {
        self.numbers.get(field).copied().unwrap_or(0)
    }

    /// The encoding as sysfs would write it, such as `event=0x3c,umask=0x1`.
    fn terms(&self) -> String {
        if self.is_on_fixed_counter && self.pmu.is_some() && self.number("configcode") == 0 {
            return "event=0xff".to_owned();
        }
        // For an I/O stack, Intel's `UMaskExt` only repeats the two masks.
        let has_masks = self.number("portmask") | self.number("fcmask") != 0;
        let value = |field| match field {
            "eventcode" => self.number(field) | self.number("extsel") << 8,
            "umask" if !has_masks => self.number(field) | self.number("umaskext") << 8,
            _ => self.number(field),
        };
        let register = match self.number("msrindex") {
            MSR_OFFCORE_RSP_0 | MSR_OFFCORE_RSP_1 => Some("offcore_rsp"),
            MSR_PEBS_LD_LAT_THRESHOLD => Some("ldlat"),
            MSR_PEBS_FRONTEND => Some("frontend"),
            0 => None,
            // Each of Intel's extra registers is in this word.
            _ => Some("config1"),
        };
        let mut terms: Vec<_> = TERMS.iter().map(|&(field, term)| (term, value(field))).collect();
        if let Some(term) = register {
            terms.push((term, self.number("msrvalue")));
        }
        if self.has_filter1 {
            // The driver writes the upper half of `config1` to the second filter register.
            terms.push(("config1", self.number("filter_value") << 32));
        }
        terms.retain(|(_, value)| *value != 0);
        let texts = terms.iter().map(|(term, value)| format!("{term}={value:#x}"));
        texts.chain(self.filter.clone()).collect::<Vec<_>>().join(",")
    }

    /// Takes one field of the table, whose name may be in any letter case.
    pub fn set(&mut self, as_spelt: &str, value: &str) -> Result<()> {
        let field = as_spelt.to_lowercase();
        let value = value.trim();
        let text = || Some(value.to_owned());
        match field.as_str() {
            _ if value.is_empty() => {}
            "eventname" => self.event_name = Some(perf_name(value)),
            "metricname" => self.metric_name = text(),
            "archstdevent" => self.standard = text(),
            "compat" => self.compat = text(),
            "briefdescription" => self.brief = text(),
            "publicdescription" => self.long = text(),
            "metricgroup" => self.groups = text(),
            "filter" if value.eq_ignore_ascii_case("Filter1") => self.has_filter1 = true,
            // Old tables also have `na`, and the names of registers, which set nothing.
            "filter" => self.filter = if value.contains('=') { text() } else { None },
            "metricexpr" => {
                // It is parsed here only so that a fault is reported with its line.
                expr::parse(value, &|_| false)?;
                self.expression = text();
            }
            "scaleunit" => self.scale_unit = Some(scale_unit(value)?),
            "retirementlatencymean" => self.latency = value.parse().ok(),
            "legacyconfigcode" | "legacycachecode" => self.is_generic = true,
            "counter" => self.is_on_fixed_counter = value.eq_ignore_ascii_case("fixed"),
            "countertype" if value.eq_ignore_ascii_case("FREERUN") => {
                let why = "it is a free-running counter, which Intel's file does not encode; use \
                           perf's table";
                self.unencodable = Some(why.to_owned());
            }
            "unit" => {
                let unit = value.to_lowercase();
                let renamed = PMUS.iter().find(|(known, _)| *known == unit);
                self.pmu = Some(renamed.map_or(unit, |(_, pmu)| (*pmu).to_owned()));
            }
            _ => self.set_number(as_spelt, &field, value)?,
        }
        Ok(())
    }

    /// Takes a numeric field. An unknown one that is not zero makes the event unencodable.
    fn set_number(&mut self, as_spelt: &str, field: &str, value: &str) -> Result<()> {
        // A list offers alternatives, of which the kernel wants the first.
        let number = value.split(',').next().and_then(syntax::number);
        let mut numeric_fields = TERMS.iter().map(|(field, _)| *field).chain(OTHER_NUMBERS);
        if let Some(field) = numeric_fields.find(|known| *known == field) {
            let number = number.with_context(|| format!("`{value}` is not a number"))?;
            self.numbers.insert(field, number);
            return Ok(());
        }
        let is_set = number.is_some_and(|number| number != 0);
        if is_set && !NOT_ENCODED.split_whitespace().any(|known| known == field) {
            self.unencodable = Some(format!(
                "its catalogue sets `{as_spelt}`, a field that cgmeter does not know and that \
                 may change the encoding; if it does not, remove it"
            ));
        }
        Ok(())
    }
}

/// Some of Intel's files have `OFFCORE_RESPONSE:request=A:response=B` for `OFFCORE_RESPONSE.A.B`.
fn perf_name(name: &str) -> String {
    name.replace(":request=", ".").replace(":response=", ".")
}

/// Splits a text such as `6.4e-5MB/s` into the longest number that starts it, and the unit.
fn scale_unit(text: &str) -> Result<(f64, String)> {
    let is_numeric = |byte: &u8| b"0123456789.eE+-".contains(byte);
    let numeric_len = text.bytes().take(MAX_SCALE_CHARS).take_while(is_numeric).count();
    for end in (1..=numeric_len).rev() {
        if let Ok(scale) = text[..end].parse() {
            return Ok((scale, text[end..].trim().to_owned()));
        }
    }
    bail!("`{text}` does not start with a number")
}
