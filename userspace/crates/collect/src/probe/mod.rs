//! The kernel side, as the rest of the agent sees it: cgroup ids and integers.
//! It knows no paths, no workloads and no output.

mod availability;
mod bpf_log;
mod btf;
mod cost;
mod counters;
mod cpuid;
mod cpus;
mod delta;
mod fixed_cost;
mod guests;
pub mod host;
mod instructions;
mod interrupts;
mod layout;
mod look;
mod notices;
mod object;
mod package;
mod packing;
mod perf;
mod programs;
mod progress;
mod quiet;
mod rows;
mod settling;
mod sizes;
mod sleepers;
mod sys;
mod usage;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Btf;
use aya::maps::{MapData, PerCpuArray, RingBuf};
use cgmeter_abi::stalls::{ActiveTask, SumKey};
use cgmeter_abi::{BlamePair, CgroupId, Config, Losses, OngoingWait, TABLE_CELL_NS, WAIT_BUCKETS};
use cgmeter_events::Plan;
use cgmeter_model::Usage;

pub use self::availability::Uncountable;
use self::cost::CostMeter;
pub use self::cpuid::identify;
pub use self::cpus::Contention;
use self::cpus::{Cpus, Moves};
pub use self::guests::GuestsExcluded;
pub use self::instructions::{HAS_EXACT_LOOP, execute_instructions};
use self::interrupts::{Interrupts, Reason};
pub use self::layout::KernelFeatures;
use self::look::LookHooks;
pub use self::notices::Change;
pub use self::package::{BoxReadings, Packages};
pub use self::packing::try_groups;
use self::perf::PmuReservation;
pub use self::perf::{PerfGroup, Times};
pub use self::programs::sleep_briefly;
use self::programs::{MapSizes, Programs};
use self::progress::ProgressSampler;
pub use self::progress::{DRAIN_PERIOD, ProgressOptions};
use self::quiet::UnflushedTime;
use self::rows::Rows;
use self::settling::Settling;
use self::sizes::Sharding;
use self::sleepers::SleepCorrection;
pub use self::sleepers::SleepInRunDelay;
use self::sys::{Plain, RawMap};
pub use self::sys::{trim_heap, use_builtin_name_services};
pub use self::usage::{UsageProbe, Wanted};

const TREE_HOOKS: [&str; 2] = ["cgroup_rmdir", "cgroup_mkdir"];
const CHARGING_HOOKS: [&str; 2] = ["cgroup_attach_task", "sched_switch"];

/// They fire only when memory is short. Ends first, so that no start goes without one.
const RECLAIM_HOOKS: [&str; 4] = [
    "mm_vmscan_direct_reclaim_end",
    "mm_vmscan_direct_reclaim_begin",
    "mm_vmscan_memcg_reclaim_end",
    "mm_vmscan_memcg_reclaim_begin",
];

/// The interrupts that one CPU gets for a turn: two flushes, a stop and a start.
const INTERRUPTS_PER_TURN: u32 = 4;

pub struct Probe {
    programs: Programs,
    rows: Rows,
    pairs: RawMap<BlamePair>,
    max_pairs: u32,
    /// The stalls, and the details.
    sums: [RawMap<SumKey>; 2],
    reclaim_hooks: Vec<&'static str>,
    look: LookHooks,
    /// Or why progress cannot be sampled.
    pub progress: Result<ProgressSampler, String>,
    meter: CostMeter,
    cpus: Cpus,
    moves: Moves,
    unflushed: UnflushedTime,
    settling: Settling,
    sleep_correction: SleepCorrection,
    notices: RingBuf<MapData>,
    other_moves: RawMap<u32>,
    losses: PerCpuArray<MapData, Plain<Losses>>,
    logger: aya_log::EbpfLogger<bpf_log::BpfLog>,
    /// What has failed without stopping anything else. Each step is tried again in its turn.
    errors: Vec<anyhow::Error>,
    sysfs_root: PathBuf,
    _reservation: PmuReservation,
    pub abilities: Abilities,
    pub config: Config,
    pub max_cgroups: u32,
}

pub struct Options<'a> {
    pub plan: &'a Plan,
    pub wait_bounds_ns: [u64; WAIT_BUCKETS],
    /// `None` is the default for this kernel.
    pub max_cgroups: Option<u32>,
    pub quiet_cpus: &'a [u32],
    /// The share of each CPU that all but the short path may take, if there is a limit.
    pub budget: Option<f64>,
    /// The hierarchy to follow, if it is not cgroup v2.
    pub v1: Option<V1>,
    /// Or why progress is not to be sampled.
    pub progress: Result<ProgressOptions, String>,
    pub sysfs_root: &'a Path,
}

