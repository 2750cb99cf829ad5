//! Counts the interrupts that the agent sends to other CPUs, and their time, which comes out of the
//! budget.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rustix::thread::sched_getcpu;

use crate::stopwatch::Stopwatch;

/// How many of the latest interrupts their cost is taken from.
const TIMED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Reason {
    /// To bring the totals up to date.
    Read,
    /// A task that was running there has changed cgroup.
    Move,
    /// To give the next counter group its turn.
    Turn,
    /// To try, open, check or close counters.
    Setup,
}

#[derive(Default)]
pub struct Interrupts {
    pub sent: InterruptTotals,
    latest_ns: VecDeque<u64>,
    /// What has yet to be taken from each CPU's budget.
    uncharged_ns: HashMap<u32, u64>,
}

/// The interrupts that have been sent to all CPUs since the start.
#[derive(Clone, Debug, Default)]
pub struct InterruptTotals {
    pub counts: BTreeMap<Reason, u64>,
    pub ns: u64,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Read, Self::Move, Self::Turn, Self::Setup];
}

impl Interrupts {
    /// Counts `calls` system calls that each act on `cpu`. Those made from that CPU interrupt
    /// nothing.
    pub fn count(&mut self, cpu: u32, reason: Reason, calls: u64) {
        if sched_getcpu() != cpu as usize {
            self.add(cpu, reason, calls);
        }
    }

    /// Makes one system call that acts on `cpu`, and counts and times it.
    pub fn timed<T>(&mut self, cpu: u32, reason: Reason, call: impl FnOnce() -> T) -> T {
        let from = sched_getcpu();
        let stopwatch = Stopwatch::start();
        let result = call();
        if from != cpu as usize && from == sched_getcpu() {
            self.latest_ns.truncate(TIMED - 1);
            self.latest_ns.push_front(stopwatch.worked().as_nanos() as u64);
        }
        self.count(cpu, reason, 1);
        result
    }

    /// What one interrupt takes from its CPU, which is at most the time until it is answered. This is
    /// the quickest of the latest, as the others may have had to wake the CPU.
    pub fn each_ns(&self) -> u64 {
        self.latest_ns.iter().copied().min().unwrap_or(0)
    }

    pub fn take_uncharged_ns(&mut self, cpu: u32) -> u64 {
        self.uncharged_ns.remove(&cpu).unwrap_or(0)
    }

    /// Forgets the interrupts of the setup, since the budget starts when counting does.
    pub fn reset_uncharged(&mut self) {
        self.uncharged_ns.clear();
    }

    fn add(&mut self, cpu: u32, reason: Reason, count: u64) {
        let ns = count * self.each_ns();
        *self.sent.counts.entry(reason).or_default() += count;
        *self.uncharged_ns.entry(cpu).or_default() += ns;
        self.sent.ns += ns;
    }
}
