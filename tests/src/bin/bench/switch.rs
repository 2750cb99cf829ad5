//! Added time per context switch, in a ring of pipes on one CPU.

use std::array::from_fn;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::Agent;
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::hook::EmptyProgram;
use cgmeter_tests::load::{Pace, Process};
use cgmeter_tests::{host, wait_until};
use rustix::process::Signal;

use crate::EVENTS;
use crate::rounds::Rounds;

const ROUND_TRIPS: u32 = 15_000;

/// The contenders. The baseline is the mean of two turns with no tool.
const BARE: [usize; 2] = [0, 1];
const OURS: usize = 2;
const EMPTY: usize = 3;
const UNBUDGETED: usize = 4;
const PEERS: usize = 5;

pub fn start_agent(flags: &str) -> Result<Agent> {
    let agent = Agent::stat(&format!("-e {EVENTS} {flags}"))?;
    // The agent is still busy for a moment after it has started counting.
    std::thread::sleep(Duration::from_millis(20));
    Ok(agent)
}

pub fn against_peers(rounds: usize) -> Result<()> {
    let cgroups = [Cgroup::fresh()?, Cgroup::fresh()?];
    let measure = || {
        let with = |peer: &Cgroup| {
            time(&cgroups[0], &format!("ping-pong {} {ROUND_TRIPS}", peer.dir.display()))
        };
        // The first run uses up the credit that the budget has built up.
        with(&cgroups[1])?;
        anyhow::Ok([with(&cgroups[0])?, with(&cgroups[1])?])
    };
    let results = Rounds::play(rounds, PEERS + 1, |who| match who {
        OURS => start_agent("").and_then(|_agent| measure()),
        EMPTY => with_empty_program(measure),
        UNBUDGETED => start_agent("--overhead-budget off").and_then(|_agent| measure()),
        PEERS => with_peers(&cgroups, measure),
        _ => measure(),
    })?;
    let results = at_median_speed(&results);

    println!(
        "Added nanoseconds per switch, {rounds} rounds; the peers are runqlat and perf stat together"
    );
    // The name, the index of the measurement, the contender, and the most that it may add as a share
    // of what the peers add.
    let cases = [
        ("same cgroup", 0, OURS, 0.25),
        ("across cgroups, budget off", 1, UNBUDGETED, 0.35),
        ("across cgroups, default budget", 1, OURS, 0.10),
    ];
    for (name, case, who, target) in cases {
        let ours = |round: &[_]| added(round, who, case);
        let peers = |round: &[_]| added(round, PEERS, case);
        let bare = results.median(|round| bare(round, case));
        let ratio = results.ratio(ours, peers);
        println!(
            "  {name}: bare {bare}, cgmeter {}, peers {}",
            results.median(ours),
            results.median(peers)
        );
        println!("    ratio {ratio:.3}; {}", ratio.against(target));
        if who == OURS {
            let empty = |round: &[_]| added(round, EMPTY, case);
            let times = results.ratio(ours, empty);
            println!(
                "    an empty program adds {}; cgmeter {times:.2} times that",
                results.median(empty)
            );
        }
    }
    Ok(())
}

/// Times three rings. The last two differ only in their number of cgroups. The first also has few
/// tasks, so that the kernel finds them in its caches.
pub fn many_cgroups(rounds: usize) -> Result<()> {
    const RINGS: [(u32, u32); 3] = [(2, 2), (1000, 2), (1000, 1000)];
    let top = Cgroup::fresh()?;
    let measure = || {
        // The first run uses up the credit that the budget has built up.
        time(&top, &format!("ring {} 2 2 {}", top.dir.display(), 2 * ROUND_TRIPS))?;
        let [few, crowded, many] = RINGS.map(|(processes, cgroups)| {
            time(&top, &format!("ring {} {processes} {cgroups} {ROUND_TRIPS}", top.dir.display()))
        });
        anyhow::Ok([few?, crowded?, many?])
    };
    let results = Rounds::play(rounds, EMPTY + 1, |who| match who {
        EMPTY => with_empty_program(measure),
        OURS => start_agent("").and_then(|_agent| measure()),
        _ => measure(),
    })?;
    let results = at_median_speed(&results);
    println!("Nanoseconds per switch in a ring, {rounds} rounds");
    for (case, (processes, cgroups)) in RINGS.into_iter().enumerate() {
        let bare = results.median(|round| bare(round, case));
        let [ours, empty] =
            [OURS, EMPTY].map(|who| results.median(|round| added(round, who, case)));
        println!(
            "  {processes} processes in {cgroups} cgroups: bare {bare}, cgmeter adds {ours}, an empty program {empty}"
        );
    }
    Ok(())
}

/// Each result in nanoseconds, as if the machine had kept to its median speed.
fn at_median_speed<const CASES: usize>(paces: &Rounds<[Pace; CASES]>) -> Rounds<[f64; CASES]> {
    let yardsticks_ns: [f64; CASES] =
        from_fn(|case| paces.median(|round| round[0][case].ns / round[0][case].yardsticks).value);
    paces.map(|paces| from_fn(|case| paces[case].yardsticks * yardsticks_ns[case]))
}

fn bare<const CASES: usize>(round: &[[f64; CASES]], case: usize) -> f64 {
    BARE.map(|who| round[who][case]).iter().sum::<f64>() / BARE.len() as f64
}

fn added<const CASES: usize>(round: &[[f64; CASES]], who: usize, case: usize) -> f64 {
    round[who][case] - bare(round, case)
}

fn with_empty_program<T>(measure: impl Fn() -> Result<T>) -> Result<T> {
    let _link = EmptyProgram::load()?.attach(c"sched_switch")?;
    measure()
}

fn time(cgroup: &Cgroup, args: &str) -> Result<Pace> {
    Process::load(cgroup, &format!("{args} --yardstick 250 --cpu {}", host::last_cpu()?))?.pace()
}

/// Measures while `perf stat` and `runqlat` run, and fails unless both turn out to have measured
/// something.
fn with_peers<T>(cgroups: &[Cgroup; 2], measure: impl Fn() -> Result<T>) -> Result<T> {
    let mut perf = Command::new("perf");
    let names = format!("{},{}", &cgroups[0].path[1..], &cgroups[1].path[1..]);
    perf.args(["stat", "-a", "-x,", "-e", EVENTS, "--for-each-cgroup", &names])
        .stdin(Stdio::null());
    let perf = Agent::spawn(&mut perf)?;
    let runqlat = Agent::spawn(&mut Command::new("runqlat"))?;
    let count_open = |peer: &Agent, kind| {
        anyhow::Ok(peer.descriptors()?.iter().filter(|target| target.contains(kind)).count())
    };
    // perf opens two events for each of two cgroups on every CPU, and runqlat has three hooks.
    let counters = 4 * host::cpus()?;
    wait_until("the peers to start", || {
        Ok(count_open(&perf, "perf_event")? >= counters && count_open(&runqlat, "bpf_link")? >= 3)
    })?;
    std::thread::sleep(Duration::from_millis(20));
    let result = measure()?;
    perf.process.signal(Signal::INT)?;
    runqlat.process.signal(Signal::INT)?;
    let counts = perf.wait()?.stderr;
    let histogram = runqlat.wait()?.stdout;
    ensure!(
        counts.contains("cpu-clock") && !counts.contains("<not"),
        "perf did not count: {counts}"
    );
    ensure!(histogram.contains('*'), "runqlat saw no waits: {histogram}");
    Ok(result)
}
