//! Proves our figures on this host: runs workloads whose counts are known, while an ordinary
//! collector measures them, and compares. [`checks`] judges; this module only runs things.

mod cgroups;
mod checks;
mod interference;
mod worker;

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_collect::probe::{execute_instructions, host};
use cgmeter_collect::workload::{Filter, GroupBy, Hierarchy};
use cgmeter_collect::{Collector, Running, Schedule, Settings};
use cgmeter_events::Machine;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{Instant, timeout_at};

use self::cgroups::{KernelAccount, OwnCgroups, Worker};
pub use self::checks::{Check, Status};
use self::worker::{Job, OwnCount, Work};
pub use self::worker::{WORKER_COMMAND, work};

/// The events to count. Instructions are those of user mode alone, because nobody knows how many
/// the kernel executes on a loop's behalf.
pub const EVENTS: &str = "cycles,instructions:u,llc-misses,page-faults";

/// How long the workloads have, from when the BPF programs are loaded. Late ones are left unchecked.
const DEADLINE: Duration = Duration::from_secs(15);

/// The CPU time of the shorter loop. The other takes twice that.
const SHORT_LOOP: Duration = Duration::from_millis(700);

/// The page-fault workload touches this much memory, but at least [`MIN_FAULTS`] pages. With
/// 64 KiB pages that makes 128 MiB.
const FAULTED_BYTES: usize = 32 << 20;
const MIN_FAULTS: usize = 2048;

/// How many loads are made from each of the two working sets.
const LOADS: u64 = 2_000_000;

/// The small working set fits the level 2 cache of any server's CPU.
const SMALL_SET_BYTES: usize = 128 << 10;

/// The large working set is four times the last-level cache, within these bounds. The lower one
/// allows for a system-level cache that the firmware does not declare.
const LARGE_SET_BYTES: [usize; 2] = [256 << 20, 2 << 30];

/// When memory is short the large working set shrinks, but never below this.
const MIN_SHRUNK_SET_BYTES: usize = 64 << 20;

/// How long the CPUs are watched to find the idlest.
const IDLE_SAMPLE: Duration = Duration::from_millis(100);

/// A workload that has done its job.
struct Finished {
    path: String,
    work: Work,
    own: OwnCount,
    kernel: KernelAccount,
}

/// For each trial, what came of it or why it was not run.
struct Trials {
    loops: Result<Loops, String>,
    faults: Result<Finished, String>,
    /// The small working set, then the large one.
    loads: Result<[Finished; 2], String>,
}

/// Two loops that shared a CPU. The long one was runnable for all of the short one's time.
struct Loops {
    long: Finished,
    short: Finished,
    /// What interrupts and a hypervisor took from that CPU meanwhile.
    steal_and_irq_ns: u64,
}

struct Runner<'a> {
    cgroups: &'a OwnCgroups,
    cpu: u32,
    cycles_config: u64,
    /// These workers must stay alive until the measurement has ended.
    finished_workers: Vec<Worker>,
}

/// Runs every check. The slowdown check needs a collector of its own, so `both` holds two copies
/// of the same settings. They must have the schema of [`EVENTS`].
pub async fn run(mut both: [Settings; 2], machine: &Machine) -> Result<Vec<Check>> {
    host::check_privileges()?;
    let cgroups = OwnCgroups::make(&Hierarchy::find(both[0].cgroup_root.as_deref())?.mount)?;
    let cpu = idlest_cpu(&both[0].quiet.named).await?;
    for settings in &mut both {
        settings.filter = Filter::new(&[Filter::parse_glob(&cgroups.path)?], &[])?;
        settings.group_by = GroupBy::Cgroup;
        settings.sources.enabled = Vec::new();
        Arc::make_mut(&mut settings.selection).progress = None;
    }
    let [settings, mut for_interference] = both;
    let bpf_scheduler = host::bpf_scheduler(&settings.sysfs_root);
    let schema = settings.schema.clone();
    let collector = Collector::start(settings)?;
    let abilities = collector.probe.abilities.clone();
    let mut running = Running::spawn(collector, Schedule { interval: None, duration: None })?;

    let deadline = Instant::now() + DEADLINE;
    let cycles_config = machine.cycles_config(cpu);
    let mut runner = Runner { cgroups: &cgroups, cpu, cycles_config, finished_workers: Vec::new() };
    let trials = Trials {
        loops: before_deadline(deadline, runner.loops()).await?,
        faults: before_deadline(deadline, runner.faults()).await?,
        loads: match checks::why_uncountable(&schema, &abilities, "llc-misses") {
            Some(why) => Err(why),
            None => before_deadline(deadline, runner.loads()).await?,
        },
    };
    running.stop();
    let interval = running.intervals.recv().await;
    running.join()?;
    let interval = interval.context("nothing was measured")?;
    let measured = checks::Measured { abilities: &abilities, interval: &interval };
    let mut checks = measured.judge(&trials, bpf_scheduler.as_deref());

    let position = |name| schema.events.iter().position(|event| event.name == name);
    let instructions = position("instructions:u").filter(|index| interval.health.counting[*index]);
    Arc::make_mut(&mut for_interference.selection).progress =
        instructions.or(position("page-faults"));
    let slowdown =
        before_deadline(deadline, interference::compare(for_interference, &cgroups, cpu)).await?;
    checks.push(Check::of("slowdown", "1", slowdown));
    Ok(checks)
}

