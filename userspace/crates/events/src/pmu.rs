//! One PMU as sysfs describes it: the events that it names, and where each term's bits go.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::Failure;
use super::builtin::CoreDesign;
use super::syntax::{self, Term};

const CONFIGS: [&str; 4] = ["config", "config1", "config2", "config3"];

#[derive(Debug, Default)]
pub struct Pmu {
    pub name: String,
    pub pmu_type: u32,
    /// Whether it is the PMU of the CPU's cores, or of one kind of them.
    pub is_core: bool,
    /// For a core PMU, the id of its cores and the design that we know them as.
    pub cpuid: Option<String>,
    pub design: Option<CoreDesign>,
    /// For a core PMU, the `config` of each event that always occurs on a busy CPU.
    pub always_occurring: Vec<u64>,
    /// The CPUs that a core PMU is on.
    pub cpus: Option<Vec<u32>>,
    /// If it counts for whole packages, the CPU to open it on in each.
    pub cpumask: Option<Vec<u32>>,
    /// What a catalogue's `Compat` is matched with.
    pub identifier: Option<String>,
    /// Arm's pipeline width.
    pub slots: Option<u64>,
    /// The events that sysfs publishes, by name in lower case.
    pub events: BTreeMap<String, Definition>,
    fields: BTreeMap<String, BitField>,
}

/// What sysfs, a catalogue or our own tables say of an event.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub name: String,
    pub terms: String,
    pub description: String,
    pub scale: Option<f64>,
    pub unit: String,
    pub per_package: bool,
    /// Why cgmeter cannot count it on any machine, if it cannot.
    pub uncountable: Option<String>,
    /// The mean retirement latency in cycles, which a formula's `:R` stands for.
    pub latency: Option<f64>,
}

/// The bits of one of the config words. A value fills them from the lowest up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct BitField {
    word: usize,
    mask: u64,
}

impl Pmu {
    pub fn read(dir: &Path) -> Option<Self> {
        let name = dir.file_name()?.to_str()?.to_owned();
        let cpus = read_line(&dir.join("cpus")).and_then(|list| cpu_list(&list));
        let fields = files(&dir.join("format")).into_iter();
        Some(Self {
            pmu_type: read_line(&dir.join("type"))?.parse().ok()?,
            is_core: cpus.is_some() || ["cpu", "cpum_cf"].contains(&name.as_str()),
            name,
            cpuid: None,
            design: None,
            always_occurring: Vec::new(),
            cpus,
            cpumask: read_line(&dir.join("cpumask")).and_then(|list| cpu_list(&list)),
            identifier: read_line(&dir.join("identifier")),
            slots: read_line(&dir.join("caps/slots")).and_then(|slots| syntax::number(&slots)),
            events: definitions(&files(&dir.join("events"))),
            fields: fields
                .filter_map(|(key, text)| Some((key.to_lowercase(), BitField::parse(&text)?)))
                .collect(),
        })
    }

    /// Whether `name` means this PMU. `imc` means every `uncore_imc_N`, and
    /// `hisi_sccl,ddrc` every `hisi_scclN_ddrcN`.
    pub fn answers_to(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        // A hybrid CPU with its small cores turned off has one PMU, called `cpu`.
        if (name == "cpu" && self.is_core) || (name == "cpu_core" && self.name == "cpu") {
            return true;
        }
        let own = self.name.to_lowercase();
        let mut rest = own.trim_start_matches("uncore_");
        let name = name.trim_start_matches("uncore_").trim_end_matches(['*', '_']);
        let numbering = |c: char| c.is_ascii_digit() || c == '_';
        for part in name.split(',') {
            let Some(after) = rest.trim_start_matches(numbering).strip_prefix(part) else {
                return false;
            };
            rest = after;
        }
        let is_address = |hex: &str| hex.len() > 2 && hex.chars().all(|c| c.is_ascii_hexdigit());
        // `cha_1` must not mean `cha_10`.
        let is_digit = |c: char| c.is_ascii_digit();
        let cuts_a_number = name.ends_with(is_digit) && rest.starts_with(is_digit);
        let rest_is_a_number =
            rest.chars().all(numbering) || rest.strip_prefix('_').is_some_and(is_address);
        rest_is_a_number && !cuts_a_number && !name.is_empty()
    }

    /// The name that it shares with the other boxes of its kind.
    pub fn family(&self) -> &str {
        match self.name.rsplit_once('_') {
            Some((stem, _)) if !self.is_core && self.answers_to(stem) => stem,
            _ => &self.name,
        }
    }

    pub fn has_field(&self, key: &str) -> bool {
        self.field(key).is_some()
    }

    /// The config words for `terms`. A later term replaces an earlier one's bits.
    pub fn encode(&self, terms: &[Term]) -> Result<[u64; 4], Failure> {
        let mut config = [0; 4];
        for (index, Term { key, value }) in terms.iter().enumerate() {
            let Some(field) = self.field(key) else {
                let known: Vec<_> = self.fields.keys().map(String::as_str).chain(CONFIGS).collect();
                let pmu = self.family();
                let known = known.join(", ");
                return Err(Failure::Invalid(format!("`{pmu}` has no term `{key}`, only {known}")));
            };
            let value = match value.as_deref() {
                None => 1,
                // sysfs writes `?` for a value that the user must supply.
                Some("?") if terms[index + 1..].iter().any(|later| later.key == *key) => continue,
                Some("?") => return Err(Failure::Absent(format!("it needs a value for `{key}=`"))),
                Some(text) => syntax::number(text)
                    .ok_or_else(|| Failure::Invalid(format!("`{key}={text}` is not a number")))?,
            };
            let bits = field.spread(value).ok_or_else(|| {
                let width = field.mask.count_ones();
                Failure::Invalid(format!("`{key}={value:#x}` does not fit in {width} bits"))
            })?;
            config[field.word] = config[field.word] & !field.mask | bits;
        }
        Ok(config)
    }

