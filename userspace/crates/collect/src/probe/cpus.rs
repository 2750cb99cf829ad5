//! Keeps every online CPU measured: fills its counter slots, rotates groups through them, and
//! starts over when a CPU returns or another program takes its counters. Every interrupt that
//! the agent sends to one CPU once it is counting starts here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::AsRawFd;
use std::time::Instant;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use cgmeter_abi::{CgroupId, CpuState, FlushArguments, InstalledGroup, OnlineCpus, SLOTS};
use cgmeter_events::Plan;
use log::debug;

use super::counters::CpuCounters;
use super::interrupts::{Interrupts, Reason};
use super::isolation::Isolation;
use super::packing::{AT_ONCE, Fit, GroupTrials};
use super::programs::Programs;
use super::sys::RawMap;
use super::{host, mono_ns, perf};

/// [`CpuCounters::fault`] reads the active group twice, and each read interrupts its CPU.
const INTERRUPTS_PER_CHECK: u64 = 2;

pub struct Cpus {
    pub plan: Plan,
    pub interrupts: Interrupts,
    /// The CPUs that must not be interrupted, in order.
    pub quiet: Vec<u32>,
    isolation: Isolation,
    /// The CPUs that are set apart, whether or not they are quiet.
    pub isolated: Vec<u32>,
    /// What each CPU's budget is to be charged for the hook on wakeups, at every switch.
    pub wakeup_ns: u64,
    possible: Vec<u32>,
    online: BTreeMap<u32, MeasuredCpu>,
    online_mask: RawMap<u32>,
    states: RawMap<u32>,
    slots: Vec<RawMap<u32>>,
    /// How many turns there have been. It chooses the group whose turn it is, on every CPU.
    turns: usize,
}

#[derive(Default)]
struct MeasuredCpu {
    /// `None` until the counters could be opened.
    counters: Option<CpuCounters>,
    flushed_mono_ns: u64,
}

/// The tasks that have changed cgroup, perhaps while they were running, and where each went.
#[derive(Default)]
pub struct Moves {
    /// Single threads, by the address of their `task_struct`.
    pub threads: HashMap<u64, CgroupId>,
    /// Whole processes, by their tgid.
    pub processes: HashMap<u64, CgroupId>,
}

/// The ways in which other users of the PMU, or its size, hold the counters back.
#[derive(Default)]
pub struct Contention {
    /// The columns that get no counter on some CPU, and whether that is so on every one.
    pub starved: BTreeSet<usize>,
    pub starved_everywhere: bool,
    /// The bundles that are split over groups on some CPU.
    pub split: BTreeSet<Vec<usize>>,
}

impl Cpus {
    pub fn new(
        programs: &mut Programs,
        plan: Plan,
        interrupts: Interrupts,
        isolation: Isolation,
    ) -> Result<Self> {
        let slots = (0..SLOTS).map(|slot| programs.take_raw_map(&format!("SLOT_{slot}")));
        let isolated = isolation.isolated_cpus();
        Ok(Self {
            slots: slots.collect::<Result<_>>()?,
            online_mask: programs.take_raw_map("ONLINE")?,
            states: programs.take_raw_map("CPUS")?,
            plan,
            interrupts,
            quiet: isolation.quiet_among(&isolated),
            isolated,
            isolation,
            wakeup_ns: 0,
            possible: host::possible_cpus()?,
            online: BTreeMap::new(),
            turns: 0,
        })
    }

    /// The most groups that any CPU takes turns with.
    pub fn rotation_len(&self) -> usize {
        self.counters().map(|counters| counters.groups.len()).max().unwrap_or(0)
    }

    pub fn count(&self) -> usize {
        self.online.len()
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.online.keys().copied()
    }

    /// Whether some CPU must not be interrupted. No hook can then be attached or detached.
    pub fn has_quiet(&self) -> bool {
        !self.quiet.is_empty()
    }

    /// The CPUs that are quiet only because they are isolated.
    pub fn quiet_by_default(&self) -> Vec<u32> {
        self.quiet.iter().copied().filter(|number| !self.isolation.is_named(*number)).collect()
    }

    pub fn count_patch(&mut self, measured: Option<u64>, usual: u64) {
        self.interrupts.count_patch(self.online.keys().copied(), measured, usual);
    }

    /// What the programs know of each CPU up to the last that is online, by its number. Reading it
    /// interrupts none.
    pub fn states(&self) -> Result<Vec<CpuState>> {
        let mut states = Vec::new();
        let keep =
            |_, words: &[u64]| states.push(*bytemuck::from_bytes(bytemuck::cast_slice(words)));
        let count = self.online.last_key_value().map_or(1, |(last, _)| *last as usize + 1);
        self.states.for_first(count, keep).context("reading the CPUs' states")?;
        Ok(states)
    }

