//! Loads the embedded BPF object, attaches its programs and runs those that user
//! space drives. Nothing is pinned, so all of it goes when the process does.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::Map;
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{
    BtfTracePoint, FEntry, Iter, Program, ProgramError, RawTracePoint, RawTracePointRunOptions,
    TestRun,
};
use aya::{Btf, Ebpf, EbpfLoader};
use bytemuck::{Pod, Zeroable};
use cgmeter_abi::profile::{BlockOffsets, ProfileConfig};
use cgmeter_abi::{Config, FlushArguments, OngoingWait};
use log::debug;

use super::bpf_log::BpfLog;
use super::pairs::PairRoom;
use super::records::Records;
use super::sys::{self, Plain, RawMap};
use super::{host, object, sizes};

pub struct Programs {
    pub ebpf: Ebpf,
    /// Whether the kernel accepted `bpf_perf_event_read_value`.
    pub timed_reads: bool,
}

/// How large to make the maps.
#[derive(Clone, Copy)]
pub struct MapSizes {
    pub rows: u32,
    pub preallocate_rows: bool,
    /// One more than the highest number that a CPU can ever have.
    pub cpus: u32,
    /// The same for the CPUs that get the larger records, which blame needs.
    pub blamed_cpus: u32,
    /// Equal to `blamed_cpus` if progress is sampled, and otherwise 1.
    pub sampled_cpus: u32,
    pub pairs: PairRoom,
    pub details: u32,
    pub requests: u32,
}

impl Programs {
    /// Loads with timed reads if the kernel allows them, and without if not.
    pub fn load(config: Config, block: BlockOffsets, sizes: MapSizes) -> Result<Self> {
        let mut object = object::fitted(&config, sizes.preallocate_rows)?;
        if let PairRoom::PerCpu { .. } = sizes.pairs {
            object::divide_among_cpus(&mut object, "PAIRS")?;
        }
        let timed = Plain(Config { timed_reads: 1, ..config });
        let untimed = Plain(Config { timed_reads: 0, ..config });
        let log_level = BpfLog::level();
        let profile = Plain(ProfileConfig { is_look: 1, block, ..Zeroable::zeroed() });
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .allow_unsupported_maps()
            .map_max_entries("ROWS", sizes.rows)
            .map_max_entries("CPUS", sizes.cpus)
            .map_max_entries("TIMELINES", sizes.blamed_cpus)
            .map_max_entries("LATEST", sizes.blamed_cpus)
            .map_max_entries("SAMPLING", sizes.sampled_cpus)
            .map_max_entries("PROGRESS", sizes.sampled_cpus)
            .map_max_entries("PAIRS", sizes.pairs.capacity())
            .map_max_entries("STALLS", sizes::MOST_STALL_SUMS)
            .map_max_entries("EXITS", sizes::MOST_EXIT_SUMS)
            .map_max_entries("DEATHS", sizes::MOST_DEATH_SUMS)
            .map_max_entries("COUNTED", sizes::MOST_DYING_PROCESSES)
            .map_max_entries("REFUSALS", sizes::MOST_REFUSED_CGROUPS)
            .map_max_entries("DETAILS", sizes.details)
            .map_max_entries("STARTED", sizes.requests)
            .override_global("PROFILE", &profile, true)
            .override_global(aya_log::LEVEL, &log_level, true);
        let mut load = |config, timed_reads| {
            let ebpf =
                loader.override_global::<&Plain<Config>>("CONFIG", config, true).load(&object);
            let mut programs = Self { ebpf: ebpf?, timed_reads };
            programs.get::<RawTracePoint>("flush")?.load()?;
            anyhow::Ok(programs)
        };
        // Counters that are read without times must be pinned, so only a refusal by the kernel is a
        // reason to fall back on that.
        let is_refusal = |err: &anyhow::Error| {
            matches!(err.downcast_ref(), Some(ProgramError::LoadError { io_error, .. })
                if !super::perf::is_transient(io_error))
        };
        match load(&timed, true) {
            Err(err) if is_refusal(&err) => {
                debug!("reading counters without times: {}", explain(err));
                load(&untimed, false).map_err(explain)
            }
            loaded => loaded.map_err(explain),
        }
    }

    /// Loads programs that are named for their tracepoints or kernel functions. If one fails, none
    /// stays loaded.
    pub fn load_hooks(&mut self, names: &[&str], btf: &Btf) -> Result<()> {
        for name in names {
            let loaded = match self.get::<FEntry>(name) {
                Ok(program) => program.load(name, btf),
                Err(_) => self.get::<BtfTracePoint>(name)?.load(name, btf),
            };
            self.unload_on_failure(names, loaded).with_context(|| format!("loading `{name}`"))?;
        }
        Ok(())
    }

