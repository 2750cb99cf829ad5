//! What a switch costs, and the overhead budget against known counts of work.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::agent::{Agent, cgmeter};
use crate::bpf_stats::{ProgramRuns, ProgramTimer};
use crate::cgroup::Cgroup;
use crate::hook::{AgentPrograms, EmptyProgram};
use crate::load::Process;
use crate::receiver::{Protocol, Receiver};
use crate::{close, close_or_off, host, quantile};

const FAULTS: &str = "cgmeter.perf.events{page-faults}";

/// Two cgroups switch as fast as they can. A calm and wholly counted phase comes first,
/// with no faults, so an estimate that leant on the counted time would be far too low.
pub fn storm_within_budget() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let trips = 400_000.0;
    let worker = top.child("worker")?;
    let peer = top.child("peer")?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!("run -e page-faults,cpu-clock --interval 1h {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let steal = host::Steal::start()?;
    let (calm_wait_s, calm_switches) =
        run_to_its_end(&worker, &format!("burn 500000 --cpu {cpu}"))?;
    let began = Instant::now();
    let storm = format!("ping-pong {} {trips} --faults 1 --cpu {cpu}", peer.dir.display());
    let (wait_s, switches) = run_to_its_end(&worker, &storm)?;
    let storm_s = began.elapsed().as_secs_f64();
    agent.stop()?;

    let store = &receiver.state().store;
    let total = |series: &str| store.total(&worker.path, series);
    let coverage = store.total(&peer.path, "cgmeter.perf.counted.time{page-faults}")
        / store.total(&peer.path, "cgmeter.cpu.time");
    // Steal adds time and no faults. In a sampled slice, it is scaled up with the sample.
    let stolen = steal.reported_s()? / total("cgmeter.cpu.time") / coverage;
    close_or_off("page faults", total(FAULTS), trips, 5.0, trips * stolen.min(0.25))?;
    // These include the switches that the budget's starting credit paid for, and those of other CPUs.
    let full = store.health("switches{full}").context("no count of switches")?;
    let short = store.health("switches{short}").context("no count of switches")?;
    println!(
        "coverage {:.1}%; {full} switches took the full path, {short} the short",
        100.0 * coverage
    );
    ensure!(coverage < 0.9 && short > full, "the storm did not reach the budget");
    ensure!(full + short >= 2.0 * trips, "switches went uncounted");
    let spent = store.health("perf.read.time").context("no cost")? / storm_s;
    ensure!(spent <= 0.0125, "the readings alone took {:.2}% of the CPU", 100.0 * spent);
    for cgroup in [&worker, &peer] {
        close("cpu_s", store.total(&cgroup.path, "cgmeter.cpu.time"), cgroup.cpu_s()?, 0.1)?;
    }
    // A process also waits and switches a little before it has entered its cgroup.
    close_or_off(
        "wait_s",
        total("cgmeter.sched.wait.time"),
        calm_wait_s + wait_s,
        1.0,
        steal.seconds()?,
    )?;
    let ours = ["voluntary", "involuntary"].map(|kind| format!("cgmeter.sched.switches{{{kind}}}"));
    close("switches", ours.iter().map(|series| total(series)).sum(), calm_switches + switches, 0.01)
}

/// The default budget holds in a storm, by the kernel's timing of the programs and not by the agent's.
///
/// Each round times the programs as they are and on their short path alone, one just after the other, so
/// a drift in the machine's speed cancels out. The median leaves out the few rounds in which the
/// hypervisor took the CPU from a program.
pub fn budget_holds_by_the_kernels_clock() -> Result<()> {
    const BUDGET_PERCENT: f64 = 1.0;
    const ROUNDS: usize = 25;
    let mut budgeted = TimedPrograms::of_agent("")?;
    let mut unbudgeted = TimedPrograms::of_agent("--overhead-budget off")?;
    let own = Cgroup::fresh()?;
    let peer = Cgroup::fresh()?;
    // It is real-time, because other work on its CPU would cause long waits, which no budget skips.
    let storm =
        format!("ping-pong {} 2000000000 --fifo 1 --cpu {}", peer.dir.display(), host::last_cpu()?);
    let _storm = Process::load(&own, &storm)?;
    peer.wait_for_cpu(0.05)?;

    // The first turn spends whatever credit the budget has saved.
    budgeted.turn()?;
    let mut percents = Vec::new();
    let mut fixed_costs_ns = Vec::new();
    for _ in 0..ROUNDS {
        let fixed_ns = budgeted.turn_on_the_short_path()?.runs.mean_ns();
        percents.push(budgeted.turn()?.percent_beyond(fixed_ns));
        fixed_costs_ns.push(fixed_ns);
    }
    let percent = quantile(percents, 0.5);
    let fixed_ns = quantile(fixed_costs_ns, 0.5);
    let with_no_budget = unbudgeted.turn()?.percent_beyond(fixed_ns);
    println!(
        "beyond {fixed_ns:.0} ns a switch: {percent:.2}% of a CPU, and {with_no_budget:.2}% with no budget"
    );
    ensure!(with_no_budget > 2.0 * BUDGET_PERCENT, "the storm is too weak to test the budget");
    ensure!(percent <= BUDGET_PERCENT, "that is over the budget of {BUDGET_PERCENT}%");
    Ok(())
}

