//! Starts the probe: finds out what this host allows, loads the programs to suit, and attaches them.

use std::path::Path;

use anyhow::Result;
use aya::Btf;
use cgmeter_abi::{Config, TABLE_CELL_NS, WAIT_BUCKETS};
use cgmeter_events::Plan;

use super::availability::{self, Uncountable};
use super::cost::CostMeter;
use super::cpus::{Cpus, Moves};
use super::groups::Answers;
use super::guests::{self, GuestsExcluded};
use super::interrupts::Interrupts;
use super::isolation::{Isolation, QuietSettings};
use super::layout::KernelFeatures;
use super::look::{LookHooks, LookPolicy};
use super::mishaps::MishapMaps;
use super::optional::OptionalPrograms;
use super::pairs::{PairRoom, Pairs};
use super::patching::Patching;
use super::perf::{self, PmuReservation};
use super::programs::{MapSizes, Programs};
use super::progress::{ProgressOptions, ProgressSampler};
use super::quiet::UnflushedTime;
use super::rows::Rows;
use super::settling::Settling;
use super::sizes::{self, Sharding};
use super::sleepers::SleepCorrection;
use super::sums::Sums;
use super::{Probe, host, sys};

const TREE_HOOKS: [&str; 2] = ["cgroup_rmdir", "cgroup_mkdir"];
const CHARGING_HOOKS: [&str; 2] = ["cgroup_attach_task", "sched_switch"];

pub struct Options<'a> {
    pub plan: &'a Plan,
    pub wait_bounds_ns: [u64; WAIT_BUCKETS],
    /// `None` chooses the default for this kernel.
    pub max_cgroups: Option<u32>,
    pub quiet: &'a QuietSettings,
    /// Where cgroup v2 is mounted, if that is the hierarchy to follow.
    pub cgroup2: Option<&'a Path>,
    pub looks: LookPolicy,
    /// The share of each CPU that the probe may take beyond the short path of `sched_switch`.
    /// `None` sets no limit.
    pub budget: Option<f64>,
    /// The hierarchy to follow, if it is not cgroup v2.
    pub v1: Option<V1>,
    /// How to sample progress, or the reason not to.
    pub progress: Result<ProgressOptions, String>,
    pub sysfs_root: &'a Path,
}

#[derive(Clone, Copy)]
pub struct V1 {
    /// The hierarchy's id, as in `/proc/cgroups`.
    pub id: u32,
    /// Any controller that is bound to the hierarchy.
    pub controller: &'static str,
}

/// What this host turned out to allow.
#[derive(Clone)]
pub struct Abilities {
    /// For each event, why it cannot be counted, if it cannot.
    pub uncountable: Vec<Option<Uncountable>>,
    pub guests_excluded: Option<GuestsExcluded>,
    /// Whether the kernel accepted `bpf_perf_event_read_value`.
    pub timed_reads: bool,
    /// Why new tasks are found only by the next sweep, if they are.
    pub no_fork_hook: Option<String>,
    pub kernel: KernelFeatures,
}

impl Probe {
    /// Loads everything and follows the cgroup tree. [`begin`](Self::begin) starts
    /// the counting, once the cgroups that already exist have their rows.
    pub fn start(options: &Options<'_>) -> Result<Self> {
        host::check_privileges()?;
        let probe = Self::load(options);
        sys::unmap_large_blocks();
        sys::trim_heap();
        probe
    }

