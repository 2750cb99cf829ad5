//! Lists the threads that are awake or lately were, each with its name and its system call. It attaches
//! no hook and interrupts no CPU.

use anyhow::{Context, Result, bail};
use aya::Btf;
use cgmeter_abi::threads::{SampledThread, ThreadsQuery};

use super::Probe;
use super::btf::KernelTypes;
use super::programs::Programs;
use super::sys::RawMap;

const LIST_THREADS: &str = "list_threads";

/// A pass that finds this many, which take 2 MiB, gives none. A part of them would mislead.
const MOST_THREADS: usize = 50_000;

pub struct ThreadSampler {
    offsets: ThreadsQuery,
    query: RawMap<u32>,
}

impl ThreadSampler {
    pub fn load(programs: &mut Programs, btf: &Btf, offsets: ThreadsQuery) -> Result<Self> {
        programs.load_task_iterator(LIST_THREADS, btf)?;
        Ok(Self { offsets, query: programs.take_raw_map("THREADS_QUERY")? })
    }
}

impl Probe {
    /// There are none on a kernel that has refused the program.
    pub fn list_threads(&mut self, longest_sleep_ns: u64) -> Result<Option<Vec<SampledThread>>> {
        let Some(sampler) = &self.look.threads else { return Ok(None) };
        let query = ThreadsQuery { longest_sleep_ns, ..sampler.offsets };
        sampler.query.set(0, bytemuck::bytes_of(&query)).context("listing threads")?;
        let threads = self.programs.begin_iterating(LIST_THREADS)?.take(MOST_THREADS)?;
        Ok((threads.len() < MOST_THREADS).then_some(threads))
    }
}

/// Where `pt_regs` has the number of a system call, and its fourth argument.
pub fn register_offsets(types: &KernelTypes) -> Result<ThreadsQuery> {
    let (call, call_bytes, fourth_argument) = match std::env::consts::ARCH {
        "x86_64" => ("orig_ax", 8, "r10"),
        "aarch64" => ("syscallno", 4, "regs[3]"),
        "powerpc64" => ("gpr[0]", 8, "gpr[6]"),
        "s390x" => ("int_code", 4, "gprs[5]"),
        other => bail!("the registers of {other} are not known"),
    };
    let low_bits =
        if cfg!(target_endian = "big") { call_bytes - size_of::<u16>() as u32 } else { 0 };
    Ok(ThreadsQuery {
        longest_sleep_ns: 0,
        call_offset: (types.offset("pt_regs", call, call_bytes)? + low_bits).into(),
        timeout_offset: types.offset("pt_regs", fourth_argument, 8)?.into(),
    })
}