/// An agent's programs, which are attached for a turn at a time.
struct TimedPrograms {
    programs: AgentPrograms,
    timer: ProgramTimer,
}

struct Turn {
    runs: ProgramRuns,
    elapsed_ns: f64,
}

impl TimedPrograms {
    fn of_agent(flags: &str) -> Result<Self> {
        let agent = Agent::stat(&format!("-e page-faults,cpu-clock {flags}"))?;
        let timer = ProgramTimer::start(&agent)?;
        Ok(Self { programs: AgentPrograms::take_from(agent)?, timer })
    }

    fn turn(&mut self) -> Result<Turn> {
        self.programs.attached(|| Turn::time(&self.timer))
    }

    fn turn_on_the_short_path(&self) -> Result<Turn> {
        self.programs.attached_never_sampling(|| Turn::time(&self.timer))
    }
}

impl Turn {
    /// Long enough for thousands of switches, and for tens of the budget's samples.
    const LENGTH: Duration = Duration::from_millis(20);

    fn time(timer: &ProgramTimer) -> Result<Self> {
        let before = timer.read()?;
        let began = Instant::now();
        sleep(Self::LENGTH);
        let runs = timer.read()?.since(before);
        ensure!(runs.count > 0.0, "the kernel timed no run of the programs");
        Ok(Self { runs, elapsed_ns: began.elapsed().as_nanos() as f64 })
    }

    /// The share of one CPU that the programs took, less `fixed_ns` for each run.
    fn percent_beyond(&self, fixed_ns: f64) -> f64 {
        100.0 * (self.runs.time_ns - self.runs.count * fixed_ns) / self.elapsed_ns
    }
}

/// Runs a load of one thread to its end. Returns the kernel's sums of its waits and switches.
fn run_to_its_end(cgroup: &Cgroup, args: &str) -> Result<(f64, f64)> {
    let load = Process::load(cgroup, args)?;
    load.wait_for_exit()?;
    let switches = |kind| load.status_sum(&format!("{kind}_ctxt_switches:"));
    let sums = (load.wait_s()?, switches("voluntary")? + switches("nonvoluntary")?);
    load.finish()?;
    Ok(sums)
}

/// A thousand switches a second are far below the budget.
pub fn calm_keeps_its_coverage() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat("-e page-faults,cpu-clock --interval 200ms")?;
    let _load = Process::load(&cgroup, "spin --burn-us 200 --sleep-us 2000")?;
    cgroup.wait_for_cpu(0.25)?;
    let rows = agent.stop()?.rows()?.of(&cgroup.path);
    let coverages =
        rows.0.iter().map(|row| row.event("page-faults").map_or(0.0, |faults| faults.coverage));
    // A slice goes uncounted if the kernel skipped its switch, as some do a few times in a
    // thousand, and that can be a whole sleep. The budget's first step down would be to half.
    close("the median coverage", quantile(coverages.collect(), 0.5), 1.0, 3.0)
}

