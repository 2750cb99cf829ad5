//! The opt-in programs: task accounting, the list of tasks, and block I/O times.
//!
//! They come from a second loading of the object, so that they cost nothing unless
//! asked for, and so that a kernel which refuses them loses nothing else.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use aya::{Btf, EbpfLoader};
use bytemuck::Zeroable;
use cgmeter_abi::profile::{ListedTask, ProfileConfig, SourceTotals as UsageTotals, TaskOffsets};
use cgmeter_abi::{CgroupId, Config};

use super::btf::KernelTypes;
use super::layout::{KernelFeatures, block_offsets};
use super::programs::{Programs, explain};
use super::sys::{self, Plain, RawMap};

/// Block requests in flight. More than this many go untimed, and are counted.
const MAX_REQUESTS: u32 = 32_768;

/// The hooks on a request's start are attached first, or the first completions would count as lost.
pub const BLOCK_HOOKS: [&str; 3] = ["block_getrq", "block_bio_frontmerge", "block_rq_complete"];

pub struct UsageProbe {
    programs: Programs,
    map: RawMap<CgroupId>,
    last: HashMap<CgroupId, UsageTotals>,
    exit_hook: &'static str,
    /// Why the tasks cannot be listed, if they cannot.
    list_error: Option<String>,
    /// Why block I/O is not timed, if that was asked for.
    pub block_error: Option<String>,
    pub kernel_has_delays: bool,
}

/// What to load besides `list_tasks`.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub tasks: bool,
    pub block: bool,
}

impl UsageProbe {
    /// `config` is that of the main programs, so that both agree on which cgroup a task is in.
    pub fn start(config: &Config, wanted: Wanted, max_cgroups: u32) -> Result<Self> {
        let probe = Self::load(config, wanted, max_cgroups);
        sys::trim_heap();
        probe
    }

    fn load(config: &Config, wanted: Wanted, max_cgroups: u32) -> Result<Self> {
        let types = KernelTypes::read()?;
        let features = KernelFeatures::of(&types);
        let task = task_offsets(&types);
        let block = block_offsets(&types);
        drop(types);
        let profile = ProfileConfig {
            since_mono_ns: super::mono_ns(),
            accounts_tasks: wanted.tasks.into(),
            is_look: 0,
            task: task.as_ref().copied().unwrap_or_default(),
            block: block.as_ref().copied().unwrap_or_default(),
        };
        let ebpf = EbpfLoader::new()
            .btf(None)
            .allow_unsupported_maps()
            .map_max_entries("NOTICES", rustix::param::page_size() as u32)
            .map_max_entries("USAGE", max_cgroups + 1)
            .map_max_entries("STARTED", if wanted.block { MAX_REQUESTS } else { 1 })
            .override_global("CONFIG", &Plain(*config), true)
            .override_global("PROFILE", &Plain(profile), true)
            .load(&super::object::fitted(config, features.needs_preallocation)?)
            .map_err(explain)?;
        let mut programs = Programs { ebpf, timed_reads: false };

        let btf = Btf::from_sys_fs()?;
        let exit_hook = if features.storage_can_sleep { "do_exit" } else { "sched_process_exit" };
        let list_tasks = task.and_then(|_| {
            programs.load_task_iterator("list_tasks", &btf)?;
            if wanted.tasks {
                load_and_attach(&mut programs, &[exit_hook], &btf)?;
            }
            Ok(())
        });
        let block = if wanted.block {
            block.and_then(|_| load_and_attach(&mut programs, &BLOCK_HOOKS, &btf))
        } else {
            Ok(())
        };

        let map = programs.take_raw_map("USAGE")?;
        map.insert_zeroed(CgroupId::UNATTRIBUTED)?;
        let error = |result: Result<()>| result.err().map(|err| format!("{err:#}"));
        Ok(Self {
            programs,
            map,
            last: HashMap::new(),
            exit_hook,
            list_error: error(list_tasks),
            block_error: error(block),
            kernel_has_delays: profile.task.task_delays != 0,
        })
    }

    /// Lists every task, and with task accounting brings its charges up to date.
    pub fn list_tasks(&mut self) -> Result<Vec<ListedTask>> {
        if let Some(why) = &self.list_error {
            bail!("{why}");
        }
        self.programs.iterate("list_tasks")
    }

    /// The delta of each cgroup that has totals since the last reading.
    pub fn read(&mut self) -> Result<Vec<(CgroupId, UsageTotals)>> {
        let mut deltas = Vec::new();
        let visit = |id, words: &[u64]| {
            let before = self.last.insert(id, *bytemuck::from_bytes(bytemuck::cast_slice(words)));
            deltas.push((id, delta(before, words)));
        };
        self.map.for_each(visit).context("reading the kernel's totals")?;
        Ok(deltas)
    }

    /// How many exits and how many completions the kernel has not shown us. It skips a
    /// program that is already running on the CPU, as one that was preempted still is.
    pub fn skipped(&self) -> [u64; 2] {
        let skipped = |name| {
            let fd = self.programs.ebpf.program(name)?.fd().ok()?.as_fd().as_raw_fd();
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
            let misses = info.lines().find_map(|line| line.strip_prefix("recursion_misses:"))?;
            misses.trim().parse().ok()
        };
        [self.exit_hook, "block_rq_complete"].map(|name| skipped(name).unwrap_or(0))
    }

    /// Frees a cgroup's totals, and returns their delta since the last reading.
    pub fn retire(&mut self, id: CgroupId) -> Option<UsageTotals> {
        Some(delta(self.last.remove(&id), &self.map.take(id).ok()?))
    }
}

/// Attaches none of the programs unless the kernel accepts them all.
fn load_and_attach(programs: &mut Programs, names: &[&str], btf: &Btf) -> Result<()> {
    programs.load_hooks(names, btf)?;
    programs.attach(names)
}

fn delta(before: Option<UsageTotals>, after: &[u64]) -> UsageTotals {
    let mut delta = [before.unwrap_or_else(UsageTotals::zeroed)];
    for (word, after) in bytemuck::cast_slice_mut::<_, u64>(&mut delta).iter_mut().zip(after) {
        *word = after.wrapping_sub(*word);
    }
    delta[0]
}

fn task_offsets(types: &KernelTypes) -> Result<TaskOffsets> {
    let task = |path| types.offset("task_struct", path, 8);
    let mut offsets = TaskOffsets {
        task_utime: task("utime")?,
        task_stime: task("stime")?,
        task_sum_exec_runtime: task("se.sum_exec_runtime")?,
        task_nsproxy: task("nsproxy")?,
        nsproxy_net_ns: types.offset("nsproxy", "net_ns", 8)?,
        net_cookie: types.offset("net", "net_cookie", 8)?,
        net_inum: types.offset("net", "ns.inum", 4)?,
        ..TaskOffsets::default()
    };
    if let Ok(delays) = task("delays") {
        offsets.task_delays = delays;
        for (index, cause) in ["blkio", "swapin", "freepages"].into_iter().enumerate() {
            let field =
                |name, size| types.offset("task_delay_info", &format!("{cause}_{name}"), size);
            offsets.delay_counts[index] = field("count", 4)?;
            offsets.delay_totals[index] = field("delay", 8)?;
        }
    }
    Ok(offsets)
}
