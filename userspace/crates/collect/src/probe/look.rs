//! The extra hooks that are attached for a moment to find the cause of a stall, which is called a
//! closer look. They are loaded at the start, since loading takes memory that may be short when
//! they are needed.
//!
//! A look has parts, and goes on with those that work. A part has all of its hooks or none, because
//! some of them alone would give wrong figures.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya::Btf;
use aya::programs::tp_btf::BtfTracePointLink;
use cgmeter_abi::stalls::{LookState, SampledTask};
use cgmeter_abi::threads::ThreadsQuery;
use cgmeter_model::LookGaps;

use super::ends::LIST_ENDS;
use super::patching::Patch;
use super::programs::Programs;
use super::stacks::StackSampler;
use super::sys::RawMap;
use super::threads::ThreadSampler;
use super::usage::BLOCK_HOOKS;
use super::{Probe, mono_ns};
use crate::stopwatch::Stopwatch;

/// These are attached in this order and detached in the reverse, so that no interrupt is seen to
/// begin and never to end.
const INTERRUPT_HOOKS: [&str; 7] = [
    "irq_handler_exit",
    "irq_handler_entry",
    "hrtimer_expire_exit",
    "hrtimer_expire_entry",
    "softirq_exit",
    "softirq_entry",
    "netif_rx",
];

/// This needs the hooks on interrupts, or it would take an interrupted task for the waker.
const WAKEUP_HOOKS: [&str; 1] = ["sched_waking"];

const DISKS: &str = "who uses a disk";
const INTERRUPTS: &str = "softirqs, or who wakes whom";
const WAKEUPS: &str = "who wakes whom";
const STACKS: &str = "where tasks are blocked";
const CALLS: &str = "who waits for whom";
const THREADS: &str = "what threads do while callers wait";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LookPolicy {
    Never,
    WhenStalled,
    Always,
}

pub struct LookHooks {
    pub policy: LookPolicy,
    /// The parts that this kernel has not accepted.
    unloaded: LookGaps,
    stacks: Option<StackSampler>,
    pub lists_ends: bool,
    pub(super) ends_query: RawMap<u32>,
    pub(super) threads: Option<ThreadSampler>,
    /// What the look in progress lacks, if it has attached or loaded anything.
    current: Option<LookGaps>,
    links: Vec<BtfTracePointLink>,
    state: LookState,
    state_map: RawMap<u32>,
    /// What no look can see on this kernel, and why.
    never_seen: Missing,
    /// What else the latest look could not see, and why.
    lately_unseen: Missing,
}

#[derive(Default)]
struct Missing(Vec<String>);

impl Missing {
    /// Unwraps a result, or else notes that `what` cannot be seen.
    fn check<T>(&mut self, what: &str, result: Result<T>) -> Option<T> {
        result.inspect_err(|err| self.0.push(format!("cannot see {what}: {err:#}"))).ok()
    }
}

impl LookHooks {
    pub fn load(
        programs: &mut Programs,
        btf: &Btf,
        policy: LookPolicy,
        has_block: Result<()>,
        has_files: Result<()>,
        registers: Result<ThreadsQuery>,
    ) -> Result<Self> {
        let mut look = Self {
            policy,
            unloaded: LookGaps::ALL,
            stacks: None,
            lists_ends: false,
            ends_query: programs.take_raw_map("ENDS_QUERY")?,
            threads: None,
            current: None,
            links: Vec::new(),
            state: LookState::default(),
            state_map: programs.take_raw_map("LOOK")?,
            never_seen: Missing::default(),
            lately_unseen: Missing::default(),
        };
        if policy != LookPolicy::Never {
            let missing = &mut look.never_seen;
            let mut fails = |what, loaded| missing.check(what, loaded).is_none();
            let disks =
                fails(DISKS, has_block.and_then(|()| programs.load_hooks(&BLOCK_HOOKS, btf)));
            let softirqs = fails(INTERRUPTS, programs.load_hooks(&INTERRUPT_HOOKS, btf));
            let wakeups = softirqs || fails(WAKEUPS, programs.load_hooks(&WAKEUP_HOOKS, btf));
            let calls = fails(
                CALLS,
                has_files.and_then(|()| programs.load_iterator(LIST_ENDS, "task_file", btf)),
            );
            look.lists_ends = !calls;
            let threads = registers.and_then(|offsets| ThreadSampler::load(programs, btf, offsets));
            look.threads = missing.check(THREADS, threads);
            look.stacks = missing.check(STACKS, StackSampler::new(programs, btf));
            look.unloaded =
                LookGaps { disks, softirqs, wakeups, stacks: look.stacks.is_none(), calls };
        }
        Ok(look)
    }

