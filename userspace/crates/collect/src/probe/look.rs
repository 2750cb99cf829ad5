//! The extra hooks that are attached for a moment to find the cause of a stall, which is called a
//! closer look. They are loaded at the start, since loading takes memory that may be short when
//! they are needed.

use std::collections::HashMap;
use std::ffi::CStr;

use anyhow::{Context, Result};
use aya::Btf;
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use cgmeter_abi::stalls::{LookState, SYMBOL_BYTES, SampledTask};

use super::programs::{Programs, explain};
use super::sys::RawMap;
use super::usage::BLOCK_HOOKS;
use super::{Probe, mono_ns};

/// These are attached in this order and detached in the reverse, so that no wakeup is seen without
/// the interrupt that it happened in.
const WAKEUP_HOOKS: [&str; 8] = [
    "irq_handler_exit",
    "irq_handler_entry",
    "hrtimer_expire_exit",
    "hrtimer_expire_entry",
    "softirq_exit",
    "softirq_entry",
    "netif_rx",
    "sched_waking",
];

/// The cache of function names is emptied when it holds this many.
const MOST_FUNCTION_NAMES: usize = 4096;

pub struct LookHooks {
    /// The hooks that this kernel has accepted.
    loaded: Vec<&'static str>,
    links: Vec<BtfTracePointLink>,
    has_stacks: bool,
    state: RawMap<u32>,
    since_mono_ns: u64,
    symbol: RawMap<u32>,
    names: HashMap<u64, String>,
    /// What a look cannot see on this kernel, and why.
    pub missing: Vec<String>,
}

impl LookHooks {
    pub fn load(programs: &mut Programs, btf: &Btf, has_block: Result<()>) -> Result<Self> {
        let mut missing = Vec::new();
        let mut is_visible = |what, result: Result<()>| {
            if let Err(err) = &result {
                missing.push(format!("cannot see {what}: {err:#}"));
            }
            result.is_ok()
        };
        let mut loaded = Vec::new();
        let block = has_block.and_then(|()| programs.load_hooks(&BLOCK_HOOKS, btf));
        if is_visible("who uses a disk", block) {
            loaded.extend(BLOCK_HOOKS);
        }
        if is_visible("softirqs, or who wakes whom", programs.load_hooks(&WAKEUP_HOOKS, btf)) {
            loaded.extend(WAKEUP_HOOKS);
        }
        let names = programs.get::<RawTracePoint>("name_function")?.load().map_err(explain);
        let stacks = names.and_then(|()| programs.load_task_iterator("sample_stacks", btf));
        Ok(Self {
            has_stacks: is_visible("where tasks are blocked", stacks),
            loaded,
            links: Vec::new(),
            state: programs.take_raw_map("LOOK")?,
            since_mono_ns: 0,
            symbol: programs.take_raw_map("SYMBOL")?,
            names: HashMap::new(),
            missing,
        })
    }

    fn set_state(&self, samples_all: bool) -> Result<()> {
        let state =
            LookState { since_mono_ns: self.since_mono_ns, samples_all: samples_all.into() };
        Ok(self.state.set(0, bytemuck::bytes_of(&state))?)
    }
}

impl Probe {
    pub fn begin_look(&mut self) -> Result<()> {
        self.look.since_mono_ns = mono_ns();
        self.look.set_state(false)?;
        let links = self.look.loaded.iter().map(|name| self.programs.link(name));
        self.look.links = links.collect::<Result<_>>().context("taking a closer look")?;
        Ok(())
    }

    pub fn end_look(&mut self) {
        // Dropping a link detaches its program, and the last to be attached goes first.
        while let Some(link) = self.look.links.pop() {
            drop(link);
        }
    }

    /// What a look cannot see on this kernel, and why.
    pub fn look_limits(&self) -> &[String] {
        &self.look.missing
    }

    /// Samples the kernel stacks of the stalled tasks, or of `all` tasks.
    pub fn sample_stacks(&mut self, all: bool) -> Result<Vec<SampledTask>> {
        self.look.set_state(all)?;
        if self.look.has_stacks { self.programs.iterate("sample_stacks") } else { Ok(Vec::new()) }
    }

    /// The kernel function that holds `address`, without its module or any suffix of the compiler's.
    pub fn function_at(&mut self, address: u64) -> Result<&str> {
        if self.look.names.len() >= MOST_FUNCTION_NAMES {
            self.look.names.clear();
        }
        if !self.look.names.contains_key(&address) {
            let mut options = RawTracePointRunOptions::new();
            options.args[0] = address;
            self.programs.get::<RawTracePoint>("name_function")?.test_run(options)?;
            let bytes: [u8; SYMBOL_BYTES] = self.look.symbol.get(0)?;
            let symbol = CStr::from_bytes_until_nul(&bytes)?.to_string_lossy();
            let name = symbol.split([' ', '.']).next().unwrap_or_default();
            self.look.names.insert(address, name.to_owned());
        }
        Ok(&self.look.names[&address])
    }
}