    fn field(&self, key: &str) -> Option<BitField> {
        let key = key.to_lowercase();
        if let Some(field) = self.fields.get(&key) {
            return Some(*field);
        }
        let word = CONFIGS.iter().position(|config| *config == key)?;
        Some(BitField { word, mask: u64::MAX })
    }
}

impl BitField {
    /// Parses a file of sysfs's `format`, such as `config1:0-7,21`.
    fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.split_once(':')?;
        let set = |mask: u64, bit| Some(mask | 1_u64.checked_shl(bit)?);
        Some(Self {
            word: CONFIGS.iter().position(|config| *config == word)?,
            mask: cpu_list(bits)?.into_iter().try_fold(0, set)?,
        })
    }

    /// Moves the bits of `value` to the field's positions, unless it has too many.
    fn spread(self, mut value: u64) -> Option<u64> {
        let mut bits = 0;
        for bit in (0..u64::BITS).filter(|bit| self.mask >> bit & 1 == 1) {
            bits |= (value & 1) << bit;
            value >>= 1;
        }
        (value == 0).then_some(bits)
    }
}

/// The events of a PMU's folder `events`, given its files.
fn definitions(files: &BTreeMap<String, String>) -> BTreeMap<String, Definition> {
    const NOTES: [&str; 4] = [".scale", ".unit", ".per-pkg", ".snapshot"];
    const SNAPSHOT: &str = "it reads as a level, and cgmeter only adds up counts";
    let events = files.iter().filter(|(name, _)| !NOTES.iter().any(|note| name.ends_with(note)));
    let definition = |(name, terms): (&String, &String)| {
        let [scale, unit, per_package, snapshot] =
            NOTES.map(|note| files.get(&(name.clone() + note)));
        let definition = Definition {
            name: name.clone(),
            terms: terms.clone(),
            scale: scale.and_then(|scale| scale.parse().ok()),
            unit: unit.cloned().unwrap_or_default(),
            per_package: per_package.is_some_and(|flag| flag != "0"),
            uncountable: snapshot.filter(|flag| *flag != "0").map(|_| SNAPSHOT.to_owned()),
            ..Definition::default()
        };
        (name.to_lowercase(), definition)
    };
    events.map(definition).collect()
}

/// The contents of the files in `dir`, by name.
fn files(dir: &Path) -> BTreeMap<String, String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            Some((entry.file_name().into_string().ok()?, read_line(&entry.path())?))
        })
        .collect()
}

pub fn read_line(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Parses a list such as `0-3,8`, the form of both CPU lists and bit ranges.
pub fn cpu_list(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(terms: &str) -> Result<[u64; 4], String> {
        let fields = [("event", "config:0-7,21"), ("inv", "config:23"), ("far", "config3:60-63")];
        let fields = fields.map(|(key, text)| (key.to_owned(), BitField::parse(text).unwrap()));
        let pmu = Pmu { name: "box_1".into(), fields: fields.into(), ..Pmu::default() };
        pmu.encode(&syntax::terms(terms).unwrap()).map_err(|failure| failure.to_string())
    }

    #[test]
    fn terms_fill_their_bits_from_the_lowest_up() {
        assert_eq!(encode("event=0x102,inv"), Ok([0xa0_0002, 0, 0, 0]));
        assert_eq!(encode("config=0xffff,EVENT=1,config1=7,far=9"), Ok([0xff01, 7, 0, 9 << 60]));
        assert_eq!(encode("event=?,event=3"), Ok([3, 0, 0, 0]));
    }

    #[test]
    fn a_term_that_cannot_be_encoded_is_named() {
        assert_eq!(encode("event=0x200").unwrap_err(), "`event=0x200` does not fit in 9 bits");
        assert_eq!(encode("event=x").unwrap_err(), "`event=x` is not a number");
        assert_eq!(encode("event=?").unwrap_err(), "it needs a value for `event=`");
        assert!(encode("edge").unwrap_err().starts_with("`box` has no term `edge`, only event, "));
    }

    #[test]
    fn a_name_means_the_boxes_that_differ_only_in_number() {
        for (pmu, name, expected) in [
            ("uncore_imc_0", "iMC", true),
            ("uncore_imc_12", "uncore_imc_*", true),
            ("uncore_imc_free_running_0", "imc", false),
            ("uncore_cha_1", "cha_1", true),
            ("uncore_cha_10", "cha_1", false),
            ("hisi_sccl3_ddrc0_1", "hisi_sccl,ddrc", true),
            ("hisi_sccl3_l3c0", "hisi_sccl,ddrc", false),
            ("ali_drw_2a080", "ali_drw", true),
            ("amd_df", "amd", false),
        ] {
            let pmu = Pmu { name: pmu.into(), ..Pmu::default() };
            assert_eq!(pmu.answers_to(name), expected, "{} and {name}", pmu.name);
        }
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn spreading_keeps_every_bit_or_refuses(mask: u64, value: u64, shift in 0..64_u32) {
            let value = value >> shift;
            match (BitField { word: 0, mask }).spread(value) {
                Some(bits) => prop_assert!(bits & !mask == 0 && bits.count_ones() == value.count_ones()),
                None => prop_assert!(value.ilog2() >= mask.count_ones()),
            }
        }
    }
}
