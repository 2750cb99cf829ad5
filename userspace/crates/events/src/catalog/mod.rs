//! The user's tables of events and metrics: perf's, Intel's and Arm's JSON, whole trees of those,
//! and s390's counter files. Definitions stay text here, since only a PMU can encode them.

mod arm;
mod ctr;
mod entry;
mod json;
mod tree;

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use self::entry::CatalogEntry;
use super::expand::MAX_METRICS;
use super::pmu::{Definition, Pmu};
use super::{Machine, cpuid};

const LIMIT_BYTES: u64 = 64 << 20;

/// The events and metrics of all the user's tables. Both maps are keyed by the name in lower case,
/// and list the definitions of one name in the order in which they were loaded.
#[derive(Debug, Default)]
pub struct Catalog {
    pub(super) events: BTreeMap<String, Vec<(PmuFilter, Definition)>>,
    pub(super) metrics: BTreeMap<String, Vec<MetricSource>>,
    /// The folders or files of every model in the trees, for hints about events that this CPU
    /// lacks.
    other_models: Vec<PathBuf>,
    /// Their events, each with a position in `other_models`. They are read on first use.
    other_events: OnceCell<HashMap<String, usize>>,
}

/// Which PMUs a definition is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PmuFilter {
    /// `None` is the core's.
    pub pmu: Option<String>,
    /// A pattern for the PMU's identifier.
    compat: Option<String>,
    arm_part: Option<u64>,
}

/// A metric, as text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricSource {
    pub name: String,
    pub expression: String,
    pub description: String,
    pub scale: Option<f64>,
    pub unit: String,
    pub groups: Vec<String>,
    pub pmus: PmuFilter,
    /// Whether the metric is attached to an event and shares its name. In a formula, that name
    /// still means the event.
    pub attached: bool,
    pub file: Option<PathBuf>,
}

impl Catalog {
    pub fn load(paths: &[PathBuf], machine: &Machine) -> Result<Self> {
        let mut catalog = Self::default();
        for path in paths {
            if path.is_dir() {
                tree::load(&mut catalog, path, machine)?;
            } else {
                catalog.add_files(std::slice::from_ref(path), None)?;
            }
        }
        let is_hybrid = machine.pmus.iter().any(|pmu| pmu.name == "cpu_atom");
        let mut definitions = catalog.events.values().flatten();
        if is_hybrid && let Some((_, event)) = definitions.find(|(pmus, _)| pmus.pmu.is_none()) {
            log::warn!(
                "the catalogue does not say which kind of core `{}` is for, so both get its \
                 encoding; give it a `Unit`, or pass the whole of Intel's checkout",
                event.name
            );
        }
        Ok(catalog)
    }

    /// A model in one of the trees that has the event, though this one does not.
    pub(super) fn model_with(&self, event: &str) -> Option<&str> {
        let index = self.other_events.get_or_init(|| {
            let mut index = HashMap::new();
            for (model, dir) in self.other_models.iter().enumerate() {
                // A fault in another model's files only costs us this hint.
                let files = tree::tables_in(dir).unwrap_or_default();
                let entries = files.iter().flat_map(|file| entries(file)).flatten();
                let names = entries.filter_map(|entry| entry.event_name.or(entry.standard));
                index.extend(names.map(|name| (name.to_lowercase(), model)));
            }
            index
        });
        self.other_models[*index.get(&event.to_lowercase())?].file_name()?.to_str()
    }

