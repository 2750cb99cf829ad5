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
    /// The kernel has patched its code, to attach or detach a hook.
    Patch,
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
    /// Whether the interrupts of some patch could not be measured.
    pub has_uncounted_patch: bool,
}

impl Reason {
    pub const ALL: [Self; 5] = [Self::Read, Self::Move, Self::Turn, Self::Setup, Self::Patch];
}

impl Interrupts {
    /// Counts `calls` system calls that each act on `cpu`. Those made from that CPU interrupt
    /// nothing.
    pub fn count(&mut self, cpu: u32, reason: Reason, calls: u64) {
        if sched_getcpu() != cpu as usize {
            self.add(cpu, reason, calls);
        }
    }

    /// Counts a patch that interrupted each of `cpus`, but for this one, as often as was `measured`. If
    /// that is not known, their budgets are still charged for the `usual` number.
    pub fn count_patch(
        &mut self,
        cpus: impl Iterator<Item = u32>,
        measured: Option<u64>,
        usual: u64,
    ) {
        let this_cpu = sched_getcpu();
        for cpu in cpus.filter(|cpu| *cpu as usize != this_cpu) {
            self.add(cpu, Reason::Patch, measured.unwrap_or(usual));
            self.sent.has_uncounted_patch |= measured.is_none();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_charged_to_the_budget_of_every_other_cpu_even_if_it_was_not_measured() {
        // The test runs on neither of these.
        let cpus = [9000, 9001];
        let mut interrupts = Interrupts { latest_ns: [2000].into(), ..Interrupts::default() };
        interrupts.count_patch(cpus.into_iter(), Some(120), 132);
        assert_eq!(interrupts.sent.counts[&Reason::Patch], 240);
        assert!(!interrupts.sent.has_uncounted_patch);
        assert_eq!(cpus.map(|cpu| interrupts.take_uncharged_ns(cpu)), [240_000; 2]);

        interrupts.count_patch(cpus.into_iter(), None, 132);
        assert!(interrupts.sent.has_uncounted_patch);
        assert_eq!(cpus.map(|cpu| interrupts.take_uncharged_ns(cpu)), [264_000; 2]);
    }
}
