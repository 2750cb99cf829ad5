//! Decides when to take a look or make a pass, as far as the [`LookBudget`] allows.
//!
//! Time is divided into rounds, which begin at readings, so that by default each is one interval. At a
//! random moment of each, the stacks of sleeping tasks are scanned, which needs no hook. A round in
//! which a workload is held back or is found blocked gets a brief look, unless it has had a whole one.

use crate::accounting::look_budget::{BRIEF_LOOK_NS, LOOK_NS, LookBudget, ROUND_NS, Urgency};

const SECOND: u64 = 1_000_000_000;

/// A reading can come a little early for a round of [`ROUND_NS`].
const SHORTEST_ROUND_NS: u64 = ROUND_NS - SECOND / 2;

/// The steady work is due within this time of a round's start. It is taken up within a second, and
/// a look that a scan leads to still has time to end within the round.
const LATEST_DUE_NS: u64 = 6 * SECOND;

/// A run queue's clock can lag, so a scan goes back this much further than the one before.
const SCAN_OVERLAP_NS: u64 = SECOND;

/// A cgroup is held back if it waits, or is throttled, for one part in so many of the time. They
/// decide only what is worth a look. A quota that has just begun to bite has a small part of its first
/// interval, and the next must not go without.
const WAITING_PART: u64 = 10;
const THROTTLED_PART: u64 = 50;

pub struct Pace {
    pub budget: LookBudget,
    round_began_mono_ns: u64,
    due_mono_ns: u64,
    /// What this round's scan has found, once it has been made.
    scan_found_blocked: Option<bool>,
    /// When the last scan was made, if it found no task blocked.
    all_clear_mono_ns: Option<u64>,
    held_back_until_mono_ns: u64,
    wants_reading: bool,
    /// Whether a stuck task has called for a reading in this round.
    has_found_stuck: bool,
    /// When the latest look ends, or did.
    look_ends_mono_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LookPlan {
    pub is_brief: bool,
    pub samples_stacks: bool,
}

/// A scan of the stacks, for tasks that are blocked in an interruptible sleep.
#[derive(Debug, PartialEq)]
pub struct Scan {
    /// A task that has slept for longer is where the last scan saw it, and can be left out.
    pub longest_sleep_ns: Option<u64>,
}

impl LookPlan {
    pub const WHOLE: Self = Self { is_brief: false, samples_stacks: true };

    pub fn length_ns(self) -> u64 {
        if self.is_brief { BRIEF_LOOK_NS } else { LOOK_NS }
    }
}

impl Pace {
    /// The first round's work is due at once, for the sake of a short run.
    pub fn new(now_ns: u64, is_continuous: bool) -> Self {
        Self {
            budget: LookBudget::new(now_ns, is_continuous),
            round_began_mono_ns: now_ns,
            due_mono_ns: now_ns,
            scan_found_blocked: None,
            all_clear_mono_ns: None,
            held_back_until_mono_ns: 0,
            wants_reading: false,
            has_found_stuck: false,
            look_ends_mono_ns: 0,
        }
    }

    /// Takes in how long a cgroup has waited, and been throttled, in the `elapsed_ns` before a reading.
    pub fn observe_wait(&mut self, wait_ns: u64, throttled_ns: u64, elapsed_ns: u64, now_ns: u64) {
        if wait_ns > elapsed_ns / WAITING_PART || throttled_ns > elapsed_ns / THROTTLED_PART {
            self.held_back_until_mono_ns = now_ns + ROUND_NS;
        }
    }

    /// Takes in that some workload keeps far more callers waiting than it did.
    pub fn observe_slow_replies(&mut self, now_ns: u64) {
        self.held_back_until_mono_ns = now_ns + ROUND_NS;
    }

    /// Takes in that a scan has found a task in a long wait or stall. Unless trouble is known already,
    /// the reading at the round's end would show it too late for this round's look.
    pub fn observe_held_task(&mut self, now_ns: u64) {
        self.wants_reading |= now_ns >= self.held_back_until_mono_ns;
    }

    /// Takes in that a task is stuck in a stall of which nothing is known. That is worth one reading in
    /// a round, whatever other trouble there is.
    pub fn observe_stuck_task(&mut self) {
        self.wants_reading |= !std::mem::replace(&mut self.has_found_stuck, true);
    }

