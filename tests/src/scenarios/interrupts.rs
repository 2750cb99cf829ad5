//! The interrupts that the agent sends, as `/proc/interrupts` counts them, and a host of many CPUs.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::hosts::check_one_thread;
use crate::agent::{Agent, Finished, Row, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::{close, close_or_above, host, quantile};

const LISTEN: &str = "127.0.0.1:9464";

/// The function-call interrupts of each CPU but 0, where the agent and the scenario stay. Waking a
/// task on an idle CPU takes one too.
pub(super) struct Received {
    counts: Vec<f64>,
    seconds: f64,
}

/// A workload that shares its CPU with one other, and the kernel's figures for it at the start.
struct Contender {
    wait_before_s: f64,
    cpu_before_s: f64,
    load: Process,
    cgroup: Cgroup,
}

pub fn interrupts_when_idle() -> Result<()> {
    const INTERVALS: f64 = 3.0;
    /// This kernel interrupts every CPU so often to load and free the program that scans stacks.
    const FOR_A_SCAN: f64 = 4.0;
    pin(None, 0)?;
    let alone = Received::over(Duration::from_secs_f64(10.0 * INTERVALS))?;
    println!("no agent: {:.1} a second", alone.per_second());
    // Scans come at random moments, so the time may hold one more than it has intervals.
    for (flags, most_scans) in [("--no-closer-look", 0.0), ("", INTERVALS + 1.0)] {
        let agent = start(flags)?;
        // The reading after the first second is not part of an interval.
        thread::sleep(Duration::from_secs(4));
        let received = Received::over(Duration::from_secs_f64(10.0 * INTERVALS))?;
        let cpus = received.counts.len() as f64;
        println!("idle {flags}: {:.1} a second", received.per_second());
        println!("each CPU in all: {:?}", received.counts);
        let allowed = 0.9 * INTERVALS..=2.0 * INTERVALS + most_scans * FOR_A_SCAN;
        ensure!(allowed.contains(&received.median()), "the median is not in {allowed:?}");
        // The agent's own count also has the two readings at its start.
        close("reads by its own count", sent("read")?, cpus * (INTERVALS + 2.0), 1.0)?;
        if most_scans > 0.0 {
            let patches = sent("patch")? / cpus;
            println!("by its own count, each CPU has had {patches:.1} for patches");
            ensure!(patches >= (INTERVALS - 1.0) * FOR_A_SCAN, "it does not count its scans");
        }
        agent.stop()?;
    }
    Ok(())
}

/// A task on CPU 1 changes cgroup 200 times a second, first asleep and then running. The kernel
/// itself sends interrupts for that, which are counted first.
pub fn interrupts_for_moves() -> Result<()> {
    let cgroups = [Cgroup::fresh()?, Cgroup::fresh()?];
    pin(None, 0)?;
    for (state, work) in [("sleeping", "hoard 0"), ("running", "spin")] {
        let load = Process::load(&cgroups[0], &format!("{work} --cpu 1"))?;
        let moves = || {
            thread::sleep(Duration::from_secs(3));
            Received::during(|| {
                let began = Instant::now();
                for (number, cgroup) in (1..=2000).zip(cgroups.iter().cycle()) {
                    cgroup.write("cgroup.procs", load.pid())?;
                    let due = number * Duration::from_millis(5);
                    thread::sleep(due.saturating_sub(began.elapsed()));
                }
                Ok(())
            })
        };
        let alone = moves()?;
        // Emulated CPUs are slow enough to call for a look, whose patches are not the moves' doing.
        let agent = start("--interval 1s --no-closer-look")?;
        let received = moves()?;
        thread::sleep(Duration::from_secs(2));
        let counted = sent("move")?;
        let own = received.counts[0];
        let [each_alone, each] = [&alone, &received].map(Received::per_second_on_each_but_cpu_1);
        println!(
            "{:.0} moves a second of a {state} task: {:.0} a second, {:.0} of them on its CPU and \
             {each:.2} on each other, where {each_alone:.2} come with no agent; the agent counts \
             {counted} for moves in {:.0} s",
            2000.0 / received.seconds,
            received.per_second(),
            own / received.seconds,
            received.seconds
        );
        ensure!(each - each_alone <= 2.0, "that is more than each interval's reading takes");
        if state == "running" {
            // An emulated interrupt takes so long that the budget allows only a few a second.
            ensure!((5.0..=own).contains(&counted), "the agent's count is not between 5 and {own}");
        } else {
            ensure!(counted == 0.0, "the move of a sleeping task needs no interrupt");
        }
        agent.stop()?;
    }
    Ok(())
}

/// This PMU has so few of the preset's events that they need more beside them to take turns.
pub fn interrupts_for_turns() -> Result<()> {
    const BUSY: usize = 2;
    let cgroup = Cgroup::fresh()?;
    let spin = |cpu| Process::load(&cgroup, &format!("spin --cpu {cpu}"));
    let _loads = (1..=BUSY).map(spin).collect::<Result<Vec<_>>>()?;
    for more in ["", "-e cycles:u,cycles:k,cs,faults,minor-faults,major-faults,cpu-clock"] {
        let agent = start(&format!("--interval 1s --no-closer-look --preset generic {more}"))?;
        thread::sleep(Duration::from_secs(3));
        let sums =
            || anyhow::Ok([sent("")?, scraped("cgmeter_agent_interrupt_time_seconds_total", "")?]);
        let [count_before, spent_before_s] = sums()?;
        let received = Received::over(Duration::from_secs(10))?;
        let [count, spent_s] = sums()?;
        let (busy, idle) = received.counts.split_at(BUSY);
        let each = |of: &[f64]| of.iter().sum::<f64>() / of.len() as f64 / received.seconds;
        let share = (spent_s - spent_before_s) / (count - count_before) * each(busy);
        println!(
            "--preset generic {more}: {:.0} a second, {:.1} on a busy CPU ({:.2}% of it) and {:.1} on an idle one",
            received.per_second(),
            each(busy),
            100.0 * share,
            each(idle)
        );
        // Either end of the agent's count can be an interval away.
        let direct = busy.iter().sum::<f64>() + received.median() * idle.len() as f64;
        // The idle CPUs on which the kernel's threads ran have had turns too.
        let others = received.total() - direct;
        close_or_above("the agent's own count", count - count_before, direct, 25.0, others)?;
        ensure!(share <= 0.01, "that is over the budget");
        ensure!(
            more.is_empty() || each(busy) > 2.0 * each(idle),
            "idle CPUs take turns, or busy ones do not"
        );
        agent.stop()?;
    }
    Ok(())
}

/// Two cgroups contend on each CPU.
pub fn work_on_every_cpu() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpus = host::cpus()?;
    let mut workloads = Vec::new();
    for number in 0..2 * cpus {
        let cgroup = top.child(number.to_string())?;
        let load = Process::load(&cgroup, &format!("spin-when-continued --cpu {}", number / 2))?
            .ready()?;
        // Stopped by us first, it would stop itself again when it is continued.
        load.wait_for_stop()?;
        workloads.push(Contender {
            wait_before_s: load.wait_s()?,
            cpu_before_s: cgroup.cpu_s()?,
            load,
            cgroup,
        });
    }
    let interrupt_s = host::interrupt_s()?;
    let agent = Agent::stat("-e cpu-clock")?;
    for workload in &workloads {
        workload.load.signal(Signal::CONT)?;
    }
    thread::sleep(Duration::from_secs(20));
    for workload in &workloads {
        workload.load.signal(Signal::STOP)?;
    }
    for workload in &workloads {
        workload.load.freeze()?;
    }
    let stat = agent.stop()?;
    ensure!(!stat.stderr.contains("warning"), "{}", stat.stderr);

    let rows = stat.rows()?;
    let mut cpu_s = 0.0;
    let mut kernel_cpu_s = 0.0;
    let mut wait_s = 0.0;
    let mut kernel_wait_s = 0.0;
    let mut all_blamed_s = 0.0;
    for (number, workload) in workloads.iter().enumerate() {
        let ours = rows.of(&workload.cgroup.path);
        // Workloads 0 and 1 share a CPU, as do 2 and 3, and so on.
        let neighbour = &workloads[number ^ 1].cgroup.path;
        cpu_s += ours.cpu_s();
        kernel_cpu_s += workload.cgroup.cpu_s()? - workload.cpu_before_s;
        wait_s += ours.wait_s();
        kernel_wait_s += workload.load.wait_s()? - workload.wait_before_s;
        all_blamed_s += ours.blame_s(neighbour);
        let strangers =
            workloads.iter().map(|other| &other.cgroup.path).filter(|path| *path != neighbour);
        let on_strangers_s: f64 = strangers.map(|path| ours.blame_s(path)).sum();
        ensure!(on_strangers_s == 0.0, "{number} blames another CPU's work");
        // The neighbour's CPU time, not the whole wait: an emulated CPU can give a third of itself to the agent.
        let blamed_s = ours.blame_s(neighbour);
        let held_s = rows.of(neighbour).cpu_s();
        ensure!(
            blamed_s > 0.5 * held_s,
            "{number} blames its neighbour for {blamed_s:.2} s of the {held_s:.2} s that it ran"
        );
    }

    // Forty emulated CPUs share two real ones, and each can stall on either side of a switch.
    close("cpu_s", cpu_s, kernel_cpu_s, 0.1)?;
    close("wait_s", wait_s, kernel_wait_s, 2.0)?;
    close("the blame on neighbours", all_blamed_s, wait_s, 10.0)?;
    let capacity_s = cpus as f64 * rows.elapsed_s();
    let taken_s = host::interrupt_s()? - interrupt_s;
    close_or_above(
        "CPUs × time, against cpu_s of every row",
        capacity_s,
        rows.cpu_s(),
        0.5,
        taken_s,
    )
}

