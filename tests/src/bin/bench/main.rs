//! Measures what cgmeter costs, beside the tools that together do its job.

mod budget;
mod footprint;
mod interference;
mod memory;
mod readers;
mod recording;
mod rounds;
mod service;
mod sockets;
mod switch;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// Any host can count these, and they go through the same code as a PMU's.
const EVENTS: &str = "cpu-clock,page-faults";

#[derive(Parser)]
#[command(name = "cargo xtask bench --")]
struct Bench {
    /// What to measure [default: all]
    cases: Vec<Case>,
    /// How many times to alternate the contenders
    #[arg(long, default_value = "81", value_parser = clap::value_parser!(u16).range(3..))]
    rounds: u16,
    /// The path of atop, which xtask supplies
    #[arg(long, hide = true)]
    atop: std::path::PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// Added time per context switch, against runqlat and perf stat
    Switch,
    /// The same with 1,000 active cgroups against 2
    Many,
    /// The cost beyond the fixed one, against the budget, and the agent's own account of it
    Budget,
    /// Redis's throughput
    Redis,
    /// The agent's CPU time and memory with 1,000 and 10,000 active workloads
    Agent,
    /// What sampling 1,000 and 200,000 sockets costs the agent
    Sockets,
    /// Kernel memory, against its formula
    Memory,
    /// The agent's CPU time with the VM profile of 200 workloads each second
    Profile,
    /// A recording's size beside atop's, and how fast `why` reads ten days of it
    Record,
    /// What recording 1,000 workloads costs the agent
    RecordCost,
    /// What 24 readers that loop on the history cost the agent and its scrapes
    Readers,
    /// A real slowdown against our estimate, and what sampling progress costs
    Interference,
    /// The time from start to counting
    Start,
}

fn main() -> Result<()> {
    let Bench { cases, rounds, atop } = Bench::parse();
    let rounds = usize::from(rounds);
    let cases = if cases.is_empty() { Case::value_variants() } else { &cases };
    println!("Medians, with their 95% confidence intervals by the bootstrap.");
    for case in cases {
        println!();
        match case {
            Case::Switch => switch::against_peers(rounds),
            Case::Many => switch::many_cgroups(rounds),
            Case::Budget => budget::at_each_rate(rounds),
            Case::Redis => service::redis(rounds),
            Case::Agent => footprint::exports(),
            Case::Sockets => sockets::cost(),
            Case::Memory => memory::against_the_formula(),
            Case::Profile => footprint::profile(),
            Case::Record => recording::size_and_speed(rounds, &atop),
            Case::RecordCost => recording::cost(),
            Case::Readers => readers::beside_scrapes(),
            Case::Interference => interference::all(rounds),
            Case::Start => footprint::start(rounds),
        }?;
    }
    Ok(())
}
