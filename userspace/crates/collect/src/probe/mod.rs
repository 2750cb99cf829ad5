//! The kernel side, as the rest of the agent sees it: cgroup ids and integers.
//! It knows no paths, no workloads and no output.
//!
//! [`Probe`] owns the loaded programs and their maps. `startup` makes one and `reading` reads it.
//! To flush a CPU is to interrupt it, so that it charges the slice that is in progress.

mod availability;
mod bpf_log;
mod btf;
mod cost;
mod counters;
mod cpuid;
mod cpus;
mod delta;
mod ends;
mod fixed_cost;
mod groups;
mod guests;
pub mod host;
mod instructions;
mod interrupts;
mod isolation;
mod layout;
mod look;
mod mishaps;
mod notices;
mod object;
mod optional;
mod package;
mod packing;
mod pairs;
mod patching;
mod perf;
mod programs;
mod progress;
mod quiet;
mod reading;
mod records;
mod rows;
mod settling;
mod sizes;
mod sleepers;
mod stacks;
mod startup;
mod sums;
mod sys;
mod threads;
mod usage;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{MapData, PerCpuArray, RingBuf};
use cgmeter_abi::{CgroupId, Config, Losses};

pub use self::availability::Uncountable;
use self::cost::CostMeter;
pub use self::cpuid::identify;
pub use self::cpus::Contention;
use self::cpus::{Cpus, Moves};
pub use self::ends::OpenEnds;
use self::groups::Answers;
#[cfg(test)]
pub use self::groups::ThreadSetup;
pub use self::groups::{Group, GroupKind, Inspect};
pub use self::guests::GuestsExcluded;
pub use self::instructions::{HAS_EXACT_LOOP, execute_instructions};
pub use self::isolation::QuietSettings;
pub use self::layout::KernelFeatures;
use self::look::LookHooks;
pub use self::look::LookPolicy;
use self::mishaps::MishapMaps;
pub use self::mishaps::Mishaps;
pub use self::notices::Change;
use self::optional::OptionalPrograms;
pub use self::package::{BoxReadings, Packages};
pub use self::packing::try_groups;
use self::pairs::Pairs;
use self::patching::Patching;
use self::perf::PmuReservation;
pub use self::perf::{PerfGroup, Times};
use self::programs::Programs;
pub use self::programs::sleep_briefly;
use self::progress::ProgressSampler;
pub use self::progress::{DRAIN_PERIOD, ProgressOptions};
use self::quiet::UnflushedTime;
pub use self::reading::Reading;
use self::rows::Rows;
use self::settling::Settling;
use self::sleepers::SleepCorrection;
pub use self::sleepers::SleepInRunDelay;
pub use self::startup::{Abilities, Options, V1};
use self::sums::Sums;
use self::sys::{Plain, RawMap};
pub use self::sys::{Suspended, suspend, trim_heap, use_builtin_name_services};
pub use self::usage::{UsageProbe, Wanted};

/// The interrupts that one CPU gets for a turn: two flushes, a stop and a start.
const INTERRUPTS_PER_TURN: u32 = 4;

pub struct Probe {
    programs: Programs,
    rows: Rows,
    pairs: Pairs,
    sums: Sums,
    mishaps: MishapMaps,
    answers: Answers,
    optional: OptionalPrograms,
    patching: Patching,
    look: LookHooks,
    /// The sampler of progress, or the reason why there is none.
    pub progress: Result<ProgressSampler, String>,
    meter: CostMeter,
    cpus: Cpus,
    /// The CPUs from this number on have no records for blame or progress.
    blamed_cpus: u32,
    moves: Moves,
    unflushed: UnflushedTime,
    settling: Settling,
    sleep_correction: SleepCorrection,
    notices: RingBuf<MapData>,
    other_moves: RawMap<u32>,
    losses: PerCpuArray<MapData, Plain<Losses>>,
    logger: aya_log::EbpfLogger<bpf_log::BpfLog>,
    /// The failures that stopped nothing else. A step that failed is tried again when it is next due.
    errors: Vec<anyhow::Error>,
    sysfs_root: PathBuf,
    _reservation: PmuReservation,
    pub abilities: Abilities,
    pub config: Config,
    pub max_cgroups: u32,
}

impl Probe {
    /// Makes sure that a cgroup has a row. Until it does, its work is unattributed.
    pub fn track(&mut self, id: CgroupId) {
        self.rows.track(id);
    }

    /// The cgroups that have a row.
    pub fn tracked(&self) -> Result<Vec<CgroupId>> {
        self.rows.cgroups()
    }

    /// Whether a cgroup has been without a row because of `max_cgroups`, since the last call.
    pub fn take_was_full(&mut self) -> bool {
        self.rows.take_was_full()
    }

    /// Retries what has failed, and follows changes in the host. It interrupts no CPU unless
    /// something has changed.
    pub fn housekeeping(&mut self) {
        self.rows.retry_rowless();
        let followed = self.follow_sleep_evidence();
        self.errors.extend(followed.err());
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

    /// Gives the next counter group its turn on the PMU.
    pub fn rotate(&mut self) {
        self.errors.extend(self.cpus.rotate(&mut self.programs).err());
    }

    /// The shortest turn whose interrupts take no more than half of a CPU's budget.
    pub fn shortest_turn(&self) -> Duration {
        2 * INTERRUPTS_PER_TURN * self.interrupt_period()
    }

    /// The shortest time between two flushes for moved tasks that takes no more than a quarter of
    /// a CPU's budget.
    pub fn shortest_move_period(&self) -> Duration {
        4 * self.interrupt_period()
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.count()
    }

    /// The CPUs that the kernel or the user sets apart from ordinary work, in order.
    pub fn isolated_cpus(&self) -> &[u32] {
        &self.cpus.isolated
    }

    /// The CPUs that are not interrupted only because they are isolated.
    pub fn spared_cpus(&self) -> Vec<u32> {
        self.cpus.quiet_by_default()
    }

    /// The CPUs that were plugged in after the start, with numbers for which blame has no room.
    pub fn cpus_without_blame(&self) -> Vec<u32> {
        self.cpus.numbers().filter(|number| *number >= self.blamed_cpus).collect()
    }

    /// What is missing because the kernel has refused a program, and why.
    pub fn missing_programs(&self) -> &[String] {
        &self.optional.missing
    }

    /// Whether a stall that is not reported did not happen.
    pub fn measures_stalls(&self) -> bool {
        self.abilities.kernel.run_queues && self.optional.lists_tasks
    }

    /// Whether a pause, a death or a refused fork that is not reported did not happen.
    pub fn measures_states(&self) -> bool {
        self.measures_stalls() && self.optional.describes_tasks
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

    /// The time in which a CPU's budget pays for one interrupt.
    fn interrupt_period(&self) -> Duration {
        Duration::from_nanos(self.cpus.interrupts.each_ns()) * self.config.budget_parts
    }
}

/// The time by `CLOCK_MONOTONIC`, which the BPF programs use too.
pub fn mono_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The text of a name that a BPF program copied into two words.
pub(crate) fn name_of(words: [u64; 2]) -> String {
    let name = bytemuck::bytes_of(&words).split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}