#[derive(Clone, Copy)]
pub struct V1 {
    /// As in `/proc/cgroups`.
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
    pub timed_reads: bool,
    /// Why new tasks are found only by the next sweep, if they are.
    pub no_fork_hook: Option<String>,
    pub kernel: KernelFeatures,
}

/// What happened since the previous reading.
pub struct Reading {
    /// When the CPUs were flushed.
    pub mono_ns: u64,
    pub deltas: HashMap<CgroupId, Usage>,
    /// Each cgroup's runnable tasks that have waited and not been charged for it.
    pub waiting: HashMap<CgroupId, Vec<OngoingWait>>,
    /// The living tasks that have run or waited.
    pub active: Vec<ActiveTask>,
}

impl Probe {
    /// Loads everything and follows the cgroup tree. [`begin`](Self::begin) starts
    /// the counting, once the cgroups that already exist have their rows.
    pub fn start(options: &Options<'_>) -> Result<Self> {
        host::check_privileges()?;
        let probe = Self::load(options);
        sys::trim_heap();
        probe
    }

    fn load(options: &Options<'_>) -> Result<Self> {
        let layout = host::read_layout(options.v1.map(|v1| v1.controller))?;
        let (kernel, online) = (layout.features, host::online_cpus()?);
        host::reserve_descriptors(perf::descriptors(options.plan, online.len()))?;

        let (mut plan, mut interrupts) = (options.plan.clone(), Interrupts::default());
        let reservation = PmuReservation::for_plan(&plan);
        let guests_excluded = guests::exclude_if_needed(&mut plan, options.sysfs_root, &online);
        let uncountable = availability::uncountable_columns(&plan, &mut interrupts)?;

        let progress =
            options.progress.clone().and_then(|it| it.usable(&plan, &uncountable, online.len()));
        let budget = options
            .budget
            .map(|all| all * (1.0 - progress.as_ref().map_or(0.0, |it| it.budget_share)));

        let sharding = Sharding::for_cpus(&online);
        let cpus = host::possible_cpus()?.last().map_or(1, |last| last + 1);
        let config = Config {
            wait_bounds_ns: options.wait_bounds_ns,
            bucket_table: std::array::from_fn(|cell| {
                options.wait_bounds_ns.partition_point(|ns| *ns < cell as u64 * TABLE_CELL_NS) as u8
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
            cpu_mask_words: cpus.div_ceil(u64::BITS),
        };
        let max_cgroups = options.max_cgroups.unwrap_or_else(|| {
            sizes::default_max_cgroups(plan.columns.len(), kernel.needs_preallocation)
        });
        let sizes = MapSizes {
            rows: sharding.max_rows(max_cgroups),
            preallocate_rows: kernel.needs_preallocation,
            cpus,
            sampled_cpus: if progress.is_ok() { cpus } else { 1 },
            pairs: sizes::max_pairs(online.len()),
            details: sizes::max_details(online.len()),
            requests: sizes::max_requests(online.len()),
        };
        let block = layout.block.as_ref().copied().unwrap_or_default();
        let mut programs = Programs::load(config, block, sizes)?;
        let sleep_correction = SleepCorrection::new(&mut programs, kernel)?;

        let btf = Btf::from_sys_fs()?;
        programs.load_hooks(&[TREE_HOOKS, CHARGING_HOOKS].concat(), &btf)?;
        let no_fork_hook =
            allow_missing_fentry(kernel, programs.load_hooks(&[fork_hook(kernel)], &btf))?;
        if sleep_correction.is_undecided() {
            programs.load_hooks(&[sleepers::MIGRATIONS, sleepers::WAKEUPS], &btf)?;
        }
        for name in ["sweep", "settle", "list_active"] {
            programs.load_task_iterator(name, &btf)?;
        }
        // Without `CONFIG_MEMCG` there is no such reclaim, and no tracepoint for it.
        let mut reclaim_hooks = RECLAIM_HOOKS.to_vec();
        reclaim_hooks.retain(|hook| programs.load_hooks(&[hook], &btf).is_ok());
        let look = LookHooks::load(&mut programs, &btf, layout.block.map(drop))?;
        let progress = progress.and_then(|it| {
            ProgressSampler::load(&mut programs, &btf, it, options.budget)
                .map_err(|err| format!("{err:#}"))
        });
        let (rows, sharded) = (programs.take_raw_map("ROWS")?, programs.take_raw_map("SHARDED")?);
        let rows = Rows::new(rows, sharded, sharding, max_cgroups, options.wait_bounds_ns)?;
        programs.attach(&TREE_HOOKS)?;

        let timed_reads = programs.timed_reads;
        Ok(Self {
            rows,
            pairs: programs.take_raw_map("PAIRS")?,
            max_pairs: sizes.pairs,
            sums: [programs.take_raw_map("STALLS")?, programs.take_raw_map("DETAILS")?],
            reclaim_hooks,
            look,
            progress,
            meter: CostMeter::default(),
            cpus: Cpus::new(&mut programs, plan, interrupts, options.quiet_cpus)?,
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
        })
    }

    pub fn begin(&mut self) -> Result<()> {
        // Each task gets its storage before `sched_switch` can miss it. Not sooner, or a new task's
        // waits from before the start would be charged after it.
        let Abilities { no_fork_hook, kernel, .. } = &mut self.abilities;
        if no_fork_hook.is_none() {
            *no_fork_hook =
                allow_missing_fentry(*kernel, self.programs.attach(&[fork_hook(*kernel)]))?;
        }
        if self.sleep_correction.is_undecided() {
            self.programs.attach(&[sleepers::MIGRATIONS])?;
        }
        self.programs.sweep()?;
        self.sleep_correction.follow_evidence(&mut self.programs)?;
        self.programs.attach(&self.reclaim_hooks)?;
        self.programs.attach(&CHARGING_HOOKS)?;
        self.cpus.follow_hotplug(&mut self.programs)?;
        self.cpus.interrupts.reset_uncharged();
        Ok(())
    }

    pub fn track(&mut self, id: CgroupId) {
        self.rows.track(id);
    }

    /// The cgroups that have a row.
    pub fn tracked(&self) -> Result<Vec<CgroupId>> {
        self.rows.cgroups()
    }

    /// Whether a cgroup has ever been left without a row because of `max_cgroups`.
    pub fn has_filled(&self) -> bool {
        self.rows.has_filled
    }

    /// Stops measuring a cgroup, and returns its usage since the last reading.
    pub fn retire(&mut self, id: CgroupId) -> Usage {
        // A task that has been moved out may still have something to be charged here.
        if self.settling.has_moves {
            self.settle();
        }
        let mut delta = self.rows.retire(id);
        self.unflushed.retire(id, &mut delta);
        self.fill_in_aliases(&mut delta);
        delta
    }

    /// It fails only if the totals cannot be read, and the next reading then has them all.
    pub fn read(&mut self) -> Result<Reading> {
        // A CPU is charged from its first switch, so one that has just come must be flushed too.
        self.errors.extend(self.cpus.follow_hotplug(&mut self.programs).err());
        self.settle();
        self.cpus.wakeup_ns = self.wakeup_cost_ns();
        self.errors.extend(self.cpus.flush_all(&mut self.programs, Reason::Read).err());
        let mono_ns = mono_ns();
        // Rows first: a wait or a slice that ends between the two is then in neither, not in both.
        let mut deltas = self.rows.read()?;
        let states = self.cpus.states().map_err(|err| self.errors.push(err)).unwrap_or_default();
        let quiet = self.cpus.quiet.iter().filter_map(|&cpu| states.get(cpu as usize));
        let running = quiet.flat_map(|state| quiet::uncharged_ns(state, mono_ns));
        let running = running.map(|(owner, ns)| (self.rows.row_charged_for(owner), ns));
        self.unflushed.adjust(&mut deltas, running);
        deltas.values_mut().for_each(|delta| self.fill_in_aliases(delta));
        if !states.is_empty() {
            self.meter.update(&states);
        }

        let mut waiting = HashMap::<_, Vec<_>>::new();
        for task in self.programs.sweep().map_err(|err| self.errors.push(err)).unwrap_or_default() {
            waiting.entry(task.cgroup).or_default().push(task);
        }
        let active = self.programs.iterate("list_active");
        let active = active.map_err(|err| self.errors.push(err)).unwrap_or_default();
        self.errors.extend(self.cpus.repair(&mut self.programs, &states).err());
        Ok(Reading { mono_ns, deltas, waiting, active })
    }

    /// Takes the stalls, the exits, and what a closer look has found.
    pub fn sums(&mut self) -> Vec<(SumKey, [u64; 2])> {
        let mut sums = Vec::new();
        for map in &self.sums {
            let drained = map.drain(|key, words| sums.push((key, [words[0], words[1]])));
            self.errors.extend(drained.context("reading the stalls").err());
        }
        sums
    }

    /// Takes the samples of blame: for each cgroup that waited, who held its CPU, and the
    /// nanoseconds that the samples are weighted by.
    pub fn samples(&mut self) -> HashMap<CgroupId, Vec<(CgroupId, u64)>> {
        let mut samples = HashMap::<_, Vec<_>>::new();
        let keep = |BlamePair { waiter, holder }, weight_ns: &[u64]| {
            samples.entry(waiter).or_default().push((holder, weight_ns[0]));
        };
        self.errors.extend(self.pairs.drain(keep).context("reading the samples of blame").err());
        samples
    }

    /// How often the samples must be taken for none to be lost.
    pub fn sample_period(&self) -> Duration {
        sizes::sample_period(self.max_pairs, self.cpu_count())
    }

    /// It interrupts no CPU unless something has changed.
    pub fn housekeeping(&mut self) {
        self.rows.retry_rowless();
        self.errors.extend(self.sleep_correction.follow_evidence(&mut self.programs).err());
        // KVM's module may be loaded after the agent has started.
        if self.abilities.guests_excluded.is_none()
            && let Some(why) = guests::exclude_if_needed(&mut self.cpus.plan, &self.sysfs_root, &[])
        {
            self.abilities.guests_excluded = Some(why);
            self.errors.extend(self.cpus.reopen_all(&mut self.programs, &why.to_string()).err());
        }
        self.errors.extend(self.cpus.follow_hotplug(&mut self.programs).err());
    }

    /// How many counter groups take turns.
    pub fn rotation_len(&self) -> usize {
        self.cpus.rotation_len()
    }

    pub fn rotate(&mut self) {
        self.errors.extend(self.cpus.rotate(&mut self.programs).err());
    }

    /// The shortest turn whose interrupts take no more than half of a CPU's budget.
    pub fn shortest_turn(&self) -> Duration {
        2 * INTERRUPTS_PER_TURN * self.interrupt_period()
    }

    /// The shortest time between flushes for moves that takes no more than a quarter of it.
    pub fn shortest_move_period(&self) -> Duration {
        4 * self.interrupt_period()
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.count()
    }

    pub fn contention(&self) -> Contention {
        self.cpus.contention()
    }

    pub fn sleep_in_run_delay(&self) -> SleepInRunDelay {
        self.sleep_correction.state
    }

    pub fn take_errors(&mut self) -> Vec<anyhow::Error> {
        std::mem::take(&mut self.errors)
    }

    /// Everything that the programs have dropped since they were loaded.
    pub fn losses(&self) -> Result<Losses> {
        let per_cpu = self.losses.get(&0, 0).context("reading the counts of losses")?;
        let sum = |field: fn(&Losses) -> u64| per_cpu.iter().map(|cpu| field(&cpu.0)).sum();
        Ok(Losses {
            notices: sum(|lost| lost.notices),
            rowless_charges: sum(|lost| lost.rowless_charges),
            untracked_switches: sum(|lost| lost.untracked_switches),
            last_switches: sum(|lost| lost.last_switches),
            pairs: sum(|lost| lost.pairs),
            stalls: sum(|lost| lost.stalls),
            details: sum(|lost| lost.details),
        })
    }

    fn settle(&mut self) {
        let settle = |it: Vec<_>| self.settling.settle(&mut self.programs, &it, &self.cpus.quiet);
        self.errors.extend(self.cpus.states().and_then(settle).err());
    }

    fn interrupt_period(&self) -> Duration {
        Duration::from_nanos(self.cpus.interrupts.each_ns()) * self.config.budget_parts
    }

    fn fill_in_aliases(&self, delta: &mut Usage) {
        for &(alias, original) in &self.cpus.plan.aliases {
            // An alias comes after its original.
            if alias < delta.events.len() {
                delta.events[alias] = delta.events[original];
            }
        }
    }
}

/// The program that gives a new task its storage.
fn fork_hook(kernel: KernelFeatures) -> &'static str {
    if kernel.storage_can_sleep { "wake_up_new_task" } else { "task_newtask" }
}

/// Goes on without a fork hook that is an fentry program. Those need ftrace's direct calls, which
/// arm64 lacks before Linux 6.4.
fn allow_missing_fentry(kernel: KernelFeatures, hooked: Result<()>) -> Result<Option<String>> {
    match hooked {
        Err(err) if kernel.storage_can_sleep => Ok(Some(format!("{err:#}"))),
        hooked => hooked.map(|()| None),
    }
}

/// The time by the clock that the BPF programs use.
pub fn mono_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
