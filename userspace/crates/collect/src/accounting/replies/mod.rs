//! Turns one pass over the sockets and pipes into a [`Sample`] of who waits for whom.
//!
//! A connection that a workload accepted, and on which it last received, owes a reply. One that it
//! opened, and on which it last sent, waits for one. [`ends`] reads that off each end, [`holding`] sets
//! aside what only looks like a wait, and [`sample`] sums the rest for each workload.

mod ends;
mod holding;
mod memory;
mod sample;
mod system_calls;
#[cfg(test)]
mod tests;
mod threads;
mod waits;

use cgmeter_abi::CgroupId;
use cgmeter_abi::files::OpenEnd;

use self::memory::Memory;
pub use self::sample::{ONE, Sample};
use self::waits::Found;
use super::connections::Servers;

/// A connection is in use if it has had a request within this time. It is the same at any pace, so that a
/// live answer can be compared with a recording.
pub const IN_USE_NS: u64 = 500_000_000;

#[derive(Default)]
pub struct Sampler {
    memory: Memory,
}

pub struct Pass<'a> {
    pub ends: &'a [OpenEnd],
    pub servers: &'a Servers<'a>,
    /// The topmost cgroup of the workload that a cgroup is in, unless that is left out.
    pub owner_of: &'a dyn Fn(CgroupId) -> Option<CgroupId>,
    /// The length of a jiffy.
    pub tick_ns: u64,
    pub now_ns: u64,
}

impl Sampler {
    pub fn sample(&mut self, pass: &Pass<'_>) -> Sample {
        self.memory.begin_pass(pass.now_ns);
        let mut sample = Sample::default();
        let mut found = Found::among(pass, &mut self.memory, &mut sample);
        holding::settle(&mut found, &mut self.memory);
        sample.add_waits(&found, pass);
        sample
    }
}

impl Pass<'_> {
    fn ns(&self, jiffies: u32) -> u64 {
        u64::from(jiffies) * self.tick_ns
    }
}
