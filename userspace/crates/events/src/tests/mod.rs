//! Tests of the whole crate, most of them against perf's own tables and encodings.

mod caches;
mod dialects;
mod groups;
mod hosts;
mod metrics;
mod names;
mod own_files;
mod topdown;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cgmeter_model::{EventCount, Usage};
use cgmeter_testing::{data_path, unpacked};

use super::syntax::Spec;
use super::*;

const SECOND: u64 = 1_000_000_000;

fn tree() -> PathBuf {
    unpacked("pmu-events").join("pmu-events")
}

fn root(model: &str) -> PathBuf {
    unpacked("sysfs").join("sysfs").join(model)
}

fn resolver_at(root: &Path, cpuid: Option<&str>, catalogs: &[PathBuf]) -> Result<Resolver> {
    let machine = Machine::read(root, cpuid, CpuIdentity::default())?;
    let catalog = Catalog::load(catalogs, &machine)?;
    Ok(Resolver::new(machine, catalog))
}

/// One of the test data's machines.
fn resolver(model: &str, catalogs: &[PathBuf]) -> Resolver {
    resolver_at(&root(model), None, catalogs).unwrap()
}

/// A folder with these files, each given as `path=contents`.
fn folder(files: &[&str]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, contents) in files.iter().map(|file| file.split_once('=').unwrap()) {
        let path = dir.path().join(path.replace("PMUS", "bus/event_source/devices"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    dir
}

impl Resolver {
    fn one(&self, name: &str) -> Result<Event, Failure> {
        self.event(&Spec::parse(name).unwrap())
    }

    /// `-e events -M metrics`, either of which may be empty, and the presets.
    fn choose(&self, events: &str, metrics: &str, presets: &[Preset]) -> Result<Selection, String> {
        let lists = |list: &str| if list.is_empty() { vec![] } else { vec![list.to_owned()] };
        let request =
            Request { events: &lists(events), metrics: &lists(metrics), presets, progress: None };
        self.select(&request).map_err(|err| format!("{err:#}"))
    }
}

impl Selection {
    fn metric(&self, name: &str) -> &Metric {
        self.metrics.iter().find(|metric| metric.name == name).expect(name)
    }

    /// A metric over two seconds with one of CPU time, given what each column counted.
    fn value(&self, name: &str, count: impl Fn(&Event) -> Option<u64>) -> Option<f64> {
        let counted = |event| count(event).map(|count| EventCount::new(count, SECOND));
        let counts = self.plan.columns.iter().map(|event| counted(event).unwrap_or_default());
        self.metric(name).of(&one_busy_second(counts), 2 * SECOND)
    }

    fn value_by_name(&self, name: &str, counts: &[(&str, u64)]) -> Option<f64> {
        self.value(name, |event| Some(counts.iter().find(|(name, _)| *name == event.name)?.1))
    }

    fn event_names(&self) -> Vec<&str> {
        self.events.iter().map(|event| event.name.as_str()).collect()
    }
}

fn one_busy_second(counts: impl Iterator<Item = EventCount>) -> Usage {
    let mut usage = Usage::of(SECOND, 0);
    usage.events = counts.collect();
    usage
}

fn assert_close(actual: Option<f64>, expected: f64, what: &str) {
    let is_close = actual.is_some_and(|actual| (actual - expected).abs() < 1e-9);
    assert!(is_close, "{what} is {actual:?}, not {expected}");
}