    /// Adds files of one folder. `core` is their PMU if they describe just one kind of core.
    fn add_files(&mut self, files: &[PathBuf], core: Option<&str>) -> Result<()> {
        let mut standard = None;
        for file in files {
            for mut entry in entries(file)? {
                if let Some(name) = entry.standard.clone() {
                    let standard = match &mut standard {
                        Some(loaded) => loaded,
                        None => standard.insert(tree::standard_entries(file)?),
                    };
                    entry.fill_from(standard.get(&name.to_lowercase()).with_context(|| {
                        let file = file.display();
                        format!("{file}: no table above it in a pmu-events tree defines `{name}`")
                    })?);
                }
                let pmu = entry.pmu.clone().or(core.map(str::to_owned));
                let pmus =
                    PmuFilter { pmu, compat: entry.compat.clone(), arm_part: entry.arm_part };
                self.add(&entry, pmus, file);
                ensure!(
                    self.metrics.len() <= MAX_METRICS,
                    "{}: the catalogues have more than the limit of {MAX_METRICS} metrics",
                    file.display()
                );
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: &CatalogEntry, pmus: PmuFilter, file: &Path) {
        if let Some(metric_source) = entry.metric_source() {
            let metric_source =
                MetricSource { pmus: pmus.clone(), file: Some(file.to_owned()), ..metric_source };
            let namesakes = self.metrics.entry(metric_source.name.to_lowercase()).or_default();
            namesakes.retain(|earlier| earlier.pmus != pmus);
            namesakes.push(metric_source);
        }
        if let Some(event) = entry.definition() {
            let namesakes = self.events.entry(event.name.to_lowercase()).or_default();
            namesakes.reserve_exact(1);
            namesakes.push((pmus, event));
        }
    }
}

impl PmuFilter {
    pub fn matches(&self, pmu: &Pmu) -> bool {
        let compatible = |pattern: &String| {
            pmu.identifier.as_ref().is_some_and(|id| cpuid::whole_match(pattern, id) == Ok(true))
        };
        let part = pmu.cpuid.as_deref().and_then(cpuid::arm).map(|(_, part)| part);
        // A copy of sysfs may not say which of Arm's cores it is from.
        let is_part = |wanted| part.map_or(pmu.name.starts_with("armv"), |part| part == wanted);
        self.pmu.as_ref().map_or(pmu.is_core, |name| pmu.answers_to(name))
            && self.compat.as_ref().is_none_or(compatible)
            && self.arm_part.is_none_or(is_part)
    }
}

fn entries(path: &Path) -> Result<Vec<CatalogEntry>> {
    let text = read(path)?;
    let is_json = has_extension(path, "json") || text.trim_start().starts_with(['[', '{']);
    let parsed = if is_json { json::parse(&text) } else { ctr::parse(&text) };
    parsed.map_err(|(line, message)| anyhow!("{}:{line}: {message}", path.display()))
}

/// A line's number, and what is wrong there.
type ParseError = (usize, String);

/// Reads a table's text, without any byte order mark.
fn read(path: &Path) -> Result<String> {
    let shown = path.display();
    let unreadable = |err| anyhow!("cannot read {shown}: {err}");
    let too_large = || anyhow!("{shown} is larger than 64 MiB");
    let file = File::open(path).map_err(unreadable)?;
    ensure!(file.metadata().map_err(unreadable)?.len() <= LIMIT_BYTES, too_large());
    // A pipe has no length, so the read is bounded too.
    let mut bytes = Vec::new();
    file.take(LIMIT_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    ensure!(bytes.len() as u64 <= LIMIT_BYTES, too_large());
    let text = String::from_utf8(bytes).map_err(|err| {
        let line = err.as_bytes()[..err.utf8_error().valid_up_to()].split(|c| *c == b'\n').count();
        anyhow!("{shown}:{line}: this is not UTF-8; save the file as that")
    })?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    const JSON: &str = r#"[
  {"EventName": "link.data", "EventCode": "0x2, 0x3", "ExtSel": 1, "UMask": "8", "Invert": "0",
   "Unit": "QPI LL", "PerPkg": "1", "ScaleUnit": "6.4e-5MB", "BriefDescription": "data",
   "MetricExpr": "link.data / 2. if #smt_on else max(1, 2)"}
]"#;
    const CTR: &str = "# a note\nCounter:0x20\tName:cycles_a\nDescription:\nfirst\nsecond\n.\n\
                       Counter:  33  Name:cycles_b\nShort-Description:brief\n.\n";

    fn load(name: &str, text: impl AsRef<[u8]>) -> Result<Catalog, String> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(name), text).unwrap();
        Catalog::load(&[dir.path().join(name)], &Machine::default())
            .map_err(|err| format!("{err:#}").replace(&format!("{}/", dir.path().display()), ""))
    }

