//! The types for the pass over the threads of workloads that keep callers waiting.

use bytemuck::{Pod, Zeroable};

/// What the `list_threads` iterator reports for a thread that is awake, or lately was.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampledThread {
    pub name: [u64; 2],
    /// How long ago it last ran.
    pub off_cpu_ns: u64,
    /// The fourth argument of the system call in which it sleeps, which for the usual ones is the timeout.
    pub timeout: u64,
    pub tgid: u32,
    /// The low bits of that call's number. They are all ones if it sleeps in a page fault.
    pub call: u16,
    pub is_runnable: u8,
    pub padding: u8,
}

/// What the agent asks of the next pass. The offsets are into `pt_regs`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ThreadsQuery {
    /// A thread that has slept for longer is left out.
    pub longest_sleep_ns: u64,
    pub call_offset: u64,
    pub timeout_offset: u64,
}
