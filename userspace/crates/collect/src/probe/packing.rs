//! Finds by trial which events fit the PMU together, on each CPU.
//!
//! Opening a group only proves that it fits an empty PMU. The NMI watchdog and other programs hold
//! counters too, so each group is also started for a moment. It is never pinned: the kernel then
//! gives it only the counters that no pinned event wants, in turn with any other flexible groups.

use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cgmeter_events::Plan;

use super::availability::{self, Uncountable};
use super::guests;
use super::interrupts::{Interrupts, Reason};
use super::perf::{self, PerfGroup, PmuReservation};

/// How long a group may wait for its turn. The kernel rotates flexible groups at every tick, which
/// is every 10 ms at the slowest.
const TRIAL_TIMEOUT: Duration = Duration::from_millis(40);

/// Beside a program with many flexible groups, a turn is many ticks away. So the first group that
/// is late waits this long, and shows what to expect of the others.
const FIRST_TRIAL_TIMEOUT: Duration = Duration::from_millis(500);

/// How often to check whether the groups on trial have run.
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// CPUs that try a group at once. It bounds the descriptors that a trial takes.
pub const AT_ONCE: usize = 64;

/// The columns of one group, in the order of opening.
type GroupColumns = Vec<usize>;

/// How some CPUs' columns are split into groups.
#[derive(Clone, Default)]
pub struct Packing {
    /// Each group, and whether it ran.
    pub groups: Vec<(GroupColumns, Fit)>,
    /// The smallest group that only another user of the PMU kept from running. When it runs,
    /// there is room for a better packing.
    pub crowded_out: Option<GroupColumns>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Runs,
    /// It fits an empty PMU, but not the counters that are free.
    Crowded,
    /// `perf_event_open` does not accept the group.
    Refused,
}

pub struct GroupTrials<'a> {
    plan: &'a Plan,
    interrupts: &'a mut Interrupts,
    /// `None` until a group has been late.
    timeout: Option<Duration>,
}

impl<'a> GroupTrials<'a> {
    pub fn new(plan: &'a Plan, interrupts: &'a mut Interrupts) -> Self {
        Self { plan, interrupts, timeout: None }
    }

    /// Uses the short timeout from the start. That suits trials during which nothing is counted, and
    /// which will be made again.
    pub fn brief(self) -> Self {
        Self { timeout: Some(TRIAL_TIMEOUT), ..self }
    }

    /// Packs the columns of each of `cpus`. One CPU searches, and the others take its result if
    /// they have just as much room: that way a crowded CPU costs the others nothing.
    pub fn pack(&mut self, cpus: &[u32]) -> io::Result<Vec<(u32, Packing)>> {
        let mut packed = Vec::new();
        for mut unpacked in self.plan.alike(cpus) {
            while let Some(&first) = unpacked.first() {
                let (groups, crowded_out) = self.search(first)?;
                if perf::has_left(first) {
                    // What a CPU refused as it went offline says nothing of the others.
                    unpacked.remove(0);
                    continue;
                }
                let mut fits = vec![Vec::new(); unpacked.len()];
                for group in groups.iter().chain(&crowded_out) {
                    for (of_cpu, fit) in fits.iter_mut().zip(self.run(group, &unpacked)?) {
                        of_cpu.push(fit);
                    }
                }
                let groups = groups.into_iter().zip(fits[0].iter().copied()).collect();
                let packing = Packing { groups, crowded_out };
                let mut agreements = fits.iter().map(|of_cpu| *of_cpu == fits[0]);
                let alike = unpacked.extract_if(.., |_| agreements.next() == Some(true));
                packed.extend(alike.map(|cpu| (cpu, packing.clone())));
            }
        }
        Ok(packed)
    }