    pub fn load_task_iterator(&mut self, name: &str, btf: &Btf) -> Result<()> {
        self.load_iterator(name, "task", btf)
    }

    /// `target` is what the kernel calls the things to visit, such as `task_file`.
    pub fn load_iterator(&mut self, name: &str, target: &str, btf: &Btf) -> Result<()> {
        let loaded = self.get::<Iter>(name)?.load(target, btf);
        loaded.map_err(explain).with_context(|| format!("loading `{name}`"))
    }

    /// Loads a program that is never attached, for [`run`](Self::run).
    pub fn load_unattached(&mut self, name: &str) -> Result<()> {
        let loaded = self.get::<RawTracePoint>(name)?.load();
        loaded.map_err(explain).with_context(|| format!("loading `{name}`"))
    }

    /// Runs such a program on this CPU.
    pub fn run(&mut self, name: &str, arguments: &[u64]) -> Result<()> {
        let mut options = RawTracePointRunOptions::new();
        options.args[..arguments.len()].copy_from_slice(arguments);
        let ran = self.get::<RawTracePoint>(name)?.test_run(options);
        ran.map(drop).with_context(|| format!("running `{name}`"))
    }

    /// Attaches programs for good. If one fails, all are unloaded.
    pub fn attach(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            let attached = match self.get::<FEntry>(name) {
                Ok(program) => program.attach().map(drop),
                Err(_) => self.get::<BtfTracePoint>(name)?.attach().map(drop),
            };
            self.unload_on_failure(names, attached)
                .with_context(|| format!("attaching to `{name}`"))?;
        }
        Ok(())
    }

    /// Attaches a tracepoint's program until the link is dropped.
    pub fn link(&mut self, name: &str) -> Result<BtfTracePointLink> {
        let program = self.get::<BtfTracePoint>(name)?;
        let link =
            program.attach().map_err(explain).with_context(|| format!("attaching to `{name}`"))?;
        Ok(program.take_link(link)?)
    }

    /// Detaches and unloads a program. That fails only if it is not loaded, which does no harm.
    pub fn unload(&mut self, name: &str) {
        let _ = match self.ebpf.program_mut(name) {
            Some(Program::BtfTracePoint(program)) => program.unload(),
            Some(Program::FEntry(program)) => program.unload(),
            Some(Program::Iter(program)) => program.unload(),
            _ => Ok(()),
        };
    }

    fn unload_on_failure(&mut self, names: &[&str], step: Result<(), ProgramError>) -> Result<()> {
        if step.is_err() {
            for name in names {
                self.unload(name);
            }
        }
        step.map_err(explain)
    }

    /// Runs a task iterator, and returns the records that it printed.
    pub fn iterate<T: Pod>(&mut self, name: &str) -> Result<Vec<T>> {
        self.begin_iterating(name)?.take(usize::MAX)
    }

    /// Starts a task iterator, which runs as its records are taken.
    pub fn begin_iterating(&mut self, name: &str) -> Result<Records<File>> {
        let mut begin = || {
            let program = self.get::<Iter>(name)?;
            let link = program.attach()?;
            anyhow::Ok(Records(program.take_link(link)?.into_file()?))
        };
        begin().context("iterating over tasks")
    }

    /// Visits every task: gives storage to the new ones, and returns the waits in progress.
    pub fn sweep(&mut self) -> Result<Vec<OngoingWait>> {
        // The program tells the time by when this thread last got a CPU.
        sleep_briefly()?;
        self.iterate("sweep")
    }

    /// Visits every task, and charges what the short path has skipped.
    pub fn settle(&mut self) -> Result<()> {
        self.iterate::<u8>("settle").map(drop)
    }

    /// Interrupts `cpu` to bring its charges up to date. Returns whether it was online.
    pub fn flush(&mut self, cpu: u32, arguments: FlushArguments) -> Result<bool> {
        let mut options = RawTracePointRunOptions::new();
        options.cpu = Some(cpu);
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&arguments));
        options.args[..words.len()].copy_from_slice(words);
        match self.get::<RawTracePoint>("flush")?.test_run(options) {
            Ok(_) => Ok(true),
            Err(ProgramError::SyscallError(err))
                if err.io_error.raw_os_error() == Some(libc::ENXIO) =>
            {
                Ok(false)
            }
            Err(err) => Err(err).with_context(|| format!("flushing CPU {cpu}")),
        }
    }

    pub fn take_map(&mut self, name: &str) -> Result<Map> {
        self.ebpf.take_map(name).with_context(|| format!("the BPF object has no map `{name}`"))
    }

    pub fn take_raw_map<K: Pod>(&mut self, name: &str) -> Result<RawMap<K>> {
        match self.take_map(name)? {
            Map::Array(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::PerfEventArray(data) => RawMap::new(data),
            _ => bail!("the map `{name}` has an unexpected type"),
        }
    }

    pub fn logger(&mut self) -> Result<aya_log::EbpfLogger<BpfLog>> {
        Ok(aya_log::EbpfLogger::init_with_logger(&mut self.ebpf, BpfLog::default())?)
    }

    pub fn get<P>(&mut self, name: &str) -> Result<&mut P>
    where
        for<'a> &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        let program = self.ebpf.program_mut(name);
        Ok(program.with_context(|| format!("the BPF object has no `{name}`"))?.try_into()?)
    }
}

