//! The known workloads. Each is a process of this same binary, which does one job when told to.
//!
//! It waits for a byte on standard input before each step, and prints a line after it: first it
//! prepares, then it works. So the work alone falls in the cgroup that is checked. It then stays
//! until it is killed, since its exit would count too.

use std::hint::black_box;
use std::io::{self, Read};

use anyhow::Result;
use cgmeter_collect::probe::{PerfGroup, Times, execute_instructions, mono_ns};
use cgmeter_events::Encoding;
use cgmeter_model::rescale;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::FAULTED_BYTES;

/// The first argument that makes this binary a workload. The second is a [`Job`], in JSON.
pub const WORKER_COMMAND: &str = "--verify-workload";

const CACHE_LINE_BYTES: usize = 64;

/// The stream is on or off for this long at a time.
const SLOT_NS: u64 = 5_000_000;

/// The stream writes this much between two readings of the clock.
const STREAM_CHUNK_BYTES: usize = 256 << 10;

/// The chase makes this many loads between two readings of the clock.
const LOADS_PER_STEP: u64 = 1000;

/// A step of the chase that takes this long was preempted, and is left out.
const PREEMPTED_STEP_NS: u64 = SLOT_NS / 8;

/// The chase measures its slowdown separately in this many parts of its run.
const CHASE_PARTS: u64 = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub cpu: u32,
    pub cycles_config: u64,
    pub work: Work,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Work {
    Loop {
        instructions: u64,
    },
    Faults {
        pages: usize,
    },
    /// Loads from all over a working set, each of which depends on the one before, so that no
    /// prefetcher can help. `bytes` is a power of two.
    Loads {
        bytes: usize,
        loads: u64,
    },
    /// Makes the same kind of loads for `ns`, and compares its speed while a [`Stream`](Self::Stream) is
    /// on and while it is off. It takes a page fault at each step, so that its progress shows with no PMU.
    Chase {
        bytes: usize,
        ns: u64,
    },
    /// Writes all over its memory, on and off by the clock.
    Stream {
        bytes: usize,
        ns: u64,
    },
}

/// What a workload says of its own work.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OwnCount {
    /// Cycles from a per-task counter, if one could be opened.
    pub cycles: Option<u64>,
    /// The share of its speed that a chase lost while the stream was on, at least and at most.
    pub slowdown: Option<[f64; 2]>,
}

pub fn work(job: &str) -> Result<()> {
    let Job { cpu, cycles_config, work } = serde_json::from_str(job)?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    wait_for_input()?;
    let mut cpus = CpuSet::new();
    cpus.set(cpu as usize);
    sched_setaffinity(None, &cpus)?;
    let mut memory = work.prepare()?;
    let counter = work.cycle_counter(cycles_config);
    println!("ready");

    wait_for_input()?;
    let counter = counter.filter(|counter| counter.enable(true).is_ok());
    let slowdown = work.run(&mut memory);
    let cycles =
        counter.and_then(|counter| counter.read()).filter(|(_, times)| times.running_ns != 0);
    let scaled = |(count, Times { enabled_ns, running_ns })| rescale(count, enabled_ns, running_ns);
    println!("{}", serde_json::to_string(&OwnCount { cycles: cycles.map(scaled), slowdown })?);
    Ok(wait_for_input()?)
}

impl Work {
    fn prepare(self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Loop { .. } => Vec::new(),
            Self::Faults { pages } => {
                rustix::thread::disable_transparent_huge_pages(true)?;
                // The allocator maps this many zeros without touching them.
                vec![0; pages * rustix::param::page_size()]
            }
            Self::Chase { bytes, .. } => {
                rustix::thread::disable_transparent_huge_pages(true)?;
                vec![1; bytes]
            }
            Self::Loads { bytes, .. } | Self::Stream { bytes, .. } => vec![1; bytes],
        })
    }

    fn cycle_counter(self, config: u64) -> Option<PerfGroup> {
        if !matches!(self, Self::Loop { .. }) {
            return None;
        }
        let mut cycles = Encoding::CYCLES;
        cycles.config[0] = config;
        cycles.exclude.guest = true;
        PerfGroup::of_this_thread(cycles).ok()
    }

    fn run(self, memory: &mut [u8]) -> Option<[f64; 2]> {
        match self {
            Self::Loop { instructions } => execute_instructions(instructions),
            Self::Faults { .. } => {
                for byte in memory.iter_mut().step_by(rustix::param::page_size()) {
                    *byte = 1;
                }
                black_box(memory);
            }
            Self::Loads { loads, .. } => {
                load_at_random(memory, 0, loads);
            }
            Self::Chase { ns, .. } => return chase(memory, ns),
            Self::Stream { ns, .. } => stream(memory, mono_ns() + ns),
        }
        None
    }
}

