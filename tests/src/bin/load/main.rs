//! Workloads whose behaviour is known, for the tests and the benchmark.

mod calls;
mod far_host;
mod floods;
mod instructions;
mod interference;
mod mishaps;
mod ping_pong;
mod resources;
mod talk;
mod tls;

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::load::{pin, schedstat_wait_s, set_fifo, set_policy};
use clap::{Parser, Subcommand};
use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

#[derive(Parser)]
struct Load {
    /// Run only on this CPU
    #[arg(long, global = true)]
    cpu: Option<usize>,
    /// Run as SCHED_FIFO with this priority
    #[arg(long, global = true)]
    fifo: Option<i32>,
    /// Run as SCHED_RR with the lowest priority. With PREEMPT_RT, SCHED_FIFO would keep RCU's
    /// threads off the CPU for good, and with them any move to another cgroup.
    #[arg(long, global = true)]
    round_robin: bool,
    /// Run as SCHED_IDLE
    #[arg(long, global = true)]
    idle: bool,
    /// After each lap of a ping-pong or a ring, also time this many trips through a pipe with no
    /// switch
    #[arg(long, global = true, default_value = "0")]
    yardstick: u32,
    #[command(subcommand)]
    work: Work,
}

#[derive(Subcommand)]
enum Work {
    /// Threads that use the CPU until killed, sleeping now and then if asked
    Spin {
        #[arg(long, default_value = "1")]
        threads: u32,
        #[arg(long, default_value = "1000")]
        burn_us: u64,
        #[arg(long, default_value = "0")]
        sleep_us: u64,
    },
    /// Print a line and stop, and then use the CPU until killed
    SpinWhenContinued,
    /// Use the CPU for BURN_MS in every PERIOD_MS, until killed
    Bursts { burn_ms: u64, period_ms: u64 },
    /// Use this much CPU time
    Burn { us: u64 },
    /// Wait for the lock on a file
    Lock { file: PathBuf },
    /// Write a byte, empty standard input and sleep for 20 ms, over and over
    Reply {
        /// Read before the first byte is written
        #[arg(long)]
        second: bool,
    },
    /// Execute this many instructions
    Loop { instructions: u64 },
    /// Waves of threads that burn and exit; prints the sum of their waits
    Waves { waves: u32, threads: u32, burn_us: u64 },
    /// One cgroup after another below PARENT, each with a process that burns and exits
    Churn { parent: PathBuf, cgroups: u32, burn_us: u64 },
    /// Reap a child in the cgroup PEER, whose priority is one less, before its last switch. Then
    /// print a line, and keep the CPU from it until killed
    ReapAndSpin { peer: PathBuf },
    /// Take this much memory, print a line, and hold it until killed
    Hoard { mib: usize },
    /// Like `hoard`, but with memory that the kernel can take back, as it can a page cache
    Fill { mib: usize },
    /// Bounce a byte off a process in the cgroup PEER; prints the time per switch
    PingPong {
        peer: PathBuf,
        round_trips: u32,
        /// Instructions for this side to execute on each trip
        #[arg(long, default_value = "0")]
        instructions: u64,
        /// Page faults for this side to take on each trip
        #[arg(long, default_value = "0")]
        faults: u32,
        /// Stop before the first trip, and again after this many
        #[arg(long)]
        stop_every: Option<u32>,
    },
    /// Like `ping-pong`, but on request. For each line `GAP_US MILLISECONDS` of input, bounce the
    /// byte with that much work between trips, and print the nanoseconds per switch and the
    /// switches a second
    Relay { peer: PathBuf },
    /// Bounce a byte off a process in the cgroup PEER, whose priority is one less. Now and then
    /// keep the CPU from it for WAIT_US, and if asked, end that wait by moving it to another CPU.
    PlantWaits {
        peer: PathBuf,
        waits: u32,
        wait_us: u64,
        #[arg(long)]
        migrate_to: Option<usize>,
    },
    /// Pass a byte around a ring of processes, which are spread over PARENT and cgroups below it.
    /// This process must be in PARENT. Prints the time per switch
    Ring { parent: PathBuf, processes: usize, cgroups: u32, switches: u32 },
    /// Make cgroups below PARENT, each with a process that runs briefly every so often;
    /// prints a line once all exist
    Crowd { parent: PathBuf, cgroups: u32, sleep_ms: u64 },
    /// Make one call after another until killed, and log how long each took
    Calls(calls::Calls),
    /// Serve HTTP as if on another host
    FarHost(far_host::FarHost),
    #[command(flatten)]
    Floods(floods::Work),
    #[command(flatten)]
    Mishaps(mishaps::Work),
    #[command(flatten)]
    Talk(talk::Work),
    #[command(flatten)]
    Resources(resources::Work),
    #[command(flatten)]
    Interference(interference::Work),
}