/// The guest has `isolcpus=1`.
pub fn isolated_cpu() -> Result<()> {
    let words = ["isolated (1)", "`--interrupt-isolated-cpus`"];
    let report = output(&mut cgmeter("doctor -e cs"))?.succeeded()?.stdout;
    ensure!(
        report.lines().any(|line| line.starts_with("WARN") && line.contains(words[1])),
        "{report}"
    );

    check_quiet_cpu("")?.said_once(&words)?;
    let log = check_quiet_cpu("--interrupt-isolated-cpus --quiet-cpus 1")?.stderr;
    ensure!(!log.contains("warning"), "{log}");
    Ok(())
}

/// With these flags CPU 1 gets no interrupts, and the figures of a task that stays there are right.
fn check_quiet_cpu(flags: &str) -> Result<Finished> {
    let cgroup = Cgroup::fresh()?;
    let agent = Agent::stat(&format!("-e cpu-clock --interval 200ms {flags}"))?;
    let load = Process::load(&cgroup, "spin --cpu 1")?;
    cgroup.wait_for_cpu(0.1)?;
    let received = Received::during(|| agent.wait_intervals(15))?;
    load.freeze()?;
    let stat = agent.stop()?;
    println!("the quiet CPU had {} interrupts in 15 intervals", received.total());
    ensure!(received.total() <= 3.0, "that is more than the kernel sends by itself");
    let rows = stat.rows()?.of(&cgroup.path);
    check_one_thread(&rows)?;
    let is_zero = |row: &Row| row.event("cpu-clock").is_some_and(|event| event.count == 0.0);
    ensure!(!rows.0.iter().any(is_zero), "a count that was not read is zero: {:?}", rows.0);
    close("cpu-clock", rows.count("cpu-clock") / 1e9, cgroup.cpu_s()?, 5.0)?;
    close("cpu_s", rows.cpu_s(), cgroup.cpu_s()?, 5.0)?;
    Ok(stat)
}