/// Makes dependent loads, starting at the cache line `line`. Returns the line to continue from.
fn load_at_random(memory: &[u8], mut line: usize, loads: u64) -> usize {
    let memory = black_box(memory);
    let lines = memory.len() / CACHE_LINE_BYTES;
    // A linear congruential generator, which visits every line before it repeats.
    for _ in 0..loads {
        let one = usize::from(memory[line * CACHE_LINE_BYTES]);
        line = line.wrapping_mul(1_664_525).wrapping_add(one) & (lines - 1);
    }
    black_box(line)
}

/// Returns the least and the greatest slowdown among the parts of its run. In a VM they can be far apart.
fn chase(memory: &[u8], ns: u64) -> Option<[f64; 2]> {
    let began_mono_ns = mono_ns();
    let part_ns = ns / CHASE_PARTS;
    let mut slowdowns = Vec::new();
    for part in 1..=CHASE_PARTS {
        if let Some(slowdown) = chase_until(memory, began_mono_ns + part * part_ns) {
            slowdowns.push(slowdown.max(0.0));
        }
    }
    slowdowns.sort_by(f64::total_cmp);
    Some([*slowdowns.first()?, *slowdowns.last()?])
}

/// The steps that the chase made in one state of the stream, and the time that they took.
#[derive(Default)]
struct Steps {
    count: u64,
    elapsed_ns: u64,
}

impl Steps {
    fn per_ns(&self) -> f64 {
        self.count as f64 / self.elapsed_ns as f64
    }
}

/// Returns the chase's slowdown, if it ran both with the stream and without.
fn chase_until(memory: &[u8], end_mono_ns: u64) -> Option<f64> {
    let mut line = 0;
    let mut now_mono_ns = mono_ns();
    let mut alone = Steps::default();
    let mut beside_stream = Steps::default();
    while now_mono_ns < end_mono_ns {
        // Reading a page of zeros takes a fault, and no memory.
        for page in black_box(vec![0_u8; 2 * FAULTED_BYTES]).chunks(rustix::param::page_size()) {
            line = load_at_random(memory, line + usize::from(page[0]), LOADS_PER_STEP);
            let steps = if is_streaming(now_mono_ns) { &mut beside_stream } else { &mut alone };
            let began_mono_ns = now_mono_ns;
            now_mono_ns = mono_ns();
            let step_ns = now_mono_ns - began_mono_ns;
            if step_ns < PREEMPTED_STEP_NS {
                steps.count += 1;
                steps.elapsed_ns += step_ns;
            }
            if now_mono_ns >= end_mono_ns {
                break;
            }
        }
    }
    if alone.count == 0 || beside_stream.count == 0 {
        return None;
    }
    Some(1.0 - beside_stream.per_ns() / alone.per_ns())
}

fn stream(memory: &mut [u8], end_mono_ns: u64) {
    for offset in (0..memory.len()).step_by(STREAM_CHUNK_BYTES).cycle() {
        if mono_ns() >= end_mono_ns {
            break;
        }
        while !is_streaming(mono_ns()) {
            std::thread::sleep(std::time::Duration::from_nanos(SLOT_NS - mono_ns() % SLOT_NS));
        }
        let chunk = black_box(&mut memory[offset..][..STREAM_CHUNK_BYTES]);
        for byte in chunk.iter_mut().step_by(CACHE_LINE_BYTES) {
            *byte ^= 1;
        }
    }
}

/// Whether the stream is on at this time. Both workloads compute it, so they need not communicate.
fn is_streaming(mono_ns: u64) -> bool {
    fastrand::Rng::with_seed(mono_ns / SLOT_NS).bool()
}

fn wait_for_input() -> io::Result<()> {
    io::stdin().read_exact(&mut [0])
}
