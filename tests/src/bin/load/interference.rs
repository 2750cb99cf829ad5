//! A victim that slows itself by a known share while its antagonist really runs.
//!
//! The antagonist keeps writing the time into a page that they share. All of them follow the same traffic,
//! which rises and falls once a second.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use rustix::time::{ClockId, clock_gettime};

/// At full speed the victim takes a page fault this often. It goes by the clock, so real neighbours do not slow it.
const STEP_NS: f64 = 25_000.0;
const PAGES: usize = 64;

/// An antagonist that has been silent for longer has been preempted.
const FRESH_NS: u64 = 30_000;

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
                slowed(shared(&page)?, percent / 100.0, phases, calls.map(open).transpose()?)
            }
            Self::SlowedInstructions { page } => {
                let heartbeat = shared(&page)?;
                loop {
                    if now_ns() < heartbeat.load(Relaxed) + 10 * FRESH_NS {
                        (0..200).for_each(|it| _ = black_box(black_box(f64::from(it)).sqrt()));
                    } else {
                        crate::instructions::execute(20_000);
                    }
                }
            }
            Self::Neighbour { page, called } => {
                neighbour(page.as_deref().map(shared).transpose()?, called.map(open).transpose()?)
            }
            Self::Interrupted { ms } => {
                let (mut last_ns, mut taken_ns) = (now_ns(), 0);
                let end_ns = last_ns + 1_000_000 * ms;
                while last_ns < end_ns {
                    let before_ns = std::mem::replace(&mut last_ns, now_ns());
                    taken_ns += Some(last_ns - before_ns)
                        .filter(|ns| (300..50_000).contains(ns))
                        .unwrap_or(0);
                }
                println!("{}", taken_ns as f64 / ms as f64 / 1e4);
                Ok(())
            }
        }
    }
}

fn slowed(
    heartbeat: &AtomicU64,
    slowdown: f64,
    has_phases: bool,
    mut callee: Option<File>,
) -> Result<()> {
    let page_bytes = rustix::param::page_size();
    let memory = map(PAGES * page_bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
    let (mut last_ns, mut work_ns, mut pace, mut phase_end_ns, mut call_ns) =
        (now_ns(), 0.0, 1.0, 0, 0);
    for page in (0..PAGES).cycle() {
        while work_ns < STEP_NS {
            let before_ns = std::mem::replace(&mut last_ns, now_ns());
            let share =
                if last_ns < heartbeat.load(Relaxed) + FRESH_NS { 1.0 - slowdown } else { 1.0 };
            // Time in which it did not run is no work.
            work_ns += ((last_ns - before_ns) as f64).min(STEP_NS)
                * share
                * pace
                * (1.0 - 0.3 * traffic(last_ns));
        }
        work_ns -= STEP_NS;
        // SAFETY: the page is within the mapping, and nothing else refers to that.
        unsafe {
            memory.add(page * page_bytes).read_volatile();
            libc::madvise(memory.add(page * page_bytes).cast(), page_bytes, libc::MADV_DONTNEED);
        }
        if has_phases && last_ns > phase_end_ns {
            (pace, phase_end_ns) =
                (0.4 + 0.6 * fastrand::f64(), last_ns + fastrand::u64(5_000_000..200_000_000));
        }
        if let Some(callee) = callee.as_mut().filter(|_| last_ns > call_ns) {
            callee.write_all(b"?")?;
            call_ns = last_ns + fastrand::u64(7_000_000..14_000_000);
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
            None => std::thread::sleep(Duration::from_secs_f64(
                (0.5 + fastrand::f64()) * (0.016 - 0.011 * traffic(now_ns())),
            )),
        }
        let end_ns = now_ns() + fastrand::u64(2_000_000..6_000_000);
        while let Some(now_ns) = Some(now_ns()).filter(|now_ns| *now_ns < end_ns) {
            heartbeat.store(now_ns, Relaxed);
        }
        heartbeat.store(0, Relaxed);
    }
}

/// From 0 to 1.
fn traffic(now_ns: u64) -> f64 {
    ((now_ns % 1_000_000_000) as f64 / 5e8 - 1.0).abs()
}

fn shared(page: &Path) -> Result<&'static AtomicU64> {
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