fn main() -> Result<()> {
    // `loop` skips the argument parser, which would add half a million instructions to its count,
    // and more with each kind of load.
    if let [_, work, count] = &Vec::from_iter(std::env::args())[..]
        && work == "loop"
    {
        instructions::execute(count.parse()?);
        return Ok(());
    }
    let Load { cpu, fifo, round_robin, idle, yardstick, work } = Load::parse();
    // The policy comes before the CPU, where a real-time task could otherwise keep us from running.
    if let Some(priority) = fifo {
        set_fifo(priority)?;
    }
    if round_robin {
        set_policy(libc::SCHED_RR, 1)?;
    }
    if idle {
        set_policy(libc::SCHED_IDLE, 0)?;
    }
    if let Some(cpu) = cpu {
        pin(None, cpu)?;
    }
    match work {
        Work::Spin { threads, burn_us, sleep_us } => {
            for _ in 1..threads {
                thread::spawn(move || spin(burn_us, sleep_us));
            }
            spin(burn_us, sleep_us)
        }
        Work::Calls(calls) => calls.run()?,
        Work::FarHost(server) => server.run()?,
        Work::SpinWhenContinued => {
            println!("ready");
            stop_self();
            loop {
                burn(1000);
            }
        }
        Work::Bursts { burn_ms, period_ms } => loop {
            thread::sleep(Duration::from_millis(period_ms - burn_ms));
            burn(1000 * burn_ms);
        },
        Work::Lock { file } => File::open(file)?.lock()?,
        Work::Reply { second } => reply(second)?,
        Work::Burn { us } => burn(us),
        Work::Loop { instructions } => instructions::execute(instructions),
        Work::Waves { waves, threads, burn_us } => {
            println!("{}", run_waves(waves, threads, burn_us)?)
        }
        Work::Churn { parent, cgroups, burn_us } => churn(&parent, cgroups, burn_us)?,
        Work::ReapAndSpin { peer } => {
            let priority = fifo.context("it needs --fifo")?;
            reap(fork_into(&peer, || set_fifo(priority - 1).expect("a priority may fall"))?)?;
            println!("ready");
            spin(1000, 0)
        }
        Work::Hoard { mib } => {
            let hoard: Vec<_> = (0..mib).map(|_| vec![1_u8; 1 << 20]).collect();
            report_and_park(std::hint::black_box(&hoard).len())
        }
        Work::Fill { mib } => {
            for _ in 0..mib {
                take_reclaimable(1 << 20);
            }
            report_and_park(mib)
        }
        Work::PingPong { peer, round_trips, instructions, faults, stop_every } => {
            let trips = Cell::new(0_u32);
            let work = || {
                let trip = trips.replace(trips.get() + 1);
                if stop_every.is_some_and(|every| trip.is_multiple_of(every)) {
                    stop_self();
                }
                if instructions != 0 {
                    instructions::execute(instructions);
                }
                for _ in 0..faults {
                    ping_pong::fault();
                }
            };
            println!("{}", json!(ping_pong::run(&[peer], 2 * round_trips, yardstick, work)?));
        }
        Work::Relay { peer } => ping_pong::relay(&peer)?,
        Work::PlantWaits { peer, waits, wait_us, migrate_to } => {
            let (cpu, priority) = cpu.zip(fifo).context("it needs --cpu and --fifo")?;
            let wait = Duration::from_micros(wait_us);
            ping_pong::plant_waits(&peer, waits, wait, cpu, priority, migrate_to)?
        }
        Work::Ring { parent, processes, cgroups, switches } => {
            let dirs = [create_children(&parent, 1..cgroups)?, vec![parent]].concat();
            let peers: Vec<_> = dirs.into_iter().cycle().take(processes - 1).collect();
            println!("{}", json!(ping_pong::run(&peers, switches, yardstick, || ())?));
        }
        Work::Crowd { parent, cgroups, sleep_ms } => {
            start_crowd(&parent, cgroups, sleep_ms)?;
            report_and_park(cgroups)
        }
        Work::Floods(work) => work.run()?,
        Work::Mishaps(work) => work.run()?,
        Work::Talk(work) => work.run()?,
        Work::Resources(work) => work.run()?,
        Work::Interference(work) => work.run()?,
    }
    Ok(())
}

fn spin(burn_us: u64, sleep_us: u64) {
    loop {
        burn(burn_us);
        if sleep_us != 0 {
            // The sleeps are uneven, so that the sleepers do not fall into step.
            let uneven_us = fastrand::u64(sleep_us / 2..sleep_us * 3 / 2);
            thread::sleep(Duration::from_micros(uneven_us));
        }
    }
}