    /// Starts the group on each of `cpus`, and says what came of it.
    pub fn run(&mut self, members: &[usize], cpus: &[u32]) -> io::Result<Vec<Fit>> {
        let needs_counters =
            members.iter().any(|&column| self.plan.columns[column].is_on_the_core_pmu());
        let mut fits = Vec::new();
        for cpus in cpus.chunks(AT_ONCE) {
            let mut waiting = Vec::new();
            for &cpu in cpus {
                let Some(group) = unless_refused(PerfGroup::open(self.plan, members, cpu, false))?
                else {
                    fits.push(Fit::Refused);
                    continue;
                };
                // Closing each event interrupts the CPU, and so does starting the group.
                let interrupts = group.events() + u64::from(needs_counters);
                self.interrupts.count(cpu, Reason::Setup, interrupts);
                if needs_counters {
                    group.enable(true)?;
                    waiting.push((fits.len(), cpu, group));
                }
                fits.push(Fit::Runs);
            }
            self.wait_for_turns(&mut waiting);
            for (at, ..) in waiting {
                fits[at] = Fit::Crowded;
            }
        }
        Ok(fits)
    }

    /// Waits for the groups to get on the PMU, and leaves in `waiting` those that never did. Each
    /// comes with the index of its result, and its CPU.
    fn wait_for_turns(&mut self, waiting: &mut Vec<(usize, u32, PerfGroup)>) {
        let began = Instant::now();
        loop {
            let waited = began.elapsed();
            waiting.retain(|(_, cpu, group)| {
                let has_run = group.times().is_some_and(|times| times.running_ns != 0);
                // Only the reading of a group that is on the PMU takes an interrupt.
                self.interrupts.count(*cpu, Reason::Setup, has_run.into());
                !has_run
            });
            if waiting.is_empty() || waited > self.timeout.unwrap_or(FIRST_TRIAL_TIMEOUT) {
                if waited > TRIAL_TIMEOUT && self.timeout.is_none() {
                    self.timeout =
                        Some(if waiting.is_empty() { 2 * waited } else { TRIAL_TIMEOUT });
                }
                return;
            }
            sleep(POLL_PERIOD);
        }
    }

    /// Packs the columns into few groups that will run on `cpu`. It also returns the smallest group
    /// that another program left no room for.
    fn search(&mut self, cpu: u32) -> io::Result<(Vec<GroupColumns>, Option<GroupColumns>)> {
        let plan = self.plan;
        let mut countable = Vec::new();
        for column in plan.counted_columns(cpu) {
            let Some(counter) = plan.counter(column, cpu) else { continue };
            if unless_refused(perf::try_open(counter, cpu))?.is_some() {
                self.interrupts.count(cpu, Reason::Setup, 1);
                countable.push(column);
            }
        }
        let mut crowded_out = None::<GroupColumns>;
        let mut failure = Ok(());
        let groups = plan.pack(cpu, &countable, &mut |members| {
            let fits = match self.run(members, &[cpu]) {
                Ok(fits) => fits,
                Err(err) => {
                    failure = Err(err);
                    return false;
                }
            };
            let is_smaller = crowded_out.as_ref().is_none_or(|group| members.len() < group.len());
            if fits == [Fit::Crowded] && is_smaller {
                crowded_out = Some(members.to_vec());
            }
            fits == [Fit::Runs]
        });
        failure.map(|()| (groups, crowded_out))
    }
}

/// The groups that `cpu` would take turns with, unless we may not open counters.
pub fn try_groups(plan: &Plan, sysfs: &Path, cpu: u32) -> Option<Vec<GroupColumns>> {
    let _reservation = PmuReservation::for_plan(plan);
    let mut plan = plan.clone();
    guests::exclude_if_needed(&mut plan, sysfs, &[cpu]);
    let is_denied = |event| {
        matches!(availability::why_uncountable(event, &[cpu]), Some(Uncountable::Denied(_)))
    };
    if plan.columns.iter().any(is_denied) {
        return None;
    }
    GroupTrials::new(&plan, &mut Interrupts::default()).search(cpu).ok().map(|(groups, _)| groups)
}

/// A refusal means that the group does not fit. Running out of descriptors or memory is an error.
fn unless_refused<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(err) if perf::is_transient(&err) => Err(err),
        opened => Ok(opened.ok()),
    }
}