/// The same storm on a PMU, with a known count of instructions on each trip. The load's start and
/// exit are left out: they are unlike the storm, and its few samples may or may not include them.
/// A timer's tick is a tenth of any sample that it falls in, so it takes some tens of samples to even out.
pub fn storm_on_a_pmu() -> Result<()> {
    let top = Cgroup::fresh()?;
    let trips = 10_000.0;
    let length = 20_000.0;
    let worker = top.child("worker")?;
    let peer = top.child("peer")?;
    let work = format!("--instructions {length} --stop-every {trips}");
    let load = Process::load(&worker, &format!("ping-pong {} 1000000 {work}", peer.dir.display()))?;
    load.wait_for_stop()?;
    let storm = |budget: &str, laps: u32| {
        let agent = Agent::stat(&format!("-e instructions:u,cycles:u --overhead-budget {budget}"))?;
        for _ in 0..laps {
            load.signal(Signal::CONT)?;
            load.wait_for_stop()?;
        }
        let rows = agent.stop()?.rows()?.of(&worker.path);
        let counted = rows.0.first().and_then(|row| row.event("instructions:u"));
        let counted = counted.context("not counted")?;
        anyhow::Ok((counted.count / f64::from(laps), counted.coverage))
    };
    let (estimate, coverage) = storm("2%", 3)?;
    let (whole, whole_coverage) = storm("off", 1)?;
    println!("coverage {:.1}%", 100.0 * coverage);
    ensure!(coverage < 0.5 && whole_coverage > 0.999, "coverage {coverage} and {whole_coverage}");
    // The system calls' wrappers add about two hundred instructions to each trip.
    close("instructions, estimated", estimate, trips * length, 5.0)?;
    close("the estimate, against a full count", estimate, whole, 3.0)
}

/// Guards both paths with no dependence on timing: the arm64 guest's clock advances 2 ns with each
/// instruction. The limits are a tenth or so above what Debian's 6.1 takes.
pub fn instructions_per_switch() -> Result<()> {
    let first = Cgroup::fresh()?;
    let second = Cgroup::fresh()?;
    let instructions = |peer: &Cgroup| instructions_in_a_switch(&first, peer);
    let cases = [
        ("within a cgroup", &first, "1%", 230.0),
        ("across cgroups", &second, "1%", 230.0),
        ("across cgroups, with no budget", &second, "off", 1750.0),
    ];
    // An agent that has gone takes a while to leave the kernel, so these come first.
    let bare = instructions(&second)?;
    let program = EmptyProgram::load()?;
    let link = program.attach(c"sched_switch")?;
    let empty = [instructions(&first)?, instructions(&second)?, instructions(&second)?];
    drop(link);
    println!("an empty program: {:.0} instructions added to {bare:.0}", empty[1] - bare);
    let mut is_within_limits = true;
    for ((name, peer, budget, limit), empty) in cases.into_iter().zip(empty) {
        let agent = Agent::stat(&format!("-e cycles,instructions --overhead-budget {budget}"))?;
        // The first run spends the budget's credit. The others vary with the samples that fall in them.
        let runs = (0..4).map(|_| Ok(instructions(peer)? - empty)).collect::<Result<Vec<_>>>()?;
        let least = quantile(runs[1..].to_vec(), 0.0);
        let median = quantile(runs[1..].to_vec(), 0.5);
        agent.stop()?;
        println!(
            "{name}: {median:.0} instructions above an empty program; at least {least:.0}, of {limit} allowed"
        );
        is_within_limits &= (30.0..=limit).contains(&least);
    }
    ensure!(is_within_limits, "the hot path has changed");
    Ok(())
}

/// The two parts of the cost that no budget can skip. The hook on wakeups is loaded from Linux 6.12, and
/// runs once for each of these switches. The limits are a tenth or so above what Debian's 6.12 takes.
pub fn instructions_in_the_fixed_cost() -> Result<()> {
    let first = Cgroup::fresh()?;
    let second = Cgroup::fresh()?;
    let instructions = || instructions_in_a_switch(&first, &second);
    let bare = instructions()?;
    let empty = EmptyProgram::load()?;
    let empty_switch = empty.attach(c"sched_switch").and_then(|_link| instructions())?;
    let empty_wakeup = empty.attach(c"sched_wakeup").and_then(|_link| instructions())?;
    let programs = AgentPrograms::take_from(Agent::stat("-e cycles")?)?;
    let wakeup = programs.attach_unused("sched_wakeup").and_then(|_link| instructions())?;
    let switch = programs.attached_never_sampling(instructions)?;
    for (name, ours, empty, limit) in [
        ("the short path", switch, empty_switch, 170.0),
        ("the hook on wakeups", wakeup, empty_wakeup, 80.0),
    ] {
        let above = ours - empty;
        let added_by_empty = empty - bare;
        println!(
            "{name}: {above:.0} instructions above an empty program, which adds {added_by_empty:.0}"
        );
        ensure!((10.0..=limit).contains(&above), "{name} has changed");
    }
    Ok(())
}

/// The arm64 guest's clock advances 2 ns with each instruction.
fn instructions_in_a_switch(own: &Cgroup, peer: &Cgroup) -> Result<f64> {
    let load = Process::load(own, &format!("ping-pong {} 3000 --fifo 1", peer.dir.display()))?;
    Ok(load.pace()?.ns / 2.0)
}