    pub fn take_wants_reading(&mut self) -> bool {
        std::mem::take(&mut self.wants_reading)
    }

    /// Begins a round, unless the present one is too young.
    pub fn observe_reading(&mut self, now_ns: u64) {
        if now_ns - self.round_began_mono_ns >= SHORTEST_ROUND_NS {
            self.round_began_mono_ns = now_ns;
            self.due_mono_ns = now_ns + fastrand::u64(..LATEST_DUE_NS);
            self.scan_found_blocked = None;
            self.has_found_stuck = false;
        }
    }

    /// Pays for a whole look, if the budget allows one that is so urgent.
    pub fn claim_whole_look(&mut self, urgency: Urgency, now_ns: u64) -> Option<LookPlan> {
        self.budget.buy_look(urgency, now_ns).then(|| self.planned(LookPlan::WHOLE, now_ns))
    }

    /// Pays for this round's brief look, if it is due. `is_stalled` says whether any workload is.
    pub fn claim_brief_look(&mut self, is_stalled: bool, now_ns: u64) -> Option<LookPlan> {
        let is_blocked = self.scan_found_blocked == Some(true);
        let is_wanted = is_stalled || is_blocked || now_ns < self.held_back_until_mono_ns;
        if !(is_wanted && self.is_due(now_ns) && self.budget.buy_brief_look(now_ns)) {
            return None;
        }
        let samples_stacks = is_blocked || self.budget.allows_pass(now_ns);
        Some(self.planned(LookPlan { is_brief: true, samples_stacks }, now_ns))
    }

    /// This round's scan, if it is due.
    pub fn claim_scan(&mut self, now_ns: u64) -> Option<Scan> {
        let is_due = self.is_due(now_ns) && self.scan_found_blocked.is_none();
        if !(is_due && self.budget.allows_pass(now_ns)) {
            return None;
        }
        // A scan that fails is not tried again in this round.
        self.scan_found_blocked = Some(false);
        let all_clear_ns = self.all_clear_mono_ns.take();
        Some(Scan { longest_sleep_ns: all_clear_ns.map(|ns| now_ns - ns + SCAN_OVERLAP_NS) })
    }

    /// Takes in the outcome of the scan that began at `began_ns`.
    pub fn observe_scan(&mut self, found_blocked: bool, cpu_ns: u64, began_ns: u64) {
        self.budget.pay_for_pass(cpu_ns, began_ns);
        self.scan_found_blocked = Some(found_blocked);
        self.all_clear_mono_ns = (!found_blocked).then_some(began_ns);
    }

    /// Whether the time for this round's steady work has come, and no look has done it already.
    fn is_due(&self, now_ns: u64) -> bool {
        let has_looked = self.look_ends_mono_ns >= self.round_began_mono_ns + BRIEF_LOOK_NS;
        now_ns >= self.due_mono_ns && !has_looked
    }