    /// Overwrites some CPUs' states. `sched_switch` must be detached, as it writes them too.
    pub fn set_states(&self, numbers: &[u32], state: &CpuState) -> Result<()> {
        for &number in numbers {
            self.states.set(number, bytemuck::bytes_of(state))?;
        }
        Ok(())
    }

    pub fn contention(&self) -> Contention {
        let mut contention = Contention { starved_everywhere: true, ..Contention::default() };
        let mut packings = BTreeSet::new();
        for CpuCounters { groups, .. } in self.counters() {
            let starved = || groups.iter().filter(|group| group.is_starved);
            contention.starved.extend(starved().flat_map(|group| &group.members));
            contention.starved_everywhere &= starved().next().is_some();
            packings.insert(groups.iter().map(|group| &group.members[..]).collect::<Vec<_>>());
        }
        contention.split.extend(packings.iter().flat_map(|groups| self.plan.split_bundles(groups)));
        contention
    }

    /// Starts on the CPUs that have come online, and drops those that have gone. It also follows
    /// which are isolated.
    pub fn follow_hotplug(&mut self, programs: &mut Programs) -> Result<()> {
        self.isolated = self.isolation.isolated_cpus();
        self.quiet = self.isolation.quiet_among(&self.isolated);
        let online = host::online_cpus()?;
        let mask = mask_of(&online);
        self.online_mask.set(0, bytemuck::bytes_of(&mask)).context("listing the online CPUs")?;
        for number in Vec::from_iter(self.online.keys().copied()) {
            if !online.contains(&number) {
                self.drop_offline(number)?;
            }
        }
        for &number in &online {
            self.online.entry(number).or_default();
        }
        self.open_missing_counters(programs)
    }

    /// Flushes every CPU that is not quiet. It goes on past one that fails, and returns the first error.
    pub fn flush_all(&mut self, programs: &mut Programs, reason: Reason) -> Result<()> {
        let mut outcome = Ok(());
        for number in self.interruptible() {
            let flushed = self.flush(programs, number, reason, None);
            outcome = outcome.and(flushed);
        }
        outcome
    }

    /// Flushes the CPUs that are charging a moved task to the cgroup that it has left. Any other
    /// CPU looks the task's cgroup up afresh when it next runs it.
    pub fn flush_moved(&mut self, programs: &mut Programs, moves: &Moves) -> Result<()> {
        let states = self.states()?;
        for number in self.interruptible() {
            if states.get(number as usize).is_some_and(|state| moves.concern(state)) {
                self.flush(programs, number, Reason::Move, None)?;
            }
        }
        Ok(())
    }

    /// Gives the next group its turn, on each CPU that has had something to run since its last.
    pub fn rotate(&mut self, programs: &mut Programs) -> Result<()> {
        self.turns += 1;
        let states = self.states()?;
        for number in self.interruptible() {
            let MeasuredCpu { counters: Some(counters), flushed_mono_ns } = &self.online[&number]
            else {
                continue;
            };
            let next = self.turns % counters.groups.len().max(1);
            let has_idled = states.get(number as usize).is_some_and(|state| {
                let is_idle = state.is_observed != 0 && state.slice.owner == CgroupId::IDLE;
                is_idle && state.slice.since_mono_ns <= *flushed_mono_ns
            });
            if next != counters.active && !has_idled {
                self.pause(programs, number, Reason::Turn)?;
                if let Some(counters) = self.counters_mut(number) {
                    counters.active = next;
                }
                self.activate(programs, number, Reason::Turn)?;
            }
        }
        Ok(())
    }

    /// Reopens the counters that have stopped counting, or that there is now more room for.
    /// `states` are as of the last flush.
    pub fn repair(&mut self, programs: &mut Programs, states: &[CpuState]) -> Result<()> {
        let mut retries = BTreeMap::<Vec<usize>, Vec<u32>>::new();
        for number in self.interruptible() {
            let cpu = self.online.get_mut(&number).and_then(|cpu| cpu.counters.as_mut());
            let Some((counters, state)) = cpu.zip(states.get(number as usize)) else { continue };
            let mut fault = None;
            if counters.needs_check(state.incomplete_reads) {
                self.interrupts.count(number, Reason::Setup, INTERRUPTS_PER_CHECK);
                fault = counters.fault();
            }
            let crowding =
                counters.crowding.as_mut().filter(|crowding| crowding.retry_at <= Instant::now());
            if let Some(fault) = fault {
                self.close_for_reopening(programs, number, fault)?;
            } else if let Some(crowding) = crowding {
                crowding.back_off();
                retries.entry(crowding.group.clone()).or_default().push(number);
            }
        }
        for (group, numbers) in retries {
            for batch in numbers.chunks(AT_ONCE) {
                self.look_for_room(programs, &group, batch)?;
            }
        }
        self.open_missing_counters(programs)
    }