fn churn(parent: &Path, cgroups: u32, burn_us: u64) -> Result<()> {
    for number in 0..cgroups {
        let dir = parent.join(format!("brief-{number}"));
        fs::create_dir(&dir)?;
        reap(fork_into(&dir, || burn(burn_us))?)?;
        fs::remove_dir(dir)?;
    }
    Ok(())
}

fn start_crowd(parent: &Path, cgroups: u32, sleep_ms: u64) -> Result<()> {
    for dir in create_children(parent, 0..cgroups)? {
        // The first sleep is of a random length, so that the processes do not wake together.
        let first_sleep_ms = fastrand::u64(..=sleep_ms);
        fork_into(&dir, || {
            thread::sleep(Duration::from_millis(first_sleep_ms));
            loop {
                thread::sleep(Duration::from_millis(sleep_ms));
            }
        })?;
    }
    Ok(())
}

/// Prints the line that says that the work is in place, and waits to be killed.
fn report_and_park(line: impl std::fmt::Display) -> ! {
    println!("{line}");
    loop {
        thread::park();
    }
}

fn stop_self() {
    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)
        .expect("a process may stop itself");
}

/// Maps memory, and tells the kernel that it may free it whenever it needs to.
fn take_reclaimable(bytes: usize) {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: the mapping is new, and nothing ever reads it.
    unsafe {
        let memory = libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0);
        assert_eq!(libc::madvise(memory, bytes, libc::MADV_FREE), 0);
    }
}

/// Makes numbered cgroups, unless they exist.
fn create_children(parent: &Path, numbers: std::ops::Range<u32>) -> Result<Vec<PathBuf>> {
    let dirs: Vec<_> = numbers.map(|number| parent.join(format!("member-{number}"))).collect();
    for dir in &dirs {
        fs::create_dir_all(dir)?;
    }
    Ok(dirs)
}

/// Uses this much CPU time on this thread.
fn burn(us: u64) {
    /// The work between two readings of the CPU clock, which are system calls.
    const INSTRUCTIONS_PER_CHECK: u64 = 20_000;
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let until = used() + Duration::from_micros(us);
    while used() < until {
        instructions::execute(INSTRUCTIONS_PER_CHECK);
    }
}

/// Returns the sum of every thread's waits for a CPU, in seconds.
fn run_waves(waves: u32, threads: u32, burn_us: u64) -> Result<f64> {
    let own_wait_s = || schedstat_wait_s(&fs::read_to_string("/proc/thread-self/schedstat")?);
    let mut wait_s = 0.0;
    for _ in 0..waves {
        let work = move || {
            burn(burn_us);
            own_wait_s()
        };
        let spawn = |_| thread::Builder::new().stack_size(64 << 10).spawn(work);
        // Some tests fill the memory on purpose, so a thread that cannot start is skipped.
        for thread in (0..threads).flat_map(spawn).collect::<Vec<_>>() {
            wait_s += thread.join().unwrap()?;
        }
    }
    Ok(wait_s + own_wait_s()?)
}

/// Runs `work` in a process that is born in the cgroup `dir`, which is far quicker than
/// moving one there. The caller must have no other threads.
fn fork_into(dir: &Path, work: impl FnOnce()) -> Result<i32> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let cgroup = File::open(dir)?;
    // The eleven words of a `clone_args`, and the places of the three that are set.
    const FLAGS: usize = 0;
    const EXIT_SIGNAL: usize = 4;
    const CGROUP: usize = 10;
    let mut args = [0_u64; 11];
    args[FLAGS] = CLONE_INTO_CGROUP;
    args[EXIT_SIGNAL] = libc::SIGCHLD as u64;
    args[CGROUP] = cgroup.as_raw_fd() as u64;
    // SAFETY: this is a plain fork of a process with one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) };
    ensure!(pid >= 0, std::io::Error::last_os_error());
    if pid == 0 {
        // A parent that is killed must leave nothing behind.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        work();
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) };
    }
    Ok(pid as i32)
}

fn reap(pid: i32) -> Result<()> {
    waitpid(Pid::from_raw(pid), WaitOptions::empty())?;
    Ok(())
}

fn reply(is_second: bool) -> Result<()> {
    const PIPE_BYTES: usize = 65_536;
    let mut input = vec![0; PIPE_BYTES];
    let send = || rustix::io::write(io::stdout(), b"x");
    if !is_second {
        send()?;
    }
    while io::stdin().read(&mut input)? != 0 {
        thread::sleep(Duration::from_millis(20));
        send()?;
    }
    Ok(())
}
