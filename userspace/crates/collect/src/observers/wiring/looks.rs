//! Takes the looks and makes the passes that [`Pace`](crate::observers::look::Pace) allows, and has it
//! pay for them.

use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_abi::stalls::{SampledTask, SumKey};
use cgmeter_model::{Field, Span};

use super::Observers;
use crate::accounting::Accounts;
use crate::accounting::look_budget::Urgency;
use crate::observers::included;
use crate::observers::look::{LookPlan, Scan, is_any_blocked, is_any_held, is_any_newly_stuck};
use crate::probe::{Probe, Reading, mono_ns};
use crate::workload::Tree;

const SLOW_STACKS: &str = "there are so many threads that their stacks are sampled less often than \
    every 10 s, so a wait for a file lock, FUSE or asynchronous I/O can be missing from an interval";

impl Observers {
    /// Shows the pace who has waited in the `elapsed_ns` before a reading.
    pub fn observe_waits(&mut self, tree: &Tree, reading: &Reading, elapsed_ns: u64) {
        let ended = reading.deltas.iter().map(|(id, usage)| {
            (id, usage.or_zero(Field::WaitNs), usage.or_zero(Field::BlameThrottledNs))
        });
        let ongoing = reading.waiting.iter().map(|(id, tasks)| {
            let throttled_ns = tasks.iter().map(|task| task.throttled_ns.min(task.new_ns)).sum();
            (id, tasks.iter().map(|task| task.new_ns).sum(), throttled_ns)
        });
        for (id, wait_ns, throttled_ns) in ended.chain(ongoing) {
            if included(tree, *id).is_some() {
                self.pace.observe_wait(wait_ns, throttled_ns, elapsed_ns, reading.mono_ns);
            }
        }
        self.pace.observe_reading(reading.mono_ns);
    }

    /// The look that is to begin now, if any, which then counts as taken. It makes this round's scan if
    /// that is due. To be called about once a second.
    pub fn claim_look(&mut self, probe: &mut Probe, tree: &Tree) -> Result<Option<LookPlan>> {
        let now_ns = mono_ns();
        self.stalls.episodes.check(now_ns);
        let urgency = self.urgency(now_ns);
        if !self.look.may_begin() {
            return Ok(None);
        }
        if let Some(plan) = urgency.and_then(|urgency| self.pace.claim_whole_look(urgency, now_ns))
        {
            self.stalls.episodes.note_look(now_ns);
            return Ok(Some(plan));
        }
        // Without hooks or stacks, a whole look still reads the cgroups' files. The rest would see nothing.
        if !probe.may_patch() {
            return Ok(None);
        }
        let is_stalled = self.stalls.episodes.is_any_going_on();
        if let Some(plan) = self.pace.claim_brief_look(is_stalled, now_ns) {
            return Ok(Some(plan));
        }
        if probe.can_sample_stacks()
            && let Some(scan) = self.pace.claim_scan(now_ns)
        {
            self.scan(scan, probe, tree, now_ns).context("looking for blocked tasks")?;
        }
        Ok(self.pace.claim_brief_look(is_stalled, now_ns))
    }

    pub fn begin_look(&mut self, probe: &mut Probe, plan: LookPlan) -> Result<()> {
        let gaps = probe.begin_look(plan.samples_stacks)?;
        if plan.is_brief {
            self.look.begin_brief(mono_ns(), gaps);
        } else {
            self.look.begin(mono_ns(), gaps);
        }
        self.take_look_baselines();
        Ok(())
    }

    /// Ends the look in progress, as of its last sample. If looks are continuous, the next begins at once.
    pub fn end_look(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        ended_ns: u64,
        last_sample_took: Duration,
    ) {
        if !self.look.is_continuous() {
            // The look's price covers its other samples, since a rest in proportion follows each.
            if !self.look.gaps().stacks {
                let cpu_ns = last_sample_took.as_nanos() as u64;
                self.pace.budget.pay_for_pass(cpu_ns, ended_ns);
            }
            probe.end_look();
            // Silence shows that two workloads do not wake each other only if it was long, and heard.
            if !self.look.gaps().wakeups && !self.look.is_brief() {
                self.progress.judge_wakeups(self.look.age_ns(ended_ns));
            }
            self.progress.forget_wakeups();
        }
        self.look.explain(tree, &mut self.stalls.episodes, ended_ns);
        self.look.end(ended_ns);
        self.take_look_baselines();
    }

    /// Charges what the looks of the interval `span` suggest of waits for asynchronous I/O between them.
    pub fn charge_unseen_async_io(&mut self, tree: &Tree, accounts: &mut Accounts, span: Span) {
        for (id, ns) in self.look.take_unseen_async_io(span.ns(), mono_ns()) {
            let sum = SumKey::new(id, SumKey::DISK_STALL);
            if let Some(usage) = self.stalls.observe(tree, sum, [ns, 0]) {
                accounts.charge(tree, id, usage, span.end_mono_ns);
            }
        }
    }

    /// Says so if this host has too many threads for a pass in each round.
    pub(super) fn stacks_note(&self) -> Option<&'static str> {
        self.pace.budget.are_passes_slowed().then_some(SLOW_STACKS)
    }

    /// How urgently stalls, interrupts or a suspected slowdown call for a whole look.
    fn urgency(&mut self, now_ns: u64) -> Option<Urgency> {
        let wants_softirqs =
            self.interrupts.take_wants_look() && !self.look.has_fresh_softirqs(now_ns);
        let wants_wakeups =
            self.progress.wants_look() && !self.look.has_just_missed_wakeups(now_ns);
        let routine = (wants_softirqs || wants_wakeups).then_some(Urgency::Routine);
        self.stalls.episodes.urgency(now_ns).or(routine)
    }

    fn scan(&mut self, scan: Scan, probe: &mut Probe, tree: &Tree, now_ns: u64) -> Result<()> {
        let (tasks, took) = probe.scan_stacks(scan.longest_sleep_ns)?;
        self.pace.budget.note_pass_size(tasks.len());
        let function_at = |address| probe.function_at(address).map(str::to_owned);
        let found_blocked = is_any_blocked(&tasks, function_at, tree)?;
        self.pace.observe_scan(found_blocked, took.as_nanos() as u64, now_ns);
        if is_any_held(&tasks, tree) && !self.stalls.episodes.is_any_going_on() {
            self.pace.observe_held_task(now_ns);
        }
        self.notice_stuck_tasks(&tasks, tree);
        self.look.note_scan();
        Ok(())
    }

    pub(super) fn notice_stuck_tasks(&mut self, tasks: &[SampledTask], tree: &Tree) {
        if !self.look.is_continuous() && is_any_newly_stuck(tasks, tree, &self.stalls.episodes) {
            self.pace.observe_stuck_task();
        }
    }
}
