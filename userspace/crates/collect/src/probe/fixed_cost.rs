//! Times what every switch costs whatever the budget: the kernel's call into the program, and the
//! short path. A program cannot time its own call, so two threads switch to each other for a few
//! milliseconds, with it attached and without.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A lap is short, so that most escape any interruption.
const LAP_TRIPS: u32 = 8;
const LAPS: usize = 48;

const ROUNDS: usize = 9;

/// How many CPUs to try for one that other work leaves alone.
const CANDIDATES: usize = 4;

/// On a slow or crowded CPU, no further round starts after this long.
const PATIENCE: Duration = Duration::from_millis(300);

/// `attach` attaches the program, or detaches it. It is left detached.
pub fn measure_ns(attach: impl FnMut(bool) -> Result<()> + Send) -> Result<u64> {
    // On a thread of its own, since that must stay on one CPU.
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, || compare(attach))?
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?
    })
}

fn compare(mut attach: impl FnMut(bool) -> Result<()>) -> Result<u64> {
    let (allowed, mut fastest) = (sched_getaffinity(None)?, (i64::MAX, 0));
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).take(CANDIDATES) {
        fastest = fastest.min((Partner::start_on(cpu)?.lap_ns()?, cpu));
    }
    let mut partner = Partner::start_on(fastest.1)?;
    let (began, mut added_ns) = (Instant::now(), Vec::new());
    while added_ns.len() < ROUNDS && (added_ns.is_empty() || began.elapsed() < PATIENCE) {
        // Attaching can wait for RCU, and detaching does not, so this order keeps the two close.
        attach(true)?;
        let with_ns = partner.lap_ns().and_then(|_warming_up| partner.lap_ns());
        attach(false)?;
        added_ns.push(with_ns? - partner.lap_ns()?);
    }
    added_ns.sort_unstable();
    Ok(u64::try_from(added_ns[added_ns.len() / 2]).unwrap_or(0) / u64::from(2 * LAP_TRIPS))
}

/// A thread that sends every byte back, until this is dropped.
struct Partner {
    ask: PipeWriter,
    answers: PipeReader,
}

impl Partner {
    /// Moves the calling thread to that CPU too.
    fn start_on(cpu: usize) -> io::Result<Self> {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        sched_setaffinity(None, &cpus)?;
        let ((mut requests, ask), (answers, mut answer)) = (io::pipe()?, io::pipe()?);
        thread::Builder::new().spawn(move || {
            while requests.read_exact(&mut [0]).and_then(|()| answer.write_all(&[0])).is_ok() {}
        })?;
        Ok(Self { ask, answers })
    }

    /// The lower quartile, as other work can only make a lap longer. On a crowded CPU, where each
    /// takes milliseconds, there are fewer.
    fn lap_ns(&mut self) -> io::Result<i64> {
        let (first, mut laps_ns) = (Instant::now(), Vec::new());
        while laps_ns.len() < LAPS && (laps_ns.is_empty() || first.elapsed() < PATIENCE / 20) {
            let began = Instant::now();
            for _ in 0..LAP_TRIPS {
                self.ask.write_all(&[0])?;
                self.answers.read_exact(&mut [0])?;
            }
            laps_ns.push(began.elapsed().as_nanos() as i64);
        }
        laps_ns.sort_unstable();
        Ok(laps_ns[laps_ns.len() / 4])
    }
}