    /// Attaches and loads all that it can, and returns what is missing.
    fn attach(&mut self, programs: &mut Programs, samples_stacks: bool) -> LookGaps {
        let Self { unloaded, links, lately_unseen, .. } = self;
        *lately_unseen = Missing::default();
        let mut fails = |what, names: &[&str]| {
            let attached = names.iter().map(|name| programs.link(name)).collect::<Result<Vec<_>>>();
            lately_unseen.check(what, attached.map(|more| links.extend(more))).is_none()
        };
        let disks = unloaded.disks || fails(DISKS, &BLOCK_HOOKS);
        let softirqs = unloaded.softirqs || fails(INTERRUPTS, &INTERRUPT_HOOKS);
        let wakeups = unloaded.wakeups || softirqs || fails(WAKEUPS, &WAKEUP_HOOKS);
        let sampler = self.stacks.as_ref().filter(|_| samples_stacks);
        let loaded =
            sampler.and_then(|sampler| lately_unseen.check(STACKS, sampler.load(programs)));
        let gaps =
            LookGaps { disks, softirqs, wakeups, stacks: loaded.is_none(), calls: unloaded.calls };
        self.current = Some(gaps);
        gaps
    }

    fn detach(&mut self, programs: &mut Programs) {
        // Dropping a link detaches its program, and the last to be attached goes first.
        while let Some(link) = self.links.pop() {
            drop(link);
        }
        if let Some(sampler) = &self.stacks {
            sampler.unload(programs);
        }
    }

    fn set_state(&self, state: LookState) -> Result<()> {
        self.state_map.set(0, bytemuck::bytes_of(&state)).context("taking a closer look")
    }
}

impl Probe {
    /// Begins a look, and returns what it cannot see.
    pub fn begin_look(&mut self, samples_stacks: bool) -> Result<LookGaps> {
        // A continuous look begins as the agent starts. Any other would interrupt the quiet CPUs.
        let is_at_start = self.look.policy == LookPolicy::Always;
        if !is_at_start && !self.may_patch() {
            return Ok(LookGaps::ALL);
        }
        self.look.state = LookState { since_mono_ns: mono_ns(), ..LookState::default() };
        self.look.set_state(self.look.state)?;
        let attach = |probe: &mut Self| probe.look.attach(&mut probe.programs, samples_stacks);
        let hooks = BLOCK_HOOKS.len() + INTERRUPT_HOOKS.len() + WAKEUP_HOOKS.len();
        let gaps =
            if is_at_start { attach(self) } else { self.patch(Patch::BeginLook, hooks, attach) };
        self.look.state.attached_mono_ns = mono_ns();
        self.look.set_state(self.look.state).inspect_err(|_| self.end_look())?;
        Ok(gaps)
    }

    pub fn end_look(&mut self) {
        if self.look.current.take().is_some() {
            let hooks = self.look.links.len();
            self.patch(Patch::EndLook, hooks, |probe| probe.look.detach(&mut probe.programs));
        }
    }

    /// Whether programs may be attached or loaded from now on, which can interrupt every CPU.
    pub fn may_patch(&self) -> bool {
        !self.cpus.has_quiet()
    }

    pub fn can_sample_stacks(&self) -> bool {
        self.look.stacks.is_some()
    }

    pub fn look_policy(&self) -> LookPolicy {
        self.look.policy
    }

    /// What looks cannot see, and why.
    pub fn look_limits(&self) -> impl Iterator<Item = &String> {
        self.look.never_seen.0.iter().chain(&self.look.lately_unseen.0)
    }

    /// Samples the kernel stacks of the stalled tasks, or of `all` tasks.
    pub fn sample_stacks(&mut self, all: bool) -> Result<Vec<SampledTask>> {
        let is_loaded = self.look.current.is_some_and(|gaps| !gaps.stacks);
        match &self.look.stacks {
            Some(sampler) if is_loaded => {
                self.look.set_state(LookState { samples_all: all.into(), ..self.look.state })?;
                sampler.sample(&mut self.programs)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Samples the stacks of all tasks, or of those that have slept for at most `longest_sleep_ns`,
    /// between two looks. It also returns the time of the pass itself, which grows with the host.
    pub fn scan_stacks(
        &mut self,
        longest_sleep_ns: Option<u64>,
    ) -> Result<(Vec<SampledTask>, Duration)> {
        let longest_sleep_ns = longest_sleep_ns.unwrap_or(0);
        self.look.set_state(LookState {
            samples_all: 1,
            longest_sleep_ns,
            ..LookState::default()
        })?;
        self.patch(Patch::ScanStacks, 0, |Self { look, programs, .. }| {
            let sampler = look.stacks.as_ref().ok_or_else(|| anyhow!("cannot see {STACKS}"))?;
            sampler.load(programs)?;
            let stopwatch = Stopwatch::start();
            let tasks = sampler.sample(programs);
            let took = stopwatch.worked();
            sampler.unload(programs);
            Ok((tasks?, took))
        })
    }

    /// The kernel function that holds an address in a sampled stack.
    pub fn function_at(&mut self, address: u64) -> Result<&str> {
        let sampler = self.look.stacks.as_mut().ok_or_else(|| anyhow!("cannot see {STACKS}"))?;
        sampler.function_at(&mut self.programs, address)
    }
}
