//! Finds one model's tables in perf's `pmu-events` tree, or in a checkout of Intel's perfmon,
//! through each `mapfile.csv`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::warn;

use super::entry::CatalogEntry;
use super::{Catalog, entries, has_extension, read};
use crate::{Machine, cpuid};

const MAPFILE: &str = "mapfile.csv";

/// How far below an architecture's folder to look for `sys`. perf has `VENDOR/CHIP/sys`.
const SYSTEM_FOLDER_DEPTH: u32 = 3;

/// Adds this machine's tables to `catalog`. `dir` is the tree, its `arch`, one architecture's
/// folder, or any folder of tables.
pub fn load(catalog: &mut Catalog, dir: &Path, machine: &Machine) -> Result<()> {
    let arch = dir.join("arch");
    let top = if arch.is_dir() { arch } else { dir.to_owned() };
    let mut architectures = children(&top)?;
    architectures.push(top.clone());
    architectures.retain(|arch| arch.join(MAPFILE).is_file());
    if architectures.is_empty() {
        let tables = tables_in(dir)?;
        ensure!(!tables.is_empty(), "{} has no {MAPFILE}, .json or .ctr file", dir.display());
        return catalog.add_files(&tables, None);
    }

    let common = top.join("common/common/metrics.json");
    if common.is_file() {
        catalog.add_files(&[common], None)?;
    }
    let mut models = Vec::new();
    for arch in &architectures {
        models.extend(mapfile(arch)?);
    }
    for (id, core) in ids(machine)? {
        let found = find(&models, id)?;
        if found.is_empty() {
            warn!("{} has no tables for the CPU `{id}`", dir.display());
        }
        for model in found {
            catalog.add_files(&tables_in(&model.tables)?, model.core.or(core))?;
        }
    }
    // Tables for the PMUs of a system on a chip go by their identifiers, not by the CPU.
    if machine.pmus.iter().any(|pmu| pmu.identifier.is_some()) {
        for arch in &architectures {
            for dir in system_folders(arch, SYSTEM_FOLDER_DEPTH)? {
                catalog.add_files(&tables_in(&dir)?, None)?;
            }
        }
    }
    catalog.other_models.extend(models.into_iter().map(|model| model.tables));
    catalog.other_models.dedup();
    Ok(())
}

/// The ids to look up, each with its PMU if the cores do not all have the same id.
fn ids(machine: &Machine) -> Result<Vec<(&str, Option<&str>)>> {
    let id = machine.cpuid.as_deref().context("cannot tell which CPU this is; pass --cpuid")?;
    if machine.cores().all(|pmu| pmu.cpuid.as_deref() == Some(id)) {
        return Ok(vec![(id, None)]);
    }
    let ids = machine.cores().filter_map(|pmu| Some((pmu.cpuid.as_deref()?, Some(&*pmu.name))));
    Ok(ids.collect())
}

/// One row of a `mapfile.csv`.
struct Model {
    pattern: String,
    /// In perf's tree, the folder with all of the model's tables. In Intel's, one file of several.
    tables: PathBuf,
    /// The PMU that the tables are for, if they describe just one kind of core.
    core: Option<&'static str>,
    /// The file and line of the row.
    place: String,
}

fn mapfile(arch: &Path) -> Result<Vec<Model>> {
    let path = arch.join(MAPFILE);
    let mut models = Vec::new();
    for (number, line) in (1..).zip(read(&path)?.lines().map(str::trim)) {
        let place = format!("{}:{number}", path.display());
        if let [pattern, _, file, kind, _, _, role] = line.split(',').collect::<Vec<_>>()[..]
            && file.starts_with('/')
        {
            if let Some(tables) = perfmon_table(&arch.join(&file[1..]), kind) {
                let core = perfmon_core(role);
                models.push(Model { pattern: pattern.to_owned(), tables, core, place });
            }
            continue;
        }
        // From the right, since a pattern can hold a comma.
        match line.rsplitn(4, ',').map(str::trim).collect::<Vec<_>>()[..] {
            _ if line.is_empty() || line.starts_with('#') => {}
            _ if line.to_lowercase().starts_with("family-model") => {}
            [_, dir, _, pattern] => {
                let tables = arch.join(dir);
                models.push(Model { pattern: pattern.to_owned(), tables, core: None, place });
            }
            _ => bail!("{place}: expected `CPUID,VERSION,FOLDER,TYPE`"),
        }
    }
    Ok(models)
}

/// The file to load for a row of Intel's map. Its metrics have a copy in perf's dialect, for
/// servers.
fn perfmon_table(file: &Path, kind: &str) -> Option<PathBuf> {
    match kind {
        "core" | "hybridcore" | "uncore" | "uncore experimental" => Some(file.to_owned()),
        "metrics" => {
            let name = format!("perf/{}_perf.json", file.file_stem()?.display());
            let copy = file.with_file_name(name);
            if copy.is_file() { Some(copy) } else { None }
        }
        _ => None,
    }
}

fn perfmon_core(role: &str) -> Option<&'static str> {
    match role {
        "Core" => Some("cpu_core"),
        "Atom" => Some("cpu_atom"),
        "LowPower_Atom" => Some("cpu_lowpower"),
        _ => None,
    }
}

/// The rows for this CPU. perf's first matching folder has everything, while Intel's map has a row
/// for each file.
fn find<'a>(models: &'a [Model], id: &str) -> Result<Vec<&'a Model>> {
    let mut found = Vec::new();
    for model @ Model { pattern, place, tables, .. } in models {
        let invalid = |_| anyhow!("{place}: `{pattern}` is not a regular expression");
        if cpuid::matches(pattern, id).map_err(invalid)? {
            found.push(model);
            if !tables.is_file() {
                break;
            }
        }
    }
    Ok(found)
}

/// What `ArchStdEvent` can name from `file`: the entries at the top of its architecture.
pub fn standard_entries(file: &Path) -> Result<HashMap<String, CatalogEntry>> {
    let file = std::path::absolute(file)?;
    let is_architecture = |dir: &&Path| {
        dir.join(MAPFILE).is_file() || dir.parent().is_some_and(|parent| parent.ends_with("arch"))
    };
    let mut standard = HashMap::new();
    let tables = file.ancestors().skip(1).find(is_architecture).map(tables_in).transpose()?;
    for table in tables.into_iter().flatten() {
        for entry in entries(&table)? {
            if let Some(name) = entry.event_name.as_ref().or(entry.metric_name.as_ref()) {
                standard.insert(name.to_lowercase(), entry);
            }
        }
    }
    Ok(standard)
}

/// The tables in a folder. A file stands for itself.
pub fn tables_in(dir: &Path) -> Result<Vec<PathBuf>> {
    if dir.is_file() {
        return Ok(vec![dir.to_owned()]);
    }
    let is_table = |file: &PathBuf| has_extension(file, "json") || has_extension(file, "ctr");
    Ok(children(dir)?.into_iter().filter(is_table).collect())
}

/// The folders called `sys` that are at most `depth` levels below `dir`.
fn system_folders(dir: &Path, depth: u32) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for child in children(dir)?.into_iter().filter(|child| child.is_dir()) {
        if child.ends_with("sys") {
            found.push(child);
        } else if depth > 1 {
            found.extend(system_folders(&child, depth - 1)?);
        }
    }
    Ok(found)
}

fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}
