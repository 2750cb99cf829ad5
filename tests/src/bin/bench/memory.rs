//! Compares the agent's kernel memory, as the memory controller counts it, with the formula in
//! `docs/performance.md`.

use anyhow::Result;
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::{Process, enter};
use cgmeter_tests::{host, wait_until};

use crate::EVENTS;
use crate::footprint::crowd;

pub fn against_the_formula() -> Result<()> {
    println!("Kernel memory that is charged to the agent, with {} CPUs", host::cpus()?);
    for (workloads, threads) in [(1, 1), (1000, 1), (1000, 10_000), (10_000, 1)] {
        let top = Cgroup::fresh()?;
        let agent_cgroup = Cgroup::metered()?;
        let _crowd = crowd(&top, workloads, 2000)?;
        let sleepers = format!("spin --threads {threads} --burn-us 1 --sleep-us 10000000");
        let sleepers = Process::load(&top, &sleepers)?;
        wait_until("the threads", || Ok(sleepers.threads()?.len() == threads))?;

        let mut stat = cgmeter(&format!("stat --format json --interval 1s -e {EVENTS}"));
        let agent = Agent::start(enter(&agent_cgroup, &mut stat)?)?;
        agent.wait_intervals(3)?;
        let cgroups = host::count_cgroups()?;
        let threads = host::count_threads()?;
        println!(
            "  {cgroups} cgroups and {threads} threads: {:.1} MiB, and by the formula {:.1}",
            agent_cgroup.kernel_mib()?,
            formula_mib(host::cpus()?, cgroups, threads, 0)
        );
    }
    println!(
        "  by the formula, at most {:.1} MiB for 1,000 cgroups and 10,000 threads on 256 CPUs",
        formula_mib(256, 1000, 10_000, 8192)
    );
    Ok(())
}

/// The documented formula, which holds for up to 11 events. `shards` counts the extra rows of busy
/// cgroups.
fn formula_mib(cpus: usize, cgroups: usize, threads: usize, shards: usize) -> f64 {
    let stalls_kib = 1090 + 18 * cpus + 28 * cpus.clamp(16, 128);
    let pairs_kib = (352 * cpus.min(16)).max(44 * cpus);
    let whole_kib = 4250 + 45 * cpus + pairs_kib + stalls_kib + cgroups + shards;
    (whole_kib as f64 + 0.45 * threads as f64) / 1024.0
}