    /// Reopens every CPU's counters after a change of plan, which quiet CPUs must follow too.
    pub fn reopen_all(&mut self, programs: &mut Programs, why: &str) -> Result<()> {
        for number in Vec::from_iter(self.online.keys().copied()) {
            self.close_for_reopening(programs, number, why)?;
        }
        self.open_missing_counters(programs)
    }

    /// Stops our own group, and tries one that another program had left no room for.
    fn look_for_room(
        &mut self,
        programs: &mut Programs,
        group: &[usize],
        numbers: &[u32],
    ) -> Result<()> {
        let paused =
            numbers.iter().try_for_each(|&number| self.pause(programs, number, Reason::Setup));
        let fits = paused.and_then(|()| Ok(self.trials().brief().run(group, numbers)?));
        for (at, &number) in numbers.iter().enumerate() {
            if fits.as_ref().is_ok_and(|fits| fits[at] == Fit::Runs) {
                self.close_for_reopening(programs, number, "there is more room now")?;
            } else {
                self.activate(programs, number, Reason::Setup)?;
            }
        }
        fits.map(drop)
    }

    /// Opens counters on the CPUs that have none. Where that fails for now, CPU time and waits are
    /// still measured.
    fn open_missing_counters(&mut self, programs: &mut Programs) -> Result<()> {
        let missing = self.online.iter().filter(|(_, cpu)| cpu.counters.is_none());
        let mut numbers: Vec<_> = missing.map(|(number, _)| *number).collect();
        numbers.retain(|&number| !perf::has_left(number));
        // Without times there is no telling how long a multiplexed group ran.
        let pinned = !programs.timed_reads;
        for (number, packing) in self.trials().pack(&numbers).context("trying counters")? {
            let counters = CpuCounters::open(&self.plan, number, packing, pinned);
            // A group that has frozen shows that its CPU was offline. One that left during the trials may
            // have no group, and nothing would tell us if it came straight back.
            if perf::has_left(number) {
                continue;
            }
            let counters = counters.with_context(|| format!("opening counters on CPU {number}"))?;
            self.online.entry(number).or_default().counters = Some(counters);
            self.activate(programs, number, Reason::Setup)?;
        }
        Ok(())
    }

    /// Stops the active group. With none installed, the slice that spans a swap goes uncounted.
    fn pause(&mut self, programs: &mut Programs, number: u32, reason: Reason) -> Result<()> {
        self.flush(programs, number, reason, Some(InstalledGroup::default()))?;
        if let Some(group) = self.counters_mut(number).and_then(|counters| counters.active()) {
            group.enable(false)?;
            self.interrupts.count(number, reason, 1);
        }
        Ok(())
    }

    /// Starts the active group. If that fails, the next housekeeping opens the counters anew.
    fn activate(&mut self, programs: &mut Programs, number: u32, reason: Reason) -> Result<()> {
        let installed = self
            .fill_slots(number, reason)
            .and_then(|group| self.flush(programs, number, reason, Some(group)));
        installed.inspect_err(|_| self.close(number))
    }

    fn fill_slots(&mut self, number: u32, reason: Reason) -> Result<InstalledGroup> {
        let counters = self.online.get(&number).and_then(|cpu| cpu.counters.as_ref());
        let Some(group) = counters.and_then(CpuCounters::active) else {
            return Ok(InstalledGroup::default());
        };
        let index = slot_index(&self.possible, number);
        for (slot, fd) in self.slots.iter().zip(group.fds()) {
            let filled = slot.set(index, &fd.as_raw_fd().to_ne_bytes());
            filled.with_context(|| format!("giving BPF a counter of CPU {number}"))?;
        }
        group.enable(true)?;
        self.interrupts.count(number, reason, 1);
        Ok(InstalledGroup { index: index.into(), ..group.to_abi() })
    }

    fn flush(
        &mut self,
        programs: &mut Programs,
        number: u32,
        reason: Reason,
        install: Option<InstalledGroup>,
    ) -> Result<()> {
        let arguments = FlushArguments {
            interrupts_ns: self.interrupts.take_uncharged_ns(number),
            wakeup_ns: self.wakeup_ns,
            installs: install.is_some().into(),
            group: install.unwrap_or_default(),
        };
        let flush = || programs.flush(number, arguments);
        if !self.interrupts.timed(number, reason, flush)? {
            return self.drop_offline(number);
        }
        if let Some(cpu) = self.online.get_mut(&number) {
            cpu.flushed_mono_ns = mono_ns();
        }
        Ok(())
    }

