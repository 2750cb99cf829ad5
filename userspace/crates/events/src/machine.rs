//! A machine as a sysfs root shows it: its PMUs, its topology, and the constants of formulas.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cgmeter_model::CacheLevel;

use super::Scope;
use super::builtin::{self, CoreDesign};
use super::pmu::{Pmu, cpu_list, read_line};

#[derive(Debug, Default)]
pub struct Machine {
    root: Option<PathBuf>,
    pub(super) pmus: Vec<Pmu>,
    pub cpuid: Option<String>,
    tsc_hz: Option<f64>,
    /// Where each online CPU is.
    topology: BTreeMap<u32, Topology>,
    smt_on: bool,
    is_guest: bool,
}

/// What sysfs does not say of the CPU that we are running on.
#[derive(Default)]
pub struct CpuIdentity {
    pub cpuid: Option<String>,
    pub tsc_hz: Option<f64>,
    /// Whether it runs under a hypervisor.
    pub is_guest: bool,
}

#[derive(Clone, Copy, Debug)]
struct Topology {
    package: u32,
    die: u32,
    core: u32,
}

impl Machine {
    /// `cpuid` overrides a `CPUID` file in a copied root, which overrides `host`.
    pub fn read(root: &Path, cpuid: Option<&str>, host: CpuIdentity) -> Result<Self> {
        fs::read_dir(root).with_context(|| format!("cannot read {}", root.display()))?;
        let cpu_dir = root.join("devices/system/cpu");
        let cpuid_of_copy = read_line(&root.join("CPUID"));
        let given = cpuid.map(str::to_owned).or(cpuid_of_copy.clone());
        let is_host = given.is_none() || given == host.cpuid;
        // Each kind of Arm core has an id of its own.
        let id_of = |cpu: u32| {
            let midr =
                || read_line(&cpu_dir.join(format!("cpu{cpu}/regs/identification/midr_el1")));
            given.clone().or_else(midr).or_else(|| host.cpuid.clone())
        };

        let dirs = fs::read_dir(root.join("bus/event_source/devices")).into_iter().flatten();
        let mut pmus: Vec<_> = dirs.flatten().filter_map(|dir| Pmu::read(&dir.path())).collect();
        pmus.retain(|pmu| pmu.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()));
        pmus.sort_by_cached_key(|pmu| (pmu.family().to_owned(), pmu.name.len(), pmu.name.clone()));
        for pmu in pmus.iter_mut().filter(|pmu| pmu.is_core) {
            pmu.cpuid = id_of(pmu.first_cpu());
            pmu.design = CoreDesign::of(pmu);
            pmu.always_occurring = builtin::configs_that_always_occur(pmu);
        }