/// `cgmeter run`, on CPU 0 with this scenario.
pub(super) fn start(flags: &str) -> Result<Agent> {
    pin(None, 0)?;
    let agent = Agent::start(&mut cgmeter(&format!("run --listen {LISTEN} {flags}")));
    // khugepaged interrupts every CPU for each huge page, and ours are not the agent's doing.
    rustix::thread::disable_transparent_huge_pages(true)?;
    agent
}

/// How many interrupts the agent says that it has sent for a reason, or with none, in all.
pub(super) fn sent(reason: &str) -> Result<f64> {
    scraped("cgmeter_agent_interrupts_total", &format!("reason=\"{reason}"))
}

/// The sum of the series of `metric` whose labels contain `label`.
fn scraped(metric: &str, label: &str) -> Result<f64> {
    let page = Command::new("wget").args(["-qO-", &format!("{LISTEN}/metrics")]).output()?.stdout;
    let page = String::from_utf8(page)?;
    let series = page.lines().filter(|line| line.starts_with(metric) && line.contains(label));
    series.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
}

impl Received {
    pub(super) fn over(time: Duration) -> Result<Self> {
        Self::during(|| {
            thread::sleep(time);
            Ok(())
        })
    }

    pub(super) fn during(work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let before = Self::so_far()?;
        let began = Instant::now();
        work()?;
        let counts =
            Self::so_far()?.iter().zip(before).map(|(after, before)| after - before).collect();
        Ok(Self { counts, seconds: began.elapsed().as_secs_f64() })
    }

    fn so_far() -> Result<Vec<f64>> {
        let table = fs::read_to_string("/proc/interrupts")?;
        let line = table.lines().find(|line| line.ends_with("Function call interrupts"));
        let counts = line.context("no count of function calls")?.split_whitespace().skip(2);
        Ok(counts.map_while(|count| count.parse().ok()).collect())
    }

    pub(super) fn total(&self) -> f64 {
        self.counts.iter().sum()
    }

    /// What a typical CPU gets. A few get more, as the kernel wakes its own threads on them: those of RCU,
    /// for one, after any process has closed a file.
    fn median(&self) -> f64 {
        quantile(self.counts.clone(), 0.5)
    }

    fn per_second_on_each_but_cpu_1(&self) -> f64 {
        let others = &self.counts[1..];
        others.iter().sum::<f64>() / others.len() as f64 / self.seconds
    }

    fn per_second(&self) -> f64 {
        self.total() / self.seconds
    }
}