    #[test]
    fn an_old_entry_is_an_event_and_a_metric_of_the_same_name() {
        let catalog = load("a.json", JSON).unwrap();
        let (pmus, event) = &catalog.events["link.data"][0];
        assert_eq!((pmus.pmu.as_deref(), &*event.terms), (Some("qpi"), "event=0x102,umask=0x8"));
        assert_eq!((event.scale, &*event.unit, event.per_package), (Some(6.4e-5), "MB", true));
        assert!(catalog.metrics["link.data"][0].attached);
    }

    #[test]
    fn a_counter_file_gives_numbers_and_descriptions() {
        let catalog = load("a.ctr", CTR).unwrap();
        let events = catalog.events.values().flatten();
        let events: Vec<_> =
            events.map(|(_, event)| (&*event.terms, &*event.description)).collect();
        assert_eq!(events, [("config=0x20", "first second"), ("config=0x21", "brief")]);
    }

    #[test]
    fn a_bom_crlf_and_letter_case_change_nothing() {
        let seen = |catalog: Catalog| {
            let expressions =
                catalog.metrics.values().flatten().map(|metric_source| &metric_source.expression);
            format!("{:?} {:?}", catalog.events, expressions.collect::<Vec<_>>()).to_lowercase()
        };
        for (name, text) in [("a.json", JSON), ("a.ctr", CTR)] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            for variant in [windows, text.to_uppercase(), text.to_lowercase()] {
                let loaded = load(&name.to_uppercase(), variant).unwrap();
                assert_eq!(seen(loaded), seen(load(name, text).unwrap()));
            }
        }
    }

    #[test]
    fn a_fault_is_reported_with_its_file_and_line() {
        let check = |name, text: String, expected: &str| {
            let error = load(name, text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        };
        check("a.json", JSON.replace("\"8\"", "\"eight\""), "a.json:2: UMask: `eight` is not a");
        check("a.json", JSON.replace("\"1\", ", "\"1\" "), "a.json:3: expected `,` or `}`");
        check("a.json", JSON.replace("2. if", "if"), "a.json:4: MetricExpr: expected");
        check("a.json", JSON.replace("6.4e-5", ""), "a.json:3: ScaleUnit: `MB` does not start");
        check("a.json", JSON.replace("EventName", "Name"), "a.json:4: the entry that ends here");
        check("a.json", r#"[{"ArchStdEvent": "x"}]"#.into(), "a.json: no table above it");
        check("a.json", String::new(), "a.json:1: EOF");
        check("a.ctr", CTR.replace("33", "3x"), "a.ctr:7: `3x` is not a counter's number");
        check("a.ctr", CTR.replace("second\n.", "second"), "a.ctr:6: the record above has no");
        check("a.ctr", CTR[..CTR.len() - 2].into(), "a.ctr:8: the last record has no");
        check("a.ctr", "# nothing\n".into(), "a.ctr:1: there is no `Counter:`");
        assert!(
            load("a.ctr", b"#\n# caf\xe9").unwrap_err().starts_with("a.ctr:2: this is not UTF-8")
        );
    }

    #[test]
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(LIMIT_BYTES + 1).unwrap();
        let error = Catalog::load(&[file.path().into()], &Machine::default()).unwrap_err();
        assert!(error.to_string().ends_with("is larger than 64 MiB"));
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn a_damaged_file_loads_or_names_one_of_its_lines(
            is_json: bool,
            at in 0..300_usize,
            cut in 0..6_usize,
            junk in "[\\]\\[{}\",:.\né0-9a-fx-]{0,4}",
        ) {
            let clean = if is_json { JSON } else { CTR };
            let at = at % (clean.len() - cut);
            let text = [&clean[..at], &junk, &clean[at + cut..]].concat();
            match if is_json { json::parse(&text) } else { ctr::parse(&text) } {
                Ok(entries) => prop_assert!(entries.len() <= 2),
                Err((line, _)) => prop_assert!((1..=text.lines().count() + 1).contains(&line)),
            }
        }
    }
}