    /// Forgets a CPU that has gone offline. Its state is cleared, or its time offline would be
    /// charged to idle.
    fn drop_offline(&mut self, number: u32) -> Result<()> {
        debug!("CPU {number} is offline");
        self.close(number);
        self.online.remove(&number);
        Ok(self.states.set(number, bytemuck::bytes_of(&CpuState::zeroed()))?)
    }

    fn close_for_reopening(
        &mut self,
        programs: &mut Programs,
        number: u32,
        why: &str,
    ) -> Result<()> {
        debug!("reopening the counters of CPU {number}: {why}");
        self.flush(programs, number, Reason::Setup, Some(InstalledGroup::default()))?;
        self.close(number);
        Ok(())
    }

    fn close(&mut self, number: u32) {
        let counters = self.online.get_mut(&number).and_then(|cpu| cpu.counters.take());
        // The slots keep a counter open, so it must be stopped to free the PMU at once.
        for group in counters.into_iter().flat_map(|counters| counters.groups) {
            let _ = group.perf.enable(false);
            self.interrupts.count(number, Reason::Setup, group.perf.events());
        }
        for slot in &self.slots {
            // This fails for a slot that is already empty, which does no harm.
            let _ = slot.delete(slot_index(&self.possible, number));
        }
    }

    fn trials(&mut self) -> GroupTrials<'_> {
        GroupTrials::new(&self.plan, &mut self.interrupts)
    }

    fn counters(&self) -> impl Iterator<Item = &CpuCounters> {
        self.online.values().filter_map(|cpu| cpu.counters.as_ref())
    }

    fn counters_mut(&mut self, number: u32) -> Option<&mut CpuCounters> {
        self.online.get_mut(&number)?.counters.as_mut()
    }

    fn interruptible(&self) -> Vec<u32> {
        self.online
            .keys()
            .copied()
            .filter(|number| self.quiet.binary_search(number).is_err())
            .collect()
    }
}

impl Moves {
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.processes.is_empty()
    }

    /// Whether the CPU is running a moved task, and is not known to charge its new cgroup.
    fn concern(&self, state: &CpuState) -> bool {
        let destinations = [self.threads.get(&state.task), self.processes.get(&state.tgid)];
        let owner = (state.is_observed != 0).then_some(state.slice.owner);
        destinations.into_iter().flatten().any(|cgroup| Some(*cgroup) != owner)
    }
}

/// `online` must be in order.
fn mask_of(online: &[u32]) -> OnlineCpus {
    let mut mask = OnlineCpus::zeroed();
    for number in online {
        let index = (number / u64::BITS) as usize;
        if let Some(word) = mask.words.get_mut(index) {
            *word |= 1 << (number % u64::BITS);
            mask.used_words = index as u64 + 1;
        }
    }
    mask
}

/// A CPU's index in the perf event arrays. aya makes those only as long as there are possible CPUs,
/// which is too short to index by the CPUs' numbers if those have gaps.
fn slot_index(possible: &[u32], number: u32) -> u32 {
    possible.partition_point(|other| *other < number) as u32
}

#[cfg(test)]
mod tests {
    use cgmeter_abi::Slice;

    use super::*;

    #[test]
    fn cpus_with_gaps_between_their_numbers_fill_the_slots_without_any() {
        let possible = [0, 1, 8, 9, 200];
        assert_eq!(possible.map(|number| slot_index(&possible, number)), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn the_mask_of_online_cpus_reaches_the_last_that_linux_allows() {
        let OnlineCpus { used_words, words } = mask_of(&[0, 65, 8191]);
        assert_eq!((used_words, words[0], words[1], words[127]), (128, 1, 2, 1 << 63));
    }

    #[test]
    fn a_move_concerns_only_a_cpu_that_still_charges_the_task_to_its_old_cgroup() {
        let old = CgroupId(2);
        let new = CgroupId(3);
        let moves = Moves { threads: [(0xa0, new)].into(), processes: [(77, new)].into() };
        let concern = |(task, tgid, owner)| {
            let slice = Slice { owner, ..Zeroable::zeroed() };
            moves.concern(&CpuState { is_observed: 1, task, tgid, slice, ..Zeroable::zeroed() })
        };
        let cpus = [(0xa0, 5, old), (0xb0, 77, old), (0xb0, 5, old), (0xa0, 77, new)];
        assert_eq!(cpus.map(concern), [true, true, false, false]);
    }
}
