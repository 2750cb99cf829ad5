//! Takes the kernel's counts of deaths and of refused forks.

use anyhow::{Context, Result};
use cgmeter_abi::states::{DeathKey, DeathSums, RefusalKey};

use super::Probe;
use super::programs::Programs;
use super::sys::RawMap;

/// What the programs have noted since they were last asked.
pub struct Mishaps {
    pub deaths: Vec<(DeathKey, DeathSums)>,
    /// These are running totals.
    pub refusals: Vec<(RefusalKey, u64)>,
}

pub struct MishapMaps {
    deaths: RawMap<DeathKey>,
    refusals: RawMap<RefusalKey>,
}

impl MishapMaps {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self {
            deaths: programs.take_raw_map("DEATHS")?,
            refusals: programs.take_raw_map("REFUSALS")?,
        })
    }
}

impl Probe {
    pub fn mishaps(&mut self) -> Mishaps {
        let mut deaths = Vec::new();
        let keep = |key, words: &[u64]| deaths.push((key, bytemuck::cast_slice(words)[0]));
        let taken = self.mishaps.deaths.drain(keep);
        self.errors.extend(taken.context("reading the deaths").err());

        let mut refusals = Vec::new();
        let taken = self.mishaps.refusals.drain(|key, words| refusals.push((key, words[0])));
        self.errors.extend(taken.context("reading the refused forks").err());
        Mishaps { deaths, refusals }
    }
}