/// The outer error is a failure of cgmeter's. The inner one says why this host cannot run the trial.
type Trial<T> = Result<Result<T, String>>;

async fn before_deadline<T>(deadline: Instant, trial: impl Future<Output = Trial<T>>) -> Trial<T> {
    let late = || Ok(Err("this host is too busy for the workload to finish in time".to_owned()));
    timeout_at(deadline, trial).await.unwrap_or_else(|_| late())
}

impl Runner<'_> {
    async fn loops(&mut self) -> Trial<Loops> {
        let instructions = instructions_in(SHORT_LOOP);
        let long_work = Work::Loop { instructions: 2 * instructions };
        let short_work = Work::Loop { instructions };
        let mut long = self.prepare("long-loop", long_work).await?;
        let mut short = self.prepare("short-loop", short_work).await?;
        let before_ns = steal_and_irq_ns(self.cpu);
        long.start().await?;
        short.start().await?;
        let short = self.finish(short, short_work).await?;
        let long = self.finish(long, long_work).await?;
        let steal_and_irq_ns = steal_and_irq_ns(self.cpu).saturating_sub(before_ns);
        Ok(Ok(Loops { long, short, steal_and_irq_ns }))
    }

    async fn faults(&mut self) -> Trial<Finished> {
        let pages = MIN_FAULTS.max(FAULTED_BYTES / rustix::param::page_size());
        self.alone("faults", Work::Faults { pages }).await.map(Ok)
    }

    async fn loads(&mut self) -> Trial<[Finished; 2]> {
        let Some(bytes) = large_set_bytes(self.cpu) else {
            return Ok(Err("too little memory is free to overflow the cache".to_owned()));
        };
        let small =
            self.alone("small-set", Work::Loads { bytes: SMALL_SET_BYTES, loads: LOADS }).await?;
        Ok(Ok([small, self.alone("large-set", Work::Loads { bytes, loads: LOADS }).await?]))
    }

    async fn alone(&mut self, name: &str, work: Work) -> Result<Finished> {
        let mut worker = self.prepare(name, work).await?;
        worker.start().await?;
        self.finish(worker, work).await
    }

    async fn prepare(&self, name: &str, work: Work) -> Result<Worker> {
        self.cgroups
            .prepare(name, Job { cpu: self.cpu, cycles_config: self.cycles_config, work })
            .await
    }

    async fn finish(&mut self, mut worker: Worker, work: Work) -> Result<Finished> {
        let (own, kernel) = worker.finish().await?;
        let path = worker.path.clone();
        self.finished_workers.push(worker);
        Ok(Finished { path, work, own, kernel })
    }
}

/// The time that a hypervisor and interrupts have taken from `cpu` since boot.
fn steal_and_irq_ns(cpu: u32) -> u64 {
    host::cpu_times().get(&cpu).map_or(0, |times| times.steal_ns + times.interrupt_ns)
}

/// The idlest CPU that is in our affinity mask and is neither quiet nor isolated.
async fn idlest_cpu(quiet: &[u32]) -> Result<u32> {
    let mut cpus = host::online_cpus()?;
    cpus.retain(|cpu| may_use(*cpu, quiet));
    let before = host::cpu_times();
    tokio::time::sleep(IDLE_SAMPLE).await;
    let after = host::cpu_times();
    let idle_ns = |cpu: &u32| after.get(cpu)?.idle_ns.checked_sub(before.get(cpu)?.idle_ns);
    cpus.into_iter().max_by_key(idle_ns).context("every CPU that we may use is quiet or isolated")
}

fn may_use(cpu: u32, quiet: &[u32]) -> bool {
    let is_allowed = host::pinnable_cpus().is_ok_and(|allowed| allowed.contains(&cpu));
    is_allowed && !quiet.contains(&cpu) && !host::isolated_cpus().contains(&cpu)
}

/// How many instructions of the loop take about `time` here.
fn instructions_in(time: Duration) -> u64 {
    const SAMPLE_INSTRUCTIONS: u64 = 10_000_000;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let before = cpu_time();
    execute_instructions(SAMPLE_INSTRUCTIONS);
    let sample_ns = (cpu_time() - before).as_nanos().max(1);
    let samples = time.as_nanos() / sample_ns;
    SAMPLE_INSTRUCTIONS * samples.max(1) as u64
}

/// A power of two that is at least twice the largest cache, and at most a quarter of free memory.
fn large_set_bytes(cpu: u32) -> Option<usize> {
    let parse_kib_as_bytes = |text: &str| {
        Some(text.trim().trim_end_matches(['K', 'k', 'B', ' ']).parse::<usize>().ok()? << 10)
    };
    let caches =
        fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}/cache")).into_iter().flatten();
    let sizes = caches.filter_map(|dir| {
        parse_kib_as_bytes(&fs::read_to_string(dir.ok()?.path().join("size")).ok()?)
    });
    let cache_bytes = sizes.max().unwrap_or(0);
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let free_bytes =
        meminfo.lines().find_map(|line| parse_kib_as_bytes(line.strip_prefix("MemAvailable:")?))?;
    let [least, most] = LARGE_SET_BYTES;
    let wanted = (4 * cache_bytes).next_power_of_two().clamp(least, most);
    let bytes = wanted.min(1 << (free_bytes / 4).checked_ilog2()?);
    (bytes >= (2 * cache_bytes).max(MIN_SHRUNK_SET_BYTES)).then_some(bytes)
}
