//! Times what every switch costs whatever the budget: the kernel's call into the program, and the
//! short path. A program cannot time its own call, so two threads switch to each other for a few
//! milliseconds, with it attached and without.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The round trips between the two threads in one timed batch. They are few, so that most batches
/// escape any interruption.
const BATCH_ROUND_TRIPS: u32 = 8;
/// The batches in one timing.
const BATCHES: usize = 48;

/// How many times to compare a timing with the program to one without.
const ROUNDS: usize = 9;

/// How many CPUs to try for one that other work leaves alone.
const CANDIDATE_CPUS: usize = 4;

/// On a slow or crowded CPU, no further round starts after this long.
const ROUNDS_LIMIT: Duration = Duration::from_millis(300);

/// On a crowded CPU, no further batch of a timing starts after this long.
const TIMING_LIMIT: Duration = Duration::from_millis(15);

/// What the program adds to one switch. `attach(true)` must attach it and `attach(false)` detach it.
/// It is left detached. The timing is done on one of `cpus`.
pub fn measure_ns(cpus: &[u32], attach: impl FnMut(bool) -> Result<()> + Send) -> Result<u64> {
    // On a thread of its own, since that must stay on one CPU.
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, || compare(cpus, attach))?
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?
    })
}

fn compare(cpus: &[u32], mut attach: impl FnMut(bool) -> Result<()>) -> Result<u64> {
    ensure!(!cpus.is_empty(), "every CPU that we may use is quiet");
    // The shortest time so far, and its CPU.
    let mut fastest = (i64::MAX, 0);
    for cpu in cpus.iter().map(|cpu| *cpu as usize).take(CANDIDATE_CPUS) {
        fastest = fastest.min((EchoThread::start_on(cpu)?.batch_ns()?, cpu));
    }
    let mut echo = EchoThread::start_on(fastest.1)?;
    let began = Instant::now();
    let mut added_ns = Vec::new();
    while added_ns.len() < ROUNDS && (added_ns.is_empty() || began.elapsed() < ROUNDS_LIMIT) {
        // Attaching can wait for RCU, and detaching does not, so this order keeps the two close.
        attach(true)?;
        let with_ns = echo.batch_ns().and_then(|_warming_up| echo.batch_ns());
        attach(false)?;
        added_ns.push(with_ns? - echo.batch_ns()?);
    }
    added_ns.sort_unstable();
    let median_ns = u64::try_from(added_ns[added_ns.len() / 2]).unwrap_or(0);
    let switches_per_batch = u64::from(2 * BATCH_ROUND_TRIPS);
    Ok(median_ns / switches_per_batch)
}

/// A thread that sends every byte back, until this is dropped.
struct EchoThread {
    ask: PipeWriter,
    answers: PipeReader,
}

impl EchoThread {
    /// Starts the thread on `cpu`, and moves the calling thread there too.
    fn start_on(cpu: usize) -> io::Result<Self> {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        sched_setaffinity(None, &cpus)?;
        let (mut requests, ask) = io::pipe()?;
        let (answers, mut answer) = io::pipe()?;
        thread::Builder::new().spawn(move || {
            while requests.read_exact(&mut [0]).and_then(|()| answer.write_all(&[0])).is_ok() {}
        })?;
        Ok(Self { ask, answers })
    }

    /// Times many batches and returns their lower quartile, as other work can only make one longer.
    /// On a crowded CPU, where each takes milliseconds, it times fewer.
    fn batch_ns(&mut self) -> io::Result<i64> {
        let first = Instant::now();
        let mut batches_ns = Vec::new();
        while batches_ns.len() < BATCHES
            && (batches_ns.is_empty() || first.elapsed() < TIMING_LIMIT)
        {
            let began = Instant::now();
            for _ in 0..BATCH_ROUND_TRIPS {
                self.ask.write_all(&[0])?;
                self.answers.read_exact(&mut [0])?;
            }
            batches_ns.push(began.elapsed().as_nanos() as i64);
        }
        batches_ns.sort_unstable();
        Ok(batches_ns[batches_ns.len() / 4])
    }
}