/// Gives up the CPU for a moment. A short sleep can be over before the thread has been switched
/// out, which is usual at real-time priority, where timers have no slack. So this sleeps for longer
/// and longer until there has been a switch.
pub fn sleep_briefly() -> io::Result<()> {
    let before = sys::voluntary_switches()?;
    let mut length = Duration::from_micros(10);
    while sys::voluntary_switches()? == before {
        std::thread::sleep(length);
        length *= 2;
    }
    Ok(())
}

/// Turns the kernel's refusal into one line, with the remedy if there is one. The whole of it,
/// with the verifier's log, is logged at the level `debug`.
pub fn explain(err: impl Into<anyhow::Error>) -> anyhow::Error {
    let err = err.into();
    for line in format!("{err:#}").lines() {
        debug!("{line}");
    }
    let mut causes = err.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    let errno = causes.find_map(io::Error::raw_os_error);
    if errno == Some(libc::ENOMEM) {
        return anyhow!(
            "the host, or cgmeter's cgroup, has too little free memory for the BPF maps and \
             programs; try again, or read a running agent's recording with `why --since`"
        );
    }
    if errno == Some(libc::EPERM) {
        return anyhow!(
            "the kernel denies BPF to this process; run it outside any user namespace, and allow \
             bpf(2) in any seccomp, LSM or lockdown policy"
        );
    }
    let Some(ProgramError::LoadError { io_error, verifier_log }) = err.downcast_ref() else {
        return err;
    };
    match verifier_error(&verifier_log.to_string()) {
        Some(line) if line.contains("bpf_probe_read") => anyhow!(
            "kernel lockdown forbids BPF programs to read kernel memory; boot with \
             lockdown=integrity in place of lockdown=confidentiality"
        ),
        Some(line) => host::mention_age(anyhow!(
            "the kernel refuses the program: {io_error}: {line} (--log-level debug shows the \
             verifier's log)"
        )),
        None => anyhow!("the kernel refuses the program: {io_error}"),
    }
}

/// The last line of a verifier's log, but for its statistics.
fn verifier_error(log: &str) -> Option<&str> {
    let statistics = ["processed ", "stack depth ", "verification time ", "subprog "];
    let is_statistic = |line: &str| statistics.iter().any(|prefix| line.starts_with(prefix));
    log.lines().rfind(|line| !line.is_empty() && !is_statistic(line))
}

#[cfg(test)]
mod tests {
    use std::{fs, io};

    use aya::EbpfError;
    use aya::maps::MapError;

    #[test]
    fn a_map_that_finds_no_memory_is_explained() {
        let io_error = io::Error::from_raw_os_error(libc::ENOMEM);
        let err = MapError::CreateError { name: "NOTICES".to_owned(), io_error };
        let explained = super::explain(EbpfError::MapError(err)).to_string();
        assert!(explained.contains("too little free memory"), "{explained}");
    }

    #[test]
    fn a_nap_leaves_the_cpu_even_with_no_timer_slack() {
        rustix::thread::set_current_timer_slack(Some(std::num::NonZero::<u64>::MIN)).unwrap();
        let arrivals = || {
            let schedstat = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
            schedstat.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
        };
        let before = arrivals();
        for _ in 0..100 {
            super::sleep_briefly().unwrap();
        }
        assert!(arrivals() >= before + 100);
    }
}