        let place = |cpu| {
            // An architecture without dies or packages says -1.
            let id =
                |file| read_line(&cpu_dir.join(format!("cpu{cpu}/topology/{file}")))?.parse().ok();
            let [package, die, core] =
                ["physical_package_id", "die_id", "core_id"].map(|file| id(file).unwrap_or(0));
            (cpu, Topology { package, die, core })
        };
        let online = read_line(&cpu_dir.join("online")).and_then(|list| cpu_list(&list));
        Ok(Self {
            root: Some(root.to_owned()),
            pmus,
            cpuid: id_of(0),
            tsc_hz: if is_host { host.tsc_hz } else { None },
            is_guest: host.is_guest && is_host && cpuid_of_copy.is_none(),
            topology: online.into_iter().flatten().map(place).collect(),
            smt_on: read_line(&cpu_dir.join("smt/active")).is_some_and(|active| active == "1"),
        })
    }

    /// The name of each kind of core's PMU, and one of its CPUs.
    pub fn kinds_of_core(&self) -> Vec<(&str, u32)> {
        let first = self.topology.keys().next().copied().unwrap_or(0);
        if self.is_hybrid() {
            self.cores().map(|pmu| (pmu.name.as_str(), pmu.first_cpu())).collect()
        } else {
            vec![(self.cores().next().map_or("cpu", |pmu| &pmu.name), first)]
        }
    }

    /// The `config` of the kernel's own `cycles`, for a task that stays on `cpu`. On a hybrid CPU
    /// its top half chooses the PMU.
    pub fn cycles_config(&self, cpu: u32) -> u64 {
        if !self.is_hybrid() {
            return 0;
        }
        let has_cpu = |pmu: &&Pmu| pmu.cpus.as_ref().is_some_and(|cpus| cpus.contains(&cpu));
        self.cores().find(has_cpu).map_or(0, |core| u64::from(core.pmu_type) << 32)
    }

    pub(super) fn cores(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core)
    }

    pub(super) fn is_hybrid(&self) -> bool {
        self.cores().count() > 1
    }

    /// The level of `cache-misses`, if there is a PMU to count it and we know its driver.
    pub fn cache_level(&self) -> Option<CacheLevel> {
        builtin::level_of_cache_misses(self.cores().next()?.cpuid.as_deref()?)
    }

    /// How many general counters a group can expect to find free, on any core.
    pub(super) fn guaranteed_counters(&self) -> usize {
        let counters = self.cores().map(|pmu| {
            pmu.design.map_or(builtin::FEWEST_COUNTERS, CoreDesign::guaranteed_counters)
        });
        counters.min().unwrap_or(builtin::FEWEST_COUNTERS)
    }

    pub(super) fn packages_by_cpu(&self) -> BTreeMap<u32, u32> {
        self.topology.iter().map(|(&cpu, place)| (cpu, place.package)).collect()
    }

    pub(super) fn one_cpu_per_package(&self) -> Vec<u32> {
        let mut seen = BTreeSet::new();
        self.topology
            .keys()
            .copied()
            .filter(|cpu| seen.insert(self.topology[cpu].package))
            .collect()
    }

    /// A tracepoint's number, if tracefs is mounted in its usual place.
    pub(super) fn tracepoint(&self, system: &str, name: &str) -> Option<u64> {
        let root = self.root.as_ref()?;
        let file = format!("tracing/events/{system}/{name}/id");
        let id = |mount| read_line(&root.join(mount).join(&file))?.parse().ok();
        id("kernel").or_else(|| id("kernel/debug"))
    }

    /// The value of a formula's `#name`: `None` if there is no such name, and NaN if this
    /// machine does not tell. A formula over one package's counts sees only that package.
    pub(super) fn constant(&self, name: &str, scope: Scope, core: Option<&Pmu>) -> Option<f64> {
        let distinct = |key: fn(u32, &Topology) -> [u32; 3]| {
            let keys = self.topology.iter().map(|(&cpu, place)| key(cpu, place));
            keys.collect::<BTreeSet<_>>().len() as f64
        };
        let packages = distinct(|_, place| [place.package, 0, 0]);
        // With no known CPUs this is 0 / 0, the NaN of a machine that does not tell.
        let count = |all: f64| match scope {
            Scope::Cpu if all > 0.0 => all,
            _ => all / packages,
        };
        let exists = |path| self.root.as_ref().is_some_and(|root| root.join(path).exists());
        Some(match name.to_lowercase().as_str() {
            "smt_on" => self.smt_on.into(),
            // A workload has a core to itself only if there is no sibling thread.
            "core_wide" => (!self.smt_on).into(),
            "in_vm" => self.is_guest.into(),
            "target_cpu" => 1.0,
            "has_pmem" => exists("firmware/acpi/tables/NFIT").into(),
            "num_packages" => count(packages),
            "num_dies" => count(distinct(|_, place| [place.package, place.die, 0])),
            "num_cores" => count(distinct(|_, place| [place.package, place.die, place.core])),
            "num_cpus" | "num_cpus_online" => count(distinct(|cpu, _| [cpu, 0, 0])),
            "system_tsc_freq" => self.tsc_hz.unwrap_or(f64::NAN),
            "slots" => core.or(self.cores().next()).and_then(Pmu::width).unwrap_or(f64::NAN),
            _ => return None,
        })
    }
}

impl Pmu {
    fn first_cpu(&self) -> u32 {
        self.cpus.iter().flatten().next().copied().unwrap_or(0)
    }

    /// The pipeline's slots per cycle. A hypervisor may hide what Arm's register says.
    fn width(&self) -> Option<f64> {
        let reported = self.slots.filter(|&slots| slots != 0);
        reported.or_else(|| self.design?.width()).map(|slots| slots as f64)
    }
}
