//! A victim that slows itself by a known share while its antagonist really runs.
//!
//! The antagonist keeps writing the time into a page that it shares with the victim. The victim and
//! every neighbour also follow one simulated level of traffic, which rises and falls once a second.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use rustix::time::{ClockId, clock_gettime};

/// At full speed the victim takes a page fault this often. It goes by the clock, so real neighbours
/// do not slow it.
const STEP_NS: f64 = 25_000.0;

/// How many pages the victim faults in, one after another.
const PAGES: usize = 64;

/// The share of its speed that the victim loses at the peak of the traffic.
const PEAK_TRAFFIC_SLOWDOWN: f64 = 0.3;

/// An antagonist that has not written the time for longer than this has been preempted.
const FRESH_NS: u64 = 30_000;

/// A gap between two readings of the clock is taken for an interrupt if it is in this range. A
/// shorter one is the reading itself, and a longer one is another task or the hypervisor.
const INTERRUPT_NS: Range<u64> = 300..50_000;

#[derive(Subcommand)]
pub enum Work {
    /// Take page faults steadily, but fewer when traffic is high, and PERCENT fewer while the antagonist runs
    Slowed {
        page: PathBuf,
        percent: f64,
        /// Also change pace at random, every 5 to 200 ms
        #[arg(long)]
        phases: bool,
        /// Wake the antagonist through this FIFO
        #[arg(long)]
        calls: Option<PathBuf>,
    },
    /// Execute instructions that an emulator is slow at while the antagonist runs, and quick ones otherwise
    SlowedInstructions { page: PathBuf },
    /// Run for a few milliseconds at a time, and more often when traffic is high
    Neighbour {
        /// Be the antagonist
        #[arg(long)]
        page: Option<PathBuf>,
        /// Run only when woken through this FIFO
        #[arg(long)]
        called: Option<PathBuf>,
    },
    /// Spin for this long, and print the percentage of it that interrupts of under 50 µs took
    Interrupted { ms: u64 },
}

impl Work {
    pub fn run(self) -> Result<()> {
        let open = |fifo: PathBuf| File::options().read(true).write(true).open(fifo);
        match self {
            Self::Slowed { page, percent, phases, calls } => {
                let heartbeat = map_heartbeat(&page)?;
                let callee = calls.map(open).transpose()?;
                slowed(heartbeat, percent / 100.0, phases, callee)
            }
            Self::SlowedInstructions { page } => slowed_instructions(map_heartbeat(&page)?),
            Self::Neighbour { page, called } => {
                let heartbeat = page.as_deref().map(map_heartbeat).transpose()?;
                let caller = called.map(open).transpose()?;
                neighbour(heartbeat, caller)
            }
            Self::Interrupted { ms } => {
                println!("{}", interrupted_percent(ms));
                Ok(())
            }
        }
    }
}

fn slowed_instructions(heartbeat: &AtomicU64) -> ! {
    loop {
        // An emulator is slow, so the antagonist's writes come further apart.
        let antagonist_runs = now_ns() < heartbeat.load(Relaxed) + 10 * FRESH_NS;
        if antagonist_runs {
            (0..200).for_each(|number| _ = black_box(black_box(f64::from(number)).sqrt()));
        } else {
            crate::instructions::execute(20_000);
        }
    }
}

fn interrupted_percent(ms: u64) -> f64 {
    let mut last_ns = now_ns();
    let mut taken_ns = 0;
    let span_ns = 1_000_000 * ms;
    let end_ns = last_ns + span_ns;
    while last_ns < end_ns {
        let before_ns = std::mem::replace(&mut last_ns, now_ns());
        let gap_ns = last_ns - before_ns;
        if INTERRUPT_NS.contains(&gap_ns) {
            taken_ns += gap_ns;
        }
    }
    100.0 * taken_ns as f64 / span_ns as f64
}

fn slowed(
    heartbeat: &AtomicU64,
    slowdown: f64,
    has_phases: bool,
    mut callee: Option<File>,
) -> Result<()> {
    let page_bytes = rustix::param::page_size();
    let memory = map(PAGES * page_bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
    let mut last_ns = now_ns();
    let mut work_ns = 0.0;
    let mut pace = 1.0;
    let mut phase_end_ns = 0;
    let mut next_call_ns = 0;
    for page in (0..PAGES).cycle() {
        while work_ns < STEP_NS {
            let before_ns = std::mem::replace(&mut last_ns, now_ns());
            let antagonist_runs = last_ns < heartbeat.load(Relaxed) + FRESH_NS;
            let share = if antagonist_runs { 1.0 - slowdown } else { 1.0 };
            // Time in which the victim was off its CPU does not count as work.
            let ran_ns = ((last_ns - before_ns) as f64).min(STEP_NS);
            work_ns += ran_ns * share * pace * (1.0 - PEAK_TRAFFIC_SLOWDOWN * traffic(last_ns));
        }
        work_ns -= STEP_NS;
        // SAFETY: the page is within the mapping, and nothing else refers to that.
        unsafe {
            memory.add(page * page_bytes).read_volatile();
            libc::madvise(memory.add(page * page_bytes).cast(), page_bytes, libc::MADV_DONTNEED);
        }
        if has_phases && last_ns > phase_end_ns {
            pace = 0.4 + 0.6 * fastrand::f64();
            phase_end_ns = last_ns + fastrand::u64(5_000_000..200_000_000);
        }
        if let Some(callee) = &mut callee
            && last_ns > next_call_ns
        {
            callee.write_all(b"?")?;
            next_call_ns = last_ns + fastrand::u64(7_000_000..14_000_000);
        }
    }
    Ok(())
}

fn neighbour(heartbeat: Option<&AtomicU64>, mut caller: Option<File>) -> Result<()> {
    let unshared = AtomicU64::new(0);
    let heartbeat = heartbeat.unwrap_or(&unshared);
    loop {
        match &mut caller {
            Some(caller) => caller.read_exact(&mut [0])?,
            None => {
                // The mean sleep is 16 ms with no traffic, and 5 ms at its peak.
                let mean_s = 0.016 - 0.011 * traffic(now_ns());
                std::thread::sleep(Duration::from_secs_f64((0.5 + fastrand::f64()) * mean_s));
            }
        }
        let end_ns = now_ns() + fastrand::u64(2_000_000..6_000_000);
        loop {
            let now_ns = now_ns();
            if now_ns >= end_ns {
                break;
            }
            heartbeat.store(now_ns, Relaxed);
        }
        heartbeat.store(0, Relaxed);
    }
}

/// The simulated level of traffic, which goes from 1 to 0 and back once a second.
fn traffic(now_ns: u64) -> f64 {
    ((now_ns % 1_000_000_000) as f64 / 5e8 - 1.0).abs()
}

/// The shared word in which the antagonist writes the time while it runs.
fn map_heartbeat(page: &Path) -> Result<&'static AtomicU64> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(page)?;
    file.set_len(8)?;
    // SAFETY: the mapping is aligned, is never unmapped, and is used only through atomics.
    Ok(unsafe { AtomicU64::from_ptr(map(8, libc::MAP_SHARED, file.as_raw_fd())?.cast()) })
}

fn map(bytes: usize, flags: i32, fd: i32) -> Result<*mut u8> {
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let memory = unsafe {
        libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0)
    };
    ensure!(memory != libc::MAP_FAILED, std::io::Error::last_os_error());
    Ok(memory.cast())
}

fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
