//! Measures from outside what the agent costs at each rate of switches, and compares that with its
//! budget and with its own account.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::hook::{AgentPrograms, EmptyProgram};
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Protocol, Receiver};
use cgmeter_tests::{binary, host};

use crate::EVENTS;
use crate::rounds::Rounds;
use crate::switch::start_agent;

/// The work between two trips, each of which is two switches.
const GAPS_US: [u64; 4] = [2000, 200, 30, 0];
const TURN_MS: u64 = 20;

/// In a VM, reading this register traps, as reading a virtual PMU's counter does.
const SLOW_EVENT: &str = "msr/smi/";
const SLOW_EVENT_FILE: &str = "/sys/bus/event_source/devices/msr/events/smi";

/// The contenders: nothing attached, an empty program, the agent's short path alone, and then one
/// agent for each budget.
const BARE: usize = 0;
const EMPTY: usize = 1;
const FIXED: usize = 2;
const FIRST_BUDGET: usize = 3;

/// `load relay`, between two cgroups.
struct Relay {
    process: Process,
    answers: BufReader<ChildStdout>,
    _cgroups: [Cgroup; 2],
}

#[derive(Clone, Copy)]
struct Turn {
    switch_ns: f64,
    per_second: f64,
}

pub fn at_each_rate(rounds: usize) -> Result<()> {
    let mut budgets = vec![(1.0, String::new()), (0.25, String::new())];
    if Path::new(SLOW_EVENT_FILE).exists() {
        budgets.push((1.0, format!("-e {SLOW_EVENT}")));
    } else {
        println!("This machine has no `{SLOW_EVENT}`, so no slow reading is tried.");
    }
    let mut relay = Relay::start()?;
    let empty = EmptyProgram::load()?;
    let take = |(percent, flags): &(f64, String)| {
        AgentPrograms::take_from(start_agent(&format!("--overhead-budget {percent}% {flags}"))?)
    };
    let mut agents = budgets.iter().map(take).collect::<Result<Vec<_>>>()?;
    println!("Two cgroups on one CPU, {rounds} rounds of {TURN_MS} ms at each rate");
    for gap_us in GAPS_US {
        // This uses up the credit that each budget has built up.
        for agent in &mut agents {
            agent.attached(|| relay.turn(gap_us, 500))?;
        }
        let results = Rounds::play(rounds, FIRST_BUDGET + agents.len(), |who| {
            let mut turn = || relay.turn(gap_us, 1).and_then(|_| relay.turn(gap_us, TURN_MS));
            match who {
                BARE => turn(),
                EMPTY => empty.attach(c"sched_switch").and_then(|_link| turn()),
                FIXED => agents[0].attached_never_sampling(turn),
                _ => agents[who - FIRST_BUDGET].attached(turn),
            }
        })?;
        let added =
            |who: usize| results.median(|round| round[who].switch_ns - round[BARE].switch_ns);
        println!(
            "  {:.0} switches a second: an empty program adds {} ns, the short path {}, cgmeter {}",
            results.median(|round| round[BARE].per_second).value,
            added(EMPTY),
            added(FIXED),
            added(FIRST_BUDGET)
        );
        for (who, (percent, flags)) in (FIRST_BUDGET..).zip(&budgets) {
            let beyond = results.median(|round| {
                let extra_ns = round[who].switch_ns - round[FIXED].switch_ns;
                100.0 * extra_ns * round[who].per_second / 1e9
            });
            let slow = if flags.is_empty() { "" } else { ", with slow readings" };
            println!(
                "    at {percent}%{slow}, percent beyond the fixed cost: {beyond:.3}; {}",
                beyond.against(1.25 * percent)
            );
        }
        let (predicted, exported) = own_account_ns(&mut relay, gap_us)?;
        println!(
            "    doctor predicts {predicted:.0} ns, and cgmeter.agent.switch.time has {exported:.0}"
        );
    }
    Ok(())
}

/// The cost of a switch as `doctor` predicts it, and as `run` exports it. Both start while the load
/// is running.
fn own_account_ns(relay: &mut Relay, gap_us: u64) -> Result<(f64, f64)> {
    let receiver = Receiver::start(Protocol::Http)?;
    let doctor = thread::scope(|scope| {
        let load = scope.spawn(|| relay.turn(gap_us, 6000));
        let doctor = output(&mut cgmeter(&format!("doctor -e {EVENTS}")))?.succeeded()?;
        let run = format!("run -e {EVENTS} --duration 3s {}", receiver.flags());
        Agent::spawn(&mut cgmeter(&run))?.wait()?.succeeded()?;
        load.join().ok().context("the load failed")??;
        anyhow::Ok(doctor.stdout)
    })?;
    let predicted = doctor.split_once(" ns each").and_then(|(text, _)| text.rsplit(' ').next());
    let state = receiver.state();
    let health = |series| state.store.health(series).context("no cost was exported");
    let switches = health("switches{full}")? + health("switches{short}")?;
    let predicted_ns = predicted.context("no prediction")?.parse()?;
    let exported_ns = 1e9 * health("switch.time")? / switches;
    Ok((predicted_ns, exported_ns))
}

impl Relay {
    fn start() -> Result<Self> {
        let cgroups = [Cgroup::fresh()?, Cgroup::fresh()?];
        let mut command = Command::new(binary("load"));
        command.args(["relay", "--cpu", &host::last_cpu()?.to_string()]).arg(&cgroups[1].dir);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn_in(&cgroups[0], command)?;
        let answers = BufReader::new(process.0.stdout.take().context("no output")?);
        Ok(Self { process, answers, _cgroups: cgroups })
    }

    fn turn(&mut self, gap_us: u64, ms: u64) -> Result<Turn> {
        let requests = self.process.0.stdin.as_mut().context("no input")?;
        requests.write_all(format!("{gap_us} {ms}\n").as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let (switch_ns, per_second) = line.trim().split_once(' ').context("the relay ended")?;
        Ok(Turn { switch_ns: switch_ns.parse()?, per_second: per_second.parse()? })
    }
}