    fn planned(&mut self, plan: LookPlan, now_ns: u64) -> LookPlan {
        self.look_ends_mono_ns = now_ns + plan.length_ns();
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const START_NS: u64 = 1000 * SECOND;
    const INTERVALS: usize = 60;

    #[derive(Default)]
    struct Host {
        throttled_ms: u64,
        is_blocked: bool,
        wants_whole_looks: Option<Urgency>,
        pass_ms: u64,
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    struct Spent {
        looked_ms: u64,
        passes: u64,
    }

    /// Runs intervals of 10 s as the collector does. Returns what was spent in each, and whether the
    /// passes were said to be slowed.
    fn run(host: &Host) -> (Vec<Spent>, bool) {
        let mut pace = Pace::new(START_NS, false);
        pace.budget.note_pass_size(30_000);
        let mut spent = vec![Spent::default(); INTERVALS + 1];
        for second in 0..10 * INTERVALS {
            let now_ns = START_NS + second as u64 * SECOND;
            if second % 10 == 0 {
                pace.observe_wait(0, host.throttled_ms * MS, ROUND_NS, now_ns);
                pace.observe_reading(now_ns);
            }
            if now_ns < pace.look_ends_mono_ns {
                continue;
            }
            let mut plan = host
                .wants_whole_looks
                .and_then(|urgency| pace.claim_whole_look(urgency, now_ns))
                .or_else(|| pace.claim_brief_look(false, now_ns));
            if plan.is_none() && pace.claim_scan(now_ns).is_some() {
                pace.observe_scan(host.is_blocked, host.pass_ms * MS, now_ns);
                spent[second / 10].passes += 1;
                plan = pace.claim_brief_look(false, now_ns);
            }
            let Some(plan) = plan else { continue };
            for tenth in 0..(plan.length_ns() / (100 * MS)) as usize {
                spent[(10 * second + tenth) / 100].looked_ms += 100;
            }
            if plan.samples_stacks {
                pace.budget.pay_for_pass(host.pass_ms * MS, now_ns);
                spent[second / 10].passes += 1;
            }
        }
        spent.truncate(INTERVALS);
        (spent, pace.budget.are_passes_slowed())
    }

    fn check_each_interval(host: Host, looked_ms: u64, passes: u64) {
        assert_eq!(run(&host), (vec![Spent { looked_ms, passes }; INTERVALS], false));
    }

    #[test]
    fn a_healthy_host_is_scanned_once_an_interval_and_gets_no_hook() {
        check_each_interval(Host { throttled_ms: 100, pass_ms: 5, ..Host::default() }, 0, 1);
    }

    #[test]
    fn each_interval_has_a_brief_look_while_a_workload_is_throttled_or_blocked() {
        check_each_interval(Host { throttled_ms: 300, pass_ms: 5, ..Host::default() }, 500, 1);
        check_each_interval(Host { is_blocked: true, pass_ms: 5, ..Host::default() }, 500, 2);
    }

    #[test]
    fn endless_emergencies_neither_exceed_a_tenth_nor_leave_an_interval_unseen() {
        let wants_whole_looks = Some(Urgency::Serious);
        let (spent, _) = run(&Host { wants_whole_looks, throttled_ms: 9000, ..Host::default() });
        assert!(spent.iter().all(|interval| interval.looked_ms >= 500), "{spent:?}");
        // The savings with which it starts come on top of a tenth.
        let looked_ms: u64 = spent.iter().map(|interval| interval.looked_ms).sum();
        assert!((60_000..=68_100).contains(&looked_ms), "{looked_ms}");
    }

    #[test]
    fn passes_that_take_long_come_less_often_and_say_so() {
        for throttled_ms in [0, 9000] {
            let (spent, is_slowed) = run(&Host { throttled_ms, pass_ms: 100, ..Host::default() });
            // That is 0.2% of a CPU.
            let passes: u64 = spent.iter().map(|interval| interval.passes).sum();
            assert!(is_slowed && (11..=13).contains(&passes), "{passes}");
            assert!(spent.iter().all(|interval| (interval.looked_ms == 0) == (throttled_ms == 0)));
        }
    }

    #[test]
    fn a_stuck_task_brings_one_reading_a_round_though_other_trouble_is_known() {
        let mut pace = Pace::new(START_NS, false);
        let wanted = [1, 2, 11].map(|second| {
            let now_ns = START_NS + second * SECOND;
            pace.observe_wait(0, SECOND, SECOND, now_ns);
            pace.observe_reading(now_ns);
            pace.observe_held_task(now_ns);
            pace.observe_stuck_task();
            pace.take_wants_reading()
        });
        assert_eq!(wanted, [true, false, true]);
    }

    #[test]
    fn a_long_pass_leaves_the_savings_to_an_incident() {
        let mut pace = Pace::new(START_NS, false);
        pace.budget.pay_for_pass(SECOND, START_NS);
        assert!(pace.claim_whole_look(Urgency::New, START_NS + SECOND).is_some());
    }

    #[test]
    fn a_scan_skips_long_sleepers_only_if_the_last_one_found_nothing() {
        let mut pace = Pace::new(START_NS, false);
        let longest_sleeps = [(0, false), (1, true), (2, false)].map(|(round, finds_blocked)| {
            pace.observe_reading(START_NS + round * ROUND_NS);
            let now_ns = START_NS + round * ROUND_NS + LATEST_DUE_NS;
            let scan = pace.claim_scan(now_ns).unwrap();
            pace.observe_scan(finds_blocked, 0, now_ns);
            scan.longest_sleep_ns
        });
        assert_eq!(longest_sleeps, [None, Some(ROUND_NS + SCAN_OVERLAP_NS), None]);
    }
}