    fn load(options: &Options<'_>) -> Result<Self> {
        let layout = host::read_layout(options.v1.map(|v1| v1.controller))?;
        let kernel = layout.features;
        let online = host::online_cpus()?;
        host::reserve_descriptors(perf::descriptors(options.plan, online.len()))?;

        let mut plan = options.plan.clone();
        let mut interrupts = Interrupts::default();
        let reservation = PmuReservation::for_plan(&plan);
        let guests_excluded = guests::exclude_if_needed(&mut plan, options.sysfs_root, &online);
        let uncountable = availability::uncountable_columns(&plan, &mut interrupts)?;

        let progress = options
            .progress
            .clone()
            .and_then(|wanted| wanted.usable(&plan, &uncountable, online.len()));
        let progress_share = progress.as_ref().map_or(0.0, |progress| progress.budget_share);
        let budget = options.budget.map(|whole| whole * (1.0 - progress_share));

        let sharding = Sharding::for_cpus(&online);
        let past_the_last = |cpus: Vec<u32>| cpus.last().map_or(1, |last| last + 1);
        let cpus = past_the_last(host::possible_cpus()?);
        let blamed_cpus =
            sizes::blamed_cpus(host::present_cpus().map_or(cpus, past_the_last), cpus);
        let takes_looks = options.looks != LookPolicy::Never;
        let config = Config {
            wait_bounds_ns: options.wait_bounds_ns,
            bucket_table: std::array::from_fn(|cell| {
                let cell_start_ns = cell as u64 * TABLE_CELL_NS;
                options.wait_bounds_ns.partition_point(|bound_ns| *bound_ns < cell_start_ns) as u8
            }),
            offsets: layout.offsets,
            events: plan.columns.len() as u32,
            shard_shift: sharding.shift,
            hierarchy_id: options.v1.map_or(0, |v1| v1.id),
            timed_reads: 0,
            budget_parts: budget.map_or(0, |share| share.recip().ceil() as u32),
            preempt_rt: kernel.preempt_rt.into(),
            in_iowait_mask: layout.in_iowait_mask,
            in_memstall_mask: layout.in_memstall_mask,
            files: layout.files.as_ref().copied().unwrap_or_default(),
        };
        let max_cgroups = options.max_cgroups.unwrap_or_else(|| {
            sizes::default_max_cgroups(plan.columns.len(), online.len(), kernel.needs_preallocation)
        });
        let sizes = MapSizes {
            rows: sharding.max_rows(max_cgroups),
            preallocate_rows: kernel.needs_preallocation,
            cpus,
            blamed_cpus,
            sampled_cpus: if progress.is_ok() { blamed_cpus } else { 1 },
            pairs: PairRoom::for_cpus(online.len() as u32, cpus),
            details: sizes::max_details(online.len()),
            requests: if takes_looks { sizes::max_requests(online.len()) } else { 1 },
        };
        let block = layout.block.as_ref().copied().unwrap_or_default();
        let mut programs = Programs::load(config, block, sizes)?;
        let sleep_correction = SleepCorrection::new(&mut programs, kernel)?;

        let btf = Btf::from_sys_fs()?;
        programs.load_hooks(&[TREE_HOOKS, CHARGING_HOOKS].concat(), &btf)?;
        let no_fork_hook =
            allow_missing_fentry(kernel, programs.load_hooks(&[fork_hook(kernel)], &btf))?;
        programs.load_task_iterator("sweep", &btf)?;
        let has_memcg = layout.offsets.css_set_memory != 0;
        let optional = OptionalPrograms::load(&mut programs, &btf, has_memcg);
        let look = LookHooks::load(
            &mut programs,
            &btf,
            options.looks,
            layout.block.map(drop),
            layout.files.map(drop),
            layout.registers,
        )?;
        let progress = progress.and_then(|wanted| {
            if !optional.lists_tasks {
                return Err("the busy tasks cannot be listed".to_owned());
            }
            ProgressSampler::load(&mut programs, &btf, wanted, options.budget)
                .map_err(|err| format!("{err:#}"))
        });
        let rows = programs.take_raw_map("ROWS")?;
        let sharded = programs.take_raw_map("SHARDED")?;
        let rows = Rows::new(rows, sharded, sharding, max_cgroups, options.wait_bounds_ns)?;
        programs.attach(&TREE_HOOKS)?;

        let timed_reads = programs.timed_reads;
        let isolation = Isolation::new(options.quiet, options.cgroup2);
        let mut probe = Self {
            rows,
            pairs: Pairs::new(programs.take_raw_map("PAIRS")?, sizes.pairs),
            sums: Sums::new(&mut programs)?,
            mishaps: MishapMaps::new(&mut programs)?,
            answers: Answers::new(&mut programs)?,
            optional,
            patching: Patching::default(),
            look,
            progress,
            meter: CostMeter::default(),
            cpus: Cpus::new(&mut programs, plan, interrupts, isolation)?,
            blamed_cpus,
            moves: Moves::default(),
            unflushed: UnflushedTime::default(),
            settling: Settling::default(),
            sleep_correction,
            notices: programs.take_map("NOTICES")?.try_into()?,
            other_moves: programs.take_raw_map("OTHER_MOVES")?,
            losses: programs.take_map("LOSSES")?.try_into()?,
            logger: programs.logger()?,
            errors: Vec::new(),
            sysfs_root: options.sysfs_root.to_owned(),
            _reservation: reservation,
            abilities: Abilities {
                uncountable,
                guests_excluded,
                timed_reads,
                no_fork_hook,
                kernel,
            },
            programs,
            config,
            max_cgroups,
        };
        probe.load_sleep_hooks(&btf);
        Ok(probe)
    }

    /// Attaches the programs that charge cgroups, and starts the counters.
    pub fn begin(&mut self) -> Result<()> {
        // The fork hook comes first, so that each task has its storage when `sched_switch` looks for
        // it. It is not attached at load, or a new task's waits from before the start would be charged
        // after it.
        let Abilities { no_fork_hook, kernel, .. } = &mut self.abilities;
        if no_fork_hook.is_none() {
            *no_fork_hook =
                allow_missing_fentry(*kernel, self.programs.attach(&[fork_hook(*kernel)]))?;
        }
        self.watch_migrations();
        self.programs.sweep()?;
        self.begin_sleep_correction()?;
        self.optional.attach(&mut self.programs);
        self.programs.attach(&CHARGING_HOOKS)?;
        self.cpus.follow_hotplug(&mut self.programs)?;
        self.prepare_progress();
        self.cpus.interrupts.reset_uncharged();
        Ok(())
    }
}

/// The program that gives a new task its storage.
fn fork_hook(kernel: KernelFeatures) -> &'static str {
    if kernel.storage_can_sleep { "wake_up_new_task" } else { "task_newtask" }
}

/// Tolerates the failure of a fork hook that is an fentry program, and returns its reason. Such
/// programs need ftrace's direct calls, which arm64 lacks before Linux 6.4.
fn allow_missing_fentry(kernel: KernelFeatures, hooked: Result<()>) -> Result<Option<String>> {
    match hooked {
        Err(err) if kernel.storage_can_sleep => Ok(Some(format!("{err:#}"))),
        hooked => hooked.map(|()| None),
    }
}
